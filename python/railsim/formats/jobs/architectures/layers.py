"""The plain layers of GPT and of Llama, from which every architecture starts."""

from typing import Any

from railsim._base.checks import whole_number
from railsim.formats.jobs.config import Config

# Features make lists with an entry for each layer, before `Model` checks the shape.
_MAX_LAYERS = 10_000

Shape = dict[str, Any]
"""Fields of `Model`."""


def _sizes(config: Config) -> Shape:
    layers = len(config.by_layer("layers_block_type"))
    return {
        "layers": whole_number(
            "layers", layers or config.count("num_hidden_layers", "n_layer"), most=_MAX_LAYERS
        ),
        "hidden": config.count("hidden_size", "n_embd"),
        "heads": config.count("num_attention_heads", "n_head"),
        "vocab": config.count("vocab_size"),
    }


def gpt2(config: Config, _: Shape) -> Shape:
    return _sizes(config) | {
        "ffn": config.count("intermediate_size", "n_inner", default=0),
        "tied_embeddings": config.switch("tie_word_embeddings", True),
    }


def rotary(config: Config, _: Shape) -> Shape:
    return {
        "tied_embeddings": config.switch("tie_word_embeddings", False),
        "learned_positions": False,
        "dropout": False,
    }


def llama(config: Config, _: Shape) -> Shape:
    sizes = _sizes(config)
    kv_heads = config.count("num_key_value_heads", "num_attention_groups", default=0)
    return sizes | {
        "gated": True,
        "ffn": config.count("intermediate_size", "moe_intermediate_size"),
        "kv_heads": kv_heads or sizes["heads"],
        "head_dim": config.count("head_dim", default=0),
        "tied_embeddings": config.switch("tie_word_embeddings", False),
    }


def gemma(config: Config, _: Shape) -> Shape:
    return {
        "head_dim": config.count("head_dim", default=256),
        "tied_embeddings": config.switch("tie_word_embeddings", True),
    }


def gemma3_defaults(config: Config, _: Shape) -> Shape:
    """Its published configs leave out whatever equals the default in Transformers."""
    usual = {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262_208}
    config.entries = usual | {"max_position_embeddings": 131_072} | config.entries
    return {}


def two_matrices(config: Config, _: Shape) -> Shape:
    """An MLP with no gate, in a layer that is otherwise Llama's."""
    return dict.fromkeys(["gated", "bias", "learned_positions", "dropout"], False)


def biases(config: Config, _: Shape) -> Shape:
    return {"bias": True}


def next_tokens(config: Config, _: Shape) -> Shape:
    if modules := config.count("num_mtp_modules", default=0):
        config.notes.append(
            f"Its {modules} modules of multi-token prediction are left out, as they are of its "
            "published size. Set mtp_layers to train with them."
        )
        return {}
    layers = config.count("num_nextn_predict_layers", "mtp_num_hidden_layers", default=0)
    if layers:
        config.notes.append(
            "It trains with multi-token prediction, whose weights count, though published sizes "
            "often leave them out. Set mtp_layers=0 to go without."
        )
    return {"mtp_layers": layers}


def dense_next_tokens(config: Config, _: Shape) -> Shape:
    """A `Model` would give these layers experts, and so several times their real weights."""
    if layers := config.count("num_nextn_predict_layers", default=0):
        config.notes.append(
            f"Its {layers} dense layers of multi-token prediction are left out, as they are of its "
            "published size."
        )
    return {}


def wider_residual(config: Config, _: Shape) -> Shape:
    """Hyper-connections and attention residuals pass several hidden states from layer to layer."""
    if config.count("hc_mult", default=1) > 1 or config.count("attn_res_block_size", default=0):
        config.notes.append(
            "Its layers pass on several hidden states for each token, and one is timed. So its "
            "sends between pipeline stages and its activations are larger than shown."
        )
    return {}
