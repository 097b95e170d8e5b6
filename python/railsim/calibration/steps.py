"""Fits the constants of GPUs and of training stacks to the published steps.

python -m railsim.calibration.steps [FOLDER]

It prints the errors. If a folder such as `data` is named, it also writes the constants and the
errors there.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from railsim._base.columns import Bools, Floats, floats, ints
from railsim._base.files import write_atomically
from railsim._base.resources import data_table
from railsim.calibration.fitting import (
    FittedConstant,
    for_each_group,
    for_each_row,
    gauss_newton_step,
    group_weights,
    values_in_row,
)
from railsim.calibration.published_steps import MeasuredStep, measured_steps
from railsim.llm.dispatchers import dispatchers
from railsim.llm.kernels import Kernels
from railsim.llm.passes import step_work
from railsim.training.accuracy import RUN_GROUP_COLUMNS, median_errors
from railsim.training.analytic.step_time import analytic_parts
from railsim.training.experts import ExpertOptions
from railsim.training.jobs import PlacedJob
from railsim.training.playback import simulate_step
from railsim.training.rank_map import map_ranks
from railsim.workloads import Simulator

# The step in a constant's logarithm, for derivatives by finite differences.
_DIFFERENCE_STEP = 0.01
_PULL_TO_START = 0.03
# The files that hold the constants, and the column that names each file's rows.
_KEY_OF_TABLE = {
    "gpu_kernels.csv": "gpu",
    "software.csv": "software",
    "dispatchers.csv": "dispatch",
}

_A100 = ("a100", "a100-40gb", "a800", "a100-pcie")
_HOPPER = ("h100", "h200", "gh200", "h800", "h20", "h100-pcie")
_B200 = ("b200", "gb200")
_B300 = ("b300", "gb300")
_BLACKWELL = _B200 + _B300
_GENERATIONS = (_A100, _HOPPER, _BLACKWELL)
_WITH_GRACE_CPU = ("gh200", "gb200", "gb300")
_STACKS = ("megatron", "fsdp", "torchtitan")
# A GPU's speeds are those under Megatron, so only the other stacks have speed factors.
_OTHER_STACKS = ("fsdp", "torchtitan")
# These GPUs have no published runs and no measured best matmul. Each borrows the row of a similar
# GPU, except for the columns listed next.
_LENDER_OF_GPU = {"vr200": "gb200", "mi455x": "mi355x"}
_UNBORROWED_COLUMNS = ("gpu", "multiprocessors", "fp4_over_fp8", "best_matmul_tflops", "source")
# No step sustains more of the peak than the best single matmul that was measured on a GB200.
_BEST_GB200_SHARE = 1822 / 2500
CONSTANTS = (
    *for_each_group(
        (_A100, _HOPPER, ("b200", "b300")), "matmul_share", start=0.72, spread=1.2, most=1
    ),
    *for_each_row(
        ("gb200", "gb300"), "matmul_share", start=0.72, spread=1.2, most=_BEST_GB200_SHARE
    ),
    *for_each_group((_HOPPER, _BLACKWELL), "fp8_speed", start=0.95, spread=1.15, most=1.1),
    *for_each_group((_B200, _B300), "fp4_speed", start=0.8, spread=1.3, most=1.1),
    *for_each_group(_GENERATIONS, "memory_share", start=0.8, spread=1.15, most=1),
    *for_each_group((_HOPPER, _B200, _B300), "tuned_attention", start=0.6, spread=1.3, most=1),
    *for_each_group((_A100, _HOPPER), "portable_attention", start=0.5, spread=1.5, most=1),
    *for_each_group(_GENERATIONS, "ramp", start=64, spread=2),
    FittedConstant("attention_ramp", _A100 + _HOPPER + _BLACKWELL, start=256, spread=3),
    *for_each_group((_A100 + _HOPPER, _BLACKWELL), "softmax", start=32, spread=3),
    FittedConstant("host_speed", _WITH_GRACE_CPU, start=1, spread=1.5),
    *for_each_row(_OTHER_STACKS, "matmul_speed", start=1, spread=1.1),
    FittedConstant("attention_speed", ("torchtitan",), start=1, spread=1.3),
    *for_each_row(_OTHER_STACKS, "stream_bytes", start=1.3, spread=2),
    *for_each_row(_STACKS, "loss_bytes", start=20, spread=2),
    *for_each_row(_STACKS, "cast_bytes", start=4, spread=2),
    *for_each_row(_STACKS, "host_launch", start=2e-5, spread=3),
    *for_each_row(_STACKS, "host_step", start=0.01, spread=1.5),
    *for_each_row(_STACKS, "shard_bytes", start=2, spread=3),
    FittedConstant("overlap_bytes", _STACKS, start=2, spread=2),
    FittedConstant("expert_speed", _STACKS, start=0.9, spread=1.2, most=1),
    FittedConstant("expert_bytes", _STACKS, start=2, spread=2),
    # Megatron adds the experts' biases in FP32: a multiply, an add, a concatenation and a cast.
    FittedConstant("bias_bytes", _STACKS, start=34, spread=2),
    FittedConstant("fused_speed", _STACKS, start=0.9, spread=1.2, most=1),
    FittedConstant("host_expert", _STACKS, start=1e-5, spread=3),
    FittedConstant("host_overlap", _STACKS, start=5e-4, spread=3),
    FittedConstant("ungraphed_share", _STACKS, start=0.5, spread=1.5, most=1),
    FittedConstant("padded_share", _STACKS, start=0.5, spread=2, most=1),
    FittedConstant("sort_bytes", ("all_to_all",), start=12, spread=2),
    FittedConstant("sort_bytes", ("deepep", "hybridep"), start=6, spread=2),
    *for_each_row(dispatchers(), "host_pass", start=2e-3, spread=3),
)


@dataclass(eq=False)
class ReplayedStep:
    """A published run that is placed once, and can then be timed with any constants."""

    run: MeasuredStep
    job: PlacedJob
    simulator: Simulator

    @staticmethod
    def of(run: MeasuredStep) -> "ReplayedStep":
        job = PlacedJob.of(
            run.cluster, run.model, map_ranks(run.cluster, run.plan), ExpertOptions()
        )
        return ReplayedStep(run, job, Simulator(run.cluster))

    def simulated_time(self, constants: Sequence[FittedConstant], values: Floats) -> float:
        job = replace(self.job, kernels=(self._kernels_with(constants, values),))
        return simulate_step(job, self.simulator).time

    def analytic_times(self, constants: Sequence[FittedConstant], values: Floats) -> Floats:
        """Returns the closed-form time for each column of values. Extra columns cost little."""
        job = self.job
        plans = job.plans.take(np.zeros(values.shape[1], np.int64))
        work = step_work(plans, {self._kernels_with(constants, values): 1.0})
        parts = analytic_parts(plans, job.stages, work, job.costs, ints(job.rank_map.inside[3:]))
        return floats(sum(parts.values()))

    def _kernels_with(self, constants: Sequence[FittedConstant], values: Floats) -> Kernels:
        [kernels] = self.job.kernels
        dispatch = self.job.plan.dispatch
        gpu_values = values_in_row(kernels.gpu.name, constants, values)
        stack_values = values_in_row(kernels.software.software, constants, values)
        dispatcher_values = values_in_row(dispatch, constants, values)
        return replace(
            kernels,
            software=replace(kernels.software, **stack_values),
            dispatchers={dispatch: replace(kernels.dispatchers[dispatch], **dispatcher_values)},
            **gpu_values,
        )


@dataclass(eq=False)
class StepFit:
    """Fits the logarithms of the constants to some runs, by the Gauss-Newton method.

    Simulating a step is too slow for derivatives, so the fit uses the closed form. Now and then it
    simulates each run, to find the offset between the two for that run.
    """

    replays: list[ReplayedStep]
    constants: Sequence[FittedConstant] = CONSTANTS

    def __post_init__(self) -> None:
        self._measured_logs = np.log([replay.run.time for replay in self.replays])
        self._offsets = np.zeros(len(self.replays))
        self._is_fitted = np.array([replay.run.kind != "unfitted" for replay in self.replays])

    def solve(self) -> Floats:
        """Returns the fitted logarithms."""
        logs = np.log([constant.start for constant in self.constants])
        is_used = self._is_fitted
        for _ in range(2):
            logs = self._refine(logs, is_used, rounds=5)
            closed_form_residuals, _ = self._linearize(logs, is_used)
            self._offsets[is_used] += self.residuals(logs, is_used) - closed_form_residuals
        return self._refine(logs, is_used, rounds=3)

    def residuals(self, logs: Floats, is_chosen: Bools) -> Floats:
        """Returns log(simulated / measured) for the chosen runs."""
        values = np.exp(logs)
        times = [replay.simulated_time(self.constants, values) for replay in self._only(is_chosen)]
        return floats(np.log(times) - self._measured_logs[is_chosen])

    def left_out_residuals(self, logs: Floats) -> Floats:
        """Returns each run's residual under constants refitted without any run of its model."""
        models = np.array([replay.run.model.name for replay in self.replays])
        residuals = np.zeros(len(self.replays))
        for name in np.unique(models):
            is_left_out = models == name
            refitted = self._refine(logs, self._is_fitted & ~is_left_out, rounds=2)
            residuals[is_left_out] = self.residuals(refitted, is_left_out)
        return residuals

    def _only(self, is_chosen: Bools) -> list[ReplayedStep]:
        return [self.replays[run] for run in np.flatnonzero(is_chosen)]

    def _refine(self, logs: Floats, is_used: Bools, rounds: int) -> Floats:
        """Takes some Gauss-Newton steps from `logs`, on the runs that are used."""
        groups = [
            tuple(replay.run.labels[name] for name in ("family", *RUN_GROUP_COLUMNS))
            for replay in self._only(is_used)
        ]
        weights = group_weights(groups)
        for _ in range(rounds):
            residuals, jacobian = self._linearize(logs, is_used)
            logs = gauss_newton_step(
                self.constants, logs, residuals, jacobian, weights, _PULL_TO_START
            )
        return logs

    def _linearize(self, logs: Floats, is_used: Bools) -> tuple[Floats, Floats]:
        """Returns the closed form's residuals with their offsets, and its Jacobian."""
        # The first column leaves all constants as they are, and each further column moves one.
        moves = _DIFFERENCE_STEP * np.eye(len(logs), len(logs) + 1, 1)
        values = np.exp(logs[:, None] + moves)
        log_times = np.log(
            [replay.analytic_times(self.constants, values) for replay in self._only(is_used)]
        )
        residuals = log_times[:, 0] + (self._offsets - self._measured_logs)[is_used]
        jacobian = (log_times[:, 1:] - log_times[:, :1]) / _DIFFERENCE_STEP
        return residuals, jacobian


def training_tables(values: Floats) -> dict[str, pl.DataFrame]:
    """Returns the tables with these values of `CONSTANTS`, by file name."""
    rows_by_file = {
        file: {row[key]: row for row in data_table(file).to_dicts()}
        for file, key in _KEY_OF_TABLE.items()
    }
    row_of_name = {name: row for rows in rows_by_file.values() for name, row in rows.items()}
    for constant, value in zip(CONSTANTS, values, strict=True):
        for name in constant.rows:
            row_of_name[name][constant.column] = float(f"{value:.3g}")
    _fill_in_unfitted_gpus(rows_by_file["gpu_kernels.csv"])
    return {
        file: pl.DataFrame(list(rows.values()), infer_schema_length=None)
        for file, rows in rows_by_file.items()
    }


def _fill_in_unfitted_gpus(row_of_gpu: dict[str, dict[str, Any]]) -> None:
    """Derives the constants that no run fits from those that runs do fit.

    A GPU with no runs follows the H100, and sustains the same share of its best measured matmul.
    """
    fitted_gpus = {
        gpu for constant in CONSTANTS if constant.column == "matmul_share" for gpu in constant.rows
    }
    peak_tflops = dict(data_table("gpus.csv").select("name", "bf16_tflops").rows())
    h100 = row_of_gpu["h100"]
    share_of_best = h100["matmul_share"] * peak_tflops["h100"] / h100["best_matmul_tflops"]
    for gpu, row in row_of_gpu.items():
        if gpu in fitted_gpus:
            continue
        for column in ("matmul_share", "fp8_speed", "ramp", "attention_ramp", "softmax"):
            row[column] = h100[column]
        if best_tflops := row["best_matmul_tflops"]:
            row["matmul_share"] = round(share_of_best * best_tflops / peak_tflops[gpu], 3)
    # On the A100, NVIDIA's attention kernels are as fast as FlashAttention 2, and no run uses them.
    for gpu in _A100:
        row_of_gpu[gpu]["tuned_attention"] = row_of_gpu[gpu]["portable_attention"]
    for gpu, lender in _LENDER_OF_GPU.items():
        kept = {column: row_of_gpu[gpu][column] for column in _UNBORROWED_COLUMNS}
        row_of_gpu[gpu] = row_of_gpu[lender] | kept


def main(folder: str | None = None) -> None:
    runs = measured_steps()
    fit = StepFit([ReplayedStep.of(run) for run in runs])
    logs = fit.solve()
    errors = pl.DataFrame([run.labels for run in runs]).with_columns(
        fitted=np.expm1(fit.residuals(logs, np.ones(len(runs), np.bool_))).round(4),
        left_out=np.expm1(fit.left_out_residuals(logs)).round(4),
    )
    in_the_fit = median_errors(errors, "fitted").select("kind", "fitted")
    print(median_errors(errors, "left_out").join(in_the_fit, "kind"))
    if folder:
        tables = training_tables(np.exp(logs)) | {"step_errors.csv": errors}
        for file, table in tables.items():
            write_atomically(Path(folder) / file, table.write_csv())


if __name__ == "__main__":
    main(*sys.argv[1:2])
