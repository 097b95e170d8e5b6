"""`railsim explain`: a log of nccl-tests beside the prediction."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import polars as pl
import typer
from rich import box
from rich.console import Console
from rich.table import Table

import railsim as rs
from railsim._base.units import format_bandwidth, format_size, format_time
from railsim.calibration.measurements import Given
from railsim.cli import options
from railsim.cli.output import show
from railsim.diagnosis.explanation import Explanation, explain_on
from railsim.diagnosis.gpu_names import Hardware
from railsim.diagnosis.verdict import Diagnosis

_BAR = 12
_MAX_HOSTS_PRINTED = 40


def explain(
    log: Annotated[
        Path, typer.Argument(help="The output of nccl-tests or rccl-tests, or a folder of such.")
    ],
    domain: Annotated[
        str | None, typer.Option(help="A catalogue name, where the log names no GPU: dgx-h100.")
    ] = None,
    cluster: Annotated[
        Path | None, typer.Option(help="A cluster file, ibnetdiscover's output or a topology.conf.")
    ] = None,
    op: Annotated[str | None, typer.Option(help="Where the log does not say.")] = None,
    ranks: Annotated[int | None, typer.Option(help="Where the log does not say.")] = None,
    hosts: Annotated[int | None, typer.Option(help="Where hosts were not full.")] = None,
    domain_size: Annotated[int | None, typer.Option(help="GPUs a domain, if not its own.")] = None,
    nics: Annotated[int | None, typer.Option(help="NICs in a domain.")] = None,
    nic_bandwidth: Annotated[str | None, typer.Option(help="Of one NIC: 200Gb/s.")] = None,
    check: Annotated[bool, typer.Option("--check", help="Exit with 1 unless healthy.")] = False,
    report: Annotated[Path | None, typer.Option(help="Write an HTML page with charts.")] = None,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
) -> None:
    """Say whether benchmark runs are healthy, and which causes or hosts are to blame."""
    changes = {"size": domain_size, "nics": nics, "nic_bandwidth": nic_bandwidth}
    if report and _is_an_input(report, log, cluster):
        raise rs.InputError(f"--report {report} would overwrite an input. Name another file.")
    given: rs.Cluster | rs.Domain | None = None if domain is None else rs.domain(domain)
    if cluster:
        given = _cluster_in(cluster, domain, changes)
    explanation = explain_on(Hardware(given, changes), log, Given.checked(op, ranks, hosts))
    _refuse_other_hardware(explanation, "--cluster" if cluster and not domain else "--domain")
    notes = [*explanation.notes]
    if report:
        notes.append(f"Wrote {_write_report(report, log.resolve().name, explanation)}")
    if not (as_json or as_csv):
        (_print_fleet if explanation.is_fleet else _print)(explanation, notes)
    elif explanation.is_fleet:
        show(
            explanation.verdicts, as_json=as_json, as_csv=as_csv, notes=_summary(explanation, notes)
        )
    else:
        verdicts = [line for run in explanation.runs for line in (run.verdict, *_advice(run))]
        show(explanation.table, as_json=as_json, as_csv=as_csv, notes=[*verdicts, *notes])
    # A log without times ends the command as any other unusable input does.
    if explanation.table.is_empty():
        raise typer.Exit(2)
    if check and not explanation.healthy:
        raise typer.Exit(1)


def _cluster_in(path: Path, domain: str | None, changes: Mapping[str, object]) -> rs.Cluster:
    """An operator's file does not name its servers, so only there --domain may."""
    if all(value is None for value in changes.values()):
        like = rs.domain(domain or "dgx-h100")
        cluster = rs.read_cluster(path, like=like)
        if domain is None or (cluster.inventory and cluster.domain.name == like.name):
            return cluster
    raise rs.InputError(
        "--cluster says what --domain, --domain-size, --nics and --nic-bandwidth would. "
        "Give the file or those."
    )


def _is_an_input(report: Path, log: Path, cluster: Path | None) -> bool:
    target = report.resolve()
    # An earlier report may lie among the logs, and be written again.
    among_logs = target.is_relative_to(log.resolve()) and target.suffix.lower() != ".html"
    return target in (log.resolve(), cluster and cluster.resolve()) or among_logs


def _refuse_other_hardware(explanation: Explanation, option: str) -> None:
    """In a fleet, a few hosts of another kind are a finding and not a mistake."""
    judged = [run for run in explanation.runs if run.busbw]
    others = [run for run in judged if run.status == "mismatched"]
    if others and len(others) > len(judged) / 2:
        raise rs.InputError(
            f"{option} contradicts the log. Correct it, or leave it out. {others[0].verdict}"
        )


def _print(explanation: Explanation, notes: list[str]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    for run in explanation.runs:
        console.print(run.title, style="bold")
        if not run.table.is_empty():
            console.print(_terminal_table(run))
        for line in [run.verdict, *_advice(run), ""]:
            console.print(line, soft_wrap=True)
    for note in filter(None, notes):
        console.print(note, soft_wrap=True)


def _print_fleet(explanation: Explanation, notes: list[str]) -> None:
    order = explanation.hosts["host"].to_list()
    if len(order) > _MAX_HOSTS_PRINTED:
        notes = (
            [*notes, "--report draws the matrix of pairs."] if explanation.pairs.height else notes
        )
    else:
        for (op,), pairs in explanation.pairs.group_by("op", maintain_order=True):
            typer.echo(
                "\n".join([f"{op}: busbw in GB/s, x if it failed", *_matrix(pairs, order), ""])
            )
    typer.echo("\n".join(_summary(explanation, notes)))


def _matrix(pairs: pl.DataFrame, order: list[str]) -> list[str]:
    """Its columns are the hosts too, by their number."""
    cells = {}
    for host, peer, busbw, failed in pairs.select("host", "peer", "busbw", "failed").iter_rows():
        text = "x" if failed else f"{busbw / 1e9:.{int(busbw < 9.95e9)}f}"
        cells[host, peer] = cells[peer, host] = text
    width, places = max(map(len, order)), range(1, len(order) + 1)
    rows = [("", "", places)] + [
        (str(place), host, [cells.get((host, peer), ".") for peer in order])
        for place, host in zip(places, order, strict=True)
    ]
    return [
        f"{place:>2} {host:<{width}}" + "".join(f" {cell:>3}" for cell in row)
        for place, host, row in rows
    ]


def _summary(explanation: Explanation, notes: list[str]) -> list[str]:
    return [*repr(replace(explanation, notes=())).split("\n"), *notes]


def _readable(run: Diagnosis) -> pl.DataFrame:
    return pl.DataFrame(
        {
            "size": format_size(row["size"]),
            "measured": format_time(row["time"]),
            "predicted": format_time(row["predicted_time"]),
            "bound": format_time(row["lower_bound"]),
            "busbw": format_bandwidth(row["busbw"]),
        }
        for row in run.table.iter_rows(named=True)
    )


def _terminal_table(run: Diagnosis) -> Table:
    readable, table = _readable(run), Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=0)
    for name in readable.columns:
        table.add_column(name, justify="right", no_wrap=True, min_width=10)
    table.add_column(" of predicted rate", no_wrap=True)
    shares = run.table["predicted_time"] / run.table["time"]
    for cells, share in zip(readable.iter_rows(), shares, strict=True):
        table.add_row(*cells, f"{share:5.0%} {'#' * round(min(share, 1.25) * _BAR)}")
    return table


def _advice(run: Diagnosis) -> list[str]:
    """The causes that fit. If none does and none was ruled out, the two that come nearest."""
    shown, lines = run.causes.filter("fits"), []
    if shown.is_empty() and not run.causes["evidence"].count():
        shown = run.causes[:2]
    for cause, least, most, fits, check, _ in shown.rows():
        span = " to ".join(dict.fromkeys(map(format_bandwidth, (least, most))))
        lines.append(f"  {'' if fits else 'Nearest: '}{cause} would give {span}. {check}")
    return lines


def _write_report(path: Path, name: str, explanation: Explanation) -> Path:
    from railsim.charts.measurements import explanation_chart
    from railsim.reports.blocks import Block, Heading
    from railsim.reports.page import write_page

    blocks: list[Block] = [explanation_chart(explanation)]
    if explanation.is_fleet:
        blocks += ["\n".join(_summary(explanation, [])[1:]), Heading("Hosts"), explanation.hosts]
        runs = explanation.verdicts.filter(pl.col("status") != "healthy")
        if runs.height:
            blocks += [Heading("Runs that are not healthy"), runs.select("file", "op", "verdict")]
    else:
        for run in explanation.runs:
            blocks += [Heading(run.title), run.verdict, *_advice(run), _readable(run)]
    return write_page(path, f"{name}, explained", blocks)
