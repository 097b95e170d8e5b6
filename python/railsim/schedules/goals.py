"""Defines each collective operation by which rank holds which data before it and after it."""

from dataclasses import dataclass
from typing import NamedTuple, get_args

import numpy as np

from railsim._base.choices import OperationName
from railsim._base.columns import Floats, Ints, floats, ints, sum_by_bin
from railsim.schedules.sends import regions

OPERATIONS: tuple[OperationName, ...] = get_args(OperationName)
SEND = "send"
"""A message from one rank to another. Its goal is that of a broadcast between two ranks."""
PAIRWISE_OPERATIONS = ("all_to_all", "send_recv", SEND)
"""The operations in which each byte has exactly one receiver."""


class Holdings(NamedTuple):
    """A table in which `rank[i]` holds the data in `region[i]`. See `sends.py` for regions."""

    rank: Ints
    region: Floats


@dataclass(frozen=True, eq=False)
class Goal:
    """Which rank holds which data before a collective, and which must hold it afterwards.

    Where several ranks start with the same region, a rank must end with the sum of their data.
    """

    before: Holdings
    after: Holdings


class CutTraffic(NamedTuple):
    """For each side of a cut, the shares of the size that must leave it and enter it."""

    leaving: Floats
    entering: Floats


def equal_shards(ranks: int) -> Floats:
    """Cuts the data into one equal shard for each rank, along the v axis."""
    edges = np.arange(ranks + 1) / ranks
    return regions(v0=edges[:-1], v1=edges[1:])


def goal_of(op: str, ranks: int, root: int = 0, shards: Floats | None = None) -> Goal:
    """Returns what an operation must achieve.

    `shards` has each rank's region of a gathered or scattered buffer. By default the shards are
    equal and in rank order. In a pairwise operation every rank starts with different data, and
    the data of rank r lies between u = r and u = r + 1.
    """
    everyone = np.arange(ranks)
    replicated = Holdings(everyone, regions(u0=np.zeros(ranks)))
    sharded = Holdings(everyone, equal_shards(ranks) if shards is None else shards)
    at_root = Holdings(ints([root]), regions())
    send_buffers = Holdings(everyone, regions(everyone, everyone + 1))
    one_shard_of_every_buffer = regions(0, ranks, everyone / ranks, (everyone + 1) / ranks)
    return {
        "all_reduce": Goal(replicated, replicated),
        "all_gather": Goal(sharded, replicated),
        "reduce_scatter": Goal(replicated, sharded),
        "broadcast": Goal(at_root, replicated),
        SEND: Goal(at_root, replicated),
        "reduce": Goal(replicated, at_root),
        "all_to_all": Goal(send_buffers, Holdings(everyone, one_shard_of_every_buffer)),
        "send_recv": Goal(send_buffers, Holdings((everyone + 1) % ranks, send_buffers.region)),
    }[op]


def matrix_regions(shares: Floats) -> Floats:
    """Gives each [src, dst] entry of an uneven all-to-all a region, row by row along the v axis."""
    edges = np.concatenate([[0], np.cumsum(shares)])
    return regions(v0=edges[:-1], v1=edges[1:])


def matrix_goal(shares: Floats) -> Goal:
    """Returns the goal of an uneven all-to-all with this [src, dst] matrix."""
    src, dst = np.nonzero(shares)
    data = matrix_regions(shares)[src * len(shares) + dst]
    return Goal(Holdings(src, data), Holdings(dst, data))


def bus_factor(op: str, ranks: int) -> float:
    """Returns the ratio of busbw to algbw, as nccl-tests defines them."""
    if op in ("broadcast", "reduce", "send_recv"):
        return 1.0
    return (2 if op == "all_reduce" else 1) * (ranks - 1) / ranks


def traffic_across_cut(op: str, side: Ints, root: int, shares: Floats | None) -> Floats:
    """Returns how much data any algorithm must move across a cut that puts rank r on `side[r]`.

    The result has a column for each side, and a row for each field of `CutTraffic`.

    Example:
        In an all-gather, a side with one of four ranks sends one shard and receives three.

        >>> side = ints([0, 1, 1, 1])
        >>> leaving, entering = traffic_across_cut("all_gather", side, root=0, shares=None)
        >>> leaving.tolist(), entering.tolist()
        ([0.25, 0.75], [0.75, 0.25])
    """
    n_ranks = len(side)
    n_sides = int(side.max()) + 1
    if shares is not None:
        crossing = shares * (side[:, None] != side)
        leaving = sum_by_bin(side, crossing.sum(axis=1), n_sides)
        entering = sum_by_bin(side, crossing.sum(axis=0), n_sides)
        return np.array(CutTraffic(leaving, entering))
    share_of_ranks = np.bincount(side) / n_ranks
    has_root = floats(np.arange(n_sides) == side[root])
    everything = np.ones(n_sides)
    exchanged = n_ranks * share_of_ranks * (1 - share_of_ranks)
    next_rank_is_across = floats(side != np.roll(side, -1))
    passed_on = sum_by_bin(side, next_rank_is_across, n_sides)
    by_operation = {
        "all_reduce": CutTraffic(everything, everything),
        "all_gather": CutTraffic(share_of_ranks, 1 - share_of_ranks),
        "reduce_scatter": CutTraffic(1 - share_of_ranks, share_of_ranks),
        "all_to_all": CutTraffic(exchanged, exchanged),
        "broadcast": CutTraffic(has_root, 1 - has_root),
        "reduce": CutTraffic(1 - has_root, has_root),
        "send_recv": CutTraffic(passed_on, passed_on),
    }
    return np.array(by_operation[op])
