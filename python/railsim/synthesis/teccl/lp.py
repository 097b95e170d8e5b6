"""TE-CCL's linear program, for operations whose data is never copied.

The variable flow[s, a, t] is the data from source s on arc a in epoch t. The variable kept[s, g, t]
is how much of that source's data GPU g keeps for the next epoch. A switch passes on all that it
receives within the same epoch. The number of epochs is fixed and their length is minimized, so one
solve replaces a search over the number of epochs.
"""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, Ragged, floats, ints
from railsim.fabric.network import Network
from railsim.synthesis.demand import Chunks
from railsim.synthesis.greedy import SendPlan, SolverRoutes
from railsim.synthesis.teccl import highs
from railsim.synthesis.teccl.modelling import ModelBuilder

SPARE_EPOCHS = 3
"""The program has this many more epochs than the longest path of the greedy plan needs."""
_NEGLIGIBLE_FLOW = 1e-7
# Each arc has this small cost, so that data takes no needless detours.
_DETOUR_COST = 1e-3

_Adjacency = list[list[tuple[int, int]]]
"""For each node, the pairs of an arc that leaves it and the node that the arc leads to."""


class _WeightedPath(NamedTuple):
    arcs: list[int]
    share: float
    """The share of a pair's data that takes this path."""


class LpEpochs(NamedTuple):
    arc_delay: Ints
    """The epochs that data takes to cross each arc."""
    total: int


@dataclass(frozen=True, eq=False)
class PathShares:
    """The solution, as the paths from each source rank to each destination rank."""

    network: Network
    paths: dict[tuple[int, int], list[_WeightedPath]]

    def routes(self, chunks: Chunks) -> SolverRoutes:
        """Routes each chunk in turn over the path of its pair that is furthest below its share."""
        arcs_by_chunk: list[list[int]] = []
        chunks_on_paths = {pair: [0] * len(paths) for pair, paths in self.paths.items()}
        for pair in zip(chunks.origin.tolist(), chunks.wanted.values.tolist(), strict=True):
            paths = self.paths[pair]
            counts = chunks_on_paths[pair]
            total = sum(counts) + 1
            owed = [path.share * total - count for path, count in zip(paths, counts, strict=True)]
            most_owed = owed.index(max(owed))
            counts[most_owed] += 1
            arcs_by_chunk.append(paths[most_owed].arcs)
        # Each route is cut into hops at the arcs that end at a GPU.
        routes = Ragged.from_rows(arcs_by_chunk)
        hop_ends = np.flatnonzero(self.network.dst[routes.values] < self.network.n_gpus)
        hops = Ragged(routes.values, np.append(0, hop_ends + 1))
        return SolverRoutes(routes.row_of_value[hop_ends], hops, np.zeros(len(hop_ends)))


def choose_epochs(network: Network, warm_start: SendPlan) -> LpEpochs:
    """Picks each arc's delay, and more than enough epochs for every path of the greedy plan."""
    most_hops = int(np.bincount(warm_start.chunk).max())
    epoch_seconds = warm_start.time / (most_hops + SPARE_EPOCHS)
    # A GPU can forward data only in the epoch after it has received that data.
    forwarding = np.where(network.dst < network.n_gpus, 1, 0)
    arc_delay = ints(network.latency[network.link] // epoch_seconds) + forwarding
    hop_delay = np.add.reduceat(arc_delay[warm_start.arcs.values], warm_start.arcs.offsets[:-1])
    longest_path = int(np.bincount(warm_start.chunk, hop_delay[warm_start.hop]).max())
    return LpEpochs(arc_delay, longest_path + SPARE_EPOCHS)


def solve(
    network: Network, shards: Chunks, warm_start: SendPlan, seconds: float
) -> PathShares | None:
    """Solves the program for chunks that are whole shards, or returns None if time runs out."""
    delay, epochs = choose_epochs(network, warm_start)
    sources, source_of_shard = np.unique(shards.origin, return_inverse=True)
    # The unit of data is the largest shard.
    amounts = shards.size / shards.size.max()
    n_gpus = network.n_gpus
    supply = np.zeros((len(sources), network.n_nodes, epochs + 1))
    np.add.at(supply[:, :, 0], (source_of_shard, shards.origin), amounts)
    np.subtract.at(supply[:, :, -1], (source_of_shard, shards.wanted.values), amounts)

    model = ModelBuilder()
    arc, epoch = np.nonzero(delay[:, None] + np.arange(epochs) <= epochs)
    flow = model.add_variables(np.full((len(sources), len(arc)), -_DETOUR_COST / amounts.sum()))
    kept = model.add_variables(np.zeros((len(sources), n_gpus, epochs)))
    epoch_length = model.add_variables([-1.0])
    conservation = model.add_rows(supply, equal=True)
    model.add_terms(conservation[:, network.src[arc], epoch], flow)
    model.add_terms(conservation[:, network.dst[arc], epoch + delay[arc]], flow, -1.0)
    model.add_terms(conservation[:, :n_gpus, :-1], kept)
    model.add_terms(conservation[:, :n_gpus, 1:], kept, -1.0)
    capacity = model.add_rows(np.zeros((len(network.bandwidth), epochs)))
    model.add_terms(capacity[network.link[arc], epoch], flow)
    # When `epoch_length` is 1, all the epochs together last as long as the greedy plan.
    shards_per_epoch = network.bandwidth[:, None] * warm_start.time / epochs / shards.size.max()
    model.add_terms(capacity, epoch_length, -shards_per_epoch)
    solution = highs.solve(model.problem(solver="ipm", run_crossover="on"), seconds)
    if not solution:
        return None

    flow_by_source = floats([np.bincount(arc, row, len(delay)) for row in solution.x[flow]])
    adjacency = _adjacency(network)
    pairs = zip(shards.origin.tolist(), shards.wanted.values.tolist(), strict=True)
    paths = {
        (src, dst): _extract_paths(adjacency, flow_by_source[source], src, dst, amount)
        for (src, dst), source, amount in zip(pairs, source_of_shard, amounts, strict=True)
    }
    return PathShares(network, paths)


def _adjacency(network: Network) -> _Adjacency:
    leaving = Ragged.grouped(network.src, np.arange(len(network.src)), network.n_nodes)
    return [
        list(zip(leaving[node].tolist(), network.dst[leaving[node]].tolist(), strict=True))
        for node in range(network.n_nodes)
    ]


def _extract_paths(
    adjacency: _Adjacency, flow: Floats, src: int, dst: int, amount: float
) -> list[_WeightedPath]:
    """Subtracts paths that carry `amount` from a source's flow, with the shortest path first.

    Example:
        Arc 0 leads from node 0 straight to node 2, and arcs 1 and 2 lead there through node 1.

        >>> adjacency = [[(0, 2), (1, 1)], [(2, 2)], []]
        >>> for path in _extract_paths(adjacency, floats([3, 1, 1]), 0, 2, amount=4.0):
        ...     print(path.arcs, path.share)
        [0] 0.75
        [1, 2] 0.25
    """
    paths = []
    remaining = amount
    while remaining > _NEGLIGIBLE_FLOW:
        arcs = _shortest_path(adjacency, (flow > _NEGLIGIBLE_FLOW).tolist(), src, dst)
        if not arcs:
            break
        carried = min(remaining, float(flow[arcs].min()))
        flow[arcs] -= carried
        remaining -= carried
        paths.append(_WeightedPath(arcs, carried / amount))
    # A pair whose data is below the solver's tolerances has left no trace in the flow.
    return paths or [_WeightedPath(_shortest_path(adjacency, [True] * len(flow), src, dst), 1.0)]


def _shortest_path(adjacency: _Adjacency, is_usable: list[bool], src: int, dst: int) -> list[int]:
    """Returns the fewest usable arcs that lead from `src` to `dst`, or [] if there is no path."""
    path_to: dict[int, list[int]] = {src: []}
    queue = deque([src])
    while queue and dst not in path_to:
        node = queue.popleft()
        for arc, neighbour in adjacency[node]:
            if is_usable[arc] and neighbour not in path_to:
                path_to[neighbour] = [*path_to[node], arc]
                queue.append(neighbour)
    return path_to.get(dst, [])
