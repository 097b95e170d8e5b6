"""Which networks the closed form describes, and on which its formulas for collectives hold."""

import math

import numpy as np

from railsim._base.errors import InputError
from railsim.fabric import Cluster
from railsim.training.jobs import Job
from railsim.training.rank_map import map_ranks
from railsim.workloads import Settings


def has_closed_form(cluster: Cluster) -> bool:
    """The closed form reads a network from its builder's arguments, and no graph has those."""
    return all(partition.design for partition in cluster.partitions)


def refuse_without_closed_form(cluster: Cluster) -> None:
    if not has_closed_form(cluster):
        raise InputError(
            "method='analytic' describes only the networks of rail_only, rail_optimized and "
            f"fat_tree, and {cluster.name} is not one of them. Use method='simulate'."
        )


def formulas_hold(job: Job, settings: Settings) -> bool:
    """Whether a collective's time follows from the bandwidth of a NIC and of a domain alone.

    That needs a healthy, sprayed network that does not block, a NIC for each GPU, and groups that
    fill domains with a switch. An ideal cluster keeps Rail-only's own formulas for any groups.
    """
    cluster = job.cluster
    designs = [partition.design for partition in cluster.partitions if partition.design]
    if cluster.fabric.is_damaged or settings.is_hashed_on(cluster) or not _is_placed_as_usual(job):
        return False
    if any(one.thinnest[1] > 1 or one.domain.nics < one.domain.size for one in designs):
        return False
    held = math.prod(job.rank_map.inside)
    fills_domains = held == job.plan.n_gpus or all(one.domain.size == held for one in designs)
    return cluster.is_ideal or (fills_domains and not any(one.domain.meshed for one in designs))


def _is_placed_as_usual(job: Job) -> bool:
    try:
        return np.array_equal(job.rank_map.gpus, map_ranks(job.cluster, job.plan).gpus)
    except InputError:
        # Too few whole domains survive for the usual placement.
        return False
