"""The result of `tenants`."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from railsim._base.columns import Floats, Ragged, floats
from railsim._base.display import Summarized
from railsim._base.notes import EvidenceNote, ProblemNote, merge_notes
from railsim._base.units import format_gigabits, format_share, format_time
from railsim.fabric import Cluster
from railsim.fabric.reach import rails_meet
from railsim.pricing import PricesLike
from railsim.pricing.ownership import Ownership
from railsim.tenancy.jobs import CheckedJobs
from railsim.tenancy.reference import work_unit_of
from railsim.tenancy.scheduler import QueueHistory

if TYPE_CHECKING:
    from altair import TopLevelMixin

_TIMELINE_INTERVALS = 200
_SIZE_CLASS_LIMITS = (1, 8, 64, 512)


@dataclass(frozen=True, eq=False, repr=False)
class Tenancy(Summarized):
    """How many jobs fared on one shared cluster, and how much of its GPU time became work.

    `tenants` returns this result. A job's work is its GPUs times its duration on the reference.
    Compare networks by `efficiency` or `work_per_dollar`, because `utilization` also counts the
    GPUs that no job wanted.

    Attributes:
        cluster: The cluster that the jobs shared.
        reference: The cluster on which the jobs' durations hold.
        jobs: The table of jobs, with each job's `start`, `finish` and `wait` in seconds, its
            `slowdown`, and its GPUs in `ranks`. The slowdown is the running time divided by the
            duration, and is below 1 on a cluster that is faster than the reference. For a job that
            can never be placed these columns are null, and the column `notes` says why.
        summary: A table with a row for each `kind` and class of `size`. It has the number of
            `jobs`, how many were `never_placed`, their `share` of the work, their mean `wait` in
            seconds, and their mean `slowdown`, weighted by work.
        timeline: A table of 200 equal intervals, each with its start `time` in seconds and the mean
            number of GPUs that were `working`, `slowed`, `stranded` and `idle`. A job on 100 GPUs
            with a slowdown of 1.25 counts as 80 working and 20 slowed. If it runs faster than on
            the reference, it counts as 100 working.
        time: The seconds from the first arrival to the last finish.
        utilization: The work finished, as a share of what all GPUs could have done in `time`.
        stranded: The mean number of GPUs that stood free while the next job could not use them.
            There were enough GPUs for that job, but not in slices that fit it, or without routes
            between them.
        efficiency: The work finished, divided by the GPU time that jobs held, that was stranded,
            or that was asked for by jobs that could never be placed. It depends little on the
            load.
        work_per_dollar: The work done for a dollar, in `work_unit`, if the cluster is kept busy at
            this `efficiency` for its whole life. The dollars pay for the servers, the network and
            their power, at the default prices of `advise`.
        work_unit: The unit of work, which is an hour on one GPU of the reference, such as "H100
            hours".
        notes: Sentences on what the times rest on, with the most important first.

    Example:
        With 100 Gb/s NICs, a job on two servers runs slower than on the reference's 400 Gb/s.

        >>> servers = rs.domain("dgx-h100", nic_bandwidth="100Gb/s")
        >>> jobs = [{"arrival": 0, "gpus": 16, "duration": "1h", "kind": "moe"}]
        >>> shared = rs.tenants(rs.rail_optimized(servers, gpus=16), jobs)
        >>> round(shared.jobs["slowdown"][0], 2), round(shared.efficiency, 2)
        (2.41, 0.41)
    """

    cluster: Cluster
    reference: Cluster
    _jobs: CheckedJobs
    _history: QueueHistory
    _prices: PricesLike

    @cached_property
    def jobs(self) -> pl.DataFrame:
        history = self._history
        table = self._jobs.table
        job_numbers = range(table.height)
        gpus_by_job = Ragged.from_rows(history.gpus.get(job, ()) for job in job_numbers)
        gpu_lists = (
            pl.DataFrame({"row": gpus_by_job.row_of_value, "ranks": gpus_by_job.values})
            .group_by("row")
            .agg("ranks")
        )
        all_rows = pl.DataFrame({"row": np.arange(table.height)})
        timed = table.with_columns(
            start=pl.Series(history.start, nan_to_null=True),
            finish=pl.Series(history.finish, nan_to_null=True),
        )
        return timed.with_columns(
            wait=pl.col("start") - pl.col("arrival"),
            slowdown=((pl.col("finish") - pl.col("start")) / pl.col("duration")).fill_nan(1.0),
            ranks=all_rows.join(gpu_lists, "row", "left", maintain_order="left")["ranks"],
            notes=pl.Series([history.refusals.get(job) for job in job_numbers], dtype=pl.String),
        )

    @property
    def time(self) -> float:
        return float(self._event_times[-1] - self._event_times[0])

    @property
    def utilization(self) -> float:
        return self._finished_work / (self.cluster.n_gpus * self.time) if self.time else 0.0

    @property
    def stranded(self) -> float:
        return float(self._gpu_seconds["stranded"][-1] / self.time) if self.time else 0.0

    @property
    def efficiency(self) -> float:
        refused_work = self._requested_work - self._finished_work
        claimed = sum(totals[-1] for totals in self._gpu_seconds.values()) + refused_work
        return float(self._finished_work / claimed) if claimed else 1.0

    @property
    def work_unit(self) -> str:
        return work_unit_of(self.reference.domain)

    @property
    def work_per_dollar(self) -> float:
        working_gpus = np.count_nonzero(self.cluster.fabric.gpu_speed)
        dollars = Ownership.checked().dollars_an_hour(self.cluster, self._prices)
        return float(self.efficiency * working_gpus / dollars)

    @property
    def summary(self) -> pl.DataFrame:
        size_labels = ["1", *(f"{low + 1}–{high}" for low, high in pairwise(_SIZE_CLASS_LIMITS))]
        size_labels.append(f"over {_SIZE_CLASS_LIMITS[-1]}")
        size_class = np.searchsorted(_SIZE_CLASS_LIMITS, self.jobs["gpus"])
        work = pl.col("gpus") * pl.col("duration")
        has_run = pl.col("start").is_not_null()
        weighted_slowdown = (work * pl.col("slowdown")).sum() / (work * has_run).sum()
        return (
            self.jobs.with_columns(size=size_class)
            .group_by("kind", "size")
            .agg(
                jobs=pl.len().cast(pl.Int64),
                never_placed=(~has_run).sum().cast(pl.Int64),
                share=work.sum() / (self._requested_work or 1.0),
                wait=pl.mean("wait"),
                slowdown=weighted_slowdown.fill_nan(None),
            )
            .sort("kind", "size")
            .with_columns(pl.col("size").replace_strict(dict(enumerate(size_labels))))
        )

    @property
    def timeline(self) -> pl.DataFrame:
        times = self._event_times
        edges = np.linspace(times[0], times[-1], _TIMELINE_INTERVALS + 1)
        interval = self.time / _TIMELINE_INTERVALS or 1.0
        mean_gpus = {
            use: np.diff(np.interp(edges, times, totals)) / interval
            for use, totals in self._gpu_seconds.items()
        }
        idle = self.cluster.n_gpus - sum(mean_gpus.values())
        return pl.DataFrame({"time": edges[:-1], **mean_gpus, "idle": idle})

    @property
    def notes(self) -> tuple[str, ...]:
        cluster = self.cluster
        programs = set(self._jobs.programs)
        servers = self.reference.domain
        notes = [
            f"The jobs' durations hold on a {self.reference.name} network of {servers.name} with "
            f"NICs of {format_gigabits(servers.nic_bandwidth)}, and work is counted in "
            f"{self.work_unit} on that network."
        ]
        if refused := len(self._history.refusals):
            notes.append(
                ProblemNote(
                    f"{refused:,} of the jobs can never be placed. The notes column of the table "
                    "`jobs` says why."
                )
            )
        if any(program.gpus > 1 and not (program.plan or program.workload) for program in programs):
            notes.append("railsim assumes a plan for each job that has no plan or workload.")
        deepep_versions = {program.deepep for program in programs if program.is_default_serving}
        has_separate_rails = not rails_meet(cluster, np.arange(cluster.n_gpus))
        if "v2" in deepep_versions:
            notes.append(
                EvidenceNote(
                    "Serving jobs use DeepEP V2, and their KV caches stay on their rails. No "
                    "measurement backs V2, so it has the measured speeds of V1's training kernels."
                )
            )
        elif deepep_versions and has_separate_rails and cluster.relay in ("domain", "job"):
            notes.append(
                ProblemNote(
                    "railsim lets serving jobs forward traffic between rails, which the real "
                    "DeepEP V1 does not do."
                )
            )
        packets = cluster.fabric.packets
        if packets and packets.pause_buffer and packets.routing == "ecmp":
            notes.append("Jobs slow each other only by sharing links. PFC pauses are left out.")
        if not cluster.is_clos and len(cluster.fabric.direct_links):
            notes.append("On this network, a job's shortest paths may cross other jobs' GPUs.")
        return merge_notes(self._jobs.notes, cluster.notes, notes)

    def chart(self) -> "TopLevelMixin":
        """Draws how many GPUs were working, slowed, stranded and idle over time.

        Returns:
            An Altair chart of `timeline`, which a notebook displays.

        Example:
            >>> jobs = [{"arrival": 60 * job, "gpus": 8, "duration": "5min"} for job in range(4)]
            >>> rs.tenants(rs.rail_only("dgx-h100", gpus=16), jobs).chart().save("timeline.html")
        """
        from railsim.charts.tenancy import timeline_chart

        return timeline_chart(self)

    @cached_property
    def _event_times(self) -> Floats:
        return floats(self._history.event_times)

    @cached_property
    def _gpu_seconds(self) -> dict[str, Floats]:
        """For each use of GPUs, its total GPU seconds up to each of `_event_times`."""
        history = self._history
        uses = {"working": history.working, "slowed": history.slowed, "stranded": history.stranded}
        intervals = np.diff(self._event_times)
        return {
            use: np.append(0.0, np.cumsum(floats(gpus)[:-1] * intervals))
            for use, gpus in uses.items()
        }

    @cached_property
    def _requested_work(self) -> float:
        return float(self._jobs.work.sum())

    @cached_property
    def _finished_work(self) -> float:
        return float(self._jobs.work[~np.isnan(self._history.start)].sum())

    def _title(self) -> str:
        n_jobs = self._jobs.table.height
        jobs = "1 job" if n_jobs == 1 else f"{n_jobs:,} jobs"
        where = f"{self.cluster.n_gpus:,} GPUs of {self.cluster.name}"
        return f"{jobs} on {where}: {format_share(self.efficiency)} efficiency"

    def _facts(self) -> dict[str, str]:
        waits = self._history.start - self._jobs.arrival
        placed_jobs = len(self._history.gpus)
        return {
            "time": format_time(self.time),
            "utilization": format_share(self.utilization),
            "mean wait": format_time(float(np.nansum(waits)) / max(placed_jobs, 1)),
            "stranded": f"{self.stranded:,.1f} GPUs on average",
            "work per dollar": f"{self.work_per_dollar:.4f} {self.work_unit}",
            "contention timed": f"{self._history.timings:,} times",
        }
