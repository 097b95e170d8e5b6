"""Compiles a schedule into an MSCCL program.

Each connection gets one block that only sends and one block that only receives, so that no step is
stuck behind a step that it does not depend on. A connection with more steps than a block can hold
continues in new blocks on another channel.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from railsim._base.errors import TooLargeError
from railsim.formats.msccl.messages import (
    BufferLayout,
    ChunkMessage,
    messages_of,
    most_slices,
    pipelined,
)
from railsim.formats.msccl.program import (
    NO_PEER,
    NOP,
    BlockStep,
    BufferOffset,
    GpuProgram,
    MscclProgram,
    MscclStep,
    ThreadBlock,
)
from railsim.formats.msccl.runtimes import (
    MAX_CHANNELS,
    MAX_CHUNKS_PER_STEP,
    MAX_ELEMENTS,
    MAX_PEERS_PER_CHANNEL,
    USE_FEWER_CHUNKS,
    RuntimeLimits,
    fit_to_runtime,
)
from railsim.schedules import Schedule
from railsim.schedules.send_graph import SendGraph


class _GpuPair(NamedTuple):
    src: int
    dst: int


class _ChunkOnGpu(NamedTuple):
    gpu: int
    buffer: str
    offset: int


@dataclass(eq=False)
class _PendingStep:
    """A step with its dependencies, before it is placed in a block."""

    step: MscclStep
    gpu: int
    connection: _GpuPair
    turn: float
    """The step's position in the schedule, which orders the steps of one connection."""
    waits: dict[_GpuPair, "_PendingStep"] = field(default_factory=dict)
    """For each other connection, the last step that this step must follow."""
    address: BlockStep = field(init=False)
    """Where the step is in the program. It is set when the step is placed."""

    def follow(self, other: "_PendingStep | None") -> None:
        """Makes this step wait for another. A connection's steps already run in order."""
        if other and other.connection != self.connection:
            known = self.waits.get(other.connection, other)
            self.waits[other.connection] = known if known.turn > other.turn else other


class _MessageSteps(NamedTuple):
    """The steps that carry out one message, at each of its two ends."""

    sender: list[_PendingStep]
    receiver: list[_PendingStep]


def compile_schedule(schedule: Schedule, runtime: RuntimeLimits) -> MscclProgram:
    """Compiles a schedule. A chain or a tree is cut into as many slices as the runtime can hold."""
    messages, buffers = messages_of(schedule)
    _check_step_count(messages)
    slices = most_slices(schedule, messages, buffers)
    while True:
        try:
            program = _program(schedule, *pipelined(messages, buffers, slices), runtime.max_steps)
            return fit_to_runtime(program, runtime)
        except TooLargeError:
            if slices == 1:
                raise
            slices //= 2


def _check_step_count(messages: list[ChunkMessage]) -> None:
    """Refuses a hopeless program early. Each end of a message needs at least one step."""
    ends = Counter(gpu for message in messages for gpu in (message.src, message.dst))
    [(gpu, steps)] = ends.most_common(1)
    if steps > MAX_ELEMENTS:
        raise TooLargeError(
            f"GPU {gpu} would need {steps:,} steps or more, and the runtimes allow "
            f"{MAX_ELEMENTS:,} XML elements. {USE_FEWER_CHUNKS}"
        )


def _program(
    schedule: Schedule, messages: list[ChunkMessage], buffers: BufferLayout, max_steps: int
) -> MscclProgram:
    steps = _steps_of_messages(messages, stage_in_scratch=schedule.send_graph is not None)
    if schedule.send_graph:
        _keep_queue_order(schedule.send_graph, messages, steps)
    # A receive that is staged uses the chunk of scratch that has its sender's number.
    has_staged_receives = any(len(ends.receiver) > 1 for ends in steps)
    staging_chunks = schedule.n_ranks if has_staged_receives else 0
    gpus = [GpuProgram({}, len(relayed) or staging_chunks) for relayed in buffers.scratch]
    layout = _BlockLayout(gpus, max_steps)
    for ends in steps:
        layout.add_message(ends)
    if schedule.op == "all_to_all":
        _copy_local_shards(gpus, buffers)
    return MscclProgram(
        name=f"railsim_{schedule.algorithm}",
        op=schedule.op,
        n_chunks=buffers.n_chunks,
        in_place=schedule.op != "all_to_all",
        gpus=gpus,
        root=schedule.root,
    )


def _steps_of_messages(messages: list[ChunkMessage], stage_in_scratch: bool) -> list[_MessageSteps]:
    """Makes the steps of each message, with the waits that keep them from racing for a chunk.

    A read waits for the last write. A write waits for the last write and for all reads since then.

    With `stage_in_scratch`, a chunk that must be added to the result of an earlier write is first
    received into scratch. Then only the addition waits for that write, and the link does not.
    """
    last_writer: dict[_ChunkOnGpu, _PendingStep] = {}
    readers: dict[_ChunkOnGpu, list[_PendingStep]] = defaultdict(list)
    steps: list[_MessageSteps] = []
    for _, same_step in groupby(messages, key=lambda message: message.step):
        # All the messages of one step of the schedule read before any of them writes.
        simultaneous = list(enumerate(same_step, start=len(steps)))
        for turn, message in simultaneous:
            step = MscclStep("s", message.source, message.target, message.chunks)
            send = _PendingStep(step, message.src, _GpuPair(message.src, message.dst), turn)
            steps.append(_MessageSteps([send], []))
            for chunk in _chunks_from(message.src, message.source, message.chunks):
                send.follow(last_writer.get(chunk))
                readers[chunk].append(send)
        for turn, message in simultaneous:
            chunks = list(_chunks_from(message.dst, message.target, message.chunks))
            may_stage = stage_in_scratch and chunks[0] in last_writer
            steps[turn].receiver.extend(_receiving_steps(message, turn, may_stage))
            write = steps[turn].receiver[-1]
            for chunk in chunks:
                for earlier in [last_writer.get(chunk), *readers.pop(chunk, [])]:
                    write.follow(earlier)
                last_writer[chunk] = write
    return steps


def _chunks_from(gpu: int, start: BufferOffset, count: int) -> Iterator[_ChunkOnGpu]:
    return (_ChunkOnGpu(gpu, start.buffer, start.offset + index) for index in range(count))


def _receiving_steps(message: ChunkMessage, turn: int, may_stage: bool) -> list[_PendingStep]:
    if not message.adds:
        steps = [MscclStep("r", message.source, message.target, message.chunks)]
    elif may_stage and message.chunks == 1:
        scratch = BufferOffset("s", message.src)
        receive = MscclStep("r", message.source, scratch, 1)
        steps = [receive, MscclStep("re", scratch, message.target, 1)]
    else:
        steps = [MscclStep("rrc", message.target, message.target, message.chunks)]
    connection = _GpuPair(message.src, message.dst)
    return [
        _PendingStep(step, message.dst, connection, turn + index / 2)
        for index, step in enumerate(steps)
    ]


def _keep_queue_order(
    graph: SendGraph, messages: list[ChunkMessage], steps: list[_MessageSteps]
) -> None:
    """Adds the waits that keep a synthesized schedule's order.

    A GPU keeps the order of the sends out of its ports, and of the receives into them.
    """
    steps_of_send = {message.send: ends for message, ends in zip(messages, steps, strict=True)}
    queues = graph.after_sent
    for later, earlier in zip(queues.row_of_value.tolist(), queues.values.tolist(), strict=True):
        for end, end_ahead in zip(steps_of_send[later], steps_of_send[earlier], strict=True):
            if end[0].gpu == end_ahead[0].gpu:
                end[0].follow(end_ahead[0])


class _BlockLayout:
    """Places the steps of messages into thread blocks, which it adds to the GPUs."""

    def __init__(self, gpus: list[GpuProgram], max_steps: int) -> None:
        self._gpus = gpus
        self._max_steps = max_steps
        self._blocks_on_channel: Counter[tuple[int, int]] = Counter()
        """By (gpu, channel), how many blocks use the channel."""
        self._last_steps: dict[_GpuPair, list[_PendingStep]] = {}
        """The last step that was placed at the sender and at the receiver of each connection."""
        self._latest_awaited: dict[tuple[int, int, int], int] = {}
        """By (gpu, block, other block), the other block's latest step that the block awaited."""

    def add_message(self, ends: _MessageSteps) -> None:
        """Appends a message's steps to its connection's blocks, or to new blocks if need be."""
        connection = ends.sender[0].connection
        last_steps = self._last_steps.get(connection, [])
        numbers = [step.address.block for step in last_steps]
        blocks = [self._gpus[step.gpu].blocks[step.address.block] for step in last_steps]
        if not blocks:
            numbers = self._add_blocks(connection, lowest_channel=0)
        elif max(map(_length_with, blocks, ends)) > self._max_steps:
            numbers = self._add_blocks(connection, lowest_channel=blocks[0].channel + 1)
            # The new blocks must not overtake the blocks that they continue.
            for steps, last_step in zip(ends, last_steps, strict=True):
                steps[0].waits[connection] = last_step
        for steps, number in zip(ends, numbers, strict=True):
            for step in steps:
                self._place(step, number)
        self._last_steps[connection] = [steps[-1] for steps in ends]

    def _place(self, pending: _PendingStep, block: int) -> None:
        """Appends a step to a block, and leaves out the waits that the block has already made.

        A step can wait for only one other step, so each further wait goes on a nop before it.
        """
        gpu = pending.gpu
        addresses = [other.address for other in pending.waits.values()]
        waits = [
            address
            for address in addresses
            if self._latest_awaited.get((gpu, block, address.block), -1) < address.step
        ]
        self._latest_awaited |= {(gpu, block, wait.block): wait.step for wait in waits}
        steps = self._gpus[gpu].blocks[block].steps
        steps += [NOP._replace(after=wait) for wait in waits[:-1]]
        steps.append(pending.step._replace(after=waits[-1]) if waits else pending.step)
        pending.address = BlockStep(block, len(steps) - 1)

    def _add_blocks(self, connection: _GpuPair, lowest_channel: int) -> list[int]:
        """Adds a block at the sender and a block at the receiver, and returns their numbers."""
        channel = self._take_channel(connection, lowest_channel)
        at_sender = self._gpus[connection.src].blocks
        at_receiver = self._gpus[connection.dst].blocks
        sending_block = len(at_sender)
        receiving_block = len(at_receiver)
        at_sender[sending_block] = ThreadBlock(connection.dst, NO_PEER, channel, [])
        at_receiver[receiving_block] = ThreadBlock(NO_PEER, connection.src, channel, [])
        return [sending_block, receiving_block]

    def _take_channel(self, connection: _GpuPair, lowest: int) -> int:
        """Reserves the first channel from `lowest` on that has room at both ends."""
        # Room for one block is kept free, for an all-to-all's copy of a GPU's local shard.
        capacity = MAX_PEERS_PER_CHANNEL - 1
        for channel in range(lowest, MAX_CHANNELS):
            if all(self._blocks_on_channel[gpu, channel] < capacity for gpu in connection):
                self._blocks_on_channel.update((gpu, channel) for gpu in connection)
                return channel
        raise TooLargeError(
            f"The sends from GPU {connection.src} to GPU {connection.dst} do not fit in MSCCL's "
            f"{MAX_CHANNELS} channels. {USE_FEWER_CHUNKS}"
        )


def _length_with(block: ThreadBlock, steps: list[_PendingStep]) -> int:
    """Returns the most steps that a block can have once these steps and their nops are added."""
    return len(block.steps) + sum(max(len(step.waits), 1) for step in steps)


def _copy_local_shards(gpus: list[GpuProgram], buffers: BufferLayout) -> None:
    """Adds a block to each GPU that copies the shard which an all-to-all leaves on that GPU."""
    for number, gpu in enumerate(gpus):
        first = number * buffers.chunks_per_rank
        end = first + buffers.chunks_per_rank
        steps = []
        for offset in range(first, end, MAX_CHUNKS_PER_STEP):
            count = min(MAX_CHUNKS_PER_STEP, end - offset)
            steps.append(
                MscclStep("cpy", BufferOffset("i", offset), BufferOffset("o", offset), count)
            )
        gpu.blocks[len(gpu.blocks)] = ThreadBlock(NO_PEER, NO_PEER, 0, steps)
