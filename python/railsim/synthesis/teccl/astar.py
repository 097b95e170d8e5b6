"""TE-CCL's A*: a few epochs at a time, each round rewarded for bringing chunks nearer."""

import time

import numpy as np

from railsim._base.columns import Bools, Ints
from railsim.synthesis.greedy import Routes
from railsim.synthesis.teccl import highs
from railsim.synthesis.teccl.epochs import NEVER, Grid, Starts, add_window, possible_starts
from railsim.synthesis.teccl.modelling import Builder

EPOCHS = 3
"""In a round."""
_MAX_WAYPOINTS = 4_000
_ROUND_GAP = 0.03
_MAX_ROUNDS_SAVED_FOR = 5


def solve(grid: Grid, expected_time: float, seconds: float) -> Routes | None:
    """None if the seconds ran out before the last round."""
    until, wanted = time.monotonic() + seconds, grid.chunks.wanted
    ready, now, rounds = grid.at_the_start(), 0, []
    spare = np.ones((len(grid.network.bandwidth), EPOCHS + int(grid.busy.max())))
    while (lacking := ready[wanted.row_of_value, wanted.values] == NEVER).any():
        model, chunk, goal = Builder(), wanted.row_of_value[lacking], wanted.values[lacking]
        soon = np.where(ready == NEVER, NEVER, ready - now)
        possible = possible_starts(grid, soon.clip(0), EPOCHS)
        possible &= _worth_a_send(grid, ready, chunk, goal, expected_time)[:, :, None]
        window = add_window(model, grid, soon, spare, possible, reward=0.1)
        _reward_progress(model, grid, window.held[:, :, -1], ready, chunk, goal)
        if (left := until - time.monotonic()) <= 0:
            return None
        rounds_left = max((expected_time / grid.epoch - now) / EPOCHS, 0.0) + 2
        allowed = left / min(rounds_left, _MAX_ROUNDS_SAVED_FOR)
        built = model.problem(mip_rel_gap=_ROUND_GAP)
        found = highs.solve(built, allowed) or highs.solve(built, until - time.monotonic())
        if not found:
            return None
        starts = window.chosen(found.x)
        _, link, epoch, share = grid.uses(starts)
        np.subtract.at(spare, (link, epoch), share)
        spare = np.hstack([spare[:, EPOCHS:], np.ones((len(spare), EPOCHS))])
        ready[starts.chunk, grid.dst[starts.hop]] = now + starts.epoch + grid.delay[starts.hop]
        rounds.append(starts._replace(epoch=now + starts.epoch))
        now += EPOCHS
    return grid.routes(Starts(*map(np.concatenate, zip(*rounds, strict=True))))


def _worth_a_send(grid: Grid, ready: Ints, chunk: Ints, goal: Ints, expected_time: float) -> Bools:
    """Which chunks may take which hops.

    By chunk and hop. A chunk with one goal left never goes further from it than it is.
    """
    goals = np.bincount(chunk, minlength=len(ready))
    away = grid.distance[:, goal].T
    no_further = away <= np.where(ready[chunk] == NEVER, NEVER, away).min(axis=1, keepdims=True)
    useful = np.repeat(goals[:, None] > 1, ready.shape[1], axis=1)
    useful[chunk] |= no_further
    # A chunk that a very slow hop has claimed could not be fetched by a quicker way.
    in_time = grid.delay <= expected_time / grid.epoch + grid.distance[grid.src, grid.dst]
    return np.asarray(useful[:, grid.dst] & in_time, bool)


def _reward_progress(
    model: Builder, grid: Grid, held: Ints, ready: Ints, chunk: Ints, goal: Ints
) -> None:
    """Adds the reward for bringing chunks nearer.

    Each delivery still to be made earns the epochs by which its nearest copy comes nearer.
    """
    away = grid.distance[:, goal].T
    nearer = np.where(ready[chunk] == NEVER, NEVER, away).min(axis=1, keepdims=True) - away
    if np.count_nonzero(nearer > 0) > _MAX_WAYPOINTS:
        # A GPU that wants the chunk itself is reward enough on the way to the others.
        wants = np.zeros(ready.shape, bool)
        wants[chunk, goal] = True
        nearer = nearer * (~wants[chunk] | (away == 0))
    delivery, gpu = np.nonzero(nearer > 0)
    is_nearest = model.variables(nearer[delivery, gpu], most=1)
    model.at_most(is_nearest, held[chunk[delivery], gpu])
    model.add(model.rows(np.ones(len(chunk)))[delivery], is_nearest)
