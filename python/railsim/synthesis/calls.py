"""The public call that synthesizes a schedule."""

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import get_args

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from railsim._base.checks import one_of, shown, whole_number
from railsim._base.choices import OperationName, SynthesisMethod
from railsim._base.errors import InputError, NoRouteError, TooLargeError
from railsim._base.progress import Progress
from railsim._base.units import parse_time
from railsim.collectives.request import Request
from railsim.fabric import Cluster
from railsim.fabric.reach import no_route
from railsim.schedules.goals import OPERATIONS
from railsim.synthesis import demand
from railsim.synthesis.built_ins import enter_built_ins
from railsim.synthesis.greedy import CutOffError
from railsim.synthesis.refinement import last_resort, refine
from railsim.synthesis.result import Synthesis
from railsim.synthesis.search import Search
from railsim.synthesis.teccl import solvers

METHODS: tuple[SynthesisMethod, ...] = get_args(SynthesisMethod)
MAX_SENDS = 5_000_000
MAX_SWITCHED_GPUS = 2048
_GAP_WORTH_A_SOLVER = 0.02
_SECONDS_FOR_A_SOLVER = 1.5
_MAX_LP_VARIABLES_UNASKED = 20_000
_MANY_DELIVERIES = 20_000


@Progress("Synthesizing")
def synthesize(
    cluster: Cluster,
    op: OperationName,
    size: float | str | ArrayLike | pl.DataFrame,
    *,
    method: SynthesisMethod = "auto",
    time_limit: float | str = 10,
    ranks: Iterable[int] | None = None,
    root: int = 0,
    chunks: int | None = None,
    seed: int = 0,
) -> Synthesis:
    """The fastest schedule found within `time_limit` seconds, verified and timed by the engine.

    `op`, `size`, `ranks` and `root` are `collective`'s. For all_to_all, `size` may also be a matrix
    of bytes, as in `all_to_all_v`. `method` is `"greedy"`, or TE-CCL's `"milp"`, `"lp"` or
    `"astar"`; `"auto"` takes the best of those that fit and of the built-in algorithms. `chunks`
    fixes how many pieces a shard is cut into.
    """
    request, method = _request(cluster, op, size, ranks, root), one_of("method", method, METHODS)
    if (seconds := parse_time("time_limit", time_limit)) == 0:
        raise InputError(f"{shown('time_limit', time_limit)} leaves no time. Use seconds above 0.")
    count = None if chunks is None else whole_number("chunks", chunks)
    search = Search(request, seconds, count, whole_number("seed", seed, least=0, most=2**64 - 1))
    try:
        note = _hold(search, method)
    except CutOffError as error:
        raise _no_route(search, *search.graph.gpus[list(error.args)].tolist()) from None
    if not (best := search.best):
        other = "name fewer ranks" if method == "auto" else "use method='auto'"
        raise InputError(
            f"{shown('time_limit', time_limit)} is too short to find and play any schedule for "
            f"{len(request.gpus):,} GPUs. Allow more seconds, or {other}."
        )
    if best.schedule.send_graph:
        best.schedule.verify()
    solve_time = time.monotonic() - search.began
    return Synthesis(request, best.run, solve_time, remarks=(note,) if note else ())


def _request(
    cluster: Cluster, op: OperationName, size: object, ranks: Iterable[int] | None, root: int
) -> Request:
    is_matrix = isinstance(size, list | tuple | pl.DataFrame) or (
        isinstance(size, np.ndarray) and size.ndim > 0
    )
    if not is_matrix:
        return Request.checked(cluster, op, size, ranks, root)  # type: ignore[arg-type]
    if one_of("op", op, OPERATIONS) != "all_to_all":
        raise InputError(f"size is a matrix, and op={op!r} takes one size. Use op='all_to_all'.")
    return Request.of_matrix(cluster, size, ranks)


def _hold(search: Search, method: SynthesisMethod) -> str:
    """Lets the methods enter. Says why the winner is not from the one asked for, if it is not."""
    request = search.request
    if method == "lp" and not search.pairwise:
        raise InputError(
            f"method='lp' cannot copy or add, so it does all_to_all and send_recv, not "
            f"{request.op}. Use greedy, milp, astar or auto."
        )
    if not demand.count_deliveries(request):
        enter_built_ins(search)
        return "There is nothing to send."
    if problem := _past_the_limits(search):
        if method == "auto" and not search.fixed_chunks:
            enter_built_ins(search)
        if search.best:
            return problem
        raise InputError(f"{problem} Use fewer ranks or chunks, or method='auto' with no chunks.")
    if method == "auto":
        return _hold_open(search)
    if method == "lp":
        solvers.enter_lp(search)
    elif method == "greedy":
        refine(search)
    else:
        solvers.enter_epochs(search, method)
    return "" if search.best else _fall_back(search, method)


def _past_the_limits(search: Search) -> str:
    sends = demand.count_deliveries(search.request) * len(demand.directions(search.request.op))
    if (sends := sends * (search.fixed_chunks or 1)) > MAX_SENDS:
        return f"A schedule would have {sends:,} sends, and the limit is {MAX_SENDS:,}."
    # Each two GPUs on switches may have a hop between them, and all hops are listed.
    network = search.graph.network
    ports = network.src[(network.src < network.n_gpus) & (network.dst >= network.n_gpus)]
    if (gpus := len(np.unique(ports))) > MAX_SWITCHED_GPUS:
        return f"There are {gpus:,} GPUs on switches, and the limit is {MAX_SWITCHED_GPUS:,}."
    return ""


def _hold_open(search: Search) -> str:
    """Built-in algorithms stream, so they are no rivals where a chunk count was asked for."""
    untried = [] if search.fixed_chunks else enter_built_ins(search)
    rival, search.best = search.best, None
    is_large = demand.count_deliveries(search.request) > _MANY_DELIVERIES
    is_unbeatable = rival and rival.time <= search.bound * (1 + (1e-3 if is_large else 1e-9))
    if not is_unbeatable:
        refine(search)
        if not search.best and not rival:
            return _fall_back(search, "greedy")
    was_found = search.best is not None
    if rival and rival.time < search.time * (1 + 1e-9):
        search.best = rival
    if was_found and search.time > search.bound * (1 + _GAP_WORTH_A_SOLVER):
        search.deadline = min(search.deadline, time.monotonic() + _SECONDS_FOR_A_SOLVER)
        with suppress(TooLargeError):
            if search.pairwise:
                solvers.enter_lp(search, _MAX_LP_VARIABLES_UNASKED)
            solvers.enter_epochs(search, "milp", solvers.FEW_VARIABLES)
    if search.best is not rival:
        return f"There was no time to play the built-in {untried[0]}." if untried else ""
    if was_found or is_unbeatable:
        return "No synthesized schedule beat this built-in algorithm."
    return "The time limit left room only for the built-in algorithms."


def _fall_back(search: Search, method: SynthesisMethod) -> str:
    if method != "greedy":
        refine(search)
    if not search.best:
        last_resort(search)
    return "" if method == "greedy" else f"{method} ran out of time, so this is greedy's schedule."


def _no_route(search: Search, src: int, dst: int) -> NoRouteError:
    """The error for two GPUs that a planner could not join.

    A sum is planned backward, and comes first, so its ends may be swapped.
    """
    cluster = search.request.cluster
    if demand.directions(search.request.op)[0] and np.isinf(
        cluster.fabric.router.least_latencies(dst, False)[src]
    ):
        src, dst = dst, src
    return no_route(cluster, src, dst)
