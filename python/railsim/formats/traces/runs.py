"""A run as a Perfetto trace."""

from collections.abc import Callable, Mapping
from pathlib import Path

import polars as pl

from railsim._base.files import FilePath
from railsim.formats.traces.perfetto import write_trace
from railsim.workloads import Run

_INTERVALS = 100


def write_ops(path: FilePath, runs: Mapping[str, Run]) -> Path:
    """A span for each op, on a track for each run, workload and tag. A lone run needs no name."""

    def together(table_of: Callable[[Run], pl.DataFrame]) -> pl.DataFrame:
        return pl.concat(
            table_of(run).with_columns(track=(f"{name}: " if name else "") + pl.col("track"))
            for name, run in runs.items()
        )

    return write_trace(path, together(_spans), together(_counters))


def _spans(run: Run) -> pl.DataFrame:
    label = pl.when(pl.col("tag") == "").then("kind").otherwise("tag")
    return run.ops.with_columns(
        track=pl.format("{}: {}", "workload", label),
        name=pl.when(pl.col("kind") == "compute")
        .then("kind")
        .otherwise(pl.format("{} of {}", "kind", _in_bytes("size"))),
        end="finish",
    )


def write_transfers(path: FilePath, run: Run, title: str) -> Path:
    """A span for each kind of flow, on a track for each pattern."""
    track = pl.format("{}: part {}", pl.lit(title), "pattern")
    spans = run.transfer_spans().with_columns(track=track, name=_in_bytes("bytes"))
    return write_trace(path, spans, _counters(run))


def _in_bytes(column: str) -> pl.Expr:
    return pl.format("{} bytes", pl.col(column).round().cast(pl.Int128))


def _counters(run: Run) -> pl.DataFrame:
    """The use of the fullest link of each kind."""
    return run.link_use(intervals=_INTERVALS).select(
        track=pl.format("use of the fullest {} link", "kind"), time="start", value="peak"
    )
