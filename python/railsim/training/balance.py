"""Splits the layers or the batch unevenly, to suit the speed and memory of each vendor's GPUs."""

from dataclasses import replace

import numpy as np

from railsim._base.columns import Ints, floats, ints
from railsim.llm.memory import USABLE_SHARE, total_memory
from railsim.training.analytic.step_time import stage_seconds
from railsim.training.jobs import PlacedJob

# The most pairs of a stage and a number of layers that are compared.
_MAX_TRIALS = 4_000_000


def balanced(job: PlacedJob) -> PlacedJob:
    """Fills in each split that the plan leaves open, if that makes the step fit or run faster."""
    # The even splits stay where a chunk may run on several stages, or microbatches go in pairs.
    if job.plan.pipeline.stages_per_chunk > 1 or callable(job.plan.schedule):
        return job
    partitions = job.cluster.fabric.partition_of[job.rank_map.gpus]
    stages_differ = (partitions != partitions[:1]).any()
    if job.plan.layers_per_stage is None and stages_differ:
        rebalanced = job.with_plan_fields(layers_per_stage=_balanced_layers(job))
        job = min(job, rebalanced, key=fit_then_time)
    if job.plan.batch_per_replica is None and len(job.replica_groups) > 1:
        rebalanced = job.with_plan_fields(batch_per_replica=balanced_batches(job))
        job = min(job, rebalanced, key=fit_then_time)
    return job


def fit_then_time(job: PlacedJob) -> tuple[float, float]:
    """A sort key that puts the better job first: by the memory that it lacks, then by its time."""
    return max(job.missing_memory, 0.0), job.slowest_estimated_time


def balanced_batches(job: PlacedJob) -> tuple[int, ...]:
    """Returns each replica's sequences. A microbatch goes to the replica that finishes it first."""
    # scipy is slow to import, and only mixed clusters need it here.
    from scipy.optimize import bisect

    plan = job.plan
    per_microbatch = np.zeros(plan.dp)
    bubble = np.zeros(plan.dp)
    for group in job.replica_groups:
        seconds = stage_seconds(group.plans, group.stages, group.work, group.costs)
        per_microbatch[group.rank_map.replicas] = seconds.max()
        bubble[group.rank_map.replicas] = (seconds.sum() - seconds.max()) / plan.interleave

    def finished_by(time: float) -> Ints:
        """Counts the microbatches that each replica can finish, and gives each at least one."""
        return ints(np.maximum((time - bubble) // per_microbatch, 1))

    # The sum of those counts rises with time in steps. Bisection finds the step that passes the
    # total. Just before it, a few microbatches may be left, and they go where they finish first.
    total = plan.global_batch // plan.microbatch
    latest = float((bubble + per_microbatch * (total + 1)).max())
    passes_total = bisect(
        lambda time: finished_by(time).sum() - total - 0.5, 0, latest, xtol=1e-13 * latest
    )
    counts = finished_by(passes_total - 1e-12 * latest)
    soonest_first = np.argsort(bubble + per_microbatch * (counts + 1), kind="stable")
    counts[soonest_first[: total - counts.sum()]] += 1
    return tuple((counts * plan.microbatch).tolist())


def _balanced_layers(job: PlacedJob) -> tuple[int, ...] | None:
    """Returns each stage's layers, or None if there is nothing to choose or too much to compare.

    Each layer goes to the stage that is fastest with it, among the stages that have the memory.
    """
    plan, model, stages = job.plan, job.model, job.stages
    # Every chunk needs a layer, except that the embedding and the head can each form a chunk.
    is_end_stage = (stages.first_stage == 0) | (stages.first_stage == plan.pp - 1)
    fewest = np.maximum(plan.interleave - is_end_stage, 1)
    spare = model.layers - int(fewest.sum())
    if not 0 < spare * plan.pp <= _MAX_TRIALS:
        return None
    # Column n has each stage with n + 1 of the spare layers.
    layers = floats(fewest + np.arange(1, spare + 1))
    moe = layers * model.moe_layers / model.layers
    blocks = stages.blocks._replace(dense=layers - moe, moe=moe)
    trials = replace(stages, blocks=blocks, held_blocks=blocks)
    seconds = stage_seconds(job.plans, trials, job.work, job.costs)
    overflow = np.maximum(total_memory(job.plans, trials) - USABLE_SHARE * job.capacity_by_stage, 0)
    best_trials = np.lexsort((seconds.ravel(), overflow.ravel()))[:spare]
    spare_by_stage = np.bincount(best_trials // spare, minlength=plan.pp)
    return tuple((fewest.ravel() + spare_by_stage).tolist())
