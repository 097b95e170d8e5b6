"""Picks the compute NICs among the adapters of GPU hosts, and gives each NIC its slot.

Slots follow the order of the device names. That is the order on the PCI bus, and so the order of
the GPUs.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from statistics import mode
from typing import NamedTuple

from railsim._base.errors import InputError
from railsim.fabric.survey.peers import healthy_value
from railsim.formats.clusters.adapters import Adapter
from railsim.formats.clusters.host_lists import abbreviated_names, natural_order
from railsim.formats.clusters.servers import ServerOptions

AdaptersByHost = Mapping[str, list[Adapter]]
AdapterBySlot = dict[int, Adapter]
_HOW_TO_NAME_NICS = "nics= (--nics for railsim wiring)"
# The compute NICs of NVIDIA's DGX servers. They are used if the cabling does not show which ports
# are for compute.
_KNOWN_SERVERS = [
    {f"mlx5_{number}" for number in numbers}
    for numbers in ((0, 3, 4, 5, 6, 9, 10, 11), (4, 7, 8, 9, 10, 13, 14, 15))
] + [{f"ibp{bus}s0" for bus in (24, 64, 79, 94, 154, 192, 206, 220)}]


class DevicePort(NamedTuple):
    """A port's name within its host, which is the same in all hosts that are built alike."""

    device: str
    port: int
    """The adapter's port number, or 0 if adapters of this name usually have one linked port."""

    def __str__(self) -> str:
        return f"{self.device} port {self.port}" if self.port else self.device


class ComputeNics(NamedTuple):
    """The compute NICs of each host. `slots` counts those of a host that has none missing."""

    slots: int
    slots_by_host: dict[str, AdapterBySlot]
    notes: list[str]


def compute_nics(
    hosts: AdaptersByHost, storage_leaves: set[str], servers: ServerOptions
) -> ComputeNics:
    """Assigns the compute NICs of each GPU host to slots.

    Hosts that name their devices alike, such as `mlx5_0` or `ibp24s0`, form a family. The largest
    family decides which ports are for compute, and the other families are matched to it.
    `storage_leaves` are the switches that have many adapters of hosts without GPUs.
    """
    ports_of = _by_device_port(hosts)
    families = defaultdict(list)
    for host, ports in ports_of.items():
        families[mode(re.split(r"\d", port.device)[0] for port in ports)].append(host)
    main_family, *other_families = sorted(families.values(), key=len, reverse=True)
    main_hosts = [ports_of[host] for host in main_family]
    all_ports = _usual_ports(main_hosts, servers.nics_per_host)
    if servers.nics:
        compute_ports = _ports_named_by_user(servers.nics, list(ports_of.values()))
    else:
        compute_ports = _compute_ports(all_ports, main_hosts, storage_leaves, servers)
    n_slots = len(compute_ports)
    if n_slots > servers.like.host_size and n_slots % servers.like.host_size:
        raise InputError(
            f"{n_slots} compute ports cannot be shared evenly among the "
            f"{servers.like.host_size} GPUs of a host. Check like= and {_HOW_TO_NAME_NICS}."
        )
    slots_by_host = {
        host: {slot: ports[port] for slot, port in enumerate(compute_ports)}
        for host, ports in ports_of.items()
        if all(port in ports for port in compute_ports)
    }
    slot_of_leaf = _usual_slot_of_leaves(slots_by_host)
    other_ports = [port for port in all_ports if port not in compute_ports]
    for family in [main_family, *other_families]:
        family_hosts = [ports_of[host] for host in family]
        is_named_by_user = servers.nics and family_hosts[0].keys() & set(compute_ports)
        if family is main_family or is_named_by_user:
            family_ports = compute_ports
        else:
            family_ports = _compute_ports_of_family(family_hosts, n_slots, slot_of_leaf, servers)
        for host in family:
            if host not in slots_by_host:
                slots_by_host[host] = _slots_of_irregular_host(
                    ports_of[host], family_ports, set(other_ports), slot_of_leaf, n_slots
                )
    notes = []
    if other_ports and not servers.nics:
        notes.append(
            f"Each host's compute NICs are taken to be {', '.join(map(str, compute_ports))}. Its "
            f"{', '.join(map(str, other_ports))} are left out. To change that, give "
            f"{_HOW_TO_NAME_NICS}."
        )
    return ComputeNics(n_slots, slots_by_host, notes)


def _by_device_port(hosts: AdaptersByHost) -> dict[str, dict[DevicePort, Adapter]]:
    """Keys each host's adapters by their `DevicePort`.

    If several adapters of a host have the same name, they are numbered in the order of the switch
    ports that they are cabled to.
    """
    linked_ports = Counter(adapter.guid for adapters in hosts.values() for adapter in adapters)
    counts_by_device = defaultdict(list)
    for adapters in hosts.values():
        for adapter in adapters:
            counts_by_device[adapter.device].append(linked_ports[adapter.guid])
    is_multi_port = {
        device: healthy_value(counts) > 1 for device, counts in counts_by_device.items()
    }
    ports_of: dict[str, dict[DevicePort, Adapter]] = {}
    for host, adapters in hosts.items():
        ports_of[host] = {}
        devices = {adapter.device for adapter in adapters}
        is_ambiguous = len(devices) < len({adapter.guid for adapter in adapters})
        if is_ambiguous:
            adapters = sorted(
                adapters, key=lambda adapter: (natural_order(adapter.switch), adapter.port)
            )
        for index, adapter in enumerate(adapters):
            device = f"adapter {index}" if is_ambiguous else adapter.device.lower()
            port = adapter.adapter_port if is_multi_port[adapter.device] else 0
            ports_of[host].setdefault(DevicePort(device, port), adapter)
    return ports_of


def _sorted_ports(ports: Mapping[DevicePort, object]) -> list[DevicePort]:
    return sorted(ports, key=lambda port: (natural_order(port.device), port.port))


def _usual_ports(hosts: list[dict[DevicePort, Adapter]], wanted: int) -> list[DevicePort]:
    """Returns the ports that a healthy host has.

    That is the commonest set of ports, unless that set looks like what faults have left of a larger
    set: it does not have the `wanted` size, and at least a third of the hosts have each port of the
    larger set.
    """
    hosts_by_set = Counter(frozenset(ports) for ports in hosts)
    best = max(
        hosts_by_set, key=lambda ports: (hosts_by_set[ports], len(ports) == wanted, len(ports))
    )
    hosts_by_port = Counter(port for ports in hosts for port in ports)
    for larger in sorted((ports for ports in hosts_by_set if ports > best), key=len):
        if len(best) != wanted and all(3 * hosts_by_port[port] >= len(hosts) for port in larger):
            best = larger
    return _sorted_ports(dict.fromkeys(best))


def _ports_named_by_user(
    names: list[str], hosts: list[dict[DevicePort, Adapter]]
) -> list[DevicePort]:
    known = _sorted_ports({port: None for ports in hosts for port in ports})
    compute_ports = []
    for name in names:
        if not (found := [port for port in known if port.device == name.lower()]):
            devices = abbreviated_names(list(dict.fromkeys(port.device for port in known)), 16)
            raise InputError(f"nics holds {name!r}, which no GPU host has. Use some of {devices}.")
        compute_ports += found
    return compute_ports


def _compute_ports(
    ports: list[DevicePort],
    hosts: list[dict[DevicePort, Adapter]],
    storage_leaves: set[str],
    servers: ServerOptions,
) -> list[DevicePort]:
    """Leaves out the storage and management ports, by the first trait that sets them apart.

    The traits are a port's speed, how many of a host's ports share its leaf, whether a DGX uses it
    for compute, how many ports its device has, and whether its leaf serves storage.
    """
    wanted = servers.nics_per_host
    adapters = {port: [host[port] for host in hosts if port in host] for port in ports}
    speeds = {
        port: healthy_value(adapter.bandwidth for adapter in adapters[port]) for port in ports
    }
    fastest = [port for port in ports if speeds[port] == max(speeds.values())]
    if len(ports) <= wanted:
        is_uneven = wanted % len(ports) and not wanted % len(fastest)
        return fastest if is_uneven and 2 * len(fastest) > len(ports) else ports
    if len(fastest) % wanted == 0:
        return fastest
    leaves = {port: mode(adapter.switch for adapter in adapters[port]) for port in ports}
    per_leaf = Counter(leaves.values())
    per_device = Counter(port.device for port in ports)
    traits: list[Callable[[DevicePort], Hashable]] = [
        lambda port: per_leaf[leaves[port]],
        *(_is_among(known) for known in _KNOWN_SERVERS),
        lambda port: per_device[port.device],
        lambda port: leaves[port] in storage_leaves,
    ]
    for trait in traits:
        ports_by_trait = defaultdict(list)
        for port in ports:
            ports_by_trait[trait(port)].append(port)
        if (
            len(fitting := [alike for alike in ports_by_trait.values() if len(alike) == wanted])
            == 1
        ):
            return fitting[0]
    if len(ports) <= servers.like.host_size:
        return ports
    raise InputError(
        f"The GPU hosts have {len(ports)} ports ({abbreviated_names([*map(str, ports)], 16)}), "
        f"but a host of {servers.like.name} has {wanted} compute NICs. "
        "The file does not show which ports "
        f"those are. Name the compute NICs in the order of their GPUs in {_HOW_TO_NAME_NICS}."
    )


def _is_among(devices: set[str]) -> Callable[[DevicePort], bool]:
    return lambda port: port.device in devices


def _usual_slot_of_leaves(slots_by_host: Mapping[str, AdapterBySlot]) -> dict[str, int]:
    """Maps each leaf that serves one rail to the slot that most of its NICs have."""
    slot_counts: dict[str, Counter[int]] = defaultdict(Counter)
    for slots in slots_by_host.values():
        for slot, adapter in slots.items():
            slot_counts[adapter.switch][slot] += 1
    return {
        leaf: slot
        for leaf, counts in slot_counts.items()
        for slot, count in counts.most_common(1)
        if 2 * count > counts.total()
    }


def _compute_ports_of_family(
    hosts: list[dict[DevicePort, Adapter]],
    slots: int,
    slot_of_leaf: Mapping[str, int],
    servers: ServerOptions,
) -> list[DevicePort]:
    """Returns the compute ports, by slot, of hosts that name their devices unlike most hosts.

    The list is empty if no choice of ports fills the slots.
    """
    ports = _usual_ports(hosts, servers.nics_per_host)
    leaves = {port: mode(host[port].switch for host in hosts if port in host) for port in ports}
    by_slot = {slot_of_leaf[leaf]: port for port, leaf in leaves.items() if leaf in slot_of_leaf}
    if len(by_slot) == slots:
        return [by_slot[slot] for slot in range(slots)]
    if len(ports) > slots:
        ports = _compute_ports(ports, hosts, set(), servers)
    return ports if len(ports) == slots else []


def _slots_of_irregular_host(
    ports: dict[DevicePort, Adapter],
    compute_ports: list[DevicePort],
    other_ports: set[DevicePort],
    slot_of_leaf: Mapping[str, int],
    slots: int,
) -> AdapterBySlot:
    """Assigns the slots of a host that lacks some of the usual ports.

    A NIC that falls off the PCI bus renumbers the NICs after it. So device names decide only if the
    leaves do not show the slots.
    """
    by_name = {slot: ports[port] for slot, port in enumerate(compute_ports) if port in ports}
    if len(by_name) == slots:
        return by_name
    adapters = [ports[port] for port in _sorted_ports(ports)]
    on_rails = [
        (slot_of_leaf[adapter.switch], adapter)
        for adapter in adapters
        if adapter.switch in slot_of_leaf
    ]
    by_leaf = dict(on_rails)
    are_names_usual = ports.keys() <= {*compute_ports, *other_ports}
    is_in_slot_order = [slot for slot, _ in on_rails] == sorted(by_leaf)
    if len(by_leaf) >= max(len(by_name), 1) and (is_in_slot_order or not are_names_usual):
        return by_leaf
    if are_names_usual:
        return by_name
    fastest = sorted(adapters, key=lambda adapter: -adapter.bandwidth)[:slots]
    return dict(enumerate(adapter for adapter in adapters if adapter in fastest))
