"""The calls that time one collective, as a workload of one op."""

from collections.abc import Iterable
from dataclasses import replace

import polars as pl
from numpy.typing import ArrayLike

from railsim._base.checks import instance_of
from railsim._base.choices import AlgorithmName, HetcclMechanism, OperationName, RoutingName
from railsim.collectives.backends import check_mechanisms
from railsim.collectives.request import Request
from railsim.engine.settings import Settings
from railsim.fabric import Cluster
from railsim.schedules import Schedule
from railsim.workloads.result import Result
from railsim.workloads.simulator import Simulator


def collective(
    cluster: Cluster,
    op: OperationName,
    size: float | str,
    *,
    ranks: Iterable[int] | None = None,
    root: int = 0,
    algorithm: AlgorithmName | Schedule = "auto",
    routing: RoutingName | None = None,
    seed: int = 0,
    fold: bool = True,
    tolerance: float | None = None,
    without: Iterable[HetcclMechanism] = (),
) -> Result:
    """Simulates one collective. `size` means what it means in nccl-tests.

    `ranks` are GPU numbers, by default all that survive, and `root` is a place among them.
    `routing` is by default that of the cluster's technology. `"spray"` uses all shortest paths,
    `"ecmp"` hashes each queue pair onto one by `seed`, and `"nonminimal"` takes longer paths too,
    on a network that is no Clos.

    `fold=False` plays every flow by itself, for the same answer. `tolerance` is the relative error
    allowed in each op's finish, for speed. Unset, times are exact unless that would take over a
    second. They are then within 3%, and `notes` says so. 0 is always exact. Across the parts of a
    mixed cluster, `without` switches off any of `"device_to_device"`, `"border_communicator"`,
    `"spreading"` and `"pipelining"`.
    """
    request = Request.checked(cluster, op, size, ranks, root)
    settings = Settings.checked(routing, seed, fold, tolerance)
    operation = request.operation._replace(without=check_mechanisms(without))
    return Simulator(cluster, settings).play_alone(replace(request, operation=operation), algorithm)


def all_to_all_v(
    cluster: Cluster,
    matrix: ArrayLike | pl.DataFrame,
    *,
    ranks: Iterable[int] | None = None,
    algorithm: AlgorithmName = "auto",
    routing: RoutingName | None = None,
    seed: int = 0,
    fold: bool = True,
    tolerance: float | None = None,
) -> Result:
    """An all-to-all in which rank `src` sends `matrix[src][dst]` bytes to rank `dst`.

    The result's size is the largest sum of a row. The options are `collective`'s.
    """
    settings = Settings.checked(routing, seed, fold, tolerance)
    request = Request.of_matrix(cluster, matrix, ranks)
    return Simulator(cluster, settings).play_alone(request, algorithm)


def play(
    cluster: Cluster,
    schedule: Schedule,
    size: float | str,
    *,
    ranks: Iterable[int] | None = None,
    routing: RoutingName | None = None,
    seed: int = 0,
    fold: bool = True,
    tolerance: float | None = None,
) -> Result:
    """Times a given schedule: a result's, or one from `Schedule.from_sends` or `read_msccl`.

    A synthesized schedule keeps its paths on the fabric that it was made for, and is routed
    anywhere else. The options are `collective`'s.
    """
    makers = "rs.Schedule.from_sends or rs.read_msccl, or take a result's .schedule"
    instance_of("schedule", schedule, Schedule, makers)
    settings = Settings.checked(routing, seed, fold, tolerance)
    request = Request.checked(cluster, schedule.op, size, ranks, 0)
    return Simulator(cluster, settings).play_alone(request, schedule)
