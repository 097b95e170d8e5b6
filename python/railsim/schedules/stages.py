"""The stages of a schedule.

A stage describes its traffic twice: as a few patterns for the engine, and send by send for the
verifier. A law checks that both forms put the same bytes on every link.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, Ragged, floats, ints, sum_by_bin
from railsim.fabric import Fabric
from railsim.schedules.sends import Effect, Sends, areas
from railsim.schedules.tasks import Tasks
from railsim.schedules.traffic import Flows, Hops, Pattern, Steps, lockstep_flow


class LibraryCall(NamedTuple):
    """A call to the library of one partition, as part of a collective across several partitions."""

    partition: int
    op: str
    algorithm: str
    n_ranks: int
    n_domains: int = 1


class Copies(NamedTuple):
    """The shares of the size that a rank copies before and after it sends, with no overlap."""

    over_pcie: float = 0.0
    on_the_host: float = 0.0


NO_COPIES = Copies()


class Traffic(NamedTuple):
    """A pattern, with the facts that decide which protocols can carry it."""

    pattern: Pattern
    carrier: LibraryCall | str | None = None
    """Who carries it: one partition's library, or the backend of this name between partitions.

    None stands for the library that runs the whole schedule.
    """
    launches: bool = True
    """Whether each task that plays the pattern launches a kernel."""
    copies: Copies = NO_COPIES


class Stage(ABC):
    """A part of a schedule that starts once the data of the stage before it has arrived."""

    @property
    @abstractmethod
    def n_sends(self) -> int:
        """How many sends `to_sends` would list, or a little more."""

    @abstractmethod
    def to_sends(self) -> Sends:
        """Lists the stage's sends, for the verifier."""

    @abstractmethod
    def traffic(self) -> list[Traffic]:
        """Describes the stage as a few patterns, for the engine."""

    def tasks(self, traffic: list[Traffic]) -> Tasks:
        """Returns the tasks that play the traffic for a size of 1. By default all run at once."""
        return Tasks.of(np.arange(len(traffic)), 1.0, protocol=np.arange(len(traffic)))

    def volume(self) -> float:
        """Returns the bytes that all ranks and switches send, for each byte of the size."""
        return sum(traffic.pattern.volume for traffic in self.traffic())

    def check(self) -> None:  # noqa: B027
        """Raises `ScheduleError` for any mistake that replaying `to_sends` would not show."""

    def on(self, fabric: Fabric, gpus: Ints) -> "Stage":
        """Returns the stage as these GPUs play it. Only a stage that names links changes."""
        return self


class LockstepStage(Stage):
    """A stage that is pipelined in chunks so small that all its hops advance together."""

    @abstractmethod
    def pattern(self) -> Flows:
        """Returns the stage's hops as one flow."""

    @abstractmethod
    def mirrored(self) -> "LockstepStage":
        """Returns the reverse stage, which sums the data that this stage spreads."""

    def traffic(self) -> list[Traffic]:
        return [Traffic(replace(self.pattern(), is_ring_or_tree=True))]


@dataclass(frozen=True, eq=False)
class RingStage(LockstepStage):
    """A ring all-gather within each group of ranks, or with `reduces` a ring reduce-scatter."""

    groups: Ragged
    """The ranks of each ring, in order."""
    pieces: Floats
    """The region that each member of `groups` starts a gather with, or ends a reduction with."""
    steps: Steps
    reduces: bool = False

    @property
    def n_sends(self) -> int:
        return int(self.groups.lengths @ (self.groups.lengths - 1))

    def mirrored(self) -> "RingStage":
        return replace(self, reduces=True)

    def pattern(self) -> Flows:
        groups = self.groups
        area = areas(self.pieces)
        ring = groups.row_of_value
        successor = groups.next_in_row
        # A hop carries every piece except one. In a gather the receiver already has that piece,
        # and in a reduction the sender keeps it.
        skipped = area if self.reduces else area[successor]
        weight = sum_by_bin(ring, area, len(groups))[ring] - skipped
        return lockstep_flow(groups.values, groups.values[successor], weight, self.steps)

    def to_sends(self) -> Sends:
        groups = self.groups
        n_steps = groups.lengths[groups.row_of_value] - 1
        sends_by_member = Ragged.from_lengths(np.repeat(np.arange(len(n_steps)), n_steps), n_steps)
        sender = sends_by_member.values
        step = sends_by_member.place_in_row
        ring = groups.row_of_value[sender]
        place = groups.place_in_row[sender]
        ring_start = groups.offsets[ring]
        ring_length = groups.lengths[ring]
        # A gather begins with the sender's own piece, and a reduction with its predecessor's.
        first_piece = place - 1 if self.reduces else place
        return Sends.of(
            groups.values[sender],
            groups.values[ring_start + (place + 1) % ring_length],
            self.pieces[ints(ring_start + (first_piece - step) % ring_length)],
            step=step,
            effect=Effect.ADD if self.reduces else Effect.COPY,
        )


@dataclass(frozen=True, eq=False)
class ListedStage(LockstepStage):
    """A lockstep stage with few enough sends to list, such as a chain, a tree or a mesh."""

    sends: Sends
    steps: Steps

    @property
    def n_sends(self) -> int:
        return len(self.sends)

    def mirrored(self) -> "ListedStage":
        return replace(self, sends=self.sends.mirrored())

    def pattern(self) -> Flows:
        return self.sends.in_lockstep(self.steps)

    def to_sends(self) -> Sends:
        return self.sends


@dataclass(frozen=True, eq=False)
class PipelinedStage(LockstepStage):
    """Stages that overlap, because each passes a small chunk on as soon as it has that chunk."""

    stages: tuple[LockstepStage, ...]

    @property
    def n_sends(self) -> int:
        return sum(stage.n_sends for stage in self.stages)

    def mirrored(self) -> "PipelinedStage":
        return PipelinedStage(tuple(stage.mirrored() for stage in reversed(self.stages)))

    def pattern(self) -> Flows:
        patterns = [stage.pattern() for stage in self.stages]
        distinct: list[Hops] = []
        for hops in (pattern.hops for pattern in patterns):
            # Both halves of an all-reduce often take the same hops, which are then routed once.
            for index, earlier in enumerate(distinct):
                if np.array_equal(hops.src, earlier.src) and np.array_equal(hops.dst, earlier.dst):
                    distinct[index] = hops._replace(weight=hops.weight + earlier.weight)
                    break
            else:
                distinct.append(hops)
        src = ints(np.hstack([hops.src for hops in distinct]))
        dst = ints(np.hstack([hops.dst for hops in distinct]))
        weight = floats(np.hstack([hops.weight for hops in distinct]))
        steps = Steps(*np.sum([pattern.steps for pattern in patterns], axis=0))
        return Flows(np.ones(1), Hops(np.zeros(len(src), np.int64), src, dst, weight), steps=steps)

    def to_sends(self) -> Sends:
        return Sends.in_sequence([stage.to_sends() for stage in self.stages])


@dataclass(frozen=True, eq=False)
class ParallelStage(Stage):
    """A stage of patterns that start together and then advance at independent rates."""

    parts: list[Traffic]
    list_sends: Callable[[], Sends]
    max_sends: int
    exact_volume: float | None = None
    """The stage's volume, where adding up its patterns would count some pairs twice."""

    @property
    def n_sends(self) -> int:
        return self.max_sends

    def to_sends(self) -> Sends:
        return self.list_sends()

    def traffic(self) -> list[Traffic]:
        return self.parts

    def volume(self) -> float:
        return super().volume() if self.exact_volume is None else self.exact_volume
