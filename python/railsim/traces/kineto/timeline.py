"""A rank's recorded timeline as a graph, which gives the same times when it is played.

Its nodes are the GPU's activities, the stretches of the host between the moments at which it
launches or waits, and the gaps that neither explains. Where the host was blocked by the GPU, its
stretch becomes a wait, so that it shrinks and grows with the network. All threads of the host share
one line, as Python's lock and autograd's hand-overs make them take turns.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from railsim._base.columns import Bools, Floats, Ints
from railsim._base.units import format_time
from railsim.formats.traces.kineto import MICROSECOND, Activities, Events
from railsim.traces.kineto.backlog import TimedGraph, without_backlog
from railsim.traces.kineto.streams import NONE, latest, waits_between_streams
from railsim.traces.order import in_turn

# CUDA queues about a thousand launches. With this many pending, a slow launch waited for room.
_FULL_QUEUE = 256
# In microseconds: a launch that is slow, a silence of the host that is long, and the least call.
_SLOW_LAUNCH, _LONG_SILENCE, _INSTANT = 50.0, 200.0, 0.001
# The share of such a silence that may follow the GPU's last kernel, if the host was waiting for it.
_PROMPT = 0.1


class Timeline(NamedTuple):
    durations: Floats
    """Of the activities, and then of the other nodes."""
    is_gap: Bools
    """For each of the other nodes."""
    waits: Ints
    ends: Floats
    """When each node ends. The latest of these is the recorded time of the steps."""
    notes: list[str]


class _Blocked(NamedTuple):
    """Calls of the host that return only once an activity has ended."""

    start: Floats
    end: Floats
    awaited: Ints


def timeline_of(events: Events) -> Timeline:
    gpu, count = events.gpu, len(events.gpu.start)
    in_stream = in_turn(np.arange(count), gpu.stream)
    between = waits_between_streams(events, in_stream)
    # A kernel may begin just before the one ahead of it has ended.
    ends = gpu.end.copy()
    behind, ahead = in_stream[:, ~gpu.is_backlog[in_stream[0]]]
    ends[ahead] = np.minimum(ends[ahead], gpu.start[behind])
    moments, returns = _host(events)
    host, launched = count + np.arange(len(moments)), np.flatnonzero(gpu.is_launched)
    begins = np.append(0.0, moments[:-1])
    begins[returns[0]] = moments[returns[0]]
    first_in_stream = np.setdiff1d(np.arange(count), in_stream[0])
    waits: list[ArrayLike] = [
        in_stream,
        between,
        [launched, host[np.searchsorted(moments, gpu.issued[launched])]],
        [first_in_stream, np.full_like(first_in_stream, host[0])],
        [host[1:], host[:-1]],
        [host[returns[0]], returns[1]],
    ]
    graph = _with_gaps(np.append(gpu.start, begins), np.append(ends, moments), np.hstack(waits))
    gaps = np.arange(host[-1] + 1, len(graph.end))
    if gpu.is_backlog.any():
        graph = without_backlog(graph, gpu, host)
    is_gap = np.isin(np.arange(count, len(graph.end)), gaps)
    notes = _notes(events, graph.end.max())
    return Timeline(graph.end - graph.start, is_gap, graph.waits, graph.end, notes)


def _host(events: Events) -> tuple[Floats, Ints]:
    """The host's moments, and the waits by which some of them follow an activity."""
    gpu = events.gpu
    if not gpu.is_launched.any():
        last = max(events.closing, gpu.end.max())
        return np.array([0.0, last + _INSTANT]), np.array([[1], [gpu.end.argmax()]])
    calls = [*_syncs(events), _copies(gpu), _full_queues(gpu)]
    start, end, awaited = (np.hstack(column) for column in zip(*calls, strict=True))
    end = np.maximum(end, start + _INSTANT)
    is_real = (awaited != NONE) & (gpu.end[awaited] <= end) & (gpu.issued[awaited] <= start)
    is_real &= gpu.start[awaited] < end
    start, end, awaited = start[is_real], end[is_real], awaited[is_real]
    steps = np.append(events.step_starts, [0.0, events.closing])
    moments = np.unique(np.hstack([steps, gpu.issued[gpu.is_launched], start, end]))
    returns = np.array([np.searchsorted(moments, end), awaited])
    # A trace that has the host's waits needs none guessed from its silences.
    return moments, returns if _has_syncs(events) else np.hstack([returns, _silences(gpu, moments)])


def _has_syncs(events: Events) -> bool:
    return any(len(calls.start) for calls in events.syncs.values())


def _syncs(events: Events) -> list[_Blocked]:
    """Each waits for what ended last during it, and for what its stream or device was given."""
    gpu = events.gpu
    found = [_ended_during(gpu, calls.start, calls.end) for calls in events.syncs.values()]
    start, end, _ = events.syncs["Device"]
    for stream in np.unique(gpu.stream) if len(start) else ():
        found.append(_Blocked(start, end, latest(gpu.issued, gpu.stream == stream, start)))
    start, end, threads = events.syncs["Stream"]
    for thread in np.unique(threads):
        own = threads == thread
        last = latest(gpu.issued, gpu.thread == thread, start[own])
        found.append(_Blocked(start[own], end[own], last))
    return found


def _copies(gpu: Activities) -> _Blocked:
    """A copy from or to pageable memory holds its call until it is done."""
    held = np.flatnonzero(gpu.is_copy & gpu.is_launched & (gpu.end <= gpu.returned))
    return _Blocked(gpu.issued[held], gpu.returned[held], held)


def _full_queues(gpu: Activities) -> _Blocked:
    slow = np.flatnonzero(gpu.returned - gpu.issued > _SLOW_LAUNCH)
    slow = slow[_pending(gpu, gpu.issued[slow]) >= _FULL_QUEUE]
    return _ended_during(gpu, gpu.issued[slow], gpu.returned[slow])


def _silences(gpu: Activities, moments: Floats) -> Ints:
    """A host that is long silent, and resumes just as the GPU runs dry, was waiting for it."""
    before, after, last = _ended_during(gpu, moments[:-1], moments[1:])
    waited = gpu.end[last] - before
    is_wait = (last != NONE) & (waited > _LONG_SILENCE) & (after - gpu.end[last] < _PROMPT * waited)
    is_wait &= (_pending(gpu, after) <= 0) & (gpu.start[last] < after)
    return np.array([np.flatnonzero(is_wait) + 1, last[is_wait]])


def _ended_during(gpu: Activities, start: Floats, end: Floats) -> _Blocked:
    last = latest(gpu.end, np.ones(len(gpu.end), np.bool_), end)
    return _Blocked(start, end, np.where(gpu.end[last] > start, last, NONE))


def _pending(gpu: Activities, moments: Floats) -> Ints:
    """How many activities had been issued before each moment, and had not ended by it."""
    issued = np.searchsorted(np.sort(gpu.issued), moments)
    pending: Ints = issued - np.searchsorted(np.sort(gpu.end), moments, side="right")
    return pending


def _with_gaps(start: Floats, end: Floats, waits: Ints) -> TimedGraph:
    """The same graph, and a gap for each node that began after all that it waits for had ended.

    The gap follows only the last of those. So the latency of a launch no longer counts once a
    slower network has put the GPU behind the host.
    """
    later, earlier = waits = waits[:, np.lexsort((end[waits[1]], waits[0]))]
    is_last = np.diff(later, append=NONE) != 0
    late = np.flatnonzero(is_last & (start[later] > end[earlier]))
    gaps = len(start) + np.arange(len(late))
    start, end = np.append(start, end[earlier[late]]), np.append(end, start[later[late]])
    into_gaps = np.array([gaps, earlier[late]])
    waits[1, late] = gaps
    return TimedGraph(start, end, np.hstack([waits, into_gaps]))


def _notes(events: Events, span: float) -> list[str]:
    gpu, notes = events.gpu, []
    if gpu.is_backlog.any():
        notes.append(
            f"For {format_time(gpu.backlog_end * MICROSECOND)} the GPU ran kernels "
            "that were launched before the first step. They and the delay that they caused are "
            "left out."
        )
    if len(events.step_starts) and span > 1.01 * events.closing:
        notes.append("The GPU ends well after the last ProfilerStep, and that time counts.")
    if gpu.communicates.any() and not events.stream_waits:
        notes.append(
            "Which kernels wait for a collective is inferred from their times. To record it, give "
            "the profiler experimental_config=_ExperimentalConfig(enable_cuda_sync_events=True)."
        )
    if not gpu.is_launched.any():
        notes.append("The trace has no launches, so the GPU's gaps stay as they were recorded.")
    elif not _has_syncs(events):
        notes.append(
            "The trace has no call in which the host waits for the GPU. Unless the host resumes "
            "just as the GPU runs dry, such a wait counts as work, which no network shortens."
        )
    return notes
