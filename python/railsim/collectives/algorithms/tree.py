"""NCCL's double binary trees between the domains."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Ints, ints
from railsim.collectives.algorithms import levels
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.rank_grid import RankGrid
from railsim.schedules import Schedule
from railsim.schedules.sends import Sends, regions
from railsim.schedules.stages import LockstepStage, PipelinedStage
from railsim.schedules.traffic import Flows, Steps, lockstep_flow


def tree(operation: Operation, grid: RankGrid) -> Schedule:
    """Sends data down trees and sums up them, in a logarithmic number of steps."""
    # Within a single domain, each rank is a node of the trees.
    nodes = grid if grid.spans_domains else grid.with_a_domain_per_rank()
    if operation.has_root:
        spread = levels.broadcast(nodes, operation.root, DoubleBinaryTrees)
    else:
        spread = [DoubleBinaryTrees(nodes, 0), *levels.gather_inside(nodes)]
    stages = operation.from_spread(spread)
    return operation.schedule("tree", grid.n_ranks, [PipelinedStage(tuple(stages))])


class _TreeEdges(NamedTuple):
    parents: Ints
    """The rank at the upper end of each edge, by [channel, tree, edge]."""
    children: Ints
    level: Ints
    """The depth of each edge, counted from 0. It is the same in all trees."""


@dataclass(frozen=True, eq=False)
class DoubleBinaryTrees(LockstepStage):
    """A broadcast in which each channel sends half of its data down each of two binary trees.

    The leaves of one tree are the inner nodes of the other, so all domains send about equally.
    """

    grid: RankGrid
    root_domain: int
    reduces: bool = False

    @property
    def n_sends(self) -> int:
        return 2 * self.grid.channel_places.size

    def mirrored(self) -> "DoubleBinaryTrees":
        return replace(self, reduces=True)

    def pattern(self) -> Flows:
        parents, children, level = self._edges()
        src, dst = (children, parents) if self.reduces else (parents, children)
        share = np.broadcast_to(np.diff(self.grid.channel_edges)[:, None, None] / 2, src.shape)
        depth = int(level.max(initial=-1)) + 1
        steps = Steps(0, depth) if self.grid.spans_domains else Steps(depth, 0)
        # If hops are sorted by edge, the router reads each domain once, not once for each channel.
        return lockstep_flow(src.T.ravel(), dst.T.ravel(), share.T.ravel(), steps)

    def to_sends(self) -> Sends:
        parents, children, level = self._edges()
        u = self.grid.channel_edges[:, None]
        halves = []
        for half in (0, 1):
            region = regions(u[:-1], u[1:], np.full(len(level), half / 2), (half + 1) / 2)
            halves.append(Sends.of(parents[:, half], children[:, half], region, step=level))
        sends = Sends.in_sequence(halves)
        return sends.mirrored() if self.reduces else sends

    def _edges(self) -> _TreeEdges:
        owners = np.roll(self.grid.channel_owners, -self.root_domain, axis=1)
        parent, level = _binary_tree(len(self.grid.by_domain) - 1)
        node = np.arange(1, len(self.grid.by_domain))
        # The second tree shifts the domains by one node, which swaps leaves and inner nodes.
        domain_at = np.array([np.append(0, node), np.append(0, np.roll(node, 1))])
        parents = owners.take(domain_at[:, parent], axis=1)
        children = owners.take(domain_at[:, node], axis=1)
        return _TreeEdges(parents, children, level)


def _binary_tree(n_nodes: int) -> tuple[Ints, Ints]:
    """Returns the parent and the level of the nodes 1 to `n_nodes` of a binary tree.

    The nodes are numbered from left to right, so odd nodes are leaves. The top node's parent is 0.

    Example:
        >>> _binary_tree(7)
        (array([2, 4, 2, 0, 6, 4, 6]), array([2, 1, 2, 0, 2, 1, 2]))
    """
    node = np.arange(1, n_nodes + 1)
    lowest_bit = node & -node
    is_left_child = (node & 2 * lowest_bit == 0) & (node + lowest_bit <= n_nodes)
    level = ints(np.log2(lowest_bit.max(initial=1) / lowest_bit))
    return ints(np.where(is_left_child, node + lowest_bit, node - lowest_bit)), level
