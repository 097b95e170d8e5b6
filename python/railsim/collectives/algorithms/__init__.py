"""The table of algorithms. Each is a function from an operation and its ranks to a schedule."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from railsim.collectives.algorithms.all_to_all import deepep_kernels, direct, two_phase
from railsim.collectives.algorithms.flat import over_all_ranks
from railsim.collectives.algorithms.hetccl import across_vendors
from railsim.collectives.algorithms.hierarchical import hierarchical
from railsim.collectives.algorithms.in_switch import in_switch
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.algorithms.pat import pat
from railsim.collectives.algorithms.ring import ring
from railsim.collectives.algorithms.spanning_trees import spanning_trees
from railsim.collectives.algorithms.tree import tree
from railsim.collectives.backends import BACKENDS
from railsim.collectives.deepep import KERNELS
from railsim.collectives.rank_grid import RankGrid
from railsim.schedules import Schedule
from railsim.schedules.goals import PAIRWISE_OPERATIONS

_UNROOTED = ("all_reduce", "all_gather", "reduce_scatter")
_ROOTED = ("broadcast", "reduce")


class Algorithm(NamedTuple):
    """A row of the table of algorithms."""

    write: Callable[[Operation, RankGrid], Schedule | list[Schedule]]
    """Writes the schedule, or raises `DoesNotApplyError` if it cannot run on these ranks."""
    ops: tuple[str, ...]
    crosses_vendors: bool = False
    """Whether it runs across partitions. A vendor's own library runs only within one."""

    def schedules(self, operation: Operation, grid: RankGrid) -> list[Schedule]:
        """Returns the algorithm's schedules. If there are several, the tuner takes the fastest."""
        written = self.write(operation, grid)
        return written if isinstance(written, list) else [written]


# Under "auto", a tie goes to the algorithm that comes first here.
ALGORITHMS = {
    "ring": Algorithm(ring, _UNROOTED + _ROOTED),
    "tree": Algorithm(tree, ("all_reduce", *_ROOTED)),
    "hierarchical": Algorithm(hierarchical, _UNROOTED + _ROOTED),
    "in_switch": Algorithm(in_switch, _UNROOTED),
    "pat": Algorithm(pat, ("all_gather", "reduce_scatter")),
    "direct": Algorithm(direct, _UNROOTED + PAIRWISE_OPERATIONS),
    "two_phase": Algorithm(two_phase, ("all_to_all",)),
    "spanning_trees": Algorithm(spanning_trees, _UNROOTED + _ROOTED),
} | {
    name: Algorithm(
        partial(over_all_ranks if backend.carries_all else across_vendors, backend),
        _UNROOTED + _ROOTED + PAIRWISE_OPERATIONS,
        crosses_vendors=True,
    )
    for name, backend in BACKENDS.items()
}
ALGORITHMS |= {name: Algorithm(partial(deepep_kernels, name), ("all_to_all",)) for name in KERNELS}


def algorithms_for(op: str) -> list[str]:
    """Returns the algorithms for an operation, except DeepEP's and those between vendors."""
    return [
        name
        for name, algorithm in ALGORITHMS.items()
        if op in algorithm.ops and not algorithm.crosses_vendors and name not in KERNELS
    ]
