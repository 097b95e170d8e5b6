"""Softmax attention with latent keys, or with a sliding window in some of the layers."""

from railsim.formats.jobs.architectures.experts import routed_experts
from railsim.formats.jobs.architectures.layers import Shape
from railsim.formats.jobs.config import Config
from railsim.llm.model import Model

_FULL, _SLIDING = "full_attention", "sliding_attention"


def latent_attention(config: Config, _: Shape) -> Shape:
    rope = config.count("qk_rope_head_dim")
    return {
        "kv_rank": config.count("kv_lora_rank"),
        "q_rank": config.count("q_lora_rank", default=0),
        "rope_dim": rope,
        "head_dim": config.count("qk_nope_head_dim") + rope,
        "value_dim": config.count("v_head_dim"),
    }


def sliding_window(config: Config, shape: Shape, *, on: bool = True, every: int = 0) -> Shape:
    """`on` and `every` are what the architecture does where its config is silent."""
    window = config.count("sliding_window", default=0)
    if not window or not config.switch("use_sliding_window", on):
        return {}
    if kinds := config.by_layer("layer_types"):
        full = kinds.count("full_attention")
    else:
        every = config.count("sliding_window_pattern", "_sliding_window_pattern", default=every)
        full = config.count("max_window_layers", default=shape["layers"] // every if every else 0)
    if full >= shape["layers"]:
        return {}
    return {"window": window, "full_every": full_every(config, shape["layers"], full)}


def full_every(config: Config, layers: int, full: int) -> int:
    """The period that gives the nearest count of layers with full attention."""
    if not full:
        return 0
    periods = {max(layers // full, 1), layers // full + 1}
    every = min(sorted(periods), key=lambda period: abs(layers // period - full))
    if (timed := layers // every) != full:
        config.notes.append(f"{full} layers attend to all tokens, and {timed} are timed as such.")
    return every


def attention_width(shape: Shape) -> int:
    """Attention's weights over the hidden size: queries, keys, values and output."""
    width = shape["head_dim"] or shape["hidden"] // shape["heads"]
    return int((shape["heads"] + shape["kv_heads"]) * (width + (shape.get("value_dim") or width)))


def attention_weights(shape: Shape) -> int:
    """The weights of one layer's attention, latent or not, as a `Model` of this shape has them."""
    return sum(inputs * outputs for inputs, outputs in Model(seq_len=1, **shape).attention_matrices)


def with_total_width(shape: Shape, total: int, layers: int) -> Shape:
    """What gives attention this width over all layers together, where they are unlike."""
    return {"extra_width": max(round(total / layers) - attention_width(shape), 0)}


def gemma4(config: Config, shape: Shape) -> Shape:
    """Experts beside the dense MLP, and wider heads in the layers that attend to all."""
    for key in ("hidden_size_per_layer_input", "num_kv_shared_layers", "use_double_wide_mlp"):
        if config.entries.get(key):
            config.notes.append(f"{key} is left out, so the count of parameters is off.")
    layers, full = shape["layers"], config.by_layer("layer_types").count("full_attention")
    kv_heads = config.count("num_global_key_value_heads", default=shape["kv_heads"])
    heads = 2 * shape["heads"] + kv_heads * (2 - config.switch("attention_k_eq_v", False))
    wide = heads * config.count("global_head_dim", default=shape["head_dim"])
    config.notes.append(
        f"The {full} layers of full attention keep their weights, and their scores are timed with "
        "the heads of the other layers."
    )
    sizes = with_total_width(shape, full * wide + (layers - full) * attention_width(shape), layers)
    if not config.switch("enable_moe_block", False):
        return sizes
    return sizes | routed_experts(config, shape) | {"shared_ffn": shape["ffn"]}


def mimo_attention(config: Config, shape: Shape) -> Shape:
    """Values are narrower than keys, and the layers with a window have more key-value heads."""
    values = {"value_dim": config.count("v_head_dim", default=0)}
    windowed = {
        "heads": config.count("swa_num_attention_heads", default=shape["heads"]),
        "kv_heads": config.count("swa_num_key_value_heads", default=2 * shape["kv_heads"]),
        "head_dim": config.count("swa_head_dim", default=shape["head_dim"]),
        "value_dim": config.count("swa_v_head_dim", default=values["value_dim"]),
    }
    pattern = config.each_layer("hybrid_layer_pattern", shape["layers"], (0, 1))
    full = pattern.count(0) if pattern else _full_layers(config, shape)
    return values | _two_kinds_of_layer(config, shape | values, full, windowed)


def step_attention(config: Config, shape: Shape) -> Shape:
    """The layers with a window may have more query heads."""
    other = config.section("attention_other_setting")
    windowed = {
        "heads": other.count("num_attention_heads", default=shape["heads"]),
        "kv_heads": other.count("num_attention_groups", default=shape["kv_heads"]),
        "head_dim": other.count("head_dim", default=shape["head_dim"]),
    }
    return _two_kinds_of_layer(config, shape, _full_layers(config, shape), windowed)


def _full_layers(config: Config, shape: Shape) -> int:
    config.require("layer_types")
    return config.each_layer("layer_types", shape["layers"], (_FULL, _SLIDING)).count(_FULL)


def _two_kinds_of_layer(config: Config, shape: Shape, full: int, windowed: Shape) -> Shape:
    """The shape keeps the heads of the `full` layers, since their keys fill the KV cache."""
    layers = shape["layers"]
    if full == layers:
        return {}
    of_full, of_others = attention_width(shape), attention_width(shape | windowed)
    if of_full != of_others:
        config.notes.append(
            f"The {layers - full} layers with a sliding window keep their weights, and their "
            "scores and keys are timed with the heads of the other layers."
        )
    return with_total_width(shape, full * of_full + (layers - full) * of_others, layers) | {
        "window": config.count("sliding_window", "sliding_window_size"),
        "full_every": full_every(config, layers, full),
    }
