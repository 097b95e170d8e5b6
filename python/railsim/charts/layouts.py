"""Where a picture of a cluster puts each node."""

import math
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Bools, Floats, Ints, sum_by_bin
from railsim.fabric import Cluster, Fabric, Zone
from railsim.fabric.topologies.design import by_tier

_MAX_GPUS, _RACK, _MAX_IN_A_CIRCLE, _MAX_IN_A_TIER = 64, 72, 256, 32
# Of a torus's last three sides: how many GPUs are drawn, and where one step along it leads.
_CORNER, _STEPS = (3, 6, 8), np.array([0.36 + 0.22j, 1j, 1])


class Drawing(NamedTuple):
    x: Floats
    """By node, as is `y`. NaN is not drawn."""
    y: Floats
    width: float
    height: float
    caption: str
    longest: float = math.inf
    """A longer link is not drawn."""


def layout_of(cluster: Cluster) -> Drawing:
    fabric, graph = cluster.fabric, cluster.partitions[0].graph
    if cluster.is_clos:
        return _in_tiers(fabric, fabric.tier)
    if graph and graph.network == "torus" and len(sides := by_tier(graph.options["shape"])) > 1:
        return _in_a_grid(fabric, sides, cluster.domain.size)
    if fabric.tier.any() and (port := _port_reached(fabric)).max() > 1:
        return _in_tiers(fabric, port)
    return _in_a_circle(fabric)


def _port_reached(fabric: Fabric) -> Ints:
    """For each switch of a flat network: by which of their ports GPUs reach it, from 1 up."""
    links = np.flatnonzero(fabric.is_outside & (fabric.src < fabric.n_gpus))
    links = links[np.argsort(fabric.src[links], kind="stable")]
    place = np.arange(len(links)) - np.searchsorted(fabric.src[links], fabric.src[links])
    port = np.zeros(fabric.n_nodes, np.int64)
    port[fabric.dst[links]] = place + 1
    return port


def _in_tiers(fabric: Fabric, tier: Ints) -> Drawing:
    """Switches are spread evenly, in the order of what hangs from them."""
    x, y = np.full(fabric.n_nodes, np.nan), tier.astype(np.float64)
    gpus = np.arange(
        min(fabric.n_gpus, _RACK if fabric.domain_of[:_RACK].max() == 0 else _MAX_GPUS)
    )
    x[gpus] = gpus + 1.5 * fabric.domain_of[gpus]
    width = x[gpus[-1]]
    inside = (fabric.zone == Zone.INSIDE) & (fabric.dst >= fabric.n_gpus)
    below, middle = _neighbours(fabric, x, inside)
    x[below], y[below] = middle, -0.6
    for level in range(1, int(tier.max()) + 1):
        climbs = (tier[fabric.dst] == level) & (tier[fabric.src] < level)
        above, middle = _neighbours(fabric, x, climbs)
        above = above[np.argsort(middle, kind="stable")][
            :: max(-(-len(above) // _MAX_IN_A_TIER), 1)
        ]
        x[above] = (np.arange(len(above)) + 0.5) * width / len(above)
    caption = " and switches (squares): their domains below, the network above"
    return Drawing(x, y, 620, 70 * (tier.max() + 1), caption)


def _in_a_grid(fabric: Fabric, sides: tuple[int, ...], domain_size: int) -> Drawing:
    """A corner of the first rail's torus, with a third side drawn aslant."""
    last = sides[-3:]
    places = np.indices([*map(min, last, _CORNER[-len(last) :])]).reshape(len(last), -1)
    at = np.full(fabric.n_nodes, complex(np.nan, np.nan))
    at[np.ravel_multi_index(tuple(places), last) * domain_size] = _STEPS[-len(last) :] @ places
    caption = " of one rail" * (domain_size > 1) + ". The links that wrap around are not drawn"
    width, height = (60 * max(np.nanmax(axis), 1) for axis in (at.real, at.imag))
    return Drawing(at.real, at.imag, width, height, caption, longest=1.01)


def _in_a_circle(fabric: Fabric) -> Drawing:
    """GPUs around the edge, and each switch of the network toward those it serves."""
    count = min(fabric.n_gpus, _MAX_IN_A_CIRCLE)
    x, y = np.full((2, fabric.n_nodes), np.nan)
    angle = 2 * np.pi * np.arange(count) / count
    x[:count], y[:count] = np.sin(angle), np.cos(angle)
    to_a_switch = fabric.switch_of[fabric.dst] >= 0
    while (reach := to_a_switch & ~np.isnan(x[fabric.src]) & np.isnan(x[fabric.dst])).any():
        (switches, across), (_, up) = (_neighbours(fabric, axis, reach) for axis in (x, y))
        # Switches with the same neighbours would hide each other.
        is_crowded = len(np.unique((across + 1j * up).round(6))) < len(up)
        nudge = 0.12 * is_crowded * np.exp(2j * np.pi * np.arange(len(up)) / len(up))
        x[switches], y[switches] = 0.7 * across + nudge.imag, 0.7 * up + nudge.real
    return Drawing(x, y, 380, 380, " and switches (squares)" * bool(len(fabric.radix)))


def _neighbours(fabric: Fabric, at: Floats, links: Bools) -> tuple[Ints, Floats]:
    """The nodes that these links reach from nodes already placed, and the mean place of those."""
    links = links & ~np.isnan(at[fabric.src])
    nodes, node, count = np.unique(fabric.dst[links], return_inverse=True, return_counts=True)
    return nodes, sum_by_bin(node, at[fabric.src[links]], len(nodes)) / count
