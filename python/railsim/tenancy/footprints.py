"""Routes a job's loop on its GPUs, times it alone, and notes what it asks of each shared link."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from railsim._base.columns import Floats, Ints, floats, ints, sums
from railsim._base.errors import NoRouteError
from railsim.collectives.backends import protocol_choices
from railsim.collectives.request import Call
from railsim.collectives.tuner import Choice, Tuner, signature
from railsim.engine.lowering import Lowered, Settings, lower
from railsim.engine.playback import transfers_of
from railsim.engine.transfers import Timeline, Transfers, run
from railsim.fabric import Cluster
from railsim.schedules.protocol import Protocol
from railsim.schedules.tasks import Tasks
from railsim.schedules.traffic import SWITCH, Pattern
from railsim.tenancy.loops import Loop
from railsim.workloads.simulator import _assembled_around_gaps as assembled_on

# With more transfers than this, a job is taken to fill each of its links at some moment.
_FEW_TRANSFERS = 200
_GPUS_REMEMBERED = 100_000


@dataclass(frozen=True, eq=False)
class Footprint:
    """One round of a loop as the engine plays it, on classes of links that are the job's own."""

    transfers: Transfers
    time: float
    """Of a round, with no other job on the cluster."""
    links: Ints
    """Those that other jobs may use too, in ascending order."""
    class_of: Ints
    """Of each of those links."""
    peak: Floats
    """Per class: the most that the job ever takes of a link, as a share of it."""


class _Written(NamedTuple):
    """A loop's tasks and patterns, as they were written for some GPUs."""

    gpus: Ints
    patterns: list[Pattern]
    tasks: Tasks
    protocols: list[Protocol]
    counts: Floats
    """Per task: how many times in a row it runs."""


class Footprints:
    """Routes job after job. Those of one loop and one shape keep the first one's schedules."""

    def __init__(self, cluster: Cluster, settings: Settings) -> None:
        self._cluster, self._settings = cluster, settings
        self._tuner = _QuickTuner(cluster, settings)
        self._written: LRUCache[Hashable, _Written] = LRUCache(
            _GPUS_REMEMBERED, lambda one: len(one.gpus)
        )
        fabric = cluster.fabric
        # A GPU's links to switches are its own job's, unless others forward through it.
        is_port = (np.minimum(fabric.src, fabric.dst) < fabric.n_gpus) & cluster.is_clos
        self._may_be_shared = ~is_port | (cluster.domain.nics < cluster.domain.size)

    def of(self, loop: Loop, gpus: Ints) -> Footprint:
        """Raises `NoRouteError` if some of the loop's traffic cannot flow between these GPUs."""
        written, lowered = self._routed(loop, gpus)
        kinds, transfers = transfers_of(lowered, written.tasks, written.protocols, every_link=True)
        counts = np.ones(len(transfers.size))
        counts[: len(kinds.values)] = written.counts[kinds.rows]
        sizes, latencies = transfers.size * counts, transfers.latency * counts
        transfers = replace(transfers, size=sizes, latency=latencies)
        timeline = run(transfers)
        shared = np.flatnonzero(self._may_be_shared[lowered.link])
        shared = shared[np.argsort(lowered.link[shared])]
        return Footprint(
            transfers,
            time=float(timeline.arrived.max()),
            links=lowered.link[shared],
            class_of=lowered.class_of[shared],
            peak=_peaks(transfers, timeline) if len(shared) else floats([]),
        )

    def _routed(self, loop: Loop, gpus: Ints) -> tuple[_Written, Lowered]:
        key = loop, shape_of(self._cluster, gpus)
        if (known := self._written.get(key)) and not loop.names_links:
            to = np.full(self._cluster.n_gpus + 1, SWITCH)
            to[known.gpus] = gpus
            # Around a fault, another schedule may have a route.
            with suppress(NoRouteError):
                moved = [pattern.moved(to) for pattern in known.patterns]
                return known, lower(self._cluster, moved, self._settings)
        made = assembled_on(self._tuner, [loop.on(gpus)])
        written = _Written(
            gpus, made.patterns, made.tasks, made.protocols, loop.counts[made.op_of_task]
        )
        if len(gpus) + len(made.tasks) <= _GPUS_REMEMBERED:
            self._written[key] = written
        return written, made.lowered


class _QuickTuner(Tuner):
    """Tries out each call once inside a domain and once across, and then keeps to what won.

    Scattered jobs have groups of ever new shapes, and trials for each would take most of the time.
    """

    def __init__(self, cluster: Cluster, settings: Settings) -> None:
        super().__init__(cluster, settings)
        self._protocols: dict[Hashable, list[str]] = {}

    def choose(self, call: Call, sizes: Floats, job: Ints | None) -> tuple[list[Choice], Ints]:
        tuner, gpus = Tuner(self.cluster, self.settings), call.groups[0]
        candidate, *others = tuner.candidates(call, job)
        if others or not isinstance(call.algorithm, str):
            return tuner.choose(call, sizes, job)
        key = signature(call), sizes.tobytes(), np.ptp(self.cluster.fabric.domain_of[gpus]) > 0
        if key not in self._protocols:
            choices, which = tuner.choose(call, sizes, job)
            self._protocols[key] = [choices[number].protocols[0].name for number in which]
        options = protocol_choices(self.cluster, candidate.schedule, gpus)
        names = [protocols[0].name for protocols in options]
        which = ints([names.index(name) for name in self._protocols[key]])
        return [Choice(candidate, protocols, chunks=1) for protocols in options], which


def shape_of(cluster: Cluster, gpus: Ints) -> Hashable:
    """Equal for offers that differ only in which domains of a Clos they are in."""
    if not cluster.is_clos:
        return gpus.tobytes()
    domain, rail = np.divmod(gpus, cluster.domain.size)
    return rail.tobytes(), np.flatnonzero(np.diff(domain)).tobytes()


def _peaks(transfers: Transfers, timeline: Timeline) -> Floats:
    """Each transfer counts at the rate that it would have with no other beside it."""
    uses, classes = transfers.links, len(transfers.capacity)
    if len(uses) > _FEW_TRANSFERS:
        return np.ones(classes)
    busy, fullest = transfers.coefficient / transfers.capacity[uses.values], np.zeros(len(uses))
    np.maximum.at(fullest, uses.rows, busy)
    share, began = busy / fullest[uses.rows], timeline.began
    peak = np.zeros(classes)
    for moment in np.unique(began[uses.lengths > 0]):
        is_sending = (began <= moment) & (moment < timeline.sent)
        peak = np.maximum(peak, sums(uses.values, share * is_sending[uses.rows], classes))
    return floats(np.minimum(peak, 1.0))
