"""What `tenants` found."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from railsim._base.columns import Floats, Ragged, floats
from railsim._base.display import Summarized
from railsim._base.units import format_gigabits, format_share, format_time
from railsim.fabric import Cluster
from railsim.fabric.reach import rails_meet
from railsim.pricing import PricesLike
from railsim.pricing.ownership import Ownership
from railsim.tenancy.jobs import Jobs
from railsim.tenancy.reference import work_unit_of
from railsim.tenancy.scheduler import USES, History

if TYPE_CHECKING:
    from altair import TopLevelMixin

_INTERVALS = 200
_SIZE_BOUNDS = (1, 8, 64, 512)


@dataclass(frozen=True, eq=False, repr=False)
class Tenancy(Summarized):
    """Many jobs on one cluster. A job's work is its GPUs times its duration."""

    cluster: Cluster
    reference: Cluster
    """That on which the durations hold."""
    _jobs: Jobs
    _history: History
    _prices: PricesLike

    @cached_property
    def jobs(self) -> pl.DataFrame:
        """The table, with each job's `start`, `finish`, `wait`, `slowdown` and GPUs (`ranks`).

        `slowdown` is its running time over its duration. If it can never be placed, these are null
        and `notes` says why.
        """
        history, table = self._history, self._jobs.table
        start, finish = (
            pl.Series(times, nan_to_null=True) for times in (history.start, history.finish)
        )
        held = Ragged.from_rows(history.gpus.get(job, ()) for job in range(table.height))
        gpus = (
            pl.DataFrame({"row": held.row_of_value, "ranks": held.values})
            .group_by("row")
            .agg("ranks")
        )
        rows = pl.DataFrame({"row": np.arange(table.height)})
        return table.with_columns(start=start, finish=finish).with_columns(
            wait=pl.col("start") - pl.col("arrival"),
            slowdown=((pl.col("finish") - pl.col("start")) / pl.col("duration")).fill_nan(1.0),
            ranks=rows.join(gpus, "row", "left", maintain_order="left")["ranks"],
            notes=pl.Series([*map(history.refusals.get, range(table.height))], dtype=pl.String),
        )

    @property
    def time(self) -> float:
        """From the first arrival to the last finish."""
        return float(self._states[0, -1] - self._states[0, 0])

    @property
    def utilization(self) -> float:
        """The work finished, over what all the GPUs could have done in that time."""
        return self._work / (self.cluster.n_gpus * self.time) if self.time else 0.0

    @property
    def stranded(self) -> float:
        """The mean count of GPUs that stood free while the next job could not use them.

        There were enough of them, but not in slices that fit, or not with routes between them.
        """
        return float(self._gpu_seconds[2, -1] / self.time) if self.time else 0.0

    @property
    def efficiency(self) -> float:
        """The work finished, over the GPU time that the jobs held, stranded or were refused.

        GPUs that no job wanted do not count, so unlike `utilization` it says little of the load.
        """
        refused = self._asked - self._work
        claimed = self._gpu_seconds[:, -1].sum() + refused
        return float(self._work / claimed) if claimed else 1.0

    @property
    def work_unit(self) -> str:
        """Such as "H100 hours": those of one GPU of the reference."""
        return work_unit_of(self.reference.domain)

    @property
    def work_per_dollar(self) -> float:
        """Work for a dollar, in `work_unit`, if the cluster is kept busy at this `efficiency`.

        The dollars are for the servers, the network and their power, at `advise`'s defaults.
        """
        alive = np.count_nonzero(self.cluster.fabric.gpu_speed)
        dollars = Ownership.checked().dollars_an_hour(self.cluster, self._prices)
        return float(self.efficiency * alive / dollars)

    @property
    def summary(self) -> pl.DataFrame:
        """By kind and size: the jobs, their share of the work, their mean wait and slowdown.

        The slowdown is weighted by work.
        """
        labels = ["1", *(f"{low + 1}–{high}" for low, high in pairwise(_SIZE_BOUNDS))]
        labels.append(f"over {_SIZE_BOUNDS[-1]}")
        work, has_run = pl.col("gpus") * pl.col("duration"), pl.col("start").is_not_null()
        size = np.searchsorted(_SIZE_BOUNDS, self.jobs["gpus"])
        return (
            self.jobs.with_columns(size=size)
            .group_by("kind", "size")
            .agg(
                jobs=pl.len().cast(pl.Int64),
                never_placed=(~has_run).sum().cast(pl.Int64),
                share=work.sum() / (self._asked or 1.0),
                wait=pl.mean("wait"),
                slowdown=((work * pl.col("slowdown")).sum() / (work * has_run).sum()).fill_nan(
                    None
                ),
            )
            .sort("kind", "size")
            .with_columns(pl.col("size").replace_strict(dict(enumerate(labels))))
        )

    @property
    def timeline(self) -> pl.DataFrame:
        """The mean GPUs that were `working`, `slowed`, `stranded` or `idle`, in 200 intervals.

        A job on 100 GPUs with a slowdown of 1.25 counts as 80 working and 20 slowed. One that
        runs faster than on the reference counts as 100 working.
        """
        moments = self._states[0]
        edges = np.linspace(moments[0], moments[-1], _INTERVALS + 1)
        totals = floats([np.interp(edges, moments, seconds) for seconds in self._gpu_seconds])
        means = np.diff(totals) / (self.time / _INTERVALS or 1.0)
        idle = self.cluster.n_gpus - means.sum(axis=0)
        return pl.DataFrame(
            {"time": edges[:-1], **dict(zip(USES, means, strict=True)), "idle": idle}
        )

    @property
    def notes(self) -> tuple[str, ...]:
        """What its times rest on."""
        cluster, programs = self.cluster, set(self._jobs.programs)
        notes = [*self._jobs.notes, *cluster.notes]
        servers = self.reference.domain
        notes.append(
            f"Durations hold on a {self.reference.name} network of {servers.name} with NICs of "
            f"{format_gigabits(servers.nic_bandwidth)}, and work is in its {self.work_unit}."
        )
        if refused := len(self._history.refusals):
            notes.append(f"{refused:,} jobs can never be placed. The notes in `jobs` say why.")
        if any(one.gpus > 1 and not (one.plan or one.workload) for one in programs):
            notes.append("A job that brings no plan or workload runs one that is assumed.")
        versions = {one.deepep for one in programs if one.is_usual_serving}
        apart = not rails_meet(cluster, np.arange(cluster.n_gpus))
        if "v2" in versions:
            notes.append(
                "Serving uses DeepEP V2, at the measured speeds of V1's kernels for training, and "
                "keeps its KV caches on their rails."
            )
        elif versions and apart and cluster.relay in ("domain", "job"):
            notes.append("Serving is taken to forward between rails, which DeepEP V1 does not.")
        packets = cluster.fabric.packets
        if packets and packets.pause_buffer and packets.routing == "ecmp":
            notes.append("Jobs slow each other by sharing links. PFC's pauses are left out.")
        if not cluster.is_clos and len(cluster.fabric.direct_links):
            notes.append("In this graph, shortest paths may lead through other jobs' GPUs.")
        return tuple(notes)

    def chart(self) -> "TopLevelMixin":
        """What the GPUs did over time."""
        from railsim.charts.tenancy import timeline_chart

        return timeline_chart(self)

    @cached_property
    def _states(self) -> Floats:
        return floats(self._history.states).T

    @cached_property
    def _gpu_seconds(self) -> Floats:
        """For each of `USES`, its total up to each moment."""
        spent = self._states[1:, :-1] * np.diff(self._states[0])
        return np.column_stack([np.zeros(len(USES)), spent.cumsum(axis=1)])

    @cached_property
    def _asked(self) -> float:
        return float(self._jobs.work.sum())

    @cached_property
    def _work(self) -> float:
        return float(self._jobs.work[~np.isnan(self._history.start)].sum())

    def _title(self) -> str:
        where = f"{self.cluster.n_gpus:,} GPUs of {self.cluster.name}"
        return f"{self._jobs.table.height:,} jobs on {where}, over {format_time(self.time)}"

    def _facts(self) -> dict[str, str]:
        wait = self._history.start - self._jobs.arrival
        return {
            "utilization": format_share(self.utilization),
            "efficiency": format_share(self.efficiency),
            "mean wait": format_time(float(np.nansum(wait)) / max(len(self._history.gpus), 1)),
            "stranded": f"{self.stranded:,.1f} GPUs on average",
            "work per dollar": f"{self.work_per_dollar:.4f} {self.work_unit}",
            "timed together": f"{self._history.timings:,} times",
        }
