"""Builds a workload's ops and their dependencies, many at a time."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from railsim._base.columns import Floats, Ints, Ragged, floats, ints
from railsim.collectives.request import Call
from railsim.workloads.ops import Ops

NONE = -1
"""Stands for a missing op or call in an array of their numbers."""


class _AddedOps(NamedTuple):
    call: Ints
    tag: Ints
    amount: Floats


class DagBuilder:
    """Collects ops. Its methods take and return arrays of op numbers, and skip any `NONE`."""

    def __init__(self) -> None:
        self.count = 0
        self._ops: list[_AddedOps] = []
        self._waits = [_pairs([], [])]
        self._partners = [_pairs([], [])]

    def add(self, call: ArrayLike, tag: ArrayLike, amount: ArrayLike) -> Ints:
        """Adds an op for each entry whose call is not `NONE`, and returns the ops' numbers."""
        calls, tags, amounts = np.broadcast_arrays(ints(call), ints(tag), floats(amount))
        has_call = calls != NONE
        added = int(np.count_nonzero(has_call))
        ops = np.full(calls.shape, NONE)
        ops[has_call] = self.count + np.arange(added)
        self.count += added
        self._ops.append(_AddedOps(calls[has_call], tags[has_call], amounts[has_call]))
        return ops

    def wait(self, waiting: ArrayLike, awaited: ArrayLike) -> None:
        """Makes each op in `waiting` start only after the matching op in `awaited` has finished."""
        self._waits.append(_pairs(waiting, awaited))

    def overlap(self, ops: Ints, partners: Ints) -> None:
        """Runs each partner at the same time as its op.

        The partner waits for everything that its op waits for, and whatever waits for the op also
        waits for the partner.
        """
        self._partners.append(_pairs(ops, partners))

    def build(self, name: str, calls: list[Call], tags: tuple[str, ...]) -> Ops:
        call, tag, amount = (np.concatenate(column) for column in zip(*self._ops, strict=True))
        waits = np.hstack(self._waits)
        ops, partners = np.hstack(self._partners)
        if len(ops):
            partner_of = np.full(self.count, NONE)
            partner_of[ops] = partners
            waiting, awaited = waits
            waits = np.hstack([waits, _pairs(partner_of[waiting], awaited)])
            waiting, awaited = waits
            waits = np.hstack([waits, _pairs(waiting, partner_of[awaited])])
        waiting, awaited = waits
        after = Ragged.grouped(waiting, awaited, self.count)
        return Ops(name, tuple(calls), tags, call, tag, amount, np.zeros(self.count), after)


def _pairs(left: ArrayLike, right: ArrayLike) -> Ints:
    """Broadcasts two arrays of ops into two rows, and drops the columns that have a `NONE`."""
    pairs = np.array(np.broadcast_arrays(ints(left), ints(right))).reshape(2, -1)
    return pairs[:, (pairs != NONE).all(axis=0)]
