"""Softmax attention with latent keys, or with a sliding window in some of the layers."""

from railsim.formats.jobs.architectures.experts import routed_experts
from railsim.formats.jobs.architectures.layers import ModelFields
from railsim.formats.jobs.config import HuggingFaceConfig
from railsim.llm.model import Model

_FULL = "full_attention"
_SLIDING = "sliding_attention"


def latent_attention(config: HuggingFaceConfig, _: ModelFields) -> ModelFields:
    """Reads DeepSeek's multi-head latent attention (MLA)."""
    rope_dim = config.count("qk_rope_head_dim")
    return {
        "kv_rank": config.count("kv_lora_rank"),
        "q_rank": config.count("q_lora_rank", default=0),
        "rope_dim": rope_dim,
        "head_dim": config.count("qk_nope_head_dim") + rope_dim,
        "value_dim": config.count("v_head_dim"),
    }


def sliding_window(
    config: HuggingFaceConfig,
    shape: ModelFields,
    *,
    on_by_default: bool = True,
    default_period: int = 0,
) -> ModelFields:
    """Reads the sliding window, and how often a layer has full attention instead.

    Args:
        config: The model's config.
        shape: The fields found so far.
        on_by_default: Whether the window is used if the config lacks `use_sliding_window`.
        default_period: One layer in this many has full attention if the config does not say
            otherwise. With 0, every layer has the window.
    """
    window = config.count("sliding_window", default=0)
    if not window or not config.switch("use_sliding_window", on_by_default):
        return {}
    layers = shape["layers"]
    if layer_types := config.items("layer_types"):
        full_layers = layer_types.count(_FULL)
    else:
        period = config.count(
            "sliding_window_pattern", "_sliding_window_pattern", default=default_period
        )
        full_layers = config.count("max_window_layers", default=layers // period if period else 0)
    if full_layers >= layers:
        return {}
    return {"window": window, "full_every": full_attention_period(config, layers, full_layers)}


def full_attention_period(config: HuggingFaceConfig, layers: int, full_layers: int) -> int:
    """Finds the `full_every` that comes nearest to a count of layers with full attention.

    It adds a note to the config if no period gives exactly that count.
    """
    if not full_layers:
        return 0
    candidates = sorted({max(layers // full_layers, 1), layers // full_layers + 1})
    period = min(candidates, key=lambda candidate: abs(layers // candidate - full_layers))
    if layers // period != full_layers:
        config.notes.append(
            f"The model has {full_layers} layers of full attention, and is timed with "
            f"{layers // period}."
        )
    return period


def attention_width(shape: ModelFields) -> int:
    """Returns the weights of queries, keys, values and output, divided by the hidden size."""
    head_dim = shape["head_dim"] or shape["hidden"] // shape["heads"]
    value_dim = shape.get("value_dim") or head_dim
    return int((shape["heads"] + shape["kv_heads"]) * (head_dim + value_dim))


def attention_weights(shape: ModelFields) -> int:
    """Counts the weights of one layer's attention, latent or not, in a `Model` of this shape."""
    return sum(inputs * outputs for inputs, outputs in Model(seq_len=1, **shape).attention_matrices)


def extra_width_for_total(shape: ModelFields, total_width: int, layers: int) -> ModelFields:
    """Sets `extra_width` so that equal layers add up to the attention width of differing layers."""
    return {"extra_width": max(round(total_width / layers) - attention_width(shape), 0)}


def gemma4(config: HuggingFaceConfig, shape: ModelFields) -> ModelFields:
    """Reads Gemma 4's wider heads of full attention, and its experts beside the dense MLP."""
    for key in ("hidden_size_per_layer_input", "num_kv_shared_layers", "use_double_wide_mlp"):
        if config.entries.get(key):
            config.notes.append(f"{key} is left out, so the count of parameters is not exact.")
    layers = shape["layers"]
    full_layers = config.items("layer_types").count(_FULL)
    kv_heads = config.count("num_global_key_value_heads", default=shape["kv_heads"])
    kv_projections = 1 if config.switch("attention_k_eq_v", False) else 2
    projected_heads = 2 * shape["heads"] + kv_projections * kv_heads
    full_width = projected_heads * config.count("global_head_dim", default=shape["head_dim"])
    config.notes.append(
        f"The {full_layers} layers of full attention keep their weights, but their scores are "
        "timed with the heads of the sliding-window layers."
    )
    total_width = full_layers * full_width + (layers - full_layers) * attention_width(shape)
    fields = extra_width_for_total(shape, total_width, layers)
    if not config.switch("enable_moe_block", False):
        return fields
    return fields | routed_experts(config, shape) | {"shared_ffn": shape["ffn"]}


def mimo_attention(config: HuggingFaceConfig, shape: ModelFields) -> ModelFields:
    """Reads MiMo-V2's attention.

    Its values are narrower than its keys, and its sliding-window layers have more key-value heads.
    """
    values = {"value_dim": config.count("v_head_dim", default=0)}
    windowed = {
        "heads": config.count("swa_num_attention_heads", default=shape["heads"]),
        "kv_heads": config.count("swa_num_key_value_heads", default=2 * shape["kv_heads"]),
        "head_dim": config.count("swa_head_dim", default=shape["head_dim"]),
        "value_dim": config.count("swa_v_head_dim", default=values["value_dim"]),
    }
    pattern = config.per_layer("hybrid_layer_pattern", shape["layers"], (0, 1))
    full_layers = pattern.count(0) if pattern else _count_full_layers(config, shape)
    return values | _mix_full_and_windowed(config, shape | values, full_layers, windowed)


def step_attention(config: HuggingFaceConfig, shape: ModelFields) -> ModelFields:
    """Reads StepFun's attention, whose sliding-window layers may have more query heads."""
    section = config.section("attention_other_setting")
    windowed = {
        "heads": section.count("num_attention_heads", default=shape["heads"]),
        "kv_heads": section.count("num_attention_groups", default=shape["kv_heads"]),
        "head_dim": section.count("head_dim", default=shape["head_dim"]),
    }
    return _mix_full_and_windowed(config, shape, _count_full_layers(config, shape), windowed)


def _count_full_layers(config: HuggingFaceConfig, shape: ModelFields) -> int:
    config.require("layer_types")
    return config.per_layer("layer_types", shape["layers"], (_FULL, _SLIDING)).count(_FULL)


def _mix_full_and_windowed(
    config: HuggingFaceConfig, shape: ModelFields, full_layers: int, windowed: ModelFields
) -> ModelFields:
    """Describes a model whose sliding-window layers have the head sizes in `windowed`.

    The shape keeps the heads of the full-attention layers, since their keys fill the KV cache.
    """
    layers = shape["layers"]
    if full_layers == layers:
        return {}
    windowed_layers = layers - full_layers
    full_width = attention_width(shape)
    windowed_width = attention_width(shape | windowed)
    if full_width != windowed_width:
        config.notes.append(
            f"The {windowed_layers} layers with a sliding window keep their weights, but their "
            "scores and keys are timed with the heads of the full-attention layers."
        )
    total_width = full_layers * full_width + windowed_layers * windowed_width
    return extra_width_for_total(shape, total_width, layers) | {
        "window": config.count("sliding_window", "sliding_window_size"),
        "full_every": full_attention_period(config, layers, full_layers),
    }
