"""TE-CCL's mixed-integer program over all the epochs, started from a greedy plan."""

from collections import defaultdict
from itertools import count

import numpy as np

from railsim._base.columns import Ints, Ragged, ints
from railsim.fabric.network import Network
from railsim.synthesis.demand import Chunks
from railsim.synthesis.greedy import Plan, Routes, all_hops
from railsim.synthesis.teccl import highs
from railsim.synthesis.teccl.epochs import Grid, Starts, add_window, possible_starts
from railsim.synthesis.teccl.modelling import Builder

EPOCHS = 32
"""About the most that a schedule lasts. Epochs grow longer to keep to it."""
_TIE_BREAK = 0.4
"""The most that early deliveries are worth together, where finishing an epoch sooner is worth 1."""


def grid_around(network: Network, chunks: Chunks, warm: Plan, seconds: float) -> tuple[Grid, Ints]:
    """A grid with all hops, those of the plan included, and the hop of each of the plan's sends."""
    hops = all_hops(network, seconds)
    numbers = {tuple(hops[hop]): hop for hop in range(len(hops))}
    hop = [numbers.setdefault(tuple(warm.arcs[own]), len(numbers)) for own in warm.hop]
    return Grid.of(network, chunks, Ragged.from_rows(numbers), warm.time / EPOCHS), ints(hop)


def solve(grid: Grid, warm: Plan, hop: Ints, seconds: float) -> tuple[Routes, bool] | None:
    """The sends that finish in the fewest epochs, and whether that is proven."""
    known = _on_the_grid(grid, warm.chunk, hop)
    epochs = int((known.epoch + grid.delay[hop]).max())
    ready, wanted = grid.at_the_start(), grid.chunks.wanted
    nearest = np.minimum.reduceat(grid.distance[:, wanted.values], wanted.offsets[:-1], axis=1)
    to_go = grid.delay + nearest.T[:, grid.dst]
    possible = possible_starts(grid, ready, epochs)
    possible &= to_go[:, :, None] + np.arange(epochs) <= epochs

    model, spare = Builder(), np.ones((len(grid.network.bandwidth), epochs))
    reward = _TIE_BREAK / (ready.size * (epochs + 1))
    window = add_window(model, grid, ready, spare, possible, reward)
    done = model.variables(np.ones(epochs + 1), most=1, whole=True)
    model.at_most(done, window.held[wanted.row_of_value, wanted.values])
    model.add(model.rows([1.0], equal=True), done[-1])

    start, chosen = np.zeros(model.n_variables), np.zeros_like(possible)
    chosen[known] = True
    ready[known.chunk, grid.dst[hop]] = known.epoch + grid.delay[hop]
    start[window.sent], start[done[-1]] = chosen[possible], 1
    start[window.held] = ready[:, :, None] <= np.arange(epochs + 1)
    found = highs.solve(model.problem(start, mip_rel_gap=0.0, mip_abs_gap=0.5), seconds)
    return (grid.routes(window.chosen(found.x)), found.is_optimal) if found else None


def _on_the_grid(grid: Grid, chunk: Ints, hop: Ints) -> Starts:
    """Moves a greedy plan onto the epochs, as a start for the solver.

    Each send in turn takes the first epoch with its chunk there and room on its links.
    """
    send, link, turn, share = grid.uses(Starts(chunk, hop, np.zeros_like(hop)))
    uses = np.split(np.arange(len(send)), np.flatnonzero(np.diff(send)) + 1)
    ready, epochs = grid.at_the_start(), []
    used: dict[tuple[int, int], float] = defaultdict(float)
    for own_chunk, own_hop, rows in zip(chunk, hop, uses, strict=True):
        needs = list(zip(*(column[rows].tolist() for column in (link, turn, share)), strict=True))
        epoch = next(
            epoch
            for epoch in count(int(ready[own_chunk, grid.src[own_hop]]))
            if all(used[on, epoch + later] + part <= 1 + 1e-9 for on, later, part in needs)
        )
        for on, later, part in needs:
            used[on, epoch + later] += part
        ready[own_chunk, grid.dst[own_hop]] = epoch + grid.delay[own_hop]
        epochs.append(epoch)
    return Starts(chunk, hop, ints(epochs))
