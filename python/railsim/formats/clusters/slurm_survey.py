"""The survey of a Slurm topology. The file lists no cables, so they are assumed."""

from collections import Counter, defaultdict
from pathlib import Path

from railsim._base.errors import InputError
from railsim._base.files import errors_located_at
from railsim._base.units import format_gigabits
from railsim.fabric.survey.records import NicCable, Survey, SurveyedHost, Trunk
from railsim.formats.clusters.host_lists import natural_order, some_names
from railsim.formats.clusters.servers import HOW_TO_NAME_HOSTS, ServerOptions
from railsim.formats.clusters.slurm_topology import (
    SlurmTopology,
    TopologyEntry,
    parse_slurm_topology,
)

_TOP = "assumed spine"


def read_slurm_topology(path: Path, text: str, servers: ServerOptions) -> Survey:
    topology = parse_slurm_topology(path, text)
    entries = topology.blocks or topology.switches
    with errors_located_at(path):
        if servers.nics:
            raise InputError("topology.conf names no NICs, so nics= has no place. Leave it out.")
        names, notes = servers.chosen({host for one in entries.values() for host in one.hosts})
    switches = topology.switches or _switches_over_blocks(topology.blocks, servers)
    leaves = _leaves_of(names, switches, topology.blocks)
    _check_one_fabric(leaves, switches)
    if topology.blocks and servers.hosts_per_rack > 1:
        hosts, on_racks = _hosts_in_blocks(names, topology.blocks, servers), list[str]()
    else:
        hosts, on_racks = servers.in_racks({name: name for name in names}, leaves)
    slots = _count_slots(leaves, switches, servers)
    speed = servers.like.nic_bandwidth * servers.nics_per_host / slots
    nics = tuple(
        NicCable(name, slot, "", leaves[name][slot * len(leaves[name]) // slots], 0, speed, "")
        for name in names
        for slot in range(slots)
    )
    trunks = _trunks_that_do_not_block(switches, nics)
    used = {one.switch for one in nics} | {one.peer for one in trunks}
    notes = [*_assumptions(topology, servers), *on_racks, *notes]
    radixes = {name: 0 for name in switches if name in used}
    return Survey(hosts, slots, radixes, nics, trunks, tuple(notes))


def _switches_over_blocks(
    blocks: dict[str, TopologyEntry], servers: ServerOptions
) -> dict[str, TopologyEntry]:
    """A rack gets a leaf for each rail. A block of hosts that are domains is itself a leaf."""
    leaves = dict(blocks)
    if servers.hosts_per_rack > 1:
        rails = range(servers.nics_per_host)
        leaves = {f"{name} rail {rail}": one for name, one in blocks.items() for rail in rails}
    return leaves | ({_TOP: TopologyEntry("", [], list(leaves))} if len(leaves) > 1 else {})


def _leaves_of(
    hosts: list[str], switches: dict[str, TopologyEntry], blocks: dict[str, TopologyEntry]
) -> dict[str, tuple[str, ...]]:
    leaves = defaultdict(list)
    for name in sorted(switches, key=natural_order):
        for host in switches[name].hosts:
            leaves[host].append(name)
    if loose := [host for host in hosts if host not in leaves]:
        place = next(one.place for one in blocks.values() if loose[0] in one.hosts)
        raise InputError(f"{place}: {loose[0]} is under no switch. Add it to a SwitchName line.")
    return {host: tuple(leaves[host]) for host in hosts}


def _check_one_fabric(
    leaves: dict[str, tuple[str, ...]], switches: dict[str, TopologyEntry]
) -> None:
    """Slurm allows separate trees, and runs no job across them."""
    above: dict[str, set[str]] = {name: {name} for name in switches}
    for name, entry in reversed(switches.items()):
        for child in entry.switches:
            above[child] |= above[name]
    host_under = {own: host for host, own in reversed(leaves.items())}
    first, first_leaves = next(iter(leaves.items()))
    reached = set().union(*(above[leaf] for leaf in first_leaves))
    for own, host in reversed(host_under.items()):
        if all(reached.isdisjoint(above[leaf]) for leaf in own):
            raise InputError(
                f"{switches[own[0]].place}: No switch is above both {host} and {first}. If the "
                "file was cut short, copy it again. Otherwise add the switch that joins them, or "
                f"name the hosts of one fabric in {HOW_TO_NAME_HOSTS}."
            )


def _hosts_in_blocks(
    names: list[str], blocks: dict[str, TopologyEntry], servers: ServerOptions
) -> tuple[SurveyedHost, ...]:
    chosen, like = set(names), servers.like
    hosts: list[SurveyedHost] = []
    for block, entry in blocks.items():
        members = sorted(chosen.intersection(entry.hosts), key=natural_order)
        if len(members) > servers.hosts_per_rack:
            raise InputError(
                f"{entry.place}: {block} has {len(members):,} hosts, and a domain of {like.name} "
                f"has {servers.hosts_per_rack}. Split the block, or give "
                f"like=rs.domain({like.name!r}, size={len(members) * like.host_size})."
            )
        hosts += [SurveyedHost(name, block) for name in members]
    return tuple(hosts)


def _count_slots(
    leaves: dict[str, tuple[str, ...]], switches: dict[str, TopologyEntry], servers: ServerOptions
) -> int:
    """A host under more leaves than it has NICs splits each NIC into several ports."""
    host = max(leaves, key=lambda name: len(leaves[name]))
    count, nics = len(leaves[host]), servers.nics_per_host
    if count > nics and (count % nics or nics < servers.like.host_size):
        raise InputError(
            f"{switches[leaves[host][-1]].place}: {host} is under {count} switches, and a host of "
            f"{servers.like.name} has {nics} NICs. Give like= the servers that you have."
        )
    return max(count, nics)


def _trunks_that_do_not_block(
    switches: dict[str, TopologyEntry], nics: tuple[NicCable, ...]
) -> tuple[Trunk, ...]:
    """Each switch gets as many uplinks as downlinks, shared evenly among its parents."""
    parents = defaultdict(list)
    for name, entry in switches.items():
        for child in entry.switches:
            parents[child].append(name)
    downlinks, trunks = Counter(one.switch for one in nics), list[Trunk]()
    for name in switches:
        for parent in parents[name]:
            cables = -(-downlinks[name] // len(parents[name]))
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
        notes[0] += f" If some hosts have no GPUs, name the others in {HOW_TO_NAME_HOSTS}."
    entries = topology.switches | topology.blocks
    if empty := [name for name, one in entries.items() if not (one.hosts or one.switches)]:
        notes.append(f"Nothing is listed under {some_names(empty)}: left out.")
    if topology.has_link_speeds:
        notes.append("LinkSpeed has no unit, and is passed over here as it is in Slurm.")
    if topology.blocks and servers.hosts_per_rack == 1:
        notes.append(
            f"A host of {like.name} is a whole NVLink domain, so a block is only a group of hosts. "
            "If the blocks are racks, give like='gb200-nvl72' or another rack."
        )
    if topology.blocks and not topology.switches:
        leaves = "a leaf for each rail" if servers.hosts_per_rack > 1 else "one leaf"
        notes.append(f"The file names no switches. Each block is given {leaves}, under one spine.")
    return notes
