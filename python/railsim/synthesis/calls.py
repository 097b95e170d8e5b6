"""The public function `synthesize`, and its choice among the methods."""

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, get_args

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from railsim._base.checks import one_of, shown, whole_number
from railsim._base.choices import OperationName, SynthesisMethod
from railsim._base.errors import InputError, NoRouteError, TooLargeError
from railsim._base.notes import ProblemNote
from railsim._base.progress import Progress
from railsim._base.units import parse_time
from railsim.collectives.request import Request
from railsim.fabric import Cluster
from railsim.fabric.reach import no_route
from railsim.synthesis.built_ins import try_built_ins
from railsim.synthesis.demand import PhaseKind, count_deliveries, phases_of
from railsim.synthesis.greedy import PlannerRouteError
from railsim.synthesis.refinement import try_greedy, try_greedy_once
from railsim.synthesis.result import Synthesis
from railsim.synthesis.search import ScheduleSearch
from railsim.synthesis.teccl import solvers

_MAX_SENDS = 5_000_000
_MAX_GPUS_ON_SWITCHES = 2048
# "auto" gives small LPs and MILPs a few seconds if a gap this large is left after "greedy".
_GAP_WORTH_A_SOLVER = 0.02
_AUTO_SOLVER_SECONDS = 1.5
_AUTO_MAX_LP_VARIABLES = 20_000
# With more deliveries than this, "auto" does not search for a gain of less than 0.1%.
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
    """Searches for the fastest schedule of one collective, for one size on one cluster.

    The data is cut into chunks, and each send takes one chunk from a GPU through switches to
    another GPU. GPUs can store, copy and add chunks, but switches cannot. The best schedule is
    verified, and its time comes from the same engine as the time of `collective`.

    Args:
        cluster: The cluster to run on. It may be built, mixed, damaged or read from a file.
        op: The operation, which is "all_reduce", "all_gather", "reduce_scatter", "all_to_all",
            "broadcast", "reduce", or "send_recv" (each rank sends to the next).
        size: The size as in `collective`, in bytes or as text such as "1GB". For "all_to_all" it
            may also be a matrix of the bytes from each rank to each rank, as in `all_to_all_v`.
        method: How to search.

            - "auto" takes the best of the built-in algorithms that need no help from switches, of
              "greedy", and of "lp" and "milp" where their models are small.
            - "greedy" floods chunks over idle links and packs trees. It handles up to 5 million
              sends, and up to 2,048 GPUs on switches.
            - "milp" is TE-CCL's mixed-integer program. It handles up to 300,000 variables, which is
              some tens of GPUs.
            - "astar" is TE-CCL's A* method, which solves that program three epochs at a time.
            - "lp" is TE-CCL's linear program, with the same limit on variables. It is only for
              "all_to_all" and "send_recv".

        time_limit: The wall time for the search, in seconds or as text such as "1min". A solver
            that has no schedule in time hands over to "greedy". If nothing at all has been found,
            one quick attempt may run for up to 3 seconds more.
        ranks: The GPU of each rank, as in `collective`. By default the whole cluster takes part.
        root: The rank that sends in a broadcast, or that receives in a reduce.
        chunks: The number of chunks that each shard is cut into. By default the search tries ever
            more chunks. If it is given, "auto" leaves out the built-in algorithms.
        seed: The seed of the greedy planner. A search repeats exactly unless the time limit cuts it
            short.

    Returns:
        A `Synthesis`, with the `time` in seconds, the `schedule`, and its `gap` to the lower bound.

    Raises:
        InputError: If two ranks have no route between them, the problem is too large for the
            method, or no schedule is found in time.

    Example:
        >>> ring = rs.torus((6,), bandwidth="25GB/s")
        >>> found = rs.synthesize(ring, "all_gather", "1GB", method="greedy", chunks=2)
        >>> round(found.time * 1e3, 2), round(found.lower_bound * 1e3, 2)
        (18.39, 16.67)
    """
    request = _checked_request(cluster, op, size, ranks, root)
    method = one_of("method", method, get_args(SynthesisMethod))
    seconds = parse_time("time_limit", time_limit)
    if seconds == 0:
        raise InputError(f"{shown('time_limit', time_limit)} leaves no time. Use seconds above 0.")
    fixed_chunks = None if chunks is None else whole_number("chunks", chunks)
    seed = whole_number("seed", seed, least=0, most=2**64 - 1)
    search = ScheduleSearch(request, seconds, fixed_chunks, seed)
    try:
        note = _run_method(search, method)
    except PlannerRouteError as error:
        raise _no_route_error(search, error) from None
    best = search.best
    if best is None:
        alternative = "name fewer ranks" if method == "auto" else "use method='auto'"
        raise InputError(
            f"{shown('time_limit', time_limit)} is too short to find and play any schedule for "
            f"{len(request.gpus):,} GPUs. Allow more seconds, or {alternative}."
        )
    if best.schedule.send_graph:
        best.schedule.verify()
    solve_time = time.monotonic() - search.began
    return Synthesis(request, best.run, solve_time, remarks=(note,) if note else ())


def _checked_request(
    cluster: Cluster, op: OperationName, size: Any, ranks: Iterable[int] | None, root: int
) -> Request:
    is_matrix = isinstance(size, list | tuple | pl.DataFrame) or (
        isinstance(size, np.ndarray) and size.ndim > 0
    )
    if not is_matrix:
        return Request.checked(cluster, op, size, ranks, root)
    if one_of("op", op, get_args(OperationName)) != "all_to_all":
        raise InputError(f"size is a matrix, but op={op!r} takes one size. Use op='all_to_all'.")
    return Request.of_matrix(cluster, size, ranks)


def _run_method(search: ScheduleSearch, method: SynthesisMethod) -> str | None:
    """Runs a method, and returns a note if the user should know how the winner came about."""
    request = search.request
    if method == "lp" and not search.is_pairwise:
        raise InputError(
            "method='lp' cannot copy or add data, so it handles only all_to_all and send_recv, not "
            f"{request.op}. Use greedy, milp, astar or auto."
        )
    if not count_deliveries(request):
        try_built_ins(search)
        return "There is nothing to send."
    if problem := _size_problem(search):
        if method == "auto" and not search.fixed_chunks:
            try_built_ins(search)
        if search.best:
            return ProblemNote(f"{problem} So only the built-in algorithms were tried.")
        raise InputError(f"{problem} Use fewer ranks or chunks, or method='auto' with no chunks.")
    if method == "auto":
        return _run_auto(search)
    if method == "greedy":
        try_greedy(search)
    elif method == "lp":
        solvers.try_lp(search)
    else:
        solvers.try_epoch_method(search, method)
    if search.best:
        return None
    if method == "greedy":
        try_greedy_once(search)
        return None
    try_greedy(search)
    if not search.best:
        try_greedy_once(search)
    return ProblemNote(f"{method} ran out of time, so this schedule is from the greedy method.")


def _size_problem(search: ScheduleSearch) -> str | None:
    """Says which limit of the planners the request exceeds, or returns None if it exceeds none."""
    request = search.request
    sends = count_deliveries(request) * len(phases_of(request.op)) * (search.fixed_chunks or 1)
    if sends > _MAX_SENDS:
        return (
            f"A synthesized schedule would have {sends:,} sends, and the limit is {_MAX_SENDS:,}."
        )
    # Any two GPUs on switches may have a hop between them, and the planner lists every hop.
    network = search.graph.network
    is_gpu_to_switch = (network.src < network.n_gpus) & (network.dst >= network.n_gpus)
    gpus_on_switches = len(np.unique(network.src[is_gpu_to_switch]))
    if gpus_on_switches > _MAX_GPUS_ON_SWITCHES:
        return (
            f"Synthesis would have to plan for {gpus_on_switches:,} GPUs on switches, and the "
            f"limit is {_MAX_GPUS_ON_SWITCHES:,}."
        )
    return None


def _run_auto(search: ScheduleSearch) -> str | None:
    """Tries the built-in algorithms, the greedy method and small solvers, and returns any note."""
    # Built-in algorithms stream their data, so they do not compete if a chunk count was asked for.
    skipped = [] if search.fixed_chunks else try_built_ins(search)
    built_in = search.best
    search.best = None
    tolerance = 1e-3 if count_deliveries(search.request) > _MANY_DELIVERIES else 1e-9
    is_unbeatable = built_in is not None and built_in.time <= search.bound * (1 + tolerance)
    if not is_unbeatable:
        try_greedy(search)
        if not search.best and not built_in:
            try_greedy_once(search)
            return None
    has_synthesized = search.best is not None
    if built_in and built_in.time < search.best_time * (1 + 1e-9):
        search.best = built_in
    if has_synthesized and search.best_time > search.bound * (1 + _GAP_WORTH_A_SOLVER):
        search.deadline = min(search.deadline, time.monotonic() + _AUTO_SOLVER_SECONDS)
        with suppress(TooLargeError):
            if search.is_pairwise:
                solvers.try_lp(search, _AUTO_MAX_LP_VARIABLES)
            solvers.try_epoch_method(search, "milp", solvers.QUICK_MODEL_VARIABLES)
    if search.best is not built_in:
        if skipped:
            return f"There was no time to compare with the built-in algorithm {skipped[0]}."
        return None
    if has_synthesized or is_unbeatable:
        return "No synthesized schedule beat this built-in algorithm."
    return ProblemNote("The time limit left room only for the built-in algorithms.")


def _no_route_error(search: ScheduleSearch, error: PlannerRouteError) -> NoRouteError:
    """Makes the user's error for two GPUs that a planner could not connect.

    A reduction is planned first and on the reversed network, so the two ends may be swapped.
    """
    cluster = search.request.cluster
    src = int(search.graph.gpus[error.src])
    dst = int(search.graph.gpus[error.dst])
    reduces_first = phases_of(search.request.op)[0] is PhaseKind.REDUCE
    if reduces_first and np.isinf(cluster.fabric.router.least_latencies(dst, False)[src]):
        src, dst = dst, src
    return no_route(cluster, src, dst)
