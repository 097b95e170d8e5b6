"""The charts of the report on the papers: one for each headline, and some that give details."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import altair as alt
import polars as pl

from railsim._base.units import format_size
from railsim.charts.theme import (
    BLACK,
    BLUE,
    GREY,
    ORANGE,
    WIDTH,
    AnyChart,
    Axis,
    bars,
    colors,
    finish,
    lines,
    rule,
)
from railsim.papers.failures import FAILED_SHARE, STUDY_GPUS
from railsim.papers.ledger.headlines import Headline, HeadlineTopic, claimed, percent_range
from railsim.papers.savings import RADIX
from railsim.papers.training import MOE_SERVERS

_SIZE = Axis("size", "Size", "bytes", log=True)
_SLOWDOWNS = {"all_reduce": "All-reduce", "all_to_all": "All-to-all", "step": "Training step"}
_LOSSES = ["checkpointing", "redone", "restarting", "slowed", "waiting"]
_KINDS_OF_GLOO = {"gloo": "Gloo between vendors only", "torch_gloo": "Gloo over all ranks"}
_BAND_COLOR = "#E4E4E4"


def headline_chart(headline: Headline) -> AnyChart:
    return _HEADLINE_CHARTS[headline.topic](headline)


def detail_charts(tables: Mapping[str, pl.DataFrame]) -> Iterator[AnyChart]:
    """Charts those of a paper's tables that no headline's chart shows in full."""
    return (_DETAIL_CHARTS[name](table) for name, table in tables.items() if name in _DETAIL_CHARTS)


def _claimed_band(lowest_id: str, highest_id: str, *, is_upright: bool) -> alt.Chart:
    """Shades the range that a paper claims, behind the other marks of a chart."""
    lowest = alt.datum(claimed(lowest_id))
    highest = alt.datum(claimed(highest_id))
    one_row = alt.Chart(pl.DataFrame({"label": ["claimed"]}))
    band: alt.Chart = one_row.mark_rect(color=_BAND_COLOR)
    return band.encode(x=lowest, x2=highest) if is_upright else band.encode(y=lowest, y2=highest)


def _savings(quantity: str, headline: Headline) -> AnyChart:
    table = headline.table.with_columns(domains=pl.format("domains of {} GPUs", "domain_size"))
    gpus = Axis("gpus", "GPUs", "count", log=True)
    saved = Axis("saved", f"Share of the network's {quantity} saved", "share")
    band = _claimed_band(f"{quantity}-least", f"{quantity}-most", is_upright=False)
    chart = alt.LayerChart(layer=[band, rule(y=0), lines(table, gpus, saved, color="domains")])
    subtitle = (
        f"Against rail-optimized, on {RADIX}-port switches. The grey band is the paper's claim."
    )
    return finish(chart.properties(height=240), headline.chart_title, subtitle)


def _moe(headline: Headline) -> AnyChart:
    cases = headline.table.sort("forwarding", maintain_order=True).with_columns(
        case=pl.format("{}, {}", "domain", "forwarding")
    )
    table = cases.rename({"step": "whole step"}).unpivot(["all-to-all", "whole step"], index="case")
    extra = Axis("value", "Extra time on rail-only", "share")
    paired_bars = bars(table, "case", extra, color="variable", stack=False)
    band = _claimed_band("all-to-all-least", "all-to-all-most", is_upright=True)
    subtitle = (
        f"A model with 128 experts on {MOE_SERVERS} ideal servers. The grey band is the paper's "
        "claim for the all-to-all."
    )
    chart = alt.layer(band, paired_bars, _value_labels(paired_bars, extra, ".1%"))
    return finish(chart, headline.chart_title, subtitle)


def _many_faults(headline: Headline) -> AnyChart:
    table = headline.table.with_columns(case=pl.format("{}, dead {}", "load", "part"))
    slowdown = Axis("slowdown", "Extra time, against the same network with no faults", "share")
    paired_bars = bars(table, "case", slowdown, color="network", stack=False)
    subtitle = [
        f"{STUDY_GPUS:,} H100s with {FAILED_SHARE:.0%} of one kind of part dead. Each bar is a "
        "mean over random draws.",
        "The dense step is GPT-1T's, and the MoE step is DeepSeek-V3's.",
    ]
    chart = alt.layer(paired_bars, _value_labels(paired_bars, slowdown, ".1%"))
    return finish(chart, headline.chart_title, subtitle)


def _value_labels(marks: alt.Chart, value: Axis, style: str, gap: int = 4) -> alt.Chart:
    """Writes each mark's value to its right, so that a bar of zero length can still be read."""
    labels: alt.Chart = marks.mark_text(align="left", dx=gap, fontSize=10).encode(
        text=alt.Text(field=value.column, type="quantitative", format=style), color=alt.value(BLACK)
    )
    return labels


def _hetccl_gains(headline: Headline) -> AnyChart:
    table = headline.table.rename(_KINDS_OF_GLOO).unpivot(index="op", variable_name="baseline")
    gain = Axis("value", "HetCCL's bandwidth, as a multiple of Gloo's", log=True)
    ticks = alt.Axis(values=[1, 3, 10, 30, 100, 300, 1000], labelExpr="'×' + datum.value")
    points = (
        alt.Chart(table, width=WIDTH, height=alt.Step(34))
        .mark_point(filled=True, size=90, opacity=1)
        .encode(
            x=gain.x(axis=ticks),
            y=alt.Y("op:N", title=None, sort=None),
            color=colors(table, "baseline"),
            tooltip=["op:N", "baseline:N", gain.tooltip()],
        )
    )
    band = _claimed_band("gain-least", "gain-most", is_upright=True).mark_rect(color=GREY)
    chart = alt.layer(band, points, _value_labels(points, gain, ".3~r", gap=8))
    subtitle = "1 GiB on 32 A100s and 16 Ascend 910Bs. The grey band is the paper's claim."
    return finish(chart, headline.chart_title, subtitle)


def _against_te_ccl(headline: Headline) -> AnyChart:
    below_bound = "is below the lower bound"
    within_bound = "is at or above the lower bound"
    schedules = headline.table.sort("topology", "op", "size")
    sizes = pl.Series([format_size(size) for size in schedules["size"]])
    table = schedules.select(
        case=pl.format("{} {} of {}", "topology", "op", pl.lit(sizes)),
        extra=pl.col("ours") / pl.col("teccl") - 1,
        published=pl.when("is_below_bound")
        .then(pl.lit(below_bound))
        .otherwise(pl.lit(within_bound)),
    )
    extra = Axis("extra", "railsim's time against TE-CCL's (below zero is faster)", "share")
    shades = alt.Scale(domain=[within_bound, below_bound], range=[BLUE, ORANGE])
    differences = bars(table, "case", extra).encode(
        color=alt.Color("published:N", title="TE-CCL's published time", scale=shades)
    )
    tolerance = claimed("published-times", "tolerance")
    limit = rule(x=tolerance, label=f"{tolerance:.0%} slower")
    chart = alt.layer(differences.properties(height=alt.Step(16)), limit)
    subtitle = "TE-CCL's three public topologies, with railsim's greedy method"
    return finish(chart, headline.chart_title, subtitle)


def _formula_errors(table: pl.DataFrame) -> AnyChart:
    error = Axis("error", "Error of the formula's step time, against the measured time", "share")
    errors = percent_range(table["error"].abs())
    return bars(
        table,
        "model",
        error,
        color="recompute",
        stack=False,
        title=f"With nothing fitted, the paper's formula is off by {errors}",
        subtitle="Megatron-LM on A100s, with full and with selective recomputation",
    )


def _overhead_by_domain_speed(table: pl.DataFrame) -> AnyChart:
    return lines(
        table,
        Axis("ratio", "Domain bandwidth divided by NIC bandwidth"),
        Axis("overhead", "Extra all-to-all time on rail-only", "share"),
        color="forwarding",
        title="Pipelined forwarding is free while the domain is faster than the NIC",
    )


def _one_fault(blast_radii: pl.DataFrame) -> AnyChart:
    """Draws a panel for each slowdown, and a panel for the GPUs lost."""
    table = blast_radii.with_columns(pl.col(*_SLOWDOWNS) - 1)
    axes = [Axis(column, f"{name}: extra time", "share") for column, name in _SLOWDOWNS.items()]
    panels = [
        bars(table, "part", axis, color="cluster", stack=False).properties(
            width=150, height=alt.Step(9)
        )
        for axis in [*axes, Axis("gpus_lost", "GPUs lost", "count")]
    ]
    for panel in panels[1:]:
        panel.encoding.y["axis"] = None
    slowdowns = percent_range(table.filter(cluster="rail-only")["step"].drop_nulls())
    title = f"One fault on rail-only slows a step by {slowdowns}"
    subtitle = "GPT-175B on 1,024 H100s. In each row, one part of that kind fails."
    return finish(alt.hconcat(*panels), title, subtitle)


def _month_of_training(means: pl.DataFrame) -> AnyChart:
    goodputs = ", ".join(
        f"{share:.1%} on {name}" for name, share in means.select("cluster", "goodput").rows()
    )
    return bars(
        means.unpivot(_LOSSES, index="cluster"),
        "cluster",
        Axis("value", "Share of the run lost", "share"),
        color="variable",
        title=f"Goodput is {goodputs}",
        subtitle="GPT-175B on 1,024 H100s for 30 days. The repair times are assumed.",
    )


def _bandwidths(table: pl.DataFrame) -> AnyChart:
    return lines(
        table,
        _SIZE,
        Axis("algbw", "Algorithm bandwidth", "bandwidth", log=True),
        color="transport",
        title="An all-reduce between vendors, under each transport",
        subtitle=[
            "32 A100s and 16 Ascend 910Bs.",
            "gloo carries only the traffic between vendors, and torch_gloo spans all ranks.",
        ],
    )


def _second_testbed(table: pl.DataFrame) -> AnyChart:
    ratios = (table["railsim"] / table["measured"]).to_numpy()
    span = f"{ratios.min():.2f} to {ratios.max():.2f}"
    return bars(
        table.unpivot(index="case"),
        "case",
        Axis("value", "TFLOP/s per GPU"),
        color="variable",
        stack=False,
        title=f"On a second testbed, railsim gives {span} times the measured rates",
        subtitle=[
            "Llama 8B on 8 H200s and 8 MI325Xs, from readers' notes on arXiv 2602.18007.",
            "Nothing is fitted. The batch is not known, so we assume 8 sequences for each GPU.",
        ],
    )


def _schedules(table: pl.DataFrame) -> AnyChart:
    names = {"ours": "railsim", "teccl": "TE-CCL", "taccl": "TACCL", "baseline": "ring or direct"}
    ratios = (
        table.rename(names)
        .with_columns(case=pl.format("{} {}", "topology", "op"))
        .unpivot([*names.values()], index=["case", "size", "bound"], variable_name="schedule")
        .drop_nulls()
        .with_columns(ratio=pl.col("value") / pl.col("bound"))
    )
    ratio = Axis("ratio", "Time divided by the lower bound", log=True)
    fitted_axis = ratio.y(
        scale=alt.Scale(type="log", nice=False), axis=alt.Axis(values=[1, 2, 5, 10, 20])
    )
    panel = lines(ratios, _SIZE, ratio, color="schedule").encode(y=fitted_axis)
    panels = panel.properties(width=230, height=170).facet(
        alt.Facet("case:N", title=None), columns=3
    )
    chart: alt.FacetChart = panels.resolve_axis(x="independent")
    return finish(chart, "Synthesized schedules beside the published ones")


_HEADLINE_CHARTS: dict[HeadlineTopic, Callable[[Headline], AnyChart]] = {
    "Cost": partial(_savings, "cost"),
    "Power": partial(_savings, "power"),
    "MoE overhead": _moe,
    "Failures": _many_faults,
    "HetCCL": _hetccl_gains,
    "TE-CCL": _against_te_ccl,
}
_DETAIL_CHARTS: dict[str, Callable[[pl.DataFrame], AnyChart]] = {
    "formula": _formula_errors,
    "overhead": _overhead_by_domain_speed,
    "one_fault": _one_fault,
    "month": _month_of_training,
    "bandwidths": _bandwidths,
    "testbed": _second_testbed,
    "schedules": _schedules,
}
