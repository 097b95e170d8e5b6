"""Plays a step's workload, and reads from the run where its time went."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from railsim._base.columns import Floats, Ints, floats, sum_by_bin
from railsim.llm.pipeline import ACTIONS
from railsim.training.analytic.step_time import PARTS
from railsim.training.dag import NONE
from railsim.training.jobs import Job
from railsim.training.pipelines import TAGS, Pipeline
from railsim.training.workload import StepOps, StepWriter
from railsim.workloads import Run, Simulator

LONG_STEP = 250_000
"""A step of more ops is played twice with fewer microbatches, and its steady state extended."""
_PART_OF_TAG = np.array([PARTS.index(tag) if tag in PARTS else 0 for tag in TAGS])


@dataclass(frozen=True, eq=False)
class PlayedStep:
    """A run of a step's ops."""

    step: StepOps
    run: Run

    @cached_property
    def parts(self) -> dict[str, float]:
        """The seconds of each of `PARTS`, as the busiest stage spends them."""
        pipeline, start, finish = self._slowest, self.run.start, self.run.finish
        ops, partners, ends = pipeline.ops.values, pipeline.partners, self._ends(pipeline)
        stage = pipeline.stage[pipeline.ops.row_of_value]
        own = stage == sum_by_bin(stage, ends - start[ops], 0).argmax()
        ops, partners, own_ends = ops[own], partners[own], ends[own]
        part = _PART_OF_TAG[self.step.ops.tag]
        spent = sum_by_bin(part[ops], finish[ops] - start[ops], len(PARTS))
        spent += sum_by_bin(part[partners], own_ends - finish[ops], len(PARTS))
        parts = dict(zip(PARTS, spent.tolist(), strict=True))

        # Until the first stage starts, and once the last has ended, only weights can be moving.
        opening, closing = start[pipeline.ops.values].min(), ends.max()
        idle_from = np.append(opening, own_ends[:-1])
        for kind, holds in self.step.holds.items():
            until = np.clip(self._released(holds)[ops], idle_from, start[ops])
            until[0] = opening
            parts[kind] += float((until - idle_from).sum())
            idle_from = until
        parts["bubble"] = float((start[ops] - idle_from).sum() + closing - own_ends[-1])
        parts["dp"] += float(opening + start[self.step.barrier] - closing)
        parts["optimizer"] = float((finish - start)[self.step.barrier :].max())
        return parts

    @cached_property
    def timeline(self) -> pl.DataFrame:
        """When each stage starts and ends each pass."""
        pipeline = self._slowest
        order, edges = pipeline.order, pipeline.ops.offsets[pipeline.visits.offsets]
        return pl.DataFrame(
            {
                "stage": order.stage,
                "chunk": order.chunk,
                "microbatch": order.microbatch,
                "direction": pl.Series(ACTIONS).gather(order.action),
                "start": self.run.start[pipeline.ops.values[edges[:-1]]],
                "end": self._ends(pipeline)[edges[1:] - 1],
            }
        )

    @cached_property
    def _slowest(self) -> Pipeline:
        return max(self.step.pipelines, key=lambda pipeline: self._ends(pipeline).max())

    def _ends(self, pipeline: Pipeline) -> Floats:
        """When each op of a pipeline has finished, and any collective beside it too."""
        finish = np.append(self.run.finish, 0.0)
        return floats(np.maximum(finish[pipeline.ops.values], finish[pipeline.partners]))

    def _released(self, holds: list[tuple[Ints, Ints]]) -> Floats:
        """Per op: when the last of these calls that it waits for finished."""
        released = np.zeros(len(self.step.ops))
        for ops, calls in holds:
            real = (ops != NONE) & (calls != NONE)
            np.maximum.at(released, ops[real], self.run.finish[calls[real]])
        return released


@dataclass(frozen=True, eq=False)
class Simulation:
    """A step that was played whole, or a long one carried on in a line from two shorter ones."""

    played: PlayedStep
    shorter: PlayedStep | None = None
    ahead: float = 0.0
    """How far the step lies beyond `played`, in units of the distance from `shorter` to that."""

    @property
    def time(self) -> float:
        time = self.played.run.time
        return time + self.ahead * (time - self.shorter.run.time) if self.shorter else time

    @property
    def parts(self) -> dict[str, float]:
        if self.shorter is None:
            return self.played.parts
        long, short = (np.array([*one.parts.values()]) for one in (self.played, self.shorter))
        # A wait that shrinks from one run to the next cannot go on shrinking below nothing.
        parts = np.maximum(long + self.ahead * (long - short), 0)
        return dict(zip(PARTS, (parts * self.time / parts.sum()).tolist(), strict=True))


def simulate_step(job: Job, simulator: Simulator) -> Simulation:
    """Plays the job's step on its cluster."""
    writer = StepWriter(job)

    def played(step: StepOps) -> PlayedStep:
        return PlayedStep(step, simulator.play(step.ops))

    def extended(replicas: Job) -> Simulation:
        few, more = _shorter_counts(replicas, writer.ops_a_microbatch(replicas))
        if (count := replicas.plan.microbatches) <= few + more:
            return Simulation(played(writer.written({replicas: count})))
        short, long = (played(writer.written({replicas: n})) for n in (few, more))
        return Simulation(long, short, (count - more) / (more - few))

    sizes = {group: writer.ops_a_microbatch(group) for group in job.replica_groups}
    if all(group.plan.microbatches <= sum(_shorter_counts(group, n)) for group, n in sizes.items()):
        return Simulation(played(writer.whole()))
    return max(map(extended, job.replica_groups), key=lambda simulation: simulation.time)


def _shorter_counts(replicas: Job, ops_a_microbatch: int) -> tuple[int, int]:
    """Two counts of microbatches that reach the steady state, and end it as the whole step does."""
    pp, spare = replicas.plan.pp, replicas.plan.microbatches % replicas.plan.pp
    rounds = max(LONG_STEP // (3 * ops_a_microbatch * pp), 2)
    return rounds * pp + spare, 2 * rounds * pp + spare
