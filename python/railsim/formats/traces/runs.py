"""Writes simulated runs as Perfetto traces."""

from collections.abc import Callable, Mapping
from pathlib import Path

import polars as pl

from railsim._base.files import FilePath
from railsim.formats.traces.perfetto import write_trace
from railsim.workloads import Run

_LINK_USE_INTERVALS = 100


def write_ops(path: FilePath, runs: Mapping[str, Run]) -> Path:
    """Writes a span for each op, on a track for each run, workload and tag.

    The keys of `runs` go before the names of the tracks. A single run may have an empty key.
    """

    def of_all_runs(table_of: Callable[[Run], pl.DataFrame]) -> pl.DataFrame:
        return pl.concat(
            table_of(run).with_columns(track=(f"{name}: " if name else "") + pl.col("track"))
            for name, run in runs.items()
        )

    return write_trace(path, of_all_runs(_op_spans), of_all_runs(_link_use_counters))


def _op_spans(run: Run) -> pl.DataFrame:
    label = pl.when(pl.col("tag") == "").then("kind").otherwise("tag")
    return run.ops.with_columns(
        track=pl.format("{}: {}", "workload", label),
        name=pl.when(pl.col("kind") == "compute")
        .then("kind")
        .otherwise(pl.format("{} of {}", "kind", _bytes_label("size"))),
        end="finish",
    )


def write_transfers(path: FilePath, run: Run, title: str) -> Path:
    """Writes a span for each kind of flow, on a track for each pattern."""
    track = pl.format("{}: part {}", pl.lit(title), "pattern")
    spans = run.transfer_spans().with_columns(track=track, name=_bytes_label("bytes"))
    return write_trace(path, spans, _link_use_counters(run))


def _bytes_label(column: str) -> pl.Expr:
    return pl.format("{} bytes", pl.col(column).round().cast(pl.Int128))


def _link_use_counters(run: Run) -> pl.DataFrame:
    """Returns the utilization over time of the busiest link of each kind."""
    return run.link_use(intervals=_LINK_USE_INTERVALS).select(
        track=pl.format("use of the fullest {} link", "kind"), time="start", value="peak"
    )
