"""A schedule: stages, their order, and the goal they must reach."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl

from railsim._base.checks import one_of, string, whole_number
from railsim._base.choices import MscclProtocol, MscclRuntime, OperationName
from railsim._base.columns import Floats, Ints
from railsim._base.display import Summarized
from railsim._base.errors import InputError
from railsim._base.files import FilePath
from railsim.fabric import Fabric
from railsim.hardware.catalogue import MAX_GPUS
from railsim.schedules.goals import OPERATIONS, Goal, goal_of
from railsim.schedules.send_graph import SendGraph
from railsim.schedules.send_table import MAX_CHUNKS, stepped_sends
from railsim.schedules.sends import Sends
from railsim.schedules.stages import Stage, Traffic
from railsim.schedules.tasks import Tasks
from railsim.schedules.traffic import count_patterns
from railsim.schedules.verifier import refuse_too_many, verify_sends


@dataclass(frozen=True, eq=False, repr=False)
class Schedule(Summarized):
    """How a collective moves its data between ranks, for any size.

    Take one from a result's `schedule` or from `read_msccl`, or write one with `from_sends`.
    """

    op: str
    algorithm: str
    n_ranks: int
    root: int
    stages: tuple[Stage, ...]
    """Each starts when all of the one before has arrived."""
    goal: Callable[[], Goal] | None
    """Who holds what before and after. None if its stages check their own result."""
    shares: Floats | None = None
    """The matrix of an uneven all-to-all, as shares of the size."""
    partition_of: Ints | None = None
    """Of each rank, if it was written to cross between partitions."""
    pipelines: bool = False
    """Whether the size may be cut into chunks, so that its stages overlap."""
    chunks: int = 1
    frugal: bool = True
    """Whether it would be a fault to send a rank what it already holds."""
    protocol: str | None = None
    """The only one that may carry it, if it is a program that names one."""
    by_framework: bool = False
    """Whether a framework builds it from several NCCL calls, because a single one has no route."""

    @staticmethod
    def from_sends(
        op: OperationName,
        sends: pl.DataFrame,
        *,
        ranks: int,
        chunks: int,
        root: int = 0,
        name: str = "custom",
    ) -> "Schedule":
        """Your own algorithm, from a table with a row for each chunk that a rank sends.

        A rank's sends of a step start when all that it was sent in earlier steps has arrived. A
        table that loses data, doubles it or sends it too early raises `ScheduleError`.

        Args:
            sends: has `step`, `src`, `dst` and `chunk`. Where `reduce` is true, the receiver adds
                the chunk to its own. In an all_to_all or a send_recv every rank has chunks of its
                own, and `origin` says whose one is, if not the sender's.
            chunks: how many equal parts the size is cut into. They are in rank order, so with 8
                ranks and 16 chunks, rank 1's shard is chunks 2 and 3.
            name: what results call the algorithm.
        """
        op, ranks = (
            one_of("op", op, OPERATIONS),
            whole_number("ranks", ranks, least=2, most=MAX_GPUS),
        )
        root = whole_number("root", root, least=0, most=ranks - 1)
        stage = stepped_sends(op, sends, ranks, whole_number("chunks", chunks, most=MAX_CHUNKS))
        goal, name = partial(goal_of, op, ranks, root), string("name", name)
        schedule = Schedule(op, name, ranks, root, (stage,), goal, frugal=False)
        schedule.verify()
        return schedule

    def verify(self) -> None:
        """Replays it chunk by chunk; raises `ScheduleError` on missing, doubled or early data."""
        if self.goal:
            verify_sends(self.goal(), self.to_sends(), frugal=self.frugal)
        for stage in self.stages:
            stage.check()

    def to_msccl(
        self,
        path: FilePath,
        *,
        runtime: MscclRuntime = "azure",
        protocol: MscclProtocol | None = None,
    ) -> Path:
        """Writes it as an MSCCL program, or says which of the runtime's limits it is past.

        Args:
            runtime: "azure" for Azure's executor, "rccl", or "microsoft" for microsoft/msccl.
            protocol: "Simple", "LL128" or "LL". By default an imported program's own, else Simple.
        """
        from railsim.formats.msccl import write_msccl

        if self.partition_of is not None:
            raise InputError(
                f"A {self.algorithm} schedule spans vendors, and MSCCL runs within one. "
                "Export a schedule whose ranks are in one part."
            )
        return write_msccl(self, path, runtime, protocol)

    def to_sends(self) -> Sends:
        """Every send, one by one."""
        refuse_too_many(sum(stage.n_sends for stage in self.stages))
        return Sends.in_sequence([stage.to_sends() for stage in self.stages])

    def on(self, fabric: Fabric, gpus: Ints) -> "Schedule":
        """The schedule as it is played by these GPUs."""
        stages = tuple(stage.on(fabric, gpus) for stage in self.stages)
        return self if stages == self.stages else replace(self, stages=stages)

    def in_chunks(self, chunks: int) -> "Schedule":
        return self if chunks == self.chunks else replace(self, chunks=chunks)

    @property
    def send_graph(self) -> SendGraph | None:
        """Its only stage, if that lists every send."""
        return self.stages[0] if isinstance(self.stages[0], SendGraph) else None

    @property
    def traffic(self) -> list[Traffic]:
        """The traffic of all its stages. A task's protocol is a place in this list."""
        return [one for stage in self._traffic_by_stage for one in stage]

    @property
    def stage_of(self) -> Ints:
        """The stage that each of `traffic` belongs to."""
        return np.repeat(np.arange(len(self.stages)), [*map(len, self._traffic_by_stage)])

    def tasks_in(self, chunks: int) -> Tasks:
        """Its tasks for a size of 1, cut into chunks. All follow the first; the last follows all.

        A task takes a chunk once the stage before has passed it on, and its own last one is done.
        """
        tasks = self._one_chunk
        if chunks > 1:
            earlier = np.arange((chunks - 1) * len(tasks))
            tasks = tasks.repeated(np.full(chunks, 1 / chunks)).waiting(
                earlier + len(tasks), earlier
            )
        return tasks.enclosed()

    @cached_property
    def _one_chunk(self) -> Tasks:
        parts, patterns, protocols = [], 0, 0
        for stage, traffic in zip(self.stages, self._traffic_by_stage, strict=True):
            parts.append(stage.tasks(traffic).shifted(patterns, protocols))
            patterns += sum(count_patterns(one.pattern) for one in traffic)
            protocols += len(traffic)
        tasks = Tasks.together(parts)
        ends = np.cumsum([len(part) for part in parts])[:-1]
        for earlier, later in pairwise(np.split(np.arange(len(tasks)), ends)):
            tasks = tasks.waiting(later[:, None], earlier)
        return tasks

    @property
    def volume(self) -> float:
        """The bytes that all ranks and switches send, for each byte of the size."""
        return sum(stage.volume() for stage in self.stages)

    @cached_property
    def _traffic_by_stage(self) -> list[list[Traffic]]:
        return [stage.traffic() for stage in self.stages]

    def _title(self) -> str:
        return f"{self.algorithm} {self.op} on {self.n_ranks:,} ranks"

    def _facts(self) -> dict[str, str]:
        facts = self.send_graph.facts() if self.send_graph else {"stages": str(len(self.stages))}
        facts |= {"chunks": str(self.chunks)} if self.pipelines else {}
        return facts | {"bytes sent": f"{self.volume:.4g} × the size"}
