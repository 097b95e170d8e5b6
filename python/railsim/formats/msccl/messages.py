"""Converts a schedule's sends into messages between MSCCL's buffers of equal chunks."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, Ragged, distinct_edges, ints
from railsim._base.errors import InputError, TooLargeError
from railsim.formats.msccl.program import COLLECTIVES, BufferOffset
from railsim.formats.msccl.runtimes import MAX_CHUNKS, MAX_CHUNKS_PER_STEP, USE_FEWER_CHUNKS
from railsim.schedules import Schedule
from railsim.schedules.goals import Holdings
from railsim.schedules.sends import Effect, Sends

MAX_CHUNKS_MOVED = 5_000_000
_MAX_SLICES = 128
_MAX_SLICED_MESSAGES = 20_000
_EDGE_TOLERANCE = 1e-10


class ChunkMessage(NamedTuple):
    """Consecutive chunks that go from one GPU to another in one step of a schedule."""

    send: int
    """The row of the schedule's sends that the message is a part of."""
    step: int
    src: int
    dst: int
    adds: bool
    source: BufferOffset
    target: BufferOffset
    chunks: int


class BufferLayout:
    """Where each chunk lies on each GPU.

    An all-to-all runs out of place and relays through scratch. Other operations run in place.
    """

    def __init__(self, op: str, ranks: int, n_chunks: int) -> None:
        self.op = op
        self.n_chunks = n_chunks
        self.chunks_per_rank = n_chunks // ranks
        self.scratch: list[dict[int, int]] = [{} for _ in range(ranks)]
        """For each GPU, the offset in scratch of each chunk that it relays."""

    def position(self, chunk: int, gpu: int) -> BufferOffset:
        """Returns where a GPU keeps a chunk. A chunk that it only relays is given scratch."""
        if self.op != "all_to_all":
            return BufferOffset("i" if self.op == "reduce_scatter" else "o", chunk)
        src, offset = divmod(chunk, self.n_chunks)
        dst, within_shard = divmod(offset, self.chunks_per_rank)
        if gpu == src:
            return BufferOffset("i", offset)
        if gpu == dst:
            return BufferOffset("o", src * self.chunks_per_rank + within_shard)
        return BufferOffset("s", self.scratch[gpu].setdefault(chunk, len(self.scratch[gpu])))


def messages_of(schedule: Schedule) -> tuple[list[ChunkMessage], BufferLayout]:
    """Returns a schedule's messages in the order of their steps, and the buffers that they use."""
    sends = _exportable_sends(schedule)
    n_chunks, chunks = _cut_into_chunks(schedule, sends)
    buffers = BufferLayout(schedule.op, schedule.n_ranks, n_chunks)
    messages: list[ChunkMessage] = []
    columns = (sends.step, sends.src, sends.dst, sends.effect == Effect.ADD)
    rows = list(zip(*(column.tolist() for column in columns), strict=True))
    for row in np.argsort(sends.step, kind="stable").tolist():
        step, src, dst, adds = rows[row]
        for chunk in sorted(chunks[row].tolist()):
            source = buffers.position(chunk, src)
            target = buffers.position(chunk, dst)
            if messages and _continues(messages[-1], row, source, target):
                messages[-1] = messages[-1]._replace(chunks=messages[-1].chunks + 1)
            else:
                messages.append(ChunkMessage(row, step, src, dst, adds, source, target, 1))
    return messages, buffers


def most_slices(schedule: Schedule, messages: list[ChunkMessage], buffers: BufferLayout) -> int:
    """Returns how many slices to cut the data into. Only chains and trees gain from slicing."""
    is_chain_or_tree = schedule.op in ("broadcast", "reduce") or schedule.algorithm == "tree"
    if not is_chain_or_tree or schedule.send_graph:
        return 1
    most = min(_MAX_SLICES, MAX_CHUNKS // buffers.n_chunks, _MAX_SLICED_MESSAGES // len(messages))
    return max(most, 1)


def pipelined(
    messages: list[ChunkMessage], buffers: BufferLayout, slices: int
) -> tuple[list[ChunkMessage], BufferLayout]:
    """Repeats the messages for each slice of the data, one step behind the slice before."""
    if slices == 1:
        return messages, buffers
    width = buffers.n_chunks

    def of_slice(message: ChunkMessage, number: int) -> ChunkMessage:
        position = message.source.plus(number * width)
        return message._replace(step=message.step + number, source=position, target=position)

    sliced = [of_slice(message, number) for number in range(slices) for message in messages]
    sliced.sort(key=lambda message: message.step)
    return sliced, BufferLayout(buffers.op, len(buffers.scratch), width * slices)


def _continues(last: ChunkMessage, row: int, source: BufferOffset, target: BufferOffset) -> bool:
    """Whether a chunk of the send in `row` can be appended to the last message."""
    if last.send != row or last.chunks >= MAX_CHUNKS_PER_STEP:
        return False
    return source == last.source.plus(last.chunks) and target == last.target.plus(last.chunks)


def _exportable_sends(schedule: Schedule) -> Sends:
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
            "This schedule relays through GPUs outside its ranks, but an MSCCL program runs only "
            "on its ranks. Synthesize it for all GPUs, or on a cluster built with relay='nccl'."
        )
    return sends


def _cut_into_chunks(schedule: Schedule, sends: Sends) -> tuple[int, Ragged]:
    """Returns how many chunks make up the collective's size, and the chunks of each send.

    The edges of all the regions cut the data into cells. MSCCL's buffer holds those cells, sorted
    by the ranks that own them before and after the collective. A chunk is the largest piece that
    divides every cell evenly.
    """
    assert schedule.goal
    goal = schedule.goal()
    op = schedule.op
    cells = _CellGrid(np.concatenate([goal.before.region, goal.after.region, sends.region]))
    owner = np.zeros(len(cells.area), np.int64)
    if op in ("all_gather", "all_to_all"):
        owner = cells.owners(goal.before)
    if op in ("reduce_scatter", "all_to_all"):
        owner = owner * schedule.n_ranks + cells.owners(goal.after)
    n_chunks = _common_denominator(cells.area)
    chunks_per_cell = ints(np.round(cells.area * n_chunks))
    by_owner = np.argsort(owner, kind="stable")
    if np.ptp(np.bincount(owner, chunks_per_cell)):
        raise InputError(
            "The ranks' shards differ in size, but MSCCL needs equal shards. Export a ring."
        )
    cells_of_send = cells.within(sends.region)
    if (moves := int(chunks_per_cell[cells_of_send.values].sum())) > MAX_CHUNKS_MOVED:
        raise TooLargeError(
            f"The schedule moves {moves:,} chunks, and the limit is {MAX_CHUNKS_MOVED:,}. "
            f"{USE_FEWER_CHUNKS}"
        )
    chunks_of_cell = Ragged.from_lengths(
        np.arange(chunks_per_cell.sum()), chunks_per_cell[by_owner]
    )
    chunks = chunks_of_cell.take(np.argsort(by_owner)[cells_of_send.values])
    return n_chunks, Ragged(chunks.values, chunks.offsets[cells_of_send.offsets])


def _common_denominator(shares: Floats) -> int:
    """Returns the fewest equal chunks for which every share is a whole number of chunks."""
    distinct = np.unique(shares.round(13)).tolist()
    count = math.lcm(
        *(Fraction(share).limit_denominator(MAX_CHUNKS).denominator for share in distinct)
    )
    if count > MAX_CHUNKS or not np.allclose(shares * count, np.round(shares * count).clip(1)):
        raise TooLargeError(
            f"MSCCL cuts its buffer into at most {MAX_CHUNKS:,} equal chunks, and this schedule "
            f"needs more. {USE_FEWER_CHUNKS}"
        )
    return count


class _CellGrid:
    """The cells into which the edges of some regions cut the data.

    A region is a rectangle [u0, u1, v0, v1]. `u` and `v` hold the distinct edges along each axis.
    """

    def __init__(self, regions: Floats) -> None:
        self.u, self.v = (
            distinct_edges(regions[:, axis : axis + 2], _EDGE_TOLERANCE) for axis in (0, 2)
        )
        self._check_piece_count(len(self.u) * len(self.v))
        self.area = np.outer(np.diff(self.u), np.diff(self.v)).ravel()

    def within(self, regions: Floats) -> Ragged:
        """Returns the cells that each region covers."""
        u0, u1 = np.searchsorted(self.u, regions[:, :2].T - _EDGE_TOLERANCE)
        v0, v1 = np.searchsorted(self.v, regions[:, 2:].T - _EDGE_TOLERANCE)
        counts = (u1 - u0) * (v1 - v0)
        self._check_piece_count(int(counts.sum()))
        cells = Ragged.from_lengths(np.repeat(np.arange(len(counts)), counts), counts)
        row, column = np.divmod(cells.place_in_row, (v1 - v0)[cells.values])
        numbers = (u0[cells.values] + row) * (len(self.v) - 1) + v0[cells.values] + column
        return Ragged(numbers, cells.offsets)

    def owners(self, holdings: Holdings) -> Ints:
        """Returns the rank that holds each cell."""
        held = self.within(holdings.region)
        owner = np.zeros(len(self.area), np.int64)
        owner[held.values] = holdings.rank[held.row_of_value]
        return owner

    @staticmethod
    def _check_piece_count(pieces: int) -> None:
        if pieces > MAX_CHUNKS_MOVED:
            raise TooLargeError(
                f"The schedule has {pieces:,} pieces, and the limit is {MAX_CHUNKS_MOVED:,}. "
                f"{USE_FEWER_CHUNKS}"
            )
