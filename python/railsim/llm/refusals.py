"""The plans that a training stack would not run, though railsim can time them.

Megatron's rules are those of `transformer_config.py` and `arguments.py` in NVIDIA/Megatron-LM at
d98e8a6.
"""

from collections.abc import Iterator

import numpy as np

from railsim._base.columns import Bools
from railsim.llm.model import Model
from railsim.llm.plan import Plan
from railsim.llm.plan_table import Plans
from railsim.llm.software import software_of

Conflict = tuple[str, Bools | bool]
"""A rule, and the plans that break it."""


def refusals(plan: Plan, model: Model) -> list[str]:
    """A sentence for each reason why the plan's software would not run it."""
    reasons = [*broken_rules(Plans.of(model, plan)), *_missing_features(plan, model)]
    return [f"{plan.software} would refuse this plan: {reason}." for reason in reasons]


def broken_rules(plans: Plans) -> list[str]:
    """The rules that every one of the plans breaks."""
    return [rule for rule, is_broken in _conflicts(plans) if np.all(is_broken)]


def is_consistent(plans: Plans) -> Bools:
    """Whether each plan's settings go together."""
    is_refused = np.zeros(len(plans), np.bool_)
    for _, is_broken in _conflicts(plans):
        is_refused |= is_broken
    return ~is_refused


def _missing_features(plan: Plan, model: Model) -> Iterator[str]:
    software = software_of(plan.software)
    if isinstance(plan.schedule, str) and plan.schedule not in software.schedules.split():
        yield f"it has no {plan.schedule} schedule of its own"
    if plan.cuda_graphs not in software.cuda_graphs.split():
        yield f"it has no {plan.cuda_graphs} CUDA graphs"
    if model.experts and plan.dispatch not in software.dispatchers.split():
        yield f"it has no {plan.dispatch} dispatcher"
    if model.experts and plan.fused_experts and not software.fuses_experts:
        yield "it has no fused experts"


def _conflicts(plans: Plans) -> Iterator[Conflict]:
    plan = plans.common
    if plans.software.whole_rounds:
        yield (
            "it interleaves only if pp is above 1 and divides the count of microbatches",
            (plans.interleave > 1) & ((plans.pp == 1) | (plans.microbatches % plans.pp > 0)),
        )
    if "tp" in plan.overlap and not plan.sequence_parallel:
        yield "overlapping tp needs sequence_parallel", plans.tp > 1
    if plan.cuda_graphs == "partial":
        yield "partial CUDA graphs rule out recompute='full'", plans.recomputes_layers
    if plan.cuda_graphs != "none" and plans.model.dropout:
        is_redone = (plans.recomputes_scores | plans.recomputes_mlp) & ~plans.recomputes_layers
        yield "CUDA graphs cannot recompute scores or MLPs that have dropout", is_redone
    if plans.model.experts:
        yield from _of_experts(plans)
        yield from _of_overlapped_experts(plans)


def _of_experts(plans: Plans) -> Iterator[Conflict]:
    plan = plans.common
    if plans.software.regathers and not plan.sequence_parallel:
        yield "experts with tp > 1 need sequence_parallel", plans.tp > 1
    if plan.dispatch != "all_to_all":
        yield f"{plan.dispatch} needs experts on several GPUs", plans.ep * plans.etp == 1
    yield "deepep cannot pad dropped tokens", plan.dispatch == "deepep" and plan.drops_tokens
    if plan.fused_experts:
        yield "fused experts need etp=1", plans.etp > 1
        yield "fused experts need FP8 or FP4", plan.precision == "bf16"
    if plan.cuda_graphs == "partial":
        yield (
            "partial CUDA graphs rule out recompute='mlp' in a model with experts",
            plans.recomputes_mlp & ~plans.recomputes_layers,
        )
    # A graph cannot stop for the host to read how many tokens each expert got.
    has_fixed_shapes = plan.drops_tokens or (plan.fused_experts and plan.dispatch == "hybridep")
    yield (
        "full CUDA graphs need fused experts with dispatch='hybridep', or dropped tokens",
        plan.cuda_graphs == "full" and not has_fixed_shapes,
    )


def _of_overlapped_experts(plans: Plans) -> Iterator[Conflict]:
    """DualPipe pairs passes by itself, and so may a user's schedule. 1F1B needs help for it."""
    if "ep" not in plans.common.overlap or plans.schedule not in ("1f1b", "zero_bubble"):
        return
    is_spread = plans.ep > 1
    if "ep" not in plans.software.overlaps.split():
        yield f"it does not overlap ep under {plans.schedule}", is_spread
        return
    yield "overlapping ep rules out recompute='mlp' and 'full'", is_spread & plans.recomputes_mlp
    yield (
        "overlapping ep with pp > 1 needs interleave > 1",
        is_spread & (plans.pp > 1) & (plans.interleave == 1),
    )
    yield (
        "overlapping ep allows one layer of multi-token prediction at most",
        is_spread & (plans.model.mtp_layers > 1),
    )
