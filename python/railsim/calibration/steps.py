"""Fits the constants of GPUs and of training stacks to the published steps.

python -m railsim.calibration.steps [FOLDER]

It prints the errors. Given the folder `data`, it writes the constants and those errors there.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from railsim._base.columns import Bools, Floats, floats, ints
from railsim._base.files import write_atomically
from railsim._base.resources import data_table
from railsim.calibration.fitting import Constant, best_near, group_weights, values_for
from railsim.calibration.published_steps import MeasuredStep, measured_steps
from railsim.llm.dispatchers import dispatchers
from railsim.llm.kernels import Kernels
from railsim.llm.passes import work_of
from railsim.training.accuracy import GROUP, scores
from railsim.training.analytic.step_time import analytic_parts
from railsim.training.experts import ExpertOptions
from railsim.training.jobs import Job
from railsim.training.playback import simulate_step
from railsim.training.rank_map import map_ranks
from railsim.workloads import Simulator

_STEP, _PULL = 0.01, 0.03
_TABLES = {"gpu_kernels.csv": "gpu", "software.csv": "software", "dispatchers.csv": "dispatch"}
"""The files that hold constants, and the column that names their rows."""


_A100 = ("a100", "a100-40gb", "a800", "a100-pcie")
_HOPPER = ("h100", "h200", "gh200", "h800", "h20", "h100-pcie")
_B200, _B300 = ("b200", "gb200"), ("b300", "gb300")
_BLACKWELL, _STACKS = _B200 + _B300, ("megatron", "fsdp", "torchtitan")
_GRACE = ("gh200", "gb200", "gb300")
# These GPUs have no runs and no best matmul. They take all but their own columns from a relative.
_LENDERS = {"vr200": "gb200", "mi455x": "mi355x"}
_OWN_COLUMNS = ("gpu", "multiprocessors", "fp4_over_fp8", "best_matmul_tflops", "source")
# No step sustains more of the peak than the best single product that was measured on a GB200.
_BEST_ON_GB200 = 1822 / 2500
CONSTANTS = (
    *(Constant("matmul_share", rows, 0.72, 1.2, 1) for rows in (_A100, _HOPPER, ("b200", "b300"))),
    *(Constant("matmul_share", rows, 0.72, 1.2, _BEST_ON_GB200) for rows in zip(_GRACE[1:])),
    *(Constant("fp8_speed", rows, 0.95, 1.15, 1.1) for rows in (_HOPPER, _BLACKWELL)),
    *(Constant("fp4_speed", rows, 0.8, 1.3, 1.1) for rows in (_B200, _B300)),
    *(Constant("memory_share", rows, 0.8, 1.15, 1) for rows in (_A100, _HOPPER, _BLACKWELL)),
    *(Constant("tuned_attention", rows, 0.6, 1.3, 1) for rows in (_HOPPER, _B200, _B300)),
    *(Constant("portable_attention", rows, 0.5, 1.5, 1) for rows in (_A100, _HOPPER)),
    *(Constant("ramp", rows, 64, 2) for rows in (_A100, _HOPPER, _BLACKWELL)),
    Constant("attention_ramp", _A100 + _HOPPER + _BLACKWELL, 256, 3),
    *(Constant("softmax", rows, 32, 3) for rows in (_A100 + _HOPPER, _BLACKWELL)),
    Constant("host_speed", _GRACE, 1, 1.5),
    *(Constant("matmul_speed", rows, 1, 1.1) for rows in zip(_STACKS[1:])),
    Constant("attention_speed", ("torchtitan",), 1, 1.3),
    *(Constant("stream_bytes", rows, 1.3, 2) for rows in zip(_STACKS[1:])),
    *(Constant("loss_bytes", rows, 20, 2) for rows in zip(_STACKS)),
    *(Constant("cast_bytes", rows, 4, 2) for rows in zip(_STACKS)),
    *(Constant("host_launch", rows, 2e-5, 3) for rows in zip(_STACKS)),
    *(Constant("host_step", rows, 0.01, 1.5) for rows in zip(_STACKS)),
    *(Constant("shard_bytes", rows, 2, 3) for rows in zip(_STACKS)),
    Constant("overlap_bytes", _STACKS, 2, 2),
    Constant("expert_speed", _STACKS, 0.9, 1.2, 1),
    Constant("expert_bytes", _STACKS, 2, 2),
    # Megatron adds the experts' biases in FP32, with a product, a sum, a join and a cast.
    Constant("bias_bytes", _STACKS, 34, 2),
    Constant("fused_speed", _STACKS, 0.9, 1.2, 1),
    Constant("host_expert", _STACKS, 1e-5, 3),
    Constant("host_overlap", _STACKS, 5e-4, 3),
    Constant("ungraphed_share", _STACKS, 0.5, 1.5, 1),
    Constant("padded_share", _STACKS, 0.5, 2, 1),
    Constant("sort_bytes", ("all_to_all",), 12, 2),
    Constant("sort_bytes", ("deepep", "hybridep"), 6, 2),
    *(Constant("host_pass", rows, 2e-3, 3) for rows in zip(dispatchers())),
)


@dataclass(eq=False)
class ReplayedStep:
    """A run, to be timed under other constants."""

    run: MeasuredStep
    job: Job
    simulator: Simulator

    @staticmethod
    def of(run: MeasuredStep) -> "ReplayedStep":
        job = Job.of(run.cluster, run.model, map_ranks(run.cluster, run.plan), ExpertOptions())
        return ReplayedStep(run, job, Simulator(run.cluster))

    def simulated(self, constants: Sequence[Constant], values: Floats) -> float:
        job = replace(self.job, kernels=(self._kernels(constants, values),))
        return simulate_step(job, self.simulator).time

    def analytic(self, constants: Sequence[Constant], values: Floats) -> Floats:
        """The closed form for each column of values. Many cost little more than one."""
        job, plans = self.job, self.job.plans.take(np.zeros(values.shape[1], np.int64))
        work = work_of(plans, {self._kernels(constants, values): 1.0})
        parts = analytic_parts(plans, job.stages, work, job.costs, ints(job.rank_map.inside[3:]))
        return floats(sum(parts.values()))

    def _kernels(self, constants: Sequence[Constant], values: Floats) -> Kernels:
        [kernels], dispatch = self.job.kernels, self.job.plan.dispatch
        of_gpu, of_stack, of_dispatcher = (
            values_for(name, constants, values)
            for name in (kernels.gpu.name, kernels.software.software, dispatch)
        )
        software = replace(kernels.software, **of_stack)
        dispatcher = replace(kernels.dispatchers[dispatch], **of_dispatcher)
        return replace(kernels, software=software, dispatchers={dispatch: dispatcher}, **of_gpu)


@dataclass(eq=False)
class Fit:
    """The constants' logarithms are the unknowns. The closed form gives the slopes, and the engine
    says how far that is off for each run."""

    replays: list[ReplayedStep]
    constants: Sequence[Constant] = CONSTANTS

    def __post_init__(self) -> None:
        self.start = np.log([one.start for one in self.constants])
        self.measured = np.log([one.run.time for one in self.replays])
        self.offsets = np.zeros(len(self.replays))
        self.is_fitted = np.array([one.run.kind != "unfitted" for one in self.replays])

    def solved(self) -> Floats:
        logs, rows = self.start, self.is_fitted
        for _ in range(2):
            logs = self.refined(logs, rows, rounds=5)
            self.offsets[rows] += self.misses(logs, rows) - self._linear(logs, rows)[0]
        return self.refined(logs, rows, rounds=3)

    def misses(self, logs: Floats, rows: Bools) -> Floats:
        """The logarithm of each simulated time over the measured one."""
        times = [
            self.replays[row].simulated(self.constants, np.exp(logs))
            for row in np.flatnonzero(rows)
        ]
        return floats(np.log(times) - self.measured[rows])

    def refined(self, logs: Floats, rows: Bools, rounds: int) -> Floats:
        """The best constants for some of the runs, by Gauss and Newton's method from `logs`."""
        for _ in range(rounds):
            logs = self._best_near(logs, rows, *self._linear(logs, rows))
        return logs

    def _best_near(self, logs: Floats, rows: Bools, misses: Floats, slopes: Floats) -> Floats:
        labels = [self.replays[row].run.labels for row in np.flatnonzero(rows)]
        weights = group_weights([tuple(one[name] for name in ("family", *GROUP)) for one in labels])
        return best_near(self.constants, logs, misses, slopes, weights, _PULL)

    def _linear(self, logs: Floats, rows: Bools) -> tuple[Floats, Floats]:
        tried = np.exp(logs[:, None] + _STEP * np.eye(len(logs), len(logs) + 1, 1))
        times = np.log(
            [self.replays[row].analytic(self.constants, tried) for row in np.flatnonzero(rows)]
        )
        return times[:, 0] + (self.offsets - self.measured)[rows], (
            times[:, 1:] - times[:, :1]
        ) / _STEP

    def left_out(self, logs: Floats) -> Floats:
        """Each run's miss under constants that were refitted without any run of its model."""
        models = np.array([one.run.model.name for one in self.replays])
        misses = self.measured.copy()
        for name in np.unique(models):
            without = self.refined(logs, self.is_fitted & (models != name), rounds=2)
            misses[models == name] = self.misses(without, models == name)
        return misses


def tables(values: Floats) -> dict[str, pl.DataFrame]:
    """The tables with these values. A GPU with no runs follows the H100, by its best matmul."""
    rows = {
        name: {row[key]: row for row in data_table(name).to_dicts()}
        for name, key in _TABLES.items()
    }
    by_name = {name: row for table in rows.values() for name, row in table.items()}
    gpus, fitted = rows["gpu_kernels.csv"], set()
    for (column, names, *_), value in zip(CONSTANTS, values, strict=True):
        for name in names:
            by_name[name][column] = float(f"{value:.3g}")
            fitted.add((name, column))
    peaks, h100 = dict(data_table("gpus.csv").select("name", "bf16_tflops").rows()), gpus["h100"]
    sustained = h100["matmul_share"] * peaks["h100"] / h100["best_matmul_tflops"]
    for name, row in gpus.items():
        if (name, "matmul_share") not in fitted:
            row |= {
                column: h100[column]
                for column in ("fp8_speed", "ramp", "attention_ramp", "softmax")
            }
            best = row["best_matmul_tflops"]
            row["matmul_share"] = (
                round(sustained * best / peaks[name], 3) if best else h100["matmul_share"]
            )
    # The A100's own attention kernels are FlashAttention 2's equals, and no run here uses them.
    for name in _A100:
        gpus[name]["tuned_attention"] = gpus[name]["portable_attention"]
    for name, lender in _LENDERS.items():
        gpus[name] = gpus[lender] | {column: gpus[name][column] for column in _OWN_COLUMNS}
    return {
        name: pl.DataFrame([*table.values()], infer_schema_length=None)
        for name, table in rows.items()
    }


def main(folder: Path | None) -> None:
    fit = Fit([ReplayedStep.of(run) for run in measured_steps()])
    logs, labels = fit.solved(), pl.DataFrame([one.run.labels for one in fit.replays])
    misses = {
        "fitted": fit.misses(logs, np.ones(len(labels), np.bool_)),
        "left_out": fit.left_out(logs),
    }
    errors = labels.with_columns(**{name: np.expm1(each).round(4) for name, each in misses.items()})
    written = tables(np.exp(logs)) | {"step_errors.csv": errors}
    print(
        scores(errors, "left_out").join(scores(errors, "fitted").select("kind", "fitted"), "kind")
    )
    for name, table in written.items() if folder else ():
        write_atomically(Path(folder or "") / name, table.write_csv())


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else None)
