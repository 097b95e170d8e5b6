"""Picks the compute NICs among the adapters of GPU hosts, and gives each its slot.

Slots follow the order of the devices' names, which is that of the PCI bus, and so of the GPUs.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from statistics import mode
from typing import NamedTuple

from railsim._base.errors import InputError
from railsim.fabric.survey.peers import usual
from railsim.formats.clusters.adapters import Adapter
from railsim.formats.clusters.host_lists import natural_order, some_names
from railsim.formats.clusters.servers import ServerOptions

Hosts = Mapping[str, list[Adapter]]
Slots = dict[int, Adapter]
_HOW_TO_NAME_NICS = "nics= (--nics for railsim wiring)"
# The compute NICs of NVIDIA's own servers, for when the cabling does not set the others apart.
_KNOWN_SERVERS = [
    {f"mlx5_{number}" for number in numbers}
    for numbers in ((0, 3, 4, 5, 6, 9, 10, 11), (4, 7, 8, 9, 10, 13, 14, 15))
] + [{f"ibp{bus}s0" for bus in (24, 64, 79, 94, 154, 192, 206, 220)}]


class DevicePort(NamedTuple):
    """What a port is called in every host that is built and named alike."""

    device: str
    port: int
    """0 unless the host's adapters of this name usually have several ports linked."""

    def __str__(self) -> str:
        return f"{self.device} port {self.port}" if self.port else self.device


class ComputeNics(NamedTuple):
    slots: int
    of_host: dict[str, Slots]
    notes: list[str]


def compute_nics(hosts: Hosts, storage_leaves: set[str], servers: ServerOptions) -> ComputeNics:
    """`storage_leaves` are the switches that many adapters of hosts without GPUs are on."""
    named = _by_device_port(hosts)
    families = defaultdict(list)
    for host, ports in named.items():
        families[mode(re.split(r"\d", one.device)[0] for one in ports)].append(host)
    main, *others = sorted(families.values(), key=len, reverse=True)
    everything = _usual_ports([named[host] for host in main], servers.nics_per_host)
    if servers.nics:
        layout = _given_ports(servers.nics, list(named.values()))
    else:
        layout = _compute_ports(everything, [named[one] for one in main], storage_leaves, servers)
    if len(layout) > servers.like.host_size and len(layout) % servers.like.host_size:
        raise InputError(
            f"{len(layout)} compute ports cannot be shared evenly among the "
            f"{servers.like.host_size} GPUs of a host. Check like= and {_HOW_TO_NAME_NICS}."
        )
    of_host = {
        host: {slot: ports[one] for slot, one in enumerate(layout)}
        for host, ports in named.items()
        if all(one in ports for one in layout)
    }
    slot_of_leaf = _slots_of_leaves(of_host)
    spare = set(everything) - set(layout)
    for family in [main, *others]:
        own = layout
        if family is not main and not (servers.nics and named[family[0]].keys() & set(layout)):
            own = _aligned([named[host] for host in family], len(layout), slot_of_leaf, servers)
        for host in (one for one in family if one not in of_host):
            of_host[host] = _slots_of(named[host], own, spare, slot_of_leaf, len(layout))
    unused = [str(one) for one in everything if one not in layout]
    note = (
        f"Each host's compute NICs are taken to be {', '.join(map(str, layout))}. Its "
        f"{', '.join(unused)} are left out. To change that, give {_HOW_TO_NAME_NICS}."
    )
    return ComputeNics(len(layout), of_host, [note] if unused and not servers.nics else [])


def _by_device_port(hosts: Hosts) -> dict[str, dict[DevicePort, Adapter]]:
    """Adapters of one host that have the same name are numbered in the order of their cables."""
    ports_linked = Counter(one.guid for adapters in hosts.values() for one in adapters)
    counts = defaultdict(list)
    for adapters in hosts.values():
        for one in adapters:
            counts[one.device].append(ports_linked[one.guid])
    has_several = {device: usual(each) > 1 for device, each in counts.items()}
    named: dict[str, dict[DevicePort, Adapter]] = {}
    for host, adapters in hosts.items():
        named[host] = {}
        is_ambiguous = len({one.device for one in adapters}) < len({one.guid for one in adapters})
        if is_ambiguous:
            adapters = sorted(adapters, key=lambda one: (natural_order(one.switch), one.port))
        for place, one in enumerate(adapters):
            device = f"adapter {place}" if is_ambiguous else one.device.lower()
            key = DevicePort(device, one.own_port if has_several[one.device] else 0)
            named[host].setdefault(key, one)
    return named


def _in_order(ports: Mapping[DevicePort, object]) -> list[DevicePort]:
    return sorted(ports, key=lambda one: (natural_order(one.device), one.port))


def _usual_ports(hosts: list[dict[DevicePort, Adapter]], wanted: int) -> list[DevicePort]:
    """The commonest set of ports, or a larger one of which that is what faults have left."""
    sets = Counter(frozenset(ports) for ports in hosts)
    best = max(sets, key=lambda ports: (sets[ports], len(ports) == wanted, len(ports)))
    seen = Counter(port for ports in hosts for port in ports)
    for larger in sorted((ports for ports in sets if ports > best), key=len):
        if len(best) != wanted and all(3 * seen[port] >= len(hosts) for port in larger):
            best = larger
    return _in_order(dict.fromkeys(best))


def _given_ports(names: list[str], hosts: list[dict[DevicePort, Adapter]]) -> list[DevicePort]:
    known = _in_order({port: None for ports in hosts for port in ports})
    layout = []
    for name in names:
        if not (found := [port for port in known if port.device == name.lower()]):
            devices = some_names(list(dict.fromkeys(port.device for port in known)), 16)
            raise InputError(f"nics holds {name!r}, which no GPU host has. Use some of {devices}.")
        layout += found
    return layout


def _compute_ports(
    ports: list[DevicePort],
    hosts: list[dict[DevicePort, Adapter]],
    storage_leaves: set[str],
    servers: ServerOptions,
) -> list[DevicePort]:
    """Leaves out a host's storage and management ports, by whatever sets them apart."""
    wanted = servers.nics_per_host
    seen = {port: [own[port] for own in hosts if port in own] for port in ports}
    speeds = {port: usual(one.bandwidth for one in seen[port]) for port in ports}
    fastest = [port for port in ports if speeds[port] == max(speeds.values())]
    if len(ports) <= wanted:
        is_uneven = wanted % len(ports) and not wanted % len(fastest)
        return fastest if is_uneven and 2 * len(fastest) > len(ports) else ports
    if len(fastest) % wanted == 0:
        return fastest
    leaves = {port: mode(one.switch for one in seen[port]) for port in ports}
    per_leaf = Counter(leaves.values())
    per_device = Counter(port.device for port in ports)
    traits: list[Callable[[DevicePort], Hashable]] = [
        lambda port: per_leaf[leaves[port]],
        *(_is_among(known) for known in _KNOWN_SERVERS),
        lambda port: per_device[port.device],
        lambda port: leaves[port] in storage_leaves,
    ]
    for trait in traits:
        kinds = defaultdict(list)
        for port in ports:
            kinds[trait(port)].append(port)
        if len(fitting := [kind for kind in kinds.values() if len(kind) == wanted]) == 1:
            return fitting[0]
    if len(ports) <= servers.like.host_size:
        return ports
    raise InputError(
        f"The GPU hosts have {len(ports)} ports ({some_names([*map(str, ports)], 16)}), and one of "
        f"{servers.like.name} has {wanted} compute NICs. Nothing in the file sets the others "
        f"apart. Name the compute NICs in the order of their GPUs in {_HOW_TO_NAME_NICS}."
    )


def _is_among(devices: set[str]) -> Callable[[DevicePort], bool]:
    return lambda port: port.device in devices


def _slots_of_leaves(of_host: Mapping[str, Slots]) -> dict[str, int]:
    """The slot that most NICs on a leaf have, for the leaves that serve one rail."""
    seen: dict[str, Counter[int]] = defaultdict(Counter)
    for slots in of_host.values():
        for slot, adapter in slots.items():
            seen[adapter.switch][slot] += 1
    return {
        leaf: slot
        for leaf, counts in seen.items()
        for slot, count in counts.most_common(1)
        if 2 * count > counts.total()
    }


def _aligned(
    hosts: list[dict[DevicePort, Adapter]],
    slots: int,
    slot_of_leaf: Mapping[str, int],
    servers: ServerOptions,
) -> list[DevicePort]:
    """The compute ports of hosts that name their devices in another way, by slot, if any fit."""
    ports = _usual_ports(hosts, servers.nics_per_host)
    leaves = {port: mode(own[port].switch for own in hosts if port in own) for port in ports}
    by_slot = {slot_of_leaf[leaf]: port for port, leaf in leaves.items() if leaf in slot_of_leaf}
    if len(by_slot) == slots:
        return [by_slot[slot] for slot in range(slots)]
    if len(ports) > slots:
        ports = _compute_ports(ports, hosts, set(), servers)
    return ports if len(ports) == slots else []


def _slots_of(
    ports: dict[DevicePort, Adapter],
    layout: list[DevicePort],
    spare: set[DevicePort],
    slot_of_leaf: Mapping[str, int],
    slots: int,
) -> Slots:
    """The slots of a host that is not like most.

    A NIC that falls off the PCI bus renumbers those after it, so names count only where the
    leaves do not tell.
    """
    by_name = {slot: ports[one] for slot, one in enumerate(layout) if one in ports}
    if len(by_name) == slots:
        return by_name
    adapters = [ports[one] for one in _in_order(ports)]
    on_rails = [(slot_of_leaf[one.switch], one) for one in adapters if one.switch in slot_of_leaf]
    by_leaf = dict(on_rails)
    are_names_usual = ports.keys() <= {*layout, *spare}
    is_orderly = [slot for slot, _ in on_rails] == sorted(by_leaf)
    if len(by_leaf) >= max(len(by_name), 1) and (is_orderly or not are_names_usual):
        return by_leaf
    if are_names_usual:
        return by_name
    fastest = sorted(adapters, key=lambda one: -one.bandwidth)[:slots]
    return dict(enumerate(one for one in adapters if one in fastest))
