"""Which GPUs each replica gets."""

import numpy as np

from railsim._base.columns import Ints, Ragged
from railsim._base.divisors import largest_divisor
from railsim._base.errors import InputError
from railsim.fabric import Cluster
from railsim.fabric.reach import connected_gpus
from railsim.llm.deployment import Deployment


def usable_gpus(cluster: Cluster) -> Ints:
    if cluster.border:
        raise InputError(f"{cluster.name} has several vendors. Serve on one part at a time.")
    return connected_gpus(cluster) if cluster.faults else np.arange(cluster.n_gpus)


def place_pools(cluster: Cluster, pools: list[Deployment], free: Ints) -> list[Ints]:
    """For each pool, a row of GPUs for each replica. The pool with wider replicas chooses first."""
    if (needed := sum(pool.n_gpus for pool in pools)) > len(free):
        working = " that work and are connected" if len(free) < cluster.n_gpus else ""
        raise InputError(
            f"The deployment needs {needed:,} GPUs, and {cluster.name} has {len(free):,}{working}. "
            f"Use fewer replicas, a smaller tp, or a cluster of {needed:,} GPUs or more."
        )
    placed: dict[int, Ints] = {}
    for number in sorted(range(len(pools)), key=lambda number: -pools[number].tp):
        pool = pools[number]
        placed[number] = _tidiest_first(cluster, free, pool.tp)[: pool.n_gpus].reshape(-1, pool.tp)
        free = free[~np.isin(free, placed[number])]
    return [placed[number] for number in range(len(pools))]


def _tidiest_first(cluster: Cluster, free: Ints, tp: int) -> Ints:
    """The free GPUs, so that replicas get equal slices of the fewest domains while those last."""
    width = largest_divisor(tp, cluster.domain.size)
    domain = cluster.fabric.domain_of[free]
    by_domain = Ragged.grouped(domain, free, domain.max() + 1)
    in_whole_slices = (
        by_domain.place_in_row < (by_domain.lengths // width * width)[by_domain.row_of_value]
    )
    return np.append(by_domain.values[in_whole_slices], by_domain.values[~in_whole_slices])
