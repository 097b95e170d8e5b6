"""Reads the published training steps, and predicts each with `train_step`."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import polars as pl

from railsim import hardware
from railsim._base.choices import StepMethod
from railsim._base.divisors import ceil_div
from railsim._base.resources import data_table
from railsim.fabric import Cluster, rail_optimized
from railsim.training import Model, Plan, Step, model, train_step
from railsim.training.accuracy import RUN_GROUP_COLUMNS, step_kind


@dataclass(frozen=True, eq=False)
class MeasuredStep:
    """A row of `data/measured_steps.csv`."""

    row: dict[str, Any]
    cluster: Cluster
    model: Model
    plan: Plan
    time: float

    @property
    def kind(self) -> str:
        """The kind of step. It is "unfitted" if railsim lacks the run's network or software."""
        return "unfitted" if self.row["unfitted"] else step_kind(self.model, self.plan.software)

    @property
    def labels(self) -> dict[str, str]:
        """The columns that identify the run in `data/step_errors.csv`."""
        servers = f"{self.row['domain']} {self.row['gpu_memory_gib'] or ''}".strip()
        group = (self.plan.software, self.model.name, servers, self.plan.precision)
        group_labels = dict(zip(RUN_GROUP_COLUMNS, group, strict=True))
        return {"family": self.row["family"], "kind": self.kind, **group_labels}

    def predicted(self, method: StepMethod = "simulate", **changes: Any) -> Step:
        """Times the run's step, after changing any fields of its plan."""
        return train_step(self.cluster, self.model, replace(self.plan, **changes), method=method)


def measured_steps(*families: str) -> list[MeasuredStep]:
    """Returns the runs of these families, or all runs if no family is named."""
    rows = data_table("measured_steps.csv").to_dicts()
    return [_step_from_row(row) for row in rows if not families or row["family"] in families]


def _step_from_row(row: dict[str, Any]) -> MeasuredStep:
    changeable = ("layers", "seq_len", "dense_layers", "mtp_layers")
    changes = {name: row[name] for name in changeable if row[name] is not None}
    trained = model(row["model"], **changes)
    plan = Plan.from_row(row)
    # Some sources state only the TFLOP/s of each GPU.
    flops = trained.flops_per_token * trained.seq_len * plan.global_batch
    time = row["time"] or flops / (row["tflops_per_gpu"] * 1e12 * plan.n_gpus)
    domain = hardware.domain(
        row["domain"],
        size=row["domain_size"],
        nic_bandwidth=_scaled(row["nic_gbps"], 1e9 / 8),
        memory=_scaled(row["gpu_memory_gib"], 2**30),
        memory_bandwidth=_scaled(row["gpu_memory_tb_per_s"], 1e12),
    )
    cluster = _shared_cluster(domain, ceil_div(plan.n_gpus, domain.size))
    return MeasuredStep(row, cluster, trained, plan, time)


def _scaled(cell: float | None, unit: float) -> float | None:
    return None if cell is None else cell * unit


@cache
def _shared_cluster(domain: hardware.Domain, n_domains: int) -> Cluster:
    return rail_optimized(domain, gpus=n_domains * domain.size)


def step_errors(*families: str, method: StepMethod = "simulate", **changes: object) -> pl.DataFrame:
    """Returns a row for each run, with errors that are predicted / measured − 1.

    The errors in memory are null where the source gives no figure.
    """
    rows = []
    for run in measured_steps(*families):
        step = run.predicted(method, **changes)
        activations = dict(step.memory_breakdown.iter_rows())["activations"]
        rows.append(
            {
                **run.labels,
                "error": _relative_error(step.time, run.time),
                "memory_error": _relative_error(step.memory / 1e9, run.row["peak_memory_gb"]),
                "activation_error": _relative_error(
                    activations / 2**30, run.row["activations_gib"]
                ),
                "fits": step.fits,
            }
        )
    return pl.DataFrame(rows, infer_schema_length=None)


def _relative_error(predicted: float, measured: float | None) -> float | None:
    return predicted / measured - 1 if measured else None
