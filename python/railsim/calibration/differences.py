"""Compares pairs of published steps that differ in their network or in ep.

Much of a step's error cancels in the ratio of two times. What remains is the error to expect when
railsim compares two networks.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from functools import cache
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from railsim._base.columns import Floats, floats
from railsim._base.resources import data_table
from railsim.calibration.published_steps import MeasuredStep, measured_steps

# The settings that may change together with ep. Sources seldom change ep alone. Most move GPUs from
# pp or add replicas, and a few compare two releases.
_MAY_CHANGE_WITH_EP = ({"release"}, {"dp", "pp"}, {"dp", "global_batch"})
_VARIED_SETTINGS = {"nic_gbps", "ep"}.union(*_MAY_CHANGE_WITH_EP)
_EFA_FAMILY = "aws-moe"


class _StepPair(NamedTuple):
    changed: str
    """Either "network" or "ep"."""
    also_changed: set[str]
    before: MeasuredStep
    after: MeasuredStep


def step_differences() -> pl.DataFrame:
    """Returns a row for each pair, with its `measured` and `predicted` ratio.

    A ratio is the GPU seconds per sequence after the change, divided by those before it. The
    predictions come from fits that left out every run of the pair's model.
    """
    runs = measured_steps()
    left_out_error = dict(zip(runs, data_table("step_errors.csv")["left_out"], strict=True))
    rows = []
    for changed, also_changed, before, after in _comparable_pairs(runs):
        measured = _gpu_seconds_per_sequence(after) / _gpu_seconds_per_sequence(before)
        rows.append(
            {
                "changed": changed,
                "also": ", ".join(sorted(also_changed)) or None,
                **{name: before.row[name] for name in ("family", "model", "domain")},
                "dispatch": before.plan.dispatch,
                "before": _describe_setting(changed, before),
                "after": _describe_setting(changed, after),
                "measured": measured,
                "predicted": measured * (1 + left_out_error[after]) / (1 + left_out_error[before]),
                "source": before.row["source"],
            }
        )
    return pl.DataFrame(rows, infer_schema_length=None)


@cache
def errors_of_differences() -> Floats:
    """Returns how far off each pair's predicted change is, as a share of that predicted change.

    A change is the logarithm of a ratio. The pairs on AWS's EFA are left out, because railsim does
    not model that network.
    """
    pairs = step_differences().filter(pl.col("family") != _EFA_FAMILY)
    predicted = pairs["predicted"].log().to_numpy()
    measured = pairs["measured"].log().to_numpy()
    return floats(np.abs(measured / predicted - 1))


@cache
def error_of_no_difference() -> float:
    """Returns the relative gap that DeepSeek measured between two networks that railsim ties."""
    times = data_table("deepseek_step.csv").filter(phase="step")["time"].to_numpy()
    return float(times.max() / times.min() - 1)


def _comparable_pairs(runs: list[MeasuredStep]) -> Iterator[_StepPair]:
    """Yields the pairs, in each of which `after` has the larger ep or the slower NICs."""
    groups = defaultdict[object, list[MeasuredStep]](list)
    for run in sorted(runs, key=lambda run: (run.plan.ep, -run.cluster.domain.nic_bandwidth)):
        fixed = (value for name, value in _settings(run).items() if name not in _VARIED_SETTINGS)
        groups[run.model, *fixed].append(run)
    for group in groups.values():
        for before, after in combinations(group, 2):
            differing = {name for name, _ in _settings(before).items() - _settings(after).items()}
            besides_ep = differing - {"ep"}
            if differing == {"nic_gbps"}:
                yield _StepPair("network", set(), before, after)
            elif "ep" in differing and any(besides_ep <= names for names in _MAY_CHANGE_WITH_EP):
                yield _StepPair("ep", besides_ep, before, after)


def _settings(run: MeasuredStep) -> dict[str, Any]:
    columns = ("family", "domain", "release", "routing", "nic_gbps")
    return asdict(run.plan) | {name: run.row[name] for name in columns}


def _gpu_seconds_per_sequence(run: MeasuredStep) -> float:
    return run.time * run.plan.n_gpus / run.plan.global_batch


def _describe_setting(changed: str, run: MeasuredStep) -> str:
    return f"ep={run.plan.ep}" if changed == "ep" else f"{run.row['nic_gbps']:g} Gb/s"
