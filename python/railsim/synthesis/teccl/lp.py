"""TE-CCL's linear program, for data that is never copied.

flow[s, a, t] is the data of source s on arc a in epoch t, and kept[s, g, t] what GPU g keeps of it
for the next epoch. A switch passes on within the epoch all that it gets. The number of epochs is
fixed and their length is minimized, so one solve does what a search over horizons would.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np

from railsim._base.columns import Floats, Ints, Ragged, floats, ints
from railsim.fabric.network import Network
from railsim.synthesis.demand import Chunks
from railsim.synthesis.greedy import Plan, Routes
from railsim.synthesis.teccl import highs
from railsim.synthesis.teccl.modelling import Builder

SPARE_EPOCHS = 3
_CRUMB = 1e-7
_DETOUR_COST = 1e-3


@dataclass(frozen=True, eq=False)
class PathShares:
    """For each pair of ranks, paths of arcs and the share of its data on each."""

    network: Network
    paths: dict[tuple[int, int], list[tuple[list[int], float]]]

    def routes(self, chunks: Chunks) -> Routes:
        """A route for each chunk: the path that is furthest below its share."""
        arcs: list[list[int]] = []
        taken = {pair: [0] * len(paths) for pair, paths in self.paths.items()}
        for pair in zip(chunks.origin.tolist(), chunks.wanted.values.tolist(), strict=True):
            paths, counts = self.paths[pair], taken[pair]
            owed = [
                share * (sum(counts) + 1) - n for (_, share), n in zip(paths, counts, strict=True)
            ]
            best = owed.index(max(owed))
            counts[best] += 1
            arcs.append(paths[best][0])
        whole = Ragged.from_rows(arcs)
        last = np.flatnonzero(self.network.dst[whole.values] < self.network.n_gpus)
        hops = Ragged(whole.values, np.append(0, last + 1))
        return Routes(whole.row_of_value[last], hops, np.zeros(len(last)))


def timing(network: Network, warm: Plan) -> tuple[Ints, int]:
    """Each arc's delay in epochs, and more than enough epochs for every path of the plan."""
    hops = int(np.bincount(warm.chunk).max())
    epoch = warm.time / (hops + SPARE_EPOCHS)
    delay = ints(network.latency[network.link] // epoch) + (network.dst < network.n_gpus)
    of_hop = np.add.reduceat(delay[warm.arcs.values], warm.arcs.offsets[:-1])
    return delay, int(np.bincount(warm.chunk, of_hop[warm.hop]).max()) + SPARE_EPOCHS


def solve(network: Network, shards: Chunks, warm: Plan, seconds: float) -> PathShares | None:
    delay, epochs = timing(network, warm)
    sources, source = np.unique(shards.origin, return_inverse=True)
    size, gpus = shards.size / shards.size.max(), network.n_gpus
    balance = np.zeros((len(sources), network.n_nodes, epochs + 1))
    np.add.at(balance[:, :, 0], (source, shards.origin), size)
    np.subtract.at(balance[:, :, -1], (source, shards.wanted.values), size)

    model = Builder()
    arc, epoch = np.nonzero(delay[:, None] + np.arange(epochs) <= epochs)
    flow = model.variables(np.full((len(sources), len(arc)), -_DETOUR_COST / size.sum()))
    kept = model.variables(np.zeros((len(sources), gpus, epochs)))
    length = model.variables([-1.0])
    nodes = model.rows(balance, equal=True)
    model.add(nodes[:, network.src[arc], epoch], flow)
    model.add(nodes[:, network.dst[arc], epoch + delay[arc]], flow, -1.0)
    model.add(nodes[:, :gpus, :-1], kept)
    model.add(nodes[:, :gpus, 1:], kept, -1.0)
    links = model.rows(np.zeros((len(network.bandwidth), epochs)))
    model.add(links[network.link[arc], epoch], flow)
    # At a length of 1 the epochs last as long as the greedy plan.
    model.add(links, length, -network.bandwidth[:, None] * warm.time / epochs / shards.size.max())
    found = highs.solve(model.problem(solver="ipm", run_crossover="on"), seconds)
    if not found:
        return None
    total = floats([np.bincount(arc, row, len(delay)) for row in found.x[flow]])
    leaving = Ragged.grouped(network.src, np.arange(len(delay)), network.n_nodes)
    onward = [
        list(zip(leaving[node].tolist(), network.dst[leaving[node]].tolist(), strict=True))
        for node in range(network.n_nodes)
    ]
    pairs = zip(shards.origin.tolist(), shards.wanted.values.tolist(), strict=True)
    paths = {
        pair: _peel(onward, total[row], *pair, amount)
        for pair, row, amount in zip(pairs, source, size, strict=True)
    }
    return PathShares(network, paths)


def _peel(
    onward: list[list[tuple[int, int]]], flow: Floats, src: int, dst: int, amount: float
) -> list[tuple[list[int], float]]:
    """Takes a pair's paths out of its source's flow, the shortest first."""
    paths, left = [], amount
    while left > _CRUMB and (path := _shortest(onward, (flow > _CRUMB).tolist(), src, dst)):
        taken = min(left, float(flow[path].min()))
        flow[path] -= taken
        left -= taken
        paths.append((path, taken / amount))
    # A pair too small for the solver's tolerances has left no trace in the flow.
    return paths or [(_shortest(onward, [True] * len(flow), src, dst), 1.0)]


def _shortest(
    onward: list[list[tuple[int, int]]], is_open: list[bool], src: int, dst: int
) -> list[int]:
    way_to: dict[int, list[int]] = {src: []}
    queue = deque([src])
    while queue and dst not in way_to:
        node = queue.popleft()
        for arc, there in onward[node]:
            if is_open[arc] and there not in way_to:
                way_to[there] = [*way_to[node], arc]
                queue.append(there)
    return way_to.get(dst, [])
