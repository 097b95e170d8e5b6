"""A DAG of tasks. A task plays a pattern of traffic with a size, or is only a delay."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from railsim._base.columns import Floats, Ints, Ragged, ints

DELAY = -1
"""The pattern number of a task that sends nothing and only takes time."""


class Dependencies(NamedTuple):
    """Edges of a DAG, in which node `later[i]` waits for node `earlier[i]`."""

    later: Ints
    earlier: Ints

    @staticmethod
    def joined(parts: Sequence["Dependencies"]) -> "Dependencies":
        """Joins lists of edges into one. Matrices of nodes are flattened."""
        return Dependencies(
            later=np.concatenate([part.later for part in parts], axis=None),
            earlier=np.concatenate([part.earlier for part in parts], axis=None),
        )

    def by_later(self, n_nodes: int) -> Ragged:
        """Lists for each node the nodes that it waits for."""
        return Ragged.grouped(self.later, self.earlier, n_nodes)


@dataclass(frozen=True, eq=False)
class Tasks:
    """A table with a row for each task."""

    pattern: Ints
    """The number of the lowered pattern that the task plays, or `DELAY`."""
    size: Floats
    """The bytes that the pattern's shares are multiplied by."""
    protocol: Ints
    """An index into the list of protocols that the tasks are played with."""
    delay: Floats
    """The seconds added between the sending of the task's last byte and its arrival."""
    start: Floats
    """The earliest moment at which the task may begin."""
    after_sent: Ragged
    """The tasks that must have sent their last byte before this task begins."""
    after_arrived: Ragged
    """The tasks whose last byte must have arrived before this task begins."""
    repeats: Floats | None = None
    """A factor on the task's bytes and latency. Set it last: joining or repeating DAGs drops it."""
    under_way: Floats | None = None
    """The seconds that the task has already run, if the tasks are the rest of an earlier run."""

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
        """Makes a task for each entry of `pattern`. A single value applies to every task."""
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
        """Makes independent tasks that only take time."""
        return Tasks.of(np.full(len(seconds), DELAY), 0.0, delay=seconds)

    @staticmethod
    def together(parts: Sequence["Tasks"]) -> "Tasks":
        """Joins several DAGs into one, with no dependency between them."""
        return Tasks(
            pattern=np.hstack([part.pattern for part in parts]),
            size=np.hstack([part.size for part in parts]),
            protocol=np.hstack([part.protocol for part in parts]),
            delay=np.hstack([part.delay for part in parts]),
            start=np.hstack([part.start for part in parts]),
            after_sent=Ragged.stacked([part.after_sent for part in parts]),
            after_arrived=Ragged.stacked([part.after_arrived for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.pattern)

    def repeated(self, sizes: Floats) -> "Tasks":
        """Makes an independent copy of the DAG for each of `sizes`, scaled by that size."""
        first_task = np.arange(len(sizes))[:, None] * len(self)

        def tiled(dependencies: Ragged) -> Ragged:
            awaited = (first_task + dependencies.values).ravel()
            return Ragged.from_lengths(awaited, np.tile(dependencies.lengths, len(sizes)))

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
        """Adds offsets to the pattern and protocol numbers, for use with longer lists of those."""
        pattern = np.where(self.pattern == DELAY, DELAY, self.pattern + ints(patterns))
        return replace(self, pattern=pattern, protocol=self.protocol + protocols)

    def with_dependencies(self, later: ArrayLike, earlier: ArrayLike) -> "Tasks":
        """Makes task `later[i]` also wait for `earlier[i]` to arrive. The two are broadcast."""
        waiting, awaited = (end.ravel() for end in np.broadcast_arrays(ints(later), ints(earlier)))
        after_arrived = Ragged.grouped(
            np.append(self.after_arrived.row_of_value, waiting),
            np.append(self.after_arrived.values, awaited),
            len(self),
        )
        return replace(self, after_arrived=after_arrived)

    def with_one_source_and_sink(self) -> "Tasks":
        """Adds empty tasks as needed, so that the DAG starts at task 0 and ends at its last."""
        tasks = self
        empty_task = Tasks.delays(np.zeros(1))
        sources = np.flatnonzero(self.after_sent.lengths + self.after_arrived.lengths == 0)
        if sources.tolist() != [0]:
            tasks = Tasks.together([empty_task, tasks]).with_dependencies(sources + 1, 0)
        sinks = np.flatnonzero(np.bincount(tasks.after_arrived.values, minlength=len(tasks)) == 0)
        if sinks.tolist() != [len(tasks) - 1]:
            tasks = Tasks.together([tasks, empty_task]).with_dependencies(len(tasks), sinks)
        return tasks
