"""`railsim replay`: a recorded step beside its prediction on each network."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from railsim._base.errors import InputError
from railsim.cli import options
from railsim.cli.output import show
from railsim.diagnosis.gpu_names import Hardware, domain_of
from railsim.formats.nccl_tests.statements import Device
from railsim.formats.traces.runs import write_ops
from railsim.hardware.catalogue import domain_names
from railsim.traces.reading import read_trace
from railsim.traces.trace import Trace
from railsim.workloads import simulate


@options.with_cluster_options
def replay(
    given: options.ClusterOptions,
    context: typer.Context,
    trace: Annotated[
        Path, typer.Argument(help="PyTorch profiler, Chakra or SimAI: a file, folder or archive.")
    ],
    dp: Annotated[int | None, typer.Option(help="Replicas, if not those recorded.")] = None,
    routing: options.Routing = None,
    seed: options.Seed = 0,
    tolerance: options.Tolerance = None,
    report: Annotated[Path | None, typer.Option(help="Also write an HTML report here.")] = None,
    perfetto: Annotated[
        Path | None, typer.Option("--perfetto", "--trace", help="Write a Perfetto trace here.")
    ] = None,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
) -> None:
    """Play a recorded trace on each network, and say how much communication is exposed.

    The servers are those of the GPU that the trace names, unless --domain or --cluster is given.
    """
    from railsim.reports.replay import FORMATS, Replay

    _check_outputs([trace, *(given.files or ())], [path for path in (report, perfetto) if path])
    workload = read_trace(trace, dp=dp)
    of_the_gpu: list[str] = []
    if not given.files and not options.is_given(context, "domain"):
        given, of_the_gpu = _with_the_traces_gpu(given, workload)
    clusters = given.holding(workload.n_gpus).several()
    if (fewest := min(cluster.n_gpus for cluster in clusters)) < workload.n_gpus:
        raise InputError(
            f"The trace needs {workload.n_gpus:,} GPUs, and the cluster has {fewest:,}. Use a "
            "larger one, or fewer replicas with --dp."
        )
    runs = [
        simulate(cluster, workload, routing=routing, seed=seed, tolerance=tolerance)
        for cluster in clusters
    ]
    played = Replay(workload, runs)
    notes = [*of_the_gpu, *played.notes]
    if fewest >= 2 * workload.n_gpus and given.gpus:
        notes.append(f"The job uses {workload.n_gpus:,} of the GPUs. Widen it with --dp.")
    if report:
        notes.append(f"Wrote {played.write(report)}")
    if perfetto:
        notes.append(f"Wrote {write_ops(perfetto, dict(zip(played.names, runs, strict=True)))}")
    if as_json or as_csv:
        table = played.steps.join(played.kinds, "network", "left", maintain_order="left")
        show(table, as_json=as_json, as_csv=as_csv, notes=[played.caveat, *notes])
        return
    steps = played.steps.select(one for one in played.steps if not one.is_null().all())
    caveats = [played.caveat]
    show(steps, as_json=False, as_csv=False, title=played.title, formats=FORMATS, notes=caveats)

    title = "Communication of one GPU in one step"
    show(played.kinds, as_json=False, as_csv=False, title=title, formats=FORMATS, notes=notes)


def _with_the_traces_gpu(
    given: options.ClusterOptions, trace: Trace
) -> tuple[options.ClusterOptions, list[str]]:
    """The options with the catalogue's entry for that GPU, and a note on the choice."""
    taken = f"so the servers are {given.domain}. Give others with --domain."
    if trace.gpu is None:
        return given, [f"The trace names no GPU, {taken}"]
    try:
        reading = Hardware(None).beside([Device(0, None, None, "", trace.gpu, "")])
    except InputError:
        lacking = f"The trace was recorded on {trace.gpu}, which the catalogue lacks"
        if trace.n_gpus == 1:
            return given, [f"{lacking}. One GPU uses no network, {taken}"]
        raise InputError(
            f"{lacking}. Name the servers to play it on, as in --domain {given.domain}, or give "
            f"--cluster FILE. The entries are {', '.join(domain_names())}."
        ) from None
    name = domain_of(reading.options[0]).name
    note = f"The trace names {trace.gpu}, so the servers are {name}. Give others with --domain."
    return replace(given, domain=name), [note]


def _check_outputs(inputs: list[Path], outputs: list[Path]) -> None:
    """A file in a trace's folder might be a rank's, or be read as one the next time."""
    taken = [path.resolve() for path in inputs]
    for path in outputs:
        target = path.resolve()
        is_in_the_trace = target.parent == taken[0] and target.suffix != ".html"
        is_linked = target.exists() and any(one.exists() and target.samefile(one) for one in taken)
        if target in taken or is_in_the_trace or is_linked:
            raise InputError(f"{path} is an input, another output, or in the trace. Name another.")
        taken.append(target)
