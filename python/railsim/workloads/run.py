"""The result of playing some workloads."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from railsim._base.columns import Floats, Ragged, floats
from railsim._base.display import Summarized
from railsim._base.files import FilePath
from railsim._base.notes import merge_notes
from railsim._base.text import made_unique
from railsim._base.units import format_time
from railsim.collectives.tuner import group_shapes
from railsim.engine.bounds import lower_bound
from railsim.engine.link_use import link_use
from railsim.engine.playback import Playback, play_tasks
from railsim.engine.settings import Settings
from railsim.fabric import Cluster
from railsim.schedules import Schedule
from railsim.schedules.tasks import Tasks
from railsim.workloads import run_notes
from railsim.workloads.assembly import Assembled
from railsim.workloads.ops import Ops

if TYPE_CHECKING:
    from altair import TopLevelMixin


@dataclass(frozen=True, eq=False, repr=False)
class Run(Summarized):
    """When each op of some workloads ran, and what each link carried. `simulate` returns a run.

    Attributes:
        time: The seconds until the last op finishes.
        ops: A table with a row for each op. `workload` is the name of the op's workload, and `op`
            is its number there. `kind` is "compute", "send" or the name of a collective operation.
            `tag` is its label, `size` its bytes, and `start` and `finish` are in seconds.
            `algorithm` is null for compute.
        links: The cluster's table of links with two more columns: the `bytes` of payload that each
            link carried, and its mean `utilization`, from 0 to 1.
        lower_bound: A time in seconds that no choice of algorithms can beat. It is the time of the
            workloads if every op takes only as long as its own lower bound.
        schedules: The distinct schedules that the collectives and sends ran.
        cluster: The cluster that the workloads ran on.
        notes: Sentences on what the times rest on, such as a framework that they need or a relay
            through another job's GPU. The most important come first.

    Example:
        >>> workload = rs.Workload("step")
        >>> backward = workload.compute(range(16), "10ms")
        >>> _ = workload.collective("all_reduce", "1GB", ranks=range(16), after=backward)
        >>> run = rs.simulate(rs.rail_only("dgx-h100", gpus=16).ideal(), workload)
        >>> run
        step on rail-only: 12.5 ms
          ops            2
          busiest links  domain
        >>> run.ops.select("kind", "start").rows()
        [('compute', 0.0), ('all_reduce', 0.01)]
    """

    cluster: Cluster
    workloads: tuple[Ops, ...]
    assembled: Assembled
    playback: Playback

    _internal = (
        "assembled",
        "finish",
        "playback",
        "settings",
        "start",
        "task_times",
        "transfer_spans",
        "workloads",
    )

    @property
    def time(self) -> float:
        return self.playback.time

    @property
    def settings(self) -> Settings:
        return self.playback.lowered.settings

    @cached_property
    def start(self) -> Floats:
        """When each op began, in the order of the rows of `ops`."""
        return self.playback.began[self.assembled.first_task]

    @cached_property
    def finish(self) -> Floats:
        """When each op finished, in the order of the rows of `ops`."""
        return self.playback.arrived[self.assembled.last_task]

    @cached_property
    def ops(self) -> pl.DataFrame:
        tables = [
            pl.DataFrame(
                {
                    "workload": pl.repeat(name, len(ops), dtype=pl.String, eager=True),
                    "op": np.arange(len(ops)),
                    "kind": ops.kinds,
                    "tag": pl.Series(ops.tags, dtype=pl.String).gather(ops.tag),
                    "size": np.where(ops.computes, 0.0, ops.amount),
                }
            )
            for name, ops in self._workloads_by_name.items()
        ]
        uses = self.assembled.uses
        # Compute uses no schedule, so it points at the null after the algorithms.
        algorithms = pl.Series([*(use.schedule.algorithm for use in uses), None], dtype=pl.String)
        use_of_op = np.full(len(self.start), len(uses))
        for number, use in enumerate(uses):
            use_of_op[use.ops] = number
        return pl.concat(tables).with_columns(
            start=self.start, finish=self.finish, algorithm=algorithms.gather(use_of_op)
        )

    @cached_property
    def links(self) -> pl.DataFrame:
        carried = self.playback.link_bytes
        possible = self.cluster.fabric.bandwidth * self.time
        utilization = np.divide(carried, possible, out=np.zeros_like(carried), where=possible > 0)
        return self.cluster.links.with_columns(bytes=carried, utilization=utilization)

    @property
    def schedules(self) -> tuple[Schedule, ...]:
        return tuple(dict.fromkeys(use.schedule for use in self.assembled.uses))

    @cached_property
    def lower_bound(self) -> float:
        is_compute = np.hstack([ops.computes for ops in self.workloads])
        compute_time = self.playback.tasks.delay[self.assembled.first_task]
        bounds = np.hstack([self._communication_bounds(ops) for ops in self.workloads])
        tasks = replace(
            Tasks.delays(np.where(is_compute, compute_time, bounds)),
            start=np.hstack([ops.start for ops in self.workloads]),
            after_arrived=Ragged.stacked([ops.after for ops in self.workloads]),
        )
        return play_tasks(self.playback.lowered, tasks, []).time

    @cached_property
    def notes(self) -> tuple[str, ...]:
        cluster = self.cluster
        lowered = self.playback.lowered
        pattern_edges = self.assembled.pattern_edges
        return merge_notes(
            cluster.notes_on(np.hstack([ops.gpus for ops in self.workloads])),
            run_notes.relay_notes(cluster, self._workloads_by_name, lowered, pattern_edges),
            run_notes.framework_notes(self.schedules, lowered),
            run_notes.evidence_notes(cluster, self.schedules),
            *(ops.notes for ops in self.workloads),
            run_notes.routing_notes(cluster, lowered),
            run_notes.shortcut_notes(self.playback),
        )

    def link_use(self, *, intervals: int = 50, per_link: bool = False) -> pl.DataFrame:
        """Tabulates how full the links are over the course of the run.

        The overhead of a protocol counts as use, so a link that is the bottleneck reads 1.

        Args:
            intervals: How many equal intervals the time is cut into.
            per_link: Whether to give a row to each link that carried anything, instead of a row to
                each kind of link.

        Returns:
            A table with the `start` and `end` of each interval in seconds, and the `mean` and
            `peak` utilization among the links of each `kind`, from 0 to 1. With `per_link`, it has
            the `utilization` of each `link` instead.

        Example:
            The NIC idles during 20 ms of compute, and is then full for 20 ms.

            >>> workload = rs.Workload()
            >>> _ = workload.send(0, 8, "1GB", after=workload.compute(0, "20ms"))
            >>> run = rs.simulate(rs.rail_only("dgx-h100", gpus=16).ideal(), workload)
            >>> run.link_use(intervals=2).filter(kind="nic")["peak"].round(2).to_list()
            [0.0, 1.0]
        """
        return link_use(self.playback, intervals, per_link)

    def to_perfetto(self, path: FilePath) -> Path:
        """Writes the ops and the use of links as a trace that ui.perfetto.dev can open.

        Args:
            path: The JSON file to write.

        Returns:
            The path of the file.

        Example:
            >>> workload = rs.Workload()
            >>> _ = workload.send(0, 8, "1GB")
            >>> run = rs.simulate(rs.rail_only("dgx-h100", gpus=16), workload)
            >>> run.to_perfetto("run.json").name
            'run.json'
        """
        from railsim.formats.traces.runs import write_ops

        return write_ops(path, {"": self})

    def chart(self) -> "TopLevelMixin":
        """Draws when each workload's ops ran, grouped by tag, or by kind if they have no tag.

        Returns:
            An Altair chart, which a notebook displays.

        Example:
            >>> workload = rs.Workload()
            >>> _ = workload.send(0, 8, "1GB", after=workload.compute(0, "20ms"))
            >>> run = rs.simulate(rs.rail_only("dgx-h100", gpus=16), workload)
            >>> run.chart().save("ops.html")
        """
        from railsim.charts.runs import ops_chart

        return ops_chart(self.ops, self._title())

    def transfer_spans(self) -> pl.DataFrame:
        """Returns the `pattern`, `bytes`, `start` and `end` of each transfer that uses a link."""
        playback = self.playback
        lowered = playback.lowered
        # The extra last entry stays zero, and delays pick it because their kind is −1.
        links_by_kind = np.bincount(
            lowered.classes.row_of_value,
            lowered.has_links[lowered.classes.values],
            len(lowered.size) + 1,
        )
        transfer = np.flatnonzero(links_by_kind[playback.kinds.values])
        return pl.DataFrame(
            {
                "pattern": playback.tasks.pattern[playback.kinds.row_of_value[transfer]],
                "bytes": playback.transfers.size[transfer],
                "start": playback.timeline.began[transfer],
                "end": playback.timeline.arrived[transfer],
            }
        )

    def task_times(self) -> pl.DataFrame:
        """Returns each task's `start`, and when its last byte was `sent` and had `arrived`."""
        playback = self.playback
        return pl.DataFrame(
            {"start": playback.began, "sent": playback.sent, "arrived": playback.arrived}
        )

    @cached_property
    def _workloads_by_name(self) -> dict[str, Ops]:
        names = made_unique(ops.name for ops in self.workloads)
        return dict(zip(names, self.workloads, strict=True))

    def _communication_bounds(self, ops: Ops) -> Floats:
        """Returns each op's lower bound. For speed, only one group of each shape is examined."""
        per_byte, latency = np.zeros((2, len(ops.calls)))
        for number in np.unique(ops.call[~ops.computes]):
            call = ops.calls[number]
            operation = call.operation
            first_groups, _ = group_shapes(self.cluster.fabric, call.groups)
            bounds = [
                lower_bound(self.cluster, operation.op, gpus, operation.root, operation.shares)
                for gpus in call.groups[first_groups]
            ]
            per_byte[number] = max(bound.per_byte for bound in bounds)
            latency[number] = max(bound.latency for bound in bounds)
        return floats(np.maximum(per_byte[ops.call] * ops.amount, latency[ops.call]))

    def _title(self) -> str:
        count = len(self.workloads)
        subject = self.workloads[0].name if count == 1 else f"{count:,} workloads"
        return f"{subject} on {self.cluster.name}: {format_time(self.time)}"

    def _facts(self) -> dict[str, str]:
        facts = {"ops": f"{len(self.start):,}"}
        if self.assembled.uses:
            facts["busiest links"] = self.playback.bottleneck
        return facts
