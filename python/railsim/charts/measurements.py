"""Charts of measured collectives beside their predictions."""

import textwrap
from typing import TYPE_CHECKING

import altair as alt
import polars as pl

from railsim.charts import theme
from railsim.charts.theme import Axis

if TYPE_CHECKING:
    from railsim.diagnosis.explanation import Explanation
    from railsim.diagnosis.verdict import Diagnosis

_SIZE = Axis("size", "Size", "bytes", log=True)
_BUSBW = Axis("busbw", "Bus bandwidth", "bandwidth")
_MAX_MATRIX_PIXELS = 720
_MAX_BARS = 30
_RATES = {"busbw": "measured", "predicted_busbw": "predicted", "bound_busbw": "bound"}


def explanation_chart(explanation: "Explanation") -> theme.AnyChart:
    notes = textwrap.wrap(" ".join(explanation.notes), 95)
    if explanation.is_fleet:
        panels = _matrices(explanation) or [_runs_by_rate(explanation)]
    else:
        panels = [panel for run in explanation.runs for panel in _panels_of_run(run)]
    chart: theme.AnyChart = alt.vconcat(*panels).resolve_scale(color="independent")
    return theme.finish(chart, explanation.headline, notes)


def _matrices(explanation: "Explanation") -> list[theme.AnyChart]:
    """Draws the bandwidth of every pair of hosts, in a matrix for each operation.

    Hosts of the same group are next to each other.
    """
    pairs = explanation.pairs
    order = explanation.hosts["host"].to_list()
    both_ways = pl.concat(
        [pairs, pairs.rename({"host": "peer", "peer": "host"})], how="diagonal"
    ).with_columns(rate=pl.col("busbw") / 1e9)
    side = min(18 * len(order), _MAX_MATRIX_PIXELS)
    hosts = alt.Scale(domain=order)
    labels = alt.Axis(labelOverlap=True, ticks=False)
    panels: list[theme.AnyChart] = []
    for (op,), op_pairs in both_ways.group_by("op", maintain_order=True):
        cells = alt.Chart(theme.inline(op_pairs), width=side, height=side).encode(
            x=alt.X("peer:N", title=None, scale=hosts, axis=labels),
            y=alt.Y("host:N", title=None, scale=hosts, axis=labels),
            tooltip=["host:N", "peer:N", _BUSBW.tooltip(), "failed:N"],
        )
        shades = alt.Color("rate:Q", title="Bus bandwidth (GB/s)", scale=alt.Scale(zero=True))
        rates = cells.transform_filter("datum.rate != null").mark_rect().encode(color=shades)
        failures = cells.transform_filter("datum.failed").mark_text(text="×", color=theme.RED)
        subtitle = "A cross is a run that failed" if op_pairs["failed"].any() else ""
        panels.append(
            alt.layer(rates, failures, title=alt.Title(op, subtitle=subtitle, fontSize=12))
        )
    return panels


def _runs_by_rate(explanation: "Explanation") -> theme.AnyChart:
    """Draws the runs that fall furthest short of their predictions, for logs that have no pairs."""
    runs = explanation.verdicts.select(
        "status",
        label=pl.format("{} (run {})", "file", "run"),
        share=(pl.col("busbw") / pl.col("predicted_busbw")).fill_null(0),
    )
    worst = runs.sort("share", maintain_order=True).head(_MAX_BARS)
    return theme.bars(
        worst, "label", Axis("share", "Share of the predicted bandwidth", "share"), color="status"
    )


def _panels_of_run(run: "Diagnosis") -> list[theme.AnyChart]:
    heading = alt.Title(run.title, subtitle=textwrap.wrap(run.verdict, 95), fontSize=12)
    if run.table.is_empty():
        return [alt.Chart(run.table, title=heading, height=1).mark_point()]
    rates = run.table.select("size", *_RATES).rename(_RATES).unpivot(index="size")
    curves = theme.lines(
        rates, _SIZE, Axis("value", "Bus bandwidth", "bandwidth"), color="variable"
    )
    panel = curves.properties(title=heading)
    return [panel] if run.causes.is_empty() else [panel, _causes(run)]


def _causes(run: "Diagnosis") -> theme.AnyChart:
    table = run.causes.with_columns(
        verdict=pl.col("fits").replace_strict({True: "fits", False: "does not fit"})
    )
    least = Axis("least_busbw", "Bus bandwidth under each cause", "bandwidth", log=True)
    most = Axis("most_busbw", "At most", "bandwidth")
    shades = alt.Scale(domain=["fits", "does not fit"], range=[theme.RED, theme.GREY])
    spans = (
        alt.Chart(table, width=theme.WIDTH, height=alt.Step(20))
        .mark_rule(strokeWidth=9, strokeCap="round")
        .encode(
            x=least.x(),
            x2="most_busbw:Q",
            y=alt.Y("cause:N", title=None, sort=table["cause"].to_list()),
            color=alt.Color("verdict:N", title=None, scale=shades),
            tooltip=["cause:N", least.tooltip(), most.tooltip(), "check:N", "evidence:N"],
        )
    )
    return alt.layer(spans, theme.rule(x=run.busbw, label="measured"))
