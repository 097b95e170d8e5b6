"""Double binary trees between the domains, as NCCL has them."""

from dataclasses import dataclass, replace

import numpy as np

from railsim._base.columns import Ints, ints
from railsim.collectives.algorithms import levels
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.rank_grid import RankGrid
from railsim.schedules import Schedule
from railsim.schedules.sends import Sends, regions
from railsim.schedules.stages import LockStep, Pipelined, steps_within
from railsim.schedules.traffic import Flows, lock_step


def tree(operation: Operation, grid: RankGrid) -> Schedule:
    """Data goes down trees, and sums go up them, in a number of steps that grows as a logarithm."""
    nodes = grid if grid.spans_domains else grid.apart()
    if operation.has_root:
        spread = levels.broadcast(nodes, operation.root, Trees)
    else:
        spread = [Trees(nodes, 0), *levels.gather_inside(nodes)]
    return operation.schedule(
        "tree", grid.n_ranks, [Pipelined(tuple(operation.from_spread(spread)))]
    )


@dataclass(frozen=True, eq=False)
class Trees(LockStep):
    """A broadcast down two binary trees a channel, each with half its data.

    The leaves of one tree are inside the other.
    """

    grid: RankGrid
    root_domain: int
    reduces: bool = False

    @property
    def n_sends(self) -> int:
        return 2 * self.grid.channel_places.size

    def mirrored(self) -> "Trees":
        return replace(self, reduces=True)

    def pattern(self) -> Flows:
        parents, children, level = self._edges()
        src, dst = (children, parents) if self.reduces else (parents, children)
        share = np.broadcast_to(np.diff(self.grid.channel_edges)[:, None, None] / 2, src.shape)
        steps = steps_within(int(level.max(initial=-1)) + 1, self.grid.spans_domains)
        # Edge by edge, the router reads each domain once and not once for each channel.
        return lock_step(src.T.ravel(), dst.T.ravel(), share.T.ravel(), steps)

    def to_sends(self) -> Sends:
        (parents, children, level), edges = self._edges(), self.grid.channel_edges[:, None]
        halves = []
        for half in (0, 1):
            region = regions(edges[:-1], edges[1:], np.full(len(level), half / 2), (half + 1) / 2)
            halves.append(Sends.of(parents[:, half], children[:, half], region, step=level))
        sends = Sends.in_sequence(halves)
        return sends.mirrored() if self.reduces else sends

    def _edges(self) -> tuple[Ints, Ints, Ints]:
        """The parents and the children by [channel, tree, edge], and each edge's level."""
        owners = np.roll(self.grid.channel_owners, -self.root_domain, axis=1)
        parent, level = _binary_tree(len(self.grid.by_domain) - 1)
        label = np.arange(1, len(self.grid.by_domain))
        places = np.array([np.append(0, label), np.append(0, np.roll(label, 1))])
        return owners.take(places[:, parent], axis=1), owners.take(places[:, label], axis=1), level


def _binary_tree(nodes: int) -> tuple[Ints, Ints]:
    """The parent and level of nodes 1 to `nodes`, in order, so that odd ones are leaves.

    The top one hangs from node 0.
    """
    node = np.arange(1, nodes + 1)
    span = node & -node
    is_left_child = (node & 2 * span == 0) & (node + span <= nodes)
    level = ints(np.log2(span.max(initial=1) / span))
    return ints(np.where(is_left_child, node + span, node - span)), level
