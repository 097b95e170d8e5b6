"""`railsim wiring`: lists what looks miswired in an operator's fabric."""

from pathlib import Path
from typing import Annotated

import polars as pl
import typer

import railsim as rs
from railsim._base.choices import OperationName
from railsim._base.units import format_time
from railsim.cli import options
from railsim.cli.output import Printer, summary_lines

_FORMATS = dict.fromkeys(
    ("cost", "cost_alone", "cost_unsteered"), lambda time: format_time(time) if time else "0"
)
_LEGEND = (
    '"Cost" is the time that this one repair would save today. "Cost alone" is the time that the '
    "finding would add if it were the only fault. Both assume software that steers traffic around "
    'a weak link. NCCL by itself does not, so it loses the "cost unsteered".'
)
_DOMAIN_HELP = options.variant(options.DomainOption).help


def wiring(
    file: Annotated[Path, typer.Argument(help="The output of ibnetdiscover, or a topology.conf.")],
    op: Annotated[
        OperationName, options.variant(options.OpOption, "The findings' costs are for it.")
    ] = "all_to_all",
    size: options.SizeOption = "1GiB",
    ranks: options.RanksOption = None,
    domain: Annotated[
        str, options.option(_DOMAIN_HELP, "--domain", "--like", panel=options.CLUSTER_PANEL)
    ] = "dgx-h100",
    domain_size: options.DomainSizeOption = None,
    hosts: Annotated[
        str | None,
        options.option("The hosts with GPUs, as a Slurm host list.", panel=options.CLUSTER_PANEL),
    ] = None,
    nics: Annotated[
        str | None,
        options.option(
            "The names of a host's compute NICs, in order.", panel=options.CLUSTER_PANEL
        ),
    ] = None,
    technology: options.TechnologyOption = None,
    queue_pairs: options.QueuePairsOption = None,
    routing: options.RoutingOption = None,
    seed: options.SeedOption = 0,
    save: Annotated[
        Path | None,
        options.option(
            "Write the cluster to this TOML file, which --cluster reads.",
            panel=options.OUTPUT_PANEL,
        ),
    ] = None,
    check: options.CheckOption = False,
    as_json: options.JsonOption = False,
    as_csv: options.CsvOption = False,
) -> None:
    """List what looks miswired in your fabric, and what each finding costs in time."""
    printer = Printer(as_json, as_csv)
    cluster = rs.read_cluster(
        file,
        like=rs.domain(domain, size=domain_size),
        hosts=hosts,
        nics=nics,
        technology=technology,
        queue_pairs=queue_pairs,
    )
    gpus = options.gpu_numbers(ranks, cluster)
    findings = rs.check_wiring(cluster, op, size, ranks=gpus, routing=routing, seed=seed)
    written = [cluster.to_toml(save)] if save else []
    printer.text(_conclusion(cluster, findings))
    if printer.is_for_programs:
        printer.table(findings)
    elif findings.height:
        printer.table(findings.select("detail", "kind", *_FORMATS), formats=_FORMATS)
    if findings.height:
        printer.text(_LEGEND)
    printer.text(*summary_lines(cluster))
    printer.notes(cluster.notes, written=written)
    if check and findings.height:
        raise typer.Exit(1)


def _conclusion(cluster: rs.Cluster, findings: pl.DataFrame) -> str:
    if cluster.inventory and cluster.inventory.survey.has_assumed_cables:
        return "The file lists no cables, so none was checked. ibnetdiscover's output lists them."
    if findings.is_empty():
        return "Nothing looks miswired."
    first = findings.row(0, named=True)
    return (
        f"As wired, the {first['workload']} {_outcome(first['time'])}. With everything repaired it "
        f"{_outcome(first['time_repaired'])}."
    )


def _outcome(time: float | None) -> str:
    return "has no route" if time is None else f"takes {format_time(time)}"
