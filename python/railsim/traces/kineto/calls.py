"""Works out what each communication kernel sent, from its args or the calls that launched it."""

from railsim._base.columns import Floats
from railsim._base.errors import InputError
from railsim._base.files import errors_located_at
from railsim.formats.traces.kernel_names import DEEPEP, NCCL, CommunicationKernel, communication_of
from railsim.formats.traces.kineto import ProfilerEvent, ProfilerTrace
from railsim.formats.traces.rank import RECV, TokenExchange, TracedMessage
from railsim.llm.volumes import COMBINE, DISPATCH
from railsim.schedules.goals import SEND
from railsim.traces.kineto.event_args import (
    EventArgs,
    args_of,
    matrix_shape,
    operation_in,
    size_in,
    splits_in,
    tensor_bytes,
)
from railsim.traces.kineto.groups import ProfiledGroups
from railsim.traces.kineto.launches import KernelsOfCalls, launches_in, operation_of

# A send that is larger than NCCL's buffer for its peer cannot end until the receiver has begun.
_NCCL_BUFFER_BYTES = 4 * 2**20
_HOW_TO_RECORD_SIZES = "Record with record_shapes=True, or with PyTorch 2.3 or later."


class KernelMessages:
    """Reads the messages of one rank. `ends` has the time in seconds at which each node ended."""

    def __init__(self, events: ProfilerTrace, rank: int, ends: Floats) -> None:
        self._events = events
        self._ends = ends
        self._groups = ProfiledGroups(events.job, rank)
        self._notes: dict[str, None] = {}
        self._dispatch_args: EventArgs = {}
        """The args of Megatron's latest FusedDispatch."""
        self.messages: list[TracedMessage] = []
        self.unsized: dict[int, CommunicationKernel] = {}
        """The kernels that lack a size or a peer, by node. They keep their recorded time."""
        self.last_kernel_of: dict[int, int] = {}
        """Maps the earlier kernels of a call to its last kernel, which carries the message."""
        for launch in launches_in(events):
            self._add(launch)
        self._check_that_some_have_sizes()

    @property
    def notes(self) -> list[str]:
        return [*self._groups.notes, *self._notes]

    def _add(self, launch: KernelsOfCalls) -> None:
        *earlier, node = launch.nodes
        kernel = self._kernel(node)
        with errors_located_at(kernel.location):
            messages = self._messages(launch, node, kernel)
        if messages:
            self.messages += messages
            self.last_kernel_of |= dict.fromkeys(earlier, node)
        else:
            self.unsized |= {index: _classified(self._kernel(index)) for index in launch.nodes}

    def _kernel(self, node: int) -> ProfilerEvent:
        return self._events.communication_kernels[node].kernel

    def _check_that_some_have_sizes(self) -> None:
        libraries = {kind.library for kind in self.unsized.values()}
        if libraries == {NCCL} and not self.messages:
            location = self._kernel(min(self.unsized)).location
            raise InputError(
                f"{location} has no size or peer, and neither has any other kernel. "
                f"{_HOW_TO_RECORD_SIZES} A CUDA graph hides the sizes, so record without graphs."
            )
        if NCCL in libraries:
            self._notes[f"Some NCCL kernels have no size or peer. {_HOW_TO_RECORD_SIZES}"] = None

    def _messages(
        self, launch: KernelsOfCalls, node: int, kernel: ProfilerEvent
    ) -> list[TracedMessage]:
        """Returns all the messages of a kernel, or none if any of them is unknown."""
        kernel_args = args_of(kernel)
        calls = launch.calls or [{}]
        if operation_of(kernel_args) or (len(calls) == 1 and "Collective name" not in kernel_args):
            calls = [calls[-1] | kernel_args]
        found = [self._message(node, kernel, args) for args in calls]
        if found == [None] and launch.operator and not launch.calls:
            found = [self._message_from_operator(node, kernel, launch.operator)]
        messages = [message for message in found if message]
        ops = {message.op for message in messages}
        if len(messages) < len(found):
            return []
        if ops <= {SEND, RECV} or len(messages) == 1:
            return messages
        # NCCL runs a batch of collectives of the same kind as one collective.
        total = sum(message.size for message in messages)
        return [messages[0]._replace(size=total, splits=None)] if len(ops) == 1 else []

    def _message(self, node: int, kernel: ProfilerEvent, args: EventArgs) -> TracedMessage | None:
        action = _classified(kernel).action
        by_name = "all_to_all" if action in (DISPATCH, COMBINE) else action
        op = operation_of(args) or operation_in(by_name or kernel.name.partition("(")[0])
        if op is None or (size := size_in(args, op)) is None:
            return None
        group = self._groups.of_call(args, op)
        end = float(self._ends[node])
        message = TracedMessage(
            node, op, size, kernel.location, group, is_shard=op == "all_gather", end=end
        )
        if op in (SEND, RECV):
            if (peer := self._groups.peer(args, op, group)) is None:
                return None
            return message._replace(
                peer=peer, channel=group.name, is_blocking=size > _NCCL_BUFFER_BYTES
            )
        if op != "all_to_all":
            return message
        if "..." in str(args.get("In split size")):
            self._notes[
                "The profiler lists at most 30 of an all-to-all's splits. In larger groups, each "
                "rank's bytes are spread evenly over the group."
            ] = None
        return message._replace(splits=splits_in(args, size, self._groups.size(group)))

    def _message_from_operator(
        self, node: int, kernel: ProfilerEvent, operator: ProfilerEvent
    ) -> TracedMessage | None:
        """Sizes a call that bypasses torch.distributed from the shapes of its operator's inputs."""
        args = args_of(operator)
        classified = _classified(kernel)
        message = TracedMessage(
            node, "all_reduce", 0.0, kernel.location, end=float(self._ends[node])
        )
        if operator.name == "FusedDispatch":
            self._dispatch_args = args
        if operator.name.startswith("Fused"):
            return self._token_exchange(message, kernel)
        group = self._groups.only_group()
        sizes = tensor_bytes(args)
        if group is None or not sizes or classified.action not in ("", "all_reduce"):
            return None
        if classified.library != NCCL:
            self._notes[f"The all-reduces of {operator.name} are timed as NCCL's."] = None
        return message._replace(size=float(sizes[0]), group=group)

    def _token_exchange(
        self, message: TracedMessage, kernel: ProfilerEvent
    ) -> TracedMessage | None:
        """Sizes a kernel of DeepEP V1's normal mode from the latest FusedDispatch.

        A layer's combine and both its backward passes move as many tokens as its dispatch. The
        first two inputs of Megatron's FusedDispatch are the tokens and the experts of each token.
        """
        library, action = _classified(kernel)
        for_throughput = "internode_ll" not in kernel.name and "elastic" not in kernel.name
        if library != DEEPEP or action not in (DISPATCH, COMBINE) or not for_throughput:
            return None
        group = self._groups.of_experts()
        sizes = tensor_bytes(self._dispatch_args)
        _, top_k = matrix_shape(self._dispatch_args, 1) or (0, 0)
        if group is None or not sizes or not top_k:
            return None
        self._notes[
            "DeepEP's sizes come from the shapes of FusedDispatch. The trace does not say where "
            "tokens went, so they are spread evenly over the experts."
        ] = None
        exchange = TokenExchange(DISPATCH if action == DISPATCH else COMBINE, top_k)
        size = float(sizes[0] * top_k)
        return message._replace(op="all_to_all", size=size, group=group, exchange=exchange)


def _classified(kernel: ProfilerEvent) -> CommunicationKernel:
    classified = communication_of(kernel.name)
    assert classified is not None
    return classified
