"""Counts the processes that a launcher starts. Megatron runs one on each GPU."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from railsim._base.errors import InputError
from railsim.formats.jobs.launch import slurm
from railsim.formats.jobs.launch.flag_words import CommandFlags
from railsim.formats.jobs.launch.script import slurm_variables
from railsim.formats.jobs.shell.unknowns import (
    ANY_MARK,
    UNKNOWN,
    drop_unset_marks,
    excerpt,
    program_name,
)
from railsim.formats.jobs.shell.variables import ShellVariables

_TORCHRUN = re.compile(r"torchrun|torch\.distributed\.(?:run|launch)|(?:run|launch)\.py")
_MPI = re.compile(r"mpirun|mpiexec(?:\.hydra)?|horovodrun")
_ASKS_FOR_PROCESSES = re.compile(
    r"-(?:[nN]\d*|np)$|--(?:nn?odes|nproc|ntasks|num[-_](?:nodes|gpus))"
)
# torchrun takes a range of nodes. That gives a count only if both ends are equal, as in 4:4.
_COUNT = re.compile(r"(?P<count>[1-9]\d{0,8})(?::(?P=count))?")


def count_processes(
    words: Sequence[str], variables: ShellVariables
) -> tuple[int | None, list[str]]:
    """Counts the processes that are started by the words before the training program's name.

    Returns:
        The count, or None if there is no launcher, and any notes.

    Raises:
        InputError: The count depends on something that the script does not say.
    """
    launcher = _LauncherWords([*words], variables)
    count = launcher.count()
    job = launcher.job
    allocated = (job.nodes or 0) * (job.gpus_per_node or 0)
    if count and allocated > count and launcher.uses_a_default:
        raise InputError(
            f"Slurm allocates {allocated:,} GPUs, but the launcher would start only {count:,} "
            "processes. Give srun a task for each GPU, or give torchrun --nnodes and "
            "--nproc_per_node."
        )
    if count and allocated > count:
        return count, [f"Slurm allocates {allocated:,} GPUs, but the launcher uses {count:,}."]
    return count, []


@dataclass
class _LauncherWords:
    """The words of a launch command that come before the training program's name."""

    words: list[str]
    variables: ShellVariables

    def __post_init__(self) -> None:
        self.names = [*map(program_name, self.words)]
        self.flags = CommandFlags.parse(self.words, self.variables.marks)
        self.uses_a_default = False
        """Whether a count is 1 only by default, because no option gives it."""
        self.is_under_srun = "srun" in self.names
        self.requested = slurm.requested_variables(slurm.command_options(self.words))
        self.job = slurm.allocation(
            slurm.with_overrides(slurm_variables(self.variables), self.requested)
        )

    def count(self) -> int | None:
        counters: dict[re.Pattern[str], Callable[[], int]] = {
            _TORCHRUN: self._torchrun,
            re.compile("deepspeed"): self._deepspeed,
            re.compile("accelerate"): lambda: self._required_count("num_processes"),
            _MPI: self._mpi,
            re.compile(r".*\.sh"): self._another_script,
            re.compile("srun"): self._srun,
        }
        counter = next(
            (counters[pattern] for pattern in counters if any(map(pattern.fullmatch, self.names))),
            None,
        )
        if counter is None and "nproc_per_node" in self.flags.values:
            counter = self._torchrun
        # An unknown word before the program's name may be a launcher, or more of its options.
        unknown_marks = [
            self.flags.unknown_flags_mark,
            *(self._unknown_commands() if counter is None else ()),
        ]
        if mark := next(filter(None, unknown_marks), ""):
            raise InputError(f"the launcher needs {self.variables.marks.explain(mark)}")
        return counter() if counter else self._without_a_launcher()

    def _without_a_launcher(self) -> int | None:
        count = self._parse_count("WORLD_SIZE", self.variables.text("WORLD_SIZE"))
        if not count and (any(self.job) or any(map(_ASKS_FOR_PROCESSES.match, self.words))):
            raise InputError("the job has no launcher that railsim knows.")
        return count

    def _torchrun(self) -> int:
        # torchrun also reads each of its options from an environment variable.
        for option in ("nnodes", "nproc_per_node"):
            if (name := f"PET_{option.upper()}") in self.variables.values:
                self.flags.values.setdefault(option, self.variables.text(name) or "")
        per_node_text = self._option("nproc_per_node")
        if per_node_text in ("gpu", "auto"):
            per_node = self._gpus_per_node()
        else:
            per_node = self._parse_count("--nproc_per_node", per_node_text) or 1
        if "standalone" in self.flags.values:
            return per_node
        nodes = self._parse_count("--nnodes", self._option("nnodes"))
        self.uses_a_default = not per_node_text or not (nodes or self.is_under_srun)
        # srun starts one torchrun for each of its tasks.
        return per_node * (
            nodes or (self._slurm_count(self.job.tasks) if self.is_under_srun else 1)
        )

    def _deepspeed(self) -> int:
        if (hosts := self._option("include") or self._short_option("-i")) is not None:
            if not re.fullmatch(r"(?:[\w.-]+:\d+(?:,\d+)*(?:@|$))+", hosts):
                raise InputError("deepspeed's --include does not list the GPUs of each host.")
            return sum(host.count(",") + 1 for host in hosts.split("@"))
        nodes = self._parse_count("--num_nodes", self._option("num_nodes"))
        has_hosts = {"hostfile", "exclude"} & self.flags.values.keys() or "-H" in self.words
        if has_hosts and not nodes:
            raise InputError("deepspeed takes its hosts from a file, which is not opened.")
        per_node = self._parse_count("--num_gpus", self._option("num_gpus", "num_accelerators"))
        return (nodes or 1) * (per_node or self._gpus_per_node())

    def _mpi(self) -> int:
        if total := self._parse_count(
            "-np", self._option("np", "n") or self._short_option("-np", "-n", "-c")
        ):
            return total
        mapping = re.search(r"ppr:(?P<count>\w+):node", " ".join(self.words))
        per_node_text = self._option("npernode") or self._short_option("-N", "-npernode", "-ppn")
        hosts = (self._option("host") or self._short_option("-H", "-host", "-hosts") or "").split(
            ","
        )
        per_node = self._parse_count("-N", mapping["count"] if mapping else per_node_text)
        if all(re.fullmatch(r"[\w.-]+:\d{1,9}", host) for host in hosts) and not per_node:
            return sum(int(host.partition(":")[2]) for host in hosts)
        if any(hosts) or re.search(r"-(?:host|machine)file", " ".join(self.words)):
            raise InputError("MPI takes the count of processes from its list of hosts.")
        if per_node:
            return per_node * self._slurm_count(self.job.nodes)
        return self._slurm_count(self.job.tasks)

    def _srun(self) -> int:
        self.uses_a_default = self.job.tasks == self.job.nodes
        return self._slurm_count(self.job.tasks)

    def _another_script(self) -> int:
        raise InputError("the job starts through another script, which is not opened.")

    def _gpus_per_node(self) -> int:
        visible = drop_unset_marks(self.variables.text("CUDA_VISIBLE_DEVICES") or "")
        if re.fullmatch(r"\d+(?:,\d+)*", visible):
            return visible.count(",") + 1
        if not self.job.gpus_per_node:
            raise InputError(
                "the launcher takes all GPUs of each node, and the script does not say how many."
            )
        return self.job.gpus_per_node

    def _slurm_count(self, count: int | None) -> int:
        """Returns a count from Slurm's allocation, or raises the reason why it is unknown."""
        for name in slurm.VARIABLE_NAMES:
            if ANY_MARK.fullmatch(text := self.requested.get(name, "")):
                raise InputError(f"srun needs {self.variables.marks.explain(text)}")
        if not count:
            raise InputError(
                "Slurm's options do not say how many tasks start. Give "
                "env={'SLURM_NNODES': ...}, or --env SLURM_NNODES=VALUE."
            )
        return count

    def _unknown_commands(self) -> list[str]:
        return [word for word in self.words if UNKNOWN.fullmatch(word)][:1]

    def _option(self, *names: str) -> str | None:
        """Returns the first word after a `--flag`. That is a space if the flag has no value."""
        values = (self.flags.values[name] for name in names if name in self.flags.values)
        return next(((text.split() or [" "])[0] for text in values), None)

    def _short_option(self, *options: str) -> str | None:
        pairs = pairwise(self.words)
        return next((value for option, value in pairs if drop_unset_marks(option) in options), None)

    def _required_count(self, name: str) -> int:
        if not (count := self._parse_count(f"--{name}", self._option(name))):
            raise InputError(f"the launcher has no --{name}.")
        return count

    def _parse_count(self, option: str, text: str | None) -> int | None:
        if text is None:
            return None
        if count := _COUNT.fullmatch(drop_unset_marks(text)):
            return int(count["count"])
        if mark := UNKNOWN.search(text) or ANY_MARK.search(text):
            raise InputError(f"{option} needs {self.variables.marks.explain(mark.group())}")
        raise InputError(f"{option} is {excerpt(text)!r}, which is not a count.")
