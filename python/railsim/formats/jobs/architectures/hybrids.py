"""Models in which only some layers have softmax attention.

All layers of a `Model` have the same attention weights, so it gets the mean of the real layers.
A width here is a count of weights divided by the hidden size.
"""

from railsim._base.checks import finite_number
from railsim._base.divisors import ceil_div, divisors
from railsim._base.errors import InputError
from railsim.formats.jobs.architectures.attention import (
    attention_weights,
    attention_width,
    extra_width_for_total,
    full_attention_period,
)
from railsim.formats.jobs.architectures.experts import routed_experts
from railsim.formats.jobs.architectures.layers import ModelFields
from railsim.formats.jobs.config import HuggingFaceConfig

# Nemotron-NAS rounds the width of an MLP up to a multiple of this.
_NAS_WIDTH_MULTIPLE = 256


def linear_attention(config: HuggingFaceConfig, shape: ModelFields) -> ModelFields:
    """Reads a model with Gated DeltaNet in most layers, and gated softmax attention in the rest."""
    layers = shape["layers"]
    key_dim = config.count("linear_key_head_dim")
    key_heads = config.count("linear_num_key_heads")
    value_heads = config.count("linear_num_value_heads")
    period = config.count("full_attention_interval", default=4) or 1
    full_layers = config.items("layer_types").count("full_attention") or layers // period
    value_width = value_heads * config.count("linear_value_head_dim")
    # The terms are the queries and keys; the values, their gate and the output; and the decay.
    linear_width = 2 * key_heads * key_dim + 3 * value_width + 2 * value_heads
    full_width = attention_width(shape)
    if config.switch("attn_output_gate", True):
        full_width += shape["heads"] * shape["head_dim"]
    total_width = (layers - full_layers) * linear_width + full_layers * full_width
    return (
        extra_width_for_total(shape, total_width, layers)
        | _state_as_window(config, layers, full_layers, key_dim)
        | {"state_size": value_width * key_dim}
    )


def delta_attention(config: HuggingFaceConfig, shape: ModelFields) -> ModelFields:
    """Reads a model with Kimi Delta Attention in most layers, and latent attention in the rest."""
    layers = shape["layers"]
    hidden = shape["hidden"]
    config.require("linear_attn_config")
    section = config.section("linear_attn_config")
    section.require("kda_layers")
    heads = section.count("num_heads")
    head_dim = section.count("head_dim")
    delta_layers = section.items("kda_layers")
    full_layers = sum(layer not in delta_layers for layer in range(1, layers + 1))

    value_width = heads * head_dim
    low_rank_weights = head_dim * (hidden + value_width)
    # The terms are the queries, keys, values and output; the decay; and a rate for each head.
    delta_weights = 4 * hidden * value_width + low_rank_weights + hidden * heads
    has_full_rank_gate = section.switch("use_full_rank_gate", False)
    delta_weights += hidden * value_width if has_full_rank_gate else low_rank_weights
    latent_gate_weights = 0
    if config.switch("mla_use_output_gate", False):
        latent_gate_weights = hidden * shape["heads"] * shape["value_dim"]
    delta_surplus = (layers - full_layers) * (delta_weights - attention_weights(shape))
    surplus_per_layer = (delta_surplus + full_layers * latent_gate_weights) / layers

    # The surplus goes to the MLPs, because tensor parallelism splits it as it splits an MLP. In
    # serving, every GPU would hold the whole of an `extra_width` beside latent attention.
    added_width = max(round(surplus_per_layer / (3 * hidden)), 0)
    mlps = {name: shape[name] + added_width for name in ("ffn", "shared_ffn") if name in shape}
    window = _state_as_window(config, layers, full_layers, head_dim)
    config.notes.append(
        "The model's attention has more weights than plain latent attention. They are counted as "
        f"{added_width:,} more columns in each dense MLP and shared expert."
    )
    return mlps | window | {"state_size": value_width * head_dim}


def _state_as_window(
    config: HuggingFaceConfig, layers: int, full_layers: int, state_dim: int
) -> ModelFields:
    config.notes.append(
        f"{layers - full_layers} layers of linear attention keep their weights, and are timed as "
        f"attention over a window of {state_dim} tokens, which is the size of their state."
    )
    return {"window": state_dim, "full_every": full_attention_period(config, layers, full_layers)}


def mamba_hybrid(config: HuggingFaceConfig, shape: ModelFields) -> ModelFields:
    """Reads Nemotron-H's blocks, and its experts if any block has them."""
    shape = mamba_blocks(config, shape)
    has_experts = "dense_layers" in shape
    return shape | routed_experts(config, shape) if has_experts else shape


def mamba_blocks(config: HuggingFaceConfig, shape: ModelFields) -> ModelFields:
    """Reads a pattern of blocks, each of which is Mamba-2, attention, an MLP or experts.

    Each block of an MLP or of experts becomes a layer, with an equal share of all other blocks.
    """
    blocks = config.items("hybrid_override_pattern", "layers_block_type")
    n_mamba = blocks.count("M") + blocks.count("mamba")
    n_attention = blocks.count("*") + blocks.count("attention")
    n_dense = blocks.count("-") + blocks.count("mlp")
    n_moe = blocks.count("E") + blocks.count("moe")
    layers = n_dense + n_moe
    if not layers or n_mamba + n_attention + layers != len(blocks):
        raise InputError(
            "hybrid_override_pattern must list the blocks as M, *, - and E, with an MLP among them."
        )
    heads = config.count("mamba_num_heads")
    state_dim = config.count("ssm_state_size")
    value_width = heads * config.count("mamba_head_dim")
    # The terms are the input, its gate and the output; a time step for each head; and B and C.
    mamba_width = 3 * value_width + heads + 2 * config.count("n_groups") * state_dim
    config.notes.append(
        f"The model's {len(blocks)} blocks are timed as {layers} layers, one for each MLP. The "
        f"{n_mamba} state-space blocks keep their weights, and are timed as attention over "
        f"{state_dim} tokens."
    )
    shape = shape | {"head_dim": config.count("attention_head_dim", default=shape["head_dim"])}
    total_width = n_mamba * mamba_width + n_attention * attention_width(shape)
    shape |= extra_width_for_total(shape, total_width, layers)
    shape |= {
        "layers": layers,
        "window": state_dim,
        "full_every": full_attention_period(config, layers, n_attention),
        "state_size": n_mamba * value_width * state_dim // max(layers - n_attention, 1),
    }
    if n_moe:
        shape["dense_layers"] = n_dense
    return shape


def nas_blocks(config: HuggingFaceConfig, _: ModelFields) -> ModelFields:
    """Reads Nemotron-NAS's blocks, which differ in the width of their MLP and may lack attention.

    Each block that has attention becomes a layer, with an equal share of all the MLPs.
    """
    hidden = config.count("hidden_size")
    heads = config.count("num_attention_heads")
    config.require("block_configs")
    blocks = config.sections("block_configs")
    attentions = [block.section("attention") for block in blocks]
    mlps = [block.section("ffn") for block in blocks]
    kept_attentions = [attention for attention in attentions if _is_kept(attention)]
    has_window = any(attention.count("window_length", default=0) for attention in kept_attentions)
    if not kept_attentions or has_window:
        raise InputError(
            "block_configs must have a block with attention, and none with a window_length. "
            "Describe the model with rs.Model instead."
        )
    layers = len(kept_attentions)
    mean_kv_heads = (
        sum(heads / attention.count("n_heads_in_group") for attention in kept_attentions) / layers
    )
    kv_heads = min(divisors(heads), key=lambda count: abs(count - mean_kv_heads))

    # The MLPs also absorb the parts that are a single matrix, and the rounding of `kv_heads`.
    n_single = sum(part.switch("replace_with_linear", False) for part in (*attentions, *mlps))
    kv_rounding = 2 * layers * (mean_kv_heads - kv_heads) * (hidden // heads)
    absorbed_width = n_single * hidden + kv_rounding
    total_ffn = sum(_nas_mlp_width(mlp, hidden) for mlp in mlps if _is_kept(mlp))
    config.notes.append(
        f"The model's {len(blocks)} differing blocks are timed as {layers} equal layers, one for "
        "each block that has attention. The weights and FLOPs are kept."
    )
    return {
        "layers": layers,
        "hidden": hidden,
        "heads": heads,
        "kv_heads": kv_heads,
        "vocab": config.count("vocab_size"),
        "ffn": max(round((total_ffn + absorbed_width / 3) / layers), 1),
        "gated": True,
        "tied_embeddings": config.switch("tie_word_embeddings", False),
    }


def _is_kept(part: HuggingFaceConfig) -> bool:
    """Whether an attention or MLP is kept, and not dropped or replaced by a single matrix."""
    return not (part.switch("no_op", False) or part.switch("replace_with_linear", False))


def _nas_mlp_width(mlp: HuggingFaceConfig, hidden: int) -> int:
    if "ffn_mult" not in mlp.entries:
        return mlp.count("intermediate_size")
    multiplier = finite_number("ffn_mult", mlp.entries["ffn_mult"], most=1000)
    width = int(2 * multiplier * hidden / 3)
    return ceil_div(width, _NAS_WIDTH_MULTIPLE) * _NAS_WIDTH_MULTIPLE
