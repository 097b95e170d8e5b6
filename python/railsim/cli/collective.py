"""`railsim collective`: times one collective."""

from typing import Annotated

import polars as pl

from railsim import workloads
from railsim._base.choices import AlgorithmName
from railsim._base.units import format_bandwidth, format_size, format_time
from railsim.cli import options
from railsim.cli.clusters import ClusterOptions, with_cluster_options
from railsim.cli.output import ColumnFormats, Printer

_FIGURES = ("op", "size", "algorithm", "time", "lower_bound", "algbw", "busbw", "bottleneck")
_FORMATS: ColumnFormats = {
    "size": format_size,
    "time": format_time,
    "lower_bound": format_time,
    "algbw": format_bandwidth,
    "busbw": format_bandwidth,
}


@with_cluster_options
def collective(
    cluster_options: ClusterOptions,
    op: options.OpArgument,
    size: options.SizeArgument = "1GiB",
    ranks: options.RanksOption = None,
    root: options.RootOption = 0,
    algorithm: Annotated[
        AlgorithmName,
        options.choice("The algorithm. auto picks the software's fastest.", AlgorithmName),
    ] = "auto",
    routing: options.RoutingOption = None,
    seed: options.SeedOption = 0,
    tolerance: options.ToleranceOption = None,
    perfetto: options.PerfettoOption = None,
    as_json: options.JsonOption = False,
    as_csv: options.CsvOption = False,
) -> None:
    """Time one collective on one cluster.

    The network is rail-only unless --network or --cluster names another.
    """
    printer = Printer(as_json, as_csv)
    cluster = cluster_options.cluster(seed)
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
    written = [result.to_perfetto(perfetto)] if perfetto else []
    row = {"cluster": cluster.name, "ranks": result.schedule.n_ranks}
    row |= {name: getattr(result, name) for name in _FIGURES}
    printer.table(pl.DataFrame([row]), title=result._title(), formats=_FORMATS, sideways=True)
    printer.notes(result.notes, written=written)
