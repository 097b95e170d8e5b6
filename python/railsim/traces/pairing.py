"""Matches the messages in several ranks' traces that belong to one collective or one send."""

from collections import defaultdict, deque
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats
from railsim._base.errors import InputError
from railsim.formats.traces.rank import RECV, RankTrace, TracedGroup, TracedMessage
from railsim.schedules.goals import SEND

_USE_SAME_STEPS = "Use traces of the same steps of one job, or the trace of a single rank."
# The ranks of these collectives need not agree on the size.
_UNEVEN_OPS = ("all_to_all", "gather", "scatter", "all_gather")
# One rank may finish these collectives long before the others do.
_ROOTED_OPS = ("broadcast", "reduce", "gather", "scatter")


class Participant(NamedTuple):
    """A traced rank that takes part in a collective or a send, with its message."""

    trace: int
    """An index into the list of traces."""
    message: TracedMessage


class _SendChannel(NamedTuple):
    src: int
    dst: int
    channel: int | str


def match_messages(traces: list[RankTrace]) -> list[list[Participant]]:
    """Returns the traced participants of each collective and each send.

    A send's sender comes before its receiver. Either is missing if its rank has no trace.
    """
    by_group: dict[TracedGroup, dict[int, list[TracedMessage]]]
    by_group = defaultdict(lambda: defaultdict(list))
    by_channel: dict[_SendChannel, dict[str, list[Participant]]]
    by_channel = defaultdict(lambda: {SEND: [], RECV: []})
    for index, trace in enumerate(traces):
        rank = trace.rank or 0
        for message in trace.messages:
            if message.op in (SEND, RECV):
                src, dst = (rank, message.peer) if message.op == SEND else (message.peer, rank)
                ends = by_channel[_SendChannel(src, dst, message.channel)]
                ends[message.op].append(Participant(index, message))
            else:
                by_group[message.group][index].append(message)
    trace_of_rank = {trace.rank: index for index, trace in enumerate(traces)}
    matches: list[list[Participant]] = []
    for group, by_trace in by_group.items():
        ranks = trace_of_rank if group.ranks is None else group.ranks
        members = [trace_of_rank[rank] for rank in ranks if rank in trace_of_rank]
        matches += _match_collectives(traces, group, {index: by_trace[index] for index in members})
    for channel, ends in by_channel.items():
        if channel.src in trace_of_rank and channel.dst in trace_of_rank:
            _check_sends(traces, ends[SEND], ends[RECV])
        traced_ends = [participants for participants in ends.values() if participants]
        matches += map(list, zip(*traced_ends, strict=True))
    return matches


def clock_offsets(n_traces: int, matches: list[list[Participant]]) -> Floats:
    """Returns when each trace begins, in seconds after the earliest trace.

    The hosts' clocks differ, but a collective ends on all its ranks at once. So the offset between
    two traces is the median difference between the end times of the messages that they share.
    """
    differences: list[dict[int, list[float]]] = [defaultdict(list) for _ in range(n_traces)]
    for (first, message), *others in matches:
        if message.op in _ROOTED_OPS or (message.op == SEND and not message.is_blocking):
            continue
        for other, other_message in others:
            if message.end is not None and other_message.end is not None:
                differences[first][other].append(message.end - other_message.end)
                differences[other][first].append(other_message.end - message.end)
    # A breadth-first search carries the offsets from each trace to those that it talks to.
    offsets: dict[int, float] = {}
    for root in range(n_traces):
        if root in offsets:
            continue
        offsets[root] = 0.0
        queue = deque([root])
        while queue:
            aligned = queue.popleft()
            for other in sorted(differences[aligned].keys() - offsets.keys()):
                offsets[other] = offsets[aligned] + median(differences[aligned][other])
                queue.append(other)
    starts: Floats = np.array([offsets[index] for index in range(n_traces)])
    return starts - float(starts.min())


def describe_message(traces: list[RankTrace], participant: Participant) -> str:
    """Gives a message's operation, size and location, for an error."""
    message = participant.message
    location = f"{traces[participant.trace].file}, {message.location}"
    return f"{message.op} of {message.size:,.0f} bytes ({location})"


def _match_collectives(
    traces: list[RankTrace], group: TracedGroup, by_trace: dict[int, list[TracedMessage]]
) -> Iterator[list[Participant]]:
    """Matches the nth collective of each member of a group, and checks that they agree."""
    name = f"group {group.label or group.name!r}" if group.name else "all ranks"
    for number, messages in enumerate(zip(*by_trace.values(), strict=False), start=1):
        participants = [*map(Participant, by_trace, messages)]
        first, *others = participants
        op = first.message.op
        for other in others:
            sizes_clash = op not in _UNEVEN_OPS and other.message.size != first.message.size
            if other.message.op != op or sizes_clash:
                raise InputError(
                    f"The ranks' collectives do not pair up: number {number} on {name} is "
                    f"{describe_message(traces, first)} and {describe_message(traces, other)}. "
                    f"{_USE_SAME_STEPS}"
                )
        yield participants
    shortest = min(by_trace, key=lambda index: len(by_trace[index]))
    longest = max(by_trace, key=lambda index: len(by_trace[index]))
    if (count := len(by_trace[shortest])) < len(by_trace[longest]):
        unmatched = Participant(longest, by_trace[longest][count])
        raise InputError(
            f"The ranks' collectives do not pair up: {traces[shortest].file} has {count:,} on "
            f"{name}, and so none for {describe_message(traces, unmatched)}. {_USE_SAME_STEPS}"
        )


def _check_sends(
    traces: list[RankTrace], sends: list[Participant], receives: list[Participant]
) -> None:
    """Checks that the sends and the receives of one channel agree in number and in size."""
    for send, receive in zip(sends, receives, strict=False):
        if send.message.size != receive.message.size:
            raise InputError(
                f"{describe_message(traces, send)} does not pair up with "
                f"{describe_message(traces, receive)}. {_USE_SAME_STEPS}"
            )
    if unmatched := sends[len(receives) :] or receives[len(sends) :]:
        raise InputError(
            f"{describe_message(traces, unmatched[0])} does not pair up with anything on rank "
            f"{unmatched[0].message.peer}. {_USE_SAME_STEPS}"
        )
