"""`railsim synthesize`: searches for a fast schedule of one collective."""

import warnings
from functools import partial
from pathlib import Path
from typing import Annotated

import polars as pl

from railsim import synthesis
from railsim._base.choices import MscclRuntime, SynthesisMethod
from railsim._base.errors import TooLargeError
from railsim._base.notes import ProblemNote
from railsim._base.units import format_bandwidth, format_size, format_time
from railsim.cli import options
from railsim.cli.clusters import ClusterOptions, with_cluster_options
from railsim.cli.output import ColumnFormats, Printer
from railsim.synthesis.result import Synthesis

_FORMATS: ColumnFormats = {
    "size": format_size,
    "time": format_time,
    "lower_bound": format_time,
    "gap": "{:.2%}".format,
    "busbw": format_bandwidth,
    "bytes_sent": format_size,
    "solve_time": format_time,
}
_FIGURES = ("op", "size", "method", "chunks", "time", "lower_bound", "gap", "busbw", "bytes_sent")
_FEWER_CHUNKS = "The schedule has fewer chunks than would be fastest, so the runtime can hold it."


@with_cluster_options
def synthesize(
    cluster_options: ClusterOptions,
    op: options.OpArgument,
    size: options.SizeArgument = "1GiB",
    method: Annotated[
        SynthesisMethod, options.choice("How to search for the schedule.", SynthesisMethod)
    ] = "auto",
    time_limit: Annotated[float, options.option("The seconds that the search may take.")] = 10.0,
    chunks: Annotated[
        int | None,
        options.option("The pieces that each shard is cut into. By default the search chooses."),
    ] = None,
    ranks: options.RanksOption = None,
    root: options.RootOption = 0,
    seed: options.SeedOption = 0,
    msccl: Annotated[
        Path | None,
        options.option("Write the schedule to this file as MSCCL XML.", panel=options.OUTPUT_PANEL),
    ] = None,
    runtime: Annotated[
        MscclRuntime,
        options.choice(
            "The runtime that will load the XML.", MscclRuntime, panel=options.OUTPUT_PANEL
        ),
    ] = "azure",
    as_json: options.JsonOption = False,
    as_csv: options.CsvOption = False,
) -> None:
    """Find a fast schedule for one collective on one cluster.

    The network is rail-only unless --network or --cluster names another.
    """
    printer = Printer(as_json, as_csv)
    cluster = cluster_options.cluster(seed)
    search = partial(
        synthesis.synthesize,
        cluster,
        op,
        size,
        method=method,
        time_limit=time_limit,
        ranks=options.gpu_numbers(ranks, cluster),
        root=root,
        seed=seed,
    )
    result = search(chunks=chunks)
    export_notes: list[str] = []
    # Unless the user set the number of chunks, it is halved until the runtime can hold the program.
    n_chunks = result.chunks or 1
    while msccl:
        try:
            export_notes += _export(result, msccl, runtime)
            break
        except TooLargeError:
            if chunks or n_chunks == 1:
                raise
            n_chunks //= 2
            export_notes = [_FEWER_CHUNKS]
            result = search(chunks=n_chunks)
    row = {"cluster": cluster.name, "ranks": result.schedule.n_ranks}
    row |= {name: getattr(result, name) for name in (*_FIGURES, "solve_time")}
    printer.table(pl.DataFrame([row]), title=result._title(), formats=_FORMATS, sideways=True)
    printer.notes(result.notes, export_notes, written=[msccl] if msccl else [])


def _export(result: Synthesis, path: Path, runtime: MscclRuntime) -> list[str]:
    """Writes the MSCCL program, and returns the writer's warnings as notes."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        result.schedule.to_msccl(path, runtime=runtime)
    return [ProblemNote(warning.message) for warning in caught]
