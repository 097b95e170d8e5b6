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
from railsim.formats.traces.sources import as_text
from railsim.hardware.catalogue import MAX_GPUS

MICROSECOND = 1e-6
MAX_EVENTS = 10_000_000
_ON_GPU = {"kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset"}
_RUNTIME = {"cuda_runtime", "cuda_driver", "runtime"}
_COMMUNICATION = ("nccl:", "c10d::", "record_param_comms")
_LIBRARY = re.compile(r"(?:void )?(?:nccl|rccl|msccl)", re.IGNORECASE)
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
    ranks: list[int] | None = None


class JobInfo(msgspec.Struct):
    rank: Annotated[int, msgspec.Meta(ge=0, lt=MAX_GPUS)] | None = None
    world_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_GPUS)] | None = None
    pg_config: list[GroupInfo] | dict[str, Any] | None = None


class _File(msgspec.Struct, rename="camel"):
    trace_events: list[Event] | None = None
    distributed_info: JobInfo | None = None


class _Ties(msgspec.Struct, gc=False):
    """What ties an event to others."""

    correlation: int | None = None
    stream: int | None = None
    wait_on_stream: int | None = None
    wait_on_cuda_event_record_corr_id: int | None = None


_FILE = msgspec.json.Decoder(_File | list[Event], strict=False)
_LINKS = msgspec.json.Decoder(_Ties, strict=False)


class Spans(NamedTuple):
    """Calls on the host, in order of their starts."""

    start: Floats
    end: Floats
    thread: Ints


class Activities(NamedTuple):
    """Kernels and copies, in order of their starts."""

    start: Floats
    end: Floats
    stream: Ints
    is_nccl: Bools
    is_copy: Bools
    is_launched: Bools
    """Whether the trace has the call that launched it."""
    issued: Floats
    """When that call began; or else when it began itself."""
    returned: Floats
    thread: Ints


class StreamWait(NamedTuple):
    """From moment `at`, a stream waits for all that another was given until moment `until`."""

    stream: int
    at: float
    other: int
    until: float


@dataclass(eq=False)
class Events:
    job: JobInfo
    closing: float
    """When the last step ends on the host."""
    span: float
    """Until the last step has ended, and the GPU has done what that gave it."""
    step_starts: Floats
    gpu: Activities
    streams: list[str]
    nccl_kernels: dict[int, tuple[Event, Event | None]]
    """By activity: the kernel, and the call that launched it."""
    communication: list[Event]
    """The host's calls of torch.distributed."""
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
        return _Sorter(file.trace_events).events(file.distributed_info or JobInfo())


class _Sorter:
    def __init__(self, events: list[Event]) -> None:
        self._gpu: list[Event] = []
        self._steps: list[Event] = []
        self._communication: list[Event] = []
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
        known = self._steps or [*self._gpu, *self._calls.values()]
        self._origin = min(event.ts for event in known)
        self._closing = float(self._times(known)[1].max())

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
            if event.name.startswith(_COMMUNICATION):
                self._communication.append(event)
            elif event.name.startswith("ProfilerStep#"):
                self._steps.append(event)

    def events(self, job: JobInfo) -> Events:
        pairs = [
            (kernel, self._calls.get(kernel.arguments(_LINKS).correlation))
            for kernel in sorted(self._gpu, key=lambda event: event.ts)
        ]
        kept = [(kernel, call) for kernel, call in pairs if self._is_in_a_step(kernel, call)]
        if not kept:
            raise InputError("no kernel lies within a ProfilerStep. Record a whole step.")
        streams: dict[tuple[object, object], int] = {}
        gpu = self._activities(kept, streams)
        span = max(self._closing, float(gpu.end.max()))
        return Events(
            job=job,
            closing=self._closing,
            span=span,
            step_starts=self._spans(self._steps).start,
            gpu=gpu,
            streams=[str(stream) for _, stream in streams],
            nccl_kernels={at: kept[at] for at in np.flatnonzero(gpu.is_nccl).tolist()},
            communication=sorted(self._communication, key=lambda event: event.ts),
            syncs={on: self._called(f"{on}Synchronize") for on in ("Stream", "Event", "Device")},
            wait_calls=self._called("StreamWaitEvent"),
            stream_waits=self._stream_waits(streams),
            notes=self._notes(len(pairs) - len(kept), span, len({gpu for gpu, _ in streams})),
        )

    def _is_in_a_step(self, kernel: Event, call: Event | None) -> bool:
        ends_after_origin = kernel.ts + kernel.dur >= self._origin
        return ends_after_origin and (call or kernel).ts - self._origin <= self._closing

    def _activities(
        self, kept: list[tuple[Event, Event | None]], streams: dict[tuple[object, object], int]
    ) -> Activities:
        kernels, calls = [kernel for kernel, _ in kept], [call or kernel for kernel, call in kept]
        start, end = self._times(kernels)
        issued, returned = self._times(calls)
        is_launched = bools([call is not None for _, call in kept])
        return Activities(
            start=start,
            end=end,
            stream=ints([streams.setdefault((one.pid, one.tid), len(streams)) for one in kernels]),
            is_nccl=bools([_LIBRARY.match(one.name) is not None for one in kernels]),
            is_copy=bools([one.name.startswith("Memcpy") for one in kernels]),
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
        inside.sort(key=lambda event: event.ts)
        return Spans(*self._times(inside), self._threads_of(inside))

    def _called(self, what: str) -> Spans:
        """The calls of CUDA's runtime, of its driver, or of HIP."""
        return self._spans([e for name, own in self._named.items() if what in name for e in own])

    def _stream_waits(self, streams: dict[tuple[object, object], int]) -> list[StreamWait]:
        found = []
        for event in self._waits:
            links = event.arguments(_LINKS)
            own, other = (streams.get((event.pid, n)) for n in (links.stream, links.wait_on_stream))
            call = self._calls.get(links.correlation)
            record = self._calls.get(links.wait_on_cuda_event_record_corr_id)
            if own is not None and other is not None and call and record:
                at, until = call.ts - self._origin, record.ts - self._origin
                found.append(StreamWait(own, at, other, until))
        return found

    def _notes(self, left_out: int, span: float, devices: int) -> list[str]:
        notes = []
        if not self._steps:
            notes.append("The trace counts as one step. Call the profiler's step() after each.")
        if left_out:
            notes.append("Kernels that lie outside every ProfilerStep are left out.")
        if span > 1.01 * self._closing:
            notes.append("The GPU ends well after the last ProfilerStep, and that time counts.")
        if devices > 1:
            notes.append(f"The file's {devices} GPUs count as one. Run a process for each GPU.")
        return notes
