"""Draws jobs that match the published statistics of a cluster that trains LLMs.

The source publishes the mean and the median of sizes and of durations, the largest size, and the
total GPU time. The shapes of the distributions are our assumptions. Sizes are powers of two, and
each is rarer than the one before by a fixed factor. Durations are lognormal, around a median that
grows as a power of the size.
"""

from collections.abc import Callable, Mapping
from functools import cache
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from railsim._base.checks import finite_number, shown, whole_number
from railsim._base.choices import JobKind
from railsim._base.columns import Floats, Ints, floats
from railsim._base.errors import InputError, TooLargeError
from railsim._base.resources import data_table
from railsim._base.toml_files import with_known_keys
from railsim._base.units import DAY
from railsim.formats.job_tables import MAX_JOBS
from railsim.hardware.catalogue import MAX_GPUS
from railsim.tenancy.kinds import JOB_KINDS

# These are assumptions. The published median says only that at least half of all jobs have one GPU.
_SHARE_ON_ONE_GPU = 2 / 3
_DEFAULT_KIND_SHARES = {"dense": 0.5, "moe": 0.3, "serving": 0.2}
_FIRST_DRAW = 1024


class _JobDistribution(NamedTuple):
    size_decay: float
    """The probability of a size, divided by the probability of half that size."""
    median_seconds: float
    """The median duration of a job on one GPU."""
    duration_exponent: float
    """The median duration grows as the size to this power."""
    sigma: float
    """The standard deviation of a duration's logarithm."""


def job_mix(
    *,
    gpus: int,
    days: float = 7,
    load: float = 0.9,
    seed: int = 0,
    kinds: Mapping[JobKind, float] | None = None,
    smallest: int = 1,
    largest: int | None = None,
) -> pl.DataFrame:
    """Draws random jobs for `tenants`, like those of a cluster that trains LLMs.

    The jobs match the Kalos cluster of the Acme trace in the mean and the median of their sizes and
    durations, and in their total GPU time. The rest is assumed: sizes are powers of two, two jobs
    in three have one GPU, durations are lognormal and grow with the size, and arrivals are uniform.

    The load is even from the start. A job that would run past the last day is cut there, and its
    remainder arrives at time 0 as a separate job.

    Args:
        gpus: The number of GPUs in the cluster that the jobs are for.
        days: The length of the period in which the jobs arrive.
        load: The GPU time that the jobs ask for, as a share of what the cluster has in that period.
        seed: The seed of the sizes, durations, arrivals and kinds.
        kinds: The relative shares of "dense" training, "moe" training and "serving" jobs, such as
            `{"dense": 1, "moe": 1}`. The default is 5:3:2. The shares affect only `kind`.
        smallest: The fewest GPUs in a job.
        largest: The most GPUs in a job. The default is 1,024, or half of the cluster if that is
            less.

    Returns:
        A table in order of arrival, with the columns `job`, `arrival` in seconds, `gpus`,
        `duration` in seconds, and `kind`.

    Raises:
        InputError: If the load would take more than 2 million jobs.

    Example:
        >>> jobs = rs.job_mix(gpus=1024, days=1, load=0.9)
        >>> jobs.height, jobs["gpus"].median(), jobs["gpus"].max()
        (245, 1.0, 512)
        >>> gpu_days = (jobs["gpus"] * jobs["duration"]).sum() / 86_400
        >>> round(gpu_days / 1024, 2)
        0.9
    """
    gpus = whole_number("gpus", gpus, most=MAX_GPUS)
    period = finite_number("days", days, least=1e-3, most=36_500) * DAY
    total_work = finite_number("load", load, positive=True, most=100) * gpus * period
    random = np.random.default_rng(whole_number("seed", seed, least=0))
    kind_shares = _checked_kind_shares(kinds)
    size, duration = _draw_work(random, _allowed_sizes(gpus, smallest, largest), period, total_work)
    # Kinds have a separate random stream, so that changing their shares changes no other column.
    arrival_random, kind_random = random.spawn(2)
    kind = np.searchsorted(np.cumsum(kind_shares)[:-1], kind_random.random(len(size)), side="right")
    jobs = pl.DataFrame(
        {
            "arrival": arrival_random.uniform(0, period, len(size)),
            "gpus": size,
            "duration": duration,
            "kind": pl.Series(JOB_KINDS).gather(kind),
        }
    )
    return _wrapped_around(jobs, period)


def _draw_work(
    random: np.random.Generator, allowed_sizes: Ints, period: float, total_work: float
) -> tuple[Ints, Floats]:
    """Draws the sizes and durations of jobs whose GPU seconds add up to exactly `total_work`."""
    distribution = _fitted_distribution()
    probabilities = _size_probabilities(allowed_sizes, distribution.size_decay)

    def draw(count: int) -> tuple[Ints, Floats]:
        size = random.choice(allowed_sizes, count, p=probabilities)
        median = distribution.median_seconds * size**distribution.duration_exponent
        return size, np.minimum(median * random.lognormal(0, distribution.sigma, count), period)

    size, duration = draw(_FIRST_DRAW)
    while size @ duration < total_work and len(size) <= MAX_JOBS:
        more_sizes, more_durations = draw(len(size))
        size = np.append(size, more_sizes)
        duration = np.append(duration, more_durations)
    work_so_far = np.cumsum(size * duration)
    last = int(np.searchsorted(work_so_far, total_work))
    if size @ duration < total_work or last >= MAX_JOBS:
        raise TooLargeError(
            f"This load needs more than the limit of {MAX_JOBS:,} jobs. Use fewer days, or raise "
            "smallest."
        )
    duration[last] -= (work_so_far[last] - total_work) / size[last]
    return size[: last + 1], duration[: last + 1]


def _wrapped_around(jobs: pl.DataFrame, period: float) -> pl.DataFrame:
    """Moves the part of each job that outlasts the period to time 0, and numbers the jobs."""
    time_left = period - pl.col("arrival")
    remainders = jobs.with_columns(arrival=pl.lit(0.0), duration=pl.col("duration") - time_left)
    cut_short = jobs.with_columns(duration=pl.min_horizontal("duration", time_left))
    pieces = pl.concat([remainders, cut_short]).filter(pl.col("duration") > 0)
    ordered = pieces.sort("arrival", maintain_order=True)
    return ordered.select(pl.int_range(pl.len()).alias("job"), pl.all())


def _checked_kind_shares(kinds: Mapping[JobKind, float] | None) -> Floats:
    """Returns the share of each of `JOB_KINDS`, scaled so that they add up to 1."""
    stated = _DEFAULT_KIND_SHARES if kinds is None else with_known_keys("kinds", kinds, JOB_KINDS)
    shares = floats(
        [finite_number(f"kinds[{kind!r}]", stated.get(kind, 0), most=1e18) for kind in JOB_KINDS]
    )
    if not shares.any():
        raise InputError(
            f"{shown('kinds', kinds)} has no share above 0. Use shares such as "
            f"{_DEFAULT_KIND_SHARES}."
        )
    return floats(shares / shares.sum())


def _allowed_sizes(gpus: int, smallest: int, largest: int | None) -> Ints:
    """Returns the powers of two within the limits, or only `smallest` if there are none."""
    smallest = whole_number("smallest", smallest, most=gpus)
    if largest is None:
        max_size = max(min(_published_statistics()["most_gpus"], gpus // 2), smallest)
    else:
        max_size = whole_number("largest", largest, least=smallest, most=gpus)
    powers = 2 ** np.arange(max_size.bit_length())
    return powers[powers >= smallest] if powers[-1] >= smallest else np.array([smallest])


def _size_probabilities(sizes: Ints, size_decay: float) -> Floats:
    """Returns the probability of each size, in the proportions of the published cluster.

    There, the sizes from 2 GPUs up share the probability that single-GPU jobs leave over.
    """
    exponents = np.arange(1, np.log2(_published_statistics()["most_gpus"]) + 1)
    total_weight = (size_decay**exponents).sum()
    of_larger_sizes = (1 - _SHARE_ON_ONE_GPU) * size_decay ** np.log2(sizes) / total_weight
    probabilities = np.where(sizes == 1, _SHARE_ON_ONE_GPU, of_larger_sizes)
    return floats(probabilities / probabilities.sum())


def _published_statistics() -> dict[str, Any]:
    return data_table("job_statistics.csv").row(0, named=True)


@cache
def _fitted_distribution() -> _JobDistribution:
    """Solves for each parameter in turn, so that it reproduces one published figure."""
    published = _published_statistics()
    sizes = 2 ** np.arange(published["most_gpus"].bit_length())

    def mean_size(size_decay: float) -> float:
        return float(_size_probabilities(sizes, size_decay) @ sizes)

    size_decay = _solve_for(mean_size, published["mean_gpus"], 0.1, 2)
    probabilities = _size_probabilities(sizes, size_decay)

    def time_weighted_size(exponent: float) -> float:
        return float(np.average(sizes, weights=probabilities * sizes**exponent))

    gpus_per_job_second = published["gpu_seconds"] / published["jobs"] / published["mean_seconds"]
    exponent = _solve_for(time_weighted_size, gpus_per_job_second, 0, 2)

    def median_on_one_gpu(sigma: float) -> float:
        mean_on_one_gpu = published["mean_seconds"] / (probabilities @ sizes**exponent)
        return float(mean_on_one_gpu / np.exp(sigma**2 / 2))

    def share_below_published_median(sigma: float) -> float:
        medians = median_on_one_gpu(sigma) * sizes**exponent
        log_ratios = np.log(published["median_seconds"] / medians)
        return float(probabilities @ [NormalDist(0, sigma).cdf(ratio) for ratio in log_ratios])

    sigma = _solve_for(share_below_published_median, 0.5, 0.5, 4)
    return _JobDistribution(size_decay, median_on_one_gpu(sigma), exponent, sigma)


def _solve_for(function: Callable[[float], float], target: float, low: float, high: float) -> float:
    """Finds the argument from `low` to `high` at which a rising function reaches the target."""
    from scipy.optimize import brentq

    return float(brentq(lambda value: function(value) - target, low, high))
