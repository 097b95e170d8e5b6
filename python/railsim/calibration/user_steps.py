"""Fits the speed of a cluster's kernels to training steps that the user measured."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from railsim._base.checks import shown
from railsim._base.columns import Floats, floats
from railsim._base.errors import InputError
from railsim._base.files import errors_located_at
from railsim._base.units import format_time, parse_time
from railsim.fabric import Cluster
from railsim.training import Model, Plan, train_step

MAX_STEPS = 1000
_MIN_KERNEL_SPEED = 0.02
_MAX_KERNEL_SPEED = 10.0

StepMeasurement = tuple[Model | str, Plan, float | str]
"""A model, its plan, and the time that one step took."""


class _UserStep(NamedTuple):
    model: Model
    plan: Plan
    time: float


def calibrate_kernel_speed(cluster: Cluster, entries: Sequence[object]) -> Cluster:
    """Fits one factor on all compute, which may be above or below 1. Traffic stays as it was."""
    from scipy.optimize import least_squares

    steps = []
    for number, entry in enumerate(entries):
        with errors_located_at(f"measurements[{number}]"):
            steps.append(_checked_step(cluster, entry))

    # The unknown is the inverse of the speed, because a step's time is nearly linear in that.
    def relative_errors(inverse_speed: Floats) -> Floats:
        tried = _with_kernel_speed(cluster, 1 / inverse_speed[0])
        return floats(
            [train_step(tried, step.model, step.plan).time / step.time - 1 for step in steps]
        )

    solution = least_squares(
        relative_errors,
        [1.0],
        bounds=(1 / _MAX_KERNEL_SPEED, 1 / _MIN_KERNEL_SPEED),
        diff_step=0.01,
        xtol=1e-5,
        loss="soft_l1",
        f_scale=0.1,
    )
    speed = 1 / float(solution.x[0])
    errors = solution.fun
    is_at_bound = solution.active_mask.any()
    if is_at_bound and np.median(np.abs(errors)) > 0.01:
        worst = int(np.abs(errors).argmax())
        measured = steps[worst].time
        raise InputError(
            f"measurements[{worst}] took {format_time(measured)}, but even kernels at {speed:.2g} "
            f"times the usual speed give {format_time(measured * (1 + errors[worst]))}. Check its "
            "plan, its unit, and the cluster's bandwidths."
        )
    return _with_kernel_speed(cluster, round(speed, 6))


def _checked_step(cluster: Cluster, entry: object) -> _UserStep:
    if not isinstance(entry, tuple | list) or len(entry) != 3:
        raise InputError(f"{shown('step', entry)} is not a measured step. Use (model, plan, time).")
    model, plan, time = entry
    # Timing the step checks the model and the plan.
    model = train_step(cluster, model, plan).model
    seconds = parse_time("time", time)
    if not seconds:
        raise InputError("time=0 cannot be a measured step. Use the seconds that the step took.")
    return _UserStep(model, plan, seconds)


def _with_kernel_speed(cluster: Cluster, speed: float) -> Cluster:
    partitions = []
    for partition in cluster.partitions:
        gpu = replace(partition.domain.gpu, kernel_speed=speed)
        partitions.append(partition.with_domain(replace(partition.domain, gpu=gpu)))
    return replace(cluster, partitions=tuple(partitions))
