"""Timelines in the JSON trace event format, which ui.perfetto.dev opens."""

import heapq
import json
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from railsim._base.errors import InputError
from railsim._base.files import FilePath, write_atomically

MAX_EVENTS = 5_000_000
_LATEST_SECONDS = 9e9  # Perfetto counts nanoseconds in 63 bits.

Event = dict[str, object]


def write_trace(path: FilePath, spans: pl.DataFrame, counters: pl.DataFrame | None = None) -> Path:
    """Writes `spans` (track, name, start, end) and `counters` (track, time, value), in seconds.

    Each track is a group in the viewer, in order of first mention. Spans that overlap go to
    separate threads of their track.
    """
    if counters is None:
        counters = pl.DataFrame(schema=["track", "time", "value"])
    if (count := spans.height + counters.height) > MAX_EVENTS:
        raise InputError(
            f"A trace of {count:,} events is too large to open. Keep {MAX_EVENTS:,} or fewer."
        )
    spans = _checked("spans", spans, texts=["track", "name"], times=["start", "end"], others=[])
    counters = _checked("counters", counters, texts=["track"], times=["time"], others=["value"])
    if (backwards := spans["end"] < spans["start"]).any():
        raise InputError(f"Span {backwards.arg_max()} ends before it starts. Swap its times.")
    tracks = pl.concat([spans["track"], counters["track"]]).unique(maintain_order=True)
    groups = {track: number for number, track in enumerate(tracks, start=1)}
    events = [*_group_events(groups), *_span_events(spans, groups), *_counts(counters, groups)]
    return write_atomically(path, json.dumps({"displayTimeUnit": "ns", "traceEvents": events}))


def _checked(
    name: str, table: pl.DataFrame, *, texts: list[str], times: list[str], others: list[str]
) -> pl.DataFrame:
    """The named columns, with times in whole nanoseconds, as the viewer will see them."""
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


def _group_events(groups: dict[str, int]) -> Iterator[Event]:
    for track, group in groups.items():
        yield {"ph": "M", "name": "process_name", "pid": group, "args": {"name": track}}
        yield {"ph": "M", "name": "process_sort_index", "pid": group, "args": {"sort_index": group}}


def _span_events(spans: pl.DataFrame, groups: dict[str, int]) -> Iterator[Event]:
    """The events of the spans. Each takes the first thread of its track that is free."""
    last_thread = len(groups)
    for (track,), own in spans.group_by("track", maintain_order=True):
        group = groups[track]
        busy: list[tuple[int, int]] = []
        free: list[int] = []
        for _, name, start, end in own.sort("start", "end", maintain_order=True).iter_rows():
            while busy and busy[0][0] <= start:
                heapq.heappush(free, heapq.heappop(busy)[1])
            if not free:
                last_thread += 1
                free.append(last_thread)
                label = {"name": f"{track} ({len(busy) + 1})" if busy else track}
                ids: Event = {"pid": group, "tid": last_thread}
                yield ids | {"ph": "M", "name": "thread_name", "args": label}
            thread = heapq.heappop(free)
            heapq.heappush(busy, (end, thread))
            times = {"ts": start / 1e3, "dur": (end - start) / 1e3}
            yield {"ph": "X", "name": name, "pid": group, "tid": thread} | times


def _counts(counters: pl.DataFrame, groups: dict[str, int]) -> Iterator[Event]:
    for track, time, value in counters.sort("time", maintain_order=True).iter_rows():
        sample = {"value": value}
        yield {"ph": "C", "name": track, "pid": groups[track], "ts": time / 1e3, "args": sample}
