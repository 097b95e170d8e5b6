"""Plays workloads on a cluster."""

from collections.abc import Iterable

import numpy as np

from railsim._base.checks import bounded_list, instance_of, is_list, shown
from railsim._base.choices import RoutingName
from railsim._base.errors import InputError, NoRouteError
from railsim.engine.settings import Settings
from railsim.fabric import Cluster, check_cluster
from railsim.workloads.ops import Ops, refuse_too_many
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
    """Plays a workload on a cluster, or a list of workloads that share its network.

    Each collective runs the algorithm and the protocol that are fastest for a group of its shape
    alone. The options are `collective`'s.
    """
    cluster, settings = check_cluster(cluster), Settings.checked(routing, seed, fold, tolerance)
    given = bounded_list("workload", workload, MAX_WORKLOADS) if is_list(workload) else [workload]
    if not given:
        raise InputError(f"{shown('workload', workload)} lists no workload. Give one or more.")
    workloads = [instance_of("workload", one, Workload, "rs.Workload").columns() for one in given]
    refuse_too_many(sum(map(len, workloads)), "Play fewer workloads together.")
    for ops in workloads:
        _check_gpus(cluster, ops)
    return Simulator(cluster, settings).play(*workloads)


def _check_gpus(cluster: Cluster, ops: Ops) -> None:
    named = ops.gpus_by_call
    is_usable = np.append(cluster.fabric.gpu_speed > 0, False)
    if not (wrong := np.flatnonzero(~is_usable[np.minimum(named.values, cluster.n_gpus)])).size:
        return
    gpu, op = named.values[wrong[0]], np.argmax(ops.call == named.row_of_value[wrong[0]])
    where = f"Op {op} of {ops.name!r} names GPU {gpu}"
    if gpu >= cluster.n_gpus:
        raise InputError(
            f"{where}, and {cluster.name} has {cluster.n_gpus:,}. Use GPUs from 0 to "
            f"{cluster.n_gpus - 1}, or a larger cluster."
        )
    faults = "; ".join(map(str, cluster.faults))
    raise NoRouteError(f"{where}, which is lost ({faults}). Use a GPU that survives.")
