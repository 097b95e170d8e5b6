"""Finds the host's calls that each communication kernel was launched for.

A call of torch.distributed appears as nested events on one thread:

    c10d::send > record_param_comms > nccl:send 0->1 > cudaLaunchKernel

The calls in a batch, such as those of `batch_isend_irecv`, have no launch inside them. From PyTorch
2.3 they have no `nccl:` event either. A single kernel is launched for the whole batch after its
last call, and that kernel has no args.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from railsim.formats.traces.kernel_names import NCCL, CommunicationKernel, communication_of
from railsim.formats.traces.kineto import ProfilerEvent, ProfilerTrace
from railsim.formats.traces.rank import RECV
from railsim.schedules.goals import SEND
from railsim.traces.kineto.event_args import EventArgs, args_of, operation_in

_END_OF_A_BATCH = "nccl:coalesced"


class KernelsOfCalls(NamedTuple):
    """Some calls, and the kernels that did their work. Usually that is one call and one kernel."""

    nodes: list[int]
    """The kernels' indices among the GPU's activities."""
    calls: list[EventArgs]
    """The args of each call of torch.distributed. It is empty if a library was called directly."""
    operator: ProfilerEvent | None
    """The operator around the launch, if it communicates without torch.distributed."""


class _DistributedCall(NamedTuple):
    event: ProfilerEvent
    args: EventArgs


class _EnclosingEvents:
    """Finds which of some events encloses another event. They must be sorted by start time."""

    def __init__(self, events: Iterable[ProfilerEvent]) -> None:
        self._by_thread: dict[object, list[ProfilerEvent]] = defaultdict(list)
        for event in events:
            self._by_thread[event.tid].append(event)

    def around(self, inner: ProfilerEvent) -> ProfilerEvent | None:
        """Returns the last event to start before `inner` on its thread, if it is still open."""
        events = self._by_thread.get(inner.tid, [])
        n_started = bisect_right(events, inner.ts, key=lambda event: event.ts)
        if not n_started:
            return None
        latest = events[n_started - 1]
        time_left = latest.ts + latest.dur - inner.ts
        return latest if time_left > 0 or time_left == inner.dur == 0 else None


def launches_in(events: ProfilerTrace) -> list[KernelsOfCalls]:
    """Pairs the communication kernels with their calls, in the order in which they were issued."""
    kernels = events.communication_kernels
    calls = {id(call.event): call for call in _distributed_calls(events.distributed_calls)}
    call_events = _EnclosingEvents(call.event for call in calls.values())
    operators = _EnclosingEvents(events.operators)
    call_around = {
        node: call_events.around(launched.launch) if launched.launch else None
        for node, launched in kernels.items()
    }
    calls_with_launch = {id(event) for event in call_around.values()}
    # A call with no launch inside it belongs to a batch, or the trace lacks its launch.
    unmatched = [call for key, call in calls.items() if key not in calls_with_launch]
    n_consumed = 0
    by_cause: dict[tuple[int, int], KernelsOfCalls] = {}
    for node in sorted(kernels, key=events.gpu.issued.__getitem__):
        kernel, launch, _ = kernels[node]
        call = call_around[node]
        operator = operators.around(launch) if launch else None
        call_args = [calls[id(call)].args] if call else []
        # The calls of a CUDA graph were made when it was captured, so the trace lacks them.
        is_in_graph = launch is not None and "Graph" in launch.name
        if communication_of(kernel.name) == CommunicationKernel(NCCL) and not is_in_graph:
            issued = (launch or kernel).ts
            n_before = bisect_right(unmatched, issued, key=lambda call: call.event.ts)
            end = max(n_consumed, n_before)
            if launch is None:
                # Calls and kernels come in the same order, so the kernel takes only the next call.
                end = min(end, n_consumed + 1)
            if not call_args:
                call_args = _calls_of_batch([call.args for call in unmatched[n_consumed:end]])
            n_consumed = end
        cause = kernel if is_in_graph else call or operator or kernel
        key = (id(cause), int(events.gpu.stream[node]))
        by_cause.setdefault(key, KernelsOfCalls([], call_args, operator)).nodes.append(node)
    return [*by_cause.values()]


def operation_of(args: EventArgs) -> str | None:
    """Returns the operation that a call's args name, if they name any."""
    return operation_in(args.get("Collective name")) or operation_in(args.get("call"))


def _distributed_calls(events: list[ProfilerEvent]) -> list[_DistributedCall]:
    """Lists each call once, with the args of all its nested events.

    A call is represented by its `record_param_comms` event if that names the collective, and
    otherwise by its `nccl:` event.
    """
    records = _EnclosingEvents(
        event for event in events if event.name.startswith("record_param_comms")
    )
    outer = _EnclosingEvents(event for event in events if event.name.startswith("c10d::"))
    found: dict[int, _DistributedCall] = {}
    for event in events:
        if event.name.startswith(("c10d::", _END_OF_A_BATCH)):
            continue
        args = args_of(event)
        if (operator := outer.around(event)) and operator.name.endswith("_base_"):
            args["buffers"] = args_of(operator).get("Input Dims")
        if not event.name.startswith("nccl:"):
            # A record with no operation is for a wait, the creation of a group, or a whole batch.
            if operation_in(args.get("Collective name")):
                found[id(event)] = _DistributedCall(event, args | {"Input Dims": None})
        elif (record := records.around(event)) and id(record) in found:
            found[id(record)].args.update(args, call=event.name)
        else:
            found[id(event)] = _DistributedCall(event, args | {"call": event.name})
    return [*found.values()]


def _calls_of_batch(pending: list[EventArgs]) -> list[EventArgs]:
    """Picks the calls that a kernel is for, among the calls made since the kernel before it.

    All the calls of a batch are on one group. A call on another group had no kernel, as happens
    when a group has only one rank.
    """
    if not pending:
        return []
    if (group := pending[-1].get("Process Group Name")) is not None:
        return [args for args in pending if args.get("Process Group Name") == group]
    return [args for args in pending if operation_of(args) in (SEND, RECV)] or pending[-1:]
