"""Joins the traces of some ranks into the ops of the whole job.

A collective becomes one op, which starts when its last rank is ready. So the time that a rank was
recorded waiting for the others is not part of it, and arises again when the ops are played.
"""

from collections.abc import Hashable
from functools import cache

import numpy as np

from railsim._base.columns import Floats, Ints, Ragged, floats, ints
from railsim._base.errors import InputError, TooLargeError
from railsim._base.units import format_time
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.request import Call, check_matrix
from railsim.formats.traces.rank import RECV, WAIT, RankTrace
from railsim.schedules.goals import SEND
from railsim.traces.layout import Layout
from railsim.traces.order import in_a_cycle
from railsim.traces.pairing import Part, clock_offsets, described, paired
from railsim.traces.token_exchanges import algorithm_for, operation_for
from railsim.traces.trace import Recording, Trace
from railsim.traces.unsized import unsized_notes
from railsim.workloads.ops import COMPUTE, Ops

# Each matrix is routed by itself, so past so many, or so many entries, the rest are made even.
_MAX_MATRICES, _MAX_MATRIX_ENTRIES = 500, 2_000_000
_NOTABLE_SKEW = 0.03


def merged(name: str, traces: list[RankTrace], layout: Layout, notes: list[str]) -> Trace:
    found = paired(traces)
    offsets = clock_offsets(len(traces), found)
    merger = _Merger(traces, layout, offsets)
    for parts in found:
        if parts[0].message.op in (SEND, RECV):
            merger.add_send(parts)
        else:
            merger.add_collective(parts)
    spans = [at + one.span for at, one in zip(offsets, traces, strict=True) if one.span is not None]
    span = max(spans, default=None)
    notes = [*unsized_notes(traces, span), *notes, *_skew(traces, offsets)]
    names = [*dict.fromkeys(trace.gpu for trace in traces if trace.gpu)]
    if len(names) > 1:
        notes.append(f"The ranks ran on different GPUs: {', '.join(names)}.")
    ops, recorded = merger.ops(name, [*notes, *(note for one in traces for note in one.notes)])
    gpus, gpu_name = layout.traced[layout.traced >= 0], names[0] if names else None
    return Trace.of_recording(ops, Recording(gpus, traces[0].steps, span, recorded, gpu_name))


def _skew(traces: list[RankTrace], offsets: Floats) -> list[str]:
    """A note, if the ranks began so far apart that the job's step is none of their own."""
    spans = [trace.span / trace.steps for trace in traces if trace.span is not None]
    if not spans or offsets.max() <= _NOTABLE_SKEW * max(spans) * traces[0].steps:
        return []
    return [
        f"The ranks began up to {format_time(offsets.max())} apart, and their own steps took "
        f"{format_time(min(spans))} to {format_time(max(spans))}. The job's runs from the first "
        "start to the last end. Record more steps, so that the start counts for less."
    ]


class _Merger:
    """All ranks' nodes, one rank after another. The ops of messages are numbered after them."""

    def __init__(self, traces: list[RankTrace], layout: Layout, offsets: Floats) -> None:
        self._traces, self._layout = traces, layout
        counts = [len(trace.seconds) for trace in traces]
        self._first = np.cumsum([0, *counts]).tolist()
        self._calls: list[Call] = []
        self._numbers: dict[Hashable, int] = {}
        self._tags: dict[str, int] = {}
        self._notes: list[str] = []
        self._matrix_entries = 0
        self._matrices: dict[bytes, Operation] = {}
        self._groups_of = cache(layout.groups)
        self._gpu_of: list[int] = layout.moved(np.arange(layout.recorded_world)).tolist()
        own = [self._compute_on(gpu) if gpu >= 0 else -1 for gpu in layout.traced.tolist()]
        self._call, self._start = np.repeat(own, counts), np.repeat(offsets, counts)
        self._tag = np.hstack([ints([*map(self._tag_of, one.tags)])[one.tag] for one in traces])
        self._recorded = np.hstack([trace.seconds for trace in traces])
        self._waiting: list[int] = []
        """The nodes of sends and receives."""
        self._instant: list[int] = []
        """Those that take no time of their own."""
        self._waits = np.hstack([t.waits + at for t, at in zip(traces, self._first, strict=False)])
        self._op_of = np.where(self._call >= 0, np.arange(len(self._call)), -1)
        """The op that each node became, or −1."""
        self._added: list[tuple[int, int, float, float, float]] = []
        self._parts: list[Part] = []
        self._follows: list[tuple[int, int]] = []
        """Sends, and the nodes whose waits they share."""
        self._arrivals: list[tuple[int, int]] = []
        """Nodes, and the sends that they wait for."""
        self._held: list[int] = []
        """The nodes that receive from a rank with no trace. Their recorded time holds the wait."""

    def add_collective(self, parts: list[Part]) -> None:
        if not (kept := self._kept(parts)):
            return
        message, nodes = kept[0].message, [*map(self._node, kept)]
        groups = self._groups_of(message.group)
        if groups.shape[1] == 1:
            self._instant += nodes
            return
        operation, size = self._operation(parts, groups.shape[1])
        described = Call(operation, groups)
        if message.exchange:
            described = Call(operation, groups, algorithm_for(message.exchange), lockstep=True)
        call = self._call_of((operation.op, id(operation.shares), message.group), described)
        label = message.group.label or message.group.name
        self._op_of[nodes] = self._add(parts, call, label, size)

    def add_send(self, parts: list[Part]) -> None:
        """Its nodes stay, as moments that wait for it."""
        number, message = parts[0]
        own, peer = self._gpu_of[self._traces[number].rank or 0], self._gpu_of[message.peer]
        src, dst = (own, peer) if message.op == SEND else (peer, own)
        nodes = [*map(self._node, self._kept(parts))]
        self._waiting += nodes
        if message.op == RECV:
            self._held += nodes
            self._note(
                "Some senders are not traced, so their receives take at least the recorded time, "
                "which holds the wait for them. Give a trace of each pipeline stage."
            )
        else:
            self._instant += nodes
        if min(src, dst) < 0:
            return
        if (key := (SEND, src, dst)) not in self._numbers:
            self._call_of(key, Call(Operation(SEND), self._layout.pairs(src, dst)))
        op = self._add(parts, self._numbers[key], message.group.label, message.size)
        self._follows += [(op, node) for node in (nodes if message.blocks else nodes[:1])]
        self._arrivals += [(node, op) for node in nodes]

    def ops(self, name: str, notes: list[str]) -> tuple[Ops, Floats]:
        """The ops, and the recorded seconds of each."""
        seconds = self._recorded.copy()
        instant = np.setdiff1d(ints(self._instant), self._held)
        seconds[instant], self._tag[self._waiting] = 0.0, self._tag_of(WAIT)
        count, added = len(self._call), floats(self._added).reshape(-1, 5).T
        op_of = np.append(self._op_of, count + np.arange(added.shape[1]))
        sends, nodes = ints(self._follows).reshape(-1, 2).T
        shared = Ragged.grouped(self._waits[0], self._waits[1], count).take(nodes)
        waits = np.hstack([self._waits, [sends[shared.row_of_value], shared.values]])
        waits = op_of[np.hstack([waits, self._awaiting_sends(waits, len(op_of))])]
        waits = waits[:, (waits >= 0).all(axis=0)]
        self._refuse_a_deadlock(in_a_cycle(waits, len(op_of)) - count)
        is_kept = op_of == np.arange(len(op_of))
        later, earlier = (np.cumsum(is_kept) - 1)[waits]
        call, tag, amount, start, recorded = (
            np.append(of_nodes, of_messages)[is_kept]
            for of_nodes, of_messages in zip(
                (self._call, self._tag, seconds, self._start, seconds),
                added,
                strict=True,
            )
        )
        after = Ragged.grouped(later, earlier, len(call))
        remarks = tuple(dict.fromkeys([*notes, *self._notes]))
        ops = Ops(
            name, self._calls, [*self._tags], ints(call), ints(tag), amount, start, after, remarks
        )
        return ops, recorded

    def _awaiting_sends(self, waits: Ints, count: int) -> Ints:
        """A node waits for its sends, unless its recorded time includes them.

        Such a node runs beside them, and whatever waits for the node waits for the sends too.
        """
        arrivals = ints(self._arrivals).reshape(-1, 2).T
        is_held = np.isin(arrivals[0], self._held)
        if not is_held.any():
            return arrivals
        nodes, sends = arrivals[:, is_held]
        released = Ragged.grouped(waits[1], waits[0], count).take(nodes)
        return np.hstack([arrivals[:, ~is_held], [released.values, sends[released.row_of_value]]])

    def _operation(self, parts: list[Part], ranks: int) -> tuple[Operation, float]:
        message = parts[0].message
        recorded_ranks = len(message.group.ranks or range(self._layout.recorded_world))
        size = max(part.message.size for part in parts) * (
            recorded_ranks if message.is_shard else 1
        )
        if message.exchange:
            return operation_for(message.exchange, ranks), size
        if message.op in ("gather", "scatter"):
            return self._rooted(message.op, ranks, size)
        if message.op != "all_to_all":
            return Operation(message.op), size
        if all(_is_even(part, size) for part in parts):
            return Operation(message.op), size
        is_whole = len(parts) == ranks == recorded_ranks and ranks**2 <= _MAX_MATRIX_ENTRIES
        if is_whole and (uneven := self._uneven([_row(part, ranks) for part in parts])):
            if any(part.message.splits is None for part in parts):
                self._note(
                    "Some all-to-alls have no whole list of split sizes. Each rank's bytes go "
                    "evenly to all."
                )
            return uneven
        self._note("Some uneven all-to-alls are timed as even ones of the largest rank's size.")
        return Operation(message.op), size

    def _rooted(self, op: str, ranks: int, size: float) -> tuple[Operation, float]:
        """A gather of `size` from each rank, or a scatter of `size` in all, as an all-to-all."""
        if ranks**2 > _MAX_MATRIX_ENTRIES:
            raise TooLargeError(f"Gathers and scatters on {ranks:,} ranks are too large to time.")
        self._note("Gathers and scatters are timed as all-to-alls to or from a group's first rank.")
        matrix = np.zeros((ranks, ranks))
        matrix[:, 0] = size
        operation, size = check_matrix(matrix if op == "gather" else matrix.T / ranks, ranks)
        return self._matrices.setdefault(_key(operation), operation), size

    def _uneven(self, rows: list[Floats]) -> tuple[Operation, float] | None:
        """The all-to-all of these bytes, unless there are too many different ones already."""
        operation, size = check_matrix(rows, len(rows))
        if (key := _key(operation)) not in self._matrices:
            self._matrix_entries += len(rows) ** 2
            if self._matrix_entries > _MAX_MATRIX_ENTRIES or len(self._matrices) >= _MAX_MATRICES:
                return None
        return self._matrices.setdefault(key, operation), size

    def _add(self, parts: list[Part], call: int, tag: str, size: float) -> int:
        """The last rank to arrive waited for no other, so its time is the recorded one."""
        nodes = [*map(self._node, parts)]
        recorded, start = min(map(self._recorded.item, nodes)), self._start.item(nodes[0])
        self._added.append((call, self._tag_of(tag), size, start, recorded))
        self._parts.append(parts[0])
        return len(self._call) + len(self._added) - 1

    def _refuse_a_deadlock(self, cycle: Ints) -> None:
        if cycle.size:
            some = [described(self._traces, self._parts[op]) for op in cycle[cycle >= 0][:3]]
            raise InputError(
                f"The ranks wait for each other in a cycle, through {' and '.join(some)}. "
                "Ranks must issue their collectives in one order."
            )

    def _kept(self, parts: list[Part]) -> list[Part]:
        return [part for part in parts if self._layout.traced[part.trace] >= 0]

    def _node(self, part: Part) -> int:
        return int(self._first[part.trace] + part.message.node)

    def _compute_on(self, gpu: int) -> int:
        return self._call_of(gpu, Call(COMPUTE, self._layout.stands_for[gpu][None]))

    def _call_of(self, key: Hashable, call: Call) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self._calls)
            self._calls.append(call)
        return self._numbers[key]

    def _tag_of(self, tag: str) -> int:
        return self._tags.setdefault(tag, len(self._tags))

    def _note(self, note: str) -> None:
        if note not in self._notes:
            self._notes.append(note)


def _key(operation: Operation) -> bytes:
    return floats(() if operation.shares is None else operation.shares).tobytes()


def _is_even(part: Part, size: float) -> bool:
    splits = part.message.splits
    return part.message.size == size and (splits is None or not np.ptp(splits))


def _row(part: Part, ranks: int) -> Floats:
    splits = part.message.splits
    return np.full(ranks, part.message.size / ranks) if splits is None else splits
