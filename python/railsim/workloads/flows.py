"""The engine, bare: a table of links and a table of flows in, finish times out."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import polars as pl

from railsim._base.checks import table_with_columns
from railsim._base.choices import TechnologyName
from railsim._base.columns import Floats, Ragged, floats, ints, sum_by_bin
from railsim._base.errors import InputError
from railsim._base.files import errors_located_at
from railsim._base.units import parse_bandwidth, parse_size, parse_time
from railsim.engine.packets import Lossless, Streams
from railsim.engine.transfers import Transfers, run
from railsim.hardware.technology import Technology, technology_of

MAX_HOPS = 200_000_000
_LARGEST = 1e50


def simulate_flows(
    links: pl.DataFrame,
    flows: pl.DataFrame,
    *,
    tolerance: float = 0.0,
    technology: TechnologyName | None = None,
) -> pl.DataFrame:
    """Plays flows that share links max-min fairly, and returns them with a `finish` column.

    `links` has a `bandwidth` and may have a `latency`. `flows` has a `size` and a `path`, a list
    of row numbers of `links`, and may have a `start`. A flow finishes when its last byte has
    arrived: the latencies of its path after that byte was sent. Figures are bytes, seconds and
    bytes per second, or strings with units.

    With a `tolerance` such as 0.01, crowded runs are faster and the last finish is that close.
    Most single flows are too, but a few can be far off.

    With a `technology`, the flows are streams of its packets, and a path must list its links in
    order from the sender. Each packet has a header, and waits for its own time at each switch. On
    `"roce"` and `"infiniband"`, which are lossless, a congested link also pauses those before it.
    """
    packets = None if technology is None else technology_of(technology)
    links, flows = (
        table_with_columns("links", links, "bandwidth"),
        table_with_columns("flows", flows, "size", "path"),
    )
    paths = _paths(flows["path"], links.height)
    latency = _figures("link", links, "latency", parse_time)
    transfers = Transfers(
        capacity=_figures("link", links, "bandwidth", parse_bandwidth),
        size=_figures("flow", flows, "size", parse_size),
        latency=_along(paths, latency),
        start=_figures("flow", flows, "start", parse_time),
        links=paths,
        coefficient=np.ones(len(paths.values)),
        after_sent=Ragged.empty(flows.height),
        after_arrived=Ragged.empty(flows.height),
        task=np.zeros(flows.height, np.int64),
    )
    if packets:
        transfers = _in_packets(transfers, packets)
    return flows.with_columns(pl.Series("finish", run(transfers, tolerance=tolerance).arrived))


def _in_packets(transfers: Transfers, technology: Technology) -> Transfers:
    paths, capacity, count = transfers.links, transfers.capacity, len(transfers.size)
    size = transfers.size + technology.header * np.ceil(transfers.size / technology.payload)
    # Sharing accounts for the slowest link. A packet is sent whole over each of the others too.
    per_byte = np.divide(1.0, capacity, out=np.zeros_like(capacity), where=capacity > 0)
    slowest = np.maximum.reduceat(per_byte[paths.values], paths.offsets[:-1])
    stored = np.minimum(size, technology.packet) * np.maximum(_along(paths, per_byte) - slowest, 0)
    transfers = replace(transfers, size=size, latency=transfers.latency + stored)
    if technology.pause_buffer is None:
        return transfers
    each, ones, no_limit = np.arange(count), np.ones(count), np.full(count, np.inf)
    streams = Streams(each, ones, ones, paths)
    lossless = Lossless(technology.pause_buffer, capacity, streams, each, ones, no_limit)
    return replace(transfers, lossless=lossless)


def _figures(
    row_name: str, table: pl.DataFrame, name: str, parse: Callable[[str, object], float]
) -> Floats:
    """A column as numbers from zero up; zeros where the table has no such column."""
    if name not in table.columns or table.is_empty():
        return np.zeros(table.height)
    column = table[name]
    if column.has_nulls():
        row = column.is_null().arg_max()
        raise InputError(f"The {name} of {row_name} {row} is null. Give it a number.")
    if column.dtype == pl.Duration and parse is parse_time:
        column = column.dt.total_nanoseconds() / 1e9
    elif column.dtype in (pl.String, pl.Categorical, pl.Enum):
        column = _parsed(row_name, column.cast(pl.String), parse)
    elif not column.dtype.is_numeric():
        raise InputError(
            f"The {name} column holds {column.dtype}. Use numbers, or strings with units."
        )
    values = floats(column.cast(pl.Float64).to_numpy())
    if (wrong := np.flatnonzero(~((values >= 0) & (values <= _LARGEST)))).size:
        raise InputError(
            f"The {name} of {row_name} {wrong[0]} is {values[wrong[0]]:g}. "
            f"Use a finite number from 0 to {_LARGEST:g}."
        )
    return values


def _parsed(row_name: str, texts: pl.Series, parse: Callable[[str, object], float]) -> pl.Series:
    firsts = texts.arg_unique()
    meanings = {}
    for row, text in zip(firsts, texts.gather(firsts), strict=True):
        with errors_located_at(f"{row_name.capitalize()} {row}"):
            meanings[text] = parse(texts.name, text)
    return texts.replace_strict(meanings, return_dtype=pl.Float64)


def _paths(column: pl.Series, links: int) -> Ragged:
    advice = (
        f"Use a list of row numbers of links, from 0 to {links - 1}."
        if links
        else "Give links a row for each link."
    )
    if column.is_empty():
        return Ragged.empty(0)
    if isinstance(column.dtype, pl.Array):
        column = column.arr.to_list()
    if not isinstance(column.dtype, pl.List):
        raise InputError(f"The path column holds {column.dtype}. {advice}")
    lengths = ints(column.list.len().fill_null(0).to_numpy())
    if not lengths.all():
        raise InputError(f"The path of flow {lengths.argmin()} names no link. {advice}")
    if lengths.sum() > MAX_HOPS:
        raise InputError(f"The paths have {lengths.sum():,} hops. Use {MAX_HOPS:,} or fewer.")
    named = column.list.explode()
    if not (named.dtype.is_numeric() or named.dtype == pl.Null):
        raise InputError(f"The path column holds {column.dtype}. {advice}")
    rows = named.cast(pl.Float64).to_numpy()
    if (wrong := np.flatnonzero(~((rows >= 0) & (rows < links) & (rows == rows.round())))).size:
        flow = np.searchsorted(np.cumsum(lengths), wrong[0], side="right")
        raise InputError(
            f"The path of flow {flow} holds {named[int(wrong[0])]}, which is no link. {advice}"
        )
    return Ragged.from_lengths(rows, lengths)


def _along(paths: Ragged, latency: Floats) -> Floats:
    if not latency.any():
        return np.zeros(len(paths))
    return sum_by_bin(paths.row_of_value, latency[paths.values], len(paths))
