"""`railsim collective`."""

from pathlib import Path
from typing import Annotated

import polars as pl
import typer

from railsim import workloads
from railsim._base.units import format_bandwidth, format_size, format_time
from railsim.cli import options
from railsim.cli.output import show

_FORMATS = {"size": format_size, "time": format_time, "lower_bound": format_time}
_FORMATS |= {"algbw": format_bandwidth, "busbw": format_bandwidth}


@options.with_cluster_options
def collective(
    given: options.ClusterOptions,
    op: options.Op,
    size: options.Size = "1GiB",
    ranks: options.Ranks = None,
    root: options.Root = 0,
    algorithm: Annotated[str, typer.Option(help="ring, tree, direct and so on.")] = "auto",
    routing: options.Routing = None,
    seed: options.Seed = 0,
    tolerance: options.Tolerance = None,
    trace: Annotated[Path | None, typer.Option(help="Write a Perfetto trace here.")] = None,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
) -> None:
    """Time one collective."""
    cluster = given.one()
    result = workloads.collective(
        cluster,
        op,
        size,
        ranks=options.gpu_numbers(ranks, cluster),
        root=root,
        algorithm=algorithm,
        routing=routing,
        seed=seed,
        tolerance=tolerance,
    )
    if trace:
        result.to_perfetto(trace)
    figures = ("op", "size", "algorithm", "time", "lower_bound", "algbw", "busbw", "bottleneck")
    row = {"cluster": cluster.name, "ranks": result.schedule.n_ranks}
    table = pl.DataFrame([row | {name: getattr(result, name) for name in figures}])
    show(
        table,
        as_json=as_json,
        as_csv=as_csv,
        formats=_FORMATS,
        sideways=True,
        notes=result.notes,
    )
