"""Which GPU holds each position of a plan, and which GPUs form each process group."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from railsim._base.checks import indices
from railsim._base.columns import Floats, Ints, ints
from railsim._base.errors import InputError
from railsim.fabric import Cluster
from railsim.llm.groups import Degrees, ProcessGroup, traffic_kind
from railsim.llm.placement import CP, DP, TP, PlanPlacement
from railsim.llm.plan import Plan

# If the replicas would form more groups than this, their GPUs are in no useful order, and they are
# treated as one group.
_MAX_REPLICA_GROUPS = 64
# The axes of the result of `RankMap.groups`, after the one for the stage.
_WHICH_GROUP, _WHICH_DOMAIN, _PLACE_IN_DOMAIN = range(3)


class _FactorAxis(NamedTuple):
    """One factor of a stage's degrees, as an axis of the stage's array of GPUs."""

    length: int
    merged_into: int
    """The axis of the result of `RankMap.groups` that this axis becomes a part of."""


@dataclass(frozen=True, eq=False)
class IntactDomains:
    """The GPUs of the domains that have lost no GPU."""

    gpus: Ints
    size: int
    """The domain size that plans are placed by. It divides the size of every real domain."""

    @staticmethod
    def of(cluster: Cluster) -> "IntactDomains":
        fabric = cluster.fabric
        damaged = fabric.domain_of[fabric.gpu_speed == 0]
        size = int(np.gcd.reduce(fabric.gpus_by_domain.lengths))
        return IntactDomains(np.flatnonzero(~np.isin(fabric.domain_of, damaged)), size)

    @property
    def count(self) -> int:
        return len(self.gpus) // self.size


@dataclass(frozen=True, eq=False)
class RankMap:
    """A plan with a GPU for each of its positions."""

    plan: Plan
    gpus: Ints
    """The GPU at each position [pp, dp, cp, tp]."""
    inside: tuple[int, ...]
    """The degrees of tp, cp, dp and pp inside a domain."""
    replica_group: Ints | None = None
    """The replicas to model, or None for all. They still exchange gradients with the others."""

    @property
    def replicas(self) -> Ints:
        return np.arange(self.plan.dp) if self.replica_group is None else self.replica_group

    @property
    def by_stage(self) -> Ints:
        """The GPUs of `replicas`, with a row for each stage."""
        gpus = self.gpus if self.replica_group is None else self.gpus[:, self.replica_group]
        return gpus.reshape(self.plan.pp, -1)

    def groups(self, group: ProcessGroup) -> Ints:
        """Returns the GPUs by [stage, group, domain of the group, place in that domain].

        Each stage is reshaped to have an axis for every factor of its degrees. The group's own
        factors then move to the end, and all other factors together select the group.
        """
        pp = self.plan.pp
        axes = self._factor_axes(group)
        split = self.gpus.reshape(pp, *(axis.length for axis in axes))
        new_order = sorted(range(len(axes)), key=lambda number: axes[number].merged_into)
        merged_shape = [
            math.prod(axis.length for axis in axes if axis.merged_into == merged)
            for merged in (_WHICH_GROUP, _WHICH_DOMAIN, _PLACE_IN_DOMAIN)
        ]
        grid = split.transpose(0, *(number + 1 for number in new_order)).reshape(pp, *merged_shape)
        if self.replica_group is None or traffic_kind(group) == "dp":
            return grid
        first_rank_by_group = grid[0, :, 0, 0]
        return grid[:, np.isin(first_rank_by_group, self.by_stage[0])]

    def _factor_axes(self, group: ProcessGroup) -> list[_FactorAxis]:
        """Lists the factors of a stage, from the slowest-changing to the fastest-changing."""
        carving = Degrees.of(self.plan).carving(group, self.inside)
        outermost_first = [carving.remainder, carving.group, *reversed(carving.earlier)]
        axes = []
        for dimension in (DP, CP, TP):
            for factors in outermost_first:
                merged_into = _WHICH_DOMAIN if factors is carving.group else _WHICH_GROUP
                axes.append(_FactorAxis(int(factors.across[dimension]), merged_into))
            for factors in outermost_first:
                merged_into = _PLACE_IN_DOMAIN if factors is carving.group else _WHICH_GROUP
                axes.append(_FactorAxis(int(factors.inside[dimension]), merged_into))
        return [axis for axis in axes if axis.length > 1]

    def ranks(self, group: ProcessGroup) -> Ints:
        """Returns the GPUs by [stage, group, rank]."""
        groups = self.groups(group)
        return groups.reshape(*groups.shape[:2], -1)

    def replica_groups(self, cluster: Cluster) -> list[Ints]:
        """Splits the replicas into runs of neighbours whose GPUs lie in the same partitions.

        On a mixed cluster, such groups can advance at different speeds. But all replicas form one
        group if they wait for each other in every layer. That happens under ZeRO 2 and 3, and if
        the experts' collectives span several of the runs.
        """
        plan = self.plan
        partition_of = cluster.fabric.partition_of
        if len(cluster.partitions) == 1 or plan.zero >= 2:
            return [self.replicas]
        partitions_by_replica = partition_of[self.gpus].swapaxes(0, 1).reshape(plan.dp, -1)
        starts_a_run = (partitions_by_replica[1:] != partitions_by_replica[:-1]).any(axis=1)
        run_of_replica = np.append(0, np.cumsum(starts_a_run))
        runs = run_of_replica[-1] + 1
        run_of_gpu = np.zeros_like(partition_of)
        run_of_gpu[self.gpus] = run_of_replica[:, None, None]

        def spans_runs(group: ProcessGroup) -> bool:
            return bool(np.ptp(run_of_gpu[self.ranks(group)], axis=2).any())

        if runs > _MAX_REPLICA_GROUPS or spans_runs("ep") or spans_runs("etp"):
            return [self.replicas]
        return [np.flatnonzero(run_of_replica == run) for run in range(runs)]

    def lowest_speeds(self, cluster: Cluster) -> dict[int, Floats]:
        """Returns, for each partition in use, the speed of its slowest GPU on each stage.

        The speed is infinite on a stage where the partition has no GPU.
        """
        gpus = self.by_stage
        partition_of_gpu = cluster.fabric.partition_of[gpus]
        speed = cluster.fabric.gpu_speed[gpus]
        speeds = {}
        for partition in np.flatnonzero(np.bincount(partition_of_gpu.ravel())).tolist():
            in_partition = np.where(partition_of_gpu == partition, speed, np.inf)
            speeds[partition] = in_partition.min(axis=1, keepdims=True)
        return speeds


def map_ranks(cluster: Cluster, plan: Plan, gpus: object = None) -> RankMap:
    """Places a plan on the user's `gpus`, or else on the first domains that have lost no GPU."""
    intact = IntactDomains.of(cluster)
    placement = PlanPlacement.parse(plan.placement)
    if gpus is not None:
        inside = placement.degrees_inside(plan.degrees, intact.size, cluster.n_gpus // intact.size)
        return RankMap(plan, _checked_gpus(cluster, plan, gpus), inside)
    if len(intact.gpus) < plan.n_gpus:
        raise InputError(
            f"The plan needs {plan.n_gpus} GPUs, and the faults leave {len(intact.gpus)} in whole "
            "domains. Use a smaller dp, add spare domains, or name the GPUs with gpus=."
        )
    inside = placement.degrees_inside(plan.degrees, intact.size, intact.count)
    positions = placement.gpu_numbers(plan.degrees, inside, intact.size)
    return RankMap(plan, intact.gpus[positions], inside)


def _checked_gpus(cluster: Cluster, plan: Plan, value: object) -> Ints:
    flat = value.ravel() if isinstance(value, np.ndarray) else value
    gpus = indices("gpus", flat, cluster.n_gpus)
    if len(gpus) != plan.n_gpus:
        raise InputError(
            f"gpus names {len(gpus)} GPUs. Name one for each of the plan's {plan.n_gpus} positions."
        )
    if (repeated := np.flatnonzero(np.bincount(gpus) > 1)).size:
        raise InputError(
            f"gpus names GPU {repeated[0]} twice. Use a different GPU for each position."
        )
    if (failed := gpus[cluster.fabric.gpu_speed[gpus] == 0]).size:
        raise InputError(f"gpus names GPU {failed[0]}, which has failed. Use a spare instead.")
    return ints(gpus.reshape(plan.pp, plan.dp, plan.cp, plan.tp))
