"""Reads one row of a table of jobs, and says whether it is a job that ran to its end."""

import math
import re
from dataclasses import dataclass
from typing import Any

from railsim._base.checks import one_of, shown
from railsim._base.errors import InputError
from railsim.formats.cells import parse_count
from railsim.formats.job_tables import sacct
from railsim.formats.job_tables.columns import SLURM_GPU_KEYS, TOTAL_GPU_KEYS, JobColumns
from railsim.formats.time_columns import TimeColumn
from railsim.llm.plan import Plan

_NEVER_STARTED = "jobs that never started"
_UNFINISHED = "jobs that were still running"
_BLANK_CELLS = ("", "unknown", "none", "nan", "nat", "null")
_WAITING = ("pending", "pd", "waiting", "queued", "revoked", "rv")
_RUNNING = ("running", "r", "suspended", "s", "completing", "cg", "configuring", "cf")
# A row in one of these states is a complete run of its job, provided that it has an end time.
_BETWEEN_RUNS = ("requeued", "rq", "resizing", "rs")
_FRACTION = re.compile(r"0\.\d*[1-9]\d*")
_PERCENT = re.compile(r"\d{1,9}(\.\d+)?")
_PLAN_FIELDS = ("tp", "pp", "dp", "cp", "ep", "zero", "global_batch", "microbatch", "interleave")


@dataclass(slots=True)
class JobRow:
    line: int
    job: str | None
    left_out: str | None = None
    """Why the row is not a finished job, if it is not. The fields below may then be unread."""
    arrival: float = 0.0
    duration: float = 0.0
    gpus: int | None = 0
    """The job's GPUs, or None if its plan gives their number."""
    shares_gpus: bool = False
    """Whether the job asked for a fraction of a GPU, which was rounded up."""
    kind: str | None = None
    model: str | None = None
    plan: Plan | None = None


class JobRowReader:
    def __init__(self, columns: JobColumns) -> None:
        self.columns = columns
        self._headers = columns.by_field
        self.has_slurm_ids = columns.is_slurm and self._header_key("job") in ("jobid", "jobidraw")
        time_fields = (
            ("arrival", "duration") if "duration" in self._headers else ("arrival", "start", "end")
        )
        clock_unit = "min" if columns.is_slurm else ""
        self.times = {field: TimeColumn(self._headers[field], clock_unit) for field in time_fields}

    def read(self, line: int, by_header: dict[str, str]) -> JobRow:
        cells = {field: by_header[header.text] for field, header in self._headers.items()}
        row = JobRow(line, cells.get("job") or None, self._why_left_out(cells))
        if row.left_out:
            return row
        seconds = {field: column.read(cells[field]) for field, column in self.times.items()}
        row.arrival = seconds["arrival"]
        row.duration = (
            seconds["duration"] if "duration" in cells else seconds["end"] - seconds["start"]
        )
        if row.duration < 0:
            raise InputError("the job ends before it starts. Correct its times, or remove it.")
        if not row.duration and self._never_ran(cells):
            row.left_out = _NEVER_STARTED
            return row
        row.kind = cells.get("kind") or None
        row.model = cells.get("model") or None
        row.plan = _parse_plan(cells["plan"]) if cells.get("plan") else None
        if row.plan and not cells["gpus"]:
            row.gpus = None
        else:
            gpus = self._read_gpus(cells["gpus"])
            row.gpus = math.ceil(gpus) * self._count_workers(by_header) if gpus else 0
            row.shares_gpus = gpus % 1 > 0
        return row

    def _header_key(self, field: str) -> str:
        return self._headers[field].key if field in self._headers else ""

    def _why_left_out(self, cells: dict[str, str]) -> str | None:
        if self.has_slurm_ids and sacct.is_step(cells["job"]):
            return "steps of jobs"
        if self.columns.is_slurm and not self.has_slurm_ids:
            _refuse_a_step(cells.get("job"))
        state = _state(cells)
        blank = {field for field, cell in cells.items() if cell.lower() in _BLANK_CELLS}
        if {"arrival", "start"} <= blank and self._header_key("arrival") != self._header_key(
            "start"
        ):
            return "jobs with no time of arrival"
        # Outside Slurm's tables, an empty start or end means nothing if there is a duration.
        has_duration = "duration" in cells and "duration" not in blank and not self.columns.is_slurm
        missing = {field for field in blank if cells[field] or not has_duration}
        if state in _WAITING or "start" in missing:
            return _NEVER_STARTED
        if state in _RUNNING or "end" in missing or (state in _BETWEEN_RUNS and "end" not in cells):
            return _UNFINISHED
        if self.columns.is_slurm and any(
            field in blank or cells[field].upper() == "INVALID" for field in self.times
        ):
            return "jobs whose times Slurm does not know"
        return None

    def _never_ran(self, cells: dict[str, str]) -> bool:
        """Whether a job of zero duration never ran. A cancelled job may still show a start."""
        if self.columns.is_slurm and not (cells["gpus"] and "state" in cells):
            return True
        return _state(cells) in ("cancelled", "ca")

    def _read_gpus(self, text: str) -> float:
        """Reads the cell of GPUs. It may count a single worker's GPUs, and may be a fraction."""
        name = self._headers["gpus"].text[:40]
        key = self._header_key("gpus")
        if key in SLURM_GPU_KEYS:
            return sacct.tres_gpus(name, text)
        # PAI gives a percentage, and leaves it empty for a task that has only CPUs.
        if key == "plangpu" and (not text or _PERCENT.fullmatch(text)):
            return float(text or 0) / 100
        if key not in TOTAL_GPU_KEYS and _FRACTION.fullmatch(text):
            return float(text)
        return parse_count(name, text)

    def _count_workers(self, by_header: dict[str, str]) -> int:
        """Returns the number by which the cell of GPUs is multiplied."""
        if not (header := self.columns.workers):
            return 1
        workers = parse_count(header.text[:40], by_header[header.text])
        if self.columns.is_per_worker:
            return workers
        if workers > 1:
            raise InputError(
                f"{header.text[:40]}={workers}, and {self._headers['gpus'].text[:40]!r} may count "
                "the GPUs of the job or of one worker. Name it 'gpus' or 'gpus_per_worker'."
            )
        return 1


def _state(cells: dict[str, str]) -> str:
    """Returns the state in lower case, so "cancelled" for "CANCELLED by 1000" or "CANCELLED+"."""
    return cells.get("state", "").lower().partition(" ")[0].rstrip("+")


def _refuse_a_step(name: str | None) -> None:
    if name in ("batch", "extern"):
        raise InputError(
            f"{name!r} is a step, and only JobID tells steps from jobs. Use {sacct.COMMAND}."
        )


def _parse_plan(text: str) -> Plan:
    """Reads a plan that is written like "tp8 pp2 dp4 global_batch=512"."""
    pattern = r"([A-Za-z_]+)=?(\d{1,9})"
    text = text[:1000]
    if re.sub(pattern + r"|[\s,]", "", text):
        raise InputError(
            f"{shown('plan', text)} is not a plan. Write it like tp8 dp4 global_batch=512."
        )
    degrees: dict[str, Any] = {
        one_of("plan", name, _PLAN_FIELDS): int(count) for name, count in re.findall(pattern, text)
    }
    if "global_batch" not in degrees:
        raise InputError(f"{shown('plan', text)} has no batch. Add global_batch=512 or the like.")
    return Plan(**degrees)
