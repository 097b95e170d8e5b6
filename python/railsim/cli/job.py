"""`railsim plan --job`: where a Megatron run's time goes, and what to change."""

import re
from pathlib import Path
from typing import Any

import polars as pl

from railsim._base.errors import InputError
from railsim._base.units import format_share, format_time
from railsim.calibration.calls import calibrate
from railsim.cli.options import ClusterOptions
from railsim.cli.output import show
from railsim.fabric import Cluster
from railsim.formats.jobs.job import Supplied, TrainingJob, job_in
from railsim.training import best_changes, train_step

FORMATS = {
    "time": format_time,
    "mfu": format_share,
    "share": format_share,
    "gain": lambda gain: f"{round(gain, 3) + 0:+.1%}",
    "memory": lambda held: f"{held / 2**30:.1f} GiB",
    **dict.fromkeys(["fits", "fused_experts"], lambda is_so: "yes" if is_so else "no"),
}


def job_from(path: Path, gpus: int | None, args: list[str], env: list[str]) -> TrainingJob:
    """`env` has texts such as NNODES=16."""
    if malformed := [setting for setting in env if not re.match(r"\w+=", setting)]:
        raise InputError(f"--env {malformed[0][:80]!r} has no name and value. Write NNODES=16.")
    variables = dict(setting.split("=", 1) for setting in env)
    return job_in(path, Supplied(gpus, args, variables, keeps_time=True))


def plan_job(
    given: ClusterOptions, job: TrainingJob, top: int, as_json: bool, as_csv: bool, **options: Any
) -> None:
    """JSON and CSV list every change. The options are `train_step`'s."""
    given, racks = given.in_powers_of_two()
    # Most clusters that exist are rail-optimized, and the step was measured on one that exists.
    cluster = given.holding(job.plan.n_gpus).one("rail-optimized")
    cluster, calibration = _calibrated(cluster, job)
    step = train_step(cluster, job.model, job.plan, **options)
    changes = best_changes(cluster, job.model, job.plan, **options)
    notes = [*dict.fromkeys([*racks, *calibration, *job.notes, *step.notes])]
    if job.peak_memory:
        notes.append(
            f"Peak memory: {job.peak_memory / 2**30:.1f} GiB measured, and "
            f"{step.memory / 2**30:.1f} GiB predicted."
        )
    if cluster.design is None or cluster.faults:
        notes.append("Only a whole network from a builder can be changed, and this one is not.")
    title = f"{job.model._title()}, {job.plan._title()} of {cluster.name}: "
    title += f"{format_time(step.time)} a step, MFU {step.causal_mfu:.1%}"
    parts = step.time_breakdown.filter(pl.col("share") > 1e-9)
    if as_json or as_csv:
        spent = ", ".join(f"{part} {share:.1%}" for part, _, share in parts.rows())
        show(changes, as_json=as_json, as_csv=as_csv, notes=[title, f"Time: {spent}.", *notes])
        return
    show(parts, as_json=False, as_csv=False, title=title, formats=FORMATS)
    is_listed = (pl.int_range(pl.len()) < top).over("of")
    show(
        changes.filter(is_listed).drop("notes"),
        as_json=False,
        as_csv=False,
        title="Single changes, by the share of the step that each saves",
        formats=FORMATS,
        notes=notes,
    )


def _calibrated(cluster: Cluster, job: TrainingJob) -> tuple[Cluster, list[str]]:
    if job.step_time is None:
        return cluster, ["There is no measured step, so the times are not calibrated."]
    usual = train_step(cluster, job.model, job.plan).time
    notes = [
        f"Measured: {format_time(job.step_time)} a step, against {format_time(usual)} before "
        f"calibration. The log is taken to be from {cluster.domain.name} on {cluster.name}; say "
        "otherwise with --domain and --network, or --cluster."
    ]
    if job.causes:
        return cluster, [*notes, "The times are those of a healthy run, and this one was not."]
    try:
        return calibrate(cluster, [(job.model, job.plan, job.step_time)]), notes
    except InputError as error:
        cause = str(error).replace("measurements[0]", "The step")
        return cluster, [*notes, f"The times are not calibrated. {cause}"]
