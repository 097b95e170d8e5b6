"""Mixtures of experts: their sizes, and which layers have them."""

import re

from railsim._base.checks import shown
from railsim._base.errors import InputError
from railsim.formats.jobs.architectures.layers import Shape
from railsim.formats.jobs.config import Config

EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "experts_per_token")
_SHARED_WIDTHS = (
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "shared_intermediate_size",
    "share_expert_dim",
    "share_expert_dims",
)


def routed_experts(config: Config, _: Shape) -> Shape:
    groups = config.count("n_group", "num_expert_group", default=1)
    chosen = config.count("topk_group", default=0)
    is_limited = 0 < chosen < groups and config.entries.get("topk_method") != "greedy"
    width = config.count("moe_intermediate_size", "intermediate_size")
    shared = config.count("n_shared_experts", "num_shared_experts", default=0)
    return {
        "experts": config.count(*EXPERT_COUNTS),
        "top_k": config.count(*_TOP_K, "moe_top_k"),
        "expert_ffn": width,
        "shared_ffn": config.count(*_SHARED_WIDTHS, default=width * shared),
    } | ({"expert_groups": groups, "groups_per_token": chosen} if is_limited else {})


def qwen_experts(config: Config, shape: Shape) -> Shape:
    dense = config.by_layer("mlp_only_layers")
    if dense != list(range(len(dense))):
        raise InputError(
            f"{shown('mlp_only_layers', dense)} is not the first layers. Use rs.Model."
        )
    every = config.count("decoder_sparse_step", default=1) or 1
    dense_layers = len(dense) // every * every
    return routed_experts(config, shape) | {"dense_layers": dense_layers, "moe_every": every}


def experts_after_dense_layers(config: Config, shape: Shape) -> Shape:
    """DeepSeek's layout, which most later families share: a few dense layers, and then experts."""
    has_experts = _layers_with_experts(config, shape["layers"])
    if not config.count(*EXPERT_COUNTS, default=0) or not any(has_experts):
        return {}
    dense_layers = has_experts.count(False)
    if any(has_experts[:dense_layers]):
        config.notes.append(f"Its {dense_layers} dense layers are timed as if they came first.")
    return routed_experts(config, shape) | {
        "dense_layers": dense_layers,
        "ffn": config.count("dense_intermediate_size", default=shape["ffn"]),
    }


def _layers_with_experts(config: Config, layers: int) -> list[bool]:
    if listed := config.entries.get("moe_layers_enum"):
        numbers = set(map(int, re.findall(r"\d{1,9}", str(listed))))
        return [layer in numbers for layer in range(layers)]
    if isinstance(config.entries.get("moe_layer_freq"), list):
        return [kind != 0 for kind in config.each_layer("moe_layer_freq", layers, (0, 1))]
    if kinds := config.each_layer(
        "mlp_layer_types", layers, ("dense", "sparse", "moe", "hash_moe")
    ):
        return [kind != "dense" for kind in kinds]
    if (every := config.count("moe_layer_freq", default=1)) != 1:
        raise InputError(f"moe_layer_freq={every} is not supported. Use rs.Model with moe_every.")
    dense_layers = config.count("first_k_dense_replace", default=0)
    return [layer >= dense_layers for layer in range(layers)]


def llama4(config: Config, shape: Shape) -> Shape:
    """One shared expert, and attention in chunks but for the layers without rotary positions."""
    experts = routed_experts(config, shape)
    return experts | {
        "ffn": config.count("intermediate_size_mlp"),
        "shared_ffn": experts["expert_ffn"],
        "moe_every": config.count("interleave_moe_layer_step", default=1),
        "attention_chunk": config.count("attention_chunk_size", default=0),
        "full_every": config.count("no_rope_layer_interval", default=4),
    }


def latent_experts(config: Config, shape: Shape) -> Shape:
    """Experts that work between a projection down to a narrower width and one back up."""
    latent = config.count("moe_latent_size", "routed_expert_hidden_size", default=0)
    if not latent or "experts" not in shape:
        return {}
    config.notes.append(
        f"Its experts work on {latent:,} numbers a token. Their weights and FLOPs are kept, but "
        f"their all-to-alls are timed at {shape['hidden'] / latent:.3g} times the real size."
    )
    width = shape["expert_ffn"] * latent // shape["hidden"]
    # The two projections have the weights of a shared expert of this width.
    projections = 2 * latent // (3 if shape.get("gated") else 2)
    return {"expert_ffn": width, "shared_ffn": shape["shared_ffn"] + projections}
