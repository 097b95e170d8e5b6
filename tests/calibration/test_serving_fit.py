"""The published points of serving, and the fit to them."""

import numpy as np
import polars as pl
import pytest
import railsim as rs
from railsim._base.resources import data_table
from railsim.calibration.published_serving import measured_points
from railsim.calibration.serving import CONSTANTS, ReplayedPoint, ServingFit
from railsim.serving.notes import SCORED_FIGURES, left_out_serving_errors


def test_the_stored_errors_are_those_of_todays_model():
    gaps = []
    for point, stored in zip(measured_points(), data_table("serving_errors.csv").to_dicts()):  # noqa: B905
        served = point.predicted()
        for name in (name for name in SCORED_FIGURES if point.row[name]):
            gaps.append(
                getattr(served, name) / point.row[name] / (1 + stored[f"fitted_{name}"]) - 1
            )
    # The stored constants are rounded, and a queue near its limit feels that.
    assert len(gaps) > 1200 and np.quantile(np.abs(gaps), 0.9) < 0.02


def test_families_left_out_of_the_fit_are_within_the_targets():
    errors = {figure: np.median(left_out_serving_errors(figure)) for figure in SCORED_FIGURES}
    assert errors["tpot"] < 0.14 and errors["tokens_per_second"] < 0.17 and errors["ttft"] < 0.45


def test_the_table_has_the_published_points_and_their_models(shared):
    folder = shared / "data" / "serving"
    theirs = pl.read_csv(folder / "points.csv", infer_schema_length=None)
    ours, same = rs.published("serving"), ["tp", "ep", "concurrency", "tokens_per_second", "source"]
    assert ours.select(*same, "tpot", "ttft").rows() == theirs.select(*same, "^.*_s$").rows()
    for name, file in set(zip(ours["model"], theirs["model"], strict=True)):
        if name != file:
            [path] = (shared / "data").rglob(file)
            read = rs.read_model(path, seq_len=4096)
            assert vars(read) | {"name": name, "notes": ()} == vars(rs.model(name))


def test_the_fit_finds_a_constant_that_made_up_measurements_were_made_with():
    points = [one for one in measured_points() if one.row["domain"] == "mi355x"][:3]
    replays = [*map(ReplayedPoint.of, points)]
    start = np.log([one.start for one in CONSTANTS])
    is_moved = np.array([one.column == "weight_share" for one in CONSTANTS])
    for replay in replays:
        residuals = replay.residuals(start - 0.3 * is_moved)
        replay.point.row.update(
            {
                name: replay.point.row[name] * np.exp(by)
                for name, by in zip(SCORED_FIGURES, residuals, strict=True)
            }
        )
    fit, every = ServingFit(replays), np.ones(3, np.bool_)
    logs, _ = fit.solve(start, rounds=2)
    assert (
        np.abs(fit.residuals(logs, every)).mean() < np.abs(fit.residuals(start, every)).mean() / 3
    )
    assert (logs - start)[is_moved].min() == pytest.approx(-0.2, abs=0.15)
