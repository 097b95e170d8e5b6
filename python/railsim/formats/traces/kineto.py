"""Parses a trace of PyTorch's profiler, and keeps the events that a replay needs as columns.

A raw event keeps the profiler's timestamps. All other times are in microseconds from the start of
the first step. An "activity" is anything that runs on the GPU: a kernel, a copy or a memset.
"""

import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from railsim._base.columns import Bools, Floats, Ints, bools, floats, ints
from railsim._base.errors import InputError, TooLargeError
from railsim.formats.traces.kernel_names import communication_of
from railsim.formats.traces.sources import as_text
from railsim.hardware.catalogue import MAX_GPUS

MICROSECOND = 1e-6
MAX_EVENTS = 10_000_000
_GPU_CATEGORIES = {"kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset"}
_RUNTIME_CATEGORIES = {"cuda_runtime", "cuda_driver", "runtime"}
_DISTRIBUTED_PREFIXES = ("nccl:", "c10d::", "record_param_comms")
# Operators that communicate without torch.distributed: Megatron's calls of DeepEP, and the
# all-reduces of vLLM, SGLang, AITER and PyTorch's symmetric memory.
_OPERATOR = re.compile(r"Fused(Dispatch|Combine)(Backward)?|\w+::\w*all_?reduce\w*")
_COPY_PREFIXES = ("Memcpy", "Copy", "MEMORY_COPY")
# Times are rounded to the nanosecond, so that calls which end together compare as equal.
_DECIMALS = 3
_MAX_TIMESTAMP = 1e17
T = TypeVar("T")


class ProfilerEvent(msgspec.Struct, gc=False):
    """An event of Chrome's trace format: its phase, category, name, thread, start and duration."""

    ph: str = ""
    cat: str | None = None
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float = math.nan
    dur: float = 0.0
    args: msgspec.Raw = msgspec.Raw(b"{}")
    """The arguments as undecoded JSON, because those of most events are never needed."""

    @property
    def location(self) -> str:
        return f"{self.name[:40]} at ts {self.ts:.0f}"

    def arguments(self, decoder: msgspec.json.Decoder[T]) -> T:
        try:
            return decoder.decode(self.args)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.location}: its args cannot be read ({error}).") from None


class GroupInfo(msgspec.Struct):
    """A process group as the trace's `pg_config` lists it."""

    pg_name: str | int = ""
    pg_desc: str = ""
    ranks: list[int] | str | None = None
    """If tracing was started from outside the program, the ranks are text and may be cut short."""


class JobInfo(msgspec.Struct):
    """The trace's `distributedInfo`."""

    rank: Annotated[int, msgspec.Meta(ge=0, lt=MAX_GPUS)] | None = None
    world_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_GPUS)] | None = None
    pg_config: list[GroupInfo] | dict[str, Any] | None = None


class _DeviceInfo(msgspec.Struct):
    id: int | None = None
    name: str | None = None


class _ProfilerFile(msgspec.Struct, rename="camel"):
    trace_events: list[ProfilerEvent] | None = None
    distributed_info: JobInfo | None = None
    device_properties: list[_DeviceInfo] | None = None


class _CorrelationArgs(msgspec.Struct, gc=False):
    """The arguments that link an event to its stream and to other events."""

    correlation: int | None = None
    stream: int | str | None = None
    """The stream's number. ROCm's calls give an address instead, such as "0x0"."""
    wait_on_stream: int | str | None = None
    wait_on_cuda_event_record_corr_id: int | None = None


_FILE_DECODER = msgspec.json.Decoder(_ProfilerFile | list[ProfilerEvent], strict=False)
_CORRELATION_DECODER = msgspec.json.Decoder(_CorrelationArgs, strict=False)


class HostCallTimes(NamedTuple):
    """When some of the host's calls ran, and on which threads, sorted by their start times."""

    start: Floats
    end: Floats
    thread: Ints


class GpuActivities(NamedTuple):
    """The kernels and copies of a GPU, sorted by their start times."""

    start: Floats
    end: Floats
    stream: Ints
    communicates: Bools
    is_copy: Bools
    is_backlog: Bools
    """Whether the activity was launched before the first step. If so, its `start` is set to 0."""
    has_launch: Bools
    """Whether the trace holds the host's call that launched the activity."""
    issued: Floats
    """When the launch call began, or the activity's `start` if the trace lacks that call."""
    returned: Floats
    """When the launch call returned, or the activity's `start` if the trace lacks that call."""
    thread: Ints
    """The host thread that launched the activity, or −1 if the trace lacks the launch."""

    @property
    def backlog_end(self) -> float:
        """When the last activity of the backlog ends, or 0 if there is no backlog."""
        return float(self.end[self.is_backlog].max(initial=0.0))


class LaunchedKernel(NamedTuple):
    kernel: ProfilerEvent
    launch: ProfilerEvent | None
    """The runtime call that launched the kernel, if the trace holds it."""
    correlation: int | None
    """The number that the profiler gives to both a kernel and its launch."""


class StreamWait(NamedTuple):
    """A call of `cudaStreamWaitEvent`, as the profiler's CUDA sync events record it.

    The work issued to `stream` from `called_at` on waits for all the work that was issued to
    `awaited_stream` up to `recorded_at`, when the CUDA event was recorded.
    """

    stream: int
    called_at: float
    awaited_stream: int
    recorded_at: float


@dataclass(eq=False)
class ProfilerTrace:
    """What the GPU and the host of one rank did during the profiled steps."""

    job: JobInfo
    gpu_name: str | None
    host_end: float
    """When the last step ends on the host."""
    step_starts: Floats
    gpu: GpuActivities
    streams: list[str]
    communication_kernels: dict[int, LaunchedKernel]
    """The kernels that communicate, by their index in `gpu`."""
    distributed_calls: list[ProfilerEvent]
    """The host's calls of torch.distributed, sorted by their start times."""
    operators: list[ProfilerEvent]
    """The operators that communicate without torch.distributed, sorted by their start times."""
    syncs: dict[str, HostCallTimes]
    """The calls in which the host waits, under the keys "Stream", "Event" and "Device"."""
    wait_calls: HostCallTimes
    """The calls of `cudaStreamWaitEvent`. They do not say which streams they are about."""
    stream_waits: list[StreamWait]
    notes: list[str]

    @staticmethod
    def parse(content: bytes) -> "ProfilerTrace | None":
        """Parses a file's content. Returns None for JSON that has no `traceEvents`."""
        # The events are counted before any is decoded. Each has a "ph" key, and holds at most one
        # nested object.
        phases = content.count(b'"ph"')
        if max(phases, content.count(b"{") - phases) > MAX_EVENTS:
            raise TooLargeError(f"past the limit of {MAX_EVENTS:,} events. Record fewer steps.")
        is_utf8 = json.detect_encoding(content) == "utf-8"
        try:
            file = _FILE_DECODER.decode(content if is_utf8 else as_text(content))
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"not a whole profiler trace ({error}; it has {len(content):,} bytes). Let the "
                "profiler finish, and copy the file again."
            ) from None
        file = _ProfilerFile(file) if isinstance(file, list) else file
        if file.trace_events is None:
            return None
        return _EventClassifier(file.trace_events).events(file)


class _EventClassifier:
    """Sorts a file's events by kind, and finds the period that the profiled steps cover."""

    def __init__(self, events: list[ProfilerEvent]) -> None:
        self._gpu_events: list[ProfilerEvent] = []
        self._steps: list[ProfilerEvent] = []
        self._distributed: list[ProfilerEvent] = []
        self._operators: list[ProfilerEvent] = []
        self._sync_events: list[ProfilerEvent] = []
        self._call_by_correlation: dict[int | None, ProfilerEvent] = {}
        self._calls_by_name: dict[str, list[ProfilerEvent]] = defaultdict(list)
        self._thread_numbers: dict[object, int] = {}
        for event in events:
            if event.ph == "X":
                self._add(event, (event.cat or "").lower())
        self._call_by_correlation.pop(None, None)
        if not self._gpu_events:
            raise InputError("no kernels. Record with ProfilerActivity.CUDA among the activities.")
        self._kernels = [
            self._with_launch(kernel) for kernel in sorted(self._gpu_events, key=_start)
        ]
        self._steps = self._whole_steps()
        self._backlog = self._launched_before_the_steps()
        kernels = [kernel for kernel, _, _ in self._kernels if id(kernel) not in self._backlog]
        calls = [*self._call_by_correlation.values()]
        self._origin = min(map(_start, self._steps or [*kernels, *calls]))
        """The profiler's timestamp that becomes time 0."""
        is_host_traced = any(launched.launch for launched in self._kernels)
        _, host_ends = self._times(self._steps or (calls if is_host_traced else kernels))
        self._host_end = float(host_ends.max())

    def _add(self, event: ProfilerEvent, category: str) -> None:
        if not (abs(event.ts) < _MAX_TIMESTAMP and 0 <= event.dur < _MAX_TIMESTAMP):
            if category in _GPU_CATEGORIES or event.name.startswith("ProfilerStep#"):
                raise InputError(
                    f"{event.location} has dur {event.dur}. Use times in microseconds."
                )
        elif category in _GPU_CATEGORIES:
            self._gpu_events.append(event)
        elif category in _RUNTIME_CATEGORIES:
            self._call_by_correlation[event.arguments(_CORRELATION_DECODER).correlation] = event
            self._calls_by_name[event.name].append(event)
        elif category == "cuda_sync":
            self._sync_events.append(event)
        elif category != "gpu_user_annotation":
            if event.name.startswith(_DISTRIBUTED_PREFIXES):
                self._distributed.append(event)
            elif event.name.startswith("ProfilerStep#"):
                self._steps.append(event)
            elif _OPERATOR.fullmatch(event.name):
                self._operators.append(event)

    def _with_launch(self, kernel: ProfilerEvent) -> LaunchedKernel:
        correlation = kernel.arguments(_CORRELATION_DECODER).correlation
        return LaunchedKernel(kernel, self._call_by_correlation.get(correlation), correlation)

    def _whole_steps(self) -> list[ProfilerEvent]:
        """Drops the empty last step that a profiler records when it is stopped after `step()`."""
        last_launch = max((launched.launch or launched.kernel).ts for launched in self._kernels)
        return [step for step in self._steps if step.ts <= last_launch] or self._steps

    def _launched_before_the_steps(self) -> set[int]:
        """Returns the `id` of each kernel that was still queued when the first step began.

        The trace lacks the launches of most such kernels. But the runtime numbers its calls in
        order, so their correlation numbers are below those of all the calls in the steps. A stream
        also runs them before any kernel of the steps.
        """
        origin = min(map(_start, self._steps), default=-math.inf)
        if not any(launched.launch and launched.launch.ts >= origin for launched in self._kernels):
            return set()
        first_correlation = min(
            number or 0 for number, call in self._call_by_correlation.items() if call.ts >= origin
        )
        backlog = set()
        streams_past_backlog = set()
        for kernel, launch, correlation in self._kernels:
            is_older = correlation is not None and correlation < first_correlation
            if launch and launch.ts >= origin:
                streams_past_backlog.add((kernel.pid, kernel.tid))
            elif launch or (is_older and (kernel.pid, kernel.tid) not in streams_past_backlog):
                backlog.add(id(kernel))
        return backlog

    def events(self, file: _ProfilerFile) -> ProfilerTrace:
        kept = [*filter(self._is_in_a_step, self._kernels)]
        if not kept:
            raise InputError("no kernel lies within a ProfilerStep. Record a whole step.")
        streams: dict[tuple[object, object], int] = {}
        gpu = self._activities(kept, streams)
        devices_used = {device for device, _ in streams}
        distributed = [call for call in self._distributed if call.ts + call.dur >= self._origin]
        return ProfilerTrace(
            job=file.distributed_info or JobInfo(),
            gpu_name=_gpu_name(file.device_properties or [], devices_used),
            host_end=self._host_end,
            step_starts=self._calls_in_steps(self._steps).start,
            gpu=gpu,
            streams=[str(stream) for _, stream in streams],
            communication_kernels={
                index: kept[index] for index in np.flatnonzero(gpu.communicates).tolist()
            },
            distributed_calls=sorted(distributed, key=_outermost_first),
            operators=sorted(self._operators, key=_outermost_first),
            syncs={
                scope: self._calls_named(f"{scope}Synchronize")
                for scope in ("Stream", "Event", "Device")
            },
            wait_calls=self._calls_named("StreamWaitEvent"),
            stream_waits=self._stream_waits(streams),
            notes=self._notes(len(self._kernels) - len(kept), len(devices_used)),
        )

    def _is_in_a_step(self, launched: LaunchedKernel) -> bool:
        kernel, launch, _ = launched
        if kernel.ts + kernel.dur < self._origin:
            return False
        is_in_time = (launch or kernel).ts - self._origin <= self._host_end
        return is_in_time or not self._steps or id(kernel) in self._backlog

    def _activities(
        self, kept: list[LaunchedKernel], streams: dict[tuple[object, object], int]
    ) -> GpuActivities:
        """Turns kernels into columns, and numbers each new (device, stream) in `streams`."""
        kernels = [launched.kernel for launched in kept]
        calls = [launched.launch or launched.kernel for launched in kept]
        start, end = self._times(kernels)
        issued, returned = self._times(calls)
        is_backlog = bools([id(kernel) in self._backlog for kernel in kernels])
        has_launch = bools([launched.launch is not None for launched in kept]) & ~is_backlog
        start[is_backlog] = 0.0
        # In a GPU's events, the pid is the device and the tid is the stream.
        stream = [streams.setdefault((kernel.pid, kernel.tid), len(streams)) for kernel in kernels]
        communicates = bools([bool(communication_of(kernel.name)) for kernel in kernels])
        return GpuActivities(
            start=start,
            end=end,
            stream=ints(stream),
            communicates=communicates & ~is_backlog,
            is_copy=bools([kernel.name.startswith(_COPY_PREFIXES) for kernel in kernels]),
            is_backlog=is_backlog,
            has_launch=has_launch,
            issued=np.minimum(issued, start),
            returned=np.where(has_launch, returned, start),
            thread=np.where(has_launch, self._threads_of(calls), -1),
        )

    def _times(self, events: list[ProfilerEvent]) -> tuple[Floats, Floats]:
        """Returns the starts and the ends of events, measured from the origin."""
        start = floats([event.ts for event in events]) - self._origin
        end = start + floats([event.dur for event in events])
        return start.clip(0).round(_DECIMALS), end.clip(0).round(_DECIMALS)

    def _threads_of(self, events: list[ProfilerEvent]) -> Ints:
        return ints(
            [
                self._thread_numbers.setdefault(event.tid, len(self._thread_numbers))
                for event in events
            ]
        )

    def _calls_in_steps(self, events: list[ProfilerEvent]) -> HostCallTimes:
        """Keeps the host's events that start within the steps, as columns."""
        inside = [event for event in events if 0 <= event.ts - self._origin <= self._host_end]
        inside.sort(key=_start)
        return HostCallTimes(*self._times(inside), self._threads_of(inside))

    def _calls_named(self, text: str) -> HostCallTimes:
        """Finds the calls whose names contain `text`, in CUDA's runtime, its driver or HIP."""
        matching = [calls for name, calls in self._calls_by_name.items() if text in name]
        return self._calls_in_steps([call for calls in matching for call in calls])

    def _stream_waits(self, streams: dict[tuple[object, object], int]) -> list[StreamWait]:
        waits = []
        numbers = {(device, str(stream)): number for (device, stream), number in streams.items()}
        for event in self._sync_events:
            args = event.arguments(_CORRELATION_DECODER)
            stream = numbers.get((event.pid, str(args.stream)))
            awaited_stream = numbers.get((event.pid, str(args.wait_on_stream)))
            wait_call = self._call_by_correlation.get(args.correlation)
            record_call = self._call_by_correlation.get(args.wait_on_cuda_event_record_corr_id)
            if stream is not None and awaited_stream is not None and wait_call and record_call:
                called_at = wait_call.ts - self._origin
                recorded_at = record_call.ts - self._origin
                waits.append(StreamWait(stream, called_at, awaited_stream, recorded_at))
        return waits

    def _notes(self, left_out: int, devices: int) -> list[str]:
        notes = []
        if not self._steps:
            notes.append(
                "The trace has no ProfilerStep, so all of it counts as one step. To separate the "
                "steps, call the profiler's step() after each of them."
            )
        if left_out:
            notes.append("Kernels that lie outside every ProfilerStep are left out.")
        if devices > 1:
            notes.append(
                f"The file holds kernels of {devices} GPUs, which are replayed as one GPU. To "
                "separate them, run a process for each GPU."
            )
        return notes


def _start(event: ProfilerEvent) -> float:
    return event.ts


def _outermost_first(event: ProfilerEvent) -> tuple[float, float]:
    return event.ts, -event.dur


def _gpu_name(devices: list[_DeviceInfo], devices_used: set[object]) -> str | None:
    """Returns the name of the GPU that ran the kernels. A file lists all the GPUs of its host."""
    candidates = [device for device in devices if device.id in devices_used] or devices
    return next((name for device in candidates if (name := (device.name or "").strip())), None)
