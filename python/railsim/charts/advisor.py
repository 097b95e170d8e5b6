"""A chart of how far each of the advisor's designs is behind the best."""

import altair as alt
import polars as pl

from railsim.charts.theme import BLACK, Axis, colors, finish, inline

_MAX_DESIGNS = 12
_AGAINST_THE_BEST = Axis("ahead", "Output per dollar, against the best design", "share")


def margins_chart(designs: pl.DataFrame) -> alt.LayerChart:
    """Charts the best designs, and the best with each network, domain and oversubscription."""
    is_shown = (pl.int_range(pl.len()) < _MAX_DESIGNS) | pl.any_horizontal(
        pl.col("network", "domain", "oversubscription").is_first_distinct()
    )
    table = designs.filter(is_shown, pl.col("behind") < 1).select(
        "design",
        "network",
        "dollars",
        ahead=-pl.col("behind"),
        least=-pl.col("behind_least"),
        most=-pl.col("behind_most"),
    )
    rows = alt.Y("design:N", title=None, sort=table["design"].to_list()).axis(labelLimit=460)
    base = alt.Chart(inline(table)).encode(y=rows)
    ranges = base.mark_rule(color=BLACK, opacity=0.5).encode(x="least:Q", x2="most:Q")
    points = base.mark_point(filled=True, size=70, opacity=1).encode(
        x=_AGAINST_THE_BEST.x(),
        color=colors(table, "network").legend(orient="bottom"),
        tooltip=[
            "design:N",
            _AGAINST_THE_BEST.tooltip(),
            Axis("dollars", "Price", "dollars").tooltip(),
        ],
    )
    label = (
        alt.Chart(inline(table.head(1)))
        .mark_text(text="◄ best", align="left", dx=8, fontWeight="bold", color=BLACK)
        .encode(x="ahead:Q", y=rows)
    )
    return finish(
        alt.LayerChart(layer=[points, ranges, label], width=300, height=alt.Step(22)),
        f"The most for a dollar: {table['design'][0]}",
        "A line spans the model's error. A design whose line reaches 0% ties with the best.",
    )
