"""The built-in algorithms, as rivals that a synthesized schedule must beat."""

import time
from contextlib import suppress

import numpy as np

from railsim._base.errors import InputError
from railsim.collectives.algorithms import algorithms_for
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.offers import tried_by_auto
from railsim.collectives.request import Call, Request
from railsim.synthesis.demand import count_deliveries
from railsim.synthesis.search import GRACE, Search
from railsim.workloads import Simulator

_MAX_RANKS_FOR_ALL = 128
_FEW_PAIRS = 5_000
_SAMPLED_RANKS = 24
_PLAYING_OVER_ROUTING = 3


def enter_built_ins(search: Search) -> list[str]:
    """Enters those that need no switch to add or copy, and names any that there was no time for."""
    request, untried = search.request, []
    for name in _names(request):
        if search.best and search.is_settled:
            break
        with suppress(InputError):
            allowed = max(search.seconds_left(), 0.0 if search.best else GRACE)
            if _seconds_to_play(request, name) > allowed:
                untried.append(name)
            else:
                search.judge(search.played(name))
    return untried


def _names(request: Request) -> list[str]:
    if request.spans_partitions:
        return ["hetccl"]
    names = tried_by_auto(request.cluster, request.op, request.gpus)
    if len(request.gpus) <= _MAX_RANKS_FOR_ALL:
        names = [*names, *algorithms_for(request.op)]
    # In one domain, the first of two phases is the whole direct exchange.
    is_one_domain = not request.cluster.fabric.domain_of.any()
    needless = ("in_switch", "two_phase") if is_one_domain else ("in_switch",)
    return [name for name in dict.fromkeys(names) if name not in needless]


def _seconds_to_play(request: Request, name: str) -> float:
    """An estimate of how long it takes to simulate a built-in algorithm.

    Only an exchange that goes flow by flow takes long. A sample of its routes says how long.
    """
    pairs, gpus = count_deliveries(request), request.gpus
    is_folded = request.shares is None and request.cluster.is_clos
    if name not in ("direct", "two_phase") or is_folded or pairs <= _FEW_PAIRS:
        return 0.0
    sample = np.random.default_rng(0).choice(gpus, (1, _SAMPLED_RANKS), replace=False)
    [exchange] = Simulator(request.cluster).candidates(
        Call(Operation("all_to_all"), sample, "direct")
    )
    began = time.monotonic()
    exchange.route()
    seconds_a_pair = (time.monotonic() - began) / (_SAMPLED_RANKS * (_SAMPLED_RANKS - 1))
    return seconds_a_pair * pairs * _PLAYING_OVER_ROUTING
