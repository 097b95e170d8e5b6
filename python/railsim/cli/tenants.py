"""`railsim tenants`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import polars as pl
import typer

from railsim import tenancy
from railsim._base.checks import one_of
from railsim._base.errors import InputError
from railsim._base.files import write_atomically
from railsim._base.sheets import csv_text
from railsim._base.units import format_share, format_time
from railsim.cli import options
from railsim.cli.output import show, span
from railsim.pricing import load_prices
from railsim.tenancy.calls import played
from railsim.tenancy.jobs import check_jobs
from railsim.tenancy.placement import PLACEMENTS
from railsim.tenancy.reference import Reference
from railsim.tenancy.sites import Sites
from railsim.workloads import Settings

_DRAWN = "Jobs to draw, if there is no file"
_FORMATS: dict[str, Callable[[Any], str]] = {
    **dict.fromkeys(["utilization", "efficiency", "share"], format_share),
    "wait": format_time,
    "slowdown": "{:.3f}".format,
    "stranded": "{:,.0f} GPUs".format,
}


@options.with_cluster_options
def tenants(
    given: options.ClusterOptions,
    jobs: Annotated[
        Path | None, typer.Argument(help="A CSV file, or the output of sacct --parsable2.")
    ] = None,
    placement: options.Placement = "packed",
    reference: Annotated[
        str | None,
        typer.Option(help="The catalogue's domain on which durations hold."),
    ] = None,
    deepep: Annotated[str, typer.Option(help="Serving's kernels: v2, or v1 across rails.")] = "v2",
    days: Annotated[float, typer.Option(rich_help_panel=_DRAWN)] = 7,
    load: Annotated[float, typer.Option(rich_help_panel=_DRAWN)] = 0.9,
    largest: Annotated[int | None, typer.Option(help="In GPUs.", rich_help_panel=_DRAWN)] = None,
    by_kind: Annotated[bool, typer.Option("--by-kind", help="A row a kind and size.")] = False,
    output: Annotated[Path | None, typer.Option(help="Write each job's fate here, as CSV.")] = None,
    prices: options.PricesFile = None,
    routing: options.Routing = None,
    seed: options.Seed = 0,
    draws: options.Draws = 3,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
) -> None:
    """Share a cluster among many jobs, and see what each network wastes."""
    built = given.built()
    if jobs and (days, load, largest) != (7, 0.9, None):
        raise InputError("--days, --load and --largest draw jobs. Leave them out, or the file.")
    placement, priced = one_of("placement", placement, PLACEMENTS), load_prices(prices)
    gpus = min(cluster.n_gpus for cluster in built)
    from_file = check_jobs(jobs, gpus) if jobs else None
    common = Reference.of(reference, given.drawn(built, seed)[0])

    def draw(seed: int) -> list[tenancy.Tenancy]:
        clusters, settings = given.drawn(built, seed), Settings.checked(routing, seed)
        mix = from_file or tenancy.job_mix(
            gpus=gpus, days=days, load=load, seed=seed, largest=largest
        )
        checked = check_jobs(mix, gpus).with_deepep(deepep)
        return [
            played(
                one,
                checked,
                Sites(one, settings.fair_to(one), common),
                placement,
                settings.seed,
                prices=priced,
            )
            for one in clusters
        ]

    is_hashed = any(map(Settings.checked(routing).is_hashed_on, built))
    is_random = placement == "random" or is_hashed or bool(given.faults)
    seeds, drawn = options.seeds_shown(
        seed,
        draws,
        is_drawn=is_random or not jobs,
        is_printed=not (as_json or as_csv or output or by_kind),
    )
    runs, *others = every = [draw(one) for one in seeds]
    notes = [*dict.fromkeys(note for some in every for run in some for note in run.notes)]
    if output:
        fates = _stacked(runs, lambda run: run.jobs.drop("ranks"))
        notes.append(f"Wrote {write_atomically(output, csv_text(fates))}")
    count = span([some[0].jobs.height for some in every], None)
    relay = runs[0].cluster.relay
    title = f"{count} jobs on {gpus:,} GPUs; {placement}; relay {relay.replace('domain', 'job')}"
    show(
        _stacked(runs, (lambda run: run.summary) if by_kind else _totals),
        as_json=as_json,
        as_csv=as_csv,
        title=f"{title}; DeepEP {deepep}{drawn}",
        formats=_FORMATS | {"work_per_dollar": f"{{:.4f}} {runs[0].work_unit}".format},
        sideways=not by_kind,
        notes=notes,
        other_draws=[_stacked(some, _totals) for some in others],
    )


def _stacked(
    runs: list[tenancy.Tenancy], table_of: Callable[[tenancy.Tenancy], pl.DataFrame]
) -> pl.DataFrame:
    return pl.concat(
        table_of(run).select(pl.lit(run.cluster.name).alias("cluster"), pl.all()) for run in runs
    )


def _totals(run: tenancy.Tenancy) -> pl.DataFrame:
    work = pl.col("gpus") * pl.col("duration") * pl.col("start").is_not_null()
    return run.jobs.select(
        utilization=run.utilization,
        efficiency=run.efficiency,
        wait=pl.mean("wait"),
        slowdown=((work * pl.col("slowdown")).sum() / work.sum()).fill_nan(None),
        stranded=run.stranded,
        never_placed=pl.col("start").null_count(),
        work_per_dollar=run.work_per_dollar,
    )
