"""The size in bytes of each collective of a step, as nccl-tests counts sizes."""

from collections.abc import Iterator
from typing import Final, Literal, NamedTuple

import numpy as np

from railsim._base.columns import Bools, Floats, Ints
from railsim.llm.groups import ProcessGroup
from railsim.llm.plan_table import Amount, PerBlock, PlanTable

StepPhase = Literal["start", "forward", "backward", "end"]
"""When weights or gradients move: once at a step's start or end, or in every microbatch's pass."""
DISPATCH: Final = "dispatch"
"""The all-to-all that takes tokens to their experts."""
COMBINE: Final = "combine"
"""The all-to-all that brings the experts' outputs back."""
FP8_WITH_SCALES = 1 + 4 / 128
"""The bytes per element of a token in FP8, which has a four-byte scale for every 128 elements."""


class _ZeroCollective(NamedTuple):
    phase: StepPhase
    op: str
    zero_stages: tuple[int, ...]
    """The ZeRO stages that run this collective."""

    def is_run_under(self, zero: Ints) -> Bools:
        """Whether each of these ZeRO stages runs it. A lookup is far quicker than `np.isin`."""
        return np.array([stage in self.zero_stages for stage in range(4)])[zero]


_ZERO_COLLECTIVES = (
    _ZeroCollective("start", "all_gather", zero_stages=(1, 2)),
    _ZeroCollective("forward", "all_gather", zero_stages=(3,)),
    _ZeroCollective("backward", "all_gather", zero_stages=(3,)),
    _ZeroCollective("backward", "reduce_scatter", zero_stages=(2, 3)),
    _ZeroCollective("end", "reduce_scatter", zero_stages=(1,)),
    _ZeroCollective("end", "all_reduce", zero_stages=(0,)),
)
_GROUP_OF_COPIES: dict[ProcessGroup, ProcessGroup] = {
    "dp": "dp_copies",
    "expert_dp": "expert_copies",
}


class WeightCall(NamedTuple):
    """A collective of weights or gradients. Its sizes are zero for plans that do not run it."""

    group: ProcessGroup
    op: str
    sizes: PerBlock


def weight_calls(plans: PlanTable, phase: StepPhase) -> Iterator[WeightCall]:
    """Yields the collectives of weights and gradients that any of the plans runs in a phase."""
    for group, parameters in plans.parameters.items():
        ranks = plans.ranks(group)
        for collective in _ZERO_COLLECTIVES:
            if collective.phase != phase:
                continue
            is_run = collective.is_run_under(plans.zero) & (ranks > 1)
            if is_run.any():
                # An all-gather moves BF16 weights, and the other collectives move gradients.
                element_bytes = 2.0 if collective.op == "all_gather" else plans.sent_gradient_bytes
                yield WeightCall(group, collective.op, parameters.times(element_bytes * is_run))
        # Under hybrid sharding, the copies of each shard then sum their gradients.
        copies = _GROUP_OF_COPIES[group]
        if phase == "end" and (has_copies := plans.ranks(copies) > 1).any():
            shards = parameters.times(plans.sent_gradient_bytes / ranks * has_copies)
            yield WeightCall(copies, "all_reduce", shards)


def activation_size(plans: PlanTable) -> Floats:
    """Returns one GPU's share of a microbatch's hidden states, which it sends to the next stage."""
    return 2 * plans.tokens * plans.model.hidden / plans.tp


def layer_collective_size(plans: PlanTable, group: ProcessGroup, op: str) -> Amount:
    """Returns the size of a collective inside a layer."""
    activations = activation_size(plans)
    top_k = plans.model.top_k
    match group:
        case "tp":
            return activations * plans.tp
        case "cp":
            return 2 * plans.tokens * plans.cp * plans.kv_width
        case "etp":
            # Without ep, a token is gathered once, and only then copied to each of its experts.
            copies = np.where(plans.ep > 1, top_k * plans.expert_imbalance, 1)
            return activations * plans.etp * copies
        case _:
            is_fp8 = op == DISPATCH and plans.common.fp8_dispatch
            return activations * top_k * (FP8_WITH_SCALES / 2 if is_fp8 else 1.0)
