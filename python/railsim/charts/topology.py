"""A picture of a cluster, or of its first few domains."""

from typing import Any

import altair as alt
import numpy as np
import polars as pl

from railsim.charts.layouts import NodeLayout, layout_of
from railsim.charts.theme import BLACK, GREY, PALETTE, finish, inline
from railsim.fabric import Cluster, Zone

_PARTS = ["GPU", "switch"]
_RAIL_COLORS = np.array(PALETTE[:8])


def topology(cluster: Cluster) -> alt.LayerChart:
    """Draws GPUs as dots and switches as squares. A NIC's link has the colour of its rail."""
    fabric = cluster.fabric
    layout = layout_of(cluster)
    is_drawn = ~np.isnan(layout.x)
    part = np.where(np.arange(fabric.n_nodes) < fabric.n_gpus, "GPU", "switch")
    nodes = pl.DataFrame({"name": fabric.node_names, "x": layout.x, "y": layout.y, "part": part})
    position: dict[str, Any] = {"x": alt.X("x:Q", axis=None), "y": alt.Y("y:Q", axis=None)}
    for channel in position.values():
        channel["scale"] = alt.Scale(zero=False, nice=False, padding=10)
    points = alt.Chart(inline(nodes.filter(is_drawn))).mark_point(
        filled=True, opacity=1, color=BLACK
    )
    shape = alt.Shape(
        "part:N", legend=None, scale=alt.Scale(domain=_PARTS, range=["circle", "square"])
    )
    size = alt.Size("part:N", legend=None, scale=alt.Scale(domain=_PARTS, range=[30, 110]))
    chart = alt.LayerChart(
        layer=[
            _links(cluster, layout).encode(**position),
            points.encode(**position, shape=shape, size=size, tooltip="name:N"),
        ],
        width=layout.width,
        height=layout.height,
    )
    n_drawn = int(is_drawn[: fabric.n_gpus].sum())
    count = f"{n_drawn} of {fabric.n_gpus:,}" if n_drawn < fabric.n_gpus else f"{n_drawn}"
    return finish(chart, cluster.name, f"{count} GPUs (dots){layout.caption}")


def _links(cluster: Cluster, layout: NodeLayout) -> alt.Chart:
    """Draws one line between each two nodes that a link joins. A failed link is dashed."""
    fabric = cluster.fabric
    x = layout.x
    y = layout.y
    is_drawn = ~np.isnan(x)
    links = np.flatnonzero(is_drawn[fabric.src] & is_drawn[fabric.dst] & (fabric.zone != Zone.HOST))
    extents = (axis[fabric.src[links]] - axis[fabric.dst[links]] for axis in (x, y))
    links = links[np.hypot(*extents) <= layout.max_link_length]
    src = fabric.src[links]
    dst = fabric.dst[links]
    # GPUs have the lowest node numbers. The appended entry is the rail of every other node.
    lower_node = np.minimum(src, dst)
    rail = np.append(fabric.wired_rail, 0)[np.minimum(lower_node, fabric.n_gpus)]
    is_nic = (lower_node < fabric.n_gpus) & fabric.is_outside[links]
    shade = np.where(is_nic, _RAIL_COLORS[rail % len(_RAIL_COLORS)], GREY)
    table = (
        cluster.links[links]
        .with_columns(x=x[src], y=y[src], x2=x[dst], y2=y[dst], shade=pl.Series(shade))
        .with_columns(
            failed=pl.col("bandwidth") == 0,
            node_pair=np.maximum(src, dst) * fabric.n_nodes + lower_node,
        )
        .unique(["node_pair", "failed"], maintain_order=True)
        .drop("node_pair")
    )
    chart: alt.Chart = (
        alt.Chart(inline(table))
        .mark_rule(opacity=0.7)
        .encode(
            x2="x2",
            y2="y2",
            color=alt.Color("shade:N", scale=None),
            strokeDash=alt.condition("datum.failed", alt.value([2, 4]), alt.value([1, 0])),
            tooltip=["link:Q", "src:N", "dst:N", "kind:N", alt.Tooltip("bandwidth:Q", format="~s")],
        )
    )
    return chart
