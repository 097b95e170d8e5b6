import polars as pl
import pytest
import railsim as rs
from railsim.papers.failure_study import FailureTrial

NAMES = ["training_steps", "nccl_tests", "teccl_times", "teccl_links", "expert_exchanges"]


@pytest.mark.parametrize("name", [*NAMES, "mixed_testbed", "rail_only_counts", "deepseek_step"])
def test_every_row_has_its_source_and_editing_a_table_changes_no_other(name):
    table = rs.published(name)
    assert table.height and not table["source"].has_nulls()
    table.drop_in_place("source")
    assert "source" in rs.published(name).columns


def test_a_published_step_has_its_plan_and_its_time(shared):
    ours = rs.published("training_steps").filter(family="megatron-a100").to_dicts()
    source = pl.read_csv(shared / "data" / "megatron_a100_steps.csv")
    found = [(rs.Plan.from_row(row).n_gpus, row["time"]) for row in ours]
    assert found == source.select("gpus", "measured_s").rows()


def test_an_unknown_table_is_refused_with_the_known_ones():
    with pytest.raises(rs.InputError, match="nccl_tests"):
        rs.published("nccl")


@pytest.mark.parametrize("load", ["all-to-all", "dense step", "MoE step"])
def test_the_stored_failure_study_is_what_the_engine_gives_today(load):
    trial = FailureTrial(8, "rail-only", "spray", load, seed=0)
    stored = rs.published("failure_study").filter(**trial._asdict(), part="links", share=0.02)
    assert trial.time("links", 0.02) == pytest.approx(stored["time"].item(), rel=1e-4)


def test_a_difference_is_the_ratio_of_two_published_steps():
    steps = rs.published("training_steps").filter(model="qwen2.5-7b", dp=16)
    over_tcp, over_infiniband = steps.sort("nic_bandwidth")["time"]
    pairs = rs.published("step_differences")
    assert pairs.filter(model="qwen2.5-7b")["measured"][0] == over_tcp / over_infiniband
    assert set(pairs["changed"]) == {"network", "ep"}
    assert pairs.filter(changed="network")["also"].is_null().all()
    assert (pairs["before"] != pairs["after"]).all()
