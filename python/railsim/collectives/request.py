"""Checks the arguments that describe a collective, and holds them as a `Call` or a `Request`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, get_args

import numpy as np

from railsim._base.checks import indices, one_of, whole_number
from railsim._base.choices import AlgorithmName
from railsim._base.columns import Floats, Ints
from railsim._base.errors import InputError, NoRouteError
from railsim._base.units import parse_size
from railsim.collectives.algorithms.operation import Operation
from railsim.engine.bounds import lower_bound
from railsim.fabric import Cluster, check_cluster
from railsim.schedules import Schedule
from railsim.schedules.goals import OPERATIONS

ALGORITHM_NAMES: tuple[AlgorithmName, ...] = get_args(AlgorithmName)
_MAX_MATRIX_RANKS = 8192
_MAX_MATRIX_BYTES = 1e21


class Call(NamedTuple):
    """An operation and the groups of GPUs that run it. A call has no size."""

    operation: Operation
    groups: Ints
    """The GPU of each rank, by [group, rank]. Each group runs a copy of the operation."""
    algorithm: str | Schedule = "auto"
    lockstep: bool = False
    """Whether all the call's flows advance together, as when each rank waits for the slowest."""


@dataclass(frozen=True, eq=False)
class Request:
    """A checked request to time one collective of one size, alone on a cluster."""

    cluster: Cluster
    operation: Operation
    size: float
    gpus: Ints
    """The GPU of each rank."""

    @staticmethod
    def checked(
        cluster: Cluster, op: str, size: float | str, ranks: Iterable[int] | None, root: int
    ) -> "Request":
        gpus = check_ranks(check_cluster(cluster), ranks)
        op = one_of("op", op, OPERATIONS)
        size = parse_size("size", size)
        root = whole_number("root", root, least=0, most=len(gpus) - 1)
        return Request(cluster, Operation(op, root), size, gpus)

    @staticmethod
    def of_matrix(cluster: Cluster, matrix: object, ranks: Iterable[int] | None) -> "Request":
        """Checks the arguments of an uneven all-to-all."""
        gpus = check_ranks(check_cluster(cluster), ranks)
        operation, size = check_matrix(matrix, len(gpus))
        return Request(cluster, operation, size, gpus)

    @property
    def op(self) -> str:
        return self.operation.op

    @property
    def root(self) -> int:
        return self.operation.root

    @property
    def shares(self) -> Floats | None:
        return self.operation.shares

    @property
    def spans_partitions(self) -> bool:
        return len(self.cluster.partitions_of(self.gpus)) > 1

    def call(self, algorithm: str | Schedule = "auto") -> Call:
        return Call(self.operation, self.gpus[None], algorithm)

    def lower_bound(self) -> float:
        """Returns a time that no schedule can beat."""
        return lower_bound(self.cluster, self.op, self.gpus, self.root, self.shares).at(self.size)


def check_algorithm(algorithm: object, op: str, n_ranks: int) -> str | Schedule:
    """Checks for the name of an algorithm, or a schedule of this operation on `n_ranks` ranks."""
    if not isinstance(algorithm, Schedule):
        return one_of("algorithm", algorithm, ALGORITHM_NAMES)
    if algorithm.op != op:
        raise InputError(f"The schedule does {algorithm.op}, not {op}. Use op={algorithm.op!r}.")
    if algorithm.n_ranks != n_ranks:
        raise InputError(
            f"The schedule is for {algorithm.n_ranks} ranks, and there are {n_ranks}. "
            f"Name {algorithm.n_ranks} GPUs in ranks."
        )
    return algorithm


def check_ranks(cluster: Cluster, ranks: Iterable[int] | None) -> Ints:
    """Checks `ranks` and returns the GPU of each rank. None stands for all surviving GPUs."""
    alive = cluster.fabric.gpu_speed > 0
    gpus = np.flatnonzero(alive) if ranks is None else indices("ranks", ranks, cluster.n_gpus)
    check_groups(gpus[None])
    if (failed := gpus[~alive[gpus]]).size:
        raise NoRouteError(
            f"ranks holds GPU {failed[0]}, which is lost ({'; '.join(map(str, cluster.faults))}). "
            "Leave it out, or leave ranks unset to run on all surviving GPUs."
        )
    return gpus


def check_groups(groups: Ints, name: str = "ranks") -> None:
    """Refuses groups of ranks that are too small, or that name a GPU twice."""
    gpus = np.sort(groups, axis=None)
    if (repeated := gpus[1:][gpus[1:] == gpus[:-1]]).size:
        raise InputError(f"{name} repeats GPU {repeated[0]}. Name each GPU once.")
    if groups.shape[1] < 2:
        raise InputError(f"A collective needs two ranks or more, and ranks has {groups.shape[1]}.")


def check_matrix(matrix: object, ranks: int) -> tuple[Operation, float]:
    """Checks a matrix of the bytes that each rank sends to each other rank.

    Returns:
        The all-to-all, and its size, which is the largest sum of a row.
    """
    advice = f"Use {ranks} rows of {ranks} sizes in bytes, or name as many GPUs in ranks."
    if ranks > _MAX_MATRIX_RANKS:
        raise InputError(
            f"A matrix is for at most {_MAX_MATRIX_RANKS:,} ranks, and there are {ranks:,}. "
            "Name fewer GPUs in ranks."
        )
    try:
        sizes = np.asarray(matrix, np.float64)
    except (TypeError, ValueError, OverflowError, MemoryError):
        raise InputError(f"matrix is not a square table of numbers. {advice}") from None
    if sizes.shape != (ranks, ranks):
        raise InputError(f"matrix has the shape {sizes.shape}. {advice}")
    if not (sizes.min() >= 0 and sizes.max() <= _MAX_MATRIX_BYTES):
        src, dst = np.argwhere(~((sizes >= 0) & (sizes <= _MAX_MATRIX_BYTES)))[0]
        raise InputError(f"matrix[{src}][{dst}] is {sizes[src, dst]}. Use bytes, from 0 to 1e21.")
    size = float(sizes.sum(axis=1).max())
    shares = sizes / (size or 1.0)
    np.fill_diagonal(shares, 0.0)
    return Operation("all_to_all", shares=shares), size
