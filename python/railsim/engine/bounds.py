"""A time that no schedule can beat, from cuts, from flows and from latency.

Any node may forward, and switches reduce where the hardware can. Only ranks reduce otherwise.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from railsim._base.columns import Floats, Ints
from railsim.engine import flow_bounds
from railsim.fabric import Cluster, Fabric
from railsim.schedules.goals import SEND, must_cross

_MAX_SPEEDS = 16


class Cuts(NamedTuple):
    """The side of each GPU, and what each side can send and receive."""

    side: Ints
    out: Floats
    into: Floats


_CUTS: WeakKeyDictionary[Fabric, list[Cuts]] = WeakKeyDictionary()
_FROM_FLOWS: WeakKeyDictionary[Fabric, dict[bytes, float]] = WeakKeyDictionary()


class Bound(NamedTuple):
    """The least seconds for each byte of the size, and the least for any size."""

    per_byte: float
    latency: float

    def at(self, size: float) -> float:
        return max(self.per_byte * size, self.latency)


def lower_bound(
    cluster: Cluster, op: str, gpus: Ints, root: int = 0, shares: Floats | None = None
) -> Bound:
    """What no schedule of this collective can beat. `shares` is an uneven all-to-all's matrix."""
    fabric, op = cluster.fabric, "broadcast" if op == SEND else op
    if fabric not in _CUTS:
        _CUTS[fabric] = _cuts_of(fabric)
    partitions = [cluster.partitions[number] for number in cluster.partitions_of(gpus)]
    sharp = any(one.sharp for one in partitions)
    in_domain = any(one.domain.switch_reduces and one.domain.size > 1 for one in partitions)
    per_byte = 0.0
    for level, cuts in enumerate(_CUTS[fabric]):
        has_rank = np.bincount(cuts.side[gpus]) > 0
        sides, side = np.flatnonzero(has_rank), np.cumsum(has_rank)[cuts.side[gpus]] - 1
        if len(sides) == 1:
            continue
        capacity = np.array([cuts.out[sides], cuts.into[sides]])
        crossing = must_cross(op, side, root, shares)
        per_byte = max(per_byte, (crossing[capacity > 0] / capacity[capacity > 0]).max(initial=0))
        if op == "all_reduce" and not sharp and not (in_domain and level == 0):
            # Summing among k parties and telling them all takes 2(k − 1) messages.
            total = capacity.sum(axis=1).min()
            per_byte = max(per_byte, 2 * (len(sides) - 1) / total if total else np.inf)
    if not flow_bounds.is_affordable(fabric, len(gpus)):
        return Bound(float(per_byte), _least_latency(fabric, op, gpus, root, shares))
    # The same cut found twice differs by rounding, and the first figure is the cleaner.
    if (from_flows := _from_flows(fabric, op, gpus, root, shares)) > per_byte * (1 + 1e-9):
        per_byte = from_flows
    return Bound(float(per_byte), _farthest_pair(fabric, op, gpus, root, shares))


def _from_flows(fabric: Fabric, op: str, gpus: Ints, root: int, shares: Floats | None) -> float:
    """The seconds a byte that maximum flows prove. They hold for any size, and are kept."""
    if shares is not None:
        return flow_bounds.time_per_byte(fabric, op, gpus, root, shares)
    known, key = _FROM_FLOWS.setdefault(fabric, {}), f"{op} {root} ".encode() + gpus.tobytes()
    if key not in known:
        known[key] = flow_bounds.time_per_byte(fabric, op, gpus, root, None)
    return known[key]


def _farthest_pair(fabric: Fabric, op: str, gpus: Ints, root: int, shares: Floats | None) -> float:
    senders = [root] if op in ("broadcast", "reduce") else range(len(gpus))
    return max(_latency_from(fabric, op, gpus, sender, shares) for sender in senders)


def _least_latency(fabric: Fabric, op: str, gpus: Ints, root: int, shares: Floats | None) -> float:
    sender = root if shares is None else int(np.count_nonzero(shares, axis=1).argmax())
    return _latency_from(fabric, op, gpus, sender, shares)


def _latency_from(fabric: Fabric, op: str, gpus: Ints, root: int, shares: Floats | None) -> float:
    if not fabric.latency.any():
        return 0.0
    others = gpus
    if shares is not None:
        others = gpus[shares[root] > 0]
    elif op == "send_recv":
        others = gpus[[(root + 1) % len(gpus)]]
    latencies = fabric.router.least_latencies(int(gpus[root]), op == "reduce")
    return float(latencies[others].max(initial=0.0))


def _cuts_of(fabric: Fabric) -> list[Cuts]:
    """Nested cuts of the fabric, from the finest up.

    They lie around single nodes, then around what the links up to each tier join. In a graph
    that is no Clos, they lie around any domains and leaves, then around what the links down to each
    speed join. Dead links join too, so that a fault only takes capacity from the same cuts.
    """
    if fabric.is_clos:
        joins_at = fabric.link_tier
    else:
        speeds = np.unique(fabric.nominal)[1:]
        chosen = speeds[:: len(speeds) // _MAX_SPEEDS + 1]
        joins_at = len(chosen) - np.searchsorted(chosen, fabric.nominal, side="right")
        if fabric.is_outside.any():
            to_a_leaf = (fabric.link_tier > 0) & (
                np.minimum(fabric.src, fabric.dst) < fabric.n_gpus
            )
            joins_at = np.where(to_a_leaf, 1, joins_at + 2) * fabric.is_outside
    return [Cuts(*cuts) for cuts in fabric.router.nested_cuts(joins_at)]
