"""Published points of serving, beside what railsim predicts for them."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import polars as pl

from railsim import hardware
from railsim._base.resources import data_table
from railsim.fabric import Cluster, rail_optimized
from railsim.serving import Deployment, Served, request_mix, serve


@dataclass(frozen=True, eq=False)
class MeasuredPoint:
    """A row of `data/measured_serving.csv`."""

    row: dict[str, Any]

    @cached_property
    def deployment(self) -> Deployment:
        return Deployment.from_row(self.row)

    @property
    def cluster(self) -> Cluster:
        size = hardware.domain(self.row["domain"]).size
        return _cluster(self.row["domain"], -(-self.deployment.n_gpus // size) * size)

    @cached_property
    def requests(self) -> pl.DataFrame:
        lengths = {name: self.row[name] for name in ("input_tokens", "output_tokens", "spread")}
        return request_mix(count=self.row["requests"], **lengths)

    def predicted(self) -> Served:
        options = {name: self.row[name] for name in ("concurrency", "prefix_hits")}
        return serve(self.cluster, self.row["model"], self.deployment, self.requests, **options)


def measured_points() -> list[MeasuredPoint]:
    return [*map(MeasuredPoint, data_table("measured_serving.csv").to_dicts())]


@cache
def _cluster(domain: str, gpus: int) -> Cluster:
    return rail_optimized(domain, gpus=gpus)
