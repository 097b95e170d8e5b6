"""Turns a rank's recorded timeline into a graph that gives the same times when it is played.

The graph has three kinds of node, numbered in this order:

1. The GPU's activities.
2. The host's work. Its time is cut at each "moment" at which it launches or waits, and each node is
   the stretch that ends at one moment.
3. Gaps, which hold the recorded delays that nothing else explains.

A stretch in which the host was blocked by the GPU becomes a wait, so that it shrinks and grows with
the network. All the host's threads share one sequence of nodes, because Python's global lock and
autograd's hand-overs make them take turns.
"""

from typing import NamedTuple

import numpy as np

from railsim._base.columns import Bools, Floats, Ints, ints
from railsim._base.units import format_time
from railsim.formats.traces.kineto import MICROSECOND, GpuActivities, ProfilerTrace
from railsim.formats.traces.rank import NodeWaits
from railsim.traces.kineto.backlog import TimedGraph, without_backlog
from railsim.traces.kineto.streams import NO_ACTIVITY, last_until, waits_between_streams
from railsim.traces.order import queue_waits

# CUDA queues about a thousand launches. A slow launch with at least this many activities pending is
# taken to have waited for room in the queue.
_FULL_QUEUE = 256
# These three are in microseconds. A silence is a stretch in which the host neither launches nor
# waits for the GPU.
_SLOW_LAUNCH = 50.0
_LONG_SILENCE = 200.0
_SHORTEST_CALL = 0.001
# A silent host was waiting for the GPU only if it resumes soon after the GPU's last kernel: within
# this share of the time that it had been silent by then.
_MAX_RESUME_DELAY = 0.1


class RankTimeline(NamedTuple):
    """The graph of one rank. Times are in microseconds."""

    durations: Floats
    is_gap: Bools
    """For each node after the GPU's activities, whether it is a gap and not the host's work."""
    waits: NodeWaits
    ends: Floats
    """When each node ends. The latest end is the recorded time of all the steps."""
    notes: list[str]


class _BlockingCalls(NamedTuple):
    """Calls of the host, each of which returns only once the activity `awaited` has ended."""

    start: Floats
    end: Floats
    awaited: Ints


def timeline_of(events: ProfilerTrace) -> RankTimeline:
    """Builds the graph of a rank's activities, host work and gaps."""
    gpu = events.gpu
    n_activities = len(gpu.start)
    in_stream = queue_waits(np.arange(n_activities), gpu.stream)
    between_streams = waits_between_streams(events, in_stream)
    # A kernel may begin just before the kernel ahead of it ends. The overlap is cut off.
    ends = gpu.end.copy()
    behind, ahead = in_stream.select(~gpu.is_backlog[in_stream.waiting])
    ends[ahead] = np.minimum(ends[ahead], gpu.start[behind])

    moments, (blocked, blocking_activities) = _host_moments(events)
    host_nodes = n_activities + np.arange(len(moments))
    host_starts = np.append(0.0, moments[:-1])
    # A stretch in which the host was blocked takes no time, and waits for an activity instead.
    host_starts[blocked] = moments[blocked]

    launched = np.flatnonzero(gpu.has_launch)
    first_in_stream = np.setdiff1d(np.arange(n_activities), in_stream.waiting)
    waits = NodeWaits.joined(
        [
            in_stream,
            between_streams,
            NodeWaits(launched, host_nodes[np.searchsorted(moments, gpu.issued[launched])]),
            NodeWaits(first_in_stream, np.full_like(first_in_stream, host_nodes[0])),
            NodeWaits(host_nodes[1:], host_nodes[:-1]),
            NodeWaits(host_nodes[blocked], blocking_activities),
        ]
    )
    graph = _with_gaps(np.append(gpu.start, host_starts), np.append(ends, moments), waits)
    gaps = np.arange(host_nodes[-1] + 1, len(graph.end))
    if gpu.is_backlog.any():
        graph = without_backlog(graph, gpu, host_nodes)
    is_gap = np.isin(np.arange(n_activities, len(graph.end)), gaps)
    notes = _timeline_notes(events, graph.end.max())
    return RankTimeline(graph.end - graph.start, is_gap, graph.waits, graph.end, notes)


def _host_moments(events: ProfilerTrace) -> tuple[Floats, NodeWaits]:
    """Returns the host's moments, and the waits of some of those moments for activities."""
    gpu = events.gpu
    if not gpu.has_launch.any():
        # The trace has nothing on the host, so the host just waits for the last activity.
        last = max(events.host_end, gpu.end.max())
        return np.array([0.0, last + _SHORTEST_CALL]), NodeWaits(
            ints([1]), ints([gpu.end.argmax()])
        )
    calls = [*_sync_calls(events), _blocking_copies(gpu), _launches_into_full_queues(gpu)]
    start, end, awaited = (np.hstack(column) for column in zip(*calls, strict=True))
    end = np.maximum(end, start + _SHORTEST_CALL)
    fits_the_times = (
        (awaited != NO_ACTIVITY)
        & (gpu.issued[awaited] <= start)
        & (gpu.start[awaited] < end)
        & (gpu.end[awaited] <= end)
    )
    start, end, awaited = (column[fits_the_times] for column in (start, end, awaited))
    step_edges = np.append(events.step_starts, [0.0, events.host_end])
    moments = np.unique(np.hstack([step_edges, gpu.issued[gpu.has_launch], start, end]))
    waits = NodeWaits(np.searchsorted(moments, end), awaited)
    if not _has_syncs(events):
        waits = NodeWaits.joined([waits, _waits_in_silences(gpu, moments)])
    return moments, waits


def _has_syncs(events: ProfilerTrace) -> bool:
    return any(len(calls.start) for calls in events.syncs.values())


def _sync_calls(events: ProfilerTrace) -> list[_BlockingCalls]:
    """Finds what each synchronizing call waits for.

    Every such call waits for the last activity to end during it. A call for the device also waits
    for the last activity issued to each stream, and a call for a stream waits for the last activity
    that its thread issued.
    """
    gpu = events.gpu
    found = [_ended_during(gpu, calls.start, calls.end) for calls in events.syncs.values()]
    calls = events.syncs["Device"]
    if len(calls.start):
        for stream in np.unique(gpu.stream):
            last = last_until(gpu.issued, gpu.stream == stream, calls.start)
            found.append(_BlockingCalls(calls.start, calls.end, last))
    calls = events.syncs["Stream"]
    for thread in np.unique(calls.thread):
        on_thread = calls.thread == thread
        last = last_until(gpu.issued, gpu.thread == thread, calls.start[on_thread])
        found.append(_BlockingCalls(calls.start[on_thread], calls.end[on_thread], last))
    return found


def _blocking_copies(gpu: GpuActivities) -> _BlockingCalls:
    """Finds the calls that returned only after their copy ended, as with pageable memory."""
    blocking = np.flatnonzero(gpu.is_copy & gpu.has_launch & (gpu.end <= gpu.returned))
    return _BlockingCalls(gpu.issued[blocking], gpu.returned[blocking], blocking)


def _launches_into_full_queues(gpu: GpuActivities) -> _BlockingCalls:
    """Finds the launches that had to wait for room in CUDA's queue."""
    slow = np.flatnonzero(gpu.returned - gpu.issued > _SLOW_LAUNCH)
    slow = slow[_count_pending(gpu, gpu.issued[slow]) >= _FULL_QUEUE]
    return _ended_during(gpu, gpu.issued[slow], gpu.returned[slow])


def _waits_in_silences(gpu: GpuActivities, moments: Floats) -> NodeWaits:
    """Finds the long silences that end just as the GPU goes idle, and makes each of them a wait."""
    start, end, last = _ended_during(gpu, moments[:-1], moments[1:])
    waited = gpu.end[last] - start
    is_long = (last != NO_ACTIVITY) & (waited > _LONG_SILENCE)
    resumes_promptly = end - gpu.end[last] < _MAX_RESUME_DELAY * waited
    gpu_is_idle = (_count_pending(gpu, end) <= 0) & (gpu.start[last] < end)
    is_wait = is_long & resumes_promptly & gpu_is_idle
    return NodeWaits(np.flatnonzero(is_wait) + 1, last[is_wait])


def _ended_during(gpu: GpuActivities, start: Floats, end: Floats) -> _BlockingCalls:
    """Pairs each period of the host with the last activity that ended during it, if any."""
    last = last_until(gpu.end, np.ones(len(gpu.end), np.bool_), end)
    return _BlockingCalls(start, end, np.where(gpu.end[last] > start, last, NO_ACTIVITY))


def _count_pending(gpu: GpuActivities, moments: Floats) -> Ints:
    """Counts the activities that were issued before each moment and had not ended by then."""
    issued = np.searchsorted(np.sort(gpu.issued), moments)
    pending: Ints = issued - np.searchsorted(np.sort(gpu.end), moments, side="right")
    return pending


def _with_gaps(start: Floats, end: Floats, waits: NodeWaits) -> TimedGraph:
    """Inserts a gap before each node that started later than all that it waits for had ended.

    The gap follows only the awaited node that ended last. So the latency of a launch stops counting
    once a slower network has put the GPU behind the host.
    """
    waiting, awaited = waits.select(np.lexsort((end[waits.awaited], waits.waiting)))
    ends_last = np.diff(waiting, append=NO_ACTIVITY) != 0
    late = np.flatnonzero(ends_last & (start[waiting] > end[awaited]))
    gaps = len(start) + np.arange(len(late))
    gap_starts = end[awaited[late]]
    gap_ends = start[waiting[late]]
    waits_of_gaps = NodeWaits(gaps, awaited[late])
    awaited[late] = gaps
    all_waits = NodeWaits.joined([NodeWaits(waiting, awaited), waits_of_gaps])
    return TimedGraph(np.append(start, gap_starts), np.append(end, gap_ends), all_waits)


def _timeline_notes(events: ProfilerTrace, total_time: float) -> list[str]:
    gpu = events.gpu
    notes = []
    if gpu.is_backlog.any():
        notes.append(
            f"For {format_time(gpu.backlog_end * MICROSECOND)} the GPU ran kernels "
            "that were launched before the first step. They and the delay that they caused are "
            "left out."
        )
    if len(events.step_starts) and total_time > 1.01 * events.host_end:
        notes.append(
            "The GPU finishes well after the last ProfilerStep ends, and that time is included."
        )
    if gpu.communicates.any() and not events.stream_waits:
        notes.append(
            "The trace does not record which kernels wait for a collective, so that is inferred "
            "from their times. To record it, give the profiler "
            "experimental_config=_ExperimentalConfig(enable_cuda_sync_events=True)."
        )
    if not gpu.has_launch.any():
        notes.append("The trace has no launches, so the GPU's gaps stay as they were recorded.")
    elif not _has_syncs(events):
        notes.append(
            "The trace has no call in which the host waits for the GPU. Unless the host resumes "
            "just as the GPU goes idle, such a wait counts as work, which no network shortens."
        )
    return notes
