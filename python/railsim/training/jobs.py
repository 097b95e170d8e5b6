"""A model and a plan, laid out on a cluster: all that both methods start from."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from railsim._base.columns import Floats, ints
from railsim.collectives.backends import BACKENDS, Backend
from railsim.fabric import Cluster
from railsim.llm.kernels import Kernels, kernels_of
from railsim.llm.memory import USABLE_SHARE, memory_held
from railsim.llm.model import Model
from railsim.llm.passes import Work, work_of
from railsim.llm.plan import Plan
from railsim.llm.plan_table import Plans, Stages, stages_of
from railsim.training.analytic.costs import Costs
from railsim.training.analytic.placed_costs import placed_costs
from railsim.training.analytic.step_time import analytic_parts
from railsim.training.experts import Dispatch, ExpertOptions
from railsim.training.rank_map import RankMap


def kernels_in(cluster: Cluster, software: str) -> tuple[Kernels, ...]:
    """The kernels of each partition's GPUs."""
    return tuple(
        kernels_of(one.domain.gpu, software, cluster.is_ideal) for one in cluster.partitions
    )


@dataclass(frozen=True, eq=False)
class Job:
    cluster: Cluster
    model: Model
    rank_map: RankMap
    dispatch: Dispatch
    kernels: tuple[Kernels, ...]
    """For each partition of the cluster."""
    backend: Backend
    """What carries its traffic between partitions."""

    @staticmethod
    def of(
        cluster: Cluster,
        model: Model,
        rank_map: RankMap,
        experts: ExpertOptions,
        backend: str = "hetccl",
    ) -> "Job":
        # A cluster of one vendor has no links through its hosts, and no use for a backend.
        carrier = BACKENDS[backend if cluster.border else "hetccl"]
        dispatch = experts.dispatch(rank_map.plan)
        kernels = kernels_in(cluster, rank_map.plan.software)
        return Job(cluster, model, rank_map, dispatch, kernels, carrier)

    @property
    def plan(self) -> Plan:
        return self.rank_map.plan

    @cached_property
    def plans(self) -> Plans:
        return Plans.of(
            self.model, self.plan, routing=self.dispatch.routing, is_ideal=self.cluster.is_ideal
        )

    @cached_property
    def stages(self) -> Stages:
        return stages_of(self.model, self.plan)

    @cached_property
    def speeds(self) -> dict[Kernels, Floats]:
        """For each kind of GPU in use, the slowest one on each stage; inf where there is none."""
        speeds: dict[Kernels, Floats] = {}
        for partition, speed in self.rank_map.speeds(self.cluster).items():
            kernels = self.kernels[partition]
            speeds[kernels] = np.minimum(speed, speeds.get(kernels, np.inf))
        return speeds

    @cached_property
    def work(self) -> Work:
        """The work of each stage, at the pace of its slowest GPU."""
        return work_of(self.plans, self.speeds)

    @cached_property
    def healthy_work(self) -> Work:
        """The same if no GPU were slowed, as a workload states it."""
        speeds = {kernels: np.maximum(speed, 1.0) for kernels, speed in self.speeds.items()}
        return work_of(self.plans, speeds)

    @cached_property
    def memory_by_stage(self) -> Floats:
        """The memory of each stage's smallest GPU."""
        each = [np.where(s < np.inf, k.gpu.memory, np.inf) for k, s in self.speeds.items()]
        memory: Floats = np.min(each, axis=0)
        return memory

    @cached_property
    def held_by_stage(self) -> Floats:
        return memory_held(self.plans, self.stages)

    @cached_property
    def missing_memory(self) -> float:
        """What the worst GPU lacks; below zero if all fit."""
        return float((self.held_by_stage - USABLE_SHARE * self.memory_by_stage).max())

    def replanned(self, **changes: Any) -> "Job":
        return replace(self, rank_map=replace(self.rank_map, plan=replace(self.plan, **changes)))

    @cached_property
    def replica_groups(self) -> list["Job"]:
        """A job for each run of replicas that go at one pace. The step ends with the slowest."""
        plan, groups = self.plan, self.rank_map.replica_groups(self.cluster)
        if len(groups) == 1:
            return [self]
        batches = ints(plan.batch_per_replica or [plan.global_batch // plan.dp] * plan.dp)
        # Each works as if all the replicas had the batch of its own fullest one.
        alike = [
            replace(plan, global_batch=batches[group].max() * plan.dp, batch_per_replica=None)
            for group in groups
        ]
        return [
            replace(self, rank_map=replace(self.rank_map, plan=own, replica_group=group))
            for own, group in zip(alike, groups, strict=True)
        ]

    @cached_property
    def costs(self) -> Costs:
        return placed_costs(self.cluster, self.plans, self.rank_map, self.dispatch, self.backend)

    def parts_at(self, costs: Costs) -> dict[str, float]:
        """The seconds of each part of the step in closed form, if its collectives cost so much."""
        pp_inside = ints(self.rank_map.inside[3:])
        parts = analytic_parts(self.plans, self.stages, self.work, costs, pp_inside)
        return {part: float(seconds[0]) for part, seconds in parts.items()}

    @cached_property
    def estimated_parts(self) -> dict[str, float]:
        """The parts by formulas alone. They rank plans on any network, and are no answer there."""
        return self.parts_at(self.costs)

    @property
    def estimated_time(self) -> float:
        """It is above `UNREACHABLE` where traffic has no route."""
        return sum(self.estimated_parts.values())
