"""Places a schedule on GPUs, and times it as if nothing else ran on the cluster."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, Ragged, floats, ints
from railsim._base.errors import NoRouteError
from railsim.collectives.backends import protocol_choices
from railsim.collectives.request import Call
from railsim.engine.lowering import Lowered, lower
from railsim.engine.playback import play_tasks, transfers_of
from railsim.engine.settings import Settings
from railsim.fabric import Cluster
from railsim.fabric.reach import gpus_in_same_domains
from railsim.schedules import Schedule
from railsim.schedules.goals import SEND
from railsim.schedules.protocol import Protocol
from railsim.schedules.traffic import Exchange, Pattern

# At this size, latency is far too small to blur the time that the bytes take.
_HUGE_SIZE = 1e18
# `Candidate.likely_protocols` tries these multiples of each size.
_NEARBY_SIZES = (0.33, 0.5, 0.7, 1.0, 1.4, 2.0, 3.0)


def patterns_of(
    cluster: Cluster, schedule: Schedule, call: Call, job: Ints | None
) -> list[Pattern]:
    """Places the schedule's patterns on the call's GPUs. `job` lists all the GPUs of their job."""
    patterns = [traffic.pattern.onto(call.groups) for traffic in schedule.traffic]
    if call.lockstep:
        patterns = [pattern.in_lockstep() for pattern in patterns]
    return with_relays(cluster, schedule, patterns, call.groups, job)


def with_relays(
    cluster: Cluster, schedule: Schedule, patterns: list[Pattern], gpus: Ints, job: Ints | None
) -> list[Pattern]:
    """Tells the patterns which GPUs of the job share their domains, if only those GPUs may relay.

    Naming relays makes folding slower, so under `relay="nccl"` they are named only if they could
    change a route.
    """
    fabric = cluster.fabric
    is_nccl = cluster.relay == "nccl"
    is_nccl_send = is_nccl and schedule.op == SEND
    changes_rails = is_nccl_send and np.ptp(fabric.rail_of[gpus], axis=1).any()
    could_change_routes = fabric.is_damaged or schedule.by_framework or changes_rails
    if not (cluster.relay == "job" or (is_nccl and could_change_routes)):
        return patterns
    nearby = gpus_in_same_domains(cluster, gpus)
    may_relay = np.append(gpus if job is None else job, ints(cluster.standby))
    relays = nearby[np.isin(nearby, may_relay)]
    changes: dict[str, Any] = {
        "job": relays,
        "forwards_anywhere": is_nccl and schedule.by_framework,
    }
    if is_nccl_send:
        # A send is a call on the communicator of its whole job.
        changes["communicators"] = Ragged.from_rows([relays])
    return [replace(pattern, **changes) for pattern in patterns]


class _StageTime(NamedTuple):
    """A stage's time as a function of the size: the highest of some straight lines."""

    per_byte: Floats
    latency: Floats

    def at(self, sizes: Floats) -> Floats:
        return floats((np.outer(sizes, self.per_byte) + self.latency).max(axis=1))


@dataclass(eq=False)
class Candidate:
    """A schedule on one group of GPUs, routed once and then timed for any size and protocol."""

    cluster: Cluster
    settings: Settings
    schedule: Schedule
    call: Call
    job: Ints | None
    refusal: NoRouteError | None = None
    """The error from routing, if the schedule has turned out to have no route."""
    _lowered: Lowered | None = None
    _stage_times: dict[tuple[Protocol, ...], list[_StageTime]] = field(default_factory=dict)

    @cached_property
    def patterns(self) -> list[Pattern]:
        return patterns_of(self.cluster, self.schedule, self.call, self.job)

    @cached_property
    def protocol_choices(self) -> list[list[Protocol]]:
        return protocol_choices(self.cluster, self.schedule, self.call.groups[0])

    @property
    def lowered(self) -> Lowered:
        # Before Python 3.12, `cached_property` would let only one thread route at a time.
        if self._lowered is None:
            self._lowered = lower(self.cluster, self.patterns, self.settings)
        return self._lowered

    def route(self) -> bool:
        """Routes the schedule unless that was tried before, and returns whether it has a route."""
        try:
            return self.refusal is None and self.lowered is not None
        except NoRouteError as refusal:
            self.refusal = refusal
            return False

    @cached_property
    def least_latency(self) -> float:
        """A lower bound that needs no routing: the longest chain of hops between domains."""

        def longest_chain(protocols: Sequence[Protocol]) -> float:
            return max(
                (traffic.pattern.steps.across - 1) * protocol.step_across
                for traffic, protocol in zip(self.schedule.traffic, protocols, strict=True)
            )

        return min(map(longest_chain, self.protocol_choices))

    def times(self, protocols: Sequence[Protocol], sizes: Floats, chunks: int = 1) -> Floats:
        """Returns the engine's time for each size."""
        if chunks > 1 or self.schedule.send_graph:
            tasks = self.schedule.tasks_in(chunks)
            scaled = (replace(tasks, size=tasks.size * size) for size in sizes)
            return floats([play_tasks(self.lowered, dag, protocols).time for dag in scaled])
        key = tuple(protocols)
        if key not in self._stage_times:
            self._stage_times[key] = self._time_stages(protocols)
        return floats(sum(stage.at(sizes) for stage in self._stage_times[key]))

    def likely_protocols(self, sizes: Floats) -> list[list[Protocol]]:
        """Returns the choices of protocols that could be fastest at any of these sizes.

        A crowd is slow to play, but under any protocol it takes only somewhat longer than its flows
        would take in lockstep. So for a crowd, the flows are first timed in lockstep at nearby
        sizes, and only the protocols that win there are kept.
        """
        has_exchange = any(isinstance(part.pattern, Exchange) for part in self.schedule.traffic)
        choices = self.protocol_choices
        if not (len(choices) > 1 and has_exchange and self.route() and self.lowered.crowds):
            return choices
        in_lockstep = replace(self, _lowered=replace(self.lowered, crowds={}), _stage_times={})
        nearby = np.outer(sizes, _NEARBY_SIZES).ravel()
        winners = np.argmin([in_lockstep.times(protocols, nearby) for protocols in choices], axis=0)
        return [choices[winner] for winner in np.unique(winners)]

    def least_per_byte(self, protocols: Sequence[Protocol]) -> float:
        """Returns the seconds that the busiest link needs for each byte of the size."""
        _, transfers = transfers_of(self.lowered, self.schedule.tasks_in(1), protocols)
        return float(transfers.busy().max(initial=0.0))

    def _time_stages(self, protocols: Sequence[Protocol]) -> list[_StageTime]:
        """Finds each stage's time for every size, from a single run.

        A stage's transfers all begin together, so the time that each takes to send grows in
        proportion to the size.
        """
        tasks = self.schedule.tasks_in(1)
        playback = play_tasks(self.lowered, replace(tasks, size=tasks.size * _HUGE_SIZE), protocols)
        transfers = playback.transfers
        sending = (playback.timeline.sent - playback.timeline.began) / _HUGE_SIZE
        latency = transfers.latency
        after_sending = np.zeros_like(sending)
        if playback.lowered.has_forwarding or any(protocol.copying for protocol in protocols):
            # Forwarding and copying count as latency in the engine, but they grow with the size.
            _, empty = transfers_of(
                playback.lowered, replace(tasks, size=tasks.size * 0), protocols
            )
            latency = empty.latency
            after_sending = (transfers.latency - latency) / _HUGE_SIZE
        # A transfer must both send its bytes and post its messages, so it gives two lines.
        limited_by_bytes = _StageTime(sending + after_sending, latency)
        limited_by_posting = _StageTime(after_sending, latency + transfers.least_time)
        stage_of = self.schedule.stage_of_traffic[tasks.protocol[playback.kinds.row_of_value]]
        return [
            _highest_lines(
                [limited_by_bytes, limited_by_posting], np.flatnonzero(stage_of == stage)
            )
            for stage in range(len(self.schedule.stages))
        ]


def _highest_lines(limits: Sequence[_StageTime], transfers: Ints) -> _StageTime:
    """Collects the lines of these transfers. Of lines with equal latency, the steepest is kept."""
    per_byte = np.hstack([limit.per_byte[transfers] for limit in limits])
    latency = np.hstack([limit.latency[transfers] for limit in limits])
    distinct_latency, index = np.unique(latency, return_inverse=True)
    steepest = np.zeros(len(distinct_latency))
    np.maximum.at(steepest, index, per_byte)
    return _StageTime(steepest, distinct_latency)
