"""Finds the tiers and the rails of a network that is given only as links."""

from dataclasses import replace

import numpy as np

from railsim._base.columns import Bools, Ints, bools, ints
from railsim.fabric.graph import Fabric, Zone, link_kind

_MAX_TIERS = 8
_FLAT_KINDS = ("domain", "nic", "switch-switch", "gpu-gpu")


def with_tiers(fabric: Fabric, outside: Bools, *, any_clos: bool = False) -> Fabric:
    """Makes the `outside` links the network between domains, and gives its switches tiers.

    The tiers decide the routes. They allow the strictest of these kinds of route under which all
    the NICs that are connected can still reach each other:

    1. Up the tiers and then down, as in a Clos.
    2. Any way through the switches.
    3. Any way through switches and GPUs.

    With `any_clos`, a network whose links all join neighbouring tiers counts as a Clos, even if
    that leaves some NICs without a route.
    """
    src = fabric.src[outside]
    dst = fabric.dst[outside]
    n_gpus = fabric.n_gpus
    component = fabric.router.components(outside)
    depth = _hops_from_gpus(fabric, src, dst)
    is_switch = np.isin(np.arange(fabric.n_nodes), src) & (np.arange(fabric.n_nodes) >= n_gpus)
    is_layered = bool((np.abs(depth[src] - depth[dst]) == 1).all())
    if is_layered and (any_clos or _top_reaches_all_nics(depth, src, dst, component, n_gpus)):
        tier = depth
        kind = np.maximum(depth[fabric.src], depth[fabric.dst])
        names = tuple(map(link_kind, range(depth.max() + 1)))
    else:
        has_direct_links = (np.maximum(src, dst) < n_gpus).any()
        switches_suffice = not has_direct_links and _top_reaches_all_nics(
            ints(is_switch), src, dst, component, n_gpus
        )
        tier = ints(is_switch & switches_suffice)
        names = _FLAT_KINDS
        kind_by_switch_ends = ints([*map(names.index, ("gpu-gpu", "nic", "switch-switch"))])
        switch_ends = ints(fabric.src >= n_gpus) + ints(fabric.dst >= n_gpus)
        kind = np.where(outside, kind_by_switch_ends[switch_ends], names.index("domain"))
    return replace(
        fabric,
        tier=tier,
        switch_of=np.where(is_switch, np.cumsum(is_switch) - 1, -1),
        radix=np.bincount(src, minlength=fabric.n_nodes)[is_switch],
        zone=ints(np.where(outside, Zone.NETWORK, Zone.INSIDE)),
        kind=kind,
        kind_names=names,
    )


def components_by_rail(fabric: Fabric, size: int) -> Ints:
    """Returns the network's connected component for each GPU's NIC, with a row per domain."""
    return fabric.router.components(fabric.is_outside)[fabric.gateway].reshape(-1, size)


def _hops_from_gpus(fabric: Fabric, src: Ints, dst: Ints) -> Ints:
    """Returns how many of these links lie between each node and the nearest GPU."""
    depth = np.zeros(fabric.n_nodes, np.int64)
    reached = np.arange(fabric.n_nodes) < fabric.n_gpus
    for level in range(1, _MAX_TIERS + 1):
        found = dst[reached[src] & ~reached[dst]]
        depth[found] = level
        reached[found] = True
    return depth


def _top_reaches_all_nics(tier: Ints, src: Ints, dst: Ints, component: Ints, n_gpus: int) -> bool:
    """Whether one top switch in each connected component reaches all its NICs without climbing.

    Only the top switch with the most links is tried, and no route may pass through a GPU.
    """
    n_links = np.bincount(src, minlength=len(tier))
    order = np.lexsort((n_links, tier, component))
    is_last_of_component = np.diff(component[order], append=-1) != 0
    reached = np.zeros(len(tier), np.bool_)
    reached[order[is_last_of_component]] = True
    is_usable = bools((src >= n_gpus) & (tier[dst] <= tier[src]))
    near = src[is_usable]
    far = dst[is_usable]
    while (found := far[reached[near] & ~reached[far]]).size:
        reached[found] = True
    return bool(reached[src[src < n_gpus]].all())
