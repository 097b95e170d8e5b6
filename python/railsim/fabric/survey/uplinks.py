"""Finds the switches that have fewer uplinks than their peers."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from statistics import median_high
from typing import NamedTuple

from railsim.fabric.survey.peers import peer_groups, usual
from railsim.fabric.survey.switch_graph import SwitchGraph

# A part-filled switch with at most this share of its peers' uplinks was thinned on purpose.
_THINNED = 0.75


class Shortfall(NamedTuple):
    """The cables that a switch lacks to one switch above it."""

    switch: str
    parent: str
    cables: int
    present: int
    """The uplinks that the switch has, to all its parents."""
    expected: int


class _UplinkPattern(NamedTuple):
    """How a group of peers seems meant to be cabled."""

    per_parent: Mapping[str, int]
    uplinks: int
    full_load: float
    least_cabled_load: float
    """The least load of a switch that has all those uplinks."""

    def uplinks_for(self, own: Counter[str], load: float) -> int:
        """Some sites cable a part-filled switch in full, and others only for what it can send."""
        if load >= self.full_load:
            return self.uplinks
        if len(own) > 1 and len({own[parent] for parent in self.per_parent}) == 1:
            return own.total()
        if load >= self.least_cabled_load:
            return self.uplinks
        share = math.ceil(self.uplinks * load / self.full_load - 1e-9)
        is_to_measure = own.total() == share and self.least_cabled_load >= self.full_load
        is_thinned = own.total() <= _THINNED * self.uplinks or len(self.per_parent) == 1
        return share if is_to_measure or is_thinned else self.uplinks


def shortfalls(graph: SwitchGraph, leaf_loads: Mapping[str, float]) -> list[Shortfall]:
    """`leaf_loads` has the bandwidth of the NICs that belong on each leaf."""
    found: list[Shortfall] = []
    loads = defaultdict(float, leaf_loads)
    for tier in range(1, max(graph.tiers.values())):
        uplinks = {one: graph.parents(one) for one, at in graph.tiers.items() if at == tier}
        groups = peer_groups({switch: list(parents) for switch, parents in uplinks.items()})
        if tier == 1 and len(groups) == 1:
            # A leaf with no uplink shows no peers, but here it can have no others.
            groups = [list(uplinks)]
        for group in groups:
            found += _among_peers({switch: uplinks[switch] for switch in group}, loads)
        for gap in found:
            if gap.switch in uplinks:
                uplinks[gap.switch][gap.parent] += gap.cables
        for switch, parents in uplinks.items():
            for parent in parents:
                loads[parent] += loads[switch]
    return found


def _among_peers(
    uplinks: Mapping[str, Counter[str]], loads: Mapping[str, float]
) -> Iterator[Shortfall]:
    totals = {switch: parents.total() for switch, parents in uplinks.items()}
    arriving = sum(uplinks.values(), Counter[str]())
    per_parent = {
        parent: median_high(own[parent] for own in uplinks.values()) for parent in sorted(arriving)
    }
    # Where many switches each lack another cable, the count to each parent still shows the plan.
    expected = max(usual(totals.values()), min(max(totals.values()), sum(per_parent.values())))
    cabled_loads = [loads[switch] for switch, total in totals.items() if total >= expected]
    plan = _UplinkPattern(per_parent, expected, usual(cabled_loads), min(cabled_loads))
    for switch, own in uplinks.items():
        wanted, lacking = plan.uplinks_for(own, loads[switch]), Counter[str]()
        for _ in range(wanted - totals[switch]):
            need = {
                one: (count - own[one] - lacking[one], -arriving[one])
                for one, count in per_parent.items()
            }
            parent = max(need, key=need.__getitem__)
            lacking[parent] += 1
            arriving[parent] += 1
        for parent, cables in lacking.items():
            yield Shortfall(switch, parent, cables, totals[switch], wanted)
