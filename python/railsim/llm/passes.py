"""What a GPU does in each block of a model: compute, and the collectives between it.

The simulated step and the closed form both read these lists, so they describe the same work.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from railsim.llm.groups import Group
from railsim.llm.host import Host, with_waits
from railsim.llm.kernels import Kernels
from railsim.llm.operators import Operators, Passes, Sublayer
from railsim.llm.pipeline import BACKWARD, FORWARD
from railsim.llm.plan_table import Amount, Blocks, Plans
from railsim.llm.segments import Block, Segment, beside_another
from railsim.llm.volumes import COMBINE, DISPATCH, layer_size


@dataclass(frozen=True, eq=False)
class Work:
    """One microbatch's passes through a block of each kind, in the order of `Blocks`."""

    forward: tuple[Block, ...]
    backward: tuple[Block, ...]
    paired_forward: tuple[Block, ...]
    paired_backward: tuple[Block, ...]
    """The same passes beside another microbatch's, if the plan overlaps the experts' traffic."""
    optimizer: Blocks
    """Seconds once a step."""


def work_of(plans: Plans, speeds: Mapping[Kernels, Amount]) -> Work:
    """The work at the pace of the slowest GPU. `speeds` has each kind's, or inf where absent."""
    each = [_Layers(plans, Operators.of(plans, one)).work(speed) for one, speed in speeds.items()]
    return reduce(_slower, each)


@dataclass(frozen=True, eq=False)
class _Layers:
    plans: Plans
    operators: Operators

    def work(self, speed: Amount) -> Work:
        kernels, own = self.operators.kernels, self.plans.common.efficiency
        slowdown = 1 / (speed * own * (1.0 if kernels.is_ideal else kernels.gpu.kernel_speed))

        dense = {way: self._dense_layer(way) for way in (FORWARD, BACKWARD)}
        moe = {way: self._moe_layer(way) for way in (FORWARD, BACKWARD)}

        def passes(way: int, *, is_paired: bool) -> tuple[Block, ...]:
            recomputed, moe_pass = moe[way]
            if is_paired and moe_pass:
                moe_pass = beside_another(moe_pass, self._held)
            blocks = self._with_ends([dense[way], recomputed + moe_pass], way)
            return tuple([one.times(slowdown) for one in block] for block in blocks)

        forward, backward = (passes(way, is_paired=False) for way in dense)
        paired_forward, paired_backward = forward, backward
        if "ep" in self.plans.common.overlap:
            paired_forward, paired_backward = (passes(way, is_paired=True) for way in dense)
        optimizer = self.operators.optimizer().times(slowdown)
        return Work(forward, backward, paired_forward, paired_backward, optimizer)

    @property
    def _held(self) -> float:
        """The share of the multiprocessors that the experts' traffic takes from compute."""
        kernels, taken = self.operators.kernels, self.operators.dispatcher.multiprocessors
        return 0.0 if kernels.is_ideal else taken / kernels.multiprocessors

    def _with_ends(self, layers: list[Block], way: int) -> list[Block]:
        """All the kinds of block. The head's has the layers that predict further tokens too."""
        operators, model = self.operators, self.plans.model
        head = [_plain(self._head, way)]
        if model.mtp_layers:
            layer = layers[bool(model.has_experts[-1])]
            further = [_plain(operators.next_token(), way), *layer, _plain(self._head, way)]
            head += further * model.mtp_layers
        # Sharded weights are copied to and from the collectives' buffers in every pass.
        held = Blocks.total(self.plans.parameters.values()).times(self.plans.zero > 1)
        moved = operators.kernels.software.shard_bytes
        copies = (_plain(operators.stream(count, moved, 2 * moved, 0), way) for count in held)
        blocks = [*layers, [_plain(self._embedding, way)], head]
        return [[*block, copy] if block else [] for block, copy in zip(blocks, copies, strict=True)]

    def _dense_layer(self, way: int) -> Block:
        if self.plans.model.moe_layers == self.plans.model.layers:
            return []
        recomputed, own = self._launched(self._dense_mlp, self._host.launching(self._mlp), way)
        return recomputed + own

    def _moe_layer(self, way: int) -> tuple[Block, Block]:
        """What it recomputes, and its own pass. No other microbatch runs beside the first."""
        if not self.plans.model.experts:
            return [], []
        launching = self._host.launching([*self._routed, *self._shared])
        return self._launched(self._experts, launching + self._host.dispatching(), way)

    def _launched(
        self, mlp: Callable[[int], Block], mlp_on_host: Amount, way: int
    ) -> tuple[Block, Block]:
        """Both parts of a layer's pass, with their waits for the host."""
        attention_on_host = self._host.launching([*self._attention, self._scores])
        on_host = self._host.layer(attention_on_host, mlp_on_host, way)
        return with_waits(*self._layer(mlp, way), on_host)

    def _dense_mlp(self, way: int) -> Block:
        return self._tensor_parallel(self._mlp, [], way)

    def _experts(self, way: int) -> Block:
        plans, (first, rest, last) = self.plans, _in_order(self._routed, way)
        return [
            self._with(Segment(0.0), "ep", DISPATCH),
            first,
            self._with(Segment(0.0), "etp", "all_gather"),
            rest,
            self._with(Segment(0.0), "etp", "reduce_scatter", feeds=False),
            last,
            self._with(Segment(0.0), "ep", COMBINE, feeds=False),
            *(self._tensor_parallel(self._shared, [], way) if plans.model.shared_ffn else []),
        ]

    def _layer(self, mlp: Callable[[int], Block], way: int) -> tuple[Block, Block]:
        """What a pass through a layer recomputes first, and then the pass itself."""

        def attention(way: int) -> Block:
            return self._tensor_parallel(self._attention, self._scores_of(way), way)

        if way == FORWARD:
            return [], attention(way) + mlp(way)
        sublayers = (attention, self.plans.recomputes_layers), (mlp, self.plans.recomputes_mlp)
        recomputed = [
            one.times(again)._replace(size=one.size * again)
            for sublayer, again in sublayers
            if again.any()
            for one in sublayer(FORWARD)
        ]
        return recomputed, mlp(way) + attention(way)

    def _scores_of(self, way: int) -> Block:
        """Keys and values are gathered for each pass, and their gradients scattered."""
        plans, scores = self.plans, self._scores
        if way == FORWARD:
            return [self._with(Segment(scores.forward), "cp", "all_gather")]
        # A layer that is recomputed whole has just gathered them, and formed its scores.
        alone = ~plans.recomputes_layers
        half = Segment(scores.redone(plans.recomputes_scores & alone).backward / 2)
        return [
            self._with(half, "cp", "all_gather", where=alone),
            self._with(half, "cp", "reduce_scatter", feeds=False),
        ]

    def _tensor_parallel(self, sublayer: Sublayer, middle: Block, way: int) -> Block:
        """A sublayer gathers its input and scatters the sum of its output, or sums it for all."""
        plans, (first, rest, last) = self.plans, _in_order(sublayer, way)
        if not plans.common.sequence_parallel:
            return [first, rest, *middle, self._with(last, "tp", "all_reduce", feeds=False)]
        block = [self._with(first, "tp", "all_gather"), rest, *middle]
        if way == BACKWARD and plans.regathers:
            # The input is gathered again for the weights' gradients, beside the input's own.
            block.append(self._with(Segment(last.seconds - last.deferred), "tp", "all_gather"))
            last = last._replace(seconds=last.deferred)
        return [*block, self._with(last, "tp", "reduce_scatter", feeds=False)]

    def _with(
        self, compute: Segment, group: Group, op: str, feeds: bool = True, where: Amount = True
    ) -> Segment:
        """Compute with a collective. Under overlap both go in a piece for each rank.

        The last piece to arrive, or the first to leave, is computed while nothing moves. The rest
        share the GPU with the collective's own kernels, and take that much longer.
        """
        ranks, operators = self.plans.ranks(group), self.operators
        if not np.any(ranks > 1):
            return compute
        size = layer_size(self.plans, group, op) * (ranks > 1) * where
        call = compute._replace(group=group, op=op, size=size, feeds=feeds)
        if group == "ep" or group not in self.plans.common.overlap:
            return call
        moved = size * (1 - 1 / ranks)
        taken = operators.stream(moved, operators.kernels.software.overlap_bytes, 0, 0).forward
        seconds = compute.seconds + taken
        beside = 1 - compute.seconds / ranks / np.maximum(seconds, 1e-300)
        return call._replace(seconds=seconds, beside=beside)

    @property
    def _host(self) -> Host:
        return Host(self.operators)

    @cached_property
    def _attention(self) -> Sublayer:
        return self.operators.attention()

    @cached_property
    def _scores(self) -> Passes:
        return self.operators.scores()

    @cached_property
    def _mlp(self) -> Sublayer:
        return self.operators.mlp(self.plans.model.ffn, self.plans.tokens, self.plans.tp)

    @cached_property
    def _shared(self) -> Sublayer:
        return self.operators.mlp(self.plans.model.shared_ffn, self.plans.tokens, self.plans.tp)

    @cached_property
    def _routed(self) -> Sublayer:
        return self.operators.routed_experts()

    @cached_property
    def _embedding(self) -> Passes:
        return self.operators.embedding()

    @cached_property
    def _head(self) -> Passes:
        return self.operators.head()


def _plain(passes: Passes, way: int) -> Segment:
    return Segment(passes.backward, passes.weights) if way == BACKWARD else Segment(passes.forward)


def _in_order(sublayer: Sublayer, way: int) -> Block:
    """Its three parts, as a pass meets them."""
    return [_plain(part, way) for part in (sublayer[::-1] if way == BACKWARD else sublayer)]


def _slower(one: Work, other: Work) -> Work:
    def slower(a: Segment, b: Segment) -> Segment:
        return a._replace(
            seconds=np.maximum(a.seconds, b.seconds),
            deferred=np.where(a.seconds < b.seconds, b.deferred, a.deferred),
            beside=np.where(a.seconds < b.seconds, b.beside, a.beside),
        )

    def merged(mine: Block, theirs: Block) -> Block:
        return [*map(slower, mine, theirs)]

    return Work(
        tuple(map(merged, one.forward, other.forward)),
        tuple(map(merged, one.backward, other.backward)),
        tuple(map(merged, one.paired_forward, other.paired_forward)),
        tuple(map(merged, one.paired_backward, other.paired_backward)),
        Blocks(*map(np.maximum, one.optimizer, other.optimizer)),
    )
