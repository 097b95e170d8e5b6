"""The bytes of each collective of a step, as nccl-tests counts them."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from railsim._base.columns import Floats
from railsim.llm.groups import Group
from railsim.llm.plan_table import Amount, Blocks, Plans

When = Literal["start", "forward", "backward", "end"]
DISPATCH, COMBINE = "dispatch", "combine"
"""The all-to-alls that take tokens to their experts, and that bring them back."""
# A token in FP8 has a scale of four bytes for every 128 numbers.
FP8_WITH_SCALES = 1 + 4 / 128

# What moves a block's weights and gradients at each ZeRO stage, and when.
_WEIGHT_OPS: dict[tuple[When, str], tuple[int, ...]] = {
    ("start", "all_gather"): (1, 2),
    ("forward", "all_gather"): (3,),
    ("backward", "all_gather"): (3,),
    ("backward", "reduce_scatter"): (2, 3),
    ("end", "reduce_scatter"): (1,),
    ("end", "all_reduce"): (0,),
}
_COPIES: dict[Group, Group] = {"dp": "dp_copies", "expert_dp": "expert_copies"}


class WeightCall(NamedTuple):
    """A collective of weights or gradients. Its sizes are zero for plans that do not make it."""

    group: Group
    op: str
    sizes: Blocks


def weight_calls(plans: Plans, when: When) -> Iterator[WeightCall]:
    """The calls that any of the plans makes at this point of a step."""
    for group, parameters in plans.parameters.items():
        ranks = plans.ranks(group)
        for (moment, op), zeros in _WEIGHT_OPS.items():
            if moment == when and (is_made := np.isin(plans.zero, zeros) & (ranks > 1)).any():
                width = 2.0 if op == "all_gather" else plans.summed_bytes
                yield WeightCall(group, op, parameters.times(width * is_made))
        # Under hybrid sharding, the copies of each shard then sum their gradients.
        if when == "end" and (is_made := plans.ranks(_COPIES[group]) > 1).any():
            shards = parameters.times(plans.summed_bytes / ranks * is_made)
            yield WeightCall(_COPIES[group], "all_reduce", shards)


def boundary_size(plans: Plans) -> Floats:
    """What a GPU hands to the next stage: a tensor-parallel group splits the activations."""
    return 2 * plans.tokens * plans.model.hidden / plans.tp


def layer_size(plans: Plans, group: Group, op: str) -> Amount:
    """The size of a collective inside a layer."""
    own, top_k = boundary_size(plans), plans.model.top_k
    match group:
        case "tp":
            return own * plans.tp
        case "cp":
            return 2 * plans.tokens * plans.cp * plans.own_kv
        case "etp":
            # With no exchange before it, a token is gathered once, and copied to its experts later.
            return own * plans.etp * np.where(plans.ep > 1, top_k * plans.busiest, 1)
        case _:
            is_narrow = op == DISPATCH and plans.common.fp8_dispatch
            return own * top_k * (FP8_WITH_SCALES / 2 if is_narrow else 1.0)
