"""Times the transfer of KV caches from a prefill pool to a decode pool."""

from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, Ragged
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.request import Call
from railsim.fabric import Cluster
from railsim.llm.deployment import Deployment
from railsim.schedules.goals import SEND
from railsim.workloads import Simulator
from railsim.workloads.loops import RepeatedCall, in_phases

# Sends of these two sizes are timed, to tell the latency from the time per byte.
_SMALL_BYTES = 2.0**10
_LARGE_BYTES = 2.0**30


class CacheTransfers(NamedTuple):
    """How long a worker takes to send a KV cache. Each column is by prefill replica."""

    latency: Floats
    per_byte: Floats
    """The seconds for each byte that the cache occupies on one of the receiver's GPUs."""


def cache_send_pairs(cluster: Cluster, senders: Ints, receivers: Ints) -> Ints:
    """Pairs each sender with a receiver, and returns a row of (sender, receiver) for each.

    The senders of a rail take that rail's receivers in turn, as in Mooncake with
    `MC_ENABLE_DEST_DEVICE_AFFINITY`. A sender whose rail has no receiver may get any receiver.
    """
    rail_of = cluster.fabric.wired_rail
    n_rails = rail_of.max() + 1
    receivers_by_rail = Ragged.grouped(rail_of[receivers], np.arange(len(receivers)), n_rails)
    senders_by_rail = Ragged.grouped(rail_of[senders], np.arange(len(senders)), n_rails)
    sender_rail = senders_by_rail.row_of_value
    receivers_on_rail = receivers_by_rail.lengths[sender_rail]
    turn = senders_by_rail.place_in_row % np.maximum(receivers_on_rail, 1)
    position = receivers_by_rail.offsets[sender_rail] + turn
    has_receiver = receivers_on_rail > 0
    chosen = np.arange(len(senders)) % len(receivers)
    chosen[senders_by_rail.values[has_receiver]] = receivers_by_rail.values[position[has_receiver]]
    return np.column_stack([senders, receivers[chosen]])


def time_cache_transfers(
    simulator: Simulator, decode: Deployment, prefill: Deployment, receivers: Ints, senders: Ints
) -> CacheTransfers:
    """Times the transfers while all prefill GPUs send at once.

    `receivers` and `senders` are the GPUs of the two pools, with one row for each replica.
    """
    pairs = _pairs_between_pools(simulator.cluster, senders.ravel(), receivers.ravel())
    pairs_by_replica = pairs.reshape(len(senders), -1, 2)
    calls = [Call(Operation(SEND), replica_pairs) for replica_pairs in pairs_by_replica]

    def seconds_by_replica(size: float) -> Floats:
        chains = [[RepeatedCall(call, size)] for call in calls]
        return simulator.play(in_phases("caches", [chains])).finish

    latency = seconds_by_replica(_SMALL_BYTES)
    per_byte = (seconds_by_replica(_LARGE_BYTES) - latency) / (_LARGE_BYTES - _SMALL_BYTES)
    # A request's cache goes from the GPUs of one worker to the GPUs of another, over as many NICs
    # as the narrower worker has. If senders outnumber receivers, then `per_byte` already includes
    # the sharing of each receiver's NIC.
    senders_per_receiver = max(senders.size / receivers.size, 1)
    parallel_nics = min(prefill.attention_tp, decode.attention_tp * senders_per_receiver)
    return CacheTransfers(latency, per_byte * decode.attention_tp / parallel_nics)


def _pairs_between_pools(cluster: Cluster, senders: Ints, receivers: Ints) -> Ints:
    """Pairs the GPUs by rail, unless both pools lie in one domain, where rails do not matter."""
    if np.ptp(cluster.fabric.domain_of[np.append(senders, receivers)]):
        return cache_send_pairs(cluster, senders, receivers)
    return np.column_stack([senders, np.resize(receivers, len(senders))])
