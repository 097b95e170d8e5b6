"""Works out which kernels wait for kernels on other streams.

These waits decide what a slower collective would delay, but few traces record them. So each rule
in this module proposes some waits, and those that the recorded times contradict are dropped.
"""

import numpy as np

from railsim._base.columns import Bools, Floats, Ints, floats, ints
from railsim.formats.traces.kineto import GpuActivities, ProfilerTrace
from railsim.formats.traces.rank import NodeWaits
from railsim.traces.order import queue_waits

NO_ACTIVITY = -1
# A kernel that nothing else delays starts within these microseconds of its launch, or of the end of
# the kernel before it on its stream.
_LAUNCH_LATENCY = 20.0
_KERNEL_TO_KERNEL_LATENCY = 5.0
# The recorded times of two streams may disagree by this many microseconds.
_CLOCK_ERROR = 2.0


def waits_between_streams(events: ProfilerTrace, in_stream: NodeWaits) -> NodeWaits:
    """Returns the waits of activities for other streams, given the waits within each stream."""
    gpu = events.gpu
    proposed = [
        _waits_of_late_kernels(gpu, in_stream),
        _waits_across_steps(gpu, events.step_starts),
    ]
    if events.stream_waits:
        proposed.append(_recorded_waits(events))
    else:
        proposed.append(_waits_from_host_calls(events))
    waits = NodeWaits.joined(proposed)
    waits = waits.select((waits.awaited != NO_ACTIVITY) & (waits.waiting > waits.awaited))
    fits_the_times = gpu.end[waits.awaited] <= gpu.start[waits.waiting] + _CLOCK_ERROR
    crosses_streams = gpu.stream[waits.waiting] != gpu.stream[waits.awaited]
    return waits.select(fits_the_times & crosses_streams)


def last_until(times: Floats, among: Bools, moments: Floats) -> Ints:
    """For each moment, finds the activity in the mask `among` with the last time not after it."""
    chosen = np.flatnonzero(among)
    chosen = chosen[np.argsort(times[chosen], kind="stable")]
    return np.append(NO_ACTIVITY, chosen)[np.searchsorted(times[chosen], moments, side="right")]


def first_from(times: Floats, among: Bools, moments: Floats) -> Ints:
    """For each moment, finds the activity in the mask `among` with the first time not before it."""
    chosen = np.flatnonzero(among)
    chosen = chosen[np.argsort(times[chosen], kind="stable")]
    return np.append(chosen, NO_ACTIVITY)[np.searchsorted(times[chosen], moments)]


def _waits_of_late_kernels(gpu: GpuActivities, in_stream: NodeWaits) -> NodeWaits:
    """Makes a kernel that started late wait for what ended during its delay.

    The candidates are the last collective and the last compute kernel to end before it started.
    """
    ready = np.where(gpu.has_launch, gpu.issued + _LAUNCH_LATENCY, -np.inf)
    stream_is_free = gpu.end[in_stream.awaited] + _KERNEL_TO_KERNEL_LATENCY
    ready[in_stream.waiting] = np.maximum(ready[in_stream.waiting], stream_is_free)
    late = np.flatnonzero(gpu.start > ready)
    waits = NodeWaits.joined(
        NodeWaits(late, last_until(gpu.end, among, gpu.start[late] + slack))
        for among in (gpu.communicates, ~gpu.communicates)
        for slack in (0.0, _CLOCK_ERROR)
    )
    ended_during_delay = gpu.end[waits.awaited] > ready[waits.waiting]
    # A stream can wait only for work that has already been issued.
    was_issued_first = gpu.issued[waits.awaited] <= gpu.issued[waits.waiting]
    return waits.select(ended_during_delay & was_issued_first)


def _waits_across_steps(gpu: GpuActivities, step_starts: Floats) -> NodeWaits:
    """Makes each step's first compute kernel wait for the collectives of the step before."""
    first_compute = first_from(gpu.issued, ~gpu.communicates, step_starts)
    waits = []
    for stream in np.unique(gpu.stream[gpu.communicates]):
        collectives = gpu.communicates & (gpu.stream == stream)
        waits.append(NodeWaits(first_compute, last_until(gpu.issued, collectives, step_starts)))
    return NodeWaits.joined(waits)


def _recorded_waits(events: ProfilerTrace) -> NodeWaits:
    """Returns the waits that the profiler's CUDA sync events state."""
    gpu = events.gpu
    streams = ints([wait.stream for wait in events.stream_waits])
    called_at = floats([wait.called_at for wait in events.stream_waits])
    awaited_streams = ints([wait.awaited_stream for wait in events.stream_waits])
    recorded_at = floats([wait.recorded_at for wait in events.stream_waits])
    waiting = np.empty_like(streams)
    awaited = np.empty_like(streams)
    for stream in np.unique([streams, awaited_streams]):
        on_stream = gpu.stream == stream
        is_waiting = streams == stream
        is_awaited = awaited_streams == stream
        waiting[is_waiting] = first_from(gpu.issued, on_stream, called_at[is_waiting])
        awaited[is_awaited] = last_until(gpu.issued, on_stream, recorded_at[is_awaited])
    return NodeWaits(waiting, awaited)


def _waits_from_host_calls(events: ProfilerTrace) -> NodeWaits:
    """Infers the waits that PyTorch's use of streams makes likely.

    A collective waits for the last compute kernel that its thread issued. A kernel that follows a
    call of `cudaStreamWaitEvent` waits for the activity that its thread issued just before. If both
    of those are compute, the kernel also waits for the latest collective.
    """
    gpu = events.gpu
    wait_calls = events.wait_calls
    by_issue = np.argsort(gpu.issued, kind="stable")
    consecutive = queue_waits(by_issue, gpu.thread[by_issue])
    later, earlier = consecutive
    has_wait_call_between = np.zeros(len(later), np.bool_)
    waits = []
    for thread in np.unique(gpu.thread):
        on_thread = gpu.thread == thread
        call_times = wait_calls.start[wait_calls.thread == thread]
        pairs = on_thread[later]
        calls_before_earlier = np.searchsorted(call_times, gpu.issued[earlier[pairs]])
        calls_before_later = np.searchsorted(call_times, gpu.issued[later[pairs]])
        has_wait_call_between[pairs] = calls_before_later > calls_before_earlier
        collectives = np.flatnonzero(on_thread & gpu.communicates)
        producers = last_until(gpu.issued, on_thread & ~gpu.communicates, gpu.issued[collectives])
        waits.append(NodeWaits(collectives, producers))
    if len(wait_calls.start):
        waits.append(consecutive.select(has_wait_call_between))
    else:
        # Without such calls, compute is made to wait for a collective issued just before it. The
        # caller drops that wait if the two overlapped.
        waits.append(consecutive.select(gpu.communicates[earlier] & ~gpu.communicates[later]))
    consumers = later[has_wait_call_between & ~gpu.communicates[later] & ~gpu.communicates[earlier]]
    deadline = gpu.start[consumers] + _CLOCK_ERROR
    last_issued = last_until(gpu.issued, gpu.communicates, gpu.issued[consumers])
    last_ended = last_until(gpu.end, gpu.communicates, deadline)
    awaited = np.where(gpu.end[last_issued] <= deadline, last_issued, last_ended)
    return NodeWaits.joined([*waits, NodeWaits(consumers, awaited)])
