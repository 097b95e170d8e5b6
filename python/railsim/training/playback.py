"""Plays a step's workload, and works out from the run where the time went."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from railsim._base.columns import Floats, floats, sum_by_bin
from railsim.llm.pipeline import ACTIONS
from railsim.training.analytic.step_time import PARTS
from railsim.training.block_ops import TAGS
from railsim.training.dag import NONE
from railsim.training.jobs import PlacedJob
from railsim.training.pipelines import PipelineOps, TrafficStalls
from railsim.training.workload import StepOps, StepWriter
from railsim.workloads import Run, Simulator

LONG_STEP = 250_000
"""A step with more ops than this is extrapolated from two runs with fewer microbatches."""
_PART_OF_TAG = np.array([PARTS.index(tag if tag in PARTS else "compute") for tag in TAGS])


@dataclass(frozen=True, eq=False)
class PlayedStep:
    """A step's ops, with one run of them."""

    step: StepOps
    run: Run

    @cached_property
    def parts(self) -> dict[str, float]:
        """The seconds of each of `PARTS`, as the busiest stage spends them."""
        start, finish = self.run.start, self.run.finish
        pipeline = self._slowest_pipeline
        all_ops = pipeline.ops.values
        all_ends = self._ends(pipeline)
        stage = pipeline.stage[pipeline.ops.row_of_value]
        on_busiest_stage = stage == sum_by_bin(stage, all_ends - start[all_ops], 0).argmax()
        ops = all_ops[on_busiest_stage]
        partners = pipeline.partners[on_busiest_stage]
        ends = all_ends[on_busiest_stage]

        # An overlapped collective counts only for the time by which it outlasts its compute.
        part_of_op = _PART_OF_TAG[self.step.ops.tag]
        busy = sum_by_bin(part_of_op[ops], finish[ops] - start[ops], len(PARTS))
        busy += sum_by_bin(part_of_op[partners], ends - finish[ops], len(PARTS))
        parts = dict(zip(PARTS, busy.tolist(), strict=True))

        # The gap before each op counts first as any traffic that stalled the op, then as bubble.
        pipeline_start = start[all_ops].min()
        pipeline_end = all_ends.max()
        idle_from = np.append(pipeline_start, ends[:-1])
        for kind, stalls in self.step.stalls.items():
            stalled_until = np.clip(self._stall_ends(stalls)[ops], idle_from, start[ops])
            stalled_until[0] = pipeline_start
            parts[kind] += float((stalled_until - idle_from).sum())
            idle_from = stalled_until
        parts["bubble"] = float((start[ops] - idle_from).sum() + pipeline_end - ends[-1])

        # Before the pipeline starts and after it ends, only weights and gradients can be moving.
        parts["dp"] += float(pipeline_start + start[self.step.barrier] - pipeline_end)
        parts["optimizer"] = float((finish - start)[self.step.barrier :].max())
        return parts

    @cached_property
    def timeline(self) -> pl.DataFrame:
        """The times at which each stage starts and ends each pass."""
        pipeline = self._slowest_pipeline
        order = pipeline.order
        op_offsets_by_pass = pipeline.ops.offsets[pipeline.visits.offsets]
        return pl.DataFrame(
            {
                "stage": order.stage,
                "chunk": order.chunk,
                "microbatch": order.microbatch,
                "direction": pl.Series(ACTIONS).gather(order.action),
                "start": self.run.start[pipeline.ops.values[op_offsets_by_pass[:-1]]],
                "end": self._ends(pipeline)[op_offsets_by_pass[1:] - 1],
            }
        )

    @cached_property
    def _slowest_pipeline(self) -> PipelineOps:
        return max(self.step.pipelines, key=lambda pipeline: self._ends(pipeline).max())

    def _ends(self, pipeline: PipelineOps) -> Floats:
        """Returns when each op of a pipeline and its overlapped collective have both finished."""
        finish = np.append(self.run.finish, 0.0)  # A partner of `NONE` reads the appended zero.
        return floats(np.maximum(finish[pipeline.ops.values], finish[pipeline.partners]))

    def _stall_ends(self, stalls: list[TrafficStalls]) -> Floats:
        """Returns, for each op of the step, when the last of the traffic that stalls it ended."""
        ends = np.zeros(len(self.step.ops))
        for stalled_ops, traffic_ops in stalls:
            is_stall = (stalled_ops != NONE) & (traffic_ops != NONE)
            np.maximum.at(ends, stalled_ops[is_stall], self.run.finish[traffic_ops[is_stall]])
        return ends


@dataclass(frozen=True, eq=False)
class StepSimulation:
    """A step that was played whole, or a long step extrapolated linearly from two shorter runs."""

    played: PlayedStep
    """The whole step, or the longer of the two runs."""
    shorter: PlayedStep | None = None
    extrapolation: float = 0.0
    """The microbatches that `played` lacks, divided by those that it has beyond `shorter`."""

    @property
    def time(self) -> float:
        time = self.played.run.time
        if self.shorter is None:
            return time
        return time + self.extrapolation * (time - self.shorter.run.time)

    @property
    def parts(self) -> dict[str, float]:
        if self.shorter is None:
            return self.played.parts
        longer = np.array(list(self.played.parts.values()))
        shorter = np.array(list(self.shorter.parts.values()))
        # A wait that shrinks from the shorter run to the longer must not be extended below zero.
        parts = np.maximum(longer + self.extrapolation * (longer - shorter), 0)
        return dict(zip(PARTS, (parts * self.time / parts.sum()).tolist(), strict=True))


class _ShortRuns(NamedTuple):
    """The numbers of microbatches in the two runs from which a long step is extrapolated."""

    shorter: int
    longer: int


def simulate_step(job: PlacedJob, simulator: Simulator) -> StepSimulation:
    """Plays the job's step on its cluster."""
    writer = StepWriter(job)
    short_runs = {
        group: _short_runs(group, writer.ops_per_microbatch(group)) for group in job.replica_groups
    }

    def play(step: StepOps) -> PlayedStep:
        return PlayedStep(step, simulator.play(step.ops))

    def is_cheaper_whole(group: PlacedJob) -> bool:
        return group.plan.microbatches <= sum(short_runs[group])

    def simulate_alone(group: PlacedJob) -> StepSimulation:
        microbatches = group.plan.microbatches
        if is_cheaper_whole(group):
            return StepSimulation(play(writer.write({group: microbatches})))
        counts = short_runs[group]
        shorter = play(writer.write({group: counts.shorter}))
        longer = play(writer.write({group: counts.longer}))
        extrapolation = (microbatches - counts.longer) / (counts.longer - counts.shorter)
        return StepSimulation(longer, shorter, extrapolation)

    if all(map(is_cheaper_whole, job.replica_groups)):
        return StepSimulation(play(writer.write_whole()))
    return max(map(simulate_alone, job.replica_groups), key=lambda simulation: simulation.time)


def _short_runs(replicas: PlacedJob, ops_per_microbatch: int) -> _ShortRuns:
    """Chooses two runs that reach the steady state, and have about `LONG_STEP` ops together.

    Both have the same remainder after whole rounds of pp as the real step, so they end as it does.
    """
    pp = replicas.plan.pp
    remainder = replicas.plan.microbatches % pp
    rounds = max(LONG_STEP // (3 * ops_per_microbatch * pp), 2)
    return _ShortRuns(shorter=rounds * pp + remainder, longer=2 * rounds * pp + remainder)
