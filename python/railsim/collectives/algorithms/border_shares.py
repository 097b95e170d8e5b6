"""Decides which rank of a partition sends and receives which data at the border."""

from dataclasses import dataclass

import numpy as np

from railsim._base.columns import Floats, Ints, distinct_edges, floats, ints
from railsim.collectives.rank_grid import PartitionRanks
from railsim.schedules.sends import Sends, regions

_EDGE_ROUNDING = 1e-12


@dataclass(frozen=True, eq=False)
class SharedSegment:
    """A segment of the data's v axis, shared out among the ranks of one partition.

    Each domain holds a strip of the segment, and each of its ranks holds a slice of that strip.
    """

    ranks: PartitionRanks
    edges: Floats
    """The edges of the domains' strips on the v axis."""

    @staticmethod
    def of(ranks: PartitionRanks, low: float, high: float) -> "SharedSegment":
        """Shares out the segment from `low` to `high` in proportion to the domains' widths."""
        edges = low + (high - low) * np.append(0, np.cumsum(ranks.widths))
        return SharedSegment(ranks, np.append(np.minimum(edges[:-1], high), high))

    @property
    def regions(self) -> Floats:
        """The region that each rank holds, in the order of `grid.by_domain.values`."""
        domain = self.ranks.grid.by_domain.row_of_value
        return self.ranks.grid.slices_of(self.edges[domain], self.edges[domain + 1])

    def shared_among(self, ranks: PartitionRanks) -> "SharedSegment":
        """Shares out the same segment in another partition."""
        return SharedSegment.of(ranks, self.edges[0], self.edges[-1])

    def sent_to(self, other: "SharedSegment") -> Sends:
        """Lists the sends that take each piece from its holder here to its holder in `other`."""
        u = _merged_edges(self.ranks.grid.channel_edges, other.ranks.grid.channel_edges)[:, None]
        v = _merged_edges(self.edges, other.edges)
        u_middle = (u[:-1] + u[1:]) / 2
        v_middle = (v[:-1] + v[1:]) / 2
        src = self._holders(u_middle, v_middle)
        dst = other._holders(u_middle, v_middle)
        return Sends.of(src, dst, regions(u[:-1], u[1:], v[:-1], v[1:]))

    def _holders(self, u: Floats, v: Floats) -> Ints:
        """Returns the rank that holds the data at each point (u, v)."""
        domains = self.ranks.grid.by_domain
        domain = np.searchsorted(self.edges, v, side="right") - 1
        return ints(domains.values[domains.offsets[domain] + ints(u * domains.lengths[domain])])


def balanced_shares(capacities: Floats) -> Floats:
    """Shares the summing of an all-reduce among partitions, so that the last finishes soonest.

    If one of C partitions sums a share f, it sends and receives 1 + (C − 2) f of the size.

    Example:
        The third partition has the slowest border, so it sums the least. Each border then needs
        the same time, since (1 + 0.4) / 7 equals (1 + 0.2) / 6.

        >>> balanced_shares(floats([7, 7, 6])).round(3).tolist()
        [0.4, 0.4, 0.2]
    """
    count = len(capacities)
    if count == 2 or not capacities.all():
        return np.full(count, 1 / count)
    fastest_first = np.sort(capacities)[::-1]
    # The time if only the k fastest partitions sum anything, for the best k.
    time = ((count - 2 + np.arange(1, count + 1)) / np.cumsum(fastest_first)).min()
    shares = time * capacities - 1
    shares[shares < 1e-9] = 0.0
    return floats(shares / shares.sum())


def _merged_edges(edges: Floats, other_edges: Floats) -> Floats:
    return distinct_edges(np.append(edges, other_edges), _EDGE_ROUNDING)
