"""The ring algorithm. It uses several rings, so that every NIC and mesh link carries a share."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, Ragged, distinct_rows, ints
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.rank_grid import RankGrid
from railsim.schedules import Schedule
from railsim.schedules.sends import Sends, regions
from railsim.schedules.stages import ListedStage, LockstepStage, PipelinedStage, RingStage
from railsim.schedules.traffic import Flows, PairShares, Steps, lockstep_flow


def ring(operation: Operation, grid: RankGrid) -> Schedule:
    """Has every rank pass on to the next rank what it received from the previous rank."""
    spread: LockstepStage = ChannelRings(grid, operation.root if operation.has_root else None)
    stages = operation.from_spread([spread])
    return operation.schedule("ring", grid.n_ranks, [PipelinedStage(tuple(stages))])


@dataclass(frozen=True, eq=False)
class ChannelRings(LockstepStage):
    """An all-gather, or with a `root` a broadcast, in which each ring carries one channel's data.

    A ring enters a domain on one rail, visits all the domain's ranks, and leaves on another rail.
    It enters the next domain on that same rail, so it never changes rails between domains.

    Example:
        The four rings on two servers of four GPUs. Each crosses from rank r to rank r + 4, or back.

        >>> cluster = rs.rail_only(rs.domain("dgx-h100", size=4), gpus=8)
        >>> _channel_orders(RankGrid.of(cluster, np.arange(8)))
        array([[0, 2, 3, 1, 5, 6, 7, 4],
               [1, 3, 0, 2, 6, 7, 4, 5],
               [2, 0, 1, 3, 7, 4, 5, 6],
               [3, 1, 2, 0, 4, 5, 6, 7]])
    """

    grid: RankGrid
    root: int | None = None
    reduces: bool = False

    @property
    def n_sends(self) -> int:
        if self._has_ring_per_channel:
            n_rings = len(self.grid.channel_edges) - 1
        else:
            orders, _ = self._orders()
            n_rings = len(orders)
        n_ranks = self.grid.n_ranks
        return n_rings * n_ranks * (n_ranks if self.root is None else 1)

    def mirrored(self) -> "ChannelRings":
        return replace(self, reduces=True)

    def to_sends(self) -> Sends:
        return self._ring_by_ring().to_sends()

    def pattern(self) -> Flows:
        if len(self.grid.by_domain) == 1:
            return self._ring_by_ring().pattern()
        if self._has_ring_per_channel:
            src, dst, share = _channel_hops(self.grid)
        else:
            src, dst, share = _hops_of_equal_rings(_orders_on_shared_rails(self.grid))
        if self.root is None:
            return lockstep_flow(src, dst, share * (1 - 1 / self.grid.n_ranks), self._steps)
        # A broadcast never sends to its root, and a reduction never sends from it.
        is_unused = (src if self.reduces else dst) == self.root
        return lockstep_flow(src, dst, np.where(is_unused, 0.0, share), self._steps)

    @property
    def _has_ring_per_channel(self) -> bool:
        """Whether the rings span domains and may cross between them on any rail."""
        return len(self.grid.by_domain) > 1 and not len(self.grid.entry_rails)

    @property
    def _steps(self) -> Steps:
        n_domains = len(self.grid.by_domain)
        n_hops = self.grid.n_ranks - 1
        across = min(n_domains, n_hops) if n_domains > 1 else 0
        return Steps(n_hops - across, across)

    def _orders(self) -> tuple[Ints, Floats]:
        """Returns the ranks of each ring in order, and the edges of the rings' shares of data."""
        if self._has_ring_per_channel:
            return _channel_orders(self.grid), self.grid.channel_edges
        if len(self.grid.by_domain) == 1:
            orders = _orders_in_one_domain(self.grid)
        else:
            orders = _orders_on_shared_rails(self.grid)
        return orders, np.arange(len(orders) + 1) / len(orders)

    def _ring_by_ring(self) -> RingStage | ListedStage:
        """Returns the same stage in a form that lists each ring."""
        orders, edges = self._orders()
        n_ranks = orders.shape[1]
        if self.root is None:
            u = edges[:, None]
            pieces = regions(u[:-1], u[1:], orders / n_ranks, (orders + 1) / n_ranks)
            return RingStage(Ragged.from_matrix(orders), pieces, self._steps, self.reduces)
        # Mirroring turns the chain around, so a reduction starts from the opposite order.
        if self.reduces:
            orders = orders[:, ::-1]
        root_place = (orders == self.root).argmax(axis=1)[:, None]
        from_root = np.take_along_axis(orders, (np.arange(n_ranks) + root_place) % n_ranks, 1)
        sends = chains(from_root, edges)
        return ListedStage(sends.mirrored() if self.reduces else sends, self._steps)


def chains(orders: Ints, edges: Floats) -> Sends:
    """Lists the sends by which row i of `orders` passes on the data between edges i and i + 1."""
    step = np.arange(orders.shape[1] - 1)
    region = regions(edges[:-1, None], edges[1:, None], np.zeros(len(step)))
    return Sends.of(orders[:, :-1], orders[:, 1:], region, step=step)


def _hops_of_equal_rings(orders: Ints) -> PairShares:
    """Lists the hops of rings with equal shares. A hop of the first ring is listed only once."""
    successor = np.empty_like(orders)
    np.put_along_axis(successor, orders, np.roll(orders, -1, axis=1), axis=1)
    is_as_first_ring = successor == successor[0]
    other_ring, other_src = np.nonzero(~is_as_first_ring)
    rings_on_hop = np.append(is_as_first_ring.sum(axis=0), np.ones(len(other_src)))
    return PairShares(
        src=np.append(np.arange(orders.shape[1]), other_src),
        dst=np.append(successor[0], successor[other_ring, other_src]),
        share=rings_on_hop / len(orders),
    )


def _zigzag(length: int) -> Ints:
    """Returns Walecki's path 0, 1, −1, 2, −2, …, whose rotations use a mesh's links evenly."""
    place = np.arange(length)
    return ints(np.where(place % 2, (place + 1) // 2, -(place // 2)) % length)


def _orders_in_one_domain(grid: RankGrid) -> Ints:
    """Returns the ranks of each ring. A switch needs one ring, and a mesh enough for all links."""
    ranks = grid.by_domain.values
    # In Walecki's construction the last rank stays fixed, while the path through the rest rotates.
    n_rotating = len(ranks) - 1
    if not grid.meshed or n_rotating < 2:
        return ranks[None, :]
    paths = (_zigzag(n_rotating) + np.arange(n_rotating)[:, None]) % n_rotating
    one_way = np.column_stack([paths, np.full(n_rotating, n_rotating)])
    return ints(ranks[np.vstack([one_way, one_way[:, ::-1]])])


def _entry_places(n_domains: int) -> Ints:
    """Returns the place at which the first ring enters each domain. Neighbours always differ.

    The places alternate between 0 and 1. With an odd number of domains, the last takes place 2.
    """
    places = np.arange(n_domains) % 2
    if n_domains % 2:
        places[-1] = 2
    return places


class _DomainWalk(NamedTuple):
    """The way in which the first ring passes through some domains. The other rings rotate it."""

    domains: Ints
    places: Ints
    """The places of a domain's ranks, in the order in which the ring visits them."""


def _domain_walks(grid: RankGrid) -> list[_DomainWalk]:
    """Groups the domains by their size, entry place and exit place, and walks each group."""
    lengths = grid.by_domain.lengths
    entries = _entry_places(len(grid.by_domain))
    exits = np.roll(entries, -1)
    examples, group_of_domain = distinct_rows(np.column_stack([lengths, entries, exits]))
    walks = []
    for group, domain in enumerate(examples):
        length = lengths[domain]
        if grid.meshed:
            places = _zigzag(length) + entries[domain] * _zigzag(length)[-1]
        else:
            # These places count from the entry. The walk takes them in order, with the exit last.
            rest = np.arange(1, length)
            last = (exits[domain] - entries[domain]) % length or 1
            places = entries[domain] + np.concatenate([[0], rest[rest != last], rest[rest == last]])
        walks.append(_DomainWalk(np.flatnonzero(group_of_domain == group), places % length))
    return walks


def _channel_orders(grid: RankGrid) -> Ints:
    """Returns the ranks of each channel's ring in order, where rings span several domains."""
    by_domain = grid.by_domain
    rotation = grid.channel_places
    orders = np.empty((len(rotation), grid.n_ranks), np.int64)
    for domains, places in _domain_walks(grid):
        first = by_domain.offsets[domains, None]
        visited = by_domain.values[first + (places + rotation[:, domains, None]) % len(places)]
        orders[:, first + np.arange(len(places))] = visited
    return orders


def _channel_hops(grid: RankGrid) -> PairShares:
    """Returns the hops of `_channel_orders` with their shares summed, without listing each ring."""
    by_domain = grid.by_domain
    rotation = grid.channel_places
    entry_rank = np.empty_like(rotation)
    exit_rank = np.empty_like(rotation)
    hops = []
    for domains, places in _domain_walks(grid):
        length = len(places)
        first = by_domain.offsets[domains]
        entry_rank[:, domains] = by_domain.values[
            first + (places[0] + rotation[:, domains]) % length
        ]
        exit_rank[:, domains] = by_domain.values[
            first + (places[-1] + rotation[:, domains]) % length
        ]
        members = by_domain.values[first[:, None] + np.arange(length)]
        # The rings are rotations of one walk, so each stride of the walk loads all ranks equally.
        for stride, count in zip(*np.unique_counts(np.diff(places) % length), strict=True):
            share = np.full(members.shape, count / length)
            hops.append(PairShares(members, np.roll(members, -stride, axis=1), share))
    widths = np.broadcast_to(np.diff(grid.channel_edges)[:, None], rotation.shape)
    hops.append(PairShares(exit_rank.T, np.roll(entry_rank, -1, axis=1).T, widths.T))
    return PairShares(*(np.concatenate(column, axis=None) for column in zip(*hops, strict=True)))


def _orders_on_shared_rails(grid: RankGrid) -> Ints:
    """Returns the ranks of each ring, where it must leave a domain on a rail that the next has."""
    domain = grid.by_domain.row_of_value
    rail = grid.rail[grid.by_domain.values]
    orders = []
    for entry_rails in grid.entry_rails:
        is_entry = rail == entry_rails[domain]
        is_exit = rail == np.roll(entry_rails, -1)[domain]
        # Within each domain, the entry comes first and the exit last.
        position = np.select([is_entry, is_exit], [0, 2], default=1)
        orders.append(grid.by_domain.values[np.argsort(3 * domain + position, kind="stable")])
    return np.array(orders)
