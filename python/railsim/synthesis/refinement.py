"""The greedy method: every variant on coarse chunks, then the best ones on ever finer ones."""

import math
import time

from railsim.fabric.network import Network
from railsim.synthesis import demand
from railsim.synthesis.demand import Chunks
from railsim.synthesis.greedy import Attempt, GreedyParams, Plan, affordable, params_for, planned
from railsim.synthesis.search import GRACE, NEGLIGIBLE, Search

_FEW_SENDS = 10_000
_MANY_SENDS = 60_000
_MAX_SENDS = 600_000
_MAX_SENDS_A_RANK = 8_000
"""Already a few times what an MSCCL program can hold."""
_SMALL_GAP = 0.005
_GAP_FOR_TREES = 0.02
_SMALL_GAIN = 0.003
_GROWTH = 2.5
"""The time that planning takes, from one chunk count to twice as many."""


def refine(search: Search) -> None:
    variants = [params_for(search.pairwise) for _ in search.networks]
    most = min(_MAX_SENDS, _MAX_SENDS_A_RANK * len(search.request.gpus))
    sends = demand.count_deliveries(search.request) * len(variants) * (search.fixed_chunks or 1)
    times, quickest = [math.inf, math.inf], 0.0
    for count in search.chunk_counts():
        if search.seconds_left(sends) < _GROWTH * quickest:
            return
        chunks, began = demand.cut(search.request, count), time.monotonic()
        phases = [
            _ranked(search, network, chunks, mine, sends, len(variants) - place)
            for place, (network, mine) in enumerate(zip(search.networks, variants, strict=True))
        ]
        if not all(phases):
            return
        quickest = (time.monotonic() - began) / max(map(len, phases))
        sends = sum(len(phase[0][1].chunk) for phase in phases)
        if search.best and search.seconds_left(sends) < 0:
            return
        # The planners' estimates are close, so runners-up are played only while that is cheap.
        entries = list(zip(*phases, strict=False))[: 3 if sends < _FEW_SENDS else 1]
        played = [search.enter(chunks, [plan for _, plan in one], "greedy") for one in entries]
        times.append(min(times[-1], *played))
        sends *= 2
        if sends > most or (sends > _FEW_SENDS and _has_levelled_off(times, search.bound)):
            return
        if sends > _FEW_SENDS:
            variants = [[one for one, _ in p[: 3 if sends < _MANY_SENDS else 1]] for p in phases]


def last_resort(search: Search) -> None:
    """One quick attempt past the deadline."""
    count = search.fixed_chunks or 1
    if demand.count_deliveries(search.request) * count > _MAX_SENDS:
        return
    chunks, params = demand.cut(search.request, count), GreedyParams(passes=int(search.pairwise))
    plans = [planned(Attempt(network, chunks, params, GRACE)) for network in search.networks]
    if all(plans):
        search.enter(chunks, [plan for plan in plans if plan], "greedy")


def _ranked(
    search: Search,
    network: Network,
    chunks: Chunks,
    variants: list[GreedyParams],
    sends: int,
    phases: int,
) -> list[tuple[GreedyParams, Plan]]:
    """The plans of those variants that there is time for, the fastest first."""
    found: list[tuple[GreedyParams, Plan]] = []
    until = time.monotonic() + search.seconds_left(sends) / phases
    soon = (2 * time.monotonic() + until) / 3
    for params in variants:
        if not (fitted := affordable(params, network, chunks, search.pairwise)):
            continue
        # Packing trees for a spread is slow, and pays only where flooding leaves a gap.
        is_close = any(plan.time < search.bound * (1 + _GAP_FOR_TREES) for _, plan in found)
        if params.passes and not search.pairwise and is_close:
            continue
        seeded = fitted._replace(seed=(fitted.seed + 16 * search.seed) % 2**64)
        if plan := planned(Attempt(network, chunks, seeded, until - time.monotonic())):
            found.append((params, plan))
        if not plan or plan.time <= search.bound * (1 + NEGLIGIBLE) or time.monotonic() > soon:
            break
    if not found and all(params.passes for params in variants) and not search.pairwise:
        return _ranked(search, network, chunks, params_for(False)[:2], sends, phases)
    return sorted(found, key=lambda entry: entry[1].time)


def _has_levelled_off(times: list[float], bound: float) -> bool:
    return times[-1] <= bound * (1 + _SMALL_GAP) or times[-1] > times[-3] * (1 - _SMALL_GAIN)
