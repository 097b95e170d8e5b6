import re

import polars as pl
import pytest
import railsim as rs
from railsim.training.accuracy import left_out_error

SMALL = {"domains": ["dgx-h100"], "radixes": [16, 64], "global_batch": 256}


@pytest.fixture(scope="module")
def designs():
    return rs.advise("llama3-8b", gpus=256, **SMALL)


def test_every_design_is_listed_best_first_with_a_bill_that_adds_up(designs):
    assert designs.filter(pl.col("pod").is_null(), planes=1).height == 3 * 2 * 2 * 2
    assert designs.filter(pl.col("planes") > 1).height == 3 * 2
    assert designs["tokens_per_dollar"].round_sig_figs(10).is_sorted(descending=True)
    for row in designs.iter_rows(named=True):
        assert sum(line["dollars"] for line in row["bill"]) == pytest.approx(row["dollars"])
        assert sum(line["watts"] for line in row["bill"]) == pytest.approx(row["watts"])


def test_the_front_is_exactly_the_designs_that_none_dominates(designs):
    points = designs.select("dollars", "watts", "time_to_train", -pl.col("goodput")).rows()
    for point, on_front in zip(points, designs["pareto"], strict=True):
        better = [p for p in points if p != point and all(map(float.__le__, p, point))]
        assert on_front == (not better)
    assert 0 < designs["pareto"].sum() < designs.height


def test_a_row_agrees_with_the_calls_behind_it(designs):
    row = designs.filter(
        network="fat-tree", radix=64, nic_bandwidth=50e9, oversubscription=1, planes=1
    )
    cluster = rs.fat_tree("dgx-h100", gpus=256)
    best = rs.best_plans(cluster, "llama3-8b", global_batch=256, top=1, method="analytic")
    plan = rs.Plan.from_row(best.row(0, named=True))
    rate = rs.train_step(cluster, "llama3-8b", plan).tokens_per_second * row["goodput"].item()
    assert row["time_to_train"].item() == pytest.approx(1e12 / rate)
    simulated = rs.goodput(cluster, "llama3-8b", plan, days=365)["goodput"].mean()
    assert row["goodput"].item() == pytest.approx(simulated, abs=0.002)


def test_the_price_that_is_said_to_flip_the_choice_does():
    options = SMALL | {"gpus": 256, "radixes": 64, "nic_bandwidths": ["100Gb/s", "400Gb/s"]}
    options |= {"planes": 1, "pods": [None]}
    why = rs.advise("llama3-8b", **options)["why"][0]
    assert re.search("(within|beyond) the model's error", why) and "relay='domain'" in why
    side, factor, rival = re.search(
        r"h100 GPUs: (below|above) ([\d.]+) times the price, (.+?) wins", why
    ).groups()
    past = float(factor) * (1.02 if side == "above" else 0.98)
    assert rs.advise("llama3-8b", gpu_dollars=35_000 * past, **options)["design"][0] == rival


def test_a_budget_and_a_power_cap_limit_the_size():
    few = SMALL | {"networks": "rail-only", "oversubscriptions": 1, "radixes": 64}
    bought = rs.advise({"llama3-8b": 3, "gpt-22b": 1}, budget=10e6, **few)
    capped = rs.advise("llama3-8b", budget=10e6, power_cap=100e3, **few)
    assert bought["dollars"].is_between(7.5e6, 10e6).all()
    assert capped["watts"].is_between(75e3, 100e3).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give gpus, or a budget"),
        ({"gpus": 64, "power_cap": 1000}, "No design is feasible.*Raise power_cap"),
        ({"budget": 10}, "No design is feasible"),
        ({"budget": 1e30}, "the limit is 1,048,576"),
        ({"gpus": 8, "model": "gpt-1t"}, "No design is feasible.*memory"),
        ({"gpus": 64, "radixes": [64, 63]}, "radix=63 is odd"),
        ({"gpus": 64, "model": []}, "no model"),
    ],
)
def test_bad_input_says_what_would_work(options, message):
    with pytest.raises(rs.InputError, match=message):
        rs.advise(**{"model": "llama3-8b"} | SMALL | options)


def test_faster_nics_are_not_undone_by_a_plan_that_the_closed_form_flatters():
    one = {"networks": ["rail-only"], "radixes": [64], "oversubscriptions": [1], "planes": 1}
    designs = rs.advise("llama3-405b", gpus=4096, global_batch=2048, domains=["dgx-h100"], **one)
    slow, fast = designs.sort("nic_bandwidth")["time_to_train"]
    assert fast < slow


ONE = {"domains": "dgx-h100", "radixes": 64, "nic_bandwidths": "400Gb/s", "oversubscriptions": 1}


def test_a_lead_within_the_error_of_its_kind_of_work_is_a_tie():
    designs = rs.advise("mixtral-8x7b", gpus=256, global_batch=256, **ONE | {"radixes": 16})
    why = designs["why"][0]
    # Some of these leads are too large for a dense model's error to cover.
    tied = designs.filter("within_error")["behind"]
    assert "It ties with" in why and left_out_error("megatron") < tied.max() < left_out_error("moe")
    assert f"That error is {left_out_error('moe'):.1%}" in why
    assert "routing='ecmp'" in why and "1% of the network's parts dead" in why


def test_it_and_compare_give_one_goodput(designs):
    row = designs.filter(
        network="fat-tree", radix=64, nic_bandwidth=50e9, oversubscription=1, planes=1
    )
    beside = rs.compare([rs.fat_tree("dgx-h100", gpus=256)], "llama3-8b", global_batch=256)
    assert beside["goodput"][0] == pytest.approx(row["goodput"][0], rel=1e-12)


def test_planes_pods_and_rails_are_searched():
    options = ONE | {"domains": "gb200-nvl72", "radixes": 16, "networks": "rail-optimized"}
    designs = rs.advise("llama3-8b", gpus=576, global_batch=576, **options)
    assert {*designs["planes"]} == {1, 2, 4} and {*designs["rails"]} == {None, 4, 8}
    asked = rs.advise("llama3-8b", gpus=256, pods=[None, 64], planes=1, **ONE | {"radixes": 16})
    assert {*asked["pod"]} == {None, 64}


def test_a_cluster_of_ones_own_is_tried_as_it_is():
    own = [rs.zcube(8), rs.torus((2, 4), bandwidth="100Gb/s", domain="dgx-h100")]
    designs = rs.advise("llama3-8b", global_batch=64, networks=own)
    assert sorted(designs["design"]) == ["2×4 torus", "ZCube"] and {*designs["gpus"]} == {64}


def test_jobs_can_turn_the_advice_against_rail_only():
    jobs = rs.job_mix(gpus=512, days=0.5, kinds={"moe": 1}, smallest=32, largest=64)
    options = ONE | {"gpus": 512, "planes": 1, "networks": ["rail-only", "fat-tree"]}
    assert rs.advise(jobs, **options)["network"][0] == "rail-only"
    strict = rs.advise(jobs=jobs, relay="none", **options)
    assert strict["network"][0] == "fat-tree" and strict["efficiency"][1] < strict["efficiency"][0]
    assert "does the most work" in strict["why"][0]


def test_jobs_gain_from_faster_servers():
    jobs = [{"arrival": 0, "gpus": 64, "duration": 100, "kind": "moe"}]
    options = ONE | {"networks": "fat-tree", "planes": 1, "nic_bandwidths": ["400Gb/s", "800Gb/s"]}
    slow, fast = rs.advise(jobs=jobs, gpus=64, **options).sort("nic_bandwidth").to_dicts()
    assert slow["time_to_train"] == pytest.approx(100 / slow["goodput"], rel=1e-3)
    assert fast["time_to_train"] < 0.9 * slow["time_to_train"]


def test_a_design_has_the_notes_of_its_cluster_its_step_and_its_prices():
    design = {"networks": ["rail-only"], "radixes": [64], "nic_bandwidths": ["200Gb/s"]}
    first = rs.advise("llama3-8b", gpus=16, global_batch=16, domains=["h800"], **design).row(
        0, named=True
    )
    cluster = rs.rail_only(rs.domain("h800", nic_bandwidth="200Gb/s"), gpus=16)
    step = rs.train_step(cluster, "llama3-8b", rs.Plan(dp=16, global_batch=16, zero=1))
    for note in (cluster.notes[0], step.notes[1], rs.cost(cluster).notes[0]):
        assert note in first["notes"] and note in first["why"]
