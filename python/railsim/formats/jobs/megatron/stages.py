"""Reads how Megatron's arguments assign the layers to the stages of a pipeline."""

import re
from typing import Any

import numpy as np

from railsim._base.checks import shown
from railsim._base.divisors import must_divide
from railsim._base.errors import InputError
from railsim.formats.jobs.megatron.arguments import MegatronArguments
from railsim.llm.model import Model
from railsim.llm.plan import even_layers

_MAX_LAYOUT_LENGTH = 100_000
# With these flags, the embedding or the loss takes the place of one layer in its stage.
_EMBEDDING_AS_LAYER = "account_for_embedding_in_pipeline_split"
_LOSS_AS_LAYER = "account_for_loss_in_pipeline_split"
_REPEATED_GROUP = re.compile(r"\((?P<part>[^()]+)\)\*(?P<repeats>\d{1,9})")
_REPEATED_LETTER = re.compile(r"(?P<part>.)\*(?P<repeats>\d{1,9})")


def pipeline_fields(arguments: MegatronArguments, model: Model, pp: int) -> dict[str, Any]:
    """Returns the fields `interleave` and `layers_per_stage` of `Plan`."""
    interleave = arguments.degree(
        "virtual_pipeline_model_parallel_size", "num_virtual_stages_per_pipeline_rank"
    )
    if pattern := arguments.text("hybrid_layer_pattern", "hybrid_override_pattern"):
        # A hybrid `Model` has one layer for each block that is an MLP (-) or experts (E).
        chunks = pattern.partition("/")[0].split("|")
        chunk_layers = [chunk.count("-") + chunk.count("E") for chunk in chunks]
        if len(chunk_layers) == 1:
            return {"interleave": interleave}
    elif layout := arguments.text("pipeline_model_parallel_layout"):
        chunk_layers = [chunk.count("t") for chunk in _expand_layout(layout).split("|")]
    else:
        chunk_layers = _stage_layers_from_flags(arguments, model, pp)
        if per_chunk := arguments.count("num_layers_per_virtual_pipeline_stage", default=0):
            end_slots = sum(map(arguments.has, (_EMBEDDING_AS_LAYER, _LOSS_AS_LAYER)))
            per_stage = (model.layers + end_slots) // pp
            flag = "--num-layers-per-virtual-pipeline-stage"
            must_divide(flag, per_chunk, per_stage, f"a stage's {per_stage} layers")
            interleave = per_stage // per_chunk
    n_chunks = len(chunk_layers)
    must_divide("--pipeline-model-parallel-size", pp, n_chunks, f"{n_chunks} chunks")
    stage_layers = tuple(sum(chunk_layers[stage::pp]) for stage in range(pp))
    is_default = stage_layers == tuple(even_layers(model, pp, np.arange(pp)))
    has_empty_stage = not all(stage_layers)
    if has_empty_stage:
        arguments.notes.append(
            "A pipeline stage of the job has no layer, so the plan spreads the layers evenly."
        )
    return {
        "interleave": max(interleave, n_chunks // pp) if pp > 1 else 1,
        "layers_per_stage": None if is_default or has_empty_stage else stage_layers,
    }


def _stage_layers_from_flags(arguments: MegatronArguments, model: Model, pp: int) -> list[int]:
    """Counts the layers of each stage in a job that gives no layout.

    The stages share the layers equally, with two exceptions at either end. A flag may state the
    layers of the first or last stage, and the embedding or the loss may take a layer's slot.
    """
    first_layers = arguments.count("decoder_first_pipeline_num_layers", default=0)
    last_layers = arguments.count("decoder_last_pipeline_num_layers", default=0)
    embedding_slots = 1 if arguments.has(_EMBEDDING_AS_LAYER) else 0
    loss_slots = 1 if arguments.has(_LOSS_AS_LAYER) else 0
    if pp == 1:
        return [model.layers]
    stated = [layers for layers in (first_layers, last_layers) if layers]
    slots = model.layers + embedding_slots + loss_slots - sum(stated)
    stages = pp - len(stated)
    remainder = slots % stages if stages else slots
    if slots < stages or remainder:
        problem = f"--pipeline-model-parallel-size {pp} leaves {slots} layers for {stages} stages"
        if stated or pp > model.layers:
            raise InputError(f"{problem}. Choose sizes that give those stages equal shares.")
        arguments.notes.append(f"{problem}, which only forks of Megatron accept.")
        return [int(layers) for layers in even_layers(model, pp, np.arange(pp))]
    per_stage = slots // max(stages, 1)
    first = first_layers or per_stage - embedding_slots
    last = last_layers or per_stage - loss_slots
    return [first, *[per_stage] * (pp - 2), last]


def _expand_layout(layout: str) -> str:
    """Writes out the repeats of a layout, leaving a letter for each block and bars between chunks.

    Example:
        >>> _expand_layout("Et*3|(tt|)*2L")
        'Ettt|tt|tt|L'
    """
    room = _MAX_LAYOUT_LENGTH

    def expand(match: re.Match[str]) -> str:
        nonlocal room
        repeats = int(match["repeats"])
        room -= len(match["part"]) * repeats
        # The question mark makes the check below refuse a layout that grows too long.
        return match["part"] * repeats if room > 0 else "?"

    text = re.sub(r"[,\s\\]", "", layout)
    text = _REPEATED_GROUP.sub(expand, text)
    text = _REPEATED_LETTER.sub(expand, text)
    if not re.fullmatch(r"[EtmL|]+", text):
        raise InputError(
            f"{shown('--pipeline-model-parallel-layout', layout)} is not a valid layout. Write it "
            "like 'Et*3|(tt|)*29,m|L'."
        )
    return text
