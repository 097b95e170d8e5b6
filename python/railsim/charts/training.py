"""Charts of a training step."""

import altair as alt
import polars as pl

from railsim._base.divisors import ceil_div
from railsim._base.units import format_time
from railsim.charts import theme
from railsim.charts.theme import Axis
from railsim.llm.pipeline import ACTIONS
from railsim.training import Step
from railsim.training.analytic.step_time import PARTS

_MAX_BARS = 6000
_SHADES = (theme.BLUE, theme.ORANGE, theme.YELLOW, theme.PINK, theme.GREEN, theme.RED)
_PART_COLORS = dict(zip(PARTS, (*_SHADES, "#C8C8C8", theme.BLACK), strict=True))


def timeline(step: Step) -> alt.Chart:
    """Draws each stage's passes against time. A long pipeline shows only evenly spaced stages."""
    passes = step.timeline
    n_played = passes["microbatch"].n_unique()
    is_whole = n_played == step.plan.microbatches
    stage_stride = min(ceil_div(passes.height, _MAX_BARS), step.plan.pp)
    passes = passes.filter(pl.col("stage") % stage_stride == 0)
    pass_stride = ceil_div(passes.height, 2 * _MAX_BARS)
    # Forward and backward passes alternate, so an even stride would show only one of the two.
    if pass_stride % 2 == 0:
        pass_stride += 1
    passes = passes.gather_every(pass_stride)
    rows = passes["stage"].n_unique()
    start = Axis("start", "time in the step", "seconds")
    end = Axis("end", "end", "seconds")
    actions = [action for action in ACTIONS if action in passes["direction"]]
    outline = 0.4 if passes.height / rows <= 150 else 0
    chart: alt.Chart = (
        alt.Chart(theme.inline(passes), width=680, height=min(max(22 * rows, 44), 330))
        .mark_rect(stroke="white", strokeWidth=outline)
        .encode(
            x=start.x(
                scale=alt.Scale(domain=[0, step.time] if is_whole else alt.Undefined, nice=False)
            ),
            x2="end:Q",
            y=alt.Y("stage:O", title="pipeline stage", axis=alt.Axis(labelOverlap=True)),
            color=alt.Color("direction:N", title=None, scale=theme.color_scale(actions)),
            tooltip=[
                "stage:O",
                "chunk:O",
                "microbatch:O",
                "direction:N",
                start.tooltip(),
                end.tooltip(),
            ],
        )
    )
    bubble = step.time_breakdown.filter(pl.col("part") == "bubble")["share"].item()
    title = f"{step.model.name}: {format_time(step.time)} a step, {bubble:.0%} of it bubble"
    notes = []
    if stage_stride > 1:
        notes.append(f"One stage in {stage_stride} is shown.")
    if not is_whole:
        notes.append(f"{n_played:,} of {step.plan.microbatches:,} microbatches are shown.")
    return theme.finish(chart, title, " ".join(notes))


def breakdown(step: Step) -> alt.Chart:
    """Draws one bar that divides the step's time into compute, traffic and waiting."""
    computing = step.time_breakdown.filter(part="compute")["share"].item()
    title = f"{step.model.name}: {format_time(step.time)} a step, {computing:.0%} of it compute"
    table = step.time_breakdown.filter(pl.col("share") > 1e-9).with_columns(
        step=pl.lit(step.method)
    )
    parts = table["part"].unique(maintain_order=True).to_list()
    scale = alt.Scale(domain=parts, range=[_PART_COLORS[part] for part in parts])
    bars = theme.bars(table, "step", Axis("time", "step time", "seconds"), color="part")
    return theme.finish(bars.encode(color=alt.Color("part:N", title=None, scale=scale)), title)
