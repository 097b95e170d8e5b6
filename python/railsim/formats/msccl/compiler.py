"""Compiles a schedule into an MSCCL program.

Each connection gets a block that only sends and one that only receives, so no step waits behind
one that it does not need. A connection that outgrows a block continues on another channel.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from railsim._base.errors import TooLargeError
from railsim.formats.msccl import runtimes as limits
from railsim.formats.msccl.messages import Buffers, Message, messages_of, most_slices, pipelined
from railsim.formats.msccl.program import Block, Gpu, Place, Program, Step
from railsim.formats.msccl.runtimes import ADVICE, Runtime, loadable
from railsim.schedules import Schedule
from railsim.schedules.send_graph import SendGraph

_Connection = tuple[int, int]
_Slot = tuple[int, str, int]


@dataclass(eq=False)
class _Draft:
    """A step that has no place in a block yet."""

    step: Step
    gpu: int
    connection: _Connection
    turn: float
    waits: dict[_Connection, "_Draft"] = field(default_factory=dict)
    """The last step that it must follow on each other connection."""
    address: tuple[int, int] = (-1, -1)

    def follow(self, other: "_Draft | None") -> None:
        if other and other.connection != self.connection:
            known = self.waits.get(other.connection, other)
            self.waits[other.connection] = known if known.turn > other.turn else other


class _Sides(NamedTuple):
    """The steps that carry out one message."""

    sender: list[_Draft]
    receiver: list[_Draft]


def compiled(schedule: Schedule, runtime: Runtime) -> Program:
    """A schedule that streams is cut into as many slices as the runtime has room for."""
    messages, buffers = messages_of(schedule)
    _refuse_too_many(messages)
    slices = most_slices(schedule, messages, buffers)
    while True:
        try:
            program = _program(schedule, *pipelined(messages, buffers, slices), runtime.max_steps)
            return loadable(program, runtime)
        except TooLargeError:
            if slices == 1:
                raise
            slices //= 2


def _refuse_too_many(messages: list[Message]) -> None:
    """Each end of a message takes a step at least, so a hopeless program is not laid out."""
    ends = Counter(gpu for message in messages for gpu in (message.src, message.dst))
    [(gpu, steps)] = ends.most_common(1)
    if steps > limits.MAX_ELEMENTS:
        raise TooLargeError(
            f"GPU {gpu} would need {steps:,} steps or more, and the runtimes allow "
            f"{limits.MAX_ELEMENTS:,} XML elements. {ADVICE}"
        )


def _program(
    schedule: Schedule, messages: list[Message], buffers: Buffers, max_steps: int
) -> Program:
    sides = _drafts(messages, parks=schedule.send_graph is not None)
    if schedule.send_graph:
        _follow_the_queues(schedule.send_graph, messages, sides)
    parked = schedule.n_ranks * any(len(both.receiver) > 1 for both in sides)
    gpus = [Gpu({}, len(scratch) or parked) for scratch in buffers.scratch]
    _lay_out(gpus, sides, max_steps)
    if schedule.op == "all_to_all":
        _copy_own_shards(gpus, buffers)
    name, in_place = f"railsim_{schedule.algorithm}", schedule.op != "all_to_all"
    return Program(name, schedule.op, buffers.n_chunks, in_place, gpus, schedule.root)


def _drafts(messages: list[Message], parks: bool) -> list[_Sides]:
    """A read follows the last write, and a write follows that and all the reads since.

    With `parks`, a chunk whose sum another connection adds to first is received into scratch, so
    that only the adding waits, and not the link.
    """
    writer: dict[_Slot, _Draft] = {}
    readers: dict[_Slot, list[_Draft]] = defaultdict(list)
    sides: list[_Sides] = []
    for _, step in groupby(enumerate(messages), key=lambda numbered: numbered[1].step):
        together = list(step)
        for turn, (_, _, src, dst, _, source, target, chunks) in together:
            sending = _Draft(Step("s", source, target, chunks), src, (src, dst), turn)
            sides.append(_Sides([sending], []))
            for slot in _slots(src, source, chunks):
                sending.follow(writer.get(slot))
                readers[slot].append(sending)
        for turn, message in together:
            slots = list(_slots(message.dst, message.target, message.chunks))
            sides[turn].receiver.extend(_receiving(message, turn, parks and slots[0] in writer))
            writing = sides[turn].receiver[-1]
            for slot in slots:
                for earlier in [writer.get(slot), *readers.pop(slot, [])]:
                    writing.follow(earlier)
                writer[slot] = writing
    return sides


def _slots(gpu: int, start: Place, chunks: int) -> Iterator[_Slot]:
    return ((gpu, start[0], start[1] + offset) for offset in range(chunks))


def _receiving(message: Message, turn: int, is_contended: bool) -> list[_Draft]:
    _, _, src, dst, adds, source, target, chunks = message
    if not adds:
        steps = [Step("r", source, target, chunks)]
    elif is_contended and chunks == 1:
        steps = [Step("r", source, ("s", src), 1), Step("re", ("s", src), target, 1)]
    else:
        steps = [Step("rrc", target, target, chunks)]
    return [_Draft(step, dst, (src, dst), turn + place / 2) for place, step in enumerate(steps)]


def _follow_the_queues(graph: SendGraph, messages: list[Message], sides: list[_Sides]) -> None:
    """Adds the waits that keep a synthesized schedule's order.

    A GPU keeps the order of the sends out of its ports, and of the receives into them.
    """
    of_send = {message.send: both for message, both in zip(messages, sides, strict=True)}
    queues = graph.after_sent
    for later, earlier in zip(queues.row_of_value.tolist(), queues.values.tolist(), strict=True):
        for side, ahead in zip(of_send[later], of_send[earlier], strict=True):
            if side[0].gpu == ahead[0].gpu:
                side[0].follow(ahead[0])


def _lay_out(gpus: list[Gpu], sides: list[_Sides], max_steps: int) -> None:
    in_use: Counter[tuple[int, int]] = Counter()
    last: dict[_Connection, list[_Draft]] = {}
    known: dict[tuple[int, int, int], int] = {}
    for both in sides:
        connection = both.sender[0].connection
        before = last.get(connection, [])
        numbers = [draft.address[0] for draft in before]
        blocks = [gpus[draft.gpu].blocks[draft.address[0]] for draft in before]
        if not before or max(map(_length_with, blocks, both)) > max_steps:
            numbers = _connect(gpus, in_use, connection, blocks[0].channel + 1 if blocks else 0)
            for side, earlier in zip(both, before, strict=False):
                side[0].waits[connection] = earlier
        for side, number in zip(both, numbers, strict=True):
            for draft in side:
                _place(draft, number, gpus[draft.gpu].blocks[number].steps, known)
        last[connection] = [side[-1] for side in both]


def _length_with(block: Block, drafts: list[_Draft]) -> int:
    return len(block.steps) + sum(max(len(draft.waits), 1) for draft in drafts)


def _place(
    draft: _Draft, block: int, steps: list[Step], known: dict[tuple[int, int, int], int]
) -> None:
    """A step waits for one other, so all waits but the last go on steps that do nothing.

    `known` has the latest step of each other block that a block has waited for already.
    """
    addresses = [other.address for other in draft.waits.values()]
    waits = [
        address
        for address in addresses
        if known.get((draft.gpu, block, address[0]), -1) < address[1]
    ]
    known |= {(draft.gpu, block, other): step for other, step in waits}
    steps += [Step("nop", ("i", -1), ("o", -1), 0, address) for address in waits[:-1]]
    steps.append(draft.step._replace(after=waits[-1]) if waits else draft.step)
    draft.address = block, len(steps) - 1


def _connect(
    gpus: list[Gpu], in_use: Counter[tuple[int, int]], connection: _Connection, lowest: int
) -> list[int]:
    """A new block at each end of a connection, and their numbers."""
    (src, dst), channel = connection, _free_channel(in_use, connection, lowest)
    numbers = [len(gpus[src].blocks), len(gpus[dst].blocks)]
    gpus[src].blocks[numbers[0]] = Block(dst, -1, channel, [])
    gpus[dst].blocks[numbers[1]] = Block(-1, src, channel, [])
    return numbers


def _free_channel(in_use: Counter[tuple[int, int]], gpus: _Connection, lowest: int) -> int:
    for channel in range(lowest, limits.MAX_CHANNELS):
        # One block is kept free, for an all-to-all's own shard.
        if all(in_use[gpu, channel] < limits.MAX_PEERS_A_CHANNEL - 1 for gpu in gpus):
            in_use.update((gpu, channel) for gpu in gpus)
            return channel
    raise TooLargeError(
        f"The sends from GPU {gpus[0]} to GPU {gpus[1]} do not fit in MSCCL's "
        f"{limits.MAX_CHANNELS} channels. {ADVICE}"
    )


def _copy_own_shards(gpus: list[Gpu], buffers: Buffers) -> None:
    for number, gpu in enumerate(gpus):
        first, end = number * buffers.per_rank, (number + 1) * buffers.per_rank
        steps = [
            Step("cpy", ("i", at), ("o", at), min(limits.MAX_COUNT, end - at))
            for at in range(first, end, limits.MAX_COUNT)
        ]
        gpu.blocks[len(gpu.blocks)] = Block(-1, -1, 0, steps)
