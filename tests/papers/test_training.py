from dataclasses import replace

import polars as pl
import pytest
import railsim as rs
from railsim.calibration.published_steps import measured_steps, step_errors
from railsim.papers import training


def test_the_a100_steps_are_predicted_within_the_stated_errors():
    errors = step_errors("megatron-a100")
    assert errors.height == 8
    assert errors["error"].abs().mean() <= 0.025
    assert errors["error"].abs().max() <= 0.05
    assert errors["activation_error"].abs().max() <= 0.05


def test_nvidias_h100_steps_are_within_eight_percent():
    errors = step_errors("nvidia-h100")
    assert errors.height == 6
    assert errors["error"].abs().mean() <= 0.08


def test_the_table_of_steps_matches_its_source(shared):
    source = pl.read_csv(shared / "data" / "megatron_a100_steps.csv")
    ours = [
        (run.plan.n_gpus, run.plan.global_batch, run.time)
        for run in measured_steps("megatron-a100")
    ]
    assert ours == source.select("gpus", "batch", "measured_s").rows()


def test_the_papers_traffic_is_sparse_and_stays_on_its_rails():
    shares = training.traffic_shares()
    assert shares["silent_pairs"] > 0.99
    assert shares["tp_bytes"] > 0.75
    assert shares["cross_rail_bytes"] == 0


def test_the_papers_formula_is_close_on_gpt_1t_and_too_fast_on_narrow_models():
    errors = training.formula_errors()
    assert errors.filter(model="gpt-1t")["error"].abs().max() < 0.02
    assert errors.filter(recompute="full")["error"].is_sorted()


def test_gpt_1t_trains_as_fast_without_a_spine_and_no_slower_in_larger_domains():
    small, large = (training.gpt_1t_step_times(size) for size in (8, 256))
    for only, full in (small, large):
        assert only == pytest.approx(full, rel=0.005)
    assert large.without_spine <= small.without_spine


def test_a_placement_that_ignores_oversubscription_is_visibly_slower():
    plan = rs.Plan(tp=8, pp=8, dp=16, global_batch=256, zero=1)
    thin = rs.fat_tree("dgx-h100", gpus=1024, oversubscription=8, radix=72)
    only = rs.train_step(rs.rail_only("dgx-h100", gpus=1024), "gpt-175b", plan)
    near = rs.train_step(thin, "gpt-175b", plan)
    far = rs.train_step(thin, "gpt-175b", replace(plan, placement="tp cp pp dp"))
    assert only.time <= near.time < far.time / 1.1


def test_larger_domains_gain_less_and_less():
    small, large, whole = (training.slowdown_against_one_domain(n, 4096) for n in (8, 256, 4096))
    assert small > 2 * large > whole == 0


@pytest.mark.parametrize("method", ["analytic", "simulate"])
def test_phased_forwarding_costs_the_all_to_all_what_the_paper_derives(method):
    x, y, fast, slow = 8, 16, 300, 25
    plan = rs.Plan(dp=128, ep=128, global_batch=512, microbatch=4, overlap=())
    only, full = (b("dgx-a100", gpus=128).ideal() for b in (rs.rail_only, rs.rail_optimized))
    phased, pipelined, spined = (
        rs.train_step(cluster, "moe-52b", plan, method=method, all_to_all=way)
        for cluster, way in [(only, "two_phase"), (only, "direct"), (full, "direct")]
    )
    exchanges = [step.time_breakdown.filter(part="ep")["time"].item() for step in (phased, spined)]
    overhead = exchanges[0] / exchanges[1] - 1
    assert overhead == pytest.approx(y * (x - 1) * slow / (x * (y - 1) * fast))
    assert 0 < phased.time / spined.time - 1 < overhead
    assert pipelined.time == pytest.approx(spined.time, rel=1e-6)
