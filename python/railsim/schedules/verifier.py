"""Checks a schedule by replaying it.

The data is cut into chunks along every edge of every region that the schedule names. The Rust core
then tracks which contributions each rank holds in each chunk.
"""

import numpy as np

from railsim._base.columns import Floats, Ints, ints
from railsim._base.errors import InputError
from railsim._base.extension import core
from railsim.schedules.goals import Goal
from railsim.schedules.sends import Sends, areas

MAX_CHUNK_MOVES = 50_000_000
_EDGE_ROUNDING = 1e-13


def verify_sends(goal: Goal, sends: Sends, *, forbids_repeats: bool = True) -> None:
    """Raises `ScheduleError` unless the sends reach the goal.

    With `forbids_repeats`, sending a rank a copy of data that it already holds is an error too.
    """
    sends = sends[np.argsort(sends.step, kind="stable")]
    all_regions = np.concatenate([goal.before.region, goal.after.region, sends.region])
    u0, u1, v0, v1 = all_regions.T
    in_chunks = np.column_stack([*_chunk_numbers(u0, u1), *_chunk_numbers(v0, v1)])
    refuse_too_many_moves(int(areas(in_chunks).sum()))
    table_ends = np.cumsum([len(goal.before.rank), len(goal.after.rank)])
    before, after, sent = np.split(in_chunks, table_ends)
    # Switches are numbered down from −1. The core numbers them upward, after the last rank.
    last_rank = max(int(ranks.max(initial=0)) for ranks in (goal.after.rank, sends.src, sends.dst))
    src, dst = (np.where(end < 0, last_rank - end, end) for end in (sends.src, sends.dst))
    core.replay(
        np.column_stack([before, goal.before.rank]).astype(np.uint32),
        np.column_stack([after, goal.after.rank]).astype(np.uint32),
        np.column_stack([sent, sends.step, src, dst, sends.effect]).astype(np.uint32),
        forbids_repeats,
    )


def refuse_too_many_moves(moves: int) -> None:
    if moves > MAX_CHUNK_MOVES:
        raise InputError(
            f"This schedule moves {moves:,} chunks, and the verifier replays at most "
            f"{MAX_CHUNK_MOVES:,}. Verify the same algorithm on fewer ranks."
        )


def _chunk_numbers(low: Floats, high: Floats) -> Ints:
    """Replaces each low and high edge on one axis by its index among the distinct edges.

    Edges that differ only by a rounding error count as the same edge.
    """
    edges = np.array([low, high])
    distinct = np.unique(edges)
    is_new = np.diff(distinct, prepend=distinct[:1]) > _EDGE_ROUNDING * np.maximum(distinct, 1)
    return ints(np.cumsum(is_new)[np.searchsorted(distinct, edges)])
