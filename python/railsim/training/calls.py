"""The calls of a step: which GPUs of each stage compute, and which run each collective."""

from collections.abc import Hashable

import numpy as np

from railsim._base.columns import Ints, ints
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.deepep import deepep_algorithm
from railsim.collectives.rank_grid import RankGrid
from railsim.collectives.request import Call
from railsim.llm.groups import ProcessGroup
from railsim.schedules.goals import SEND
from railsim.training.dag import NONE
from railsim.training.jobs import PlacedJob
from railsim.workloads.ops import COMPUTE


class StepCalls:
    """Creates each distinct call of a step once. Its methods return indices into `calls`.

    One call spans a whole group of replicas that advance in lockstep, since they all wait for the
    slowest. So a step has no more ops on thirty thousand GPUs than on a few. The argument
    `replicas` is one of the job's `replica_groups`, or the whole job.
    """

    def __init__(self, job: PlacedJob) -> None:
        self.calls: list[Call] = []
        self._job = job
        self._indices: dict[Hashable, Ints] = {}
        # For a group within one partition, a backend that only serves the border means "auto".
        self._algorithm = job.backend.name if job.cluster.border else "auto"
        self._all_to_alls: dict[str, Operation] = {}
        if job.plan.ep > 1:
            first_group = RankGrid.of(job.cluster, job.rank_map.ranks("ep")[0, 0])
            self._all_to_alls = job.dispatch.operations(first_group, job.model.top_k)

    def compute(self, replicas: PlacedJob) -> Ints:
        """Returns, for each stage, the call in which the stage's GPUs compute."""
        key = (replicas, COMPUTE.op)
        if key not in self._indices:
            self._add(key, [Call(COMPUTE, gpus[None]) for gpus in replicas.rank_map.by_stage])
        return self._indices[key]

    def collective(self, replicas: PlacedJob, group: ProcessGroup, op: str) -> Ints:
        """Returns each stage's call for a collective, or `NONE` if the group has a single rank."""
        operation = self._all_to_alls.get(op, Operation(op))
        key = (replicas, group, operation.op, id(operation.shares))
        if key not in self._indices:
            ranks = replicas.rank_map.ranks(group)
            stages, _, group_size = ranks.shape
            if group_size == 1:
                return np.full(stages, NONE)
            algorithm = self._algorithm
            if group == "ep" and not self._needs_backend(ranks):
                algorithm = deepep_algorithm(op, self._dispatch_algorithm())
            self._add(key, [Call(operation, groups, algorithm, lockstep=True) for groups in ranks])
        return self._indices[key]

    def sends(self, replicas: PlacedJob, from_stage: Ints, to_stage: Ints) -> Ints:
        """Returns a call for each pair of stages. Each GPU sends to the GPU at its position."""
        gpus = replicas.rank_map.by_stage
        pp = replicas.plan.pp
        distinct_pairs, pair_of_send = np.unique(from_stage * pp + to_stage, return_inverse=True)
        calls = []
        for pair in distinct_pairs.tolist():
            sender, receiver = divmod(pair, pp)
            key = (replicas, sender, receiver)
            if key not in self._indices:
                self._add(key, [Call(Operation(SEND), gpus[[sender, receiver]].T, self._algorithm)])
            calls.append(self._indices[key].item())
        return ints(calls)[pair_of_send]

    def _needs_backend(self, ranks: Ints) -> bool:
        """Whether the backend of a mixed cluster carries these groups' traffic."""
        spans_partitions = np.ptp(self._job.cluster.fabric.partition_of[ranks], axis=2).any()
        return bool(spans_partitions or self._job.backend.carries_all)

    def _dispatch_algorithm(self) -> str:
        """Names the dispatcher's algorithm.

        NCCL's all-to-all is direct. It runs as "auto", which has a fallback if there is no route.
        """
        algorithm = self._job.dispatch.algorithm
        return "auto" if algorithm == "direct" and self._job.cluster.relay == "nccl" else algorithm

    def _add(self, key: Hashable, calls: list[Call]) -> None:
        self._indices[key] = len(self.calls) + np.arange(len(calls))
        self.calls += calls
