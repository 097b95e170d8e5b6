"""Checks a model against the counts of parameters that Megatron prints for its GPUs."""

import re

from railsim._base.columns import Floats, floats
from railsim._base.errors import InputError
from railsim.formats.jobs.megatron.arguments import Arguments
from railsim.llm.model import Model
from railsim.llm.plan import Plan
from railsim.llm.plan_table import Plans, stages_of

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
    """What the model of memory holds there, and two small parts that Megatron holds beyond that."""
    stages = stages_of(model, plan)
    held = floats(sum(map(stages.held, Plans.of(model, plan).parameters.values()))).ravel()
    vocabulary = model.vocab * model.hidden
    # Learned positions are not split.
    held[0] += (model.embedding_parameters - vocabulary) * (1 - 1 / plan.tp)
    if model.mtp_layers and plan.pp > 1 and not model.tied_embeddings:
        # Further tokens need the embedding as well as the head.
        held[-1] += vocabulary / plan.tp
    return held
