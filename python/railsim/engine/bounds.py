"""Computes a lower bound on a collective's time, from cuts, maximum flows and latency.

The bound lets any node forward data. Only ranks may reduce, except for switches whose hardware can.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from railsim._base.columns import Floats, Ints
from railsim.engine import flow_bounds
from railsim.fabric import Cluster, Fabric
from railsim.schedules.goals import SEND, traffic_across_cut

# A graph with more distinct link speeds than this gets cuts for only a sample of the speeds.
_MAX_SPEEDS = 16


class Cuts(NamedTuple):
    """A division of the fabric into sides."""

    side: Ints
    """The side of each GPU."""
    bandwidth_out: Floats
    """The bytes per second that each side can send to the others."""
    bandwidth_in: Floats
    """The bytes per second that each side can receive from the others."""


_CACHED_CUTS: WeakKeyDictionary[Fabric, list[Cuts]] = WeakKeyDictionary()
_CACHED_FLOW_BOUNDS: WeakKeyDictionary[Fabric, dict[bytes, float]] = WeakKeyDictionary()


class Bound(NamedTuple):
    """A lower bound for every size: the seconds for each byte, and the seconds of latency."""

    per_byte: float
    latency: float

    def at(self, size: float) -> float:
        return max(self.per_byte * size, self.latency)


def lower_bound(
    cluster: Cluster, op: str, gpus: Ints, root: int = 0, shares: Floats | None = None
) -> Bound:
    """Returns a bound that no schedule can beat. `shares` is the matrix of an uneven all-to-all."""
    fabric = cluster.fabric
    if op == SEND:
        op = "broadcast"
    per_byte = _cut_bound(cluster, op, gpus, root, shares)
    if flow_bounds.is_affordable(fabric, len(gpus)):
        from_flows = _flow_bound(fabric, op, gpus, root, shares)
        # If both methods find the same cut, they differ by rounding, and the first is the cleaner.
        if from_flows > per_byte * (1 + 1e-9):
            per_byte = from_flows
        senders = [root] if op in ("broadcast", "reduce") else list(range(len(gpus)))
    else:
        # On a large fabric, only the latency from one sender is searched for.
        senders = [root if shares is None else int(np.count_nonzero(shares, axis=1).argmax())]
    latency = max(_latency_to_farthest(fabric, op, gpus, sender, shares) for sender in senders)
    return Bound(per_byte, latency)


def _cut_bound(cluster: Cluster, op: str, gpus: Ints, root: int, shares: Floats | None) -> float:
    """Returns the seconds per byte that the tightest of the fabric's nested cuts needs."""
    fabric = cluster.fabric
    if fabric not in _CACHED_CUTS:
        _CACHED_CUTS[fabric] = _nested_cuts(fabric)
    partitions = [cluster.partitions[number] for number in cluster.partitions_of(gpus)]
    domains = [partition.domain for partition in partitions]
    network_reduces = any(partition.sharp for partition in partitions)
    domain_reduces = any(domain.switch_reduces and domain.size > 1 for domain in domains)
    per_byte = 0.0
    for level, cuts in enumerate(_CACHED_CUTS[fabric]):
        has_rank = np.bincount(cuts.side[gpus]) > 0
        sides = np.flatnonzero(has_rank)
        if len(sides) == 1:
            continue
        side_of_rank = np.cumsum(has_rank)[cuts.side[gpus]] - 1
        capacity = np.array([cuts.bandwidth_out[sides], cuts.bandwidth_in[sides]])
        crossing = traffic_across_cut(op, side_of_rank, root, shares)
        per_byte = max(per_byte, (crossing[capacity > 0] / capacity[capacity > 0]).max(initial=0))
        switch_reduces = network_reduces or (domain_reduces and level == 0)
        if op == "all_reduce" and not switch_reduces:
            # Summing among k sides and giving all of them the sum takes 2(k − 1) messages.
            total = capacity.sum(axis=1).min()
            per_byte = max(per_byte, 2 * (len(sides) - 1) / total if total else np.inf)
    return float(per_byte)


def _flow_bound(fabric: Fabric, op: str, gpus: Ints, root: int, shares: Floats | None) -> float:
    """Returns the seconds per byte that maximum flows prove. They are cached for other sizes."""
    if shares is not None:
        return flow_bounds.time_per_byte(fabric, op, gpus, root, shares)
    cached = _CACHED_FLOW_BOUNDS.setdefault(fabric, {})
    key = f"{op} {root} ".encode() + gpus.tobytes()
    if key not in cached:
        cached[key] = flow_bounds.time_per_byte(fabric, op, gpus, root, None)
    return cached[key]


def _latency_to_farthest(
    fabric: Fabric, op: str, gpus: Ints, rank: int, shares: Floats | None
) -> float:
    """Returns the least latency from a rank to its farthest peer, or in a reduce from that peer."""
    if not fabric.latency.any():
        return 0.0
    peers = gpus
    if shares is not None:
        peers = gpus[shares[rank] > 0]
    elif op == "send_recv":
        peers = gpus[[(rank + 1) % len(gpus)]]
    latencies = fabric.router.least_latencies(int(gpus[rank]), op == "reduce")
    return float(latencies[peers].max(initial=0.0))


def _nested_cuts(fabric: Fabric) -> list[Cuts]:
    """Divides the fabric into ever larger sides, starting from single nodes.

    In a Clos, each level merges the sides that the links of the next tier join. In any other graph,
    the first levels merge domains and leaves if there are any. The later levels add links from the
    fastest to the slowest. Dead links join sides too, so that a fault leaves the cuts as they are
    and only lowers their bandwidth.
    """
    if fabric.is_clos:
        level_of_link = fabric.link_tier
    else:
        speeds = np.unique(fabric.nominal)[1:]
        sampled = speeds[:: len(speeds) // _MAX_SPEEDS + 1]
        level_of_link = len(sampled) - np.searchsorted(sampled, fabric.nominal, side="right")
        if fabric.is_outside.any():
            touches_a_gpu = np.minimum(fabric.src, fabric.dst) < fabric.n_gpus
            leads_to_a_leaf = (fabric.link_tier > 0) & touches_a_gpu
            level_outside = np.where(leads_to_a_leaf, 1, level_of_link + 2)
            level_of_link = np.where(fabric.is_outside, level_outside, 0)
    return [Cuts(*cuts) for cuts in fabric.router.nested_cuts(level_of_link)]
