"""Finds what each step of an MSCCL program waits for, and an order in which all can run."""

from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from itertools import zip_longest
from typing import NamedTuple, NoReturn

from railsim._base.errors import ScheduleError
from railsim.formats.msccl.program import ACTIONS, NO_PEER, MscclProgram, MscclStep, ThreadBlock

NO_STEP = -1


class StepAddress(NamedTuple):
    gpu: int
    block: int
    step: int

    def __str__(self) -> str:
        return f"step {self.step} of thread block {self.block} on GPU {self.gpu}"


class _MscclConnection(NamedTuple):
    src: int
    dst: int
    channel: int


class StepOrder:
    """The steps of a program and their waits. A send does not wait for its receiver.

    The steps are numbered consecutively through all GPUs and blocks, and the lists have an entry
    for each step. `NO_STEP` means that a step has no wait of that kind.
    """

    def __init__(self, program: MscclProgram) -> None:
        self.addresses: list[StepAddress] = []
        self.steps: list[MscclStep] = []
        self.peer: list[int] = []
        """The GPU that each step sends to, or the step's GPU if it sends nothing."""
        self._ends: dict[_MscclConnection, dict[str, list[int]]]
        self._ends = defaultdict(lambda: {"sends": [], "receives": []})
        for gpu, gpu_program in enumerate(program.gpus):
            for number, block in gpu_program.blocks.items():
                self._add_block(gpu, number, block)
        self.previous = [
            number - 1 if address.step else NO_STEP for number, address in enumerate(self.addresses)
        ]
        """The step before each step in its block."""
        self.awaited = self._dependencies()
        """The step that each step names as its dependency."""
        self.sender = self._senders()
        """The send that each receive matches."""
        try:
            self.run_order = list(self._sorter([]).static_order())
        except CycleError as error:
            _, cycle = error.args
            blocker, step = cycle[:2]
            self.refuse(
                step, f"waits for {self.addresses[blocker]}, which waits for it in turn: a deadlock"
            )

    def predecessors(self, step: int) -> list[int]:
        """Returns the steps that a step waits for directly."""
        waits = (self.sender[step], self.previous[step], self.awaited[step])
        return [other for other in waits if other != NO_STEP]

    def back_pressure(self) -> list[tuple[int, int]]:
        """Returns pairs of sends, in which the first send stalls until the second has been sent.

        While a receive waits for another receive, its connection's buffer stays full, so the two
        senders take turns. If those extra waits would deadlock the program, the program relies on
        the buffer, and no pairs are returned.
        """
        pairs: list[tuple[int, int]] = []
        awaited_sends: list[int] = []
        for number, step in enumerate(self.steps):
            # The waits of any nops just before a step count as waits of that step.
            if not self.addresses[number].step or self.steps[number - 1].type != "nop":
                awaited_sends = []
            if step.after and self.sender[self.awaited[number]] != NO_STEP:
                awaited_sends.append(self.sender[self.awaited[number]])
            if self.sender[number] != NO_STEP:
                pairs += [(self.sender[number], earlier) for earlier in awaited_sends]
        try:
            if pairs:
                self._sorter(pairs).prepare()
        except CycleError:
            return []
        return pairs

    def refuse(self, step: int, problem: str) -> NoReturn:
        raise ScheduleError(f"The program is wrong: {self.addresses[step]} {problem}.")

    def _add_block(self, gpu: int, block_number: int, block: ThreadBlock) -> None:
        outgoing = _MscclConnection(gpu, block.send, block.channel)
        incoming = _MscclConnection(block.recv, gpu, block.channel)
        for index, step in enumerate(block.steps):
            action = ACTIONS[step.type]
            number = len(self.steps)
            self.addresses.append(StepAddress(gpu, block_number, index))
            self.steps.append(step)
            self.peer.append(block.send if action.sends else gpu)
            if action.sends:
                self._add_end(number, outgoing, "sends")
            if action.receives:
                self._add_end(number, incoming, "receives")

    def _add_end(self, number: int, connection: _MscclConnection, verb: str) -> None:
        """Adds a step to a connection's "sends" or "receives", which must all be in one block."""
        if NO_PEER in (connection.src, connection.dst) or connection.src == connection.dst:
            self.refuse(number, f"{verb}, and its block has no peer")
        steps = self._ends[connection][verb]
        if steps and self.addresses[steps[0]].block != self.addresses[number].block:
            self.refuse(number, f"shares its peer and channel with {self.addresses[steps[0]]}")
        steps.append(number)

    def _dependencies(self) -> list[int]:
        numbers = {address: number for number, address in enumerate(self.addresses)}
        awaited = [NO_STEP] * len(numbers)
        for number, (address, step) in enumerate(zip(self.addresses, self.steps, strict=True)):
            if step.after:
                if (other := StepAddress(address.gpu, *step.after)) not in numbers:
                    self.refuse(number, f"waits for {other}, which does not exist")
                awaited[number] = numbers[other]
        return awaited

    def _senders(self) -> list[int]:
        sender = [NO_STEP] * len(self.steps)
        for (src, dst, channel), ends in self._ends.items():
            for send, receive in zip_longest(ends["sends"], ends["receives"]):
                if send is None:
                    self.refuse(receive, f"waits for a send that GPU {src} never makes")
                if receive is None:
                    self.refuse(send, f"sends what GPU {dst} never receives on channel {channel}")
                if (sent := self.steps[send].chunks) != (received := self.steps[receive].chunks):
                    self.refuse(
                        receive, f"receives {received} chunks of {sent} from {self.addresses[send]}"
                    )
                sender[receive] = send
        return sender

    def _sorter(self, more_waits: list[tuple[int, int]]) -> TopologicalSorter[int]:
        sorter = TopologicalSorter(
            {step: self.predecessors(step) for step in range(len(self.steps))}
        )
        for step, other in more_waits:
            sorter.add(step, other)
        return sorter
