"""An operation is who holds what before it, and who must hold what after."""

from dataclasses import dataclass
from typing import NamedTuple, get_args

import numpy as np

from railsim._base.choices import OperationName
from railsim._base.columns import Floats, Ints, floats, ints, sum_by_bin
from railsim.schedules.sends import regions

OPERATIONS: tuple[OperationName, ...] = get_args(OperationName)
SEND = "send"
"""One rank to one other: a broadcast between two, but never through a tree or a ring."""
PAIRWISE = ("all_to_all", "send_recv", SEND)
"""Those in which each byte has one receiver."""


class Holdings(NamedTuple):
    rank: Ints
    region: Floats


@dataclass(frozen=True, eq=False)
class Goal:
    """Who holds what before a collective, and after it.

    Each holding after must be the sum of all the holdings of that data before.
    """

    before: Holdings
    after: Holdings


def bands(ranks: int) -> Floats:
    """The data cut evenly along its second axis."""
    edges = np.arange(ranks + 1) / ranks
    return regions(v0=edges[:-1], v1=edges[1:])


def goal_of(op: str, ranks: int, root: int = 0, shards: Floats | None = None) -> Goal:
    """What an operation must achieve.

    `shards` are the ranks' own parts of a gathered or scattered buffer; `bands` by default. Where
    every rank starts with different data, rank r's lies between u = r and u = r + 1.
    """
    everyone = np.arange(ranks)
    whole = Holdings(everyone, regions(u0=np.zeros(ranks)))
    sharded = Holdings(everyone, bands(ranks) if shards is None else shards)
    at_root = Holdings(ints([root]), regions())
    own = Holdings(everyone, regions(everyone, everyone + 1))
    before, after = {
        "all_reduce": (whole, whole),
        "all_gather": (sharded, whole),
        "reduce_scatter": (whole, sharded),
        "broadcast": (at_root, whole),
        SEND: (at_root, whole),
        "reduce": (whole, at_root),
        "all_to_all": (own, Holdings(everyone, bands(ranks) * [1, ranks, 1, 1])),
        "send_recv": (own, Holdings((everyone + 1) % ranks, own.region)),
    }[op]
    return Goal(before, after)


def matrix_regions(shares: Floats) -> Floats:
    """The data of each pair of ranks, row by row, laid end to end."""
    edges = np.concatenate([[0], np.cumsum(shares)])
    return regions(v0=edges[:-1], v1=edges[1:])


def matrix_goal(shares: Floats) -> Goal:
    src, dst = np.nonzero(shares)
    data = matrix_regions(shares)[src * len(shares) + dst]
    return Goal(Holdings(src, data), Holdings(dst, data))


def bus_factor(op: str, ranks: int) -> float:
    """busbw over algbw, as nccl-tests defines them."""
    if op in ("broadcast", "reduce", "send_recv"):
        return 1.0
    return (2 if op == "all_reduce" else 1) * (ranks - 1) / ranks


def must_cross(op: str, side: Ints, root: int, shares: Floats | None) -> Floats:
    """The share of the size that must leave each side, and that must enter it."""
    ranks, count = len(side), int(side.max()) + 1
    held = np.bincount(side) / ranks
    has_root = floats(np.arange(count) == side[root])
    if shares is not None:
        apart = shares * (side[:, None] != side)
        return np.array([sum_by_bin(side, apart.sum(axis=axis), count) for axis in (1, 0)])
    leaves = floats(side != np.roll(side, -1))
    crossing = {
        "all_reduce": (np.ones(count),) * 2,
        "all_gather": (held, 1 - held),
        "reduce_scatter": (1 - held, held),
        "all_to_all": (ranks * held * (1 - held),) * 2,
        "broadcast": (has_root, 1 - has_root),
        "reduce": (1 - has_root, has_root),
        "send_recv": (sum_by_bin(side, leaves, count),) * 2,
    }
    return np.array(crossing[op])
