"""Which GPUs of a cluster can reach each other, given its faults and its relay rule."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import numpy as np

from railsim._base.columns import Floats, Ints, ints, sum_by_bin
from railsim._base.errors import InputError, NoRouteError
from railsim.fabric.cluster import Cluster
from railsim.fabric.graph import Zone

T = TypeVar("T")
_FORWARDERS = {
    "job": "only a GPU of the same job",
    "nccl": "only a GPU of the same job",
    "none": "no GPU",
}


def relay_reach(cluster: Cluster, size: int) -> int:
    """Returns how many GPUs can forward for each other, if a job has `size` in each domain."""
    return {"nccl": cluster.domain.host_size, "none": 1}.get(cluster.relay, size)


def may_need_framework(cluster: Cluster, gpus: Ints) -> bool:
    """Whether NCCL may lack a route between these GPUs, so that a framework must forward."""
    return cluster.relay == "nccl" and not rails_meet(cluster, gpus)


def rails_meet(cluster: Cluster, gpus: Ints) -> bool:
    """Whether the network itself joins the rails of these GPUs."""
    return all(cluster.partitions[number].rails_meet for number in cluster.partitions_of(gpus))


def must_change_rails(cluster: Cluster, gpus: Ints) -> bool:
    """Whether direct sends among these GPUs must cross between rails that the network isolates."""
    fabric = cluster.fabric
    spans_domains_and_rails = np.ptp(fabric.domain_of[gpus]) and np.ptp(fabric.wired_rail[gpus])
    return bool(spans_domains_and_rails) and not rails_meet(cluster, gpus)


def reaches_every_rail(cluster: Cluster, gpus: Ints, job: Ints) -> bool:
    """Whether these GPUs are sure of a route to every rail. `job` lists all their job's GPUs."""
    if rails_meet(cluster, gpus):
        return True
    if cluster.relay == "job":
        # The job must hold each rank's whole tray, which has one GPU on every rail.
        fabric = cluster.fabric
        is_in_job = np.zeros(cluster.n_gpus, np.bool_)
        is_in_job[job] = True
        rails = fabric.rails[gpus, None]
        first_of_tray = gpus[:, None] - fabric.rail_of[gpus, None] % rails
        return bool(is_in_job[first_of_tray + np.arange(rails.max()) % rails].all())
    return cluster.relay == "domain"


def gpus_in_same_domains(cluster: Cluster, gpus: Ints) -> Ints:
    """Returns every GPU of the domains that hold any of these GPUs."""
    fabric = cluster.fabric
    return fabric.gpus_by_domain.take(np.unique(fabric.domain_of[gpus])).values


def connected_gpus(cluster: Cluster) -> Ints:
    """The largest set of surviving GPUs that working links still join, under the relay rule."""
    fabric = cluster.fabric
    is_working = (fabric.bandwidth > 0) & (fabric.zone != Zone.HOST)
    is_alive = fabric.gpu_speed > 0
    if fabric.relay == "none" and len(fabric.gpus_by_domain) > 1:
        ports = np.bincount(fabric.src[is_working & fabric.is_outside], minlength=fabric.n_gpus)
        is_alive &= ports[fabric.gateway] > 0
    gpus = np.flatnonzero(is_alive)
    component = fabric.router.components(is_working)[gpus]
    return ints(gpus[component == np.bincount(component, minlength=1).argmax()])


def with_best_drain(
    cluster: Cluster, play: Callable[[Cluster], T], time: Callable[[T], float]
) -> T:
    """Calls `play` on the cluster with and without its slow links, and returns the fastest result.

    An operator who recovers from faults drains a slow link if traffic is faster without it. The
    distinct speeds of the slow links are split into thirds. Draining the slowest third is always
    tried, and so is draining all. Draining two thirds is tried only if draining one helped.
    """
    fabric = cluster.fabric
    best = play(cluster)
    if not (fabric.recover and fabric.is_damaged):
        return best
    speed = _link_speeds(cluster).round(12)
    slow_speeds = np.unique(speed[(speed > 0) & (speed < 1)])
    thresholds = [third[-1] for third in np.array_split(slow_speeds, 3) if len(third)]
    last_try_helped = True
    for threshold in thresholds:
        if not last_try_helped and threshold != thresholds[-1]:
            continue
        bandwidth = np.where(speed <= threshold, 0.0, fabric.bandwidth)
        last_try_helped = False
        # Without its slow links the cluster may fall apart, or grow too large to play.
        with suppress(InputError):
            drained = play(replace(cluster, fabric=replace(fabric, bandwidth=bandwidth)))
            last_try_helped = time(drained) < time(best) * (1 - 1e-12)
            if last_try_helped:
                best = drained
    return best


def _link_speeds(cluster: Cluster) -> Floats:
    """Returns the share of its bandwidth that each link has left.

    Without a spine, NCCL keeps sending to a NIC that has lost a port. So that NIC's other ports
    count as slow too, which lets the whole NIC be drained.
    """
    fabric = cluster.fabric
    speed = fabric.bandwidth / fabric.nominal
    if not may_need_framework(cluster, np.arange(cluster.n_gpus)):
        return speed
    gpu = np.minimum(fabric.src, fabric.dst)
    ports = np.flatnonzero((gpu < fabric.n_gpus) & (fabric.zone == Zone.NETWORK))
    working_ports, all_ports = (
        sum_by_bin(gpu[ports], counted, fabric.n_gpus)[gpu[ports]]
        for counted in (np.sign(speed[ports]), np.ones(len(ports)))
    )
    speed[ports] *= working_ports / all_ports
    return speed


def no_route(cluster: Cluster, src: int, dst: int) -> NoRouteError:
    """Makes the error for two nodes that have no route, with the likely causes and remedies."""
    ends = [f"GPU {node}" if node < cluster.n_gpus else "a switch" for node in (src, dst)]
    causes = []
    cures = []
    if cluster.faults:
        causes.append("; ".join(map(str, cluster.faults)))
        cures.append("leave the cut-off GPUs out of the job")
    if allowed := _FORWARDERS.get(cluster.relay):
        causes.append(f"relay={cluster.relay!r}, under which {allowed} forwards for another")
        cures += _cures_for_rule(cluster)
    because = f", with {' and '.join(causes)}" if causes else ""
    advice = ", or ".join(cures or ["add links that join them"])
    error = NoRouteError(
        f"There is no route from {ends[0]} to {ends[1]} on {cluster.name}{because}. "
        f"{advice[0].upper()}{advice[1:]}."
    )
    error.gpus = tuple(node for node in (src, dst) if node < cluster.n_gpus)
    return error


def _cures_for_rule(cluster: Cluster) -> list[str]:
    if cluster.relay == "none":
        return ["use relay='nccl'"]
    if rails_meet(cluster, np.arange(cluster.n_gpus)):
        return []
    cures = ["give the job GPUs on the same rails in each of its domains"]
    if cluster.relay == "nccl":
        cures.append("leave the algorithm on 'auto'")
    return [*cures, "use a network with a spine between the rails", "assume relay='domain'"]
