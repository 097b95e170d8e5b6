import numpy as np
import pytest
import railsim as rs
from railsim.llm.plan_table import exact_stages
from railsim.training.rank_map import map_ranks

CLUSTER = rs.rail_only("dgx-h100", gpus=64)


@pytest.mark.parametrize(
    ("model", "fields", "message"),
    [
        ("gpt-175b", {"tp": 7}, "tp=7 does not divide the 96 heads. Use 6 or 8"),
        ("llama3-70b", {"tp": 12}, "tp=12.*Use 8 or 16"),
        ("gpt-22b", {"tp": 2, "etp": 2}, "needs experts"),
        ("mixtral-8x7b", {"dp": 8, "ep": 8, "etp": 2}, "etp=2 does not divide the 1 GPUs"),
        ("gpt-22b", {"dp": 8, "dp_shard": 4}, "zero=0"),
        ("gpt-22b", {"dp": 8, "dp_shard": 3, "zero": 3}, "dp_shard=3 does not divide dp=8"),
        ("gpt-22b", {"pp": 3, "schedule": "dualpipe"}, "Use an even pp"),
        ("gpt-22b", {"pp": 4, "dp": 8, "schedule": "dualpipe"}, "at least 2 × pp = 8"),
        ("gpt-22b", {"software": "deepspeed"}, "megatron"),
        ("gpt-22b", {"cp": 3}, "cp=3 does not divide the seq_len of 2048. Use 2 or 4"),
        ("gpt-22b", {"dp": 5}, "dp=5 does not divide global_batch=48. Use 4 or 6.*45 or 50"),
        ("gpt-22b", {"dp": 8, "microbatch": 4}, "microbatch=4 does not divide.*Use 3 or 6"),
        ("mixtral-8x7b", {"dp": 12, "ep": 3}, "ep=3 does not divide the 8 experts. Use 2 or 4"),
        ("mixtral-8x7b", {"dp": 4, "ep": 8}, "ep=8 does not divide.*Use 4"),
        ("gpt-22b", {"dp": 2, "ep": 2}, "has none. Use 1"),
        ("gpt-22b", {"tp": 8, "dp": 16}, "128 GPUs, and the cluster has 64.*dp=8"),
        ("gpt-22b", {"pp": 49}, "more than the 48 layers"),
        ("gpt-22b", {"pp": 16, "interleave": 4}, "interleave=4.*Use 3"),
        ("gpt-22b", {"pp": 2, "layers_per_stage": [20, 20]}, "sums to 40"),
        ("gpt-22b", {"pp": 2, "layers_per_stage": [48]}, "1 entries"),
        ("gpt-22b", {"tp": 8, "dp": 2, "placement": "tp8 dp2"}, "16 GPUs in a domain of 8"),
        ("gpt-22b", {"tp": 4, "placement": "tp3"}, "tp=3 does not divide the plan's tp=4"),
        ("gpt-22b", {"placement": "tp8 dp"}, "not a placement"),
        ("gpt-22b", {"placement": "tp tp"}, "twice"),
        ("gpt-22b", {"overlap": ("xp",)}, "overlap='xp' is unknown"),
        ("gpt-22b", {"zero": 4}, "zero=4 is too large"),
        ("gpt-22b", {"efficiency": float("nan")}, "efficiency=nan"),
    ],
)
def test_a_wrong_plan_names_the_constraint_and_the_nearest_valid_value(model, fields, message):
    with pytest.raises(rs.InputError, match=message):
        rs.train_step(CLUSTER, model, rs.Plan(global_batch=48, **fields))


@pytest.mark.parametrize("spelled", [{"tp": 4, "dp": 2}, "TP=4, dp=2", "dp2 tp4 | tp cp"])
def test_a_placement_has_one_spelling(spelled):
    assert rs.Plan(global_batch=1, placement=spelled).placement == "tp4 dp2"


def test_spare_layers_avoid_the_ends_of_the_pipeline():
    stages = exact_stages(rs.model("llama3-405b"), rs.Plan(pp=8, interleave=8, global_batch=8))
    assert stages.layers.ravel().tolist() == [15, 16, 16, 16, 16, 16, 16, 15]


def test_a_pipeline_with_several_stages_in_a_domain_stays_on_its_rails():
    gpus = map_ranks(CLUSTER, rs.Plan(tp=2, pp=32, global_batch=1)).gpus.reshape(32, 2)
    here, there = gpus[:-1], gpus[1:]
    assert np.all((here // 8 == there // 8) | (here % 8 == there % 8))


def test_a_plan_that_fits_in_a_rack_stays_in_it():
    racks = rs.rail_only("gb200-nvl72", gpus=144)
    assert map_ranks(racks, rs.Plan(tp=16, dp=4, global_batch=4)).gpus.max() < 72


def test_experts_take_tensor_parallel_gpus_first():
    layout = map_ranks(CLUSTER, rs.Plan(tp=2, dp=8, ep=8, global_batch=8))
    assert layout.groups("ep")[0].reshape(2, 8).tolist() == [[*range(8)], [*range(8, 16)]]
    assert layout.groups("expert_dp")[0, 0].ravel().tolist() == [0, 8]


@pytest.mark.parametrize(
    ("degrees", "advice"),
    [
        ({"tp": 8, "pp": 16}, "pp=8"),
        ({"dp": 16, "ep": 8, "pp": 16}, "pp=4"),
        ({"cp": 128}, "cp=64"),
    ],
)
def test_a_plan_for_too_many_gpus_gets_advice_that_works(degrees, advice):
    cluster, (name, value) = rs.rail_only("dgx-h100", gpus=64), advice.split("=")
    with pytest.raises(rs.InputError, match=f"Use {advice},"):
        rs.train_step(cluster, "mixtral-8x7b", rs.Plan(global_batch=64, **degrees))
    smaller = rs.Plan(global_batch=64, **degrees | {name: int(value)})
    assert rs.train_step(cluster, "mixtral-8x7b", smaller, method="analytic").time > 0
