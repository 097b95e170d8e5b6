"""Mixtures of experts: the sizes of the experts, and which layers have them."""

import re

from railsim._base.checks import shown
from railsim._base.errors import InputError
from railsim.formats.jobs.architectures.layers import ModelFields
from railsim.formats.jobs.config import HuggingFaceConfig

EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_TOP_K_KEYS = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "top_k_experts",
    "experts_per_token",
    "moe_top_k",
)
_SHARED_WIDTH_KEYS = (
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "shared_intermediate_size",
    "share_expert_dim",
    "share_expert_dims",
)
_MLP_TYPES = ("dense", "sparse", "moe", "hash_moe")


def routed_experts(config: HuggingFaceConfig, _: ModelFields) -> ModelFields:
    """Reads the routed and shared experts, and any limit on the expert groups of a token."""
    groups = config.count("n_group", "num_expert_group", default=1)
    groups_per_token = config.count("topk_group", default=0)
    width = config.count("moe_intermediate_size", "intermediate_size")
    shared_experts = config.count("n_shared_experts", "num_shared_experts", default=0)
    fields = {
        "experts": config.count(*EXPERT_COUNT_KEYS),
        "top_k": config.count(*_TOP_K_KEYS),
        "expert_ffn": width,
        "shared_ffn": config.count(*_SHARED_WIDTH_KEYS, default=width * shared_experts),
    }
    if 0 < groups_per_token < groups and config.entries.get("topk_method") != "greedy":
        fields |= {"expert_groups": groups, "groups_per_token": groups_per_token}
    return fields


def qwen_experts(config: HuggingFaceConfig, shape: ModelFields) -> ModelFields:
    """Reads Qwen's layout, which lists the dense layers and has experts in every nth layer."""
    listed_dense = config.items("mlp_only_layers")
    if listed_dense != list(range(len(listed_dense))):
        raise InputError(
            f"{shown('mlp_only_layers', listed_dense)} is not supported, since the dense layers "
            "must come first. Describe the model with rs.Model instead."
        )
    period = config.count("decoder_sparse_step", default=1) or 1
    dense_layers = len(listed_dense) // period * period
    return routed_experts(config, shape) | {"dense_layers": dense_layers, "moe_every": period}


def experts_after_dense_layers(config: HuggingFaceConfig, shape: ModelFields) -> ModelFields:
    """Reads DeepSeek's layout, which most later families share: dense layers, then experts."""
    has_experts = _layers_with_experts(config, shape["layers"])
    if not config.count(*EXPERT_COUNT_KEYS, default=0) or not any(has_experts):
        return {}
    dense_layers = has_experts.count(False)
    if any(has_experts[:dense_layers]):
        config.notes.append(
            f"The model's {dense_layers} dense layers are timed as if they came first."
        )
    return routed_experts(config, shape) | {
        "dense_layers": dense_layers,
        "ffn": config.count("dense_intermediate_size", default=shape["ffn"]),
    }


def _layers_with_experts(config: HuggingFaceConfig, layers: int) -> list[bool]:
    """Says for each layer whether it has experts. Configs state this in four different ways."""
    if listed := config.entries.get("moe_layers_enum"):
        moe_layers = set(map(int, re.findall(r"\d{1,9}", str(listed))))
        return [layer in moe_layers for layer in range(layers)]
    if isinstance(config.entries.get("moe_layer_freq"), list):
        return [is_moe != 0 for is_moe in config.per_layer("moe_layer_freq", layers, (0, 1))]
    if mlp_types := config.per_layer("mlp_layer_types", layers, _MLP_TYPES):
        return [mlp_type != "dense" for mlp_type in mlp_types]
    if (period := config.count("moe_layer_freq", default=1)) != 1:
        raise InputError(f"moe_layer_freq={period} is not supported. Use rs.Model with moe_every.")
    dense_layers = config.count("first_k_dense_replace", default=0)
    return [layer >= dense_layers for layer in range(layers)]


def llama4(config: HuggingFaceConfig, shape: ModelFields) -> ModelFields:
    """Reads Llama 4, which has one shared expert.

    Its attention works in chunks, except in the layers without rotary positions.
    """
    experts = routed_experts(config, shape)
    return experts | {
        "ffn": config.count("intermediate_size_mlp"),
        "shared_ffn": experts["expert_ffn"],
        "moe_every": config.count("interleave_moe_layer_step", default=1),
        "attention_chunk": config.count("attention_chunk_size", default=0),
        "full_every": config.count("no_rope_layer_interval", default=4),
    }


def latent_experts(config: HuggingFaceConfig, shape: ModelFields) -> ModelFields:
    """Reads experts that sit between a projection to a narrower width and a projection back.

    They become experts on the full hidden size that have the same number of weights.
    """
    latent_width = config.count("moe_latent_size", "routed_expert_hidden_size", default=0)
    if not latent_width or "experts" not in shape:
        return {}
    config.notes.append(
        f"The model's experts work on a latent width of {latent_width:,}. Their weights and FLOPs "
        f"are kept, but their all-to-alls are timed at {shape['hidden'] / latent_width:.3g} times "
        "the real size."
    )
    expert_ffn = shape["expert_ffn"] * latent_width // shape["hidden"]
    # The two projections have as many weights as a shared expert of this width.
    matrices_per_mlp = 3 if shape.get("gated") else 2
    projection_width = 2 * latent_width // matrices_per_mlp
    return {"expert_ffn": expert_ffn, "shared_ffn": shape["shared_ffn"] + projection_width}
