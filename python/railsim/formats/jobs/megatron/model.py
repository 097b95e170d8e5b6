"""The model that Megatron's arguments describe."""

import re

from railsim._base.divisors import must_divide
from railsim.formats.jobs import architectures
from railsim.formats.jobs.architectures import Shape
from railsim.formats.jobs.config import Config
from railsim.formats.jobs.megatron.arguments import Arguments
from railsim.llm.model import Model, catalogue

_GPT2_VOCABULARY = 50_257
_VOCABULARIES = {"gpt2bpetokenizer": _GPT2_VOCABULARY, "llama2tokenizer": 32_000}
_TELLING = ("layers", "hidden", "heads", "gated", "ffn")
"""A model that has these in common with one of the catalogue probably has its vocabulary too."""


def model_of(arguments: Arguments, name: str) -> Model:
    blocks = _hybrid_blocks(arguments)
    shape = _dense(arguments, len(blocks))
    shape |= _latent_attention(arguments) | _experts(arguments, shape)
    # These are approximated as they are for a Hugging Face config, by the same code.
    config = Config({})
    shape |= _window(arguments, shape, config) | _other_attention(arguments, shape, config)
    if blocks:
        shape |= _hybrid(arguments, shape, config, blocks)
    config.entries["moe_latent_size"] = arguments.count("moe_latent_size", default=0)
    shape |= architectures.latent_experts(config, shape)
    return Model(name=name, vocab=_vocabulary(arguments, shape), notes=tuple(config.notes), **shape)


def _dense(arguments: Arguments, blocks: int) -> Shape:
    count = arguments.count
    layers = count("num_layers", "encoder_num_layers", default=blocks or None)
    hidden, heads = count("hidden_size"), count("num_attention_heads")
    if not (head_dim := count("kv_channels", default=0)):
        must_divide("--num-attention-heads", heads, hidden, f"--hidden-size {hidden}")
    groups = count("num_query_groups", default=1)
    # Older releases have no switch for grouped queries, and forks count key-value heads.
    is_grouped = arguments.switch("group_query_attention", arguments.is_log and groups > 1)
    if groups > 1 and not is_grouped and not arguments.is_log:
        arguments.notes.append("--num-query-groups does nothing without --group-query-attention.")
    positions = arguments.word("position_embedding_type") or "absolute"
    is_rotary = arguments.has("use_rotary_position_embeddings", "no_position_embedding")
    dropouts = [arguments.text(f"{where}_dropout") or "0.1" for where in ("hidden", "attention")]
    return {
        "layers": layers,
        "hidden": hidden,
        "heads": heads,
        "kv_heads": groups if is_grouped else count("num_key_value_heads", default=heads),
        "head_dim": head_dim or hidden // heads,
        "seq_len": count("seq_length", "encoder_seq_length"),
        "ffn": dense_width(arguments),
        "gated": arguments.has("swiglu", "quick_geglu", "glu_activation"),
        "bias": arguments.switch("add_bias_linear", not arguments.has("disable_bias_linear")),
        "tied_embeddings": not arguments.has("untie_embeddings_and_output_weights"),
        "learned_positions": "absolute" in positions and not is_rotary,
        "dropout": any(rate.strip("0.") for rate in dropouts),
        "mtp_layers": count("mtp_num_layers", default=0),
    }


def dense_width(arguments: Arguments) -> int:
    hidden = arguments.count("hidden_size")
    usual = hidden // 24 * 64 if arguments.has("swiglu") else 4 * hidden
    return arguments.count("ffn_hidden_size", default=usual)


def _vocabulary(arguments: Arguments, shape: Shape) -> int:
    """Megatron pads it, so that each tensor-parallel rank has an even share."""
    if padded := arguments.count("padded_vocab_size", "pad_vocab_size_to", default=0):
        return padded
    known = _VOCABULARIES.get(arguments.word("tokenizer_type"), 0)
    if not (size := arguments.count("vocab_size", default=known)):
        alike = (
            (name, entry["shape"]["vocab"])
            for name, entry in catalogue().items()
            if all(entry["shape"].get(key, False) == shape[key] for key in _TELLING)
        )
        name, size = next(alike, ("GPT-2", _GPT2_VOCABULARY))
        arguments.notes.append(
            f"The vocabulary is not stated, and is taken to be {name}'s {size:,} tokens. Add "
            "--vocab-size."
        )
    unit = arguments.count("make_vocab_size_divisible_by", default=128) or 1
    unit *= arguments.degree("tensor_model_parallel_size")
    return -(-size // unit) * unit


def _latent_attention(arguments: Arguments) -> Shape:
    if not arguments.has("multi_latent_attention"):
        return {}
    rope = arguments.count("qk_pos_emb_head_dim", default=64)
    return {
        "kv_heads": arguments.count("num_attention_heads"),
        "kv_rank": arguments.count("kv_lora_rank", default=32),
        "q_rank": arguments.count("q_lora_rank", default=0),
        "rope_dim": rope,
        "head_dim": arguments.count("qk_head_dim", default=128) + rope,
        "value_dim": arguments.count("v_head_dim", default=128),
    }


def _experts(arguments: Arguments, shape: Shape) -> Shape:
    if not arguments.count("num_experts", default=0):
        return {}
    groups = arguments.count("moe_router_num_groups", default=0)
    chosen = arguments.count("moe_router_group_topk", default=0)
    limits = {"expert_groups": groups, "groups_per_token": chosen} if 0 < chosen < groups else {}
    return (
        _expert_layers(arguments, shape["layers"])
        | limits
        | {
            "experts": arguments.count("num_experts"),
            "top_k": arguments.count("moe_router_topk", default=2),
            "expert_ffn": arguments.count("moe_ffn_hidden_size", default=shape["ffn"]),
            "shared_ffn": arguments.count("moe_shared_expert_intermediate_size", default=0),
        }
    )


def _expert_layers(arguments: Arguments, layers: int) -> Shape:
    """`Model` has dense layers and then a period. This is the one with as many MoE layers."""
    given = arguments.pattern("moe_layer_freq", layers) or 1
    sparse = given if isinstance(given, list) else [at % given == 0 for at in range(layers)]
    count = max(sum(sparse), 1)
    every = 1 if all(sparse[-count:]) else layers // count
    dense = layers - every * count
    if sparse != [at >= dense and (at - dense + 1) % every == 0 for at in range(layers)]:
        arguments.notes.append(
            f"The {count} MoE layers are timed as the last of every {every}, after {dense} dense "
            "layers, which is not quite their order."
        )
    return {"dense_layers": dense, "moe_every": every}


def _full_layers(arguments: Arguments, name: str, layers: int) -> int:
    """A period n gives every nth layer full attention, and a list gives it to those marked 0."""
    given = arguments.pattern(name, layers)
    return given.count(False) if isinstance(given, list) else layers // given if given else 0


def _window(arguments: Arguments, shape: Shape, config: Config) -> Shape:
    before = re.match(r"[(\[]?(\d{1,8}) ?,", arguments.text("window_size") or "")
    full = _full_layers(arguments, "window_attn_skip_freq", shape["layers"])
    if not before or full == shape["layers"]:
        return {}
    every = architectures.full_every(config, shape["layers"], full)
    return {"window": int(before[1]) + 1, "full_every": every}


def _other_attention(arguments: Arguments, shape: Shape, config: Config) -> Shape:
    variant = arguments.word("experimental_attention_variant", "linear_attention_type")
    has_gate = arguments.has("attention_output_gate")
    if variant == "dsa":
        for size in ("n_heads", "head_dim", "topk"):
            config.entries[f"index_{size}"] = arguments.count(f"dsa_indexer_{size}")
        return architectures.sparse_attention(config, {"q_rank": 0} | shape)
    if variant not in ("gated_delta_net", "gdn"):
        if variant:
            config.notes.append(f"Attention of the kind {variant[:40]} is timed as the usual kind.")
        return {"extra_width": shape["heads"] * shape["head_dim"] * has_gate}
    usual = {"key_head_dim": 128, "value_head_dim": 128, "num_key_heads": 16, "num_value_heads": 32}
    for size, default in usual.items():
        config.entries[f"linear_{size}"] = arguments.count(f"linear_{size}", default=default)
    full = _full_layers(arguments, "linear_attention_freq", shape["layers"])
    config.entries |= {"layer_types": ["full_attention"] * full, "attn_output_gate": has_gate}
    config.entries["full_attention_interval"] = shape["layers"] + 1
    return architectures.linear_attention(config, shape)


def _hybrid_blocks(arguments: Arguments) -> str:
    """Bars divide the pattern into stages, and further tokens' blocks follow a slash."""
    pattern = arguments.text("hybrid_layer_pattern", "hybrid_override_pattern") or ""
    return pattern.partition("/")[0].replace("|", "")


def _hybrid(arguments: Arguments, shape: Shape, config: Config, blocks: str) -> Shape:
    width = arguments.count("mamba_head_dim", default=64) or 64
    config.entries |= {
        "hybrid_override_pattern": blocks,
        "mamba_head_dim": width,
        "mamba_num_heads": arguments.count("mamba_num_heads", default=2 * shape["hidden"] // width),
        "ssm_state_size": arguments.count("mamba_state_dim", default=128),
        "n_groups": arguments.count("mamba_num_groups", default=8),
    }
    return architectures.mamba_blocks(config, shape)
