"""Fits the unevenness of spraying to packet-level runs, and gives the errors of each technology.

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
from railsim.calibration.packet_runs import STANDS_FOR, PacketRun, read_packet_runs
from railsim.hardware.technology import TECHNOLOGIES_FILE, Technology, technology_of

HEALTHY, VICTIM, SLOW = "healthy links", "the lighter of two jobs under PFC", "slow links"
OTHER_VICTIM = "the lighter of two jobs, other transports"
_UNEVENNESS = np.arange(0, 8.01, 0.25)
# In these patterns the two jobs are unlike, and the one that max-min sharing ends first is lighter.
_UNLIKE_JOBS = ("victim", "victim7", "ringatoa")


def errors_of(run: PacketRun, technology: Technology | None) -> pl.DataFrame:
    """A row for each job, with the error of its last finish."""
    flows = run.flows.with_columns(ours=1e6 * run.finishes(technology))
    error = pl.max("ours") / pl.max("finish_us") - 1
    return flows.group_by("job").agg(pl.max("finish_us"), error=error).sort("job")


def jobs_of(runs: Iterable[PacketRun]) -> pl.DataFrame:
    """A row for each job of each run: its group, and its error as a `fluid` and as shipped."""
    return pl.DataFrame(row for run in runs for row in _jobs(run))


def _jobs(run: PacketRun) -> Iterator[dict[str, Any]]:
    fluid, name = errors_of(run, None), STANDS_FOR[run.transport]
    lighter = (fluid["finish_us"] * (1 + fluid["error"])).arg_min()
    shipped = errors_of(run, technology_of(name))["error"]
    for place, job in enumerate(fluid.to_dicts()):
        group = SLOW if run.slow_spines else HEALTHY
        if run.pattern in _UNLIKE_JOBS and place == lighter:
            group = VICTIM if name == "roce" else OTHER_VICTIM
        labels = {"run": run.name, "pattern": run.pattern, "transport": run.transport}
        figures = {"fluid": job["error"], "error": shipped[place]}
        yield labels | {"job": job["job"], "technology": name, "group": group} | figures


def trials_of(runs: Iterable[PacketRun], jobs: pl.DataFrame) -> pl.DataFrame:
    """The sprayed `jobs`, with a row for each unevenness that is tried."""
    trials = (
        errors_of(run, replace(technology_of(STANDS_FOR[run.transport]), unevenness=tried))
        .select("job", "error")
        .with_columns(run=pl.lit(run.name), unevenness=tried)
        for run in runs
        if run.is_sprayed
        for tried in _UNEVENNESS
    )
    return jobs.drop("error").join(pl.concat(trials), on=["run", "job"])


def fit(trials: pl.DataFrame, technology: str) -> float:
    """The unevenness with the least mean error on healthy links."""
    own = trials.filter(technology=technology, group=HEALTHY).group_by("unevenness")
    means = own.agg(pl.col("error").abs().mean()).sort("error", "unevenness")
    return float(means["unevenness"][0])


def left_out(jobs: pl.DataFrame, trials: pl.DataFrame) -> pl.DataFrame:
    """The jobs, each sprayed one under a fit that saw no run of its pattern."""
    sprayed = [
        own.filter(unevenness=fit(trials.filter(pl.col("pattern") != pattern), technology))
        for (technology, pattern), own in trials.group_by("technology", "pattern")
    ]
    hashed = jobs.join(trials, on="run", how="anti")
    return pl.concat([hashed, *(one.select(jobs.columns) for one in sprayed)])


def summary(jobs: pl.DataFrame, *by: str) -> pl.DataFrame:
    """The sizes of the errors, and of those of pure fluid flows."""
    error, fluid = pl.col("error").abs(), pl.col("fluid").abs()
    figures = {"median": error.median(), "p90": error.quantile(0.9, "linear"), "worst": error.max()}
    figures |= {"fluid_median": fluid.median(), "fluid_p90": fluid.quantile(0.9, "linear")}
    return jobs.group_by(by).agg(jobs=pl.len(), **figures).sort(by)


def fitted_table(trials: pl.DataFrame) -> pl.DataFrame:
    """RoCE's sprayed runs are those that stand for InfiniBand, so the two get one figure."""
    local, end_to_end = (fit(trials, name) for name in ("infiniband", "ultra_ethernet"))
    unevenness = pl.when("adapts_locally").then(local).otherwise(end_to_end)
    return data_table(TECHNOLOGIES_FILE).with_columns(unevenness=unevenness)


def main(folder: str, written: str | None = None) -> None:
    runs = read_packet_runs(Path(folder))
    jobs = jobs_of(runs)
    trials = trials_of(runs, jobs)
    table, errors = fitted_table(trials), left_out(jobs, trials)
    with pl.Config(tbl_rows=30, tbl_cols=10, fmt_str_lengths=50, float_precision=3):
        print(table.select("name", "unevenness"))
        print(summary(errors, "group"), summary(errors, "group", "transport"), sep="\n")
    if written:
        write_atomically(written, table.write_csv())


if __name__ == "__main__":
    main(*sys.argv[1:3])
