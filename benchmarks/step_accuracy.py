"""How accurate predicted memory is, and how accurate steps are after calibrating on one.

python benchmarks/step_accuracy.py
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import polars as pl
import railsim as rs
from railsim.calibration.published_steps import MeasuredStep, measured_steps, step_errors

_SETTING = ("family", "release", "precision", "routing")


def rival_plans(setting: tuple[str, ...]) -> Iterator[list[MeasuredStep]]:
    """Groups the runs with the same model, GPUs and `setting` columns, but different plans."""
    settings = defaultdict[object, dict[rs.Plan, MeasuredStep]](dict)
    for run in (run for run in measured_steps() if run.kind != "unfitted"):
        group = (run.model, run.cluster.domain, run.plan.n_gpus, *map(run.row.get, setting))
        settings[group].setdefault(run.plan, run)
    return ([*runs.values()] for runs in settings.values() if len(runs) > 1)


def after_calibrating(runs: list[MeasuredStep]) -> Iterator[tuple[str, float, float]]:
    """Calibrates on each run in turn, and predicts the other runs.

    Yields:
        The run's kind, the median error on the other runs, and how much slower the plan that is
        predicted to be best really is than the best plan.
    """
    measured = np.array([run.time for run in runs])
    per_sequence = measured / [run.plan.global_batch for run in runs]
    for position, run in enumerate(runs):
        try:
            cluster = rs.calibrate(run.cluster, [(run.model, run.plan, run.time)])
        except rs.InputError as refusal:
            print(f"Left out, a step of {run.model.name}: {refusal}")
            continue
        ratios = [rs.train_step(cluster, run.model, other.plan).time for other in runs] / measured
        error = np.median(np.abs(np.delete(ratios, position) - 1))
        yield (
            run.kind,
            error,
            per_sequence[np.argmin(ratios * per_sequence)] / per_sequence.min() - 1,
        )


def main() -> None:
    errors = step_errors().filter(pl.col("kind") != "unfitted")
    memory = pl.col("memory_error").abs()
    print(f"Predicted to fit: {errors['fits'].sum()} of {errors.height} runs")
    measured = errors.drop_nulls("memory_error").group_by("software")
    print(measured.agg(runs=pl.len(), median=memory.median(), worst=memory.max()))
    print("After calibrating on one step:")
    print(calibration_scores(_SETTING))
    print("The same, if MXFP8 runs are not compared with runs of per-tensor FP8:")
    print(calibration_scores((*_SETTING, "mxfp8")))


def calibration_scores(setting: tuple[str, ...]) -> pl.DataFrame:
    rows = [row for runs in rival_plans(setting) for row in after_calibrating(runs)]
    table = pl.DataFrame(rows, ["kind", "error", "behind"], orient="row")
    both = pl.concat([table, table.with_columns(kind=pl.lit("all"))])
    close = (pl.col("behind") <= 0.05).mean()
    return both.group_by("kind", maintain_order=True).agg(
        pl.median("error"), trials=pl.len(), favourite_within_5=close, furthest=pl.max("behind")
    )


if __name__ == "__main__":
    main()
