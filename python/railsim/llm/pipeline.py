"""Pipeline schedules. Each is a table of the passes that every stage runs, in order."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from railsim._base.choices import PipelineScheduleName
from railsim._base.columns import Bools, Floats, Ints, bools, floats, ints

ACTIONS = ("forward", "backward", "weights")
FORWARD, BACKWARD, WEIGHTS = range(len(ACTIONS))
IntOrInts = Ints | int


@dataclass(frozen=True, eq=False)
class PipelineOrder:
    """A table with a row for each pass. It is sorted by stage, and then in running order.

    A backward pass also computes the weights' gradients, unless a later `WEIGHTS` row does.
    """

    stage: Ints
    chunk: Ints
    microbatch: Ints
    action: Ints

    def __str__(self) -> str:
        """Writes a line for each stage, in which "B2" is the backward pass of microbatch 2."""
        initials = np.array([action[0].upper() for action in ACTIONS])
        labels = np.char.add(initials[self.action], self.microbatch.astype(str))
        return "\n".join(" ".join(labels[self.stage == stage]) for stage in np.unique(self.stage))

    @cached_property
    def rows(self) -> Ints:
        """The row of each pass, by [action, chunk, microbatch]. It is −1 where there is none."""
        shape = (len(ACTIONS), self.chunk.max() + 1, self.microbatch.max() + 1)
        rows = np.full(shape, -1)
        rows[self.action, self.chunk, self.microbatch] = np.arange(len(self.stage))
        return rows

    @cached_property
    def source(self) -> Ints:
        """For each pass, the row of the pass whose output it needs, or −1.

        A microbatch goes forward through every chunk, and then backward.
        """
        forward = self.rows[FORWARD]
        backward = self.rows[BACKWARD]
        sources = np.empty_like(self.rows)
        sources[FORWARD] = np.vstack([np.full_like(forward[:1], -1), forward[:-1]])
        sources[BACKWARD] = np.vstack([backward[1:], forward[-1:]])
        sources[WEIGHTS] = backward
        return ints(sources[self.action, self.chunk, self.microbatch])

    @property
    def defers_weights(self) -> Bools:
        """Whether each pass is a backward pass that leaves the weights' gradients for later."""
        has_weights_pass = self.rows[WEIGHTS, self.chunk, self.microbatch] >= 0
        return bools((self.action == BACKWARD) & has_weights_pass)

    @property
    def computes_weights(self) -> Bools:
        """Whether each pass computes the weights' gradients, and so frees its activations."""
        return bools((self.action != FORWARD) & ~self.defers_weights)

    @property
    def is_paired(self) -> Bools:
        """Whether each pass is next to another microbatch's pass in the opposite direction."""
        is_whole = (self.action != WEIGHTS) & ~self.defers_weights
        pairs_with_next = (
            is_whole[:-1]
            & is_whole[1:]
            & (np.diff(self.stage) == 0)
            & (np.diff(self.action) != 0)
            & (np.diff(self.microbatch) != 0)
        )
        return bools(np.append(pairs_with_next, False) | np.append(False, pairs_with_next))

    @property
    def most_in_flight(self) -> Ints:
        """For each stage, the most forward passes whose activations it holds at once."""
        in_flight = np.cumsum(ints(self.action == FORWARD) - self.computes_weights)
        stage_starts = np.flatnonzero(np.diff(self.stage, prepend=-1))
        return ints(np.maximum.reduceat(in_flight, stage_starts))


def one_f_one_b(pp: int, interleave: int, microbatches: int) -> PipelineOrder:
    """The 1F1B schedules of Narayanan et al. (arXiv 2104.04473), for any number of microbatches.

    Microbatches go through all of a stage's chunks in rounds of `pp`, and the last round also takes
    the remainder. After its warm-up, a stage alternates between forward and backward passes.

    Example:
        >>> print(one_f_one_b(pp=3, interleave=1, microbatches=4))
        F0 F1 F2 B0 F3 B1 B2 B3
        F0 F1 B0 F2 B1 F3 B2 B3
        F0 B0 F1 B1 F2 B2 F3 B3
    """
    return _alternating(pp, interleave, microbatches, defers_weights=False)


def zero_bubble(pp: int, interleave: int, microbatches: int) -> PipelineOrder:
    """ZB-H1 of Qi et al. (arXiv 2401.10241), which takes no more memory than 1F1B's first stage.

    Stage s computes each microbatch's weight gradients s backward passes late. So the inputs'
    gradients reach the first stage sooner, and the deferred work fills the bubble at the end.

    Example:
        >>> print(zero_bubble(pp=2, interleave=1, microbatches=3))
        F0 F1 B0 W0 F2 B1 W1 B2 W2
        F0 B0 F1 B1 W0 F2 B2 W1 W2
    """
    return _alternating(pp, interleave, microbatches, defers_weights=True)


def dualpipe(pp: int, interleave: int, microbatches: int) -> PipelineOrder:
    """DualPipe (arXiv 2412.19437), in which half of the microbatches enter at each end.

    Every stage holds two chunks, one for each stream of microbatches. It pairs a forward pass of
    one stream with a backward pass of the other.

    Example:
        >>> print(dualpipe(pp=2, interleave=1, microbatches=4))
        F0 F2 F1 B2 F3 B0 B3 B1 W1
        F2 F0 F3 B0 F1 B2 B1 B3 W3
    """
    rows = [row for stage in range(pp) for row in _dualpipe_stage(stage, pp, microbatches // 2)]
    return PipelineOrder(*ints(rows).T)


def _alternating(
    pp: int, interleave: int, microbatches: int, defers_weights: bool
) -> PipelineOrder:
    """Builds 1F1B, with or without separate passes for the weights' gradients."""
    # First, the order of a stage's forward passes. `local_chunk` counts the chunks of one stage.
    passes = interleave * microbatches
    local_chunk, microbatch = np.divmod(np.arange(passes), microbatches)
    last_round = max(microbatches // pp - 1, 0)
    round_number = np.minimum(microbatch // pp, last_round)
    running_order = np.lexsort((microbatch, local_chunk, round_number))
    local_chunk = local_chunk[running_order]
    microbatch = microbatch[running_order]

    # Each pass gets a key, and each stage sorts by it. Forward pass n has the key n. The fractions
    # put a backward pass just after a forward pass, and a pass for the weights after both.
    stage = np.arange(pp)[:, None]
    nth = np.broadcast_to(np.arange(passes), (pp, passes))
    warm_up = _warm_up_passes(pp, interleave, microbatches, stage)
    keys_by_action = [nth, nth + warm_up + 0.25]
    if defers_weights:
        keys_by_action.append(nth + warm_up + stage + 0.5)
    action, nth = np.divmod(np.argsort(np.hstack(keys_by_action), axis=1), passes)

    # Backward passes go through a stage's chunks in reverse.
    on_stage = np.where(action == FORWARD, local_chunk[nth], interleave - 1 - local_chunk[nth])
    columns = np.broadcast_arrays(stage, on_stage * pp + stage, microbatch[nth], action)
    return PipelineOrder(*(column.ravel() for column in columns))


def _warm_up_passes(
    pp: IntOrInts, interleave: IntOrInts, microbatches: IntOrInts, stage: Ints
) -> Ints:
    """Counts the forward passes that a stage runs before it starts to alternate."""
    later_stages = pp - 1 - stage
    longest_round = np.minimum(microbatches, pp + microbatches % pp)
    interleaved = 2 * later_stages + (interleave - 1) * longest_round
    return np.where(interleave == 1, later_stages, interleaved)


class _PassRow(NamedTuple):
    """A row of a `PipelineOrder`."""

    stage: int
    chunk: int
    microbatch: int
    action: int


class _DualPipeTurn(NamedTuple):
    """A pass in DualPipe's pattern, before it is assigned a chunk and a microbatch."""

    action: int
    is_near: bool = False
    """Whether it is for the stream that enters at the end of the pipeline nearer to this stage."""
    defers_weights: bool = False


def _dualpipe_turns(depth: int, pp: int, per_stream: int) -> list[_DualPipeTurn]:
    """Lists the turns of a stage that is `depth` stages from the nearer end of the pipeline."""
    near_forward = _DualPipeTurn(FORWARD, is_near=True)
    near_backward = _DualPipeTurn(BACKWARD, is_near=True)
    near_inputs_only = _DualPipeTurn(BACKWARD, is_near=True, defers_weights=True)
    far_forward = _DualPipeTurn(FORWARD)
    far_backward = _DualPipeTurn(BACKWARD)
    far_inputs_only = _DualPipeTurn(BACKWARD, defers_weights=True)
    oldest_weights = _DualPipeTurn(WEIGHTS)

    to_middle = pp // 2 - depth - 1
    steady_rounds = per_stream - pp + depth + 1
    # Draining alternates between the streams. Its second half defers the weights' gradients.
    draining = [
        _DualPipeTurn(BACKWARD, is_near=turn % 2 == 1, defers_weights=turn > depth)
        for turn in range(2 * (depth + 1))
    ]
    return (
        [near_forward] * (2 * to_middle)
        + [near_forward, far_forward] * (depth + 1)
        + [far_inputs_only, oldest_weights, far_forward] * to_middle
        + [near_forward, far_backward, far_forward, near_backward] * steady_rounds
        + [far_backward, far_forward, near_backward] * to_middle
        + draining
        + [oldest_weights, near_inputs_only] * to_middle
        + [oldest_weights] * (depth + 1)
    )


def _dualpipe_stage(stage: int, pp: int, per_stream: int) -> list[_PassRow]:
    """Lists one stage's passes. The first `per_stream` microbatches enter at stage 0."""
    mirror_stage = pp - 1 - stage
    is_in_first_half = stage < mirror_stage
    rows: list[_PassRow] = []
    deferred: deque[_PassRow] = deque()
    done: Counter[tuple[int, int]] = Counter()
    for turn in _dualpipe_turns(min(stage, mirror_stage), pp, per_stream):
        if turn.action == WEIGHTS:
            rows.append(deferred.popleft()._replace(action=WEIGHTS))
            continue
        enters_at_stage_0 = turn.is_near == is_in_first_half
        chunk = stage if enters_at_stage_0 else mirror_stage
        first_microbatch = 0 if enters_at_stage_0 else per_stream
        row = _PassRow(stage, chunk, first_microbatch + done[chunk, turn.action], turn.action)
        done[chunk, turn.action] += 1
        rows.append(row)
        if turn.defers_weights:
            deferred.append(row)
    return rows


def _zero_bubble_ratio(pp: Ints, weights_share: Floats) -> Floats:
    return np.maximum(1 - 2 * weights_share, 0)


def _dualpipe_bubble_ratio(pp: Ints, weights_share: Floats) -> Floats:
    return floats((pp / 2 - 1) / np.maximum(pp - 1, 1) * np.maximum(5 / 3 - 3 * weights_share, 0))


class PipelineSchedule(NamedTuple):
    """A function that builds a schedule's table, with formulas for its memory and its bubble.

    The search uses the formulas, because they work on whole columns of plans.
    """

    order: Callable[[int, int, int], PipelineOrder]
    extra_in_flight: Callable[[Ints], IntOrInts] = lambda stage: 0
    """Counts the forward passes whose activations a stage holds beyond those of 1F1B."""
    bubble_ratio: Callable[[Ints, Floats], Floats | float] = lambda pp, weights_share: 1.0
    """Gives the bubble relative to 1F1B's, from the weight gradients' share of a microbatch."""
    stages_per_chunk: int = 1
    """The number of stages that hold a copy of each chunk."""

    def in_flight(
        self, pp: IntOrInts, interleave: IntOrInts, microbatches: IntOrInts, stage: Ints
    ) -> Floats:
        """Returns how many microbatches' activations a stage holds at its peak."""
        warm_up = _warm_up_passes(pp, interleave, microbatches, stage)
        passes = warm_up + 1 + self.extra_in_flight(stage)
        return floats(np.minimum(passes / interleave, microbatches))


SCHEDULES: dict[PipelineScheduleName, PipelineSchedule] = {
    "1f1b": PipelineSchedule(one_f_one_b),
    "zero_bubble": PipelineSchedule(
        zero_bubble, extra_in_flight=lambda stage: stage, bubble_ratio=_zero_bubble_ratio
    ),
    "dualpipe": PipelineSchedule(
        dualpipe,
        extra_in_flight=lambda stage: stage + 1,
        bubble_ratio=_dualpipe_bubble_ratio,
        stages_per_chunk=2,
    ),
}
