"""The table of algorithms. Each is a function from an operation and its ranks to a schedule."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from railsim.collectives.algorithms.all_to_all import direct, two_phase, without_nccl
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
from railsim.schedules.goals import PAIRWISE

_GATHERS = ("all_reduce", "all_gather", "reduce_scatter")
_ROOTED = ("broadcast", "reduce")


class Algorithm(NamedTuple):
    write: Callable[[Operation, RankGrid], Schedule | list[Schedule]]
    """Raises `DoesNotApplyError` where it cannot run on these ranks."""
    ops: tuple[str, ...]
    crosses_vendors: bool = False
    """If not, it belongs to a vendor's own library, and runs within one partition."""

    def schedules(self, operation: Operation, grid: RankGrid) -> list[Schedule]:
        """Most algorithms have one. Among several, the tuner takes the fastest for each size."""
        written = self.write(operation, grid)
        return written if isinstance(written, list) else [written]


# `auto` tries them in this order, and a later one must be faster to win.
ALGORITHMS = {
    "ring": Algorithm(ring, _GATHERS + _ROOTED),
    "tree": Algorithm(tree, ("all_reduce", *_ROOTED)),
    "hierarchical": Algorithm(hierarchical, _GATHERS + _ROOTED),
    "in_switch": Algorithm(in_switch, _GATHERS),
    "pat": Algorithm(pat, ("all_gather", "reduce_scatter")),
    "direct": Algorithm(direct, _GATHERS + PAIRWISE),
    "two_phase": Algorithm(two_phase, ("all_to_all",)),
    "spanning_trees": Algorithm(spanning_trees, _GATHERS + _ROOTED),
} | {
    name: Algorithm(
        partial(over_all_ranks if backend.carries_all else across_vendors, backend),
        _GATHERS + _ROOTED + PAIRWISE,
        crosses_vendors=True,
    )
    for name, backend in BACKENDS.items()
}
ALGORITHMS |= {name: Algorithm(partial(without_nccl, name), ("all_to_all",)) for name in KERNELS}


def algorithms_for(op: str) -> list[str]:
    """Those of a vendor's own library, and so not DeepEP's."""
    return [
        name
        for name, algorithm in ALGORITHMS.items()
        if op in algorithm.ops and not algorithm.crosses_vendors and name not in KERNELS
    ]
