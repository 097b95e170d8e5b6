"""Checks a model against the counts of parameters that Megatron prints for its GPUs."""

import re

import numpy as np

from railsim._base.columns import Floats
from railsim._base.errors import InputError
from railsim.formats.jobs.megatron.arguments import Arguments
from railsim.llm.model import Model
from railsim.llm.plan import Plan
from railsim.llm.plan_table import layers_by_chunk

_AGREES, _CONTRADICTS = 0.02, 0.10
"""Relative differences. Small ones come from norms, gates and padding, which forks vary."""
_OF_A_GPU = re.compile(
    r"number of parameters on \(tensor, [\w, ]*pipeline\) model parallel rank "
    r"\((?:\d+, )+(\d{1,6})\): (\d{4,15})(?![\d.])"
)


def check_parameters(run: str, arguments: Arguments, model: Model, plan: Plan) -> list[str]:
    """Gives a note if the counts differ a little, and refuses a model that they contradict."""
    stated = {int(stage): int(count) for stage, count in _OF_A_GPU.findall(run)}
    # DeepSpeed deals the layers out by its own rule, so only the sum over all stages compares.
    is_comparable = len(stated) == plan.pp or not arguments.has("deepspeed")
    if not stated or not is_comparable or max(stated) >= plan.pp:
        return []
    theirs, ours = sum(stated.values()), _on_a_gpu_by_stage(model, plan)[[*stated]].sum()
    if (difference := abs(ours / theirs - 1)) <= _AGREES:
        return []
    finding = (
        f"log counts {theirs:,} parameters on one GPU of each of its stages, and the model that "
        f"its arguments describe has {ours:,.0f}."
    )
    if difference > _CONTRADICTS and not model.notes:
        raise InputError(
            f"the {finding} So a fork gives some argument another meaning. Describe the model "
            "with rs.Model or rs.read_model, or remove those counts from the log to go on."
        )
    return [f"The {finding}"]


def _on_a_gpu_by_stage(model: Model, plan: Plan) -> Floats:
    experts = model.experts * model.expert_parameters / (plan.ep * (plan.etp or plan.tp))
    sparse = model.moe_layer_parameters / plan.tp + experts
    by_layer = np.where(model.has_experts, sparse, model.dense_layer_parameters / plan.tp)
    layers = layers_by_chunk(model, plan)
    stages = np.repeat(np.arange(len(layers)) % plan.pp, layers)
    held = np.bincount(stages, by_layer, minlength=plan.pp).astype(np.float64)
    vocabulary = model.vocab * model.hidden / plan.tp
    # Learned positions are not split.
    held[0] += vocabulary + model.embedding_parameters - model.vocab * model.hidden
    held[-1] += vocabulary * (plan.pp > 1 or not model.tied_embeddings)
    if model.mtp_layers:
        held[-1] += model.mtp_layers * (by_layer[-1] + 2 * model.hidden**2 / plan.tp)
        # Further tokens need the embedding as well as the head.
        held[-1] += vocabulary * (plan.pp > 1 and not model.tied_embeddings)
    return held
