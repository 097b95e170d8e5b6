"""Makes a survey from a Slurm topology. The file lists no cables, so the cables are assumed."""

from collections import Counter, defaultdict
from pathlib import Path

from railsim._base.divisors import ceil_div
from railsim._base.errors import InputError
from railsim._base.files import errors_located_at
from railsim._base.units import format_gigabits
from railsim.fabric.survey.records import NicCable, Survey, SurveyedHost, Trunk
from railsim.formats.clusters.host_lists import abbreviated_names, natural_order
from railsim.formats.clusters.servers import HOW_TO_NAME_HOSTS, ServerOptions
from railsim.formats.clusters.slurm_topology import (
    SlurmTopology,
    TopologyEntry,
    parse_slurm_topology,
)

_ASSUMED_SPINE = "assumed spine"


def read_slurm_topology(path: Path, text: str, servers: ServerOptions) -> Survey:
    topology = parse_slurm_topology(path, text)
    entries = topology.blocks or topology.switches
    with errors_located_at(path):
        if servers.nics:
            raise InputError("topology.conf names no NICs, so nics= does not apply. Leave it out.")
        names, notes = servers.choose_hosts(
            {host for entry in entries.values() for host in entry.hosts}
        )
    switches = topology.switches or _switches_over_blocks(topology.blocks, servers)
    leaves = _leaves_of(names, switches, topology.blocks)
    _check_one_fabric(leaves, switches)
    if topology.blocks and servers.hosts_per_rack > 1:
        hosts = _hosts_in_blocks(names, topology.blocks, servers)
        rack_notes: list[str] = []
    else:
        hosts, rack_notes = servers.in_racks({name: name for name in names}, leaves)
    slots = _count_slots(leaves, switches, servers)
    speed = servers.like.nic_bandwidth * servers.nics_per_host / slots
    nics = tuple(nic for name in names for nic in _assumed_cables(name, leaves[name], slots, speed))
    trunks = _non_blocking_trunks(switches, nics)
    used = {nic.switch for nic in nics} | {trunk.peer for trunk in trunks}
    notes = [*_assumptions(topology, servers), *rack_notes, *notes]
    radixes = {name: 0 for name in switches if name in used}
    return Survey(hosts, slots, radixes, nics, trunks, tuple(notes))


def _assumed_cables(host: str, leaves: tuple[str, ...], slots: int, speed: float) -> list[NicCable]:
    """Shares a host's NICs evenly among its leaves, in order. The file has no ports or rates."""
    cables = []
    for slot in range(slots):
        leaf = leaves[slot * len(leaves) // slots]
        cables.append(NicCable(host, slot, "", leaf, 0, speed, ""))
    return cables


def _switches_over_blocks(
    blocks: dict[str, TopologyEntry], servers: ServerOptions
) -> dict[str, TopologyEntry]:
    """Invents the switches of a file that has only blocks.

    A block that is a rack gets a leaf for each rail. A block of standalone servers gets one leaf.
    If that makes several leaves, one spine joins them.
    """
    leaves = dict(blocks)
    if servers.hosts_per_rack > 1:
        rails = range(servers.nics_per_host)
        leaves = {f"{name} rail {rail}": block for name, block in blocks.items() for rail in rails}
    if len(leaves) <= 1:
        return leaves
    return leaves | {_ASSUMED_SPINE: TopologyEntry(location="", hosts=[], switches=list(leaves))}


def _leaves_of(
    hosts: list[str], switches: dict[str, TopologyEntry], blocks: dict[str, TopologyEntry]
) -> dict[str, tuple[str, ...]]:
    """Returns the leaves of each host, sorted by name."""
    leaves = defaultdict(list)
    for name in sorted(switches, key=natural_order):
        for host in switches[name].hosts:
            leaves[host].append(name)
    if without_leaf := [host for host in hosts if host not in leaves]:
        location = next(
            block.location for block in blocks.values() if without_leaf[0] in block.hosts
        )
        raise InputError(
            f"{location}: {without_leaf[0]} is under no switch. Add it to a SwitchName line."
        )
    return {host: tuple(leaves[host]) for host in hosts}


def _check_one_fabric(
    leaves: dict[str, tuple[str, ...]], switches: dict[str, TopologyEntry]
) -> None:
    """Refuses hosts in separate trees. Slurm allows such trees, but runs no job across them."""
    above: dict[str, set[str]] = {name: {name} for name in switches}
    for name, entry in reversed(switches.items()):
        for child in entry.switches:
            above[child] |= above[name]
    first_host_under = {host_leaves: host for host, host_leaves in reversed(leaves.items())}
    first_host, first_leaves = next(iter(leaves.items()))
    reached = set().union(*(above[leaf] for leaf in first_leaves))
    for host_leaves, host in reversed(first_host_under.items()):
        if all(reached.isdisjoint(above[leaf]) for leaf in host_leaves):
            raise InputError(
                f"{switches[host_leaves[0]].location}: No switch is above both {host} and "
                f"{first_host}. If the file was cut short, copy it again. Otherwise add the switch "
                f"that joins them, or name the hosts of one fabric in {HOW_TO_NAME_HOSTS}."
            )


def _hosts_in_blocks(
    names: list[str], blocks: dict[str, TopologyEntry], servers: ServerOptions
) -> tuple[SurveyedHost, ...]:
    """Makes each block an NVLink domain."""
    chosen = set(names)
    like = servers.like
    hosts: list[SurveyedHost] = []
    for block, entry in blocks.items():
        members = sorted(chosen.intersection(entry.hosts), key=natural_order)
        if len(members) > servers.hosts_per_rack:
            raise InputError(
                f"{entry.location}: {block} has {len(members):,} hosts, and a domain of "
                f"{like.name} has {servers.hosts_per_rack}. Split the block, or give "
                f"like=rs.domain({like.name!r}, size={len(members) * like.host_size})."
            )
        hosts += [SurveyedHost(name, block) for name in members]
    return tuple(hosts)


def _count_slots(
    leaves: dict[str, tuple[str, ...]], switches: dict[str, TopologyEntry], servers: ServerOptions
) -> int:
    """Counts a host's compute ports. With more leaves than NICs, each NIC has several ports."""
    host = max(leaves, key=lambda name: len(leaves[name]))
    n_leaves = len(leaves[host])
    nics = servers.nics_per_host
    if n_leaves > nics and (n_leaves % nics or nics < servers.like.host_size):
        raise InputError(
            f"{switches[leaves[host][-1]].location}: {host} is under {n_leaves} switches, but a "
            f"host of {servers.like.name} has {nics} NICs. Name the servers that you have in like=."
        )
    return max(n_leaves, nics)


def _non_blocking_trunks(
    switches: dict[str, TopologyEntry], nics: tuple[NicCable, ...]
) -> tuple[Trunk, ...]:
    """Gives each switch as many uplinks as downlinks, shared evenly among its parents."""
    parents = defaultdict(list)
    for name, entry in switches.items():
        for child in entry.switches:
            parents[child].append(name)
    downlinks = Counter(nic.switch for nic in nics)
    trunks: list[Trunk] = []
    for name in switches:
        for parent in parents[name]:
            cables = ceil_div(downlinks[name], len(parents[name]))
            downlinks[parent] += cables
            trunks += [Trunk(name, 0, parent, 0, nics[0].bandwidth, "")] * cables
    return tuple(trunks)


def _assumptions(topology: SlurmTopology, servers: ServerOptions) -> list[str]:
    like = servers.like
    notes = [
        "topology.conf has no speeds and lists no cables. Every host is assumed to have "
        f"{like.host_size} GPUs and {servers.nics_per_host} NICs of "
        f"{format_gigabits(like.nic_bandwidth)}, as {like.name} has, and each switch as much "
        "bandwidth up as down. One switch of the file may stand for several real ones, so a bill "
        "is only a guide."
    ]
    if servers.hosts is None:
        notes[0] += f" If some hosts have no GPUs, name the GPU hosts in {HOW_TO_NAME_HOSTS}."
    entries = topology.switches | topology.blocks
    if empty := [name for name, entry in entries.items() if not (entry.hosts or entry.switches)]:
        notes.append(
            f"These switches or blocks are empty, and are left out: {abbreviated_names(empty)}."
        )
    if topology.has_link_speeds:
        notes.append("LinkSpeed has no unit, so railsim ignores it, as Slurm does.")
    if topology.blocks and servers.hosts_per_rack == 1:
        notes.append(
            f"A host of {like.name} is a whole NVLink domain, so a block is only a group of hosts. "
            "If the blocks are racks, give like='gb200-nvl72' or another rack."
        )
    if topology.blocks and not topology.switches:
        leaves = "a leaf for each rail" if servers.hosts_per_rack > 1 else "one leaf"
        notes.append(f"The file names no switches. Each block is given {leaves}, under one spine.")
    return notes
