"""Checks a table of jobs."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar, get_args

import numpy as np
import polars as pl

from railsim._base.checks import (
    bounded_list,
    instance_of,
    is_list,
    one_of,
    shown,
    table_with_columns,
    whole_number,
)
from railsim._base.choices import DeepEpVersion
from railsim._base.columns import Floats, Ints, floats
from railsim._base.errors import InputError, TooLargeError
from railsim._base.files import FilePath
from railsim._base.units import parse_time
from railsim.formats.job_tables import MAX_JOBS, read_job_table
from railsim.formats.time_columns import serial_date_notes
from railsim.llm.model import Model, as_model
from railsim.llm.plan import Plan, check_plan
from railsim.tenancy.kinds import JOB_KINDS
from railsim.workloads import Workload

T = TypeVar("T")
_OBJECT_COLUMNS = ("model", "plan", "workload")
_MAX_OPS_PER_JOB = 1_000_000
_MAX_SECONDS = 1e12


@dataclass(frozen=True, eq=False)
class JobProgram:
    """What a job runs. Jobs that run the same thing share one object, which caches use as a key."""

    kind: str
    """One of `JOB_KINDS`. A job that brings a workload may have any label."""
    gpus: int
    model: Model | None
    plan: Plan | None
    workload: Workload | None
    deepep: DeepEpVersion = "v2"

    @property
    def is_default_serving(self) -> bool:
        """Whether the job serves with the deployment that railsim assumes."""
        return self.kind == "serving" and self.plan is None and self.workload is None


@dataclass(frozen=True, eq=False)
class CheckedJobs:
    """A checked table of jobs."""

    table: pl.DataFrame
    """Has `job`, `gpus`, `kind`, `arrival` and `duration` in seconds, and any other columns."""
    programs: list[JobProgram]
    """The program of each row."""
    notes: tuple[str, ...]

    @property
    def arrival(self) -> Floats:
        return self.table["arrival"].to_numpy()

    @property
    def duration(self) -> Floats:
        return self.table["duration"].to_numpy()

    @property
    def work(self) -> Floats:
        """Each job's GPU seconds on the reference."""
        return floats(self.table["gpus"].to_numpy() * self.duration)

    def with_deepep(self, version: object) -> "CheckedJobs":
        """Returns the jobs with this version of DeepEP in every program."""
        deepep: DeepEpVersion = one_of("deepep", version, get_args(DeepEpVersion))
        changed = {program: replace(program, deepep=deepep) for program in set(self.programs)}
        return replace(self, programs=[changed[program] for program in self.programs])

    def take(self, rows: Ints) -> "CheckedJobs":
        """Returns the jobs in these rows, in this order."""
        return CheckedJobs(self.table[rows], [self.programs[row] for row in rows], self.notes)


JobsLike = pl.DataFrame | Iterable[Mapping[str, Any]] | FilePath | CheckedJobs


class _UncheckedJobs(NamedTuple):
    table: pl.DataFrame
    """Its times are seconds or text."""
    location_of: Callable[[int], str]
    """Names a row in an error message."""
    notes: tuple[str, ...]


def check_jobs(jobs: JobsLike, most_gpus: int) -> CheckedJobs:
    """Checks a table, a list or a file of jobs, for a cluster of `most_gpus` GPUs."""
    if isinstance(jobs, CheckedJobs):
        return jobs
    unchecked = _load_jobs(jobs)
    table = unchecked.table
    if table.is_empty():
        raise InputError("jobs has no rows. Draw some with rs.job_mix.")
    if table.height > MAX_JOBS:
        raise TooLargeError(
            f"{unchecked.location_of(MAX_JOBS)} is past the limit of {MAX_JOBS:,} jobs. Use fewer."
        )
    programs = _check_rows(
        unchecked, ["kind", "gpus", *_OBJECT_COLUMNS], partial(_checked_program, most_gpus)
    )
    columns = {
        "job": table["job"] if "job" in table.columns else np.arange(table.height),
        "arrival": _checked_seconds(unchecked, "arrival"),
        "gpus": [program.gpus for program in programs],
        "duration": _checked_seconds(unchecked, "duration"),
        "kind": [program.kind for program in programs],
    }
    notes = unchecked.notes
    if not isinstance(jobs, str | os.PathLike):
        notes += serial_date_notes(columns["arrival"])
    kind_columns = [name for name in ("kind", *_OBJECT_COLUMNS) if name in table.columns]
    if all(table[name].null_count() == table.height for name in kind_columns):
        notes += ("The jobs have no kind, so railsim assumes that all of them are dense training.",)
    other_columns = table.drop(*columns, *_OBJECT_COLUMNS, strict=False).get_columns()
    return CheckedJobs(pl.DataFrame(columns).hstack(other_columns), programs, notes)


def _load_jobs(jobs: object) -> _UncheckedJobs:
    """Turns any accepted form of jobs into a table. Dates count from the earliest date."""
    if isinstance(jobs, str | os.PathLike):
        table, lines, notes = read_job_table(jobs)
        return _UncheckedJobs(table, lambda row: f"{jobs}, line {lines[row]}", notes)
    if is_list(jobs) and not isinstance(jobs, pl.DataFrame | pl.LazyFrame):
        jobs = _table_from_rows(bounded_list("jobs", jobs, MAX_JOBS + 1))
    table = table_with_columns("jobs", jobs, "arrival", "duration")
    if table["arrival"].dtype in (pl.Datetime, pl.Date):
        table = table.with_columns(pl.col("arrival") - pl.min("arrival"))
    table = table.with_columns(pl.col(pl.Duration).dt.total_microseconds() / 1e6)
    return _UncheckedJobs(table, "Row {} of jobs".format, notes=())


def _table_from_rows(rows: list[Any]) -> pl.DataFrame:
    example = "{'arrival': 0, 'gpus': 8, 'duration': '1h'}"
    for row in rows:
        instance_of("a job", row, Mapping, example)  # type: ignore[type-abstract]
    names = dict.fromkeys(["arrival", "duration", *(name for row in rows for name in row)])
    columns = []
    for name in names:
        dtype = pl.Object if name in _OBJECT_COLUMNS else None
        columns.append(pl.Series(str(name), [row.get(name) for row in rows], dtype, strict=False))
    return pl.DataFrame(columns)


def _check_rows(jobs: _UncheckedJobs, columns: Iterable[str], check: Callable[..., T]) -> list[T]:
    """Returns `check(*cells)` for each row, with None for the cell of a missing column.

    Each distinct row is checked only once, so equal rows get the same object.
    """
    table = jobs.table
    blank = [None] * table.height
    cells = [table[name].to_list() if name in table.columns else blank for name in columns]
    checked: dict[Any, T] = {}
    values = []
    try:
        for row in zip(*cells, strict=True):
            key = tuple(map(_cell_key, row))
            if key not in checked:
                checked[key] = check(*row)
            values.append(checked[key])
    except InputError as error:
        raise InputError(f"{jobs.location_of(len(values))}: {error}") from None
    return values


def _cell_key(cell: object) -> object:
    """Returns the cell if it can be compared by value, and otherwise its identity."""
    return cell if isinstance(cell, str | int | float | Model | Plan | None) else id(cell)


def _checked_seconds(jobs: _UncheckedJobs, column: str) -> Floats:
    """Returns a column of times in seconds. Valid numbers skip the slower check of each row."""
    if jobs.table[column].dtype.is_numeric():
        seconds = jobs.table[column].cast(pl.Float64).to_numpy()
        if ((seconds >= 0) & (seconds <= _MAX_SECONDS)).all():
            return seconds
    return floats(_check_rows(jobs, [column], partial(parse_time, column)))


def _checked_program(
    most_gpus: int, kind: Any, gpus: Any, model: Any, plan: Any, workload: Any
) -> JobProgram:
    """Checks the cells of one row that say what the job runs."""
    model = None if model is None else as_model(model)
    implied_gpus = None
    if plan is not None:
        if model is None:
            raise InputError("The job has a plan and no model. Give both.")
        implied_gpus = instance_of("plan", plan, Plan, "rs.Plan").n_gpus
        check_plan(plan, model, implied_gpus)
    if workload is not None:
        if model is not None:
            raise InputError("The job has both a model and a workload. Give only one of them.")
        n_ops = len(instance_of("workload", workload, Workload, "rs.Workload"))
        if not 0 < n_ops <= _MAX_OPS_PER_JOB:
            raise InputError(f"The workload has {n_ops:,} ops. Use 1 to {_MAX_OPS_PER_JOB:,}.")
        implied_gpus = len(workload.columns().gpus)
    n_gpus = whole_number("gpus", implied_gpus if gpus is None else gpus)
    if implied_gpus and n_gpus != implied_gpus:
        raise InputError(
            f"gpus={n_gpus}, but the job's plan or workload uses {implied_gpus}. Make them agree."
        )
    if n_gpus > most_gpus:
        raise InputError(
            f"{shown('gpus', n_gpus)} is more than the cluster's {most_gpus:,}. Leave the job out, "
            "or use a larger cluster."
        )
    if workload is not None and (kind is None or str(kind).lower() not in JOB_KINDS):
        return JobProgram(str(kind or "workload"), n_gpus, None, None, workload)
    if kind is None:
        kind = "moe" if model and model.experts else "dense"
    return JobProgram(one_of("kind", kind, JOB_KINDS), n_gpus, model, plan, workload)
