"""One look for every chart. It is applied chart by chart, so users' own Altair settings stay.

`lines` and `bars` return a finished chart if they are given a title. Without a title they return
a part, which can be layered with `+` or set beside others with `|`, and then passed to `finish`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, cast

import altair as alt
import polars as pl

from railsim._base.text import printable
from railsim.charts.embedding import with_escaping

AnyChart = alt.Chart | alt.LayerChart | alt.FacetChart | alt.HConcatChart | alt.VConcatChart
ChartT = TypeVar("ChartT", bound=AnyChart)
AxisUnit = Literal["number", "count", "bytes", "seconds", "bandwidth", "dollars", "watts", "share"]

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
RED = "#D55E00"
SKY = "#56B4E9"
PINK = "#CC79A7"
YELLOW = "#F0E442"
BLACK = "#222222"
GREY = "#8A8A8A"
PALETTE = (BLUE, ORANGE, GREEN, RED, SKY, PINK, BLACK, YELLOW, GREY)
NETWORK_COLORS = {"rail-only": BLUE, "rail-optimized": ORANGE, "fat-tree": GREEN}
WIDTH = 520
HEIGHT = 280
_ALTAIR_MAX_ROWS = 5000

_TEXT = {"labelFontSize": 11, "titleFontSize": 12, "titleFontWeight": "normal"}
CONFIG: dict[str, Any] = {
    "background": "white",
    "font": "Helvetica, Arial, Liberation Sans, sans-serif",
    "view": {"stroke": None, "continuousWidth": WIDTH, "continuousHeight": HEIGHT},
    "title": {"anchor": "start", "fontSize": 14, "subtitleColor": "#555", "offset": 12},
    "axis": _TEXT | {"gridColor": "#ECECEC", "domainColor": GREY, "tickColor": GREY},
    "axisBand": {"labelLimit": 320},
    "legend": _TEXT | {"labelLimit": 320},
    "header": _TEXT | {"labelFontSize": 12},
    "mark": {"color": BLUE},
    "range": {"category": PALETTE, "heatmap": {"scheme": "viridis"}, "ramp": {"scheme": "viridis"}},
}


def _in_units(units: dict[str, float]) -> str:
    """Makes a Vega expression that labels a tick in the largest unit that the tick reaches."""
    cases = "".join(
        f"abs(datum.value) >= {size * 0.9999!r} ? "
        f"format(datum.value / {size!r}, '.4~r') + ' {name}' : "
        for name, size in units.items()
    )
    return cases + "format(datum.value, '~g')"


_TICKS: dict[AxisUnit, dict[str, Any]] = {
    "number": {},
    "count": {"format": ",.0f", "tickMinStep": 1},
    "share": {"format": ".3~%"},
    "dollars": {"labelExpr": "replace(format(datum.value, '$.3~s'), 'G', 'B')"},
    "watts": {"labelExpr": _in_units({"GW": 1e9, "MW": 1e6, "kW": 1e3, "W": 1})},
    "bytes": {"labelExpr": _in_units({"TB": 1e12, "GB": 1e9, "MB": 1e6, "kB": 1e3, "B": 1})},
    "bandwidth": {"labelExpr": _in_units({"TB/s": 1e12, "GB/s": 1e9, "MB/s": 1e6, "kB/s": 1e3})},
    "seconds": {"labelExpr": _in_units({"s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9})},
}
_BINARY_TICKS = _in_units({"TiB": 2**40, "GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "B": 1})
_TOOLTIP_FORMATS: dict[AxisUnit, str] = {
    "number": ",.4~r",
    "count": ",.0f",
    "share": ".3~%",
    "dollars": "$,.0f",
}
"""Tooltips write the other units with an SI prefix, and name the unit in a suffix to the title."""
_TOOLTIP_SUFFIXES: dict[AxisUnit, str] = {
    "watts": " (W)",
    "bytes": " (B)",
    "bandwidth": " (B/s)",
    "seconds": " (s)",
}


@dataclass(frozen=True)
class Axis:
    """How to show a column of numbers. A logarithmic axis of bytes or counts has base 2."""

    column: str
    title: str
    unit: AxisUnit = "number"
    log: bool = False
    zero: bool = True

    def x(self, **options: Any) -> alt.X:
        return alt.X(**self._encoding() | options)

    def y(self, **options: Any) -> alt.Y:
        return alt.Y(**self._encoding() | options)

    def tooltip(self) -> alt.Tooltip:
        title = self.title + _TOOLTIP_SUFFIXES.get(self.unit, "")
        style = _TOOLTIP_FORMATS.get(self.unit, ".4~s")
        return alt.Tooltip(field=self.column, type="quantitative", title=title, format=style)

    def _encoding(self) -> dict[str, Any]:
        ticks: dict[str, Any] = {"labelOverlap": True, "labelSeparation": 6, "tickCount": 7}
        ticks |= _TICKS[self.unit]
        scale = alt.Scale(type="log") if self.log else alt.Scale(zero=self.zero)
        if self.log and self.unit in ("bytes", "count"):
            scale = alt.Scale(type="log", base=2, nice=False)
            if self.unit == "bytes":
                ticks["labelExpr"] = _BINARY_TICKS
        elif self.log:
            # Vega gives the minor ticks of a decade no label, so they get no grid line either.
            ticks["labelExpr"] = f"datum.label ? ({ticks.get('labelExpr', 'datum.label')}) : ''"
            ticks["gridOpacity"] = {"expr": "datum.label ? 1 : 0"}
        return {
            "field": self.column,
            "type": "quantitative",
            "title": self.title,
            "scale": scale,
            "axis": alt.Axis(**ticks),
        }


def finish(chart: ChartT, title: str, subtitle: str | Sequence[str] | None = None) -> ChartT:
    """Applies the theme to a chart, and gives it a title that should state its finding."""
    heading = alt.Title(title, subtitle=subtitle) if subtitle else alt.Title(title)
    return with_escaping(cast(ChartT, chart.properties(title=heading, config=alt.Config(**CONFIG))))


def inline(table: pl.DataFrame) -> Any:
    """Turns a table into a chart's data, even if it has more rows than Altair accepts."""
    if table.height <= _ALTAIR_MAX_ROWS:
        return table
    # A finished chart spells out the control codes in its strings, but not inside this JSON text.
    # Names in the data must match those in the scales, so they are spelled out here too.
    texts = [column for column in table if column.dtype == pl.String]
    spelled = [
        column.replace({text: printable(text) for text in column.drop_nulls().unique()})
        for column in texts
    ]
    return alt.InlineData(table.with_columns(spelled).write_json(), format={"type": "json"})


def color_scale(names: Iterable[object]) -> alt.Scale:
    """Gives each name a colour, in order. Each of the three Clos networks has a fixed colour."""
    labels: list[Any] = list(dict.fromkeys(names))
    fixed = {label: NETWORK_COLORS[label] for label in labels if label in NETWORK_COLORS}
    free = [shade for shade in PALETTE if shade not in fixed.values()]
    others = [label for label in labels if label not in fixed]
    shades = fixed | {label: free[place % len(free)] for place, label in enumerate(others)}
    return alt.Scale(domain=labels, range=[shades[label] for label in labels])


def colors(table: pl.DataFrame, column: str, title: str | None = None) -> alt.Color:
    scale = color_scale(table[column].drop_nulls())
    return alt.Color(field=column, type="nominal", title=title, scale=scale)


def lines(
    table: pl.DataFrame,
    x: Axis,
    y: Axis,
    *,
    color: str | None = None,
    dash: str | None = None,
    points: bool = True,
    title: str | None = None,
    subtitle: str | Sequence[str] | None = None,
) -> alt.Chart:
    """Draws a line for each combination of values in the columns `color` and `dash`."""
    channels: dict[str, Any] = {"x": x.x(), "y": y.y(), "tooltip": _tooltips([color, dash], x, y)}
    if color:
        channels["color"] = colors(table, color)
    if dash:
        order = table[dash].unique(maintain_order=True).to_list()
        channels["strokeDash"] = alt.StrokeDash(field=dash, type="nominal", title=None, sort=order)
    chart: alt.Chart = alt.Chart(inline(table)).mark_line(point=points).encode(**channels)
    return finish(chart, title, subtitle) if title else chart


def bars(
    table: pl.DataFrame,
    category: str,
    value: Axis,
    *,
    color: str | None = None,
    stack: bool = True,
    title: str | None = None,
    subtitle: str | Sequence[str] | None = None,
) -> alt.Chart:
    """Draws horizontal bars in the table's order.

    The bars of one `category` are stacked, or set side by side if `stack` is False.
    """
    order = table[category].unique(maintain_order=True).to_list()
    channels: dict[str, Any] = {
        "y": alt.Y(field=category, type="nominal", title=None, sort=order),
        "x": value.x(stack="zero" if stack and not value.log else None),
        "tooltip": _tooltips([category, color], value),
    }
    grouped = color not in (None, category) and not stack
    if color:
        parts = table[color].unique(maintain_order=True).to_list()
        channels["color"] = colors(table, color)
        if color == category:
            channels["color"] = channels["color"].legend(None)
        elif grouped:
            channels["yOffset"] = alt.YOffset(field=color, type="nominal", sort=parts)
        else:
            place = pl.col(color).replace_strict(parts, range(len(parts)), return_dtype=pl.Int64)
            table = table.with_columns(place.alias("place_in_stack"))
            channels["order"] = alt.Order("place_in_stack:Q")
    if value.log:
        # A logarithmic axis has no zero for a bar to start from.
        channels["x2"] = alt.value(0)
    base = alt.Chart(inline(table), height=alt.Step(16 if grouped else 28))
    chart: alt.Chart = base.mark_bar().encode(**channels)
    return finish(chart, title, subtitle) if title else chart


def rule(*, x: float | None = None, y: float | None = None, label: str = "") -> alt.LayerChart:
    """Draws a dashed line at one value, such as a bound, to layer on an unfinished chart."""
    base: alt.Chart = alt.Chart(pl.DataFrame({"label": [label]}))
    position: dict[str, Any] = {"y": alt.datum(y)} if x is None else {"x": alt.datum(x)}
    edge: dict[str, Any] = {"x": alt.value(0)} if x is None else {"y": alt.value(0)}
    line = base.mark_rule(color=BLACK, strokeDash=[4, 3]).encode(**position)
    text = base.mark_text(color=BLACK, align="left", baseline="bottom", dx=4, dy=-3)
    return alt.LayerChart(layer=[line, text.encode(text="label:N", **position, **edge)])


def _tooltips(labels: list[str | None], *axes: Axis) -> list[alt.Tooltip]:
    named = [alt.Tooltip(field=label, type="nominal") for label in dict.fromkeys(labels) if label]
    return named + [axis.tooltip() for axis in axes]
