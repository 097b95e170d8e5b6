"""Runs TE-CCL's three methods in a search, after checking that their models are small enough."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from railsim._base.choices import SynthesisMethod
from railsim._base.errors import TooLargeError
from railsim.fabric.network import Network
from railsim.synthesis.demand import Chunks, count_deliveries, cut_into_chunks
from railsim.synthesis.greedy import (
    Attempt,
    GreedyParams,
    SendPlan,
    SolverRoutes,
    params_to_try,
    run_planner,
    with_affordable_passes,
)
from railsim.synthesis.search import ScheduleSearch
from railsim.synthesis.teccl import astar, lp, milp

_MAX_VARIABLES = 300_000
QUICK_MODEL_VARIABLES = 4_000
"""A model this small solves in about a second. Finer chunks are tried only within this size."""
_MAX_LP_SENDS = 100_000


class _SolvedPhase(NamedTuple):
    plan: SendPlan
    is_complete: bool
    """Whether the solver finished its work before its time ran out."""


def try_epoch_method(
    search: ScheduleSearch, method: SynthesisMethod, max_variables: int = _MAX_VARIABLES
) -> None:
    """Tries "milp" or "astar" on ever finer chunks, for as long as the solver finishes.

    It raises `TooLargeError` only if the model for the first number of chunks is too large.
    """
    n_phases = len(search.networks)
    for count in search.chunk_counts():
        try:
            fewest_variables = _fewest_variables(search, count, method)
            _refuse_large_model(search, method, fewest_variables, max_variables)
            chunks = cut_into_chunks(search.request, count)
            attempts = [
                _solve_phase(search, network, chunks, method, max_variables, n_phases - phase)
                for phase, network in enumerate(search.networks)
            ]
        except TooLargeError:
            if count == (search.fixed_chunks or 1):
                raise
            return
        phases = [phase for phase in attempts if phase]
        if len(phases) < n_phases:
            return
        search.try_plans(chunks, [phase.plan for phase in phases], method)
        if not all(phase.is_complete for phase in phases):
            return
        max_variables = QUICK_MODEL_VARIABLES


def try_lp(search: ScheduleSearch, max_variables: int = _MAX_VARIABLES) -> None:
    """Solves the linear program once, and then sends ever finer chunks along its paths."""
    [network] = search.networks
    variables_per_epoch = len(search.request.gpus) * len(network.src)
    _refuse_large_model(search, "lp", variables_per_epoch * (1 + lp.SPARE_EPOCHS), max_variables)
    shards = cut_into_chunks(search.request, 1)
    warm_start = _best_greedy_plan(search, network, shards)
    if warm_start is None:
        return
    epochs = lp.choose_epochs(network, warm_start).total
    _refuse_large_model(search, "lp", variables_per_epoch * epochs, max_variables)
    path_shares = lp.solve(network, shards, warm_start, 0.8 * search.seconds_left())
    if path_shares is None:
        return
    for count in search.chunk_counts():
        began = time.monotonic()
        chunks = cut_into_chunks(search.request, count)
        plan = _order_sends(search, network, chunks, path_shares.routes(chunks))
        if plan is None:
            return
        planning_seconds = time.monotonic() - began
        search.try_plans(chunks, [plan], "lp")
        # The next number of chunks has twice the sends, and takes twice as long to plan.
        next_sends = 2 * len(plan.chunk)
        if next_sends > _MAX_LP_SENDS or search.seconds_left(next_sends) < 2 * planning_seconds:
            return


def _solve_phase(
    search: ScheduleSearch,
    network: Network,
    chunks: Chunks,
    method: SynthesisMethod,
    max_variables: int,
    phases_left: int,
) -> _SolvedPhase | None:
    """Plans one phase with "milp" or "astar", or returns None if time runs out."""
    warm_start = _best_greedy_plan(search, network, chunks)
    if warm_start is None:
        return None
    grid, hop_of_send = milp.grid_for_plan(network, chunks, warm_start, search.seconds_left())
    epochs = round(warm_start.time / grid.epoch) + 1 if method == "milp" else astar.EPOCHS_PER_ROUND
    _refuse_large_model(search, method, len(chunks) * len(grid.src) * epochs, max_variables)
    seconds = 0.9 * search.seconds_left() / phases_left
    if method == "astar":
        routes = astar.solve(grid, warm_start.time, seconds)
        plan = _order_sends(search, network, chunks, routes) if routes else None
        return _SolvedPhase(plan, is_complete=True) if plan else None
    answer = milp.solve(grid, warm_start, hop_of_send, seconds)
    if answer is None:
        return None
    plan = _order_sends(search, network, chunks, answer.routes)
    if plan is None:
        return None
    # Epochs round the links' times, so the MILP's optimum can be slower than its warm start.
    return _SolvedPhase(warm_start if warm_start.time < plan.time else plan, answer.is_optimal)


def _best_greedy_plan(search: ScheduleSearch, network: Network, chunks: Chunks) -> SendPlan | None:
    """Returns a warm start for a solver. Each attempt may take a quarter of the time left."""
    settings = [
        with_affordable_passes(params, network, chunks, search.is_pairwise)
        for params in params_to_try(is_pairwise=search.is_pairwise)
    ]
    return _fastest_plan(
        run_planner(Attempt(network, chunks, params, search.seconds_left() / 4))
        for params in settings
        if params
    )


def _order_sends(
    search: ScheduleSearch, network: Network, chunks: Chunks, routes: SolverRoutes
) -> SendPlan | None:
    """Orders a solver's sends into a plan. That is quick, so it may run just past the deadline."""
    seconds = max(search.seconds_left(), 0.2)
    settings = (
        GreedyParams(min_share=1.0),
        GreedyParams(shard_order_weight=1.0),
        GreedyParams(min_share=1.0, channels=True),
    )
    return _fastest_plan(
        run_planner(Attempt(network, chunks, params, seconds, routes)) for params in settings
    )


def _fastest_plan(plans: Iterable[SendPlan | None]) -> SendPlan | None:
    return min(filter(None, plans), key=lambda plan: plan.time, default=None)


def _fewest_variables(
    search: ScheduleSearch, chunks_per_shard: int, method: SynthesisMethod
) -> int:
    """Returns a lower bound on the model's variables, without listing any chunk or hop.

    There is at least one hop for each arc into a GPU, and a model has at least a few epochs.
    """
    request = search.request
    network = search.graph.network
    deliveries_per_shard = 1 if search.is_pairwise else len(request.gpus) - 1
    shards = count_deliveries(request) // deliveries_per_shard
    hops = int((network.dst < network.n_gpus).sum())
    epochs = astar.EPOCHS_PER_ROUND if method == "astar" else 2
    return shards * chunks_per_shard * hops * epochs


def _refuse_large_model(
    search: ScheduleSearch, method: SynthesisMethod, variables: int, max_variables: int
) -> None:
    if variables > max_variables:
        can_use_fewer_chunks = (search.fixed_chunks or 1) > 1 and method != "lp"
        or_fewer_chunks = ", or fewer chunks" if can_use_fewer_chunks else ""
        raise TooLargeError(
            f"method={method!r} would need {variables:,} variables or more for this "
            f"{search.request.op} on {len(search.request.gpus):,} GPUs, and the limit is "
            f"{max_variables:,}. Use method='greedy' or 'auto'{or_fewer_chunks}."
        )
