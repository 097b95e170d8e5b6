"""A table of jobs, checked."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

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
from railsim._base.columns import Floats, Ints, floats
from railsim._base.errors import InputError, TooLargeError
from railsim._base.files import FilePath
from railsim._base.units import parse_time
from railsim.formats.job_tables import MAX_JOBS, read_job_table
from railsim.formats.time_columns import serial_date_notes
from railsim.llm.model import Model, as_model
from railsim.llm.plan import Plan, check_plan
from railsim.tenancy.kinds import DEEPEP, KINDS
from railsim.workloads import Workload

T = TypeVar("T")
_OWN = ("model", "plan", "workload")
MAX_OPS_A_JOB = 1_000_000


@dataclass(frozen=True, eq=False)
class Program:
    """What a job runs. Jobs that run the same share one."""

    kind: str
    gpus: int
    model: Model | None
    plan: Plan | None
    workload: Workload | None
    deepep: str = "v2"

    @property
    def is_usual_serving(self) -> bool:
        return self.kind == "serving" and self.plan is None and self.workload is None


@dataclass(frozen=True, eq=False)
class Jobs:
    table: pl.DataFrame
    """With `job`, `arrival`, `gpus`, `duration` and `kind` in plain units, and any others."""
    programs: list[Program]
    """Of each row."""
    notes: tuple[str, ...]

    @property
    def arrival(self) -> Floats:
        return self.table["arrival"].to_numpy()

    @property
    def duration(self) -> Floats:
        return self.table["duration"].to_numpy()

    @property
    def work(self) -> Floats:
        """In GPU seconds."""
        return floats(self.table["gpus"].to_numpy() * self.duration)

    def with_deepep(self, version: object) -> "Jobs":
        deepep = one_of("deepep", version, DEEPEP)
        changed = {one: replace(one, deepep=deepep) for one in set(self.programs)}
        return replace(self, programs=[changed[one] for one in self.programs])

    def only(self, rows: Ints) -> "Jobs":
        return Jobs(self.table[rows], [self.programs[row] for row in rows], self.notes)


JobsLike = pl.DataFrame | Iterable[Mapping[str, Any]] | FilePath | Jobs


def check_jobs(given: JobsLike, most_gpus: int) -> Jobs:
    if isinstance(given, Jobs):
        return given
    table, place, notes = _table_of(given)
    if table.is_empty():
        raise InputError("jobs has no row. Draw some with rs.job_mix.")
    if table.height > MAX_JOBS:
        raise TooLargeError(f"{place(MAX_JOBS)} is past the limit of {MAX_JOBS:,} jobs. Use fewer.")

    def cleaned(columns: Iterable[str], clean: Callable[..., T]) -> list[T]:
        """Each distinct row of these columns is checked once."""
        blank, known, values = [None] * table.height, dict[Any, T](), []
        cells = [table[name].to_list() if name in table.columns else blank for name in columns]
        try:
            for row in zip(*cells, strict=True):
                if (key := tuple(map(_identity, row))) not in known:
                    known[key] = clean(*row)
                values.append(known[key])
        except InputError as error:
            raise InputError(f"{place(len(values))}: {error}") from None
        return values

    def seconds(name: str) -> Floats:
        if table[name].dtype.is_numeric():
            figures = table[name].cast(pl.Float64).to_numpy()
            if ((figures >= 0) & (figures <= 1e12)).all():
                return figures
        return floats(cleaned([name], lambda cell: parse_time(name, cell)))

    programs = cleaned(["kind", "gpus", *_OWN], lambda *row: _program(most_gpus, *row))
    columns = {
        "job": table["job"] if "job" in table.columns else np.arange(table.height),
        "arrival": seconds("arrival"),
        "gpus": [one.gpus for one in programs],
        "duration": seconds("duration"),
        "kind": [one.kind for one in programs],
    }
    if not isinstance(given, str | os.PathLike):
        notes += serial_date_notes(columns["arrival"])
    telling = [name for name in ("kind", *_OWN) if name in table.columns]
    if not any(table[name].null_count() < table.height for name in telling):
        notes += ("The jobs have no kind, so all are taken for dense training.",)
    others = table.drop(*columns, *_OWN, strict=False)
    return Jobs(pl.DataFrame(columns).hstack(others.get_columns()), programs, notes)


def _table_of(given: object) -> tuple[pl.DataFrame, Callable[[int], str], tuple[str, ...]]:
    """The table with its times in seconds or as text, what to call each row, and notes."""
    if isinstance(given, str | os.PathLike):
        table, lines, notes = read_job_table(given)
        return table, lambda row: f"{given}, line {lines[row]}", notes
    if is_list(given) and not isinstance(given, pl.DataFrame | pl.LazyFrame):
        given = _from_rows(bounded_list("jobs", given, MAX_JOBS + 1))
    table = table_with_columns("jobs", given, "arrival", "duration")
    arrival, kind = pl.col("arrival"), table["arrival"].dtype
    table = table.with_columns(
        arrival - arrival.min() if kind in (pl.Datetime, pl.Date) else arrival
    )
    table = table.with_columns(pl.col(pl.Duration).dt.total_microseconds() / 1e6)
    return table, "Row {} of jobs".format, ()


def _from_rows(rows: list[Any]) -> pl.DataFrame:
    for row in rows:
        instance_of("a job", row, Mapping, "{'arrival': 0, 'gpus': 8, 'duration': '1h'}")  # type: ignore[type-abstract]
    names = dict.fromkeys(["arrival", "duration", *(name for row in rows for name in row)])
    return pl.DataFrame(
        [
            pl.Series(
                str(name),
                [row.get(name) for row in rows],
                pl.Object if name in _OWN else None,
                strict=False,
            )
            for name in names
        ]
    )


def _identity(cell: object) -> object:
    return cell if isinstance(cell, str | int | float | Model | Plan | None) else id(cell)


def _program(most_gpus: int, kind: Any, gpus: Any, model: Any, plan: Any, workload: Any) -> Program:
    model = None if model is None else as_model(model)
    own_gpus = None
    if plan is not None:
        if model is None:
            raise InputError("It has a plan and no model. Give both.")
        own_gpus = instance_of("plan", plan, Plan, "rs.Plan").n_gpus
        check_plan(plan, model, own_gpus)
    if workload is not None:
        if model is not None:
            raise InputError("It has both a model and a workload. Give one of them.")
        if not 0 < len(instance_of("workload", workload, Workload, "rs.Workload")) <= MAX_OPS_A_JOB:
            raise InputError(f"Its workload has {len(workload):,} ops. Use 1 to {MAX_OPS_A_JOB:,}.")
        own_gpus = len(workload.columns().gpus)
    count = whole_number("gpus", own_gpus if gpus is None else gpus)
    if count != (own_gpus or count):
        raise InputError(
            f"gpus={count}, and its plan or workload uses {own_gpus}. Make them agree."
        )
    if count > most_gpus:
        raise InputError(
            f"{shown('gpus', count)} is more than the cluster's {most_gpus:,}. Leave the job out, "
            "or use a larger cluster."
        )
    if workload is not None and (kind is None or str(kind).lower() not in KINDS):
        return Program(str(kind or "workload"), count, None, None, workload)
    usual = "moe" if model and model.experts else "dense"
    return Program(
        one_of("kind", usual if kind is None else kind, KINDS), count, model, plan, workload
    )
