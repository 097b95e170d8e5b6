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
from railsim.explore.executors import as_finished, check_executor, submitted
from railsim.explore.sweep_cache import cache_for

MAX_POINTS = 1_000_000
# Ends the name of a result whose own name is taken.
_CLASH = "_result"
_THREAD_SETTINGS = ("POLARS_MAX_THREADS", "RAYON_NUM_THREADS", "OPENBLAS_NUM_THREADS")

Point = dict[str, Any]
Function = Callable[..., Mapping[str, Any]]
# What a point gave: its values, or the text of its error.
Outcome = dict[str, Any] | str


def sweep(
    fn: Function,
    grid: Mapping[str, Iterable[Any]],
    *,
    executor: Any = None,
    cache: FilePath | None = None,
    progress: bool = True,
) -> pl.DataFrame:
    """Calls `fn(**point)`, which returns a dict, at every combination of the grid's values.

    The table has a row a point, the last name varying fastest, and an `error` column that is
    null where the point worked. `executor` is any `concurrent.futures` executor or a Dask
    `Client`; without one, every local core is used. With `cache`, a folder, each finished point
    is saved at once, and is not run again until `fn`, a value that it reads, or railsim's
    version changes.
    """
    if not callable(fn):
        raise InputError(f"{shown('fn', fn)} is no function. Use one that returns a dict.")
    check_executor(executor)
    axes, quiet = _axes(grid), not true_or_false("progress", progress)
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    store = None if cache is None else cache_for(cache, fn, points)
    saved = enumerate(map(store.read, range(len(points)))) if store else ()
    done: dict[int, Outcome] = {
        place: result.row(0, named=True) for place, result in saved if result is not None
    }
    waiting = {place: point for place, point in enumerate(points) if place not in done}
    outcomes = _on_local_cores(fn, waiting) if executor is None else _on(executor, fn, waiting)
    with tqdm(total=len(points), initial=len(done), unit="point", disable=quiet) as bar:
        for place, outcome in outcomes:
            done[place] = outcome
            if store and isinstance(outcome, dict):
                store.write(place, _as_table([{"error": None} | outcome]))
            bar.update()
    return _joined(points, [done[place] for place in range(len(points))])


def _axes(grid: Mapping[str, Iterable[Any]]) -> dict[str, list[Any]]:
    advice = "Use names and lists, as in {'gpus': [1024, 2048]}."
    if not isinstance(grid, Mapping) or not grid:
        raise InputError(f"{shown('grid', grid)} is no grid. {advice}")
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


def _attempt(fn: Function, point: Point) -> Outcome:
    try:
        result = fn(**point)
    except (Exception, SystemExit) as error:
        return _described(error)
    if not isinstance(result, Mapping):
        return f"fn returned a {type(result).__name__}. Return a dict, as in {{'time': 1.5}}."
    names = {"error": "error" + _CLASH}
    return {names.get(name, str(name)): _cell(value) for name, value in result.items()}


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _on(executor: Any, fn: Function, points: dict[int, Point]) -> Iterator[tuple[int, Outcome]]:
    calls = {place: partial(_attempt, fn, point) for place, point in points.items()}
    return ((place, _outcome(future)) for place, future in as_finished(executor, calls))


def _outcome(future: Any) -> Outcome:
    try:
        outcome: Outcome = future.result()
    except Exception as error:
        return _described(error)
    return outcome


def _on_local_cores(fn: Function, points: dict[int, Point]) -> Iterator[tuple[int, Outcome]]:
    """Runs the points in worker processes.

    Each worker is a pool of its own, so that a point that kills it takes no other along.
    """
    import loky

    def new_worker() -> Any:
        # loky starts clean processes, as Polars needs.
        env = dict.fromkeys(_THREAD_SETTINGS, "1")
        return loky.ProcessPoolExecutor(1, initializer=_end_with, initargs=(os.getpid(),), env=env)

    idle = [new_worker() for _ in range(min(loky.cpu_count(), len(points)))]
    waiting, running = deque(points), dict[Any, tuple[int, Any]]()
    try:
        while waiting or running:
            while waiting and idle:
                place, worker = waiting.popleft(), idle.pop()
                running[submitted(worker, partial(_attempt, fn, points[place]))] = place, worker
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                place, worker = running.pop(future)
                idle.append(
                    new_worker() if isinstance(future.exception(), BrokenExecutor) else worker
                )
                yield place, _outcome(future)
    finally:
        for worker in idle:
            worker.shutdown(wait=False)
        for _, worker in running.values():
            worker.shutdown(wait=False, kill_workers=True)


def _end_with(parent: int) -> None:
    """Ends this worker once the sweep's process is gone. A signal leaves that no time to do so."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _cell(value: Any) -> Any:
    """Numbers, text, dates and lists of them stay. Any other object goes by its name."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple | range | pl.Series):
        return [_cell(item) for item in value]
    if isinstance(value, Mapping):
        return {str(name): _cell(item) for name, item in value.items()} or None
    if value is None or isinstance(value, str | bytes | int | float | date | timedelta):
        return value
    name = getattr(value, "name", None) or getattr(value, "__name__", None)
    return name if isinstance(name, str) else " ".join(str(value).split())


def _as_table(rows: list[dict[str, Any]]) -> pl.DataFrame:
    names = dict.fromkeys(name for row in rows for name in row)
    return pl.DataFrame([_column(name, [row.get(name) for row in rows]) for name in names])


def _column(name: str, values: list[Any]) -> pl.Series:
    """The values as a column: in the one type that holds them all, or else as text."""
    with suppress(TypeError, ValueError, OverflowError, pl.exceptions.PolarsError):
        column = pl.DataFrame([{name: value} for value in values], infer_schema_length=None)[name]
        if column.null_count() == sum(value is None for value in values):
            return column
    return pl.Series(name, [None if value is None else str(value) for value in values])


def _joined(points: list[Point], outcomes: list[Outcome]) -> pl.DataFrame:
    given = [{name: _cell(value) for name, value in point.items()} for point in points]
    found = [{"error": one} if isinstance(one, str) else {"error": None} | one for one in outcomes]
    pairs = list(zip(given, found, strict=True))
    # A result that only repeats its argument needs no column of its own.
    renamed = {
        name: name + _CLASH
        for name in points[0]
        if any(name in values and values[name] != cells[name] for cells, values in pairs)
    }
    table = _as_table(
        [
            cells | {renamed.get(name, name): value for name, value in values.items()}
            for cells, values in pairs
        ]
    )
    return table.select(*table.drop("error"), table["error"].cast(pl.String))
