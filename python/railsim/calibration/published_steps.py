"""Published training steps, beside what railsim predicts for them."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import polars as pl

from railsim import hardware
from railsim._base.resources import data_table
from railsim.fabric import Cluster, rail_optimized
from railsim.training import Model, Plan, Step, model, train_step
from railsim.training.accuracy import GROUP, kind_of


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
        """Runs on a network or software that railsim does not model are a kind apart."""
        return "unfitted" if self.row["unfitted"] else kind_of(self.model, self.plan.software)

    @property
    def labels(self) -> dict[str, str]:
        hardware = f"{self.row['domain']} {self.row['gpu_memory_gib'] or ''}".strip()
        named = (self.plan.software, self.model.name, hardware, self.plan.precision)
        return {"family": self.row["family"], "kind": self.kind} | dict(
            zip(GROUP, named, strict=True)
        )

    def predicted(self, method: str = "simulate", **changes: Any) -> Step:
        """The run's step, with any of its plan's fields changed."""
        return train_step(self.cluster, self.model, replace(self.plan, **changes), method=method)


def measured_steps(*families: str) -> list[MeasuredStep]:
    """The runs of these families, or of all."""
    rows = data_table("measured_steps.csv").to_dicts()
    return [_step_of(row) for row in rows if not families or row["family"] in families]


def _step_of(row: dict[str, Any]) -> MeasuredStep:
    changes = {name: row[name] for name in ("layers", "seq_len", "dense_layers", "mtp_layers")}
    shape = model(row["model"], **{name: n for name, n in changes.items() if n is not None})
    plan = Plan.from_row(row)
    flops = shape.flops_per_token * shape.seq_len * plan.global_batch
    time = row["time"] or flops / (row["tflops_per_gpu"] * 1e12 * plan.n_gpus)
    unit = hardware.domain(
        row["domain"],
        size=row["domain_size"],
        nic_bandwidth=row["nic_gbps"] and row["nic_gbps"] * 1e9 / 8,
        memory=row["gpu_memory_gib"] and row["gpu_memory_gib"] * 2**30,
        memory_bandwidth=row["gpu_memory_tb_per_s"] and row["gpu_memory_tb_per_s"] * 1e12,
    )
    return MeasuredStep(row, _cluster(unit, -(-plan.n_gpus // unit.size)), shape, plan, time)


@cache
def _cluster(unit: hardware.Domain, domains: int) -> Cluster:
    return rail_optimized(unit, gpus=domains * unit.size)


def step_errors(*families: str, method: str = "simulate", **changes: object) -> pl.DataFrame:
    """A row for each run. An error is the prediction over the measurement, less one."""
    rows = []
    for run in measured_steps(*families):
        step, row = run.predicted(method, **changes), run.row
        held = dict(step.memory_breakdown.iter_rows())["activations"] / 2**30
        errors = {
            "error": step.time / run.time - 1,
            "memory_error": row["peak_memory_gb"] and step.memory / 1e9 / row["peak_memory_gb"] - 1,
            "activation_error": row["activations_gib"] and held / row["activations_gib"] - 1,
        }
        rows.append(run.labels | errors | {"fits": step.fits})
    return pl.DataFrame(rows, infer_schema_length=None)
