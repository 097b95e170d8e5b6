"""A chart of clusters side by side."""

import altair as alt
import polars as pl

from railsim._base.text import made_unique
from railsim.charts.theme import Axis, bars, finish

_AXES = [
    Axis("dollars", "Network cost", "dollars"),
    Axis("watts", "Network power", "watts"),
    Axis("all_reduce", "All-reduce time", "seconds"),
    Axis("all_to_all", "All-to-all time", "seconds"),
    Axis("step_time", "Training step time", "seconds"),
    Axis("goodput", "Goodput", "share"),
]


def comparison_chart(
    table: pl.DataFrame, title: str, subtitle: str | None = None
) -> alt.VConcatChart:
    """Draws a small panel for each figure in the table that `compare` returns."""
    named = table.with_columns(name=pl.Series(made_unique(table["name"])))
    panels = [
        bars(named, "name", axis, color="name").properties(width=260, height=alt.Step(20))
        for axis in _AXES
        if axis.column in table.columns and not table[axis.column].is_null().all()
    ]
    rows = [
        alt.HConcatChart(hconcat=panels[first : first + 2]) for first in range(0, len(panels), 2)
    ]
    return finish(alt.VConcatChart(vconcat=rows), title, subtitle)
