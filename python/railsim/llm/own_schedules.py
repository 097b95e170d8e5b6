"""A user's own pipeline schedule: a function that gives a table, which is checked here."""

import graphlib
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
import polars as pl

from railsim._base.checks import indices, one_of, table_with_columns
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


def pipeline_of(given: str | ScheduleFunction) -> PipelineSchedule:
    """The schedule of a name, or of a function."""
    return PipelineSchedule(partial(_checked_order, given)) if callable(given) else SCHEDULES[given]


@lru_cache(maxsize=8)
def _checked_order(
    function: ScheduleFunction, pp: int, interleave: int, microbatches: int
) -> PipelineOrder:
    if pp * interleave * microbatches * len(ACTIONS) > MAX_PASSES:
        raise InputError(
            f"A schedule of your own has at most {MAX_PASSES:,} passes. Use fewer microbatches."
        )
    counts = {"stage": pp, "chunk": pp * interleave, "microbatch": microbatches}
    table = table_with_columns(
        "the schedule's table", function(pp, interleave, microbatches), *counts, "action"
    )
    columns = [indices(name, table[name].to_numpy(), count) for name, count in counts.items()]
    known = {
        word: ACTIONS.index(one_of("action", word, ACTIONS)) for word in table["action"].unique()
    }
    columns.append(ints([known[word] for word in table["action"]]))
    by_stage = np.argsort(columns[0], kind="stable")
    order = PipelineOrder(*(column[by_stage] for column in columns))
    _check_passes(order, (len(ACTIONS), pp * interleave, microbatches))
    if idle := sorted({*range(pp)} - {*order.stage.tolist()}):
        raise ScheduleError(f"Stage {idle[0]} has no pass. Give every stage some, or lower pp.")
    _check_turns(order)
    return order


def _check_passes(order: PipelineOrder, shape: tuple[int, int, int]) -> None:
    counts = np.zeros(shape, np.int64)
    np.add.at(counts, (order.action, order.chunk, order.microbatch), 1)
    is_wrong = counts != 1
    is_wrong[WEIGHTS] = counts[WEIGHTS] > 1
    for action, chunk, microbatch in np.argwhere(is_wrong)[:1]:
        raise ScheduleError(
            f"Chunk {chunk} has {counts[action, chunk, microbatch]} {ACTIONS[action]} passes of "
            f"microbatch {microbatch}. Give it one {ACTIONS[FORWARD]} and one {ACTIONS[BACKWARD]} "
            f"pass, and at most one for the {ACTIONS[WEIGHTS]}."
        )
    first = order.stage[order.rows[FORWARD, order.chunk, order.microbatch]]
    for row in np.flatnonzero(order.stage != first)[:1]:
        raise ScheduleError(
            f"{_named(order, row)} needs the activations on stage {first[row]}. Run it there."
        )


def _check_turns(order: PipelineOrder) -> None:
    before = np.where(np.diff(order.stage, prepend=-1) == 0, np.arange(len(order.stage)) - 1, -1)
    waits = dict(enumerate(zip(before.tolist(), order.source.tolist(), strict=True)))
    try:
        graphlib.TopologicalSorter(waits).prepare()
    except graphlib.CycleError as error:
        raise ScheduleError(
            f"The schedule deadlocks: {_named(order, min(error.args[1])).lower()} waits for a pass "
            "that can only come after it. Move it later."
        ) from None


def _named(order: PipelineOrder, row: int) -> str:
    return (
        f"The {ACTIONS[order.action[row]]} pass of chunk {order.chunk[row]} and microbatch "
        f"{order.microbatch[row]} on stage {order.stage[row]}"
    )
