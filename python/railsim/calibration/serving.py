"""Fits the constants of serving engines and of their GPUs to the published points.

python -m railsim.calibration.serving [FOLDER]

It prints the errors. Given the folder `data`, it writes the constants and those errors there.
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
from railsim.calibration.fitting import Constant, best_near, group_weights, values_for
from railsim.calibration.published_serving import MeasuredPoint, measured_points
from railsim.llm.engines import engine_names
from railsim.llm.model import model
from railsim.serving.notes import FIGURES
from railsim.serving.playback import play
from railsim.serving.pools import build_pools, inferences_of
from railsim.serving.steps import Pool, StatedRates
from railsim.training.experts import routing_of
from railsim.workloads import Simulator

_STEP, _PULL = 0.05, 0.06
# Times to the first token scatter most, with clients and warm-ups that no source states.
_WEIGHTS = {"tpot": 1.0, "tokens_per_second": 1.0, "ttft": 0.5}
_GROUP = ("model", "domain", "software", "precision", "source")
_TABLES = {"serving_engines.csv": "software", "serving_gpus.csv": "gpus"}

_ENGINES, _GPUS = tuple(engine_names()), tuple(data_table("serving_gpus.csv")["gpus"])
_HOPPER, _B200, _GB200, _MI300, _MI355 = _GPUS
_BLACKWELL, _AMD = (_B200, _GB200), (_MI300, _MI355)
_FAMILIES = ((_HOPPER,), _BLACKWELL, (_MI300,), (_MI355,))
_VENDORS = ((_HOPPER,), _BLACKWELL, _AMD)
CONSTANTS = (
    *(Constant("matmul_speed", rows, 1, 1.3) for rows in _FAMILIES),
    *(Constant("expert_speed", rows, 0.8, 1.5) for rows in _VENDORS),
    *(Constant("attention_speed", rows, 1, 1.5) for rows in _VENDORS),
    *(Constant("weight_share", rows, 0.85, 1.15, 1) for rows in _FAMILIES),
    *(Constant("expert_share", rows, 0.8, 1.15, 1) for rows in _VENDORS),
    *(Constant("cache_share", rows, 0.8, 1.2, 1) for rows in _VENDORS),
    *(Constant("launch_speed", rows, 1, 1.3) for rows in _VENDORS[1:]),
    *(Constant("host_speed", rows, 1, 1.5) for rows in ((_GB200,), _AMD)),
    # The GPUs' own speeds are those under the last engine.
    *(Constant("matmul_speed", rows, 1, 1.1) for rows in zip(_ENGINES[:-1])),
    *(Constant("expert_speed", rows, 1, 1.2) for rows in zip(_ENGINES[:-1])),
    *(Constant("attention_speed", rows, 1, 1.2) for rows in zip(_ENGINES[:-1])),
    *(Constant("launch", rows, 3e-6, 1.5) for rows in zip(_ENGINES)),
    *(Constant("host_step", rows, 1e-3, 2) for rows in zip(_ENGINES)),
    *(Constant("host_request", rows, 1e-5, 3) for rows in zip(_ENGINES)),
    *(Constant("host_launch", rows, 4e-5, 3) for rows in zip(_ENGINES)),
    *(Constant("intake", rows, 0.02, 2) for rows in zip(_ENGINES)),
    Constant("intake_token", _ENGINES, 3e-6, 3),
    Constant("handover", _ENGINES, 0.03, 3),
    Constant("layer_kernels", _ENGINES, 6, 1.5),
    Constant("cast_kernels", _ENGINES, 1, 1.5),
    Constant("latent_kernels", _ENGINES, 4, 2),
    Constant("routing_kernels", _ENGINES, 6, 2),
    Constant("indexer_kernels", _ENGINES, 12, 2),
    Constant("state_kernels", _ENGINES, 2, 2),
    Constant("stream_bytes", _ENGINES, 16, 2),
    Constant("sort_bytes", _ENGINES, 6, 2),
    Constant("logit_bytes", _ENGINES, 12, 2),
    Constant("expert_padding", _ENGINES, 16, 2),
    Constant("popularity_variance", _ENGINES, 0.5, 3),
    Constant("load_variance", _ENGINES, 0.3, 3),
    Constant("dp_workspace_gib", _ENGINES[-1:], 4, 2),
)


@dataclass(eq=False)
class ReplayedPoint:
    """A point, to be timed under other constants. Those change none of its traffic's times."""

    point: MeasuredPoint
    pools: list[Pool]

    @staticmethod
    def of(point: MeasuredPoint) -> "ReplayedPoint":
        shape, rates = model(point.row["model"]), StatedRates(prefix_hits=point.row["prefix_hits"])
        routing = routing_of(shape, skew=0.0, limit=None, seed=0)
        inferences = inferences_of(point.cluster, shape, point.deployment, routing)
        return ReplayedPoint(point, build_pools(Simulator(point.cluster), inferences, rates)[0])

    @property
    def rows(self) -> tuple[str, str]:
        """The names of its engine's row and of its GPU's."""
        inference = self.pools[0].inference
        return inference.engine.software, inference.speeds.gpus

    def misses(self, logs: Floats) -> Floats:
        """For each of `FIGURES`, the logarithm of ours over the measured one, or NaN."""
        row, requests = self.point.row, self.point.requests
        of_engine, of_gpu = (values_for(name, CONSTANTS, np.exp(logs)) for name in self.rows)
        pools = []
        for pool in self.pools:
            engine = replace(pool.inference.engine, **of_engine)
            speeds = replace(pool.inference.speeds, **of_gpu)
            pools.append(
                replace(pool, inference=replace(pool.inference, engine=engine, speeds=speeds))
            )
        arrival, prompts, answers = (column.to_numpy() for column in requests)
        outcome = play(pools, prompts, answers, arrival=arrival, clients=row["concurrency"])
        ours = outcome.tpot(answers).mean(), answers.sum() / outcome.time, outcome.ttft.mean()
        return floats(np.log(ours / floats([row[name] for name in FIGURES])))

    def slopes(self, logs: Floats, misses: Floats) -> Floats:
        """Of its misses, with a column for each constant."""
        slopes = np.zeros((len(FIGURES), len(logs)))
        for place, constant in enumerate(CONSTANTS):
            if set(self.rows) & set(constant.rows):
                moved = logs + _STEP * (np.arange(len(logs)) == place)
                slopes[:, place] = (self.misses(moved) - misses) / _STEP
        return slopes


@dataclass(eq=False)
class Fit:
    replays: list[ReplayedPoint]

    def __post_init__(self) -> None:
        self.table = pl.DataFrame([one.point.row for one in self.replays], infer_schema_length=None)
        self.is_fitted = self.table["unfitted"].is_null().to_numpy()

    def solved(self, logs: Floats, rounds: int) -> tuple[Floats, Floats]:
        """The constants by Gauss and Newton's method, and the last slopes of all the points."""
        for _ in range(rounds):
            misses = self.misses(logs, np.ones(len(self.replays), np.bool_))
            slopes = self._slopes(logs, misses)
            logs = self._best_near(logs, self.is_fitted, misses[self.is_fitted], slopes)
        return logs, slopes

    def misses(self, logs: Floats, rows: Bools) -> Floats:
        chosen = (self.replays[row] for row in np.flatnonzero(rows))
        return floats(on_all_cores(lambda one: one.misses(logs), chosen, "points"))

    def left_out(self, start: Floats, slopes: Floats) -> Floats:
        """Each point's misses under constants that were fitted without its family of models.

        Each of those fits begins at `start` again, and takes only its `slopes` from the whole fit.
        """
        families, misses = self.table["family"].to_numpy(), np.zeros(slopes.shape[:2])
        for family in np.unique(families):
            without, rows = start, self.is_fitted & (families != family)
            for _ in range(8):
                without = self._best_near(without, rows, self.misses(without, rows), slopes)
            misses[families == family] = self.misses(without, families == family)
        return misses

    def _slopes(self, logs: Floats, misses: Floats) -> Floats:
        pairs = zip(self.replays, misses, strict=True)
        return floats(on_all_cores(lambda pair: pair[0].slopes(logs, pair[1]), pairs, "points"))

    def _best_near(self, logs: Floats, rows: Bools, misses: Floats, slopes: Floats) -> Floats:
        by_group = group_weights(self.table.filter(rows).select(_GROUP).rows())
        weights, known = np.outer(by_group, [_WEIGHTS[name] for name in FIGURES]), ~np.isnan(misses)
        return best_near(CONSTANTS, logs, misses[known], slopes[rows][known], weights[known], _PULL)


def tables(logs: Floats) -> dict[str, pl.DataFrame]:
    """The tables of engines and of GPUs, with these constants."""
    written = {name: data_table(name) for name in _TABLES}
    for (column, rows, *_), value in zip(CONSTANTS, np.exp(logs), strict=True):
        for name, key in _TABLES.items():
            if rows[0] in written[name][key]:
                chosen = pl.when(pl.col(key).is_in(rows)).then(float(f"{value:.3g}"))
                written[name] = written[name].with_columns(chosen.otherwise(column).alias(column))
    return written


def main(folder: Path | None) -> None:
    fit = Fit([*map(ReplayedPoint.of, measured_points())])
    start = np.log([one.start for one in CONSTANTS])
    logs, slopes = fit.solved(start, rounds=5)
    every = np.ones(len(fit.replays), np.bool_)
    misses = {"": fit.left_out(start, slopes), "fitted_": fit.misses(logs, every)}
    errors = fit.table.select("family").with_columns(
        pl.Series(prefix + name, np.expm1(column).round(4), nan_to_null=True)
        for prefix, each in misses.items()
        for name, column in zip(FIGURES, each.T, strict=True)
    )
    medians = pl.exclude("family").abs().median()
    print(errors.group_by("family").agg(medians).sort("family"), errors.select(medians))
    for name, table in (tables(logs) | {"serving_errors.csv": errors}).items() if folder else ():
        write_atomically(Path(folder or "") / name, table.write_csv())


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else None)
