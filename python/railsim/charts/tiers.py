"""A block diagram of a whole Clos network: its separate networks, their tiers and their cables."""

from itertools import product
from typing import Any

import altair as alt
import numpy as np
import polars as pl

from railsim._base.units import format_gigabits
from railsim.charts.theme import BLACK, BLUE, GREY, finish, inline
from railsim.fabric import Cluster
from railsim.fabric.graph import tier_name
from railsim.fabric.topologies.design import Design

# These sizes are in pixels. The totals are written in the space to the right of the boxes.
_WIDTH = 640
_BOXES_WIDTH = 400
_ROW_HEIGHT = 70
_BOX_HEIGHT = 30
_GAP = 12
_MAX_COLUMNS = 4
_MarkRow = dict[str, Any]


def tiers_chart(cluster: Cluster) -> alt.LayerChart:
    """Draws a cluster that `rail_only`, `rail_optimized` or `fat_tree` built."""
    design = cluster.design
    assert design is not None
    n_tiers = len(design.clos.tiers)
    names = _network_names(design)
    n_networks = design.copies_per_plane * design.planes
    share_switches = cluster.switches.height < n_networks
    width = (_BOXES_WIDTH + _GAP) / len(names) - _GAP

    def y_of_tier(tier: float) -> float:
        return (n_tiers - tier) * _ROW_HEIGHT + _BOX_HEIGHT

    servers = f"{design.n_domains:,} × {design.domain.name}"
    boxes = [_box(0, _BOXES_WIDTH, y_of_tier(0), servers)]
    cables: list[_MarkRow] = []
    captions: list[_MarkRow] = []
    for column, name in enumerate(names):
        left = column * (width + _GAP)
        captions.append({"x": left + width / 2, "y": 4, "text": name})
        for level, tier in enumerate(design.clos.tiers, start=1):
            text = "part of a leaf" if share_switches else f"{tier.switches:,} × {tier_name(level)}"
            boxes.append(_box(left, width, y_of_tier(level), text))
            ends = {"y": y_of_tier(level), "y2": y_of_tier(level - 1)}
            cables.append({"x": left + width / 2, **ends})
    totals = [{"y": y_of_tier(tier), "text": text} for tier, text in _totals(cluster).items()]

    def layer(shapes: list[_MarkRow]) -> alt.Chart:
        return alt.Chart(inline(pl.DataFrame(shapes)))

    x = alt.X("x:Q", scale=None)
    y = alt.Y("y:Q", scale=None)
    layers = [
        layer(cables).mark_rule(color=GREY, strokeWidth=3).encode(x, y, y2="y2:Q"),
        layer(boxes)
        .mark_rect(fill="#E3F0F8", stroke=BLUE, cornerRadius=4)
        .encode(alt.X("left:Q", scale=None), alt.Y("top:Q", scale=None), x2="right", y2="bottom"),
        layer(boxes).mark_text(color=BLACK).encode(x, y, text="text:N"),
        layer(captions).mark_text(color=BLACK, fontWeight="bold").encode(x, y, text="text:N"),
        layer(totals)
        .mark_text(color=BLACK, align="left")
        .encode(y, x=alt.value(_BOXES_WIDTH + 2 * _GAP), text="text:N"),
    ]
    caption = f"{n_networks:,} networks that no cable joins" if n_networks > 1 else "One network"
    chart = alt.LayerChart(layer=layers, width=_WIDTH, height=y_of_tier(0) + _BOX_HEIGHT / 2)
    return finish(chart, cluster.name, f"{caption}. The totals are on the right.")


def _box(left: float, width: float, middle: float, text: str) -> _MarkRow:
    edges = {"top": middle - _BOX_HEIGHT / 2, "bottom": middle + _BOX_HEIGHT / 2}
    edges |= {"left": float(left), "right": float(left + width)}
    return edges | {"x": left + width / 2, "y": middle, "text": text}


def _network_names(design: Design) -> list[str]:
    """Names the first few of the separate networks, and the last."""
    planes = [f"plane {n}" for n in range(design.planes)] if design.planes > 1 else [""]
    copies = design.copies_per_plane
    rails = [f"rail {n}" for n in range(copies)] if copies > 1 else [""]
    names = [", ".join(filter(None, pair)) for pair in product(planes, rails)]
    return names if len(names) <= _MAX_COLUMNS else [*names[: _MAX_COLUMNS - 1], f"… {names[-1]}"]


def _totals(cluster: Cluster) -> dict[float, str]:
    """Describes the totals by tier. Cables count as half a tier below the switches above them."""
    fabric = cluster.fabric
    totals = {0.0: f"{cluster.n_gpus:,} GPUs"}
    by_tier = cluster.switches.group_by("tier").agg(pl.len(), pl.max("radix"))
    for tier, count, radix in by_tier.sort("tier").rows():
        links = np.flatnonzero(fabric.climbs & (fabric.link_tier == tier))
        speed = format_gigabits(fabric.nominal[links[0]], "G")
        totals[tier] = f"{count:,} switch{'es' if count > 1 else ''} of {radix:,} ports"
        totals[tier - 0.5] = f"{len(links):,} cables of {speed}"
    return totals
