"""Refuses the kinds of model that Megatron can train but railsim cannot describe."""

import re
from typing import NamedTuple

from railsim._base.errors import InputError
from railsim.formats.jobs.megatron.arguments import MegatronArguments, as_flag


class _UnsupportedModel(NamedTuple):
    """A kind of model, and the signs by which a run of it is recognized."""

    description: str
    program_pattern: str = ""
    """Matches a part of the name of the Python file that trains it."""
    arguments: tuple[str, ...] = ()
    """The arguments that are set only for this kind of model."""
    tokenizer_prefix: str = ""
    """The start of its tokenizer's name. This identifies it in a log, which names no program."""


_UNSUPPORTED_MODELS = (
    _UnsupportedModel(
        "a model with a vision encoder",
        program_pattern=r"vision|vlm|llava|(?<![a-z])vit|(?<![a-z])vl(?![a-z])",
        arguments=("vision_pretraining", "vision_tower", "language_model_type"),
    ),
    _UnsupportedModel(
        "a retrieval model",
        program_pattern=r"retro|(?<![a-z])ict",
        arguments=("retro_add_retriever", "ict_head_size"),
    ),
    _UnsupportedModel(
        "an encoder-decoder model",
        program_pattern=r"t5|ul2",
        arguments=("decoder_num_layers", "decoder_seq_length"),
    ),
    _UnsupportedModel(
        "an encoder-only model", program_pattern=r"bert", tokenizer_prefix="BertWordPiece"
    ),
    _UnsupportedModel(
        "a distillation of a teacher into a student",
        program_pattern=r"distill",
        arguments=("kd", "mos", "export_kd_teacher_load"),
    ),
    _UnsupportedModel(
        "a model whose layers are described in another file",
        arguments=(
            "heterogeneous_layers_config_path",
            "heterogeneous_layers_config_encoded_json",
            "yaml_cfg",
        ),
    ),
)


def refuse_unsupported_models(arguments: MegatronArguments) -> None:
    for kind in _UNSUPPORTED_MODELS:
        signs = [as_flag(name) for name in kind.arguments if arguments.is_set(name)]
        if kind.program_pattern and re.search(kind.program_pattern, arguments.program.lower()):
            signs.append(arguments.program)
        if kind.tokenizer_prefix and arguments.is_log:
            tokenizer = arguments.values.get("tokenizer_type", "")
            signs += re.findall(rf"^{kind.tokenizer_prefix}\w*", tokenizer)
        if signs:
            raise InputError(
                f"this is {kind.description}, as {signs[0][:80]} shows. railsim describes only a "
                "single decoder-only transformer. To time a similar one, give its sizes to "
                "rs.Model."
            )
