"""Compares a survey's cables with one another, and lists the links of its cluster."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from statistics import mode

from railsim.fabric.survey.findings import Finding, Kind
from railsim.fabric.survey.rails import RailLayout, Seat, Stripe
from railsim.fabric.survey.records import NicCable, Survey, Trunk, ports_per_nic
from railsim.fabric.survey.speeds import ExpectedSpeeds, Speed
from railsim.fabric.survey.switch_graph import SwitchGraph
from railsim.fabric.survey.uplinks import shortfalls


class Inspection:
    """A survey, with what each cable should be.

    Saved faults name links by row, so rows depend only on the survey, and never on what is found
    in it. Each cable has two rows. The first cables are those of every host's every slot, even if
    one is missing, and the trunks follow.
    """

    def __init__(self, survey: Survey, host_size: int) -> None:
        self.survey, self.ports = survey, ports_per_nic(survey.slots, host_size)
        hosts = [one.name for one in survey.hosts]
        self.layout = RailLayout.of(hosts, survey.nics, survey.slots, host_size)
        self.graph = SwitchGraph.of(survey.nics, survey.trunks)
        self.speeds = ExpectedSpeeds(survey, self.graph.tiers)
        seats = (Seat(host, slot) for host in hosts for slot in range(survey.slots))
        self._row = {seat: 2 * place for place, seat in enumerate(seats)}
        self._homes = self.layout.homes()
        self._strays = {} if survey.has_assumed_cables else self.layout.strays()

    @cached_property
    def nics(self) -> list[NicCable]:
        """A cable for every seat, at the speed that it should have.

        A missing one leads to the leaf that it belongs on, or if that is missing too, to the
        nearest leaf of its rail.
        """
        present = {Seat(one.host, one.slot): one for one in self.survey.nics}
        by_slot = defaultdict(list)
        for cable in self.survey.nics:
            by_slot[cable.slot].append(cable)
        names = {slot: mode(one.nic for one in cables) for slot, cables in by_slot.items()}
        nearest = {slot: cables[0].switch for slot, cables in by_slot.items()}
        cables = []
        for seat in self._row:
            leaf = nearest[seat.slot] = self._homes.get(seat, nearest[seat.slot])
            if seat in present:
                cables.append(present[seat]._replace(**self.speeds.of(present[seat])._asdict()))
            else:
                speed = self.speeds.of_host(seat.host)
                cables.append(NicCable(*seat, names[seat.slot], leaf, 0, *speed))
        return cables

    @cached_property
    def trunks(self) -> list[Trunk]:
        """Each trunk at the speed that it should have."""
        return [one._replace(**self.speeds.of(one)._asdict()) for one in self.survey.trunks]

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        if self.survey.has_assumed_cables:
            return ()
        slow = (*self._slow_nics(), *self._slow_trunks())
        return (*self._wrong_rails(), *slow, *self._missing_nics(), *self._missing_uplinks())

    def _wrong_rails(self) -> Iterator[Finding]:
        served = self.layout.slots_served()
        for seat in sorted(self._strays, key=self._row.__getitem__):
            cable, home = self._cable(seat), self._strays[seat]
            rails = sorted({slot // self.ports for slot in served[cable.switch]})
            detail = (
                f"{cable.host} {cable.nic} is on {cable.switch} port {cable.port}, a leaf of rail "
                f"{' and '.join(map(str, rails))}, and belongs on {home} with rail "
                f"{seat.slot // self.ports}"
            )
            yield replace(self._about(cable, "wrong rail", detail), home=home)

    def _slow_nics(self) -> Iterator[Finding]:
        for cable in self.survey.nics:
            if cable.bandwidth < (expected := self.speeds.of(cable)).bandwidth:
                found = self._about(cable, *_slowness(cable, f"{cable.host} {cable.nic}", expected))
                yield replace(found, speed=cable.bandwidth / expected.bandwidth)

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
        missing = {seat for seat in self._row if seat not in self.layout.leaves}
        for stripe in self.layout.stripes:
            for slot in stripe.slots if stripe.has_rails and len(stripe.hosts) > 1 else ():
                seats = [Seat(host, slot) for host in stripe.hosts]
                if not any(seat in self._homes for seat in seats):
                    missing -= set(seats)
                    yield self._missing_leaf(stripe, seats)
        for seat in sorted(missing, key=self._row.__getitem__):
            cable = self._cable(seat)
            detail = (
                f"{cable.host} has no link on rail {seat.slot // self.ports}, where other hosts "
                f"have {cable.nic} on {cable.switch}"
            )
            yield replace(self._about(cable, "missing NIC", detail), speed=0.0)

    def _missing_leaf(self, stripe: Stripe, seats: list[Seat]) -> Finding:
        """The leaf is cabled like the others of its stripe if they share spines, or of its rail."""
        first, rail = self._cable(seats[0]), seats[0].slot // self.ports
        siblings = {leaf: self.graph.parents(leaf) for leaf in stripe.homes.values()}
        model = max(siblings, key=lambda leaf: siblings[leaf].total())
        if not all(parents & siblings[model] for parents in siblings.values()):
            model = first.switch
        name = f"the leaf of {first.host} {first.nic}"
        uplinks = [one._replace(switch=name) for one in self.trunks if one.switch == model]
        return Finding(
            kind="missing leaf",
            detail=f"none of the {len(seats):,} hosts from {first.host} to {seats[-1].host} has a "
            f"link on rail {rail}, so the leaf of their {first.nic} seems to be down",
            nic=first.nic,
            links=tuple(self._row[seat] for seat in seats),
            speed=0.0,
            home=name,
            new_trunks=tuple(uplinks),
        )

    def _missing_uplinks(self) -> Iterator[Finding]:
        loads: dict[str, float] = defaultdict(float)
        for cable in self.nics:
            if (seat := Seat(cable.host, cable.slot)) in self._homes:
                loads[self._strays.get(seat, cable.switch)] += cable.bandwidth
        downlink = {one.peer: one for one in self.trunks}
        cut_off: dict[str, list[Trunk]] = defaultdict(list)
        for gap in shortfalls(self.graph, loads):
            trunks = [downlink[gap.parent]._replace(switch=gap.switch)] * gap.cables
            if not gap.present:
                cut_off[gap.switch] += trunks
                continue
            yield Finding(
                kind="missing uplink",
                detail=f"{gap.switch} has {gap.present} of {gap.expected} uplinks, and lacks "
                f"{gap.cables} to {gap.parent}",
                switch=gap.switch,
                peer=gap.parent,
                new_trunks=tuple(trunks),
            )
        for leaf, trunks in cut_off.items():
            # Its NICs reach few other hosts, so traffic must avoid them as if they were dead.
            yield Finding(
                kind="missing uplink",
                detail=f"{leaf} has none of its {len(trunks)} uplinks",
                switch=leaf,
                links=tuple(2 * row for row, one in enumerate(self.nics) if one.switch == leaf),
                speed=0.0,
                new_trunks=tuple(trunks),
            )

    def _cable(self, seat: Seat) -> NicCable:
        return self.nics[self._row[seat] // 2]

    def _about(self, cable: NicCable, kind: Kind, detail: str) -> Finding:
        return Finding(
            kind=kind,
            detail=detail,
            host=cable.host,
            nic=cable.nic,
            switch=cable.switch,
            port=cable.port or None,
            links=(self._row[Seat(cable.host, cable.slot)],),
        )


def _slowness(cable: NicCable | Trunk, far_end: str, expected: Speed) -> tuple[Kind, str]:
    detail = (
        f"the link from {cable.switch} port {cable.port} to {far_end} runs at {cable.rate}, and "
        f"those beside it at {expected.rate}"
    )
    is_narrow = Speed(cable.bandwidth, cable.rate).lanes < expected.lanes
    return "narrow link" if is_narrow else "slow link", detail
