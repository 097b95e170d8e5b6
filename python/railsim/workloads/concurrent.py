"""Plays several collectives at once on one cluster."""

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

_DEFAULTS: dict[str, Any] = {
    "op": None,
    "size": None,
    "ranks": None,
    "root": 0,
    "algorithm": "auto",
    "start": 0.0,
}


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
    """Plays several collectives together, to show how much they slow each other.

    Each collective keeps the algorithm that it would take alone. For jobs of many operations, use
    `simulate` with a list of workloads.

    Args:
        cluster: The cluster that the jobs share.
        jobs: A dict for each collective, with the keys "op" and "size", and optionally "ranks",
            "root" and "algorithm". They mean the same as in `collective`. The optional key "start"
            says when the collective begins, in seconds or as a string such as "1ms".
        routing: "spray" spreads each flow over all shortest paths, "ecmp" hashes each queue pair
            onto one of them, and "nonminimal" also takes longer paths on a network that is not a
            Clos. By default the cluster's technology decides.
        seed: The seed of the hash under "ecmp".
        fold: Whether to play flows that behave alike as one. False plays every flow separately,
            which gives the same answer more slowly.
        tolerance: The relative error allowed in each finish time, in return for speed. By default
            times are exact unless that would take more than about a second, and are then within
            3%. With 0 they are always exact.

    Returns:
        A table with a row for each job, and these columns.

        - `op`, `size` and `algorithm`: the operation, its bytes, and the algorithm that ran.
        - `ranks`: how many ranks took part.
        - `start` and `finish`: when the collective began and ended, in seconds.
        - `alone`: the seconds that it takes with the cluster to itself.
        - `time`: the seconds that it took among the other jobs.
        - `slowdown`: `time` divided by `alone`.
        - `notes`: what its time rests on, as one text, or null.

    Example:
        Two broadcasts leave GPU 0 through the same NIC, so each takes twice as long.

        >>> cluster = rs.rail_only("dgx-h100", gpus=24).ideal()
        >>> jobs = [{"op": "broadcast", "size": "1GB", "ranks": [0, gpu]} for gpu in (8, 16)]
        >>> rs.concurrent(cluster, jobs)["slowdown"].round(2).to_list()
        [2.0, 2.0]
    """
    simulator = Simulator(check_cluster(cluster), Settings.checked(routing, seed, fold, tolerance))
    listed = bounded_list("jobs", jobs, MAX_WORKLOADS) if is_list(jobs) else []
    if not listed:
        raise InputError(f"{shown('jobs', jobs)} lists no job. Use [{{'op': ..., 'size': ...}}].")
    results, workloads = [], []
    for number, job in enumerate(listed):
        with errors_located_at(f"jobs[{number}]"):
            result, ops = _play_alone(job, simulator)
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


def _play_alone(job: Mapping[str, Any], simulator: Simulator) -> tuple[Result, Ops]:
    """Checks a job, and returns its result when it runs alone and the job as a workload."""
    instance_of("job", job, Mapping, "{'op': ..., 'size': ...}")  # type: ignore[type-abstract]
    values = _DEFAULTS | {one_of("key", key, _DEFAULTS): job[key] for key in job}
    request = Request.checked(
        simulator.cluster, values["op"], values["size"], values["ranks"], values["root"]
    )
    start = parse_time("start", values["start"])
    result = simulator.play_alone(request, values["algorithm"])
    [alone] = result.run.workloads
    [call] = alone.calls
    return result, Ops.single(call, request.size, start=start)
