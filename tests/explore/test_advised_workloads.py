"""The advisor on jobs, on serving, and on a workload of all three."""

import pytest
import railsim as rs

ONE = {"domains": "dgx-h100", "radixes": 64, "oversubscriptions": 1, "planes": 1}
ONE |= {"technology": "infiniband", "networks": ["rail-only", "fat-tree"]}


def test_jobs_can_turn_the_advice_against_rail_only():
    jobs = rs.job_mix(gpus=512, days=0.5, kinds={"moe": 1}, smallest=32, largest=64)
    assert rs.advise(jobs, gpus=512, **ONE)["network"][0] == "rail-only"
    strict = rs.advise(jobs=jobs, relay="none", gpus=512, **ONE)
    assert strict["network"][0] == "fat-tree" and strict["efficiency"][1] < strict["efficiency"][0]
    assert "does the most work" in strict["why"][0]


@pytest.mark.usefixtures("no_timed_scenarios")
def test_jobs_gain_from_faster_servers():
    jobs = [{"arrival": 0, "gpus": 64, "duration": 100, "kind": "moe"}]
    options = ONE | {"networks": "fat-tree", "nic_bandwidths": ["400Gb/s", "800Gb/s"]}
    slow, fast = rs.advise(jobs=jobs, gpus=64, **options).sort("nic_bandwidth").to_dicts()
    assert slow["time_to_train"] == pytest.approx(100 / slow["goodput"], rel=1e-3)
    assert fast["time_to_train"] < 0.9 * slow["time_to_train"]


@pytest.mark.usefixtures("no_timed_scenarios")
def test_every_job_is_played_and_further_draws_widen_the_range():
    jobs = rs.job_mix(gpus=64, days=1, largest=32)
    options = ONE | {
        "gpus": 64,
        "radixes": 16,
        "oversubscriptions": [1, 7],
        "networks": "fat-tree",
    }
    once, often = (rs.advise(jobs=jobs, draws=draws, **options) for draws in (1, 2))
    assert jobs.height > 400
    assert once["efficiency"][0] == pytest.approx(rs.tenants(once.cluster(), jobs).efficiency)
    narrow, wide = ((one["behind_most"] - one["behind_least"]).max() for one in (once, often))
    assert wide > narrow and often["efficiency"][0] != once["efficiency"][0]


def test_a_design_that_cannot_run_a_job_never_ranks_first():
    across_rails = rs.Workload()
    across_rails.collective("all_to_all", "1MB", ranks=range(9))
    jobs = [
        {"arrival": 0, "duration": 1e6, "gpus": 8, "kind": "dense"},
        {"arrival": 0, "duration": 1, "workload": across_rails},
    ]
    ports_without_relays = rs.rail_only("dgx-h100", gpus=64, relay="none", name="cheap")
    dear = rs.fat_tree("dgx-h100", gpus=64, radix=8, name="dear")
    designs = rs.advise(jobs=jobs, networks=[ports_without_relays, dear])
    assert designs["design", "never_placed"].rows() == [("dear", 0), ("cheap", 1)]
    assert designs["work_per_dollar"][1] > designs["work_per_dollar"][0]
    assert not designs["within_error"][1] and "never place" in designs["why"][1]
    with pytest.raises(rs.InputError, match="No design runs the whole workload"):
        rs.advise(jobs=jobs, networks=[ports_without_relays])


def test_servers_that_cannot_hold_the_served_model_are_ruled_out():
    options = ONE | {"domains": ["dgx-h100", "dgx-b200"], "networks": "fat-tree", "gpus": 8}
    shares = {"training": 0.999, "serving": 0.001}
    designs = rs.advise("llama3-8b", serving="deepseek-v3", shares=shares, **options)
    assert designs["domain"].to_list() == ["dgx-b200"]
    assert "do not fit" in designs.ruled_out.filter(domain="dgx-h100")["reason"][0]


def test_serving_is_timed_as_best_deployments_times_it():
    serving = {"model": "llama3-70b", "requests": rs.request_mix(count=200), "tpot": "30ms"}
    designs = rs.advise(serving=serving, gpus=32, **ONE | {"networks": "fat-tree"})
    best = rs.best_deployments(designs.cluster(), ttft="2s", **serving)
    assert designs["tokens_per_second"][0] == pytest.approx(best["tokens_per_second"][0], rel=0.01)
    assert designs["time_to_train"][0] == pytest.approx(1e12 / designs["tokens_per_second"][0])


@pytest.mark.usefixtures("no_timed_scenarios")
def test_shares_are_of_the_time_on_the_first_servers():
    options = ONE | {"domains": ["dgx-h100", "dgx-b200"], "networks": "fat-tree", "gpus": 16}
    parts = {
        "training": {"model": "llama3-8b"},
        "serving": {"serving": "llama3-8b"},
        "jobs": {"jobs": rs.job_mix(gpus=16, days=0.2, largest=8)},
    }

    def b200_over_h100(**workload):
        fast, slow = rs.advise(**workload, **options).sort("domain")["time_to_train"]
        return fast / slow

    shares = {"training": 0.6, "serving": 0.3, "jobs": 0.1}
    whole = {name: value for part in parts.values() for name, value in part.items()}
    expected = sum(shares[kind] * b200_over_h100(**part) for kind, part in parts.items())
    assert b200_over_h100(**whole, shares=shares) == pytest.approx(expected, rel=1e-3)
