"""How long one GPU of a serving replica computes, from each operator's FLOPs and bytes.

The matrices are those that training has. But a step of decoding has few tokens, so it is bound by
reading weights and caches, and by the least time that a kernel takes.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from railsim._base.columns import Floats, floats, ints
from railsim.hardware import Gpu
from railsim.llm.deployment import Deployment
from railsim.llm.engines import Engine, ServingGpu, engine_of, serving_gpu_of
from railsim.llm.footprint import Footprint, Matrix
from railsim.llm.kernels import Kernels, at_least, kernels_of
from railsim.llm.model import Model
from railsim.llm.plan_table import Amount
from railsim.llm.routing import Routing


@dataclass(frozen=True, eq=False)
class Inference:
    """Times are seconds for all the layers together."""

    footprint: Footprint
    engine: Engine
    speeds: ServingGpu
    kernels: Kernels
    routing: Routing

    @staticmethod
    def of(model: Model, pool: Deployment, gpu: Gpu, routing: Routing) -> "Inference":
        usual = engine_of(pool.software)
        engine = replace(
            usual,
            step_tokens=pool.step_tokens or usual.step_tokens,
            max_batch=pool.max_batch or usual.max_batch,
        )
        kernels = kernels_of(gpu, "megatron")
        return Inference(Footprint(model, pool), engine, serving_gpu_of(gpu), kernels, routing)

    @property
    def model(self) -> Model:
        return self.footprint.model

    @property
    def pool(self) -> Deployment:
        return self.footprint.pool

    @property
    def cache_room(self) -> float:
        """The bytes left for the KV cache. It is negative if the weights do not fit."""
        engine = self.engine
        workspace = engine.workspace_gib + (engine.dp_workspace_gib if self.pool.workers > 1 else 0)
        usable = self.kernels.gpu.memory * engine.memory_share - workspace * 2**30
        return (usable - self.footprint.weights) * engine.cache_share

    def dense(self, tokens: Floats) -> Floats:
        """All that a worker's tokens pass, but for attention, the routed experts and the head."""
        model, speed = self.model, self.speeds.matmul_speed * self.engine.matmul_speed
        products = sum(
            matrix.layers * self._product(matrix, tokens, speed, self.speeds.weight_share)
            for matrix in self.footprint.dense_matrices
        )
        streams = self._stream(model.layers * tokens * model.hidden * self.engine.stream_bytes)
        return floats(products + streams + self._dense_kernels * self._launch)

    def head(self, tokens: Floats) -> Floats:
        """The logits of so many tokens, and sampling from them."""
        speed = self.speeds.matmul_speed * self.engine.matmul_speed
        logits = self._product(self.footprint.head, tokens, speed, self.speeds.weight_share)
        sampling = self._stream(tokens * self.model.vocab * self.engine.logit_bytes)
        return floats(np.where(tokens > 0, logits + sampling, 0.0))

    def experts(self, tokens: Floats) -> Floats:
        """The routed experts on the busiest GPU, for the tokens of a whole replica."""
        model, engine, footprint = self.model, self.engine, self.footprint
        if not model.experts:
            return np.zeros_like(tokens)
        touched, copies = self._busiest_gpu(tokens)
        rows = copies + touched * engine.expert_padding
        speed = self.speeds.expert_speed * engine.expert_speed
        products = sum(
            self._product(matrix, rows, speed, self.speeds.expert_share, touched)
            for matrix in footprint.expert_matrices
        )
        sorting = self._stream(copies * model.hidden * engine.sort_bytes)
        return floats(model.moe_layers * (products + sorting) + self._expert_kernels * self._launch)

    def _busiest_gpu(self, tokens: Floats) -> tuple[Floats, Floats]:
        """The experts that it reads, and the copies of tokens that it gets.

        A token picks `top_k` experts. Each further token finds fewer that are new, the more so as
        their popularity varies: we take that to follow a gamma distribution.
        """
        model, ep, local = self.model, self.footprint.ep, self.footprint.local_experts
        variance, chance = self.engine.popularity_variance, model.top_k / model.experts
        tokens = tokens * self.routing.busiest(ints([ep]))[0]
        further = np.maximum(tokens - 1, 0) * chance
        untouched = (1 - chance) * (1 + variance * further) ** (-1 / variance)
        touched, copies = local * (1 - untouched), tokens * model.top_k / ep
        # The largest of ep draws lies about this many standard deviations above their mean.
        luck = np.sqrt(np.log(ep))
        touched = np.minimum(touched + luck * np.sqrt(touched * untouched), local)
        deviation = np.sqrt(copies + copies**2 * self.engine.load_variance / local)
        return floats(touched), floats(copies + luck * deviation)

    def prompt_attention(self, cached: Amount, length: Amount) -> Amount:
        """For the tokens of a prompt from `cached` up to `length`."""
        model = self.model
        pairs = model.attended_pairs(length) - model.attended_pairs(cached)
        # Sparse attention gathers latents, and never unfolds them into heads.
        width = self._decoding_width if model.indexer_dim else model.head_dim + model.value_dim
        queries = model.layers * (length - cached)
        seconds = self._scores(queries, pairs / (length - cached), width, pieces=1)
        return seconds + self._indexer_scores(queries * (cached + length) / 2)

    def step_attention(self, first: Amount, last: Amount, tokens: int) -> Amount:
        """For a step of so many `tokens`, as a mean from the `first` context to the `last`."""
        model, footprint = self.model, self.footprint
        last, context = np.maximum(last, first + 1), (first + last) / 2
        keys = (model.attended_pairs(last) - model.attended_pairs(first)) / (last - first)
        if model.state_size:
            keys = context * model.full_layers / model.layers
        # A recurrent state is read and written again.
        read = model.layers * (keys * footprint.key + context * footprint.indexer_key)
        read = read + 2 * footprint.states
        queries = model.layers * tokens
        computing = self._scores(queries, keys, self._decoding_width, pieces=0)
        computing = computing + self._indexer_scores(queries * context)
        reading = read / (self.kernels.gpu.memory_bandwidth * self.speeds.cache_share)
        return at_least(computing, reading / self.engine.attention_speed)

    def host(self, seconds: Amount) -> Amount:
        """What a cost on the host takes on this one."""
        return seconds / self.speeds.host_speed

    @property
    def eager_launches(self) -> float:
        """The host's seconds to launch a step's kernels one by one."""
        return float(
            self.host((self._dense_kernels + self._expert_kernels) * self.engine.host_launch)
        )

    @property
    def _decoding_width(self) -> int:
        """A key and a value. While decoding, each head of latent attention works on the latent."""
        model = self.model
        if model.kv_rank:
            return 2 * model.kv_rank + model.rope_dim
        return model.head_dim + model.value_dim

    def _scores(self, queries: Amount, keys: Amount, width: int, pieces: int) -> Amount:
        heads = self.model.heads / self.pool.attention_tp
        seconds = self.kernels.attention(queries * heads, keys, width, pieces)
        return seconds / (self.speeds.attention_speed * self.engine.attention_speed)

    def _indexer_scores(self, pairs: Amount) -> Amount:
        """Every GPU of a worker scores all the keys."""
        flops = 2 * pairs * self.model.indexer_heads * self.model.indexer_dim
        return flops / self.kernels.rate("fp8")

    def _product(
        self, matrix: Matrix, rows: Amount, speed: float, share: float, copies: Amount = 1
    ) -> Amount:
        """A product with a matrix, or with `copies` of it that share the rows."""
        kernels, precision = self.kernels, self._computed_in(matrix)
        flops = 2 * rows * matrix.outputs * (matrix.inputs + kernels.ramp_at(precision))
        reading = matrix.size * copies / (kernels.gpu.memory_bandwidth * share)
        return at_least(flops / (kernels.rate(precision) * speed), reading)

    def _computed_in(self, matrix: Matrix) -> str:
        """Four-bit weights are widened to BF16, unless the GPU has units for them."""
        has_units = matrix.precision == "fp4" and self.kernels.fp4_over_fp8 > 1
        return matrix.precision if has_units or matrix.precision == "fp8" else "bf16"

    def _stream(self, moved: Amount) -> Amount:
        return self.kernels.stream(moved, kernels=0)

    @property
    def _launch(self) -> float:
        return self.engine.launch / self.speeds.launch_speed

    def _kernels_of(self, matrices: list[Matrix]) -> float:
        casts = self.engine.cast_kernels
        return sum(
            one.layers * (1 + casts * (self._computed_in(one) != "bf16")) for one in matrices
        )

    @cached_property
    def _dense_kernels(self) -> float:
        model, engine = self.model, self.engine
        count = (
            self._kernels_of(self.footprint.dense_matrices) + model.layers * engine.layer_kernels
        )
        if model.kv_rank:
            count += model.layers * engine.latent_kernels
        if model.indexer_dim:
            count += model.layers * engine.indexer_kernels
        if model.state_size:
            count += (model.layers - model.full_layers) * engine.state_kernels
        return count

    @cached_property
    def _expert_kernels(self) -> float:
        routing = self.model.moe_layers * self.engine.routing_kernels
        return routing + self._kernels_of(self.footprint.expert_matrices)
