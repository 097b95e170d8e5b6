"""The calls of a step: which GPUs of each stage compute, and which run each collective."""

from collections.abc import Hashable

import numpy as np

from railsim._base.columns import Ints, ints
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.deepep import algorithm_of
from railsim.collectives.rank_grid import RankGrid
from railsim.collectives.request import Call
from railsim.llm.groups import Group
from railsim.schedules.goals import SEND
from railsim.training.dag import NONE
from railsim.training.jobs import Job
from railsim.workloads.ops import COMPUTE


class StepCalls:
    """Makes each call once, and gives its place in `calls`. Methods give one for each stage.

    A call spans all the replicas that go at one pace, since they all wait for the slowest. So a
    step has as many ops on thirty thousand GPUs as on a few.
    """

    def __init__(self, job: Job) -> None:
        self.calls: list[Call] = []
        self._job = job
        self._numbers: dict[Hashable, Ints] = {}
        # Within a partition, the name of a backend that keeps to the border means "auto".
        self._algorithm = job.backend.name if job.cluster.border else "auto"
        self._exchanges = {}
        if job.plan.ep > 1:
            grid = RankGrid.of(job.cluster, job.rank_map.ranks("ep")[0, 0])
            self._exchanges = job.dispatch.operations(grid, job.model.top_k)

    def compute(self, replicas: Job) -> Ints:
        if (key := (replicas, COMPUTE.op)) not in self._numbers:
            self._add(key, [Call(COMPUTE, gpus[None]) for gpus in replicas.rank_map.by_stage])
        return self._numbers[key]

    def collective(self, replicas: Job, group: Group, op: str) -> Ints:
        """`NONE` where the group has one rank."""
        operation = self._exchanges.get(op, Operation(op))
        key = (replicas, group, operation.op, id(operation.shares))
        if key not in self._numbers:
            ranks = replicas.rank_map.ranks(group)
            if ranks.shape[2] == 1:
                return np.full(len(ranks), NONE)
            partitions = self._job.cluster.fabric.partition_of[ranks]
            is_own = not (np.ptp(partitions, axis=2).any() or self._job.backend.carries_all)
            is_chosen = group == "ep" and is_own
            algorithm = algorithm_of(op, self._dispatch()) if is_chosen else self._algorithm
            self._add(key, [Call(operation, groups, algorithm, lockstep=True) for groups in ranks])
        return self._numbers[key]

    def sends(self, replicas: Job, here: Ints, there: Ints) -> Ints:
        """For pairs of stages, the call in which each GPU of one sends to its like in the other."""
        gpus, pp = replicas.rank_map.by_stage, replicas.plan.pp
        pairs, which = np.unique(here * pp + there, return_inverse=True)
        for pair in pairs.tolist():
            if (key := (replicas, pair)) not in self._numbers:
                self._add(
                    key, [Call(Operation(SEND), gpus[[*divmod(pair, pp)]].T, self._algorithm)]
                )
        return ints([self._numbers[replicas, pair][0] for pair in pairs.tolist()])[which]

    def _dispatch(self) -> str:
        """NCCL's all-to-all is direct. `auto` also knows what to run where that has no route."""
        algorithm = self._job.dispatch.algorithm
        return "auto" if algorithm == "direct" and self._job.cluster.relay == "nccl" else algorithm

    def _add(self, key: Hashable, calls: list[Call]) -> None:
        self._numbers[key] = len(self.calls) + np.arange(len(calls))
        self.calls += calls
