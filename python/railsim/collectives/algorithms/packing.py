"""Decides which spanning trees an operation needs, and has the Rust core pack them onto hops."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Bools, Floats, Ints, floats, ints
from railsim._base.errors import NoRouteError
from railsim._base.extension import core
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.hop_table import HopTable
from railsim.collectives.rank_grid import DoesNotApplyError

# The packer's work is the links of all hops times the trees. This much takes about a second.
_WORK = 6_000_000
_MIN_TREES = 32
_MAX_TREES = 512
# Fewer trees make a simpler schedule, so they are taken if their time is within this of the best.
_GOOD_ENOUGH = 1.003
# Multiples of the golden ratio, modulo 1, spread evenly.
_GOLDEN = (5**0.5 - 1) / 2
_NO_TREE = "No spanning tree joins these ranks along their rails. Use algorithm='auto'."


class NoSpanningTreeError(DoesNotApplyError, NoRouteError):
    """No tree joins the ranks. Another algorithm may not need the routes that are missing."""


class Depth(NamedTuple):
    """The most hops from a root to any rank, and the most of those hops that leave a domain."""

    hops: int
    across: int

    def is_within(self, limit: "Depth") -> bool:
        return self.hops <= limit.hops and self.across <= limit.across


class TreePackingProblem(NamedTuple):
    """The trees that the Rust packer is to grow, in order. It reads the fields by their names."""

    hops: HopTable
    root: Ints
    bytes: Floats
    """The data that each tree carries."""
    inward: Bools
    """Whether each tree's data flows toward its root, as in a reduction."""
    roots_move: bool
    """Whether the packer may choose other roots, as it may in an all-reduce."""


class Packing(NamedTuple):
    """The trees that the packer grew for a `Forest`."""

    parents: Ints
    """The parent of each rank, by [round, block, phase, rank]. A root is its own parent."""
    levels: Ints
    """The hops from each rank to the root, in the same layout."""
    depths: list[Depth]
    """The depth of the trees of each phase."""


@dataclass(frozen=True, eq=False)
class Forest:
    """The trees that an operation needs, in rounds that each carry an equal share of the data.

    In each round of a gather or a scatter, each rank's shard has a separate tree. Where that would
    make too many trees, a block of consecutive ranks shares one. The other operations have a single
    block. An all-reduce has two phases: a tree that sums, and then a tree that spreads the sum.
    """

    block_edges: Ints
    """The first rank of each block, followed by the number of ranks."""
    roots: Ints
    """The root of each tree, by [round, block]."""
    inward: list[bool]
    """For each phase, whether data flows toward the root and is summed."""

    @staticmethod
    def of(operation: Operation, hops: HopTable) -> "Forest":
        """Plans as many rounds as the packer can grow in about a second."""
        op = operation.op
        n_ranks = hops.ranks
        if not len(hops.links.values):
            raise NoSpanningTreeError(_NO_TREE)
        n_trees = int(np.clip(_WORK // len(hops.links.values), _MIN_TREES, _MAX_TREES))
        n_blocks = min(n_ranks, n_trees) if op in ("all_gather", "reduce_scatter") else 1
        edges = np.arange(n_blocks + 1) * n_ranks // n_blocks
        inward = [True, False] if op == "all_reduce" else [op in ("reduce", "reduce_scatter")]
        n_rounds = n_trees // (n_blocks * len(inward))
        if op == "all_reduce":
            # Any rank can collect the sum, so the roots are spread over all ranks.
            return Forest(edges, ints(np.arange(n_rounds)[:, None] * _GOLDEN % 1 * n_ranks), inward)
        middles = (edges[:-1] + edges[1:]) // 2
        roots = np.full((n_rounds, n_blocks), operation.root if operation.has_root else middles)
        return Forest(edges, roots, inward)

    @property
    def ranks(self) -> int:
        return int(self.block_edges[-1])

    @property
    def has_shared_trees(self) -> bool:
        """Whether ranks must hand their shards to the root of their block."""
        return 1 < len(self.block_edges) - 1 < self.ranks

    def least_depth(self, hops: HopTable) -> Depth:
        """Returns the depth that the trees would have if they all took shortest paths."""
        if (depth := core.least_tree_depth(self._problem(hops))) is None:
            raise NoSpanningTreeError(_NO_TREE)
        return Depth(*depth)

    def packed(self, hops: HopTable, limit: Depth | None = None) -> Packing:
        """Grows the trees, and keeps the fewest rounds that load the links about evenly."""
        if (trees := core.pack_trees(self._problem(hops), limit)) is None:
            raise NoSpanningTreeError(_NO_TREE)
        n_rounds, n_blocks = self.roots.shape
        busiest_after_round = trees["busiest"].reshape(n_rounds, -1)[:, -1]
        time_by_rounds = busiest_after_round / np.arange(1, n_rounds + 1)
        n_kept = np.flatnonzero(time_by_rounds <= time_by_rounds.min() * _GOOD_ENOUGH)[0] + 1

        def kept(by_tree: Ints) -> Ints:
            as_grown = np.reshape(by_tree, (n_rounds, n_blocks, len(self.inward), -1))
            return as_grown[:n_kept, np.argsort(self._growing_order)]

        depths = [Depth(*depth) for depth in kept(trees["depths"]).max(axis=(0, 1)).tolist()]
        return Packing(kept(trees["parents"]), kept(trees["levels"]), depths)

    @property
    def _growing_order(self) -> Ints:
        """The blocks in a scattered order, because the trees of nearby roots are alike."""
        return np.argsort(np.arange(self.roots.shape[1]) * _GOLDEN % 1)

    def _problem(self, hops: HopTable) -> TreePackingProblem:
        roots = self.roots[:, self._growing_order, None]
        n_shards = floats(np.diff(self.block_edges)[self._growing_order, None])
        root, size, inward = map(np.ravel, np.broadcast_arrays(roots, n_shards, self.inward))
        return TreePackingProblem(hops, root, size, inward, roots_move=len(self.inward) > 1)
