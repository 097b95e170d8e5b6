"""Estimates what faults cost when several are present at once.

A month has too many states of damage to time them all. So the states with several faults are sorted
by their number of faults, and cut into strata that cover equal amounts of time. The engine times
the middle state of each stratum, on parts that are drawn at random. That shows how much slower the
state is than its worst fault alone. For other numbers of faults, this factor is interpolated.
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
from railsim.reliability.failure_modes import FailureMode
from railsim.reliability.spares import replace_failed, with_spare_domains
from railsim.training import Step, train_step

_STRATA = 6
# If the states with several faults take at most this share of the time, they are not worth timing.
_NEGLIGIBLE_SHARE = 0.001
_MAX_DRAWS = 3

FaultCounts = tuple[int, ...]
"""A state of damage, as the number of faults of each failure mode that are present."""


@dataclass(frozen=True, eq=False)
class CombinedFaults:
    """How much slower several faults make a step than the worst of them does alone."""

    fault_counts: Floats
    factors: Floats
    """The measured factor for each of `fault_counts`."""
    _interpolated: dict[int, float] = field(default_factory=dict)

    @staticmethod
    def measured(
        step: Step,
        modes: Sequence[FailureMode],
        time_by_state: Mapping[FaultCounts, float],
        cluster: Cluster,
        policy: SparePolicy,
        recover: bool,
        seed: int,
    ) -> "CombinedFaults":
        """Times a few typical states. `time_by_state` says how long trials spent in each state."""
        random = np.random.default_rng(seed)
        factors_by_count = defaultdict(list, {1: [1.0]})
        for state in _typical_states(modes, time_by_state):
            present = [(mode, int(n)) for mode, n in zip(modes, state, strict=True) if n]
            worst_alone = max(mode.slowdown for mode, _ in present)
            # Domains that the faults cut off would be replaced, so such a draw is made again.
            for _ in range(_MAX_DRAWS):
                with suppress(InputError):
                    slowdown = _draw_slowdown(cluster, step, present, policy, recover, random)
                    factors_by_count[int(state.sum())].append(max(slowdown / worst_alone, 1.0))
                    break
        mean_factors = [np.mean(factors) for factors in factors_by_count.values()]
        return CombinedFaults(floats(list(factors_by_count)), floats(mean_factors))

    def factor(self, n_faults: int) -> float:
        if n_faults not in self._interpolated:
            factor = np.interp(n_faults, self.fault_counts, self.factors)
            self._interpolated[n_faults] = float(factor)
        return self._interpolated[n_faults]


def _typical_states(
    modes: Sequence[FailureMode], time_by_state: Mapping[FaultCounts, float]
) -> list[Ints]:
    """Picks the middle state of each stratum. Only the faults that accumulate are counted."""
    accumulates = np.array([mode.accumulates for mode in modes], dtype=bool)
    states = np.where(accumulates, ints(list(time_by_state)).reshape(len(time_by_state), -1), 0)
    times = floats(list(time_by_state.values()))
    n_faults = states.sum(axis=1)
    fewest_first = np.argsort(n_faults, kind="stable")
    cumulative_time = np.cumsum(np.where(n_faults > 1, times, 0.0)[fewest_first])
    time_with_several = cumulative_time[-1]
    if time_with_several <= _NEGLIGIBLE_SHARE * times.sum():
        return []
    midpoints = time_with_several * (np.arange(_STRATA) + 0.5) / _STRATA
    return list(states[fewest_first[np.searchsorted(cumulative_time, midpoints)]])


def _draw_slowdown(
    cluster: Cluster,
    step: Step,
    present: Sequence[tuple[FailureMode, int]],
    policy: SparePolicy,
    recover: bool,
    random: np.random.Generator,
) -> float:
    """Fails so many random parts of each kind, and divides the step's time by its healthy time."""
    lost_gpus = ints([])
    for mode, count in present:
        if mode.gpus_lost:
            # Each fault takes the whole aligned block, such as a host, that holds the drawn GPU.
            blocks = random.choice(step.gpus.ravel(), count) // mode.gpus_lost
            first_gpus = blocks * mode.gpus_lost
            lost_gpus = np.union1d(lost_gpus, first_gpus[:, None] + np.arange(mode.gpus_lost))
    if len(lost_gpus):
        most_lost_on_a_rail = np.bincount(lost_gpus % cluster.domain.size).max()
        cluster = with_spare_domains(cluster, step.plan, most_lost_on_a_rail)
        step = train_step(cluster, step.model, step.plan)
    components = {component.name: component for component in network_components(cluster)}
    failed: dict[str, list[int]] = defaultdict(list)
    for mode, count in present:
        if component := components.get(mode.name):
            # The count is of the job's share of the parts, so the whole cluster has more faults.
            in_cluster = min(round(count * cluster.n_gpus / step.plan.n_gpus), component.count)
            drawn = random.choice(component.numbers, in_cluster, replace=False)
            failed[component.category] += drawn.tolist()
    damaged = cluster.fail(
        gpus=lost_gpus,
        nics=failed["nic"],
        links=failed["link"],
        switches=failed["switch"],
        recover=recover,
    )
    if len(lost_gpus):
        return replace_failed(damaged, step.model, step.plan, policy=policy).time / step.time
    return train_step(damaged, step.model, step.plan, gpus=step.gpus).time / step.time
