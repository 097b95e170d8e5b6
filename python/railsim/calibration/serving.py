"""Fits the constants of serving engines and of their GPUs to the published points.

python -m railsim.calibration.serving [FOLDER]

It prints the errors. If a folder such as `data` is named, it also writes the constants and the
errors there.
"""

import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from railsim._base.columns import Bools, Floats, floats
from railsim._base.files import write_atomically
from railsim._base.resources import data_table
from railsim._base.threads import on_all_cores
from railsim.calibration.fitting import (
    FittedConstant,
    for_each_group,
    for_each_row,
    gauss_newton_step,
    group_weights,
    values_in_row,
)
from railsim.calibration.published_serving import MeasuredPoint, measured_points
from railsim.llm.engines import engine_names
from railsim.llm.model import as_model
from railsim.serving.notes import SCORED_FIGURES
from railsim.serving.playback import play_requests
from railsim.serving.pools import build_pools, pool_inferences
from railsim.serving.steps import ServingPool, StatedRates
from railsim.training.experts import expert_routing
from railsim.workloads import Simulator

# The step in a constant's logarithm, for derivatives by finite differences.
_DIFFERENCE_STEP = 0.05
_PULL_TO_START = 0.06
_ROUNDS = 5
_LEFT_OUT_ROUNDS = 8
# The time to the first token scatters most, because it depends on clients and warm-ups that no
# source states.
_FIGURE_WEIGHTS = {"tpot": 1.0, "tokens_per_second": 1.0, "ttft": 0.5}
# Points that agree in these columns count together as one point.
_GROUP_COLUMNS = ("model", "domain", "software", "precision", "source")
# The files that hold the constants, and the column that names each file's rows.
_KEY_OF_TABLE = {"serving_engines.csv": "software", "serving_gpus.csv": "gpus"}

_ENGINES = tuple(engine_names())
# A GPU's speeds are those under TensorRT-LLM, so only the other engines have speed factors.
_TRTLLM = ("trtllm",)
_OTHER_ENGINES = tuple(engine for engine in _ENGINES if engine not in _TRTLLM)
_HOPPER, _B200, _GB200, _MI300, _MI355 = data_table("serving_gpus.csv")["gpus"]
_BLACKWELL = (_B200, _GB200)
_AMD = (_MI300, _MI355)
_GPU_GENERATIONS = ((_HOPPER,), _BLACKWELL, (_MI300,), (_MI355,))
_GPU_FAMILIES = ((_HOPPER,), _BLACKWELL, _AMD)
CONSTANTS = (
    *for_each_group(_GPU_GENERATIONS, "matmul_speed", start=1, spread=1.3),
    *for_each_group(_GPU_FAMILIES, "expert_speed", start=0.8, spread=1.5),
    *for_each_group(_GPU_FAMILIES, "attention_speed", start=1, spread=1.5),
    *for_each_group(_GPU_GENERATIONS, "weight_share", start=0.85, spread=1.15, most=1),
    *for_each_group(_GPU_FAMILIES, "expert_share", start=0.8, spread=1.15, most=1),
    *for_each_group(_GPU_FAMILIES, "cache_share", start=0.8, spread=1.2, most=1),
    *for_each_group((_BLACKWELL, _AMD), "launch_speed", start=1, spread=1.3),
    *for_each_group(((_GB200,), _AMD), "host_speed", start=1, spread=1.5),
    *for_each_row(_OTHER_ENGINES, "matmul_speed", start=1, spread=1.1),
    *for_each_row(_OTHER_ENGINES, "expert_speed", start=1, spread=1.2),
    *for_each_row(_OTHER_ENGINES, "attention_speed", start=1, spread=1.2),
    *for_each_row(_ENGINES, "launch", start=3e-6, spread=1.5),
    *for_each_row(_ENGINES, "host_step", start=1e-3, spread=2),
    *for_each_row(_ENGINES, "host_request", start=1e-5, spread=3),
    *for_each_row(_ENGINES, "host_launch", start=4e-5, spread=3),
    *for_each_row(_ENGINES, "intake", start=0.02, spread=2),
    FittedConstant("intake_token", _ENGINES, start=3e-6, spread=3),
    FittedConstant("handover", _ENGINES, start=0.03, spread=3),
    FittedConstant("layer_kernels", _ENGINES, start=6, spread=1.5),
    FittedConstant("cast_kernels", _ENGINES, start=1, spread=1.5),
    FittedConstant("latent_kernels", _ENGINES, start=4, spread=2),
    FittedConstant("routing_kernels", _ENGINES, start=6, spread=2),
    FittedConstant("indexer_kernels", _ENGINES, start=12, spread=2),
    FittedConstant("state_kernels", _ENGINES, start=2, spread=2),
    FittedConstant("stream_bytes", _ENGINES, start=16, spread=2),
    FittedConstant("sort_bytes", _ENGINES, start=6, spread=2),
    FittedConstant("logit_bytes", _ENGINES, start=12, spread=2),
    FittedConstant("expert_padding", _ENGINES, start=16, spread=2),
    FittedConstant("popularity_variance", _ENGINES, start=0.5, spread=3),
    FittedConstant("load_variance", _ENGINES, start=0.3, spread=3),
    FittedConstant("dp_workspace_gib", _TRTLLM, start=4, spread=2),
)


@dataclass(eq=False)
class ReplayedPoint:
    """A published point whose traffic is timed once, because the constants do not affect it."""

    point: MeasuredPoint
    pools: list[ServingPool]

    @staticmethod
    def of(point: MeasuredPoint) -> "ReplayedPoint":
        model = as_model(point.row["model"])
        routing = expert_routing(model, skew=0.0, limit=None, seed=0)
        inferences = pool_inferences(point.cluster, model, point.deployment, routing)
        rates = StatedRates(prefix_hits=point.row["prefix_hits"])
        return ReplayedPoint(point, build_pools(Simulator(point.cluster), inferences, rates).pools)

    @property
    def engine_row(self) -> str:
        return self.pools[0].inference.engine.software

    @property
    def gpu_row(self) -> str:
        return self.pools[0].inference.speeds.gpus

    def residuals(self, logs: Floats) -> Floats:
        """Returns log(predicted / measured) for each of `SCORED_FIGURES`, or NaN if unmeasured."""
        values = np.exp(logs)
        engine_constants = values_in_row(self.engine_row, CONSTANTS, values)
        gpu_constants = values_in_row(self.gpu_row, CONSTANTS, values)
        pools = []
        for pool in self.pools:
            inference = replace(
                pool.inference,
                engine=replace(pool.inference.engine, **engine_constants),
                speeds=replace(pool.inference.speeds, **gpu_constants),
            )
            pools.append(replace(pool, inference=inference))
        requests = self.point.requests
        output_tokens = requests["output_tokens"].to_numpy()
        outcome = play_requests(
            pools,
            requests["input_tokens"].to_numpy(),
            output_tokens,
            arrival=requests["arrival"].to_numpy(),
            clients=self.point.row["concurrency"],
        )
        predicted = {
            "tpot": outcome.tpot(output_tokens).mean(),
            "tokens_per_second": output_tokens.sum() / outcome.time,
            "ttft": outcome.ttft.mean(),
        }
        measured = floats([self.point.row[figure] for figure in SCORED_FIGURES])
        return floats(np.log(floats([predicted[figure] for figure in SCORED_FIGURES]) / measured))

    def jacobian(self, logs: Floats, residuals: Floats) -> Floats:
        """Returns the derivatives of the `residuals` at `logs`, with a column for each constant."""
        jacobian = np.zeros((len(SCORED_FIGURES), len(logs)))
        for column, constant in enumerate(CONSTANTS):
            if self.engine_row in constant.rows or self.gpu_row in constant.rows:
                moved = logs.copy()
                moved[column] += _DIFFERENCE_STEP
                jacobian[:, column] = (self.residuals(moved) - residuals) / _DIFFERENCE_STEP
        return jacobian


@dataclass(eq=False)
class ServingFit:
    """Fits the logarithms of `CONSTANTS` to some points, by the Gauss-Newton method."""

    replays: list[ReplayedPoint]

    def __post_init__(self) -> None:
        rows = [replay.point.row for replay in self.replays]
        self.table = pl.DataFrame(rows, infer_schema_length=None)
        self.is_fitted = self.table["unfitted"].is_null().to_numpy()
        self.all_points = np.ones(len(self.replays), np.bool_)

    def solve(self, logs: Floats, rounds: int) -> tuple[Floats, Floats]:
        """Returns the fitted logarithms, and the Jacobians of all points from the last round."""
        for _ in range(rounds):
            residuals = self.residuals(logs, self.all_points)
            jacobians = self._jacobians(logs, residuals)
            logs = self._step(logs, self.is_fitted, residuals[self.is_fitted], jacobians)
        return logs, jacobians

    def residuals(self, logs: Floats, is_chosen: Bools) -> Floats:
        """Returns a row for each chosen point, with a column for each of `SCORED_FIGURES`."""
        chosen = (self.replays[point] for point in np.flatnonzero(is_chosen))
        return floats(on_all_cores(lambda replay: replay.residuals(logs), chosen, "points"))

    def left_out_residuals(self, start_logs: Floats, jacobians: Floats) -> Floats:
        """Returns each point's residuals under constants fitted without its family of models.

        Each of those fits begins again at `start_logs`, and reuses only the whole fit's Jacobians.
        """
        families = self.table["family"].to_numpy()
        residuals = np.zeros((len(self.replays), len(SCORED_FIGURES)))
        for family in np.unique(families):
            is_left_out = families == family
            is_used = self.is_fitted & ~is_left_out
            logs = start_logs
            for _ in range(_LEFT_OUT_ROUNDS):
                logs = self._step(logs, is_used, self.residuals(logs, is_used), jacobians)
            residuals[is_left_out] = self.residuals(logs, is_left_out)
        return residuals

    def _jacobians(self, logs: Floats, residuals: Floats) -> Floats:
        def jacobian_of(point: int) -> Floats:
            return self.replays[point].jacobian(logs, residuals[point])

        return floats(on_all_cores(jacobian_of, range(len(self.replays)), "points"))

    def _step(self, logs: Floats, is_used: Bools, residuals: Floats, jacobians: Floats) -> Floats:
        """Takes one step. `residuals` has only the points in use, but `jacobians` has all."""
        point_weights = group_weights(self.table.filter(is_used).select(_GROUP_COLUMNS).rows())
        weights = np.outer(point_weights, [_FIGURE_WEIGHTS[figure] for figure in SCORED_FIGURES])
        is_measured = ~np.isnan(residuals)
        return gauss_newton_step(
            CONSTANTS,
            logs,
            residuals[is_measured],
            jacobians[is_used][is_measured],
            weights[is_measured],
            _PULL_TO_START,
        )


def serving_tables(values: Floats) -> dict[str, pl.DataFrame]:
    """Returns the tables of engines and of GPUs with these values of `CONSTANTS`, by file name."""
    tables = {file: data_table(file) for file in _KEY_OF_TABLE}
    for constant, value in zip(CONSTANTS, values, strict=True):
        for file, key in _KEY_OF_TABLE.items():
            if constant.rows[0] in tables[file][key]:
                column = (
                    pl.when(pl.col(key).is_in(constant.rows))
                    .then(float(f"{value:.3g}"))
                    .otherwise(constant.column)
                )
                tables[file] = tables[file].with_columns(column.alias(constant.column))
    return tables


def main(folder: str | None = None) -> None:
    fit = ServingFit([ReplayedPoint.of(point) for point in measured_points()])
    start_logs = np.log([constant.start for constant in CONSTANTS])
    logs, jacobians = fit.solve(start_logs, _ROUNDS)
    residuals_by_prefix = {
        "": fit.left_out_residuals(start_logs, jacobians),
        "fitted_": fit.residuals(logs, fit.all_points),
    }
    errors = fit.table.select("family").with_columns(
        pl.Series(prefix + figure, np.expm1(column).round(4), nan_to_null=True)
        for prefix, residuals in residuals_by_prefix.items()
        for figure, column in zip(SCORED_FIGURES, residuals.T, strict=True)
    )
    medians = pl.exclude("family").abs().median()
    print(errors.group_by("family").agg(medians).sort("family"), errors.select(medians))
    if folder:
        tables = serving_tables(np.exp(logs)) | {"serving_errors.csv": errors}
        for file, table in tables.items():
            write_atomically(Path(folder) / file, table.write_csv())


if __name__ == "__main__":
    main(*sys.argv[1:2])
