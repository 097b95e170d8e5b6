"""The switches of a survey as a graph: their tiers, and which of them carry the GPUs' traffic.

This graph works on switches' names, and decides which switches a cluster gets at all. So it comes
before any `Fabric`, whose numbered nodes get their tiers from `topologies.tiers`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

from railsim.fabric.survey.records import NicCable, Trunk


@dataclass(frozen=True, eq=False)
class SwitchGraph:
    leaves: frozenset[str]
    """The switches that GPU hosts are cabled to."""
    trunks: tuple[Trunk, ...]

    @staticmethod
    def of(nics: Iterable[NicCable], trunks: Iterable[Trunk]) -> "SwitchGraph":
        return SwitchGraph(frozenset(cable.switch for cable in nics), tuple(trunks))

    @cached_property
    def neighbours(self) -> dict[str, Counter[str]]:
        """For each switch, how many cables lead to each other switch."""
        found: dict[str, Counter[str]] = defaultdict(Counter)
        for trunk in self.trunks:
            found[trunk.switch][trunk.peer] += 1
            found[trunk.peer][trunk.switch] += 1
        return found

    @cached_property
    def tiers(self) -> dict[str, int]:
        """The tier of each switch, from 1 for the leaves. The dict is in order of tier.

        A switch that no leaf can reach is left out.
        """
        return self._distances(sorted(self.leaves))

    @cached_property
    def components(self) -> dict[str, str]:
        """For each switch, its connected component, which is named after its first leaf."""
        found: dict[str, str] = {}
        for leaf in sorted(self.leaves):
            if leaf not in found:
                found |= dict.fromkeys(self._distances([leaf]), leaf)
        return found

    @cached_property
    def joins_all_by_climbing(self) -> bool:
        """Whether every two leaves of a connected component have a switch above them both."""
        tops: dict[str, frozenset[str]] = {}
        for switch in reversed(self.tiers):
            above = [tops[parent] for parent in self.parents(switch)]
            tops[switch] = frozenset().union(*above) if above else frozenset([switch])
        tops_by_component: dict[str, set[frozenset[str]]] = defaultdict(set)
        for leaf in self.leaves:
            tops_by_component[self.components[leaf]].add(tops[leaf])
        return not any(
            first.isdisjoint(second)
            for sets_of_tops in tops_by_component.values()
            for first, second in combinations(sets_of_tops, 2)
        )

    def parents(self, switch: str) -> Counter[str]:
        """Counts the cables from a switch to each switch of the next tier."""
        tier = self.tiers[switch]
        cables = self.neighbours[switch]
        return Counter({peer: count for peer, count in cables.items() if self.tiers[peer] > tier})

    def without_idle_parts(self) -> "SwitchGraph":
        """Drops the switches and cables that no route between GPU hosts would take.

        A leaf that serves only storage, or whose hosts are all off, is as many hops from the GPUs
        as a core switch. It is told apart by the spines that it joins, which already share their
        leaves. Cables within a tier are dropped if the same leaves stay connected without them.
        """
        busy = self._busy_switches()
        kept = tuple(trunk for trunk in self.trunks if trunk.switch in busy and trunk.peer in busy)
        climbing = tuple(
            trunk for trunk in kept if self.tiers[trunk.switch] != self.tiers[trunk.peer]
        )
        whole = SwitchGraph(self.leaves, kept)
        layered = SwitchGraph(self.leaves, climbing)
        joins_the_same = all(
            whole.components[leaf] == layered.components[leaf] for leaf in self.leaves
        )
        return layered if joins_the_same else whole

    def _busy_switches(self) -> set[str]:
        """Returns the switches that routes between GPU hosts need.

        Leaves and spines always count. A higher switch counts if the switches below it serve mostly
        different leaves.
        """
        leaves_below = {leaf: {leaf} for leaf in self.leaves}
        busy = {switch for switch, tier in self.tiers.items() if tier <= 2}
        for switch, tier in self.tiers.items():
            if tier > 1:
                leaf_sets = [
                    leaves_below[peer]
                    for peer in self.neighbours[switch]
                    if self.tiers[peer] < tier
                ]
                leaves_below[switch] = set().union(*leaf_sets)
                largest = max(leaf_sets, key=len)
                if any(2 * len(leaf_set & largest) < len(leaf_set) for leaf_set in leaf_sets):
                    busy.add(switch)
        # A switch also counts if it leads up to a needed switch, or has a cable within its tier.
        for switch, tier in reversed(self.tiers.items()):
            onward = [peer for peer in self.neighbours[switch] if self.tiers[peer] >= tier]
            if any(peer in busy or self.tiers[peer] == tier for peer in onward):
                busy.add(switch)
        return busy

    def _distances(self, starts: Iterable[str]) -> dict[str, int]:
        """Searches breadth first, and returns each switch's distance, from 1 at the starts."""
        found = dict.fromkeys(starts, 1)
        queue = list(found)
        for switch in queue:
            for peer in self.neighbours[switch]:
                if peer not in found:
                    found[peer] = found[switch] + 1
                    queue.append(peer)
        return found
