"""The schedule of a collective: its stages in order, and the goal that they must reach."""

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
from railsim.schedules.traffic import count_pattern_numbers
from railsim.schedules.verifier import refuse_too_many_moves, verify_sends


@dataclass(frozen=True, eq=False, repr=False)
class Schedule(Summarized):
    """How a collective moves its data between ranks, for any size.

    Take a schedule from a result's `schedule` or from `read_msccl`, or write your own with
    `Schedule.from_sends`. Time it with `play`, or pass it as the `algorithm` of `collective` or
    `Workload.collective`.

    Attributes:
        op: The operation that the schedule performs, such as "all_reduce".
        algorithm: The name of its algorithm, such as "ring".
        n_ranks: How many ranks take part.
        root: The rank at which a broadcast starts or a reduce ends.
        chunks: How many chunks the size is cut into so that the stages overlap. Only HetCCL
            pipelines its stages in this way, so every other schedule has 1.

    Example:
        >>> cluster = rs.rail_only("dgx-h100", gpus=16)
        >>> schedule = rs.collective(cluster, "all_reduce", "1GiB", algorithm="ring").schedule
        >>> schedule
        ring all_reduce on 16 ranks
          stages      1
          bytes sent  30 × the size
    """

    op: str
    algorithm: str
    n_ranks: int
    root: int
    stages: tuple[Stage, ...]
    """Each stage starts when all the data of the stage before it has arrived."""
    goal: Callable[[], Goal] | None
    """Builds the goal for the verifier. It is None if the stages check their own result."""
    shares: Floats | None = None
    """The [src, dst] matrix of an uneven all-to-all, as shares of the size."""
    partition_of: Ints | None = None
    """The partition of each rank, if the schedule crosses between partitions."""
    pipelines: bool = False
    """Whether the size may be cut into chunks, so that the stages overlap."""
    chunks: int = 1
    forbids_repeats: bool = True
    """Whether the verifier refuses a send of data that the receiver already holds."""
    protocol: str | None = None
    """The protocol that an imported program names. No other may carry the schedule."""
    by_framework: bool = False
    """Whether a framework builds it from several NCCL calls, because a single call has no route."""

    _internal = (
        "by_framework",
        "forbids_repeats",
        "goal",
        "in_chunks",
        "on",
        "partition_of",
        "pipelines",
        "protocol",
        "send_graph",
        "shares",
        "stage_of_traffic",
        "stages",
        "tasks_in",
        "to_sends",
        "traffic",
        "volume",
    )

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
        """Makes a schedule of your own algorithm, from a table of who sends which chunk to whom.

        The table is verified as it is read. The schedule runs as one kernel under NCCL's protocols.

        Args:
            op: The operation that the sends perform: "all_reduce", "all_gather", "reduce_scatter",
                "all_to_all", "broadcast", "reduce" or "send_recv". `collective` explains each.
            sends: A table with a row for each chunk that a rank sends, and these columns:

                - `step`: a whole number. A rank starts its sends of a step once it has received
                  everything that was sent to it in earlier steps.
                - `src` and `dst`: the sending and the receiving rank, counted from 0.
                - `chunk`: which chunk is sent, counted from 0.
                - `reduce` (optional): True if the receiver adds the chunk to its own copy.
                - `origin` (optional): in an all_to_all or a send_recv, the rank whose buffer
                  the chunk comes from. By default that is the sender.
            ranks: How many ranks take part.
            chunks: How many equal chunks the size is cut into. They are in rank order, so with 8
                ranks and 16 chunks, the shard of rank 1 is chunks 2 and 3.
            root: The rank at which a broadcast starts or a reduce ends.
            name: The name that results show as their `algorithm`.

        Returns:
            The verified schedule.

        Raises:
            ScheduleError: If the sends lose data, add it twice, or send it before it has arrived.
            InputError: If a column is missing or holds a value that is out of range.

        Example:
            A broadcast along a chain of three ranks:

            >>> import polars as pl
            >>> sends = pl.DataFrame({"step": [0, 1], "src": [0, 1], "dst": [1, 2], "chunk": 0})
            >>> rs.Schedule.from_sends("broadcast", sends, ranks=3, chunks=1, name="chain")
            chain broadcast on 3 ranks
              sends       2
              bytes sent  2 × the size
        """
        op = one_of("op", op, OPERATIONS)
        ranks = whole_number("ranks", ranks, least=2, most=MAX_GPUS)
        root = whole_number("root", root, least=0, most=ranks - 1)
        stage = stepped_sends(op, sends, ranks, whole_number("chunks", chunks, most=MAX_CHUNKS))
        goal = partial(goal_of, op, ranks, root)
        schedule = Schedule(
            op, string("name", name), ranks, root, (stage,), goal, forbids_repeats=False
        )
        schedule.verify()
        return schedule

    def verify(self) -> None:
        """Replays the schedule chunk by chunk, to check that it performs its operation.

        Raises:
            ScheduleError: If the schedule loses data, adds it twice, sends it before it has
                arrived, or deadlocks.
            InputError: If the schedule moves more than 50 million chunks.

        Example:
            >>> cluster = rs.rail_only("dgx-h100", gpus=16)
            >>> rs.collective(cluster, "all_gather", "1GiB").schedule.verify()  # raises nothing
        """
        if self.goal:
            verify_sends(self.goal(), self.to_sends(), forbids_repeats=self.forbids_repeats)
        for stage in self.stages:
            stage.check()

    def to_msccl(
        self,
        path: FilePath,
        *,
        runtime: MscclRuntime = "azure",
        protocol: MscclProtocol | None = None,
    ) -> Path:
        """Writes the schedule as an MSCCL program in XML.

        Args:
            path: The file to write.
            runtime: The runtime that will load the program, whose limits it must meet: "azure"
                for Azure's MSCCL executor, "rccl" for AMD's RCCL, or "microsoft" for
                microsoft/msccl.
            protocol: The NCCL protocol that the program names: "Simple" for the most bandwidth,
                "LL" for the least latency, or "LL128" for a balance of the two. By default an
                imported program keeps its protocol, and any other schedule gets "Simple".

        Returns:
            The path of the file.

        Raises:
            InputError: If the schedule spans vendors, or the runtime cannot express or hold it.

        Example:
            >>> cluster = rs.rail_only("dgx-h100", gpus=8)
            >>> ring = rs.collective(cluster, "all_gather", "1GiB", algorithm="ring").schedule
            >>> path = ring.to_msccl("ring.xml")
            >>> rs.read_msccl(path).op
            'all_gather'
        """
        from railsim.formats.msccl import write_msccl

        if self.partition_of is not None:
            raise InputError(
                f"This {self.algorithm} schedule spans vendors, but an MSCCL program runs on one "
                "vendor's GPUs. Export a schedule whose ranks are all in one part of the cluster."
            )
        return write_msccl(self, path, runtime, protocol)

    def to_sends(self) -> Sends:
        """Lists every send of every stage."""
        refuse_too_many_moves(sum(stage.n_sends for stage in self.stages))
        return Sends.in_sequence([stage.to_sends() for stage in self.stages])

    def on(self, fabric: Fabric, gpus: Ints) -> "Schedule":
        """Returns the schedule as these GPUs play it. See `Stage.on`."""
        stages = tuple(stage.on(fabric, gpus) for stage in self.stages)
        return self if stages == self.stages else replace(self, stages=stages)

    def in_chunks(self, chunks: int) -> "Schedule":
        """Returns the schedule with a record of how many chunks the tuner chose."""
        return self if chunks == self.chunks else replace(self, chunks=chunks)

    @property
    def send_graph(self) -> SendGraph | None:
        """The only stage of a schedule that lists every send, or None for a built-in algorithm."""
        return self.stages[0] if isinstance(self.stages[0], SendGraph) else None

    @property
    def traffic(self) -> list[Traffic]:
        """The traffic of all stages. A task's `protocol` is an index into this list."""
        return [traffic for of_stage in self._traffic_by_stage for traffic in of_stage]

    @property
    def stage_of_traffic(self) -> Ints:
        """The number of the stage that each entry of `traffic` belongs to."""
        return np.repeat(np.arange(len(self.stages)), [*map(len, self._traffic_by_stage)])

    def tasks_in(self, chunks: int) -> Tasks:
        """Returns the schedule's tasks for a size of 1 byte that is cut into chunks.

        A stage starts on a chunk once the stage before it has delivered that chunk, and once it
        has itself delivered the previous chunk. The result has one first and one last task.
        """
        tasks = self._tasks_of_one_chunk
        if chunks > 1:
            earlier = np.arange((chunks - 1) * len(tasks))
            same_task_of_next_chunk = earlier + len(tasks)
            tasks = tasks.repeated(np.full(chunks, 1 / chunks))
            tasks = tasks.with_dependencies(same_task_of_next_chunk, earlier)
        return tasks.with_one_source_and_sink()

    @cached_property
    def _tasks_of_one_chunk(self) -> Tasks:
        by_stage = []
        n_patterns = n_protocols = 0
        for stage, of_stage in zip(self.stages, self._traffic_by_stage, strict=True):
            by_stage.append(stage.tasks(of_stage).shifted(n_patterns, n_protocols))
            n_patterns += sum(count_pattern_numbers(traffic.pattern) for traffic in of_stage)
            n_protocols += len(of_stage)
        tasks = Tasks.together(by_stage)
        stage_ends = np.cumsum([len(stage_tasks) for stage_tasks in by_stage])[:-1]
        for earlier, later in pairwise(np.split(np.arange(len(tasks)), stage_ends)):
            tasks = tasks.with_dependencies(later[:, None], earlier)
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
        if self.pipelines:
            facts["chunks"] = str(self.chunks)
        facts["bytes sent"] = f"{self.volume:.4g} × the size"
        return facts
