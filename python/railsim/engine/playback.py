"""Turns a DAG of tasks into transfers, and plays them on the engine."""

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
from railsim.engine.transfers import Transfers, TransferTimes, bytes_left, play_transfers
from railsim.fabric.graph import Zone
from railsim.schedules.protocol import Protocol
from railsim.schedules.tasks import DELAY, Dependencies, Tasks

MAX_TRANSFERS = 20_000_000
# With this many uses of links or more, it pays to leave out the links that cannot fill.
_USES_WORTH_PRUNING = 500_000
_NO_KIND = -1


@dataclass(frozen=True, eq=False)
class Playback:
    """Tasks, the transfers that they became, and the engine's times for those transfers."""

    lowered: Lowered
    tasks: Tasks
    protocols: Sequence[Protocol]
    kinds: Ragged
    """For each task, the kind of flow of each of its transfers, or −1 for a delay.

    `transfers` lists these transfers first, and then the gates and joins of `_dependencies`.
    """
    transfers: Transfers
    timeline: TransferTimes

    @property
    def time(self) -> float:
        return float(self.timeline.arrived.max(initial=0.0))

    @cached_property
    def began(self) -> Floats:
        """When each task began."""
        return self.timeline.began[self.kinds.offsets[:-1]]

    @cached_property
    def sent(self) -> Floats:
        """When each task sent its last byte."""
        return self._max_by_task(self.timeline.sent)

    @cached_property
    def arrived(self) -> Floats:
        """When each task's last byte arrived."""
        return self._max_by_task(self.timeline.arrived)

    @cached_property
    def link_bytes(self) -> Floats:
        """The bytes of payload that each link of the fabric carried."""
        lowered = self.lowered
        kind = self.kinds.values
        # Delays have the kind −1, so they fall in an extra first bin that is dropped.
        by_kind = sum_by_bin(kind + 1, self.transfers.size[: len(kind)], len(lowered.size) + 1)[1:]
        by_use = by_kind[lowered.classes.row_of_value] * lowered.coefficient
        return lowered.per_link(sum_by_bin(lowered.classes.values, by_use, len(lowered.capacity)))

    @property
    def bottleneck(self) -> str:
        """The kind of the link that is busy longest. A tie goes to the lowest tier.

        It is "messages" if posting messages takes longer still, and "latency" if no link is used.
        """
        fabric = self.lowered.cluster.fabric
        busy = self.transfers.busy() * self.lowered.has_links
        if self._posting_time() > busy.max(initial=0.0):
            return "messages"
        if not busy.any():
            return "latency"
        busiest = self.lowered.example[busy >= busy.max() * (1 - 1e-9)]
        return fabric.kind_names[int(fabric.kind[busiest].min())]

    def tasks_left(self, moment: float) -> Tasks:
        """Returns what remains of the tasks at a moment, with times counted from that moment.

        A task resumes from the progress of its least advanced flow. A task that has sent
        everything becomes a delay that lasts until its data arrives.
        """
        tasks = self.tasks
        size = self.transfers.size[: len(self.kinds.values)]
        left = bytes_left(self.transfers, moment, tolerance=self.lowered.tolerance)
        share_left = np.divide(left[: len(size)], size, out=np.zeros_like(size), where=size > 0)
        is_sent = self.sent <= moment
        return replace(
            tasks,
            pattern=np.where(is_sent, DELAY, tasks.pattern),
            size=tasks.size * self._max_by_task(share_left),
            delay=np.where(is_sent, np.maximum(self.arrived - moment, 0.0), tasks.delay),
            start=np.maximum(tasks.start - moment, 0.0),
            under_way=np.maximum(moment - self.began, 0.0),
        )

    def _posting_time(self) -> float:
        """Returns the seconds during which at least one task was posting messages."""
        order = np.argsort(self.began)
        began = self.began[order]
        ended = np.maximum.accumulate(began + self._max_by_task(self.transfers.least_time)[order])
        next_began = np.append(began[1:], np.inf)
        return float((np.minimum(ended, next_began) - began).sum())

    def _max_by_task(self, by_transfer: Floats) -> Floats:
        return np.maximum.reduceat(by_transfer[: len(self.kinds.values)], self.kinds.offsets[:-1])


def play_tasks(lowered: Lowered, tasks: Tasks, protocols: Sequence[Protocol]) -> Playback:
    """Plays the tasks to their end, within `lowered.tolerance`.

    If summing equal flows turns out to have been wrong, the tasks are played again without it.
    """
    kinds, transfers = transfers_of(lowered, tasks, protocols)
    timeline = play_transfers(transfers, tolerance=lowered.tolerance)
    playback = Playback(lowered, tasks, protocols, kinds, transfers, timeline)
    if not len(lowered.summed) or _summing_was_valid(playback):
        return playback
    return play_tasks(lowered.unsummed, tasks, protocols)


def _summing_was_valid(playback: Playback) -> bool:
    """Whether each transfer of summed flows ended when the last of its flows would have ended.

    That holds if no other transfer shared a link with it while it was sending.
    """
    lowered = playback.lowered
    kind = playback.kinds.values
    began = playback.timeline.began[: len(kind)]
    sent = playback.timeline.sent[: len(kind)]
    uses = lowered.classes
    sending = np.flatnonzero((kind != _NO_KIND) & (sent > began))
    transfers_of_kind = Ragged.grouped(kind[sending], sending, len(lowered.size))
    kinds_on_class = Ragged.grouped(uses.values, uses.row_of_value, len(lowered.capacity))
    for summed_kind in lowered.summed:
        summed = transfers_of_kind[summed_kind]
        # The sum has the latency of the farthest pair, which may not be among the last to be sent.
        latency = np.fmax(lowered.latency_inside[summed_kind], lowered.latency_across[summed_kind])
        allowed_error = (lowered.settings.tolerance or np.inf) * playback.timeline.arrived[summed]
        if (allowed_error < latency).any():
            return False
        kinds_on_same_links = np.unique(kinds_on_class.take(uses[summed_kind]).values)
        on_same_links = transfers_of_kind.take(kinds_on_same_links).values
        began_before_its_end = np.searchsorted(np.sort(began[on_same_links]), sent[summed], "left")
        sent_before_its_start = np.searchsorted(
            np.sort(sent[on_same_links]), began[summed], "right"
        )
        # The count of overlapping transfers includes the summed transfer itself.
        if (began_before_its_end - sent_before_its_start > 1).any():
            return False
    return True


class _ProtocolColumns(NamedTuple):
    """The numeric fields of `Protocol`, each as a column."""

    launch: Floats
    step_inside: Floats
    step_across: Floats
    efficiency_inside: Floats
    efficiency_across: Floats
    posting: Floats
    copying: Floats
    in_flight: Floats

    @staticmethod
    def of(protocols: Sequence[Protocol]) -> "_ProtocolColumns":
        fields = _ProtocolColumns._fields
        return _ProtocolColumns(
            *(floats([getattr(protocol, name) for protocol in protocols]) for name in fields)
        )


def transfers_of(
    lowered: Lowered, tasks: Tasks, protocols: Sequence[Protocol], every_link: bool = False
) -> tuple[Ragged, Transfers]:
    """Makes a transfer for each kind of flow of each task.

    A long run leaves out the links that cannot fill, unless `every_link` is set.

    Returns:
        The kinds that each task plays, and the transfers.
    """
    kinds = _kinds_of(lowered, tasks)
    n_extra, after_sent, after_arrived = _dependencies(tasks, kinds)
    task = kinds.row_of_value
    n_transfers = len(task) + n_extra
    overheads = _ProtocolColumns.of(protocols)

    # These columns cover only the transfers that send anything.
    sending = np.flatnonzero(kinds.values != _NO_KIND)
    kind = kinds.values[sending]
    protocol = tasks.protocol[task[sending]]
    task_size = tasks.size[task[sending]]

    size = np.zeros(n_transfers)
    size[sending] = lowered.size[kind] * task_size

    latency = _padded(tasks.delay[task], n_extra)
    latency[sending] += overheads.launch[protocol] + overheads.copying[protocol] * task_size
    for hop_latency, step_overhead, steps in (
        (lowered.latency_inside, overheads.step_inside, lowered.steps_inside),
        (lowered.latency_across, overheads.step_across, lowered.steps_across),
    ):
        n_hops = np.where(np.isnan(hop_latency), 0.0, steps[lowered.pattern])
        per_hop = np.nan_to_num(hop_latency)[kind] + step_overhead[protocol]
        latency[sending] += per_hop * n_hops[kind]
    if lowered.has_forwarding:
        # A framework forwards in a second call, so the work inside domains and the work between
        # them take turns. The engine times the longer of the two, and the shorter is added here.
        pattern = lowered.pattern[kind]
        inside = lowered.forwarding_inside[pattern] / overheads.efficiency_inside[protocol]
        across = lowered.forwarding_across[pattern] / overheads.efficiency_across[protocol]
        second_launch = np.where((inside > 0) | (across > 0), overheads.launch[protocol], 0.0)
        latency[sending] += task_size * np.minimum(inside, across) + second_launch

    least_time = np.zeros(n_transfers)
    least_time[sending] = overheads.posting[protocol]
    if tasks.repeats is not None:
        size[: len(task)] *= tasks.repeats[task]
        latency[: len(task)] *= tasks.repeats[task]
        least_time[: len(task)] *= tasks.repeats[task]
    if tasks.under_way is not None:
        least_time = np.maximum(least_time - _padded(tasks.under_way[task], n_extra), 0.0)

    uses = _link_uses(lowered, kind, every_link)
    classes = lowered.classes.values[uses.values]
    n_uses = np.zeros(n_transfers, int)
    n_uses[sending] = uses.lengths
    zone = lowered.cluster.fabric.zone[lowered.example][classes]
    efficiency = _efficiency_by_zone(overheads)[zone, protocol[uses.row_of_value]]
    transfers = Transfers(
        capacity=lowered.capacity,
        size=size,
        latency=latency,
        start=_padded(tasks.start[task], n_extra),
        links=Ragged.from_lengths(classes, n_uses),
        coefficient=lowered.coefficient[uses.values] / efficiency,
        after_sent=after_sent,
        after_arrived=after_arrived,
        least_time=least_time,
        task=np.append(task, len(tasks) + np.arange(n_extra)),
        crowds=_crowds_by_transfer(lowered, kinds.values),
    )
    if lowered.cluster.fabric.packets is None:
        return kinds, transfers
    senders = _Senders(
        kind=np.full(n_transfers, _NO_KIND),
        efficiency=np.ones(n_transfers),
        in_flight=np.full(n_transfers, np.inf),
    )
    senders.kind[sending] = kind
    senders.efficiency[sending] = overheads.efficiency_across[protocol]
    senders.in_flight[sending] = overheads.in_flight[protocol]
    return kinds, _with_packet_effects(transfers, lowered, senders)


def _efficiency_by_zone(overheads: _ProtocolColumns) -> Floats:
    """Returns the share of a link's bandwidth that carries payload, by [zone, protocol]."""
    efficiency = np.tile(overheads.efficiency_across, (len(Zone), 1))
    efficiency[Zone.INSIDE] = overheads.efficiency_inside
    # The library does not drive a host's links, so they deliver their full bandwidth.
    efficiency[Zone.HOST] = 1.0
    return efficiency


def _crowds_by_transfer(lowered: Lowered, kind: Ints) -> dict[int, core.Crowd]:
    if not lowered.crowds:
        return {}
    crowded = np.flatnonzero(np.isin(kind, [*lowered.crowds])).tolist()
    return {transfer: lowered.crowds[kind[transfer]] for transfer in crowded}


class _Senders(NamedTuple):
    """For each transfer: its kind of flow, and how its library uses the network."""

    kind: Ints
    efficiency: Floats
    in_flight: Floats


def _with_packet_effects(transfers: Transfers, lowered: Lowered, senders: _Senders) -> Transfers:
    """Adds the headers, the uneven spraying and the pauses of the cluster's technology."""
    cluster = lowered.cluster
    fabric = cluster.fabric
    technology = fabric.packets
    assert technology is not None
    efficiency = senders.efficiency
    is_network = fabric.is_network[lowered.example]
    # A library's measured efficiency already includes the headers.
    if not cluster.has_overheads:
        on_wire = np.where(is_network, 1 / technology.efficiency, 1.0)[transfers.links.values]
        transfers = replace(transfers, coefficient=transfers.coefficient * on_wire)
        efficiency = efficiency * technology.efficiency
    if len(lowered.streams.kind) and technology.pause_buffer:
        lossless = Lossless(
            buffer=technology.pause_buffer,
            capacity=fabric.bandwidth,
            streams=lowered.streams,
            kind=senders.kind,
            efficiency=efficiency,
            in_flight=senders.in_flight,
        )
        return replace(transfers, lossless=lossless)
    parallel_links = lowered.sprayed_links * is_network
    if parallel_links.any() and not lowered.settings.is_hashed_on(cluster):
        return replace(transfers, spraying=Spraying.of(technology, parallel_links, efficiency))
    return transfers


def _link_uses(lowered: Lowered, kinds: Ints, every_link: bool) -> Ragged:
    """For each of `kinds`, lists its uses of links as indices into `lowered.classes.values`."""
    classes = lowered.classes
    worth_pruning = max(_USES_WORTH_PRUNING, 4 * len(classes.values))
    if every_link or classes.lengths[kinds].sum() < worth_pruning:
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
    """Lists the kinds of flow that each task plays. A task that sends nothing gets `_NO_KIND`."""
    kinds = lowered.kinds
    delay_row = len(kinds)
    rows = Ragged.from_lengths(np.append(kinds.values, _NO_KIND), np.append(kinds.lengths, 1))
    is_delay = (tasks.pattern == DELAY) | (rows.lengths[tasks.pattern] == 0)
    row_of_task = ints(np.where(is_delay, delay_row, tasks.pattern))
    refuse_too_many_transfers(int(rows.lengths[row_of_task].sum()))
    return rows.take(row_of_task)


def _dependencies(tasks: Tasks, kinds: Ragged) -> tuple[int, Ragged, Ragged]:
    """Translates the dependencies between tasks into dependencies between transfers.

    If a task of m transfers waited directly for a task of n transfers, that would take m × n
    edges. So a task with several transfers gets extra, empty transfers. Its gate waits for other
    tasks, and its own transfers wait for the gate. Other tasks wait for one of its two joins,
    which wait until all its transfers have been sent, or until all have arrived.

    Returns:
        How many empty transfers to append, and the transfers' `after_sent` and `after_arrived`.
    """
    if len(kinds.values) == len(tasks):
        return 0, tasks.after_sent, tasks.after_arrived
    has_several = kinds.lengths > 1
    task = kinds.row_of_value
    n_transfers = len(task)

    def add_nodes(is_needed: Bools) -> tuple[Ints, Ints]:
        """Returns the node that stands for each task, and the transfers behind the new nodes."""
        nonlocal n_transfers
        gets_node = has_several & is_needed
        n_added = int(gets_node.sum())
        node = kinds.offsets[:-1].copy()
        node[gets_node] = n_transfers + np.arange(n_added)
        n_transfers += n_added
        return node, np.flatnonzero(gets_node[task])

    gate, gated = add_nodes(tasks.after_sent.lengths + tasks.after_arrived.lengths > 0)

    def edges_through_joins(after: Ragged) -> list[Dependencies]:
        join, joined = add_nodes(np.bincount(after.values, minlength=len(tasks)) > 0)
        return [
            Dependencies(later=gate[after.row_of_value], earlier=join[after.values]),
            Dependencies(later=join[task[joined]], earlier=joined),
        ]

    on_sending = edges_through_joins(tasks.after_sent)
    on_arrival = edges_through_joins(tasks.after_arrived)
    on_arrival.append(Dependencies(later=gated, earlier=gate[task[gated]]))
    return (
        n_transfers - len(task),
        Dependencies.joined(on_sending).by_later(n_transfers),
        Dependencies.joined(on_arrival).by_later(n_transfers),
    )


def _padded(column: Floats, extra: int) -> Floats:
    return np.concatenate([column, np.zeros(extra)])
