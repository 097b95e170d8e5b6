"""Reads the traces of PyTorch's profiler, Kineto: Chrome's JSON, in a file for each rank."""

import numpy as np

from railsim.formats.traces.kineto import MICROSECOND, Events
from railsim.formats.traces.rank import GAP, HOST, RankTrace, unsized_tag
from railsim.formats.traces.sources import Source
from railsim.traces.kineto.calls import Calls
from railsim.traces.kineto.timeline import timeline_of


def read_kineto(source: Source) -> RankTrace | None:
    """None for JSON that is no trace, as may lie in the same folder."""
    if (events := Events.parsed(source.content)) is None:
        return None
    rank = source.named_rank if events.job.rank is None else events.job.rank
    timeline = timeline_of(events)
    seconds, ends = timeline.durations * MICROSECOND, timeline.ends * MICROSECOND
    calls = Calls(events, rank or 0, ends)
    for earlier, last in calls.joined.items():
        seconds[last], seconds[earlier] = seconds[last] + seconds[earlier], 0.0
    tags = [*(f"stream {name}" for name in events.streams), HOST, GAP]
    tags += dict.fromkeys(map(unsized_tag, calls.unsized.values()))
    tag = np.append(events.gpu.stream, np.where(timeline.is_gap, tags.index(GAP), tags.index(HOST)))
    for node, kind in calls.unsized.items():
        tag[node] = tags.index(unsized_tag(kind))
    return RankTrace(
        file=source.path.name,
        rank=rank,
        seconds=seconds,
        tag=tag,
        tags=tags,
        waits=timeline.waits,
        messages=calls.messages,
        notes=[*events.notes, *calls.notes, *timeline.notes],
        world=events.job.world_size,
        steps=max(len(events.step_starts), 1),
        span=float(ends.max()),
        gpu=events.gpu_name,
    )
