"""Fits the unevenness of spraying to packet-level runs, and prints each technology's errors.

python -m railsim.calibration.packets FOLDER [data/technologies.csv]
"""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from railsim._base.files import write_atomically
from railsim._base.resources import data_table
from railsim.calibration.packet_runs import TECHNOLOGY_OF_TRANSPORT, PacketRun, read_packet_runs
from railsim.hardware.technology import TECHNOLOGIES_FILE, Technology, technology_of

# The groups of jobs whose errors are reported separately.
HEALTHY = "healthy links"
SLOW = "slow links"
VICTIM = "the lighter of two jobs under PFC"
OTHER_VICTIM = "the lighter of two jobs, other transports"

_UNEVENNESS_TO_TRY = np.arange(0, 8.01, 0.25)
# These patterns have two different jobs. The lighter job is the one that ends first under max-min
# fair sharing.
_TWO_JOB_PATTERNS = ("victim", "victim7", "ringatoa")


def _errors_by_job(run: PacketRun, technology: Technology | None) -> pl.DataFrame:
    """Returns a row for each job, with the relative error of its last flow's finish."""
    flows = run.flows.with_columns(predicted_us=1e6 * run.predicted_finishes(technology))
    error = pl.max("predicted_us") / pl.max("finish_us") - 1
    return flows.group_by("job").agg(pl.max("finish_us"), error=error).sort("job")


def score_jobs(runs: Iterable[PacketRun]) -> pl.DataFrame:
    """Returns a row for each job of each run, with its `group` and two errors.

    `fluid` is the error of pure fluid flows, and `error` is the error with the stored technology.
    """
    return pl.DataFrame(row for run in runs for row in _job_rows(run))


def _job_rows(run: PacketRun) -> Iterator[dict[str, Any]]:
    technology = TECHNOLOGY_OF_TRANSPORT[run.transport]
    fluid = _errors_by_job(run, None)
    errors = _errors_by_job(run, technology_of(technology))["error"]
    lighter_job = (fluid["finish_us"] * (1 + fluid["error"])).arg_min()
    for row, job in enumerate(fluid.to_dicts()):
        if run.pattern in _TWO_JOB_PATTERNS and row == lighter_job:
            group = VICTIM if technology == "roce" else OTHER_VICTIM
        else:
            group = SLOW if run.slow_spines else HEALTHY
        yield {
            "run": run.name,
            "pattern": run.pattern,
            "transport": run.transport,
            "job": job["job"],
            "technology": technology,
            "group": group,
            "fluid": job["error"],
            "error": errors[row],
        }


def unevenness_trials(runs: Iterable[PacketRun], jobs: pl.DataFrame) -> pl.DataFrame:
    """Repeats each sprayed job of `score_jobs` with its error at every unevenness that is tried."""
    trials = []
    for run in runs:
        if not run.is_sprayed:
            continue
        technology = technology_of(TECHNOLOGY_OF_TRANSPORT[run.transport])
        for unevenness in _UNEVENNESS_TO_TRY:
            errors = _errors_by_job(run, replace(technology, unevenness=unevenness))
            trials.append(
                errors.select("job", "error", run=pl.lit(run.name), unevenness=unevenness)
            )
    return jobs.drop("error").join(pl.concat(trials), on=["run", "job"])


def _best_unevenness(trials: pl.DataFrame, technology: str) -> float:
    """Returns the unevenness with the smallest mean error on healthy links."""
    healthy = trials.filter(technology=technology, group=HEALTHY)
    mean_errors = healthy.group_by("unevenness").agg(pl.col("error").abs().mean())
    return float(mean_errors.sort("error", "unevenness")["unevenness"][0])


def left_out_jobs(jobs: pl.DataFrame, trials: pl.DataFrame) -> pl.DataFrame:
    """Gives each sprayed job the error under a fit that saw no run of the job's pattern."""
    tables = [jobs.join(trials, on="run", how="anti")]
    for (technology, pattern), group in trials.group_by("technology", "pattern"):
        unevenness = _best_unevenness(trials.filter(pl.col("pattern") != pattern), technology)
        tables.append(group.filter(unevenness=unevenness).select(jobs.columns))
    return pl.concat(tables)


def summarize_errors(jobs: pl.DataFrame, *by: str) -> pl.DataFrame:
    """Returns quantiles of the absolute errors, beside those of pure fluid flows."""
    error = pl.col("error").abs()
    fluid_error = pl.col("fluid").abs()
    quantiles = jobs.group_by(by).agg(
        jobs=pl.len(),
        median=error.median(),
        p90=error.quantile(0.9, "linear"),
        worst=error.max(),
        fluid_median=fluid_error.median(),
        fluid_p90=fluid_error.quantile(0.9, "linear"),
    )
    return quantiles.sort(by)


def fitted_technologies(trials: pl.DataFrame) -> pl.DataFrame:
    """Returns the table of technologies with the fitted unevenness.

    The runs that stand for InfiniBand also stand for sprayed RoCE, so those two share one value.
    """
    unevenness = (
        pl.when("adapts_locally")
        .then(_best_unevenness(trials, "infiniband"))
        .otherwise(_best_unevenness(trials, "ultra_ethernet"))
    )
    return data_table(TECHNOLOGIES_FILE).with_columns(unevenness=unevenness)


def main(folder: str, path: str | None = None) -> None:
    runs = read_packet_runs(Path(folder))
    jobs = score_jobs(runs)
    trials = unevenness_trials(runs, jobs)
    technologies = fitted_technologies(trials)
    left_out = left_out_jobs(jobs, trials)
    with pl.Config(tbl_rows=30, tbl_cols=10, fmt_str_lengths=50, float_precision=3):
        print(technologies.select("name", "unevenness"))
        print(summarize_errors(left_out, "group"))
        print(summarize_errors(left_out, "group", "transport"))
    if path:
        write_atomically(path, technologies.write_csv())


if __name__ == "__main__":
    main(*sys.argv[1:3])
