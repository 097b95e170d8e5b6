"""Splits the layers or the batch unevenly, by what each partition's GPUs compute and hold."""

from dataclasses import replace

import numpy as np

from railsim._base.columns import Ints, floats, ints
from railsim.llm.memory import USABLE_SHARE, memory_held
from railsim.llm.plan_table import Blocks
from railsim.training.analytic.step_time import stage_seconds
from railsim.training.jobs import Job

_MAX_TRIALS = 4_000_000


def balanced(job: Job) -> Job:
    """Fills in each split that the plan leaves open, where that makes the step fit or faster."""
    parts = job.cluster.fabric.partition_of[job.rank_map.gpus]
    # Where chunks move between stages, or microbatches go in pairs, the even splits stay.
    if job.plan.pipeline.copies > 1 or callable(job.plan.schedule):
        return job
    if job.plan.layers_per_stage is None and (parts != parts[:1]).any():
        job = min(job, job.replanned(layers_per_stage=_layers(job)), key=merit)
    if job.plan.batch_per_replica is None and len(job.replica_groups) > 1:
        job = min(job, job.replanned(batch_per_replica=batches(job)), key=merit)
    return job


def merit(job: Job) -> tuple[float, float]:
    """A key that sorts the better job first: by the memory that it lacks, then by its time."""
    return max(job.missing_memory, 0.0), max(
        replica_group.estimated_time for replica_group in job.replica_groups
    )


def batches(job: Job) -> tuple[int, ...]:
    """Each replica's sequences. A microbatch goes to the one that would finish it first."""
    plan = job.plan
    pace, filling = np.zeros(plan.dp), np.zeros(plan.dp)
    for replica_group in job.replica_groups:
        seconds = stage_seconds(
            replica_group.plans, replica_group.stages, replica_group.work, replica_group.costs
        )
        pace[replica_group.rank_map.replicas] = seconds.max()
        filling[replica_group.rank_map.replicas] = (seconds.sum() - seconds.max()) / plan.interleave

    def done_by(time: float) -> Ints:
        return ints(np.maximum((time - filling) // pace, 1))

    from scipy.optimize import bisect

    # The count is a staircase, and the search ends where it steps past the batch.
    total = plan.global_batch // plan.microbatch
    late = float((filling + pace * (total + 1)).max())
    step_up = bisect(lambda time: done_by(time).sum() - total - 0.5, 0, late, xtol=1e-13 * late)
    counts = done_by(step_up - 1e-12 * late)
    counts[np.argsort(filling + pace * (counts + 1), kind="stable")[: total - counts.sum()]] += 1
    return tuple((counts * plan.microbatch).tolist())


def _layers(job: Job) -> tuple[int, ...] | None:
    """Each stage's layers. A layer goes to the stage that it leaves fastest, if that has room."""
    plan, model, stages = job.plan, job.model, job.stages
    at_an_end = (stages.index == 0) | (stages.index == plan.pp - 1)
    fewest = np.maximum(plan.interleave - at_an_end, 1)
    spare = model.layers - int(fewest.sum())
    if not 0 < spare * plan.pp <= _MAX_TRIALS:
        return None
    # A column for each count of layers that a stage might hold.
    layers = floats(fewest + np.arange(1, spare + 1))
    moe = layers * model.moe_layers / model.layers
    blocks = Blocks(layers - moe, moe, *stages.blocks[2:])
    trials = replace(stages, blocks=blocks, own=blocks)
    seconds = stage_seconds(job.plans, trials, job.work, job.costs)
    overflow = np.maximum(memory_held(job.plans, trials) - USABLE_SHARE * job.memory_by_stage, 0)
    taken = np.lexsort((seconds.ravel(), overflow.ravel()))[:spare] // spare
    return tuple((fewest[:, 0] + np.bincount(taken, minlength=plan.pp)).tolist())
