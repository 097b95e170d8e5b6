"""Merges the traces of some ranks into the ops of the whole job.

A collective becomes one op, which starts when its last rank is ready. So the op does not include
the time that a rank was recorded waiting for the others. That wait arises again when the ops are
played.
"""

from collections.abc import Hashable
from functools import cache
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, Ragged, floats, ints
from railsim._base.errors import InputError, TooLargeError
from railsim._base.notes import merge_notes
from railsim._base.units import format_time
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.request import Call, check_matrix
from railsim.formats.traces.rank import RECV, WAIT, NodeWaits, RankTrace, TracedMessage
from railsim.schedules.goals import SEND
from railsim.traces.layout import ReplicaLayout
from railsim.traces.order import nodes_in_a_cycle
from railsim.traces.pairing import Participant, clock_offsets, describe_message, match_messages
from railsim.traces.token_exchanges import algorithm_for, operation_for
from railsim.traces.trace import Recording, Trace, make_trace
from railsim.traces.unsized import unsized_notes
from railsim.workloads.ops import COMPUTE, Ops

# Each distinct matrix of an uneven all-to-all is routed separately, which is slow. Beyond either of
# these limits, further all-to-alls are timed as even.
_MAX_MATRICES = 500
_MAX_MATRIX_ENTRIES = 2_000_000
# Ranks get a note if their starts differ by more than this share of the recorded time.
_NOTABLE_SKEW = 0.03


def merge_traces(
    name: str, traces: list[RankTrace], layout: ReplicaLayout, notes: list[str]
) -> Trace:
    """Builds the workload of the whole job. `notes` are added to the notes of the traces."""
    matches = match_messages(traces)
    offsets = clock_offsets(len(traces), matches)
    merger = _TraceMerger(traces, layout, offsets)
    for participants in matches:
        if participants[0].message.op in (SEND, RECV):
            merger.add_send(participants)
        else:
            merger.add_collective(participants)
    ends = [
        offset + trace.total_time
        for offset, trace in zip(offsets, traces, strict=True)
        if trace.total_time is not None
    ]
    total_time = max(ends, default=None)
    notes = [*unsized_notes(traces, total_time), *notes, *_skew_notes(traces, offsets)]
    gpu_names = [*dict.fromkeys(trace.gpu for trace in traces if trace.gpu)]
    if len(gpu_names) > 1:
        notes.append(f"The ranks ran on different GPUs: {', '.join(gpu_names)}.")
    notes += [note for trace in traces for note in trace.notes]
    ops, recorded_seconds = merger.ops(name, notes)
    recording = Recording(
        traced_gpus=layout.traced_gpus[layout.traced_gpus >= 0],
        steps=traces[0].steps,
        total_time=total_time,
        seconds=recorded_seconds,
        gpu_name=gpu_names[0] if gpu_names else None,
    )
    return make_trace(ops, recording)


def _skew_notes(traces: list[RankTrace], offsets: Floats) -> list[str]:
    """Returns a note if the ranks began so far apart that the job's step differs from theirs."""
    step_times = [
        trace.total_time / trace.steps for trace in traces if trace.total_time is not None
    ]
    if not step_times or offsets.max() <= _NOTABLE_SKEW * max(step_times) * traces[0].steps:
        return []
    return [
        f"The ranks began up to {format_time(offsets.max())} apart, and each rank's step took "
        f"{format_time(min(step_times))} to {format_time(max(step_times))}. The job's time runs "
        "from the first start to the last end. Record more steps, so that the start counts for "
        "less."
    ]


class _MessageOp(NamedTuple):
    """The op of a collective or a send. The first four fields are columns of `Ops`."""

    call: int
    tag: int
    amount: float
    start: float
    recorded_seconds: float
    first_participant: Participant


class _TraceMerger:
    """Turns the nodes and the matched messages of all traces into ops.

    The nodes are numbered one trace after another, and the ops of messages are numbered after the
    last node. A node becomes a compute op, unless the op of a collective replaces it or the replay
    drops its rank. `ops` closes the gaps that this leaves in the numbers.
    """

    def __init__(self, traces: list[RankTrace], layout: ReplicaLayout, offsets: Floats) -> None:
        self._traces = traces
        self._layout = layout
        node_counts = [len(trace.seconds) for trace in traces]
        self._first_node = np.cumsum([0, *node_counts]).tolist()
        self._calls: list[Call] = []
        self._call_numbers: dict[Hashable, int] = {}
        self._tag_numbers: dict[str, int] = {}
        self._notes: dict[str, None] = {}
        self._matrix_entries = 0
        self._operation_by_matrix: dict[bytes, Operation] = {}
        self._groups_of = cache(layout.groups)
        self._gpu_of: list[int] = layout.gpus_of(np.arange(layout.recorded_world_size)).tolist()

        # These columns have an entry for each node.
        compute_calls = [
            self._compute_call(gpu) if gpu >= 0 else -1 for gpu in layout.traced_gpus.tolist()
        ]
        self._call = np.repeat(compute_calls, node_counts)
        self._start = np.repeat(offsets, node_counts)
        self._tag = np.hstack(
            [ints([*map(self._tag_number, trace.tags)])[trace.tag] for trace in traces]
        )
        self._recorded_seconds = np.hstack([trace.seconds for trace in traces])
        self._op_of_node = np.where(self._call >= 0, np.arange(len(self._call)), -1)
        """The op that each node became, or −1 if the node is dropped."""

        self._waits = NodeWaits.joined(
            trace.waits.shifted(first_node)
            for trace, first_node in zip(traces, self._first_node, strict=False)
        )
        self._message_ops: list[_MessageOp] = []
        self._send_and_receive_nodes: list[int] = []
        self._instant_nodes: list[int] = []
        """The nodes whose recorded time is dropped, as it was spent on communication."""
        self._untraced_receives: list[int] = []
        """The nodes that receive from an untraced rank. Their time includes waiting for it."""
        self._send_starts: list[tuple[int, int]] = []
        """Pairs of a send's op and a node. The send waits for whatever the node waits for."""
        self._send_ends: list[tuple[int, int]] = []
        """Pairs of a node and the op of a send that the node waits for."""

    def add_collective(self, participants: list[Participant]) -> None:
        """Replaces the participants' nodes with a single op."""
        if not (replayed := self._replayed(participants)):
            return
        message = replayed[0].message
        nodes = [*map(self._node, replayed)]
        groups = self._groups_of(message.group)
        if groups.shape[1] == 1:
            self._instant_nodes += nodes
            return
        operation, size = self._operation_and_size(participants, groups.shape[1])
        if message.exchange:
            call = Call(operation, groups, algorithm_for(message.exchange), lockstep=True)
        else:
            call = Call(operation, groups)
        call_number = self._call_number((operation.op, id(operation.shares), message.group), call)
        tag = message.group.label or message.group.name
        self._op_of_node[nodes] = self._add_op(participants, call_number, tag, size)

    def add_send(self, participants: list[Participant]) -> None:
        """Adds the op of a send. The nodes at its ends stay, and wait for the op."""
        trace, message = participants[0]
        gpu = self._gpu_of[self._traces[trace].rank or 0]
        peer = self._gpu_of[message.peer]
        src, dst = (gpu, peer) if message.op == SEND else (peer, gpu)
        nodes = [*map(self._node, self._replayed(participants))]
        self._send_and_receive_nodes += nodes
        # A receive comes first only if its sender has no trace.
        if message.op == RECV:
            self._untraced_receives += nodes
            self._add_note(
                "Some senders are not traced, so the receives from them take at least their "
                "recorded time, which includes waiting for the sender. Give a trace of each "
                "pipeline stage."
            )
        else:
            self._instant_nodes += nodes
        if min(src, dst) < 0:
            return
        if (key := (SEND, src, dst)) not in self._call_numbers:
            self._call_number(key, Call(Operation(SEND), self._layout.pairs(src, dst)))
        op = self._add_op(participants, self._call_numbers[key], message.group.label, message.size)
        must_be_ready = nodes if message.is_blocking else nodes[:1]
        self._send_starts += [(op, node) for node in must_be_ready]
        self._send_ends += [(node, op) for node in nodes]

    def ops(self, name: str, notes: list[str]) -> tuple[Ops, Floats]:
        """Returns the ops of the job, and the recorded seconds of each op."""
        seconds = self._recorded_seconds.copy()
        seconds[np.setdiff1d(ints(self._instant_nodes), self._untraced_receives)] = 0.0
        self._tag[self._send_and_receive_nodes] = self._tag_number(WAIT)

        messages = self._message_ops
        n_nodes = len(self._call)
        op_of = np.append(self._op_of_node, n_nodes + np.arange(len(messages)))
        waits = self._with_waits_of_sends().renumbered(op_of)
        waits = waits.select((waits.waiting >= 0) & (waits.awaited >= 0))
        self._refuse_deadlock(nodes_in_a_cycle(waits, len(op_of)))

        is_kept = op_of == np.arange(len(op_of))
        waits = waits.renumbered(np.cumsum(is_kept) - 1)
        ops = Ops(
            name=name,
            calls=self._calls,
            tags=[*self._tag_numbers],
            call=np.append(self._call, ints([op.call for op in messages]))[is_kept],
            tag=np.append(self._tag, ints([op.tag for op in messages]))[is_kept],
            amount=np.append(seconds, floats([op.amount for op in messages]))[is_kept],
            start=np.append(self._start, floats([op.start for op in messages]))[is_kept],
            after=Ragged.grouped(waits.waiting, waits.awaited, int(is_kept.sum())),
            notes=merge_notes(notes, self._notes),
        )
        return ops, np.append(seconds, floats([op.recorded_seconds for op in messages]))[is_kept]

    def _with_waits_of_sends(self) -> NodeWaits:
        """Returns the traces' waits, with the waits that start and end each send.

        The node at either end of a send normally waits for the send. A receive from an untraced
        rank does not, because its recorded time already includes the send. That node runs beside
        the send, and whatever waits for the node waits for the send too.
        """
        n_nodes = len(self._call)
        sends, nodes = NodeWaits.from_pairs(self._send_starts)
        inherited = Ragged.grouped(self._waits.waiting, self._waits.awaited, n_nodes).take(nodes)
        starts = NodeWaits(sends[inherited.row_of_value], inherited.values)
        waits = NodeWaits.joined([self._waits, starts])

        ends = NodeWaits.from_pairs(self._send_ends)
        is_untraced = np.isin(ends.waiting, self._untraced_receives)
        if not is_untraced.any():
            return NodeWaits.joined([waits, ends])
        receives, sends = ends.select(is_untraced)
        n_ops = n_nodes + len(self._message_ops)
        dependents = Ragged.grouped(waits.awaited, waits.waiting, n_ops).take(receives)
        passed_on = NodeWaits(dependents.values, sends[dependents.row_of_value])
        return NodeWaits.joined([waits, ends.select(~is_untraced), passed_on])

    def _operation_and_size(
        self, participants: list[Participant], ranks: int
    ) -> tuple[Operation, float]:
        """Returns what a collective does on `ranks` ranks, and the bytes of its whole buffer."""
        message = participants[0].message
        recorded_ranks = len(message.group.ranks or range(self._layout.recorded_world_size))
        messages = [participant.message for participant in participants]
        size = max(message.size for message in messages)
        if message.is_shard:
            size *= recorded_ranks
        if message.exchange:
            return operation_for(message.exchange, ranks), size
        if message.op in ("gather", "scatter"):
            return self._gather_or_scatter(message.op, ranks, size)
        if message.op != "all_to_all" or all(_is_even(message, size) for message in messages):
            return Operation(message.op), size
        if len(messages) == ranks == recorded_ranks and ranks**2 <= _MAX_MATRIX_ENTRIES:
            rows = [_matrix_row(message, ranks) for message in messages]
            if uneven := self._uneven_all_to_all(rows):
                if any(message.splits is None for message in messages):
                    self._add_note(
                        "Some all-to-alls lack a complete list of split sizes, so each rank's "
                        "bytes are spread evenly over the group."
                    )
                return uneven
        self._add_note("Some uneven all-to-alls are timed as even ones of the largest rank's size.")
        return Operation(message.op), size

    def _gather_or_scatter(self, op: str, ranks: int, size: float) -> tuple[Operation, float]:
        """Makes an all-to-all that gathers `size` from each rank, or scatters `size` in all."""
        if ranks**2 > _MAX_MATRIX_ENTRIES:
            raise TooLargeError(f"Gathers and scatters on {ranks:,} ranks are too large to time.")
        self._add_note(
            "Gathers and scatters are timed as all-to-alls to or from a group's first rank."
        )
        matrix = np.zeros((ranks, ranks))
        matrix[:, 0] = size
        operation, size = check_matrix(matrix if op == "gather" else matrix.T / ranks, ranks)
        return self._operation_by_matrix.setdefault(_matrix_key(operation), operation), size

    def _uneven_all_to_all(self, rows: list[Floats]) -> tuple[Operation, float] | None:
        """Makes the all-to-all of a matrix of bytes, or None if there are too many matrices."""
        operation, size = check_matrix(rows, len(rows))
        known = self._operation_by_matrix
        if (key := _matrix_key(operation)) not in known:
            self._matrix_entries += len(rows) ** 2
            if self._matrix_entries > _MAX_MATRIX_ENTRIES or len(known) >= _MAX_MATRICES:
                return None
        return known.setdefault(key, operation), size

    def _add_op(self, participants: list[Participant], call: int, tag: str, size: float) -> int:
        """Adds the op of a collective or a send, and returns its number."""
        nodes = [*map(self._node, participants)]
        # The last rank to arrive waited for no other rank, so the shortest time is the op's.
        recorded = min(map(self._recorded_seconds.item, nodes))
        start = self._start.item(nodes[0])
        op = _MessageOp(call, self._tag_number(tag), size, start, recorded, participants[0])
        self._message_ops.append(op)
        return len(self._call) + len(self._message_ops) - 1

    def _refuse_deadlock(self, cycle: Ints) -> None:
        if not cycle.size:
            return
        n_nodes = len(self._call)
        examples = [
            describe_message(self._traces, self._message_ops[op - n_nodes].first_participant)
            for op in cycle[cycle >= n_nodes][:3]
        ]
        raise InputError(
            f"The ranks wait for each other in a cycle, through {' and '.join(examples)}. "
            "All ranks must issue their collectives in the same order."
        )

    def _replayed(self, participants: list[Participant]) -> list[Participant]:
        """Leaves out the participants whose replicas the replay drops."""
        gpus = self._layout.traced_gpus
        return [participant for participant in participants if gpus[participant.trace] >= 0]

    def _node(self, participant: Participant) -> int:
        return int(self._first_node[participant.trace] + participant.message.node)

    def _compute_call(self, gpu: int) -> int:
        return self._call_number(gpu, Call(COMPUTE, self._layout.represented_gpus[gpu][None]))

    def _call_number(self, key: Hashable, call: Call) -> int:
        """Returns the number of the call with this key, and adds `call` if the key is new."""
        if key not in self._call_numbers:
            self._call_numbers[key] = len(self._calls)
            self._calls.append(call)
        return self._call_numbers[key]

    def _tag_number(self, tag: str) -> int:
        return self._tag_numbers.setdefault(tag, len(self._tag_numbers))

    def _add_note(self, note: str) -> None:
        self._notes[note] = None


def _matrix_key(operation: Operation) -> bytes:
    return floats(() if operation.shares is None else operation.shares).tobytes()


def _is_even(message: TracedMessage, size: float) -> bool:
    """Whether a rank sends `size` bytes in an all-to-all, and equally many to every rank."""
    return message.size == size and (message.splits is None or not np.ptp(message.splits))


def _matrix_row(message: TracedMessage, ranks: int) -> Floats:
    """Returns the bytes that one rank of an all-to-all sends to each rank."""
    return np.full(ranks, message.size / ranks) if message.splits is None else message.splits
