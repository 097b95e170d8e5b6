"""TE-CCL's mixed-integer program over all epochs at once, started from a greedy plan."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Ints, Ragged, ints
from railsim.fabric.network import Network
from railsim.synthesis.demand import Chunks
from railsim.synthesis.greedy import SendPlan, SolverRoutes, all_hops
from railsim.synthesis.teccl import highs
from railsim.synthesis.teccl.epochs import EpochGrid, SendStarts, add_epoch_window, possible_starts
from railsim.synthesis.teccl.modelling import ModelBuilder

# Epochs are made long enough that a schedule lasts no more than about this many.
_MAX_EPOCHS = 32
# Finishing one epoch sooner gains 1. All early deliveries together gain at most this much.
_TIE_BREAK = 0.4


class MilpAnswer(NamedTuple):
    routes: SolverRoutes
    is_optimal: bool


def grid_for_plan(
    network: Network, chunks: Chunks, plan: SendPlan, seconds: float
) -> tuple[EpochGrid, Ints]:
    """Returns a grid that includes the plan's hops, and the grid's hop for each of its sends."""
    hops = all_hops(network, seconds)
    hop_of_arcs = {tuple(hops[hop]): hop for hop in range(len(hops))}
    hop_of_send = [
        hop_of_arcs.setdefault(tuple(plan.arcs[hop]), len(hop_of_arcs)) for hop in plan.hop
    ]
    grid = EpochGrid.of(network, chunks, Ragged.from_rows(hop_of_arcs), plan.time / _MAX_EPOCHS)
    return grid, ints(hop_of_send)


def solve(
    grid: EpochGrid, warm_start: SendPlan, hop_of_send: Ints, seconds: float
) -> MilpAnswer | None:
    """Finds the sends that finish in the fewest epochs, or returns None if time runs out."""
    warm = _schedule_in_epochs(grid, warm_start.chunk, hop_of_send)
    warm_arrival = warm.epoch + grid.delay[warm.hop]
    epochs = int(warm_arrival.max())
    ready = grid.initial_ready_epochs()
    wanted = grid.chunks.wanted
    # A send is useful only if its chunk can still reach a GPU that wants it within those epochs.
    to_nearest_goal = np.minimum.reduceat(
        grid.distance[:, wanted.values], wanted.offsets[:-1], axis=1
    )
    epochs_to_goal = grid.delay + to_nearest_goal.T[:, grid.dst]
    possible = possible_starts(grid, ready, epochs)
    possible &= epochs_to_goal[:, :, None] + np.arange(epochs) <= epochs

    model = ModelBuilder()
    free_share = np.ones((len(grid.network.bandwidth), epochs))
    reward = _TIE_BREAK / (ready.size * (epochs + 1))
    window = add_epoch_window(model, grid, ready, free_share, possible, reward)
    # done[t] says that every delivery is complete when epoch t begins. It must hold at the end.
    done = model.add_variables(np.ones(epochs + 1), upper=1, integer=True)
    model.require_at_most(done, window.held[wanted.row_of_value, wanted.values])
    model.add_terms(model.add_rows([1.0], equal=True), done[-1])

    is_in_warm_start = np.zeros_like(possible)
    is_in_warm_start[warm.chunk, warm.hop, warm.epoch] = True
    ready[warm.chunk, grid.dst[warm.hop]] = warm_arrival
    start = np.zeros(model.n_variables)
    start[window.sent] = is_in_warm_start[possible]
    start[window.held] = ready[:, :, None] <= np.arange(epochs + 1)
    start[done[-1]] = 1
    solution = highs.solve(model.problem(start, mip_rel_gap=0.0, mip_abs_gap=0.5), seconds)
    if not solution:
        return None
    return MilpAnswer(grid.routes(window.chosen_starts(solution.x)), solution.is_optimal)


def _schedule_in_epochs(grid: EpochGrid, chunks: Ints, hops: Ints) -> SendStarts:
    """Moves the sends of a greedy plan onto whole epochs, as a start for the solver.

    Each send in turn takes the first epoch in which its sender has the chunk and its links have
    room.
    """
    # Starting every send in epoch 0 makes each epoch in `uses` an offset from the send's start.
    uses = grid.link_uses(SendStarts(chunks, hops, np.zeros_like(hops)))
    rows_by_send = np.split(np.arange(len(uses.send)), np.flatnonzero(np.diff(uses.send)) + 1)
    ready = grid.initial_ready_epochs()
    load: dict[tuple[int, int], float] = defaultdict(float)
    start_epochs = []
    for chunk, hop, rows in zip(chunks, hops, rows_by_send, strict=True):
        columns = (column[rows].tolist() for column in (uses.link, uses.epoch, uses.share))
        needs = list(zip(*columns, strict=True))
        epoch = int(ready[chunk, grid.src[hop]])
        while any(load[link, epoch + offset] + share > 1 + 1e-9 for link, offset, share in needs):
            epoch += 1
        for link, offset, share in needs:
            load[link, epoch + offset] += share
        ready[chunk, grid.dst[hop]] = epoch + grid.delay[hop]
        start_epochs.append(epoch)
    return SendStarts(chunks, hops, ints(start_epochs))
