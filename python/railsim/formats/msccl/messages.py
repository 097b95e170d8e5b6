"""Any schedule's sends as messages between MSCCL's buffers, which hold chunks of one size."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, Ragged, distinct_edges, ints
from railsim._base.errors import InputError, TooLargeError
from railsim.formats.msccl.program import COLLECTIVES, Place
from railsim.formats.msccl.runtimes import ADVICE, MAX_CHUNKS, MAX_COUNT
from railsim.schedules import Schedule
from railsim.schedules.goals import Holdings
from railsim.schedules.sends import Effect, Sends

MAX_MOVES = 5_000_000
_MAX_SLICES = 128
_ENOUGH_MESSAGES = 20_000
_SAME_EDGE = 1e-10


class Message(NamedTuple):
    send: int
    """The row among the schedule's sends that it is a part of."""
    step: int
    src: int
    dst: int
    adds: bool
    source: Place
    target: Place
    chunks: int


class Buffers:
    """Where each chunk lies on each GPU.

    An all-to-all runs out of place and relays through scratch; all else runs in place.
    """

    def __init__(self, op: str, ranks: int, n_chunks: int) -> None:
        self.op, self.n_chunks, self.per_rank = op, n_chunks, n_chunks // ranks
        self.scratch: list[dict[int, int]] = [{} for _ in range(ranks)]

    def place(self, chunk: int, gpu: int) -> Place:
        if self.op != "all_to_all":
            return "i" if self.op == "reduce_scatter" else "o", chunk
        src, offset = divmod(chunk, self.n_chunks)
        if gpu == src:
            return "i", offset
        if gpu == offset // self.per_rank:
            return "o", src * self.per_rank + offset % self.per_rank
        return "s", self.scratch[gpu].setdefault(chunk, len(self.scratch[gpu]))


def messages_of(schedule: Schedule) -> tuple[list[Message], Buffers]:
    """A schedule's messages, in the order of their steps, and the buffers that they use."""
    sends = _expressible(schedule)
    n_chunks, chunks = _in_chunks(schedule, sends)
    buffers, messages = Buffers(schedule.op, schedule.n_ranks, n_chunks), list[Message]()
    columns = (sends.step, sends.src, sends.dst, sends.effect == Effect.ADD)
    rows = list(zip(*(column.tolist() for column in columns), strict=True))
    for row in np.argsort(sends.step, kind="stable").tolist():
        step, src, dst, adds = rows[row]
        for chunk in sorted(chunks[row].tolist()):
            source, target = buffers.place(chunk, src), buffers.place(chunk, dst)
            if messages and _continues(messages[-1], row, source, target):
                messages[-1] = messages[-1]._replace(chunks=messages[-1].chunks + 1)
            else:
                messages.append(Message(row, step, src, dst, adds, source, target, 1))
    return messages, buffers


def most_slices(schedule: Schedule, messages: list[Message], buffers: Buffers) -> int:
    """Into how many slices it pays to cut the data. Only chains and trees stream."""
    streams = schedule.op in ("broadcast", "reduce") or schedule.algorithm == "tree"
    if not streams or schedule.send_graph:
        return 1
    most = min(_MAX_SLICES, MAX_CHUNKS // buffers.n_chunks, _ENOUGH_MESSAGES // len(messages))
    return max(most, 1)


def pipelined(
    messages: list[Message], buffers: Buffers, slices: int
) -> tuple[list[Message], Buffers]:
    """The messages once for each slice, a step behind the slice before."""
    if slices == 1:
        return messages, buffers
    width = buffers.n_chunks

    def of_slice(message: Message, number: int) -> Message:
        place = message.source[0], message.source[1] + number * width
        return message._replace(step=message.step + number, source=place, target=place)

    sliced = [of_slice(message, number) for number in range(slices) for message in messages]
    sliced.sort(key=lambda message: message.step)
    return sliced, Buffers(buffers.op, len(buffers.scratch), width * slices)


def _continues(last: Message, row: int, source: Place, target: Place) -> bool:
    following = [(buffer, offset + last.chunks) for buffer, offset in (last.source, last.target)]
    return last.send == row and last.chunks < MAX_COUNT and following == [source, target]


def _expressible(schedule: Schedule) -> Sends:
    if schedule.op not in COLLECTIVES.values() or schedule.shares is not None:
        what = schedule.op if schedule.shares is None else "all_to_all of uneven sizes"
        raise InputError(f"MSCCL has no {what}. Export one of {', '.join(COLLECTIVES.values())}.")
    sends = schedule.to_sends()
    ends = np.concatenate([sends.src, sends.dst])
    if ends.min() < 0:
        raise InputError(
            f"This {schedule.algorithm} schedule has switches add or copy, which MSCCL cannot "
            "express. Export a ring, or a synthesized schedule."
        )
    if ends.max() >= schedule.n_ranks:
        raise InputError(
            "This schedule relays through GPUs that are no ranks, and an MSCCL program runs on its "
            "ranks alone. Synthesize it for all GPUs, or on a cluster built with relay='nccl'."
        )
    return sends


def _in_chunks(schedule: Schedule, sends: Sends) -> tuple[int, Ragged]:
    """How many chunks make the size, and the chunks of each send.

    All the regions' edges cut the data into cells. Laid out by the ranks that own them before and
    after, the cells form MSCCL's buffer, and a chunk is their greatest common measure.
    """
    assert schedule.goal
    goal, op, ranks = schedule.goal(), schedule.op, schedule.n_ranks
    cells = _Cells(np.concatenate([goal.before.region, goal.after.region, sends.region]))
    owner = np.zeros(len(cells.area), np.int64)
    if op in ("all_gather", "all_to_all"):
        owner = cells.owners(goal.before)
    if op in ("reduce_scatter", "all_to_all"):
        owner = owner * ranks + cells.owners(goal.after)
    n_chunks = _common_denominator(cells.area)
    counts, order = ints(np.round(cells.area * n_chunks)), np.argsort(owner, kind="stable")
    if np.ptp(np.bincount(owner, counts)):
        raise InputError("The ranks' shards differ in size, and MSCCL's do not. Export a ring.")
    of_send = cells.within(sends.region)
    if (moves := int(counts[of_send.values].sum())) > MAX_MOVES:
        raise TooLargeError(
            f"This moves {moves:,} chunks, and the limit is {MAX_MOVES:,}. {ADVICE}"
        )
    laid_out = Ragged.from_lengths(np.arange(counts.sum()), counts[order])
    chunks = laid_out.take(np.argsort(order)[of_send.values])
    return n_chunks, Ragged(chunks.values, chunks.offsets[of_send.offsets])


def _common_denominator(shares: Floats) -> int:
    distinct = np.unique(shares.round(13)).tolist()
    count = math.lcm(*(Fraction(s).limit_denominator(MAX_CHUNKS).denominator for s in distinct))
    if count > MAX_CHUNKS or not np.allclose(shares * count, np.round(shares * count).clip(1)):
        raise TooLargeError(
            f"MSCCL cuts its buffer into at most {MAX_CHUNKS:,} equal chunks, and this schedule "
            f"needs more. {ADVICE}"
        )
    return count


class _Cells:
    def __init__(self, regions: Floats) -> None:
        self.u, self.v = (
            distinct_edges(regions[:, axis : axis + 2], _SAME_EDGE) for axis in (0, 2)
        )
        self._refuse_over(len(self.u) * len(self.v))
        self.area = np.outer(np.diff(self.u), np.diff(self.v)).ravel()

    def within(self, regions: Floats) -> Ragged:
        u0, u1 = np.searchsorted(self.u, regions[:, :2].T - _SAME_EDGE)
        v0, v1 = np.searchsorted(self.v, regions[:, 2:].T - _SAME_EDGE)
        counts = (u1 - u0) * (v1 - v0)
        self._refuse_over(int(counts.sum()))
        cells = Ragged.from_lengths(np.repeat(np.arange(len(counts)), counts), counts)
        row, column = np.divmod(cells.place_in_row, (v1 - v0)[cells.values])
        numbers = (u0[cells.values] + row) * (len(self.v) - 1) + v0[cells.values] + column
        return Ragged(numbers, cells.offsets)

    def owners(self, holdings: Holdings) -> Ints:
        held, owner = self.within(holdings.region), np.zeros(len(self.area), np.int64)
        owner[held.values] = holdings.rank[held.row_of_value]
        return owner

    @staticmethod
    def _refuse_over(pieces: int) -> None:
        if pieces > MAX_MOVES:
            raise TooLargeError(
                f"This has {pieces:,} pieces, and the limit is {MAX_MOVES:,}. {ADVICE}"
            )
