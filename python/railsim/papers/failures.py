"""The Clos networks under failures, which the Rail-only paper discusses but does not simulate."""

from collections.abc import Callable

import polars as pl

from railsim._base.resources import data_table
from railsim.fabric import Cluster, fat_tree, rail_only, rail_optimized
from railsim.reliability import blast_radius, goodput
from railsim.training import Plan

_MODEL = "gpt-175b"
_PLAN = Plan(tp=8, pp=8, dp=16, global_batch=512)
FAILED_SHARE = 0.02
"""The share of parts that are dead in `mean_slowdowns`. It is the stored study's middle share."""
STUDY_GPUS = 8192
"""The size of the job in the stored failure study."""


def blast_radii() -> pl.DataFrame:
    """Returns the table of `blast_radius` for each network."""
    return _on_each_network(lambda cluster: blast_radius(cluster, _MODEL, _PLAN))


def month_of_training() -> pl.DataFrame:
    """Returns the mean of the trials of `goodput` for each network."""
    return _on_each_network(lambda cluster: goodput(cluster, _MODEL, _PLAN, days=30).mean())


def mean_slowdowns() -> pl.DataFrame:
    """Averages the stored study's trials on DGX H100s, by load, kind of dead part and network.

    The column `slowdown` is the extra time, as a share of that network's own healthy time.
    """
    trials = data_table("failure_study.csv").filter(
        domain_size=8, routing="spray", share=FAILED_SHARE
    )
    slowdown = pl.col("time") / pl.col("healthy_time") - 1
    cases = trials.group_by("load", "part", "network", maintain_order=True)
    return cases.agg(slowdown=slowdown.mean()).with_columns(pl.col("part").replace("nics", "NICs"))


def _on_each_network(make_table: Callable[[Cluster], pl.DataFrame]) -> pl.DataFrame:
    builders = (rail_only, rail_optimized, fat_tree)
    clusters = (builder("dgx-h100", gpus=_PLAN.n_gpus) for builder in builders)
    return pl.concat(
        make_table(cluster).with_columns(cluster=pl.lit(cluster.name)) for cluster in clusters
    )
