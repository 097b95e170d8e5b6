import math

import polars as pl
import pytest
import railsim as rs
from railsim._base.resources import data_table
from railsim.calibration.repairs import percentiles, repairs_in
from railsim.reliability.trials import TIME_USES

CLUSTER = rs.rail_only("dgx-h100", gpus=64, radix=4)
MODEL = rs.Model(layers=8, hidden=4096, heads=32, seq_len=2048, vocab=32_000)
PLAN = rs.Plan(tp=8, pp=2, dp=4, global_batch=64)
NONE = dict.fromkeys(["gpu", "host", "software", "nic", "link", "switch"], 0)


def run(**options):
    return rs.goodput(CLUSTER, MODEL, PLAN, **{"trials": 40} | options)


@pytest.mark.parametrize(
    ("mtbf", "interval", "checkpoint", "restart"), [(7200, 900, 60, 600), (3600, 3000, 300, 1800)]
)
def test_gpu_faults_alone_give_the_closed_form(mtbf, interval, checkpoint, restart):
    rates = NONE | {"gpu": 86_400 / mtbf / 64}
    runs = run(rates=rates, interval=interval, checkpoint=checkpoint, restart=restart, trials=100)
    expected = interval / (
        mtbf * math.exp(restart / mtbf) * math.expm1((interval + checkpoint) / mtbf)
    )
    assert runs["goodput"].mean() == pytest.approx(expected, abs=3 * runs["goodput"].std() / 10)


def test_the_default_rates_give_back_llama_3s_stops():
    plan = rs.Plan(tp=8, pp=16, dp=128, global_batch=2048)
    cluster = rs.rail_optimized("dgx-h100", gpus=16_384)
    runs = rs.goodput(cluster, "llama3-405b", plan, days=54, trials=20)
    assert runs["stops"].mean() == pytest.approx(419, rel=0.15)


@pytest.mark.parametrize("policy", ["spare_domain", "same_rail", "any_gpu", "drop_replica"])
def test_every_second_is_accounted_for_and_the_seed_fixes_the_table(policy):
    options = {"policy": policy, "spares": 1, "rates": {"gpu": 0.01, "switch": 0.01}, "trials": 10}
    runs = run(**options)
    assert runs.select(pl.sum_horizontal(TIME_USES)).to_series().to_list() == pytest.approx(
        [1] * 10
    )
    assert runs.equals(run(**options))
    assert not runs.equals(run(**options, seed=1))


def test_with_no_failures_nothing_is_lost():
    assert run(rates=NONE)["goodput"].to_list() == [1] * 40


def test_young_and_dalys_interval_beats_a_much_shorter_or_longer_one():
    options = {"rates": NONE | {"gpu": 0.2}, "checkpoint": 60}
    best = run(**options)["goodput"].mean()
    assert all(best > run(**options, interval=other)["goodput"].mean() for other in (200, 4000))


def test_a_job_waits_when_spares_run_out():
    waits = [run(rates={"gpu": 0.01}, spares=spares)["waiting"].mean() for spares in (0, 2, None)]
    assert waits[0] > waits[1] > waits[2] == 0


def test_spare_switches_shorten_the_slow_spells():
    options = {"rates": NONE | {"switch": 0.005}}
    assert run(**options, spare_switches=4)["slowed"].mean() < run(**options)["slowed"].mean() / 5


def test_a_second_plane_keeps_a_cable_from_stopping_the_job():
    planes = rs.rail_only("dgx-h100", gpus=64, radix=4, planes=2)
    options = {"rates": NONE | {"link": 0.01}, "trials": 5}
    assert (
        rs.goodput(planes, MODEL, PLAN, **options)["stops"].sum()
        == 0
        < run(**options)["stops"].sum()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"days": -1}, "days=-1"),
        ({"trials": 0}, "trials=0"),
        ({"policy": "spare"}, "Did you mean"),
        ({"rates": {"gpus": 1}}, "Did you mean 'gpu'"),
        ({"rates": {"gpu": 1e5}}, "the limit is"),
        ({"restart": "5GB"}, "is a size, not a time"),
    ],
)
def test_bad_input_says_what_would_work(options, message):
    with pytest.raises(rs.InputError, match=message):
        run(**options)


def test_faults_that_are_present_together_cost_more_than_the_worst_of_them():
    cluster = rs.rail_only("dgx-h100", gpus=64)
    plan = rs.Plan(dp=64, global_batch=64, overlap=())
    healthy, one_down = (rs.train_step(c, MODEL, plan) for c in (cluster, cluster.fail(nics=[0])))
    options = {"rates": NONE | {"nic": 0.05}, "repairs": {"nic": "4d"}, "restart": 0, "trials": 10}
    runs = rs.goodput(cluster, MODEL, plan, **options).mean().row(0, named=True)
    slowdown = (runs["goodput"] + runs["slowed"]) / runs["goodput"]
    assert slowdown > 1.05 * one_down.time / healthy.time


def test_repairs_have_the_mean_and_the_long_tail_of_the_fleets_trace(shared):
    hours = repairs_in(shared / "data/fleet/server_faults.json")["hours"]
    table = data_table("repair_times.csv")["hours"]
    assert table.to_list() == percentiles(hours.to_numpy())["hours"].to_list()
    assert table.mean() == pytest.approx(hours.mean(), rel=1e-4)
    assert table.mean() > 6 * table.median()


def test_the_goodput_of_a_plan_that_does_not_fit_says_so():
    runs = rs.goodput(CLUSTER, "gpt-1t", rs.Plan(dp=64, global_batch=64), trials=1)
    assert "does not fit" in runs["notes"][0]
