"""Which networks the closed form describes, and where its formulas for collectives hold."""

import math

import numpy as np

from railsim._base.errors import InputError
from railsim.fabric import Cluster
from railsim.training.jobs import PlacedJob
from railsim.training.rank_map import map_ranks
from railsim.workloads import Settings


def has_closed_form(cluster: Cluster) -> bool:
    """Whether a Clos builder made the cluster. The closed form reads that builder's arguments."""
    return all(partition.design for partition in cluster.partitions)


def require_closed_form(cluster: Cluster) -> None:
    if not has_closed_form(cluster):
        raise InputError(
            "method='analytic' describes only the networks of rail_only, rail_optimized and "
            f"fat_tree, and {cluster.name} is not one of them. Use method='simulate'."
        )


def formulas_hold(job: PlacedJob, settings: Settings) -> bool:
    """Whether a collective's time follows from just the bandwidths of a NIC and of a domain.

    That needs a healthy, sprayed, non-blocking network with a NIC for each GPU, and the default
    choice of GPUs. The plan must also fill whole switched domains or lie within one, except on an
    ideal cluster, which keeps the Rail-only paper's formulas for any groups.
    """
    cluster = job.cluster
    if cluster.fabric.is_damaged or settings.is_hashed_on(cluster) or not _has_default_gpus(job):
        return False
    designs = [partition.design for partition in cluster.partitions if partition.design]
    for design in designs:
        _, oversubscription, _ = design.thinnest_tier
        if oversubscription > 1 or design.domain.nics < design.domain.size:
            return False
    if cluster.is_ideal:
        return True
    per_domain = math.prod(job.rank_map.inside)
    lies_in_one_domain = per_domain == job.plan.n_gpus
    fills_domains = all(design.domain.size == per_domain for design in designs)
    has_mesh = any(design.domain.meshed for design in designs)
    return (lies_in_one_domain or fills_domains) and not has_mesh


def _has_default_gpus(job: PlacedJob) -> bool:
    try:
        return np.array_equal(job.rank_map.gpus, map_ranks(job.cluster, job.plan).gpus)
    except InputError:
        # Too few whole domains survive for the default placement.
        return False
