"""Reads the output of nccl-tests and rccl-tests, and works out what it leaves unsaid."""

import math
import re
from dataclasses import dataclass, field

import polars as pl

from railsim._base.errors import InputError
from railsim._base.files import FilePath, errors_located_at, read_text
from railsim.formats.nccl_tests.json_output import is_json, printed_lines
from railsim.formats.nccl_tests.rows import Half, LoggedRun, Row, find_runs, first_trace
from railsim.formats.nccl_tests.statements import Statements

SCHEMA = pl.Schema(
    {
        "op": pl.String(),
        "ranks": pl.Int64(),
        "size": pl.Int64(),
        "time": pl.Float64(),
        "busbw": pl.Float64(),
        "run": pl.Int64(),
        "hosts": pl.Int64(),
    }
)
_EXAMPLE = "1048576 262144 float sum -1 96.39 10.88 20.40 0 96.73 10.84 20.33 0"
_MAX_RANKS = 2**31
_SHARDED = ("all_gather", "reduce_scatter", "all_to_all")
_PLAIN = ("broadcast", "reduce", "send_recv")
_OPERATIONS = {op.replace("_", ""): op for op in ("all_reduce", *_SHARDED, *_PLAIN)}
OTHER_PROGRAMS = ("gather", "scatter", "hypercube", "alltoallv")
_BYTES = {"half": 2, "float": 4, "double": 8, "char": 1}


@dataclass(frozen=True)
class _Interval:
    low: float
    high: float

    def __and__(self, other: "_Interval") -> "_Interval":
        """The span in which both hold. A garbled figure that contradicts this one is ignored."""
        low, high = max(self.low, other.low), min(self.high, other.high)
        return _Interval(low, high) if low <= high else self


@dataclass(frozen=True, eq=False)
class Entry:
    """One run of a log. It has no rows if the program stopped before it printed one."""

    op: str | None
    ranks: int | None
    hosts: int | None
    stated: Statements
    rows: list[tuple[int, float, float]] = field(default_factory=list)
    """Size, time and busbw."""
    rank_counts: dict[str, range] = field(default_factory=dict)
    """For each operation that could have printed the rows, on how many ranks."""


def read_nccl_tests(path: FilePath) -> pl.DataFrame:
    """The complete rows of a log: op, ranks, size, time and busbw (out of place), run, hosts.

    Figures are in bytes, seconds and bytes per second. `run` counts the file's tables from 0.
    `op`, `ranks` and `hosts` are null where the log neither states nor implies them.
    """
    records = [
        (entry.op, entry.ranks, *row, number, entry.hosts)
        for number, entry in enumerate(read_tables(path))
        for row in entry.rows
    ]
    return pl.DataFrame(records, schema=SCHEMA, orient="row")


def read_tables(path: FilePath) -> list[Entry]:
    """The runs of a log that have rows."""
    entries, lines = _read(path)
    if tables := [entry for entry in entries if entry.rows]:
        return tables
    if failure := next(filter(None, (entry.stated.failure for entry in entries)), ""):
        raise InputError(f"{path} has no times, since the run crashed ({failure}). Run it again.")
    raise _no_rows(path, lines)


def read_entries(path: FilePath) -> list[Entry]:
    """Every run of a log, also those that stopped before their first row."""
    entries, lines = _read(path)
    if not entries:
        raise _no_rows(path, lines)
    return entries


def _read(path: FilePath) -> tuple[list[Entry], list[str]]:
    text = read_text(path)
    with errors_located_at(path):
        lines = printed_lines(text) if is_json(text) else text.split("\n")
    runs = find_runs(lines, numbered=not is_json(text))
    tables = {id(run): run.complete_rows() for run in runs}
    with_rows = {id(run.stated) for run in runs if tables[id(run)]}
    entries = []
    for run in runs:
        if rows := tables[id(run)]:
            entries.append(_entry(run, rows))
        elif id(run.stated) not in with_rows and _has_gone_wrong(run):
            program = (run.program or "").replace("_", "")
            ranks = len(run.stated.members()) or None
            entries.append(Entry(_OPERATIONS.get(program), ranks, None, run.stated))
    if is_json(text) and not entries:
        raise InputError(f"{path} has no result with a size, a type, a time and both rates.")
    return entries, lines


def _has_gone_wrong(run: LoggedRun) -> bool:
    """One that ended well and has no usable row, such as of size zero only, has not."""
    stated = run.stated
    has_begun = stated.devices or (run.has_banner and stated.warning)
    return bool(stated.failures or stated.twins() or (has_begun and not run.over))


def _entry(run: LoggedRun, rows: list[Row]) -> Entry:
    possible, members = _possible_calls(run, rows, timed=False), run.stated.members()
    counts = _possible_calls(run, rows, timed=True) or possible
    ops, settled = _identify(run, rows, counts), None
    if len(found := {_settled(run, counts[op]) for op in ops}) == 1:
        settled = found.pop()
    hosts = len({one.host for one in members.values()}) if len(members) == settled else None
    figures = [
        (min(row.size, 2**63 - 1), row.halves[0].time.value / 1e6, row.halves[0].busbw.value * 1e9)
        for row in rows
    ]
    return Entry(ops[0] if len(ops) == 1 else None, settled, hosts, run.stated, figures, possible)


def _no_rows(path: FilePath, lines: list[str]) -> InputError:
    expected = f"Expected size, count, type, time, algbw and busbw, as in '{_EXAMPLE}'."
    if line := first_trace(lines):
        return InputError(
            f"{path}, line {line}: the table has no complete row of a size above zero. {expected}"
        )
    return InputError(
        f"{path} is no output of nccl-tests: there is no row from line 1 to line "
        f"{max(len(lines) - (not lines[-1]), 1)}. {expected}"
    )


def _possible_calls(run: LoggedRun, rows: list[Row], *, timed: bool) -> dict[str, range]:
    """The operations that fit the figures, each with the numbers of ranks that do.

    If `timed`, the times' digits sharpen algbw, so that fewer fit.
    """
    if (program := (run.program or "").replace("_", "")) in OTHER_PROGRAMS:
        return {program: range(1, _MAX_RANKS)}
    ratio = _Interval(0, 2)
    for row in sorted(rows, key=lambda row: -row.halves[0].algbw.value):
        for half in row.halves:
            ratio &= _bus_ratio(row.size, half, timed)
    counts = {op: _rank_counts(op, ratio, rows[-1]) for op in _OPERATIONS.values()}
    return {op: some for op, some in counts.items() if some}


def _identify(run: LoggedRun, rows: list[Row], counts: dict[str, range]) -> list[str]:
    """Of the possible operations, those that the rest of the log points to."""
    program = (run.program or "").replace("_", "")
    if (named := _OPERATIONS.get(program, program)) in counts:
        return [named]
    ops = [op for op in counts if _has_the_cells_of(op, run, rows[-1])]
    return [op for op in ops if any(n in counts[op] for n in _stated(run))] or ops


def _bus_ratio(size: int, half: Half, timed: bool) -> _Interval:
    """The values of busbw / algbw that would print as this row does."""
    time, algbw, busbw = half.time, half.algbw, half.busbw
    rate = _Interval(max(algbw.value - algbw.slack, 1e-30), algbw.value + algbw.slack)
    if timed and time.value > time.slack:
        rate &= _Interval(*(size / 1e3 / (time.value + side * time.slack) for side in (1, -1)))
    return _Interval(
        (busbw.value - busbw.slack) / rate.high, (busbw.value + busbw.slack) / rate.low
    )


def _rank_counts(op: str, ratio: _Interval, row: Row) -> range:
    """busbw / algbw is 2(n − 1)/n in an all-reduce, (n − 1)/n where each has a shard, else 1."""
    shards = _shards(row)
    if op in _PLAIN:
        fits = ratio.low <= 1 <= ratio.high and shards in (1, None)
        return range(1, _MAX_RANKS if fits else 0)
    passes = 2 if op == "all_reduce" else 1
    fewest, most = (
        passes / max(passes - side, passes / _MAX_RANKS) for side in (ratio.low, ratio.high)
    )
    counts = range(max(math.ceil(fewest), 1), min(math.floor(most) + 1, _MAX_RANKS))
    if shards is None or (op == "all_reduce" and shards == 1):
        return counts
    return range(shards, shards + (op in _SHARDED and shards in counts))


def _shards(row: Row) -> int | None:
    """How many shards a row's size is made of.

    `count` is the elements of one rank's shard, where the operation has shards.
    """
    bits = re.search(r"\d+", row.type)
    shard = row.count * (_BYTES.get(row.type) or (int(bits[0]) // 8 if bits else 0))
    return row.size // shard if shard and row.size % shard == 0 else None


def _has_the_cells_of(op: str, run: LoggedRun, row: Row) -> bool:
    """Whether a row could have been printed by this operation's program.

    Each program fills the redop, root and check columns in its own way.
    """
    reduces, rooted = row.redop not in (None, "none"), row.root is not None and row.root >= 0
    if rooted != (op in ("broadcast", "reduce")):
        return False
    # Only these two cannot check their in-place result.
    checks = [half.checked for half in row.halves]
    if checks[0] and len(checks) > 1 and checks[1] == (op in ("all_to_all", "send_recv")):
        return row.root is None and op == "send_recv" and not reduces
    if op in ("all_gather", "all_to_all") and run.header and row.redop is None:
        return ("redop" in run.header) == (op == "all_to_all")
    if op == "send_recv":
        return row.redop is None or row.root is not None
    return reduces == (op in ("all_reduce", "reduce_scatter", "reduce"))


def _stated(run: LoggedRun) -> set[int]:
    members = run.stated.members()
    if not members:
        return run.stated.ranks
    if len({one.group for one in run.stated.devices}) > 1:
        return {len(members)}
    # People shorten a long list of devices, and often keep its end.
    return run.stated.ranks | {max(members) + 1, len(members)}


def _settled(run: LoggedRun, counts: range) -> int | None:
    if len(counts) == 1:
        return counts[0]
    return max((count for count in _stated(run) if count in counts), default=None)
