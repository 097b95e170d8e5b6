"""Draws, reads and checks the requests that a deployment serves."""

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
from railsim.formats.request_tables import LENGTH_COLUMNS, MAX_REQUESTS, read_request_table
from railsim.formats.time_columns import serial_date_notes

RequestsLike = pl.DataFrame | FilePath
MAX_TOKENS = 2**24
_LATEST_ARRIVAL = 1e12


def request_mix(
    *,
    count: int = 2000,
    input_tokens: int = 1024,
    output_tokens: int = 512,
    rate: float | None = None,
    spread: float = 0.1,
    seed: int = 0,
) -> pl.DataFrame:
    """Draws random requests for `serve`, as the serving engines' benchmarks do.

    Args:
        count: The number of requests, up to 10 million.
        input_tokens: The mean length of a prompt.
        output_tokens: The mean length of an answer.
        rate: The mean number of requests a second, which arrive as a Poisson process. By default
            all requests arrive at time 0.
        spread: How far a length may differ from its mean, as a share of the mean. Lengths are
            uniform within that range. With 0 all requests have the same lengths.
        seed: The seed of the lengths and the arrivals. For a given seed, the lengths are the same
            at every `rate`.

    Returns:
        A table with a row for each request, and the columns `arrival` in seconds, `input_tokens`
        and `output_tokens`.

    Example:
        >>> requests = rs.request_mix(count=3, input_tokens=100, rate=2.0)
        >>> requests["input_tokens"].to_list(), requests["arrival"].round(2).to_list()
        ([103, 104, 97], [0.0, 1.65, 2.03])
    """
    count = whole_number("count", count, most=MAX_REQUESTS)
    spread = finite_number("spread", spread, most=1)
    mean_input = whole_number("input_tokens", input_tokens, most=MAX_TOKENS // 2)
    mean_output = whole_number("output_tokens", output_tokens, most=MAX_TOKENS // 2)
    mean_gap = 0.0 if rate is None else 1 / finite_number("rate", rate, least=1e-4, most=1e12)
    random = np.random.default_rng(whole_number("seed", seed, least=0))
    arrival_random, input_random, output_random = random.spawn(3)
    return pl.DataFrame(
        {
            "arrival": poisson_arrivals(count, arrival_random) * mean_gap,
            "input_tokens": _uniform_lengths(count, mean_input, spread, input_random),
            "output_tokens": _uniform_lengths(count, mean_output, spread, output_random),
        }
    )


def poisson_arrivals(count: int, random: np.random.Generator) -> Floats:
    """Draws arrival times at a mean rate of one a second. The first is at time 0."""
    return np.append(0.0, np.cumsum(random.exponential(size=count - 1)))


def _uniform_lengths(count: int, mean: int, spread: float, random: np.random.Generator) -> Ints:
    half_width = min(int(mean * spread), mean - 1)
    return random.integers(mean - half_width, mean + half_width, count, endpoint=True)


def read_requests(path: FilePath) -> pl.DataFrame:
    """Reads requests from your own CSV file, or from Azure's, BurstGPT's or Mooncake's trace.

    Rows of totals are left out, and so are the requests that a published trace marks as failed.
    Mooncake's hashes of prefixes are not read.

    Args:
        path: A file of CSV or JSON lines with up to 10 million requests. Your own file needs the
            columns `input_tokens` and `output_tokens`, and may have `arrival`. Arrivals may be
            seconds, times with a unit, clock times or dates.

    Returns:
        A table with the columns `input_tokens` and `output_tokens`, and `arrival` in seconds if the
        file has arrivals. Dates become the seconds since the first date.

    Raises:
        InputError: If the file cannot be read, lacks a column, or has a cell that is not valid.

    Example:
        >>> from pathlib import Path
        >>> lines = ["arrival,input_tokens,output_tokens", "0,900,120", "250ms,40,800"]
        >>> _ = Path("requests.csv").write_text("\\n".join(lines))
        >>> rs.read_requests("requests.csv").rows()
        [(0.0, 900, 120), (0.25, 40, 800)]
    """
    return read_request_table(path).table


@dataclass(frozen=True, eq=False)
class CheckedRequests:
    """A table of requests, and where it came from."""

    table: pl.DataFrame
    """Has the lengths as integers, `arrival` in seconds if it is needed, and any other columns."""
    file: FilePath | None = None
    lines: Sequence[int] = ()
    """Each row's line in the `file`."""
    notes: tuple[str, ...] = ()

    def location_of(self, row: int) -> str:
        """Names a row in an error message."""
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


def check_requests(requests: RequestsLike, *, needs_arrival: bool) -> CheckedRequests:
    """Checks a table or a file of requests. Arrivals are checked only if they are needed."""
    if isinstance(requests, str | os.PathLike):
        contents = read_request_table(requests)
        raw = CheckedRequests(contents.table, requests, contents.lines, contents.notes)
    else:
        raw = CheckedRequests(table_with_columns("requests", requests, *LENGTH_COLUMNS))
    table = raw.table
    if table.is_empty():
        raise InputError("requests has no rows. Draw some with rs.request_mix.")
    if table.height > MAX_REQUESTS:
        raise TooLargeError(
            f"requests has more than the limit of {MAX_REQUESTS:,} rows. Use fewer."
        )
    columns = [_checked_lengths(table[name], raw.location_of) for name in LENGTH_COLUMNS]
    notes = raw.notes
    if needs_arrival and "arrival" in table.columns:
        arrival = _checked_arrivals(table["arrival"], raw.location_of)
        columns.append(arrival)
        if not raw.file:
            notes = serial_date_notes(arrival.to_numpy())
    return replace(raw, table=table.with_columns(columns), notes=notes)


def _checked_lengths(column: pl.Series, location_of: Callable[[int], str]) -> pl.Series:
    values = _as_floats(column)
    is_valid = (values >= 1) & (values <= MAX_TOKENS) & (values == np.floor(values))
    if not is_valid.all():
        row = int(is_valid.argmin())
        raise InputError(
            f"{location_of(row)}: {shown(column.name, column[row])} is not a valid length. Use a "
            f"whole number from 1 to {MAX_TOKENS:,}."
        )
    return pl.Series(column.name, ints(values))


def _checked_arrivals(column: pl.Series, location_of: Callable[[int], str]) -> pl.Series:
    """Converts numbers, durations, times with a unit, or dates to seconds.

    Dates count from the earliest date.
    """
    if column.dtype in (pl.Datetime, pl.Date):
        column = column - column.min()
    if column.dtype == pl.Duration:
        column = column.dt.total_microseconds() / 1e6
    seconds = _as_floats(column).copy()
    is_valid_number = (seconds >= 0) & (seconds <= _LATEST_ARRIVAL)
    for row in np.flatnonzero(~is_valid_number).tolist():
        with errors_located_at(location_of(row)):
            seconds[row] = parse_time("arrival", column[row])
    return pl.Series("arrival", seconds)


def _as_floats(column: pl.Series) -> Floats:
    """Returns a column as floats, with NaN for each cell that is not a number."""
    if column.dtype.is_numeric():
        return floats(column.cast(pl.Float64).to_numpy())
    return np.full(len(column), np.nan)
