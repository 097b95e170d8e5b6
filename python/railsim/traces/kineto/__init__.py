"""Reads the traces of PyTorch's profiler, Kineto, which writes Chrome's JSON for each rank."""

import numpy as np

from railsim.formats.traces.kineto import MICROSECOND, ProfilerTrace
from railsim.formats.traces.rank import GAP, HOST, RankTrace, unsized_tag
from railsim.formats.traces.sources import TraceFile
from railsim.traces.kineto.calls import KernelMessages
from railsim.traces.kineto.timeline import timeline_of


def read_kineto(source: TraceFile) -> RankTrace | None:
    """Reads one rank's file. Returns None for other JSON, which may lie in the same folder."""
    if (events := ProfilerTrace.parse(source.content)) is None:
        return None
    rank = source.rank_in_name if events.job.rank is None else events.job.rank
    timeline = timeline_of(events)
    seconds = timeline.durations * MICROSECOND
    ends = timeline.ends * MICROSECOND
    communication = KernelMessages(events, rank or 0, ends)
    for earlier, last in communication.last_kernel_of.items():
        seconds[last] += seconds[earlier]
        seconds[earlier] = 0.0
    tags = [*(f"stream {name}" for name in events.streams), HOST, GAP]
    tags += dict.fromkeys(map(unsized_tag, communication.unsized.values()))
    # The GPU's activities are the first nodes, and a stream's number is also that of its tag.
    tag_of_other_nodes = np.where(timeline.is_gap, tags.index(GAP), tags.index(HOST))
    tag = np.append(events.gpu.stream, tag_of_other_nodes)
    for node, kind in communication.unsized.items():
        tag[node] = tags.index(unsized_tag(kind))
    return RankTrace(
        file=source.path.name,
        rank=rank,
        seconds=seconds,
        tag=tag,
        tags=tags,
        waits=timeline.waits,
        messages=communication.messages,
        notes=[*events.notes, *communication.notes, *timeline.notes],
        world_size=events.job.world_size,
        steps=max(len(events.step_starts), 1),
        total_time=float(ends.max()),
        gpu=events.gpu_name,
    )
