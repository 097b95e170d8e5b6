"""Sparse attention, in which an indexer picks the keys that each token attends to."""

from railsim.formats.jobs.architectures.attention import attention_weights, full_every
from railsim.formats.jobs.architectures.layers import Shape
from railsim.formats.jobs.config import Config

_INDEXER = ("index_n_heads", "index_head_dim", "index_topk")
# The tokens for each compressed key in DeepSeek-V4's layers. Only the 4:1 layers have an indexer.
_INDEXED = 4
_RATIOS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": _INDEXED,
    "heavily_compressed_attention": 128,
}


def sparse_attention(config: Config, shape: Shape) -> Shape:
    """DeepSeek-V3.2's. A layer may use the keys that an earlier layer's indexer picked."""
    heads, width, keys = map(config.count, _INDEXER)
    _note_the_window(config, keys)
    kinds = config.each_layer("indexer_types", shape["layers"], ("full", "shared"))
    share = kinds.count("full") / len(kinds) if kinds else 1
    queries = (shape["q_rank"] or shape["hidden"]) * heads * width // shape["hidden"]
    weights = {"extra_width": round((queries + width + heads) * share)}
    return _mean_indexer(heads, width, share) | weights | {"window": keys}


def block_sparse_attention(config: Config, shape: Shape) -> Shape:
    """MiniMax-M3's. The indexer picks whole blocks of keys, and the first layers attend to all."""
    sparse, layers = config.section("sparse_attention_config"), shape["layers"]
    kinds = config.each_layer("layer_types", layers, ("full_attention", "minimax_m3_sparse"))
    flags = sparse.each_layer("sparse_attention_freq", layers, (0, 1))
    indexed = flags.count(1) or kinds.count("minimax_m3_sparse")
    if not indexed or not sparse.switch("use_sparse_attention", True):
        return {}
    # Transformers saves these sizes at the top of the config, under other names.
    sizes = Config(config.entries | sparse.entries)
    heads = sizes.count("sparse_num_index_heads", "index_n_heads")
    width = sizes.count("sparse_index_dim", "index_head_dim")
    keys = sizes.count("sparse_topk_blocks", "index_topk_blocks")
    keys *= sizes.count("sparse_block_size", "index_block_size")
    _note_the_window(config, keys)
    return _mean_indexer(heads, width, indexed / layers) | {
        "window": keys,
        "full_every": full_every(config, layers, layers - indexed),
        "extra_width": round((heads + 1) * width * indexed / layers),
    }


def _note_the_window(config: Config, keys: int) -> None:
    config.notes.append(
        f"Sparse attention is timed as a window of {keys:,} tokens. The indexer's projections "
        "count, and its scores count only in serving."
    )


def _mean_indexer(heads: int, width: int, share: float) -> Shape:
    """A `Model` indexes every token in every layer, and the real one only a `share` of those."""
    return {"indexer_heads": heads, "indexer_dim": max(round(width * share), 1)}


def compressed_attention(config: Config, shape: Shape) -> Shape:
    """DeepSeek-V4's. All heads share one key, which is also the value.

    A token attends to a short window, and to keys that each sum up 4 or 128 earlier tokens. The
    shape is that of latent attention with the same weights, FLOPs of training and KV cache.
    """
    layers, heads, width = shape["layers"], shape["heads"], config.count("head_dim")
    ratios = [ratio for ratio in _compression_ratios(config, layers) if ratio]
    index_heads, index_width, picked = map(config.count, _INDEXER)
    # The output projection has two stages, and the first works on groups of heads.
    rank, groups = config.count("o_lora_rank"), config.count("o_groups")
    output = heads * width * rank + groups * rank * shape["hidden"]
    kept = sum(1 / ratio for ratio in ratios) / layers
    latent = {
        "q_rank": config.count("q_lora_rank"),
        "kv_rank": max(round(width * kept), 1),
        "value_dim": max(output // (heads * shape["hidden"]), 1),
    }
    before = config.trained_length() / 2
    compressed = (min(before / one, picked) if one == _INDEXED else before / one for one in ratios)
    keys = config.count("sliding_window") + sum(compressed) / layers
    window = round(keys * 2 * width / (width + latent["value_dim"]))
    config.notes.append(
        f"Compressed attention keeps its weights, and is timed as a window of {window:,} tokens. "
        f"Its KV cache holds {kept:.1%} of a key for each token and layer. In serving, the "
        "indexer's scores count, and those of the chosen keys are timed too short."
    )
    real = _compressed_weights(config, shape, ratios) + output
    extra = max(round((real - attention_weights(shape | latent)) / shape["hidden"]), 0)
    indexer = _mean_indexer(index_heads, index_width, ratios.count(_INDEXED) / _INDEXED / layers)
    return latent | indexer | {"window": window, "extra_width": extra}


def _compression_ratios(config: Config, layers: int) -> list[int]:
    if kinds := config.each_layer("layer_types", layers, _RATIOS):
        return [_RATIOS[kind] for kind in kinds]
    config.require("compress_ratios")
    return config.each_layer("compress_ratios", layers, _RATIOS.values())


def _compressed_weights(config: Config, shape: Shape, ratios: list[int]) -> float:
    """The weights before the output projection, as a mean over the layers."""
    hidden, width, q_rank = shape["hidden"], shape["head_dim"], config.count("q_lora_rank")
    index_heads, index_width, _ = map(config.count, _INDEXER)
    # A compressor projects a key and a gate. At 4:1 its groups overlap, which doubles both.
    indexer = q_rank * index_heads * index_width + hidden * (index_heads + 4 * index_width)
    compressors = sum(
        4 * hidden * width + indexer if ratio == _INDEXED else 2 * hidden * width
        for ratio in ratios
    )
    queries = q_rank * (hidden + shape["heads"] * width)
    return float(queries + hidden * width + compressors / shape["layers"])
