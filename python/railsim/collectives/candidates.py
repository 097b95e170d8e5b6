"""The schedules that could serve a call, and how long each takes alone."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from railsim._base.columns import Floats, Ints, Ragged, floats, ints
from railsim._base.errors import InputError, NoRouteError
from railsim.collectives.algorithms import ALGORITHMS, algorithms_for
from railsim.collectives.backends import BACKENDS, BORDER_BACKENDS, protocol_choices
from railsim.collectives.nccl import nccl_has
from railsim.collectives.rank_grid import DoesNotApplyError, RankGrid
from railsim.collectives.request import Call
from railsim.engine.lowering import Lowered, lower
from railsim.engine.playback import play_tasks, transfers_of
from railsim.engine.settings import Settings
from railsim.fabric import Cluster
from railsim.fabric.reach import may_need_framework, neighbours
from railsim.schedules import Schedule
from railsim.schedules.goals import PAIRWISE, SEND
from railsim.schedules.protocol import Protocol
from railsim.schedules.traffic import Exchange, Pattern

_MAX_DIRECT_RANKS = 64
IN_PHASES = ("hierarchical", "two_phase")
# At this size latency is far too small to blur the time that the bytes take.
_HUGE = 1e18
_OVER_LOCK_STEP = (0.33, 0.5, 0.7, 1.0, 1.4, 2.0, 3.0)


def schedules_for(cluster: Cluster, call: Call, job: Ints | None) -> list[Schedule]:
    """The schedules worth trying for the call's first group, in order of preference."""
    gpus, (op, _, _, without), given = call.groups[0], call.operation, call.algorithm
    if isinstance(given, Schedule):
        _check_partitions(cluster, given, gpus)
        if given.send_graph or given.algorithm != "in_switch":
            return [given.on(cluster.fabric, gpus)]
        # It sums in the switches that its ranks hang from, so it is written anew for these.
        given = "in_switch"
    if cluster.border is None and (given in BACKENDS or without):
        asked = "without" if without else f"algorithm={given!r}"
        raise DoesNotApplyError(
            f"{asked} is for traffic between vendors, and {cluster.name} has one. "
            "Leave it out, or join clusters with rs.mixed."
        )
    grid = RankGrid.of(cluster, gpus, job)
    # Within one partition a border's backend has nothing to carry, and leaves it to the library.
    if given == "auto" or (given in BORDER_BACKENDS and not grid.partitions):
        names = tried_by_auto(cluster, op, gpus)
        if cluster.has_overheads:
            names = [name for name in names if _library_has(name, op, grid)]
    else:
        _check_name(cluster, given, op, gpus)
        names = [given]
    schedules, refusals = [], []
    for name in names:
        try:
            schedules += ALGORITHMS[name].schedules(call.operation, grid)
        except DoesNotApplyError as refusal:
            refusals.append(refusal)
    if not schedules:
        raise refusals[0]
    return schedules


def fallbacks_for(cluster: Cluster, call: Call, job: Ints | None) -> Iterator[list[Schedule]]:
    """What a framework can build from NCCL's calls, where none of `schedules_for` has a route.

    If all domains have as many ranks, it first tries phases among those: inside each domain, and
    along each rail. Where they do not serve, GPUs of the job forward each message with no route.
    """
    _, per_domain = np.unique_counts(cluster.fabric.domain_of[call.groups[0]])
    is_grid = not np.ptp(per_domain) and len(cluster.partitions_of(call.groups)) == 1
    if call.algorithm == "auto" and is_grid:
        for name in (name for name in IN_PHASES if call.operation.op in ALGORITHMS[name].ops):
            with suppress(DoesNotApplyError):
                yield by_framework(schedules_for(cluster, call._replace(algorithm=name), job))
    yield by_framework(schedules_for(cluster, call, job))


def has_fallbacks(cluster: Cluster, call: Call) -> bool:
    """An algorithm of NCCL's or DeepEP's that was asked for by name runs as it is or not at all."""
    names = ("auto", *IN_PHASES, *BACKENDS)
    return call.algorithm in names and may_need_framework(cluster, call.groups[0])


def by_framework(schedules: list[Schedule]) -> list[Schedule]:
    return [replace(schedule, by_framework=True) for schedule in schedules]


def tried_by_auto(cluster: Cluster, op: str, gpus: Ints) -> list[str]:
    """The algorithms that `auto` chooses among, where no library narrows them to its own."""
    if len(cluster.partitions_of(gpus)) > 1:
        return list(BORDER_BACKENDS)
    may_pay = {
        # PAT only saves some of a library's overheads.
        "pat": cluster.has_overheads,
        # Libraries gather pair by pair only where every pair has links of its own.
        "direct": op in PAIRWISE or (len(gpus) <= _MAX_DIRECT_RANKS and cluster.is_plain_graph),
        "spanning_trees": _is_irregular(cluster, gpus),
    }
    return [name for name in algorithms_for(op) if may_pay.get(name, True)]


def _is_irregular(cluster: Cluster, gpus: Ints) -> bool:
    """Whether these ranks are joined by something other than a domain's own links or a Clos."""
    leaves_a_domain = np.ptp(cluster.fabric.domain_of[gpus]) > 0
    return cluster.is_plain_graph or (bool(leaves_a_domain) and not cluster.is_clos)


def patterns_of(
    cluster: Cluster, schedule: Schedule, call: Call, job: Ints | None
) -> list[Pattern]:
    """The schedule's patterns on the call's GPUs. `job` has all the GPUs of their job."""
    patterns = [traffic.pattern.onto(call.groups) for traffic in schedule.traffic]
    if call.lockstep:
        patterns = [pattern.in_lock_step() for pattern in patterns]
    return with_relays(cluster, schedule, patterns, call.groups, job)


def with_relays(
    cluster: Cluster, schedule: Schedule, patterns: list[Pattern], gpus: Ints, job: Ints | None
) -> list[Pattern]:
    """Tells patterns which GPUs of their job stand beside theirs, where only those may relay.

    Under NCCL's rule that is left out where it changes no route, since it makes folding slower.
    """
    fabric, is_nccl = cluster.fabric, cluster.relay == "nccl"
    is_send = is_nccl and schedule.op == SEND
    changes_rails = is_send and np.ptp(fabric.rail_of[gpus], axis=1).any()
    is_needed = fabric.is_damaged or schedule.by_framework or changes_rails
    if not (cluster.relay == "job" or (is_nccl and is_needed)):
        return patterns
    nearby = neighbours(cluster, gpus)
    relays = nearby[np.isin(nearby, np.append(gpus if job is None else job, ints(cluster.standby)))]
    # A send is a call on the communicator of its whole job.
    changes: dict[str, Any] = {"communicators": Ragged.from_rows([relays])} if is_send else {}
    changes |= {"job": relays, "forwards_anywhere": is_nccl and schedule.by_framework}
    return [replace(pattern, **changes) for pattern in patterns]


@dataclass(eq=False)
class Candidate:
    """A schedule on one group of GPUs, routed once and then timed for any size and protocol."""

    cluster: Cluster
    settings: Settings
    schedule: Schedule
    call: Call
    job: Ints | None
    refusal: NoRouteError | None = None
    """Why it cannot run, if routing has shown that."""
    _lowered: Lowered | None = None
    _lines: dict[tuple[Protocol, ...], list[Floats]] = field(default_factory=dict)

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
        """Routes it, unless that was tried before, and says whether it can run."""
        try:
            return self.refusal is None and self.lowered is not None
        except NoRouteError as refusal:
            self.refusal = refusal
            return False

    @cached_property
    def least_latency(self) -> float:
        """The seconds that its longest chain of hops between domains takes, known unrouted."""

        def longest_chain(protocols: Sequence[Protocol]) -> float:
            chains = zip(self.schedule.traffic, protocols, strict=True)
            return max((one.pattern.steps.across - 1) * under.step_across for one, under in chains)

        return min(map(longest_chain, self.protocol_choices))

    def times(self, protocols: Sequence[Protocol], sizes: Floats, chunks: int = 1) -> Floats:
        """The engine's time for each size, alone on the cluster."""
        if chunks > 1 or self.schedule.send_graph:
            tasks = self.schedule.tasks_in(chunks)
            sized = (replace(tasks, size=tasks.size * size) for size in sizes)
            return floats([play_tasks(self.lowered, one, protocols).time for one in sized])
        lines = self._lines_under(tuple(protocols))
        return floats(sum((np.outer(sizes, slope) + wait).max(axis=1) for slope, wait in lines))

    def likely_protocols(self, sizes: Floats) -> list[list[Protocol]]:
        """The choices of protocols that could be fastest at any of these sizes.

        A crowd is slow to play, but it takes only somewhat longer than its flows would in lock
        step, under any protocol. So it has the protocols that win for those at like sizes.
        """
        has_exchange = any(isinstance(one.pattern, Exchange) for one in self.schedule.traffic)
        choices = self.protocol_choices
        if not (len(choices) > 1 and has_exchange and self.route() and self.lowered.crowds):
            return choices
        summed = replace(self, _lowered=replace(self.lowered, crowds={}), _lines={})
        like = np.outer(sizes, _OVER_LOCK_STEP).ravel()
        winners = np.argmin([summed.times(protocols, like) for protocols in choices], axis=0)
        return [choices[winner] for winner in np.unique(winners)]

    def least_per_byte(self, protocols: Sequence[Protocol]) -> float:
        """The seconds that its busiest link needs for each byte of the size."""
        _, transfers = transfers_of(self.lowered, self.schedule.tasks_in(1), protocols)
        return float(transfers.busy().max(initial=0.0))

    def _lines_under(self, protocols: tuple[Protocol, ...]) -> list[Floats]:
        """For each stage, the seconds a byte and the latency of the transfers that may end it.

        A stage's transfers all begin together, so the time that each takes to send grows in
        proportion to the size. One run then gives the time for every size.
        """
        if protocols not in self._lines:
            tasks = self.schedule.tasks_in(1)
            played = play_tasks(self.lowered, replace(tasks, size=tasks.size * _HUGE), protocols)
            task, timeline, transfers = played.kinds.row_of_value, played.timeline, played.transfers
            sending = (timeline.sent - timeline.began) / _HUGE
            latency, in_turn = transfers.latency, np.zeros_like(sending)
            if played.lowered.phases.any() or any(one.copying for one in protocols):
                # Forwarding and copying come after the sending, and grow with the size too.
                empty = replace(tasks, size=tasks.size * 0)
                latency = transfers_of(played.lowered, empty, protocols)[1].latency
                in_turn = (transfers.latency - latency) / _HUGE
            # A transfer is sent once its bytes are, and its messages have been posted.
            slope = np.array([sending + in_turn, in_turn])
            wait = np.array([latency, latency + transfers.least_time])
            stage, lines = self.schedule.stage_of[tasks.protocol[task]], []
            for number in range(len(self.schedule.stages)):
                own = np.flatnonzero(stage == number)
                waits, which = np.unique(wait[:, own].ravel(), return_inverse=True)
                slopes = np.zeros(len(waits))
                np.maximum.at(slopes, which, slope[:, own].ravel())
                lines.append(np.array([slopes, waits]))
            self._lines[protocols] = lines
        return self._lines[protocols]


def _library_has(name: str, op: str, grid: RankGrid) -> bool:
    domains = len(grid.by_domain)
    return bool(nccl_has(name, op, domains, meshed=grid.meshed, sharp=grid.network_reduces))


def _check_name(cluster: Cluster, name: str, op: str, gpus: Ints) -> None:
    numbers = cluster.partitions_of(gpus)
    if len(numbers) > 1 and not ALGORITHMS[name].crosses_vendors:
        vendors = ", ".join(cluster.partitions[number].domain.gpu.vendor for number in numbers)
        raise DoesNotApplyError(
            f"algorithm={name!r} belongs to a vendor's own library, which runs only "
            f"inside that vendor's cluster, and the ranks span {len(numbers)} ({vendors}). "
            f"Use {', '.join(BACKENDS)} or auto, or ranks within one part."
        )
    if op not in ALGORITHMS[name].ops:
        raise DoesNotApplyError(
            f"algorithm={name!r} has no {op}. Use {', '.join(algorithms_for(op))} or auto."
        )


def _check_partitions(cluster: Cluster, schedule: Schedule, gpus: Ints) -> None:
    """Refuses a built-in algorithm's schedule on ranks in other partitions than its own."""
    if schedule.partition_of is None:
        if schedule.algorithm in BACKENDS and cluster.border is None:
            raise InputError(
                f"A {schedule.algorithm} schedule passes the hosts of a mixed cluster, and "
                f"{cluster.name} is not one. Play it on one from rs.mixed."
            )
        if not schedule.send_graph:
            _check_name(cluster, schedule.algorithm, schedule.op, gpus)
    elif not np.array_equal(cluster.fabric.partition_of[gpus], schedule.partition_of):
        raise InputError(
            f"This {schedule.algorithm} schedule has its ranks in other parts than these. "
            "Play it on a mixed cluster whose parts hold the same ranks."
        )
