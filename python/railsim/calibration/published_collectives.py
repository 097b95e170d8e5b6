"""The published runs in `data/`, the fit of the catalogue to them, and its errors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from railsim import hardware
from railsim._base.columns import Floats, floats
from railsim._base.resources import data_table
from railsim.calibration.collectives import INSIDE, NETWORK, TREES, fit_constants
from railsim.calibration.measurements import MeasuredRun, healthy_cluster
from railsim.calibration.replay import Constants, ReplayedLog, with_library
from railsim.fabric import Cluster
from railsim.hardware.library import SAME_LINKS, Library, small_sizes_caveat
from railsim.schedules.goals import bus_factor

LARGE = 64 * 2**20
"""Across domains, errors below this size are counted apart."""
# How much healthy clusters of one kind differ.
_BETWEEN_CLUSTERS = 0.2
_RATES_INSIDE = ("efficiency_inside", "switch_share", TREES)
# Measured only at large sizes, these start from a relative, whose latencies they keep.
_RELATIVES = {"gb200-nvl72": "dgx-b200", "mi300x": "dgx-h100", "mi355x": "dgx-h100"}


@dataclass(frozen=True, eq=False)
class Published:
    name: str
    cluster: Cluster
    run: MeasuredRun
    is_healthy: bool = True

    @property
    def family(self) -> str:
        """The catalogue entry whose constants it uses."""
        return SAME_LINKS.get(self.cluster.domain.name, self.cluster.domain.name)

    @property
    def domains(self) -> int:
        return self.run.count_domains(self.cluster.domain)


def published_runs() -> list[Published]:
    """The runs in `data/`, each on a rail-optimized cluster of its domain."""
    runs = []
    for row in data_table("nccl_runs.csv").to_dicts():
        points = data_table("nccl_times.csv").filter(run=row["run"]).sort("size_bytes")
        sizes, times = floats(points["size_bytes"]), floats(points["time_us"]) / 1e6
        run = MeasuredRun(row["op"], row["ranks"], None, sizes, times)
        rate = row["nic_gbps"] and f"{row['nic_gbps']}Gb/s"
        domain = hardware.domain(row["domain"], nic_bandwidth=rate)
        cluster = healthy_cluster(domain, run.count_domains(domain))
        runs.append(Published(row["run"], cluster, run, is_healthy=not row["fault"]))
    return runs


def fit_catalogue(runs: Sequence[Published]) -> dict[str, Library]:
    """Each family's constants from its runs in one domain, then the network's from all the rest.

    The network's are shared: NICs are alike, and they limit few runs of any one family.
    """
    fitted: dict[str, Library] = {}

    def fit(
        chosen: Sequence[Published], start: Library, free: Sequence[str], scatter: float = 0.05
    ) -> Constants:
        replays = [
            ReplayedLog(with_library(one.cluster, fitted.get(one.family, start)), one.run)
            for one in chosen
            if one.is_healthy
        ]
        return fit_constants(replays, start, free, scatter=scatter, least_gain=0) if replays else {}

    for family in sorted({one.family for one in runs if one.domains == 1} - set(_RELATIVES)):
        inside = [one for one in runs if one.family == family and one.domains == 1]
        fitted[family] = Library(**fit(inside, Library(), INSIDE))
    # A relative's rates inside need the network's constants, and then its runs add to those.
    for _ in range(2):
        across = [one for one in runs if one.family in fitted and one.domains > 1]
        network = fit(across, Library(), NETWORK, _BETWEEN_CLUSTERS)
        fitted = {family: replace(library, **network) for family, library in fitted.items()}
        for family, relative in _RELATIVES.items():
            if relative in fitted:
                caveat = small_sizes_caveat(family)
                own = [one for one in runs if one.family == family]
                rates = fit(own, fitted[relative], _RATES_INSIDE)
                fitted[family] = replace(fitted[relative], **rates, caveat=caveat)
    return fitted


def predictions(
    runs: Sequence[Published], libraries: Mapping[str, Library] | None = None
) -> pl.DataFrame:
    """Every row beside `rs.collective` and the baseline; by default on the catalogue as it is."""
    tables = []
    for one in runs:
        cluster = with_library(one.cluster, libraries[one.family]) if libraries else one.cluster
        run = one.run
        times = floats([result.time for result in run.played_on(cluster)])
        columns = {"run": one.name, "domain": cluster.domain.name, "domains": one.domains}
        figures = {
            "size": run.sizes,
            "time": run.times,
            "predicted_time": times,
            "baseline_time": baseline(one),
            "busbw": run.busbw(run.times),
            "predicted_busbw": run.busbw(times),
        }
        tables.append(pl.DataFrame(columns | {"op": run.op, "ranks": run.ranks} | figures))
    return pl.concat(tables)


def baseline(one: Published) -> Floats:
    """The textbook's latency plus bandwidth, on the catalogue's figures: a ring or an exchange."""
    domain, run = one.cluster.domain, one.run
    nics = domain.nic_bandwidth * min(domain.nics, run.ranks // one.domains)
    inside = run.sizes * bus_factor(run.op, run.ranks) / domain.hb_bandwidth
    hop = 2 * (domain.hb_latency if one.domains == 1 else domain.nic_latency)
    if run.op == "all_to_all":
        leaving = run.sizes * run.ranks / one.domains * (1 - 1 / one.domains)
        return hop + np.maximum(inside / one.domains, leaving / nics)
    steps = (run.ranks - 1) * (2 if run.op == "all_reduce" else 1)
    return steps * hop + inside * max(1.0, domain.hb_bandwidth / nics * (one.domains > 1))


def left_out(runs: Sequence[Published], by: Callable[[Published], object]) -> pl.DataFrame:
    """`predictions` for each group of runs, from a fit that saw none of that group.

    Runs whose group is None, False or 0 are never left out.
    """
    tables = []
    for group in dict.fromkeys(filter(None, map(by, runs))):
        unseen = [one for one in runs if by(one) == group]
        libraries = fit_catalogue([one for one in runs if by(one) != group])
        tables.append(predictions(unseen, libraries))
    return pl.concat(tables)


def errors(rows: pl.DataFrame) -> pl.DataFrame:
    """The median and the 90th percentile of |predicted / measured − 1|, by span of the run."""
    spans = {1: "one domain", 2: "two domains", 3: "more domains", 4: "across, under 64 MiB"}
    # An all-gather's size is rounded down to whole shards.
    is_small = (pl.col("domains") > 1) & (pl.col("size") < LARGE * 0.999)
    judged = rows.with_columns(
        domains=pl.when(is_small).then(4).otherwise(pl.col("domains").clip(upper_bound=3))
    )
    span = pl.col("domains").replace_strict(spans).alias("span")
    figures = [pl.len().alias("rows")]
    for prefix, column in {"": "predicted_time", "baseline_": "baseline_time"}.items():
        error = (pl.col(column) / pl.col("time") - 1).abs()
        figures += [error.median().alias(f"{prefix}median")]
        figures += [error.quantile(0.9, "linear").alias(f"{prefix}p90")]
    return judged.sort("domains").group_by(span, maintain_order=True).agg(figures)
