"""Compares a survey's cables with each other, to find the cables that look miswired."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from statistics import mode

from railsim.fabric.survey.findings import Finding, FindingKind
from railsim.fabric.survey.rails import HostSlot, RailLayout, Stripe
from railsim.fabric.survey.records import NicCable, Survey, Trunk, ports_per_nic
from railsim.fabric.survey.speeds import CableSpeed, ExpectedSpeeds
from railsim.fabric.survey.switch_graph import SwitchGraph
from railsim.fabric.survey.uplinks import shortfalls


class Inspection:
    """A survey, with the speed and the leaf that each of its cables should have.

    Saved faults name links by their row in `Cluster.links`. So a cable's rows depend only on the
    survey, and never on the findings. Each cable has two rows. First comes a cable for every slot
    of every host, even where that cable is missing, and then come the trunks.
    """

    def __init__(self, survey: Survey, host_size: int) -> None:
        self.survey = survey
        self.ports = ports_per_nic(survey.slots, host_size)
        hosts = [host.name for host in survey.hosts]
        self.layout = RailLayout.of(hosts, survey.nics, survey.slots, host_size)
        self.graph = SwitchGraph.of(survey.nics, survey.trunks)
        self.speeds = ExpectedSpeeds(survey, self.graph.tiers)
        host_slots = (HostSlot(host, slot) for host in hosts for slot in range(survey.slots))
        self._row = {host_slot: 2 * place for place, host_slot in enumerate(host_slots)}
        self._homes = self.layout.homes()
        self._strays = {} if survey.has_assumed_cables else self.layout.strays()

    @cached_property
    def nics(self) -> list[NicCable]:
        """A cable for every slot of every host, at the speed that it should have.

        A missing cable leads to the leaf that it belongs on. If that leaf is missing too, the cable
        leads to the nearest leaf of the same rail.
        """
        present = {HostSlot(cable.host, cable.slot): cable for cable in self.survey.nics}
        by_slot = defaultdict(list)
        for cable in self.survey.nics:
            by_slot[cable.slot].append(cable)
        nic_names = {slot: mode(cable.nic for cable in cables) for slot, cables in by_slot.items()}
        nearest_leaf = {slot: cables[0].switch for slot, cables in by_slot.items()}
        cables = []
        for host_slot in self._row:
            leaf = nearest_leaf[host_slot.slot] = self._homes.get(
                host_slot, nearest_leaf[host_slot.slot]
            )
            if host_slot in present:
                cables.append(
                    present[host_slot]._replace(**self.speeds.of(present[host_slot])._asdict())
                )
            else:
                speed = self.speeds.of_host(host_slot.host)
                cables.append(
                    NicCable(
                        host_slot.host,
                        host_slot.slot,
                        nic_names[host_slot.slot],
                        leaf,
                        0,
                        **speed._asdict(),
                    )
                )
        return cables

    @cached_property
    def trunks(self) -> list[Trunk]:
        """Each trunk at the speed that it should have."""
        return [trunk._replace(**self.speeds.of(trunk)._asdict()) for trunk in self.survey.trunks]

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        if self.survey.has_assumed_cables:
            return ()
        slow = (*self._slow_nics(), *self._slow_trunks())
        return (*self._wrong_rails(), *slow, *self._missing_nics(), *self._missing_uplinks())

    def _wrong_rails(self) -> Iterator[Finding]:
        served = self.layout.slots_served()
        for host_slot in sorted(self._strays, key=self._row.__getitem__):
            cable = self._cable(host_slot)
            home = self._strays[host_slot]
            rails = sorted({slot // self.ports for slot in served[cable.switch]})
            detail = (
                f"{cable.host} {cable.nic} is on {cable.switch} port {cable.port}, a leaf of rail "
                f"{' and '.join(map(str, rails))}, and belongs on {home} with rail "
                f"{host_slot.slot // self.ports}"
            )
            yield replace(self._about(cable, "wrong rail", detail), new_leaf=home)

    def _slow_nics(self) -> Iterator[Finding]:
        for cable in self.survey.nics:
            if cable.bandwidth < (expected := self.speeds.of(cable)).bandwidth:
                kind, detail = _slowness(cable, f"{cable.host} {cable.nic}", expected)
                finding = self._about(cable, kind, detail)
                yield replace(finding, speed=cable.bandwidth / expected.bandwidth)

    def _slow_trunks(self) -> Iterator[Finding]:
        for place, cable in enumerate(self.survey.trunks):
            if cable.bandwidth < (expected := self.speeds.of(cable)).bandwidth:
                kind, detail = _slowness(cable, f"{cable.peer} port {cable.peer_port}", expected)
                yield Finding(
                    kind=kind,
                    detail=detail,
                    switch=cable.switch,
                    port=cable.port,
                    peer=cable.peer,
                    links=(2 * (len(self._row) + place),),
                    speed=cable.bandwidth / expected.bandwidth,
                )

    def _missing_nics(self) -> Iterator[Finding]:
        missing = {host_slot for host_slot in self._row if host_slot not in self.layout.leaves}
        for stripe in self.layout.stripes:
            if not stripe.has_rails or len(stripe.hosts) <= 1:
                continue
            # If no host of the stripe has a slot, the leaf is missing and not each NIC.
            for slot in stripe.slots:
                host_slots = [HostSlot(host, slot) for host in stripe.hosts]
                if not any(host_slot in self._homes for host_slot in host_slots):
                    missing -= set(host_slots)
                    yield self._missing_leaf(stripe, host_slots)
        for host_slot in sorted(missing, key=self._row.__getitem__):
            cable = self._cable(host_slot)
            detail = (
                f"{cable.host} has no link on rail {host_slot.slot // self.ports}, where other "
                f"hosts have {cable.nic} on {cable.switch}"
            )
            yield replace(self._about(cable, "missing NIC", detail), speed=0.0)

    def _missing_leaf(self, stripe: Stripe, host_slots: list[HostSlot]) -> Finding:
        """Makes the finding for a leaf that is down, with the uplinks for a new leaf.

        The new leaf copies the uplinks of another leaf of its stripe, if the stripe's leaves share
        spines. Otherwise it copies the uplinks of the nearest leaf of its rail.
        """
        first = self._cable(host_slots[0])
        rail = first.slot // self.ports
        siblings = {leaf: self.graph.parents(leaf) for leaf in stripe.homes.values()}
        template = max(siblings, key=lambda leaf: siblings[leaf].total())
        if not all(parents & siblings[template] for parents in siblings.values()):
            template = first.switch
        name = f"the leaf of {first.host} {first.nic}"
        uplinks = [trunk._replace(switch=name) for trunk in self.trunks if trunk.switch == template]
        return Finding(
            kind="missing leaf",
            detail=f"none of the {len(host_slots):,} hosts from {first.host} to "
            f"{host_slots[-1].host} has a link on rail {rail}, so the leaf of their {first.nic} "
            "seems to be down",
            nic=first.nic,
            links=tuple(self._row[host_slot] for host_slot in host_slots),
            speed=0.0,
            new_leaf=name,
            new_trunks=tuple(uplinks),
        )

    def _missing_uplinks(self) -> Iterator[Finding]:
        loads: dict[str, float] = defaultdict(float)
        for cable in self.nics:
            if (host_slot := HostSlot(cable.host, cable.slot)) in self._homes:
                loads[self._strays.get(host_slot, cable.switch)] += cable.bandwidth
        trunk_into = {trunk.peer: trunk for trunk in self.trunks}
        cut_off: dict[str, list[Trunk]] = defaultdict(list)
        for shortfall in shortfalls(self.graph, loads):
            new_trunk = trunk_into[shortfall.parent]._replace(switch=shortfall.switch)
            trunks = [new_trunk] * shortfall.cables
            if not shortfall.present:
                cut_off[shortfall.switch] += trunks
                continue
            yield Finding(
                kind="missing uplink",
                detail=f"{shortfall.switch} has {shortfall.present} of {shortfall.expected} "
                f"uplinks, and lacks {shortfall.cables} to {shortfall.parent}",
                switch=shortfall.switch,
                peer=shortfall.parent,
                new_trunks=tuple(trunks),
            )
        for leaf, trunks in cut_off.items():
            # The leaf's NICs reach few other hosts, so traffic must avoid them like dead NICs.
            yield Finding(
                kind="missing uplink",
                detail=f"{leaf} has none of its {len(trunks)} uplinks",
                switch=leaf,
                links=tuple(2 * row for row, cable in enumerate(self.nics) if cable.switch == leaf),
                speed=0.0,
                new_trunks=tuple(trunks),
            )

    def _cable(self, host_slot: HostSlot) -> NicCable:
        return self.nics[self._row[host_slot] // 2]

    def _about(self, cable: NicCable, kind: FindingKind, detail: str) -> Finding:
        """Makes a finding about one NIC's cable."""
        return Finding(
            kind=kind,
            detail=detail,
            host=cable.host,
            nic=cable.nic,
            switch=cable.switch,
            port=cable.port or None,
            links=(self._row[HostSlot(cable.host, cable.slot)],),
        )


def _slowness(
    cable: NicCable | Trunk, far_end: str, expected: CableSpeed
) -> tuple[FindingKind, str]:
    """Returns the kind and the detail of a finding about a cable that is too slow."""
    detail = (
        f"the link from {cable.switch} port {cable.port} to {far_end} runs at {cable.rate}, and "
        f"the links beside it run at {expected.rate}"
    )
    is_narrow = CableSpeed(cable.bandwidth, cable.rate).lanes < expected.lanes
    return "narrow link" if is_narrow else "slow link", detail
