"""Models in which only some layers have softmax attention. A `Model` has their mean layer."""

import math

from railsim._base.checks import finite_number
from railsim._base.divisors import divisors
from railsim._base.errors import InputError
from railsim.formats.jobs.architectures.attention import (
    attention_weights,
    attention_width,
    full_every,
    with_total_width,
)
from railsim.formats.jobs.architectures.experts import routed_experts
from railsim.formats.jobs.architectures.layers import Shape
from railsim.formats.jobs.config import Config

# Nemotron-NAS rounds the width of an MLP up to a multiple of this.
_MLP_STEP = 256


def linear_attention(config: Config, shape: Shape) -> Shape:
    """Gated DeltaNet in most layers, and attention with a gate on its output in the rest."""
    layers, state = shape["layers"], config.count("linear_key_head_dim")
    keys, heads = config.count("linear_num_key_heads"), config.count("linear_num_value_heads")
    every = config.count("full_attention_interval", default=4) or 1
    full = config.by_layer("layer_types").count("full_attention") or layers // every
    # Queries and keys; values, their gate and the output; and two numbers a head for the decay.
    values = heads * config.count("linear_value_head_dim")
    linear = 2 * keys * state + 3 * values + 2 * heads
    gate = shape["heads"] * shape["head_dim"] * config.switch("attn_output_gate", True)
    total = (layers - full) * linear + full * (attention_width(shape) + gate)
    local = _state_as_a_window(config, layers, full, state)
    return with_total_width(shape, total, layers) | local | {"state_size": values * state}


def delta_attention(config: Config, shape: Shape) -> Shape:
    """Kimi Delta Attention in most layers, and latent attention in the rest."""
    config.require("linear_attn_config")
    linear, layers, hidden = config.section("linear_attn_config"), shape["layers"], shape["hidden"]
    linear.require("kda_layers")
    heads, state = linear.count("num_heads"), linear.count("head_dim")
    listed = linear.by_layer("kda_layers")
    full = sum(layer not in listed for layer in range(1, layers + 1))
    values = heads * state
    # Queries, keys, values and output; the decay, of low rank; a rate for each head; and a gate.
    low_rank = state * (hidden + values)
    of_linear = 4 * hidden * values + low_rank + hidden * heads
    of_linear += hidden * values if linear.switch("use_full_rank_gate", False) else low_rank
    gate = (
        hidden * shape["heads"] * shape["value_dim"] * config.switch("mla_use_output_gate", False)
    )
    surplus = ((layers - full) * (of_linear - attention_weights(shape)) + full * gate) / layers
    # Tensor parallelism splits these weights as it does an MLP's. In serving it would not split an
    # `extra_width`, which every GPU holds whole beside latent attention.
    wider = max(round(surplus / (3 * hidden)), 0)
    mlps = {name: shape[name] + wider for name in ("ffn", "shared_ffn") if name in shape}
    local = _state_as_a_window(config, layers, full, state)
    config.notes.append(
        f"What its attention weighs beyond plain latent attention counts as {wider:,} more columns "
        "of each dense MLP and shared expert."
    )
    return mlps | local | {"state_size": values * state}


def _state_as_a_window(config: Config, layers: int, full: int, state: int) -> Shape:
    config.notes.append(
        f"{layers - full} layers of linear attention keep their weights, and are timed as "
        f"attention over a window of {state} tokens, which is the size of their state."
    )
    return {"window": state, "full_every": full_every(config, layers, full)}


def mamba_hybrid(config: Config, shape: Shape) -> Shape:
    shape = mamba_blocks(config, shape)
    return shape | (routed_experts(config, shape) if "dense_layers" in shape else {})


def mamba_blocks(config: Config, shape: Shape) -> Shape:
    """Each block is Mamba-2, attention or an MLP. A layer is an MLP and a share of the rest."""
    blocks = config.by_layer("hybrid_override_pattern", "layers_block_type")
    mamba, full, dense, moe = (
        blocks.count(letter) + blocks.count(name)
        for letter, name in zip("M*-E", ("mamba", "attention", "mlp", "moe"), strict=True)
    )
    if not (layers := dense + moe) or mamba + full + layers != len(blocks):
        raise InputError(
            "hybrid_override_pattern must list the blocks as M, *, - and E, with an MLP among them."
        )
    heads, state = config.count("mamba_num_heads"), config.count("ssm_state_size")
    # The input, its gate and the output; B and C; and a time step for each head.
    values = heads * config.count("mamba_head_dim")
    width = 3 * values + heads + 2 * config.count("n_groups") * state
    config.notes.append(
        f"Its {len(blocks)} blocks are timed as {layers} layers, one for each MLP. The {mamba} "
        f"state-space blocks keep their weights, and count as attention over {state} tokens."
    )
    shape = shape | {"head_dim": config.count("attention_head_dim", default=shape["head_dim"])}
    shape |= with_total_width(shape, mamba * width + full * attention_width(shape), layers)
    shape |= {"layers": layers, "window": state, "full_every": full_every(config, layers, full)}
    shape["state_size"] = mamba * values * state // max(layers - full, 1)
    return shape | ({"dense_layers": dense} if moe else {})


def searched_blocks(config: Config, _: Shape) -> Shape:
    """Nemotron-NAS's blocks, each of which has an MLP of its own width and may lack attention.

    A layer is one block's attention and an equal share of all the MLPs.
    """
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    config.require("block_configs")
    blocks = config.sections("block_configs")
    attentions = [block.section("attention") for block in blocks]
    mlps = [block.section("ffn") for block in blocks]
    attending = [one for one in attentions if _is_whole(one)]
    if not attending or any(one.count("window_length", default=0) for one in attending):
        raise InputError("block_configs must have attention, and no window_length. Use rs.Model.")
    layers = len(attending)
    mean_keys = sum(heads / one.count("n_heads_in_group") for one in attending) / layers
    kv_heads = min(divisors(heads), key=lambda count: abs(count - mean_keys))
    # The MLPs take up the weights of blocks that are one matrix, and the rounding of the keys.
    single = sum(one.switch("replace_with_linear", False) for one in (*attentions, *mlps))
    others = single * hidden + 2 * layers * (mean_keys - kv_heads) * (hidden // heads)
    widths = sum(_mlp_width(one, hidden) for one in mlps if _is_whole(one)) + others / 3
    config.notes.append(
        f"Its {len(blocks)} unlike blocks are timed as {layers} equal layers, one for each block "
        "that has attention. The weights and FLOPs are kept."
    )
    return {
        "layers": layers,
        "hidden": hidden,
        "heads": heads,
        "kv_heads": kv_heads,
        "vocab": config.count("vocab_size"),
        "ffn": max(round(widths / layers), 1),
        "gated": True,
        "tied_embeddings": config.switch("tie_word_embeddings", False),
    }


def _is_whole(part: Config) -> bool:
    """Whether the search kept this attention or MLP, and did not drop it or make it one matrix."""
    return not (part.switch("no_op", False) or part.switch("replace_with_linear", False))


def _mlp_width(mlp: Config, hidden: int) -> int:
    if "ffn_mult" not in mlp.entries:
        return mlp.count("intermediate_size")
    multiple = finite_number("ffn_mult", mlp.entries["ffn_mult"], most=1000)
    return math.ceil(int(2 * multiple * hidden / 3) / _MLP_STEP) * _MLP_STEP
