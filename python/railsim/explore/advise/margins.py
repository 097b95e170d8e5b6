"""Estimates how far one design trails another, with a range for the model's error.

Prices are taken as exact. Between designs with the same GPU, most of a step's error is common to
both, so only the difference between their times is uncertain. Between two kinds of GPU, the whole
time is uncertain.
"""

from typing import NamedTuple

import numpy as np

from railsim.calibration.differences import error_of_no_difference, errors_of_differences
from railsim.explore.advise.evaluation import DesignEvaluation

COVERAGE = 0.8
"""The share of the measured errors that a range allows for."""


class Margin(NamedTuple):
    """How far a design trails the leader, as a share of the leader's output per dollar."""

    likely: float
    least: float
    most: float

    @property
    def is_clear(self) -> bool:
        """Whether the leader is ahead over the whole range."""
        return self.least > 0

    def __str__(self) -> str:
        likely, least, most = (f"{share:z.1%}".replace("-", "−") for share in self)
        return f"{likely} ({least} to {most})"


CANNOT_RUN = Margin(1.0, 1.0, 1.0)
"""The margin of a design that cannot run the workload, and so has no output."""


def error_of_a_difference() -> float:
    """Returns the relative error to allow for in the difference between two networks' times."""
    return float(np.quantile(errors_of_differences(), COVERAGE))


def error_of_a_time(evaluation: DesignEvaluation) -> float:
    """Returns the relative error to allow for in a design's whole time."""
    performance = evaluation.performance
    errors = {
        part: float(np.quantile(part.validation_errors(), COVERAGE)) for part in performance.timings
    }
    return performance.mean_over_time(errors)


def margin_between(leader: DesignEvaluation, other: DesignEvaluation) -> Margin:
    """Returns how far `other` trails `leader`. With jobs, the range also spans the draws."""
    if other is leader:
        return Margin(0.0, 0.0, 0.0)
    # Designs may differ in size, so this compares their GPU time and their dollars per GPU.
    size_ratio = other.design.gpus / leader.design.gpus
    time_ratio = other.performance.seconds_by_draw / leader.performance.seconds_by_draw
    log_time_ratio = np.log(time_ratio * size_ratio)
    log_price_ratio = np.log(other.lifetime_dollars / leader.lifetime_dollars / size_ratio)
    if leader.design.domain.gpu == other.design.domain.gpu:
        error = error_of_a_difference() * np.abs(log_time_ratio) + error_of_no_difference()
    else:
        error = np.log1p(error_of_a_time(leader))
    log_time_range = [(log_time_ratio - error).min(), (log_time_ratio + error).max()]
    # The margin is 1 − 1 / (price ratio × time ratio).
    least, most = -np.expm1(-log_price_ratio - log_time_range)
    return Margin(1 - other.output_per_dollar / leader.output_per_dollar, float(least), float(most))
