"""The closed-form cost of traffic between the partitions of a mixed cluster."""

import numpy as np

from railsim._base.columns import Floats, Ints, distinct_rows, floats
from railsim.collectives.backends import Backend, gloo_copies
from railsim.fabric import Cluster
from railsim.fabric.graph import HostLink
from railsim.hardware import hosts
from railsim.schedules.goals import PAIRWISE_OPERATIONS, bus_factor, traffic_across_cut
from railsim.schedules.stages import Copies
from railsim.training.analytic.alpha_beta import AlphaBeta

_ALL_REDUCE_HALVES = ("reduce_scatter", "all_gather")
_SUMMING_LINKS = HostLink.CPU | HostLink.GLOO_SUM


def members_by_partition(cluster: Cluster, groups: Ints) -> Ints:
    """Turns GPUs by [stage, group, rank] into counts of ranks by [stage, group, partition]."""
    partition_of_rank = cluster.fabric.partition_of[groups]
    partitions = range(len(cluster.partitions))
    return np.stack([(partition_of_rank == number).sum(axis=-1) for number in partitions], -1)


def crossing_cost(cluster: Cluster, backend: Backend, op: str, members: Ints) -> AlphaBeta:
    """Costs, for each stage, the bytes of a collective that must cross the border.

    The slowest link on their way sets the time. That is a partition's connection to the border,
    its border NICs, or a link in its hosts. Each stage is assumed to have these links to itself.
    `members` comes from `members_by_partition`.
    """
    if backend.actual_operation(op) != "all_reduce":
        return _one_crossing(cluster, backend, op, members, unpacks=op == "all_gather")
    # An all-reduce scatters its sums evenly over the partitions, whatever their sizes.
    splits_evenly = op == "all_reduce"
    scatter, gather = (
        _one_crossing(cluster, backend, half, members, splits_evenly=splits_evenly)
        for half in _ALL_REDUCE_HALVES
    )
    return scatter.plus(gather)


def through_hosts_cost(cluster: Cluster, backend: Backend, op: str, ranks: int) -> AlphaBeta:
    """Costs a collective in which every hop passes through the hosts, by the slowest host."""
    if ranks <= 1:
        return AlphaBeta(0.0, 0.0)
    op = backend.actual_operation(op)
    protocol = backend.protocol(cluster, gloo_copies(op, ranks))
    # One thread does the sending, and it also receives as much as it sends.
    thread_rate = _host_rates(cluster, HostLink.TCP).min() / 2
    stages = _ALL_REDUCE_HALVES if op == "all_reduce" else [op]
    per_byte = 0.0
    for stage in stages:
        path_rate = _host_rates(cluster, backend.host_path(reduces="reduce" in stage)).min()
        per_byte += bus_factor(stage, ranks) / min(path_rate, thread_rate)
    hops = 1 if op in PAIRWISE_OPERATIONS else (ranks - 1) * len(stages)
    latency = protocol.step_across + (
        0.0 if cluster.is_ideal else 2 * hosts.transport_constant("copy_latency")
    )
    return AlphaBeta(per_byte + protocol.copying, hops * latency)


def _one_crossing(
    cluster: Cluster,
    backend: Backend,
    op: str,
    members: Ints,
    *,
    splits_evenly: bool = False,
    unpacks: bool = False,
) -> AlphaBeta:
    """Costs a collective whose data crosses the border once.

    With `splits_evenly`, each partition owns an equal share of the data, whatever its ranks. With
    `unpacks`, the receiving host copies what arrives once more.
    """
    assert cluster.border
    protocol = backend.protocol(cluster, Copies(over_pcie=1.0))
    path = backend.host_path(op == "reduce_scatter")
    nic_rate = protocol.efficiency_across * floats(
        [
            partition.domain.nic_bandwidth * partition.border_nics / partition.domain.size
            for partition in cluster.partitions
        ]
    )
    border_rate = protocol.efficiency_across * floats(
        [partition.border_capacity for partition in cluster.partitions]
    )
    # Only arriving data passes through the CPU core that sums.
    outgoing_rate = np.minimum(_host_rates(cluster, path & ~_SUMMING_LINKS), nic_rate)
    incoming_rate = np.minimum(_host_rates(cluster, path), nic_rate)

    # These four are indexed by [stage, group, partition].
    leaving, entering = _crossing_shares(op, np.minimum(members, 1) if splits_evenly else members)
    sent_per_rank = leaving / np.maximum(members, 1)
    received_per_rank = entering / np.maximum(members, 1)

    on_rank_links = np.maximum(sent_per_rank / outgoing_rate, received_per_rank / incoming_rate)
    # Gloo has one thread that both sends and receives.
    in_thread = (sent_per_rank + received_per_rank) / _host_rates(cluster, path & HostLink.TCP)
    slowest_rank = np.maximum(on_rank_links, in_thread).max(axis=(1, 2))
    on_border = np.maximum(leaving.sum(axis=1), entering.sum(axis=1)) / border_rate
    per_byte = np.maximum(slowest_rank, on_border.max(axis=1))

    # Nothing is sent while whole tensors are copied.
    most_sent = sent_per_rank.max(axis=(1, 2))
    most_received = received_per_rank.max(axis=(1, 2))
    unpacking = backend.protocol(cluster, Copies(on_the_host=unpacks)).copying
    per_byte += (most_sent + most_received) * protocol.copying + most_received * unpacking

    copy_latency = 2 * hosts.transport_constant("copy_latency") if path else 0.0
    link_latency = 0.0 if cluster.is_ideal else cluster.border.latency + copy_latency
    hops = np.count_nonzero(members, axis=2).max(axis=1) - 1
    return AlphaBeta(per_byte[:, None], (protocol.step_across + link_latency) * hops[:, None])


def _crossing_shares(op: str, members: Ints) -> tuple[Floats, Floats]:
    """Returns the shares of the size that leave and that enter each partition, for each group."""
    groups = members.reshape(-1, members.shape[-1])
    examples, example_of_group = distinct_rows(groups)
    shares = np.zeros((2, len(examples), groups.shape[1]))
    for example, counts in enumerate(groups[examples]):
        if len(present := np.flatnonzero(counts)) > 1:
            side_of_rank = np.repeat(np.arange(len(present)), counts[present])
            shares[:, example, present] = traffic_across_cut(op, side_of_rank, 0, None)
    leaving, entering = shares[:, example_of_group].reshape(2, *members.shape)
    return leaving, entering


def _host_rates(cluster: Cluster, path: HostLink) -> Floats:
    """Returns, for each partition, the rate of the slowest host link on the path."""
    border = cluster.border
    assert border
    rates = [
        hosts.link_rates(partition.domain.gpu, border.tcp_bandwidth, border.latency)
        for partition in cluster.partitions
    ]
    is_on_path = [link in path for link in HostLink]
    return floats(np.where(is_on_path, rates, np.inf).min(axis=1))
