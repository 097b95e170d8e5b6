"""How many messages the busiest rank of a pair-by-pair call has to post, and how long that takes.

NCCL's kernel starts each send to a peer in its domain. A proxy thread on the CPU posts each send
over the network, and the NIC sends one while the thread posts the next. Under PXN, one rank sends
all that its host has for a receiver, and it posts up to eight of those messages as one. That is
`NCCL_NET_IB_MAX_RECVS` in NCCL's src/transport/net_ib.
"""

from typing import Any, NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, ints
from railsim.fabric import Cluster
from railsim.fabric.partition import Partition
from railsim.hardware.library import Library
from railsim.schedules.protocol import Protocol
from railsim.schedules.traffic import Flows, Pattern

_MOST_MERGED = 8


class Messages(NamedTuple):
    """The most that one rank sends or receives: within its domain, and over the network."""

    inside: Any = 0
    across: Any = 0

    def added_to(self, protocol: Protocol, library: Library) -> Protocol:
        """The protocol with the time for these messages. The first is part of its launch."""
        inside, across = (np.maximum(count - 1, 0) for count in self)
        launch = protocol.launch + inside * library.message_inside
        return protocol._replace(launch=launch, posting=across * library.message_across)


NO_MESSAGES = Messages()


def most_merged(cluster: Cluster, partition: Partition) -> int:
    """How many GPUs in a row can have their messages for one receiver posted as one."""
    has_pxn = not partition.rails_meet or (
        partition.design.pxn if partition.design else cluster.fabric.pxn.any()
    )
    if cluster.relay == "none" or not has_pxn:
        return 1
    return min(partition.domain.host_size, _MOST_MERGED)


def messages_of(pattern: Pattern, cluster: Cluster, gpus: Ints) -> Messages:
    """The messages of a pattern whose ranks are on these GPUs."""
    fabric = cluster.fabric
    merged = ints([most_merged(cluster, one) for one in cluster.partitions])
    first = gpus - fabric.rail_of[gpus] % merged[fabric.partition_of[gpus]]
    return count_messages(pattern, fabric.domain_of[gpus], first)


def count_messages(pattern: Pattern, domain_of: Ints, merges_with: Ints) -> Messages:
    """Ranks with the same `merges_with` share the posting of their messages."""
    if isinstance(pattern, Flows):
        return _of_pairs(pattern.hops.src, pattern.hops.dst, domain_of, merges_with)
    groups = pattern.groups
    if pattern.shares is not None:
        members = groups.values.reshape(len(groups), -1)
        each = [_of_matrix(pattern.shares, domain_of[row], merges_with[row]) for row in members]
        return Messages(*np.max(each, axis=0))

    def alike(label: Ints) -> Ints:
        """For each member, how many of its group have its label."""
        key = groups.row_of_value * (label.max(initial=0) + 1) + label[groups.values]
        _, which, counts = np.unique(key, return_inverse=True, return_counts=True)
        return counts[which]

    near = alike(domain_of)
    across = np.ceil((groups.lengths[groups.row_of_value] - near) / alike(merges_with))
    return Messages(near.max(initial=1) - 1, across.max(initial=0))


def _of_pairs(src: Ints, dst: Ints, domain_of: Ints, merges_with: Ints) -> Messages:
    near, ranks = domain_of[src] == domain_of[dst], len(domain_of)
    inside = max(np.bincount(ends[near]).max(initial=0) for ends in (src, dst))
    _, host, sharing = np.unique(merges_with, return_inverse=True, return_counts=True)
    sender, receiver = np.divmod(np.unique(host[src[~near]] * ranks + dst[~near]), ranks)
    sent = np.ceil(np.bincount(sender, minlength=len(sharing)) / sharing)
    return Messages(inside, max(sent.max(), np.bincount(receiver).max(initial=0)))


def _of_matrix(shares: Floats, domain_of: Ints, merges_with: Ints) -> Messages:
    sends, near = shares > 0, domain_of[:, None] == domain_of
    inside = max(np.count_nonzero(sends & near, axis=axis).max() for axis in (0, 1))
    order = np.argsort(merges_with)
    _, starts, sharing = np.unique(merges_with[order], return_index=True, return_counts=True)
    posts = np.logical_or.reduceat((sends & ~near)[order], starts)
    return Messages(
        inside, max(np.ceil(posts.sum(axis=1) / sharing).max(), posts.sum(axis=0).max())
    )
