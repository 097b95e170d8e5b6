"""Charts of a trace that is replayed on several networks."""

import altair as alt
import polars as pl

from railsim._base.units import format_time
from railsim.charts.theme import Axis, bars, finish


def steps_chart(steps: pl.DataFrame) -> alt.Chart:
    """Charts the step time on each network, beside the recorded time if there is one."""
    best = steps.sort("predicted_step", maintain_order=True).row(0, named=True)
    title = f"A step takes {format_time(best['predicted_step'])} on {best['network']}"
    table = steps.select("network", time="predicted_step")
    if (recorded := best["recorded_step"]) is not None:
        title += f", and took {format_time(recorded)} as recorded"
        table = pl.concat([table, pl.DataFrame({"network": ["recorded"], "time": [recorded]})])
    return bars(
        table, "network", Axis("time", "Step time", "seconds"), color="network", title=title
    )


def communication_chart(kinds: pl.DataFrame) -> alt.Chart:
    """Charts how much of each kind of collective is exposed, and how much compute hides."""
    worst = kinds.sort("exposed", descending=True, maintain_order=True).row(0, named=True)
    table = (
        kinds.sort("kind", maintain_order=True)
        .with_columns(row=pl.format("{} on {}", "kind", "network"))
        .unpivot(["exposed", "hidden"], index="row", variable_name="part")
    )
    chart = bars(table, "row", Axis("value", "Time in a step", "seconds"), color="part")
    exposed = format_time(round(worst["exposed"], 9))
    return finish(chart, f"{worst['kind']} is the most exposed: {exposed} on {worst['network']}")
