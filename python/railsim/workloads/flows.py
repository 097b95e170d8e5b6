"""Runs the engine on a user's table of links and table of flows, with no cluster."""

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
from railsim.engine.transfers import Transfers, play_transfers
from railsim.hardware.technology import Technology, technology_of

MAX_HOPS = 200_000_000
_MAX_FIGURE = 1e50


def simulate_flows(
    links: pl.DataFrame,
    flows: pl.DataFrame,
    *,
    tolerance: float = 0.0,
    technology: TechnologyName | None = None,
) -> pl.DataFrame:
    """Plays flows that share links max-min fairly, on the bare engine with no cluster around it.

    A flow finishes when its last byte has arrived, which is the latency of its path after that byte
    was sent. Any figure may be a number, or a string with a unit such as "10GB/s".

    Args:
        links: A table with a row for each link. `bandwidth` is in bytes per second, in one
            direction. The optional `latency` is in seconds.
        flows: A table with a row for each flow. `size` is in bytes, and `path` is a list of row
            numbers of `links`. The optional `start` is in seconds.
        tolerance: The relative error allowed in the last finish, such as 0.01, which speeds up a
            run of many flows. Most other flows are then as close, but a few can be far off. The
            default of 0 is exact.
        technology: By default flows are fluid. With a technology they are streams of its packets,
            which have headers and are stored and forwarded at each switch. A path must then list
            its links in order from the sender. "infiniband" and "roce" are lossless, so a congested
            link also pauses the links before it. "ultra_ethernet" has no pauses.

    Returns:
        The table `flows` with one more column, `finish`, in seconds.

    Raises:
        InputError: If a figure is missing or negative, or a path is empty, names a link that does
            not exist, or crosses a link with no bandwidth.

    Example:
        The second flow is held to 4 GB/s by link 1. The first gets the other 6 GB/s of link 0 for
        one second, and then all of link 0.

        >>> import polars as pl
        >>> links = pl.DataFrame({"bandwidth": ["10GB/s", "4GB/s"]})
        >>> flows = pl.DataFrame({"size": ["12GB", "4GB"], "path": [[0], [0, 1]]})
        >>> rs.simulate_flows(links, flows)["finish"].round(3).to_list()
        [1.6, 1.0]
    """
    packets = None if technology is None else technology_of(technology)
    links = table_with_columns("links", links, "bandwidth")
    flows = table_with_columns("flows", flows, "size", "path")
    paths = _checked_paths(flows["path"], links.height)
    latency = _numeric_column("link", links, "latency", parse_time)
    transfers = Transfers(
        capacity=_numeric_column("link", links, "bandwidth", parse_bandwidth),
        size=_numeric_column("flow", flows, "size", parse_size),
        latency=_sum_along(paths, latency),
        start=_numeric_column("flow", flows, "start", parse_time),
        links=paths,
        coefficient=np.ones(len(paths.values)),
        after_sent=Ragged.empty(flows.height),
        after_arrived=Ragged.empty(flows.height),
        task=np.zeros(flows.height, np.int64),
    )
    if packets:
        transfers = _with_packets(transfers, packets)
    finish = play_transfers(transfers, tolerance=tolerance).arrived
    return flows.with_columns(pl.Series("finish", finish))


def _with_packets(transfers: Transfers, technology: Technology) -> Transfers:
    """Adds the technology's headers, its store-and-forward delay, and any pauses."""
    paths = transfers.links
    capacity = transfers.capacity
    size = transfers.size + technology.header * np.ceil(transfers.size / technology.payload)
    # Sharing accounts for the slowest link. One whole packet also has to cross each other link.
    per_byte = np.divide(1.0, capacity, out=np.zeros_like(capacity), where=capacity > 0)
    on_slowest_link = np.maximum.reduceat(per_byte[paths.values], paths.offsets[:-1])
    on_other_links = np.maximum(_sum_along(paths, per_byte) - on_slowest_link, 0)
    store_and_forward = np.minimum(size, technology.packet) * on_other_links
    transfers = replace(transfers, size=size, latency=transfers.latency + store_and_forward)
    if technology.pause_buffer is None:
        return transfers
    flow = np.arange(len(size))
    ones = np.ones(len(size))
    lossless = Lossless(
        buffer=technology.pause_buffer,
        capacity=capacity,
        streams=Streams(kind=flow, weight=ones, part=ones, paths=paths),
        kind=flow,
        efficiency=ones,
        in_flight=np.full(len(size), np.inf),
    )
    return replace(transfers, lossless=lossless)


def _numeric_column(
    row_name: str, table: pl.DataFrame, name: str, parse: Callable[[str, object], float]
) -> Floats:
    """Checks a column and returns it as numbers. A missing column counts as zeros."""
    if name not in table.columns or table.is_empty():
        return np.zeros(table.height)
    column = table[name]
    if column.has_nulls():
        row = column.is_null().arg_max()
        raise InputError(f"The {name} of {row_name} {row} is null. Give it a number.")
    if column.dtype == pl.Duration and parse is parse_time:
        column = column.dt.total_nanoseconds() / 1e9
    elif column.dtype in (pl.String, pl.Categorical, pl.Enum):
        column = _parse_strings(row_name, column.cast(pl.String), parse)
    elif not column.dtype.is_numeric():
        raise InputError(
            f"The {name} column holds {column.dtype}. Use numbers, or strings with units."
        )
    values = floats(column.cast(pl.Float64).to_numpy())
    if (wrong := np.flatnonzero(~((values >= 0) & (values <= _MAX_FIGURE)))).size:
        raise InputError(
            f"The {name} of {row_name} {wrong[0]} is {values[wrong[0]]:g}. "
            f"Use a finite number from 0 to {_MAX_FIGURE:g}."
        )
    return values


def _parse_strings(
    row_name: str, texts: pl.Series, parse: Callable[[str, object], float]
) -> pl.Series:
    """Parses each distinct string once. An error names the first row that has the string."""
    first_rows = texts.arg_unique()
    meanings = {}
    for row, text in zip(first_rows, texts.gather(first_rows), strict=True):
        with errors_located_at(f"{row_name.capitalize()} {row}"):
            meanings[text] = parse(texts.name, text)
    return texts.replace_strict(meanings, return_dtype=pl.Float64)


def _checked_paths(column: pl.Series, links: int) -> Ragged:
    """Checks the `path` column against the number of links, and returns each flow's links."""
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
            f"The path of flow {flow} holds {named[int(wrong[0])]}, which is not a link. {advice}"
        )
    return Ragged.from_lengths(rows, lengths)


def _sum_along(paths: Ragged, by_link: Floats) -> Floats:
    """Adds up a figure of the links along each path."""
    if not by_link.any():
        return np.zeros(len(paths))
    return sum_by_bin(paths.row_of_value, by_link[paths.values], len(paths))
