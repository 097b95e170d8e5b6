"""Finds the switches that have fewer uplinks than their peers."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from statistics import median_high
from typing import NamedTuple

from railsim.fabric.survey.peers import healthy_value, peer_groups
from railsim.fabric.survey.switch_graph import SwitchGraph

# A part-filled switch with at most this share of its peers' uplinks was given fewer on purpose.
_THINNED = 0.75


class Shortfall(NamedTuple):
    """The cables that a switch lacks to one switch above it."""

    switch: str
    parent: str
    cables: int
    present: int
    """How many uplinks the switch has, to all its parents together."""
    expected: int
    """How many uplinks the switch should have."""


class _UplinkPattern(NamedTuple):
    """How a group of peer switches seems meant to be cabled."""

    per_parent: Mapping[str, int]
    """The usual number of cables from a switch to each parent."""
    uplinks: int
    """The number of uplinks of a fully cabled switch."""
    full_load: float
    """The usual load of a fully cabled switch. A load is the bandwidth of the NICs below."""
    least_cabled_load: float
    """The smallest load of any fully cabled switch."""

    def uplinks_for(self, cables: Counter[str], load: float) -> int:
        """Returns how many uplinks a switch should have, given its cables to each parent.

        Some sites cable a part-filled switch in full, and others only for what it can send.
        """
        if load >= self.full_load:
            return self.uplinks
        # The same number of cables to every parent looks deliberate.
        if len(cables) > 1 and len({cables[parent] for parent in self.per_parent}) == 1:
            return cables.total()
        if load >= self.least_cabled_load:
            return self.uplinks
        proportional = math.ceil(self.uplinks * load / self.full_load - 1e-9)
        is_proportional = (
            cables.total() == proportional and self.least_cabled_load >= self.full_load
        )
        is_thinned = cables.total() <= _THINNED * self.uplinks or len(self.per_parent) == 1
        return proportional if is_proportional or is_thinned else self.uplinks


def shortfalls(graph: SwitchGraph, leaf_loads: Mapping[str, float]) -> list[Shortfall]:
    """Lists the missing uplinks, tier by tier from the leaves up.

    `leaf_loads` gives the total bandwidth of the NICs that belong on each leaf.
    """
    found: list[Shortfall] = []
    loads = defaultdict(float, leaf_loads)
    for tier in range(1, max(graph.tiers.values())):
        uplinks = {
            switch: graph.parents(switch)
            for switch, switch_tier in graph.tiers.items()
            if switch_tier == tier
        }
        groups = peer_groups({switch: list(parents) for switch, parents in uplinks.items()})
        if tier == 1 and len(groups) == 1:
            # A leaf with no uplinks is in no group, but it can only belong to this one.
            groups = [list(uplinks)]
        for group in groups:
            found += _among_peers({switch: uplinks[switch] for switch in group}, loads)
        # The next tier's loads are computed as if the missing cables were in place.
        for shortfall in found:
            if shortfall.switch in uplinks:
                uplinks[shortfall.switch][shortfall.parent] += shortfall.cables
        for switch, parents in uplinks.items():
            for parent in parents:
                loads[parent] += loads[switch]
    return found


def _among_peers(
    uplinks: Mapping[str, Counter[str]], loads: Mapping[str, float]
) -> Iterator[Shortfall]:
    """Finds the missing uplinks in one group of peer switches."""
    totals = {switch: parents.total() for switch, parents in uplinks.items()}
    arriving = sum(uplinks.values(), Counter[str]())
    per_parent = {
        parent: median_high(present[parent] for present in uplinks.values())
        for parent in sorted(arriving)
    }
    # If many switches each lack a different cable, the medians per parent still show the plan.
    expected = max(
        healthy_value(totals.values()), min(max(totals.values()), sum(per_parent.values()))
    )
    cabled_loads = [loads[switch] for switch, total in totals.items() if total >= expected]
    pattern = _UplinkPattern(per_parent, expected, healthy_value(cabled_loads), min(cabled_loads))
    for switch, present in uplinks.items():
        wanted = pattern.uplinks_for(present, loads[switch])
        lacking = Counter[str]()
        for _ in range(wanted - totals[switch]):
            # Each missing cable goes to the parent that this switch is furthest short of.
            # A tie goes to the parent with the fewest cables from all the peers.
            need = {
                parent: (count - present[parent] - lacking[parent], -arriving[parent])
                for parent, count in per_parent.items()
            }
            parent = max(need, key=need.__getitem__)
            lacking[parent] += 1
            arriving[parent] += 1
        for parent, cables in lacking.items():
            yield Shortfall(switch, parent, cables, totals[switch], wanted)
