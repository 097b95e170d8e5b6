"""How long one GPU of a serving replica computes, from each operator's FLOPs and bytes.

The matrices are the same as in training. But a decoding step has few tokens, so it is limited by
reading the weights and the KV cache, and by the shortest time that any kernel takes.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from railsim._base.choices import TrainingPrecision
from railsim._base.columns import Floats, floats, ints
from railsim.hardware import Gpu
from railsim.llm.deployment import Deployment
from railsim.llm.engines import ServingEngine, ServingGpu, engine_of, serving_gpu_of
from railsim.llm.footprint import ServingMemory, WeightShard
from railsim.llm.kernels import Kernels, kernels_of, smooth_max
from railsim.llm.model import Model
from railsim.llm.plan_table import Amount
from railsim.llm.routing import ExpertRouting


@dataclass(frozen=True, eq=False)
class Inference:
    """The compute times of one serving GPU. Each is in seconds, for all the layers together."""

    footprint: ServingMemory
    engine: ServingEngine
    speeds: ServingGpu
    kernels: Kernels
    routing: ExpertRouting

    @staticmethod
    def of(model: Model, pool: Deployment, gpu: Gpu, routing: ExpertRouting) -> "Inference":
        defaults = engine_of(pool.software)
        engine = replace(
            defaults,
            step_tokens=pool.step_tokens or defaults.step_tokens,
            max_batch=pool.max_batch or defaults.max_batch,
        )
        kernels = kernels_of(gpu, "megatron")
        return Inference(ServingMemory(model, pool), engine, serving_gpu_of(gpu), kernels, routing)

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

    def dense_time(self, tokens: Floats) -> Floats:
        """Times a worker's tokens in everything except attention, routed experts and the head."""
        model = self.model
        products = sum(
            shard.layers * self._dense_product(shard, tokens)
            for shard in self.footprint.dense_matrices
        )
        moved = model.layers * tokens * model.hidden * self.engine.stream_bytes
        return floats(products + self._stream(moved) + self._dense_kernels * self._launch)

    def head_time(self, tokens: Floats) -> Floats:
        """Times computing the logits of this many tokens, and sampling from them."""
        logits = self._dense_product(self.footprint.head, tokens)
        sampling = self._stream(tokens * self.model.vocab * self.engine.logit_bytes)
        return floats(np.where(tokens > 0, logits + sampling, 0.0))

    def expert_time(self, tokens: Floats) -> Floats:
        """Times the routed experts on the busiest GPU, given the tokens of a whole replica."""
        model, engine = self.model, self.engine
        if not model.experts:
            return np.zeros_like(tokens)
        active_experts, routed_tokens = self._load_of_busiest_gpu(tokens)
        rows = routed_tokens + active_experts * engine.expert_padding
        speed = self.speeds.expert_speed * engine.expert_speed
        products = sum(
            self._product(shard, rows, speed, self.speeds.expert_share, active_experts)
            for shard in self.footprint.expert_matrices
        )
        sorting = self._stream(routed_tokens * model.hidden * engine.sort_bytes)
        return floats(model.moe_layers * (products + sorting) + self._expert_kernels * self._launch)

    def _load_of_busiest_gpu(self, tokens: Floats) -> tuple[Floats, Floats]:
        """Returns how many experts the busiest GPU reads, and how many tokens they receive.

        A token picks `top_k` experts. Each further token finds fewer experts that no token has
        picked yet, especially if their popularity varies. We assume that popularity follows a
        gamma distribution.
        """
        model = self.model
        ep = self.footprint.ep
        local_experts = self.footprint.local_experts
        variance = self.engine.popularity_variance
        pick_chance = model.top_k / model.experts
        tokens = tokens * self.routing.imbalance(ints([ep]))[0]
        further_picks = np.maximum(tokens - 1, 0) * pick_chance
        idle_chance = (1 - pick_chance) * (1 + variance * further_picks) ** (-1 / variance)
        mean_active = local_experts * (1 - idle_chance)
        mean_tokens = tokens * model.top_k / ep
        # The largest of ep draws lies about this many standard deviations above their mean.
        sigmas = np.sqrt(np.log(ep))
        active = mean_active + sigmas * np.sqrt(mean_active * idle_chance)
        token_variance = mean_tokens + mean_tokens**2 * self.engine.load_variance / local_experts
        routed_tokens = mean_tokens + sigmas * np.sqrt(token_variance)
        return floats(np.minimum(active, local_experts)), floats(routed_tokens)

    def prompt_attention(self, cached: Amount, length: Amount) -> Amount:
        """Times attention for a prompt's tokens from position `cached` up to `length`."""
        model = self.model
        pairs = model.attended_pairs(length) - model.attended_pairs(cached)
        # Sparse attention works on the latents, and never expands them into heads.
        width = self._decoding_width if model.indexer_dim else model.head_dim + model.value_dim
        queries = model.layers * (length - cached)
        seconds = self._scores(queries, pairs / (length - cached), width, key_chunks=1)
        return seconds + self._indexer_scores(queries * (cached + length) / 2)

    def step_attention(self, first: Amount, last: Amount, tokens: int) -> Amount:
        """Times attention for a request's decoding step of this many `tokens`.

        The result is the mean over the context lengths from `first` to `last`.
        """
        model, footprint = self.model, self.footprint
        context = (first + last) / 2
        last = np.maximum(last, first + 1)
        keys = (model.attended_pairs(last) - model.attended_pairs(first)) / (last - first)
        if model.state_size:
            keys = context * model.full_layers / model.layers
        moved = model.layers * (keys * footprint.kv_per_token + context * footprint.indexer_key)
        # A recurrent state is read and then written back.
        moved = moved + 2 * footprint.recurrent_states
        queries = model.layers * tokens
        computing = self._scores(queries, keys, self._decoding_width, key_chunks=0)
        computing = computing + self._indexer_scores(queries * context)
        reading = moved / (self.kernels.gpu.memory_bandwidth * self.speeds.cache_share)
        return smooth_max(computing, reading / self.engine.attention_speed)

    def on_host(self, seconds: Amount) -> Amount:
        """Scales one of the engine's host costs to the speed of this GPU's host."""
        return seconds / self.speeds.host_speed

    @property
    def eager_launch_time(self) -> float:
        """The host's seconds to launch a step's kernels one by one."""
        return float(
            self.on_host((self._dense_kernels + self._expert_kernels) * self.engine.host_launch)
        )

    @property
    def _decoding_width(self) -> int:
        """The width of a key plus a value. Latent attention decodes directly on the latent."""
        model = self.model
        if model.kv_rank:
            return 2 * model.kv_rank + model.rope_dim
        return model.head_dim + model.value_dim

    def _scores(self, queries: Amount, keys: Amount, width: int, key_chunks: int) -> Amount:
        heads = self.model.heads / self.pool.attention_tp
        seconds = self.kernels.attention(queries * heads, keys, width, key_chunks)
        return seconds / (self.speeds.attention_speed * self.engine.attention_speed)

    def _indexer_scores(self, pairs: Amount) -> Amount:
        """Times the indexer. It is not split, so every GPU of a worker scores all the keys."""
        flops = 2 * pairs * self.model.indexer_heads * self.model.indexer_dim
        return flops / self.kernels.rate("fp8")

    def _dense_product(self, shard: WeightShard, tokens: Amount) -> Amount:
        speed = self.speeds.matmul_speed * self.engine.matmul_speed
        return self._product(shard, tokens, speed, self.speeds.weight_share)

    def _product(
        self,
        shard: WeightShard,
        rows: Amount,
        speed: float,
        bandwidth_share: float,
        experts: Amount = 1,
    ) -> Amount:
        """Times a product with a matrix, or with the matrices of `experts` that divide the rows."""
        kernels = self.kernels
        precision = self._compute_precision(shard)
        flops = 2 * rows * shard.outputs * (shard.inputs + kernels.ramp_at(precision))
        reading = shard.size * experts / (kernels.gpu.memory_bandwidth * bandwidth_share)
        return smooth_max(flops / (kernels.rate(precision) * speed), reading)

    def _compute_precision(self, shard: WeightShard) -> TrainingPrecision:
        """Returns the format of the product. Without FP4 units, four-bit weights widen to BF16."""
        if shard.precision == "fp4" and self.kernels.has_fp4:
            return "fp4"
        return "fp8" if shard.precision == "fp8" else "bf16"

    def _stream(self, moved: Amount) -> Amount:
        return self.kernels.stream(moved, launches=0)

    @property
    def _launch(self) -> float:
        return self.engine.launch / self.speeds.launch_speed

    def _product_kernels(self, shards: list[WeightShard]) -> float:
        """Counts the kernels of these matrix products, with the casts of their inputs."""

        def casts(shard: WeightShard) -> float:
            return 0.0 if self._compute_precision(shard) == "bf16" else self.engine.cast_kernels

        return sum(shard.layers * (1 + casts(shard)) for shard in shards)

    @cached_property
    def _dense_kernels(self) -> float:
        model, engine = self.model, self.engine
        count = self._product_kernels(self.footprint.dense_matrices)
        count += model.layers * engine.layer_kernels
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
        return routing + self._product_kernels(self.footprint.expert_matrices)
