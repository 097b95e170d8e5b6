"""The architectures that `read_model` knows. Each is a row of features, applied in turn.

A feature reads the config and the shape so far, and gives the fields of `Model` that it sets.
"""

from collections.abc import Callable
from functools import partial

from railsim.formats.jobs.architectures import attention, experts, hybrids, layers, sparse
from railsim.formats.jobs.architectures.attention import full_every, sliding_window
from railsim.formats.jobs.architectures.experts import latent_experts, routed_experts
from railsim.formats.jobs.architectures.hybrids import linear_attention, mamba_blocks
from railsim.formats.jobs.architectures.layers import Shape, gemma, llama, next_tokens
from railsim.formats.jobs.architectures.sparse import sparse_attention
from railsim.formats.jobs.config import Config

# Megatron's flags describe some of the same features.
__all__ = [
    "ARCHITECTURES",
    "Shape",
    "full_every",
    "latent_experts",
    "linear_attention",
    "mamba_blocks",
    "sparse_attention",
]

Feature = Callable[[Config, Shape], Shape]

_opt_in_window = partial(sliding_window, on=False)
_MOE = (llama, experts.experts_after_dense_layers)
_DEEPSEEK = (*_MOE, attention.latent_attention, next_tokens)
_ROWS: dict[str, tuple[Feature, ...]] = {
    "gpt2": (layers.gpt2,),
    "gpt_neox gptj": (layers.gpt2, layers.rotary),
    "llama olmo olmo2": (llama,),
    "mistral ministral phi3 olmo3": (llama, sliding_window),
    "qwen2 qwen3 qwen2_vl qwen2_5_vl qwen3_vl mimo": (llama, _opt_in_window, next_tokens),
    "gemma": (llama, gemma),
    "gemma2": (llama, gemma, partial(sliding_window, every=2)),
    "gemma3": (layers.gemma3_defaults, llama, gemma, partial(sliding_window, every=6)),
    "gemma4": (llama, gemma, partial(sliding_window, every=6), attention.gemma4),
    "mixtral olmoe": (llama, routed_experts, sliding_window),
    "gpt_oss": (llama, routed_experts, layers.biases, partial(sliding_window, every=2)),
    "llama4": (llama, experts.llama4),
    "minimax_m2": (llama, routed_experts, next_tokens),
    "minimax_m3 minimax_m3_vl": (*_MOE, sparse.block_sparse_attention, next_tokens),
    "mimo_v2 mimo_v2_flash": (*_MOE, attention.mimo_attention, layers.dense_next_tokens),
    "step3p5 step3p7": (*_MOE, attention.step_attention, layers.dense_next_tokens),
    "qwen2_moe qwen3_moe qwen3_vl_moe": (llama, experts.qwen_experts, _opt_in_window),
    "qwen3_5": (llama, linear_attention, next_tokens),
    "qwen3_next qwen3_5_moe": (llama, experts.qwen_experts, linear_attention, next_tokens),
    "deepseek glm4_moe": (*_MOE, next_tokens),
    "deepseek_v2 deepseek_v3 kimi_k2": _DEEPSEEK,
    "deepseek_v32 glm_moe_dsa": (*_DEEPSEEK, sparse_attention),
    "deepseek_v4": (*_MOE, sparse.compressed_attention, layers.wider_residual, next_tokens),
    "kimi_linear": (*_DEEPSEEK, latent_experts, hybrids.delta_attention, layers.wider_residual),
    "nemotron": (llama, layers.two_matrices),
    "nemotron_h": (llama, layers.two_matrices, hybrids.mamba_hybrid, latent_experts, next_tokens),
    "nemotron-nas": (hybrids.searched_blocks,),
}
ARCHITECTURES = {kind: features for kinds, features in _ROWS.items() for kind in kinds.split()}
"""By `model_type`."""
