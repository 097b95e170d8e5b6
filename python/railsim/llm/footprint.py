"""What one GPU of a serving replica holds: its share of the weights, and the KV cache."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from railsim.llm.deployment import Deployment
from railsim.llm.model import Model
from railsim.llm.operators import shares_of
from railsim.llm.plan_table import Amount

# Four-bit weights have a scale for every 16 or 32 numbers, which adds half a bit to each.
STORED_BYTES = {"bf16": 2.0, "fp8": 1.0, "fp4": 0.5625, "int4": 0.5625}
# A recurrent state is kept in FP32, and an indexer's key in FP8.
_STATE_BYTES, _INDEXER_BYTES = 4, 1


class Matrix(NamedTuple):
    """One GPU's part of a weight matrix."""

    inputs: Amount
    outputs: Amount
    precision: str
    layers: int
    """How many layers have one."""

    @property
    def size(self) -> float:
        return float(self.inputs * self.outputs * STORED_BYTES[self.precision])


@dataclass(frozen=True, eq=False)
class Footprint:
    """`pool` is one of `Deployment.pools`. Sizes are in bytes, on one GPU."""

    model: Model
    pool: Deployment

    @property
    def ep(self) -> int:
        return self.pool.ep or 1

    @property
    def dense_matrices(self) -> list[Matrix]:
        """Those that every token meets, apart from the head."""
        model, tp, precision = self.model, self.pool.attention_tp, self.pool.precision
        if model.experts and precision in ("fp4", "int4"):
            precision = "bf16"
        matrices = [Matrix(*shape, precision, model.layers) for shape in self._attention_shapes()]
        mlps = (model.ffn, model.layers - model.moe_layers), (model.shared_ffn, model.moe_layers)
        for width, layers in mlps:
            shapes = shares_of(model.mlp_matrices(width), tp) if width and layers else []
            matrices += [Matrix(*shape, precision, layers) for shape in shapes]
        if model.experts:
            matrices.append(Matrix(model.hidden, model.experts, "bf16", model.moe_layers))
        return matrices

    def _attention_shapes(self) -> list[tuple[Amount, Amount]]:
        """Every GPU forms the latents in full, since all heads need them."""
        model, whole = self.model, self.model.attention_matrices
        shapes = shares_of(whole, self.pool.attention_tp)
        for place, (inputs, outputs) in enumerate(whole[:-1] if model.kv_rank else []):
            if inputs == model.hidden and outputs != model.q_width:
                shapes[place] = inputs, outputs
        return shapes

    @property
    def expert_matrices(self) -> list[Matrix]:
        """Those of one routed expert."""
        model, pool = self.model, self.pool
        if not model.experts:
            return []
        shapes = shares_of(model.mlp_matrices(model.expert_ffn), pool.tp // self.ep)
        return [Matrix(*shape, pool.precision, model.moe_layers) for shape in shapes]

    @property
    def local_experts(self) -> int:
        """Where `ep` does not divide the experts, copies of some fill the gaps."""
        return -(-self.model.experts // self.ep)

    @property
    def head(self) -> Matrix:
        return Matrix(self.model.hidden, self.model.vocab / self.pool.attention_tp, "bf16", 1)

    @property
    def weights(self) -> float:
        dense, expert = (
            sum(matrix.size * matrix.layers for matrix in matrices)
            for matrices in (self.dense_matrices, self.expert_matrices)
        )
        tables = 1 if self.model.tied_embeddings else 2
        return dense + expert * self.local_experts + tables * self.head.size

    @property
    def key(self) -> float:
        """A token's key and value in one layer. A GPU keeps a whole latent, or one head or more."""
        model, width = self.model, STORED_BYTES[self.pool.kv_precision or "bf16"]
        if model.kv_rank:
            return (model.kv_rank + model.rope_dim) * width
        heads = max(model.kv_heads / self.pool.attention_tp, 1)
        return heads * (model.head_dim + model.value_dim) * width

    @property
    def indexer_key(self) -> float:
        return self.model.indexer_dim * _INDEXER_BYTES

    @property
    def states(self) -> float:
        """A request's recurrent states, in all layers."""
        local_layers = self.model.layers - self.model.full_layers
        return local_layers * self.model.state_size * _STATE_BYTES / self.pool.attention_tp

    def cache(self, tokens: Amount) -> Amount:
        """What a request of so many tokens holds."""
        model = self.model
        if model.indexer_dim:
            return model.layers * tokens * (self.key + self.indexer_key)
        reach = 0 if model.state_size else model.window or model.attention_chunk or np.inf
        local = (model.layers - model.full_layers) * np.minimum(tokens, reach)
        held: Amount = (model.full_layers * tokens + local) * self.key + self.states
        return held
