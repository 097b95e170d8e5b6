"""What a script launches, on how many GPUs, and what a user is told when it does not say."""

from contextlib import suppress

import pytest
import railsim as rs
from hypothesis import given
from hypothesis import strategies as st
from megatron_runs import COMMAND, FLAGS, log

SMALL = "train.py --num-layers 2 --hidden-size 64 --num-attention-heads 8 --seq-length 8 --bf16"
SMALL += " --vocab-size 128 --micro-batch-size 1"
LAUNCH = f"torchrun --nproc_per_node 8 {SMALL} --tensor-model-parallel-size $TP"
SCRIPTS = {
    "lines": "torchrun --nnodes=2 --nproc-per-node=8 a.py \\ \n" + FLAGS.replace(" --", " \\\n --"),
    "no backslashes": COMMAND.replace(" --", "\n  --"),
    "arrays": f"""N=${{NODES:-2}}; PER=8  # --nnodes 99
        LAUNCH=(--nproc_per_node $PER --nnodes "$N")
        ARGS=(
            {FLAGS}
            # --fp8-format hybrid
            --tensor-model-parallel-size 1
        )
        ARGS+=("--tensor-model-parallel-size $((PER / $N / 2))")
        torchrun ${{LAUNCH[@]}} pretrain_gpt.py "${{ARGS[@]}}" 2>&1 | tee log""",
    "branches": f"""SIZE=${{1:-8b}}
        case $SIZE in 70b) L=80;; 7b|8b) L=32;; *) L=1;; esac
        if [ "$SIZE" = 70b -a -z "$X" ]; then MORE=--fp8-format; elif (( L > 8 )); then TP=2; fi
        [[ -n $FP8 ]] && MORE="--fp8-format hybrid" || MORE=""
        if [ ! -f pretrain_gpt.py ]; then L=2; exit 1; fi
        {COMMAND} --num-layers $L --tensor-model-parallel-size $TP $MORE""",
    "slurm": f"""#!/bin/bash\n#SBATCH --nodes=2\n#SBATCH --gres=gpu:h100:8 --ntasks-per-node=8
        export OPTIONS="{FLAGS}"
        export CMD=" \\\n `pwd`/pretrain_gpt.py \\\n $OPTIONS \\\n "
        echo $CMD
        srun -l bash -c 'python -u $CMD'""",
    "function": f"train() {{\n mpirun -np $1 python a.py {FLAGS} `# why` \n}}\ntrain 16",
    "heredoc": f'A="{FLAGS}"\nsbatch <<END\nsrun -N2 --ntasks-per-node 8 python a.py $A\nEND\n',
    "variables alone": f'WORLD_SIZE=16\nGPT_ARGS="{FLAGS}"',
    "a launcher's variables": f'LAUNCH="--nnodes 2 --nproc_per_node 8"\nGPT_ARGS="{FLAGS}"',
    "under a title": f"Here's Friday's run (it's slow:\n\n$ {COMMAND}\n",
}


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_a_script_gives_the_command_that_it_would_launch(script):
    job, plain = rs.read_job(script), rs.read_job(COMMAND)
    assert (job.model, job.plan) == (plain.model, plain.plan)


def test_a_line_that_is_not_understood_is_named():
    assert "Line 2 is not understood" in rs.read_job(f"{COMMAND}\nfi ) --fp8-format e4m3").notes[0]


def test_nothing_that_is_read_is_run(tmp_path):
    made = tmp_path / "made"
    rs.read_job(f"touch {made}\nX=$(touch {made})\neval 'touch {made}'\n{COMMAND} `touch {made}`")
    with pytest.raises(rs.InputError, match="neither a period nor a list"):
        rs.read_job(log(num_experts=8, moe_layer_freq=f"[open('{made}', 'w')]"))
    assert not made.exists()


@pytest.mark.parametrize(
    ("lines", "tp"),
    [
        ("let TP=TP*2", 4),
        ("((TP*=2))", 4),
        ("unset TP; TP=${TP:-8}", 8),
        ("f() { local TP=8; }; f", 2),
        ("f() { return; TP=8; }; f", 2),
        ("(TP=8); TP=8 true; echo 8 | read TP", 2),
        ("cat > notes <<END\nTP=8\nEND", 2),
        ("while [ $# -gt 0 ]; do TP=$1; shift; done", 2),
        ("TP=$((TP > 1 ? 8 : 1))", 8),
        ("[ -d run ] || exit 1", 2),
        ("source venv/bin/activate", 2),
        ("A=1 B=2\nif false; then A=1 B=2\nelif true; then TP=4; fi", 4),
        ("NAME=run-$1-x$2-y\nDATA=<your path>", 2),
    ],
)
def test_a_construct_that_is_followed_gives_the_value_of_bash(lines, tp):
    assert rs.read_job(f"TP=2\n{lines}\n{LAUNCH}").plan.tp == tp


@pytest.mark.parametrize(
    "line",
    [
        "[ -f x ] && TP=8",
        "while [ $TP -lt 8 ]; do TP=$((TP * 2)); done",
        "for TP in 4 8; do :; done",
        "TP=$(nvidia-smi -L | wc -l)",
        "read TP < size",
        "source sizes.sh",
        "((TP++))",
        "TP=${TP/2/8}",
    ],
)
def test_any_other_construct_is_an_error_that_names_its_line_and_env_supplies_the_value(line):
    script = f"TP=2\n\n{line}\n{LAUNCH}"
    with pytest.raises(rs.InputError, match=r"needs TP, .* line 3 .* env=\{'TP'"):
        rs.read_job(script)
    job = rs.read_job(script, env={"TP": 8})
    assert job.plan.tp == 8 and "TP is unknown since line 3" in " ".join(job.notes)


def test_an_unknown_that_the_job_does_not_need_is_no_error():
    script = f"""source setup.sh
        TP=2 MORE="--save $(pwd)/$(date +%s)"
        if [ -d saved ]; then MORE="$MORE --load $(cat last) --no-load-rng"; fi
        {LAUNCH} $MORE --wandb-exp-name $(hostname -s) --data-path $(python blend.py)"""
    assert rs.read_job(script).plan == rs.read_job(LAUNCH, env={"TP": 2}).plan


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (f"{LAUNCH} $(cat flags)", "may have more flags.*line 2"),
        (f"source more.sh\nTP=2\n{LAUNCH} $MORE", "needs MORE, .* line 2 reads more.sh"),
        (f"source more.sh\nTP=2\nchoose_sizes\n{LAUNCH}", "line 4 runs choose_sizes"),
        (f"[ -f x ] && MORE=--swiglu\n{LAUNCH} $MORE", "--swiglu needs MORE"),
        (f"{LAUNCH}\nTP=4\n{LAUNCH}", "lines 2 and 4 differ in --tensor-model"),
        (f"{LAUNCH} \\ \n  --swiglu\nwait", "--swiglu on line 3 is not part of the launch"),
        (f'[ -z "$1" ] && exit 1\n{LAUNCH}', "exits on line 2"),
        (f"TP=$2\n{LAUNCH}", r"argument 2 of the script \(line 2\). Give args="),
        (f"STEPS=$(( $TOKENS / 8 ))\n{LAUNCH}", "line 2: .* needs TOKENS, which is not set"),
        (f": ${{DATA:?}}\n{LAUNCH}", "needs DATA, which is not set on line 2"),
        (f"fi )\n{LAUNCH}", "line 2 is not understood"),
    ],
    ids=range(11),
)
def test_a_launch_that_the_script_does_not_settle_is_refused(script, message):
    with pytest.raises(rs.InputError, match=message):
        rs.read_job(f"TP=2\n{script}")


def test_env_picks_one_round_of_a_sweep():
    assert rs.read_job(f"for TP in 2 4 8; do\n{LAUNCH}\ndone", env={"TP": 4}).plan.tp == 4


def test_a_scripts_own_value_comes_before_that_of_env():
    assert rs.read_job(f"TP=2\n{LAUNCH}", env={"TP": 4}).plan.tp == 2


@pytest.mark.parametrize("given", [{"args": "small"}, {"env": ["A=1"]}, {"env": {"A": None}}])
def test_args_and_env_are_checked(given):
    with pytest.raises(rs.InputError, match=next(iter(given))):
        rs.read_job(COMMAND, **given)


def under_slurm(options, launcher):
    directives = "".join(f"#SBATCH {option}\n" for option in options.split(", ") if option)
    return f"#!/bin/bash\n{directives}{launcher.replace(' JOB', f' {SMALL}')}\n"


NODES = "--nodes=4, --ntasks-per-node=1, --gpus-per-node=h100:8"


@pytest.mark.parametrize(
    ("options", "launcher", "gpus"),
    [
        (NODES, "srun torchrun --nproc_per_node $SLURM_GPUS_ON_NODE JOB", 32),
        (NODES, "srun torchrun --nnodes $SLURM_JOB_NUM_NODES --nproc-per-node=gpu JOB", 32),
        (NODES, "srun -N2 bash -c 'torchrun --nnodes $SLURM_NNODES --nproc_per_node 8 JOB'", 16),
        (NODES, "srun torchrun --standalone --nproc_per_node 8 JOB", 8),
        (NODES, "srun --ntasks-per-node 8 python -u JOB", 32),
        (NODES, "mpirun --map-by ppr:8:node python JOB", 32),
        ("-N 2, --gres=gpu:a100:4 # four", "srun torchrun --nproc_per_node auto JOB", 8),
        ("-N4, --ntasks-per-node 8, --gpus-per-task=1", "srun -l python JOB", 32),
        ("--nodes=2, --nodes=4, --tasks-per-node=4", "srun python JOB", 16),
        ("--ntasks=64, --ntasks-per-node=8", "mpirun -np $SLURM_NTASKS python JOB", 64),
        ("--nodes=4, --ntasks-per-node=8", "srun -n 16 python JOB", 16),
        ("--nodes=4, --gpus=32", "srun torchrun --nproc_per_node $SLURM_GPUS_ON_NODE JOB", 32),
        ("--gpus=16, --gpus-per-task=1", "srun python JOB", 16),
        ("--nodes=4, --ntasks-per-node=2", "cd run\n#SBATCH --nodes=9\nsrun python JOB", 8),
        ("", "python -m torch.distributed.run --nnodes 2:2 --nproc_per_node 4 JOB", 8),
        ("", "WORLD_SIZE=4; torchrun --nnodes $WORLD_SIZE --nproc_per_node 8 JOB", 32),
        ("", "CUDA_VISIBLE_DEVICES=0,1,2,3 torchrun --nproc_per_node gpu JOB", 4),
        ("", "deepspeed --num_nodes 2 --num_gpus 4 JOB", 8),
        ("", "deepspeed --include a:0,1@b:0,1 JOB", 4),
        ("", "mpirun -H a:8,b:8 python JOB", 16),
        ("", "accelerate launch --num_machines 2 --num_processes 16 JOB", 16),
        ("", "sbatch -N 2 --ntasks-per-node 4 --wrap 'srun python JOB'", 8),
        ("", "cat > job <<E\n#SBATCH -n 24\nsrun python JOB\nE\nsbatch job", 24),
    ],
)
def test_the_gpus_are_the_processes_that_the_launcher_starts(options, launcher, gpus):
    assert rs.read_job(under_slurm(options, launcher)).plan.n_gpus == gpus


@pytest.mark.parametrize(
    ("options", "launcher"),
    [
        (NODES, "srun python JOB"),
        (NODES, "torchrun --nproc_per_node 8 JOB"),
        (NODES, "srun bind.sh python JOB"),
        ("--nodes=2-4, --ntasks-per-node=8", "srun python JOB"),
        ("--ntasks-per-node=8", "srun python JOB"),
        ("-N 2, -n 16", "srun -n $(cat tasks) python JOB"),
        ("", "torchrun --nnodes 1:4 --nproc_per_node 8 JOB"),
        ("", "torchrun --nnodes $NODES --nproc_per_node 8 JOB"),
        ("", "torchrun --nproc_per_node $(nvidia-smi -L | wc -l) JOB"),
        ("", "deepspeed --hostfile hosts --num_gpus 8 JOB"),
        ("", "deepspeed JOB"),
        ("", "jsrun -n 16 python JOB"),
        (NODES, "python JOB"),
        ("", "$(cat launcher) python JOB"),
    ],
)
def test_a_count_of_gpus_that_the_script_does_not_settle_is_asked_for(options, launcher):
    script = under_slurm(options, launcher)
    with pytest.raises(rs.InputError, match=r"count of GPUs is unknown.*gpus="):
        rs.read_job(script)
    assert rs.read_job(script, gpus=48).plan.n_gpus == 48


@pytest.mark.parametrize("options", ["--ntasks-per-node=8", "--nodes=2, --ntasks-per-node=8"])
@pytest.mark.parametrize("launcher", ["srun python JOB", "mpirun -np $SLURM_NPROCS python JOB"])
def test_env_gives_the_nodes_as_the_command_line_of_sbatch_would(options, launcher):
    script = under_slurm(options, launcher)
    assert rs.read_job(script, env={"SLURM_NNODES": "16"}).plan.n_gpus == 128


def test_sruns_own_nodes_come_before_those_of_env():
    launcher = "srun -N2 bash -c 'torchrun --nnodes $SLURM_NNODES --nproc_per_node 8 JOB'"
    assert rs.read_job(under_slurm(NODES, launcher), env={"SLURM_NNODES": 16}).plan.n_gpus == 16


@given(st.sampled_from([*SCRIPTS.values(), log()]), st.data())
def test_a_damaged_text_is_read_or_refused_and_raises_nothing_else(text, data):
    start, end = sorted(data.draw(st.integers(0, len(text))) for _ in range(2))
    patch = data.draw(st.text("$(){}[]'\"`\\\n|&;<=0-9 ", max_size=4))
    with suppress(rs.InputError):
        assert rs.read_job(f"{text[:start]}{patch}{text[min(end, start + 9) :]}\n").plan.n_gpus
