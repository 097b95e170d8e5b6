"""Several collectives at once on one fabric."""

from collections.abc import Iterable, Mapping
from typing import Any

import polars as pl

from railsim._base.checks import bounded_list, instance_of, is_list, one_of, shown
from railsim._base.choices import RoutingName
from railsim._base.errors import InputError
from railsim._base.files import errors_located_at
from railsim._base.notes import notes_in_one_cell
from railsim._base.progress import Progress
from railsim._base.units import parse_time
from railsim.collectives.request import Request
from railsim.engine.settings import Settings
from railsim.fabric import Cluster, check_cluster
from railsim.workloads.ops import Ops
from railsim.workloads.result import Result
from railsim.workloads.simulate import MAX_WORKLOADS
from railsim.workloads.simulator import Simulator

_DEFAULTS: dict[str, Any] = {"ranks": None, "root": 0, "algorithm": "auto", "start": 0.0}


@Progress("Simulating")
def concurrent(
    cluster: Cluster,
    jobs: Iterable[Mapping[str, Any]],
    *,
    routing: RoutingName | None = None,
    seed: int = 0,
    fold: bool = True,
    tolerance: float | None = None,
) -> pl.DataFrame:
    """Plays collectives together, to see them interfere. One row for each job.

    A job is a dict with `op` and `size`, and may have `ranks`, `root`, `algorithm` and `start`.
    Each keeps the algorithm that it would take alone.
    """
    simulator = Simulator(check_cluster(cluster), Settings.checked(routing, seed, fold, tolerance))
    listed = bounded_list("jobs", jobs, MAX_WORKLOADS) if is_list(jobs) else []
    if not listed:
        raise InputError(f"{shown('jobs', jobs)} lists no job. Use [{{'op': ..., 'size': ...}}].")
    results, workloads = [], []
    for number, job in enumerate(listed):
        with errors_located_at(f"jobs[{number}]"):
            result, ops = _by_itself(job, simulator)
        results.append(result)
        workloads.append(ops)
    time = pl.col("finish") - pl.col("start")
    return pl.DataFrame(
        {
            "op": [result.op for result in results],
            "size": [result.size for result in results],
            "ranks": [result.schedule.n_ranks for result in results],
            "algorithm": [result.algorithm for result in results],
            "start": [ops.start[0] for ops in workloads],
            "finish": simulator.play(*workloads).finish,
            "alone": [result.time for result in results],
        }
    ).with_columns(
        time=time,
        slowdown=(time / pl.col("alone")).fill_nan(1.0),
        notes=pl.Series([notes_in_one_cell(result.notes) for result in results], dtype=pl.String),
    )


def _by_itself(job: Mapping[str, Any], simulator: Simulator) -> tuple[Result, Ops]:
    """The job's result alone, and the job as a workload."""
    instance_of("job", job, Mapping, "{'op': ..., 'size': ...}")  # type: ignore[type-abstract]
    given = _DEFAULTS | {one_of("key", key, ["op", "size", *_DEFAULTS]): job[key] for key in job}
    asked = [given.get(key) for key in ("op", "size", "ranks", "root")]
    request = Request.checked(simulator.cluster, *asked)  # type: ignore[arg-type]
    start = parse_time("start", given["start"])
    result = simulator.play_alone(request, given["algorithm"])
    return result, Ops.lone(result.run.workloads[0].calls[0], request.size, start=start)
