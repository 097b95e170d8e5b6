"""`read_job`: a run of Megatron-LM as a model, a plan and a measured step."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real

from railsim._base.checks import is_list, shown, whole_number
from railsim._base.display import Summarized
from railsim._base.errors import InputError
from railsim._base.files import FilePath, as_path, errors_located_at, read_text
from railsim._base.text import COLOUR_CODE
from railsim._base.units import format_time
from railsim.formats.jobs.megatron import forks, log
from railsim.formats.jobs.megatron.arguments import Arguments
from railsim.formats.jobs.megatron.ignored import ignored_flags
from railsim.formats.jobs.megatron.kinds import refuse_other_kinds
from railsim.formats.jobs.megatron.model import model_of
from railsim.formats.jobs.megatron.parameters import check_parameters
from railsim.formats.jobs.megatron.plan import plan_of
from railsim.formats.jobs.settings import slowing_causes
from railsim.hardware.catalogue import MAX_GPUS
from railsim.llm.model import Model
from railsim.llm.plan import Plan

_COLOURS = re.compile(COLOUR_CODE)
_OF_A_SCRIPT = re.compile(r"--[a-z]|^\s*(?:(?:export )?\w+\+?=|[)\"'])")


@dataclass(frozen=True, repr=False)
class TrainingJob(Summarized):
    """What `read_job` found."""

    model: Model
    plan: Plan
    step_time: float | None
    """The median seconds of an iteration, if the log has any."""
    ignored: tuple[str, ...]
    """The flags that affect speed, and that neither the model nor the plan can express."""
    notes: tuple[str, ...]
    peak_memory: float | None = None
    """The most bytes that the log says any GPU allocated, if it says."""
    causes: tuple[str, ...] = ()
    """A sentence for each setting that slows a run down, with its quote. `notes` has them too."""

    def _title(self) -> str:
        return self.model._title()

    def _facts(self) -> dict[str, str]:
        measured = [f"{format_time(self.step_time)} a step"] if self.step_time else []
        measured += [f"a peak of {self.peak_memory / 2**30:.1f} GiB"] if self.peak_memory else []
        facts = {"plan": self.plan._title()} | self.plan._facts()
        return facts | ({"measured": ", ".join(measured)} if measured else {})


@dataclass(frozen=True)
class Supplied:
    """What a user says of a job, beside its text."""

    gpus: int | None = None
    args: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    keeps_time: bool = False
    """Whether a measured step keeps the job on the GPUs that it ran on, whatever `gpus` is."""


def read_job(
    path: FilePath,
    *,
    gpus: int | None = None,
    args: Sequence[str | int] = (),
    env: Mapping[str, str | int] | None = None,
) -> TrainingJob:
    """Reads a run of Megatron-LM, or of a fork, from its log, its script or its command.

    Nothing is run, and no other file is opened.

    Args:
        path: A file's name, or the pasted text itself.
        gpus: How many the job runs on, where the text does not say or says otherwise. A time that
            was measured on another number is dropped.
        args: The script's arguments.
        env: The script's environment. A value here also stands in for its variable wherever only
            running the script would give that.

    Returns:
        The model and the plan, with what a log measured.

    Example:
        >>> flags = "--hidden-size 1024 --num-attention-heads 16 --seq-length 1024 --bf16"
        >>> script = f"torchrun --nproc_per_node $GPUS train.py --num-layers $1 {flags}"
        >>> job = rs.read_job(f"{script} --micro-batch-size 4", args=[24], env={"GPUS": 8})
        >>> job.model.layers, job.plan.dp
        (24, 8)
    """
    gpus = None if gpus is None else whole_number("gpus", gpus, most=MAX_GPUS)
    if not is_list(args):
        raise InputError(f"{shown('args', args)} is no list. Write it as ['small', '2'].")
    if not isinstance(env, Mapping | None):
        raise InputError(f"{shown('env', env)} is no dict. Write it as {{'NNODES': '16'}}.")
    variables = {_as_text("env", name): _as_text("env", one) for name, one in (env or {}).items()}
    supplied = Supplied(gpus, [_as_text("args", one) for one in args], variables)
    if isinstance(path, str) and re.search(r"\n|--[a-z][\w-]*[ =]", path):
        return _job(path.replace("\r\n", "\n"), "job", supplied)
    return job_in(path, supplied)


def job_in(path: FilePath, supplied: Supplied) -> TrainingJob:
    text, file = read_text(path), as_path(path)
    with errors_located_at(file):
        return _job(text, file.stem, supplied)


def _as_text(name: str, value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | Real | os.PathLike):
        raise InputError(f"{name} holds {shown('the value', value)}. Give texts or numbers.")
    return str(value)


def _job(text: str, name: str, supplied: Supplied) -> TrainingJob:
    text = _COLOURS.sub("", text)
    run, notes = log.last_run(text)
    arguments = log.printed_arguments(run) or _typed_arguments(run.text, supplied)
    refuse_other_kinds(arguments)
    forks.translate(arguments)
    step_time = log.step_time(run.text, arguments)
    model = model_of(arguments, name)
    is_counted = step_time and "world_size" not in arguments.unknown
    recorded = arguments.count("world_size", default=0) if is_counted else 0
    plan = plan_of(
        arguments, model, recorded if recorded and supplied.keeps_time else supplied.gpus
    )
    notes += check_parameters(run.text, arguments, model, plan)
    peak_memory = log.peak_memory(run.text)
    if recorded and recorded != plan.n_gpus:
        step_time = peak_memory = None
        notes.append(f"The log's times are those of {recorded:,} GPUs, and are left out.")
    if ignored := ignored_flags(arguments):
        notes.append(f"These flags affect speed, and are ignored: {' '.join(ignored)}.")
    is_output = arguments.is_log or log.has_iterations(run.text)
    causes = slowing_causes(run.numbered_lines() if is_output else (), arguments.settings)
    every_note = (*causes, *model.notes, *arguments.notes, *notes)
    return TrainingJob(model, plan, step_time, ignored, every_note, peak_memory, causes)


def _typed_arguments(text: str, supplied: Supplied) -> Arguments:
    # The shell's grammar takes a while to load, and a log does not need it.
    from railsim.formats.jobs.megatron.command import SHAPE_FLAG, read_command

    if not SHAPE_FLAG.search(" ".join([text, *supplied.args, *supplied.env.values()])):
        raise InputError(
            "it has neither --num-layers nor the arguments that Megatron prints. Give the launch "
            "command, or a log that has the start of rank 0's output."
        )
    if log.has_iterations(text):
        text = "\n".join(filter(_OF_A_SCRIPT.search, text.split("\n")))
    try:
        return read_command(text, supplied.args, supplied.env)
    except RecursionError:
        raise InputError("its commands nest without end. Give the run's log.") from None
