"""The designs that the advisor tries."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from railsim import hardware
from railsim._base.checks import at_most, is_list, number, whole
from railsim._base.errors import InputError
from railsim.explore.advise.requirements import Requirements
from railsim.fabric import Cluster
from railsim.fabric.topologies.builders import build
from railsim.fabric.topologies.design import by_tier
from railsim.hardware import Domain
from railsim.hardware.technology import TechnologyName, technology_of

MAX_DESIGNS = 10_000
_OTHER_PLANES, _OTHER_RAILS, _THIN_CORES = (2, 4), (4, 8), (3, 7)


@dataclass(frozen=True)
class Candidate:
    network: str
    domain: Domain
    radix: int
    oversubscription: float
    """Above the pods if it has such, and else above the leaves."""
    planes: int = 1
    pod: int | None = None
    rails: int | None = None
    technology: TechnologyName | None = None
    """None unless one was asked for."""
    given: Cluster | None = None
    """The user's own, which is tried as it is."""

    @staticmethod
    def of(cluster: Cluster) -> "Candidate":
        if cluster.border:
            raise InputError(
                f"{cluster.name} has several vendors. Set it beside others in compare."
            )
        radix = int(cluster.fabric.radix.max(initial=0))
        if not (design := cluster.design):
            return Candidate("graph", cluster.domain, radix, 1.0, given=cluster)
        shape = design.thinnest[1], design.planes, (*design.pods, None)[1], design.rails
        return Candidate(design.network, cluster.domain, radix, *shape, given=cluster)

    def cluster(self, gpus: int, needs: Requirements) -> Cluster:
        wired = self._wired(gpus, needs.relay)
        return wired.with_technology(self.technology, queue_pairs=needs.queue_pairs)

    def _wired(self, gpus: int, relay: str | None) -> Cluster:
        if own := self.given:
            return replace(own, fabric=replace(own.fabric, chosen_relay=relay)) if relay else own
        thinning = self.oversubscription if self.pod is None else (1, self.oversubscription)
        options: dict[str, Any] = {"pod": self.pod, "rails": self.rails, "relay": relay}
        return build(self.network, self.domain, gpus, self.radix, thinning, self.planes, **options)

    def most_gpus(self, needs: Requirements) -> float:
        """How many GPUs were asked for, or the limits would allow if the network were free."""
        if self.given or needs.gpus is not None:
            return self.given.n_gpus if self.given else needs.gpus or 0
        gpu = needs.ownership.servers(self.domain, 1)[0]
        limits = [(needs.budget, gpu["dollars"]), (needs.power_cap, gpu["watts"])]
        return float(min(limit / max(each, 1.0) for limit, each in limits))

    def sizes(self, needs: Requirements) -> list[int]:
        """GPU counts to try, largest first. A budget buys a count that plans can divide."""
        size, most = self.domain.size, self.most_gpus(needs)
        if self.given or needs.gpus is not None:
            return [int(most) // size * size] * (most >= size)
        counts = {size * odd << power for odd in (1, 3, 5, 7) for power in range(22)}
        return sorted((count for count in counts if count <= most), reverse=True)

    def variations(self, gpus: int, axes: Iterable[str]) -> Iterator["Candidate"]:
        """The design with other planes, with a thin core over its pods, or with fewer rails."""
        if "planes" in axes:
            # The same switches, with their ports split as the NICs' are.
            yield from (replace(self, planes=n, radix=self.radix * n) for n in _OTHER_PLANES)
        if "rails" in axes and self.network != "fat-tree":
            fewer = (n for n in _OTHER_RAILS if self.domain.size > 8 and not self.domain.size % n)
            yield from (replace(self, rails=n) for n in fewer)
        for ratio in _THIN_CORES if "pods" in axes else ():
            with suppress(InputError):
                design = build(self.network, self.domain, gpus, self.radix, (1, ratio)).design
                if design and len(design.clos.tiers) == 3:
                    domains = design.clos.tiers[1].reach // design.ports_per_domain(1)
                    yield replace(self, oversubscription=ratio, pod=domains * self.domain.size)

    def __str__(self) -> str:
        if self.given:
            return self.given.name + f" ({self.technology})" * bool(self.technology)
        facts = [f"{self.domain.nic_bandwidth * 8 / 1e9:g} Gb/s", f"radix {self.radix}"]
        facts += [f"{self.planes} planes"] * (self.planes > 1)
        facts += [f"{self.rails} rails"] * bool(self.rails)
        facts += [f"pods of {self.pod}"] * bool(self.pod)
        facts += [f"{self.oversubscription:g}:1"] * (self.oversubscription != 1)
        facts += [self.technology] if self.technology else []
        return f"{self.network} {self.domain.name} ({', '.join(facts)})"


def candidates_of(choices: dict[str, Any]) -> dict[str, Candidate]:
    """By name: each combination of `advise`'s choices, and each cluster among its networks."""
    axes = {
        name: at_most(name, one, MAX_DESIGNS) if is_list(one) else [one]
        for name, one in choices.items()
    }
    if empty := [name for name, axis in axes.items() if not axis]:
        raise InputError(f"{empty[0]} is empty. Give at least one.")
    if (count := math.prod(map(len, axes.values()))) > MAX_DESIGNS:
        raise InputError(f"That is {count:,} designs, and the limit is {MAX_DESIGNS:,}. Try fewer.")
    own = [Candidate.of(one) for one in axes["networks"] if isinstance(one, Cluster)]
    axes["networks"] = [one for one in axes["networks"] if not isinstance(one, Cluster)]
    names = [None if one is None else technology_of(one).name for one in axes.pop("technology")]
    shapes = [*(_checked(*one) for one in product(*axes.values())), *own]
    found: dict[str, Candidate] = {}
    for candidate in (replace(shape, technology=name) for shape in shapes for name in names):
        if found.setdefault(str(candidate), candidate) != candidate:
            raise InputError(f"Two designs are named {candidate}. Tell them apart with name=.")
    return found


def _checked(*choice: Any) -> Candidate:
    """Building the smallest one checks each choice, so that a bad one is not just infeasible."""
    network, domain, radix, speed, thinning, planes, pod, rails = choice
    unit = hardware.domain(domain, nic_bandwidth=speed)
    ratio = number("oversubscription", thinning, least=1)
    design = build(network, unit, unit.size, radix, ratio, 1 if planes is None else planes).design
    assert design is not None
    counts = {"pods": pod, "rails": None if rails == unit.nics else rails}
    shape = (None if count is None else whole(name, count) for name, count in counts.items())
    return Candidate(design.network, unit, by_tier(design.radix)[0], ratio, design.planes, *shape)  # type: ignore[arg-type]
