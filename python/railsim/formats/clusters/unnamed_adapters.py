"""Finds the hosts of adapters that still have their factory description, from their ports.

A site usually cables a host to the same port number on each of its leaves, or to adjacent ports on
one leaf.
"""

from collections import defaultdict
from collections.abc import Iterable
from statistics import mode

from railsim.fabric.survey.rails import HostSlot, RailLayout, Stripe
from railsim.formats.clusters.adapters import Adapter
from railsim.formats.clusters.compute_nics import AdapterBySlot


class UnnamedAdapters:
    """The adapters that name no host. Its methods move them from `unplaced` into hosts' slots."""

    def __init__(self, adapters: Iterable[Adapter]) -> None:
        self.unplaced = {(adapter.switch, adapter.port): adapter for adapter in adapters}
        """The adapters that have no host yet, by their switch and its port."""
        self._ports_of_switch: dict[str, list[int]] = defaultdict(list)
        for switch, port in self.unplaced:
            self._ports_of_switch[switch].append(port)

    def fill_missing_nics(
        self, slots_by_host: dict[str, AdapterBySlot], layout: RailLayout
    ) -> None:
        """Gives each host that lacks a NIC the adapter on the port where that NIC belongs."""
        for seat, leaf in layout.homes().items():
            slots = slots_by_host[seat.host]
            if seat.slot in slots:
                continue
            ports_on_leaf = [adapter.port for adapter in slots.values() if adapter.switch == leaf]
            adjacent_ports = [port + step for port in ports_on_leaf for step in (1, -1)]
            for port in adjacent_ports or [mode(adapter.port for adapter in slots.values())]:
                if (leaf, port) in self.unplaced:
                    slots[seat.slot] = self.unplaced.pop((leaf, port))
                    break

    def whole_hosts(
        self, stripe: Stripe, slots_by_host: dict[str, AdapterBySlot]
    ) -> dict[str, tuple[str, AdapterBySlot]]:
        """Makes a new host from the adapters that share a port number on most leaves of a stripe.

        Returns:
            For each new host's name, the named host on the nearest port and the new host's slots.
        """
        seats = (HostSlot(stripe.hosts[0], slot) for slot in stripe.slots)
        leaves = {seat.slot: stripe.homes[seat] for seat in seats if seat in stripe.homes}
        if not stripe.has_rails or len(set(leaves.values())) < len(leaves):
            return {}
        host_by_port = {
            mode(adapter.port for adapter in slots_by_host[host].values()): host
            for host in stripe.hosts
        }
        hosts = {}
        ports = sorted({port for leaf, port in self.unplaced if leaf in leaves.values()})
        # If cables were moved between ports, the remaining adapters still add up to whole hosts.
        # So further rounds take an adapter from any port.
        any_port = [None] * len(ports)
        for port in [*ports, *any_port]:
            found = {
                slot: key for slot, leaf in leaves.items() if (key := self._unplaced_on(leaf, port))
            }
            if 2 * len(found) > len(stripe.slots):
                slots = {slot: self.unplaced.pop(key) for slot, key in found.items()}
                first = slots[min(slots)]
                _, nearest = min((abs(other - first.port), other) for other in host_by_port)
                hosts[f"unnamed-{first.guid}"] = host_by_port[nearest], slots
        return hosts

    def match_the_rest(self, slots_by_host: dict[str, AdapterBySlot], layout: RailLayout) -> None:
        """Pairs a leaf's remaining adapters with its missing NICs, if their numbers are equal."""
        lacking = defaultdict(list)
        for seat, leaf in layout.homes().items():
            if seat.slot not in slots_by_host[seat.host]:
                lacking[leaf].append(seat)
        for leaf, seats in lacking.items():
            spare = [
                (leaf, port)
                for port in self._ports_of_switch[leaf]
                if (leaf, port) in self.unplaced
            ]
            if len(seats) == len(spare):
                for seat, key in zip(seats, spare, strict=True):
                    slots_by_host[seat.host][seat.slot] = self.unplaced.pop(key)

    def _unplaced_on(self, leaf: str, port: int | None) -> tuple[str, int] | None:
        """Returns the key of an unplaced adapter on a leaf's port, or on any port for None."""
        ports = self._ports_of_switch[leaf] if port is None else [port]
        return next(((leaf, number) for number in ports if (leaf, number) in self.unplaced), None)
