"""Rings through all the ranks: several, so that every NIC and every mesh link carries a share."""

from dataclasses import dataclass, replace

import numpy as np

from railsim._base.columns import Floats, Ints, Ragged, distinct_rows, ints
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.rank_grid import RankGrid
from railsim.schedules import Schedule
from railsim.schedules.sends import Sends, regions
from railsim.schedules.stages import Listed, LockStep, Pipelined, Ring
from railsim.schedules.traffic import Flows, Steps, lock_step


def ring(operation: Operation, grid: RankGrid) -> Schedule:
    """Every rank passes on to the next what it got from the one before."""
    spread: LockStep = Rings(grid, operation.root if operation.has_root else None)
    return operation.schedule(
        "ring", grid.n_ranks, [Pipelined(tuple(operation.from_spread([spread])))]
    )


@dataclass(frozen=True, eq=False)
class Rings(LockStep):
    """An all-gather, or with a `root` a broadcast, in which each ring carries one channel's data.

    Ring k enters a domain on rail k and leaves it on another, where the next domain takes it up
    and walks back. So the rings never change rail between domains.
    """

    grid: RankGrid
    root: int | None = None
    reduces: bool = False

    @property
    def n_sends(self) -> int:
        ranks = self.grid.n_ranks
        rings = len(self.grid.channel_edges) - 1 if self._is_woven else len(self._orders()[0])
        return rings * ranks * (ranks if self.root is None else 1)

    def mirrored(self) -> "Rings":
        return replace(self, reduces=True)

    def to_sends(self) -> Sends:
        return self._unrolled().to_sends()

    def pattern(self) -> Flows:
        if len(self.grid.by_domain) == 1:
            return self._unrolled().pattern()
        src, dst, share = _woven_hops(self.grid) if self._is_woven else _hops(self._orders()[0])
        if self.root is None:
            return lock_step(src, dst, share * (1 - 1 / self.grid.n_ranks), self._steps)
        # A broadcast stops short of its root, and a reduction ends there.
        return lock_step(
            src, dst, share * ((src if self.reduces else dst) != self.root), self._steps
        )

    @property
    def _is_woven(self) -> bool:
        """Whether there is a ring for each channel, free to cross on any rail."""
        return len(self.grid.by_domain) > 1 and not len(self.grid.entry_rails)

    @property
    def _steps(self) -> Steps:
        domains, hops = len(self.grid.by_domain), self.grid.n_ranks - 1
        across = min(domains, hops) if domains > 1 else 0
        return Steps(hops - across, across)

    def _orders(self) -> tuple[Ints, Floats]:
        """The ranks of each ring in order, and the edges of the rings' shares of the data."""
        if self._is_woven:
            return _woven_orders(self.grid), self.grid.channel_edges
        one_domain = len(self.grid.by_domain) == 1
        orders = _cycles(self.grid) if one_domain else _orders_on_shared_rails(self.grid)
        return orders, np.arange(len(orders) + 1) / len(orders)

    def _unrolled(self) -> Ring | Listed:
        orders, edges = self._orders()
        ranks, low, high = orders.shape[1], edges[:-1, None], edges[1:, None]
        if self.root is None:
            pieces = regions(low, high, orders / ranks, (orders + 1) / ranks)
            return Ring(Ragged.from_matrix(orders), pieces, self._steps, self.reduces)
        # Mirroring turns the chain around, so a reduction starts from the opposite order.
        orders = orders[:, ::-1] if self.reduces else orders
        turn = (orders == self.root).argmax(axis=1)[:, None]
        chain = chains(np.take_along_axis(orders, (np.arange(ranks) + turn) % ranks, 1), edges)
        return Listed(chain.mirrored() if self.reduces else chain, self._steps)


def chains(orders: Ints, edges: Floats) -> Sends:
    """The sends by which each row of ranks hands its share of the data down the line."""
    step = np.arange(orders.shape[1] - 1)
    region = regions(edges[:-1, None], edges[1:, None], np.zeros(len(step)))
    return Sends.of(orders[:, :-1], orders[:, 1:], region, step=step)


def _hops(orders: Ints) -> tuple[Ints, Ints, Floats]:
    """The hops of rings with equal shares. Those that the first ring takes too are listed once."""
    following = np.empty_like(orders)
    np.put_along_axis(following, orders, np.roll(orders, -1, axis=1), axis=1)
    usual = following == following[0]
    which, src = np.nonzero(~usual)
    rings = np.append(usual.sum(axis=0), np.ones(len(src)))
    everyone = np.arange(orders.shape[1])
    return (
        np.append(everyone, src),
        np.append(following[0], following[which, src]),
        rings / len(orders),
    )


def _zigzag(length: int) -> Ints:
    """The path 0, 1, −1, 2, −2, …, whose rotations use all of a mesh's links evenly (Walecki)."""
    place = np.arange(length)
    return ints(np.where(place % 2, (place + 1) // 2, -(place // 2)) % length)


def _cycles(grid: RankGrid) -> Ints:
    """The rings of a single domain: one is enough on a switch."""
    ranks = grid.by_domain.values
    around = len(ranks) - 1
    if not grid.meshed or around < 2:
        return ranks[None, :]
    turns = (_zigzag(around) + np.arange(around)[:, None]) % around
    one_way = np.column_stack([turns, np.full(around, around)])
    return ints(ranks[np.vstack([one_way, one_way[:, ::-1]])])


def _shifts(domains: int) -> Ints:
    """How many rails from its first one a ring enters each domain. No two neighbours agree."""
    shifts = np.arange(domains) % 2
    shifts[-1] += 2 * (domains % 2)
    return shifts


def _walks(grid: RankGrid) -> list[tuple[Ints, Ints]]:
    """Domains that are walked alike, and the places that the first ring visits in them."""
    lengths, enter = grid.by_domain.lengths, _shifts(len(grid.by_domain))
    examples, sort = distinct_rows(np.column_stack([lengths, enter, np.roll(enter, -1)]))
    walks = []
    for number, domain in enumerate(examples):
        length, first, last = lengths[domain], enter[domain], enter[(domain + 1) % len(enter)]
        if grid.meshed:
            walk = _zigzag(length) + first * _zigzag(length)[-1]
        else:
            others, end = np.arange(1, length), (last - first) % length or 1
            walk = first + np.concatenate([[0], others[others != end], others[others == end]])
        walks.append((np.flatnonzero(sort == number), walk % length))
    return walks


def _woven_orders(grid: RankGrid) -> Ints:
    """The ranks of each ring in order, where rings run through several domains."""
    domains, turn = grid.by_domain, grid.channel_places
    orders = np.empty((len(turn), grid.n_ranks), np.int64)
    for alike, walk in _walks(grid):
        first = domains.offsets[alike, None]
        visited = domains.values[first + (walk + turn[:, alike, None]) % len(walk)]
        orders[:, first + np.arange(len(walk))] = visited
    return orders


def _woven_hops(grid: RankGrid) -> tuple[Ints, Ints, Floats]:
    """The hops of `_woven_orders` with their shares summed, without listing ring by ring."""
    domains, turn = grid.by_domain, grid.channel_places
    entries, exits, hops = np.empty_like(turn), np.empty_like(turn), []
    for alike, walk in _walks(grid):
        length, first = len(walk), domains.offsets[alike]
        entries[:, alike] = domains.values[first + (walk[0] + turn[:, alike]) % length]
        exits[:, alike] = domains.values[first + (walk[-1] + turn[:, alike]) % length]
        members = domains.values[first[:, None] + np.arange(length)]
        for stride, count in zip(*np.unique_counts(np.diff(walk) % length), strict=True):
            share = np.full(members.shape, count / length)
            hops.append((members, np.roll(members, -stride, axis=1), share))
    widths = np.broadcast_to(np.diff(grid.channel_edges)[:, None], turn.shape)
    hops.append((exits.T, np.roll(entries, -1, axis=1).T, widths.T))
    src, dst, share = (np.concatenate(column, axis=None) for column in zip(*hops, strict=True))
    return src, dst, share


def _orders_on_shared_rails(grid: RankGrid) -> Ints:
    """The ranks of each ring in order, where it must leave a domain on a rail that the next has."""
    domain, rail = grid.by_domain.row_of_value, grid.rail[grid.by_domain.values]
    orders = []
    for first in grid.entry_rails:
        visit = np.where(rail == first[domain], 0, 1 + (rail == np.roll(first, -1)[domain]))
        orders.append(grid.by_domain.values[np.argsort(3 * domain + visit, kind="stable")])
    return np.array(orders)
