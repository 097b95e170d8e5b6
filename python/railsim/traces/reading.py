"""`read_trace`: any trace as a workload."""

import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager

from railsim._base.checks import whole_number
from railsim._base.errors import InputError
from railsim._base.files import FilePath, as_path, errors_located_at
from railsim._base.progress import Progress
from railsim.formats.traces.rank import RECV, RankTrace
from railsim.formats.traces.simai import read_simai
from railsim.formats.traces.sources import CHAKRA, GROUPS, KINETO, sources
from railsim.hardware.catalogue import MAX_GPUS
from railsim.schedules.goals import SEND
from railsim.traces.layout import Layout
from railsim.traces.merge import merged
from railsim.traces.trace import Trace
from railsim.workloads.ops import refuse_too_many

_ENDINGS = re.compile(r"(\.(gz|tgz|tar|json|trace|pt|et|txt))+$", re.IGNORECASE)


@contextmanager
def _without_collection() -> Iterator[None]:
    """Python's collector would walk a trace's millions of small objects again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_collection()
@Progress("Reading")
def read_trace(path: FilePath, *, dp: int | None = None) -> Trace:
    """A PyTorch profiler trace, a Chakra execution trace or a SimAI workload, for `simulate`.

    `path` is a file, or a folder or a tar archive with a file for each rank. Files may be gzipped.
    Rank r runs on GPU r, and a rank with no file acts like the nearest one below it that has one.

    `dp` gives the job so many data-parallel replicas, each with the recorded work. It also says
    how many there were, where the trace does not.
    """
    # Their libraries take a while to load, and most programs read no trace.
    from railsim.traces.chakra.reader import ChakraFiles
    from railsim.traces.kineto import read_kineto

    where, dp = as_path(path), None if dp is None else whole_number("dp", dp, most=MAX_GPUS)
    name = _ENDINGS.sub("", where.resolve().name) or "trace"
    traces: list[RankTrace] = []
    chakra, nodes = ChakraFiles(), 0
    for source in sources(where):
        with errors_located_at(source.path):
            if source.kind in (CHAKRA, GROUPS):
                chakra.add(source)
            elif trace := read_kineto(source) if source.kind == KINETO else read_simai(source, dp):
                traces.append(trace)
                refuse_too_many(nodes := nodes + len(trace.seconds), "Use fewer ranks or steps.")
        del source  # The next file may be as large.
    with errors_located_at(where):
        if own := chakra.as_written(name, dp):
            return own
        return _joined(name, traces or chakra.traces(), dp)


def _joined(name: str, traces: list[RankTrace], dp: int | None) -> Trace:
    if not traces:
        raise InputError("no traceEvents. Use what torch.profiler's export_chrome_trace writes.")
    _settle_ranks(traces)
    traces.sort(key=lambda trace: trace.rank or 0)
    world, notes = _world(traces, dp)
    layout = Layout.of(traces, world, dp)
    if layout.dp != layout.width:
        notes.append(
            f"The {layout.width:,} replicas, whose ranks differ by {layout.stride:,}, become "
            f"{dp:,}. Each GPU keeps its work and each buffer its size, so the global batch "
            "changes with them."
        )
    if len(traces) < world and traces[0].span is not None:
        notes.append(
            f"The traces of {len(traces):,} of {world:,} ranks stand for all. Recorded collectives "
            "include waiting for the others, and simulated ones do not. Give a folder with the "
            "trace of each rank."
        )
    elif 1 < len(traces) < world:
        notes.append(f"{len(traces):,} of {world:,} ranks have a file, and stand for the rest.")
    return merged(name, traces, layout, notes)


def _settle_ranks(traces: list[RankTrace]) -> None:
    files: dict[int, str] = {}
    for trace in traces:
        if trace.rank is None:
            if len(traces) > 1:
                raise InputError(
                    f"{trace.file} does not say which rank it is. Read it alone, or put the rank "
                    "in its name, as in trace.3.et or rank3.json."
                )
            trace.rank = 0
        if trace.rank in files:
            raise InputError(
                f"{files[trace.rank]} and {trace.file} are both rank {trace.rank}. Keep one, or "
                "name the file to read."
            )
        files[trace.rank] = trace.file


def _world(traces: list[RankTrace], dp: int | None) -> tuple[int, list[str]]:
    """How many ranks the job had, and a note if that is only the least that it can have had."""
    named = max(rank for trace in traces for rank in _named_ranks(trace)) + 1
    stated = {trace.world: trace.file for trace in traces if trace.world}
    if len(stated) > 1:
        (one, file), (other, its), *_ = stated.items()
        raise InputError(f"{file} is of {one} ranks and {its} of {other}. Use traces of one job.")
    for world, file in stated.items():
        if named > world:
            raise InputError(f"{file} is of {world} ranks, and rank {named - 1} is named.")
        return world, []
    whole_number("the number of ranks", named, most=MAX_GPUS)
    is_alone = len(traces) == 1 and any(not one.group.ranks for one in traces[0].messages)
    if not is_alone:
        return named, []
    if dp is not None:
        return max(named, dp), []
    world = max(named, 2)
    return world, [
        f"The trace does not say how many ranks the job had, so it is played on the fewest, "
        f"{world}. Give their number as dp, or a folder with a file for each."
    ]


def _named_ranks(trace: RankTrace) -> Iterator[int]:
    yield trace.rank or 0
    yield from (one.peer for one in trace.messages if one.op in (SEND, RECV))
    yield from (max(group.ranks) for group in {one.group for one in trace.messages} if group.ranks)
