"""A chart of what the parts of a network cost."""

import altair as alt
import polars as pl

from railsim._base.units import format_dollars, format_watts
from railsim.charts.theme import Axis, bars
from railsim.pricing import Cost

_DOLLARS = Axis("dollars", "Network cost", "dollars")


def bill_chart(cost: Cost) -> alt.Chart:
    parts = cost.table.group_by("where", "part", maintain_order=True).agg(pl.sum("dollars"))
    items = parts.with_columns(item=pl.format("{} {}", "where", "part"))
    title = f"{cost.name}: {format_dollars(cost.dollars)} and {format_watts(cost.watts)}"
    return bars(items, "item", _DOLLARS, color="part", title=title)
