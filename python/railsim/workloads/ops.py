"""A workload as columns: the form in which the package builds and reads it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from railsim._base.columns import Bools, Floats, Ints, Ragged, floats, ints
from railsim._base.errors import TooLargeError
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.request import Call

MAX_OPS = 10_000_000
COMPUTE = Operation("compute")
"""The operation of an op that only takes time on its GPUs."""


@dataclass(frozen=True, eq=False)
class Ops:
    """A row for each op. Many ops share a call, so they name it, and their tag, by its place."""

    name: str
    calls: Sequence[Call]
    tags: Sequence[str]
    call: Ints
    tag: Ints
    amount: Floats
    """Seconds on healthy GPUs if it computes, and otherwise bytes."""
    start: Floats
    after: Ragged
    notes: tuple[str, ...] = ()
    """What the ops rest on, where they were read from a file."""
    repeats: Floats | None = None
    """How many times in a row each op runs, if not once. The engine plays that in one stretch."""

    @staticmethod
    def lone(call: Call, size: float, *, start: float = 0.0, name: str = "collective") -> "Ops":
        zero, after = ints([0]), Ragged.empty(1)
        return Ops(name, [call], [""], zero, zero, floats([size]), floats([start]), after)

    def __len__(self) -> int:
        return len(self.call)

    def on(self, gpus: Ints) -> "Ops":
        """The same ops, where GPU g is now `gpus[g]`."""
        return replace(self, calls=[call._replace(groups=gpus[call.groups]) for call in self.calls])

    def on_ranks(self, gpus: Ints) -> "Ops":
        """The same ops, where `gpus[r]` is now r."""
        rank = np.zeros(gpus.max() + 1, np.int64)
        rank[gpus] = np.arange(len(gpus))
        return self.on(rank)

    @cached_property
    def computes(self) -> Bools:
        """Per op: whether it is compute."""
        return np.array([call.operation.op == COMPUTE.op for call in self.calls], np.bool_)[
            self.call
        ]

    @property
    def kinds(self) -> pl.Series:
        """Per op: "compute", "send", or the name of its collective."""
        return pl.Series([call.operation.op for call in self.calls], dtype=pl.String).gather(
            self.call
        )

    @cached_property
    def gpus_by_call(self) -> Ragged:
        return Ragged.from_rows(call.groups.ravel() for call in self.calls)

    @cached_property
    def gpus(self) -> Ints:
        """All that it names."""
        return np.flatnonzero(np.bincount(self.gpus_by_call.values))


def refuse_too_many(ops: int, advice: str) -> None:
    if ops > MAX_OPS:
        raise TooLargeError(f"A workload of {ops:,} ops is past the limit of {MAX_OPS:,}. {advice}")
