"""Finds the host's calls for which each communication kernel was launched.

One call of torch.distributed is a nest of events on one thread:

    c10d::send > record_param_comms > nccl:send 0->1 > cudaLaunchKernel

The calls of a batch, as of `batch_isend_irecv`, have no launch inside them, and from PyTorch 2.3 no
`nccl:` event either. One kernel is launched for them all after the last, and it has no args.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from railsim.formats.traces.kernel_names import NCCL, Communication, communication_of
from railsim.formats.traces.kineto import Event, Events
from railsim.formats.traces.rank import RECV
from railsim.schedules.goals import SEND
from railsim.traces.kineto.facts import Facts, facts_of, operation_in

_END_OF_A_BATCH = "nccl:coalesced"


class KernelsOfCalls(NamedTuple):
    """The kernels that did some calls' work. Most calls have one kernel to themselves."""

    nodes: list[int]
    """The kernels' places among the activities."""
    calls: list[Facts]
    """The calls of torch.distributed. There is none if a library was called directly."""
    operator: Event | None
    """The other operator around the launch that communicates, if there is one."""


class _HostCall(NamedTuple):
    event: Event
    facts: Facts


class _Nesting:
    """Events of one kind, in order of their starts, to find the one around another event."""

    def __init__(self, events: Iterable[Event]) -> None:
        self._by_thread: dict[object, list[Event]] = defaultdict(list)
        for event in events:
            self._by_thread[event.tid].append(event)

    def around(self, inner: Event) -> Event | None:
        """The latest to start on the same thread, if it has not yet returned."""
        events = self._by_thread.get(inner.tid, [])
        place = bisect_right(events, inner.ts, key=lambda event: event.ts)
        if not place:
            return None
        latest = events[place - 1]
        left = latest.ts + latest.dur - inner.ts
        return latest if left > 0 or left == inner.dur == 0 else None


def launches_in(events: Events) -> list[KernelsOfCalls]:
    """In the order in which the host issued them."""
    kernels = events.communication_kernels
    calls = {id(call.event): call for call in _host_calls(events.distributed_calls)}
    nesting, operators = _Nesting(one.event for one in calls.values()), _Nesting(events.operators)
    around = {node: one.launch and nesting.around(one.launch) for node, one in kernels.items()}
    taken = {id(event) for event in around.values()}
    spare = [call for key, call in calls.items() if key not in taken]
    found: dict[tuple[int, int], KernelsOfCalls] = {}
    used = 0
    for node in sorted(kernels, key=events.gpu.issued.__getitem__):
        (kernel, launch, _), call = kernels[node], around[node]
        operator = launch and operators.around(launch)
        own = [calls[id(call)].facts] if call else []
        # The calls of a CUDA graph were made when it was captured.
        is_replayed = launch is not None and "Graph" in launch.name
        if communication_of(kernel.name) == Communication(NCCL) and not is_replayed:
            issued = (launch or kernel).ts
            until = max(used, bisect_right(spare, issued, key=lambda one: one.event.ts))
            if launch is None:
                # Calls and kernels come in the same order.
                until = min(until, used + 1)
            own = own or _batch([one.facts for one in spare[used:until]])
            used = until
        cause = kernel if is_replayed else call or operator or kernel
        key = (id(cause), int(events.gpu.stream[node]))
        found.setdefault(key, KernelsOfCalls([], own, operator)).nodes.append(node)
    return [*found.values()]


def operation_of(facts: Facts) -> str | None:
    return operation_in(facts.get("Collective name")) or operation_in(facts.get("call"))


def _host_calls(events: list[Event]) -> list[_HostCall]:
    """Each call once: as its record if that names the collective, or else as its `nccl:` event."""
    records = _Nesting(event for event in events if event.name.startswith("record_param_comms"))
    outer = _Nesting(event for event in events if event.name.startswith("c10d::"))
    found: dict[int, _HostCall] = {}
    for event in events:
        if event.name.startswith(("c10d::", _END_OF_A_BATCH)):
            continue
        facts = facts_of(event)
        if (operator := outer.around(event)) and operator.name.endswith("_base_"):
            facts["buffers"] = facts_of(operator).get("Input Dims")
        if not event.name.startswith("nccl:"):
            # Others record a wait, the making of a group, or a batch as a whole.
            if operation_in(facts.get("Collective name")):
                found[id(event)] = _HostCall(event, facts | {"Input Dims": None})
        elif (record := records.around(event)) and id(record) in found:
            found[id(record)].facts.update(facts, call=event.name)
        else:
            found[id(event)] = _HostCall(event, facts | {"call": event.name})
    return [*found.values()]


def _batch(waiting: list[Facts]) -> list[Facts]:
    """Those of the calls since the last kernel that the next is for.

    A batch is on one group. Calls on other groups had no kernel, as when a group has one rank.
    """
    if not waiting:
        return []
    if (group := waiting[-1].get("Process Group Name")) is not None:
        return [facts for facts in waiting if facts.get("Process Group Name") == group]
    return [facts for facts in waiting if operation_of(facts) in (SEND, RECV)] or waiting[-1:]
