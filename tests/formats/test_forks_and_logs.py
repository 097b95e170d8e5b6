"""Megatron's forks with their own defaults, and what a log states beside its arguments."""

import pytest
import railsim as rs
from answers import railsim
from hypothesis import given
from hypothesis import strategies as st
from megatron_runs import COMMAND, iteration, log

FORK = "deepspeed --num_gpus 8 pretrain_gpt.py --deepspeed --num-layers 8 --hidden-size 1024 "
FORK += "--num-attention-heads 16 --seq-length 4096 --vocab-size 1024 --micro-batch-size 1"
GIB = 2**30


@pytest.fixture
def files(shared):
    return shared / "data" / "user_files"


def test_deepspeeds_experts_have_that_forks_defaults(files):
    job = rs.read_job(files / "fork_moe_a.sh")
    assert job.model.parameters == pytest.approx(52.5e9, rel=0.005)
    assert (job.model.moe_layers, job.model.top_k, job.plan.ep) == (12, 1, 64)


def test_deepspeed_splits_the_sequence(files):
    plan = rs.read_job(files / "fork_sequence_a.sh").plan
    assert (plan.cp, plan.dp, plan.attention) == (4, 2, "flash") and "cp" not in plan.overlap


def test_rocms_deepseek_has_latent_attention_shared_experts_and_a_dense_layer(files):
    model = rs.read_job(files / "fork_latent.sh").model
    assert (model.kv_rank, model.shared_ffn, model.head_dim) == (512, 2816, 192)
    assert model.dense_layers == 1


def test_a_number_of_layers_is_a_period_except_in_alibabas_deepseek():
    flags = f"{COMMAND} --multi-latent-attention --num-experts 8 --moe-layer-freq 2"
    assert rs.read_job(flags).model.moe_layers == 16
    assert rs.read_job(f"{flags} --patch-tokenizer-type DeepSeekV2Tokenizer").model.moe_layers == 30


def test_blooms_optimizer_is_sharded(files):
    job = rs.read_job(files / "fork_bf16_optimizer_a.sh")
    step = rs.train_step(rs.fat_tree("dgx-a100", gpus=384), job.model, job.plan, method="analytic")
    assert step.fits and step.memory == pytest.approx(36 * GIB, rel=0.05)


def test_t5_is_refused_by_its_kind(files):
    with pytest.raises(rs.InputError, match="encoder-decoder"):
        rs.read_job(files / "encoder_decoder_a.sh")


def test_slurms_variables_come_from_the_scripts_directives(files):
    plan = rs.read_job(files / "slurm_variable_a.sh").plan
    assert (plan.tp, plan.dp) == (4, 16)


def test_a_script_takes_its_arguments_in_python_and_on_the_command_line(files):
    path = files / "script_arguments_a.sh"
    with pytest.raises(rs.InputError, match=r"args="):
        rs.read_job(path)
    job = rs.read_job(path, args=["small", "2"])
    assert (job.model.layers, job.plan.tp) == (12, 2)
    assert "tp 2 " in railsim("plan", "--job", path, "--arg", "small", "--arg", 2).stdout


def test_the_command_line_supplies_variables(tmp_path):
    (path := tmp_path / "run.sh").write_text(f"{COMMAND} --num-layers 4 --seq-length $LENGTH")
    assert "a step" in railsim("plan", "--job", path, "--env", "LENGTH=1024").stdout
    with pytest.raises(rs.InputError, match="Write NNODES=16"):
        railsim("plan", "--job", path, "--env", "1024")


def test_a_line_that_srun_split_is_joined(files):
    assert rs.read_job(files / "split_line_a.log").model.heads == 32


def test_the_names_of_2021_are_read(files):
    job = rs.read_job(files / "old_names_a.log")
    plan = job.plan
    assert (plan.tp, plan.pp, plan.microbatch, plan.global_batch) == (4, 16, 4, 1024)
    assert job.step_time == pytest.approx(145.207)


def test_a_setting_that_turns_rdma_off_is_quoted_and_the_run_is_not_calibrated_on(files):
    printed = " ".join(railsim("plan", "--job", files / "tcp_in_log_a.log").stdout.split())
    assert "over TCP" in printed and 'line 2: "host1: launcher sets NCCL_IB_DISABLE=1"' in printed
    assert "those of a healthy run" in printed


def test_the_logs_peak_memory_stands_beside_ours(files):
    path = files / "logit_memory_a.log"
    assert rs.read_job(path).peak_memory == pytest.approx(68_449.36 * 2**20)
    assert "66.8 GiB measured, and 6" in " ".join(railsim("plan", "--job", path).stdout.split())


@pytest.mark.parametrize(
    ("flags", "model", "plan"),
    [
        ("--num-experts 1", {"experts": 0}, {"attention": "unfused", "zero": 1}),
        ("--num-experts 8 8 8 8 --topk 2", {"moe_layers": 4, "top_k": 2}, {"drops_tokens": True}),
        ("--num-experts 8 --expert-interval 3", {"moe_layers": 2}, {"etp": 1}),
        ("--num-experts 8 --mlp-type residual", {"shared_ffn": 4096}, {}),
        ("--num-experts 8 --disable-moe-token-dropping", {}, {"drops_tokens": False}),
        ("--num-experts-switch 4", {"moe_layers": 8, "top_k": 1}, {"ep": 1}),
        ("--num-key-value-heads 4 --use-flash-attn-v2", {"kv_heads": 4}, {"attention": "flash"}),
        ("--fp16 --zero-stage 0", {}, {"zero": 0}),
        ("--bf16 --zero-stage 0", {}, {"zero": 1, "gradients": "fp32"}),
        ("--bf16 --zero-stage 2", {}, {"zero": 2, "gradients": "bf16"}),
    ],
)
def test_a_flag_of_megatron_deepspeed_sets_its_fields(flags, model, plan):
    job = rs.read_job(f"{FORK} {flags}")
    assert {name: getattr(job.model, name) for name in model} == model
    assert {name: getattr(job.plan, name) for name in plan} == plan


def test_deepspeeds_own_file_gives_the_stage():
    config = 'STAGE=3\ncat > ds.json <<END\n{"zero_optimization": {"stage": $STAGE}}\nEND\n'
    assert rs.read_job(f"{config}{FORK} --deepspeed_config ds.json").plan.zero == 3
    printed = log(deepspeed=True, zero_stage=1.0) + "[INFO]   zero_optimization_stage ...... 2\n"
    assert rs.read_job(printed).plan.zero == 2


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (COMMAND.replace("gpt", "bert"), "encoder-only"),
        (log(tokenizer_type="BertWordPieceLowerCase"), "encoder-only"),
        (log(decoder_seq_length=128), "encoder-decoder"),
        (COMMAND.replace("gpt", "vlm"), "vision encoder"),
        (f"{COMMAND} --retro-add-retriever", "retrieval"),
        (f"{FORK} --num-experts 8 8 16 16", "pyramid"),
    ],
    ids=range(6),
)
def test_a_model_that_cannot_be_described_is_refused_by_its_kind(text, kind):
    with pytest.raises(rs.InputError, match=kind):
        rs.read_job(text)


def counted(scale):
    """Llama 3 8B on one of two tensor ranks: 16 layers and half a vocabulary on each stage."""
    layer = 4096 * (4096 + 2 * 1024 + 4096 + 3 * 14336) // 2
    count = int(scale * (16 * layer + 128_256 * 4096 // 2))
    line = " > number of parameters on (tensor, pipeline) model parallel rank (0, {}): {}\n"
    return log() + line.format(0, count) + line.format(1, count)


def test_the_logs_count_of_parameters_checks_the_model():
    assert rs.read_job(counted(1)).notes == ()
    assert "The log counts" in rs.read_job(counted(1.05)).notes[0]
    with pytest.raises(rs.InputError, match=r"log counts 8,0[\d,]+ parameters.*has 4,015"):
        rs.read_job(counted(2))


@given(st.sampled_from(["0: ", " 0: [default0]:"]), st.booleans(), st.data())
def test_a_listing_reads_the_same_wherever_srun_splits_a_line(prefix, is_interrupted, data):
    lines = log(prefix=prefix).split("\n")
    label = prefix.partition(":")[0] + ": "
    at = data.draw(st.integers(1, len(lines) - 8))
    cut = data.draw(st.integers(len(label) + 1, len(lines[at]) - 1))
    between = ["7: loading 12"] * is_interrupted
    lines[at : at + 1] = [lines[at][:cut], *between, label + lines[at][cut:]]
    job, whole = rs.read_job("\n".join(lines)), rs.read_job(log())
    assert (job.model, job.plan, job.notes) == (whole.model, whole.plan, whole.notes)


def test_a_value_that_is_lost_is_an_error_and_one_that_is_run_on_from_is_read():
    with pytest.raises(rs.InputError, match="line 13 has no value for ffn_hidden_size"):
        rs.read_job("\n" + log(ffn_hidden_size=""))
    job = rs.read_job(log(ffn_hidden_size="14336loading", fp16="Falsetorch version"))
    assert (job.model.ffn, job.plan.gradients) == (14336, "fp32")


def test_a_time_that_is_cut_in_two_is_left_out():
    cut = f"{iteration(2500).partition('2500')[0]}25\n00.0 |\n"
    assert rs.read_job(log([9000, 2500]) + cut * 2).step_time == 2.5


def test_only_the_settings_of_the_run_that_is_read_are_causes():
    tcp, rdma = "export NCCL_IB_DISABLE=1\n", "h:1:2 [0] NCCL INFO Using network IB\n"
    assert rs.read_job(tcp + log() + log()).causes == ()
    assert rs.read_job(log() + tcp + log([])).causes == ()
    assert rs.read_job(tcp + log() + rdma).causes == ()
    line = log().count("\n") + 1
    assert f'line {line}: "export NCCL_IB' in rs.read_job(log() + tcp + log()).causes[0]


def test_a_scripts_settings_are_causes_only_if_they_reach_the_launch():
    assert "NVLink" in rs.read_job(f"export NCCL_P2P_DISABLE=1\n{COMMAND}").causes[0]
    assert "each kernel" in rs.read_job(f"CUDA_LAUNCH_BLOCKING=1 {COMMAND}").causes[0]
    assert rs.read_job(f"# export NCCL_IB_DISABLE=1\nNCCL_NET=Socket\n{COMMAND}").causes == ()
