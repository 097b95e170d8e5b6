"""Writes a training step as ops: each stage's passes, all the traffic, and the optimizer."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from railsim._base.columns import Floats, Ints
from railsim.training.block_ops import TAGS, BlockOpTable
from railsim.training.calls import StepCalls
from railsim.training.dag import DagBuilder
from railsim.training.jobs import PlacedJob
from railsim.training.pipelines import PipelineOps, TrafficStalls
from railsim.training.weights import WeightTraffic
from railsim.workloads.ops import Ops, refuse_too_many_ops


@dataclass(frozen=True, eq=False)
class StepOps:
    """A step's ops, with what is needed to break a run of them down into the step's parts."""

    ops: Ops
    pipelines: list[PipelineOps]
    stalls: dict[str, list[TrafficStalls]]
    """The ops that wait for traffic outside the layers, by the kind of that traffic."""
    per_step_ops: range
    """The collectives of weights and gradients that run once, however many microbatches run."""
    barrier: int
    """The op at which all gradients are final. Only the optimizer's ops come after it."""


class StepWriter:
    """Writes a job's step, with the plan's number of microbatches or with another number."""

    def __init__(self, job: PlacedJob) -> None:
        self._job = job
        self._calls = StepCalls(job)
        self._tables: dict[PlacedJob, BlockOpTable] = {}

    def ops_per_microbatch(self, replicas: PlacedJob) -> int:
        return self._table(replicas).ops_per_microbatch(replicas)

    def write_whole(self) -> StepOps:
        return self.write({group: group.plan.microbatches for group in self._job.replica_groups})

    def write_shortened(self) -> tuple[StepOps, Floats]:
        """Writes the fewest microbatches that show all the traffic.

        One microbatch is enough, unless microbatches take different ways through the stages. The
        second result says how many times each op runs in the whole step.
        """
        plan = self._job.plan
        ways_differ = callable(plan.schedule) or plan.pipeline.stages_per_chunk > 1
        microbatches = plan.microbatches if ways_differ else 1
        step = self.write({self._job: microbatches})
        repeats = np.full(len(step.ops), plan.microbatches / microbatches)
        repeats[step.per_step_ops] = 1
        return step, repeats

    def write(self, microbatches: Mapping[PlacedJob, int]) -> StepOps:
        """Writes a step in which each of these groups of replicas runs this many microbatches."""
        size = sum(self.ops_per_microbatch(group) * count for group, count in microbatches.items())
        refuse_too_many_ops(size, "Use method='analytic', or fewer microbatches.")
        dag = DagBuilder()
        pipelines = [
            PipelineOps.added_to(dag, group, self._table(group), count)
            for group, count in microbatches.items()
        ]
        send_stalls = [pipeline.add_sends(dag, self._calls) for pipeline in pipelines]
        for stalls in send_stalls:
            dag.wait(stalls.stalled_ops, stalls.traffic_ops)
        weights = WeightTraffic(dag, self._job, self._calls, pipelines)
        weights.add_per_block_calls()
        first_per_step_op = dag.count
        weights.add_per_step_calls()
        per_step_ops = range(first_per_step_op, dag.count)
        barrier = self._add_optimizer(dag, pipelines, weights.reductions)
        ops = dag.build(self._job.model.name, self._calls.calls, TAGS)
        stalls_by_kind = {"pp": send_stalls, "dp": weights.stalls}
        return StepOps(ops, pipelines, stalls_by_kind, per_step_ops, barrier)

    def _add_optimizer(
        self, dag: DagBuilder, pipelines: list[PipelineOps], reductions: list[Ints]
    ) -> int:
        """Adds a barrier and then each stage's update, and returns the barrier.

        Gradient clipping needs the norm of all gradients, so no stage can update before the rest.
        """
        tag = TAGS.index("optimizer")
        [barrier] = dag.add(self._calls.compute(pipelines[0].replicas)[:1], tag, 0.0)
        for ops in reductions:
            dag.wait(barrier, ops)
        for pipeline in pipelines:
            replicas = pipeline.replicas
            is_last_on_stage = np.diff(pipeline.stage, append=-1) != 0
            dag.wait(barrier, pipeline.last_ops[is_last_on_stage])
            seconds = replicas.stages.total(replicas.healthy_work.optimizer)[:, 0]
            updates = dag.add(self._calls.compute(replicas), tag, seconds)
            dag.wait(updates, barrier)
        return int(barrier)

    def _table(self, replicas: PlacedJob) -> BlockOpTable:
        if replicas not in self._tables:
            self._tables[replicas] = BlockOpTable.of(replicas, self._calls)
        return self._tables[replicas]
