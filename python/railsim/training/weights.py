"""The ops that move weights and gradients between data-parallel replicas."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from railsim._base.columns import Floats, Ints, floats, ints, sum_by_bin
from railsim.llm.pipeline import WEIGHTS
from railsim.llm.plan_table import block_kinds, blocks_by_chunk
from railsim.llm.volumes import WeightCall, When, weight_calls
from railsim.training.analytic.step_time import count_buckets
from railsim.training.calls import StepCalls
from railsim.training.dag import NONE, Dag
from railsim.training.jobs import Job
from railsim.training.pipelines import TAGS, Pipeline


@dataclass
class WeightTraffic:
    """Adds the calls to a step. Overlap is only a matter of which op waits for which."""

    dag: Dag
    job: Job
    calls: StepCalls
    pipelines: Sequence[Pipeline]
    holds: list[tuple[Ints, Ints]] = field(default_factory=list)
    """Ops of the pipelines, and the calls that they wait for."""
    reductions: list[Ints] = field(default_factory=list)
    """The calls that the optimizer waits for."""
    _scattered: Ints | None = None
    """For each visit, the call that ends the scatter of its gradients."""

    def add_block_by_block(self) -> None:
        """ZeRO 2 scatters each block's gradients at once, and ZeRO 3 also gathers its weights.

        Under overlap the calls run one block ahead or behind, as there is room for one more.
        """
        made = [one for one in weight_calls(self.job.plans, "backward") if one.op != "all_gather"]
        if not made:
            return
        [pipeline], overlaps = self.pipelines, "dp" in self.job.plan.overlap
        heads, done, slack = pipeline.heads, pipeline.tails, 1 + overlaps
        order, (blocks, passes) = (
            pipeline.order,
            (pipeline.visits.values, pipeline.visits.row_of_value),
        )
        completes = order.completes[passes]
        scatters, scattered = self._in_turn(
            made, pipeline.stage, lambda size: size[blocks] * completes
        )
        self.dag.wait(scatters, done)
        self._hold(pipeline.of_visit_on_stage(heads, slack), scattered)
        self.reductions.append(scattered)
        self._scattered = scattered
        if made := [*weight_calls(self.job.plans, "forward")]:
            needs = order.action[passes] != WEIGHTS
            gathers, gathered = self._in_turn(
                made, pipeline.stage, lambda size: size[blocks] * needs
            )
            self._hold(heads, gathered)
            # One communicator runs both, a call at a time, and a prefetch is issued first.
            for earlier in (done, scattered):
                self.dag.wait(gathers, pipeline.of_visit_on_stage(earlier, -slack))
            self.dag.wait(scatters, pipeline.of_visit_on_stage(gathered, slack - 1))

    def add_once_a_step(self) -> None:
        """Buckets of weights come before their first use, and gradients go after their last."""
        for when in ("start", "end"):
            if made := [*weight_calls(self.job.plans, when)]:
                self._add_buckets(when, made)

    def _add_buckets(self, when: When, made: list[WeightCall]) -> None:
        first_pipeline, uses = self.pipelines[0], []
        for pipeline in self.pipelines:
            bucket = self._buckets(pipeline, when)
            visits = np.arange(len(bucket))[:: 1 if when == "start" else -1]
            uses.append(visits[np.unique(bucket[visits], return_index=True)[1]])
        order, bucket = np.argsort(uses[0]), self._buckets(first_pipeline, when)
        blocks = first_pipeline.visits.values
        once = np.unique(bucket * (blocks.max() + 1) + blocks, return_index=True)[1]
        first, last = self._in_turn(
            made,
            first_pipeline.stage[uses[0][order]],
            lambda size: sum_by_bin(bucket[once], size[blocks[once]], len(order))[order],
        )
        for pipeline, use in zip(self.pipelines, uses, strict=True):
            if when == "start":
                self._hold(pipeline.heads[use[order]], last)
            else:
                self.dag.wait(first, pipeline.tails[use[order]])
        if when == "end":
            self.reductions.append(last)
            if self._scattered is not None:
                self.dag.wait(first, self._scattered[uses[0][order]])

    def _buckets(self, pipeline: Pipeline, when: When) -> Ints:
        """The bucket of each visit. A stage has just one, or some for each of its chunks."""
        job, chunks = self.job, blocks_by_chunk(self.job.model, self.job.plan)
        counts = ints(count_buckets(job.plans, job.stages, job.healthy_work, job.costs, when)[:, 0])
        stage, block = pipeline.stage, pipeline.visits.values
        chunk, place = chunks.row_of_value[block], chunks.place_in_row[block]
        in_chunk = np.maximum(counts // (job.plan.interleave * job.plan.pipeline.copies), 1)[stage]
        own = chunks.offsets[chunk] + np.minimum(place * in_chunk // chunks.lengths[chunk], place)
        key = stage * len(chunks.values) + own * (counts > 1)[stage]
        return ints(np.cumsum(np.bincount(key) > 0)[key] - 1)

    def _in_turn(
        self, made: list[WeightCall], stage: Ints, by_entry: Callable[[Floats], Floats]
    ) -> tuple[Ints, Ints]:
        """Adds each call for each entry. Those of a stage run one after another.

        `by_entry` turns a call's bytes for each block of the model into those for each entry. This
        gives each entry's first and last op, which are `NONE` where it moves nothing.
        """
        kinds = block_kinds(self.job.model)
        sizes = np.column_stack(
            [by_entry(floats([*map(np.max, one.sizes)])[kinds]) for one in made]
        )
        calls = np.column_stack(
            [self.calls.collective(self.job, one.group, one.op)[stage] for one in made]
        )
        ops = self.dag.add(np.where(sizes > 0, calls, NONE), TAGS.index("dp"), sizes)
        real = ops != NONE
        in_turn, own = ops[real], np.broadcast_to(stage[:, None], ops.shape)[real]
        self.dag.wait(in_turn[1:], np.where(own[1:] == own[:-1], in_turn[:-1], NONE))
        return ops[np.arange(len(ops)), real.argmax(axis=1)], ops.max(axis=1)

    def _hold(self, ops: Ints, calls: Ints) -> None:
        self.dag.wait(ops, calls)
        self.holds.append((ops, calls))
