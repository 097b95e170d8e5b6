"""A measured run's algorithms, routed once, to be timed at other sizes or under other constants."""

from dataclasses import replace
from typing import Any

import numpy as np

from railsim._base.columns import Floats, floats
from railsim.calibration.measurements import MeasuredRun
from railsim.collectives.backends import protocol_choices
from railsim.fabric import Cluster
from railsim.hardware.library import Library
from railsim.workloads import Settings, Simulator

Constants = dict[str, Any]


def with_library(cluster: Cluster, library: Library) -> Cluster:
    """The cluster with this library in each partition that had the first one's."""
    partitions = tuple(
        one.with_domain(replace(one.domain, library=library))
        if one.domain.library == cluster.domain.library
        else one
        for one in cluster.partitions
    )
    return replace(cluster, partitions=partitions)


class ReplayedLog:
    def __init__(self, cluster: Cluster, run: MeasuredRun, settings: Settings | None = None):
        self.run, self.cluster, self._call = run, cluster, run.request_on(cluster).call()
        candidates = Simulator(cluster, settings).candidates(self._call)
        # If none has a route, the first raises that error when it is timed.
        self._candidates = [one for one in candidates if one.route()] or candidates[:1]
        self.is_inside = run.count_domains(cluster.domain) == 1

    def times(self, constants: Constants) -> Floats:
        """The best time for each of the run's sizes."""
        cluster = with_library(self.cluster, replace(self.cluster.domain.library, **constants))
        return floats(np.min([*self._each(cluster, self.run.sizes).values()], axis=0))

    def each_time(self, sizes: Floats) -> dict[tuple[str, str], Floats]:
        """The times of these sizes, by algorithm and protocol."""
        return self._each(self.cluster, sizes)

    def _each(self, cluster: Cluster, sizes: Floats) -> dict[tuple[str, str], Floats]:
        found: dict[tuple[str, str], Floats] = {}
        for one in self._candidates:
            for protocols in protocol_choices(cluster, one.schedule, self._call.groups[0]):
                key = one.schedule.algorithm, protocols[0].name
                found[key] = np.minimum(found.get(key, np.inf), one.times(protocols, sizes))
        return found
