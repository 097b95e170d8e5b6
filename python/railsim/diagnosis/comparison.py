"""Compares a run's measured times with the prediction, and judges the run by its times alone."""

from functools import cached_property
from typing import Literal

import numpy as np
import polars as pl

from railsim._base.columns import Floats, Ints, floats
from railsim.calibration.measurements import MeasuredRun
from railsim.diagnosis.prediction import CallPrediction

MATCH_FACTOR = 1.15
"""A cause, or an algorithm other than the fastest, matches a rate that is within this factor."""
# A run across domains is healthy from this share of the predicted rate. Healthy clusters of the
# same kind differ by about a fifth.
_HEALTHY_SHARE_ACROSS = 0.78
# The same share for a run inside one domain. The model errs by up to a quarter among few ranks,
# while a fault inside a domain costs half of the rate.
_HEALTHY_SHARE_INSIDE = 0.7
_LARGE_ROWS = 3
# NCCL may well choose an algorithm that takes this many times as long as the fastest. On two hosts
# a ring takes nearly twice as long as a tree, and NCCL does choose the ring there.
_SLOWEST_LIKELY_CHOICE = 2
# A size stalls if it takes this multiple of its expected time, plus so many calls' latencies.
_STALL_FACTOR = 2
_STALL_LATENCIES = 5
# Latency dominates a call that is predicted to take less than this many times a call of one byte.
_LATENCY_BOUND_FACTOR = 4

TIMES_SCHEMA = pl.Schema(
    {
        "size": pl.Float64(),
        "time": pl.Float64(),
        "predicted_time": pl.Float64(),
        "lower_bound": pl.Float64(),
        "busbw": pl.Float64(),
        "predicted_busbw": pl.Float64(),
        "bound_busbw": pl.Float64(),
        "algorithm": pl.String(),
    }
)

RateStatus = Literal["healthy", "slow", "stalled", "inconclusive", "impossible"]


class RunComparison:
    """A measured run beside its prediction.

    The run's rate is judged at one row. Of the three largest sizes, that is the one whose share of
    the predicted rate is in the middle, so that a single stall does not make the run slow.

    Attributes:
        times_by_algorithm: The predicted time of each algorithm at each size.
        predicted_times: The time of the fastest algorithm at each size.
        size: The size of the judged row.
    """

    def __init__(self, run: MeasuredRun, prediction: CallPrediction) -> None:
        self.run = run
        self.prediction = prediction
        self.times_by_algorithm = prediction.times_by_algorithm(run.sizes)
        self.predicted_times: Floats = np.min(list(self.times_by_algorithm.values()), axis=0)
        self._lower_bounds = prediction.lower_bounds(run.sizes)
        self._large_rows = np.flatnonzero(run.sizes >= run.sizes[-1] / 16)[-_LARGE_ROWS:]
        shares_of_predicted = (self.predicted_times / run.times)[self._large_rows]
        slowest_first = self._large_rows[np.argsort(shares_of_predicted, kind="stable")]
        self._row = int(slowest_first[len(slowest_first) // 2])
        self.size = float(run.sizes[self._row])
        self._time = float(run.times[self._row])

    @property
    def busbw(self) -> float:
        """The measured busbw at the judged size."""
        return self._busbw_from(self.run.times)

    @property
    def predicted_busbw(self) -> float:
        """The fastest algorithm's busbw at the judged size."""
        return self._busbw_from(self.predicted_times)

    def busbw_of(self, algorithm: str) -> float:
        """Returns an algorithm's predicted busbw at the judged size."""
        return self._busbw_from(self.times_by_algorithm[algorithm])

    @property
    def is_latency_bound(self) -> bool:
        """Whether latency, and not bandwidth, dominates the time at the judged size."""
        predicted = self.predicted_times[self._row]
        return bool(predicted < _LATENCY_BOUND_FACTOR * self.prediction.latency)

    @property
    def fastest_algorithm(self) -> str:
        times = self.times_by_algorithm
        return min(times, key=lambda algorithm: times[algorithm][self._row])

    @cached_property
    def matching_algorithm(self) -> str | None:
        """The algorithm whose rate the run reaches, or None if the run is too slow for them all."""
        is_inside = self.run.count_domains(self.prediction.domain) == 1
        healthy_share = _HEALTHY_SHARE_INSIDE if is_inside else _HEALTHY_SHARE_ACROSS
        best_time = self.predicted_times[self._row]
        if best_time / self._time >= healthy_share:
            return self.fastest_algorithm
        time_of = {name: times[self._row] for name, times in self.times_by_algorithm.items()}
        reached = [
            algorithm
            for algorithm, time in time_of.items()
            if self._time <= time * MATCH_FACTOR
            and (time <= best_time * _SLOWEST_LIKELY_CHOICE or self._matches_large_rows(algorithm))
        ]
        # NCCL falls back on a ring, so the ring is the best guess where several algorithms match.
        if "ring" in reached:
            return "ring"
        return min(reached, key=time_of.__getitem__, default=None)

    @cached_property
    def status(self) -> RateStatus:
        if self._time < self._lower_bounds[self._row] * 0.98:
            return "impossible"
        has_stalls = len(self.stalled_rows) > 0
        # Latency differs severalfold between healthy hosts, so a high latency alone proves nothing.
        if self.is_latency_bound and self._time < 10 * self.predicted_times[self._row]:
            return "stalled" if has_stalls and self.matching_algorithm else "inconclusive"
        if self.matching_algorithm is None:
            return "slow"
        return "stalled" if has_stalls else "healthy"

    @cached_property
    def stalled_rows(self) -> Ints:
        """The rows that took far longer than any algorithm would, or than a larger size did."""
        times = self.run.times
        if self.prediction.cluster.has_overheads:
            latency = self.prediction.latency
            slowest_algorithm = np.max(list(self.times_by_algorithm.values()), axis=0)
        else:
            # A cluster without overheads cannot predict a call's latency, so the run's rows are
            # compared only with each other.
            latency = times.min()
            slowest_algorithm = np.inf
        quickest_from_this_size_up = np.minimum.accumulate(times[::-1])[::-1]
        expected = np.clip(quickest_from_this_size_up, self.predicted_times, slowest_algorithm)
        is_stalled = times > _STALL_FACTOR * expected + _STALL_LATENCIES * latency
        # If the first size is small, it often pays for warming up, which is not a stall.
        is_stalled[0] &= self.predicted_times[0] > _LATENCY_BOUND_FACTOR * latency
        return np.flatnonzero(is_stalled)

    def table(self) -> pl.DataFrame:
        """Returns the measured, predicted and bounding times and rates, in a row for each size."""
        run = self.run
        algorithms = np.array(list(self.times_by_algorithm))
        fastest_by_row = np.argmin(list(self.times_by_algorithm.values()), axis=0)
        columns = {
            "size": run.sizes,
            "time": run.times,
            "predicted_time": self.predicted_times,
            "lower_bound": self._lower_bounds,
            "busbw": floats(run.busbw(run.times)),
            "predicted_busbw": floats(run.busbw(self.predicted_times)),
            "bound_busbw": floats(run.busbw(self._lower_bounds)),
            "algorithm": algorithms[fastest_by_row],
        }
        return pl.DataFrame(columns, schema=TIMES_SCHEMA)

    def _busbw_from(self, times: Floats) -> float:
        return float(self.run.busbw(times)[self._row])

    def _matches_large_rows(self, algorithm: str) -> bool:
        """Whether the run matches an algorithm's times at all of the largest sizes.

        A very slow algorithm may match a faulty run at one size by chance, but not at every size.
        """
        ratios = (self.run.times / self.times_by_algorithm[algorithm])[self._large_rows]
        return bool(np.all((ratios <= MATCH_FACTOR) & (ratios >= 1 / MATCH_FACTOR)))
