"""How long a GPU computes in training, from each operator's FLOPs and bytes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from railsim._base.choices import TrainingPrecision
from railsim.llm.dispatchers import Dispatcher
from railsim.llm.kernels import Kernels, smooth_max
from railsim.llm.model import MatrixShape
from railsim.llm.plan import BYTES_PER_ELEMENT
from railsim.llm.plan_table import Amount, PerBlock, PlanTable

# For each parameter, Adam reads and writes an FP32 weight and two moments, reads the gradient twice
# (once for its norm), clears the gradient, and writes the BF16 weight.
_OPTIMIZER_BYTES = 38
# The Rail-only paper runs attention at this share of the peak, and everything else at the peak.
_PAPER_ATTENTION_SHARE = 0.4
# A loss that is not fused makes several passes over the logits in FP32.
_UNFUSED_LOSS_BYTES = 44
# The number of kernels that choose each token's experts, and sort the tokens by expert and back.
_ROUTING_KERNELS = 24


class PassTimes(NamedTuple):
    """The seconds that an operator takes in one microbatch's forward and backward passes."""

    forward: Amount = 0.0
    backward: Amount = 0.0
    weight_gradients: Amount = 0.0
    """The part of `backward` that computes the weights' gradients. A schedule may defer it."""
    launches: Amount = 0.0
    """The number of kernels that the forward pass launches."""

    def times(self, factor: Amount) -> "PassTimes":
        return PassTimes(*(figure * factor for figure in self))

    def recomputed(self, share: Amount) -> "PassTimes":
        """Returns the times if the backward pass repeats this share of the forward pass."""
        return self._replace(backward=self.backward + self.forward * share)


def combined(*parts: PassTimes) -> PassTimes:
    """Adds up the times of operators that run one after another."""
    return PassTimes(*map(sum, zip(*parts, strict=True)))


class Sublayer(NamedTuple):
    """The times of attention or of an MLP, in three parts.

    Traffic can overlap only with the matrix products at the two ends. So `middle` has all other
    work, including the norms and residual sums that really run outside those products.
    """

    first: PassTimes = PassTimes()
    middle: PassTimes = PassTimes()
    last: PassTimes = PassTimes()


class ShardShape(NamedTuple):
    """The shape of one GPU's part of a weight matrix."""

    inputs: Amount
    outputs: Amount


def shard_shapes(matrices: Sequence[MatrixShape], tp: Amount) -> list[ShardShape]:
    """Splits a sublayer's matrices over `tp` GPUs: the last by inputs, the others by outputs."""
    *column_parallel, row_parallel = matrices
    shapes = [ShardShape(matrix.inputs, matrix.outputs / tp) for matrix in column_parallel]
    return [*shapes, ShardShape(row_parallel.inputs / tp, row_parallel.outputs)]


@dataclass(frozen=True, eq=False)
class Operators:
    """Times each operator for one microbatch. Recomputing whole layers or MLPs is not included.

    An operator's memory traffic is that of the tensors that it reads and writes, in BF16.
    """

    plans: PlanTable
    kernels: Kernels

    @staticmethod
    def of(plans: PlanTable, kernels: Kernels) -> "Operators":
        return (_IdealOperators if kernels.is_ideal else Operators)(plans, kernels)

    def stream(
        self, elements: Amount, forward_bytes: Amount, backward_bytes: Amount, launches: int
    ) -> PassTimes:
        """Times memory-bound kernels, given the bytes that each pass moves per element."""
        return PassTimes(
            forward=self.kernels.stream(elements * forward_bytes, launches),
            backward=self.kernels.stream(elements * backward_bytes, launches),
            launches=launches,
        )

    def on_host(self, seconds: Amount) -> Amount:
        """Scales one of the software's host costs to the speed of this GPU's host."""
        return seconds / self.kernels.host_speed

    @property
    def dispatcher(self) -> Dispatcher:
        return self.kernels.dispatchers[self.plans.common.dispatch]

    def _pointwise(
        self, elements: Amount, forward_bytes: float, backward_bytes: float, launches: int
    ) -> PassTimes:
        """Times norms, activations or sums, given the bytes that fused kernels would move."""
        elements = elements * self.kernels.software.stream_bytes
        return self.stream(elements, forward_bytes, backward_bytes, launches)

    def _linear(
        self, tokens: Amount, shape: ShardShape, precision: TrainingPrecision, experts: Amount = 1
    ) -> PassTimes:
        """Times a matrix product, with the casts of its input and of its output's gradient."""
        product = self._product(tokens, shape, precision, experts)
        if precision == "bf16":
            return product
        cast_bytes = self.kernels.software.cast_bytes
        # The forward pass casts the inputs, and the backward pass casts the outputs' gradients.
        casts = self.stream(cast_bytes, tokens * shape.inputs, tokens * shape.outputs, launches=2)
        return combined(product, casts)

    def _product(
        self, tokens: Amount, shape: ShardShape, precision: TrainingPrecision, experts: Amount = 1
    ) -> PassTimes:
        """Times a product with a matrix, or with those of `experts` that divide the tokens."""
        # The numbers of elements in y = x · w.
        x = tokens * shape.inputs
        y = tokens * shape.outputs
        w = shape.inputs * shape.outputs * experts
        element_bytes = BYTES_PER_ELEMENT[precision]
        matmul = self.kernels.matmul
        forward = matmul(y, shape.inputs, element_bytes * (x + w) + 2 * y, precision)
        x_gradient = matmul(x, shape.outputs, element_bytes * (y + w) + 2 * x, precision)
        # The weights' gradients are accumulated, so their running sum is read and written.
        accumulated = 2 * self.plans.gradient_bytes * w
        w_gradient = matmul(w, tokens / experts, element_bytes * (x + y) + accumulated, precision)
        return PassTimes(forward, x_gradient + w_gradient, w_gradient, launches=1)

    def _sharded_linears(
        self, matrices: list[MatrixShape], tokens: Amount, tp: Amount, experts: Amount = 1
    ) -> list[PassTimes]:
        """Times the product with one GPU's part of each matrix."""
        precision = self.plans.common.precision
        return [
            self._linear(tokens, shape, precision, experts).recomputed(
                self.plans.recomputed_products
            )
            for shape in shard_shapes(matrices, tp)
        ]

    def mlp(self, width: int, tokens: Amount, tp: Amount, experts: Amount = 1) -> Sublayer:
        model = self.plans.model
        if not width:
            return Sublayer()
        forward_bytes, backward_bytes = (6, 10) if model.gated else (4, 8)
        activation = self._pointwise(tokens * width / tp, forward_bytes, backward_bytes, launches=1)
        up, down = self._sharded_linears(model.mlp_matrices(width), tokens, tp, experts)
        return Sublayer(up, activation.recomputed(self.plans.recomputes_cheap_ops), down)

    def attention(self) -> Sublayer:
        """Times attention's projections, and the layer's two norms and two residual sums."""
        plans, model = self.plans, self.plans.model
        qkv_elements = plans.tokens * (model.q_width / plans.tp + plans.kv_width)
        qkv_pointwise = self._pointwise(qkv_elements, 4, 4, launches=2)
        residual_elements = plans.norm_tokens * model.hidden
        norms = self._pointwise(2 * residual_elements, 4, 10, launches=2)
        forward_bytes, backward_bytes = (7, 13) if model.dropout else (6, 6)
        sums = self._pointwise(2 * residual_elements, forward_bytes, backward_bytes, launches=2)
        middle = combined(qkv_pointwise, norms.recomputed(plans.recomputes_cheap_ops), sums)
        *inputs, output = self._sharded_linears(model.attention_matrices, plans.tokens, plans.tp)
        if model.kv_rank:
            # Only the latents are stored, so the products that expand them into heads run again.
            share = plans.recomputes_cheap_ops - plans.recomputed_products
            *others, query_up, kv_down, kv_up = inputs
            inputs = [*others, query_up.recomputed(share), kv_down, kv_up.recomputed(share)]
        return Sublayer(combined(*inputs), middle, output)

    def routed_experts(self) -> Sublayer:
        """Times the router, and the experts on the GPU that receives the most tokens."""
        plans, model = self.plans, self.plans.model
        routed_tokens = plans.tokens / plans.tp * model.top_k * plans.etp * plans.expert_imbalance
        experts = self._experts(routed_tokens)
        router_shape = ShardShape(model.hidden, model.experts)
        router = self._linear(plans.tokens / plans.tp, router_shape, "bf16")
        moved = self.dispatcher.sort_bytes
        sorting = self.stream(routed_tokens * model.hidden, moved, moved, _ROUTING_KERNELS)
        # The dispatcher's time on the host already includes launching these kernels.
        routing = combined(router, sorting)._replace(launches=0)
        return experts._replace(middle=combined(experts.middle, routing))

    def _experts(self, tokens: Amount) -> Sublayer:
        plans, model = self.plans, self.plans.model
        software = self.kernels.software
        local_experts = model.experts / plans.ep
        if plans.common.fused_experts:
            slowdown = 1 / software.fused_speed
            up, down = (
                self._product(tokens, shape, plans.common.precision, local_experts).times(slowdown)
                for shape in shard_shapes(model.mlp_matrices(model.expert_ffn), plans.etp)
            )
            return Sublayer(up, PassTimes(), down)
        up, middle, down = self.mlp(model.expert_ffn, tokens, plans.etp, local_experts)
        middle = middle.times(software.expert_bytes)._replace(launches=middle.launches)
        if model.bias:
            moved = software.bias_bytes
            middle = combined(middle, self.stream(tokens * model.hidden, moved, moved, launches=4))
        return Sublayer(
            self._grouped(up, local_experts), middle, self._grouped(down, local_experts)
        )

    def _grouped(self, products: PassTimes, experts: Amount) -> PassTimes:
        """Adjusts the times of products that the host launches expert by expert.

        The host must first wait for each expert's count of tokens, so it cannot run ahead.
        """
        software = self.kernels.software
        launching = self.on_host(experts * products.launches * software.host_expert)
        if self.plans.common.cuda_graphs == "full":
            launching = 0.0
        on_gpu = products.times(np.where(experts > 1, 1 / software.expert_speed, 1))
        backward = smooth_max(on_gpu.backward, 2 * launching)
        return PassTimes(
            forward=smooth_max(on_gpu.forward, launching),
            backward=backward,
            weight_gradients=on_gpu.weight_gradients * backward / on_gpu.backward,
            launches=products.launches,
        )

    def scores(self) -> PassTimes:
        """Times attention between its projections: the scores, the softmax and the weighted sum."""
        plans, model, kernels = self.plans, self.plans.model, self.kernels
        queries = plans.tokens * model.heads / plans.tp
        if plans.uses_flash:
            # Flash attention skips the masked keys, and its backward pass recomputes the scores.
            width = model.head_dim + model.value_dim
            seconds = kernels.attention(queries, model.mean_keys, width, key_chunks=plans.cp)
            streaming = self.stream(queries * width, 4, 8, launches=1)
            return combined(PassTimes(seconds, 2.5 * seconds, launches=plans.cp - 1), streaming)
        scores = queries * model.seq_len
        values = queries * model.value_dim
        moved = 2 * scores + 4 * values
        to_scores = kernels.matmul(scores, model.head_dim, moved)
        from_scores = kernels.matmul(values, model.seq_len, moved)
        products = PassTimes(to_scores + from_scores, to_scores + 3 * from_scores, launches=2)
        forward_bytes, backward_bytes = (9, 11) if model.dropout else (4, 6)
        return combined(products, self.stream(scores, forward_bytes, backward_bytes, launches=2))

    def embedding(self) -> PassTimes:
        plans, model = self.plans, self.plans.model
        lookup = self.stream(plans.tokens * model.hidden, 8, 8, launches=2)
        table_gradient = self.kernels.stream(8 * model.vocab * model.hidden / plans.tp)
        return combined(lookup, PassTimes(backward=table_gradient, weight_gradients=table_gradient))

    def head(self) -> PassTimes:
        """Times the logits and the loss."""
        plans, model = self.plans, self.plans.model
        shape = ShardShape(model.hidden, model.vocab / plans.tp)
        logits = self._linear(plans.tokens, shape, "bf16")
        per_logit = self.kernels.software.loss_bytes if plans.fuses_loss else _UNFUSED_LOSS_BYTES
        moved = plans.tokens * model.vocab / plans.tp * per_logit
        # The forward pass moves 70% of these bytes, and the backward pass 30%.
        return combined(logits, self.stream(moved, 0.7, 0.3, launches=5))

    def mtp_projection(self) -> PassTimes:
        """Times the product that joins a hidden state to the next token's embedding, for MTP."""
        plans = self.plans
        hidden = plans.model.hidden
        return self._linear(plans.tokens, ShardShape(2 * hidden, hidden / plans.tp), "bf16")

    def optimizer(self) -> PerBlock:
        """Times the update, once a step. The host's time for a step counts toward the embedding."""
        plans = self.plans
        is_sharded = plans.zero > 0
        updated = PerBlock.total(
            parameters.times(1 / np.where(is_sharded, plans.ranks(group), 1))
            for group, parameters in plans.parameters.items()
        )
        seconds = updated.times(self.kernels.stream(_OPTIMIZER_BYTES, launches=0))
        return seconds.plus(PerBlock(embedding=self.on_host(self.kernels.software.host_step)))


class _IdealOperators(Operators):
    """The Rail-only paper's model of compute, which counts only FLOPs. Ideal clusters use it."""

    def stream(
        self, elements: Amount, forward_bytes: Amount, backward_bytes: Amount, launches: int
    ) -> PassTimes:
        return PassTimes()

    def on_host(self, seconds: Amount) -> Amount:
        return 0.0

    def _experts(self, tokens: Amount) -> Sublayer:
        return self.mlp(self.plans.model.expert_ffn, tokens, self.plans.etp)

    def _product(
        self, tokens: Amount, shape: ShardShape, precision: TrainingPrecision, experts: Amount = 1
    ) -> PassTimes:
        seconds = 2 * tokens * shape.inputs * shape.outputs / self.kernels.peak(precision)
        return PassTimes(seconds, 2 * seconds, seconds)

    def attention(self) -> Sublayer:
        """Times the four projections at attention's lower speed, as the paper does."""
        at_peak = super().attention()
        slowdown = 1 / _PAPER_ATTENTION_SHARE
        # The paper divides all FLOPs evenly among the stages, so each layer takes some of the head.
        model = self.plans.model
        heads_per_layer = (1 + model.mtp_layers) / (model.layers + model.mtp_layers)
        return Sublayer(
            first=at_peak.first.times(slowdown),
            middle=super().head().times(heads_per_layer),
            last=at_peak.last.times(slowdown),
        )

    def head(self) -> PassTimes:
        return PassTimes()

    def scores(self) -> PassTimes:
        plans = self.plans
        flops = plans.tokens / plans.tp * plans.model.score_flops
        seconds = flops / (self.kernels.gpu.flops * _PAPER_ATTENTION_SHARE)
        return PassTimes(seconds, 2 * seconds)

    def embedding(self) -> PassTimes:
        return PassTimes()

    def optimizer(self) -> PerBlock:
        return PerBlock()
