"""Checks a user's pipeline schedule, which is a function that returns a table of passes."""

import graphlib
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
import polars as pl

from railsim._base.checks import indices, one_of, table_with_columns
from railsim._base.choices import PipelineScheduleName
from railsim._base.columns import ints
from railsim._base.errors import InputError, ScheduleError
from railsim.llm.pipeline import (
    ACTIONS,
    BACKWARD,
    FORWARD,
    SCHEDULES,
    WEIGHTS,
    PipelineOrder,
    PipelineSchedule,
)

MAX_PASSES = 2_000_000
ScheduleFunction = Callable[[int, int, int], pl.DataFrame]
"""Takes pp, `interleave` and the number of microbatches, and returns a table of passes."""


def pipeline_of(schedule: PipelineScheduleName | ScheduleFunction) -> PipelineSchedule:
    """Returns the built-in schedule with this name, or wraps a user's function as a schedule."""
    if callable(schedule):
        return PipelineSchedule(partial(_checked_order, schedule))
    return SCHEDULES[schedule]


@lru_cache(maxsize=8)
def _checked_order(
    function: ScheduleFunction, pp: int, interleave: int, microbatches: int
) -> PipelineOrder:
    chunks = pp * interleave
    if chunks * microbatches * len(ACTIONS) > MAX_PASSES:
        raise InputError(
            f"A schedule that is given as a function may have at most {MAX_PASSES:,} passes. "
            "Use fewer microbatches."
        )
    counts = {"stage": pp, "chunk": chunks, "microbatch": microbatches}
    table = table_with_columns(
        "the schedule's table", function(pp, interleave, microbatches), *counts, "action"
    )
    columns = {name: indices(name, table[name].to_numpy(), count) for name, count in counts.items()}
    action_numbers = {
        word: ACTIONS.index(one_of("action", word, ACTIONS)) for word in table["action"].unique()
    }
    columns["action"] = ints([action_numbers[word] for word in table["action"]])
    by_stage = np.argsort(columns["stage"], kind="stable")
    order = PipelineOrder(**{name: column[by_stage] for name, column in columns.items()})
    _check_each_pass_runs_once(order, chunks, microbatches)
    _check_passes_stay_on_their_stage(order)
    if idle := set(range(pp)) - set(order.stage.tolist()):
        raise ScheduleError(f"Stage {min(idle)} has no pass. Give every stage a pass, or lower pp.")
    _check_for_deadlock(order)
    return order


def _check_each_pass_runs_once(order: PipelineOrder, chunks: int, microbatches: int) -> None:
    counts = np.zeros((len(ACTIONS), chunks, microbatches), np.int64)
    np.add.at(counts, (order.action, order.chunk, order.microbatch), 1)
    is_wrong = counts != 1
    is_wrong[WEIGHTS] = counts[WEIGHTS] > 1
    if is_wrong.any():
        action, chunk, microbatch = np.argwhere(is_wrong)[0]
        raise ScheduleError(
            f"Chunk {chunk} has {counts[action, chunk, microbatch]} {ACTIONS[action]} passes of "
            f"microbatch {microbatch}. Give it one {ACTIONS[FORWARD]} and one {ACTIONS[BACKWARD]} "
            f"pass, and at most one for the {ACTIONS[WEIGHTS]}."
        )


def _check_passes_stay_on_their_stage(order: PipelineOrder) -> None:
    """Checks that each pass runs on the stage of its forward pass, where its activations are."""
    forward_stage = order.stage[order.rows[FORWARD, order.chunk, order.microbatch]]
    if (misplaced := np.flatnonzero(order.stage != forward_stage)).size:
        row = misplaced[0]
        raise ScheduleError(
            f"The {_describe_pass(order, row)} needs the activations on stage "
            f"{forward_stage[row]}. Run it there."
        )


def _check_for_deadlock(order: PipelineOrder) -> None:
    starts_a_stage = np.diff(order.stage, prepend=-1) != 0
    previous_on_stage = np.where(starts_a_stage, -1, np.arange(len(order.stage)) - 1)
    waits = dict(enumerate(zip(previous_on_stage.tolist(), order.source.tolist(), strict=True)))
    try:
        graphlib.TopologicalSorter(waits).prepare()
    except graphlib.CycleError as error:
        _, cycle = error.args
        raise ScheduleError(
            f"The schedule deadlocks: the {_describe_pass(order, min(cycle))} waits for a pass "
            "that can only come after it. Move it later."
        ) from None


def _describe_pass(order: PipelineOrder, row: int) -> str:
    return (
        f"{ACTIONS[order.action[row]]} pass of chunk {order.chunk[row]} and microbatch "
        f"{order.microbatch[row]} on stage {order.stage[row]}"
    )
