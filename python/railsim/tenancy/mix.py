"""`job_mix`: jobs drawn to match the published statistics of a cluster that trains LLMs.

Published are the mean and the median of sizes and of durations, the largest size, and the total
GPU time. The shapes of the distributions are assumed. Sizes are powers of two, each a fixed factor
rarer than the last. Durations are lognormal, around a median that grows as a power of the size.
"""

from collections.abc import Callable, Mapping
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import polars as pl

from railsim._base.checks import finite_number, shown, whole_number
from railsim._base.columns import Floats, Ints, floats
from railsim._base.errors import InputError, TooLargeError
from railsim._base.resources import data_table
from railsim._base.toml_files import with_known_keys
from railsim._base.units import DAY
from railsim.formats.job_tables import MAX_JOBS
from railsim.hardware.catalogue import MAX_GPUS
from railsim.tenancy.kinds import KINDS

# These are assumptions. The published median says only that half of the jobs or more have one GPU.
_ON_ONE_GPU = 2 / 3
_SHARES = {"dense": 0.5, "moe": 0.3, "serving": 0.2}


class _Law(NamedTuple):
    rarity: float
    """The chance of a size, over that of half the size."""
    median: float
    """The seconds of a job on one GPU."""
    growth: float
    """The power of the size by which durations grow."""
    spread: float
    """The standard deviation of a duration's logarithm."""


def job_mix(
    *,
    gpus: int,
    days: float = 7,
    load: float = 0.9,
    seed: int = 0,
    kinds: Mapping[str, float] | None = None,
    smallest: int = 1,
    largest: int | None = None,
) -> pl.DataFrame:
    """A table for `tenants`, with `job`, `arrival`, `gpus`, `duration` and `kind`.

    The load is even from the start: what a job would do after the last day arrives at time 0.

    Args:
        load: the GPU time that the jobs ask for, over what `gpus` have in so many `days`.
        kinds: the shares of "dense", "moe" and "serving" jobs; by default 5:3:2.
        smallest, largest: in GPUs. By default up to 1,024, or half of a smaller cluster.
    """
    gpus, seconds = (
        whole_number("gpus", gpus, most=MAX_GPUS),
        finite_number("days", days, least=1e-3, most=36_500) * DAY,
    )
    work = finite_number("load", load, positive=True, most=100) * gpus * seconds
    random, shares = np.random.default_rng(whole_number("seed", seed, least=0)), _shares_of(kinds)
    law, sizes = _fitted(), _sizes(gpus, smallest, largest)
    chances = _chances(sizes, law.rarity)

    def drawn(count: int) -> tuple[Ints, Floats]:
        size = random.choice(sizes, count, p=chances)
        duration = law.median * size**law.growth * random.lognormal(0, law.spread, count)
        return size, np.minimum(duration, seconds)

    size, duration = drawn(1024)
    while (asked := size @ duration) < work and len(size) <= MAX_JOBS:
        more = drawn(len(size))
        size, duration = np.append(size, more[0]), np.append(duration, more[1])
    done = np.cumsum(size * duration)
    if asked < work or (count := int(np.searchsorted(done, work)) + 1) > MAX_JOBS:
        raise TooLargeError(
            f"That is more than the limit of {MAX_JOBS:,} jobs. Use fewer days, or raise smallest."
        )
    duration[count - 1] -= (done[count - 1] - work) / size[count - 1]
    # Each column has a stream of its own, so that other shares of kinds leave the jobs as they are.
    arrivals, labels = random.spawn(2)
    kind = np.searchsorted(np.cumsum(shares)[:-1], labels.random(count), side="right")
    jobs = {"arrival": arrivals.uniform(0, seconds, count), "gpus": size[:count]}
    return _wrapped(
        pl.DataFrame(jobs | {"duration": duration[:count], "kind": pl.Series(KINDS).gather(kind)}),
        seconds,
    )


def _wrapped(jobs: pl.DataFrame, seconds: float) -> pl.DataFrame:
    """The jobs in order of arrival. One that outlasts the period is cut in two."""
    left = seconds - pl.col("arrival")
    rests = jobs.with_columns(arrival=pl.lit(0.0), duration=pl.col("duration") - left)
    both = pl.concat([rests, jobs.with_columns(duration=pl.min_horizontal("duration", left))])
    ordered = both.filter(pl.col("duration") > 0).sort("arrival", maintain_order=True)
    return ordered.select(pl.int_range(pl.len()).alias("job"), pl.all())


def _shares_of(kinds: Mapping[str, float] | None) -> Floats:
    given = _SHARES if kinds is None else with_known_keys("kinds", kinds, KINDS)
    shares = floats(
        [finite_number(f"kinds[{kind!r}]", given.get(kind, 0), most=1e18) for kind in KINDS]
    )
    if not shares.any():
        raise InputError(f"{shown('kinds', kinds)} gives no kind a share. Use {_SHARES}.")
    return floats(shares / shares.sum())


def _sizes(gpus: int, smallest: int, largest: int | None) -> Ints:
    least = whole_number("smallest", smallest, most=gpus)
    usual = max(min(data_table("job_statistics.csv")["most_gpus"][0], gpus // 2), least)
    most = usual if largest is None else whole_number("largest", largest, least=least, most=gpus)
    powers = 2 ** np.arange(most.bit_length())
    return powers[powers >= least] if powers[-1] >= least else np.array([least])


def _chances(sizes: Ints, rarity: float) -> Floats:
    """In the published cluster, sizes from 2 up shared what those of one GPU left."""
    published = np.arange(1, np.log2(data_table("job_statistics.csv")["most_gpus"][0]) + 1)
    larger = (1 - _ON_ONE_GPU) * rarity ** np.log2(sizes) / (rarity**published).sum()
    chances = np.where(sizes == 1, _ON_ONE_GPU, larger)
    return floats(chances / chances.sum())


@cache
def _fitted() -> _Law:
    """Each constant in turn is solved for from one published figure."""
    trace = data_table("job_statistics.csv").row(0, named=True)
    sizes = 2 ** np.arange(trace["most_gpus"].bit_length())
    rarity = _solved(lambda factor: _chances(sizes, factor) @ sizes, trace["mean_gpus"], 0.1, 2)
    chances = _chances(sizes, rarity)
    busy_size = trace["gpu_seconds"] / trace["jobs"] / trace["mean_seconds"]
    growth = _solved(lambda by: np.average(sizes, weights=chances * sizes**by), busy_size, 0, 2)

    def median_with(spread: float) -> float:
        return float(trace["mean_seconds"] / (chances @ sizes**growth) / np.exp(spread**2 / 2))

    def share_below_the_median(spread: float) -> float:
        gaps = np.log(trace["median_seconds"] / (median_with(spread) * sizes**growth))
        return float(chances @ [*map(NormalDist(0, spread).cdf, gaps)])

    spread = _solved(share_below_the_median, 0.5, 0.5, 4)
    return _Law(rarity, median_with(spread), growth, spread)


def _solved(rising: Callable[[float], float], target: float, low: float, high: float) -> float:
    from scipy.optimize import brentq

    return float(brentq(lambda value: rising(value) - target, low, high))
