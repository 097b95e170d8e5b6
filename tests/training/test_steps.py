import pickle
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import railsim as rs
from answers import part
from railsim.training import playback

METHODS = pytest.mark.parametrize("method", ["analytic", "simulate"])
CLUSTER = rs.rail_only("dgx-h100", gpus=64)
PLAN = rs.Plan(tp=4, pp=4, dp=4, global_batch=64)
MOE = rs.Plan(dp=64, ep=64, global_batch=256, microbatch=4)


def step(model="gpt-22b", cluster=CLUSTER, plan=PLAN, method="simulate", **changes):
    return rs.train_step(cluster, model, replace(plan, **changes), method=method)


def test_on_an_ideal_cluster_the_analytic_step_is_the_papers_formula():
    layers, h, s, batch, t, p, d, v = 128, 25_600, 2048, 3072, 16, 16, 12, 2
    (t_h, p_h, d_h), fast, slow = (4, 2, 2), 300e9, 25e9
    t_l, p_l, d_l, m = t // t_h, p // p_h, d // d_h, batch // d

    def gather(size, x, y):
        return (y - 1) * size / (x * y * slow) + (x - 1) * size / (x * fast)

    one = s * layers * (48 * h * h + 2.5 * (24 * h * h + 12 * s * h)) / (312e12 * p * t)
    d_tp, d_pp, d_dp = 2 * h * s, 2 * h * s / t, 2 * layers * (12 * h * h + 13 * h) / (p * t)
    bubble = (p - 1) * one / v + 2 * (p_l - 1) * d_pp / slow + 2 * p_l * (p_h - 1) * d_pp / fast
    tensor = 8 * layers * m * gather(d_tp, t_h, t_l) / p
    paper = bubble + m * one + tensor + 2 * m * v * d_pp / slow + 2 * gather(d_dp, d_h, d_l)

    cluster = rs.rail_only(rs.domain("dgx-a100", size=16), gpus=3072).ideal()
    bare = rs.model("gpt-1t", vocab=1, learned_positions=False)
    plan = rs.Plan(tp=t, pp=p, dp=d, global_batch=batch, interleave=v, recompute="none", overlap=())
    ours = step(bare, cluster, plan, "analytic", placement="tp4 dp2 pp2")
    # The paper leaves the tensor-parallel traffic of filling and draining out of the bubble.
    assert ours.time == pytest.approx(paper + (p - 1) * tensor / (m * v), rel=1e-5)


@pytest.mark.parametrize(
    ("model", "plan"),
    [
        ("gpt-22b", PLAN),
        ("gpt-22b", replace(PLAN, interleave=3, zero=1, overlap=("tp", "pp", "dp"))),
        ("llama3-8b", rs.Plan(dp=16, cp=4, global_batch=64, zero=3)),
        ("moe-52b", MOE),
        ("mixtral-8x7b", rs.Plan(tp=2, pp=2, dp=16, ep=8, global_batch=128, zero=2, overlap=())),
    ],
)
def test_the_two_methods_agree_where_nothing_contends(model, plan):
    assert step(model, plan=plan).time == pytest.approx(
        step(model, plan=plan, method="analytic").time, rel=0.04
    )


@pytest.mark.parametrize("model", ["gpt-22b", "llama3-8b"])
def test_recomputation_trades_time_for_memory(model):
    none, selective, full = (step(model, recompute=r) for r in ("none", "selective", "full"))
    assert none.time < selective.time < full.time
    assert none.memory > selective.memory > full.memory
    assert none.hfu == none.mfu
    assert full.hfu == pytest.approx(full.mfu * 4 / 3, rel=0.03)


def test_each_zero_stage_shards_one_more_thing():
    held = [dict(step(zero=zero).memory_breakdown.iter_rows()) for zero in range(4)]
    for zero, item in enumerate(["optimizer", "gradients", "weights"], start=1):
        assert held[zero][item] == pytest.approx(held[zero - 1][item] / PLAN.dp)


@METHODS
def test_overlap_fp8_and_interleaving_each_shorten_a_step(method):
    plain = step(method=method, overlap=()).time
    for change in [{"overlap": (kind,)} for kind in ("tp", "dp")]:
        assert step(method=method, **change).time < plain
    assert step(method=method, overlap=(), precision="fp8").time < plain
    interleaved = step(method=method, overlap=(), interleave=2).time
    assert step(method=method, overlap=("pp",), interleave=2).time < interleaved < plain


@METHODS
def test_megatron_overlaps_no_sends_without_interleaving_and_torchtitan_does(method):
    def gain(software):
        without, allowed = (
            step(method=method, software=software, overlap=kinds).time for kinds in ((), ("pp",))
        )
        return without - allowed

    assert gain("megatron") == 0 < gain("torchtitan")


def test_slower_software_stretches_only_the_compute():
    usual, slow = step(), step(efficiency=0.5)
    assert part(slow, "compute") == pytest.approx(2 * part(usual, "compute"))
    assert part(slow, "tp") == pytest.approx(part(usual, "tp"), rel=0.05)


def test_not_fitting_is_no_error():
    assert step().fits
    assert not step("gpt-1t").fits
    assert "too much" in repr(step("gpt-1t"))


@METHODS
def test_a_stage_runs_at_the_pace_of_its_slowest_gpu(method):
    slowed = CLUSTER.degrade(gpus={20: 0.5})
    healthy, slow = step(method=method), step(cluster=slowed, method=method)
    assert part(slow, "compute") == pytest.approx(2 * part(healthy, "compute"), rel=0.1)
    relieved = step(cluster=slowed, method=method, layers_per_stage=(14, 7, 14, 13))
    assert healthy.time < relieved.time < slow.time


def test_a_failed_gpu_moves_the_plan_to_whole_domains():
    spared = rs.rail_only("dgx-h100", gpus=72).fail(gpus=[11])
    moved = step(cluster=spared)
    assert not np.isin(moved.gpus, range(8, 16)).any()
    assert moved.time == pytest.approx(step().time, rel=0.01)
    with pytest.raises(rs.InputError, match="needs 64 GPUs, and the faults leave 56"):
        step(cluster=CLUSTER.fail(gpus=[11]))


def test_a_spare_in_another_domain_slows_the_tensor_parallel_group():
    spared = rs.rail_only("dgx-h100", gpus=72, relay="domain").fail(gpus=[11])
    gpus = step().gpus
    with pytest.raises(rs.InputError, match="GPU 11, which has failed"):
        rs.train_step(spared, "gpt-22b", PLAN, gpus=gpus)
    replaced = rs.train_step(spared, "gpt-22b", PLAN, gpus=np.where(gpus == 11, 67, gpus))
    assert part(replaced, "tp") > 2 * part(step(), "tp")


def test_a_slow_nic_shows_in_the_simulation():
    assert step(cluster=CLUSTER.degrade(nics={3: 0.1}, recover=False)).time > 1.02 * step().time


def test_a_long_step_extends_its_steady_state(monkeypatch):
    played = step(global_batch=4 * 203, interleave=2, zero=1)
    monkeypatch.setattr(playback, "LONG_STEP", 1000)
    extended = step(global_batch=4 * 203, interleave=2, zero=1)
    assert extended.timeline.height < played.timeline.height / 2
    assert extended.time == pytest.approx(played.time, rel=1e-6)


def test_a_step_is_picklable_and_draws_itself():
    result = pickle.loads(pickle.dumps(step()))
    assert result.timeline.height == 2 * PLAN.pp * PLAN.microbatches
    assert result.timeline["end"].max() <= result.time
    assert "bubble" in result.chart().to_dict()["title"]["text"]
    assert "compute" in step(method="analytic").chart().to_dict()["title"]["text"]


@METHODS
def test_skew_slows_an_moe_step_and_repeats_with_its_seed(method):
    def time(**options):
        return rs.train_step(CLUSTER, "moe-52b", MOE, method=method, **options).time

    assert time() < time(skew=0.3) < time(skew=1) == time(skew=1) != time(skew=1, seed=1)
    assert time(expert_traffic=np.full((64, 64), 7)) == pytest.approx(time(), rel=0.01)


def test_a_token_crosses_to_a_domain_once_and_on_its_own_rail():
    plan = replace(MOE, global_batch=64, microbatch=1)
    crossing = (pl.col("kind") == "ep") & (pl.col("src") // 8 != pl.col("dst") // 8)
    free, limited = (
        rs.train_step(CLUSTER, "deepseek-v3", plan, domains_per_token=limit) for limit in (None, 4)
    )
    sent = limited.traffic.filter(crossing)
    # A token picks the domains of its best experts, so it has an expert in each of the four.
    visited = 4
    assert sent["bytes"].sum() == pytest.approx(
        free.traffic.filter(crossing)["bytes"].sum() * visited / 8
    )
    assert (sent["src"] % 8 == sent["dst"] % 8).all()
    assert limited.time < free.time


@METHODS
def test_experts_across_rails_need_a_relay(method):
    with pytest.raises(rs.InputError, match="relay"):
        step("moe-52b", rs.rail_only("dgx-h100", gpus=64, relay="none"), MOE, method)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "guess"}, "method='guess'"),
        ({"routing": "random"}, "routing='random'"),
        ({"skew": -1}, "skew=-1"),
        ({"expert_traffic": [[1, 2]]}, "64 rows of 64"),
        ({"expert_traffic": np.zeros((64, 64))}, "not all zero"),
        ({"gpus": [0] * 64}, "GPU 0 twice"),
        ({"gpus": range(8)}, "names 8 GPUs"),
    ],
)
def test_a_wrong_option_is_refused(options, message):
    with pytest.raises(rs.InputError, match=message):
        rs.train_step(CLUSTER, "moe-52b", MOE, **options)


def test_the_first_note_of_a_step_that_does_not_fit_says_so():
    unmeasured = rs.rail_only("h800", gpus=8)
    refused = rs.Plan(tp=8, global_batch=1, overlap="tp", sequence_parallel=False)
    first, second, *others = rs.train_step(unmeasured, "gpt-175b", refused, method="analytic").notes
    assert "does not fit" in first and "would refuse" in second and others


@METHODS
def test_the_figures_of_a_step_are_not_numpy_scalars(method):
    found = step(method=method)
    figures = (found.time, found.tokens_per_second, found.mfu, found.hfu, found.memory)
    assert {type(figure) for figure in figures} == {float} and type(found.fits) is bool
