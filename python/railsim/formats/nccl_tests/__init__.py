"""Reads the output of nccl-tests and rccl-tests.

A log often states neither its operation nor its number of ranks. Both are then inferred from its
figures, above all from the ratio of busbw to algbw.
"""

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl

from railsim._base.errors import InputError
from railsim._base.files import FilePath, errors_located_at, read_text
from railsim.formats.nccl_tests.json_output import is_json, printed_lines
from railsim.formats.nccl_tests.rows import (
    PrintedRow,
    PrintedTable,
    RowHalf,
    find_runs,
    first_table_line,
)
from railsim.formats.nccl_tests.statements import LogStatements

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
_SHARDED_OPS = ("all_gather", "reduce_scatter", "all_to_all")
# For these operations, busbw equals algbw.
_UNIT_RATIO_OPS = ("broadcast", "reduce", "send_recv")
_OPERATIONS = {op.replace("_", ""): op for op in ("all_reduce", *_SHARDED_OPS, *_UNIT_RATIO_OPS)}
UNMODELLED_PROGRAMS = ("gather", "scatter", "hypercube", "alltoallv")
"""The programs of nccl-tests whose logs can be read, but which railsim does not model."""
_BYTES_PER_ELEMENT = {"half": 2, "float": 4, "double": 8, "char": 1}


@dataclass(frozen=True)
class _ValueRange:
    """The values that a figure may have, given that it was rounded for printing."""

    low: float
    high: float

    def __and__(self, other: "_ValueRange") -> "_ValueRange":
        """Intersects two ranges. If they are disjoint, `other` counts as garbled and is ignored."""
        low, high = max(self.low, other.low), min(self.high, other.high)
        return _ValueRange(low, high) if low <= high else self


class TimedSize(NamedTuple):
    """The out-of-place figures of a row, in bytes, seconds and bytes per second."""

    size: int
    time: float
    busbw: float


@dataclass(frozen=True, eq=False)
class NcclTestRun:
    """One run of a log. It has no rows if the program stopped before it printed any.

    `op`, `ranks` and `hosts` are None where the log neither states nor implies them.
    """

    op: str | None
    ranks: int | None
    hosts: int | None
    statements: LogStatements
    rows: list[TimedSize] = field(default_factory=list)
    rank_counts: dict[str, range] = field(default_factory=dict)
    """Each operation that could have printed the rows, with the numbers of ranks that fit it."""


def read_nccl_tests(path: FilePath) -> pl.DataFrame:
    """Reads the times from a log of nccl-tests or rccl-tests.

    Both the old and the new column layouts are read, and a header is not needed. The reader skips
    prefixes from mpirun, Slurm or Kubernetes, `NCCL INFO` lines (even in the middle of a row), rows
    of size zero, and rows that are cut short. It handles these options of nccl-tests:

    - With `-J`, the JSON file gives the same table as the log.
    - With `-C 1`, the time is size / algbw and not the CPU's time. Rows below 0.1 GB/s have too few
      digits for that, and are left out.
    - With `-I` or `-S`, the statistics of iterations and the timestamps are skipped.
    - With `NCCL_TESTS_SPLIT`, the ranks and the hosts are those of the first rank's group.

    Runs of `gather`, `scatter`, `hypercube` and `alltoallv` are read too, but `explain` and
    `calibrate` skip them. Give `explain` the log's path if you have it, since this table lacks the
    log's other evidence, such as errors and NCCL's settings.

    Args:
        path: The log or the JSON file, of up to 256 MiB. It may hold several runs.

    Returns:
        A table with a row for each complete row of the log. `op`, `ranks` and `hosts` are null
        where more than one value fits.

        - `op`: The operation. It comes from the program's name, or else from busbw / algbw and the
          cells for redop, root and the check.
        - `ranks`: How many ranks ran. It comes from busbw / algbw or size / count if they allow
          only one number, or else from the list of devices or NCCL's `nranks`.
        - `size`: The size in bytes.
        - `time`: The out-of-place time in seconds.
        - `busbw`: The out-of-place bus bandwidth in bytes per second.
        - `run`: Which table of the file the row is from, counted from 0.
        - `hosts`: How many hosts ran, if the log has a complete list of devices.

    Raises:
        InputError: If the file has no complete row, as when the run crashed.

    Example:
        A busbw of 1.875 times algbw shows that this is an all-reduce on 16 ranks.

        >>> from pathlib import Path
        >>> row = "1073741824 268435456 float sum -1 5368.7 200.00 375.00 0 5368.7 200.00 375.00 0"
        >>> _ = Path("run.log").write_text(row)
        >>> rs.read_nccl_tests("run.log").select("op", "ranks", "size", "busbw").row(0)
        ('all_reduce', 16, 1073741824, 375000000000.0)
    """
    records = [
        (entry.op, entry.ranks, *row, number, entry.hosts)
        for number, entry in enumerate(read_runs_with_rows(path))
        for row in entry.rows
    ]
    return pl.DataFrame(records, schema=SCHEMA, orient="row")


def read_runs_with_rows(path: FilePath) -> list[NcclTestRun]:
    """Returns the runs of a log that have rows. A log with no such run is refused."""
    entries, lines = _parse_log(path)
    if tables := [entry for entry in entries if entry.rows]:
        return tables
    if failure := next(filter(None, (entry.statements.failure for entry in entries)), ""):
        raise InputError(f"{path} has no times, since the run crashed ({failure}). Run it again.")
    raise _no_rows_error(path, lines)


def read_all_runs(path: FilePath) -> list[NcclTestRun]:
    """Returns every run of a log, including runs that failed before their first row."""
    entries, lines = _parse_log(path)
    if not entries:
        raise _no_rows_error(path, lines)
    return entries


def _parse_log(path: FilePath) -> tuple[list[NcclTestRun], list[str]]:
    """Returns the runs of a log, and its lines."""
    text = read_text(path)
    with errors_located_at(path):
        lines = printed_lines(text) if is_json(text) else text.split("\n")
    runs = find_runs(lines, numbered=not is_json(text))
    tables = [(run, run.complete_rows()) for run in runs]
    # The tables of one launch of a program share their statements.
    launches_with_rows = {id(run.statements) for run, rows in tables if rows}
    entries = []
    for run, rows in tables:
        if rows:
            entries.append(_entry(run, rows))
        elif id(run.statements) not in launches_with_rows and _has_failed(run):
            ranks = len(run.statements.members()) or None
            entries.append(
                NcclTestRun(_OPERATIONS.get(run.bare_program), ranks, None, run.statements)
            )
    if is_json(text) and not entries:
        raise InputError(f"{path} has no result with a size, a type, a time and both rates.")
    return entries, lines


def _has_failed(run: PrintedTable) -> bool:
    """Whether a run with no usable row failed. It may instead have only tested a size of zero."""
    stated = run.statements
    has_begun = stated.devices or (run.has_banner and stated.warning)
    return bool(stated.failures or stated.duplicate_ranks() or (has_begun and not run.has_footer))


def _entry(run: PrintedTable, rows: list[PrintedRow]) -> NcclTestRun:
    possible = _possible_calls(run, rows, use_times=False)
    likely = _possible_calls(run, rows, use_times=True) or possible
    ops = _likeliest_ops(run, rows, likely)
    rank_counts = {_settled_rank_count(run, likely[op]) for op in ops}
    ranks = rank_counts.pop() if len(rank_counts) == 1 else None
    members = run.statements.members()
    hosts = len({device.host for device in members.values()}) if len(members) == ranks else None
    timed_sizes = [
        TimedSize(
            size=min(row.size, 2**63 - 1),
            time=row.out_of_place.time.value / 1e6,
            busbw=row.out_of_place.busbw.value * 1e9,
        )
        for row in rows
    ]
    op = ops[0] if len(ops) == 1 else None
    return NcclTestRun(op, ranks, hosts, run.statements, timed_sizes, possible)


def _no_rows_error(path: FilePath, lines: list[str]) -> InputError:
    expected = f"Expected size, count, type, time, algbw and busbw, as in '{_EXAMPLE}'."
    if line := first_table_line(lines):
        return InputError(
            f"{path}, line {line}: the table has no complete row of a size above zero. {expected}"
        )
    # A final line break leaves an empty last entry, which is not a line.
    n_lines = len(lines) if lines[-1] else len(lines) - 1
    return InputError(
        f"{path} is not the output of nccl-tests: there is no row from line 1 to line "
        f"{max(n_lines, 1)}. {expected}"
    )


def _possible_calls(
    run: PrintedTable, rows: list[PrintedRow], *, use_times: bool
) -> dict[str, range]:
    """Returns each operation that fits the figures, with the numbers of ranks for which it does.

    With `use_times`, size / time narrows the range of algbw, so that fewer numbers fit.
    """
    if run.bare_program in UNMODELLED_PROGRAMS:
        return {run.bare_program: range(1, _MAX_RANKS)}
    ratio = _ValueRange(0, 2)
    for row in sorted(rows, key=lambda row: -row.out_of_place.algbw.value):
        for half in row.halves:
            ratio &= _bus_ratio(row.size, half, use_times)
    counts = {op: _rank_counts(op, ratio, rows[-1]) for op in _OPERATIONS.values()}
    return {op: fitting for op, fitting in counts.items() if fitting}


def _likeliest_ops(
    run: PrintedTable, rows: list[PrintedRow], counts: dict[str, range]
) -> list[str]:
    """Narrows the possible operations to those that the rest of the log points to."""
    if (named := _OPERATIONS.get(run.bare_program, run.bare_program)) in counts:
        return [named]
    ops = [op for op in counts if _has_the_cells_of(op, run, rows[-1])]
    return [
        op for op in ops if any(ranks in counts[op] for ranks in _stated_rank_counts(run))
    ] or ops


def _bus_ratio(size: int, half: RowHalf, use_times: bool) -> _ValueRange:
    """Returns the values of busbw / algbw that would be printed as these figures."""
    algbw = _ValueRange(max(half.algbw.low, 1e-30), half.algbw.high)
    if use_times and half.time.low > 0:
        algbw &= _ValueRange(size / 1e3 / half.time.high, size / 1e3 / half.time.low)
    return _ValueRange(half.busbw.low / algbw.high, half.busbw.high / algbw.low)


def _rank_counts(op: str, ratio: _ValueRange, row: PrintedRow) -> range:
    """Returns the numbers of ranks at which an operation has this ratio of busbw to algbw.

    On n ranks, the ratio is 2(n − 1)/n for an all-reduce, (n − 1)/n for an operation in which each
    rank has a shard, and 1 for the other operations. If the row's size is n shards, that fixes n.
    """
    shards = _count_shards(row)
    if op in _UNIT_RATIO_OPS:
        fits = ratio.low <= 1 <= ratio.high and shards in (1, None)
        return range(1, _MAX_RANKS) if fits else range(0)
    passes = 2 if op == "all_reduce" else 1
    fewest, most = (
        passes / max(passes - bound, passes / _MAX_RANKS) for bound in (ratio.low, ratio.high)
    )
    counts = range(max(math.ceil(fewest), 1), min(math.floor(most) + 1, _MAX_RANKS))
    if shards is None or (op == "all_reduce" and shards == 1):
        return counts
    return range(shards, shards + 1) if op in _SHARDED_OPS and shards in counts else range(0)


def _count_shards(row: PrintedRow) -> int | None:
    """Returns how many shards a row's size is made of, or None if that cannot be told.

    In an operation with shards, the column `count` has the elements of one rank's shard.
    """
    element_bytes = _BYTES_PER_ELEMENT.get(row.type, 0)
    if not element_bytes and (bits := re.search(r"\d+", row.type)):
        element_bytes = int(bits.group()) // 8
    shard_bytes = row.count * element_bytes
    return row.size // shard_bytes if shard_bytes and row.size % shard_bytes == 0 else None


def _has_the_cells_of(op: str, run: PrintedTable, row: PrintedRow) -> bool:
    """Whether a row could have been printed by this operation's program.

    Each program fills the redop, root and check columns differently.
    """
    reduces = row.redop not in (None, "none")
    rooted = row.root is not None and row.root >= 0
    if rooted != (op in ("broadcast", "reduce")):
        return False
    checks_in_place = op not in ("all_to_all", "send_recv")
    if row.out_of_place.checked and row.in_place and row.in_place.checked != checks_in_place:
        # The check rules the operation out, except for a send_recv in a layout with no root column.
        return row.root is None and op == "send_recv" and not reduces
    if op in ("all_gather", "all_to_all") and run.header and row.redop is None:
        return ("redop" in run.header) == (op == "all_to_all")
    if op == "send_recv":
        return row.redop is None or row.root is not None
    return reduces == (op in ("all_reduce", "reduce_scatter", "reduce"))


def _stated_rank_counts(run: PrintedTable) -> set[int]:
    """Returns the numbers of ranks that NCCL's messages and the list of devices suggest."""
    members = run.statements.members()
    if not members:
        return run.statements.ranks
    if len({device.group for device in run.statements.devices}) > 1:
        return {len(members)}
    # People often shorten a long list of devices but keep its end, so the highest rank counts too.
    return run.statements.ranks | {max(members) + 1, len(members)}


def _settled_rank_count(run: PrintedTable, counts: range) -> int | None:
    """Returns the only count that fits, or else the largest stated count that fits, if any."""
    if len(counts) == 1:
        return counts[0]
    return max((count for count in _stated_rank_counts(run) if count in counts), default=None)
