"""NCCL's parallel aggregated trees (PAT), which gather in a logarithmic number of steps."""

from dataclasses import dataclass, replace

import numpy as np

from railsim._base.columns import Ints, ints
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.rank_grid import DoesNotApplyError, RankGrid
from railsim.schedules import Schedule
from railsim.schedules.sends import Sends, regions
from railsim.schedules.stages import LockstepStage
from railsim.schedules.traffic import Flows, Steps, lockstep_flow


def pat(operation: Operation, grid: RankGrid) -> Schedule:
    """Sends each shard down a separate binomial tree. All the trees take their steps together."""
    if len(grid.by_domain) < grid.n_ranks:
        raise DoesNotApplyError(
            "algorithm='pat' takes one rank in each domain, but some of these ranks share "
            "a domain. "
            "Use ring or auto."
        )
    stages = operation.from_spread([BinomialTrees(grid.n_ranks)])
    return operation.schedule("pat", grid.n_ranks, stages)


@dataclass(frozen=True, eq=False)
class BinomialTrees(LockstepStage):
    """An all-gather in which each step sends half as far as the step before, and twice as much.

    Little data therefore travels far, which is where a network has the least bandwidth.
    """

    ranks: int
    reduces: bool = False

    @property
    def n_sends(self) -> int:
        return self.ranks * (self.ranks - 1)

    def mirrored(self) -> "BinomialTrees":
        return replace(self, reduces=True)

    def pattern(self) -> Flows:
        _, hop_length = self._last_hops()
        distances, n_shards = np.unique_counts(hop_length)
        near = np.repeat(np.arange(self.ranks), len(distances))
        far = (near + np.tile(distances, self.ranks)) % self.ranks
        src, dst = (far, near) if self.reduces else (near, far)
        share = np.tile(n_shards / self.ranks, self.ranks)
        return lockstep_flow(src, dst, share, Steps(0, len(distances)))

    def to_sends(self) -> Sends:
        offset, distance = self._last_hops()
        owner = np.arange(self.ranks)[:, None]
        dst = owner + offset
        shard = np.repeat(owner, len(offset))
        sends = Sends.of(
            (dst - distance) % self.ranks,
            dst % self.ranks,
            regions(0, 1, shard / self.ranks, (shard + 1) / self.ranks),
            step=ints(np.log2(distance.max() / distance)),
        )
        return sends.mirrored() if self.reduces else sends

    def _last_hops(self) -> tuple[Ints, Ints]:
        """Returns each receiver's distance from a shard's owner, and from the rank that sends it.

        The second distance is the lowest set bit of the first.

        Example:
            Rank 0 sends its shard to ranks 1, 2 and 4, and rank 6 gets that shard from rank 4.

            >>> BinomialTrees(8)._last_hops()
            (array([1, 2, 3, 4, 5, 6, 7]), array([1, 2, 1, 4, 1, 2, 1]))
        """
        offset = np.arange(1, self.ranks)
        return offset, offset & -offset
