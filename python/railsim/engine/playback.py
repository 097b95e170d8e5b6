"""Plays a DAG of tasks over lowered patterns on the engine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Bools, Floats, Ints, Ragged, floats, ints, sum_by_bin
from railsim._base.errors import TooLargeError
from railsim._base.extension import core
from railsim.engine.lowering import Lowered
from railsim.engine.packets import Lossless, Spraying
from railsim.engine.transfers import Timeline, Transfers, bytes_left, run
from railsim.schedules.protocol import Protocol
from railsim.schedules.tasks import DELAY, Tasks

MAX_TRANSFERS = 20_000_000
_USES_WORTH_PRUNING = 500_000


@dataclass(frozen=True, eq=False)
class Playback:
    """Tasks, the transfers that they became, and when the engine had each of those done."""

    lowered: Lowered
    tasks: Tasks
    protocols: Sequence[Protocol]
    kinds: Ragged
    """The kind of each transfer of each task, −1 for a delay. These are the first transfers."""
    transfers: Transfers
    timeline: Timeline

    @property
    def time(self) -> float:
        return float(self.timeline.arrived.max(initial=0.0))

    @cached_property
    def began(self) -> Floats:
        """When each task began."""
        return self.timeline.began[self.kinds.offsets[:-1]]

    @cached_property
    def sent(self) -> Floats:
        return self._largest(self.timeline.sent)

    @cached_property
    def arrived(self) -> Floats:
        return self._largest(self.timeline.arrived)

    @cached_property
    def link_bytes(self) -> Floats:
        """The payload on each link of the fabric."""
        lowered, kind = self.lowered, self.kinds.values
        played = sum_by_bin(kind + 1, self.transfers.size[: len(kind)], len(lowered.size) + 1)[1:]
        carried = played[lowered.classes.row_of_value] * lowered.coefficient
        return lowered.per_link(sum_by_bin(lowered.classes.values, carried, len(lowered.capacity)))

    @property
    def bottleneck(self) -> str:
        """The kind of the link that is busy longest; the lowest tier where several are.

        It is "messages" if posting them takes longer still.
        """
        fabric, busy = self.lowered.cluster.fabric, self.transfers.busy() * self.lowered.is_real
        if self._posting_time() > busy.max(initial=0.0):
            return "messages"
        if not busy.any():
            return "latency"
        busiest = self.lowered.example[busy >= busy.max() * (1 - 1e-9)]
        return fabric.kind_names[int(fabric.kind[busiest].min())]

    def tasks_left(self, moment: float) -> Tasks:
        """What remains of the tasks at a moment, to be played from then on.

        A task goes on from where its least advanced flow is. One fully sent only has to arrive.
        """
        tasks, size = self.tasks, self.transfers.size[: len(self.kinds.values)]
        left = bytes_left(self.transfers, moment, tolerance=self.lowered.tolerance)
        share = np.divide(left[: len(size)], size, out=np.zeros_like(size), where=size > 0)
        sent = self.sent <= moment
        return replace(
            tasks,
            pattern=np.where(sent, DELAY, tasks.pattern),
            size=tasks.size * self._largest(share),
            delay=np.where(sent, np.maximum(self.arrived - moment, 0.0), tasks.delay),
            start=np.maximum(tasks.start - moment, 0.0),
            under_way=np.maximum(moment - self.began, 0.0),
        )

    def _posting_time(self) -> float:
        """For how long any task was posting messages."""
        order = np.argsort(self.began)
        began = self.began[order]
        ended = np.maximum.accumulate(began + self._largest(self.transfers.least_time)[order])
        return float((np.minimum(ended, np.append(began[1:], np.inf)) - began).sum())

    def _largest(self, by_transfer: Floats) -> Floats:
        """Per task: the largest figure of its transfers."""
        return np.maximum.reduceat(by_transfer[: len(self.kinds.values)], self.kinds.offsets[:-1])


def play_tasks(lowered: Lowered, tasks: Tasks, protocols: Sequence[Protocol]) -> Playback:
    """Plays the tasks to their end, within the tolerance of the settings they were lowered with."""
    kinds, transfers = transfers_of(lowered, tasks, protocols)
    timeline = run(transfers, tolerance=lowered.tolerance)
    played = Playback(lowered, tasks, protocols, kinds, transfers, timeline)
    if not len(lowered.summed) or _sums_hold(played):
        return played
    return play_tasks(lowered.unsummed, tasks, protocols)


def _sums_hold(played: Playback) -> bool:
    """Whether each kind of summed equal flows ended when the last of them would have."""
    lowered, kind, timeline = played.lowered, played.kinds.values, played.timeline
    began, sent = timeline.began[: len(kind)], timeline.sent[: len(kind)]
    uses, moving = lowered.classes, np.flatnonzero((kind >= 0) & (sent > began))
    transfers_of_kind = Ragged.grouped(kind[moving], moving, len(lowered.size))
    kinds_on_class = Ragged.grouped(uses.values, uses.row_of_value, len(lowered.capacity))
    for summed in lowered.summed:
        own = transfers_of_kind[summed]
        # The sum has the latency of the farthest pair, which may not be among the last to be sent.
        latency = np.fmax(lowered.latency_inside[summed], lowered.latency_across[summed])
        if ((lowered.settings.tolerance or np.inf) * timeline.arrived[own] < latency).any():
            return False
        near = transfers_of_kind.take(np.unique(kinds_on_class.take(uses[summed]).values)).values
        begun = np.searchsorted(np.sort(began[near]), sent[own], side="left")
        ended = np.searchsorted(np.sort(sent[near]), began[own], side="right")
        if (begun - ended > 1).any():
            return False
    return True


def transfers_of(
    lowered: Lowered, tasks: Tasks, protocols: Sequence[Protocol], every_link: bool = False
) -> tuple[Ragged, Transfers]:
    """The kinds that each task plays, and a transfer for each of those."""
    kinds = _kinds_of(lowered, tasks)
    extra, after_sent, after_arrived = _dependencies(tasks, kinds)
    task, count = kinds.row_of_value, len(kinds.values) + extra
    moving = np.flatnonzero(kinds.values >= 0)
    kind, protocol = kinds.values[moving], tasks.protocol[task[moving]]
    table = floats([one[1:] for one in protocols]).reshape(-1, len(Protocol._fields) - 1).T
    launch, step_inside, step_across, *efficiency, posting, copying, in_flight = table

    size = np.zeros(count)
    latency = _padded(tasks.delay[task], extra)
    lengths = np.zeros(count, int)
    size[moving] = lowered.size[kind] * tasks.size[task[moving]]
    latency[moving] += launch[protocol] + copying[protocol] * tasks.size[task[moving]]
    links_latency = (lowered.latency_inside, lowered.latency_across)
    for hop, step, hops in zip(
        links_latency, (step_inside, step_across), lowered.steps.T, strict=True
    ):
        in_a_row = np.where(np.isnan(hop), 0.0, hops[lowered.pattern])
        latency[moving] += (np.nan_to_num(hop)[kind] + step[protocol]) * in_a_row[kind]

    if lowered.phases.any():
        # A framework forwards in a call of its own, so the shorter phase no longer hides.
        phases = lowered.phases[lowered.pattern[kind]].T / np.array(efficiency)[:, protocol]
        second_call = launch[protocol] * phases.any(axis=0)
        latency[moving] += tasks.size[task[moving]] * phases.min(axis=0) + second_call

    least_time = np.zeros(count)
    least_time[moving] = posting[protocol]
    if tasks.repeats is not None:
        size[: len(task)] *= tasks.repeats[task]
        latency[: len(task)] *= tasks.repeats[task]
        least_time[: len(task)] *= tasks.repeats[task]
    if tasks.under_way is not None:
        least_time = np.maximum(least_time - _padded(tasks.under_way[task], extra), 0.0)

    uses = _uses(lowered, kind, every_link)
    lengths[moving], classes = uses.lengths, lowered.classes.values[uses.values]
    # A host's links are no concern of the library's, and carry all that their figures say.
    by_zone = np.array([efficiency[0], efficiency[1], efficiency[1], np.ones(len(protocols))])
    zone = lowered.cluster.fabric.zone[lowered.example][classes]
    transfers = Transfers(
        capacity=lowered.capacity,
        size=size,
        latency=latency,
        start=_padded(tasks.start[task], extra),
        links=Ragged.from_lengths(classes, lengths),
        coefficient=lowered.coefficient[uses.values] / by_zone[zone, protocol[uses.row_of_value]],
        after_sent=after_sent,
        after_arrived=after_arrived,
        least_time=least_time,
        task=np.append(task, len(tasks) + np.arange(extra)),
        crowds=_crowds_by_transfer(lowered, kinds.values),
    )
    if lowered.cluster.fabric.packets is None:
        return kinds, transfers
    senders = _Senders(np.full(count, -1), np.ones(count), np.full(count, np.inf))
    senders.kind[moving], senders.in_flight[moving] = kind, in_flight[protocol]
    senders.efficiency[moving] = efficiency[1][protocol]
    return kinds, _in_packets(transfers, lowered, senders)


def _crowds_by_transfer(lowered: Lowered, kind: Ints) -> dict[int, core.Crowd]:
    in_crowds = np.flatnonzero(np.isin(kind, [*lowered.crowds])).tolist() if lowered.crowds else []
    return {transfer: lowered.crowds[kind[transfer]] for transfer in in_crowds}


class _Senders(NamedTuple):
    """By transfer: its kind, and what its library does on the network."""

    kind: Ints
    efficiency: Floats
    in_flight: Floats


def _in_packets(transfers: Transfers, lowered: Lowered, senders: _Senders) -> Transfers:
    """The transfers with the headers, the uneven spraying and the pauses of their technology."""
    cluster, efficiency = lowered.cluster, senders.efficiency
    fabric, technology = cluster.fabric, cluster.fabric.packets
    assert technology is not None
    is_network = fabric.is_network[lowered.example]
    # A library's measured efficiency has the headers in it already.
    if not cluster.has_overheads:
        on_wire = np.where(is_network, 1 / technology.efficiency, 1.0)[transfers.links.values]
        transfers = replace(transfers, coefficient=transfers.coefficient * on_wire)
        efficiency = efficiency * technology.efficiency
    if len(lowered.streams.kind) and technology.pause_buffer:
        network = technology.pause_buffer, fabric.bandwidth, lowered.streams
        lossless = Lossless(*network, senders.kind, efficiency, senders.in_flight)
        return replace(transfers, lossless=lossless)
    parallel = lowered.sprayed_links * is_network
    if parallel.any() and not lowered.settings.is_hashed_on(cluster):
        return replace(transfers, spraying=Spraying.of(technology, parallel, efficiency))
    return transfers


def _uses(lowered: Lowered, kinds: Ints, every_link: bool) -> Ragged:
    """The places of each kind's uses. A long run leaves out those of links that cannot fill."""
    classes = lowered.classes
    if every_link or classes.lengths[kinds].sum() < max(
        _USES_WORTH_PRUNING, 4 * len(classes.values)
    ):
        return classes.positions_of(kinds)
    kept = np.flatnonzero(lowered.can_fill[classes.values])
    return Ragged(kept, np.searchsorted(kept, classes.offsets)).take(kinds)


def refuse_too_many_transfers(count: int) -> None:
    if count > MAX_TRANSFERS:
        raise TooLargeError(
            f"This run would play {count:,} transfers, and the limit is {MAX_TRANSFERS:,}. "
            "Use routing='spray', or fewer ops or GPUs."
        )


def _kinds_of(lowered: Lowered, tasks: Tasks) -> Ragged:
    """The kinds that each task plays. One with nothing to send has the one kind −1."""
    kinds = lowered.kinds
    with_delay = Ragged.from_lengths(np.append(kinds.values, -1), np.append(kinds.lengths, 1))
    is_delay = (tasks.pattern < 0) | (with_delay.lengths[tasks.pattern] == 0)
    rows = ints(np.where(is_delay, len(kinds), tasks.pattern))
    refuse_too_many_transfers(int(with_delay.lengths[rows].sum()))
    return with_delay.take(rows)


def _dependencies(tasks: Tasks, kinds: Ragged) -> tuple[int, Ragged, Ragged]:
    """How many delays to add to the transfers, and whose sending and arrival each one awaits.

    A task of many transfers waits at one gate, and is waited for at one join of each sort.
    """
    if len(kinds.values) == len(tasks):
        return 0, tasks.after_sent, tasks.after_arrived
    many, task, count = kinds.lengths > 1, kinds.row_of_value, len(kinds.values)
    transfer = np.arange(count)

    def add_nodes(wanted: Bools) -> tuple[Ints, Bools]:
        nonlocal count
        nodes, added = kinds.offsets[:-1].copy(), many & wanted
        nodes[added] = count + np.arange(added.sum())
        count += int(added.sum())
        return nodes, added[task]

    gate, gated = add_nodes(tasks.after_sent.lengths + tasks.after_arrived.lengths > 0)
    edges = []
    for after in (tasks.after_sent, tasks.after_arrived):
        join, joined = add_nodes(np.bincount(after.values, minlength=len(tasks)) > 0)
        waiting = [gate[after.row_of_value], join[task[joined]]]
        edges.append((waiting, [join[after.values], transfer[joined]]))
    edges[1][0].append(transfer[gated])
    edges[1][1].append(gate[task[gated]])
    sent, arrived = (Ragged.grouped(np.hstack(a), np.hstack(b), count) for a, b in edges)
    return count - len(transfer), sent, arrived


def _padded(column: Floats, extra: int) -> Floats:
    return np.concatenate([column, np.zeros(extra)])
