"""What the engine gives back for some workloads."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from railsim._base.columns import Floats, Ints, Ragged, floats
from railsim._base.display import Summarized
from railsim._base.files import FilePath
from railsim._base.text import made_unique
from railsim._base.units import format_time
from railsim.collectives.candidates import IN_PHASES
from railsim.collectives.tuner import shapes
from railsim.engine.bounds import lower_bound
from railsim.engine.link_use import link_use
from railsim.engine.playback import Playback, play_tasks
from railsim.engine.settings import Settings
from railsim.fabric import Cluster
from railsim.hardware.library import MOST_MEASURED_RANKS
from railsim.schedules import Schedule
from railsim.schedules.tasks import Tasks
from railsim.workloads.assembly import Assembled
from railsim.workloads.ops import Ops

if TYPE_CHECKING:
    from altair import TopLevelMixin

_FAR = 4


@dataclass(frozen=True, eq=False, repr=False)
class Run(Summarized):
    """When each op of some workloads ran, and what each link carried. Times are in seconds."""

    cluster: Cluster
    workloads: tuple[Ops, ...]
    assembled: Assembled
    playback: Playback

    @property
    def time(self) -> float:
        """When the last op finishes."""
        return self.playback.time

    @property
    def settings(self) -> Settings:
        return self.playback.lowered.settings

    @cached_property
    def start(self) -> Floats:
        """When each op began, one workload after another."""
        return self.playback.began[self.assembled.first]

    @cached_property
    def finish(self) -> Floats:
        return self.playback.arrived[self.assembled.last]

    @cached_property
    def ops(self) -> pl.DataFrame:
        """A row for each op, with the name of its workload and its own number there.

        `kind` is "compute", "send" or the collective's name, and `size` is in bytes.
        """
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
            for name, ops in zip(self._names, self.workloads, strict=True)
        ]
        uses, use = self.assembled.uses, np.full(len(self.start), len(self.assembled.uses))
        for number, (_, ops) in enumerate(uses):
            use[ops] = number
        algorithms = pl.Series([*(one.schedule.algorithm for one in uses), None], dtype=pl.String)
        return pl.concat(tables).with_columns(
            start=self.start, finish=self.finish, algorithm=algorithms.gather(use)
        )

    @cached_property
    def links(self) -> pl.DataFrame:
        """The cluster's links, with the bytes that each carried and the share of it they used."""
        carried, possible = self.playback.link_bytes, self.cluster.fabric.bandwidth * self.time
        used = np.divide(carried, possible, out=np.zeros_like(carried), where=possible > 0)
        return self.cluster.links.with_columns(bytes=carried, utilization=used)

    @property
    def schedules(self) -> tuple[Schedule, ...]:
        """The schedules that its collectives and sends ran. Each can `verify()` itself."""
        return tuple(dict.fromkeys(use.schedule for use in self.assembled.uses))

    @cached_property
    def lower_bound(self) -> float:
        """A time that no choice of algorithms can beat: every op at its own bound, in its order."""
        took = self.playback.tasks.delay[self.assembled.first]
        own = zip(self.workloads, self.by_workload(took), strict=True)
        least = np.hstack([np.where(ops.computes, t, self._bounds_of(ops)) for ops, t in own])
        tasks = replace(
            Tasks.delays(least),
            start=np.hstack([ops.start for ops in self.workloads]),
            after_arrived=Ragged.stacked([ops.after for ops in self.workloads]),
        )
        return play_tasks(self.playback.lowered, tasks, []).time

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """What its times rest on."""
        gpus, lowered = np.hstack([ops.gpus for ops in self.workloads]), self.playback.lowered
        notes = [*self.cluster.notes_on(gpus), *self._borrowed_gpus(), *self._software_needed()]
        notes += self._beyond_measurements()
        notes += dict.fromkeys(note for ops in self.workloads for note in ops.notes)
        if lowered.cluster is not self.cluster:
            count = np.count_nonzero(
                lowered.cluster.fabric.bandwidth < self.cluster.fabric.bandwidth
            )
            notes.append(f"Recovery takes {count:,} slow links out of use, as that is faster.")
        if lowered.lacks_detours:
            notes.append("Some traffic is too large to plan detours for, and takes shortest paths.")
        notes += self._shortcuts()
        return tuple(notes)

    def link_use(self, *, intervals: int = 50, per_link: bool = False) -> pl.DataFrame:
        """How full the links are over time: the mean and the peak of each kind, or each link."""
        return link_use(self.playback, intervals, per_link)

    def to_perfetto(self, path: FilePath) -> Path:
        """Writes the ops and the link use as a trace for ui.perfetto.dev."""
        from railsim.formats.traces.runs import write_ops

        return write_ops(path, {"": self})

    def chart(self) -> "TopLevelMixin":
        """When each workload's ops ran, by tag or else by kind."""
        from railsim.charts.runs import ops_chart

        return ops_chart(self.ops, self._title())

    def by_workload(self, per_op: Floats) -> list[Floats]:
        return np.split(per_op, np.cumsum([len(ops) for ops in self.workloads])[:-1])

    def transfer_spans(self) -> pl.DataFrame:
        """The `pattern`, `bytes`, `start` and `end` of each kind of flow that uses a link."""
        playback, lowered = self.playback, self.playback.lowered
        kinds, timeline = playback.kinds, playback.timeline
        real_uses = np.bincount(
            lowered.classes.row_of_value,
            lowered.is_real[lowered.classes.values],
            len(lowered.size) + 1,
        )
        transfer = np.flatnonzero(real_uses[kinds.values])
        return pl.DataFrame(
            {
                "pattern": playback.tasks.pattern[kinds.row_of_value[transfer]],
                "bytes": playback.transfers.size[transfer],
                "start": timeline.began[transfer],
                "end": timeline.arrived[transfer],
            }
        )

    def task_times(self) -> pl.DataFrame:
        """For each task, its `start`, and when its last byte was `sent` and had `arrived`."""
        playback = self.playback
        return pl.DataFrame(
            {"start": playback.began, "sent": playback.sent, "arrived": playback.arrived}
        )

    @cached_property
    def _names(self) -> list[str]:
        return made_unique(ops.name for ops in self.workloads)

    def _bounds_of(self, ops: Ops) -> Floats:
        """Per op. One with several groups is bound by the first of each shape, for speed."""
        bounds = np.zeros((len(ops.calls), 2))
        for number in np.unique(ops.call[~ops.computes]):
            (op, root, shares, _), groups, _, _ = ops.calls[number]
            examples = groups[shapes(self.cluster.fabric, groups)[0]]
            each = [lower_bound(self.cluster, op, gpus, root, shares) for gpus in examples]
            bounds[number] = np.max(each, axis=0)
        per_byte, latency = bounds[ops.call].T
        return floats(np.maximum(per_byte * ops.amount, latency))

    def _borrowed_gpus(self) -> Iterator[str]:
        fabric, ends = self.cluster.fabric, self.assembled.pattern_ends
        for name, ops, first, end in zip(
            self._names, self.workloads, [0, *ends], ends, strict=False
        ):
            links = self.playback.lowered.links_of(np.arange(first, end))
            is_borrowed = np.zeros(fabric.n_nodes, np.bool_)
            is_borrowed[fabric.src[links]] = True
            # A NIC that several GPUs share belongs to them all.
            for own in (ops.gpus, fabric.gateway[ops.gpus], fabric.border_gateway[ops.gpus]):
                is_borrowed[own] = False
            is_borrowed[[*self.cluster.standby]] = False
            if len(borrowed := np.flatnonzero(is_borrowed[: fabric.n_gpus])):
                whose = f"The traffic of {name!r}" if len(self.workloads) > 1 else "Traffic"
                # In a torus or a plain graph, forwarding is part of the network under any rule.
                cure = " relay='nccl' and relay='job' forbid that." if self.cluster.is_clos else ""
                yield f"{whose} relays through {_counted(borrowed)} outside the job.{cure}"

    def _software_needed(self) -> Iterator[str]:
        built = (one for one in self.schedules if one.by_framework)
        for op, algorithm in dict.fromkeys((one.op, one.algorithm) for one in built):
            if algorithm in IN_PHASES:
                yield (
                    f"NCCL's own {op} has no route here. This is {algorithm}, which needs a "
                    "framework that makes a communicator for each domain and one for each rail, "
                    "and calls NCCL on them in turn."
                )
        if self.playback.lowered.phases.any():
            yield (
                "NCCL has no route for some messages. They need a framework that sends them to "
                "another GPU of the job, and from there onward in a second call."
            )

    def _shortcuts(self) -> Iterator[str]:
        lowered, doubt = self.playback.lowered, self.playback.timeline.doubt
        if len(lowered.summed):
            yield (
                "An all-to-all of equal flows was summed link by link. That is exact, except "
                "that all its flows have the latency of the farthest pair."
            )
        if doubt is not None and doubt <= lowered.tolerance:
            yield (
                f"The times are estimates, each within about {100 * lowered.tolerance:.3g}% of "
                "itself: crowded flows were played in steps of time. tolerance=0 is exact."
            )
        elif doubt is not None:
            yield (
                "The times are estimates, and some are very sensitive: crowded flows were played "
                f"in steps of time, and the last halving of those moved a finish by {doubt:.0%}."
            )
        if lowered.options.lists_streams and (lowered.crowds or len(lowered.summed)):
            yield "An all-to-all has too many flows to follow its pauses, so they are left out."

    def _beyond_measurements(self) -> Iterator[str]:
        largest = max(self.schedules, key=lambda schedule: schedule.n_ranks, default=None)
        if self.cluster.has_overheads and largest and largest.n_ranks > _FAR * MOST_MEASURED_RANKS:
            yield (
                f"The {largest.op} on {largest.n_ranks:,} ranks lies far beyond the measurements "
                f"behind NCCL's overheads, which reach {MOST_MEASURED_RANKS} ranks."
            )

    def _title(self) -> str:
        count = len(self.workloads)
        what = self.workloads[0].name if count == 1 else f"{count:,} workloads"
        return f"{what} on {self.cluster.name}: {format_time(self.time)}"

    def _facts(self) -> dict[str, str]:
        facts = {"ops": f"{len(self.start):,}", "time": format_time(self.time)}
        return facts | ({"busiest links": self.playback.bottleneck} if self.assembled.uses else {})


def _counted(gpus: Ints) -> str:
    if len(gpus) == 1:
        return f"GPU {gpus[0]}, which is"
    some = ", ".join(map(str, gpus[:8])) + (" and more" if len(gpus) > 8 else "")
    return f"{len(gpus):,} GPUs ({some}) that are"
