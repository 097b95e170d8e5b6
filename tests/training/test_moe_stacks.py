"""MoE training as it is run: dispatchers, CUDA graphs, overlap, and what Megatron refuses."""

from dataclasses import replace

import polars as pl
import pytest
import railsim as rs

H100 = rs.rail_optimized("dgx-h100", gpus=64)
RACK = rs.rail_optimized(rs.domain("gb200-nvl72", size=64), gpus=64)
QWEN = "qwen3-30b-a3b"
PLAN = rs.Plan(pp=2, dp=32, ep=16, interleave=2, global_batch=512, zero=1)


def step(cluster=H100, model=QWEN, **fields):
    return rs.train_step(cluster, model, replace(PLAN, **fields))


def refused(found):
    return [note for note in found.notes if "would refuse" in note]


def test_graphs_and_hybridep_help_most_where_a_microbatch_is_small():
    def gain(microbatch):
        tuned = step(microbatch=microbatch, cuda_graphs="partial", dispatch="hybridep")
        return step(microbatch=microbatch, dispatch="deepep").time / tuned.time

    assert gain(1) > 1.3 and 1 < gain(8) < 1.15


def test_dropping_tokens_spares_the_host_and_nothing_else():
    assert step(drops_tokens=True, ep=8).time < 0.9 * step(ep=8).time
    assert step(drops_tokens=True, cuda_graphs="full").time == step(cuda_graphs="full").time


def test_megatron_dispatches_in_bf16_under_fp8():
    def sent(**fields):
        return step(**fields).traffic.filter(kind="ep")["bytes"].sum()

    assert sent(precision="fp8") == sent()
    assert sent(precision="fp8", fp8_dispatch=True) == pytest.approx(0.76 * sent(), rel=0.01)


def test_overlapped_tokens_still_cost_the_multiprocessors_that_they_hold():
    fields = {"cuda_graphs": "full", "pp": 1, "interleave": 1, "microbatch": 2, "ep": 8}
    alone, beside = (
        dict(step(global_batch=4096, overlap=kinds, **fields).time_breakdown["part", "time"].rows())
        for kinds in ((), ("ep",))
    )
    assert beside["compute"] == pytest.approx(alone["compute"])
    # NCCL holds 32 of an H100's 132, and the first and the last pass have no other beside them.
    assert 32 / 132 < beside["ep"] / alone["ep"] < 0.4


def test_overlap_saves_about_what_was_measured_on_64_h100s(shared):
    job = rs.read_job(shared / "data" / "user_files" / "expert_overlap_a.sh")
    without, beside = (
        rs.train_step(H100, job.model, replace(job.plan, overlap=kinds)).time
        for kinds in (job.plan.overlap, (*job.plan.overlap, "ep"))
    )
    assert (without, beside) == pytest.approx((3.044, 2.839), rel=0.05)


def test_the_peak_memory_of_a_large_vocabulary_is_as_measured_fused_and_unfused(shared):
    job = rs.read_job(shared / "data" / "user_files" / "logit_memory_a.log")
    unfused, fused = (
        rs.train_step(H100, job.model, plan).memory / 2**20
        for plan in (job.plan, replace(job.plan, fused_loss=True))
    )
    assert (unfused, fused) == pytest.approx((68_449, 56_416), rel=0.05)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"overlap": ("ep",), "recompute": "full"}, "overlapping ep rules out"),
        ({"overlap": ("ep",), "recompute": "mlp"}, "overlapping ep rules out"),
        ({"overlap": ("ep",), "interleave": 1}, "needs interleave > 1"),
        ({"overlap": ("ep",), "software": "torchtitan"}, "does not overlap ep under 1f1b"),
        ({"cuda_graphs": "partial", "recompute": "full"}, "partial CUDA graphs rule out"),
        ({"cuda_graphs": "full"}, "full CUDA graphs need"),
        ({"cuda_graphs": "partial", "software": "fsdp"}, "no partial CUDA graphs"),
        ({"fused_experts": True}, "need FP8"),
        ({"dispatch": "hybridep", "ep": 1}, "several GPUs"),
        ({"dispatch": "deepep", "drops_tokens": True}, "cannot pad"),
    ],
)
def test_a_plan_that_its_software_would_refuse_says_why_and_has_no_flags(fields, reason):
    [note] = refused(step(RACK, **fields))
    assert reason in note
    with pytest.raises(rs.InputError):
        rs.megatron_flags(QWEN, replace(PLAN, **fields))


def test_fused_experts_say_that_they_need_blackwell():
    def notes(cluster):
        return " ".join(step(cluster, fused_experts=True, precision="fp8").notes)

    assert "need Blackwell" in notes(H100) and "need Blackwell" not in notes(RACK)


def test_no_published_moe_run_is_said_to_be_refused():
    runs = rs.published("training_steps").filter(kind="moe", software="megatron")
    for row in runs.filter(pl.col("model") != "deepseek-v3").iter_rows(named=True):
        model = rs.model(row["model"], layers=row["layers"] or rs.model(row["model"]).layers)
        assert "--expert-model-parallel-size" in rs.megatron_flags(model, rs.Plan.from_row(row))


def test_the_search_picks_a_plan_like_the_published_recipes_for_qwen3_235b():
    cluster = rs.rail_optimized("dgx-h100", gpus=512)
    best = rs.best_plans(cluster, "qwen3-235b-a22b", global_batch=4096, top=1).row(0, named=True)
    assert 8 <= best["ep"] <= 64 and best["pp"] > 1 and best["zero"] == 1
    assert best["recompute"] in ("none", "selective") and "ep" in best["overlap"]
    assert best["dispatch"] != "all_to_all"


@pytest.mark.parametrize(
    "fixed", [{}, {"overlap": "ep dp"}, {"cuda_graphs": "partial"}, {"recompute": "full"}]
)
def test_the_search_proposes_nothing_that_would_be_refused(fixed):
    best = rs.best_plans(
        RACK,
        "qwen3-235b-a22b",
        global_batch=256,
        top=60,
        method="analytic",
        precision="fp8",
        **fixed,
    )
    assert best.height > 20 and not best["notes"].str.contains("would refuse").any()


def test_the_search_uses_only_kernels_that_the_gpus_have():
    def chosen(domain):
        cluster = rs.rail_only(rs.domain(domain, size=8), gpus=32)
        best = rs.best_plans(cluster, QWEN, global_batch=32, precision="fp8", method="analytic")
        return best["fused_experts"].any(), {*best["cuda_graphs"], *best["dispatch"]}

    assert chosen("mi300x") == (False, {"none", "all_to_all"})
    assert not chosen("dgx-h100")[0] and "full" not in chosen("dgx-h100")[1]
    assert chosen("gb200-nvl72")[0]


def test_choices_that_rule_each_other_out_are_named():
    with pytest.raises(rs.InputError, match=r"refuse every plan.*overlapping ep rules out"):
        rs.best_plans(H100, QWEN, global_batch=64, ep=8, overlap="ep", recompute="full")


def test_the_flags_lay_deepseek_v3_out_with_room_for_its_head():
    plan = rs.Plan(pp=8, dp=32, ep=32, interleave=4, global_batch=2048, zero=1)
    flags = rs.megatron_flags("deepseek-v3", plan)
    assert '--pipeline-model-parallel-layout "Et*2|(t*2|)*22t|(t*2|)*7mL"' in flags


@pytest.mark.parametrize(
    ("placement", "words"),
    [("tp2 dp4", ""), ("tp2 pp4", "--use-tp-pp-dp-mapping"), ("dp4 pp2", "# No flag gives")],
)
def test_the_flags_say_how_to_get_the_placement(placement, words):
    plan = rs.Plan(tp=2, pp=4, dp=8, global_batch=64)
    placed = rs.megatron_flags("llama3-8b", replace(plan, placement=placement))
    assert words in placed and (placed == rs.megatron_flags("llama3-8b", plan)) == (not words)


def test_the_search_overlaps_tp_only_inside_a_domain():
    pairs = rs.rail_optimized(rs.domain("dgx-h100", size=2), gpus=64)
    inside, across = (
        rs.best_plans(pairs, "llama3-70b", global_batch=64, top=1, tp=tp).row(0, named=True)
        for tp in (2, 8)
    )
    assert "tp" in inside["overlap"] and "tp" not in across["overlap"]
    forced = rs.Plan.from_row(across | {"overlap": ["tp"]})
    assert "only inside a domain" in " ".join(rs.train_step(pairs, "llama3-70b", forced).notes)
