"""How full links are over time."""

import numpy as np
import polars as pl

from railsim._base.checks import true_or_false, whole_number
from railsim._base.columns import sum_by_bin
from railsim._base.errors import InputError
from railsim.engine.playback import Playback, transfers_of
from railsim.engine.transfers import link_bytes_until

_MAX_ROWS = 50_000_000


def link_use(playback: Playback, intervals: int, per_link: bool) -> pl.DataFrame:
    """A table of use over time. A protocol's overhead counts as use, so a bottleneck reads 1."""
    lowered, fabric = playback.lowered, playback.lowered.cluster.fabric
    order = np.argsort(lowered.link)
    used, class_of = lowered.link[order], lowered.class_of[order]
    columns = len(used) if true_or_false("per_link", per_link) else len(lowered.capacity)
    count = whole_number("intervals", intervals, most=100_000)
    if count * columns > _MAX_ROWS:
        raise InputError(
            f"intervals={count} over {columns:,} links is more than {_MAX_ROWS:,} figures. "
            f"Use {_MAX_ROWS // columns} or fewer."
        )
    edges = np.linspace(0.0, playback.time, count + 1)
    _, transfers = transfers_of(lowered, playback.tasks, playback.protocols, every_link=True)
    carried = link_bytes_until(transfers, edges, tolerance=lowered.tolerance)
    full = np.diff(carried, axis=0) / (lowered.capacity * (edges[1] or 1.0))
    if per_link:
        share = lowered.share[order] * lowered.capacity[class_of]
        shares = full[:, class_of] * share / fabric.bandwidth[used]
        values = {"link": np.tile(used, count), "utilization": shares.ravel()}
        return _over_time(edges.tolist(), len(used)).with_columns(**values)
    kind = fabric.kind[lowered.example]
    kinds = np.unique(kind[lowered.is_real])
    offered = sum_by_bin(fabric.kind, fabric.bandwidth, len(fabric.kind_names))[kinds]
    members = sum_by_bin(lowered.class_of, lowered.share, len(kind)) * lowered.capacity
    of_kind = (kind[:, None] == kinds) & lowered.is_real[:, None]
    return _over_time(edges.tolist(), len(kinds)).with_columns(
        kind=pl.Series(fabric.kind_names).gather(np.tile(kinds, count)),
        mean=(full * members @ of_kind / offered).ravel(),
        peak=(full[:, :, None] * of_kind).max(axis=1, initial=0.0).ravel(),
    )


def _over_time(edges: list[float], repeats: int) -> pl.DataFrame:
    return pl.DataFrame(
        {"start": np.repeat(edges[:-1], repeats), "end": np.repeat(edges[1:], repeats)}
    )
