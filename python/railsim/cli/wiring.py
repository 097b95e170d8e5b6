"""`railsim wiring`: an operator's fabric, and what looks miswired in it."""

from pathlib import Path
from typing import Annotated

import polars as pl
import typer

import railsim as rs
from railsim._base.text import printable
from railsim._base.units import format_time
from railsim.cli import options
from railsim.cli.output import show

_FORMATS = dict.fromkeys(
    ("cost", "cost_alone", "cost_unsteered"), lambda time: format_time(time) if time else "0"
)


def wiring(
    file: Annotated[Path, typer.Argument(help="The output of ibnetdiscover, or a topology.conf.")],
    like: Annotated[
        str, typer.Option("--domain", "--like", help="The servers: a catalogue name.")
    ] = "dgx-h100",
    hosts: Annotated[str | None, typer.Option(help="The GPU hosts, as a Slurm host list.")] = None,
    nics: Annotated[str | None, typer.Option(help="A host's compute NICs, in order.")] = None,
    op: Annotated[str, typer.Option(help="The collective that the costs are for.")] = "all_to_all",
    size: Annotated[str, typer.Option(help="Its size.")] = "1GiB",
    ranks: options.Ranks = None,
    save: Annotated[
        Path | None, typer.Option(help="Write the cluster here as TOML, for --cluster.")
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Exit with 1 on any finding.")] = False,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
) -> None:
    """List what looks miswired in your fabric, and what each finding costs in time."""
    cluster = rs.read_cluster(file, like=like, hosts=hosts, nics=nics)
    table = rs.check_wiring(cluster, op, size, ranks=options.gpu_numbers(ranks, cluster))
    notes = [repr(cluster), _conclusion(cluster, table)]
    if save:
        notes.append(f"Wrote {cluster.to_toml(save)}")
    if as_json or as_csv:
        show(table, as_json=as_json, as_csv=as_csv, notes=notes)
    elif table.height:
        shown = table.select("detail", "kind", *_FORMATS)
        show(shown, as_json=False, as_csv=False, formats=_FORMATS, notes=notes)
    else:
        typer.echo(printable("\n".join(notes)))
    if check and table.height:
        raise typer.Exit(1)


def _conclusion(cluster: rs.Cluster, table: pl.DataFrame) -> str:
    if cluster.inventory and cluster.inventory.survey.has_assumed_cables:
        return "The file lists no cables, so none was checked. The output of ibnetdiscover does."
    if table.is_empty():
        return "Nothing looks miswired."
    workload, *times = table.select("workload", "time", "time_repaired").row(0)
    wired, mended = ("has no route" if t is None else f"takes {format_time(t)}" for t in times)
    return (
        f"As wired, the {workload} {wired}. With everything repaired it {mended}. The cost is what "
        "one repair saves today. The cost alone is what the finding would add as the only fault. "
        "Both assume software that steers traffic around a weak link. NCCL by itself does not, and "
        "loses the unsteered cost."
    )
