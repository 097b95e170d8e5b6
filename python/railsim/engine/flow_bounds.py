"""Finds lower bounds from network flows, where tiers and link speeds miss the tightest cut."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, floats
from railsim._base.extension import core
from railsim.fabric import Fabric, Zone
from railsim.fabric.network import Network

# Work is counted as links × ranks. It counts the links as built, so a fault never changes it.
_MAX_WORK_ON_A_GRAPH = 1_500_000
_MAX_WORK_ON_A_CLOS = 40_000
# The work that all rounds of a search for link lengths may take together.
_WORK_AS_BUILT = 3_000_000
_WORK_PER_FAILED_CABLE = 500_000
_MIN_ROUNDS = 24
_MAX_ROUNDS = 400


class Spread(NamedTuple):
    """A problem for the core's cut search, in which each node's supply must reach every rank."""

    network: Network
    ranks: Ints
    supply: Floats


class Pairs(NamedTuple):
    """A problem for the core's cut search, in which each rank has bytes for each other rank.

    The search first assigns lengths to the links of `intact`, in `rounds` rounds.
    """

    network: Network
    intact: Network
    ranks: Ints
    bytes: Floats
    rounds: int


def is_affordable(fabric: Fabric, ranks: int) -> bool:
    """Whether the fabric is small enough for `time_per_byte`."""
    limit = _MAX_WORK_ON_A_CLOS if fabric.is_clos else _MAX_WORK_ON_A_GRAPH
    return len(fabric.src) * ranks <= limit


def time_per_byte(fabric: Fabric, op: str, gpus: Ints, root: int, shares: Floats | None) -> float:
    """Returns the least seconds for each byte of the size, or infinity if a rank is cut off."""
    network = _network_with(fabric, fabric.bandwidth)
    n_ranks = len(gpus)
    if op in ("all_to_all", "send_recv"):
        demand = _demand_matrix(op, n_ranks) if shares is None else floats(shares)
        if not demand.any():
            return 0.0
        return max(
            _tightest_cut(Pairs(network, intact, gpus, demand.ravel(), rounds))
            for intact, rounds in _networks_for_lengths(fabric, n_ranks)
        )
    supply = np.zeros(fabric.n_nodes)
    if op in ("all_gather", "reduce_scatter"):
        supply[gpus] = 1 / n_ranks
    else:
        supply[gpus[root]] = 1.0
    # A reduction crosses the same cuts as a broadcast, in the other direction. An all-reduce does
    # both.
    directions = []
    if op not in ("reduce", "reduce_scatter"):
        directions.append(network)
    if op not in ("broadcast", "all_gather"):
        directions.append(network.reversed())
    return max(_tightest_cut(Spread(direction, gpus, supply)) for direction in directions)


def _tightest_cut(problem: Spread | Pairs) -> float:
    return float(core.tightest_cut(problem)["time"])


def _demand_matrix(op: str, n_ranks: int) -> Floats:
    """Returns the [src, dst] shares of a send_recv or of an even all-to-all."""
    if op == "send_recv":
        return np.roll(np.eye(n_ranks), 1, axis=1)
    return np.full((n_ranks, n_ranks), 1 / n_ranks)


def _networks_for_lengths(fabric: Fabric, ranks: int) -> Iterator[tuple[Network, int]]:
    """Yields each network on which to search for link lengths, with the rounds to spend on it.

    The first is the fabric as built. A small graph adds one network for each failed cable, in
    which only that cable is missing. A further failure only adds a network, so it cannot lower the
    bound.
    """
    work = len(fabric.src) * ranks
    yield _network_with(fabric, fabric.nominal), min(_WORK_AS_BUILT // work, _MAX_ROUNDS)
    if fabric.is_clos or work * _MIN_ROUNDS > _WORK_PER_FAILED_CABLE:
        return
    first_link_of_cable = np.minimum(fabric.reverse, np.arange(len(fabric.src)))
    for link in np.unique(first_link_of_cable[fabric.bandwidth == 0]):
        bandwidth = fabric.nominal.copy()
        bandwidth[[link, fabric.reverse[link]]] = 0.0
        yield _network_with(fabric, bandwidth), min(_WORK_PER_FAILED_CABLE // work, _MAX_ROUNDS)


def _network_with(fabric: Fabric, bandwidth: Floats) -> Network:
    """Returns the fabric's graph with these bandwidths, without dead links and host links."""
    usable = np.where(fabric.zone == Zone.HOST, 0.0, bandwidth)
    link = np.flatnonzero(usable > 0)
    src, dst = fabric.src[link], fabric.dst[link]
    return Network(fabric.n_gpus, fabric.n_nodes, src, dst, link, usable, fabric.latency)
