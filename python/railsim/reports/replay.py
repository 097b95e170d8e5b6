"""A trace beside its runs on some networks, as tables and as a report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from railsim._base.files import FilePath
from railsim._base.notes import merge_notes
from railsim._base.text import made_unique
from railsim._base.units import format_size, format_time
from railsim.charts.replay import communication_chart, steps_chart
from railsim.charts.runs import ops_chart
from railsim.reports.blocks import Heading, ReportBlock
from railsim.reports.page import write_page
from railsim.traces.trace import Trace
from railsim.workloads import Run

_TIMES = ("recorded_step", "predicted_step", "recorded", "time", "hidden", "exposed")
FORMATS: dict[str, Callable[[Any], str]] = {
    "difference": "{:+.1%}".format,
    "bytes": format_size,
    # A sum of many times has rounding errors far below a nanosecond, which should show as 0.
    **dict.fromkeys(_TIMES, lambda seconds: format_time(round(seconds, 9))),
}


@dataclass(frozen=True, eq=False)
class ReplayReport:
    """A trace, and one run of it on each network."""

    trace: Trace
    runs: Sequence[Run]

    @cached_property
    def names(self) -> list[str]:
        return made_unique(run.cluster.name for run in self.runs)

    @property
    def title(self) -> str:
        trace = self.trace
        domain = self.runs[0].cluster.domain.name
        steps = "one step" if trace.steps == 1 else f"the mean of {trace.steps:,} steps"
        return f"{trace.name} on {trace.n_gpus:,} GPUs of {domain}: {steps}"

    @cached_property
    def caveat(self) -> str:
        """Why the runs cannot compare the networks. It is empty if they can."""
        kinds = self.kinds.filter(network=self.names[0])
        if kinds.is_empty():
            return "The trace has no communication between GPUs, so no network changes its step."
        unsized = kinds.filter(pl.col("bytes").is_null())
        sized = kinds.drop_nulls("bytes")
        sized_time = sized.select(pl.max_horizontal("recorded", "time").sum()).item()
        if unsized["time"].sum() <= sized_time:
            return ""
        how_much = "most" if sized_time else "any"
        return (
            f"This trace cannot compare networks: it has no sizes for {how_much} of its "
            f"communication ({', '.join(unsized['kind'])}). Describe the job to railsim plan "
            "instead, or try recording it with record_shapes=True and without CUDA graphs."
        )

    @property
    def notes(self) -> tuple[str, ...]:
        where = f" on {self.trace.gpu}" if self.trace.gpu else ""
        compute = f"Compute keeps its recorded time{where}, whichever GPU the cluster has."
        return merge_notes([compute], *(run.notes for run in self.runs))

    @cached_property
    def steps(self) -> pl.DataFrame:
        """The step time on each network. The `difference` is null if there is a `caveat`."""
        difference = pl.col("predicted_step") / pl.col("recorded_step") - 1
        predicted = [run.time / self.trace.steps for run in self.runs]
        return (
            pl.DataFrame({"network": self.names})
            .with_columns(
                recorded_step=pl.lit(self.trace.step_time, pl.Float64),
                predicted_step=pl.Series(predicted),
            )
            .with_columns(difference=pl.lit(None, pl.Float64) if self.caveat else difference)
        )

    @cached_property
    def kinds(self) -> pl.DataFrame:
        """The time of each kind of collective on each network."""
        return pl.concat(
            self.trace.communication(run).select(pl.lit(name).alias("network"), pl.all())
            for name, run in zip(self.names, self.runs, strict=True)
        )

    def write(self, path: FilePath) -> Path:
        blocks: list[ReportBlock] = [self.caveat or steps_chart(self.steps), _readable(self.steps)]
        if self.kinds.height:
            blocks += [
                Heading("Communication of one GPU in one step"),
                communication_chart(self.kinds),
                _readable(self.kinds),
                "Time is hidden while the GPU computes, and exposed otherwise. Recorded times "
                "include waiting for ranks that were not traced.",
            ]
        blocks += [Heading("When each op ran"), ops_chart(self.runs[0].ops, f"On {self.names[0]}")]
        return write_page(path, self.title, [*blocks, Heading("Notes"), *self.notes])


def _readable(table: pl.DataFrame) -> pl.DataFrame:
    """Writes the figures of a table as text, each in its unit."""
    written = [
        pl.col(column).map_elements(FORMATS[column], return_dtype=pl.String)
        for column in table.columns
        if column in FORMATS
    ]
    return table.with_columns(written).rename(lambda column: column.replace("_", " "))
