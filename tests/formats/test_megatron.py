from dataclasses import replace

import pytest
import railsim as rs
from megatron_runs import COMMAND, iteration, log

PLAN = rs.Plan(tp=2, pp=2, dp=4, global_batch=32, zero=1, recompute="none", overlap=())
PLAN = replace(PLAN, gradients="fp32", attention="flash", fused_loss=False)
DROPS = "--moe-expert-capacity-factor 1.0 --moe-pad-expert-input-to-capacity"
MOE = "--num-experts 8 --expert-model-parallel-size 4"


@pytest.mark.parametrize("text", [COMMAND, log()], ids=["command", "log"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_command_and_its_log_give_the_model_and_the_plan(tmp_path, text, encoding):
    (tmp_path / "run").write_text(text, encoding=encoding, newline="\r\n")
    job = rs.read_job(tmp_path / "run")
    assert (replace(job.model, name="llama3-8b"), job.plan) == (rs.model("llama3-8b"), PLAN)
    assert job.ignored == job.notes == () and (job.step_time is None) == (text == COMMAND)


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ("--context-parallel-size=2", {"cp": 2, "dp": 2, "overlap": ("cp",)}),
        ("--num-layers-per-virtual-pipeline-stage 4", {"interleave": 4, "overlap": ("pp",)}),
        (
            "--num-virtual-stages-per-pipeline-rank 2 --no-overlap-p2p-communication",
            {"interleave": 2},
        ),
        ("--decoder-last-pipeline-num-layers 14", {"layers_per_stage": (18, 14)}),
        (
            "--pipeline-model-parallel-layout Et*7|(t*9|)*2,t*7L",
            {"interleave": 2, "overlap": ("pp",)},
        ),
        ("--pipeline-model-parallel-layout 'Et*20|t*12L'", {"layers_per_stage": (20, 12)}),
        ("--recompute-activations", {"recompute": "selective"}),
        ("--recompute-granularity selective --recompute-modules mlp moe", {"recompute": "mlp"}),
        ("--recompute-granularity full --recompute-method uniform", {"recompute": "full"}),
        ("--overlap-grad-reduce --tp-comm-overlap", {"overlap": ("tp", "dp")}),
        ("--use-megatron-fsdp", {"zero": 3, "overlap": ("dp",)}),
        ("--num-distributed-optimizer-instances 2", {"dp_shard": 2}),
        ("--fp8-format hybrid --grad-reduce-in-bf16", {"precision": "fp8", "gradients": "bf16"}),
        ("--attention-backend unfused", {"attention": "unfused"}),
        ("--use-tp-pp-dp-mapping", {"placement": "tp cp pp dp"}),
        (MOE, {"ep": 4, "etp": 2}),
        (
            f"{MOE} --expert-tensor-parallel-size 1 --moe-token-dispatcher-type flex",
            {"ep": 4, "etp": 1, "dispatch": "deepep"},
        ),
        (
            f"{MOE} --moe-token-dispatcher-type flex --moe-flex-dispatcher-backend hybridep",
            {"ep": 4, "etp": 2, "dispatch": "hybridep"},
        ),
        (f"{MOE} {DROPS}", {"ep": 4, "etp": 2, "drops_tokens": True}),
        (f"{MOE} --moe-expert-capacity-factor 1.0", {"ep": 4, "etp": 2}),
        (f"{MOE} --use-transformer-engine-op-fuser", {"ep": 4, "etp": 2}),
        (
            f"{MOE} --expert-tensor-parallel-size 1 --fp8-format e4m3 "
            "--use-transformer-engine-op-fuser",
            {"ep": 4, "etp": 1, "precision": "fp8", "fused_experts": True},
        ),
        (
            f"{MOE} --recompute-granularity selective --recompute-modules mlp",
            {"ep": 4, "etp": 2, "recompute": "selective"},
        ),
        ("--cross-entropy-loss-fusion", {"fused_loss": True}),
        ("--cuda-graph-scope attn", {}),
        ("--external-cuda-graph --cuda-graph-scope attn", {"cuda_graphs": "partial"}),
        ("--cuda-graph-impl local --cuda-graph-modules attn mlp", {"cuda_graphs": "partial"}),
        ("--enable-cuda-graph --cuda-graph-scope full_iteration", {"cuda_graphs": "full"}),
        ("--cuda-graph-impl full_iteration", {"cuda_graphs": "full"}),
    ],
)
def test_a_flag_sets_its_field_of_the_plan(flags, fields):
    assert rs.read_job(f"{COMMAND} {flags}").plan == replace(PLAN, **fields)


def test_the_vocabulary_may_take_a_layers_place_at_each_end():
    ends = "--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split"
    more = "--num-layers 126 --pipeline-model-parallel-size 8"
    more += " --num-layers-per-virtual-pipeline-stage 2"
    plan = rs.read_job(f"{COMMAND} {ends} {more}").plan
    assert (plan.interleave, plan.layers_per_stage) == (8, None)


def test_deepseek_v3s_flags_give_the_catalogues_model():
    job = rs.read_job(
        f"""{COMMAND} --num-layers 61 --hidden-size 7168 --ffn-hidden-size 18432 --seq-length 4096
        --num-attention-heads 128 --vocab-size 129280 --multi-latent-attention --q-lora-rank 1536
        --kv-lora-rank 512 --num-experts 256 --moe-layer-freq ([0]*3+[1]*58) --moe-router-topk 8
        --moe-ffn-hidden-size 2048 --moe-shared-expert-intermediate-size 2048
        --moe-router-num-groups 8 --moe-router-group-topk 4 --decoder-last-pipeline-num-layers 29
        --mtp-num-layers 1"""
    )
    assert job.model == replace(rs.model("deepseek-v3"), name="job")


def test_a_log_names_the_scope_of_its_graphs_as_an_enum():
    scope = "[<CudaGraphScope.full_iteration: 1>]"
    job = rs.read_job(log(cuda_graph_impl="local", cuda_graph_scope=scope))
    assert (job.plan.cuda_graphs, job.ignored) == ("full", ())


def test_what_is_left_out_takes_megatrons_default():
    shape = "--num-layers 24 --hidden-size 1024 --num-attention-heads 16 --seq-length 1024"
    job = rs.read_job(f"{shape} --micro-batch-size 4 --fp16", gpus=8)
    assert job.model == rs.Model(
        name="job", layers=24, hidden=1024, heads=16, seq_len=1024, vocab=50_304
    )
    assert (job.plan.dp, job.plan.global_batch, job.plan.gradients) == (8, 32, "bf16")
    assert "Add --vocab-size" in job.notes[0]
    gated = rs.read_job(f"{shape} --micro-batch-size 4 --swiglu")
    assert gated.model.ffn == 2688 and "does not say how many GPUs" in " ".join(gated.notes)


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ("--window-size 127,0 --window-attn-skip-freq 2", {"window": 128, "full_every": 2}),
        (f"{MOE} --moe-layer-freq ([0,1]*16)", {"moe_every": 2, "dense_layers": 0, "top_k": 2}),
        (f"{MOE} --moe-layer-freq 4", {"moe_layers": 8}),
        ("--mtp-num-layers 1", {"mtp_layers": 1}),
        ("--hybrid-override-pattern M-M*-M-M*-", {"layers": 4, "full_every": 2}),
        (
            "--experimental-attention-variant gated_delta_net --linear-attention-freq 4",
            {"window": 128, "full_every": 4},
        ),
    ],
)
def test_a_flag_sets_its_field_of_the_model(flags, fields):
    model = rs.read_job(f"{COMMAND} {flags}").model
    assert {name: getattr(model, name) for name in fields} == fields


def test_flags_that_affect_speed_are_listed_and_unknown_ones_are_noted():
    typed = rs.read_job(f"{COMMAND} --manual-gc --no-gradient-accumulation-fusion --sped")
    printed = rs.read_job(log(manual_gc=True, gradient_accumulation_fusion=False))
    assert typed.ignored == ("--manual-gc", "--no-gradient-accumulation-fusion")
    assert printed.ignored == typed.ignored
    assert "--sped" in typed.notes[0] and "--manual-gc" in typed.notes[1]


@pytest.mark.parametrize("prefix", ["", " 0: ", "[default0]:", "\x1b[32m12:00:01 node-3\x1b[0m "])
def test_the_step_is_the_median_after_the_first_whatever_precedes_the_lines(prefix):
    job = rs.read_job(log(prefix=prefix))
    assert (job.step_time, job.plan) == (2.5, PLAN)


def test_a_growing_batch_and_a_restart_give_the_last_that_was_timed():
    ramp = log([900, 800], global_batch_size=128) + f"{iteration(5000, 64)}\n" * 3
    job = rs.read_job(log() + ramp + log([]))
    assert (job.step_time, job.plan.global_batch) == (5.0, 64)
    assert "3 runs, and number 2" in " ".join(job.notes)


def test_a_command_may_be_followed_by_its_iterations():
    assert rs.read_job(f"+ {COMMAND}\nit's on\n{iteration(9000)}\n{iteration(2000)}").step_time == 2


def test_a_time_does_not_carry_over_to_other_gpus():
    job = rs.read_job(log(), gpus=64)
    assert (job.plan.dp, job.step_time) == (16, None) and "16 GPUs" in job.notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hello\nworld", "neither --num-layers nor the arguments"),
        (iteration(5) + "\n", "start of rank 0's output"),
        ("\n" + log()[:1500], "from line 2 on are truncated"),
        ("--num-layers 2 --seq-length 8", "--hidden-size is missing"),
        (f"{COMMAND} --num-layers $DEPTH", "--num-layers needs DEPTH, which is not set on line 1"),
        (f"{COMMAND} --num-layers $(nproc)", r"unknown since line 1 runs \$\(nproc\)"),
        (f"{COMMAND} --num-layers 3.5", "--num-layers='3.5' is not a whole number"),
        (f"{COMMAND} --num-layers 999999999", "too large"),
        (f"{COMMAND} --tensor-model-parallel-size 16", "16 GPUs do not divide.*multiple of 32"),
        (f"{COMMAND} --global-batch-size 30", "does not divide global_batch=30"),
        (f"{COMMAND} {MOE} --moe-layer-freq [1]*9**9**9", "neither a period nor a list"),
        (f"{COMMAND} --pipeline-model-parallel-layout t*999999999", "is not a valid layout"),
        ("A=xx\n" + "A=$A$A\n" * 40 + COMMAND, "limit of 16 MiB"),
        (f"f() {{ f; }}\nf\n{COMMAND}", "nest without end"),
        ("#" * 2**20 + "\n" + COMMAND, "limit of 1 MiB"),
    ],
    ids=range(15),
)
def test_bad_input_is_refused_with_its_cause(text, message):
    with pytest.raises(rs.InputError, match=message):
        rs.read_job(text)
