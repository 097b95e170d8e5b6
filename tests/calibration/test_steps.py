"""Fitting to measured steps: a user's own, and the published ones."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import railsim as rs
from railsim._base.resources import data_table
from railsim.calibration.fitting import FittedConstant
from railsim.calibration.published_steps import measured_steps
from railsim.calibration.steps import ReplayedStep, StepFit

CLUSTER = rs.rail_only("dgx-h100", gpus=16)
PLAN = rs.Plan(tp=2, dp=8, global_batch=32, zero=1)


def time(cluster, plan=PLAN):
    return rs.train_step(cluster, "llama3-8b", plan).time


@pytest.mark.parametrize("factor", [0.7, 1.6])
def test_a_calibrated_cluster_gives_the_measured_step_and_is_saved(factor, tmp_path):
    measured = factor * time(CLUSTER)
    fitted = rs.calibrate(CLUSTER, [("llama3-8b", PLAN, measured)])
    assert time(fitted) == pytest.approx(measured, rel=1e-3)
    assert time(rs.read_cluster(fitted.to_toml(tmp_path / "mine.toml"))) == time(fitted)
    assert "calibrated" in rs.train_step(fitted, "llama3-8b", PLAN).notes[0]
    collectives = (rs.collective(one, "all_reduce", "1GB").time for one in (CLUSTER, fitted))
    assert len(set(collectives)) == 1


def test_calibrating_on_one_plan_predicts_another_under_the_same_kernels():
    other = rs.Plan(pp=2, dp=8, global_batch=64)
    fitted = rs.calibrate(
        CLUSTER, ("llama3-8b", PLAN, time(CLUSTER, replace(PLAN, efficiency=0.6)))
    )
    assert time(fitted, other) == pytest.approx(time(CLUSTER, replace(other, efficiency=0.6)), 1e-3)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([("llama3-8b", PLAN)], r"measurements\[0\].*\(model, plan, time\)"),
        ([("llama3-8b", PLAN, 0)], "time=0"),
        ([("llama3-8b", PLAN, float("nan"))], "time"),
        ([("llama3-8b", PLAN, "1ms")], "Check its plan, its unit"),
    ],
)
def test_what_is_no_measured_step_is_refused(steps, message):
    with pytest.raises(rs.InputError, match=message):
        rs.calibrate(CLUSTER, steps)


def test_the_fit_recovers_a_constant_from_steps_that_were_made_with_it():
    constants = [FittedConstant("matmul_share", ("a100",), 0.8, 1e6)]
    runs = measured_steps("megatron-a100")[:2]
    made = [
        replace(run, time=ReplayedStep.of(run).simulated_time(constants, [0.55])) for run in runs
    ]
    found = np.exp(StepFit([*map(ReplayedStep.of, made)], constants).solve())
    assert found == pytest.approx([0.55], rel=0.005)


def test_the_stored_errors_are_those_of_todays_model():
    """If this fails, the model has changed: run `python -m railsim.calibration.steps data`."""
    runs, stored = measured_steps(), data_table("step_errors.csv")["fitted"]
    assert len(runs) == len(stored)
    for run, error in list(zip(runs, stored, strict=True))[::12]:
        assert run.predicted().time / run.time == pytest.approx(1 + error, rel=0.005)


def test_a_step_quotes_the_error_of_its_kind():
    dense, fsdp, moe = (
        rs.train_step(CLUSTER, model, replace(PLAN, software=software)).notes[-1]
        for model, software in [
            ("llama3-8b", "megatron"),
            ("llama3-8b", "fsdp"),
            ("mixtral-8x7b", "megatron"),
        ]
    )
    assert "fit, dense Megatron steps had a median error" in dense
    assert "fit, FSDP steps had a median error" in fsdp
    assert "fit, MoE steps had a median error" in moe


def test_the_table_of_steps_has_every_given_run(shared):
    given = pl.read_csv(shared / "data" / "training" / "steps.csv", infer_schema_length=None)
    ours = data_table("measured_steps.csv")["time"].drop_nulls().to_numpy()
    assert np.isclose(given["step_s"].to_numpy()[:, None], ours, rtol=1e-5).any(axis=1).all()
