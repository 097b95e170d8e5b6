"""Plays the built-in algorithms, which a synthesized schedule must beat."""

import time
from contextlib import suppress

import numpy as np

from railsim._base.errors import InputError
from railsim.collectives.algorithms import algorithms_for
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.offers import tried_by_auto
from railsim.collectives.request import Call, Request
from railsim.synthesis.demand import count_deliveries
from railsim.synthesis.search import GRACE_SECONDS, ScheduleSearch
from railsim.workloads import Simulator

# On more ranks than this, only the algorithms that `collective` tries by default are played.
_MAX_RANKS_FOR_ALL_ALGORITHMS = 128
# An all-to-all with up to this many pairs of ranks plays in negligible time.
_MAX_QUICK_PAIRS = 5_000
_SAMPLED_RANKS = 24
# Playing an all-to-all takes about this many times as long as routing it.
_PLAY_TIME_OVER_ROUTE_TIME = 3


def try_built_ins(search: ScheduleSearch) -> list[str]:
    """Plays the built-in algorithms that need no switch to add or copy, and keeps the fastest.

    Returns the names of the algorithms that were skipped for lack of time.
    """
    skipped = []
    for name in _algorithms_to_try(search.request):
        if search.best and search.has_reached_bound:
            break
        with suppress(InputError):
            seconds_allowed = max(search.seconds_left(), 0.0 if search.best else GRACE_SECONDS)
            if _seconds_to_play(search.request, name) > seconds_allowed:
                skipped.append(name)
            else:
                search.keep_if_best(search.play(name))
    return skipped


def _algorithms_to_try(request: Request) -> list[str]:
    if request.spans_partitions:
        return ["hetccl"]
    names = tried_by_auto(request.cluster, request.op, request.gpus)
    if len(request.gpus) <= _MAX_RANKS_FOR_ALL_ALGORITHMS:
        names = [*names, *algorithms_for(request.op)]
    # In a single domain, the first phase of "two_phase" is the whole of "direct".
    is_one_domain = not request.cluster.fabric.domain_of.any()
    excluded = ("in_switch", "two_phase") if is_one_domain else ("in_switch",)
    return [name for name in dict.fromkeys(names) if name not in excluded]


def _seconds_to_play(request: Request, name: str) -> float:
    """Estimates how long it takes to simulate a built-in algorithm.

    Only an all-to-all whose flows cannot be folded takes long. Its time is extrapolated from the
    time that it takes to route a sample of its ranks.
    """
    pairs = count_deliveries(request)
    is_folded = request.shares is None and request.cluster.is_clos
    if name not in ("direct", "two_phase") or is_folded or pairs <= _MAX_QUICK_PAIRS:
        return 0.0
    sample = np.random.default_rng(0).choice(request.gpus, (1, _SAMPLED_RANKS), replace=False)
    call = Call(Operation("all_to_all"), sample, "direct")
    [candidate] = Simulator(request.cluster).candidates(call)
    began = time.monotonic()
    candidate.route()
    seconds_per_pair = (time.monotonic() - began) / (_SAMPLED_RANKS * (_SAMPLED_RANKS - 1))
    return seconds_per_pair * pairs * _PLAY_TIME_OVER_ROUTE_TIME
