"""The events of a profiler trace that a replay needs, as columns.

Times are microseconds from the start of the first step.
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
_ON_GPU = {"kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset"}
_RUNTIME = {"cuda_runtime", "cuda_driver", "runtime"}
_DISTRIBUTED = ("nccl:", "c10d::", "record_param_comms")
# Operators that communicate without torch.distributed: Megatron's calls of DeepEP, and the
# all-reduces of vLLM, SGLang, AITER and PyTorch's symmetric memory.
_OPERATOR = re.compile(r"Fused(Dispatch|Combine)(Backward)?|\w+::\w*all_?reduce\w*")
_COPIES = ("Memcpy", "Copy", "MEMORY_COPY")
# Times are kept to the nanosecond, so that calls which end together are seen to.
_DIGITS = 3
_LATEST = 1e17
T = TypeVar("T")


class Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str | None = None
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float = math.nan
    dur: float = 0.0
    args: msgspec.Raw = msgspec.Raw(b"{}")
    """Most are never needed, and stay as bytes."""

    @property
    def place(self) -> str:
        return f"{self.name[:40]} at ts {self.ts:.0f}"

    def arguments(self, decoder: msgspec.json.Decoder[T]) -> T:
        try:
            return decoder.decode(self.args)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.place}: its args are wrong ({error}).") from None


class GroupInfo(msgspec.Struct):
    pg_name: str | int = ""
    pg_desc: str = ""
    ranks: list[int] | str | None = None
    """A trace that was started from outside the program has them as text, perhaps cut short."""


class JobInfo(msgspec.Struct):
    rank: Annotated[int, msgspec.Meta(ge=0, lt=MAX_GPUS)] | None = None
    world_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_GPUS)] | None = None
    pg_config: list[GroupInfo] | dict[str, Any] | None = None


class _DeviceInfo(msgspec.Struct):
    id: int | None = None
    name: str | None = None


class _File(msgspec.Struct, rename="camel"):
    trace_events: list[Event] | None = None
    distributed_info: JobInfo | None = None
    device_properties: list[_DeviceInfo] | None = None


class _Ties(msgspec.Struct, gc=False):
    """What ties an event to others."""

    correlation: int | None = None
    stream: int | str | None = None
    """ROCm's calls give an address, such as "0x0"."""
    wait_on_stream: int | str | None = None
    wait_on_cuda_event_record_corr_id: int | None = None


_FILE = msgspec.json.Decoder(_File | list[Event], strict=False)
_LINKS = msgspec.json.Decoder(_Ties, strict=False)


class Spans(NamedTuple):
    """Calls on the host, in order of their starts."""

    start: Floats
    end: Floats
    thread: Ints


class Activities(NamedTuple):
    """Kernels and copies, in the order in which they ran."""

    start: Floats
    end: Floats
    stream: Ints
    communicates: Bools
    is_copy: Bools
    is_backlog: Bools
    """Whether it was launched before the first step. If so, its start is that of the step."""
    is_launched: Bools
    """Whether the trace has the call that launched it."""
    issued: Floats
    """When that call began; or else when it began itself."""
    returned: Floats
    thread: Ints

    @property
    def backlog_end(self) -> float:
        return float(self.end[self.is_backlog].max(initial=0.0))


class Launched(NamedTuple):
    kernel: Event
    launch: Event | None
    """The runtime's call that launched it, if the trace has that."""
    correlation: int | None


class StreamWait(NamedTuple):
    """From moment `at`, a stream waits for all that another was given until moment `until`."""

    stream: int
    at: float
    other: int
    until: float


@dataclass(eq=False)
class Events:
    job: JobInfo
    gpu_name: str | None
    closing: float
    """When the last step ends on the host."""
    step_starts: Floats
    gpu: Activities
    streams: list[str]
    communication_kernels: dict[int, Launched]
    """By activity."""
    distributed_calls: list[Event]
    """The host's calls of torch.distributed, in order of their starts."""
    operators: list[Event]
    """Its other operators that communicate, in the same order."""
    syncs: dict[str, Spans]
    """Where the host waits for a "Stream", an "Event" or the "Device"."""
    wait_calls: Spans
    """Where it makes a stream wait for another. They do not say for which."""
    stream_waits: list[StreamWait]
    notes: list[str]

    @staticmethod
    def parsed(content: bytes) -> "Events | None":
        # Counted before any is built. An event has a phase, and at most one object inside it.
        phases = content.count(b'"ph"')
        if max(phases, content.count(b"{") - phases) > MAX_EVENTS:
            raise TooLargeError(f"past the limit of {MAX_EVENTS:,} events. Record fewer steps.")
        is_plain = json.detect_encoding(content) == "utf-8"
        try:
            file = _FILE.decode(content if is_plain else as_text(content))
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"not a whole profiler trace ({error}; it has {len(content):,} bytes). Let the "
                "profiler finish, and copy the file again."
            ) from None
        file = _File(file) if isinstance(file, list) else file
        if file.trace_events is None:
            return None
        return _Sorter(file.trace_events).events(file)


class _Sorter:
    def __init__(self, events: list[Event]) -> None:
        self._gpu: list[Event] = []
        self._steps: list[Event] = []
        self._distributed: list[Event] = []
        self._operators: list[Event] = []
        self._waits: list[Event] = []
        self._calls: dict[int | None, Event] = {}
        """The runtime's calls, by correlation."""
        self._named: dict[str, list[Event]] = defaultdict(list)
        self._threads: dict[object, int] = {}
        for event in events:
            if event.ph == "X":
                self._add(event, (event.cat or "").lower())
        self._calls.pop(None, None)
        if not self._gpu:
            raise InputError("no kernels. Record with ProfilerActivity.CUDA among the activities.")
        self._kernels = [self._launched(kernel) for kernel in sorted(self._gpu, key=_start)]
        self._steps = self._whole_steps()
        self._backlog = self._launched_before_the_steps()
        own = [one.kernel for one in self._kernels if id(one.kernel) not in self._backlog]
        self._origin = min(map(_start, self._steps or [*own, *self._calls.values()]))
        is_host_traced = any(one.launch for one in self._kernels)
        on_host = self._steps or ([*self._calls.values()] if is_host_traced else own)
        self._closing = float(self._times(on_host)[1].max())

    def _add(self, event: Event, category: str) -> None:
        if not (abs(event.ts) < _LATEST and 0 <= event.dur < _LATEST):
            if category in _ON_GPU or event.name.startswith("ProfilerStep#"):
                raise InputError(f"{event.place} has dur {event.dur}. Use times in microseconds.")
        elif category in _ON_GPU:
            self._gpu.append(event)
        elif category in _RUNTIME:
            self._calls[event.arguments(_LINKS).correlation] = event
            self._named[event.name].append(event)
        elif category == "cuda_sync":
            self._waits.append(event)
        elif category != "gpu_user_annotation":
            if event.name.startswith(_DISTRIBUTED):
                self._distributed.append(event)
            elif event.name.startswith("ProfilerStep#"):
                self._steps.append(event)
            elif _OPERATOR.fullmatch(event.name):
                self._operators.append(event)

    def _launched(self, kernel: Event) -> Launched:
        correlation = kernel.arguments(_LINKS).correlation
        return Launched(kernel, self._calls.get(correlation), correlation)

    def _whole_steps(self) -> list[Event]:
        """A profiler that is stopped after `step()` ends on a step that launches nothing."""
        last = max((one.launch or one.kernel).ts for one in self._kernels)
        return [step for step in self._steps if step.ts <= last] or self._steps

    def _launched_before_the_steps(self) -> set[int]:
        """The ids of the kernels that the GPU still had queued when the first step began.

        Most have no launch in the trace. The runtime numbers its calls in order, so their
        correlation is below that of every call in the steps. A stream runs them before any other.
        """
        origin = min(map(_start, self._steps), default=-math.inf)
        if not any(one.launch and one.launch.ts >= origin for one in self._kernels):
            return set()
        first = min(number or 0 for number, call in self._calls.items() if call.ts >= origin)
        backlog, caught_up = set(), set()
        for kernel, launch, correlation in self._kernels:
            is_older = correlation is not None and correlation < first
            if launch and launch.ts >= origin:
                caught_up.add((kernel.pid, kernel.tid))
            elif launch or (is_older and (kernel.pid, kernel.tid) not in caught_up):
                backlog.add(id(kernel))
        return backlog

    def events(self, file: _File) -> Events:
        kept = [*filter(self._is_in_a_step, self._kernels)]
        if not kept:
            raise InputError("no kernel lies within a ProfilerStep. Record a whole step.")
        streams: dict[tuple[object, object], int] = {}
        gpu, used = self._activities(kept, streams), {device for device, _ in streams}
        distributed = [call for call in self._distributed if call.ts + call.dur >= self._origin]
        return Events(
            job=file.distributed_info or JobInfo(),
            gpu_name=_gpu_name(file.device_properties or [], used),
            closing=self._closing,
            step_starts=self._spans(self._steps).start,
            gpu=gpu,
            streams=[str(stream) for _, stream in streams],
            communication_kernels={
                at: kept[at] for at in np.flatnonzero(gpu.communicates).tolist()
            },
            distributed_calls=sorted(distributed, key=_outermost_first),
            operators=sorted(self._operators, key=_outermost_first),
            syncs={on: self._called(f"{on}Synchronize") for on in ("Stream", "Event", "Device")},
            wait_calls=self._called("StreamWaitEvent"),
            stream_waits=self._stream_waits(streams),
            notes=self._notes(len(self._kernels) - len(kept), len(used)),
        )

    def _is_in_a_step(self, launched: Launched) -> bool:
        kernel, launch, _ = launched
        if kernel.ts + kernel.dur < self._origin:
            return False
        is_in_time = (launch or kernel).ts - self._origin <= self._closing
        return is_in_time or not self._steps or id(kernel) in self._backlog

    def _activities(
        self, kept: list[Launched], streams: dict[tuple[object, object], int]
    ) -> Activities:
        kernels = [one.kernel for one in kept]
        calls = [one.launch or one.kernel for one in kept]
        start, end = self._times(kernels)
        issued, returned = self._times(calls)
        is_backlog = bools([id(kernel) in self._backlog for kernel in kernels])
        is_launched = bools([one.launch is not None for one in kept]) & ~is_backlog
        start[is_backlog] = 0.0
        return Activities(
            start=start,
            end=end,
            stream=ints([streams.setdefault((one.pid, one.tid), len(streams)) for one in kernels]),
            communicates=bools([bool(communication_of(one.name)) for one in kernels]) & ~is_backlog,
            is_copy=bools([one.name.startswith(_COPIES) for one in kernels]),
            is_backlog=is_backlog,
            is_launched=is_launched,
            issued=np.minimum(issued, start),
            returned=np.where(is_launched, returned, start),
            thread=np.where(is_launched, self._threads_of(calls), -1),
        )

    def _times(self, events: list[Event]) -> tuple[Floats, Floats]:
        start = floats([event.ts for event in events]) - self._origin
        end = start + floats([event.dur for event in events])
        return start.clip(0).round(_DIGITS), end.clip(0).round(_DIGITS)

    def _threads_of(self, events: list[Event]) -> Ints:
        return ints([self._threads.setdefault(event.tid, len(self._threads)) for event in events])

    def _spans(self, events: list[Event]) -> Spans:
        inside = [event for event in events if 0 <= event.ts - self._origin <= self._closing]
        inside.sort(key=_start)
        return Spans(*self._times(inside), self._threads_of(inside))

    def _called(self, what: str) -> Spans:
        """The calls of CUDA's runtime, of its driver, or of HIP."""
        return self._spans([e for name, own in self._named.items() if what in name for e in own])

    def _stream_waits(self, streams: dict[tuple[object, object], int]) -> list[StreamWait]:
        found = []
        numbers = {(device, str(stream)): number for (device, stream), number in streams.items()}
        for event in self._waits:
            links = event.arguments(_LINKS)
            named = (links.stream, links.wait_on_stream)
            own, other = (numbers.get((event.pid, str(stream))) for stream in named)
            call = self._calls.get(links.correlation)
            record = self._calls.get(links.wait_on_cuda_event_record_corr_id)
            if own is not None and other is not None and call and record:
                at, until = call.ts - self._origin, record.ts - self._origin
                found.append(StreamWait(own, at, other, until))
        return found

    def _notes(self, left_out: int, devices: int) -> list[str]:
        notes = []
        if not self._steps:
            notes.append("The trace counts as one step. Call the profiler's step() after each.")
        if left_out:
            notes.append("Kernels that lie outside every ProfilerStep are left out.")
        if devices > 1:
            notes.append(f"The file's {devices} GPUs count as one. Run a process for each GPU.")
        return notes


def _start(event: Event) -> float:
    return event.ts


def _outermost_first(event: Event) -> tuple[float, float]:
    return event.ts, -event.dur


def _gpu_name(devices: list[_DeviceInfo], used: set[object]) -> str | None:
    """The file lists all GPUs of the host, and a kernel's pid is the id of the one it ran on."""
    ours = [device for device in devices if device.id in used] or devices
    return next((name for device in ours if (name := (device.name or "").strip())), None)
