from dataclasses import replace

import pytest
import railsim as rs

H100 = rs.rail_only("dgx-h100", gpus=64)
MODEL = rs.model("deepseek-v3")
COPIES = 4096 * MODEL.top_k * MODEL.hidden


def on_nics(result):
    return result.links.filter(kind="nic")["bytes"].max()


def test_folded_experts_hold_what_megatron_does():
    plan = rs.Plan(tp=2, dp=8, ep=8, etp=2, global_batch=8)
    held = dict(rs.train_step(H100, "mixtral-8x7b", plan).memory_breakdown.rows())
    assert held["weights"] / 2**30 == pytest.approx(6.75, abs=0.01)


def test_a_dispatch_is_in_fp8_with_its_scales_and_a_combine_in_bf16():
    dispatch, wide, combine = (
        rs.expert_exchange(H100, MODEL, op, tokens=4096, precision=precision)
        for op, precision in [("dispatch", "fp8"), ("dispatch", "bf16"), ("combine", "fp8")]
    )
    assert dispatch.size == COPIES * (1 + 4 / 128)
    assert wide.size == combine.size == 2 * COPIES
    assert dispatch.time < combine.time


def test_a_token_crosses_to_each_server_once_unless_it_is_decoding():
    ungrouped = rs.model("deepseek-v3", expert_groups=0, groups_per_token=0)
    free, limited, decoding = (
        on_nics(rs.expert_exchange(H100.ideal(), ungrouped, "combine", tokens=4096, **options))
        for options in ({}, {"domains_per_token": 4}, {"mode": "latency"})
    )
    # Eight experts of 256 miss a server's 32 with this chance.
    missed = 1.0
    for drawn in range(8):
        missed *= (224 - drawn) / (256 - drawn)
    a_copy = 2 * 4096 * MODEL.hidden
    assert decoding == pytest.approx(a_copy * 8 * 7 / 8)
    assert free == pytest.approx(a_copy * 7 * (1 - missed), rel=0.02)
    assert limited <= a_copy * 4 * 7 / 8 < free


def test_training_exchanges_need_no_spine_and_skew_slows_them():
    only, full, skewed = (
        rs.expert_exchange(build("dgx-h100", gpus=64), MODEL, tokens=4096, skew=skew)
        for build, skew in [(rs.rail_only, 0), (rs.rail_optimized, 0), (rs.rail_only, 1)]
    )
    assert only.time == pytest.approx(full.time)
    assert skewed.time > 1.1 * only.time


def test_deepep_shortens_a_step_whose_experts_span_two_servers():
    plan, model = rs.Plan(dp=64, ep=16, global_batch=256), replace(MODEL, layers=6)
    plain, deepep = (
        rs.train_step(H100, model, replace(plan, dispatch=way)).time_breakdown.filter(part="ep")
        for way in ("all_to_all", "deepep")
    )
    assert deepep["time"].item() < 0.6 * plain["time"].item()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "llama3-8b"}, "0 experts"),
        ({"model": "mixtral-8x7b"}, "8 experts for 64 ranks"),
        ({"op": "scatter"}, "dispatch"),
        ({"mode": "fast"}, "throughput"),
        ({"tokens": 0}, "tokens=0"),
        ({"skew": float("nan")}, "skew"),
    ],
)
def test_bad_questions_are_refused(options, message):
    with pytest.raises(rs.InputError, match=message):
        rs.expert_exchange(H100, **{"model": MODEL, "tokens": 128} | options)


def test_decoding_without_a_spine_says_that_it_needs_forwarding():
    def says_so(build, gpus, mode="latency", relay="domain"):
        cluster = build("dgx-h100", gpus=gpus, relay=relay)
        result = rs.expert_exchange(cluster, "deepseek-v3", tokens=16, mode=mode)
        return any("forward between rails" in note for note in result.notes)

    assert says_so(rs.rail_only, 16)
    assert not (says_so(rs.rail_only, 8) or says_so(rs.rail_optimized, 16))
    assert not says_so(rs.rail_only, 16, "throughput", relay=None)
    with pytest.raises(rs.InputError, match="mode='throughput'"):
        says_so(rs.rail_only, 16, relay=None)
