"""The greedy method. It tries all settings on coarse chunks, and the best on ever finer chunks."""

import math
import time
from typing import NamedTuple

from railsim.fabric.network import Network
from railsim.synthesis.demand import Chunks, count_deliveries, cut_into_chunks
from railsim.synthesis.greedy import (
    Attempt,
    GreedyParams,
    SendPlan,
    params_to_try,
    run_planner,
    with_affordable_passes,
)
from railsim.synthesis.search import GRACE_SECONDS, NEGLIGIBLE_GAP, ScheduleSearch

# Up to `_FEW_SENDS`, every setting is tried. Above that only the best three go on to finer chunks,
# and from `_MANY_SENDS` on only the best one.
_FEW_SENDS = 10_000
_MANY_SENDS = 60_000
_MAX_REFINED_SENDS = 600_000
# This is already a few times what an MSCCL program can hold.
_MAX_SENDS_PER_RANK = 8_000
# A large schedule is not refined further if its gap, or its gain from two doublings, is this small.
_SMALL_GAP = 0.005
_SMALL_GAIN = 0.003
_GAP_WORTH_PACKING_TREES = 0.02
# Planning takes this many times as long when the number of chunks doubles.
_PLANNING_TIME_GROWTH = 2.5


class _GreedyTrial(NamedTuple):
    params: GreedyParams
    plan: SendPlan


def try_greedy(search: ScheduleSearch) -> None:
    """Doubles the number of chunks until the gains level off, or time or size sets a limit."""
    n_phases = len(search.networks)
    params_by_phase = [params_to_try(is_pairwise=search.is_pairwise) for _ in range(n_phases)]
    max_sends = min(_MAX_REFINED_SENDS, _MAX_SENDS_PER_RANK * len(search.request.gpus))
    expected_sends = count_deliveries(search.request) * n_phases * (search.fixed_chunks or 1)
    best_times = [math.inf, math.inf]
    seconds_per_trial = 0.0
    for count in search.chunk_counts():
        if search.seconds_left(expected_sends) < _PLANNING_TIME_GROWTH * seconds_per_trial:
            return
        chunks = cut_into_chunks(search.request, count)
        began = time.monotonic()
        trials_by_phase = [
            _ranked_trials(
                search, network, chunks, params_by_phase[phase], expected_sends, n_phases - phase
            )
            for phase, network in enumerate(search.networks)
        ]
        if not all(trials_by_phase):
            return
        seconds_per_trial = (time.monotonic() - began) / max(map(len, trials_by_phase))
        sends = sum(len(trials[0].plan.chunk) for trials in trials_by_phase)
        if search.best and search.seconds_left(sends) < 0:
            return
        # The planners' estimates are accurate, so runners-up are played only while that is cheap.
        n_played = 3 if sends < _FEW_SENDS else 1
        played_times = [
            search.try_plans(chunks, [trial.plan for trial in trials], "greedy")
            for trials in list(zip(*trials_by_phase, strict=False))[:n_played]
        ]
        best_times.append(min(best_times[-1], *played_times))
        expected_sends = 2 * sends
        if expected_sends > max_sends:
            return
        if expected_sends > _FEW_SENDS:
            if _has_levelled_off(best_times, search.bound):
                return
            n_kept = 3 if expected_sends < _MANY_SENDS else 1
            params_by_phase = [
                [trial.params for trial in trials[:n_kept]] for trials in trials_by_phase
            ]


def try_greedy_once(search: ScheduleSearch) -> None:
    """Makes one quick attempt after the deadline, as a last resort."""
    count = search.fixed_chunks or 1
    if count_deliveries(search.request) * count > _MAX_REFINED_SENDS:
        return
    chunks = cut_into_chunks(search.request, count)
    params = GreedyParams(passes=1 if search.is_pairwise else 0)
    plans = [
        run_planner(Attempt(network, chunks, params, GRACE_SECONDS)) for network in search.networks
    ]
    if all(plans):
        search.try_plans(chunks, [plan for plan in plans if plan], "greedy")


def _ranked_trials(
    search: ScheduleSearch,
    network: Network,
    chunks: Chunks,
    settings: list[GreedyParams],
    expected_sends: int,
    phases_left: int,
) -> list[_GreedyTrial]:
    """Plans one phase with as many settings as there is time for, and puts the fastest first."""
    trials: list[_GreedyTrial] = []
    deadline = time.monotonic() + search.seconds_left(expected_sends) / phases_left
    # No new attempt starts after the first third of this phase's time.
    last_start = (2 * time.monotonic() + deadline) / 3
    for params in settings:
        affordable = with_affordable_passes(params, network, chunks, search.is_pairwise)
        if affordable is None:
            continue
        # Packing trees is slow, so an operation that can flood does it only if a gap is left.
        near_bound = search.bound * (1 + _GAP_WORTH_PACKING_TREES)
        is_near_bound = any(trial.plan.time < near_bound for trial in trials)
        if params.passes and not search.is_pairwise and is_near_bound:
            continue
        seeded = affordable._replace(seed=(affordable.seed + 16 * search.seed) % 2**64)
        plan = run_planner(Attempt(network, chunks, seeded, deadline - time.monotonic()))
        if plan is None:
            break
        trials.append(_GreedyTrial(params, plan))
        if plan.time <= search.bound * (1 + NEGLIGIBLE_GAP) or time.monotonic() > last_start:
            break
    if not trials and all(params.passes for params in settings) and not search.is_pairwise:
        # Only settings that pack trees were left, and none of them was quick enough.
        flooding = params_to_try(is_pairwise=False)[:2]
        return _ranked_trials(search, network, chunks, flooding, expected_sends, phases_left)
    return sorted(trials, key=lambda trial: trial.plan.time)


def _has_levelled_off(best_times: list[float], bound: float) -> bool:
    """Whether the latest time is near the bound, or the last two doublings gained little."""
    latest = best_times[-1]
    return latest <= bound * (1 + _SMALL_GAP) or latest > best_times[-3] * (1 - _SMALL_GAIN)
