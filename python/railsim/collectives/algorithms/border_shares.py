"""Which rank of a partition answers for which data at the border."""

from dataclasses import dataclass

import numpy as np

from railsim._base.columns import Floats, Ints, distinct_edges, floats, ints
from railsim.collectives.rank_grid import PartitionRanks
from railsim.schedules.sends import Sends, regions

_SAME_EDGE = 1e-12


@dataclass(frozen=True, eq=False)
class Holding:
    """A band of the data shared out in a partition: a strip a domain, and a slice of it a rank."""

    ranks: PartitionRanks
    edges: Floats

    @staticmethod
    def of(ranks: PartitionRanks, low: float, high: float) -> "Holding":
        edges = low + (high - low) * np.append(0, np.cumsum(ranks.widths))
        return Holding(ranks, np.append(np.minimum(edges[:-1], high), high))

    @property
    def regions(self) -> Floats:
        """The region that each rank holds, domain by domain."""
        slices, domain = self.ranks.grid.slices, self.ranks.grid.by_domain.row_of_value
        return regions(slices[:, 0], slices[:, 1], self.edges[domain], self.edges[domain + 1])

    def sent_to(self, other: "Holding") -> Sends:
        """The sends that take each piece from its holder here to its holder there."""
        u = _merged(self.ranks.grid.channel_edges, other.ranks.grid.channel_edges)[:, None]
        v = _merged(self.edges, other.edges)
        src, dst = (
            one._holders((u[:-1] + u[1:]) / 2, (v[:-1] + v[1:]) / 2) for one in (self, other)
        )
        return Sends.of(src, dst, regions(u[:-1], u[1:], v[:-1], v[1:]))

    def _holders(self, u: Floats, v: Floats) -> Ints:
        domains, domain = (
            self.ranks.grid.by_domain,
            np.searchsorted(self.edges, v, side="right") - 1,
        )
        return ints(domains.values[domains.offsets[domain] + ints(u * domains.lengths[domain])])


def balanced_shares(capacities: Floats) -> Floats:
    """The share of an all-reduce that each partition sums, so that the last ends soonest.

    With a share f, one of C partitions sends and receives 1 + (C − 2) f of the size.
    """
    count = len(capacities)
    if count == 2 or not capacities.all():
        return np.full(count, 1 / count)
    fastest = np.sort(capacities)[::-1]
    time = ((count - 2 + np.arange(1, count + 1)) / np.cumsum(fastest)).min()
    shares = time * capacities - 1
    shares[shares < 1e-9] = 0.0
    return floats(shares / shares.sum())


def _merged(some: Floats, others: Floats) -> Floats:
    return distinct_edges(np.append(some, others), _SAME_EDGE)
