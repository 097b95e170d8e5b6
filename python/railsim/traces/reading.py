"""Reads a trace in any supported format as a workload."""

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
from railsim.formats.traces.sources import CHAKRA, GROUPS, KINETO, trace_files
from railsim.hardware.catalogue import MAX_GPUS
from railsim.schedules.goals import SEND
from railsim.traces.layout import ReplicaLayout
from railsim.traces.merge import merge_traces
from railsim.traces.trace import Trace
from railsim.workloads.ops import refuse_too_many_ops

_FILE_SUFFIXES = re.compile(r"(\.(gz|tgz|tar|json|trace|pt|et|txt))+$", re.IGNORECASE)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pauses the garbage collector, which would walk a trace's millions of objects repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_garbage_collection()
@Progress("Reading")
def read_trace(path: FilePath, *, dp: int | None = None) -> Trace:
    """Reads a PyTorch profiler trace, a Chakra execution trace or a SimAI workload.

    The result is a workload that `simulate` can play on any network. Compute and the host's gaps
    keep their recorded times, and streams keep their order. Communication is simulated. A
    collective starts when its last rank is ready, so it does not include recorded waiting. Sizes
    are those of the whole buffer, as in nccl-tests.

    Rank r runs on GPU r. A rank with no file copies the nearest rank below it that has a file, so
    one rank's trace can stand for the whole job. For a pipeline, give a rank of each stage.

    With PyTorch's profiler, record the CPU and CUDA activities with `record_shapes=True`, and call
    the profiler's `step()` after each step. A kernel whose size or peer the trace lacks keeps its
    recorded time on every network, and a note says so.

    Args:
        path: A file, or a folder or a tar archive with a file for each rank. Files may be gzipped.
        dp: The number of data-parallel replicas to play. Each GPU keeps its work and each buffer
            its size, so the global batch changes. The replicas are the group that is labelled as
            data-parallel, or else the widest group that reduces at least 1% of the bytes. If the
            trace does not say how many ranks the job had, `dp` supplies that too. By default the
            job keeps its recorded size.

    Returns:
        The trace, with all the steps that were recorded. Its `notes` say what was assumed.

    Raises:
        InputError: If a file is truncated, the ranks' collectives do not pair up, or the ranks
            wait for each other in a cycle. Also if the trace passes a limit: 2 GiB a file and
            16 GiB an archive (both unpacked), 100,000 files, 10 million events a file, or
            10 million ops in all.

    Example:
        This SimAI workload has one layer. Its forward pass takes 2 ms, its backward pass takes
        4 ms, and it then all-reduces 1 GB of gradients.

        >>> from pathlib import Path
        >>> layer = "layer0 -1 2000000 NONE 0 0 NONE 0 4000000 ALLREDUCE 1000000000 0"
        >>> _ = Path("job.txt").write_text(f"DATA\\n1\\n{layer}\\n")
        >>> trace = rs.read_trace("job.txt", dp=16)
        >>> trace.n_gpus
        16
        >>> round(rs.simulate(rs.rail_only("dgx-h100", gpus=16).ideal(), trace).time, 4)
        0.0085
    """
    # These readers import libraries that are slow to load, and most programs read no trace.
    from railsim.traces.chakra.reader import ChakraFiles
    from railsim.traces.kineto import read_kineto

    path = as_path(path)
    if dp is not None:
        dp = whole_number("dp", dp, most=MAX_GPUS)
    name = _FILE_SUFFIXES.sub("", path.resolve().name) or "trace"
    traces: list[RankTrace] = []
    chakra = ChakraFiles()
    n_nodes = 0
    for file in trace_files(path):
        with errors_located_at(file.path):
            if file.kind in (CHAKRA, GROUPS):
                chakra.add(file)
            else:
                trace = read_kineto(file) if file.kind == KINETO else read_simai(file, dp)
                if trace:
                    traces.append(trace)
                    n_nodes += len(trace.seconds)
                    refuse_too_many_ops(n_nodes, "Use fewer ranks or steps.")
        del file  # Frees the content before the next file is read.
    with errors_located_at(path):
        if written_by_railsim := chakra.written_by_railsim(name, dp):
            return written_by_railsim
        return _whole_job(name, traces or chakra.traces(), dp)


def _whole_job(name: str, traces: list[RankTrace], dp: int | None) -> Trace:
    """Lays out the job that the ranks' traces come from, and merges them."""
    if not traces:
        raise InputError("no traceEvents. Use what torch.profiler's export_chrome_trace writes.")
    _check_ranks(traces)
    traces.sort(key=lambda trace: trace.rank or 0)
    world_size, notes = _world_size(traces, dp)
    layout = ReplicaLayout.of(traces, world_size, dp)
    if layout.dp != layout.recorded_dp:
        notes.append(
            f"The {layout.recorded_dp:,} replicas, whose ranks differ by {layout.stride:,}, "
            f"become {dp:,}. Each GPU keeps its work and each buffer its size, so the global batch "
            "changes with the number of replicas."
        )
    if len(traces) < world_size and traces[0].total_time is not None:
        notes.append(
            f"The traces of {len(traces):,} of {world_size:,} ranks stand for all ranks. The "
            "recorded collectives include waiting for the other ranks, but the simulated "
            "collectives do not. Give a folder with the trace of each rank."
        )
    elif 1 < len(traces) < world_size:
        notes.append(
            f"{len(traces):,} of {world_size:,} ranks have a file, and stand for the rest."
        )
    return merge_traces(name, traces, layout, notes)


def _check_ranks(traces: list[RankTrace]) -> None:
    """Checks that each trace is of a different rank. A single trace defaults to rank 0."""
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


def _world_size(traces: list[RankTrace], dp: int | None) -> tuple[int, list[str]]:
    """Returns how many ranks the job had, with a note if that is only a lower bound."""
    fewest = max(rank for trace in traces for rank in _mentioned_ranks(trace)) + 1
    file_by_size = {trace.world_size: trace.file for trace in traces if trace.world_size}
    if len(file_by_size) > 1:
        (size, file), (other_size, other_file), *_ = file_by_size.items()
        raise InputError(
            f"{file} is from a job of {size} ranks, and {other_file} from a job of {other_size}. "
            "Use traces of one job."
        )
    if file_by_size:
        [(size, file)] = file_by_size.items()
        if fewest > size:
            raise InputError(
                f"{file} is from a job of {size} ranks, but the traces mention rank {fewest - 1}. "
                "Use traces of one job."
            )
        return size, []
    whole_number("the number of ranks", fewest, most=MAX_GPUS)
    # A single file whose collectives are over "all ranks" gives no clue to how many those are.
    is_unknown = len(traces) == 1 and any(not message.group.ranks for message in traces[0].messages)
    if not is_unknown:
        return fewest, []
    if dp is not None:
        return max(fewest, dp), []
    size = max(fewest, 2)
    return size, [
        f"The trace does not say how many ranks the job had, so it is played on {size}, the "
        "fewest possible. Give the number as dp, or a folder with a file for each rank."
    ]


def _mentioned_ranks(trace: RankTrace) -> Iterator[int]:
    """Yields the trace's rank, its peers, and the highest rank of each of its groups."""
    yield trace.rank or 0
    yield from (message.peer for message in trace.messages if message.op in (SEND, RECV))
    yield from (
        max(group.ranks) for group in {message.group for message in trace.messages} if group.ranks
    )
