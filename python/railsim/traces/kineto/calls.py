"""Says what each communication kernel did, from its args or from the calls that launched it."""

from railsim._base.columns import Floats
from railsim._base.errors import InputError
from railsim._base.files import errors_located_at
from railsim.formats.traces.kernel_names import DEEPEP, NCCL, Communication, communication_of
from railsim.formats.traces.kineto import Event, Events
from railsim.formats.traces.rank import RECV, Message, TokenExchange
from railsim.llm.volumes import COMBINE, DISPATCH
from railsim.schedules.goals import SEND
from railsim.traces.kineto.facts import (
    Facts,
    facts_of,
    matrix_shape,
    operation_in,
    size_in,
    splits_in,
    tensor_bytes,
)
from railsim.traces.kineto.groups import ProcessGroups
from railsim.traces.kineto.launches import KernelsOfCalls, launches_in, operation_of

# NCCL's buffer for a peer. A larger send cannot end until the receiver takes from it.
_BUFFER = 4 * 2**20
_HOW = "Record with record_shapes=True, or with PyTorch 2.3 or later."


class Calls:
    """The messages of one rank. `ends` has the second at which each of its activities ended."""

    def __init__(self, events: Events, rank: int, ends: Floats) -> None:
        self._events, self._ends = events, ends
        self._groups = ProcessGroups(events.job, rank)
        self._notes: dict[str, None] = {}
        self._dispatched: Facts = {}
        """The args of Megatron's latest FusedDispatch."""
        self.messages: list[Message] = []
        self.unsized: dict[int, Communication] = {}
        """By activity, the kernels of which too little is known. They keep their recorded time."""
        self.joined: dict[int, int] = {}
        """For each earlier kernel of a call, the last one, which has the message."""
        for launch in launches_in(events):
            self._add(launch)
        self._check_that_some_have_sizes()

    @property
    def notes(self) -> list[str]:
        return [*self._groups.notes, *self._notes]

    def _add(self, launch: KernelsOfCalls) -> None:
        *earlier, node = launch.nodes
        kernel = self._kernel(node)
        with errors_located_at(kernel.place):
            messages = self._messages(launch, node, kernel)
        if messages:
            self.messages += messages
            self.joined |= dict.fromkeys(earlier, node)
        else:
            self.unsized |= {one: _named(self._kernel(one)) for one in launch.nodes}

    def _kernel(self, node: int) -> Event:
        return self._events.communication_kernels[node].kernel

    def _check_that_some_have_sizes(self) -> None:
        libraries = {kind.library for kind in self.unsized.values()}
        if libraries == {NCCL} and not self.messages:
            place = self._kernel(min(self.unsized)).place
            raise InputError(
                f"{place} has no size or peer, nor has any other. {_HOW} A CUDA graph hides the "
                "sizes, so record without one."
            )
        if NCCL in libraries:
            self._notes[f"Some NCCL kernels have no size or peer. {_HOW}"] = None

    def _messages(self, launch: KernelsOfCalls, node: int, kernel: Event) -> list[Message]:
        """All that a kernel sent, or nothing if some of that is unknown."""
        own, calls = facts_of(kernel), launch.calls or [{}]
        if operation_of(own) or (len(calls) == 1 and "Collective name" not in own):
            calls = [calls[-1] | own]
        found = [self._message(node, kernel, facts) for facts in calls]
        if found == [None] and launch.operator and not launch.calls:
            found = [self._by_operator(node, kernel, launch.operator)]
        messages = [message for message in found if message]
        ops = {message.op for message in messages}
        if len(messages) < len(found):
            return []
        if ops <= {SEND, RECV} or len(messages) == 1:
            return messages
        # NCCL runs a batch of like collectives as one.
        total = sum(message.size for message in messages)
        return [messages[0]._replace(size=total, splits=None)] if len(ops) == 1 else []

    def _message(self, node: int, kernel: Event, facts: Facts) -> Message | None:
        action = _named(kernel).action
        by_name = "all_to_all" if action in (DISPATCH, COMBINE) else action
        op = operation_of(facts) or operation_in(by_name or kernel.name.partition("(")[0])
        if op is None or (size := size_in(facts, op)) is None:
            return None
        group = self._groups.of_call(facts, op)
        end = float(self._ends[node])
        message = Message(node, op, size, kernel.place, group, op == "all_gather", end=end)
        if op in (SEND, RECV):
            if (peer := self._groups.peer(facts, op, group)) is None:
                return None
            return message._replace(peer=peer, channel=group.name, blocks=size > _BUFFER)
        if op != "all_to_all":
            return message
        if "..." in str(facts.get("In split size")):
            self._notes[
                "The profiler lists at most 30 of an all-to-all's splits. In larger groups, each "
                "rank's bytes go evenly to all."
            ] = None
        return message._replace(splits=splits_in(facts, size, self._groups.size(group)))

    def _by_operator(self, node: int, kernel: Event, operator: Event) -> Message | None:
        """A call that bypasses torch.distributed has only the shapes of its operator's inputs."""
        facts, named = facts_of(operator), _named(kernel)
        message = Message(node, "all_reduce", 0.0, kernel.place, end=float(self._ends[node]))
        if operator.name == "FusedDispatch":
            self._dispatched = facts
        if operator.name.startswith("Fused"):
            return self._token_exchange(message, kernel)
        group, sizes = self._groups.the_only_one(), tensor_bytes(facts)
        if group is None or not sizes or named.action not in ("", "all_reduce"):
            return None
        if named.library != NCCL:
            self._notes[f"The all-reduces of {operator.name} are timed as NCCL's."] = None
        return message._replace(size=float(sizes[0]), group=group)

    def _token_exchange(self, message: Message, kernel: Event) -> Message | None:
        """A layer's combine and both its backward passes move the tokens of its dispatch.

        The first inputs of Megatron's FusedDispatch are the tokens, and the experts of each.
        """
        library, phase = _named(kernel)
        for_throughput = "internode_ll" not in kernel.name and "elastic" not in kernel.name
        if library != DEEPEP or phase not in (DISPATCH, COMBINE) or not for_throughput:
            return None
        group, sizes = self._groups.of_experts(), tensor_bytes(self._dispatched)
        _, top_k = matrix_shape(self._dispatched, 1) or (0, 0)
        if group is None or not sizes or not top_k:
            return None
        self._notes[
            "DeepEP's sizes come from the shapes of FusedDispatch. The trace does not say where "
            "tokens went, so they go evenly to all experts."
        ] = None
        exchange, size = TokenExchange(phase, top_k), float(sizes[0] * top_k)
        return message._replace(op="all_to_all", size=size, group=group, exchange=exchange)


def _named(kernel: Event) -> Communication:
    named = communication_of(kernel.name)
    assert named is not None
    return named
