"""The requests that a deployment serves: drawn, read from a file, or given as a table."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from railsim._base.checks import finite_number, shown, table_with_columns, whole_number
from railsim._base.columns import Floats, Ints, floats, ints
from railsim._base.errors import InputError, TooLargeError
from railsim._base.files import FilePath, errors_located_at
from railsim._base.units import parse_time
from railsim.formats.request_tables import LENGTHS, MAX_REQUESTS, read_request_table
from railsim.formats.time_columns import serial_date_notes

RequestsLike = pl.DataFrame | FilePath
MAX_TOKENS = 2**24
_LATEST = 1e12


def request_mix(
    *,
    count: int = 2000,
    input_tokens: int = 1024,
    output_tokens: int = 512,
    rate: float | None = None,
    spread: float = 0.1,
    seed: int = 0,
) -> pl.DataFrame:
    """Draws requests for `serve`, as the engines' own benchmarks do.

    Args:
        count: How many.
        input_tokens: The mean length of a prompt.
        output_tokens: The mean length of an answer.
        rate: Requests a second, arriving at random (Poisson). Unset, all arrive at once.
        spread: Lengths are uniform within this share of their means. With 0 all are alike.
        seed: For the lengths and the arrivals. Another rate leaves the lengths as they are.

    Returns:
        A table of `arrival` in seconds, `input_tokens` and `output_tokens`.

    Example:
        >>> rs.request_mix(count=3, input_tokens=100, spread=0)["input_tokens"].to_list()
        [100, 100, 100]
    """
    count, spread = (
        whole_number("count", count, most=MAX_REQUESTS),
        finite_number("spread", spread, most=1),
    )
    means = [
        whole_number(name, mean, most=MAX_TOKENS // 2)
        for name, mean in zip(LENGTHS, (input_tokens, output_tokens), strict=True)
    ]
    gap = 0.0 if rate is None else 1 / finite_number("rate", rate, least=1e-4, most=1e12)
    timing, *lengths = np.random.default_rng(whole_number("seed", seed, least=0)).spawn(3)
    columns: dict[str, Floats | Ints] = {"arrival": poisson_arrivals(count, timing) * gap}
    for name, mean, random in zip(LENGTHS, means, lengths, strict=True):
        reach = min(int(mean * spread), mean - 1)
        columns[name] = random.integers(mean - reach, mean + reach, count, endpoint=True)
    return pl.DataFrame(columns)


def poisson_arrivals(count: int, random: np.random.Generator) -> Floats:
    """At one a second, with the first at 0."""
    return np.append(0.0, np.cumsum(random.exponential(size=count - 1)))


def read_requests(path: FilePath) -> pl.DataFrame:
    """Reads a trace of requests, as Azure, Mooncake or BurstGPT publish them, or your own CSV.

    Args:
        path: CSV or JSON lines. Your own has `input_tokens`, `output_tokens` and perhaps `arrival`.

    Returns:
        A table with those columns, in seconds. Dates count from the first. The requests that a
        published trace marks as failed are left out.
    """
    return read_request_table(path).table


@dataclass(frozen=True, eq=False)
class Requests:
    table: pl.DataFrame
    """With its lengths as integers, any `arrival` in seconds, and any other columns."""
    lines: Sequence[int] = ()
    """Of each row, if they were read from a `file`."""
    notes: tuple[str, ...] = ()
    file: FilePath | None = None

    def place(self, row: int) -> str:
        """What to call a row in an error."""
        return f"{self.file}, line {self.lines[row]}" if self.file else f"Row {row} of requests"

    @property
    def input_tokens(self) -> Ints:
        return self.table["input_tokens"].to_numpy()

    @property
    def output_tokens(self) -> Ints:
        return self.table["output_tokens"].to_numpy()

    @property
    def arrival(self) -> Floats:
        if "arrival" not in self.table.columns:
            raise InputError(
                "requests has no arrival column. Add one in seconds, or give concurrency for a "
                "closed loop."
            )
        return self.table["arrival"].to_numpy()


def check_requests(given: RequestsLike, *, needs_arrival: bool) -> Requests:
    if isinstance(given, str | os.PathLike):
        raw = Requests(*read_request_table(given), file=given)
    else:
        raw = Requests(table_with_columns("requests", given, *LENGTHS))
    table, place = raw.table, raw.place
    if table.is_empty():
        raise InputError("requests has no row. Draw some with rs.request_mix.")
    if table.height > MAX_REQUESTS:
        raise TooLargeError(f"requests has more than the limit of {MAX_REQUESTS:,} rows.")
    cleaned = [_lengths(table[name], place) for name in LENGTHS]
    if needs_arrival and "arrival" in table.columns:
        cleaned.append(_arrivals(table["arrival"], place))
        if not raw.file:
            raw = replace(raw, notes=serial_date_notes(cleaned[-1].to_numpy()))
    return replace(raw, table=table.with_columns(cleaned))


def _lengths(column: pl.Series, place: Callable[[int], str]) -> pl.Series:
    values = _numbers(column)
    is_sound = (values >= 1) & (values <= MAX_TOKENS) & (values == np.floor(values))
    for row in np.flatnonzero(~is_sound)[:1].tolist():
        raise InputError(
            f"{place(row)}: {shown(column.name, column[row])} will not do. Use a whole number from "
            f"1 to {MAX_TOKENS:,}."
        )
    return pl.Series(column.name, ints(values))


def _arrivals(column: pl.Series, place: Callable[[int], str]) -> pl.Series:
    """From seconds, durations, times with a unit, or dates that count from the first."""
    if column.dtype in (pl.Datetime, pl.Date):
        column = column - column.min()
    if column.dtype == pl.Duration:
        column = column.dt.total_microseconds() / 1e6
    seconds = _numbers(column).copy()
    for row in np.flatnonzero(~((seconds >= 0) & (seconds <= _LATEST))).tolist():
        with errors_located_at(place(row)):
            seconds[row] = parse_time("arrival", column[row])
    return pl.Series("arrival", seconds)


def _numbers(column: pl.Series) -> Floats:
    """NaN stands for each cell that holds no number."""
    if column.dtype.is_numeric():
        return floats(column.cast(pl.Float64).to_numpy())
    return np.full(len(column), np.nan)
