"""A DAG of tasks, each of which plays a pattern of traffic with a size, or only takes time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from railsim._base.columns import Floats, Ints, Ragged, ints

DELAY = -1
"""The pattern of a task that only takes time."""
_FIGURES = ("pattern", "size", "protocol", "delay", "start")
_WAITS = ("after_sent", "after_arrived")


@dataclass(frozen=True, eq=False)
class Tasks:
    pattern: Ints
    """A place among the lowered patterns, or `DELAY`."""
    size: Floats
    protocol: Ints
    """A place among the protocols that the tasks are played with."""
    delay: Floats
    """Added between a task's last byte being sent and its arrival."""
    start: Floats
    """The earliest moment to begin."""
    after_sent: Ragged
    """The tasks whose last byte must have been sent before this one begins."""
    after_arrived: Ragged
    """Those whose last byte must have arrived."""
    repeats: Floats | None = None
    """A factor on each task's bytes and latency. It is set last, once the DAG is whole."""
    under_way: Floats | None = None
    """How long each task has already run, if these are what is left of an earlier run."""

    @staticmethod
    def of(
        pattern: ArrayLike,
        size: ArrayLike,
        *,
        protocol: ArrayLike = 0,
        delay: ArrayLike = 0.0,
        after_sent: Ragged | None = None,
        after_arrived: Ragged | None = None,
    ) -> "Tasks":
        count = len(ints(pattern))
        return Tasks(
            pattern=ints(pattern),
            size=np.full(count, size, np.float64),
            protocol=np.full(count, protocol, np.int64),
            delay=np.full(count, delay, np.float64),
            start=np.zeros(count),
            after_sent=Ragged.empty(count) if after_sent is None else after_sent,
            after_arrived=Ragged.empty(count) if after_arrived is None else after_arrived,
        )

    @staticmethod
    def delays(seconds: Floats) -> "Tasks":
        return Tasks.of(np.full(len(seconds), DELAY), 0.0, delay=seconds)

    @staticmethod
    def together(parts: Sequence["Tasks"]) -> "Tasks":
        """Several DAGs as one, with no dependency between them."""
        figures = (np.hstack([getattr(part, name) for part in parts]) for name in _FIGURES)
        waits = (Ragged.stacked([getattr(part, name) for part in parts]) for name in _WAITS)
        return Tasks(**dict(zip(_FIGURES + _WAITS, (*figures, *waits), strict=True)))  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self.pattern)

    def repeated(self, sizes: Floats) -> "Tasks":
        """A copy of the DAG for each of `sizes`, which scales its tasks' own."""
        first = np.arange(len(sizes))[:, None] * len(self)

        def tiled(rows: Ragged) -> Ragged:
            return Ragged.from_lengths(
                (first + rows.values).ravel(), np.tile(rows.lengths, len(sizes))
            )

        return Tasks(
            pattern=np.tile(self.pattern, len(sizes)),
            size=np.outer(sizes, self.size).ravel(),
            protocol=np.tile(self.protocol, len(sizes)),
            delay=np.tile(self.delay, len(sizes)),
            start=np.tile(self.start, len(sizes)),
            after_sent=tiled(self.after_sent),
            after_arrived=tiled(self.after_arrived),
        )

    def shifted(self, patterns: ArrayLike, protocols: int) -> "Tasks":
        """The same tasks, for longer lists that have so many patterns and protocols before."""
        pattern = np.where(self.pattern == DELAY, DELAY, self.pattern + ints(patterns))
        return replace(self, pattern=pattern, protocol=self.protocol + protocols)

    def waiting(self, later: ArrayLike, earlier: ArrayLike) -> "Tasks":
        """The same tasks, where each of `later` also waits for its `earlier` to arrive."""
        rows, values = (end.ravel() for end in np.broadcast_arrays(ints(later), ints(earlier)))
        old = self.after_arrived
        after = Ragged.grouped(
            np.append(old.row_of_value, rows), np.append(old.values, values), len(self)
        )
        return replace(self, after_arrived=after)

    def enclosed(self) -> "Tasks":
        """The same DAG with a first task that all others follow, and a last that follows all."""
        tasks, marker = self, Tasks.delays(np.zeros(1))
        sources = np.flatnonzero(self.after_sent.lengths + self.after_arrived.lengths == 0)
        if sources.tolist() != [0]:
            tasks = Tasks.together([marker, tasks]).waiting(sources + 1, 0)
        sinks = np.flatnonzero(np.bincount(tasks.after_arrived.values, minlength=len(tasks)) == 0)
        if sinks.tolist() != [len(tasks) - 1]:
            tasks = Tasks.together([tasks, marker]).waiting(len(tasks), sinks)
        return tasks
