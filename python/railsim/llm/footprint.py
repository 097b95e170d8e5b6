"""The memory that one GPU of a serving replica needs for its weights and for the KV cache."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from railsim._base.choices import WeightPrecision
from railsim._base.divisors import ceil_div
from railsim.llm.deployment import Deployment
from railsim.llm.model import Model
from railsim.llm.operators import ShardShape, shard_shapes
from railsim.llm.plan_table import Amount

# Four-bit weights have a scale for every 16 or 32 elements, which adds half a bit to each.
STORED_BYTES: dict[WeightPrecision, float] = {
    "bf16": 2.0,
    "fp8": 1.0,
    "fp4": 0.5625,
    "int4": 0.5625,
}
# A recurrent state is kept in FP32, and an indexer's key in FP8.
_STATE_BYTES = 4
_INDEXER_BYTES = 1


class WeightShard(NamedTuple):
    """One GPU's part of a weight matrix."""

    inputs: Amount
    outputs: Amount
    precision: WeightPrecision
    layers: int
    """The number of layers that have such a matrix."""

    @property
    def size(self) -> float:
        """The bytes of the shard in one layer."""
        return float(self.inputs * self.outputs * STORED_BYTES[self.precision])


@dataclass(frozen=True, eq=False)
class ServingMemory:
    """What one GPU of a pool stores. All sizes are in bytes."""

    model: Model
    pool: Deployment
    """One of the results of `Deployment.pools`."""

    @property
    def ep(self) -> int:
        return self.pool.ep or 1

    @property
    def dense_matrices(self) -> list[WeightShard]:
        """The matrices that every token passes through, except the output head."""
        model = self.model
        precision = self.pool.precision
        if model.experts and precision in ("fp4", "int4"):
            precision = "bf16"
        shards = [
            WeightShard(*shape, precision, model.layers) for shape in self._attention_shapes()
        ]
        dense_layers = model.layers - model.moe_layers
        for width, layers in ((model.ffn, dense_layers), (model.shared_ffn, model.moe_layers)):
            if width and layers:
                shapes = shard_shapes(model.mlp_matrices(width), self.pool.attention_tp)
                shards += [WeightShard(*shape, precision, layers) for shape in shapes]
        if model.experts:
            router = WeightShard(model.hidden, model.experts, "bf16", model.moe_layers)
            shards.append(router)
        return shards

    def _attention_shapes(self) -> list[ShardShape]:
        """Returns one GPU's part of each attention projection.

        All heads need the whole latents, so the projections that form them are not split.
        """
        model = self.model
        shapes = shard_shapes(model.attention_matrices, self.pool.attention_tp)
        if model.kv_rank:
            *input_projections, _ = model.attention_matrices
            for index, matrix in enumerate(input_projections):
                if matrix.inputs == model.hidden and matrix.outputs != model.q_width:
                    shapes[index] = ShardShape(*matrix)
        return shapes

    @property
    def expert_matrices(self) -> list[WeightShard]:
        """The matrices of one routed expert."""
        model, pool = self.model, self.pool
        if not model.experts:
            return []
        shapes = shard_shapes(model.mlp_matrices(model.expert_ffn), pool.tp // self.ep)
        return [WeightShard(*shape, pool.precision, model.moe_layers) for shape in shapes]

    @property
    def local_experts(self) -> int:
        """The experts on one GPU. If `ep` does not divide the experts, copies fill the gaps."""
        return ceil_div(self.model.experts, self.ep)

    @property
    def head(self) -> WeightShard:
        return WeightShard(self.model.hidden, self.model.vocab / self.pool.attention_tp, "bf16", 1)

    @property
    def weights(self) -> float:
        dense = sum(shard.size * shard.layers for shard in self.dense_matrices)
        per_expert = sum(shard.size * shard.layers for shard in self.expert_matrices)
        vocabulary_tables = 1 if self.model.tied_embeddings else 2
        return dense + per_expert * self.local_experts + vocabulary_tables * self.head.size

    @property
    def kv_per_token(self) -> float:
        """The bytes of a token's key and value in one layer.

        A GPU stores the whole latent under latent attention, and otherwise at least one head.
        """
        model = self.model
        element_bytes = STORED_BYTES[self.pool.kv_precision or "bf16"]
        if model.kv_rank:
            return (model.kv_rank + model.rope_dim) * element_bytes
        heads = max(model.kv_heads / self.pool.attention_tp, 1)
        return heads * (model.head_dim + model.value_dim) * element_bytes

    @property
    def indexer_key(self) -> float:
        """The bytes of a token's key for the sparse-attention indexer, in one layer."""
        return self.model.indexer_dim * _INDEXER_BYTES

    @property
    def recurrent_states(self) -> float:
        """The bytes of a request's recurrent states, in all layers together."""
        local_layers = self.model.layers - self.model.full_layers
        return local_layers * self.model.state_size * _STATE_BYTES / self.pool.attention_tp

    def cache(self, tokens: Amount) -> Amount:
        """Returns the bytes of KV cache that a request of this many tokens occupies."""
        model = self.model
        if model.indexer_dim:
            return model.layers * tokens * (self.kv_per_token + self.indexer_key)
        # Layers without full attention keep only a window of tokens, or none if they have a state.
        window = 0 if model.state_size else model.window or model.attention_chunk or np.inf
        local_entries = (model.layers - model.full_layers) * np.minimum(tokens, window)
        entries = model.full_layers * tokens + local_entries
        size: Amount = entries * self.kv_per_token + self.recurrent_states
        return size
