"""Reads one row of a table of jobs, and says whether it is a job that ran to its end."""

import math
import re
from dataclasses import dataclass
from typing import Any

from railsim._base.checks import one_of, shown
from railsim._base.errors import InputError
from railsim.formats.cells import count_in
from railsim.formats.job_tables import sacct
from railsim.formats.job_tables.columns import SLURM_GPUS, TOTAL_GPUS, JobColumns
from railsim.formats.time_columns import TimeColumn
from railsim.llm.plan import Plan

_NEVER_STARTED = "jobs that never started"
_UNFINISHED = "jobs that were still running"
_NO_TIME = ("", "unknown", "none", "nan", "nat", "null")
_WAITING = ("pending", "pd", "waiting", "queued", "revoked", "rv")
_RUNNING = ("running", "r", "suspended", "s", "completing", "cg", "configuring", "cf")
# A record in such a state is one whole run of its job if it has an end.
_BETWEEN_RUNS = ("requeued", "rq", "resizing", "rs")
_SHARE = re.compile(r"0\.\d*[1-9]\d*")
_PERCENT = re.compile(r"\d{1,9}(\.\d+)?")
_DEGREES = ("tp", "pp", "dp", "cp", "ep", "zero", "global_batch", "microbatch", "interleave")


@dataclass(slots=True)
class JobRow:
    line: int
    job: str | None
    left_out: str | None = None
    """Why the row is no finished job. Its other fields are then unread."""
    arrival: float = 0.0
    duration: float = 0.0
    gpus: int | None = 0
    """None where the plan gives them."""
    shares_gpus: bool = False
    """Whether a part of a GPU was rounded up."""
    kind: str | None = None
    model: str | None = None
    plan: Plan | None = None


class RowReader:
    def __init__(self, columns: JobColumns) -> None:
        self.columns, self._headers = columns, columns.by_field
        self.has_slurm_ids = columns.is_slurm and self._word("job") in ("jobid", "jobidraw")
        timed = (
            ("arrival", "duration") if "duration" in self._headers else ("arrival", "start", "end")
        )
        clock_unit = "min" if columns.is_slurm else ""
        self.times = {field: TimeColumn(self._headers[field], clock_unit) for field in timed}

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
        if not row.duration and self._was_given_nothing(cells):
            row.left_out = _NEVER_STARTED
            return row
        row.kind, row.model = cells.get("kind") or None, cells.get("model") or None
        row.plan = _plan(cells["plan"]) if cells.get("plan") else None
        if row.plan and not cells["gpus"]:
            row.gpus = None
        else:
            each = self._gpus_of_one(cells["gpus"])
            row.gpus = math.ceil(each) * self._workers(by_header) if each else 0
            row.shares_gpus = each % 1 > 0
        return row

    def _word(self, field: str) -> str:
        return self._headers[field].word if field in self._headers else ""

    def _why_left_out(self, cells: dict[str, str]) -> str | None:
        if self.has_slurm_ids and sacct.is_step(cells["job"]):
            return "steps of jobs"
        if self.columns.is_slurm and not self.has_slurm_ids:
            _refuse_a_step(cells.get("job"))
        state = _state(cells)
        blank = {field for field, cell in cells.items() if cell.lower() in _NO_TIME}
        if {"arrival", "start"} <= blank and self._word("arrival") != self._word("start"):
            return "jobs with no time of arrival"
        # A start or an end that a person left empty says nothing if the duration is there.
        is_timed = "duration" in cells and "duration" not in blank and not self.columns.is_slurm
        lacking = {field for field in blank if cells[field] or not is_timed}
        if state in _WAITING or "start" in lacking:
            return _NEVER_STARTED
        if state in _RUNNING or "end" in lacking or (state in _BETWEEN_RUNS and "end" not in cells):
            return _UNFINISHED
        if self.columns.is_slurm and any(
            field in blank or cells[field].upper() == "INVALID" for field in self.times
        ):
            return "jobs whose times Slurm does not know"
        return None

    def _was_given_nothing(self, cells: dict[str, str]) -> bool:
        """Whether a job that took no time only waited. It may show a start if it was cancelled."""
        if self.columns.is_slurm and not (cells["gpus"] and "state" in cells):
            return True
        return _state(cells) in ("cancelled", "ca")

    def _gpus_of_one(self, text: str) -> float:
        """The GPUs that a cell gives, which may be those of one worker, and a part of a GPU."""
        name, word = self._headers["gpus"].text[:40], self._word("gpus")
        if word in SLURM_GPUS:
            return sacct.tres_gpus(name, text)
        # PAI gives a percentage, and leaves it empty for a task that has only CPUs.
        if word == "plangpu" and (not text or _PERCENT.fullmatch(text)):
            return float(text or 0) / 100
        if word not in TOTAL_GPUS and _SHARE.fullmatch(text):
            return float(text)
        return count_in(name, text)

    def _workers(self, by_header: dict[str, str]) -> int:
        if not (header := self.columns.workers):
            return 1
        workers = count_in(header.text[:40], by_header[header.text])
        if self.columns.is_per_worker:
            return workers
        if workers > 1:
            raise InputError(
                f"{header.text[:40]}={workers}, and {self._headers['gpus'].text[:40]!r} may count "
                "the GPUs of the job or of one worker. Name it 'gpus' or 'gpus_per_worker'."
            )
        return 1


def _state(cells: dict[str, str]) -> str:
    """The first word, as of "CANCELLED by 1000" or of the shortened "CANCELLED+"."""
    return cells.get("state", "").lower().partition(" ")[0].rstrip("+")


def _refuse_a_step(name: str | None) -> None:
    if name in ("batch", "extern"):
        raise InputError(
            f"{name!r} is a step, and only JobID tells steps from jobs. Use {sacct.COMMAND}."
        )


def _plan(text: str) -> Plan:
    """From degrees such as "tp8 pp2 dp4 global_batch=512"."""
    pattern, text = r"([A-Za-z_]+)=?(\d{1,9})", text[:1000]
    if re.sub(pattern + r"|[\s,]", "", text):
        raise InputError(f"{shown('plan', text)} is no plan. Write tp8 dp4 global_batch=512.")
    degrees: dict[str, Any] = {
        one_of("plan", name, _DEGREES): int(count) for name, count in re.findall(pattern, text)
    }
    if "global_batch" not in degrees:
        raise InputError(f"{shown('plan', text)} has no batch. Add global_batch=512 or the like.")
    return Plan(**degrees)
