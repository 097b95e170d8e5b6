"""Reads a table of jobs from CSV, from a public trace, or from what Slurm's `sacct` prints."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from railsim._base.errors import InputError, TooLargeError
from railsim._base.files import FilePath, errors_located_at, read_text
from railsim._base.notes import merge_notes
from railsim._base.sheets import Sheet, left_out_notes
from railsim.formats.job_tables import sacct
from railsim.formats.job_tables.columns import REQUIRED_FIELDS, JobColumns, field_of
from railsim.formats.job_tables.rows import JobRow, JobRowReader

MAX_JOBS = 2_000_000
_NO_GPU = "jobs that had no GPU"


class JobTable(NamedTuple):
    table: pl.DataFrame
    lines: list[int]
    """The number of each row's line in the file."""
    notes: tuple[str, ...]


def read_job_table(path: FilePath) -> JobTable:
    """Reads the jobs that ran on GPUs and have ended, with notes on the rows that were left out."""
    text = read_text(path)
    sheet = _open_sheet(path, text)
    with errors_located_at(path):
        columns = JobColumns.find(sheet.headers)
    reader = JobRowReader(columns)
    jobs: list[JobRow] = []
    left_out = Counter[str]()
    for job in _join_parts(_read_rows(path, text, sheet, reader), reader):
        if reason := job.left_out or (_NO_GPU if job.gpus == 0 else None):
            left_out[reason] += 1
        elif len(jobs) == MAX_JOBS:
            raise TooLargeError(f"{path}, line {job.line} is past the limit of {MAX_JOBS:,} jobs.")
        else:
            jobs.append(job)
    notes = left_out_notes(left_out + sheet.left_out)
    if not jobs:
        if columns.is_slurm and left_out[_NO_GPU]:
            notes += ("Slurm records GPUs only if AccountingStorageTRES has gres/gpu.",)
        raise InputError(" ".join([f"{path} has no job that ran on GPUs.", *notes]))
    jobs.sort(key=lambda job: job.line)
    with errors_located_at(path):
        table = _jobs_as_table(jobs, columns, is_dated=_arrivals_are_dates(reader, columns))
    notes = merge_notes(notes, _column_notes(jobs, columns, reader))
    return JobTable(table, [job.line for job in jobs], notes)


def _open_sheet(path: FilePath, text: str) -> Sheet:
    try:
        return Sheet(path, text, REQUIRED_FIELDS, field_of)
    except InputError as error:
        raise InputError(f"{error} From Slurm, use {sacct.COMMAND}.") from None


def _read_rows(path: FilePath, text: str, sheet: Sheet, reader: JobRowReader) -> Iterator[JobRow]:
    is_unquoted = reader.columns.is_slurm and sacct.is_raw_output(text, sheet)
    split = sacct.SacctLineSplitter(sheet.headers, sheet.separator) if is_unquoted else None
    for line, cells in sheet.rows(split):
        with errors_located_at(f"{path}, line {line}"):
            row = reader.read(line, cells)
        yield row


def _join_parts(rows: Iterable[JobRow], reader: JobRowReader) -> Iterator[JobRow]:
    """Joins the parts of each heterogeneous Slurm job, or the tasks of each PAI job."""
    parts: dict[tuple[str, int], list[JobRow]] = {}
    # A job that was requeued lists each of its parts once for each run.
    runs = Counter[str | None]()
    for row in rows:
        if reader.has_slurm_ids and (job := sacct.heterogeneous_job(row.job or "")):
            runs[row.job] += 1
            parts.setdefault((job, runs[row.job]), []).append(row)
        elif "task" in reader.columns.by_field and row.job:
            parts.setdefault((row.job, 1), []).append(row)
        else:
            yield row
    for (job, _), job_parts in parts.items():
        yield _joined_job(job, job_parts)


def _joined_job(job: str, parts: list[JobRow]) -> JobRow:
    """Makes a job with the GPUs of all its parts, and the duration of its longest GPU part."""
    if unfinished := [part for part in parts if part.left_out]:
        return unfinished[0]
    on_gpus = [part for part in parts if part.gpus] or parts
    return replace(
        on_gpus[0],
        job=job,
        arrival=min(part.arrival for part in on_gpus),
        duration=max(part.duration for part in on_gpus),
        gpus=sum(part.gpus or 0 for part in on_gpus),
        shares_gpus=any(part.shares_gpus for part in on_gpus),
    )


def _arrivals_are_dates(reader: JobRowReader, columns: JobColumns) -> bool:
    """Whether the arrivals are dates. It refuses times that a spreadsheet may have changed."""
    dated = {
        field: column.holds_dates() for field, column in reader.times.items() if field != "duration"
    }
    if columns.is_slurm and not dated["arrival"]:
        raise InputError(
            f"{columns.by_field['arrival'].text} holds no dates. Run sacct with SLURM_TIME_FORMAT "
            "unset, and use its output as it is."
        )
    if dated.get("start") != dated.get("end"):
        raise InputError("only one of the start and the end holds dates. Write both the same way.")
    if dated["arrival"] and "duration" in reader.times:
        reader.times["duration"].refuse_fractions_of_a_day()
    return dated["arrival"]


def _jobs_as_table(jobs: list[JobRow], columns: JobColumns, *, is_dated: bool) -> pl.DataFrame:
    optional = [field for field in ("job", "kind", "model", "plan") if field in columns.by_field]
    table = pl.DataFrame(
        pl.Series(
            field, [getattr(job, field) for job in jobs], pl.Object if field == "plan" else None
        )
        for field in (*REQUIRED_FIELDS, *optional)
    )
    return table.with_columns(pl.col("arrival") - pl.min("arrival")) if is_dated else table


def _column_notes(jobs: list[JobRow], columns: JobColumns, reader: JobRowReader) -> Iterator[str]:
    """Yields notes on how the columns were interpreted."""
    if columns.workers and columns.is_per_worker:
        gpus = columns.by_field["gpus"].text
        workers = columns.workers.text
        yield f"A job's GPUs are its {gpus} times its {workers}."
    if n_fractional := sum(job.shares_gpus for job in jobs):
        yield (
            f"Rounded up to whole GPUs: jobs that asked for a fraction of a GPU ({n_fractional:,})."
        )
    if columns.is_slurm and not columns.by_field.keys() & {"state", "end"}:
        yield (
            "With neither State nor End, a job that was still running counts as finished. Use "
            f"{sacct.COMMAND}."
        )
    if columns.is_slurm and not reader.has_slurm_ids:
        yield (
            "With no JobID, each row counts as a job. That is right only if sacct ran with "
            "--allocations."
        )
    if ignored := [repr(header[:40]) for header in columns.ignored_headers[:10]]:
        yield f"These columns are ignored: {', '.join(ignored)}."
