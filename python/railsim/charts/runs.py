"""Charts of a run: when its ops ran, and how full its links were."""

import altair as alt
import polars as pl

from railsim.charts.theme import Axis, colors, finish, inline, lines

_MAX_ROWS = 40
# Gaps shorter than this share of the run would not show.
_SMALLEST_VISIBLE_GAP = 1 / 1400


def ops_chart(ops: pl.DataFrame, title: str) -> alt.Chart:
    """Draws a row for each workload, tag and kind, filled wherever one of its ops is under way."""
    workload = ["workload"] if ops["workload"].n_unique() > 1 else []
    label = pl.concat_str(
        *workload, pl.col("tag").replace("", None), "kind", separator=": ", ignore_nulls=True
    )
    ops = ops.with_columns(row=label)
    rows = ops["row"].unique(maintain_order=True).to_list()
    # Ops that follow each other with no visible gap are drawn as one bar.
    run_time = ops.select(pl.col("finish").max()).fill_null(0).item()
    gap = pl.col("start") - pl.col("finish").cum_max().shift()
    starts_a_bar = (gap > _SMALLEST_VISIBLE_GAP * run_time).fill_null(True)
    spans = (
        ops.filter(pl.col("row").is_in(rows[:_MAX_ROWS]))
        .sort("start", maintain_order=True)
        .with_columns(span=starts_a_bar.cum_sum().over("row"))
        .group_by("row", "kind", "span", maintain_order=True)
        .agg(pl.col("start").min(), pl.col("finish").max(), ops=pl.len())
    )
    start = Axis("start", "Time", "seconds")
    finished = Axis("finish", "Until", "seconds")
    color = colors(spans, "kind")
    chart: alt.Chart = (
        alt.Chart(inline(spans), width=680, height=alt.Step(22))
        .mark_bar(minBandSize=1, strokeWidth=0.5)
        .encode(
            x=start.x(),
            x2="finish:Q",
            y=alt.Y("row:N", title=None, sort=rows[:_MAX_ROWS]),
            color=color,
            # An outline keeps an op in view that is too short to fill a pixel.
            stroke=alt.Stroke("kind:N", scale=color["scale"], legend=None),
            tooltip=["row:N", "ops:Q", start.tooltip(), finished.tooltip()],
        )
    )
    if len(rows) > _MAX_ROWS:
        return finish(chart, title, f"The first {_MAX_ROWS} of {len(rows):,} rows are shown.")
    return finish(chart, title)


def link_use_chart(use: pl.DataFrame, title: str) -> alt.Chart:
    """Charts the share of the bandwidth in use over time, for each kind of link."""
    # A further point at the end of the run gives the last step of each line its width.
    closing = use.filter(pl.col("end") == pl.col("end").max()).with_columns(start="end")
    shares = (
        pl.concat([use, closing])
        .rename({"peak": "fullest link", "mean": "all links"})
        .unpivot(["fullest link", "all links"], index=["start", "kind"], variable_name="over")
    )
    time = Axis("start", "Time", "seconds")
    share = Axis("value", "Bandwidth in use", "share")
    chart = lines(shares, time, share, color="kind", dash="over", points=False)
    stepped: alt.Chart = chart.mark_line(interpolate="step-after")
    return finish(stepped, title, "Link use, by kind of link")
