"""`railsim explain`: sets a log of nccl-tests beside railsim's prediction."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import polars as pl
import typer
from rich import box
from rich.console import Console
from rich.table import Table

import railsim as rs
from railsim._base.choices import OperationName
from railsim._base.units import format_bandwidth, format_size, format_time
from railsim.calibration.measurements import RunDefaults
from railsim.cli import options
from railsim.cli.options import CLUSTER_PANEL, option, variant
from railsim.cli.output import Printer, summary_lines
from railsim.diagnosis.explanation import Explanation, explain_on
from railsim.diagnosis.gpu_names import StatedHardware
from railsim.diagnosis.verdict import Diagnosis

_FULL_BAR_CHARACTERS = 12
_MAX_HOSTS_PRINTED = 40


def explain(
    log: Annotated[
        Path,
        typer.Argument(help="The output of nccl-tests or rccl-tests, or a folder of such logs."),
    ],
    op: Annotated[
        OperationName | None, variant(options.OpOption, "Give it if the log does not say.")
    ] = None,
    ranks: Annotated[int | None, option("The number of ranks, if the log does not say.")] = None,
    hosts: Annotated[
        int | None, option("The number of hosts, if the run did not use all of their GPUs.")
    ] = None,
    domain: Annotated[
        str | None, variant(options.DomainOption, "Give it if the log names no GPU.")
    ] = None,
    domain_size: options.DomainSizeOption = None,
    nics: Annotated[
        int | None, option("The number of NICs in a domain.", panel=CLUSTER_PANEL)
    ] = None,
    nic_bandwidth: options.NicBandwidthOption = None,
    cluster_file: Annotated[Path | None, variant(options.ClusterFilesOption)] = None,
    technology: options.TechnologyOption = None,
    queue_pairs: options.QueuePairsOption = None,
    check: options.CheckOption = False,
    report: options.ReportOption = None,
    as_json: options.JsonOption = False,
    as_csv: options.CsvOption = False,
) -> None:
    """Say whether benchmark runs are healthy, and which causes or hosts are to blame."""
    printer = Printer(as_json, as_csv)
    changes = {"size": domain_size, "nics": nics, "nic_bandwidth": nic_bandwidth}
    if report and _is_an_input(report, log, cluster_file):
        raise rs.InputError(f"--report {report} would overwrite an input. Name another file.")
    hardware: rs.Cluster | rs.Domain | None = None if domain is None else rs.domain(domain)
    if cluster_file:
        cluster = _read_cluster(cluster_file, domain, changes)
        hardware = cluster.with_technology(technology, queue_pairs=queue_pairs)
    elif technology or queue_pairs is not None:
        raise rs.InputError("--technology and --queue-pairs change a --cluster. Add that option.")
    explanation = explain_on(
        StatedHardware(hardware, changes), log, RunDefaults.checked(op, ranks, hosts)
    )
    _refuse_other_hardware(explanation, "--cluster" if cluster_file and not domain else "--domain")
    written = [_write_report(report, log.resolve().name, explanation)] if report else []
    if explanation.is_fleet:
        _print_fleet(printer, explanation)
    else:
        _print_runs(printer, explanation)
    printer.notes(explanation.notes, written=written)
    # A log without times ends the command as any other unusable input does.
    if explanation.table.is_empty():
        raise typer.Exit(2)
    if check and not explanation.healthy:
        raise typer.Exit(1)


def _read_cluster(path: Path, domain: str | None, changes: Mapping[str, object]) -> rs.Cluster:
    """Reads `--cluster`, and refuses the options that the file makes needless.

    An operator's file does not name its servers, so `--domain` is allowed only with such a file.
    """
    if all(value is None for value in changes.values()):
        like = rs.domain(domain or "dgx-h100")
        cluster = rs.read_cluster(path, like=like)
        if domain is None or (cluster.inventory and cluster.domain.name == like.name):
            return cluster
    raise rs.InputError(
        "--cluster already sets what --domain, --domain-size, --nics and --nic-bandwidth would. "
        "Give either the file or those options."
    )


def _is_an_input(report: Path, log: Path, cluster_file: Path | None) -> bool:
    target = report.resolve()
    inputs = [path.resolve() for path in (log, cluster_file) if path]
    # An HTML file among the logs is an earlier report, which may be written again.
    is_among_logs = target.is_relative_to(log.resolve()) and target.suffix.lower() != ".html"
    return target in inputs or is_among_logs


def _refuse_other_hardware(explanation: Explanation, flag: str) -> None:
    """Refuses an option that contradicts most of the logs.

    If only a few hosts of a fleet are of another kind, the user made no mistake and should see it.
    """
    judged = [run for run in explanation.runs if run.busbw]
    mismatched = [run for run in judged if run.status == "mismatched"]
    if mismatched and len(mismatched) > len(judged) / 2:
        raise rs.InputError(
            f"{flag} contradicts the log. Correct it, or leave it out. {mismatched[0].verdict}"
        )


def _print_runs(printer: Printer, explanation: Explanation) -> None:
    """Prints the verdict on each run of one log, and then that run's measurements."""
    if printer.is_for_programs:
        printer.table(explanation.table)
        for run in explanation.runs:
            printer.text(run.verdict, *_likely_causes(run))
        return
    console = Console(markup=False, highlight=False, emoji=False)
    for run in explanation.runs:
        console.print(run.title, style="bold")
        printer.text(run.verdict, *_likely_causes(run))
        console.print("" if run.table.is_empty() else _terminal_table(run))


def _print_fleet(printer: Printer, explanation: Explanation) -> None:
    """Prints the verdict on a folder of logs, and then the bandwidth of each pair of hosts."""
    printer.text(*summary_lines(explanation))
    if printer.is_for_programs:
        printer.table(explanation.verdicts)
        return
    hosts = explanation.hosts["host"].to_list()
    if len(hosts) <= _MAX_HOSTS_PRINTED:
        for (op,), pairs in explanation.pairs.group_by("op", maintain_order=True):
            printer.text("", f"{op}: busbw in GB/s, x if it failed", *_matrix(pairs, hosts))
    elif explanation.pairs.height:
        printer.text("There are too many hosts to print each pair. --report draws their matrix.")


def _matrix(pairs: pl.DataFrame, hosts: list[str]) -> list[str]:
    """Returns the lines of a matrix of hosts. Each column is headed by the number of its row."""
    cells = {}
    for host, peer, busbw, failed in pairs.select("host", "peer", "busbw", "failed").iter_rows():
        cells[host, peer] = cells[peer, host] = "x" if failed else _short_gigabytes(busbw)
    name_width = max(map(len, hosts))

    def line(number: str, host: str, texts: list[str]) -> str:
        return f"{number:>2} {host:<{name_width}}" + "".join(f" {text:>3}" for text in texts)

    numbers = [str(number) for number in range(1, len(hosts) + 1)]
    rows = [
        line(number, host, [cells.get((host, peer), ".") for peer in hosts])
        for number, host in zip(numbers, hosts, strict=True)
    ]
    return [line("", "", numbers), *rows]


def _short_gigabytes(bandwidth: float) -> str:
    """Writes a bandwidth in GB/s, with a decimal only if that fits in three characters."""
    return f"{bandwidth / 1e9:.1f}" if bandwidth < 9.95e9 else f"{bandwidth / 1e9:.0f}"


def _readable(run: Diagnosis) -> pl.DataFrame:
    """Writes a run's figures as text, each in its unit."""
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
    readable = _readable(run)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=0)
    for name in readable.columns:
        table.add_column(name, justify="right", no_wrap=True, min_width=10)
    table.add_column(" of predicted rate", no_wrap=True)
    shares = run.table["predicted_time"] / run.table["time"]
    for cells, share in zip(readable.iter_rows(), shares, strict=True):
        bar = "#" * round(min(share, 1.25) * _FULL_BAR_CHARACTERS)
        table.add_row(*cells, f"{share:5.0%} {bar}")
    return table


def _likely_causes(run: Diagnosis) -> list[str]:
    """Describes the causes that fit, or the two nearest if none fits and none was ruled out."""
    causes = run.causes.filter("fits")
    if causes.is_empty() and not run.causes["evidence"].count():
        causes = run.causes.head(2)
    lines = []
    for cause in causes.iter_rows(named=True):
        ends = (format_bandwidth(cause[end]) for end in ("least_busbw", "most_busbw"))
        bandwidths = " to ".join(dict.fromkeys(ends))
        prefix = "" if cause["fits"] else "Nearest: "
        lines.append(f"  {prefix}{cause['cause']} would give {bandwidths}. {cause['check']}")
    return lines


def _write_report(path: Path, name: str, explanation: Explanation) -> Path:
    from railsim.charts.measurements import explanation_chart
    from railsim.reports.blocks import Heading, ReportBlock
    from railsim.reports.page import write_page

    blocks: list[ReportBlock] = [explanation_chart(explanation)]
    if explanation.is_fleet:
        _, *facts = summary_lines(explanation)
        blocks += ["\n".join(facts), Heading("Hosts"), explanation.hosts]
        runs = explanation.verdicts.filter(pl.col("status") != "healthy")
        if runs.height:
            blocks += [Heading("Runs that are not healthy"), runs.select("file", "op", "verdict")]
    else:
        for run in explanation.runs:
            blocks += [Heading(run.title), run.verdict, *_likely_causes(run), _readable(run)]
    return write_page(path, f"{name}, explained", blocks)
