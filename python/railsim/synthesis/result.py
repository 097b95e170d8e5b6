"""The result of `synthesize`."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import polars as pl

from railsim._base.errors import InputError
from railsim._base.units import format_size, format_time
from railsim.synthesis.synthesized import SynthesizedStage
from railsim.workloads import Result

if TYPE_CHECKING:
    from altair import TopLevelMixin


@dataclass(frozen=True, eq=False, repr=False)
class Synthesis(Result):
    """The best schedule that `synthesize` found, with its time and how it was found.

    It is a `Result` with a few more attributes.

    Attributes:
        method: The method whose schedule won, or the name of the built-in algorithm that no method
            beat.
        gap: How far the time is above the lower bound, as `time` / `lower_bound` − 1. The bound
            leaves out the collective library's overheads, so those count towards the gap.
        chunks: The number of chunks that each shard is cut into. It is None for a built-in
            algorithm, which streams its data.
        sends: A table with a row for each send. It has the `chunk`, the GPUs `src` and `dst`, the
            `bytes`, the `links` on the path, and the seconds at which the send could `start`, was
            `sent` and had `arrived`. If a built-in algorithm won, reading it raises an
            `InputError`.
        solve_time: The seconds of wall time that the search took.
        schedule: The `Schedule`, which can be verified, exported to MSCCL or played again.
        time: The seconds until the last byte has arrived.
        lower_bound: A time in seconds that no schedule can beat on this fabric.
        op: The operation, such as "all_reduce".
        size: The size in bytes, as nccl-tests defines it.
        algorithm: The same as `method`.
        algbw: The algorithm bandwidth of nccl-tests, in bytes per second.
        busbw: The bus bandwidth of nccl-tests, in bytes per second.
        bottleneck: The kind of link that is busy longest, as in `Result`.
        bytes_sent: The bytes that all GPUs sent together.
        links: The cluster's table of links, with each link's `bytes` and `utilization`.
        border_bytes: A table of the bytes that each `part` of a mixed cluster `sent` and
            `received`.
        notes: Sentences on what the time rests on, with the most important first. If the method
            that was asked for ran out of time or was past its limits, a note at the front says so.

    Example:
        >>> ring = rs.torus((4,), bandwidth="25GB/s")
        >>> found = rs.synthesize(ring, "broadcast", "1GB", method="greedy", chunks=1)
        >>> sorted(found.sends.select("src", "dst").rows())
        [(0, 1), (0, 3), (1, 2)]
        >>> finer = rs.synthesize(ring, "broadcast", "1GB", method="greedy", chunks=64)
        >>> round(found.gap, 2), round(finer.gap, 2)
        (3.4, 0.14)
    """

    solve_time: float

    @property
    def method(self) -> str:
        return self.algorithm

    @cached_property
    def lower_bound(self) -> float:
        bound = self.request.lower_bound()
        # Rounding may put a schedule that meets the bound just below it.
        return self.time if bound * (1 - 1e-9) < self.time < bound else bound

    @property
    def gap(self) -> float:
        return max(self.time / self.lower_bound - 1, 0.0) if self.lower_bound else 0.0

    @property
    def chunks(self) -> int | None:
        stage = self.schedule.send_graph
        return stage.per_shard if isinstance(stage, SynthesizedStage) else None

    @cached_property
    def sends(self) -> pl.DataFrame:
        stage = self.schedule.send_graph
        if not isinstance(stage, SynthesizedStage):
            raise InputError(
                f"There is no table of sends, because the built-in algorithm {self.algorithm} won, "
                "and it streams its data. Use method='greedy', which sends chunks wherever the "
                "relay rule allows that."
            )
        paths = stage.paths
        # The first task only marks the start of the schedule.
        times = self.run.task_times().slice(1, len(stage.src))
        links = pl.DataFrame({"hop": paths.links.row_of_value, "link": paths.links.values})
        links_by_hop = links.group_by("hop", maintain_order=True).agg("link")["link"]
        return pl.DataFrame(
            {
                "chunk": stage.chunk,
                "src": paths.gpus[stage.src],
                "dst": paths.gpus[stage.dst],
                "bytes": stage.share * self.size,
                "links": links_by_hop.gather(stage.hop),
            }
        ).hstack(times)

    def chart(self) -> "TopLevelMixin":
        """Draws a timeline of the sends on each of the busiest links.

        Returns:
            An Altair chart. If a built-in algorithm won, it shows the use of links over time, as
            the chart of a `Result` does.

        Example:
            >>> ring = rs.torus((4,), bandwidth="25GB/s")
            >>> found = rs.synthesize(ring, "all_gather", "1GB", method="greedy", chunks=2)
            >>> found.chart().save("sends.html")
        """
        from railsim.charts.synthesis import timeline

        return timeline(self)

    def _facts(self) -> dict[str, str]:
        facts = super()._facts()
        facts["gap"] = f"{self.gap:.2%}"
        facts["bytes sent"] = format_size(self.bytes_sent)
        if self.chunks:
            facts["chunks a shard"] = f"{self.chunks:,}"
        facts["found in"] = format_time(self.solve_time)
        return facts
