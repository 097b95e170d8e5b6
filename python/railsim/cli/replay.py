"""`railsim replay`: sets a recorded step beside its prediction on each network."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from railsim._base.errors import InputError
from railsim.cli import options
from railsim.cli.clusters import ClusterOptions, with_cluster_options
from railsim.cli.output import Printer
from railsim.diagnosis.gpu_names import domain_names_for_gpu
from railsim.formats.traces.runs import write_ops
from railsim.hardware.catalogue import domain_names
from railsim.traces.reading import read_trace
from railsim.traces.trace import Trace
from railsim.workloads import simulate


@with_cluster_options
def replay(
    cluster_options: ClusterOptions,
    context: typer.Context,
    trace: Annotated[
        Path,
        typer.Argument(
            help="A trace from PyTorch's profiler, Chakra or SimAI, as a file, folder or archive."
        ),
    ],
    dp: Annotated[
        int | None, options.variant(options.DpOption, "By default it is the recorded number.")
    ] = None,
    routing: options.RoutingOption = None,
    seed: options.SeedOption = 0,
    tolerance: options.ToleranceOption = None,
    report: options.ReportOption = None,
    perfetto: options.PerfettoOption = None,
    as_json: options.JsonOption = False,
    as_csv: options.CsvOption = False,
) -> None:
    """Play a recorded trace on each network, and say how much communication is exposed.

    The servers are those of the GPU that the trace names, unless --domain or --cluster is given.
    """
    from railsim.reports.replay import FORMATS, ReplayReport

    printer = Printer(as_json, as_csv)
    outputs = [path for path in (report, perfetto) if path]
    _refuse_unsafe_outputs(trace, cluster_options.files or [], outputs)
    workload = read_trace(trace, dp=dp)
    notes: list[str] = []
    if not cluster_options.files and not options.is_given(context, "domain"):
        cluster_options, notes = _with_the_traces_gpu(cluster_options, workload)
    clusters = cluster_options.sized_for(workload.n_gpus).clusters(seed)
    fewest_gpus = min(cluster.n_gpus for cluster in clusters)
    if fewest_gpus < workload.n_gpus:
        raise InputError(
            f"The trace needs {workload.n_gpus:,} GPUs, and the cluster has {fewest_gpus:,}. Use a "
            "larger cluster, or fewer replicas with --dp."
        )
    runs = [
        simulate(cluster, workload, routing=routing, seed=seed, tolerance=tolerance)
        for cluster in clusters
    ]
    replayed = ReplayReport(workload, runs)
    if fewest_gpus >= 2 * workload.n_gpus and cluster_options.gpus:
        notes.append(f"The job uses {workload.n_gpus:,} of the GPUs. Widen it with --dp.")
    written = []
    if report:
        written.append(replayed.write(report))
    if perfetto:
        written.append(write_ops(perfetto, dict(zip(replayed.names, runs, strict=True))))
    # The caveat overrides the tables, so it is part of the answer and not a note.
    if replayed.caveat:
        printer.text(replayed.caveat)
    if printer.is_for_programs:
        printer.table(replayed.steps.join(replayed.kinds, "network", "left", maintain_order="left"))
    else:
        steps = replayed.steps.select(
            column for column in replayed.steps if not column.is_null().all()
        )
        printer.table(steps, title=replayed.title, formats=FORMATS)
        printer.table(replayed.kinds, title="Communication of one GPU in one step", formats=FORMATS)
    printer.notes(notes, replayed.notes, written=written)


def _with_the_traces_gpu(given: ClusterOptions, trace: Trace) -> tuple[ClusterOptions, list[str]]:
    """Sets `domain` to the catalogue's entry for the trace's GPU, and returns a note on that."""
    taken = f"so the servers are {given.domain}. Give others with --domain."
    if trace.gpu is None:
        return given, [f"The trace names no GPU, {taken}"]
    entries = domain_names_for_gpu(trace.gpu)
    if not entries:
        lacking = f"The trace was recorded on {trace.gpu}, which the catalogue lacks"
        if trace.n_gpus == 1:
            return given, [f"{lacking}. One GPU uses no network, {taken}"]
        raise InputError(
            f"{lacking}. Name the servers to play it on, as in --domain {given.domain}, or give "
            f"--cluster FILE. The entries are {', '.join(domain_names())}."
        )
    name = entries[0]
    note = f"The trace names {trace.gpu}, so the servers are {name}. Give others with --domain."
    return replace(given, domain=name), [note]


def _refuse_unsafe_outputs(trace: Path, cluster_files: list[Path], outputs: list[Path]) -> None:
    """Refuses an output that would overwrite an input or another output, or lie in the trace.

    A file in a trace's folder might be the trace of a rank, or be read as such the next time.
    """
    taken = [path.resolve() for path in (trace, *cluster_files)]
    for path in outputs:
        target = path.resolve()
        is_in_the_trace = target.parent == trace.resolve() and target.suffix != ".html"
        is_hard_link = target.exists() and any(
            other.exists() and target.samefile(other) for other in taken
        )
        if target in taken or is_in_the_trace or is_hard_link:
            raise InputError(
                f"{path} is an input, another output, or in the trace's folder. Name another file."
            )
        taken.append(target)
