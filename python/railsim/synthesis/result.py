"""The result of a synthesis."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import polars as pl

from railsim._base.errors import InputError
from railsim._base.units import format_size, format_time
from railsim.synthesis.synthesized import Synthesized
from railsim.workloads import Result

if TYPE_CHECKING:
    from altair import TopLevelMixin


@dataclass(frozen=True, eq=False, repr=False)
class Synthesis(Result):
    """A collective's result, and how its schedule was found."""

    solve_time: float
    """The seconds that the search took."""

    @property
    def method(self) -> str:
        """The method whose schedule won, or the built-in algorithm that none of them beat."""
        return self.algorithm

    @cached_property
    def lower_bound(self) -> float:
        """A time that no schedule can beat. One that meets it is not below it by a rounding."""
        bound = self.request.lower_bound()
        return self.time if bound * (1 - 1e-9) < self.time < bound else bound

    @property
    def gap(self) -> float:
        """How far the time is above the lower bound, as a share of the bound."""
        return max(self.time / self.lower_bound - 1, 0.0) if self.lower_bound else 0.0

    @property
    def chunks(self) -> int | None:
        """How many chunks a shard is cut into. A built-in algorithm streams, and has None."""
        stage = self.schedule.send_graph
        return stage.per_shard if isinstance(stage, Synthesized) else None

    @cached_property
    def sends(self) -> pl.DataFrame:
        """One row for each send, with its GPUs, its rows in `links`, and the engine's times."""
        stage = self.schedule.send_graph
        if not isinstance(stage, Synthesized):
            raise InputError(
                f"The built-in {self.algorithm} won, and it streams rather than sending chunks. "
                "method='greedy' gives a schedule of sends wherever the relay rule allows one."
            )
        paths = stage.paths
        # The first task only marks the start of the schedule.
        times = self.run.task_times().slice(1, len(stage.src))
        links = pl.DataFrame({"hop": paths.links.row_of_value, "link": paths.links.values})
        of_hop = links.group_by("hop", maintain_order=True).agg("link")["link"]
        return pl.DataFrame(
            {
                "chunk": stage.chunk,
                "src": paths.gpus[stage.src],
                "dst": paths.gpus[stage.dst],
                "bytes": stage.share * self.size,
                "links": of_hop.gather(stage.hop),
            }
        ).hstack(times)

    def chart(self) -> "TopLevelMixin":
        """A timeline for each link."""
        from railsim.charts.synthesis import timeline

        return timeline(self)

    def _facts(self) -> dict[str, str]:
        facts = super()._facts() | {"gap": f"{self.gap:.2%}"}
        facts["bytes sent"] = format_size(self.bytes_sent)
        facts |= {"chunks a shard": f"{self.chunks:,}"} if self.chunks else {}
        facts["found in"] = format_time(self.solve_time)
        return facts
