"""What crossing between the partitions of a mixed cluster costs, in closed form."""

import numpy as np

from railsim._base.columns import Floats, Ints, distinct_rows, floats
from railsim.collectives.backends import Backend
from railsim.fabric import Cluster
from railsim.fabric.graph import HostLink
from railsim.hardware import hosts
from railsim.schedules.goals import PAIRWISE, bus_factor, must_cross
from railsim.training.analytic.alpha_beta import AlphaBeta


def members_by_partition(cluster: Cluster, groups: Ints) -> Ints:
    """How many ranks of each group lie in each partition. Both go by [stage, group, …]."""
    numbers = np.arange(len(cluster.partitions))
    return np.stack([(cluster.fabric.partition_of[groups] == n).sum(axis=-1) for n in numbers], -1)


def crossing_cost(cluster: Cluster, backend: Backend, op: str, members: Ints) -> AlphaBeta:
    """By stage: the time for the bytes that must cross, on the slowest of the links that they pass.

    Those are a partition's way to the border, its border NICs and its host links. Each stage is
    taken to have them to itself.
    """
    if op == "all_reduce":
        # Its sums are scattered evenly over the partitions, whatever their sizes, and gathered.
        halves = [
            _crossing_cost(cluster, backend, half, members, even=True)
            for half in ("reduce_scatter", "all_gather")
        ]
        return halves[0].plus(halves[1])
    return _crossing_cost(cluster, backend, op, members, even=False)


def flat_cost(cluster: Cluster, backend: Backend, op: str, ranks: int) -> AlphaBeta:
    """The time of a collective whose every hop passes the hosts, at the slowest host's rate."""
    rate = _host_rates(cluster, backend.host_path(reduces="reduce" in op)).min()
    hops = 1 if op in PAIRWISE else (ranks - 1) * (2 if op == "all_reduce" else 1)
    copies = 0.0 if cluster.is_ideal else 2 * hosts.figure("copy_latency")
    latency = backend.protocol(cluster).step_across + copies
    return AlphaBeta(bus_factor(op, ranks) / rate, hops * latency * (ranks > 1))


def _crossing_cost(
    cluster: Cluster, backend: Backend, op: str, members: Ints, even: bool
) -> AlphaBeta:
    assert cluster.border
    protocol, path = backend.protocol(cluster), backend.host_path(op == "reduce_scatter")
    crossing = _crossing(op, np.minimum(members, 1) if even else members)
    nic, border = (
        protocol.efficiency_across
        * floats(
            [
                (one.domain.nic_bandwidth * one.border_nics / one.domain.size, one.border_capacity)
                for one in cluster.partitions
            ]
        ).T
    )
    # Only what arrives passes the core that adds.
    by_way = [_host_rates(cluster, links) for links in (path & ~HostLink.CPU, path)]
    by_rank = crossing / np.maximum(members, 1) / np.minimum(by_way, nic)[:, None, None]
    by_border = crossing.sum(axis=2) / border
    per_byte = np.maximum(by_rank.max(axis=(0, 2, 3)), by_border.max(axis=(0, 2)))
    links = cluster.border.latency + 2 * hosts.figure("copy_latency") * bool(path)
    latency = protocol.step_across + (0.0 if cluster.is_ideal else links)
    hops = np.count_nonzero(members, axis=2).max(axis=1) - 1
    return AlphaBeta(per_byte[:, None], latency * hops[:, None])


def _crossing(op: str, members: Ints) -> Floats:
    """The share of the size that leaves each partition, and that enters it, for each group."""
    rows = members.reshape(-1, members.shape[-1])
    examples, which = distinct_rows(rows)
    shares = np.zeros((2, len(examples), rows.shape[1]))
    for number, counts in enumerate(rows[examples]):
        if len(present := np.flatnonzero(counts)) > 1:
            side = np.repeat(np.arange(len(present)), counts[present])
            shares[:, number, present] = must_cross(op, side, 0, None)
    return shares[:, which].reshape(2, *members.shape)


def _host_rates(cluster: Cluster, path: HostLink) -> Floats:
    """For each partition, the rate of the slowest host link on the path."""
    assert cluster.border
    tcp = cluster.border.tcp_bandwidth
    rates = [hosts.link_rates(one.domain.gpu, tcp) for one in cluster.partitions]
    return floats(np.where([kind in path for kind in HostLink], rates, np.inf).min(axis=1))
