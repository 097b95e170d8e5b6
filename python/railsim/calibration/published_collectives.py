"""Fits the catalogue to the published runs of nccl-tests in `data/`, and scores its predictions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from railsim import hardware
from railsim._base.columns import Floats, floats
from railsim._base.resources import data_table
from railsim.calibration.collectives import (
    DOMAIN_CONSTANTS,
    NETWORK_CONSTANTS,
    TREE_SHARE,
    fit_constants,
)
from railsim.calibration.measurements import MeasuredRun, healthy_cluster
from railsim.calibration.replay import LibraryConstants, ReplayedRun, with_library
from railsim.fabric import Cluster
from railsim.hardware.library import SAME_LINKS, Library, small_sizes_caveat
from railsim.schedules.goals import bus_factor

# Across domains, the errors below this size are reported separately.
_SMALL_SIZE_LIMIT = 64 * 2**20
_SPANS = ("one domain", "two domains", "more domains", "across, under 64 MiB")
# Healthy clusters of the same kind differ from each other by about this share.
_SCATTER_BETWEEN_CLUSTERS = 0.2
_DOMAIN_RATES = ("efficiency_inside", "switch_share", TREE_SHARE)
# These domains were measured only at large sizes. Each starts from the constants of a similar
# domain, and keeps that domain's latencies.
_LATENCY_LENDERS = {"gb200-nvl72": "dgx-b200", "mi300x": "dgx-h100", "mi355x": "dgx-h100"}


@dataclass(frozen=True, eq=False)
class PublishedNcclRun:
    """A row of `data/nccl_runs.csv`, with its times and the cluster that it is assumed to be on."""

    name: str
    cluster: Cluster
    run: MeasuredRun
    is_healthy: bool = True

    @property
    def family(self) -> str:
        """The catalogue entry whose constants the run's domain uses."""
        return SAME_LINKS.get(self.cluster.domain.name, self.cluster.domain.name)

    @property
    def domains(self) -> int:
        return self.run.count_domains(self.cluster.domain)


def published_runs() -> list[PublishedNcclRun]:
    """Reads the runs in `data/`, and puts each on a rail-optimized cluster of its domain."""
    runs = []
    for row in data_table("nccl_runs.csv").to_dicts():
        points = data_table("nccl_times.csv").filter(run=row["run"]).sort("size_bytes")
        sizes = floats(points["size_bytes"])
        times = floats(points["time_us"]) / 1e6
        run = MeasuredRun(row["op"], row["ranks"], None, sizes, times)
        nic_bandwidth = f"{row['nic_gbps']}Gb/s" if row["nic_gbps"] else None
        domain = hardware.domain(row["domain"], nic_bandwidth=nic_bandwidth)
        cluster = healthy_cluster(domain, run.count_domains(domain))
        runs.append(PublishedNcclRun(row["run"], cluster, run, is_healthy=not row["fault"]))
    return runs


def fit_catalogue(runs: Sequence[PublishedNcclRun]) -> dict[str, Library]:
    """Fits each family's constants to its runs in one domain, and the network's to all other runs.

    All families share the network's constants, because their NICs are alike, and because the NICs
    are the bottleneck in only a few runs of any one family.
    """
    libraries: dict[str, Library] = {}

    def fit(
        chosen: Sequence[PublishedNcclRun],
        start: Library,
        free: Sequence[str],
        scatter: float = 0.05,
    ) -> LibraryConstants:
        replays = []
        for published in chosen:
            if published.is_healthy:
                library = libraries.get(published.family, start)
                replays.append(ReplayedRun(with_library(published.cluster, library), published.run))
        return fit_constants(replays, start, free, scatter=scatter, min_gain=0) if replays else {}

    inside = [run for run in runs if run.domains == 1]
    for family in sorted({run.family for run in inside} - set(_LATENCY_LENDERS)):
        family_runs = [run for run in inside if run.family == family]
        libraries[family] = Library(**fit(family_runs, Library(), DOMAIN_CONSTANTS))
    # A family that borrows its latencies needs the network's constants before its rates can be
    # fitted. In the second round, its runs also help to fit the network's constants.
    for _ in range(2):
        across = [run for run in runs if run.family in libraries and run.domains > 1]
        network = fit(across, Library(), NETWORK_CONSTANTS, _SCATTER_BETWEEN_CLUSTERS)
        libraries = {family: replace(library, **network) for family, library in libraries.items()}
        for family, lender in _LATENCY_LENDERS.items():
            if lender in libraries:
                family_runs = [run for run in runs if run.family == family]
                rates = fit(family_runs, libraries[lender], _DOMAIN_RATES)
                caveat = small_sizes_caveat(family)
                libraries[family] = replace(libraries[lender], **rates, caveat=caveat)
    return libraries


def predictions(
    runs: Sequence[PublishedNcclRun], libraries: Mapping[str, Library] | None = None
) -> pl.DataFrame:
    """Returns each measured time beside the times from `collective` and from the baseline.

    `libraries` gives each family's constants. By default they are the catalogue's.
    """
    tables = []
    for published in runs:
        run = published.run
        cluster = published.cluster
        if libraries:
            cluster = with_library(cluster, libraries[published.family])
        times = floats([result.time for result in run.played_on(cluster)])
        columns = {
            "run": published.name,
            "domain": cluster.domain.name,
            "domains": published.domains,
            "op": run.op,
            "ranks": run.ranks,
            "size": run.sizes,
            "time": run.times,
            "predicted_time": times,
            "baseline_time": _baseline_times(published),
            "busbw": run.busbw(run.times),
            "predicted_busbw": run.busbw(times),
        }
        tables.append(pl.DataFrame(columns))
    return pl.concat(tables)


def _baseline_times(published: PublishedNcclRun) -> Floats:
    """Times a ring or a direct all-to-all as latency plus bandwidth, on the catalogue's figures."""
    domain = published.cluster.domain
    run = published.run
    n_domains = published.domains
    network_bandwidth = domain.nic_bandwidth * min(domain.nics, run.ranks // n_domains)
    time_inside = run.sizes * bus_factor(run.op, run.ranks) / domain.hb_bandwidth
    hop_latency = 2 * (domain.hb_latency if n_domains == 1 else domain.nic_latency)
    if run.op == "all_to_all":
        bytes_leaving = run.sizes * run.ranks / n_domains * (1 - 1 / n_domains)
        return hop_latency + np.maximum(time_inside / n_domains, bytes_leaving / network_bandwidth)
    steps = (run.ranks - 1) * (2 if run.op == "all_reduce" else 1)
    slowdown = max(1.0, domain.hb_bandwidth / network_bandwidth) if n_domains > 1 else 1.0
    return steps * hop_latency + time_inside * slowdown


def left_out_predictions(
    runs: Sequence[PublishedNcclRun], group_of: Callable[[PublishedNcclRun], object]
) -> pl.DataFrame:
    """Returns `predictions` for each group of runs, from a fit that saw no run of that group.

    Runs whose group is None, False or 0 are never left out, and get no rows.
    """
    tables = []
    for group in dict.fromkeys(filter(None, map(group_of, runs))):
        unseen = [run for run in runs if group_of(run) == group]
        libraries = fit_catalogue([run for run in runs if group_of(run) != group])
        tables.append(predictions(unseen, libraries))
    return pl.concat(tables)


def errors_by_span(rows: pl.DataFrame) -> pl.DataFrame:
    """Returns the median and the 90th percentile of |predicted / measured − 1|, for each span."""
    # An all-gather's size is rounded down to whole shards, so it may be just below the limit.
    is_small_across = (pl.col("domains") > 1) & (pl.col("size") < _SMALL_SIZE_LIMIT * 0.999)
    by_domains = pl.col("domains").clip(upper_bound=3) - 1
    span_number = pl.when(is_small_across).then(len(_SPANS) - 1).otherwise(by_domains)
    figures = [pl.len().alias("rows")]
    for prefix, column in {"": "predicted_time", "baseline_": "baseline_time"}.items():
        error = (pl.col(column) / pl.col("time") - 1).abs()
        figures.append(error.median().alias(f"{prefix}median"))
        figures.append(error.quantile(0.9, "linear").alias(f"{prefix}p90"))
    by_span = rows.group_by(span=span_number).agg(figures).sort("span")
    return by_span.with_columns(pl.col("span").replace_strict(dict(enumerate(_SPANS))))
