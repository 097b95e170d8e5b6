"""Refuses the kinds of model that Megatron can train and railsim cannot describe."""

import re
from typing import NamedTuple

from railsim._base.errors import InputError
from railsim.formats.jobs.megatron.arguments import Arguments, flag_of

_NEVER = r"(?!)"


class _Kind(NamedTuple):
    name: str
    program: str
    """What the name of its Python file holds."""
    arguments: tuple[str, ...]
    """Those that are set only for this kind."""
    tokenizer: str = _NEVER
    """How the name of its tokenizer begins. That tells it in a log, which names no program."""


_KINDS = (
    _Kind(
        "a model with a vision encoder",
        r"vision|vlm|llava|(?<![a-z])vit|(?<![a-z])vl(?![a-z])",
        ("vision_pretraining", "vision_tower", "language_model_type"),
    ),
    _Kind("a retrieval model", r"retro|(?<![a-z])ict", ("retro_add_retriever", "ict_head_size")),
    _Kind("an encoder-decoder model", r"t5|ul2", ("decoder_num_layers", "decoder_seq_length")),
    _Kind("an encoder-only model", r"bert", (), r"BertWordPiece"),
    _Kind("a student with its teacher", r"distill", ("kd", "mos", "export_kd_teacher_load")),
    _Kind(
        "a model whose layers another file describes",
        _NEVER,
        (
            "heterogeneous_layers_config_path",
            "heterogeneous_layers_config_encoded_json",
            "yaml_cfg",
        ),
    ),
)


def refuse_other_kinds(arguments: Arguments) -> None:
    for kind in _KINDS:
        signs = [flag_of(name) for name in kind.arguments if arguments.is_set(name)]
        if re.search(kind.program, arguments.program.lower()):
            signs.append(arguments.program)
        if arguments.is_log:
            signs += re.findall(
                rf"^{kind.tokenizer}\w*", arguments.values.get("tokenizer_type", "")
            )
        if signs:
            raise InputError(
                f"this is {kind.name}, as {signs[0][:80]} shows. railsim describes only one "
                "decoder-only transformer. To time the nearest one, give its sizes to rs.Model."
            )
