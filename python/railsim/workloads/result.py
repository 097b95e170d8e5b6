"""The result of a collective."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from railsim._base.display import Summarized
from railsim._base.files import FilePath
from railsim._base.notes import merge_notes
from railsim._base.units import format_bandwidth, format_size, format_time
from railsim.collectives.request import Request
from railsim.schedules import Schedule
from railsim.schedules.goals import bus_factor
from railsim.workloads.run import Run

if TYPE_CHECKING:
    from altair import TopLevelMixin


@dataclass(frozen=True, eq=False, repr=False)
class Result(Summarized):
    """The time of one collective that had the cluster to itself, and what each link carried.

    `collective`, `all_to_all_v`, `play` and `expert_exchange` return a result.

    Attributes:
        time: The seconds until the last byte has arrived.
        op: The operation, such as "all_reduce".
        size: The size in bytes, as nccl-tests defines it.
        algorithm: The name of the algorithm that ran.
        algbw: The algorithm bandwidth of nccl-tests, which is `size` / `time`, in bytes per second.
        busbw: The bus bandwidth of nccl-tests, in bytes per second. It scales `algbw` so that it
            can be compared with the bandwidth of a link.
        lower_bound: A time in seconds that no schedule can beat on this fabric.
        bottleneck: The kind of link that is busy longest, such as "nic" or "spine". It is
            "messages" if posting the messages takes longer, and "latency" if no link is used.
        bytes_sent: The bytes that all ranks sent together, with those from switches that reduce.
        links: The cluster's table of links with two more columns: the `bytes` of payload that each
            link carried, and its mean `utilization`, from 0 to 1.
        border_bytes: A table of the bytes that each `part` of a mixed cluster `sent` to the other
            parts and `received` from them. It has no rows on any other cluster.
        schedule: The `Schedule` that ran, which can be verified, exported or played again.
        notes: Sentences on what the time rests on, with the most important first.

    Example:
        >>> rs.collective(rs.rail_only("dgx-h100", gpus=32).ideal(), "all_gather", "1GiB")
        all_gather of 1 GiB on 32 GPUs of rail-only: 2.386 ms
          lower bound  2.08 ms
          algorithm    in_switch
          algbw        450 GB/s
          busbw        435.9 GB/s
          bottleneck   domain
    """

    request: Request
    run: Run
    remarks: tuple[str, ...] = field(default=(), kw_only=True)
    """Notes from the function that made the result, besides the notes of the run."""

    _internal = ("remarks", "request", "run")

    @property
    def schedule(self) -> Schedule:
        return self.run.schedules[0]

    @property
    def notes(self) -> tuple[str, ...]:
        return merge_notes(self.run.notes, self.remarks)

    @property
    def op(self) -> str:
        return self.request.op

    @property
    def size(self) -> float:
        return self.request.size

    @property
    def algorithm(self) -> str:
        return self.schedule.algorithm

    @property
    def time(self) -> float:
        return self.run.time

    @property
    def algbw(self) -> float:
        return self.size / self.time if self.time else 0.0

    @property
    def busbw(self) -> float:
        return self.algbw * bus_factor(self.op, self.schedule.n_ranks)

    @cached_property
    def lower_bound(self) -> float:
        return self.request.lower_bound()

    @property
    def bottleneck(self) -> str:
        return self.run.playback.bottleneck

    @property
    def bytes_sent(self) -> float:
        return self.schedule.volume * self.size

    @property
    def links(self) -> pl.DataFrame:
        return self.run.links

    @property
    def border_bytes(self) -> pl.DataFrame:
        sent, received = self.run.playback.link_bytes[self.request.cluster.fabric.border_links].T
        return pl.DataFrame({"part": np.arange(len(sent)), "sent": sent, "received": received})

    def link_use(self, *, intervals: int = 50, per_link: bool = False) -> pl.DataFrame:
        """Tabulates how full the links are over the course of the collective.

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
            >>> cluster = rs.rail_only("dgx-h100", gpus=16).ideal()
            >>> use = rs.collective(cluster, "all_to_all", "1GiB").link_use(intervals=1)
            >>> dict(zip(use["kind"], use["peak"].round(2)))
            {'domain': 0.19, 'nic': 1.0}
        """
        return self.run.link_use(intervals=intervals, per_link=per_link)

    def to_perfetto(self, path: FilePath) -> Path:
        """Writes the transfers and the use of links as a trace that ui.perfetto.dev can open.

        Args:
            path: The JSON file to write.

        Returns:
            The path of the file.

        Example:
            >>> result = rs.collective(rs.rail_only("dgx-h100", gpus=16), "all_reduce", "1GiB")
            >>> result.to_perfetto("all_reduce.json").name
            'all_reduce.json'
        """
        from railsim.formats.traces.runs import write_transfers

        return write_transfers(path, self.run, f"{self.algorithm} {self.op}")

    def chart(self) -> "TopLevelMixin":
        """Draws how full each kind of link is over time.

        Returns:
            An Altair chart of `link_use`, which a notebook displays.

        Example:
            >>> result = rs.collective(rs.rail_only("dgx-h100", gpus=16), "all_reduce", "1GiB")
            >>> result.chart().save("link_use.html")
        """
        from railsim.charts.runs import link_use_chart

        return link_use_chart(self.link_use(), self._title())

    def _title(self) -> str:
        where = f"{self.schedule.n_ranks:,} GPUs of {self.request.cluster.name}"
        return f"{self.op} of {format_size(self.size)} on {where}: {format_time(self.time)}"

    def _facts(self) -> dict[str, str]:
        facts = {
            "lower bound": format_time(self.lower_bound),
            "algorithm": self.algorithm,
            "algbw": format_bandwidth(self.algbw),
            "busbw": format_bandwidth(self.busbw),
            "bottleneck": self.bottleneck,
        }
        if self.request.spans_partitions:
            facts["between parts"] = format_size(round(self.border_bytes["sent"].sum()))
        return facts
