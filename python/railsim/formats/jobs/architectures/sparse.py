"""Sparse attention, in which an indexer selects the keys that each token attends to."""

from railsim.formats.jobs.architectures.attention import attention_weights, full_attention_period
from railsim.formats.jobs.architectures.layers import ModelFields
from railsim.formats.jobs.config import HuggingFaceConfig

_INDEXER_KEYS = ("index_n_heads", "index_head_dim", "index_topk")
# A compression ratio is the number of tokens that one key of DeepSeek-V4 stands for. Only the
# layers with this ratio have an indexer.
_INDEXED_RATIO = 4
_RATIO_BY_LAYER_TYPE = {
    "sliding_attention": 0,
    "compressed_sparse_attention": _INDEXED_RATIO,
    "heavily_compressed_attention": 128,
}


def sparse_attention(config: HuggingFaceConfig, shape: ModelFields) -> ModelFields:
    """Reads DeepSeek-V3.2's sparse attention. A layer may reuse an earlier layer's selection."""
    index_heads, index_dim, selected_keys = map(config.count, _INDEXER_KEYS)
    _note_window(config, selected_keys)
    indexer_types = config.per_layer("indexer_types", shape["layers"], ("full", "shared"))
    indexed_share = indexer_types.count("full") / len(indexer_types) if indexer_types else 1
    query_inputs = shape["q_rank"] or shape["hidden"]
    query_width = query_inputs * index_heads * index_dim // shape["hidden"]
    return _mean_indexer(index_heads, index_dim, indexed_share) | {
        "extra_width": round((query_width + index_dim + index_heads) * indexed_share),
        "window": selected_keys,
    }


def block_sparse_attention(config: HuggingFaceConfig, shape: ModelFields) -> ModelFields:
    """Reads MiniMax-M3's attention, whose indexer selects whole blocks of keys.

    The first layers have full attention.
    """
    layers = shape["layers"]
    section = config.section("sparse_attention_config")
    layer_types = config.per_layer("layer_types", layers, ("full_attention", "minimax_m3_sparse"))
    is_sparse = section.per_layer("sparse_attention_freq", layers, (0, 1))
    sparse_layers = is_sparse.count(1) or layer_types.count("minimax_m3_sparse")
    if not sparse_layers or not section.switch("use_sparse_attention", True):
        return {}
    # Transformers saves these sizes at the top level of the config, under other names.
    sizes = HuggingFaceConfig(config.entries | section.entries)
    index_heads = sizes.count("sparse_num_index_heads", "index_n_heads")
    index_dim = sizes.count("sparse_index_dim", "index_head_dim")
    selected_blocks = sizes.count("sparse_topk_blocks", "index_topk_blocks")
    selected_keys = selected_blocks * sizes.count("sparse_block_size", "index_block_size")
    _note_window(config, selected_keys)
    return _mean_indexer(index_heads, index_dim, sparse_layers / layers) | {
        "window": selected_keys,
        "full_every": full_attention_period(config, layers, layers - sparse_layers),
        "extra_width": round((index_heads + 1) * index_dim * sparse_layers / layers),
    }


def _note_window(config: HuggingFaceConfig, selected_keys: int) -> None:
    config.notes.append(
        f"Sparse attention is timed as a window of {selected_keys:,} tokens. The indexer's "
        "projections are timed, but its scores are timed only in serving."
    )


def _mean_indexer(heads: int, head_dim: int, share: float) -> ModelFields:
    """Narrows an indexer that scores only a `share` of all tokens in all layers.

    The indexer of a `Model` scores every token in every layer, so this keeps the total work.
    """
    return {"indexer_heads": heads, "indexer_dim": max(round(head_dim * share), 1)}


def compressed_attention(config: HuggingFaceConfig, shape: ModelFields) -> ModelFields:
    """Reads DeepSeek-V4's attention, in which all heads share one key that is also the value.

    A token attends to a short window, and to compressed keys that each summarize 4 or 128 earlier
    tokens. The result is latent attention with the same weights, training FLOPs and KV cache.
    """
    layers = shape["layers"]
    heads = shape["heads"]
    head_dim = config.count("head_dim")
    ratios = [ratio for ratio in _compression_ratios(config, layers) if ratio]
    index_heads, index_dim, selected_keys = map(config.count, _INDEXER_KEYS)
    # The output projection has two stages, and the first works on groups of heads.
    output_rank = config.count("o_lora_rank")
    output_groups = config.count("o_groups")
    output_weights = heads * head_dim * output_rank + output_groups * output_rank * shape["hidden"]
    cached_share = sum(1 / ratio for ratio in ratios) / layers
    latent = {
        "q_rank": config.count("q_lora_rank"),
        "kv_rank": max(round(head_dim * cached_share), 1),
        "value_dim": max(output_weights // (heads * shape["hidden"]), 1),
    }

    # On average, half of the sequence comes before a token.
    earlier_tokens = config.training_length() / 2
    compressed_keys = sum(
        min(earlier_tokens / ratio, selected_keys)
        if ratio == _INDEXED_RATIO
        else earlier_tokens / ratio
        for ratio in ratios
    )
    attended_keys = config.count("sliding_window") + compressed_keys / layers
    # The window is scaled to keep the FLOPs, since the real values are `head_dim` wide.
    window = round(attended_keys * 2 * head_dim / (head_dim + latent["value_dim"]))
    config.notes.append(
        f"Compressed attention keeps its weights, and is timed as a window of {window:,} tokens. "
        f"Its KV cache holds {cached_share:.1%} of a key for each token and layer. In serving, the "
        "indexer's scores are timed, but the scores of the selected keys take longer than shown."
    )

    real_weights = _weights_before_output(config, shape, ratios) + output_weights
    missing_weights = real_weights - attention_weights(shape | latent)
    extra_width = max(round(missing_weights / shape["hidden"]), 0)
    indexed_share = ratios.count(_INDEXED_RATIO) / _INDEXED_RATIO / layers
    indexer = _mean_indexer(index_heads, index_dim, indexed_share)
    return latent | indexer | {"window": window, "extra_width": extra_width}


def _compression_ratios(config: HuggingFaceConfig, layers: int) -> list[int]:
    """Reads each layer's compression ratio, which is 0 for a layer with only a sliding window."""
    if layer_types := config.per_layer("layer_types", layers, _RATIO_BY_LAYER_TYPE):
        return [_RATIO_BY_LAYER_TYPE[layer_type] for layer_type in layer_types]
    config.require("compress_ratios")
    return config.per_layer("compress_ratios", layers, _RATIO_BY_LAYER_TYPE.values())


def _weights_before_output(
    config: HuggingFaceConfig, shape: ModelFields, ratios: list[int]
) -> float:
    """Counts a mean layer's weights of compressed attention, without the output projection."""
    hidden = shape["hidden"]
    head_dim = shape["head_dim"]
    q_rank = config.count("q_lora_rank")
    index_heads, index_dim, _ = map(config.count, _INDEXER_KEYS)
    indexer = q_rank * index_heads * index_dim + hidden * (index_heads + 4 * index_dim)
    # A compressor projects a key and a gate. At 4:1 its groups overlap, which doubles both.
    compressors = sum(
        4 * hidden * head_dim + indexer if ratio == _INDEXED_RATIO else 2 * hidden * head_dim
        for ratio in ratios
    )
    queries = q_rank * (hidden + shape["heads"] * head_dim)
    return float(queries + hidden * head_dim + compressors / shape["layers"])
