"""Reads a model's shape from the `config.json` that is published with it on Hugging Face."""

import json
import re
from typing import Any, NamedTuple

from railsim._base.checks import shown
from railsim._base.errors import InputError
from railsim._base.files import FilePath, as_path, errors_located_at, read_text
from railsim._base.notes import merge_notes
from railsim.formats.jobs.architectures import ARCHITECTURES
from railsim.formats.jobs.architectures.experts import EXPERT_COUNT_KEYS
from railsim.formats.jobs.architectures.layers import ModelFields
from railsim.formats.jobs.config import HuggingFaceConfig
from railsim.llm.model import Model

_TOWERS = {"vision_config": "vision", "audio_config": "audio"}
# These keys identify a model's other JSON files: quantization, adapters, sampling and tokenizer.
_KEYS_OF_OTHER_FILES = {
    "quantization",
    "quant_algo",
    "peft_type",
    "eos_token_id",
    "tokenizer_class",
}


class _UnsupportedConfig(NamedTuple):
    """A kind of model that a `Model` cannot describe, and how to recognize its config."""

    description: str
    key: str
    """A key that only the configs of this kind have."""
    name_pattern: str
    """Matches the usual `model_type` and `architectures` of this kind, in lower case."""


_UNSUPPORTED_CONFIGS = (
    _UnsupportedConfig("an encoder-decoder model", "is_encoder_decoder", r"t5\b|bart\b|whisper"),
    _UnsupportedConfig("a diffusion model", "_diffusers_version", r"diffusion"),
    _UnsupportedConfig("an encoder", "type_vocab_size", r"bert|maskedlm"),
    _UnsupportedConfig("a model of images or sound", "patch_size", r"\b(vit|clip|siglip|wav2vec2)"),
    _UnsupportedConfig(
        "a recurrent model with no attention", "rescale_every", r"^(falcon_)?mamba|rwkv|xlstm"
    ),
)


def read_model(path: FilePath, *, seq_len: int | None = None) -> Model:
    """Reads a model's shape from its Hugging Face `config.json`.

    Sliding windows, multi-token prediction and the limits on expert routing (`n_group` and
    `topk_group`) are kept. From a multimodal config, only the language model in `text_config` is
    read. These values of `model_type` are supported:

    - GPT: `gpt2`, `gpt_neox`, `gptj`, `gpt_oss`
    - Llama and similar models: `llama`, `llama4`, `mistral`, `ministral`, `mixtral`, `phi3`,
      `olmo`, `olmo2`, `olmo3`, `olmoe`, `mimo`
    - MiniMax, MiMo and Step: `minimax_m2`, `minimax_m3`, `minimax_m3_vl`, `mimo_v2`,
      `mimo_v2_flash`, `step3p5`, `step3p7`
    - Qwen: `qwen2`, `qwen2_moe`, `qwen2_vl`, `qwen2_5_vl`, `qwen3`, `qwen3_moe`, `qwen3_vl`,
      `qwen3_vl_moe`, `qwen3_next`, `qwen3_5`, `qwen3_5_moe`
    - DeepSeek, GLM and Kimi: `deepseek`, `deepseek_v2`, `deepseek_v3`, `deepseek_v32`,
      `deepseek_v4`, `glm4_moe`, `glm_moe_dsa`, `kimi_k2`, `kimi_linear` (which Kimi-K3 also uses)
    - Gemma: `gemma`, `gemma2`, `gemma3`, `gemma4`
    - Nemotron: `nemotron`, `nemotron_h`, `nemotron-nas`

    Some parts of a model are approximated. The `notes` of the model, and of every result that
    uses the model, say which:

    - Linear attention and state-space layers keep their weights, and are timed as attention over
      a window the size of their state. In serving, each request keeps and reads that state.
    - Kimi's delta attention is timed as linear attention. Its additional weights are added to the
      dense MLP and the shared expert.
    - Sparse attention is timed as a window of the selected keys, plus the indexer's weights. The
      indexer's scores count only in serving, where the KV cache keeps every token.
    - DeepSeek-V4's compressed attention is timed as latent attention with the same weights and KV
      cache, over a window of as many keys as it attends to at `seq_len`. In serving, the time for
      the scores of those keys is underestimated.
    - Sliding-window layers whose heads differ from the other layers' keep their weights, and are
      timed with the heads of the full-attention layers.
    - Nemotron-NAS's differing blocks become one mean layer for each block that has attention.
    - Hyper-connections and attention residuals are timed with one hidden state per token, so
      pipeline sends and activations are underestimated.
    - Experts that work on a latent width keep their weights and FLOPs, but their all-to-alls are
      timed at the full hidden width.
    - Vision and audio towers are left out, as is the multi-token prediction of MiniMax, MiMo-V2
      and Step.

    Args:
        path: The `config.json`, or the folder that holds it.
        seq_len: The sequence length to train on, in tokens. A config does not state this, so the
            default is the context length before any RoPE scaling.

    Returns:
        The model. It is named after the config's `_name_or_path`, or else after the file, or after
        its `model_type` if the file is just `config.json`.

    Raises:
        InputError: The file is not a model's config, or its `model_type` is not supported. The
            message says if it is an encoder, an encoder-decoder or another kind of model that
            railsim cannot describe.

    Example:
        >>> import json, pathlib
        >>> config = {
        ...     "model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096,
        ...     "num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 14336,
        ...     "vocab_size": 128256, "max_position_embeddings": 8192,
        ... }
        >>> _ = pathlib.Path("config.json").write_text(json.dumps(config))
        >>> model = rs.read_model("config.json")
        >>> round(model.parameters / 1e9, 2), model.seq_len
        (8.03, 8192)
    """
    file = as_path(path)
    if file.is_dir():
        file /= "config.json"
    text = read_text(file)
    with errors_located_at(file):
        entries = _parse_json(text)
        config = _language_model_config(entries, seq_len)
        model_type = _model_type(HuggingFaceConfig(entries), config)
        shape: ModelFields = {}
        for read_feature in ARCHITECTURES[model_type]:
            shape |= read_feature(config, shape)
        _refuse_unread_experts(config, model_type, shape)
        shape["seq_len"] = config.training_length()
        repository = str(config.entries.get("_name_or_path") or "")
        name = repository.rstrip("/.").rpartition("/")[2]
        if not name:
            name = model_type if file.stem == "config" else file.stem.removesuffix("_config")
        return Model(name=name, notes=merge_notes(config.notes), **shape)


def _parse_json(text: str) -> dict[str, Any]:
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the file is not JSON ({error}). Use the model's config.json.") from None
    if not isinstance(entries, dict):
        raise InputError("the file is not a JSON object. Use the model's config.json.")
    return entries


def _language_model_config(entries: dict[str, Any], seq_len: int | None) -> HuggingFaceConfig:
    """Returns the config in which the entries of any `text_config` override the outer entries."""
    text_config = entries.get("text_config")
    overrides = HuggingFaceConfig(text_config).entries if isinstance(text_config, dict) else {}
    config = HuggingFaceConfig(entries | overrides, seq_len)
    if towers := [tower for key, tower in _TOWERS.items() if entries.get(key)]:
        config.notes.append(
            f"Only the language model is read, with no {' or '.join(towers)} tower."
        )
    elif isinstance(text_config, dict):
        config.notes.append("Only the language model in the config's text_config is read.")
    return config


def _model_type(outer: HuggingFaceConfig, config: HuggingFaceConfig) -> str:
    """Finds the config's key in `ARCHITECTURES`.

    The outer `model_type` is tried first, since MiniMax-M3's `text_config` may have M2's type.
    """
    inner_type = config.entries.get("model_type")
    classes = config.entries.get("architectures")
    for stated_type in (outer.entries.get("model_type"), inner_type):
        model_type = str(stated_type).lower().removesuffix("_text")
        if model_type in ARCHITECTURES:
            return model_type
    if "DeepseekV4ForCausalLM" in str(classes):
        # SGLang's copies of this config have another `model_type`, which names no version.
        return "deepseek_v4"
    if inner_type is None:
        problem = "model_type is missing"
    else:
        problem = f"{shown('model_type', inner_type)} is unknown"
    if classes:
        problem += f" ({shown('architectures', classes)})"
    raise InputError(f"{problem}. {_advice_on_unsupported(config)}")


def _advice_on_unsupported(config: HuggingFaceConfig) -> str:
    """Says what an unsupported config describes, and what would work instead."""
    keys = {key for key, value in config.entries.items() if value}
    if "model_type" not in keys and keys & _KEYS_OF_OTHER_FILES:
        return "This file goes with a model, but does not give its shape. Use its config.json."
    names = f"{config.entries.get('model_type')} {config.entries.get('architectures')}".lower()
    for kind in _UNSUPPORTED_CONFIGS:
        if kind.key in keys or re.search(kind.name_pattern, names):
            return (
                f"It is {kind.description}, and railsim describes only decoder-only transformers."
            )
    return f"railsim reads {', '.join(sorted(ARCHITECTURES))}. Describe others with rs.Model."


def _refuse_unread_experts(config: HuggingFaceConfig, model_type: str, shape: ModelFields) -> None:
    """Refuses a config that has experts although its `model_type` is dense.

    Some derived models keep the type of a dense model, and add experts in custom code.
    """
    if "experts" in shape:
        return
    for key in EXPERT_COUNT_KEYS:
        if config.count(key, default=0) > 1:
            raise InputError(
                f"{key} is set, but a {model_type} has no experts. Describe the model with "
                "rs.Model instead."
            )
