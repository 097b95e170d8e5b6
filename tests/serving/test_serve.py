"""`serve`, as a user calls it."""

import pickle
from dataclasses import replace
from typing import get_args

import numpy as np
import polars as pl
import pytest
import railsim as rs
from railsim._base.choices import EngineName
from railsim.serving.notes import ENGINE_TITLES

SERVERS = rs.rail_optimized("dgx-h200", gpus=64)
WIDE = rs.Deployment(tp=16, ep=16, attention_dp=True, replicas=2)
APART = replace(WIDE, prefill=rs.Deployment(tp=8, replicas=4))
FEW = rs.request_mix(count=200, rate=20.0)


def tpot(cluster, deployment=WIDE, **options):
    """Of full batches, with no prompts in their way."""
    requests = rs.request_mix(count=64 * deployment.n_gpus, output_tokens=50, spread=0)
    return rs.serve(cluster, "deepseek-v3", deployment, requests, prefix_hits=1, **options).tpot


def test_its_figures_follow_from_its_table():
    served = rs.serve(SERVERS, "deepseek-v3", APART, FEW, gpu_hour_dollars=2)
    table = served.requests
    assert (served.ttft, served.tpot) == pytest.approx(table.select("ttft", "tpot").mean().row(0))
    tokens = table["output_tokens"].sum()
    assert served.tokens_per_second == pytest.approx(tokens / table["finish"].max())
    assert served.dollars_per_million_tokens == pytest.approx(
        64 * 2 * served.time / 3600 / tokens * 1e6
    )
    shares = served.time_breakdown.group_by("pool").agg(pl.sum("share"))
    assert dict(shares.rows()) == pytest.approx({"decode": 1, "prefill": 1})
    assert pickle.loads(pickle.dumps(served)).requests.equals(table)
    assert "tokens a second" in repr(served)


def test_a_cheaper_network_gives_cheaper_tokens_where_it_is_as_fast():
    only, spined = (
        rs.serve(build("dgx-h200", gpus=4096), "deepseek-v3", WIDE, FEW)
        for build in (rs.rail_only, rs.rail_optimized)
    )
    assert only.tpot == pytest.approx(spined.tpot, rel=1e-3)
    assert only.dollars_per_million_tokens < 0.98 * spined.dollars_per_million_tokens


def test_rows_keep_their_order_and_their_own_columns():
    shuffled = FEW.with_row_index("name").sample(fraction=1, shuffle=True, seed=0)
    later = shuffled.with_columns(pl.col("arrival") + 1.7e9)
    plain, moved = (rs.serve(SERVERS, "deepseek-v3", WIDE, one).requests for one in (FEW, later))
    assert moved["name"].equals(shuffled["name"])
    assert moved.sort("name")["ttft"].to_numpy() == pytest.approx(plain["ttft"], rel=1e-3)


def test_the_weights_and_the_cache_have_their_known_sizes():
    def sizes(model, **options):
        one = rs.request_mix(count=1, input_tokens=1000, output_tokens=1, spread=0)
        return rs.serve(SERVERS, model, rs.Deployment(**options), one).pools.row(0, named=True)

    # Llama 3 70B has 70.6 billion weights, and 80 layers with 8 keys and values of 128.
    llama = sizes("llama3-70b", tp=4, precision="bf16")
    assert llama["weights"] == pytest.approx(70.6e9 * 2 / 4, rel=0.002)
    assert llama["peak_cache"] == 1000 * 80 * 8 * 256 * 2 / 4
    assert sizes("llama3-70b", tp=16)["peak_cache"] == 1000 * 80 * 256
    # DeepSeek-V3 keeps 70,272 bytes a token in BF16 (arXiv 2505.09343, table 1), on every GPU.
    assert sizes("deepseek-v3", tp=8, kv_precision="bf16")["peak_cache"] == 1000 * 70_272
    # gpt-oss-120b's checkpoint has 65 GB, and half of its layers keep only 128 tokens.
    oss = sizes("gpt-oss-120b", precision="fp4")
    assert oss["weights"] == pytest.approx(65e9, rel=0.07)
    assert oss["peak_cache"] == (1000 + 128) * 18 * 8 * 128
    # Sparse attention reads a window, and keeps every token.
    assert sizes("glm-5", tp=8)["peak_cache"] == 1000 * 78 * (576 + 128)


def test_only_the_experts_that_a_batch_touches_are_read():
    def reading(clients):
        requests = rs.request_mix(count=clients, input_tokens=1, output_tokens=1000, spread=0)
        served = rs.serve(SERVERS, "qwen3-30b-a3b", rs.Deployment(), requests)
        return served.time_breakdown.filter(part="experts")["time"].item() / 1000

    all_experts = 48 * 128 * 3 * 2048 * 768 / 4.8e12
    assert reading(1) < all_experts / 2 and all_experts < reading(512)


def test_the_fabric_counts():
    healthy = tpot(SERVERS)
    slow_nics = rs.rail_optimized(rs.domain("dgx-h200", nic_bandwidth="100Gb/s"), gpus=64)
    one_domain = rs.rail_optimized(rs.domain("dgx-h200", size=64), gpus=64)
    assert tpot(one_domain) < healthy < tpot(slow_nics)
    assert healthy < tpot(SERVERS.fail(nics=[3]))
    assert healthy < tpot(SERVERS.degrade(gpus={3: 0.5}))
    assert healthy < tpot(SERVERS, skew=1.0)


def test_a_fault_slows_only_its_own_replica():
    requests = rs.request_mix(count=2048, output_tokens=50, spread=0)
    by_replica = [
        rs.serve(cluster, "deepseek-v3", WIDE, requests)
        .requests.group_by("replica")
        .agg(pl.mean("tpot"))
        .sort("replica")["tpot"]
        for cluster in (SERVERS, SERVERS.fail(nics=[3]))
    ]
    assert by_replica[1][0] > by_replica[0][0]
    assert by_replica[1][1] == pytest.approx(by_replica[0][1])


def test_replicas_slow_each_other_on_links_that_they_share():
    # A leaf has three servers, so the first two replicas both cross the second leaf's uplinks.
    thin = rs.fat_tree("dgx-h200", gpus=96, radix=32, oversubscription=3)
    wide = rs.Deployment(tp=32, attention_dp=True, dispatch="deepep_v1")
    assert tpot(thin, replace(wide, replicas=3)) > 1.02 * tpot(thin, wide)
    hashed = thin.with_technology("roce")
    assert tpot(hashed, wide) != tpot(thin, wide)


def test_the_old_kernels_need_rails_that_meet():
    only, old = rs.rail_only("dgx-h200", gpus=64), replace(WIDE, dispatch="deepep_v1")
    with pytest.raises(rs.InputError, match="Use dispatch='deepep'"):
        tpot(only, old)
    assert tpot(only, replace(old, tp=8, ep=8)) == tpot(SERVERS, replace(old, tp=8, ep=8))


def test_a_cache_crosses_the_network_at_the_speed_of_the_nics():
    lone = rs.request_mix(count=1, input_tokens=100_000, output_tokens=2, spread=0)
    apart = rs.Deployment(tp=8, prefill=rs.Deployment(tp=8))
    fast, slow = (
        rs.serve(
            rs.rail_only(rs.domain("dgx-h200", nic_bandwidth=speed), gpus=16),
            "llama3-70b",
            apart,
            lone,
        ).ttft
        for speed in (50e9, 5e9)
    )
    on_each_gpu = 100_000 * 80 * 256
    assert slow - fast == pytest.approx(on_each_gpu * (1 / 5e9 - 1 / 50e9), rel=0.15)


def test_replicas_keep_off_dead_gpus_and_within_domains():
    racks = rs.rail_optimized("gb200-nvl72", gpus=144).fail(gpus=[1])
    served = rs.serve(racks, "deepseek-v3", replace(WIDE, replicas=8), FEW)
    ranks = np.array(served.pools["ranks"].to_list()[0])
    assert 1 not in ranks and len(np.unique(ranks)) == 128
    assert not np.ptp(ranks // 72, axis=1).any()


@pytest.mark.parametrize(
    "cluster",
    [
        rs.torus((4, 4), bandwidth="400Gb/s", domain="dgx-h200"),
        rs.rail_only("mi300x", gpus=16),
        rs.fat_tree("dgx-h200", gpus=16, technology="ultra_ethernet").ideal(),
    ],
    ids=lambda cluster: cluster.name,
)
def test_it_serves_on_any_fabric(cluster):
    halves = replace(WIDE, tp=8, ep=8, replicas=1, prefill=rs.Deployment(tp=8))
    for deployment in (replace(WIDE, replicas=1), halves):
        served = rs.serve(cluster, "deepseek-v3", deployment, FEW)
        assert served.time_breakdown.filter(part="network")["time"].min() > 0
        assert served.dollars_per_million_tokens > 0


def test_a_separate_pool_keeps_prompts_from_interrupting_decoding():
    requests = rs.request_mix(count=300, input_tokens=8000, rate=5.0)
    together, apart = (rs.serve(SERVERS, "deepseek-v3", one, requests) for one in (WIDE, APART))
    assert apart.tpot < together.tpot / 2


def test_the_stated_rates_save_time_and_are_marked_as_unmeasured():
    plain, drafted, cached = (
        rs.serve(SERVERS, "deepseek-v3", APART, FEW.with_columns(input_tokens=8000), **options)
        for options in ({}, {"speculation": 0.8}, {"prefix_hits": 0.9})
    )
    assert plain.tpot / 1.8 < drafted.tpot < plain.tpot
    assert cached.ttft < plain.ttft / 2
    marked = [any("unmeasured" in note for note in one.notes) for one in (plain, drafted, cached)]
    assert marked == [False, True, True]


@pytest.mark.parametrize("software", ["sglang", "vllm", "trtllm"])
@pytest.mark.parametrize("prefill", [None, rs.Deployment(tp=2)], ids=["together", "apart"])
def test_a_load_past_its_capacity_is_a_result_that_says_so(software, prefill):
    deployment = rs.Deployment(tp=2, software=software, prefill=prefill)

    def served(rate):
        return rs.serve(SERVERS, "llama3-70b", deployment, rs.request_mix(count=20_000, rate=rate))

    capacity = served(1.0).capacity
    below, above = served(0.85 * capacity), served(1.15 * capacity)
    assert below.keeps_up and below.requests["ttft"].tail(2000).mean() < 2
    assert not above.keeps_up and above.requests["ttft"].tail(2000).mean() > 30
    assert "cannot keep up" in above.notes[0] and "keep up" not in " ".join(below.notes)


def test_the_capacity_and_the_verdict_are_plain_python_values():
    served = rs.serve(SERVERS, "llama3-70b", rs.Deployment(tp=8), FEW)
    assert (type(served.capacity), type(served.keeps_up)) == (float, bool)


@pytest.mark.parametrize(
    ("domain", "software", "evidence"),
    [
        (
            "dgx-h200",
            "vllm",
            "Serving with vLLM on the H200 is checked against 26 published points",
        ),
        ("mi300x", "sglang", "No measurement backs serving with SGLang on the MI300X, only with"),
        ("dgx-a100", "trtllm", "TensorRT-LLM on the A100, which borrows the serving constants of"),
    ],
)
def test_the_note_on_accuracy_names_the_gpu_and_the_engine(domain, software, evidence):
    cluster, deployment = rs.rail_only(domain, gpus=8), rs.Deployment(software=software)
    assert evidence in " ".join(rs.serve(cluster, "llama3-8b", deployment, FEW).notes)


def test_every_engine_has_a_title():
    assert tuple(ENGINE_TITLES) == get_args(EngineName)


def test_only_an_engine_that_reserves_too_little_preempts():
    requests = rs.request_mix(count=1000, input_tokens=100, output_tokens=4000)
    counts = [
        rs.serve(SERVERS, "llama3-70b", rs.Deployment(software=one), requests).pools["preemptions"]
        for one in ("vllm", "trtllm")
    ]
    assert counts[0].item() > 0 and counts[1].item() == 0


def table(**changes):
    columns = {"arrival": [0.0, 1.0], "input_tokens": [5, 6], "output_tokens": [7, 8]}
    return pl.DataFrame(columns | changes)


@pytest.mark.parametrize(
    ("deployment", "requests", "message"),
    [
        ({"tp": 4}, table(), "weights of deepseek-v3 do not fit.*Use tp=8, or precision='fp4'"),
        ({"tp": 8, "replicas": 9}, table(), "needs 72 GPUs.*has 64. Use fewer replicas"),
        ({"tp": 12}, table(), "128 heads.*attention_dp=True"),
        ({"tp": 8, "dispatch": "deepep"}, table(), "ep=8"),
        ({"tp": 8}, table(input_tokens=[5, 2_000_000]), "Row 1 .* KV cache.*Or use tp=16"),
        ({"tp": 8}, table(output_tokens=[7, 0]), "Row 1 of requests: output_tokens=0"),
        ({"tp": 8}, table(input_tokens=[5.5, 6.0]), "Row 0 of requests: input_tokens=5.5"),
        ({"tp": 8}, table(input_tokens=[5, None]), "Row 1 of requests: input_tokens=None"),
        ({"tp": 8}, table(input_tokens=["5", "6"]), "Row 0 .* whole number"),
        ({"tp": 8}, table(arrival=[0, -1]), "Row 1 of requests: arrival=-1"),
        ({"tp": 8}, table(arrival=[float("nan"), 1.0]), "Row 0 of requests: arrival=nan"),
        ({"tp": 8}, table().drop("arrival"), "no arrival column.*concurrency"),
        ({"tp": 8}, table().drop("output_tokens"), "no column 'output_tokens'"),
        ({"tp": 8}, table().clear(), "no row"),
        ({"tp": 8}, 7, "must be a DataFrame, not 7"),
    ],
)
def test_bad_input_is_an_error_that_says_what_would_work(deployment, requests, message):
    with pytest.raises(rs.InputError, match=message):
        rs.serve(SERVERS, "deepseek-v3", rs.Deployment(**deployment), requests)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tp": 8, "ep": 3}, "Use 2 or 4"),
        ({"software": "vlm"}, "Did you mean 'vllm'"),
        ({"kv_precision": "fp4"}, "Use bf16, fp8"),
        ({"replicas": 0}, "too small"),
        ({"prefill": 8}, "must be a Deployment"),
        ({"prefill": APART}, "of its own"),
    ],
)
def test_a_bad_deployment_is_refused_when_it_is_made(fields, message):
    with pytest.raises(rs.InputError, match=message):
        rs.Deployment(**fields)


def test_the_prefill_pool_takes_the_precision_and_the_software_above():
    narrow = replace(APART, precision="int4", software="vllm")
    prefill = narrow.pools(rs.model("deepseek-v3"))[1]
    assert (prefill.precision, prefill.software, prefill.tp) == ("int4", "vllm", 8)
    assert rs.Deployment.from_row(narrow.as_row()) == narrow
