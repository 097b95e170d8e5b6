"""Tabulates the utilization of links over time."""

import numpy as np
import polars as pl

from railsim._base.checks import true_or_false, whole_number
from railsim._base.columns import sum_by_bin
from railsim._base.errors import InputError
from railsim.engine.playback import Playback, transfers_of
from railsim.engine.transfers import link_bytes_until

_MAX_ROWS = 50_000_000


def link_use(playback: Playback, intervals: int, per_link: bool) -> pl.DataFrame:
    """Returns the table of `Run.link_use`. Overhead counts as use, so a bottleneck reads 1."""
    lowered = playback.lowered
    fabric = lowered.cluster.fabric
    n_links = len(lowered.link) if true_or_false("per_link", per_link) else len(lowered.capacity)
    intervals = whole_number("intervals", intervals, most=100_000)
    if intervals * n_links > _MAX_ROWS:
        raise InputError(
            f"intervals={intervals} over {n_links:,} links gives more than {_MAX_ROWS:,} values. "
            f"Use {_MAX_ROWS // n_links} or fewer."
        )
    edges = np.linspace(0.0, playback.time, intervals + 1)
    _, transfers = transfers_of(lowered, playback.tasks, playback.protocols, every_link=True)
    carried = link_bytes_until(transfers, edges, tolerance=lowered.tolerance)
    interval_length = edges[1] or 1.0
    use_by_class = np.diff(carried, axis=0) / (lowered.capacity * interval_length)
    if per_link:
        order = np.argsort(lowered.link)
        link, class_of = lowered.link[order], lowered.class_of[order]
        rate_when_full = lowered.share[order] * lowered.capacity[class_of]
        utilization = use_by_class[:, class_of] * rate_when_full / fabric.bandwidth[link]
        values = {"link": np.tile(link, intervals), "utilization": utilization.ravel()}
        return _interval_rows(edges.tolist(), len(link)).with_columns(**values)
    kind_of_class = fabric.kind[lowered.example]
    kinds = np.unique(kind_of_class[lowered.has_links])
    kind_bandwidth = sum_by_bin(fabric.kind, fabric.bandwidth, len(fabric.kind_names))[kinds]
    class_members = sum_by_bin(lowered.class_of, lowered.share, len(kind_of_class))
    class_bandwidth = class_members * lowered.capacity
    is_of_kind = (kind_of_class[:, None] == kinds) & lowered.has_links[:, None]
    return _interval_rows(edges.tolist(), len(kinds)).with_columns(
        kind=pl.Series(fabric.kind_names).gather(np.tile(kinds, intervals)),
        mean=(use_by_class * class_bandwidth @ is_of_kind / kind_bandwidth).ravel(),
        peak=(use_by_class[:, :, None] * is_of_kind).max(axis=1, initial=0.0).ravel(),
    )


def _interval_rows(edges: list[float], repeats: int) -> pl.DataFrame:
    """Returns the `start` and `end` of each interval, `repeats` times each."""
    return pl.DataFrame(
        {"start": np.repeat(edges[:-1], repeats), "end": np.repeat(edges[1:], repeats)}
    )
