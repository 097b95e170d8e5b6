"""Routes a measured run's algorithms once, to time them at other sizes or with other constants."""

from dataclasses import replace
from typing import Any

import numpy as np

from railsim._base.columns import Floats, floats
from railsim.calibration.measurements import MeasuredRun
from railsim.collectives.backends import protocol_choices
from railsim.fabric import Cluster
from railsim.hardware.library import Library
from railsim.workloads import Settings, Simulator

LibraryConstants = dict[str, Any]
"""Values for some fields of a `Library`."""


def with_library(cluster: Cluster, library: Library) -> Cluster:
    """Replaces the first partition's library, in every partition that has that library."""
    partitions = tuple(
        partition.with_domain(replace(partition.domain, library=library))
        if partition.domain.library == cluster.domain.library
        else partition
        for partition in cluster.partitions
    )
    return replace(cluster, partitions=partitions)


class ReplayedRun:
    """A measured run on a cluster, with every algorithm that could have run it already routed."""

    def __init__(self, cluster: Cluster, run: MeasuredRun, settings: Settings | None = None):
        self.run = run
        self.cluster = cluster
        self._call = run.request_on(cluster).call()
        candidates = Simulator(cluster, settings).candidates(self._call)
        routed = [candidate for candidate in candidates if candidate.route()]
        # If no algorithm has a route, the first is kept so that timing it raises that error.
        self._candidates = routed or candidates[:1]
        self.is_in_one_domain = run.count_domains(cluster.domain) == 1

    def times(self, constants: LibraryConstants) -> Floats:
        """Returns the best time at each of the run's sizes, if the library has these constants."""
        cluster = with_library(self.cluster, replace(self.cluster.domain.library, **constants))
        return floats(np.min(list(self._times_on(cluster, self.run.sizes).values()), axis=0))

    def times_by_algorithm(self, sizes: Floats) -> dict[tuple[str, str], Floats]:
        """Returns the times at these sizes, by the names of the algorithm and the protocol."""
        return self._times_on(self.cluster, sizes)

    def _times_on(self, cluster: Cluster, sizes: Floats) -> dict[tuple[str, str], Floats]:
        best: dict[tuple[str, str], Floats] = {}
        for candidate in self._candidates:
            for protocols in protocol_choices(cluster, candidate.schedule, self._call.groups[0]):
                key = candidate.schedule.algorithm, protocols[0].name
                best[key] = np.minimum(best.get(key, np.inf), candidate.times(protocols, sizes))
        return best
