"""The switches of a survey as a graph: their tiers, and which of them carry the GPUs' traffic."""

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
        return SwitchGraph(frozenset(one.switch for one in nics), tuple(trunks))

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
        """1 for leaves, and so on up, in that order. A switch that no leaf reaches is left out."""
        return self._distances(sorted(self.leaves))

    @cached_property
    def islands(self) -> dict[str, str]:
        """For each switch, the first leaf of those that trunks join it to."""
        found: dict[str, str] = {}
        for leaf in sorted(self.leaves):
            if leaf not in found:
                found |= dict.fromkeys(self._distances([leaf]), leaf)
        return found

    @cached_property
    def joins_all_by_climbing(self) -> bool:
        """Whether any two leaves of an island have a switch above them both."""
        tops: dict[str, frozenset[str]] = {}
        for switch in reversed(self.tiers):
            above = [tops[parent] for parent in self.parents(switch)]
            tops[switch] = frozenset().union(*above) if above else frozenset([switch])
        distinct = {(self.islands[leaf], tops[leaf]) for leaf in self.leaves}
        pairs = combinations(distinct, 2)
        return not any(a == b and one.isdisjoint(other) for (a, one), (b, other) in pairs)

    def parents(self, switch: str) -> Counter[str]:
        """How many cables lead from a switch to each switch of the next tier."""
        tier, around = self.tiers[switch], self.neighbours[switch]
        return Counter({peer: n for peer, n in around.items() if self.tiers[peer] > tier})

    def without_idle_parts(self) -> "SwitchGraph":
        """Drops the switches and cables that no route between GPU hosts would take.

        A leaf that has only storage, or whose hosts are all off, lies as far from the GPUs as a
        core switch does. Unlike a core switch, it joins spines that have the same leaves already.
        A cable within a tier is dropped if routes that go up and then down join the same leaves.
        """
        busy = self._busy_switches()
        kept = tuple(one for one in self.trunks if one.switch in busy and one.peer in busy)
        climbing = tuple(one for one in kept if self.tiers[one.switch] != self.tiers[one.peer])
        whole, layered = SwitchGraph(self.leaves, kept), SwitchGraph(self.leaves, climbing)
        joins_the_same = all(whole.islands[leaf] == layered.islands[leaf] for leaf in self.leaves)
        return layered if joins_the_same else whole

    def _busy_switches(self) -> set[str]:
        below = {leaf: {leaf} for leaf in self.leaves}
        busy = {switch for switch, tier in self.tiers.items() if tier <= 2}
        for switch, tier in self.tiers.items():
            if tier > 1:
                parts = [below[one] for one in self.neighbours[switch] if self.tiers[one] < tier]
                below[switch], largest = set().union(*parts), max(parts, key=len)
                if any(2 * len(part & largest) < len(part) for part in parts):
                    busy.add(switch)
        # A switch that joins nothing by itself still leads to those above or beside it that do.
        for switch, tier in reversed(self.tiers.items()):
            onward = [one for one in self.neighbours[switch] if self.tiers[one] >= tier]
            if any(one in busy or self.tiers[one] == tier for one in onward):
                busy.add(switch)
        return busy

    def _distances(self, starts: Iterable[str]) -> dict[str, int]:
        found = dict.fromkeys(starts, 1)
        queue = list(found)
        for switch in queue:
            for peer in self.neighbours[switch]:
                if peer not in found:
                    found[peer] = found[switch] + 1
                    queue.append(peer)
        return found
