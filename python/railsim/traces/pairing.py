"""Finds the messages of several ranks that are one collective, or one send."""

from collections import defaultdict, deque
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats
from railsim._base.errors import InputError
from railsim.formats.traces.rank import RECV, Group, Message, RankTrace
from railsim.schedules.goals import SEND

_SAME_STEPS = "Use traces of the same steps of one job, or one rank's alone."
# Ranks need not agree on the size of these.
_UNEVEN = ("all_to_all", "gather", "scatter", "all_gather")
# A rank may leave these long before the others do.
_ROOTED = ("broadcast", "reduce", "gather", "scatter")


class Part(NamedTuple):
    trace: int
    """Its place among the traces."""
    message: Message


def paired(traces: list[RankTrace]) -> list[list[Part]]:
    """The traced parts of each collective and each send. A send's sender comes first."""
    by_group: dict[Group, dict[int, list[Message]]] = defaultdict(lambda: defaultdict(list))
    by_channel: dict[tuple[int, int, int | str], dict[str, list[Part]]] = {}
    for number, trace in enumerate(traces):
        for message in trace.messages:
            if message.op in (SEND, RECV):
                src, dst = (trace.rank or 0, message.peer)[:: 1 if message.op == SEND else -1]
                ends = by_channel.setdefault((src, dst, message.channel), {SEND: [], RECV: []})
                ends[message.op].append(Part(number, message))
            else:
                by_group[message.group][number].append(message)
    number_of = {trace.rank: number for number, trace in enumerate(traces)}
    found: list[list[Part]] = []
    for group, lists in by_group.items():
        ranks = number_of if group.ranks is None else group.ranks
        members = [number_of[rank] for rank in ranks if rank in number_of]
        found += _collectives(traces, group, {number: lists[number] for number in members})
    for (src, dst, _), ends in by_channel.items():
        if src in number_of and dst in number_of:
            _check_sends(traces, ends[SEND], ends[RECV])
        found += map(list, zip(*filter(None, ends.values()), strict=True))
    return found


def clock_offsets(count: int, found: list[list[Part]]) -> Floats:
    """When each trace begins. Hosts' clocks differ, but a collective ends on all at once."""
    seen: list[dict[int, list[float]]] = [defaultdict(list) for _ in range(count)]
    for (first, message), *others in found:
        if message.op in _ROOTED or (message.op == SEND and not message.blocks):
            continue
        for other, its in others:
            if message.end is not None and its.end is not None:
                seen[first][other].append(message.end - its.end)
                seen[other][first].append(its.end - message.end)
    offsets: dict[int, float] = {}
    for root in range(count):
        queue = deque([root] if root not in offsets else [])
        offsets.setdefault(root, 0.0)
        while queue:
            known = queue.popleft()
            for other in sorted(seen[known].keys() - offsets.keys()):
                offsets[other] = offsets[known] + median(seen[known][other])
                queue.append(other)
    starts: Floats = np.array([offsets[number] for number in range(count)])
    return starts - float(starts.min())


def described(traces: list[RankTrace], part: Part) -> str:
    message = part.message
    where = f"{traces[part.trace].file}, {message.place}"
    return f"{message.op} of {message.size:,.0f} bytes ({where})"


def _collectives(
    traces: list[RankTrace], group: Group, lists: dict[int, list[Message]]
) -> Iterator[list[Part]]:
    name = f"group {group.label or group.name!r}" if group.name else "all ranks"
    for turn, messages in enumerate(zip(*lists.values(), strict=False)):
        first, *others = parts = [*map(Part, lists, messages)]
        op, size = first.message.op, first.message.size
        for other in others:
            if other.message.op != op or (op not in _UNEVEN and other.message.size != size):
                raise InputError(
                    f"The ranks' collectives do not pair up: number {turn + 1} on {name} is "
                    f"{described(traces, first)} and {described(traces, other)}. {_SAME_STEPS}"
                )
        yield parts
    fewest, most = (pick(lists, key=lambda number: len(lists[number])) for pick in (min, max))
    if (count := len(lists[fewest])) < len(lists[most]):
        raise InputError(
            f"The ranks' collectives do not pair up: {traces[fewest].file} has {count:,} on "
            f"{name}, and so none for {described(traces, Part(most, lists[most][count]))}. "
            f"{_SAME_STEPS}"
        )


def _check_sends(traces: list[RankTrace], sends: list[Part], receives: list[Part]) -> None:
    for send, receive in zip(sends, receives, strict=False):
        if send.message.size != receive.message.size:
            raise InputError(
                f"{described(traces, send)} does not pair up with {described(traces, receive)}. "
                f"{_SAME_STEPS}"
            )
    if spare := sends[len(receives) :] or receives[len(sends) :]:
        raise InputError(
            f"{described(traces, spare[0])} does not pair up with anything on rank "
            f"{spare[0].message.peer}. {_SAME_STEPS}"
        )
