"""A model and a plan, placed on a cluster. The simulation and the closed form both start here."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from railsim._base.choices import TrainingSoftware, TransportName
from railsim._base.columns import Floats, ints
from railsim.collectives.backends import BACKENDS, Backend
from railsim.fabric import Cluster
from railsim.llm.kernels import Kernels, kernels_of
from railsim.llm.memory import USABLE_SHARE, total_memory
from railsim.llm.model import Model
from railsim.llm.passes import StepWork, step_work
from railsim.llm.placement import PP
from railsim.llm.plan import Plan
from railsim.llm.plan_table import PlanTable, StageTable, exact_stages
from railsim.training.analytic.costs import TrafficCosts
from railsim.training.analytic.placed_costs import placed_costs
from railsim.training.analytic.step_time import analytic_parts
from railsim.training.experts import ExpertDispatch, ExpertOptions
from railsim.training.rank_map import RankMap


def kernels_by_partition(cluster: Cluster, software: TrainingSoftware) -> tuple[Kernels, ...]:
    return tuple(
        kernels_of(partition.domain.gpu, software, cluster.is_ideal)
        for partition in cluster.partitions
    )


@dataclass(frozen=True, eq=False)
class PlacedJob:
    """A model and a plan on particular GPUs. It may stand for only one group of the replicas."""

    cluster: Cluster
    model: Model
    rank_map: RankMap
    dispatch: ExpertDispatch
    kernels: tuple[Kernels, ...]
    """The kernel speeds of each partition of the cluster."""
    backend: Backend
    """The library that carries traffic between partitions."""

    @staticmethod
    def of(
        cluster: Cluster,
        model: Model,
        rank_map: RankMap,
        experts: ExpertOptions,
        transport: TransportName = "hetccl",
    ) -> "PlacedJob":
        # A cluster of one vendor has no links through its hosts, so it ignores the transport.
        backend = BACKENDS[transport if cluster.border else "hetccl"]
        dispatch = experts.dispatch(rank_map.plan)
        kernels = kernels_by_partition(cluster, rank_map.plan.software)
        return PlacedJob(cluster, model, rank_map, dispatch, kernels, backend)

    @property
    def plan(self) -> Plan:
        return self.rank_map.plan

    @cached_property
    def plans(self) -> PlanTable:
        """The plan as a table of one row, which is what the formulas take."""
        return PlanTable.of(
            self.model, self.plan, routing=self.dispatch.routing, is_ideal=self.cluster.is_ideal
        )

    @cached_property
    def stages(self) -> StageTable:
        return exact_stages(self.model, self.plan)

    @cached_property
    def _speeds(self) -> dict[Kernels, Floats]:
        """For each kind of GPU, its lowest speed on each stage, or infinity where it is absent."""
        speeds: dict[Kernels, Floats] = {}
        for partition, speed in self.rank_map.lowest_speeds(self.cluster).items():
            kernels = self.kernels[partition]
            speeds[kernels] = np.minimum(speed, speeds.get(kernels, np.inf))
        return speeds

    @cached_property
    def work(self) -> StepWork:
        """The work of each stage, at the speed of the stage's slowest GPU."""
        return step_work(self.plans, self._speeds)

    @cached_property
    def healthy_work(self) -> StepWork:
        """The work if no GPU were degraded. Workloads state this, and the simulator slows it."""
        speeds = {kernels: np.maximum(speed, 1.0) for kernels, speed in self._speeds.items()}
        return step_work(self.plans, speeds)

    @cached_property
    def capacity_by_stage(self) -> Floats:
        """The bytes of memory that each stage's smallest GPU has."""
        by_kind = [
            np.where(speed < np.inf, kernels.gpu.memory, np.inf)
            for kernels, speed in self._speeds.items()
        ]
        capacity: Floats = np.min(by_kind, axis=0)
        return capacity

    @cached_property
    def memory_by_stage(self) -> Floats:
        """The bytes of memory that a GPU of each stage needs."""
        return total_memory(self.plans, self.stages)

    @cached_property
    def missing_memory(self) -> float:
        """The most bytes that any GPU lacks. It is zero or less if the plan fits."""
        return float((self.memory_by_stage - USABLE_SHARE * self.capacity_by_stage).max())

    def with_plan_fields(self, **fields: Any) -> "PlacedJob":
        """Returns the job on the same GPUs, with some fields of its plan changed."""
        return replace(self, rank_map=replace(self.rank_map, plan=replace(self.plan, **fields)))

    @cached_property
    def replica_groups(self) -> list["PlacedJob"]:
        """A job for each group of replicas in lockstep. The slowest group ends the step."""
        groups = self.rank_map.replica_groups(self.cluster)
        if len(groups) == 1:
            return [self]
        plan = self.plan
        batches = ints(plan.batch_per_replica or [plan.global_batch // plan.dp] * plan.dp)
        jobs = []
        for replicas in groups:
            # The group's plan gives every replica the largest batch of any replica in the group.
            batch = batches[replicas].max() * plan.dp
            even_plan = replace(plan, global_batch=batch, batch_per_replica=None)
            rank_map = replace(self.rank_map, plan=even_plan, replica_group=replicas)
            jobs.append(replace(self, rank_map=rank_map))
        return jobs

    @cached_property
    def costs(self) -> TrafficCosts:
        """What each collective and send costs by the alpha-beta formulas."""
        return placed_costs(self.cluster, self.plans, self.rank_map, self.dispatch, self.backend)

    def parts_with(self, costs: TrafficCosts) -> dict[str, float]:
        """Returns the seconds of each part of the step in closed form, given these costs."""
        pp_inside = ints([self.rank_map.inside[PP]])
        parts = analytic_parts(self.plans, self.stages, self.work, costs, pp_inside)
        return {part: float(seconds[0]) for part, seconds in parts.items()}

    @cached_property
    def estimated_parts(self) -> dict[str, float]:
        """The parts of the step by formulas alone.

        They serve to rank plans on any network, but are an answer only where `formulas_hold`.
        """
        return self.parts_with(self.costs)

    @property
    def estimated_time(self) -> float:
        """The sum of `estimated_parts`. It exceeds `UNREACHABLE` if some traffic has no route."""
        return sum(self.estimated_parts.values())

    @property
    def slowest_estimated_time(self) -> float:
        """The estimated time of the slowest group of replicas."""
        return max(group.estimated_time for group in self.replica_groups)
