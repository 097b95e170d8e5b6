"""`railsim tenants`: plays many jobs that share a cluster."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import polars as pl
import typer

from railsim import tenancy
from railsim._base.choices import DeepEpVersion
from railsim._base.errors import InputError
from railsim._base.files import write_atomically
from railsim._base.sheets import csv_text
from railsim._base.units import format_share, format_time
from railsim.cli import options
from railsim.cli.clusters import ClusterOptions, with_cluster_options
from railsim.cli.output import ColumnFormats, Printer, span
from railsim.pricing import load_prices
from railsim.tenancy.calls import run_jobs
from railsim.tenancy.jobs import check_jobs
from railsim.tenancy.reference import Reference
from railsim.tenancy.sites import SiteFinder
from railsim.workloads import Settings

_RANDOM_JOBS = "Random jobs, if there is no file"
_DEFAULT_DAYS = 7
_DEFAULT_LOAD = 0.9
_FORMATS: ColumnFormats = {
    **dict.fromkeys(["utilization", "efficiency", "share"], format_share),
    "wait": format_time,
    "slowdown": "{:.3f}".format,
    "stranded": "{:,.0f} GPUs".format,
}


@with_cluster_options
def tenants(
    cluster_options: ClusterOptions,
    jobs: Annotated[Path | None, typer.Argument(help=options.JOBS_HELP)] = None,
    placement: options.PlacementOption = "packed",
    reference: Annotated[
        str | None,
        options.option(
            "The catalogue name of the servers on which the jobs take their stated durations. "
            "By default they are the first cluster's servers."
        ),
    ] = None,
    deepep: Annotated[
        DeepEpVersion,
        options.choice(
            "The release of DeepEP that serving jobs use. The older one sends across rails.",
            DeepEpVersion,
        ),
    ] = "v2",
    days: Annotated[float, options.variant(options.DaysOption, panel=_RANDOM_JOBS)] = _DEFAULT_DAYS,
    load: Annotated[
        float,
        options.option("The share of the GPUs' time that jobs ask for.", panel=_RANDOM_JOBS),
    ] = _DEFAULT_LOAD,
    largest: Annotated[
        int | None, options.option("The most GPUs that one job asks for.", panel=_RANDOM_JOBS)
    ] = None,
    prices: options.PricesOption = None,
    routing: options.RoutingOption = None,
    seed: options.SeedOption = 0,
    draws: options.SpannedDrawsOption = 3,
    by_kind: Annotated[
        bool,
        options.option(
            "Print a row for each kind and size of job.", "--by-kind", panel=options.OUTPUT_PANEL
        ),
    ] = False,
    output: options.RowsFileOption = None,
    as_json: options.JsonOption = False,
    as_csv: options.CsvOption = False,
) -> None:
    """Share a cluster among many jobs, and show how much GPU time each network wastes."""
    printer = Printer(as_json, as_csv)
    as_wired = cluster_options.as_wired()
    if jobs and (days, load, largest) != (_DEFAULT_DAYS, _DEFAULT_LOAD, None):
        raise InputError(
            "--days, --load and --largest describe random jobs. Drop them, or drop the file."
        )
    price_list = load_prices(prices)
    gpus = min(cluster.n_gpus for cluster in as_wired)
    jobs_from_file = check_jobs(jobs, gpus) if jobs else None
    shared_reference = Reference.of(reference, cluster_options.with_faults(as_wired, seed)[0])

    def run_on_each_cluster(draw_seed: int) -> list[tenancy.Tenancy]:
        settings = Settings.checked(routing, draw_seed)
        mix = jobs_from_file or tenancy.job_mix(
            gpus=gpus, days=days, load=load, seed=draw_seed, largest=largest
        )
        checked_jobs = check_jobs(mix, gpus).with_deepep(deepep)
        runs = []
        for cluster in cluster_options.with_faults(as_wired, draw_seed):
            sites = SiteFinder(cluster, settings.for_comparing(cluster), shared_reference)
            runs.append(
                run_jobs(cluster, checked_jobs, sites, placement, settings.seed, prices=price_list)
            )
        return runs

    is_hashed = any(map(Settings.checked(routing).is_hashed_on, as_wired))
    is_random = not jobs or placement == "random" or is_hashed or bool(cluster_options.faults)
    is_printed = not (printer.is_for_programs or output or by_kind)
    seeds = options.seeds_to_run(seed, draws, is_random=is_random, is_printed=is_printed)
    all_draws = [run_on_each_cluster(draw_seed) for draw_seed in seeds]
    runs, *other_draws = all_draws
    written = []
    if output:
        job_rows = _by_cluster(runs, lambda run: run.jobs.drop("ranks"))
        written.append(write_atomically(output, csv_text(job_rows)))
    n_jobs = span([draw[0].jobs.height for draw in all_draws], None)
    # On a shared cluster, only a job's own GPUs forward its traffic.
    relay = runs[0].cluster.relay.replace("domain", "job")
    title = f"{n_jobs} jobs on {gpus:,} GPUs; {placement}; relay {relay}; DeepEP {deepep}"
    if is_random:
        title += f"; {options.describe_seeds(seeds)}"
    work_unit = runs[0].work_unit
    printer.table(
        _by_cluster(runs, (lambda run: run.summary) if by_kind else _totals),
        title=title,
        formats={**_FORMATS, "work_per_dollar": lambda work: f"{work:.4f} {work_unit}"},
        sideways=not by_kind,
        other_draws=[_by_cluster(draw, _totals) for draw in other_draws],
    )
    printer.notes(*(run.notes for draw in all_draws for run in draw), written=written)


def _by_cluster(
    runs: list[tenancy.Tenancy], make_table: Callable[[tenancy.Tenancy], pl.DataFrame]
) -> pl.DataFrame:
    """Joins a table from each run, with the name of the run's cluster in the first column."""
    return pl.concat(
        make_table(run).select(pl.lit(run.cluster.name).alias("cluster"), pl.all()) for run in runs
    )


def _totals(run: tenancy.Tenancy) -> pl.DataFrame:
    """Sums up a run in one row. The mean slowdown weighs each job that ran by its GPU time."""
    was_placed = pl.col("start").is_not_null()
    work = pl.col("gpus") * pl.col("duration") * was_placed
    return run.jobs.select(
        utilization=run.utilization,
        efficiency=run.efficiency,
        wait=pl.mean("wait"),
        slowdown=((work * pl.col("slowdown")).sum() / work.sum()).fill_nan(None),
        stranded=run.stranded,
        never_placed=pl.col("start").null_count(),
        work_per_dollar=run.work_per_dollar,
    )
