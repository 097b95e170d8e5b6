"""Counts the messages that the busiest rank of a pair-by-pair call posts, and times the posting.

NCCL's kernel starts each send to a peer in the same domain. A proxy thread on the CPU posts each
send over the network, and the NIC sends one message while the thread posts the next. Under PXN, one
rank sends all that its host has for a receiver, and it posts up to eight of those messages as one.
That limit is `NCCL_NET_IB_MAX_RECVS` in NCCL's src/transport/net_ib.
"""

from typing import Any, NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, ints
from railsim.fabric import Cluster
from railsim.fabric.partition import Partition
from railsim.hardware.library import Library
from railsim.schedules.protocol import Protocol
from railsim.schedules.traffic import Flows, Pattern

_MAX_MERGED = 8


class Messages(NamedTuple):
    """The most messages that any rank sends or receives, within its domain and over the network.

    The counts may be numpy columns.
    """

    inside: Any = 0
    across: Any = 0

    def added_to(self, protocol: Protocol, library: Library) -> Protocol:
        """Adds the time for these messages to a protocol, whose launch covers the first message."""
        return protocol._replace(
            launch=protocol.launch + np.maximum(self.inside - 1, 0) * library.message_inside,
            posting=np.maximum(self.across - 1, 0) * library.message_across,
        )


NO_MESSAGES = Messages()


def max_merged_messages(cluster: Cluster, partition: Partition) -> int:
    """Returns how many adjacent GPUs can have their messages for one receiver posted as one."""
    has_pxn = not partition.rails_meet or (
        partition.design.pxn if partition.design else cluster.fabric.pxn.any()
    )
    if cluster.relay == "none" or not has_pxn:
        return 1
    return min(partition.domain.host_size, _MAX_MERGED)


def messages_of(pattern: Pattern, cluster: Cluster, gpus: Ints) -> Messages:
    """Counts the messages of a pattern whose ranks are on these GPUs."""
    fabric = cluster.fabric
    n_merged = ints([max_merged_messages(cluster, partition) for partition in cluster.partitions])
    first_merged_gpu = gpus - fabric.rail_of[gpus] % n_merged[fabric.partition_of[gpus]]
    return count_messages(pattern, fabric.domain_of[gpus], first_merged_gpu)


def count_messages(pattern: Pattern, domain_of: Ints, merges_with: Ints) -> Messages:
    """Counts the messages of a pattern, given a domain and a `merges_with` label for each rank.

    Ranks with the same label merge their messages to each receiver, and share the work of posting.
    """
    if isinstance(pattern, Flows):
        return _count_for_pairs(pattern.hops.src, pattern.hops.dst, domain_of, merges_with)
    groups = pattern.groups
    if pattern.shares is not None:
        by_group = [
            _count_for_matrix(pattern.shares, domain_of[members], merges_with[members])
            for members in groups.values.reshape(len(groups), -1)
        ]
        return Messages(*np.max(by_group, axis=0))

    def count_with_same(label: Ints) -> Ints:
        """For each member, counts the members of its group that have its label, itself included."""
        key = groups.row_of_value * (label.max(initial=0) + 1) + label[groups.values]
        _, index, counts = np.unique(key, return_inverse=True, return_counts=True)
        return counts[index]

    in_same_domain = count_with_same(domain_of)
    in_other_domains = groups.lengths[groups.row_of_value] - in_same_domain
    posted = np.ceil(in_other_domains / count_with_same(merges_with))
    return Messages(in_same_domain.max(initial=1) - 1, posted.max(initial=0))


def _count_for_pairs(src: Ints, dst: Ints, domain_of: Ints, merges_with: Ints) -> Messages:
    n_ranks = len(domain_of)
    is_inside = domain_of[src] == domain_of[dst]
    inside = max(np.bincount(ends[is_inside]).max(initial=0) for ends in (src, dst))
    _, host, ranks_on_host = np.unique(merges_with, return_inverse=True, return_counts=True)
    merged = np.unique(host[src[~is_inside]] * n_ranks + dst[~is_inside])
    sending_host, receiver = np.divmod(merged, n_ranks)
    posted = np.ceil(np.bincount(sending_host, minlength=len(ranks_on_host)) / ranks_on_host)
    return Messages(inside, max(posted.max(), np.bincount(receiver).max(initial=0)))


def _count_for_matrix(shares: Floats, domain_of: Ints, merges_with: Ints) -> Messages:
    sends = shares > 0
    is_inside = domain_of[:, None] == domain_of
    inside = max(np.count_nonzero(sends & is_inside, axis=axis).max() for axis in (0, 1))
    by_host = np.argsort(merges_with)
    _, starts, ranks_on_host = np.unique(
        merges_with[by_host], return_index=True, return_counts=True
    )
    host_sends_to = np.logical_or.reduceat((sends & ~is_inside)[by_host], starts)
    posted = np.ceil(host_sends_to.sum(axis=1) / ranks_on_host)
    received = host_sends_to.sum(axis=0)
    return Messages(inside, max(posted.max(), received.max()))
