"""Writes timelines in the JSON trace event format, which ui.perfetto.dev opens."""

import heapq
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import polars as pl

from railsim._base.errors import InputError
from railsim._base.files import FilePath, write_atomically

MAX_EVENTS = 5_000_000
_LATEST_SECONDS = 9e9  # Perfetto counts nanoseconds in 63 bits.

_JsonEvent = dict[str, object]


class _BusyThread(NamedTuple):
    until: int
    thread: int


def write_trace(path: FilePath, spans: pl.DataFrame, counters: pl.DataFrame | None = None) -> Path:
    """Writes `spans` (track, name, start, end) and `counters` (track, time, value).

    Times are in seconds. The viewer shows each track as a process, in the order in which the tracks
    first appear. Spans that overlap go on separate threads of that process.
    """
    if counters is None:
        counters = pl.DataFrame(schema=["track", "time", "value"])
    if (count := spans.height + counters.height) > MAX_EVENTS:
        raise InputError(
            f"A trace of {count:,} events is too large to open. Keep {MAX_EVENTS:,} or fewer."
        )
    spans = _checked_table(
        "spans", spans, texts=["track", "name"], times=["start", "end"], others=[]
    )
    counters = _checked_table(
        "counters", counters, texts=["track"], times=["time"], others=["value"]
    )
    if (backwards := spans["end"] < spans["start"]).any():
        raise InputError(f"Span {backwards.arg_max()} ends before it starts. Swap its times.")
    tracks = pl.concat([spans["track"], counters["track"]]).unique(maintain_order=True)
    pids = {track: number for number, track in enumerate(tracks, start=1)}
    events = [*_process_events(pids), *_span_events(spans, pids), *_counter_events(counters, pids)]
    return write_atomically(path, json.dumps({"displayTimeUnit": "ns", "traceEvents": events}))


def _checked_table(
    name: str, table: pl.DataFrame, *, texts: list[str], times: list[str], others: list[str]
) -> pl.DataFrame:
    """Checks and selects the named columns, and rounds times to the viewer's whole nanoseconds."""
    if missing := [column for column in texts + times + others if column not in table.columns]:
        raise InputError(f"{name} has no column {missing[0]!r}. Add it.")
    table = table.select(
        pl.col(texts).cast(pl.String).fill_null(""),
        pl.col(times + others).cast(pl.Float64, strict=False),
    )
    for column in times + others:
        largest = _LATEST_SECONDS if column in times else 1e300
        if (wrong := (table[column].abs() > largest).fill_null(True)).any():
            raise InputError(
                f"Row {wrong.arg_max()} of {name} has no usable {column}. "
                f"Use a finite number up to {largest:g}."
            )
    return table.with_columns((pl.col(times) * 1e9).round().cast(pl.Int64))


def _process_events(pids: dict[str, int]) -> Iterator[_JsonEvent]:
    for track, pid in pids.items():
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": track}}
        yield {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}}


def _span_events(spans: pl.DataFrame, pids: dict[str, int]) -> Iterator[_JsonEvent]:
    """Yields an event for each span, on the first thread of its track that is free."""
    last_thread = len(pids)
    for (track,), track_spans in spans.group_by("track", maintain_order=True):
        pid = pids[track]
        # Both lists are heaps.
        busy: list[_BusyThread] = []
        free: list[int] = []
        by_start = track_spans.sort("start", "end", maintain_order=True)
        for _, name, start, end in by_start.iter_rows():
            while busy and busy[0].until <= start:
                heapq.heappush(free, heapq.heappop(busy).thread)
            if not free:
                last_thread += 1
                free.append(last_thread)
                label = {"name": f"{track} ({len(busy) + 1})" if busy else track}
                ids: _JsonEvent = {"pid": pid, "tid": last_thread}
                yield ids | {"ph": "M", "name": "thread_name", "args": label}
            thread = heapq.heappop(free)
            heapq.heappush(busy, _BusyThread(end, thread))
            times = {"ts": start / 1e3, "dur": (end - start) / 1e3}
            yield {"ph": "X", "name": name, "pid": pid, "tid": thread} | times


def _counter_events(counters: pl.DataFrame, pids: dict[str, int]) -> Iterator[_JsonEvent]:
    for track, time, value in counters.sort("time", maintain_order=True).iter_rows():
        sample = {"value": value}
        yield {"ph": "C", "name": track, "pid": pids[track], "ts": time / 1e3, "args": sample}
