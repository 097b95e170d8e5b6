"""Plays workloads on a cluster."""

from collections.abc import Iterable

import numpy as np

from railsim._base.checks import bounded_list, instance_of, is_list, shown
from railsim._base.choices import RoutingName
from railsim._base.errors import InputError, NoRouteError
from railsim.engine.settings import Settings
from railsim.fabric import Cluster, check_cluster
from railsim.workloads.ops import Ops, refuse_too_many_ops
from railsim.workloads.run import Run
from railsim.workloads.simulator import Simulator
from railsim.workloads.workload import Workload

MAX_WORKLOADS = 100_000


def simulate(
    cluster: Cluster,
    workload: Workload | Iterable[Workload],
    *,
    routing: RoutingName | None = None,
    seed: int = 0,
    fold: bool = True,
    tolerance: float | None = None,
) -> Run:
    """Plays a workload on a cluster, or several workloads that share the cluster's network.

    Each collective runs the algorithm and the protocol that would be fastest if its group of GPUs
    had the cluster to itself, as under NCCL.

    Args:
        cluster: The cluster to run on.
        workload: A `Workload`, or a list of workloads that all start at time 0.
        routing: "spray" spreads each flow over all shortest paths, "ecmp" hashes each queue pair
            onto one of them, and "nonminimal" also takes longer paths on a network that is not a
            Clos. By default the cluster's technology decides.
        seed: The seed of the hash under "ecmp".
        fold: Whether to play flows that behave alike as one. False plays every flow separately,
            which gives the same answer more slowly.
        tolerance: The relative error allowed in each finish time, in return for speed. By default
            times are exact unless that would take more than about a second, and are then within
            3%. With 0 they are always exact.

    Returns:
        The run, with its `time` in seconds and a table `ops` of when each op ran.

    Raises:
        InputError: If a workload names a GPU that is missing or has failed, some traffic has no
            route, or the run is too large to play.

    Example:
        A send of 1 GB takes 20 ms through a NIC of 50 GB/s. Two sends share that NIC.

        >>> cluster = rs.rail_only("dgx-h100", gpus=16).ideal()
        >>> workload = rs.Workload()
        >>> _ = workload.send(0, 8, "1GB")
        >>> round(rs.simulate(cluster, workload).time, 3)
        0.02
        >>> round(rs.simulate(cluster, [workload, workload]).time, 3)
        0.04
    """
    cluster = check_cluster(cluster)
    settings = Settings.checked(routing, seed, fold, tolerance)
    listed = bounded_list("workload", workload, MAX_WORKLOADS) if is_list(workload) else [workload]
    if not listed:
        raise InputError(f"{shown('workload', workload)} lists no workload. Give one or more.")
    workloads = [
        instance_of("workload", entry, Workload, "rs.Workload").columns() for entry in listed
    ]
    refuse_too_many_ops(sum(map(len, workloads)), "Play fewer workloads together.")
    for ops in workloads:
        _check_gpus(cluster, ops)
    return Simulator(cluster, settings).play(*workloads)


def _check_gpus(cluster: Cluster, ops: Ops) -> None:
    """Refuses a workload that names a GPU which the cluster lacks or has lost."""
    named = ops.gpus_by_call
    # The extra last entry stands for every GPU number that is too large.
    is_usable = np.append(cluster.fabric.gpu_speed > 0, False)
    unusable = np.flatnonzero(~is_usable[np.minimum(named.values, cluster.n_gpus)])
    if not unusable.size:
        return
    gpu = named.values[unusable[0]]
    op = np.argmax(ops.call == named.row_of_value[unusable[0]])
    where = f"Op {op} of {ops.name!r} names GPU {gpu}"
    if gpu >= cluster.n_gpus:
        raise InputError(
            f"{where}, but {cluster.name} has only {cluster.n_gpus:,} GPUs. Use GPUs from 0 to "
            f"{cluster.n_gpus - 1}, or a larger cluster."
        )
    faults = "; ".join(map(str, cluster.faults))
    raise NoRouteError(f"{where}, which is lost ({faults}). Use a GPU that survives.")
