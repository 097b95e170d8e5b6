"""Finds GPUs on which a job's traffic has routes, and times the job alone on those GPUs."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from railsim._base.columns import Bools, Ints, sum_by_bin
from railsim._base.errors import NoRouteError
from railsim.fabric import Cluster, Fabric
from railsim.tenancy.jobs import JobProgram
from railsim.tenancy.placement import FreeGpus
from railsim.tenancy.reference import Reference, as_shared_cluster
from railsim.tenancy.rounds import play_round, serving_loop
from railsim.workloads import Run, Settings
from railsim.workloads.loops import LoopPlayer, placement_key
from railsim.workloads.ops import Ops

_MAX_CACHED_UNROUTABLE = 10_000
_MAX_CACHED_SERVING_LOOPS = 200
# A round's time is scaled from a known round if their loops' times differ by at most this factor.
_MAX_SCALING = 1.15


class Site(NamedTuple):
    """The GPUs that a job runs on."""

    gpus: Ints
    slowdown: float
    """The job's time here with no other job on the cluster, divided by its reference time."""
    round_alone: Run | None
    """The run of the job's loop, or None if the job has no traffic outside one healthy domain."""


class PlacementNeeds(NamedTuple):
    """What a program needs, as found on the empty cluster."""

    width: int
    """The GPUs that the program takes in each domain. It is the best width that has routes."""
    refusal: str | None
    """Why the program can never be placed, or None if it can."""


class _RoutedOffer(NamedTuple):
    """GPUs on which a program's traffic has routes."""

    gpus: Ints
    round_alone: Run | None


class SiteFinder:
    """Finds sites for programs on one cluster, and caches what it has timed.

    Args:
        cluster: The cluster that the jobs share.
        settings: How the engine plays the jobs' rounds.
        reference: Where the jobs' durations hold.
        loop_source: A reference with the same servers as the cluster. It supplies the jobs' loops
            if `reference` has other servers. Pass it to share those loops among several clusters.
    """

    def __init__(
        self,
        cluster: Cluster,
        settings: Settings,
        reference: Reference,
        loop_source: Reference | None = None,
    ) -> None:
        cluster = as_shared_cluster(cluster)
        self._cluster = cluster
        self._settings = settings
        self.reference = reference
        # A loop has a plan and compute times built in, so it must come from the same servers.
        if _server_key(reference.cluster) == _server_key(cluster):
            self._loop_source = reference
        else:
            self._loop_source = loop_source or Reference.of(cluster.domain, cluster)
        self._loop_player = LoopPlayer(cluster, settings)
        self._empty_cluster = FreeGpus(cluster)
        self._disconnected_gpus = _gpus_without_working_nic(cluster.fabric)
        self._is_healthy = _is_healthy_inside_domain(cluster)
        self._needs: dict[JobProgram, PlacementNeeds] = {}
        # The inner dicts give the time of a whole round for each loop time that was seen.
        self._round_times: dict[Hashable, dict[float, float]] = {}
        self._unroutable: LRUCache[Hashable, bool] = LRUCache(_MAX_CACHED_UNROUTABLE)
        self._serving_loops: LRUCache[Hashable, Ops] = LRUCache(_MAX_CACHED_SERVING_LOOPS)

    def needs(self, program: JobProgram) -> PlacementNeeds:
        if program not in self._needs:
            self._needs[program] = self._find_needs(program)
        return self._needs[program]

    def find(self, program: JobProgram, free: FreeGpus) -> Site | None:
        """Returns a site among the free GPUs, or None if no offer has routes."""
        offer = self._first_routed_offer(program, self.needs(program).width, free)
        if offer is None:
            return None
        reference_time = self.reference.round_of(program).time
        slowdown = self._round_time(program, offer) / reference_time if reference_time else 1.0
        # Equal times that were summed in a different order differ in their last digits.
        return Site(offer.gpus, round(slowdown, 12), offer.round_alone)

    def _round_time(self, program: JobProgram, offer: _RoutedOffer) -> float:
        """Returns the time of a whole round on the offered GPUs.

        The time is scaled from an earlier site whose loop took about as long. If there is no such
        site, the whole round is played.
        """
        slowest_gpu = float(self._cluster.fabric.gpu_speed[offer.gpus].min())
        known = self._round_times.setdefault((program, slowest_gpu, offer.round_alone is None), {})
        # Sites without a timed loop all count as having the same loop time.
        loop_time = (offer.round_alone.time if offer.round_alone else 0.0) or 1.0
        ratios = {time: max(time / loop_time, loop_time / time) for time in known}
        if ratios:
            nearest = min(ratios, key=ratios.__getitem__)
            if ratios[nearest] <= _MAX_SCALING:
                return known[nearest] * loop_time / nearest
        known[loop_time] = play_round(program, self._cluster, self._settings, offer.gpus).time
        return known[loop_time]

    def _first_routed_offer(
        self, program: JobProgram, width: int, free: FreeGpus
    ) -> _RoutedOffer | None:
        """Returns the first offer with routes. A second pass avoids GPUs with no working NIC."""

        def try_offers() -> _RoutedOffer | None:
            routed = (self._route(program, gpus) for gpus in free.offers(program.gpus, width))
            return next(filter(None, routed), None)

        offer = try_offers()
        if offer or not len(self._disconnected_gpus):
            return offer
        with free.without(self._disconnected_gpus):
            return try_offers()

    def _route(self, program: JobProgram, gpus: Ints) -> _RoutedOffer | None:
        """Plays the program's loop on these GPUs, or returns None if its traffic has no route."""
        cluster = self._cluster
        is_in_one_domain = gpus[0] // cluster.domain.size == gpus[-1] // cluster.domain.size
        if len(gpus) == 1 or (is_in_one_domain and self._is_healthy[gpus].all()):
            return _RoutedOffer(gpus, None)
        # In a healthy Clos, whether there are routes depends only on the rails in each domain.
        key = program, gpus.tobytes() if cluster.fabric.is_damaged else placement_key(cluster, gpus)
        if key in self._unroutable:
            return None
        try:
            return _RoutedOffer(gpus, self._loop_player.play(self._loop(program, gpus), gpus))
        except NoRouteError:
            self._unroutable[key] = True
            return None

    def _loop(self, program: JobProgram, gpus: Ints) -> Ops:
        if not program.is_default_serving:
            return self._loop_source.round_of(program).loop
        key = program, placement_key(self._cluster, gpus)
        if key not in self._serving_loops:
            self._serving_loops[key] = serving_loop(program, self._cluster, gpus)
        return self._serving_loops[key]

    def _find_needs(self, program: JobProgram) -> PlacementNeeds:
        empty = self._empty_cluster
        for width in empty.widths(program.gpus):
            if self._first_routed_offer(program, width, empty):
                return PlacementNeeds(width, refusal=None)
        if program.gpus > empty.count:
            cause = f"only {empty.count:,} GPUs survive"
        else:
            cause = f"its traffic has no route on any {program.gpus:,} GPUs that it could be given"
        return PlacementNeeds(width=0, refusal=f"The job can never be placed, because {cause}.")


def _server_key(cluster: Cluster) -> Hashable:
    """Returns everything about a cluster that the ops of a round depend on."""
    return cluster.domain.gpu, cluster.domain.size, cluster.is_ideal


def _gpus_without_working_nic(fabric: Fabric) -> Ints:
    """Returns the GPUs that cannot reach the network. A cluster with no network has none."""
    network_bandwidth = sum_by_bin(fabric.src, fabric.bandwidth * fabric.is_outside, fabric.n_nodes)
    return np.flatnonzero((network_bandwidth[fabric.gateway] == 0) & fabric.is_outside.any())


def _is_healthy_inside_domain(cluster: Cluster) -> Bools:
    """Marks the GPUs that run at full speed, in a domain whose live GPUs have undamaged links.

    No GPU of a plain graph is marked, because the links of its one domain are shared among jobs.
    """
    fabric = cluster.fabric
    is_damaged_link = (fabric.bandwidth != fabric.nominal) & ~fabric.is_outside
    # GPUs are numbered before switches, so the lower end of a link is its GPU.
    gpus = np.minimum(fabric.src, fabric.dst)[is_damaged_link]
    live_gpus = gpus[fabric.gpu_speed[np.minimum(gpus, fabric.n_gpus - 1)] > 0]
    is_healthy: Bools = (fabric.gpu_speed == 1) & (not cluster.is_plain_graph)
    is_healthy &= ~np.isin(fabric.domain_of, live_gpus // cluster.domain.size)
    return is_healthy
