"""Fits the speed of a cluster's kernels to steps that its owner measured."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from railsim._base.checks import shown
from railsim._base.columns import Floats, floats
from railsim._base.errors import InputError
from railsim._base.files import errors_located_at
from railsim._base.units import format_time, parse_time
from railsim.fabric import Cluster
from railsim.training import Model, Plan, train_step

MAX_STEPS = 1000
_SLOWEST, _FASTEST = 0.02, 10.0

OwnStep = tuple[Model | str, Plan, float | str]


def with_own_steps(cluster: Cluster, entries: Sequence[Any]) -> Cluster:
    """All compute gets one factor, which may be above or below 1. Traffic stays as it was."""
    from scipy.optimize import least_squares

    steps = []
    for number, entry in enumerate(entries):
        with errors_located_at(f"measurements[{number}]"):
            steps.append(_checked(cluster, entry))

    def misses(slowness: Floats) -> Floats:
        fitted = _with_speed(cluster, 1 / slowness[0])
        return floats(
            [train_step(fitted, model, plan).time / time - 1 for model, plan, time in steps]
        )

    # A step's time is nearly linear in the slowness.
    limits = (1 / _FASTEST, 1 / _SLOWEST)
    found = least_squares(
        misses, [1.0], bounds=limits, diff_step=0.01, xtol=1e-5, loss="soft_l1", f_scale=0.1
    )
    if found.active_mask.any() and np.median(np.abs(found.fun)) > 0.01:
        worst = int(np.abs(found.fun).argmax())
        time = steps[worst][2]
        raise InputError(
            f"measurements[{worst}] took {format_time(time)}, and kernels at {1 / found.x[0]:.2g} "
            f"times the usual speed still give {format_time(time * (1 + found.fun[worst]))}. Check "
            "its plan, its unit, and the cluster's bandwidths."
        )
    return _with_speed(cluster, round(1 / float(found.x[0]), 6))


def _checked(cluster: Cluster, entry: Any) -> tuple[Model, Plan, float]:
    if not isinstance(entry, tuple | list) or len(entry) != 3:
        raise InputError(f"{shown('step', entry)} is not a measured step. Use (model, plan, time).")
    step = train_step(cluster, entry[0], entry[1])
    if not (time := parse_time("time", entry[2])):
        raise InputError("time=0 is no measurement. Use the seconds that a step took.")
    return step.model, entry[1], time


def _with_speed(cluster: Cluster, speed: float) -> Cluster:
    partitions = tuple(
        one.with_domain(replace(one.domain, gpu=replace(one.domain.gpu, kernel_speed=speed)))
        for one in cluster.partitions
    )
    return replace(cluster, partitions=partitions)
