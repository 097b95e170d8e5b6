"""The architectures that `read_model` knows. Each is a row of features, applied in turn.

A feature reads the config and the shape so far, and gives the fields of `Model` that it sets.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from railsim._base.checks import shown
from railsim._base.errors import InputError
from railsim.formats.jobs.config import Config

Shape = dict[str, Any]
Feature = Callable[[Config, Shape], Shape]


def _sizes(config: Config) -> Shape:
    return {
        "layers": len(config.by_layer("layers_block_type"))
        or config.count("num_hidden_layers", "n_layer"),
        "hidden": config.count("hidden_size", "n_embd"),
        "heads": config.count("num_attention_heads", "n_head"),
        "vocab": config.count("vocab_size"),
    }


def _gpt2(config: Config, _: Shape) -> Shape:
    return _sizes(config) | {
        "ffn": config.count("intermediate_size", "n_inner", default=0),
        "tied_embeddings": config.switch("tie_word_embeddings", True),
    }


def _rotary(config: Config, _: Shape) -> Shape:
    return {
        "tied_embeddings": config.switch("tie_word_embeddings", False),
        "learned_positions": False,
        "dropout": False,
    }


def _llama(config: Config, _: Shape) -> Shape:
    sizes = _sizes(config)
    return sizes | {
        "gated": True,
        "ffn": config.count("intermediate_size", "moe_intermediate_size"),
        "kv_heads": config.count("num_key_value_heads", default=0) or sizes["heads"],
        "head_dim": config.count("head_dim", default=0),
        "tied_embeddings": config.switch("tie_word_embeddings", False),
    }


def _gemma(config: Config, _: Shape) -> Shape:
    return {
        "head_dim": config.count("head_dim", default=256),
        "tied_embeddings": config.switch("tie_word_embeddings", True),
    }


def _gemma3_defaults(config: Config, _: Shape) -> Shape:
    """Its published configs leave out whatever equals the default in Transformers."""
    usual = {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262_208}
    config.entries = usual | {"max_position_embeddings": 131_072} | config.entries
    return {}


def _two_matrices(config: Config, _: Shape) -> Shape:
    """An MLP with no gate, in a layer that is otherwise Llama's."""
    return dict.fromkeys(["gated", "bias", "learned_positions", "dropout"], False)


def _biases(config: Config, _: Shape) -> Shape:
    return {"bias": True}


def _experts(config: Config, _: Shape) -> Shape:
    groups, chosen = config.count("n_group", default=1), config.count("topk_group", default=0)
    is_limited = 0 < chosen < groups and config.entries.get("topk_method") != "greedy"
    width = config.count("moe_intermediate_size", "intermediate_size")
    return {
        "experts": config.count("num_local_experts", "num_experts", "n_routed_experts"),
        "top_k": config.count("num_experts_per_tok", "top_k_experts", "experts_per_token"),
        "expert_ffn": width,
        "shared_ffn": config.count(
            "shared_expert_intermediate_size",
            "moe_shared_expert_intermediate_size",
            "shared_intermediate_size",
            default=width * config.count("n_shared_experts", default=0),
        ),
    } | ({"expert_groups": groups, "groups_per_token": chosen} if is_limited else {})


def _qwen_experts(config: Config, shape: Shape) -> Shape:
    dense = config.by_layer("mlp_only_layers")
    if dense != list(range(len(dense))):
        raise InputError(
            f"{shown('mlp_only_layers', dense)} is not the first layers. Use rs.Model."
        )
    every = config.count("decoder_sparse_step", default=1) or 1
    dense_layers = len(dense) // every * every
    return _experts(config, shape) | {"dense_layers": dense_layers, "moe_every": every}


def _deepseek_experts(config: Config, shape: Shape) -> Shape:
    if not config.count("n_routed_experts", default=0):
        return {}
    if (every := config.count("moe_layer_freq", default=1)) != 1:
        raise InputError(f"moe_layer_freq={every} is not supported. Use rs.Model with moe_every.")
    dense_layers = config.count("first_k_dense_replace", default=0)
    return _experts(config, shape) | {"dense_layers": dense_layers}


def _llama4(config: Config, shape: Shape) -> Shape:
    """One shared expert, and attention in chunks but for the layers without rotary positions."""
    experts = _experts(config, shape)
    return experts | {
        "ffn": config.count("intermediate_size_mlp"),
        "shared_ffn": experts["expert_ffn"],
        "moe_every": config.count("interleave_moe_layer_step", default=1),
        "attention_chunk": config.count("attention_chunk_size", default=0),
        "full_every": config.count("no_rope_layer_interval", default=4),
    }


def _latent_attention(config: Config, _: Shape) -> Shape:
    rope = config.count("qk_rope_head_dim")
    return {
        "kv_rank": config.count("kv_lora_rank"),
        "q_rank": config.count("q_lora_rank", default=0),
        "rope_dim": rope,
        "head_dim": config.count("qk_nope_head_dim") + rope,
        "value_dim": config.count("v_head_dim"),
    }


def sparse_attention(config: Config, shape: Shape) -> Shape:
    """An indexer picks the keys that each token attends to."""
    heads, width, keys = map(config.count, ("index_n_heads", "index_head_dim", "index_topk"))
    config.notes.append(
        f"Sparse attention is timed as a window of {keys:,} tokens. The indexer's projections "
        "count, and its scores count only in serving."
    )
    queries = (shape["q_rank"] or shape["hidden"]) * heads * width // shape["hidden"]
    indexer = {"indexer_heads": heads, "indexer_dim": width}
    return indexer | {"window": keys, "extra_width": queries + width + heads}


def _window(config: Config, shape: Shape, *, on: bool = True, every: int = 0) -> Shape:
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


def _attention_width(shape: Shape) -> int:
    """Attention's weights over the hidden size: queries, keys, values and output."""
    width = shape["head_dim"] or shape["hidden"] // shape["heads"]
    return int(2 * (shape["heads"] + shape["kv_heads"]) * width)


def _with_total_width(shape: Shape, total: int, layers: int) -> Shape:
    """What gives attention this width over all layers together, where they are unlike."""
    return {"extra_width": max(round(total / layers) - _attention_width(shape), 0)}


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
    config.notes.append(
        f"{layers - full} layers of linear attention keep their weights, and are timed as "
        f"attention over a window of {state} tokens, which is the size of their state."
    )
    total = (layers - full) * linear + full * (_attention_width(shape) + gate)
    local = {"window": state, "full_every": full_every(config, layers, full)}
    return _with_total_width(shape, total, layers) | local | {"state_size": values * state}


def _gemma4(config: Config, shape: Shape) -> Shape:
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
    sizes = _with_total_width(
        shape, full * wide + (layers - full) * _attention_width(shape), layers
    )
    if not config.switch("enable_moe_block", False):
        return sizes
    return sizes | _experts(config, shape) | {"shared_ffn": shape["ffn"]}


def _mamba_hybrid(config: Config, shape: Shape) -> Shape:
    shape = mamba_blocks(config, shape)
    return shape | (_experts(config, shape) if "dense_layers" in shape else {})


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
    shape |= _with_total_width(shape, mamba * width + full * _attention_width(shape), layers)
    shape |= {"layers": layers, "window": state, "full_every": full_every(config, layers, full)}
    shape["state_size"] = mamba * values * state // max(layers - full, 1)
    return shape | ({"dense_layers": dense} if moe else {})


def latent_experts(config: Config, shape: Shape) -> Shape:
    if not (latent := config.count("moe_latent_size", default=0)) or "experts" not in shape:
        return {}
    config.notes.append(
        f"Its experts work on {latent:,} numbers a token. Their weights and FLOPs are kept, but "
        f"their all-to-alls are timed at {shape['hidden'] / latent:.3g} times the real size."
    )
    width = shape["expert_ffn"] * latent // shape["hidden"]
    return {"expert_ffn": width, "shared_ffn": shape["shared_ffn"] + latent}


def _next_tokens(config: Config, _: Shape) -> Shape:
    if modules := config.count("num_mtp_modules", default=0):
        config.notes.append(
            f"Its {modules} modules of multi-token prediction are left out, as they are of its "
            "published size. Set mtp_layers to train with them."
        )
    layers = config.count("num_nextn_predict_layers", "mtp_num_hidden_layers", default=0)
    if layers:
        config.notes.append(
            "It trains with multi-token prediction, whose weights count, though published sizes "
            "often leave them out. Set mtp_layers=0 to go without."
        )
    return {"mtp_layers": layers}


_opt_in_window = partial(_window, on=False)
_DEEPSEEK = (_llama, _deepseek_experts, _latent_attention, _next_tokens)
_ROWS: dict[str, tuple[Feature, ...]] = {
    "gpt2": (_gpt2,),
    "gpt_neox gptj": (_gpt2, _rotary),
    "llama olmo olmo2": (_llama,),
    "mistral ministral phi3 olmo3": (_llama, _window),
    "qwen2 qwen3 qwen2_vl qwen2_5_vl qwen3_vl mimo": (_llama, _opt_in_window, _next_tokens),
    "gemma": (_llama, _gemma),
    "gemma2": (_llama, _gemma, partial(_window, every=2)),
    "gemma3": (_gemma3_defaults, _llama, _gemma, partial(_window, every=6)),
    "gemma4": (_llama, _gemma, partial(_window, every=6), _gemma4),
    "mixtral olmoe": (_llama, _experts, _window),
    "gpt_oss": (_llama, _experts, _biases, partial(_window, every=2)),
    "llama4": (_llama, _llama4),
    "minimax_m2": (_llama, _experts, _next_tokens),
    "qwen2_moe qwen3_moe qwen3_vl_moe": (_llama, _qwen_experts, _opt_in_window),
    "qwen3_5": (_llama, linear_attention, _next_tokens),
    "qwen3_next qwen3_5_moe": (_llama, _qwen_experts, linear_attention, _next_tokens),
    "deepseek glm4_moe": (_llama, _deepseek_experts, _next_tokens),
    "deepseek_v2 deepseek_v3 kimi_k2": _DEEPSEEK,
    "deepseek_v32 glm_moe_dsa": (*_DEEPSEEK, sparse_attention),
    "nemotron": (_llama, _two_matrices),
    "nemotron_h": (_llama, _two_matrices, _mamba_hybrid, latent_experts, _next_tokens),
}
ARCHITECTURES = {kind: features for kinds, features in _ROWS.items() for kind in kinds.split()}
"""By `model_type`."""
