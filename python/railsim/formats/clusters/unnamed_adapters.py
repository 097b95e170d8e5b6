"""Finds the hosts of adapters that still have their factory description, from their ports.

A site cables a host to the same port of each of its leaves, or to ports side by side on one leaf.
"""

from collections import defaultdict
from collections.abc import Iterable
from statistics import mode

from railsim.fabric.survey.rails import RailLayout, Seat, Stripe
from railsim.formats.clusters.adapters import Adapter
from railsim.formats.clusters.compute_nics import Slots


class UnnamedAdapters:
    def __init__(self, adapters: Iterable[Adapter]) -> None:
        self.left = {(one.switch, one.port): one for one in adapters}
        """Those that have no host yet, by their switch and its port."""
        self._ports: dict[str, list[int]] = defaultdict(list)
        for switch, port in self.left:
            self._ports[switch].append(port)

    def complete(self, of_host: dict[str, Slots], layout: RailLayout) -> None:
        """Gives a host that lacks a NIC the adapter on the port where that NIC belongs."""
        for seat, leaf in layout.homes().items():
            slots = of_host[seat.host]
            if seat.slot in slots:
                continue
            beside = [one.port for one in slots.values() if one.switch == leaf]
            ports = [port + step for port in beside for step in (1, -1)]
            for port in ports or [mode(one.port for one in slots.values())]:
                if (leaf, port) in self.left:
                    slots[seat.slot] = self.left.pop((leaf, port))
                    break

    def whole_hosts(
        self, stripe: Stripe, of_host: dict[str, Slots]
    ) -> dict[str, tuple[str, Slots]]:
        """Makes a host of the adapters on one port of most of a stripe's leaves.

        Returns:
            For each new host's name, the named host on the nearest port, and the new host's slots.
        """
        seats = (Seat(stripe.hosts[0], slot) for slot in stripe.slots)
        leaves = {seat.slot: stripe.homes[seat] for seat in seats if seat in stripe.homes}
        if not stripe.has_rails or len(set(leaves.values())) < len(leaves):
            return {}
        taken = {mode(one.port for one in of_host[host].values()): host for host in stripe.hosts}
        hosts = {}
        ports = sorted({port for leaf, port in self.left if leaf in leaves.values()})
        # Where cables have changed ports, the adapters that are left over still add up to hosts.
        for port in [*ports, *[None] * len(ports)]:
            found = {slot: key for slot, leaf in leaves.items() if (key := self._on(leaf, port))}
            if 2 * len(found) > len(stripe.slots):
                slots = {slot: self.left.pop(key) for slot, key in found.items()}
                first = slots[min(slots)]
                nearest = min((abs(other - first.port), other) for other in taken)[1]
                hosts[f"unnamed-{first.guid}"] = taken[nearest], slots
        return hosts

    def match_the_rest(self, of_host: dict[str, Slots], layout: RailLayout) -> None:
        """Where a leaf has as many adapters left as hosts that lack a NIC, gives each host one."""
        lacking = defaultdict(list)
        for seat, leaf in layout.homes().items():
            if seat.slot not in of_host[seat.host]:
                lacking[leaf].append(seat)
        for leaf, seats in lacking.items():
            spare = [(leaf, port) for port in self._ports[leaf] if (leaf, port) in self.left]
            if len(seats) == len(spare):
                for seat, key in zip(seats, spare, strict=True):
                    of_host[seat.host][seat.slot] = self.left.pop(key)

    def _on(self, leaf: str, port: int | None) -> tuple[str, int] | None:
        """The key of an adapter that is left on this port of a leaf, or on any if it is None."""
        ports = self._ports[leaf] if port is None else [port]
        return next(((leaf, one) for one in ports if (leaf, one) in self.left), None)
