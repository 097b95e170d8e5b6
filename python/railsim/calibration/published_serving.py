"""Reads the published measurements of serving, and predicts each with `serve`."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import polars as pl

from railsim import hardware
from railsim._base.divisors import ceil_div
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
        """The smallest rail-optimized cluster that holds the deployment."""
        domain = self.row["domain"]
        domain_size = hardware.domain(domain).size
        return _shared_cluster(domain, ceil_div(self.deployment.n_gpus, domain_size) * domain_size)

    @cached_property
    def requests(self) -> pl.DataFrame:
        lengths = {name: self.row[name] for name in ("input_tokens", "output_tokens", "spread")}
        return request_mix(count=self.row["requests"], **lengths)

    def predicted(self) -> Served:
        options = {name: self.row[name] for name in ("concurrency", "prefix_hits")}
        return serve(self.cluster, self.row["model"], self.deployment, self.requests, **options)


def measured_points() -> list[MeasuredPoint]:
    return [MeasuredPoint(row) for row in data_table("measured_serving.csv").to_dicts()]


@cache
def _shared_cluster(domain: str, gpus: int) -> Cluster:
    return rail_optimized(domain, gpus=gpus)
