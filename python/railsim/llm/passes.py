"""What a GPU does in each block of a model: its compute, and the collectives in between.

The simulated step and the closed form both read these lists, so they describe the same work.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from railsim._base.columns import Bools
from railsim.llm.groups import ProcessGroup
from railsim.llm.host import HostTimes, with_host_waits
from railsim.llm.kernels import Kernels
from railsim.llm.operators import Operators, PassTimes, Sublayer
from railsim.llm.pipeline import BACKWARD, FORWARD
from railsim.llm.plan_table import Amount, PerBlock, PlanTable
from railsim.llm.segments import LayerPass, Segment, Segments, paired_with_another_microbatch
from railsim.llm.volumes import COMBINE, DISPATCH, layer_collective_size

BlockPasses = tuple[Segments, ...]
"""One pass through each kind of block, in the order of the fields of `PerBlock`."""
_NO_COMPUTE = Segment(0.0)


@dataclass(frozen=True, eq=False)
class StepWork:
    """The passes of one microbatch through each kind of block, and the optimizer's update."""

    forward: BlockPasses
    backward: BlockPasses
    paired_forward: BlockPasses
    """The forward pass when it overlaps with another microbatch's pass, to hide all-to-alls."""
    paired_backward: BlockPasses
    """The backward pass when it overlaps with another microbatch's pass."""
    optimizer: PerBlock
    """The seconds of the update, which runs once a step."""


def step_work(plans: PlanTable, speeds: Mapping[Kernels, Amount]) -> StepWork:
    """Lists the work of a step, with each segment as long as it takes on the slowest kind of GPU.

    `speeds` has the relative speed of each kind of GPU, or infinity on a stage without that kind.
    """
    work_by_gpu = [
        _WorkBuilder(plans, Operators.of(plans, kernels)).work(speed)
        for kernels, speed in speeds.items()
    ]
    return reduce(_slower_work, work_by_gpu)


@dataclass(frozen=True, eq=False)
class _WorkBuilder:
    """Lists the work for one kind of GPU. A `direction` is `FORWARD` or `BACKWARD`."""

    plans: PlanTable
    operators: Operators

    def work(self, speed: Amount) -> StepWork:
        kernels = self.operators.kernels
        calibrated_speed = 1.0 if kernels.is_ideal else kernels.gpu.kernel_speed
        slowdown = 1 / (speed * self.plans.common.efficiency * calibrated_speed)
        dense = {direction: self._dense_layer(direction) for direction in (FORWARD, BACKWARD)}
        moe = {direction: self._moe_layer(direction) for direction in (FORWARD, BACKWARD)}

        def passes(direction: int, *, is_paired: bool) -> BlockPasses:
            moe_pass = moe[direction]
            if is_paired and moe_pass.main:
                # No other microbatch overlaps with the recomputed part.
                paired = paired_with_another_microbatch(moe_pass.main, self._dispatcher_sm_share)
                moe_pass = moe_pass._replace(main=paired)
            blocks = self._all_blocks(dense[direction].segments, moe_pass.segments, direction)
            return tuple([segment.times(slowdown) for segment in block] for block in blocks)

        forward = paired_forward = passes(FORWARD, is_paired=False)
        backward = paired_backward = passes(BACKWARD, is_paired=False)
        if "ep" in self.plans.common.overlap:
            paired_forward = passes(FORWARD, is_paired=True)
            paired_backward = passes(BACKWARD, is_paired=True)
        optimizer = self.operators.optimizer().times(slowdown)
        return StepWork(forward, backward, paired_forward, paired_backward, optimizer)

    @property
    def _dispatcher_sm_share(self) -> float:
        """The share of the multiprocessors that the experts' traffic takes from compute."""
        kernels = self.operators.kernels
        if kernels.is_ideal:
            return 0.0
        return self.operators.dispatcher.multiprocessors / kernels.multiprocessors

    def _all_blocks(self, dense: Segments, moe: Segments, direction: int) -> list[Segments]:
        """Adds the embedding and the head. The head includes any multi-token prediction."""
        operators, model = self.operators, self.plans.model
        embedding = [_compute_segment(self._embedding, direction)]
        logits = _compute_segment(self._head, direction)
        head = [logits]
        if model.mtp_layers:
            projection = _compute_segment(operators.mtp_projection(), direction)
            layer = moe if model.last_layer_has_experts else dense
            head += [projection, *layer, logits] * model.mtp_layers
        # Under ZeRO 2 and 3, every pass copies parameters to and from the collectives' buffers.
        sharded = PerBlock.total(self.plans.parameters.values()).times(self.plans.zero >= 2)
        moved = operators.kernels.software.shard_bytes
        blocks = []
        for block, parameters in zip((dense, moe, embedding, head), sharded, strict=True):
            copying = operators.stream(parameters, moved, 2 * moved, launches=0)
            blocks.append([*block, _compute_segment(copying, direction)] if block else [])
        return blocks

    def _dense_layer(self, direction: int) -> LayerPass:
        if self.plans.model.moe_layers == self.plans.model.layers:
            return LayerPass([], [])
        return self._layer(self._dense_mlp_pass, self._host.launching(self._mlp), direction)

    def _moe_layer(self, direction: int) -> LayerPass:
        if not self.plans.model.experts:
            return LayerPass([], [])
        launching = self._host.launching([*self._routed_experts, *self._shared_experts])
        return self._layer(self._moe_mlp_pass, launching + self._host.dispatching(), direction)

    def _layer(
        self, mlp_pass: Callable[[int], Segments], mlp_on_host: Amount, direction: int
    ) -> LayerPass:
        """Lists a pass through attention and the given MLP, with its waits for the host."""
        if direction == FORWARD:
            layer = LayerPass([], self._attention_pass(FORWARD) + mlp_pass(FORWARD))
        else:
            main = mlp_pass(BACKWARD) + self._attention_pass(BACKWARD)
            layer = LayerPass(self._recomputation(mlp_pass), main)
        attention_on_host = self._host.launching([*self._attention, self._scores])
        return with_host_waits(layer, self._host.layer(attention_on_host, mlp_on_host, direction))

    def _recomputation(self, mlp_pass: Callable[[int], Segments]) -> Segments:
        """Lists the forward segments that any plan repeats. They are zero for the other plans."""
        sublayers: list[tuple[Callable[[int], Segments], Bools]] = [
            (self._attention_pass, self.plans.recomputes_layers),
            (mlp_pass, self.plans.recomputes_mlp),
        ]
        return [
            segment.times(is_recomputed)._replace(size=segment.size * is_recomputed)
            for sublayer_pass, is_recomputed in sublayers
            if is_recomputed.any()
            for segment in sublayer_pass(FORWARD)
        ]

    def _attention_pass(self, direction: int) -> Segments:
        return self._tensor_parallel(self._attention, self._scores_pass(direction), direction)

    def _dense_mlp_pass(self, direction: int) -> Segments:
        return self._tensor_parallel(self._mlp, [], direction)

    def _moe_mlp_pass(self, direction: int) -> Segments:
        first, middle, last = _parts_in_running_order(self._routed_experts, direction)
        segments = [
            self._with_collective(_NO_COMPUTE, "ep", DISPATCH),
            first,
            self._with_collective(_NO_COMPUTE, "etp", "all_gather"),
            middle,
            self._with_collective(_NO_COMPUTE, "etp", "reduce_scatter", brings_input=False),
            last,
            self._with_collective(_NO_COMPUTE, "ep", COMBINE, brings_input=False),
        ]
        if self.plans.model.shared_ffn:
            segments += self._tensor_parallel(self._shared_experts, [], direction)
        return segments

    def _scores_pass(self, direction: int) -> Segments:
        """Lists attention's scores, with the collectives of context parallelism.

        Each pass gathers the keys and values, and the backward pass scatters their gradients.
        """
        plans, scores = self.plans, self._scores
        if direction == FORWARD:
            return [self._with_collective(Segment(scores.forward), "cp", "all_gather")]
        # A layer that is recomputed whole has just gathered its keys and computed its scores.
        keeps_layer = ~plans.recomputes_layers
        half = Segment(scores.recomputed(plans.recomputes_scores & keeps_layer).backward / 2)
        return [
            self._with_collective(half, "cp", "all_gather", where=keeps_layer),
            self._with_collective(half, "cp", "reduce_scatter", brings_input=False),
        ]

    def _tensor_parallel(self, sublayer: Sublayer, scores: Segments, direction: int) -> Segments:
        """Lists a sublayer, with any attention `scores` and the collectives of tensor parallelism.

        Under sequence parallelism, the sublayer all-gathers its input and reduce-scatters its
        output. Otherwise it all-reduces its output.
        """
        plans = self.plans
        first, middle, last = _parts_in_running_order(sublayer, direction)
        if not plans.common.sequence_parallel:
            reduced = self._with_collective(last, "tp", "all_reduce", brings_input=False)
            return [first, middle, *scores, reduced]
        segments = [self._with_collective(first, "tp", "all_gather"), middle, *scores]
        if direction == BACKWARD and plans.regathers:
            # The weights' gradients need the sublayer's input, which is gathered again while the
            # input's gradient is computed.
            input_gradient = Segment(last.seconds - last.weight_gradients)
            segments.append(self._with_collective(input_gradient, "tp", "all_gather"))
            last = last._replace(seconds=last.weight_gradients)
        return [*segments, self._with_collective(last, "tp", "reduce_scatter", brings_input=False)]

    def _with_collective(
        self,
        compute: Segment,
        group: ProcessGroup,
        op: str,
        brings_input: bool = True,
        where: Amount = True,
    ) -> Segment:
        """Attaches a collective to a segment of compute, for the plans that `where` selects.

        Under overlap, both are cut into one piece for each rank. Nothing moves while the last piece
        to arrive, or the first to leave, is computed. The other pieces share the GPU with the
        collective's kernels, and take longer for it.
        """
        operators = self.operators
        ranks = self.plans.ranks(group)
        if not np.any(ranks > 1):
            return compute
        size = layer_collective_size(self.plans, group, op) * (ranks > 1) * where
        segment = compute._replace(group=group, op=op, size=size, brings_input=brings_input)
        if group == "ep" or group not in self.plans.common.overlap:
            return segment
        sent = size * (1 - 1 / ranks)
        overlap_bytes = operators.kernels.software.overlap_bytes
        interference = operators.stream(sent, overlap_bytes, 0, launches=0).forward
        seconds = compute.seconds + interference
        overlapped_share = 1 - compute.seconds / ranks / np.maximum(seconds, 1e-300)
        return segment._replace(seconds=seconds, overlapped_share=overlapped_share)

    @property
    def _host(self) -> HostTimes:
        return HostTimes(self.operators)

    @cached_property
    def _attention(self) -> Sublayer:
        return self.operators.attention()

    @cached_property
    def _scores(self) -> PassTimes:
        return self.operators.scores()

    @cached_property
    def _mlp(self) -> Sublayer:
        return self.operators.mlp(self.plans.model.ffn, self.plans.tokens, self.plans.tp)

    @cached_property
    def _shared_experts(self) -> Sublayer:
        return self.operators.mlp(self.plans.model.shared_ffn, self.plans.tokens, self.plans.tp)

    @cached_property
    def _routed_experts(self) -> Sublayer:
        return self.operators.routed_experts()

    @cached_property
    def _embedding(self) -> PassTimes:
        return self.operators.embedding()

    @cached_property
    def _head(self) -> PassTimes:
        return self.operators.head()


def _compute_segment(times: PassTimes, direction: int) -> Segment:
    if direction == BACKWARD:
        return Segment(times.backward, times.weight_gradients)
    return Segment(times.forward)


def _parts_in_running_order(sublayer: Sublayer, direction: int) -> Segments:
    parts = reversed(sublayer) if direction == BACKWARD else sublayer
    return [_compute_segment(part, direction) for part in parts]


def _slower_work(first: StepWork, second: StepWork) -> StepWork:
    """Merges the work of two kinds of GPU, taking each segment from the slower kind."""

    def slower_passes(passes: BlockPasses, others: BlockPasses) -> BlockPasses:
        return tuple(list(map(_slower_segment, *pair)) for pair in zip(passes, others, strict=True))

    return StepWork(
        slower_passes(first.forward, second.forward),
        slower_passes(first.backward, second.backward),
        slower_passes(first.paired_forward, second.paired_forward),
        slower_passes(first.paired_backward, second.paired_backward),
        PerBlock(*map(np.maximum, first.optimizer, second.optimizer)),
    )


def _slower_segment(segment: Segment, other: Segment) -> Segment:
    other_wins = segment.seconds < other.seconds
    return segment._replace(
        seconds=np.maximum(segment.seconds, other.seconds),
        weight_gradients=np.where(other_wins, other.weight_gradients, segment.weight_gradients),
        overlapped_share=np.where(other_wins, other.overlapped_share, segment.overlapped_share),
    )
