"""Reads a model's shape from the `config.json` that Hugging Face publishes with it."""

import json
import re
from typing import Any

from railsim._base.checks import shown
from railsim._base.errors import InputError
from railsim._base.files import FilePath, as_path, errors_located_at, read_text
from railsim.formats.jobs.architectures import ARCHITECTURES, Shape
from railsim.formats.jobs.architectures.experts import EXPERT_COUNTS
from railsim.formats.jobs.config import Config
from railsim.llm.model import Model

_TOWERS = {"vision_config": "vision", "audio_config": "audio"}
# The keys of the files for quantization, adapters, sampling and the tokenizer.
_BESIDE_A_CONFIG = {"quantization", "quant_algo", "peft_type", "eos_token_id", "tokenizer_class"}
# For each kind of model that a `Model` cannot describe, a key that marks it and its usual names.
_OTHER_KINDS = {
    "an encoder-decoder model": ("is_encoder_decoder", r"t5\b|bart\b|whisper"),
    "a diffusion model": ("_diffusers_version", r"diffusion"),
    "an encoder": ("type_vocab_size", r"bert|maskedlm"),
    "a model of images or sound": ("patch_size", r"\b(vit|clip|siglip|wav2vec2)"),
    "a recurrent model with no attention": ("rescale_every", r"^(falcon_)?mamba|rwkv|xlstm"),
}


def read_model(path: FilePath, *, seq_len: int | None = None) -> Model:
    """The model that a `config.json`, or the one in a folder, describes.

    `seq_len` is the length to train on: by default the context before any rope scaling. Of a model
    with several towers it gives the language model. Its `notes` say what was approximated.
    """
    file = as_path(path)
    file = file / "config.json" if file.is_dir() else file
    text = read_text(file)
    with errors_located_at(file):
        entries = _parse(text)
        config = _language_model(entries, seq_len)
        kind = _architecture(Config(entries), config)
        shape: Shape = {}
        for feature in ARCHITECTURES[kind]:
            shape |= feature(config, shape)
        _refuse_unread_experts(config, kind, shape)
        name = str(config.entries.get("_name_or_path") or "").rstrip("/.").rpartition("/")[2]
        fallback = kind if file.stem == "config" else file.stem.removesuffix("_config")
        shape |= {"seq_len": config.trained_length()}
        return Model(name=name or fallback, notes=tuple(config.notes), **shape)


def _parse(text: str) -> dict[str, Any]:
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not JSON ({error}). Use the model's config.json.") from None
    if not isinstance(entries, dict):
        raise InputError("not a JSON object. Use the model's config.json.")
    return entries


def _language_model(entries: dict[str, Any], seq_len: int | None) -> Config:
    """The config, with the entries of any `text_config` laid over the outer ones."""
    text = entries.get("text_config")
    config = Config(entries | (Config(text).entries if isinstance(text, dict) else {}), seq_len)
    if towers := [tower for key, tower in _TOWERS.items() if entries.get(key)]:
        config.notes.append(
            f"Only the language model is read, with no {' or '.join(towers)} tower."
        )
    elif isinstance(text, dict):
        config.notes.append("Only the language model of its text_config is read.")
    return config


def _architecture(outer: Config, config: Config) -> str:
    """The outer type comes first, since MiniMax-M3's `text_config` may have the type of M2."""
    kind, classes = config.entries.get("model_type"), config.entries.get("architectures")
    for given in (outer.entries.get("model_type"), kind):
        if (plain := str(given).lower().removesuffix("_text")) in ARCHITECTURES:
            return plain
    if "DeepseekV4ForCausalLM" in str(classes):
        # SGLang's copies have a type of their own, which names no version.
        return "deepseek_v4"
    named = f" ({shown('architectures', classes)})" if classes else ""
    problem = "model_type is missing" if kind is None else f"{shown('model_type', kind)} is unknown"
    raise InputError(f"{problem}{named}. {_what_it_is(config)}")


def _what_it_is(config: Config) -> str:
    """The kind of a config that railsim cannot read, and what would work."""
    keys = {key for key, value in config.entries.items() if value}
    if "model_type" not in keys and keys & _BESIDE_A_CONFIG:
        return "This file goes with a model and has no shape. Use the model's config.json."
    names = f"{config.entries.get('model_type')} {config.entries.get('architectures')}".lower()
    for kind, (key, name) in _OTHER_KINDS.items():
        if key in keys or re.search(name, names):
            return f"It is {kind}, and railsim describes only decoder-only transformers."
    return f"railsim reads {', '.join(sorted(ARCHITECTURES))}. Describe others with rs.Model."


def _refuse_unread_experts(config: Config, kind: str, shape: Shape) -> None:
    """Refuses a config that has experts which its type does not account for.

    Some derived models keep a dense model's type, and add experts in code of their own.
    """
    for key in EXPERT_COUNTS:
        if "experts" not in shape and config.count(key, default=0) > 1:
            raise InputError(f"{key} is set, and a {kind} has no experts. Use rs.Model.")
