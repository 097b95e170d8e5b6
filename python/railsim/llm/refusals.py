"""The rules by which a training stack would refuse a plan. railsim still times such a plan.

Megatron's rules come from `transformer_config.py` and `arguments.py` in NVIDIA/Megatron-LM at
commit d98e8a6.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Bools
from railsim._base.notes import ProblemNote
from railsim.llm.model import Model
from railsim.llm.plan import Plan
from railsim.llm.plan_table import PlanTable
from railsim.llm.software import software_of


class _SoftwareRule(NamedTuple):
    text: str
    is_broken: Bools | bool
    """Whether each plan breaks the rule."""


def refusals(plan: Plan, model: Model) -> list[str]:
    """Returns a note for each reason why the plan's software would not run it."""
    reasons = [*broken_rules(PlanTable.of(model, plan)), *_missing_features(plan, model)]
    return [ProblemNote(f"{plan.software} would refuse this plan: {reason}.") for reason in reasons]


def broken_rules(plans: PlanTable) -> list[str]:
    """Lists the rules that all of the plans break."""
    return [rule.text for rule in _rules(plans) if np.all(rule.is_broken)]


def breaks_no_rule(plans: PlanTable) -> Bools:
    """Returns whether each plan combines its settings in a way that the software accepts."""
    is_refused = np.zeros(len(plans), np.bool_)
    for rule in _rules(plans):
        is_refused |= rule.is_broken
    return ~is_refused


def _missing_features(plan: Plan, model: Model) -> Iterator[str]:
    software = software_of(plan.software)
    if isinstance(plan.schedule, str) and plan.schedule not in software.schedules:
        yield f"it has no built-in {plan.schedule} schedule"
    if plan.cuda_graphs not in software.cuda_graphs:
        yield f"it has no {plan.cuda_graphs} CUDA graphs"
    if model.experts and plan.dispatch not in software.dispatchers:
        yield f"it has no {plan.dispatch} dispatcher"
    if model.experts and plan.fused_experts and not software.fuses_experts:
        yield "it has no fused experts"


def _rules(plans: PlanTable) -> Iterator[_SoftwareRule]:
    common = plans.common
    if plans.software.whole_rounds:
        yield _SoftwareRule(
            "it interleaves only if pp is above 1 and divides the count of microbatches",
            (plans.interleave > 1) & ((plans.pp == 1) | (plans.microbatches % plans.pp > 0)),
        )
    if "tp" in common.overlap and not common.sequence_parallel:
        yield _SoftwareRule("overlapping tp needs sequence_parallel", plans.tp > 1)
    if common.cuda_graphs == "partial":
        yield _SoftwareRule(
            "partial CUDA graphs rule out recompute='full'", plans.recomputes_layers
        )
    if common.cuda_graphs != "none" and plans.model.dropout:
        yield _SoftwareRule(
            "CUDA graphs cannot recompute scores or MLPs that have dropout",
            (plans.recomputes_scores | plans.recomputes_mlp) & ~plans.recomputes_layers,
        )
    if plans.model.experts:
        yield from _expert_rules(plans)
        yield from _ep_overlap_rules(plans)


def _expert_rules(plans: PlanTable) -> Iterator[_SoftwareRule]:
    common = plans.common
    if plans.software.regathers and not common.sequence_parallel:
        yield _SoftwareRule("experts with tp > 1 need sequence_parallel", plans.tp > 1)
    if common.dispatch != "all_to_all":
        yield _SoftwareRule(
            f"{common.dispatch} needs experts on several GPUs", plans.ep * plans.etp == 1
        )
    if common.dispatch == "deepep":
        yield _SoftwareRule("deepep cannot pad dropped tokens", common.drops_tokens)
    if common.fused_experts:
        yield _SoftwareRule("fused experts need etp=1", plans.etp > 1)
        yield _SoftwareRule("fused experts need FP8 or FP4", common.precision == "bf16")
    if common.cuda_graphs == "partial":
        yield _SoftwareRule(
            "partial CUDA graphs rule out recompute='mlp' in a model with experts",
            plans.recomputes_mlp & ~plans.recomputes_layers,
        )
    if common.cuda_graphs == "full":
        # A graph cannot stop for the host to read how many tokens each expert got.
        counts_stay_on_gpu = common.fused_experts and common.dispatch == "hybridep"
        yield _SoftwareRule(
            "full CUDA graphs need fused experts with dispatch='hybridep', or dropped tokens",
            not (common.drops_tokens or counts_stay_on_gpu),
        )


def _ep_overlap_rules(plans: PlanTable) -> Iterator[_SoftwareRule]:
    """Yields the rules for overlapping ep under schedules that need the software to pair passes.

    DualPipe already pairs its passes, and a user's schedule may too, so no rule applies to them.
    """
    if "ep" not in plans.common.overlap or plans.schedule not in ("1f1b", "zero_bubble"):
        return
    has_ep = plans.ep > 1
    if "ep" not in plans.software.overlaps:
        yield _SoftwareRule(f"it does not overlap ep under {plans.schedule}", has_ep)
        return
    yield _SoftwareRule(
        "overlapping ep rules out recompute='mlp' and 'full'", has_ep & plans.recomputes_mlp
    )
    yield _SoftwareRule(
        "overlapping ep with pp > 1 needs interleave > 1",
        has_ep & (plans.pp > 1) & (plans.interleave == 1),
    )
    yield _SoftwareRule(
        "overlapping ep allows one layer of multi-token prediction at most",
        has_ep & (plans.model.mtp_layers > 1),
    )
