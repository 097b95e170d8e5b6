"""Reads a table of jobs from CSV, or from what Slurm's `sacct --parsable2` prints."""

import re
from collections import Counter
from typing import Any

import polars as pl

from railsim._base.checks import one_of, shown
from railsim._base.errors import InputError, TooLargeError
from railsim._base.files import FilePath, located, read_text
from railsim._base.sheets import Sheet, split_unit
from railsim.formats.cells import count_in, header_word, is_date, seconds_in
from railsim.llm.plan import Plan

MAX_JOBS = 2_000_000
_SACCT = "sacct --parsable2 --allocations --format=JobID,Submit,Elapsed,AllocTRES"
# For each field, its headers: the first that a file has is read.
_HEADERS = {
    "job": ("job", "jobid", "jobidraw", "id", "name"),
    "arrival": ("arrival", "submit", "submittime", "arrivaltime", "eligible", "start"),
    "gpus": ("gpus", "gpunum", "numgpus", "gpucount", "alloctres", "allocgres", "reqtres"),
    "duration": ("duration", "elapsedraw", "elapsed", "runtime", "end"),
    **{name: (name,) for name in ("kind", "model", "plan")},
}
_FIELDS = {header: field for field, headers in _HEADERS.items() for header in headers}
_ANY_GPUS = re.compile(r"(?:^|,)(?:gres/)?gpu[=:](\d{1,9})(?:,|$)")
_TYPED_GPUS = re.compile(r"(?:^|,)(?:gres/)?gpu:[^,=:]++[=:](\d{1,9})(?=,|$)")
# Slurm prints dates, or seconds since 1970.
_LEAST_EPOCH = 1e8
_NO_TIME = ("unknown", "none", "")
_DEGREES = ("tp", "pp", "dp", "cp", "ep", "zero", "global_batch", "microbatch", "interleave")


def read_job_table(path: FilePath) -> tuple[pl.DataFrame, list[int], tuple[str, ...]]:
    """The jobs, the line of each, and notes on what was left out."""
    text = read_text(path)
    try:
        sheet = Sheet(path, text, ["arrival", "gpus", "duration"], _field_of)
    except InputError as error:
        raise InputError(f"{error} From Slurm, use {_SACCT}.") from None
    by_word = {header_word(header, _FIELDS): header for header in reversed(sheet.headers)}
    words = {
        field: found
        for field, known in _HEADERS.items()
        if (found := next((word for word in known if word in by_word), None))
    }
    headers = {field: by_word[word] for field, word in words.items()}
    is_slurm = words["gpus"] in ("alloctres", "allocgres", "reqtres")
    if words["duration"] == "end" and "start" not in by_word:
        raise InputError(f"{path} has an end and no start. Add a start, or a duration.")
    rows, lines, left_out = list[dict[str, Any]](), [], Counter[str]()
    for line, cells in sheet:
        if len(rows) == MAX_JOBS:
            raise TooLargeError(f"{path}, line {line} is past the limit of {MAX_JOBS:,} jobs.")
        row: dict[str, Any] = {field: cells[header] or None for field, header in headers.items()}
        with located(f"{path}, line {line}"):
            row["gpus"] = (
                _tres_gpus(row["gpus"] or "") if is_slurm else count_in("gpus", row["gpus"])
            )
            if reason := _why_left_out(row, is_slurm):
                left_out[reason] += 1
                continue
            for field in ("arrival", "duration"):
                row[field] = seconds_in(field, row[field], split_unit(headers[field])[1])
            if is_slurm and row["arrival"] < _LEAST_EPOCH:
                raise InputError("its time is a spreadsheet's serial number. Use sacct's own text.")
            if words["duration"] == "end":
                row["duration"] -= seconds_in("start", cells[by_word["start"]], "")
            if row.get("plan"):
                row["plan"] = _plan(row["plan"])
        rows.append(row)
        lines.append(line)
    notes = [f"Left out: {reason} ({count:,})." for reason, count in left_out.items()]
    if not rows:
        raise InputError(" ".join([f"{path} has no job that ran on GPUs.", *notes]))
    if others := [repr(one[:40]) for one in sheet.headers if one and one not in headers.values()]:
        notes.append(f"Columns passed over: {', '.join(others[:10])}.")
    table = pl.DataFrame(
        [
            pl.Series(f, [row[f] for row in rows], pl.Object if f == "plan" else None)
            for f in headers
        ]
    )
    is_dated = is_date(cells[headers["arrival"]]) or is_slurm
    first = pl.col("arrival").min() if is_dated else 0
    return table.with_columns(pl.col("arrival") - first), lines, tuple(notes)


def _field_of(header: str) -> str:
    return _FIELDS.get(header_word(header, _FIELDS), header)


def _why_left_out(row: dict[str, Any], is_slurm: bool) -> str | None:
    if (row.get("job") or "").lower() in ("total", "totals", "sum", "grand total"):
        return "rows of totals"
    if not is_slurm:
        return None
    if "." in (row.get("job") or ""):
        return "steps of jobs"
    if not row["gpus"]:
        return "jobs that had no GPU"
    if any((row[field] or "").lower() in _NO_TIME for field in ("arrival", "duration")):
        return "jobs that have not run to their end"
    return None


def _tres_gpus(text: str) -> int:
    """Slurm lists a job's GPUs once in all, once by type, or both."""
    total = _ANY_GPUS.search(text)
    return int(total[1]) if total else sum(map(int, _TYPED_GPUS.findall(text)))


def _plan(text: str) -> Plan:
    """From degrees such as "tp8 pp2 dp4 global_batch=512"."""
    pattern = r"([A-Za-z_]+)=?(\d{1,9})"
    if re.sub(pattern + r"|[\s,]", "", text[:1000]):
        raise InputError(f"{shown('plan', text)} is no plan. Write tp8 dp4 global_batch=512.")
    degrees: dict[str, Any] = {
        one_of("plan", name, _DEGREES): int(count)
        for name, count in re.findall(pattern, text[:1000])
    }
    if "global_batch" not in degrees:
        raise InputError(f"{shown('plan', text)} has no batch. Add global_batch=512 or the like.")
    return Plan(**degrees)
