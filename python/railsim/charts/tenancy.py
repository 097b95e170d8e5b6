"""A chart of how a shared cluster's GPUs are used over time."""

import altair as alt
import polars as pl

from railsim.charts.theme import BLUE, ORANGE, RED, Axis, finish
from railsim.tenancy import Tenancy

_SECONDS_IN = {"hours": 3600, "days": 86_400}
_SHADES = {"working": BLUE, "slowed": ORANGE, "stranded": RED, "idle": "#E4E4E4"}


def timeline_chart(tenancy: Tenancy) -> alt.Chart:
    unit = "days" if tenancy.time > 2 * _SECONDS_IN["days"] else "hours"
    uses = tenancy.timeline.with_columns(pl.col("time") / _SECONDS_IN[unit]).unpivot(
        index="time", variable_name="use", value_name="gpus"
    )
    order = pl.col("use").replace_strict([*_SHADES], range(len(_SHADES)))
    time = Axis("time", f"Time ({unit})")
    gpus = Axis("gpus", "GPUs", "count")
    areas: alt.Chart = (
        alt.Chart(uses.with_columns(order=order))
        .mark_area()
        .encode(
            x=time.x(scale=alt.Scale(nice=False, zero=False)),
            y=gpus.y(scale=alt.Scale(nice=False)),
            color=alt.Color("use:N", title=None).scale(
                domain=[*_SHADES], range=[*_SHADES.values()]
            ),
            order="order:Q",
            tooltip=["use:N", time.tooltip(), gpus.tooltip()],
        )
    )
    return finish(
        areas,
        f"{tenancy.cluster.name}: {tenancy.efficiency:.1%} of the GPU time claimed is work",
        "Slowed time is lost to the network. Stranded GPUs are free but unusable by the next job.",
    )
