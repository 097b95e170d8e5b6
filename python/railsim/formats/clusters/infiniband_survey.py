"""The survey of an InfiniBand fabric: its GPU hosts' compute NICs, and the switches between."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from railsim._base.errors import InputError
from railsim._base.files import errors_located_at
from railsim._base.units import format_gigabits
from railsim.fabric.survey.peers import usual
from railsim.fabric.survey.rails import RailLayout
from railsim.fabric.survey.records import NicCable, Survey, Trunk
from railsim.fabric.survey.switch_graph import SwitchGraph
from railsim.formats.clusters.adapters import Adapter, by_host, gpu_hosts, host_and_device
from railsim.formats.clusters.compute_nics import ComputeNics, Slots, compute_nics
from railsim.formats.clusters.host_lists import natural_order, some_names
from railsim.formats.clusters.ibnetdiscover import DumpedNode, DumpedPort, parse_ibnetdiscover
from railsim.formats.clusters.servers import HOW_TO_NAME_HOSTS, ServerOptions
from railsim.formats.clusters.unnamed_adapters import UnnamedAdapters

Dump = Mapping[str, DumpedNode]
# A managed switch writes its host name and model, and then the slot and number of its chip.
_MANAGED_SWITCH = re.compile(r"MF\d+;(?P<name>[^:]+):[^/]*(?P<chip>/.*)?", re.IGNORECASE)
_INSIDE_A_SWITCH = re.compile(r"aggregation node", re.IGNORECASE)
# Quantum switches of 40 and 64 ports count twice as many when their ports may be split.
_SPLIT_PORT_COUNTS = (80, 128)
# A pair of subnet managers often hangs from a compute leaf.
_MANAGERS_ON_A_LEAF = 2
_HOW_TO_NAME_ADAPTERS = (
    "Run rdma-ndd on the hosts, or give ibnetdiscover a --node-name-map with names such as "
    "'node01 mlx5_0'."
)


def read_ibnetdiscover(path: Path, text: str, servers: ServerOptions) -> Survey:
    dump = parse_ibnetdiscover(path, text)
    with errors_located_at(path):
        return _survey(dump, servers)


def _survey(dump: Dump, servers: ServerOptions) -> Survey:
    names = _switch_names(dump)
    hosts = by_host(_adapters(dump, names), servers.nics_per_host)
    unnamed = UnnamedAdapters(hosts.pop("", []))
    if not hosts:
        raise InputError(
            "No adapter on a switch names its host, so the hosts cannot be told apart. "
            + _HOW_TO_NAME_ADAPTERS
        )
    candidates = hosts if servers.hosts else gpu_hosts(hosts, servers.nics_per_host)
    chosen, notes = servers.chosen(candidates)
    others = sorted(hosts.keys() - set(chosen), key=natural_order)
    guests = Counter(one.switch for name in others for one in hosts[name])
    storage_leaves = {leaf for leaf, count in guests.items() if count > _MANAGERS_ON_A_LEAF}
    found = compute_nics({name: hosts[name] for name in chosen}, storage_leaves, servers)
    others += [name for name in chosen if not found.of_host[name]]
    goes_by = {name: name for name in chosen if found.of_host[name]}
    goes_by, on_unnamed = _with_unnamed(goes_by, found, unnamed, servers)
    nics = _cables({name: found.of_host[name] for name in goes_by})
    layout = _layout(nics, found.slots, servers)
    stripes = {host: n for n, stripe in enumerate(layout.stripes) for host in stripe.hosts}
    in_racks, on_racks = servers.in_racks(goes_by, stripes)
    whole = SwitchGraph.of(nics, _trunks(dump, names))
    graph = whole.without_idle_parts()
    radixes = {names[key]: _radix(dump[key]) for key in names if names[key] in graph.tiers}
    notes += [*_on_servers(nics, found.slots, servers), *found.notes, *on_racks, *on_unnamed]
    if others and not servers.hosts:
        notes.append(
            f"These hosts seem to have no GPUs, and are left out: {some_names(others)}. To change "
            f"that, name the GPU hosts in {HOW_TO_NAME_HOSTS}."
        )
    notes += _on_idle_parts([name for name in names.values() if name not in radixes], whole, graph)
    by_tier = sorted(radixes, key=graph.tiers.__getitem__)
    switches = {name: radixes[name] for name in by_tier}
    trunks = tuple(
        one.reversed() if graph.tiers[one.switch] > graph.tiers[one.peer] else one
        for one in graph.trunks
    )
    return Survey(in_racks, found.slots, switches, nics, trunks, tuple(notes))


def _switch_names(dump: Dump) -> dict[str, str]:
    """A distinct name for each switch's id, in the order of the names.

    Switches that share a name are told apart by their chips in a chassis, or else by their GUIDs.
    """
    forms = {}
    for key, node in dump.items():
        if node.kind == "switch":
            managed = _MANAGED_SWITCH.fullmatch(node.description.strip())
            name = managed["name"] if managed else " ".join(node.description.split()) or "switch"
            chip = (managed and managed["chip"]) or ""
            forms[key] = name, name + chip, f"{name} {_guid(key)}"
    uses = Counter(form for own in forms.values() for form in set(own))
    names = {key: next((one for one in own if uses[one] == 1), key) for key, own in forms.items()}
    return dict(sorted(names.items(), key=lambda pair: natural_order(pair[1])))


def _switch_ports(dump: Dump, names: Mapping[str, str]) -> Iterator[tuple[str, int, DumpedPort]]:
    """Each port of each switch. Should a cable's ends state different rates, the lower holds."""
    for key in names:
        for number, port in sorted(dump[key].ports.items()):
            back = dump[port.peer].ports[port.peer_port]
            is_slower = back.rate != port.rate and back.bandwidth < port.bandwidth
            yield key, number, port._replace(rate=back.rate) if is_slower else port


def _adapters(dump: Dump, names: Mapping[str, str]) -> Iterator[Adapter]:
    for key, number, port in _switch_ports(dump, names):
        node = dump[port.peer]
        if node.kind == "ca" and not _INSIDE_A_SWITCH.search(node.description):
            # ibnetdiscover applies a --node-name-map to a switch's ports, but not to a Ca's header.
            host, device = host_and_device(port.peer_description)
            if not host:
                host, device = host_and_device(node.description)
            where = port.peer_port, names[key], number
            yield Adapter(host, device, *where, port.bandwidth, port.rate, _guid(port.peer))


def _trunks(dump: Dump, names: Mapping[str, str]) -> Iterator[Trunk]:
    place = {key: number for number, key in enumerate(names)}
    for key, number, port in _switch_ports(dump, names):
        if place[key] < place.get(port.peer, -1):
            far = names[port.peer], port.peer_port
            yield Trunk(names[key], number, *far, port.bandwidth, port.rate)


def _with_unnamed(
    goes_by: dict[str, str], found: ComputeNics, unnamed: UnnamedAdapters, servers: ServerOptions
) -> tuple[dict[str, str], list[str]]:
    """Adds to `found` the adapters that name no host. Gives all the hosts in order, and notes."""
    if not (count := len(unnamed.left)):
        return goes_by, []
    named = _cables({name: found.of_host[name] for name in goes_by})
    layout = _layout(named, found.slots, servers)
    unnamed.complete(found.of_host, layout)
    followers: dict[str, list[str]] = {name: [] for name in goes_by}
    for stripe in layout.stripes if not servers.hosts else ():
        if len(stripe.slots) == found.slots:
            for name, (nearest, slots) in unnamed.whole_hosts(stripe, found.of_host).items():
                found.of_host[name] = slots
                followers[nearest].append(name)
    in_order = {host: name for name, own in followers.items() for host in (name, *own)}
    so_far = _cables({name: found.of_host[name] for name in in_order})
    unnamed.match_the_rest(found.of_host, _layout(so_far, found.slots, servers))
    if len(unnamed.left) > len(named) and not servers.hosts:
        raise InputError(
            f"{len(unnamed.left):,} adapters name no host, which is more than the {len(named):,} "
            f"compute NICs that do. {_HOW_TO_NAME_ADAPTERS} To go on without them, name the GPU "
            f"hosts in {HOW_TO_NAME_HOSTS}."
        )
    note = (
        f"Adapters that name no host: {count:,}. By their ports, {count - len(unnamed.left):,} are "
        f"taken to be compute NICs, which adds {len(in_order) - len(goes_by):,} unnamed hosts. "
        f"Any others are left out. {_HOW_TO_NAME_ADAPTERS}"
    )
    return in_order, [note]


def _cables(of_host: Mapping[str, Slots]) -> tuple[NicCable, ...]:
    return tuple(
        NicCable(host, slot, one.device or one.guid, one.switch, one.port, one.bandwidth, one.rate)
        for host, slots in of_host.items()
        for slot, one in sorted(slots.items())
    )


def _layout(nics: tuple[NicCable, ...], slots: int, servers: ServerOptions) -> RailLayout:
    hosts = dict.fromkeys(one.host for one in nics)
    return RailLayout.of(hosts, nics, slots, servers.like.host_size)


def _radix(switch: DumpedNode) -> int:
    """Its ports at its widest link. An odd last port leads to its own aggregation node."""
    ports = switch.port_count - switch.port_count % 2
    has_whole_ports = any(
        one.rate.startswith("4x") for n, one in switch.ports.items() if n <= ports
    )
    return ports // 2 if ports in _SPLIT_PORT_COUNTS and has_whole_ports else ports


def _on_servers(nics: tuple[NicCable, ...], slots: int, servers: ServerOptions) -> list[str]:
    like, speed = servers.like, usual(one.bandwidth for one in nics)
    if (slots, speed) == (servers.nics_per_host, like.nic_bandwidth):
        return []
    shared = ", and GPUs side by side to share a NIC" if slots < like.host_size else ""
    return [
        f"The file's hosts have {slots} × {format_gigabits(speed)} for compute, where {like.name} "
        f"has {servers.nics_per_host} × {format_gigabits(like.nic_bandwidth)}. The file's NICs are "
        f"used. Each host is assumed to have {like.host_size} GPUs{shared}. For other servers, "
        "give like=."
    ]


def _on_idle_parts(switches: list[str], whole: SwitchGraph, kept: SwitchGraph) -> list[str]:
    notes = []
    if switches:
        notes.append(f"No route between GPU hosts needs {some_names(switches)}: left out.")
    tiers = kept.tiers
    level = [one for one in whole.trunks if tiers.get(one.switch, 0) == tiers.get(one.peer)]
    if dropped := [
        f"{one.switch} to {one.peer}"
        for one in level
        if one.peer not in kept.neighbours[one.switch]
    ]:
        notes.append(
            "Routes go up and then down, so these cables within a tier are left out: "
            f"{some_names(dropped)}."
        )
    return notes


def _guid(key: str) -> str:
    return key.partition("-")[2] or key
