"""Reads the traces of PyTorch's profiler, Kineto: Chrome's JSON, in a file for each rank."""

import re

import numpy as np

from railsim.formats.traces.kineto import MICROSECOND, Events
from railsim.formats.traces.rank import AS_RECORDED, GAP, HOST, RankTrace
from railsim.formats.traces.sources import Source
from railsim.traces.kineto.calls import Calls
from railsim.traces.kineto.timeline import timeline_of


def read_kineto(source: Source) -> RankTrace | None:
    """None for JSON that is no trace, as may lie in the same folder."""
    if (events := Events.parsed(source.content)) is None:
        return None
    named = re.search(r"(?:rank|worker)[-_]?(\d{1,7})", source.path.name, re.IGNORECASE)
    rank = events.job.rank if events.job.rank is not None or not named else int(named[1])
    gpu, calls, timeline = events.gpu, Calls(events, rank or 0), timeline_of(events)
    tags = [HOST, GAP, AS_RECORDED, *(f"stream {name}" for name in events.streams)]
    of_kernels = np.where(
        gpu.is_nccl, tags.index(AS_RECORDED), len(tags) - len(events.streams) + gpu.stream
    )
    return RankTrace(
        file=source.path.name,
        rank=rank,
        seconds=timeline.durations * MICROSECOND,
        tag=np.append(of_kernels, np.where(timeline.is_gap, tags.index(GAP), tags.index(HOST))),
        tags=tags,
        waits=timeline.waits,
        messages=calls.messages(),
        notes=[*events.notes, *calls.notes, *timeline.notes],
        world=events.job.world_size,
        steps=max(len(events.step_starts), 1),
        span=events.span * MICROSECOND,
    )
