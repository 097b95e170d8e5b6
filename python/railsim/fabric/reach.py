"""Who can reach whom in a cluster, under its faults and its relay rule."""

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
    """How many GPUs can forward for one another, if a job holds whole domains of this size."""
    return {"nccl": cluster.domain.host_size, "none": 1}.get(cluster.relay, size)


def may_need_framework(cluster: Cluster, gpus: Ints) -> bool:
    """Whether NCCL may lack a route between these GPUs that a framework above it could make."""
    return cluster.relay == "nccl" and not rails_meet(cluster, gpus)


def rails_meet(cluster: Cluster, gpus: Ints) -> bool:
    """Whether the network itself joins the rails of these GPUs."""
    return all(cluster.partitions[number].rails_meet for number in cluster.partitions_of(gpus))


def must_change_rails(cluster: Cluster, gpus: Ints) -> bool:
    """Whether sending straight between all these GPUs needs rails to meet that do not."""
    fabric = cluster.fabric
    crosses = np.ptp(fabric.domain_of[gpus]) and np.ptp(fabric.wired_rail[gpus])
    return bool(crosses) and not rails_meet(cluster, gpus)


def reaches_every_rail(cluster: Cluster, gpus: Ints, job: Ints) -> bool:
    """Whether these ranks can count on a route to any rail. `job` holds their job's GPUs."""
    if rails_meet(cluster, gpus):
        return True
    if cluster.relay == "job":
        fabric, is_held = cluster.fabric, np.zeros(cluster.n_gpus, np.bool_)
        is_held[job], rails = True, fabric.rails[gpus, None]
        first = gpus[:, None] - fabric.rail_of[gpus, None] % rails
        return bool(is_held[first + np.arange(rails.max()) % rails].all())
    return cluster.relay == "domain"


def neighbours(cluster: Cluster, gpus: Ints) -> Ints:
    """All the GPUs of the domains that these are in."""
    fabric = cluster.fabric
    return fabric.gpus_by_domain.take(np.unique(fabric.domain_of[gpus])).values


def connected_gpus(cluster: Cluster) -> Ints:
    """The largest set of surviving GPUs that working links still join, under the relay rule."""
    fabric = cluster.fabric
    live = (fabric.bandwidth > 0) & (fabric.zone != Zone.HOST)
    alive = fabric.gpu_speed > 0
    if fabric.relay == "none" and len(fabric.gpus_by_domain) > 1:
        ports = np.bincount(fabric.src[live & fabric.is_outside], minlength=fabric.n_gpus)
        alive &= ports[fabric.gateway] > 0
    gpus = np.flatnonzero(alive)
    island = fabric.router.components(live)[gpus]
    return ints(gpus[island == np.bincount(island, minlength=1).argmax()])


def with_best_drain(
    cluster: Cluster, play: Callable[[Cluster], T], time: Callable[[T], float]
) -> T:
    """What `play` gives on the cluster, or with some slow links out of service if that is faster.

    An operator who recovers from faults drains a slow link if traffic is better off without it.
    The slowest third are tried, then all, and the slowest two thirds if the first try gained.
    """
    fabric, best = cluster.fabric, play(cluster)
    if not (fabric.recover and fabric.is_damaged):
        return best
    speed = _link_speeds(cluster).round(12)
    speeds = np.unique(speed[(speed > 0) & (speed < 1)])
    thirds, gained = [part[-1] for part in np.array_split(speeds, 3) if len(part)], True
    for fastest in thirds:
        if not gained and fastest != thirds[-1]:
            continue
        bandwidth, gained = np.where(speed <= fastest, 0.0, fabric.bandwidth), False
        # Without its slow links the cluster may fall apart, or grow too large to play.
        with suppress(InputError):
            rival = play(replace(cluster, fabric=replace(fabric, bandwidth=bandwidth)))
            gained = time(rival) < time(best) * (1 - 1e-12)
            best = rival if gained else best
    return best


def _link_speeds(cluster: Cluster) -> Floats:
    """The share of its bandwidth that each link has left.

    Without a spine, NCCL keeps sending to a NIC that has lost a port. So the other ports count as
    slow too, and the whole NIC may be drained.
    """
    fabric = cluster.fabric
    speed = fabric.bandwidth / fabric.nominal
    if not may_need_framework(cluster, np.arange(cluster.n_gpus)):
        return speed
    gpu = np.minimum(fabric.src, fabric.dst)
    ports = np.flatnonzero((gpu < fabric.n_gpus) & (fabric.zone == Zone.NETWORK))
    alive, built = (
        sum_by_bin(gpu[ports], counted, fabric.n_gpus)[gpu[ports]]
        for counted in (np.sign(speed[ports]), np.ones(len(ports)))
    )
    speed[ports] *= alive / built
    return speed


def no_route(cluster: Cluster, src: int, dst: int) -> NoRouteError:
    """The error for two nodes that cannot reach each other, with its likely causes and cures."""
    ends = [f"GPU {node}" if node < cluster.n_gpus else "a switch" for node in (src, dst)]
    causes, cures = [], []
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
    cures += ["leave the algorithm on 'auto'"] * (cluster.relay == "nccl")
    return [*cures, "use a network whose rails meet", "assume relay='domain'"]
