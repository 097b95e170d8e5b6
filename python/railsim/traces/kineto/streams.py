"""Works out which kernels wait for kernels of other streams.

Few traces say so, and yet it decides what a slower collective would hold up. Each rule here
proposes waits, as a row of activities above a row of those awaited. Only those stand that the
recorded times allow.
"""

import numpy as np

from railsim._base.columns import Bools, Floats, Ints, ints
from railsim.formats.traces.kineto import Activities, Events
from railsim.traces.order import in_turn

NONE = -1
# In microseconds: how soon a kernel that nothing else holds up follows its launch, or the kernel
# before it, and how far the recorded times of two streams may disagree.
_AFTER_LAUNCH, _AFTER_KERNEL, _ROUNDING = 20.0, 5.0, 2.0


def waits_between_streams(events: Events, in_stream: Ints) -> Ints:
    gpu = events.gpu
    proposed = [_stalls(gpu, in_stream), _next_steps(gpu, events.step_starts)]
    proposed += [_recorded(events)] if events.stream_waits else _by_the_hosts_calls(events)
    waits = np.hstack(proposed)
    later, earlier = waits = waits[:, (waits[1] != NONE) & (waits[0] > waits[1])]
    is_allowed = gpu.end[earlier] <= gpu.start[later] + _ROUNDING
    return waits[:, is_allowed & (gpu.stream[later] != gpu.stream[earlier])]


def latest(times: Floats, among: Bools, moments: Floats) -> Ints:
    """For each moment, the activity `among` some whose time is the last not after it."""
    chosen = np.flatnonzero(among)
    chosen = chosen[np.argsort(times[chosen], kind="stable")]
    return np.append(NONE, chosen)[np.searchsorted(times[chosen], moments, side="right")]


def earliest(times: Floats, among: Bools, moments: Floats) -> Ints:
    """For each moment, the activity `among` some whose time is the first not before it."""
    chosen = np.flatnonzero(among)
    chosen = chosen[np.argsort(times[chosen], kind="stable")]
    return np.append(chosen, NONE)[np.searchsorted(times[chosen], moments)]


def _stalls(gpu: Activities, in_stream: Ints) -> Ints:
    """A kernel that started late waited for what ended last meanwhile, and for any collective."""
    ready = np.where(gpu.is_launched, gpu.issued + _AFTER_LAUNCH, -np.inf)
    ready[in_stream[0]] = np.maximum(ready[in_stream[0]], gpu.end[in_stream[1]] + _AFTER_KERNEL)
    late = np.flatnonzero(gpu.start > ready)
    ended = [
        latest(gpu.end, among, gpu.start[late] + slack)
        for among in (gpu.communicates, ~gpu.communicates)
        for slack in (0.0, _ROUNDING)
    ]
    later, earlier = waits = np.array([np.tile(late, len(ended)), np.hstack(ended)])
    # A stream can wait only for what has been issued.
    is_cause = (gpu.end[earlier] > ready[later]) & (gpu.issued[earlier] <= gpu.issued[later])
    return waits[:, is_cause]


def _next_steps(gpu: Activities, step_starts: Floats) -> Ints:
    """A step's compute waits for the collectives of the step before."""
    first = earliest(gpu.issued, ~gpu.communicates, step_starts)
    waits = [np.empty((2, 0), np.int64)]
    for stream in np.unique(gpu.stream[gpu.communicates]):
        own = gpu.communicates & (gpu.stream == stream)
        waits.append(np.array([first, latest(gpu.issued, own, step_starts)]))
    return np.hstack(waits)


def _recorded(events: Events) -> Ints:
    """The waits that the profiler's CUDA sync events state."""
    gpu, (streams, at, others, until) = events.gpu, np.array(events.stream_waits).T
    waits = np.empty((2, len(at)), np.int64)
    for stream in np.unique([streams, others]):
        own = gpu.stream == stream
        waits[0, streams == stream] = earliest(gpu.issued, own, at[streams == stream])
        waits[1, others == stream] = latest(gpu.issued, own, until[others == stream])
    return waits


def _by_the_hosts_calls(events: Events) -> list[Ints]:
    """What PyTorch's use of streams makes likely.

    A collective waits for the compute that its thread issued last. A kernel that follows a call
    of cudaStreamWaitEvent waits for what its thread issued just before, and if that is compute,
    for the latest collective too.
    """
    gpu, calls = events.gpu, events.wait_calls
    by_issue = np.argsort(gpu.issued, kind="stable")
    later, earlier = pairs = in_turn(by_issue, gpu.thread[by_issue])
    has_waited = np.zeros(len(later), np.bool_)
    waits = []
    for thread in np.unique(gpu.thread):
        own, moments = gpu.thread == thread, calls.start[calls.thread == thread]
        before, until = np.searchsorted(moments, gpu.issued[pairs[::-1, own[later]]])
        has_waited[own[later]] = until > before
        fed = np.flatnonzero(own & gpu.communicates)
        waits.append(np.array([fed, latest(gpu.issued, own & ~gpu.communicates, gpu.issued[fed])]))
    # Without those calls, only a collective that nothing ran beside is seen to be awaited.
    follows = (
        has_waited if len(calls.start) else gpu.communicates[earlier] & ~gpu.communicates[later]
    )
    free = later[has_waited & ~gpu.communicates[later] & ~gpu.communicates[earlier]]
    newest = latest(gpu.issued, gpu.communicates, gpu.issued[free])
    ended = latest(gpu.end, gpu.communicates, gpu.start[free] + _ROUNDING)
    awaited = np.where(gpu.end[newest] <= gpu.start[free] + _ROUNDING, newest, ended)
    return [*waits, pairs[:, follows], ints([free, awaited])]
