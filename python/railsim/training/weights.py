"""The ops that move weights and gradients between data-parallel replicas."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, floats, ints, sum_by_bin
from railsim.llm.pipeline import WEIGHTS
from railsim.llm.plan_table import block_kinds, blocks_by_chunk
from railsim.llm.volumes import StepPhase, WeightCall, weight_calls
from railsim.training.analytic.step_time import count_buckets
from railsim.training.block_ops import TAGS
from railsim.training.calls import StepCalls
from railsim.training.dag import NONE, DagBuilder
from railsim.training.jobs import PlacedJob
from railsim.training.pipelines import PipelineOps, TrafficStalls


class _CallChains(NamedTuple):
    """The collectives of each visit or bucket. Both ops are `NONE` where nothing moves."""

    first_op: Ints
    last_op: Ints


@dataclass
class WeightTraffic:
    """Adds the collectives of weights and gradients to a step.

    Overlap needs no special ops. It follows from which ops wait for these collectives.
    """

    dag: DagBuilder
    job: PlacedJob
    calls: StepCalls
    pipelines: Sequence[PipelineOps]
    stalls: list[TrafficStalls] = field(default_factory=list)
    """The ops of the pipelines that wait for these collectives."""
    reductions: list[Ints] = field(default_factory=list)
    """The collectives that the optimizer must wait for."""
    _last_scatter_by_visit: Ints | None = None
    """Under ZeRO 2 and 3, the op that completes the reduce-scatter of each visit's gradients."""

    def add_per_block_calls(self) -> None:
        """Adds ZeRO 2's reduce-scatter after each block, and ZeRO 3's all-gather before it.

        Under overlap, there is memory for one more block. So a gather runs one block ahead of the
        compute, and a scatter runs one block behind.
        """
        plans = self.job.plans
        scatter_calls = [
            call for call in weight_calls(plans, "backward") if call.op != "all_gather"
        ]
        if not scatter_calls:
            return
        [pipeline] = self.pipelines
        first_ops, last_ops = pipeline.first_ops, pipeline.last_ops
        block_of_visit = pipeline.visits.values
        pass_of_visit = pipeline.visits.row_of_value
        blocks_in_memory = 2 if "dp" in self.job.plan.overlap else 1

        has_gradients = pipeline.order.computes_weights[pass_of_visit]
        scatters = self._add_chains(
            scatter_calls, pipeline.stage, lambda sizes: sizes[block_of_visit] * has_gradients
        )
        self.dag.wait(scatters.first_op, last_ops)
        self._stall(pipeline.shifted(first_ops, blocks_in_memory), scatters.last_op)
        self.reductions.append(scatters.last_op)
        self._last_scatter_by_visit = scatters.last_op

        if gather_calls := list(weight_calls(plans, "forward")):
            needs_weights = pipeline.order.action[pass_of_visit] != WEIGHTS
            gathers = self._add_chains(
                gather_calls, pipeline.stage, lambda sizes: sizes[block_of_visit] * needs_weights
            )
            self._stall(first_ops, gathers.last_op)
            # One communicator runs the gathers and the scatters, one call at a time. A block's
            # scatter is issued after the gather that prefetches the next block.
            for earlier_ops in (last_ops, scatters.last_op):
                self.dag.wait(gathers.first_op, pipeline.shifted(earlier_ops, -blocks_in_memory))
            latest_gather = pipeline.shifted(gathers.last_op, blocks_in_memory - 1)
            self.dag.wait(scatters.first_op, latest_gather)

    def add_per_step_calls(self) -> None:
        """Gathers each bucket of weights before its first use, and reduces it after its last."""
        for phase in ("start", "end"):
            if calls := list(weight_calls(self.job.plans, phase)):
                self._add_buckets(phase, calls)

    def _add_buckets(self, phase: StepPhase, calls: list[WeightCall]) -> None:
        # All pipelines have the same buckets, so the first pipeline gives their order and sizes.
        reference = self.pipelines[0]
        uses = [self._deciding_visits(pipeline, phase) for pipeline in self.pipelines]
        running_order = np.argsort(uses[0])
        uses = [visits[running_order] for visits in uses]
        reference_uses = uses[0]

        bucket_of_visit = self._bucket_of_visit(reference, phase)
        block_of_visit = reference.visits.values
        bucket_and_block = bucket_of_visit * (block_of_visit.max() + 1) + block_of_visit
        _, one_visit_each = np.unique(bucket_and_block, return_index=True)

        def bucket_sizes(block_sizes: Floats) -> Floats:
            sizes = block_sizes[block_of_visit[one_visit_each]]
            by_bucket = sum_by_bin(bucket_of_visit[one_visit_each], sizes, len(running_order))
            return by_bucket[running_order]

        chains = self._add_chains(calls, reference.stage[reference_uses], bucket_sizes)
        for pipeline, visits in zip(self.pipelines, uses, strict=True):
            if phase == "start":
                self._stall(pipeline.first_ops[visits], chains.last_op)
            else:
                self.dag.wait(chains.first_op, pipeline.last_ops[visits])
        if phase == "end":
            self.reductions.append(chains.last_op)
            if self._last_scatter_by_visit is not None:
                self.dag.wait(chains.first_op, self._last_scatter_by_visit[reference_uses])

    def _deciding_visits(self, pipeline: PipelineOps, phase: StepPhase) -> Ints:
        """Returns the first visit to each bucket for the phase "start", and otherwise the last."""
        bucket_of_visit = self._bucket_of_visit(pipeline, phase)
        visits = np.arange(len(bucket_of_visit))
        if phase == "end":
            visits = visits[::-1]
        _, first_found = np.unique(bucket_of_visit[visits], return_index=True)
        return visits[first_found]

    def _bucket_of_visit(self, pipeline: PipelineOps, phase: StepPhase) -> Ints:
        """Numbers the buckets. A stage has a single bucket, or at least one for each chunk."""
        job, plan = self.job, self.job.plan
        chunks = blocks_by_chunk(job.model, plan)
        counts = count_buckets(job.plans, job.stages, job.healthy_work, job.costs, phase)
        buckets_by_stage = ints(counts[:, 0])
        chunks_per_stage = plan.interleave * plan.pipeline.stages_per_chunk
        stage = pipeline.stage
        block = pipeline.visits.values
        chunk = chunks.row_of_value[block]
        place = chunks.place_in_row[block]
        buckets_in_chunk = np.maximum(buckets_by_stage // chunks_per_stage, 1)[stage]
        bucket_in_chunk = np.minimum(place * buckets_in_chunk // chunks.lengths[chunk], place)
        has_several = (buckets_by_stage > 1)[stage]
        key_on_stage = np.where(has_several, chunks.offsets[chunk] + bucket_in_chunk, 0)
        key = stage * len(chunks.values) + key_on_stage
        # The keys have gaps, which this closes.
        return ints(np.cumsum(np.bincount(key) > 0)[key] - 1)

    def _add_chains(
        self, calls: list[WeightCall], stage: Ints, entry_sizes: Callable[[Floats], Floats]
    ) -> _CallChains:
        """Adds every call for every entry, which is a visit or a bucket on the given `stage`.

        The calls of one stage run one after another. `entry_sizes` turns a call's bytes for each
        block of the model into its bytes for each entry.
        """
        kinds = block_kinds(self.job.model)
        sizes = np.column_stack(
            [entry_sizes(floats([np.max(size) for size in call.sizes])[kinds]) for call in calls]
        )
        call_indices = np.column_stack(
            [self.calls.collective(self.job, call.group, call.op)[stage] for call in calls]
        )
        ops = self.dag.add(np.where(sizes > 0, call_indices, NONE), TAGS.index("dp"), sizes)
        exists = ops != NONE
        sequence = ops[exists]
        op_stage = np.broadcast_to(stage[:, None], ops.shape)[exists]
        self.dag.wait(sequence[1:], np.where(op_stage[1:] == op_stage[:-1], sequence[:-1], NONE))
        first_op = ops[np.arange(len(ops)), exists.argmax(axis=1)]
        return _CallChains(first_op, last_op=ops.max(axis=1))

    def _stall(self, ops: Ints, collectives: Ints) -> None:
        self.dag.wait(ops, collectives)
        self.stalls.append(TrafficStalls(ops, collectives))
