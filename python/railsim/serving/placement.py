"""Chooses the GPUs of each replica."""

import numpy as np

from railsim._base.columns import Ints, Ragged
from railsim._base.divisors import largest_divisor
from railsim._base.errors import InputError
from railsim.fabric import Cluster
from railsim.fabric.reach import connected_gpus
from railsim.llm.deployment import Deployment


def usable_gpus(cluster: Cluster) -> Ints:
    """Returns the GPUs that work and are connected. A mixed cluster is refused."""
    if cluster.border:
        raise InputError(
            f"{cluster.name} has GPUs of several vendors. Serve on one of its parts at a time."
        )
    return connected_gpus(cluster) if cluster.faults else np.arange(cluster.n_gpus)


def place_pools(cluster: Cluster, pools: list[Deployment], free: Ints) -> list[Ints]:
    """Returns a matrix of GPUs for each pool, with one row for each replica.

    The pool with the wider replicas picks from the `free` GPUs first.
    """
    needed = sum(pool.n_gpus for pool in pools)
    if needed > len(free):
        working = " that work and are connected" if len(free) < cluster.n_gpus else ""
        raise InputError(
            f"The deployment needs {needed:,} GPUs, but {cluster.name} has {len(free):,}{working}. "
            f"Use fewer replicas, a smaller tp, or a cluster of {needed:,} GPUs or more."
        )
    placed: dict[int, Ints] = {}
    for number in sorted(range(len(pools)), key=lambda number: -pools[number].tp):
        pool = pools[number]
        taken = _whole_slices_first(cluster, free, pool.tp)[: pool.n_gpus]
        placed[number] = taken.reshape(-1, pool.tp)
        free = free[~np.isin(free, taken)]
    return [placed[number] for number in range(len(pools))]


def _whole_slices_first(cluster: Cluster, free: Ints, tp: int) -> Ints:
    """Orders the free GPUs so that replicas get equal slices of the fewest domains.

    The GPUs that are left over in each domain after its last whole slice come at the end.
    """
    slice_width = largest_divisor(tp, cluster.domain.size)
    domain = cluster.fabric.domain_of[free]
    by_domain = Ragged.grouped(domain, free, domain.max() + 1)
    gpus_in_slices = by_domain.lengths // slice_width * slice_width
    is_in_slice = by_domain.place_in_row < gpus_in_slices[by_domain.row_of_value]
    return np.append(by_domain.values[is_in_slice], by_domain.values[~is_in_slice])
