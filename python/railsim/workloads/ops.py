"""A workload as columns, which is the form in which railsim builds and reads workloads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from railsim._base.columns import Bools, Floats, Ints, Ragged, bools, floats, ints
from railsim._base.errors import TooLargeError
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.request import Call

MAX_OPS = 10_000_000
COMPUTE = Operation("compute")
"""The operation of an op that only takes time on its GPUs."""


@dataclass(frozen=True, eq=False)
class Ops:
    """A table with a row for each op. Many ops share a call or a tag, so those are listed once."""

    name: str
    calls: Sequence[Call]
    tags: Sequence[str]
    call: Ints
    """An index into `calls`."""
    tag: Ints
    """An index into `tags`."""
    amount: Floats
    """For compute, the seconds on healthy GPUs. For any other op, the bytes."""
    start: Floats
    """The earliest moment at which the op may begin."""
    after: Ragged
    """The ops that must finish before the op begins."""
    notes: tuple[str, ...] = ()
    """What the ops rest on, if they were read from a file."""
    repeats: Floats | None = None
    """How many times in a row each op runs. The engine plays the repeats as one longer op."""

    @staticmethod
    def single(call: Call, size: float, *, start: float = 0.0, name: str = "collective") -> "Ops":
        """Makes a workload of one op."""
        return Ops(
            name=name,
            calls=[call],
            tags=[""],
            call=ints([0]),
            tag=ints([0]),
            amount=floats([size]),
            start=floats([start]),
            after=Ragged.empty(1),
        )

    def __len__(self) -> int:
        return len(self.call)

    def on(self, gpus: Ints) -> "Ops":
        """Places ops that name ranks on GPUs, with rank r on `gpus[r]`."""
        return replace(self, calls=[call._replace(groups=gpus[call.groups]) for call in self.calls])

    def on_ranks(self, gpus: Ints) -> "Ops":
        """Reverses `on`, by renaming GPU `gpus[r]` to rank r."""
        rank = np.zeros(gpus.max() + 1, np.int64)
        rank[gpus] = np.arange(len(gpus))
        return self.on(rank)

    @cached_property
    def computes(self) -> Bools:
        """Whether each op is compute."""
        return bools([call.operation.op == COMPUTE.op for call in self.calls])[self.call]

    @property
    def kinds(self) -> pl.Series:
        """The kind of each op: "compute", "send", or the name of a collective operation."""
        by_call = pl.Series([call.operation.op for call in self.calls], dtype=pl.String)
        return by_call.gather(self.call)

    @cached_property
    def gpus_by_call(self) -> Ragged:
        return Ragged.from_rows(call.groups.ravel() for call in self.calls)

    @cached_property
    def gpus(self) -> Ints:
        """All the GPUs that the ops name, in ascending order."""
        return np.flatnonzero(np.bincount(self.gpus_by_call.values))


def refuse_too_many_ops(ops: int, advice: str) -> None:
    if ops > MAX_OPS:
        raise TooLargeError(f"A workload of {ops:,} ops is past the limit of {MAX_OPS:,}. {advice}")
