"""Predicts the time of a call on its hardware, both when healthy and under each cause.

The logs of a fleet repeat a few calls many times, so each call is routed once and its predictions
are cached.
"""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, floats
from railsim._base.errors import NoRouteError
from railsim.calibration.measurements import MeasuredRun, healthy_cluster
from railsim.calibration.replay import ReplayedRun
from railsim.diagnosis.causes import SPLIT_DOMAIN, Cause, causes_of, few_nics_cause
from railsim.diagnosis.channels import channel_times
from railsim.diagnosis.nccl_settings import AllowedAlgorithms
from railsim.fabric import Cluster
from railsim.hardware import Domain
from railsim.schedules.goals import bus_factor
from railsim.workloads import Settings

# A cause is offered only if it can cost more than this share of the rate.
_SMALLEST_LOSS = 0.05
# In a table of rates by algorithm, this key holds the rate of whichever algorithm is fastest.
_BEST = "best"


class BusbwRange(NamedTuple):
    """The busbw under a cause, from the cause's most severe form to its mildest."""

    least: float
    most: float

    def misfit(self, busbw: float) -> float:
        """Returns the factor by which a rate lies outside the range, or 1 if it lies inside."""
        return max(self.least / busbw, busbw / self.most, 1.0)


class CallPrediction:
    """The predictions for one operation on one set of ranks."""

    def __init__(
        self, hardware: Domain | Cluster, run: MeasuredRun, allowed: AllowedAlgorithms
    ) -> None:
        if isinstance(hardware, Domain):
            n_domains = run.count_domains(hardware)
            hardware = healthy_cluster(hardware, n_domains, sharp=allowed.sharp and n_domains > 1)
        self.cluster = hardware
        self.domain = hardware.domain
        self._run = run
        self._allowed = allowed
        self._healthy_replay = ReplayedRun(hardware, run)
        self._request = run.request_on(hardware)
        self._times: dict[bytes, dict[str, Floats]] = {}
        self._lower_bounds: dict[float, float] = {}
        self._faulty_replays: dict[Cause, list[ReplayedRun]] = {}
        self._ranges: dict[tuple[Cause, float], list[BusbwRange]] = {}
        self._few_nics_causes: dict[int, Cause] = {}

    @cached_property
    def latency(self) -> float:
        """The time of a call of one byte."""
        return min(float(time) for [time] in self.times_by_algorithm(floats([1])).values())

    @cached_property
    def causes(self) -> list[Cause]:
        """The causes that could affect this call."""
        causes = causes_of(self.domain, self._run)
        if self.cluster.as_written:
            # A cluster that is a list of links may count as one domain, but it is not a rack whose
            # hosts could be split.
            return [cause for cause in causes if cause.name != SPLIT_DOMAIN]
        return causes

    def cause_with_few_nics(self, nics_per_host: int) -> Cause:
        if nics_per_host not in self._few_nics_causes:
            n_domains = self._run.count_domains(self.domain)
            cause = few_nics_cause(self.domain, n_domains, nics_per_host)
            self._few_nics_causes[nics_per_host] = cause
        return self._few_nics_causes[nics_per_host]

    def times_by_algorithm(self, sizes: Floats) -> dict[str, Floats]:
        """Returns the healthy times of each allowed algorithm, under its best protocol."""
        key = sizes.tobytes()
        if key not in self._times:
            self._times[key] = _times_by_algorithm(self._healthy_replay, self._allowed, sizes)
        return self._times[key]

    def best_without_settings(self, size: float) -> tuple[float, str]:
        """Returns the best busbw if the log's settings restricted nothing, and its algorithm."""
        times = _times_by_algorithm(self._healthy_replay, AllowedAlgorithms(), floats([size]))
        return max((self._busbw(size, time), algorithm) for algorithm, [time] in times.items())

    def lower_bounds(self, sizes: Floats) -> Floats:
        for size in set(sizes) - self._lower_bounds.keys():
            self._lower_bounds[size] = replace(self._request, size=size).lower_bound()
        return floats([self._lower_bounds[size] for size in sizes])

    def ranges_under(self, cause: Cause, size: float) -> list[BusbwRange]:
        """Returns a range for each algorithm that NCCL might run and that the cause would slow."""
        if (cause, size) not in self._ranges:
            self._ranges[cause, size] = self._simulate_ranges(cause, size)
        return self._ranges[cause, size]

    def _simulate_ranges(self, cause: Cause, size: float) -> list[BusbwRange]:
        sizes = floats([size])
        healthy_rates = self._rates(size, self.times_by_algorithm(sizes))
        rates_by_form = []
        for replay in self._replays_under(cause):
            # A fault that leaves the run without a route cannot be the reason that it is slow.
            with suppress(NoRouteError):
                times = _times_by_algorithm(replay, self._allowed, sizes)
                rates_by_form.append(self._rates(size, times))
        # NCCL chooses its algorithm without knowing of the fault. So besides the best choice under
        # the fault, it may run its usual choice or a ring.
        usual_choice = max(healthy_rates, key=healthy_rates.__getitem__)
        ranges = []
        for algorithm in sorted(healthy_rates.keys() & {_BEST, "ring", usual_choice}):
            faulty_rates = [rates.get(algorithm, rates[_BEST]) for rates in rates_by_form]
            if faulty_rates and min(faulty_rates) < healthy_rates[algorithm] * (1 - _SMALLEST_LOSS):
                ranges.append(BusbwRange(min(faulty_rates), max(faulty_rates)))
        return ranges

    def _replays_under(self, cause: Cause) -> list[ReplayedRun]:
        if cause not in self._faulty_replays:
            self._faulty_replays[cause] = [
                ReplayedRun(cluster, self._run, Settings(cause.routing, seed))
                for cluster in cause.clusters
                for seed in range(cause.seeds)
            ]
        return self._faulty_replays[cause]

    def _rates(self, size: float, times: dict[str, Floats]) -> dict[str, float]:
        """Turns each algorithm's time at one size into a busbw, and adds the best of them."""
        rates = {algorithm: self._busbw(size, time) for algorithm, [time] in times.items()}
        return rates | {_BEST: max(rates.values())}

    def _busbw(self, size: float, time: float) -> float:
        return float(size / time * bus_factor(self._run.op, self._run.ranks))


def _times_by_algorithm(
    replay: ReplayedRun, allowed: AllowedAlgorithms, sizes: Floats
) -> dict[str, Floats]:
    """Takes each allowed algorithm's best protocol at each size, within the channels' limit."""
    best: dict[str, Floats] = {}
    for (algorithm, _protocol), times in allowed.select(replay.times_by_algorithm(sizes)).items():
        best[algorithm] = np.minimum(best.get(algorithm, times), times)
    on_channels = channel_times(replay.cluster, replay.run, sizes)
    return {algorithm: np.maximum(times, on_channels) for algorithm, times in best.items()}
