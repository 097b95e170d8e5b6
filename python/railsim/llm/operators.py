"""How long a GPU computes, from each operator's FLOPs and bytes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from railsim.llm.dispatchers import Dispatcher
from railsim.llm.kernels import Kernels, at_least
from railsim.llm.plan import BYTES
from railsim.llm.plan_table import Amount, Blocks, Plans

# Adam reads and writes an FP32 weight and two moments, reads the gradient twice (once for its
# norm), clears it, and writes the BF16 weight.
_OPTIMIZER_BYTES = 38
# Rail-only runs attention at this share of the peak, and all else at the peak.
_PAPER_ATTENTION = 0.4
# A loss that is not fused makes several passes in FP32.
_UNFUSED_LOSS_BYTES = 44
# The kernels that choose a token's experts, and those that sort it there and back.
_ROUTING_KERNELS = 24


class Passes(NamedTuple):
    """Seconds of one microbatch's forward pass, and of its backward pass."""

    forward: Amount = 0.0
    backward: Amount = 0.0
    weights: Amount = 0.0
    """The part of `backward` that forms the weights' gradients, and that can be put off."""
    launches: Amount = 0.0
    """How many kernels the forward pass starts."""

    def times(self, factor: Amount) -> "Passes":
        return Passes(*(figure * factor for figure in self))

    def redone(self, share: Amount) -> "Passes":
        """With a share of the forward pass run again in the backward pass."""
        return self._replace(backward=self.backward + self.forward * share)


def together(*parts: Passes) -> Passes:
    return Passes(*map(sum, zip(*parts, strict=True)))


class Sublayer(NamedTuple):
    """Attention or an MLP: the matrix products at its two ends, and all that lies between.

    Traffic can run beside the products, piece by piece. Nothing runs beside the rest, so the
    norms and residual sums count toward it too, wherever they stand.
    """

    first: Passes = Passes()
    rest: Passes = Passes()
    last: Passes = Passes()


@dataclass(frozen=True, eq=False)
class Operators:
    """The time of each operator for one microbatch, before any whole layer is recomputed.

    An operator moves the tensors that it reads and writes, in BF16.
    """

    plans: Plans
    kernels: Kernels

    @staticmethod
    def of(plans: Plans, kernels: Kernels) -> "Operators":
        return (_AtPeak if kernels.is_ideal else Operators)(plans, kernels)

    def stream(self, numbers: Amount, forward: Amount, backward: Amount, kernels: int) -> Passes:
        """Kernels that move so many bytes for each number, in each pass."""
        there, back = (self.kernels.stream(numbers * each, kernels) for each in (forward, backward))
        return Passes(there, back, launches=kernels)

    def host(self, seconds: Amount) -> Amount:
        """What a cost on the host takes on this one."""
        return seconds / self.kernels.host_speed

    @property
    def dispatcher(self) -> Dispatcher:
        return self.kernels.dispatchers[self.plans.common.dispatch]

    def _pointwise(self, numbers: Amount, forward: float, backward: float, kernels: int) -> Passes:
        return self.stream(numbers * self.kernels.software.stream_bytes, forward, backward, kernels)

    def _linear(
        self, tokens: Amount, inputs: Amount, outputs: Amount, precision: str, copies: Amount = 1
    ) -> Passes:
        """A product, and the casts that narrow its input and its output's gradient for it."""
        product = self._product(tokens, inputs, outputs, precision, copies)
        if precision == "bf16":
            return product
        moved = self.kernels.software.cast_bytes
        return together(product, self.stream(moved, tokens * inputs, tokens * outputs, kernels=2))

    def _product(
        self, tokens: Amount, inputs: Amount, outputs: Amount, precision: str, copies: Amount = 1
    ) -> Passes:
        """A product with a weight matrix, or with `copies` of them that share the tokens."""
        x, y, weights = tokens * inputs, tokens * outputs, inputs * outputs * copies
        width, matmul = BYTES[precision], self.kernels.matmul
        forward = matmul(y, inputs, width * (x + weights) + 2 * y, precision)
        to_inputs = matmul(x, outputs, width * (y + weights) + 2 * x, precision)
        # The weights' gradients are added to their sum so far.
        summed = 2 * self.plans.gradient_bytes * weights
        to_weights = matmul(weights, tokens / copies, width * (x + y) + summed, precision)
        return Passes(forward, to_inputs + to_weights, to_weights, launches=1)

    def _split(
        self, matrices: list[tuple[int, int]], tokens: Amount, tp: Amount, copies: Amount = 1
    ) -> list[Passes]:
        """The product with one GPU's share of each matrix."""
        precision, shapes = self.plans.common.precision, shares_of(matrices, tp)
        products = (self._linear(tokens, *shape, precision, copies) for shape in shapes)
        return [one.redone(self.plans.redone_products) for one in products]

    def mlp(self, width: int, tokens: Amount, tp: Amount, copies: Amount = 1) -> Sublayer:
        model = self.plans.model
        if not width:
            return Sublayer()
        activation = self._pointwise(tokens * width / tp, *((6, 10) if model.gated else (4, 8)), 1)
        up, down = self._split(model.mlp_matrices(width), tokens, tp, copies)
        return Sublayer(up, activation.redone(self.plans.recomputes_cheap), down)

    def attention(self) -> Sublayer:
        """Attention's projections, with the layer's two norms and two residual sums."""
        plans, model = self.plans, self.plans.model
        residual = plans.own_tokens * model.hidden
        rest = together(
            self._pointwise(plans.tokens * (model.q_width / plans.tp + plans.own_kv), 4, 4, 2),
            self._pointwise(2 * residual, 4, 10, kernels=2).redone(plans.recomputes_cheap),
            self._pointwise(2 * residual, *((7, 13) if model.dropout else (6, 6)), kernels=2),
        )
        *into, out_of = self._split(model.attention_matrices, plans.tokens, plans.tp)
        if model.kv_rank:
            # Only the latents are kept, and the heads are formed from them again.
            again = plans.recomputes_cheap - plans.redone_products
            for place in (-1, -3):
                into[place] = into[place].redone(again)
        return Sublayer(together(*into), rest, out_of)

    def routed_experts(self) -> Sublayer:
        """The experts on the GPU that gets the most tokens, with the router."""
        plans, model = self.plans, self.plans.model
        copies = plans.tokens / plans.tp * model.top_k * plans.etp * plans.busiest
        first, rest, last = self._experts(copies)
        router = self._linear(plans.tokens / plans.tp, model.hidden, model.experts, "bf16")
        moved = self.dispatcher.sort_bytes
        sorting = self.stream(copies * model.hidden, moved, moved, _ROUTING_KERNELS)
        # The host's time to launch these is part of the dispatcher's.
        routing = together(router, sorting)._replace(launches=0)
        return Sublayer(first, together(rest, routing), last)

    def _experts(self, tokens: Amount) -> Sublayer:
        plans, model, software = self.plans, self.plans.model, self.kernels.software
        local = model.experts / plans.ep
        if plans.common.fused_experts:
            up, down = (
                self._product(tokens, *shape, plans.common.precision, local).times(
                    1 / software.fused_speed
                )
                for shape in shares_of(model.mlp_matrices(model.expert_ffn), plans.etp)
            )
            return Sublayer(up, Passes(), down)
        up, between, down = self.mlp(model.expert_ffn, tokens, plans.etp, local)
        between = between.times(software.expert_bytes)._replace(launches=between.launches)
        if model.bias:
            moved = software.bias_bytes
            between = together(between, self.stream(tokens * model.hidden, moved, moved, kernels=4))
        return Sublayer(self._grouped(up, local), between, self._grouped(down, local))

    def _grouped(self, products: Passes, experts: Amount) -> Passes:
        """Products that are launched expert by expert.

        The host must first wait for each expert's count of tokens, so it has no head start.
        """
        software = self.kernels.software
        host = self.host(experts * products.launches * software.host_expert)
        if self.plans.common.cuda_graphs == "full":
            host = 0.0
        forward, backward, weights, _ = products.times(
            np.where(experts > 1, 1 / software.expert_speed, 1)
        )
        slowed = at_least(backward, 2 * host)
        return Passes(
            at_least(forward, host), slowed, weights * slowed / backward, products.launches
        )

    def scores(self) -> Passes:
        plans, model, kernels = self.plans, self.plans.model, self.kernels
        queries, width = plans.tokens * model.heads / plans.tp, model.head_dim + model.value_dim
        if plans.flash:
            # It skips the masked keys, and its backward pass forms the scores again.
            seconds = kernels.attention(queries, model.mean_keys, width, pieces=plans.cp)
            moved = self.stream(queries * width, 4, 8, kernels=1)
            return together(Passes(seconds, 2.5 * seconds, launches=plans.cp - 1), moved)
        scores, values = queries * model.seq_len, queries * model.value_dim
        spread = kernels.matmul(scores, model.head_dim, 2 * scores + 4 * values)
        gathered = kernels.matmul(values, model.seq_len, 2 * scores + 4 * values)
        softmax = self.stream(scores, *((9, 11) if model.dropout else (4, 6)), kernels=2)
        return together(Passes(spread + gathered, spread + 3 * gathered, launches=2), softmax)

    def embedding(self) -> Passes:
        plans, model = self.plans, self.plans.model
        table = self.kernels.stream(8 * model.vocab * model.hidden / plans.tp)
        return together(
            self.stream(plans.tokens * model.hidden, 8, 8, 2), Passes(0.0, table, table)
        )

    def head(self) -> Passes:
        plans, model = self.plans, self.plans.model
        logits = self._linear(plans.tokens, model.hidden, model.vocab / plans.tp, "bf16")
        moved = self.kernels.software.loss_bytes if plans.fuses_loss else _UNFUSED_LOSS_BYTES
        loss = self.stream(plans.tokens * model.vocab / plans.tp * moved, 0.7, 0.3, kernels=5)
        return together(logits, loss)

    def next_token(self) -> Passes:
        """What joins a token's state to the next token's embedding, for multi-token prediction."""
        plans, hidden = self.plans, self.plans.model.hidden
        return self._linear(plans.tokens, 2 * hidden, hidden / plans.tp, "bf16")

    def optimizer(self) -> Blocks:
        """Once a step. The host's share of a step falls to the stage with the embedding."""
        plans, sharded = self.plans, self.plans.zero > 0
        held = (
            parameters.times(1 / np.where(sharded, plans.ranks(group), 1))
            for group, parameters in plans.parameters.items()
        )
        updates = Blocks.total(held).times(self.kernels.stream(_OPTIMIZER_BYTES, kernels=0))
        return updates.plus(Blocks(embedding=self.host(self.kernels.software.host_step)))


def shares_of(matrices: list[tuple[int, int]], tp: Amount) -> list[tuple[Amount, Amount]]:
    """Tensor parallelism splits the last matrix by its inputs, and the others by their outputs."""
    *first, (inputs, outputs) = matrices
    return [*((k, n / tp) for k, n in first), (inputs / tp, outputs)]


class _AtPeak(Operators):
    """The compute model of Rail-only, for ideal clusters: FLOPs alone."""

    def stream(self, numbers: Amount, forward: Amount, backward: Amount, kernels: int) -> Passes:
        return Passes()

    def host(self, seconds: Amount) -> Amount:
        return 0.0

    def _experts(self, tokens: Amount) -> Sublayer:
        return self.mlp(self.plans.model.expert_ffn, tokens, self.plans.etp)

    def _product(
        self, tokens: Amount, inputs: Amount, outputs: Amount, precision: str, copies: Amount = 1
    ) -> Passes:
        seconds = 2 * tokens * inputs * outputs / self.kernels.peak(precision)
        return Passes(seconds, 2 * seconds, seconds)

    def attention(self) -> Sublayer:
        """The paper's attention is the whole block, so its four projections run slowly too."""
        into, _, out_of = (part.times(1 / _PAPER_ATTENTION) for part in super().attention())
        # The paper shares all FLOPs evenly among the stages, so each layer takes some of the head.
        model = self.plans.model
        heads = (1 + model.mtp_layers) / (model.layers + model.mtp_layers)
        return Sublayer(into, super().head().times(heads), out_of)

    def head(self) -> Passes:
        return Passes()

    def scores(self) -> Passes:
        plans = self.plans
        flops = plans.tokens / plans.tp * plans.model.score_flops
        seconds = flops / (self.kernels.gpu.flops * _PAPER_ATTENTION)
        return Passes(seconds, 2 * seconds)

    def embedding(self) -> Passes:
        return Passes()

    def optimizer(self) -> Blocks:
        return Blocks()
