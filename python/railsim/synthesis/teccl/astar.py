"""TE-CCL's A* method, which solves the MILP in rounds of a few epochs each.

A round is too short to finish most deliveries, so it is also rewarded for bringing chunks nearer to
the GPUs that want them.
"""

import time
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Bools, Ints
from railsim.synthesis.greedy import SolverRoutes
from railsim.synthesis.teccl import highs
from railsim.synthesis.teccl.epochs import (
    NEVER,
    EpochGrid,
    SendStarts,
    add_epoch_window,
    possible_starts,
)
from railsim.synthesis.teccl.modelling import ModelBuilder

EPOCHS_PER_ROUND = 3
_MAX_WAYPOINTS = 4_000
# Each round is solved to within this relative gap.
_ROUND_GAP = 0.03
# The time that is left is shared among the remaining rounds, but among no more than this many.
_MAX_ROUNDS_TO_BUDGET = 5


class _PendingDeliveries(NamedTuple):
    """The pairs of a chunk and a GPU that wants it, but that it is not yet on its way to."""

    chunk: Ints
    goal: Ints
    epochs_gained: Ints
    """By delivery and GPU: how much nearer to the goal the GPU is than any copy of the chunk."""


def solve(grid: EpochGrid, expected_time: float, seconds: float) -> SolverRoutes | None:
    """Returns the sends of all rounds, or None if the seconds ran out before the last round."""
    deadline = time.monotonic() + seconds
    ready = grid.initial_ready_epochs()
    free_share = np.ones((len(grid.network.bandwidth), EPOCHS_PER_ROUND + int(grid.busy.max())))
    first_epoch = 0
    rounds = []
    while (pending := _pending_deliveries(grid, ready)).chunk.size:
        ready_in_round = np.where(ready == NEVER, NEVER, ready - first_epoch)
        possible = possible_starts(grid, ready_in_round.clip(0), EPOCHS_PER_ROUND)
        possible &= _useful_hops(grid, pending, expected_time)[:, :, None]
        model = ModelBuilder()
        window = add_epoch_window(model, grid, ready_in_round, free_share, possible, reward=0.1)
        _reward_progress(model, window.held[:, :, -1], pending)

        seconds_left = deadline - time.monotonic()
        if seconds_left <= 0:
            return None
        rounds_left = max((expected_time / grid.epoch - first_epoch) / EPOCHS_PER_ROUND, 0.0) + 2
        budget = seconds_left / min(rounds_left, _MAX_ROUNDS_TO_BUDGET)
        problem = model.problem(mip_rel_gap=_ROUND_GAP)
        solution = highs.solve(problem, budget) or highs.solve(problem, deadline - time.monotonic())
        if not solution:
            return None

        starts = window.chosen_starts(solution.x)
        uses = grid.link_uses(starts)
        np.subtract.at(free_share, (uses.link, uses.epoch), uses.share)
        new_epochs = np.ones((len(free_share), EPOCHS_PER_ROUND))
        free_share = np.hstack([free_share[:, EPOCHS_PER_ROUND:], new_epochs])
        starts = starts._replace(epoch=first_epoch + starts.epoch)
        ready[starts.chunk, grid.dst[starts.hop]] = starts.epoch + grid.delay[starts.hop]
        rounds.append(starts)
        first_epoch += EPOCHS_PER_ROUND
    return grid.routes(SendStarts(*map(np.concatenate, zip(*rounds, strict=True))))


def _pending_deliveries(grid: EpochGrid, ready: Ints) -> _PendingDeliveries:
    wanted = grid.chunks.wanted
    is_pending = ready[wanted.row_of_value, wanted.values] == NEVER
    chunk = wanted.row_of_value[is_pending]
    goal = wanted.values[is_pending]
    distance_to_goal = grid.distance[:, goal].T
    distance_of_copies = np.where(ready[chunk] == NEVER, NEVER, distance_to_goal)
    nearest_copy = distance_of_copies.min(axis=1, keepdims=True)
    return _PendingDeliveries(chunk, goal, nearest_copy - distance_to_goal)


def _useful_hops(grid: EpochGrid, pending: _PendingDeliveries, expected_time: float) -> Bools:
    """Returns whether each chunk may take each hop.

    A chunk with only one goal left may not move further from that goal than it already is.
    """
    goals_left = np.bincount(pending.chunk, minlength=len(grid.chunks))
    may_visit = np.repeat(goals_left[:, None] > 1, grid.network.n_gpus, axis=1)
    may_visit[pending.chunk] |= pending.epochs_gained >= 0
    # Once a chunk is on a very slow hop, its receiver could not fetch it by a quicker way.
    is_fast_enough = grid.delay <= expected_time / grid.epoch + grid.distance[grid.src, grid.dst]
    return np.asarray(may_visit[:, grid.dst] & is_fast_enough, bool)


def _reward_progress(model: ModelBuilder, held: Ints, pending: _PendingDeliveries) -> None:
    """Rewards each pending delivery with the epochs by which its nearest copy comes nearer.

    `held` has the variables that say, by chunk and GPU, who has the chunk after this round.
    """
    is_waypoint = pending.epochs_gained > 0
    if np.count_nonzero(is_waypoint) > _MAX_WAYPOINTS:
        # To keep the model small, a GPU that wants the chunk is no longer a waypoint towards other
        # goals. Reaching that GPU is already rewarded.
        wants = np.zeros(held.shape, bool)
        wants[pending.chunk, pending.goal] = True
        is_other_goal = wants[pending.chunk]
        is_other_goal[np.arange(len(pending.goal)), pending.goal] = False
        is_waypoint &= ~is_other_goal
    delivery, gpu = np.nonzero(is_waypoint)
    is_nearest_copy = model.add_variables(pending.epochs_gained[delivery, gpu], upper=1)
    model.require_at_most(is_nearest_copy, held[pending.chunk[delivery], gpu])
    one_copy_counts = model.add_rows(np.ones(len(pending.chunk)))
    model.add_terms(one_copy_counts[delivery], is_nearest_copy)
