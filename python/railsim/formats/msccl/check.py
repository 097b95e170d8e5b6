"""Runs an MSCCL program on symbols, to check that every GPU ends with the right data."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from railsim._base.errors import ScheduleError
from railsim.formats.msccl.order import NO_STEP, StepOrder
from railsim.formats.msccl.program import ACTIONS, BufferOffset, MscclProgram


class _ChunkSum(NamedTuple):
    """The content of a buffer's chunk: some ranks' contributions to one chunk of the collective."""

    chunk: int
    contributors: int
    """A bit mask of the ranks whose contributions were added up."""


def check_program(program: MscclProgram, order: StepOrder) -> None:
    """Raises `ScheduleError` on missing or doubled data, and on steps that race for a chunk."""
    try:
        _check_outputs(program, order)
    except ScheduleError as error:
        if not any(gpu.has_copies for gpu in program.gpus) or program.in_place:
            raise
        raise ScheduleError(f"{error} The runtimes ignore <copy>. Use a cpy step.") from None
    if program.also_out_of_place:
        try:
            check_program(replace(program, in_place=False, also_out_of_place=False), order)
        except ScheduleError as error:
            raise ScheduleError(f'With outofplace="1": {error}') from None


def _check_outputs(program: MscclProgram, order: StepOrder) -> None:
    run = _SymbolicRun(program, order)
    for step in order.run_order:
        run.perform(step)
    for gpu in range(len(program.gpus)):
        for offset, expected in enumerate(_expected_outputs(program, gpu)):
            position = program.resolved(BufferOffset("o", offset), gpu)
            if (actual := run.values[gpu].get(position)) != expected:
                writer = run.last_writer[gpu].get(position)
                cause = (
                    "no step writes it" if writer is None else f"after {order.addresses[writer]}"
                )
                raise ScheduleError(
                    f"The program is incomplete: output chunk {offset} of GPU {gpu} "
                    f"{_describe_mismatch(actual, expected)} ({cause})."
                )


def _describe_mismatch(actual: _ChunkSum | None, expected: _ChunkSum) -> str:
    if actual is None:
        return "is missing"
    if actual.chunk != expected.chunk:
        return "holds other data"
    n_present = actual.contributors.bit_count()
    return f"has {n_present} of its {expected.contributors.bit_count()} contributions"


def _inputs(program: MscclProgram, gpu: int) -> list[_ChunkSum]:
    """Returns what a GPU's input buffer holds at the start."""
    if program.op == "broadcast" and gpu != program.root:
        return []
    length = program.length("i", gpu)
    first = gpu * length if program.op in ("all_gather", "all_to_all") else 0
    return [_ChunkSum(first + offset, 1 << gpu) for offset in range(length)]


def _expected_outputs(program: MscclProgram, gpu: int) -> Iterator[_ChunkSum]:
    """Yields what a GPU's output buffer must hold at the end."""
    all_ranks = (1 << len(program.gpus)) - 1
    shard = program.chunks_per_rank
    for offset in range(program.length("o", gpu)):
        match program.op:
            case "all_gather":
                yield _ChunkSum(offset, 1 << (offset // shard))
            case "all_to_all":
                src, within_shard = divmod(offset, shard)
                yield _ChunkSum(src * program.n_chunks + gpu * shard + within_shard, 1 << src)
            case "reduce_scatter":
                yield _ChunkSum(gpu * shard + offset, all_ranks)
            case "broadcast":
                yield _ChunkSum(offset, 1 << program.root)
            case _ if program.op == "all_reduce" or gpu == program.root:
                yield _ChunkSum(offset, all_ranks)


class _SymbolicRun:
    """The buffers of all GPUs while a program runs. Steps go by their numbers in `order`."""

    def __init__(self, program: MscclProgram, order: StepOrder) -> None:
        self.program = program
        self.order = order
        self.turn = {step: turn for turn, step in enumerate(order.run_order)}
        self.in_flight: dict[int, list[_ChunkSum]] = {}
        """What each send has sent, until it is received."""
        self.values = [self._initial_values(gpu) for gpu in range(len(program.gpus))]
        self.last_writer: list[dict[BufferOffset, int]] = [{} for _ in program.gpus]
        self.readers: list[dict[BufferOffset, list[int]]] = [{} for _ in program.gpus]
        """The steps that have read each position since it was last written."""
        self.latest_awaited: dict[tuple[int, int, int], int] = {}
        """By (gpu, block, other block), the other block's latest step that the block awaited."""

    def perform(self, number: int) -> None:
        """Carries out a step, and refuses it if it races with another step or adds wrongly."""
        step = self.order.steps[number]
        action = ACTIONS[step.type]
        gpu, block, _ = self.order.addresses[number]
        if step.after:
            blocks = (gpu, block, step.after.block)
            latest = self.latest_awaited.get(blocks, NO_STEP)
            self.latest_awaited[blocks] = max(latest, self.order.awaited[number])
        terms = [self.in_flight.pop(self.order.sender[number])] if action.receives else []
        for reads, start in ((action.reads_src, step.src), (action.reads_dst, step.dst)):
            if reads:
                positions = self._positions(number, start)
                terms.append([self._read(number, gpu, position) for position in positions])
        if not terms:
            return
        total = terms[0] if len(terms) == 1 else self._add(number, *terms)
        if action.writes:
            for position, value in zip(self._positions(number, step.dst), total, strict=True):
                self._write(number, gpu, position, value)
        if action.sends:
            self.in_flight[number] = total

    def _initial_values(self, gpu: int) -> dict[BufferOffset, _ChunkSum]:
        return {
            self.program.resolved(BufferOffset("i", offset), gpu): value
            for offset, value in enumerate(_inputs(self.program, gpu))
        }

    def _positions(self, number: int, start: BufferOffset) -> list[BufferOffset]:
        """Lists the chunks that a step touches from `start` on, which must be in the buffer."""
        gpu = self.order.addresses[number].gpu
        count = self.order.steps[number].chunks
        length = self.program.length(start.buffer, gpu)
        if count and not 0 <= start.offset <= length - count:
            self.order.refuse(
                number,
                f"uses {count} chunks from {start.offset} of buffer {start.buffer}, which has "
                f"{length}",
            )
        buffer, first = self.program.resolved(start, gpu)
        return [BufferOffset(buffer, offset) for offset in range(first, first + count)]

    def _read(self, number: int, gpu: int, position: BufferOffset) -> _ChunkSum:
        if position not in self.values[gpu]:
            self.order.refuse(number, f"reads {position} before anything is there")
        self._must_follow(number, self.last_writer[gpu].get(position, NO_STEP), position)
        self.readers[gpu].setdefault(position, []).append(number)
        return self.values[gpu][position]

    def _write(self, number: int, gpu: int, position: BufferOffset, value: _ChunkSum) -> None:
        # Writing the value that is already there cannot race with anything.
        if self.values[gpu].get(position) == value:
            return
        writer = self.last_writer[gpu].get(position, NO_STEP)
        for earlier in [writer, *self.readers[gpu].pop(position, [])]:
            self._must_follow(number, earlier, position)
        self.values[gpu][position] = value
        self.last_writer[gpu][position] = number

    def _add(self, number: int, *terms: list[_ChunkSum]) -> list[_ChunkSum]:
        total = []
        for first, second in zip(*terms, strict=True):
            if first.chunk != second.chunk:
                self.order.refuse(number, "adds two different chunks")
            if first.contributors & second.contributors:
                self.order.refuse(number, "adds a contribution twice")
            total.append(_ChunkSum(first.chunk, first.contributors | second.contributors))
        return total

    def _must_follow(self, number: int, earlier: int, position: BufferOffset) -> None:
        if earlier != NO_STEP and not self._follows(number, earlier):
            other = self.order.addresses[earlier]
            self.order.refuse(number, f"uses {position} without waiting for {other}")

    def _follows(self, number: int, earlier: int) -> bool:
        """Whether a chain of waits leads back from a step to an earlier step of the same GPU."""
        addresses = self.order.addresses
        gpu, block, _ = addresses[number]
        earlier_block = addresses[earlier].block
        blocks = (gpu, block, earlier_block)
        if block == earlier_block or self.latest_awaited.get(blocks, NO_STEP) >= earlier:
            return True
        stack = deque([number])
        visited = {number}
        while stack:
            for step in self.order.predecessors(stack.pop()):
                if step in visited or self.turn[step] < self.turn[earlier]:
                    continue
                visited.add(step)
                if addresses[step].gpu != gpu:
                    # Most chains stay within the GPU, so those that leave it are followed last.
                    stack.appendleft(step)
                elif addresses[step].block == earlier_block:
                    self.latest_awaited[blocks] = step
                    return True
                else:
                    stack.append(step)
        return False
