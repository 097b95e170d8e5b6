"""The advisor's search and its table."""

import pickle
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import polars as pl
import pytest
import railsim as rs

SMALL = {"domains": "dgx-h100", "global_batch": 256}
ONE = {"domains": "dgx-h100", "radixes": 64, "oversubscriptions": 1, "planes": 1}
ONE |= {"technology": "infiniband"}
FREE = dict.fromkeys(
    (
        f"{part}_{figure}"
        for part in ("switch", "transceiver", "copper")
        for figure in ("dollars", "watts")
    ),
    0,
)


@pytest.fixture(scope="module")
def designs():
    return rs.advise("llama3-8b", gpus=256, **SMALL)


def test_designs_are_listed_best_first_with_a_bill_that_adds_up(designs):
    assert designs["tokens_per_dollar"].round_sig_figs(8).is_sorted(descending=True)
    for row in designs.iter_rows(named=True):
        assert sum(line["dollars"] for line in row["bill"]) == pytest.approx(row["dollars"])
        assert sum(line["watts"] for line in row["bill"]) == pytest.approx(row["watts"])


def test_every_network_and_technology_is_timed_under_its_own_routing(designs):
    routings = {(network, routing) for network, routing in designs["network", "routing"].rows()}
    assert {("zcube", "nonminimal"), ("dragonfly", "nonminimal"), ("fat-tree", "spray")} < routings
    assert {*designs["technology"]} == {"infiniband", "roce", "ultra_ethernet"}
    assert {*designs.filter(technology="roce")["routing"]} == {"ecmp"}


@pytest.mark.usefixtures("no_timed_scenarios")
def test_by_default_it_tries_only_what_is_sold():
    designs = rs.advise("llama3-8b", gpus=144, networks="rail-only", prices="shop", prune=False)
    assert {*designs["domain"]} == {"dgx-h100", "dgx-b200", "gb200-nvl72", "gb300-nvl72"}
    for row in designs.iter_rows(named=True):
        assert row["nic_bandwidth"] == rs.domain(row["domain"]).nic_bandwidth
        [switch] = (line["item"] for line in row["bill"] if line["part"] == "switch")
        assert switch.startswith("Q" if row["technology"] == "infiniband" else ("SN", "Tomahawk"))


def test_a_row_agrees_with_the_calls_behind_it(designs):
    [place] = designs.with_row_index().filter(network="fat-tree").head(1)["index"]
    row, cluster = designs.row(place, named=True), designs.cluster(place)
    best = rs.best_plans(cluster, "llama3-8b", global_batch=256, top=1, precision="fp8")
    assert row["time_to_train"] == pytest.approx(
        1e12 * best["time"][0] / (256 * rs.model("llama3-8b").seq_len) / row["goodput"], rel=1e-3
    )
    nics = 256 * 1500
    assert row["network_dollars"] == pytest.approx(rs.cost(cluster).dollars + nics)
    beside = rs.compare([cluster], "llama3-8b", global_batch=256)
    assert beside["goodput"][0] == pytest.approx(row["goodput"], rel=1e-12)


def test_the_front_is_exactly_the_designs_that_none_dominates(designs):
    points = designs.select("dollars", "watts", "time_to_train", -pl.col("goodput")).rows()
    for point, on_front in zip(points, designs["pareto"], strict=True):
        better = [p for p in points if p != point and all(map(float.__le__, p, point))]
        assert on_front == (not better)
    assert 0 < designs["pareto"].sum() < designs.height


@pytest.mark.usefixtures("no_timed_scenarios")
def test_with_a_free_network_the_fastest_design_wins():
    options = ONE | {
        "radixes": 16,
        "oversubscriptions": [1, 7],
        "networks": ["rail-only", "fat-tree"],
    }
    options |= {"gpus": 256, "global_batch": 4096, "technology": ["infiniband", "roce"]}
    free, priced = (rs.advise("llama3-8b", prices=one, **options) for one in (FREE, None))
    assert free["dollars"].n_unique() == 1
    assert free["time_to_train"].round_sig_figs(8).is_sorted()
    assert priced["time_to_train"][0] > free["time_to_train"][0]


def test_every_design_is_timed_or_ruled_out_with_a_reason(designs):
    everything = rs.advise("llama3-8b", gpus=256, prune=False, **SMALL)
    pruned = designs.ruled_out.drop_nulls("behind_least")
    assert 0 < designs.height < pruned.height
    assert {*designs["design"], *pruned["design"]} == {*everything["design"]}
    both = pruned.join(everything, "design")
    assert (both["behind_least"] <= both["behind"]).all() and (both["behind_least"] >= 0).all()


def test_an_executor_gives_the_same_table(designs):
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        assert rs.advise("llama3-8b", gpus=256, executor=executor, **SMALL).equals(designs)


def test_the_table_pickles_and_what_is_derived_from_it_is_plain(designs):
    copy = pickle.loads(pickle.dumps(designs))
    assert copy.equals(designs) and copy.scenarios.equals(designs.scenarios)
    assert type(designs.head(2)) is type(designs.filter("pareto")) is pl.DataFrame


def test_a_budget_and_a_power_cap_limit_the_size():
    few = ONE | {"networks": "rail-only", "global_batch": 256}
    bought = rs.advise({"llama3-8b": 3, "gpt-22b": 1}, budget=10e6, **few)
    capped = rs.advise("llama3-8b", budget=10e6, power_cap=100e3, **few)
    assert bought["dollars"].is_between(7.5e6, 10e6).all()
    assert capped["watts"].is_between(75e3, 100e3).all()


@pytest.mark.usefixtures("no_timed_scenarios")
def test_a_dearer_network_leaves_a_budget_fewer_gpus():
    options = ONE | {"networks": ["rail-only", "fat-tree"], "global_batch": 3584}
    designs = rs.advise("llama3-8b", budget=19.7e6, **options)
    assert dict(designs["network", "gpus"].rows()) == {"rail-only": 512, "fat-tree": 448}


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
        ({"gpus": 64, "model": None}, "has no workload"),
        ({"gpus": 72, "networks": "zcube"}, "square"),
        ({"gpus": 64, "networks": "ring"}, "Use rail-only, .*dragonfly"),
        ({"gpus": 64, "precision": "fp6"}, "Use bf16, fp8, fp4"),
        ({"gpus": 64, "serving": {"ttft": "1s"}}, "names no model"),
        ({"gpus": 64, "serving": "llama3-8b", "shares": {"training": 1}}, "nothing for 'serving'"),
        ({"gpus": 64, "shares": {"jobs": 1}}, "'jobs' is unknown"),
        ({"gpus": 64, "shares": {"training": 0}}, "all 0"),
        ({"gpus": 64, "rails": [3]}, "rails=3 does not divide"),
        ({"gpus": 64, "nic_bandwidths": "10Tb/s"}, "No switch on sale"),
        ({"gpus": 64, "executor": 4}, "cannot take work"),
    ],
)
def test_bad_input_says_what_would_work(options, message):
    with pytest.raises(rs.InputError, match=message):
        rs.advise(**{"model": "llama3-8b"} | SMALL | options)


@pytest.mark.usefixtures("no_timed_scenarios")
def test_faster_nics_are_not_undone_by_a_plan_that_the_closed_form_flatters():
    options = ONE | {"networks": "rail-only", "nic_bandwidths": ["400Gb/s", "800Gb/s"]}
    designs = rs.advise("llama3-405b", gpus=4096, global_batch=2048, **options)
    slow, fast = designs.sort("nic_bandwidth")["time_to_train"]
    assert fast < slow


@pytest.mark.usefixtures("no_timed_scenarios")
def test_planes_pods_and_rails_are_searched():
    options = {
        "domains": rs.domain("gb200-nvl72", size=16),
        "radixes": 16,
        "networks": "rail-optimized",
    }
    designs = rs.advise("llama3-8b", gpus=160, technology="infiniband", prune=False, **options)
    assert {*designs["rails"]} == {None, 4, 8}
    assert {*designs["planes", "tiers"].rows()} >= {(1, 3), (2, 2)}
    assert {*designs.drop_nulls("pod")["oversubscription"]} == {3, 7}
    asked = rs.advise("llama3-8b", gpus=256, pods=[None, 64], **ONE | {"radixes": 16})
    assert {*asked["pod"]} == {None, 64}


@pytest.mark.usefixtures("no_timed_scenarios")
def test_a_cluster_of_ones_own_is_tried_as_it_is():
    own = [rs.zcube(4), rs.torus(2, bandwidth="100Gb/s", domain="dgx-h100")]
    designs = rs.advise("llama3-8b", global_batch=64, networks=own)
    assert sorted(designs["design"]) == ["ZCube", "ring of 2"] and {*designs["gpus"]} == {16}


@pytest.mark.parametrize(("domain", "planes"), [("vr200-nvl72", 2), ("mi455x-helios", 3)])
def test_the_racks_of_2026_get_switches_that_exist_and_say_that_they_are_unmeasured(domain, planes):
    designs = rs.advise("llama3-8b", gpus=144, domains=domain, networks="rail-only")
    assert planes in designs["planes"] and f"No measurement backs {domain}" in designs["why"][0]


@pytest.mark.usefixtures("no_timed_scenarios")
def test_gpus_train_in_fp8_where_they_can():
    options = ONE | {"gpus": 16, "networks": "fat-tree", "domains": ["dgx-a100", "dgx-h100"]}
    usual, wide = (rs.advise("llama3-8b", precision=one, **options) for one in (None, "bf16"))
    assert dict(usual["domain", "precision"].rows()) == {"dgx-a100": "bf16", "dgx-h100": "fp8"}
    assert usual["time_to_train"].min() < 0.9 * wide["time_to_train"].min()


def test_a_design_has_the_notes_of_its_cluster_its_step_and_its_prices():
    design = ONE | {"networks": "rail-only", "nic_bandwidths": "200Gb/s", "domains": "h800"}
    first = rs.advise("llama3-8b", gpus=16, global_batch=16, **design).row(0, named=True)
    cluster = rs.rail_only(rs.domain("h800", nic_bandwidth="200Gb/s"), gpus=16)
    step = rs.train_step(cluster, "llama3-8b", rs.Plan(dp=16, global_batch=16, zero=1))
    for note in (cluster.notes[0], step.notes[1], rs.cost(cluster).notes[0]):
        assert note in first["notes"] and note in first["why"]
    assert "is sold with NICs of 400 Gb/s" in first["why"]
