"""How fast a prefill pool hands KV caches to the pool that decodes."""

from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, Ragged
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.request import Call
from railsim.fabric import Cluster
from railsim.llm.deployment import Deployment
from railsim.schedules.goals import SEND
from railsim.workloads import Simulator
from railsim.workloads.loops import Repeated, in_phases

_SMALL, _LARGE = 2.0**10, 2.0**30


class Transfers(NamedTuple):
    """For each replica that prefills, the seconds that one of its workers takes to send a cache."""

    latency: Floats
    per_byte: Floats
    """For each byte that the cache has on one of the receiver's GPUs."""


def cache_sends(cluster: Cluster, senders: Ints, receivers: Ints) -> Ints:
    """A pair for each sender, with a receiver of its own rail in turn, if that rail has any.

    Mooncake keeps to the rails in this way under `MC_ENABLE_DEST_DEVICE_AFFINITY`.
    """
    rail = cluster.fabric.wired_rail
    on_rail, sending = (
        Ragged.grouped(rail[gpus], np.arange(len(gpus)), rail.max() + 1)
        for gpus in (receivers, senders)
    )
    chosen, count = np.arange(len(senders)) % len(receivers), on_rail.lengths[sending.row_of_value]
    place = on_rail.offsets[sending.row_of_value] + sending.place_in_row % np.maximum(count, 1)
    chosen[sending.values[count > 0]] = on_rail.values[place[count > 0]]
    return np.column_stack([senders, receivers[chosen]])


def time_transfers(
    simulator: Simulator, decode: Deployment, prefill: Deployment, receivers: Ints, senders: Ints
) -> Transfers:
    """Every GPU that prefills sends at once. `senders` has a row for each replica."""
    pairs = _within_domains_first(simulator.cluster, senders.ravel(), receivers.ravel())
    calls = [Call(Operation(SEND), own) for own in pairs.reshape(len(senders), -1, 2)]
    small, large = (
        simulator.play(in_phases("caches", [[[Repeated(call, size)] for call in calls]])).finish
        for size in (_SMALL, _LARGE)
    )
    # A request's cache goes from the GPUs of one worker to those of another, over as many NICs as
    # the narrower of the two has. Where senders outnumber receivers, the run has counted that.
    senders_a_receiver = max(senders.size / receivers.size, 1)
    side_by_side = min(prefill.attention_tp, decode.attention_tp * senders_a_receiver)
    per_byte = (large - small) / (_LARGE - _SMALL)
    return Transfers(small, per_byte * decode.attention_tp / side_by_side)


def _within_domains_first(cluster: Cluster, senders: Ints, receivers: Ints) -> Ints:
    """Where both pools lie in one domain, its links carry the caches and rails do not matter."""
    if np.ptp(cluster.fabric.domain_of[np.append(senders, receivers)]):
        return cache_sends(cluster, senders, receivers)
    return np.column_stack([senders, np.resize(receivers, len(senders))])
