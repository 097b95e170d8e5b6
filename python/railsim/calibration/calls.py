"""`calibrate`: a cluster fitted to its owner's measurements."""

from collections.abc import Iterable

from railsim._base.checks import bounded_list
from railsim._base.choices import OperationName
from railsim._base.errors import InputError
from railsim._base.progress import Progress
from railsim.calibration.collectives import with_own_collectives
from railsim.calibration.measurements import Measurements
from railsim.calibration.own_steps import MAX_STEPS, OwnStep, with_own_steps
from railsim.fabric import Cluster, check_cluster
from railsim.training import Plan


@Progress("Calibrating")
def calibrate(
    cluster: Cluster,
    measurements: Measurements | Iterable[OwnStep],
    *,
    op: OperationName | None = None,
    ranks: int | None = None,
    hosts: int | None = None,
) -> Cluster:
    """The cluster fitted to runs on it. Its links stay as they are, and `to_toml` saves the rest.

    `measurements` is a log of nccl-tests, or a table with op, ranks, size and time. That fits the
    library's overheads, and `op`, `ranks` and `hosts` fill in where it is silent. Or it is a list
    of measured steps, each `(model, plan, time)`. That fits the speed of the GPUs' kernels.
    """
    if check_cluster(cluster).is_ideal:
        raise InputError("An ideal cluster has no overheads to fit. Pass it without .ideal().")
    if not isinstance(measurements, list | tuple) or not any(map(_is_of_a_step, measurements)):
        return with_own_collectives(cluster, measurements, op=op, ranks=ranks, hosts=hosts)  # type: ignore[arg-type]
    if (op, ranks, hosts) != (None, None, None):
        raise InputError(
            "op, ranks and hosts describe nccl-tests, and these are steps. Leave them out."
        )
    is_lone = any(isinstance(one, Plan) for one in measurements)
    return with_own_steps(
        cluster,
        [measurements] if is_lone else bounded_list("measurements", measurements, MAX_STEPS),
    )


def _is_of_a_step(entry: object) -> bool:
    return isinstance(entry, Plan | tuple | list)
