"""Runs TE-CCL's three methods in a search: sizes their models, and has their sends ordered."""

import time

from railsim._base.errors import TooLargeError
from railsim.fabric.network import Network
from railsim.synthesis import demand
from railsim.synthesis.demand import Chunks
from railsim.synthesis.greedy import (
    Attempt,
    GreedyParams,
    Plan,
    Routes,
    affordable,
    params_for,
    planned,
)
from railsim.synthesis.search import Search
from railsim.synthesis.teccl import astar, lp, milp

MAX_VARIABLES = 300_000
FEW_VARIABLES = 4_000
"""A model that solves in about a second. Chunks are halved only while it stays this small."""
_MAX_LP_SENDS = 100_000


def enter_epochs(search: Search, method: str, most: int = MAX_VARIABLES) -> None:
    """Enters the plans of a method that works in epochs: milp or astar."""
    for count in search.chunk_counts():
        try:
            _refuse_over(most, _fewest_variables(search, count, method), method, search)
            chunks = demand.cut(search.request, count)
            solved = [
                _solve_epochs(search, network, chunks, method, most, len(search.networks) - place)
                for place, network in enumerate(search.networks)
            ]
        except TooLargeError:
            if count == (search.fixed_chunks or 1):
                raise
            return
        if not all(solved):
            return
        search.enter(chunks, [found[0] for found in solved if found], method)
        if not all(found and found[1] for found in solved):
            return
        most = FEW_VARIABLES


def enter_lp(search: Search, most: int = MAX_VARIABLES) -> None:
    network, ranks = search.networks[0], len(search.request.gpus)
    _refuse_over(most, ranks * len(network.src) * (1 + lp.SPARE_EPOCHS), "lp", search)
    shards = demand.cut(search.request, 1)
    if not (warm := _warm_start(search, network, shards)):
        return
    _refuse_over(most, ranks * len(network.src) * lp.timing(network, warm)[1], "lp", search)
    if not (flows := lp.solve(network, shards, warm, 0.8 * search.seconds_left())):
        return
    sends, took = len(warm.chunk), 0.0
    for count in search.chunk_counts():
        if took and (sends > _MAX_LP_SENDS or search.seconds_left(sends) < 2 * took):
            return
        began, chunks = time.monotonic(), demand.cut(search.request, count)
        if not (plan := _ordered(search, network, chunks, flows.routes(chunks))):
            return
        sends, took = 2 * len(plan.chunk), time.monotonic() - began
        search.enter(chunks, [plan], "lp")


def _solve_epochs(
    search: Search, network: Network, chunks: Chunks, method: str, most: int, phases: int
) -> tuple[Plan, bool] | None:
    """The plan, and whether the solver finished its work."""
    if not (warm := _warm_start(search, network, chunks)):
        return None
    grid, hop = milp.grid_around(network, chunks, warm, search.seconds_left())
    epochs = round(warm.time / grid.epoch) + 1 if method == "milp" else astar.EPOCHS
    _refuse_over(most, len(chunks) * len(grid.src) * epochs, method, search)
    seconds = 0.9 * search.seconds_left() / phases
    if method == "milp":
        routes, is_proven = milp.solve(grid, warm, hop, seconds) or (None, False)
    else:
        routes, is_proven = astar.solve(grid, warm.time, seconds), True
    if not routes:
        return None
    plan = _ordered(search, network, chunks, routes)
    # Epochs round the links' times, so the MILP's optimum can be behind the plan it started from.
    if plan and method == "milp" and warm.time < plan.time:
        plan = warm
    return (plan, is_proven) if plan else None


def _warm_start(search: Search, network: Network, chunks: Chunks) -> Plan | None:
    variants = [
        affordable(one, network, chunks, search.pairwise) for one in params_for(search.pairwise)
    ]
    plans = [
        planned(Attempt(network, chunks, params, search.seconds_left() / 4))
        for params in variants
        if params
    ]
    return min(filter(None, plans), key=lambda plan: plan.time, default=None)


def _ordered(search: Search, network: Network, chunks: Chunks, routes: Routes) -> Plan | None:
    """A solver's sends as a plan. They are few, and worth a moment past the deadline."""
    seconds = max(search.seconds_left(), 0.2)
    variants = (
        GreedyParams(least_share=1.0),
        GreedyParams(pace=1.0),
        GreedyParams(least_share=1.0, channels=True),
    )
    plans = [planned(Attempt(network, chunks, params, seconds, routes)) for params in variants]
    return min(filter(None, plans), key=lambda plan: plan.time, default=None)


def _fewest_variables(search: Search, count: int, method: str) -> int:
    """Known before any chunk is listed: a hop into each GPU, and a few epochs."""
    request, network = search.request, search.graph.network
    shards = demand.count_deliveries(request) // (1 if search.pairwise else len(request.gpus) - 1)
    hops = int((network.dst < network.n_gpus).sum())
    return shards * count * hops * (astar.EPOCHS if method == "astar" else 2)


def _refuse_over(most: int, variables: int, method: str, search: Search) -> None:
    if variables > most:
        fewer = ", or fewer chunks" if (search.fixed_chunks or 1) > 1 and method != "lp" else ""
        raise TooLargeError(
            f"method={method!r} would need {variables:,} variables or more for this "
            f"{search.request.op} on {len(search.request.gpus):,} GPUs, and the limit is "
            f"{most:,}. Use method='greedy' or 'auto'{fewer}."
        )
