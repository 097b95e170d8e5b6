"""Finds the tables and their rows in the output of nccl-tests, amid any other output.

A row starts with its size, count, type, redop and root. Two halves follow, one for the out-of-place
test and one for the in-place test. Each half has a time, algbw, busbw and a check of the result.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from decimal import Decimal
from itertools import pairwise

from railsim._base.text import COLOUR_CODE
from railsim.formats.nccl_tests.statements import LogStatements, quote_line

_LONGEST_LINE = 2000
_NUMBER = r"\d{1,20}(?:\.\d{1,9})?(?:e[-+]\d\d)?"
_RATE = r"\d{1,9}\.\d{1,9}"
_CHECK = rf"N/A|{_NUMBER}"
_TYPE = r"u?int\d+|half|float\d*|double|bfloat16|bf16|fp?8\w*|bf8\w*|char"
_ROW_START = re.compile(
    rf"(?<![\w.])(?P<size>\d{{1,19}}) (?P<count>\d{{1,19}}) (?P<type>{_TYPE})(?: |$)"
    r"(?:(?P<redop>sum|prod|max|min|avg|mulsum|none) ?)?"
)
_HALF = re.compile(rf"({_NUMBER}) ({_RATE}) ({_RATE})(?![\d.])(?: ({_CHECK}))?")
_ROOT_BEFORE_FIGURES = re.compile(
    rf"(?:(?P<root>-?\d{{1,9}}) )?(?={_NUMBER} {_RATE} {_RATE} (?:{_CHECK}))"
)
# If a message interrupts a row, these match the cells before the message and the cells after it.
_LEADING_CELLS = re.compile(rf"(?:(?:-?{_NUMBER}|N/A)(?: |$))*(?:-?\d+|N/A)?")
_TRAILING_CELLS = re.compile(rf"(?:^|[:\]Z] ?)(?P<cells>(?:{_CHECK})(?: (?:{_CHECK})){{3,16}})$")
_NOISE = re.compile(COLOUR_CODE + r"|\[\d+,\d+\]<std(?:out|err)>:|[|`*\0\x1a]")
_DAMAGED = re.compile(r"[\d.]\0++ *\S|\0[\d.]")
_PROGRAM = re.compile(r"(?<![a-z_])(?P<program>[a-z_]{3,30})_perf")
_AFTER_THE_RUN = re.compile(
    r"concluded|[+\[]0x|Segmentation fault|core dumped|error while|on signal"
)
_WRONG_VALUE_COUNT = re.compile(r"[1-9]\d*|[1-9][\d.]*e\+\d+")
# Under -I, four statistics of the iterations follow each half.
_WITH_STATISTICS = re.compile(rf"({_NUMBER} {_RATE} {_RATE} (?:{_CHECK}))(?: {_NUMBER}){{4}}")
_CELLS_WITH_STATISTICS = 16
# Below this many GB/s, a rate with two decimals is too coarse to compute a time from.
_MIN_RATE_FOR_TIMING = 0.1


@dataclass(frozen=True)
class PrintedNumber:
    """A number as printed, and how far rounding may have moved it."""

    value: float
    rounding_error: float

    @property
    def low(self) -> float:
        return self.value - self.rounding_error

    @property
    def high(self) -> float:
        return self.value + self.rounding_error

    @staticmethod
    def of(text: str, unit: float = 1) -> "PrintedNumber":
        last_digit = 10.0 ** int(Decimal(text).as_tuple().exponent)
        return PrintedNumber(float(text) * unit, 0.5001 * last_digit * unit)


@dataclass(frozen=True)
class RowHalf:
    """The out-of-place or the in-place cells of a row, in microseconds and GB/s."""

    time: PrintedNumber
    algbw: PrintedNumber
    busbw: PrintedNumber
    checked: bool
    is_wrong: bool

    def timed_by_rate(self, size: int) -> "RowHalf":
        """Replaces the time with size / algbw, or with 0 if algbw has too few digits for that."""
        rate = self.algbw
        if rate.value < _MIN_RATE_FOR_TIMING:
            return replace(self, time=PrintedNumber(0, 0))
        time = size / 1e3 / rate.value
        return replace(self, time=PrintedNumber(time, time * rate.rounding_error / rate.low))


@dataclass(frozen=True)
class PrintedRow:
    """One row of a table. `redop` and `root` are None if the row has no such cells."""

    size: int
    count: int
    type: str
    redop: str | None
    root: int | None
    halves: tuple[RowHalf, ...]
    blank_halves: int
    """How many halves were not run, and have N/A in every cell."""

    @property
    def out_of_place(self) -> RowHalf:
        """The first half that has figures, which is the out-of-place test if that was run."""
        return self.halves[0]

    @property
    def in_place(self) -> RowHalf | None:
        return self.halves[1] if len(self.halves) > 1 else None

    @property
    def has_cpu_time(self) -> bool:
        """Whether the time is far too short for the rate, as the CPU's time is under `-C 1`."""
        time = self.out_of_place.time.value
        rate = self.out_of_place.algbw.value
        return rate >= _MIN_RATE_FOR_TIMING and time * rate * 1e3 < self.size / 3

    @property
    def n_halves(self) -> int:
        return len(self.halves) + self.blank_halves

    def follows(self, last: "PrintedRow") -> bool:
        """Whether this row continues the table of `last`: with a larger size, or as a repeat."""
        same_shards = self.size * last.count == last.size * self.count
        same_call = (self.type, self.redop) == (last.type, last.redop)
        return self.size > last.size or (self.size == last.size and same_call and same_shards)


@dataclass
class PrintedTable:
    """One table of a log, and what the lines around it state."""

    program: str | None = None
    header: list[str] = field(default_factory=list)
    statements: LogStatements = field(default_factory=LogStatements)
    """All the tables of one launch of a program share this object."""
    rows: list[PrintedRow] = field(default_factory=list)
    has_banner: bool = False
    """Whether the line that starts with "nThread" was seen."""
    has_footer: bool = False

    @property
    def bare_program(self) -> str:
        """The program's name without underscores, such as "allreduce", or an empty string."""
        return (self.program or "").replace("_", "")

    def complete_rows(self) -> list[PrintedRow]:
        """Returns the rows that have a size, a time, and as many halves as the table has."""
        halves = self.header.count("busbw") or max((row.n_halves for row in self.rows), default=0)
        rows = [row for row in self.rows if row.size > 0 and row.n_halves >= halves]
        if "cputime" in self.header or (rows and all(row.has_cpu_time for row in rows[-2:])):
            rows = [
                replace(row, halves=tuple(half.timed_by_rate(row.size) for half in row.halves))
                for row in rows
            ]
        return [row for row in rows if row.out_of_place.time.value > 0]

    @property
    def has_ended(self) -> bool:
        return self.has_footer or bool(self.statements.failures)

    @property
    def repeats_a_size(self) -> bool:
        return any(row.size == next_row.size > 0 for row, next_row in pairwise(self.rows))


def find_runs(lines: Iterable[str], *, numbered: bool = True) -> list[PrintedTable]:
    """Returns every table of a log, and an empty table for each program that printed none.

    With `numbered`, quotes from the log include their line numbers.
    """
    runs = [PrintedTable()]
    # NCCL's messages may interrupt a row, so a row is collected here until it is complete.
    pending_row = ""
    pending_number = None
    # Lines between one program's end and the next program's banner belong to the next program.
    deferred: list[tuple[str, str]] = []
    for index, line in enumerate(map(_clean_line, lines), start=1):
        number = index if numbered else None
        if start := _ROW_START.search(line):
            _add_row(runs, pending_row, pending_number)
            cells = _LEADING_CELLS.match(line, start.end())
            assert cells is not None  # The pattern also matches an empty string.
            pending_row = f"{start.group().strip()} {cells.group().strip()}".strip()
            pending_number = number
            if line[start.start() :] == pending_row and _is_complete_row(pending_row, runs[-1]):
                _add_row(runs, pending_row, pending_number)
                pending_row = ""
            elif message := line[cells.end() :]:
                runs[-1].statements.read_line(message, quote_line(line, number))
        elif pending_row and (rest := _TRAILING_CELLS.search(line)):
            pending_row = f"{pending_row} {rest['cells']}"[:_LONGEST_LINE]
        else:
            if _opens_a_run(line) or _closes_a_run(line):
                _add_row(runs, pending_row, pending_number)
                pending_row = ""
            if _opens_another_run(runs[-1], line):
                runs.append(PrintedTable(statements=runs[-1].statements.inherited()))
                _note_deferred_lines(deferred, runs[-1])
            if _belongs_to_next_run(runs[-1], line):
                deferred.append((line, quote_line(line, number)))
            else:
                _note_line(runs[-1], line, quote_line(line, number))
    _add_row(runs, pending_row, pending_number)
    _note_deferred_lines(deferred, runs[-1])
    _join_overlapping_runs(runs)
    return runs


def first_table_line(lines: Iterable[str]) -> int | None:
    """Returns the number of the first line that looks like a row, or else like a header."""
    header = None
    for number, line in enumerate(map(_clean_line, lines), start=1):
        if _ROW_START.search(line):
            return number
        if header is None and _is_header(line):
            header = number
    return header


def _clean_line(line: str) -> str:
    # A NUL beside a figure may have replaced some of its digits, so the line is skipped.
    if _DAMAGED.search(line):
        return ""
    return " ".join(_NOISE.sub(" ", line[:_LONGEST_LINE]).split())


def _is_header(line: str) -> bool:
    if "busbw" not in line.lower():
        return False
    words = set(line.lower().replace("#", " ").split())
    return {"algbw", "busbw"} <= words and bool(words & {"size", "bytes"})


def _opens_a_run(line: str) -> bool:
    return (
        _names_a_program(line) or "nThread" in line or "Using devices" in line or _is_header(line)
    )


def _names_a_program(line: str) -> bool:
    """Whether a line launches a test. A backtrace or a launcher's error names the program too."""
    return bool("_perf" in line and _PROGRAM.search(line) and not _AFTER_THE_RUN.search(line))


def _opens_another_run(run: PrintedTable, line: str) -> bool:
    if run.rows:
        return _opens_a_run(line)
    if run.statements.failures:
        return "nThread" in line or "test starting" in line
    # A program that hangs may have printed only its devices or its header.
    starts_again = "test starting" in line and bool(run.statements.devices)
    return starts_again or ("nThread" in line and bool(run.header))


def _is_complete_row(row: str, run: PrintedTable) -> bool:
    if "i_min" in run.header:
        return len(_WITH_STATISTICS.findall(row)) > 1
    return len(_HALF.findall(row)) > 1


def _closes_a_run(line: str) -> bool:
    return "Avg bus bandwidth" in line or "concluded" in line


def _belongs_to_next_run(run: PrintedTable, line: str) -> bool:
    if "NCCL INFO" in line:
        return run.has_footer and "Destroy" not in line
    return run.has_ended and "NCCL_" in line and "=" in line and "Test " not in line


def _note_deferred_lines(lines: list[tuple[str, str]], run: PrintedTable) -> None:
    for line, quote in lines:
        run.statements.read_line(line, quote)
    lines.clear()


def _note_line(run: PrintedTable, line: str, quote: str) -> None:
    if _names_a_program(line) or (not run.program and "concluded" in line):
        run.program = found["program"] if (found := _PROGRAM.search(line)) else None
    if _is_header(line):
        run.header = line.lower().split()
    run.has_banner |= "nThread" in line
    run.statements.read_line(line, quote)
    run.has_footer |= _closes_a_run(line) and bool(run.rows or run.statements.devices)


def _join_overlapping_runs(runs: list[PrintedTable]) -> None:
    """Merges programs that wrote to one file at the same time.

    Such a log has a program that seems cut off, followed by a table that repeats each size.
    """
    for index in range(len(runs) - 1, 0, -1):
        before = runs[index - 1]
        run = runs[index]
        is_cut_off = not before.has_ended and len(before.rows) < len(run.rows) / 2
        if is_cut_off and before.statements is not run.statements and run.repeats_a_size:
            run.statements.devices[:0] = before.statements.devices
            del runs[index - 1]


def _add_row(runs: list[PrintedTable], text: str, number: int | None) -> None:
    """Parses a row and adds it to the last table, or to a new table. Other text is ignored."""
    start = _ROW_START.match(text)
    cells = start and _ROOT_BEFORE_FIGURES.match(text, start.end())
    if not start or not cells:
        return
    figures = text[cells.end() :]
    if "i_min" in runs[-1].header or len(figures.split()) >= _CELLS_WITH_STATISTICS:
        figures = _WITH_STATISTICS.sub(r"\1", figures)
    # The first release of nccl-tests calls its check "res", and prints times in milliseconds.
    unit = 1000 if "res" in runs[-1].header else 1
    halves = tuple(
        RowHalf(
            time=PrintedNumber.of(time, unit),
            algbw=PrintedNumber.of(algbw),
            busbw=PrintedNumber.of(busbw),
            checked=check not in ("N/A", ""),
            # Older releases print the largest rounding error here, which is far below 1.
            is_wrong=bool(_WRONG_VALUE_COUNT.fullmatch(check)),
        )
        for time, algbw, busbw, check in _HALF.findall(figures)
    )
    row = PrintedRow(
        size=int(start["size"]),
        count=int(start["count"]),
        type=start["type"],
        redop=start["redop"],
        root=None if cells["root"] is None else int(cells["root"]),
        halves=halves,
        blank_halves=text.count("N/A N/A N/A"),
    )
    if runs[-1].has_footer and not runs[-1].repeats_a_size:
        runs.append(PrintedTable())
    elif runs[-1].rows and not row.follows(runs[-1].rows[-1]):
        # One program goes through the sizes again for each type, operator or cycle.
        runs.append(PrintedTable() if runs[-1].has_footer else replace(runs[-1], rows=[]))
    runs[-1].rows.append(row)
    if any(half.is_wrong for half in halves) and not runs[-1].statements.wrong_values:
        runs[-1].statements.wrong_values = quote_line(text, number)
