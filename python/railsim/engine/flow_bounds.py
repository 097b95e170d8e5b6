"""Bounds from flows, for graphs whose tightest cut no tier or link speed gives away."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, floats
from railsim._base.extension import core
from railsim.fabric import Fabric, Zone
from railsim.fabric.network import Network

# Work is counted in links × ranks, of the fabric as built, so that no fault changes the effort.
_MAX_WORK_ON_GRAPHS = 1_500_000
_MAX_WORK_ON_TIERS = 40_000
_WORK_ON_LENGTHS = 3_000_000
_WORK_ON_A_FAILURE = 500_000
_FEWEST_ROUNDS, _MAX_ROUNDS = 24, 400


class Spread(NamedTuple):
    """A problem for the cut search, in which each node's supply must reach every rank."""

    network: Network
    ranks: Ints
    supply: Floats


class Pairs(NamedTuple):
    """A problem for the cut search, in which data goes pair by pair.

    Each rank has bytes for each other. Links get their lengths on `intact`.
    """

    network: Network
    intact: Network
    ranks: Ints
    bytes: Floats
    rounds: int


def is_affordable(fabric: Fabric, ranks: int) -> bool:
    most = _MAX_WORK_ON_TIERS if fabric.is_clos else _MAX_WORK_ON_GRAPHS
    return len(fabric.src) * ranks <= most


def time_per_byte(fabric: Fabric, op: str, gpus: Ints, root: int, shares: Floats | None) -> float:
    """The least seconds for each byte of the size: infinite where a rank is cut off."""
    network, count = _network(fabric, fabric.bandwidth), len(gpus)
    if op in ("all_to_all", "send_recv"):
        even = np.full((count, count), 1 / count)
        matrix = np.roll(np.eye(count), 1, axis=1) if op == "send_recv" else even
        asked = floats(matrix if shares is None else shares).ravel()
        tries = (Pairs(network, like, gpus, asked, n) for like, n in _yardsticks(fabric, count))
        return max(float(core.tightest_cut(one)["time"]) for one in tries) if asked.any() else 0.0
    supply = np.zeros(fabric.n_nodes)
    sharded = op in ("all_gather", "reduce_scatter")
    supply[gpus if sharded else gpus[root]] = 1 / count if sharded else 1.0
    # A sum crosses the cuts that a spread crosses, the other way. An all-reduce does both.
    ways = [] if op in ("reduce", "reduce_scatter") else [network]
    if op not in ("broadcast", "all_gather"):
        ways.append(network.reversed())
    return max(float(core.tightest_cut(Spread(way, gpus, supply))["time"]) for way in ways)


def _yardsticks(fabric: Fabric, ranks: int) -> Iterator[tuple[Network, int]]:
    """Networks to find lengths on, and in how many rounds.

    They are the fabric as built and, in a small graph, that without each failed cable in turn.
    Another failure only adds to them, so the bound cannot fall.
    """
    work = len(fabric.src) * ranks
    yield _network(fabric, fabric.nominal), min(_WORK_ON_LENGTHS // work, _MAX_ROUNDS)
    if fabric.is_clos or work * _FEWEST_ROUNDS > _WORK_ON_A_FAILURE:
        return
    for link in np.unique(
        np.minimum(fabric.reverse, np.arange(len(fabric.src)))[fabric.bandwidth == 0]
    ):
        bandwidth = fabric.nominal.copy()
        bandwidth[[link, fabric.reverse[link]]] = 0.0
        yield _network(fabric, bandwidth), min(_WORK_ON_A_FAILURE // work, _MAX_ROUNDS)


def _network(fabric: Fabric, bandwidth: Floats) -> Network:
    link = np.flatnonzero((bandwidth > 0) & (fabric.zone != Zone.HOST))
    ends = fabric.src[link], fabric.dst[link]
    routed = bandwidth * (fabric.zone != Zone.HOST)
    return Network(fabric.n_gpus, fabric.n_nodes, *ends, link, routed, fabric.latency)
