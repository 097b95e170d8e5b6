"""What faults cost when several are present at once.

A month has too many states of damage to time each one. So the states with several faults are
ordered by how many they have and cut into strata of equal time, and the engine times one state of
each, on parts drawn at random. How much worse that is than its worst fault holds for its stratum.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from railsim._base.choices import SparePolicy
from railsim._base.columns import Floats, Ints, floats, ints
from railsim._base.errors import InputError
from railsim.fabric import Cluster
from railsim.reliability.components import network_components
from railsim.reliability.hazards import Hazard
from railsim.reliability.spares import replace_failed, with_spare_domains
from railsim.training import Step, train_step

STRATA = 6
# Below this share of the time, states with several faults are not worth timing.
_RARE = 0.001
_DRAWS = 3

State = tuple[int, ...]
"""How many faults of each hazard are present."""


@dataclass(frozen=True, eq=False)
class Pileups:
    """A state's slowdown over that of its worst fault alone, by its number of faults."""

    counts: Floats
    factors: Floats
    _known: dict[int, float] = field(default_factory=dict)

    @staticmethod
    def none() -> "Pileups":
        return Pileups(floats([1]), floats([1]))

    @staticmethod
    def timed(
        step: Step,
        hazards: Sequence[Hazard],
        seconds: Mapping[State, float],
        cluster: Cluster,
        policy: SparePolicy,
        recover: bool,
        seed: int,
    ) -> "Pileups":
        """`seconds` says how long the trials spent in each state."""
        states = ints([*seconds]).reshape(len(seconds), -1) * [one.piles_up for one in hazards]
        counts, spent = states.sum(axis=1), floats([*seconds.values()])
        order = np.argsort(counts, kind="stable")
        so_far = np.cumsum((spent * (counts > 1))[order])
        if so_far[-1] <= _RARE * spent.sum():
            return Pileups.none()
        middles = order[np.searchsorted(so_far, so_far[-1] * (np.arange(STRATA) + 0.5) / STRATA)]
        random, found = np.random.default_rng(seed), defaultdict(list, {1: [1.0]})
        for state in states[middles]:
            worst = max(one.slowdown for one, count in zip(hazards, state, strict=True) if count)
            # Domains that faults cut off would be replaced, so such a draw is made again.
            for _ in range(_DRAWS):
                with suppress(InputError):
                    slowdown = _slowdown(cluster, step, hazards, state, policy, recover, random)
                    found[int(state.sum())].append(max(slowdown / worst, 1.0))
                    break
        return Pileups(floats([*found]), floats([np.mean(each) for each in found.values()]))

    def factor(self, count: int) -> float:
        if count not in self._known:
            self._known[count] = float(np.interp(count, self.counts, self.factors))
        return self._known[count]


def _slowdown(
    cluster: Cluster,
    step: Step,
    hazards: Sequence[Hazard],
    state: Ints,
    policy: SparePolicy,
    recover: bool,
    random: np.random.Generator,
) -> float:
    """The step's time over the healthy one, with so many parts of each kind out."""
    present = [(one, int(count)) for one, count in zip(hazards, state, strict=True) if count]
    lost = ints([])
    for size, count in ((one.gpus_lost, count) for one, count in present if one.gpus_lost):
        firsts = random.choice(step.gpus.ravel(), count) // size * size
        lost = np.union1d(lost, firsts[:, None] + np.arange(size))
    if len(lost):
        cluster = with_spare_domains(
            cluster, step.plan, np.bincount(lost % cluster.domain.size).max()
        )
        step = train_step(cluster, step.model, step.plan)
    parts: dict[str, list[int]] = defaultdict(list)
    named = {one.name: one for one in network_components(cluster)}
    for part, count in ((named[one.name], count) for one, count in present if one.name in named):
        # Only the job's share of a cluster's faults was counted.
        in_all = min(round(count * cluster.n_gpus / step.plan.n_gpus), part.count)
        parts[part.argument] += random.choice(part.numbers, in_all, replace=False).tolist()
    damaged = cluster.fail(**parts, gpus=lost, recover=recover)  # type: ignore[arg-type]
    if len(lost):
        return replace_failed(damaged, step.model, step.plan, policy=policy).time / step.time
    return train_step(damaged, step.model, step.plan, gpus=step.gpus).time / step.time
