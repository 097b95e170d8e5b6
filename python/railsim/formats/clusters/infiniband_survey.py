"""Makes a survey from an ibnetdiscover dump: the GPU hosts' compute NICs, and their switches."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from railsim._base.errors import InputError
from railsim._base.files import errors_located_at
from railsim._base.units import format_gigabits
from railsim.fabric.survey.peers import healthy_value
from railsim.fabric.survey.rails import RailLayout
from railsim.fabric.survey.records import NicCable, Survey, Trunk
from railsim.fabric.survey.switch_graph import SwitchGraph
from railsim.formats.clusters.adapters import Adapter, adapters_by_host, gpu_hosts, host_and_device
from railsim.formats.clusters.compute_nics import ComputeNics, compute_nics
from railsim.formats.clusters.host_lists import abbreviated_names, natural_order
from railsim.formats.clusters.ibnetdiscover import DumpedNode, DumpedPort, parse_ibnetdiscover
from railsim.formats.clusters.servers import HOW_TO_NAME_HOSTS, ServerOptions
from railsim.formats.clusters.unnamed_adapters import UnnamedAdapters

_NodesById = Mapping[str, DumpedNode]
# A managed switch writes its host name and model, and then the slot and number of its chip.
_MANAGED_SWITCH = re.compile(r"MF\d+;(?P<name>[^:]+):[^/]*(?P<chip>/.*)?", re.IGNORECASE)
_INSIDE_A_SWITCH = re.compile(r"aggregation node", re.IGNORECASE)
# Quantum switches of 40 and 64 ports report twice as many ports when they are set up for splitting.
_SPLIT_PORT_COUNTS = (80, 128)
# A pair of subnet managers is often cabled to a compute leaf. More than that suggests storage.
_MAX_MANAGERS_PER_LEAF = 2
_HOW_TO_NAME_ADAPTERS = (
    "Run rdma-ndd on the hosts, or give ibnetdiscover a --node-name-map with names such as "
    "'node01 mlx5_0'."
)


def read_ibnetdiscover(path: Path, text: str, servers: ServerOptions) -> Survey:
    dump = parse_ibnetdiscover(path, text)
    with errors_located_at(path):
        return _survey(dump, servers)


def _survey(dump: _NodesById, servers: ServerOptions) -> Survey:
    names = _switch_names(dump)
    hosts = adapters_by_host(_adapters(dump, names), servers.nics_per_host)
    unnamed = UnnamedAdapters(hosts.pop("", []))
    if not hosts:
        raise InputError(
            "No adapter on a switch names its host, so the hosts cannot be told apart. "
            + _HOW_TO_NAME_ADAPTERS
        )

    # Find the GPU hosts and their compute NICs.
    candidates = hosts if servers.hosts else gpu_hosts(hosts, servers.nics_per_host)
    chosen, notes = servers.choose_hosts(candidates)
    other_hosts = sorted(hosts.keys() - set(chosen), key=natural_order)
    other_adapters = Counter(adapter.switch for name in other_hosts for adapter in hosts[name])
    storage_leaves = {
        leaf for leaf, count in other_adapters.items() if count > _MAX_MANAGERS_PER_LEAF
    }
    compute = compute_nics({name: hosts[name] for name in chosen}, storage_leaves, servers)
    other_hosts += [name for name in chosen if not compute.slots_by_host[name]]
    named_hosts = [name for name in chosen if compute.slots_by_host[name]]
    reference_names, unnamed_notes = _place_unnamed_adapters(named_hosts, compute, unnamed, servers)
    nics = _nic_cables(reference_names, compute)

    # Group the hosts into racks.
    stripes = _rail_layout(nics, compute.slots, servers).stripes
    stripe_of = {host: number for number, stripe in enumerate(stripes) for host in stripe.hosts}
    surveyed_hosts, rack_notes = servers.in_racks(reference_names, stripe_of)

    # Keep the switches that routes between those hosts need.
    whole_graph = SwitchGraph.of(nics, _trunks(dump, names))
    graph = whole_graph.without_idle_parts()
    radixes = {
        name: _radix(dump[node_id]) for node_id, name in names.items() if name in graph.tiers
    }
    switches = {name: radixes[name] for name in sorted(radixes, key=graph.tiers.__getitem__)}
    upward_trunks = tuple(
        trunk.reversed() if graph.tiers[trunk.switch] > graph.tiers[trunk.peer] else trunk
        for trunk in graph.trunks
    )

    notes += _notes_on_servers(nics, compute.slots, servers)
    notes += [*compute.notes, *rack_notes, *unnamed_notes]
    if other_hosts and not servers.hosts:
        notes.append(
            "These hosts seem to have no GPUs, and are left out: "
            f"{abbreviated_names(other_hosts)}. "
            f"To change that, name the GPU hosts in {HOW_TO_NAME_HOSTS}."
        )
    idle_switches = [name for name in names.values() if name not in radixes]
    notes += _notes_on_idle_parts(idle_switches, whole_graph, graph)
    return Survey(surveyed_hosts, compute.slots, switches, nics, upward_trunks, tuple(notes))


def _switch_names(dump: _NodesById) -> dict[str, str]:
    """Maps each switch's id to a distinct name. The result is sorted by name.

    Switches that share a name are told apart by their chips in a chassis, or else by their GUIDs.
    """
    candidates = {}
    for node_id, node in dump.items():
        if node.kind != "switch":
            continue
        if managed := _MANAGED_SWITCH.fullmatch(node.description.strip()):
            name = managed["name"]
            chip = managed["chip"] or ""
        else:
            name = " ".join(node.description.split()) or "switch"
            chip = ""
        candidates[node_id] = [name, name + chip, f"{name} {_guid(node_id)}"]
    uses = Counter(name for options in candidates.values() for name in set(options))
    names = {
        node_id: next((name for name in options if uses[name] == 1), node_id)
        for node_id, options in candidates.items()
    }
    by_name = sorted(names, key=lambda node_id: natural_order(names[node_id]))
    return {node_id: names[node_id] for node_id in by_name}


def _switch_ports(
    dump: _NodesById, names: Mapping[str, str]
) -> Iterator[tuple[str, int, DumpedPort]]:
    """Yields the switch's id, the port's number and the port, for each port of each switch.

    If the two ends of a cable state different rates, the lower rate is used.
    """
    for node_id in names:
        for number, port in sorted(dump[node_id].ports.items()):
            far_end = dump[port.peer].ports[port.peer_port]
            is_slower = far_end.rate != port.rate and far_end.bandwidth < port.bandwidth
            yield node_id, number, port._replace(rate=far_end.rate) if is_slower else port


def _adapters(dump: _NodesById, names: Mapping[str, str]) -> Iterator[Adapter]:
    for node_id, number, port in _switch_ports(dump, names):
        node = dump[port.peer]
        if node.kind == "ca" and not _INSIDE_A_SWITCH.search(node.description):
            # ibnetdiscover applies a --node-name-map to a switch's ports, but not to a Ca's header.
            host, device = host_and_device(port.peer_description)
            if not host:
                host, device = host_and_device(node.description)
            yield Adapter(
                host=host,
                device=device,
                adapter_port=port.peer_port,
                switch=names[node_id],
                port=number,
                bandwidth=port.bandwidth,
                rate=port.rate,
                guid=_guid(port.peer),
            )


def _trunks(dump: _NodesById, names: Mapping[str, str]) -> Iterator[Trunk]:
    """Yields each cable between two switches once."""
    index = {node_id: number for number, node_id in enumerate(names)}
    for node_id, number, port in _switch_ports(dump, names):
        if index[node_id] < index.get(port.peer, -1):
            peer = names[port.peer]
            yield Trunk(names[node_id], number, peer, port.peer_port, port.bandwidth, port.rate)


def _place_unnamed_adapters(
    named_hosts: list[str], compute: ComputeNics, unnamed: UnnamedAdapters, servers: ServerOptions
) -> tuple[dict[str, str], list[str]]:
    """Adds the adapters that name no host to `compute`, in existing hosts or in new hosts.

    Returns:
        A mapping from every host, in order, to the named host that it is or that it follows. The
        second value has a note if any adapter names no host.
    """
    if not (n_unnamed := len(unnamed.unplaced)):
        return {name: name for name in named_hosts}, []
    named_nics = _nic_cables(named_hosts, compute)
    layout = _rail_layout(named_nics, compute.slots, servers)
    unnamed.fill_missing_nics(compute.slots_by_host, layout)
    followers: dict[str, list[str]] = {name: [] for name in named_hosts}
    for stripe in layout.stripes:
        # If the user has named the GPU hosts, no further hosts are made.
        if not servers.hosts and len(stripe.slots) == compute.slots:
            for name, (nearest, slots) in unnamed.whole_hosts(
                stripe, compute.slots_by_host
            ).items():
                compute.slots_by_host[name] = slots
                followers[nearest].append(name)
    hosts = {host: name for name, new_hosts in followers.items() for host in (name, *new_hosts)}
    layout = _rail_layout(_nic_cables(hosts, compute), compute.slots, servers)
    unnamed.match_the_rest(compute.slots_by_host, layout)
    n_unplaced = len(unnamed.unplaced)
    if n_unplaced > len(named_nics) and not servers.hosts:
        raise InputError(
            f"{n_unplaced:,} adapters name no host, which is more than the {len(named_nics):,} "
            f"compute NICs that do. {_HOW_TO_NAME_ADAPTERS} To go on without them, name the GPU "
            f"hosts in {HOW_TO_NAME_HOSTS}."
        )
    note = (
        f"Adapters that name no host: {n_unnamed:,}. Judging by their ports, "
        f"{n_unnamed - n_unplaced:,} are taken to be compute NICs, which adds "
        f"{len(hosts) - len(named_hosts):,} unnamed hosts. Any others are left out. "
        f"{_HOW_TO_NAME_ADAPTERS}"
    )
    return hosts, [note]


def _nic_cables(hosts: Iterable[str], compute: ComputeNics) -> tuple[NicCable, ...]:
    return tuple(
        NicCable(host, slot, nic.device or nic.guid, nic.switch, nic.port, nic.bandwidth, nic.rate)
        for host in hosts
        for slot, nic in sorted(compute.slots_by_host[host].items())
    )


def _rail_layout(nics: tuple[NicCable, ...], slots: int, servers: ServerOptions) -> RailLayout:
    hosts = dict.fromkeys(nic.host for nic in nics)
    return RailLayout.of(hosts, nics, slots, servers.like.host_size)


def _radix(switch: DumpedNode) -> int:
    """Counts a switch's ports at the width of its widest link.

    If the reported count is odd, the last port leads to the switch's built-in aggregation node.
    """
    ports = switch.port_count - switch.port_count % 2
    has_unsplit_ports = any(
        port.rate.startswith("4x") for number, port in switch.ports.items() if number <= ports
    )
    return ports // 2 if ports in _SPLIT_PORT_COUNTS and has_unsplit_ports else ports


def _notes_on_servers(nics: tuple[NicCable, ...], slots: int, servers: ServerOptions) -> list[str]:
    """Returns a note if the file's hosts have other NICs than the servers of `like`."""
    like = servers.like
    speed = healthy_value(nic.bandwidth for nic in nics)
    if (slots, speed) == (servers.nics_per_host, like.nic_bandwidth):
        return []
    shared = ", with adjacent GPUs sharing a NIC" if slots < like.host_size else ""
    return [
        f"The file's hosts have {slots} × {format_gigabits(speed)} for compute, where {like.name} "
        f"has {servers.nics_per_host} × {format_gigabits(like.nic_bandwidth)}. The file's NICs are "
        f"used. Each host is assumed to have {like.host_size} GPUs{shared}. For other servers, "
        "give like=."
    ]


def _notes_on_idle_parts(switches: list[str], whole: SwitchGraph, kept: SwitchGraph) -> list[str]:
    notes = []
    if switches:
        notes.append(
            f"No route between GPU hosts needs {abbreviated_names(switches)}. "
            "Such switches are left out."
        )
    tiers = kept.tiers
    within_a_tier = [
        trunk for trunk in whole.trunks if tiers.get(trunk.switch, 0) == tiers.get(trunk.peer)
    ]
    if dropped := [
        f"{trunk.switch} to {trunk.peer}"
        for trunk in within_a_tier
        if trunk.peer not in kept.neighbours[trunk.switch]
    ]:
        notes.append(
            "Routes go up and then down, so these cables within a tier are left out: "
            f"{abbreviated_names(dropped)}."
        )
    return notes


def _guid(node_id: str) -> str:
    return node_id.partition("-")[2] or node_id
