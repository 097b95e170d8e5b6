"""Where a picture of a cluster puts each node."""

import math
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Bools, Floats, Ints, sum_by_bin
from railsim._base.divisors import ceil_div
from railsim.fabric import Cluster, Fabric, Zone
from railsim.fabric.topologies.design import as_tuple

_MAX_GPUS_IN_A_ROW = 64
_GPUS_IN_A_RACK = 72
_MAX_GPUS_IN_A_CIRCLE = 256
_MAX_SWITCHES_IN_A_TIER = 32
# For each of a torus's last three sides, the most GPUs to draw along it.
_MAX_GPUS_ALONG_SIDE = (3, 6, 8)
# For the same sides, how far apart two neighbours are drawn, as the complex number x + iy.
_STEP_ALONG_SIDE = np.array([0.36 + 0.22j, 1j, 1])
_SWITCHES_CAPTION = " and switches (squares)"


class NodeLayout(NamedTuple):
    x: Floats
    """The position of each node from left to right. A node at NaN is not drawn."""
    y: Floats
    width: float
    """The width of the picture, in pixels."""
    height: float
    caption: str
    """The words that follow "64 GPUs (dots)" under the title."""
    max_link_length: float = math.inf
    """Links that would be longer than this are not drawn."""


def layout_of(cluster: Cluster) -> NodeLayout:
    fabric = cluster.fabric
    graph = cluster.partitions[0].graph
    if cluster.is_clos:
        return _in_tiers(fabric, fabric.tier)
    if graph and graph.network == "torus" and len(sides := as_tuple(graph.options["shape"])) > 1:
        return _in_a_grid(fabric, sides, cluster.domain.size)
    if fabric.tier.any() and (port := _gpu_port_of_switches(fabric)).max() > 1:
        return _in_tiers(fabric, port)
    return _in_a_circle(fabric)


def _gpu_port_of_switches(fabric: Fabric) -> Ints:
    """Finds which of their ports, counted from 1, the GPUs use to reach each switch.

    A flat network has no tiers, so its picture has a row of switches for each port instead. Nodes
    that no GPU's port reaches get 0.
    """
    links = np.flatnonzero(fabric.is_outside & (fabric.src < fabric.n_gpus))
    links = links[np.argsort(fabric.src[links], kind="stable")]
    first_link_of_gpu = np.searchsorted(fabric.src[links], fabric.src[links])
    port = np.zeros(fabric.n_nodes, np.int64)
    port[fabric.dst[links]] = np.arange(len(links)) - first_link_of_gpu + 1
    return port


def _in_tiers(fabric: Fabric, tier: Ints) -> NodeLayout:
    """Puts the GPUs in a row, and spreads each tier's switches in the order of the nodes below."""
    x = np.full(fabric.n_nodes, np.nan)
    y = tier.astype(np.float64)
    starts_with_a_rack = fabric.domain_of[:_GPUS_IN_A_RACK].max() == 0
    max_gpus = _GPUS_IN_A_RACK if starts_with_a_rack else _MAX_GPUS_IN_A_ROW
    gpus = np.arange(min(fabric.n_gpus, max_gpus))
    x[gpus] = gpus + 1.5 * fabric.domain_of[gpus]
    row_length = x[gpus[-1]]
    to_domain_switch = (fabric.zone == Zone.INSIDE) & (fabric.dst >= fabric.n_gpus)
    domain_switches, centres = _neighbours(fabric, x, to_domain_switch)
    x[domain_switches] = centres
    y[domain_switches] = -0.6
    for level in range(1, int(tier.max()) + 1):
        climbs = (tier[fabric.dst] == level) & (tier[fabric.src] < level)
        switches, centres = _neighbours(fabric, x, climbs)
        stride = max(ceil_div(len(switches), _MAX_SWITCHES_IN_A_TIER), 1)
        drawn = switches[np.argsort(centres, kind="stable")][::stride]
        x[drawn] = (np.arange(len(drawn)) + 0.5) * row_length / len(drawn)
    caption = f"{_SWITCHES_CAPTION}, with the domains below and the network above"
    return NodeLayout(x, y, width=620, height=70 * (tier.max() + 1), caption=caption)


def _in_a_grid(fabric: Fabric, sides: tuple[int, ...], domain_size: int) -> NodeLayout:
    """Lays out a corner of the first rail's torus. A third side is drawn at a slant."""
    last_sides = sides[-3:]
    n_sides = len(last_sides)
    corner = [*map(min, last_sides, _MAX_GPUS_ALONG_SIDE[-n_sides:])]
    coordinates = np.indices(corner).reshape(n_sides, -1)
    gpus = np.ravel_multi_index(tuple(coordinates), last_sides) * domain_size
    position = np.full(fabric.n_nodes, complex(np.nan, np.nan))
    position[gpus] = _STEP_ALONG_SIDE[-n_sides:] @ coordinates
    caption = ". The links that wrap around are not drawn"
    if domain_size > 1:
        caption = f" of one rail{caption}"
    width, height = (60 * max(np.nanmax(axis), 1) for axis in (position.real, position.imag))
    return NodeLayout(position.real, position.imag, width, height, caption, max_link_length=1.01)


def _in_a_circle(fabric: Fabric) -> NodeLayout:
    """Puts the GPUs on a circle, and each switch inside it, toward the nodes that it serves."""
    count = min(fabric.n_gpus, _MAX_GPUS_IN_A_CIRCLE)
    x, y = np.full((2, fabric.n_nodes), np.nan)
    angle = 2 * np.pi * np.arange(count) / count
    x[:count] = np.sin(angle)
    y[:count] = np.cos(angle)
    to_a_switch = fabric.switch_of[fabric.dst] >= 0
    # Each round places the switches that are one hop from a node that already has its place.
    while (links := to_a_switch & ~np.isnan(x[fabric.src]) & np.isnan(x[fabric.dst])).any():
        switches, mean_x = _neighbours(fabric, x, links)
        _, mean_y = _neighbours(fabric, y, links)
        x[switches] = 0.7 * mean_x
        y[switches] = 0.7 * mean_y
        # Switches with the same neighbours would hide each other, so all are moved apart a little.
        if len(np.unique((mean_x + 1j * mean_y).round(6))) < len(switches):
            nudge = 0.12 * np.exp(2j * np.pi * np.arange(len(switches)) / len(switches))
            x[switches] += nudge.imag
            y[switches] += nudge.real
    caption = _SWITCHES_CAPTION if len(fabric.radix) else ""
    return NodeLayout(x, y, width=380, height=380, caption=caption)


def _neighbours(fabric: Fabric, position: Floats, links: Bools) -> tuple[Ints, Floats]:
    """Follows those of the links that start at a node with a position.

    Returns:
        The nodes that are reached, and for each the mean position of the nodes that reach it.
    """
    links = links & ~np.isnan(position[fabric.src])
    nodes, node_of_link, n_links = np.unique(
        fabric.dst[links], return_inverse=True, return_counts=True
    )
    return nodes, sum_by_bin(node_of_link, position[fabric.src[links]], len(nodes)) / n_links
