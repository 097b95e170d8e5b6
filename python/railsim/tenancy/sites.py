"""Finds a job GPUs on which its traffic has routes, and how fast it runs there alone."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from railsim._base.columns import Ints, sum_by_bin
from railsim._base.errors import NoRouteError
from railsim.fabric import Cluster
from railsim.tenancy.jobs import Program
from railsim.tenancy.placement import FreeGpus
from railsim.tenancy.reference import Reference, shareable
from railsim.tenancy.rounds import played_whole, serving_on
from railsim.workloads import Run, Settings
from railsim.workloads.loops import LoopPlayer, shape_of
from railsim.workloads.ops import Ops

_MAX_REMEMBERED, _MAX_LOOPS = 10_000, 200
# A round is played whole again where its loop's time is further than this from all known ones.
_NEAR = 1.15


class Site(NamedTuple):
    gpus: Ints
    slowdown: float
    """Against the reference, with no other job on the cluster."""
    round_alone: Run | None
    """Of the job's loop. None if it has no traffic outside one healthy domain."""


class Needs(NamedTuple):
    """What is known of a program before any of its jobs is placed."""

    width: int
    """The GPUs that it takes of each domain: the most at which it has routes, when alone."""
    refusal: str | None
    """Why it can never be placed, if so."""


class _Offer(NamedTuple):
    """GPUs on which a program has routes."""

    gpus: Ints
    round_alone: Run | None


class Sites:
    def __init__(
        self,
        cluster: Cluster,
        settings: Settings,
        reference: Reference,
        alike: Reference | None = None,
    ) -> None:
        """`alike` is a reference of the cluster's own servers, where several clusters share one."""
        self._cluster = cluster = shareable(cluster)
        self._settings, self.reference = settings, reference
        # A loop holds times of compute and a plan, so it must come from servers like these.
        is_alike = _servers(reference.cluster) == _servers(cluster)
        self._alike = reference if is_alike else alike or Reference.of(cluster.domain, cluster)
        self._loops, self._empty = LoopPlayer(cluster, settings), FreeGpus(cluster)
        self._needs: dict[Program, Needs] = {}
        self._whole_times: dict[Hashable, dict[float, float]] = {}
        self._routeless: LRUCache[Hashable, bool] = LRUCache(_MAX_REMEMBERED)
        self._serving: LRUCache[Hashable, Ops] = LRUCache(_MAX_LOOPS)
        fabric = cluster.fabric
        ports = sum_by_bin(fabric.src, fabric.bandwidth * fabric.is_outside, fabric.n_nodes)
        self._cut_off = np.flatnonzero((ports[fabric.gateway] == 0) & fabric.is_outside.any())
        is_harmed = (fabric.bandwidth != fabric.nominal) & ~fabric.is_outside
        harmed = np.minimum(fabric.src, fabric.dst)[is_harmed]
        harmed = harmed[fabric.gpu_speed[np.minimum(harmed, fabric.n_gpus - 1)] > 0]
        self._is_sound = (fabric.gpu_speed == 1) & (not cluster.is_plain_graph)
        self._is_sound &= ~np.isin(fabric.domain_of, harmed // cluster.domain.size)

    def needs(self, program: Program) -> Needs:
        if program not in self._needs:
            self._needs[program] = self._found(program)
        return self._needs[program]

    def find(self, program: Program, free: FreeGpus) -> Site | None:
        if not (offer := self._first_offer(program, self.needs(program).width, free)):
            return None
        usual = self.reference.baseline(program).time
        slowdown = self._round_time(program, offer) / usual if usual else 1.0
        # Equal times that were summed in another order differ in their last digits.
        return Site(offer.gpus, round(slowdown, 12), offer.round_alone)

    def _round_time(self, program: Program, offer: _Offer) -> float:
        """The time of a whole round, from playing it here, or from a site with a like loop time."""
        speed = float(self._cluster.fabric.gpu_speed[offer.gpus].min())
        key = program, speed, offer.round_alone is None
        known = self._whole_times.setdefault(key, {})
        loop_time = (offer.round_alone.time if offer.round_alone else 0.0) or 1.0
        distances = {time: max(time / loop_time, loop_time / time) for time in known}
        if distances and distances[nearest := min(distances, key=distances.__getitem__)] <= _NEAR:
            return known[nearest] * loop_time / nearest
        known[loop_time] = played_whole(program, self._cluster, self._settings, offer.gpus).time
        return known[loop_time]

    def _first_offer(self, program: Program, width: int, free: FreeGpus) -> _Offer | None:
        """The first of the offers that has routes. The last ones avoid GPUs with no working NIC."""

        def first() -> _Offer | None:
            routed = (self._routed(program, gpus) for gpus in free.offers(program.gpus, width))
            return next(filter(None, routed), None)

        if (offer := first()) or not len(self._cut_off):
            return offer
        with free.without(self._cut_off):
            return first()

    def _routed(self, program: Program, gpus: Ints) -> _Offer | None:
        cluster, size = self._cluster, self._cluster.domain.size
        is_in_one_domain = gpus[0] // size == gpus[-1] // size
        if len(gpus) == 1 or (is_in_one_domain and self._is_sound[gpus].all()):
            return _Offer(gpus, None)
        # In a healthy Clos, whether there are routes depends only on the rails in each domain.
        key = program, gpus.tobytes() if cluster.fabric.is_damaged else shape_of(cluster, gpus)
        if key in self._routeless:
            return None
        try:
            return _Offer(gpus, self._loops.play(self._loop(program, gpus), gpus))
        except NoRouteError:
            self._routeless[key] = True
            return None

    def _loop(self, program: Program, gpus: Ints) -> Ops:
        if not program.is_usual_serving:
            return self._alike.baseline(program).loop
        if (key := (program, shape_of(self._cluster, gpus))) not in self._serving:
            self._serving[key] = serving_on(program, self._cluster, gpus)
        return self._serving[key]

    def _found(self, program: Program) -> Needs:
        gpus = program.gpus
        for width in self._empty.widths(gpus):
            if self._first_offer(program, width, self._empty):
                return Needs(width, None)
        cause = f"its traffic has no route on any {gpus:,} GPUs that it could be given"
        if gpus > self._empty.count:
            cause = f"only {self._empty.count:,} GPUs survive"
        return Needs(0, f"It can never be placed: {cause}.")


def _servers(cluster: Cluster) -> Hashable:
    """All that the ops of a round depend on."""
    return cluster.domain.gpu, cluster.domain.size, cluster.is_ideal
