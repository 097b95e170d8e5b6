"""Checks a model against the parameter counts that Megatron prints for its GPUs."""

import re

from railsim._base.columns import Floats, floats
from railsim._base.errors import InputError
from railsim._base.notes import ProblemNote
from railsim.formats.jobs.megatron.arguments import MegatronArguments
from railsim.llm.model import Model
from railsim.llm.plan import Plan
from railsim.llm.plan_table import PlanTable, exact_stages

# These are relative differences. Small ones come from norms, gates and padding, which vary by fork.
_MAX_SILENT_DIFFERENCE = 0.02
_MAX_ACCEPTED_DIFFERENCE = 0.10
_PARAMETER_COUNT = re.compile(
    r"number of parameters on \(tensor, [\w, ]*pipeline\) model parallel rank "
    r"\((?:\d+, )+(?P<stage>\d{1,6})\): (?P<count>\d{4,15})(?![\d.])"
)


def check_parameter_counts(
    output: str, arguments: MegatronArguments, model: Model, plan: Plan
) -> list[str]:
    """Returns a note if the log's counts differ a little from the model's, and raises if by much.

    A model that is known to be approximated gets only the note, however large the difference.
    """
    count_by_stage = {
        int(line["stage"]): int(line["count"]) for line in _PARAMETER_COUNT.finditer(output)
    }
    # DeepSpeed assigns layers to stages by another rule, so only the sum of all stages can agree.
    is_comparable = len(count_by_stage) == plan.pp or not arguments.has("deepspeed")
    if not count_by_stage or not is_comparable or max(count_by_stage) >= plan.pp:
        return []
    logged = sum(count_by_stage.values())
    expected = _parameters_per_gpu(model, plan)[list(count_by_stage)].sum()
    difference = abs(expected / logged - 1)
    if difference <= _MAX_SILENT_DIFFERENCE:
        return []
    finding = (
        f"log counts {logged:,} parameters, summed over one GPU of each pipeline stage, but the "
        f"model that its arguments describe has {expected:,.0f}."
    )
    if difference > _MAX_ACCEPTED_DIFFERENCE and not model.notes:
        raise InputError(
            f"the {finding} A fork of Megatron probably gives some argument another meaning. "
            "Describe the model with rs.Model or rs.read_model, or remove those counts from the "
            "log to go on."
        )
    return [ProblemNote(f"The {finding}")]


def _parameters_per_gpu(model: Model, plan: Plan) -> Floats:
    """Counts the parameters on one GPU of each stage, as Megatron counts them.

    That is the count of railsim's memory model, plus two small parts that it leaves out.
    """
    stages = exact_stages(model, plan)
    counts = floats(
        sum(map(stages.total_held, PlanTable.of(model, plan).parameters.values()))
    ).ravel()
    token_embedding = model.vocab * model.hidden
    # Tensor parallelism does not split learned position embeddings.
    counts[0] += (model.embedding_parameters - token_embedding) * (1 - 1 / plan.tp)
    if model.mtp_layers and plan.pp > 1 and not model.tied_embeddings:
        # Multi-token prediction needs the embedding on the last stage, as well as the output head.
        counts[-1] += token_embedding / plan.tp
    return counts
