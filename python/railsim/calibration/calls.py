"""The public function `calibrate`."""

from collections.abc import Iterable

from railsim._base.checks import bounded_list
from railsim._base.choices import OperationName
from railsim._base.errors import InputError
from railsim._base.progress import Progress
from railsim.calibration.collectives import calibrate_collectives
from railsim.calibration.measurements import Measurements, RunDefaults
from railsim.calibration.user_steps import MAX_STEPS, StepMeasurement, calibrate_kernel_speed
from railsim.fabric import Cluster, check_cluster
from railsim.training import Plan


@Progress("Calibrating")
def calibrate(
    cluster: Cluster,
    measurements: Measurements | Iterable[StepMeasurement],
    *,
    op: OperationName | None = None,
    ranks: int | None = None,
    hosts: int | None = None,
) -> Cluster:
    """Fits a cluster's constants to collectives or training steps that you measured on it.

    Measured collectives fit the overheads of the collective library. The links stay as they are, so
    no time falls below its lower bound. A constant changes only if that gains more than 2% of the
    fit's loss. Runs inside one domain fit the constants for the inside of a domain. Runs across
    domains cannot tell slow links inside from a slow network, so they fit only the network's
    constants and `tree_share`, unless they are faster than any network could explain.

    Measured training steps fit one factor on all compute, which is the GPU's `kernel_speed` and may
    be above or below 1. Traffic stays as it was.

    Args:
        cluster: The cluster that was measured, without `.ideal()`. A run's ranks are shared evenly
            among the first domains that have room, using as few domains as its hosts need. On a
            mixed cluster they must fit in the first part.
        measurements: For collectives, the path of an nccl-tests log, or a Polars table of up to
            100,000 rows with the columns `op`, `ranks`, `size` and `time`, such as
            `read_nccl_tests` returns. For training, a list of up to 1,000 steps, each a tuple
            `(model, plan, time)`. Sizes are in bytes and times in seconds, or text with a unit.
        op: The operation, for runs whose log or table does not state it. It is "all_reduce",
            "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce" or "send_recv".
        ranks: The number of ranks, for runs whose log or table does not state it.
        hosts: The number of hosts, for runs whose log or table does not state it. By default the
            ranks fill the fewest hosts.

    Returns:
        A new cluster with the fitted constants, which its `to_toml` saves. After a fit to
        collectives, its `notes` say which constants changed.

    Raises:
        InputError: If a measurement is incomplete, contradicts `op`, `ranks` or `hosts`, or does
            not fit on the cluster, or if no plausible kernel speed explains the steps.

    Example:
        Suppose that an all-reduce of 1 GB on two servers was measured at 10 ms.

        >>> import polars as pl
        >>> cluster = rs.rail_optimized("dgx-h100", gpus=16)
        >>> runs = pl.DataFrame({"op": "all_reduce", "ranks": 16, "size": 1e9, "time": 0.010})
        >>> mine = rs.calibrate(cluster, runs)
        >>> [round(rs.collective(c, "all_reduce", 1e9).time, 3) for c in (cluster, mine)]
        [0.004, 0.01]
    """
    if check_cluster(cluster).is_ideal:
        raise InputError("An ideal cluster has no overheads to fit. Pass it without .ideal().")
    if not isinstance(measurements, list | tuple) or not any(map(_belongs_to_step, measurements)):
        return calibrate_collectives(cluster, measurements, RunDefaults.checked(op, ranks, hosts))
    if (op, ranks, hosts) != (None, None, None):
        raise InputError(
            "op, ranks and hosts describe runs of nccl-tests, but these measurements are training "
            "steps. Leave the three out."
        )
    is_single_step = any(isinstance(entry, Plan) for entry in measurements)
    if is_single_step:
        return calibrate_kernel_speed(cluster, [measurements])
    return calibrate_kernel_speed(cluster, bounded_list("measurements", measurements, MAX_STEPS))


def _belongs_to_step(entry: object) -> bool:
    """Whether an entry is a step in a list of steps, or the plan in a single step."""
    return isinstance(entry, Plan | tuple | list)
