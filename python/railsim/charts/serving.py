"""Charts of the latencies of requests, and of the trade between throughput and speed."""

import altair as alt
import numpy as np
import polars as pl

from railsim._base.divisors import ceil_div
from railsim.charts.theme import BLUE, ORANGE, Axis, color_scale, finish, inline

_MAX_INTERVALS = 60
_REQUESTS_PER_INTERVAL = 20
_STATISTICS = {"median": 0.5, "99th percentile": 0.99}
_LATENCIES = {"ttft": "First token (ms)", "tpot": "Each further token (ms)"}
_PER_USER = Axis("tokens_per_user", "Tokens a second for each user")
_PER_GPU = Axis("tokens_per_gpu", "Tokens a second for each GPU", "count")
_ONE_POOL = "one pool"
_SEPARATE_PREFILL = "separate prefill pool"
_POOLS = [_ONE_POOL, _SEPARATE_PREFILL]


def latencies_chart(requests: pl.DataFrame, title: str) -> alt.FacetChart:
    """Charts latencies against the time of arrival, or of finishing if all arrived at once."""
    clock = "arrival" if np.ptp(requests["arrival"].to_numpy()) else "finish"
    intervals = min(_MAX_INTERVALS, ceil_div(requests.height, _REQUESTS_PER_INTERVAL))
    interval = (pl.col(clock).rank("ordinal").cast(pl.Int64) - 1) * intervals // pl.len()
    groups = requests.group_by(interval=interval)
    table = pl.concat(
        groups.agg(moment=pl.mean(clock), ms=pl.col(latency).quantile(share) * 1e3)
        .with_columns(latency=pl.lit(label), statistic=pl.lit(statistic))
        .sort("interval")
        for latency, label in _LATENCIES.items()
        for statistic, share in _STATISTICS.items()
    )
    moment = Axis("moment", f"{clock.capitalize()} (s)")
    ms = Axis("ms", "Milliseconds", "count")
    colors = alt.Scale(domain=[*_STATISTICS], range=[BLUE, ORANGE])
    lines = (
        alt.Chart(inline(table.drop_nulls()), width=300, height=220)
        .mark_line(point=intervals == 1)
        .encode(
            x=moment.x(),
            y=ms.y(),
            color=alt.Color("statistic:N", title=None, scale=colors),
            tooltip=["statistic:N", moment.tooltip(), ms.tooltip()],
        )
    )
    panels = lines.facet(alt.Facet("latency:N", title=None, sort=[*_LATENCIES.values()]))
    scaled: alt.FacetChart = panels.resolve_scale(y="independent")
    return finish(scaled, title, "Each panel has its own scale.")


def frontier_chart(deployments: pl.DataFrame) -> alt.LayerChart:
    """Charts each deployment's throughput against its speed for each user."""
    has_prefill_pool = pl.col("prefill_replicas").is_not_null()
    table = deployments.select(
        "deployment",
        "concurrency",
        "pareto",
        _PER_USER.column,
        _PER_GPU.column,
        pools=pl.when(has_prefill_pool)
        .then(pl.lit(_SEPARATE_PREFILL))
        .otherwise(pl.lit(_ONE_POOL)),
    )
    base = alt.Chart(inline(table)).encode(x=_PER_USER.x(), y=_PER_GPU.y())
    front = base.transform_filter("datum.pareto").mark_line(color="#999999")
    points = base.mark_point(opacity=0.9, size=60).encode(
        color=alt.Color("pools:N", title=None, scale=color_scale(_POOLS)),
        shape=alt.Shape("pools:N", title=None, scale=alt.Scale(domain=_POOLS)),
        tooltip=["deployment:N", "concurrency:Q", _PER_USER.tooltip(), _PER_GPU.tooltip()],
    )
    return finish(
        alt.LayerChart(layer=[front, points]),
        f"The most tokens within the limits: {table['deployment'][0]}",
        "Each deployment is shown at its highest load. The Pareto front also has lighter loads.",
    )
