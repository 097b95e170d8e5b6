"""Runs a function over a grid, on this machine's cores or on any executor."""

import itertools
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, wait
from contextlib import suppress
from datetime import date, timedelta
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from tqdm import tqdm

from railsim._base.checks import is_list, shown, true_or_false
from railsim._base.errors import InputError
from railsim._base.files import FilePath
from railsim.explore.executors import as_finished, check_executor, submit_call
from railsim.explore.sweep_cache import open_cache

MAX_POINTS = 1_000_000
# A result whose name is taken, by an argument or by the `error` column, gets this suffix.
_RESULT_SUFFIX = "_result"
_THREAD_SETTINGS = ("POLARS_MAX_THREADS", "RAYON_NUM_THREADS", "OPENBLAS_NUM_THREADS")

GridPoint = dict[str, Any]
"""The arguments of one call, by name."""
SweptFunction = Callable[..., Mapping[str, Any]]
PointOutcome = dict[str, Any] | str
"""The values that a point gave, or the text of its error."""


def sweep(
    fn: SweptFunction,
    grid: Mapping[str, Iterable[Any]],
    *,
    executor: Any = None,
    cache: FilePath | None = None,
    progress: bool = True,
) -> pl.DataFrame:
    """Calls a function at every combination of a grid's values, and returns the results as a table.

    A point that raises an exception becomes a row with an `error`, and the other points go on. On
    the local cores, the same holds for a point that kills its process, as by running out of memory.

    With a `cache`, a second call runs only the points that are new, unfinished or failed. A point
    is known by its arguments' values, by railsim's version, and by the function, which means its
    code, its defaults and the variables that it reads. The cache does not see files that the
    function opens, modules that it imports in its body, or upgrades of other packages. After
    changing those, delete the folder or name a new one.

    Args:
        fn: A function that takes the grid's names as keyword arguments, and returns a dict. It may
            be defined in a notebook.
        grid: A list of values for each argument of `fn`. It may have up to 1,000,000 points.
        executor: Any `concurrent.futures` executor, or a Dask `Client`, which is left running. A
            `ProcessPoolExecutor` needs `mp_context=multiprocessing.get_context("spawn")`. By
            default every local core is used, each by a new process with one thread.
        cache: A folder in which each point is saved as soon as it finishes. Several functions can
            share a folder. By default nothing is saved. If `fn` reads something that has no value
            to compare, such as a connection, the sweep warns and runs without the cache.
        progress: Whether to show a progress bar on standard error.

    Returns:
        A table with a row for each point, in the grid's order, with the last name varying fastest.
        Its columns are the grid's names, the keys of the dicts, and `error`. `error` is null where
        the point worked, and the results are null where it failed. An object that is not a number,
        text, a date or a list, such as a cluster, appears by its name. A result that is named
        `error`, or that differs from the argument of the same name, gets the suffix `_result`.

    Raises:
        InputError: If the grid is empty or too large, or `cache` cannot be used.

    Example:
        Threads keep this small example quick. Leave `executor` out to use every core.

        >>> from concurrent.futures import ThreadPoolExecutor
        >>> def switches(gpus, radix):
        ...     cluster = rs.rail_only("dgx-h100", gpus=gpus, radix=radix)
        ...     return {"switches": rs.cost(cluster).n_switches}
        >>> grid = {"gpus": [256, 512], "radix": [32, 64]}
        >>> with ThreadPoolExecutor() as threads:
        ...     table = rs.sweep(switches, grid, executor=threads, progress=False)
        >>> table.columns
        ['gpus', 'radix', 'switches', 'error']
        >>> table["switches"].to_list()
        [8, 4, 48, 8]
    """
    if not callable(fn):
        raise InputError(f"{shown('fn', fn)} is not a function. Use one that returns a dict.")
    check_executor(executor)
    axes = _check_grid(grid)
    progress = true_or_false("progress", progress)
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    store = None if cache is None else open_cache(cache, fn, points)

    outcomes: dict[int, PointOutcome] = {}
    if store:
        for index in range(len(points)):
            if (saved := store.read(index)) is not None:
                outcomes[index] = saved.row(0, named=True)
    to_run = {index: point for index, point in enumerate(points) if index not in outcomes}
    if executor is None:
        new_outcomes = _run_on_local_cores(fn, to_run)
    else:
        new_outcomes = _run_on_executor(executor, fn, to_run)
    with tqdm(total=len(points), initial=len(outcomes), unit="point", disable=not progress) as bar:
        for index, outcome in new_outcomes:
            outcomes[index] = outcome
            if store and isinstance(outcome, dict):
                store.write(index, _as_table([{"error": None} | outcome]))
            bar.update()
    return _results_table(points, [outcomes[index] for index in range(len(points))])


def _check_grid(grid: Mapping[str, Iterable[Any]]) -> dict[str, list[Any]]:
    advice = "Use names and lists, as in {'gpus': [1024, 2048]}."
    if not isinstance(grid, Mapping) or not grid:
        raise InputError(f"{shown('grid', grid)} is not a dict of values to try. {advice}")
    axes = {}
    for name, values in grid.items():
        if not isinstance(name, str) or name == "error":
            raise InputError(f"grid cannot have the name {name!r}. {advice}")
        axes[name] = list(itertools.islice(values, MAX_POINTS + 1)) if is_list(values) else []
        if not axes[name]:
            raise InputError(f"grid has {shown(name, values)}, which lists no values. {advice}")
    if math.prod(map(len, axes.values())) > MAX_POINTS:
        raise InputError(f"grid has more than the limit of {MAX_POINTS:,} points. Split it.")
    return axes


def _run_point(fn: SweptFunction, point: GridPoint) -> PointOutcome:
    try:
        result = fn(**point)
    except (Exception, SystemExit) as error:
        return _error_text(error)
    if not isinstance(result, Mapping):
        return f"fn returned a {type(result).__name__}. Return a dict, as in {{'time': 1.5}}."
    renamed = {"error": "error" + _RESULT_SUFFIX}
    return {renamed.get(name, str(name)): _as_cell(value) for name, value in result.items()}


def _error_text(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _outcome_of(future: Any) -> PointOutcome:
    """Returns a future's outcome, or the error of the executor, as when its worker was killed."""
    try:
        outcome: PointOutcome = future.result()
    except Exception as error:
        return _error_text(error)
    return outcome


def _run_on_executor(
    executor: Any, fn: SweptFunction, points: dict[int, GridPoint]
) -> Iterator[tuple[int, PointOutcome]]:
    calls = {index: partial(_run_point, fn, point) for index, point in points.items()}
    return ((index, _outcome_of(future)) for index, future in as_finished(executor, calls))


def _run_on_local_cores(
    fn: SweptFunction, points: dict[int, GridPoint]
) -> Iterator[tuple[int, PointOutcome]]:
    """Runs the points in worker processes, and yields each point's index and outcome as it ends.

    A process that dies breaks its whole pool. So each worker is a separate pool of one process, and
    a point that kills its worker fails no other point.
    """
    import loky

    def new_worker() -> Any:
        # loky starts fresh processes. A process that is forked after Polars has run can hang.
        one_thread = dict.fromkeys(_THREAD_SETTINGS, "1")
        return loky.ProcessPoolExecutor(
            1, initializer=_exit_with_parent, initargs=(os.getpid(),), env=one_thread
        )

    idle_workers = [new_worker() for _ in range(min(loky.cpu_count(), len(points)))]
    waiting = deque(points)
    running: dict[Any, tuple[int, Any]] = {}
    try:
        while waiting or running:
            while waiting and idle_workers:
                index = waiting.popleft()
                worker = idle_workers.pop()
                future = submit_call(worker, partial(_run_point, fn, points[index]))
                running[future] = index, worker
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                index, worker = running.pop(future)
                has_died = isinstance(future.exception(), BrokenExecutor)
                idle_workers.append(new_worker() if has_died else worker)
                yield index, _outcome_of(future)
    finally:
        for worker in idle_workers:
            worker.shutdown(wait=False)
        for _, worker in running.values():
            worker.shutdown(wait=False, kill_workers=True)


def _exit_with_parent(parent_pid: int) -> None:
    """Makes this worker exit once the sweep's process is gone.

    If a signal kills that process, it gets no chance to shut its workers down.
    """

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _as_cell(value: Any) -> Any:
    """Keeps numbers, text, dates, and lists and dicts of them. Other objects become their names."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple | range | pl.Series):
        return [_as_cell(item) for item in value]
    if isinstance(value, Mapping):
        return {str(name): _as_cell(item) for name, item in value.items()} or None
    if value is None or isinstance(value, str | bytes | int | float | date | timedelta):
        return value
    name = getattr(value, "name", None) or getattr(value, "__name__", None)
    return name if isinstance(name, str) else " ".join(str(value).split())


def _as_table(rows: list[dict[str, Any]]) -> pl.DataFrame:
    names = dict.fromkeys(name for row in rows for name in row)
    return pl.DataFrame([_as_column(name, [row.get(name) for row in rows]) for name in names])


def _as_column(name: str, values: list[Any]) -> pl.Series:
    """Makes a column in a type that holds all the values, or as text if there is no such type."""
    with suppress(TypeError, ValueError, OverflowError, pl.exceptions.PolarsError):
        column = pl.DataFrame([{name: value} for value in values], infer_schema_length=None)[name]
        # Polars may turn a value that does not fit the type into a null.
        if column.null_count() == sum(value is None for value in values):
            return column
    return pl.Series(name, [None if value is None else str(value) for value in values])


def _results_table(points: list[GridPoint], outcomes: list[PointOutcome]) -> pl.DataFrame:
    """Joins each point's arguments with its outcome. The column `error` comes last."""
    argument_rows = [{name: _as_cell(value) for name, value in point.items()} for point in points]
    result_rows = [
        {"error": outcome} if isinstance(outcome, str) else {"error": None} | outcome
        for outcome in outcomes
    ]
    pairs = list(zip(argument_rows, result_rows, strict=True))
    # A result that only repeats the argument of the same name shares that argument's column.
    renamed = {
        name: name + _RESULT_SUFFIX
        for name in points[0]
        if any(name in results and results[name] != arguments[name] for arguments, results in pairs)
    }
    rows = [
        arguments | {renamed.get(name, name): value for name, value in results.items()}
        for arguments, results in pairs
    ]
    table = _as_table(rows)
    return table.select(*table.drop("error"), table["error"].cast(pl.String))
