"""Finds a job GPUs on which its traffic has routes, and how fast it runs there alone."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from railsim._base.columns import Ints, sums
from railsim._base.errors import NoRouteError
from railsim.fabric import Cluster
from railsim.fabric.topologies.builders import build, rebuilt
from railsim.tenancy.footprints import Footprint, Footprints, shape_of
from railsim.tenancy.jobs import Program
from railsim.tenancy.kinds import usual_loop
from railsim.tenancy.loops import Loop, training_loop
from railsim.tenancy.placement import FreeGpus
from railsim.workloads import Settings

_MAX_REMEMBERED = 10_000


class Site(NamedTuple):
    gpus: Ints
    slowdown: float
    """With no other job on the cluster."""
    footprint: Footprint | None
    """None if it uses no link that another job may use."""


class Needs(NamedTuple):
    """What is known of a program before any of its jobs is placed."""

    loop: Loop | None
    best_time: float
    """Of a round: alone, packed, and on a healthy network that does not block."""
    width: int
    """The GPUs that it takes of each domain: the most at which it has routes, when alone."""
    refusal: str | None
    """Why it can never be placed, if so."""


class Sites:
    def __init__(self, cluster: Cluster, settings: Settings) -> None:
        # Only a job's own GPUs may relay for it.
        if cluster.relay == "domain":
            cluster = replace(cluster, fabric=replace(cluster.fabric, relay="job"))
        self._cluster, self._reference = cluster, non_blocking(cluster)
        self._footprints = Footprints(cluster, settings)
        self._at_best = Footprints(self._reference, Settings())
        self._empty, self._empty_at_best = FreeGpus(cluster), FreeGpus(self._reference)
        self._needs: dict[Program, Needs] = {}
        self._routeless: LRUCache[Hashable, bool] = LRUCache(_MAX_REMEMBERED)
        fabric = cluster.fabric
        ports = sums(fabric.src, fabric.bandwidth * fabric.is_outside, fabric.n_nodes)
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
        return self._first_site(self.needs(program), program.gpus, free)

    def _first_site(self, needs: Needs, gpus: int, free: FreeGpus) -> Site | None:
        """The first of the offers that has routes. The last ones avoid GPUs with no working NIC."""

        def first() -> Site | None:
            sites = (self._site(needs, offer) for offer in free.offers(gpus, needs.width))
            return next(filter(None, sites), None)

        if (site := first()) or not len(self._cut_off):
            return site
        with free.without(self._cut_off):
            return first()

    def _site(self, needs: Needs, gpus: Ints) -> Site | None:
        cluster, size = self._cluster, self._cluster.domain.size
        if needs.loop is None:
            return Site(gpus, 1 / cluster.fabric.gpu_speed[gpus[0]], None)
        if gpus[0] // size == gpus[-1] // size and self._is_sound[gpus].all():
            return Site(gpus, 1.0, None)
        # In a healthy Clos, whether there are routes depends only on the rails in each domain.
        key = needs.loop, gpus.tobytes() if cluster.fabric.is_damaged else shape_of(cluster, gpus)
        if key in self._routeless:
            return None
        try:
            footprint = self._footprints.of(needs.loop, gpus)
        except NoRouteError:
            self._routeless[key] = True
            return None
        # A duration is the job's best, so a path with a hop less than that gains it nothing.
        slowdown = max(footprint.time / needs.best_time, 1.0) if needs.best_time else 1.0
        is_shared = len(footprint.links) and footprint.time
        return Site(gpus, slowdown, footprint if is_shared else None)

    def _found(self, program: Program) -> Needs:
        gpus, loop = program.gpus, self._loop_of(program)
        widths = self._empty.widths(gpus)
        home = next(one for width in widths for one in self._empty_at_best.offers(gpus, width))
        best_time = self._at_best.of(loop, home).time if loop else 0.0
        for width in widths:
            needs = Needs(loop, best_time, width, None)
            if self._first_site(needs, gpus, self._empty):
                return needs
        cause = f"its traffic has no route on any {gpus:,} GPUs that it could be given"
        if gpus > self._empty.count:
            cause = f"only {self._empty.count:,} GPUs survive"
        return needs._replace(refusal=f"It can never be placed: {cause}.")

    def _loop_of(self, program: Program) -> Loop | None:
        if program.gpus == 1:
            return None
        if program.workload is not None:
            return Loop.of_ops(program.workload.columns())
        if program.model and program.plan:
            return training_loop(self._cluster, program.model, program.plan)
        return usual_loop(self._cluster, program.kind, program.gpus, program.model)


def non_blocking(cluster: Cluster) -> Cluster:
    """The healthy network on which a job takes just its duration.

    It is the cluster's own if that is such, and else one of its kind with the default switches.
    """
    if cluster.is_plain_graph:
        return replace(cluster, fabric=cluster.fabric.as_built, faults=())
    if not (design := cluster.design):
        built = build("fat-tree", cluster.domain, cluster.n_gpus, relay="job")
    elif design.network == "rail-only" or design.thinnest[1] > 1:
        network = design.network.replace("rail-only", "rail-optimized")
        kept: dict[str, Any] = {"sharp": design.sharp, "pxn": design.pxn, "rails": design.rails}
        built = build(network, design.domain, design.gpus, relay="job", **kept)
    else:
        built = rebuilt(design, relay="job")
    built = replace(built, as_written=cluster.as_written)
    return built.ideal() if cluster.is_ideal else built
