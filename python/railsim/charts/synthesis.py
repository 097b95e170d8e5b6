"""A synthesized schedule as a timeline for each link."""

import altair as alt
import polars as pl

from railsim.charts.runs import link_use_chart
from railsim.charts.theme import PALETTE, Axis, finish, inline
from railsim.synthesis import Synthesis

_MAX_LINKS = 80
_MAX_BARS = 12_000


def timeline(result: Synthesis) -> alt.Chart:
    """Draws the sends on the busiest links, for as many links as stay legible.

    If a built-in algorithm won the search, there are no sends, so its link use is drawn instead.
    """
    if result.chunks is None:
        return link_use_chart(result.link_use(), result._title())
    sends = result.sends.explode("links").rename({"links": "link"})
    used = sends.group_by("link").len().join(result.links, on="link")
    busiest = used.sort("utilization", "link", descending=[True, False]).head(_MAX_LINKS)
    fits = (pl.col("len").cum_sum() <= _MAX_BARS) | (pl.int_range(pl.len()) == 0)
    ends = pl.format("{} → {}", "src", "dst")
    name = pl.when(ends.is_duplicated()).then(pl.format("{} ({})", ends, "link")).otherwise(ends)
    rows = busiest.filter(fits).select("link", name=name)
    drawn = sends.join(rows, on="link").sort("start", "link").head(_MAX_BARS)
    # The chunks of a shard have consecutive numbers, and get the same colour.
    drawn = drawn.with_columns(shade=pl.col("chunk") // result.chunks % len(PALETTE))
    start = Axis("start", "Time", "seconds")
    sent = Axis("sent", "Sent by", "seconds")
    chart: alt.Chart = (
        alt.Chart(inline(drawn.drop("link", "arrived")), height=alt.Step(11))
        .mark_bar(stroke="white", strokeWidth=0.4 if drawn.height < 100 * rows.height else 0)
        .encode(
            x=start.x(),
            x2="sent:Q",
            y=alt.Y("name:N", title=None, sort=rows["name"].to_list()).axis(labelFontSize=9),
            color=alt.Color("shade:N", legend=None),
            tooltip=[
                alt.Tooltip("name:N", title="Link"),
                alt.Tooltip("chunk:Q", title="Chunk"),
                alt.Tooltip("src:Q", title="From GPU"),
                alt.Tooltip("dst:Q", title="To GPU"),
                Axis("bytes", "Size", "bytes").tooltip(),
                start.tooltip(),
                sent.tooltip(),
            ],
        )
    )
    shown = f"The {rows.height} busiest of {used.height:,}" if rows.height < used.height else "All"
    subtitle = f"{shown} links in use, the busiest on top. A bar is a send, coloured by its shard."
    return finish(chart, result._title(), subtitle)
