"""The architectures that `read_model` knows. Each is a list of features, which are read in order.

A feature's reader takes the config and the fields of `Model` found so far, which the code calls the
shape. It returns the fields that the feature adds or changes.
"""

from collections.abc import Callable
from functools import partial

from railsim.formats.jobs.architectures import attention, experts, hybrids, layers, sparse
from railsim.formats.jobs.architectures.attention import sliding_window
from railsim.formats.jobs.architectures.experts import latent_experts, routed_experts
from railsim.formats.jobs.architectures.hybrids import linear_attention
from railsim.formats.jobs.architectures.layers import ModelFields, gemma, llama, mtp
from railsim.formats.jobs.config import HuggingFaceConfig

FeatureReader = Callable[[HuggingFaceConfig, ModelFields], ModelFields]

_opt_in_window = partial(sliding_window, on_by_default=False)
_alternating_window = partial(sliding_window, default_period=2)
_five_in_six_window = partial(sliding_window, default_period=6)
_MOE = (llama, experts.experts_after_dense_layers)
_DEEPSEEK = (*_MOE, attention.latent_attention, mtp)
# Each key lists the values of `model_type` that have the same features.
_FEATURES: dict[str, tuple[FeatureReader, ...]] = {
    "gpt2": (layers.gpt2,),
    "gpt_neox gptj": (layers.gpt2, layers.rotary),
    "llama olmo olmo2": (llama,),
    "mistral ministral phi3 olmo3": (llama, sliding_window),
    "qwen2 qwen3 qwen2_vl qwen2_5_vl qwen3_vl mimo": (llama, _opt_in_window, mtp),
    "gemma": (llama, gemma),
    "gemma2": (llama, gemma, _alternating_window),
    "gemma3": (layers.gemma3_defaults, llama, gemma, _five_in_six_window),
    "gemma4": (llama, gemma, _five_in_six_window, attention.gemma4),
    "mixtral olmoe": (llama, routed_experts, sliding_window),
    "gpt_oss": (llama, routed_experts, layers.biases, _alternating_window),
    "llama4": (llama, experts.llama4),
    "minimax_m2": (llama, routed_experts, mtp),
    "minimax_m3 minimax_m3_vl": (*_MOE, sparse.block_sparse_attention, mtp),
    "mimo_v2 mimo_v2_flash": (*_MOE, attention.mimo_attention, layers.dense_mtp),
    "step3p5 step3p7": (*_MOE, attention.step_attention, layers.dense_mtp),
    "qwen2_moe qwen3_moe qwen3_vl_moe": (llama, experts.qwen_experts, _opt_in_window),
    "qwen3_5": (llama, linear_attention, mtp),
    "qwen3_next qwen3_5_moe": (llama, experts.qwen_experts, linear_attention, mtp),
    "deepseek glm4_moe": (*_MOE, mtp),
    "deepseek_v2 deepseek_v3 kimi_k2": _DEEPSEEK,
    "deepseek_v32 glm_moe_dsa": (*_DEEPSEEK, sparse.sparse_attention),
    "deepseek_v4": (*_MOE, sparse.compressed_attention, layers.wider_residual, mtp),
    "kimi_linear": (*_DEEPSEEK, latent_experts, hybrids.delta_attention, layers.wider_residual),
    "nemotron": (llama, layers.ungated_mlp),
    "nemotron_h": (llama, layers.ungated_mlp, hybrids.mamba_hybrid, latent_experts, mtp),
    "nemotron-nas": (hybrids.nas_blocks,),
}
ARCHITECTURES = {
    model_type: features
    for model_types, features in _FEATURES.items()
    for model_type in model_types.split()
}
"""The feature readers of each `model_type`."""
