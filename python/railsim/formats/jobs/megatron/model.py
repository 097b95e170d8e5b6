"""Builds the `Model` that Megatron's arguments describe."""

import re

from railsim._base.divisors import ceil_div, must_divide
from railsim._base.notes import merge_notes
from railsim.formats.jobs.architectures.attention import full_attention_period
from railsim.formats.jobs.architectures.experts import latent_experts
from railsim.formats.jobs.architectures.hybrids import linear_attention, mamba_blocks
from railsim.formats.jobs.architectures.layers import ModelFields
from railsim.formats.jobs.architectures.sparse import sparse_attention
from railsim.formats.jobs.config import HuggingFaceConfig
from railsim.formats.jobs.megatron.arguments import MegatronArguments
from railsim.llm.model import Model, catalogue

_GPT2_VOCABULARY = 50_257
_VOCABULARY_BY_TOKENIZER = {"gpt2bpetokenizer": _GPT2_VOCABULARY, "llama2tokenizer": 32_000}
# A model that shares these fields with a model of the catalogue probably shares its vocabulary too.
_IDENTIFYING_FIELDS = ("layers", "hidden", "heads", "gated", "ffn")
_LINEAR_ATTENTION_DEFAULTS = {
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


def model_from_arguments(arguments: MegatronArguments, name: str) -> Model:
    blocks = _hybrid_blocks(arguments)
    shape = _dense_shape(arguments, len(blocks))
    shape |= _latent_attention(arguments) | _experts(arguments, shape)
    # The remaining features need approximations. They are written into a Hugging Face config, so
    # that the code of `read_model` approximates them, and collects its notes there.
    config = HuggingFaceConfig({})
    window = _sliding_window(arguments, shape, config)
    shape |= window | _attention_variant(arguments, shape, config)
    if blocks:
        shape |= _mamba_hybrid(arguments, shape, config, blocks)
    config.entries["moe_latent_size"] = arguments.count("moe_latent_size", default=0)
    shape |= latent_experts(config, shape)
    vocab = _padded_vocabulary(arguments, shape)
    return Model(name=name, vocab=vocab, notes=merge_notes(config.notes), **shape)


def _dense_shape(arguments: MegatronArguments, n_hybrid_blocks: int) -> ModelFields:
    count = arguments.count
    layers = count("num_layers", "encoder_num_layers", default=n_hybrid_blocks or None)
    hidden = count("hidden_size")
    heads = count("num_attention_heads")
    if not (head_dim := count("kv_channels", default=0)):
        must_divide("--num-attention-heads", heads, hidden, f"--hidden-size {hidden}")
    groups = count("num_query_groups", default=1)
    # Older releases have no switch for grouped queries, and forks use `num_key_value_heads`.
    is_grouped = arguments.switch("group_query_attention", arguments.is_log and groups > 1)
    if groups > 1 and not is_grouped and not arguments.is_log:
        arguments.notes.append("--num-query-groups does nothing without --group-query-attention.")
    positions = arguments.choice("position_embedding_type") or "absolute"
    is_rotary = arguments.has("use_rotary_position_embeddings", "no_position_embedding")
    dropouts = [arguments.text(name) or "0.1" for name in ("hidden_dropout", "attention_dropout")]
    return {
        "layers": layers,
        "hidden": hidden,
        "heads": heads,
        "kv_heads": groups if is_grouped else count("num_key_value_heads", default=heads),
        "head_dim": head_dim or hidden // heads,
        "seq_len": count("seq_length", "encoder_seq_length"),
        "ffn": dense_mlp_width(arguments),
        "gated": arguments.has("swiglu", "quick_geglu", "glu_activation"),
        "bias": arguments.switch("add_bias_linear", not arguments.has("disable_bias_linear")),
        "tied_embeddings": not arguments.has("untie_embeddings_and_output_weights"),
        "learned_positions": "absolute" in positions and not is_rotary,
        "dropout": any(rate.strip("0.") for rate in dropouts),
        "mtp_layers": count("mtp_num_layers", default=0),
    }


def dense_mlp_width(arguments: MegatronArguments) -> int:
    hidden = arguments.count("hidden_size")
    # With SwiGLU, the default is 8/3 of the hidden size, rounded down to a multiple of 64.
    default = hidden // 24 * 64 if arguments.has("swiglu") else 4 * hidden
    return arguments.count("ffn_hidden_size", default=default)


def _padded_vocabulary(arguments: MegatronArguments, shape: ModelFields) -> int:
    """Megatron pads the vocabulary, so that each tensor-parallel rank has an equal share."""
    if padded := arguments.count("padded_vocab_size", "pad_vocab_size_to", default=0):
        return padded
    tokenizer_size = _VOCABULARY_BY_TOKENIZER.get(arguments.choice("tokenizer_type"), 0)
    if not (size := arguments.count("vocab_size", default=tokenizer_size)):
        similar_models = (
            (name, entry["shape"]["vocab"])
            for name, entry in catalogue().items()
            if all(entry["shape"].get(key, False) == shape[key] for key in _IDENTIFYING_FIELDS)
        )
        name, size = next(similar_models, ("GPT-2", _GPT2_VOCABULARY))
        arguments.notes.append(
            f"The vocabulary is not stated, and is taken to be {name}'s {size:,} tokens. Add "
            "--vocab-size to state it."
        )
    multiple = arguments.count("make_vocab_size_divisible_by", default=128) or 1
    multiple *= arguments.degree("tensor_model_parallel_size")
    return ceil_div(size, multiple) * multiple


def _latent_attention(arguments: MegatronArguments) -> ModelFields:
    if not arguments.has("multi_latent_attention"):
        return {}
    rope_dim = arguments.count("qk_pos_emb_head_dim", default=64)
    return {
        "kv_heads": arguments.count("num_attention_heads"),
        "kv_rank": arguments.count("kv_lora_rank", default=32),
        "q_rank": arguments.count("q_lora_rank", default=0),
        "rope_dim": rope_dim,
        "head_dim": arguments.count("qk_head_dim", default=128) + rope_dim,
        "value_dim": arguments.count("v_head_dim", default=128),
    }


def _experts(arguments: MegatronArguments, shape: ModelFields) -> ModelFields:
    if not arguments.count("num_experts", default=0):
        return {}
    groups = arguments.count("moe_router_num_groups", default=0)
    groups_per_token = arguments.count("moe_router_group_topk", default=0)
    fields = _expert_layers(arguments, shape["layers"]) | {
        "experts": arguments.count("num_experts"),
        "top_k": arguments.count("moe_router_topk", default=2),
        "expert_ffn": arguments.count("moe_ffn_hidden_size", default=shape["ffn"]),
        "shared_ffn": arguments.count("moe_shared_expert_intermediate_size", default=0),
    }
    if 0 < groups_per_token < groups:
        fields |= {"expert_groups": groups, "groups_per_token": groups_per_token}
    return fields


def _expert_layers(arguments: MegatronArguments, layers: int) -> ModelFields:
    """Finds the `dense_layers` and `moe_every` that give as many MoE layers as the job has.

    Megatron allows any pattern, whereas a `Model` has dense layers first and then a fixed period.
    """
    pattern = arguments.layer_pattern("moe_layer_freq", layers) or 1
    if isinstance(pattern, list):
        has_experts = pattern
    else:
        has_experts = [layer % pattern == 0 for layer in range(layers)]
    moe_layers = max(sum(has_experts), 1)
    period = 1 if all(has_experts[-moe_layers:]) else layers // moe_layers
    dense_layers = layers - period * moe_layers
    timed_with_experts = [
        layer >= dense_layers and (layer - dense_layers + 1) % period == 0
        for layer in range(layers)
    ]
    if has_experts != timed_with_experts:
        arguments.notes.append(
            f"The {moe_layers} MoE layers are timed in a slightly different order than the job's: "
            f"after {dense_layers} dense layers, the last layer of every {period} has experts."
        )
    return {"dense_layers": dense_layers, "moe_every": period}


def _count_full_layers(arguments: MegatronArguments, pattern_name: str, layers: int) -> int:
    """Counts the layers with full attention: every nth for a period n, or those listed as 0."""
    pattern = arguments.layer_pattern(pattern_name, layers)
    if isinstance(pattern, list):
        return pattern.count(False)
    return layers // pattern if pattern else 0


def _sliding_window(
    arguments: MegatronArguments, shape: ModelFields, config: HuggingFaceConfig
) -> ModelFields:
    # `--window-size 127,0` counts the tokens before and after the token that attends.
    window = re.match(r"[(\[]?(?P<before>\d{1,8}) ?,", arguments.text("window_size") or "")
    full_layers = _count_full_layers(arguments, "window_attn_skip_freq", shape["layers"])
    if not window or full_layers == shape["layers"]:
        return {}
    period = full_attention_period(config, shape["layers"], full_layers)
    return {"window": int(window["before"]) + 1, "full_every": period}


def _attention_variant(
    arguments: MegatronArguments, shape: ModelFields, config: HuggingFaceConfig
) -> ModelFields:
    """Reads sparse attention, linear attention, or a gate on the output of softmax attention."""
    variant = arguments.choice("experimental_attention_variant", "linear_attention_type")
    has_gate = arguments.has("attention_output_gate")
    if variant == "dsa":
        for size in ("n_heads", "head_dim", "topk"):
            config.entries[f"index_{size}"] = arguments.count(f"dsa_indexer_{size}")
        return sparse_attention(config, {"q_rank": 0} | shape)
    if variant in ("gated_delta_net", "gdn"):
        for name, default in _LINEAR_ATTENTION_DEFAULTS.items():
            config.entries[name] = arguments.count(name, default=default)
        full_layers = _count_full_layers(arguments, "linear_attention_freq", shape["layers"])
        config.entries |= {
            "layer_types": ["full_attention"] * full_layers,
            "attn_output_gate": has_gate,
            # The interval applies only if no layer is listed, and then it must give none either.
            "full_attention_interval": shape["layers"] + 1,
        }
        return linear_attention(config, shape)
    if variant:
        config.notes.append(f"The attention variant {variant[:40]} is timed as plain attention.")
    return {"extra_width": shape["heads"] * shape["head_dim"] if has_gate else 0}


def _hybrid_blocks(arguments: MegatronArguments) -> str:
    """Returns a letter for each block of a Mamba hybrid, or an empty string for any other model.

    In the flag, bars separate the pipeline's chunks, and multi-token prediction follows a slash.
    """
    pattern = arguments.text("hybrid_layer_pattern", "hybrid_override_pattern") or ""
    return pattern.partition("/")[0].replace("|", "")


def _mamba_hybrid(
    arguments: MegatronArguments, shape: ModelFields, config: HuggingFaceConfig, blocks: str
) -> ModelFields:
    head_dim = arguments.count("mamba_head_dim", default=64) or 64
    default_heads = 2 * shape["hidden"] // head_dim
    config.entries |= {
        "hybrid_override_pattern": blocks,
        "mamba_head_dim": head_dim,
        "mamba_num_heads": arguments.count("mamba_num_heads", default=default_heads),
        "ssm_state_size": arguments.count("mamba_state_dim", default=128),
        "n_groups": arguments.count("mamba_num_groups", default=8),
    }
    return mamba_blocks(config, shape)
