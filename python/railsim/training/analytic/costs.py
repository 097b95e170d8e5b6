"""The cost of each collective of a step, from where its group lies."""

import math
from collections.abc import Iterator
from functools import cache, partial
from typing import Literal, NamedTuple

import numpy as np

from railsim._base.columns import Ints
from railsim.collectives.deepep import algorithm_of
from railsim.llm.dispatchers import dispatchers
from railsim.llm.groups import Group
from railsim.llm.placement import DIMENSIONS
from railsim.llm.plan_table import Amount, Plans
from railsim.llm.volumes import COMBINE, DISPATCH, boundary_size, layer_size, weight_calls
from railsim.training.analytic.alpha_beta import AlphaBeta, AlphaBetaModel, Extent

FREE = AlphaBeta(0.0, 0.0)
# Megatron's rule for a bucket of gradients, in parameters: large enough to fill a wide ring.
_SMALLEST_BUCKET, _BUCKET_A_REPLICA = 40e6, 1e6


class Costs(NamedTuple):
    """By default everything is free."""

    collectives: dict[tuple[Group, str], AlphaBeta] = {}  # noqa: RUF012  (it is never changed)
    send_inside: AlphaBeta = FREE
    """From a stage to the next in the same domain."""
    send_across: AlphaBeta = FREE
    send_over_border: AlphaBeta = FREE

    def of(self, group: Group, op: str) -> AlphaBeta:
        return self.collectives.get((group, op), FREE)


def costs_of(
    plans: Plans, inside: Ints, network: AlphaBetaModel, order: tuple[str, ...] = DIMENSIONS
) -> Costs:
    """The costs for these plans. `inside` has the degree of tp, cp, dp and pp inside a domain."""
    found: dict[tuple[Group, str], AlphaBeta] = {}
    extent_of = cache(partial(_extent, plans, inside, order))
    for group, op, size in usual_calls(plans):
        # A reduction mirrors a spread, at about the same cost.
        if op == "reduce_scatter" and (group, "all_gather") in found:
            found[group, op] = found[group, "all_gather"]
        elif group == "ep":
            found[group, op] = _exchange(plans, op, extent_of(group), size, network)
        else:
            found[group, op] = network.gather(op, extent_of(group), size)
    return Costs(found, *network.send(extent_of("pp"), boundary_size(plans)))


def usual_calls(plans: Plans) -> Iterator[tuple[Group, str, Amount]]:
    """Each collective that any of the plans makes, with the size that decides its algorithm."""
    gathers = ("all_gather", "reduce_scatter")
    tensor = gathers if plans.common.sequence_parallel else ("all_reduce",)
    in_layers: dict[Group, tuple[str, ...]] = {"tp": tensor, "cp": gathers}
    if plans.model.experts:
        in_layers |= {"etp": gathers, "ep": (DISPATCH, COMBINE)}
    for group, ops in in_layers.items():
        if (plans.ranks(group) > 1).any():
            yield from ((group, op, layer_size(plans, group, op)) for op in ops)
    layers: dict[tuple[Group, str], Amount] = {}
    for when in ("start", "forward", "backward", "end"):
        for group, op, sizes in weight_calls(plans, when):
            layer = sizes.moe if plans.model.experts else sizes.dense
            layers[group, op] = np.maximum(layer, layers.get((group, op), 0))
    for (group, op), layer in layers.items():
        whole = layer * plans.model.layers / plans.pp
        bucket = (
            np.clip(bucket_size(plans), layer, whole) if "dp" in plans.common.overlap else whole
        )
        yield group, op, np.where(plans.zero > 1, layer, bucket)


def bucket_size(plans: Plans) -> Amount:
    """The least bytes of gradients that are reduced in one call, under overlap."""
    size: Amount = np.maximum(_SMALLEST_BUCKET, _BUCKET_A_REPLICA * plans.cp * plans.dp)
    return size * plans.summed_bytes


def _exchange(
    plans: Plans, op: str, extent: Extent, size: Amount, network: AlphaBetaModel
) -> AlphaBeta:
    """A dispatch or a combine, at the pace of the GPU whose experts get the most tokens."""
    routing, top_k = plans.routing, plans.model.top_k
    algorithm = dispatchers()[plans.common.dispatch].algorithm
    if not routing.crosses_once(algorithm):
        cost = network.exchange(extent, size)
        return cost._replace(per_byte=cost.per_byte * plans.busiest)
    shares = (plans.busiest / plans.ep, 1 / extent.y)
    reached = (routing.reached(share, top_k, extent.y) / top_k for share in shares)
    return network.exchange_on_rails(extent, size, algorithm_of(op, algorithm), *reached)


def _extent(
    plans: Plans, inside: Ints, order: tuple[str, ...], group: Group | Literal["pp"]
) -> Extent:
    """Where a group lies, or the pipeline."""
    far, strides, stride = -(-plans.degrees // inside), {}, np.ones_like(plans.tp)
    for dimension in map(DIMENSIONS.index, order):
        strides[dimension], stride = stride, stride * far[dimension]
    if group == "pp":
        return Extent(inside[3], far[3], strides[3])
    *earlier, own, _ = plans.groups.carved(group, inside)
    x = np.prod(own.inside, axis=0)
    # Its domains lie as far apart as those of the first dimension in which it has several.
    for dimension in (2, 1, 0):
        apart = strides[dimension] * math.prod(one.across[dimension] for one in earlier)
        stride = np.where((own.across[dimension] > 1) | (dimension == 2), apart, stride)
    return Extent(x, -(-plans.ranks(group) // x), stride)
