"""The alpha-beta cost of each collective of a step, from how its group is spread over domains."""

import math
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Literal, NamedTuple

import numpy as np

from railsim._base.columns import Ints, ints
from railsim._base.divisors import ceil_div
from railsim.collectives.deepep import deepep_algorithm
from railsim.llm.dispatchers import dispatchers
from railsim.llm.groups import ProcessGroup
from railsim.llm.placement import CP, DIMENSIONS, DP, PP, TP
from railsim.llm.plan_table import Amount, PlanTable
from railsim.llm.volumes import (
    COMBINE,
    DISPATCH,
    activation_size,
    layer_collective_size,
    weight_calls,
)
from railsim.training.analytic.alpha_beta import AlphaBeta, AlphaBetaModel, GroupExtent

FREE = AlphaBeta(0.0, 0.0)
# Megatron's rule for the parameters in a bucket of gradients, which must fill even a wide ring.
_SMALLEST_BUCKET = 40e6
_BUCKET_PER_REPLICA = 1e6


class TrafficCosts(NamedTuple):
    """The cost of each collective and send of a step. Whatever is left out is free."""

    collectives: Mapping[tuple[ProcessGroup, str], AlphaBeta]
    """The costs by process group and operation."""
    send_inside: AlphaBeta = FREE
    """The cost of a send to the next stage in the same domain."""
    send_across: AlphaBeta = FREE
    """The cost of a send to the next stage in another domain."""
    send_over_border: AlphaBeta = FREE
    """The cost of a send to the next stage in another partition of a mixed cluster."""

    def of(self, group: ProcessGroup, op: str) -> AlphaBeta:
        return self.collectives.get((group, op), FREE)


FREE_NETWORK = TrafficCosts({})


def costs_of(
    plans: PlanTable, inside: Ints, network: AlphaBetaModel, order: tuple[str, ...] = DIMENSIONS
) -> TrafficCosts:
    """Costs the traffic of many plans. `inside` has their tp, cp, dp and pp inside a domain."""
    collectives: dict[tuple[ProcessGroup, str], AlphaBeta] = {}
    extent_of = cache(partial(_extent, plans, inside, order))
    for group, op, size in typical_collectives(plans):
        # A reduce-scatter is an all-gather in reverse, and costs about the same.
        if op == "reduce_scatter" and (group, "all_gather") in collectives:
            collectives[group, op] = collectives[group, "all_gather"]
        elif group == "ep":
            collectives[group, op] = _all_to_all_cost(plans, op, extent_of(group), size, network)
        else:
            collectives[group, op] = network.collective(op, extent_of(group), size)
    send_size = activation_size(plans)
    return TrafficCosts(
        collectives,
        send_inside=network.send_inside(send_size),
        send_across=network.send_across(extent_of("pp"), send_size),
    )


def typical_collectives(plans: PlanTable) -> Iterator[tuple[ProcessGroup, str, Amount]]:
    """Yields the group, the operation and a typical size of each collective that any plan runs.

    The size decides which algorithm and protocol the collective is costed with.
    """
    gather_and_scatter = ("all_gather", "reduce_scatter")
    ops_in_layers: dict[ProcessGroup, tuple[str, ...]] = {
        "tp": gather_and_scatter if plans.common.sequence_parallel else ("all_reduce",),
        "cp": gather_and_scatter,
    }
    if plans.model.experts:
        ops_in_layers |= {"etp": gather_and_scatter, "ep": (DISPATCH, COMBINE)}
    for group, ops in ops_in_layers.items():
        if (plans.ranks(group) > 1).any():
            yield from ((group, op, layer_collective_size(plans, group, op)) for op in ops)

    layer_sizes: dict[tuple[ProcessGroup, str], Amount] = {}
    for phase in ("start", "forward", "backward", "end"):
        for group, op, sizes in weight_calls(plans, phase):
            layer = sizes.moe if plans.model.experts else sizes.dense
            layer_sizes[group, op] = np.maximum(layer, layer_sizes.get((group, op), 0))
    for (group, op), layer in layer_sizes.items():
        # ZeRO 2 and 3 move a layer at a time. The others move a bucket, or else a whole stage.
        bucket = layer * plans.model.layers / plans.pp
        if "dp" in plans.common.overlap:
            bucket = np.clip(bucket_size(plans), layer, bucket)
        yield group, op, np.where(plans.zero >= 2, layer, bucket)


def bucket_size(plans: PlanTable) -> Amount:
    """Returns the fewest bytes of gradients that one call reduces when dp is overlapped."""
    parameters: Amount = np.maximum(_SMALLEST_BUCKET, _BUCKET_PER_REPLICA * plans.cp * plans.dp)
    return parameters * plans.sent_gradient_bytes


def _all_to_all_cost(
    plans: PlanTable, op: str, extent: GroupExtent, size: Amount, network: AlphaBetaModel
) -> AlphaBeta:
    """Costs a dispatch or a combine, by the GPU whose experts receive the most tokens."""
    routing = plans.routing
    algorithm = dispatchers()[plans.common.dispatch].algorithm
    if not routing.crosses_once(algorithm):
        cost = network.all_to_all(extent, size)
        return cost._replace(per_byte=cost.per_byte * plans.expert_imbalance)
    # The size counts a token once for each of its experts, but it goes to each place only once.
    top_k, domains = plans.model.top_k, extent.domains
    to_gpu = routing.chance_to_reach(plans.expert_imbalance / plans.ep, top_k, domains) / top_k
    to_domain = routing.chance_to_reach(1 / domains, top_k, domains) / top_k
    return network.all_to_all_on_rails(
        extent, size, deepep_algorithm(op, algorithm), to_gpu, to_domain
    )


def _extent(
    plans: PlanTable, inside: Ints, order: tuple[str, ...], group: ProcessGroup | Literal["pp"]
) -> GroupExtent:
    """Works out how a process group, or the pipeline, is spread over domains."""
    across = ceil_div(plans.degrees, inside)
    strides = {}
    stride = np.ones_like(plans.tp)
    for dimension in map(DIMENSIONS.index, order):
        strides[dimension] = stride
        stride = stride * across[dimension]
    if group == "pp":
        return GroupExtent(inside[PP], across[PP], strides[PP])
    carving = plans.stage_degrees.carving(group, inside)

    def stride_along(dimension: int) -> Ints:
        earlier = math.prod(factors.across[dimension] for factors in carving.earlier)
        return ints(strides[dimension] * earlier)

    # The first of tp, cp and dp in which the group spans several domains sets its stride.
    stride = stride_along(DP)
    for dimension in (CP, TP):
        stride = np.where(carving.group.across[dimension] > 1, stride_along(dimension), stride)
    per_domain = np.prod(carving.group.inside, axis=0)
    return GroupExtent(per_domain, ceil_div(plans.ranks(group), per_domain), stride)
