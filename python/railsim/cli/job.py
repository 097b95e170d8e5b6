"""`railsim plan --job`: where the time of a Megatron job goes, and what to change."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl

from railsim._base.errors import InputError
from railsim._base.notes import EvidenceNote, ProblemNote
from railsim._base.units import format_share, format_time
from railsim.calibration.calls import calibrate
from railsim.cli.clusters import ClusterOptions
from railsim.cli.output import ColumnFormats, Printer
from railsim.fabric import Cluster
from railsim.formats.jobs.job import SuppliedJobInputs, TrainingJob, read_job_file
from railsim.training import best_changes, train_step

FORMATS: ColumnFormats = {
    "time": format_time,
    "mfu": format_share,
    "share": format_share,
    "gain": "{:+z.1%}".format,
    "memory": lambda size: f"{size / 2**30:.1f} GiB",
    **dict.fromkeys(["fits", "fused_experts"], lambda is_true: "yes" if is_true else "no"),
}


def job_from_options(path: Path, gpus: int | None, args: list[str], env: list[str]) -> TrainingJob:
    """Reads a log or a launch script. Each entry of `env` is a text such as NNODES=16."""
    if malformed := [setting for setting in env if not re.match(r"\w+=", setting)]:
        raise InputError(f"--env {malformed[0][:80]!r} is not NAME=VALUE. Write NNODES=16.")
    variables = dict(setting.split("=", 1) for setting in env)
    return read_job_file(path, SuppliedJobInputs(gpus, args, variables, prefers_measured_gpus=True))


def print_job_advice(
    printer: Printer,
    cluster_options: ClusterOptions,
    job: TrainingJob,
    top: int,
    step_options: Mapping[str, Any],
) -> None:
    """Prints the parts of the job's step, and the changes that would shorten it most.

    People get the `top` changes to the plan and to the network, and JSON and CSV have them all.
    `step_options` are the options of `train_step`.
    """
    cluster_options, rack_notes = cluster_options.with_partly_used_racks()
    # The job ran on a real cluster, and most real clusters are rail-optimized.
    cluster = cluster_options.sized_for(job.plan.n_gpus).cluster(
        step_options["seed"], default_network="rail-optimized"
    )
    cluster, notes = _calibrated(cluster, job)
    step = train_step(cluster, job.model, job.plan, **step_options)
    changes = best_changes(cluster, job.model, job.plan, **step_options)
    if job.peak_memory:
        notes.append(
            EvidenceNote(
                f"Peak memory: {job.peak_memory / 2**30:.1f} GiB measured, and "
                f"{step.memory / 2**30:.1f} GiB predicted."
            )
        )
    if cluster.design is None or cluster.faults:
        notes.append(
            "No change to the network was tried. That needs a rail-only, rail-optimized or "
            "fat-tree network that railsim wired, with no faults."
        )
    title = (
        f"{job.model._title()}, {job.plan._title()} of {cluster.name}: "
        f"{format_time(step.time)} a step, MFU {step.causal_mfu:.1%}"
    )
    parts = step.time_breakdown.filter(pl.col("share") > 1e-9)
    if printer.is_for_programs:
        shares = ", ".join(f"{part} {share:.1%}" for part, _, share in parts.rows())
        printer.text(title, f"Time: {shares}.")
        printer.table(changes)
    else:
        printer.table(parts, title=title, formats=FORMATS)
        is_among_the_top = (pl.int_range(pl.len()) < top).over("of")
        printer.table(
            changes.filter(is_among_the_top).drop("notes"),
            title="Single changes, by the share of the step that each saves",
            formats=FORMATS,
        )
    printer.notes(rack_notes, notes, job.notes, step.notes)


def _calibrated(cluster: Cluster, job: TrainingJob) -> tuple[Cluster, list[str]]:
    """Fits the cluster to the job's measured step if it can. Also returns notes on what it did."""
    if job.step_time is None:
        return cluster, ["There is no measured step, so the times are not calibrated."]
    uncalibrated_time = train_step(cluster, job.model, job.plan).time
    measured = (
        f"Measured: {format_time(job.step_time)} a step, against {format_time(uncalibrated_time)} "
        f"before calibration. railsim assumes that the log is from {cluster.domain.name} on "
        f"{cluster.name}. If it is not, give --domain and --network, or --cluster."
    )
    if job.causes:
        unhealthy = "The times are those of a healthy run, and the logged run was not healthy."
        return cluster, [measured, ProblemNote(unhealthy)]
    try:
        return calibrate(cluster, [(job.model, job.plan, job.step_time)]), [measured]
    except InputError as error:
        cause = str(error).replace("measurements[0]", "The step")
        return cluster, [measured, ProblemNote(f"The times are not calibrated. {cause}")]
