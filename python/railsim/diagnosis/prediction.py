"""What a call should take on its hardware, healthy and under each cause.

A fleet's logs repeat a few calls, so each call is routed once and its answers are kept.
"""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, floats
from railsim._base.errors import NoRouteError
from railsim.calibration.measurements import MeasuredRun, healthy_cluster
from railsim.calibration.replay import ReplayedLog
from railsim.diagnosis.causes import SPLIT, Cause, causes_of, few_nics
from railsim.diagnosis.channels import least_times
from railsim.diagnosis.settings import Allowed
from railsim.fabric import Cluster
from railsim.hardware import Domain
from railsim.schedules.goals import bus_factor
from railsim.workloads import Settings

# A cause is offered only if it can cost more than this share of the rate.
_LEAST_LOSS = 0.05


class Span(NamedTuple):
    """The busbw under a cause, from its most severe form to its mildest."""

    least: float
    most: float

    def miss(self, busbw: float) -> float:
        """The factor by which a rate lies outside, or 1."""
        return max(self.least / busbw, busbw / self.most, 1.0)


class Prediction:
    """For one operation on one set of ranks."""

    def __init__(self, where: Domain | Cluster, run: MeasuredRun, allowed: Allowed) -> None:
        if isinstance(where, Domain):
            domains = run.count_domains(where)
            where = healthy_cluster(where, domains, sharp=allowed.sharp and domains > 1)
        self.cluster, self.domain, self.run, self.allowed = where, where.domain, run, allowed
        self._healthy, self._request = ReplayedLog(where, run), run.request_on(where)
        self._times: dict[bytes, dict[str, Floats]] = {}
        self._bounds: dict[float, float] = {}
        self._faulty: dict[Cause, list[ReplayedLog]] = {}
        self._spans: dict[tuple[Cause, float], list[Span]] = {}
        self._few_nics: dict[int, Cause] = {}

    @cached_property
    def latency(self) -> float:
        return min(float(times[0]) for times in self.times(floats([1])).values())

    @cached_property
    def causes(self) -> list[Cause]:
        causes = causes_of(self.domain, self.run)
        # A list of links may count as one domain, and is no rack.
        return [one for one in causes if not (self.cluster.as_written and one.name == SPLIT)]

    def with_few_nics(self, nics_a_host: int) -> Cause:
        if nics_a_host not in self._few_nics:
            domains = self.run.count_domains(self.domain)
            self._few_nics[nics_a_host] = few_nics(self.domain, domains, nics_a_host)
        return self._few_nics[nics_a_host]

    def times(self, sizes: Floats) -> dict[str, Floats]:
        """By each algorithm that NCCL may run, under its best protocol."""
        if (key := sizes.tobytes()) not in self._times:
            self._times[key] = _by_algorithm(self._healthy, self.allowed, sizes)
        return self._times[key]

    def unforced(self, size: float) -> tuple[float, str]:
        """The best busbw without the log's settings, and its algorithm."""
        times = _by_algorithm(self._healthy, Allowed(), floats([size]))
        return max((self._busbw(size, one[0]), name) for name, one in times.items())

    def bounds(self, sizes: Floats) -> Floats:
        for size in set(sizes) - self._bounds.keys():
            self._bounds[size] = replace(self._request, size=size).lower_bound()
        return floats([self._bounds[size] for size in sizes])

    def spans(self, cause: Cause, size: float) -> list[Span]:
        """For each algorithm that NCCL might run, and that the cause would slow."""
        if (cause, size) not in self._spans:
            sizes = floats([size])
            healthy = self._rates(size, self.times(sizes))
            faulty = []
            for replay in self._replays(cause):
                # A fault that leaves the run no route cannot be why it is slow.
                with suppress(NoRouteError):
                    faulty.append(self._rates(size, _by_algorithm(replay, self.allowed, sizes)))
            # NCCL chooses before it meets a fault, so it may stay with its choice or with a ring.
            names = healthy.keys() & {"best", "ring", max(healthy, key=healthy.__getitem__)}
            rates = {name: [one.get(name, one["best"]) for one in faulty] for name in sorted(names)}
            self._spans[cause, size] = [
                Span(min(each), max(each))
                for name, each in rates.items()
                if each and min(each) < healthy[name] * (1 - _LEAST_LOSS)
            ]
        return self._spans[cause, size]

    def _replays(self, cause: Cause) -> list[ReplayedLog]:
        if cause not in self._faulty:
            self._faulty[cause] = [
                ReplayedLog(cluster, self.run, Settings(cause.routing, seed))
                for cluster in cause.clusters
                for seed in range(cause.seeds)
            ]
        return self._faulty[cause]

    def _rates(self, size: float, times: dict[str, Floats]) -> dict[str, float]:
        rates = {name: self._busbw(size, one[0]) for name, one in times.items()}
        return rates | {"best": max(rates.values())}

    def _busbw(self, size: float, time: float) -> float:
        return float(size / time * bus_factor(self.run.op, self.run.ranks))


def _by_algorithm(replay: ReplayedLog, allowed: Allowed, sizes: Floats) -> dict[str, Floats]:
    best: dict[str, Floats] = {}
    for (algorithm, _), times in allowed.among(replay.each_time(sizes)).items():
        best[algorithm] = np.minimum(best.get(algorithm, times), times)
    on_channels = least_times(replay.cluster, replay.run, sizes)
    return {algorithm: np.maximum(times, on_channels) for algorithm, times in best.items()}
