"""Lays plans across the partitions of a mixed cluster, and ranks them with the border's costs."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from railsim.llm.placement import DP, PP, PlanPlacement
from railsim.llm.plan import MAX_BATCH, Plan
from railsim.training.balance import balanced, balanced_batches, fit_then_time
from railsim.training.jobs import PlacedJob

# The last dimension of an order is the one that crosses between partitions.
_PIPELINE_CROSSES = ("tp", "cp", "dp", "pp")
_REPLICAS_CROSS = ("tp", "cp", "pp", "dp")


def ranked_across_border(plans: list[Plan], job_of: Callable[[Plan], PlacedJob]) -> list[Plan]:
    """Tries each plan with its pipeline, and with its replicas, crossing the border.

    The result has the fastest plan first, with the layers and the batch split to suit the GPUs.
    """
    placed = [
        replace(plan, placement=str(replace(PlanPlacement.parse(plan.placement), order=order)))
        for plan in dict.fromkeys(plans)
        for order in _distinct_orders(plan)
    ]
    jobs = [job_of(plan) for plan in placed]
    aligned_jobs = [job for job in jobs if _is_aligned_with_partitions(job)]
    balanced_jobs = [_rebalanced(job) for job in aligned_jobs or jobs]
    return list(dict.fromkeys(job.plan for job in sorted(balanced_jobs, key=fit_then_time)))


def nearby_divisible_batch(batch: int, gpus: int) -> int:
    """Returns a batch near this one that has the prime factors of `gpus`, so that dp can use them.

    Example:
        >>> nearby_divisible_batch(1024, gpus=48), nearby_divisible_batch(1024, gpus=64)
        (768, 1024)
    """
    # A high power of the batch has each of the batch's prime factors as often as `gpus` can.
    missing_factor = gpus // math.gcd(gpus, batch ** gpus.bit_length())
    nearest_power_of_two = 2 ** round(math.log2(missing_factor))
    adjusted = batch * missing_factor // math.gcd(batch, nearest_power_of_two)
    return adjusted if adjusted <= MAX_BATCH else batch


def with_batch(plan: Plan, batch: int) -> Plan | None:
    """Gives a plan another batch, split as evenly as possible among the replicas.

    Returns None unless the batch is whole microbatches, with at least one for each replica.
    """
    microbatches, leftover_sequences = divmod(batch, plan.microbatch)
    per_replica, spare = divmod(microbatches, plan.dp)
    if leftover_sequences or not per_replica:
        return None
    counts = [per_replica + 1] * spare + [per_replica] * (plan.dp - spare)
    batches = tuple(count * plan.microbatch for count in counts)
    return replace(plan, global_batch=batch, batch_per_replica=batches if spare else None)


def _distinct_orders(plan: Plan) -> list[tuple[str, ...]]:
    """Lists the orders to try. They differ only if both dp and pp reach beyond a domain."""
    inside = PlanPlacement.parse(plan.placement).inside or (1, 1, 1, 1)
    if plan.dp > inside[DP] and plan.pp > inside[PP]:
        return [_PIPELINE_CROSSES, _REPLICAS_CROSS]
    return [_PIPELINE_CROSSES]


def _is_aligned_with_partitions(job: PlacedJob) -> bool:
    """Whether each stage lies within one partition, or else each replica does."""
    partitions = job.cluster.fabric.partition_of[job.rank_map.gpus]
    a_stage_is_split = np.ptp(partitions, axis=(1, 2, 3)).any()
    a_replica_is_split = np.ptp(partitions, axis=(0, 2, 3)).any()
    return not (a_stage_is_split and a_replica_is_split)


def _rebalanced(job: PlacedJob) -> PlacedJob:
    """Balances a job. An uneven batch from `with_batch` ignores speeds, so it is replaced first."""
    if job.plan.batch_per_replica:
        job = job.with_plan_fields(batch_per_replica=balanced_batches(job))
    return balanced(job)
