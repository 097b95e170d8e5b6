"""The stages of a schedule. Each gives patterns for the engine, and sends for the verifier."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, Ragged, floats, ints, sum_by_bin
from railsim.fabric import Fabric
from railsim.schedules.sends import Effect, Sends, areas
from railsim.schedules.tasks import Tasks
from railsim.schedules.traffic import Flows, Hops, Pattern, Steps, lock_step


class LibraryCall(NamedTuple):
    """What one partition's own library is asked to do, within a collective across several."""

    partition: int
    op: str
    algorithm: str
    n_ranks: int
    n_domains: int = 1


class Copies(NamedTuple):
    """The shares of the size that a rank copies before and after some traffic, not beside it."""

    over_pcie: float = 0.0
    on_the_host: float = 0.0


NO_COPIES = Copies()


class Traffic(NamedTuple):
    """A pattern, and what decides its protocol."""

    pattern: Pattern
    carrier: LibraryCall | str | None = None
    """A call to one partition's library, the name of a backend between partitions, or None for
    the library that runs the whole schedule."""
    launches: bool = True
    """Whether each task of it starts a kernel."""
    copies: Copies = NO_COPIES


class Stage(ABC):
    """Traffic that starts once the stage before has arrived."""

    @property
    @abstractmethod
    def n_sends(self) -> int:
        """How many sends `to_sends` would list, or a little more."""

    @abstractmethod
    def to_sends(self) -> Sends:
        """The stage piece by piece."""

    @abstractmethod
    def traffic(self) -> list[Traffic]:
        """The stage as a few patterns."""

    def tasks(self, traffic: list[Traffic]) -> Tasks:
        """How its traffic is played for a size of 1. By default all of it runs side by side."""
        return Tasks.of(np.arange(len(traffic)), 1.0, protocol=np.arange(len(traffic)))

    def volume(self) -> float:
        """The bytes that all ranks and switches send, for each byte of the size."""
        return sum(one.pattern.volume for one in self.traffic())

    def check(self) -> None:  # noqa: B027
        """Raises `ScheduleError` for any fault that replaying `to_sends` would not show."""

    def on(self, fabric: Fabric, gpus: Ints) -> "Stage":
        """The stage as it is played by these GPUs. Only one that names links depends on them."""
        return self


class LockStep(Stage):
    """A pipelined stage: all its hops advance together."""

    @abstractmethod
    def pattern(self) -> Flows: ...

    @abstractmethod
    def mirrored(self) -> "LockStep":
        """The stage that sums what this one spreads."""

    def traffic(self) -> list[Traffic]:
        return [Traffic(replace(self.pattern(), in_channels=True))]


def steps_within(count: float, across: bool) -> Steps:
    return Steps(0, count) if across else Steps(count, 0)


@dataclass(frozen=True, eq=False)
class Ring(LockStep):
    """Each group passes its members' pieces around, until all have all, or each has its own sum."""

    groups: Ragged
    pieces: Floats
    """The region of each member."""
    steps: Steps
    reduces: bool = False

    @property
    def n_sends(self) -> int:
        return int(self.groups.lengths @ (self.groups.lengths - 1))

    def mirrored(self) -> "Ring":
        return replace(self, reduces=True)

    def pattern(self) -> Flows:
        groups, area = self.groups, areas(self.pieces)
        rows, following = groups.row_of_value, groups.next_in_row
        # A hop carries all the pieces but one: its receiver's own, or the sum its sender keeps.
        weight = sum_by_bin(rows, area, len(groups))[rows] - (
            area if self.reduces else area[following]
        )
        return lock_step(groups.values, groups.values[following], weight, self.steps)

    def to_sends(self) -> Sends:
        groups = self.groups
        turns = groups.lengths[groups.row_of_value] - 1
        sends = Ragged.from_lengths(np.repeat(np.arange(len(turns)), turns), turns)
        sender, step = sends.values, sends.place_in_row
        row, place = groups.row_of_value[sender], groups.place_in_row[sender]
        first, length = groups.offsets[row], groups.lengths[row]
        return Sends.of(
            groups.values[sender],
            groups.values[first + (place + 1) % length],
            self.pieces[ints(first + (place - step - self.reduces) % length)],
            step=step,
            effect=Effect.ADD if self.reduces else Effect.COPY,
        )


@dataclass(frozen=True, eq=False)
class Listed(LockStep):
    """A pipelined stage of few enough sends to list: chains, trees, meshes and switches."""

    sends: Sends
    steps: Steps

    @property
    def n_sends(self) -> int:
        return len(self.sends)

    def mirrored(self) -> "Listed":
        return replace(self, sends=self.sends.mirrored())

    def pattern(self) -> Flows:
        return self.sends.in_lock_step(self.steps)

    def to_sends(self) -> Sends:
        return self.sends


@dataclass(frozen=True, eq=False)
class Pipelined(LockStep):
    """Stages that overlap: each works on one small chunk while the next works on the last."""

    stages: tuple[LockStep, ...]

    @property
    def n_sends(self) -> int:
        return sum(stage.n_sends for stage in self.stages)

    def mirrored(self) -> "Pipelined":
        return Pipelined(tuple(stage.mirrored() for stage in reversed(self.stages)))

    def pattern(self) -> Flows:
        parts = [stage.pattern() for stage in self.stages]
        hops = [parts[0].hops]
        for later in (part.hops for part in parts[1:]):
            # Both halves of an all-reduce often take the same hops, which are then routed once.
            same = [i for i, hop in enumerate(hops) if _equal_ends(hop[1:3], later[1:3])]
            if same:
                hops[same[0]] = later._replace(weight=later.weight + hops[same[0]].weight)
            else:
                hops.append(later)
        src, dst, weight = (np.hstack([one[column] for one in hops]) for column in (1, 2, 3))
        joined = Hops(np.zeros(len(src), np.int64), ints(src), ints(dst), floats(weight))
        steps = Steps(*np.sum([part.steps for part in parts], axis=0))
        return Flows(np.ones(1), joined, steps=steps)

    def to_sends(self) -> Sends:
        return Sends.in_sequence([stage.to_sends() for stage in self.stages])


@dataclass(frozen=True, eq=False)
class SideBySide(Stage):
    """Patterns that start together and each go at their own rate."""

    parts: list[Traffic]
    list_sends: Callable[[], Sends]
    max_sends: int
    own_volume: float | None = None
    """Set where the volumes of its patterns would count some pairs twice."""

    @property
    def n_sends(self) -> int:
        return self.max_sends

    def to_sends(self) -> Sends:
        return self.list_sends()

    def traffic(self) -> list[Traffic]:
        return self.parts

    def volume(self) -> float:
        return super().volume() if self.own_volume is None else self.own_volume


def _equal_ends(some: tuple[object, ...], others: tuple[object, ...]) -> bool:
    return all(map(np.array_equal, some, others))  # type: ignore[arg-type]
