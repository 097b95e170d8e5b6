"""The plain layers of GPT and Llama, from which the architectures start, and small variations."""

from typing import Any

from railsim._base.checks import whole_number
from railsim.formats.jobs.config import HuggingFaceConfig

# The feature readers make lists with an entry for each layer before `Model` checks the shape, so
# the count of layers needs its own limit here.
_MAX_LAYERS = 10_000

ModelFields = dict[str, Any]
"""Some of the keyword arguments of `Model`."""


def _basic_sizes(config: HuggingFaceConfig) -> ModelFields:
    layers = len(config.items("layers_block_type")) or config.count("num_hidden_layers", "n_layer")
    return {
        "layers": whole_number("layers", layers, most=_MAX_LAYERS),
        "hidden": config.count("hidden_size", "n_embd"),
        "heads": config.count("num_attention_heads", "n_head"),
        "vocab": config.count("vocab_size"),
    }


def gpt2(config: HuggingFaceConfig, _: ModelFields) -> ModelFields:
    """Reads GPT-2's layer, which is also the default of `Model`."""
    return _basic_sizes(config) | {
        "ffn": config.count("intermediate_size", "n_inner", default=0),
        "tied_embeddings": config.switch("tie_word_embeddings", True),
    }


def rotary(config: HuggingFaceConfig, _: ModelFields) -> ModelFields:
    """Turns GPT-2's layer into GPT-NeoX's or GPT-J's, with rotary positions and no dropout."""
    return {
        "tied_embeddings": config.switch("tie_word_embeddings", False),
        "learned_positions": False,
        "dropout": False,
    }


def llama(config: HuggingFaceConfig, _: ModelFields) -> ModelFields:
    """Reads Llama's layer, which has a gated MLP and may have grouped-query attention."""
    sizes = _basic_sizes(config)
    kv_heads = config.count("num_key_value_heads", "num_attention_groups", default=0)
    return sizes | {
        "gated": True,
        "ffn": config.count("intermediate_size", "moe_intermediate_size"),
        "kv_heads": kv_heads or sizes["heads"],
        "head_dim": config.count("head_dim", default=0),
        "tied_embeddings": config.switch("tie_word_embeddings", False),
    }


def gemma(config: HuggingFaceConfig, _: ModelFields) -> ModelFields:
    """Reads the entries for which Gemma has other defaults than Llama."""
    return {
        "head_dim": config.count("head_dim", default=256),
        "tied_embeddings": config.switch("tie_word_embeddings", True),
    }


def gemma3_defaults(config: HuggingFaceConfig, _: ModelFields) -> ModelFields:
    """Adds the defaults of Transformers to the config, since Gemma 3's configs leave them out."""
    defaults = {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
    }
    config.entries = defaults | config.entries
    return {}


def ungated_mlp(config: HuggingFaceConfig, _: ModelFields) -> ModelFields:
    """Removes the gate from the MLP of a layer that is otherwise Llama's."""
    return dict.fromkeys(["gated", "bias", "learned_positions", "dropout"], False)


def biases(config: HuggingFaceConfig, _: ModelFields) -> ModelFields:
    return {"bias": True}


def mtp(config: HuggingFaceConfig, _: ModelFields) -> ModelFields:
    """Reads the layers of multi-token prediction (MTP)."""
    if modules := config.count("num_mtp_modules", default=0):
        config.notes.append(
            f"The model's {modules} modules of multi-token prediction are left out, as they are "
            "from its published size. Set mtp_layers to train with them."
        )
        return {}
    layers = config.count("num_nextn_predict_layers", "mtp_num_hidden_layers", default=0)
    if layers:
        config.notes.append(
            "The model trains with multi-token prediction. Its weights are counted here, though "
            "published sizes often leave them out. Set mtp_layers=0 to train without it."
        )
    return {"mtp_layers": layers}


def dense_mtp(config: HuggingFaceConfig, _: ModelFields) -> ModelFields:
    """Leaves out the dense multi-token prediction layers of a mixture of experts, with a note.

    A `Model` would give these layers experts, and so several times their real weights.
    """
    if layers := config.count("num_nextn_predict_layers", default=0):
        config.notes.append(
            f"The model's {layers} dense layers of multi-token prediction are left out, as they "
            "are from its published size."
        )
    return {}


def wider_residual(config: HuggingFaceConfig, _: ModelFields) -> ModelFields:
    """Notes hyper-connections and attention residuals, which `Model` cannot describe."""
    if config.count("hc_mult", default=1) > 1 or config.count("attn_res_block_size", default=0):
        config.notes.append(
            "The model's layers pass on several hidden states for each token, but only one is "
            "timed. So its real pipeline sends and activations are larger than shown."
        )
    return {}
