"""Reads a run of Megatron-LM as a model, a plan and a measured step time."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real

from railsim._base.checks import is_list, shown, whole_number
from railsim._base.display import Summarized
from railsim._base.errors import InputError
from railsim._base.files import FilePath, as_path, errors_located_at, read_text
from railsim._base.notes import merge_notes
from railsim._base.text import COLOUR_CODE
from railsim._base.units import format_time
from railsim.formats.jobs.megatron import log
from railsim.formats.jobs.megatron.arguments import MegatronArguments
from railsim.formats.jobs.megatron.forks import translate_fork_arguments
from railsim.formats.jobs.megatron.ignored import ignored_flags
from railsim.formats.jobs.megatron.model import model_from_arguments
from railsim.formats.jobs.megatron.parameters import check_parameter_counts
from railsim.formats.jobs.megatron.plan import plan_from_arguments
from railsim.formats.jobs.megatron.unsupported import refuse_unsupported_models
from railsim.formats.jobs.settings import slowdown_causes
from railsim.hardware.catalogue import MAX_GPUS
from railsim.llm.model import Model
from railsim.llm.plan import Plan

_COLOUR_CODES = re.compile(COLOUR_CODE)
# A file's name has neither a line break nor a flag.
_PASTED_TEXT = re.compile(r"\n|--[a-z][\w-]*[ =]")
# A line belongs to a script if it has a flag, assigns a variable, or closes an array or a quote.
_SCRIPT_LINE = re.compile(r"--[a-z]|^\s*(?:(?:export )?\w+\+?=|[)\"'])")


@dataclass(frozen=True, repr=False)
class TrainingJob(Summarized):
    """A run of Megatron-LM, as `read_job` found it in a log, a launch script or a command.

    Attributes:
        model: The `Model` that the job trains, with its vocabulary padded as Megatron pads it.
        plan: The `Plan` by which the job splits the model over its GPUs.
        step_time: The measured time of an iteration in seconds, or None if the text has none. It
            is the median at the last batch size, without the run's first iteration.
        ignored: The flags that affect speed, but that neither the model nor the plan can express,
            such as offloading and most fusions. `calibrate` absorbs their effect on compute.
        notes: What looks wrong with the run, what was assumed, and any flags that are unknown.
        peak_memory: The most bytes that any GPU allocated according to the log, or None if the
            log does not say. `railsim plan` prints it beside the predicted memory.
        causes: A sentence for each setting that slows the run down, such as `NCCL_IB_DISABLE=1`,
            with a quote of the setting. `notes` has these too. `railsim plan` does not calibrate
            on a run that has any.

    Example:
        >>> job = rs.read_job(
        ...     "NCCL_IB_DISABLE=1 torchrun --nnodes 2 --nproc_per_node 8 pretrain_gpt.py "
        ...     "--num-layers 24 --hidden-size 2048 --num-attention-heads 16 --seq-length 2048 "
        ...     "--vocab-size 50257 --bf16 --micro-batch-size 2 --manual-gc"
        ... )
        >>> job.model.vocab, job.plan.n_gpus, job.ignored
        (50304, 16, ('--manual-gc',))
        >>> print(job.causes[0])
        Traffic between hosts went over TCP, and not over RDMA ("NCCL_IB_DISABLE=1").
    """

    model: Model
    plan: Plan
    step_time: float | None
    ignored: tuple[str, ...]
    notes: tuple[str, ...]
    peak_memory: float | None = None
    causes: tuple[str, ...] = ()

    def _title(self) -> str:
        title = self.model._title()
        if self.step_time:
            title += f": {format_time(self.step_time)} a step"
        return title

    def _facts(self) -> dict[str, str]:
        facts = {"plan": self.plan._title()} | self.plan._facts()
        measured = []
        if self.step_time:
            measured.append(f"{format_time(self.step_time)} a step")
        if self.peak_memory:
            measured.append(f"a peak of {self.peak_memory / 2**30:.1f} GiB")
        if measured:
            facts["measured"] = ", ".join(measured)
        return facts


@dataclass(frozen=True)
class SuppliedJobInputs:
    """What the user says about a job in addition to its text. See the arguments of `read_job`."""

    gpus: int | None = None
    args: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    prefers_measured_gpus: bool = False
    """Whether to ignore `gpus` for a job that has a measured step, so that the time stays valid."""


def read_job(
    path: FilePath,
    *,
    gpus: int | None = None,
    args: Sequence[str | int] = (),
    env: Mapping[str, str | int] | None = None,
) -> TrainingJob:
    """Reads a run of Megatron-LM from its log, its launch script or its command line.

    Flags and defaults follow NVIDIA/Megatron-LM at commit d98e8a6, with the older spellings back
    to 2020. Megatron-DeepSpeed and the DeepSeek-V2 forks of ROCm and Alibaba are read with their
    own defaults. The token dispatcher, CUDA graphs, fused experts, dropped tokens and the fused
    loss become fields of the plan. Any CUDA graph short of the whole iteration counts as
    "partial". If only the tokenizer's files give the vocabulary, it is taken from the catalogue's
    model of the same shape, or else from GPT-2, and a note says so.

    A log needs the arguments that rank 0 prints at the start, or else the command. Its lines may
    begin with a rank or a time, and lines that `srun` cut in two are joined. If it holds several
    runs, the last run that has iteration times is read. The log's parameter counts check the
    model. A difference of over 2% is a note, and a difference of over 10% is an error unless the
    model is only approximated.

    A script is parsed but never run, and no file that it names is opened. Variables, arithmetic,
    tests and functions are followed as bash follows them. A loop, a command's output, `read`, a
    test of a file or `source` makes unknown every variable that it could set. If the job needs
    such a variable, the error names its line, and `env` can supply the value. A script may have
    1 MiB, and may expand to 16 MiB.

    Args:
        path: A file's name, or the pasted text itself. A single pasted command may have lost its
            backslashes.
        gpus: How many GPUs the job runs on, if the text does not say or you want another number.
            Measurements that were made on another number are dropped. The default is the log's
            count, or the number of processes that torchrun, DeepSpeed, Accelerate, MPI or `srun`
            would start. Flags without a launcher get `WORLD_SIZE`, or else the fewest GPUs that
            hold the plan.
        args: The script's arguments, which it reads as `$1`, `$2` and so on.
        env: The script's environment variables. The script sees no others. A value here is also
            used wherever its variable is unknown, such as to pick one round of a loop. Slurm's
            variables, as in `{"SLURM_NNODES": 16}`, override the `#SBATCH` lines.

    Returns:
        The job's model and plan, with the step time and peak memory that a log measured.

    Raises:
        InputError: The text does not settle something that the job needs, or it launches jobs that
            differ. Also for a model that railsim cannot describe, such as an encoder, an
            encoder-decoder, a vision or retrieval model, distillation or a pyramid of experts.

    Example:
        >>> flags = "--hidden-size 1024 --num-attention-heads 16 --seq-length 1024 --bf16"
        >>> script = f"torchrun --nproc_per_node $GPUS train.py --num-layers $1 {flags}"
        >>> job = rs.read_job(f"{script} --micro-batch-size 4", args=[24], env={"GPUS": 8})
        >>> job.model.layers, job.plan.dp
        (24, 8)
    """
    if gpus is not None:
        gpus = whole_number("gpus", gpus, most=MAX_GPUS)
    if not is_list(args):
        raise InputError(f"{shown('args', args)} is not a list. Write it like ['small', '2'].")
    if not isinstance(env, Mapping | None):
        raise InputError(f"{shown('env', env)} is not a dict. Write it like {{'NNODES': '16'}}.")
    variables = {
        _as_text("env", name): _as_text("env", value) for name, value in (env or {}).items()
    }
    supplied = SuppliedJobInputs(gpus, [_as_text("args", value) for value in args], variables)
    if isinstance(path, str) and _PASTED_TEXT.search(path):
        return _parse_job(path.replace("\r\n", "\n"), "job", supplied)
    return read_job_file(path, supplied)


def read_job_file(path: FilePath, supplied: SuppliedJobInputs) -> TrainingJob:
    """Reads the job in a file, and names its model after the file."""
    text = read_text(path)
    file = as_path(path)
    with errors_located_at(file):
        return _parse_job(text, file.stem, supplied)


def _as_text(name: str, value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | Real | os.PathLike):
        raise InputError(f"{name} holds {shown('the value', value)}. Give strings or numbers.")
    return str(value)


def _parse_job(text: str, model_name: str, supplied: SuppliedJobInputs) -> TrainingJob:
    run, notes = log.last_run(_COLOUR_CODES.sub("", text))
    arguments = log.printed_arguments(run) or _command_arguments(run.text, supplied)
    refuse_unsupported_models(arguments)
    translate_fork_arguments(arguments)
    step_time = log.step_time(run.text, arguments)
    model = model_from_arguments(arguments, model_name)

    # This stays 0 unless there is a step time, and the text says on how many GPUs it was measured.
    measured_gpus = 0
    if step_time and "world_size" not in arguments.unknown_errors:
        measured_gpus = arguments.count("world_size", default=0)
    gpus = measured_gpus if measured_gpus and supplied.prefers_measured_gpus else supplied.gpus
    plan = plan_from_arguments(arguments, model, gpus)
    notes += check_parameter_counts(run.text, arguments, model, plan)

    peak_memory = log.peak_memory(run.text)
    if measured_gpus and measured_gpus != plan.n_gpus:
        step_time = peak_memory = None
        notes.append(
            f"The log's measurements are left out, since they were made on {measured_gpus:,} GPUs "
            f"and the plan has {plan.n_gpus:,}."
        )
    if ignored := ignored_flags(arguments):
        notes.append(f"These flags affect speed, but are ignored: {' '.join(ignored)}.")
    is_output = arguments.is_log or log.has_iterations(run.text)
    causes = slowdown_causes(run.numbered_lines() if is_output else (), arguments.environment)
    all_notes = merge_notes(causes, model.notes, arguments.notes, notes)
    return TrainingJob(model, plan, step_time, ignored, all_notes, peak_memory, causes)


def _command_arguments(text: str, supplied: SuppliedJobInputs) -> MegatronArguments:
    """Reads the arguments from a script or a command, which the job's output may follow."""
    # The shell's grammar takes a while to load, and a log does not need it.
    from railsim.formats.jobs.megatron.command import SHAPE_FLAG, read_command

    if not SHAPE_FLAG.search(" ".join([text, *supplied.args, *supplied.env.values()])):
        raise InputError(
            "the text has neither --num-layers nor the arguments that Megatron prints. Give the "
            "launch command, or a log that has the start of rank 0's output."
        )
    if log.has_iterations(text):
        text = "\n".join(filter(_SCRIPT_LINE.search, text.split("\n")))
    try:
        return read_command(text, supplied.args, supplied.env)
    except RecursionError:
        raise InputError("the script's commands nest without end. Give the run's log.") from None
