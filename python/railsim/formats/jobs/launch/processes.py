"""Counts the processes that a launcher starts. Megatron runs one on each GPU."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from railsim._base.errors import InputError
from railsim.formats.jobs.launch import slurm
from railsim.formats.jobs.launch.flag_words import Flags
from railsim.formats.jobs.launch.script import slurm_variables
from railsim.formats.jobs.shell.unknowns import MARK, UNKNOWN, as_in_bash, excerpt, program_name
from railsim.formats.jobs.shell.variables import Variables

_TORCHRUN = re.compile(r"torchrun|torch\.distributed\.(?:run|launch)|(?:run|launch)\.py")
_MPI = re.compile(r"mpirun|mpiexec(?:\.hydra)?|horovodrun")
_ASKS_FOR_PROCESSES = re.compile(
    r"-(?:[nN]\d*|np)$|--(?:nn?odes|nproc|ntasks|num[-_](?:nodes|gpus))"
)
_COUNT = re.compile(r"([1-9]\d{0,8})(?::\1)?")
"""torchrun takes a range of nodes, such as 4:4."""


def processes(words: Sequence[str], variables: Variables) -> tuple[int | None, list[str]]:
    """The count for the words before a program's name, and notes. None if there is no launcher.

    Where the count depends on what the script does not say, this raises the reason.
    """
    launcher = _Launcher([*words], variables)
    count, job = launcher.count(), launcher.job
    allocated = (job.nodes or 0) * (job.gpus_per_node or 0)
    if count and allocated > count and launcher.takes_a_default:
        raise InputError(
            f"Slurm allocates {allocated:,} GPUs, and the launcher would start only {count:,} "
            "processes. Give srun a task for each GPU, or torchrun its counts."
        )
    if count and allocated > count:
        return count, [f"Slurm allocates {allocated:,} GPUs, and the launcher uses {count:,}."]
    return count, []


@dataclass
class _Launcher:
    words: list[str]
    variables: Variables

    def __post_init__(self) -> None:
        self.names = [*map(program_name, self.words)]
        self.flags = Flags.of(self.words, self.variables.marks)
        self.takes_a_default = False
        """Whether a count is 1 only because no option gives it."""
        self.is_under_srun = "srun" in self.names
        self.asked = slurm.asked_for(slurm.own_options(self.words))
        self.job = slurm.allocation(slurm.narrowed(slurm_variables(self.variables), self.asked))

    def count(self) -> int | None:
        ways: dict[re.Pattern[str], Callable[[], int]] = {
            _TORCHRUN: self._torchrun,
            re.compile("deepspeed"): self._deepspeed,
            re.compile("accelerate"): lambda: self._needed("num_processes"),
            _MPI: self._mpi,
            re.compile(r".*\.sh"): self._another_script,
            re.compile("srun"): self._srun,
        }
        way = next((ways[one] for one in ways if any(map(one.fullmatch, self.names))), None)
        if way is None and "nproc_per_node" in self.flags.values:
            way = self._torchrun
        # What is unknown before the program's name may be a launcher, or more of its options.
        doubts = [self.flags.open_mark, *(self._unknown_commands() if way is None else ())]
        if doubt := next(filter(None, doubts), ""):
            raise InputError(f"the launcher needs {self.variables.marks.explained(doubt)}")
        return way() if way else self._without_a_launcher()

    def _without_a_launcher(self) -> int | None:
        count = self._number("WORLD_SIZE", self.variables.text("WORLD_SIZE"))
        if not count and (any(self.job) or any(map(_ASKS_FOR_PROCESSES.match, self.words))):
            raise InputError("the job has no launcher that railsim knows.")
        return count

    def _torchrun(self) -> int:
        # Each of its options has a variable that stands in for it.
        for option in ("nnodes", "nproc_per_node"):
            if (name := f"PET_{option.upper()}") in self.variables.values:
                self.flags.values.setdefault(option, self.variables.text(name) or "")
        each = self._option("nproc_per_node")
        if each in ("gpu", "auto"):
            per_node = self._gpus_of_a_node()
        else:
            per_node = self._number("--nproc_per_node", each) or 1
        if "standalone" in self.flags.values:
            return per_node
        nodes = self._number("--nnodes", self._option("nnodes"))
        self.takes_a_default = not each or not (nodes or self.is_under_srun)
        # srun starts one torchrun for each of its tasks.
        return per_node * (nodes or (self._of_slurm(self.job.tasks) if self.is_under_srun else 1))

    def _deepspeed(self) -> int:
        if (hosts := self._option("include") or self._short("-i")) is not None:
            if not re.fullmatch(r"(?:[\w.-]+:\d+(?:,\d+)*(?:@|$))+", hosts):
                raise InputError("deepspeed's --include does not list the GPUs of each host.")
            return sum(host.count(",") + 1 for host in hosts.split("@"))
        nodes = self._number("--num_nodes", self._option("num_nodes"))
        has_hosts = {"hostfile", "exclude"} & self.flags.values.keys() or "-H" in self.words
        if has_hosts and not nodes:
            raise InputError("deepspeed takes its hosts from a file, which is not opened.")
        per_node = self._number("--num_gpus", self._option("num_gpus", "num_accelerators"))
        return (nodes or 1) * (per_node or self._gpus_of_a_node())

    def _mpi(self) -> int:
        if total := self._number("-np", self._option("np", "n") or self._short("-np", "-n", "-c")):
            return total
        mapping = re.search(r"ppr:(\w+):node", " ".join(self.words))
        each = self._option("npernode") or self._short("-N", "-npernode", "-ppn")
        hosts = (self._option("host") or self._short("-H", "-host", "-hosts") or "").split(",")
        per_node = self._number("-N", mapping[1] if mapping else each)
        if all(re.fullmatch(r"[\w.-]+:\d{1,9}", host) for host in hosts) and not per_node:
            return sum(int(host.partition(":")[2]) for host in hosts)
        if any(hosts) or re.search(r"-(?:host|machine)file", " ".join(self.words)):
            raise InputError("MPI takes the count of processes from its list of hosts.")
        return (
            per_node * self._of_slurm(self.job.nodes)
            if per_node
            else self._of_slurm(self.job.tasks)
        )

    def _srun(self) -> int:
        self.takes_a_default = self.job.tasks == self.job.nodes
        return self._of_slurm(self.job.tasks)

    def _another_script(self) -> int:
        raise InputError("the job starts through another script, which is not opened.")

    def _gpus_of_a_node(self) -> int:
        visible = as_in_bash(self.variables.text("CUDA_VISIBLE_DEVICES") or "")
        if re.fullmatch(r"\d+(?:,\d+)*", visible):
            return visible.count(",") + 1
        if not self.job.gpus_per_node:
            raise InputError("the launcher takes all GPUs of each node, and nothing counts those.")
        return self.job.gpus_per_node

    def _of_slurm(self, count: int | None) -> int:
        for name in slurm.NAMES:
            if MARK.fullmatch(text := self.asked.get(name, "")):
                raise InputError(f"srun needs {self.variables.marks.explained(text)}")
        if not count:
            raise InputError(
                "Slurm's options do not say how many tasks start. Give "
                "env={'SLURM_NNODES': ...}, or --env SLURM_NNODES=VALUE."
            )
        return count

    def _unknown_commands(self) -> list[str]:
        return [word for word in self.words if UNKNOWN.fullmatch(word)][:1]

    def _option(self, *names: str) -> str | None:
        given = (self.flags.values[name] for name in names if name in self.flags.values)
        return next(((text.split() or [" "])[0] for text in given), None)

    def _short(self, *options: str) -> str | None:
        pairs = pairwise(self.words)
        return next((value for option, value in pairs if as_in_bash(option) in options), None)

    def _needed(self, name: str) -> int:
        if not (count := self._number(f"--{name}", self._option(name))):
            raise InputError(f"the launcher has no --{name}.")
        return count

    def _number(self, option: str, text: str | None) -> int | None:
        if text is None:
            return None
        if count := _COUNT.fullmatch(as_in_bash(text)):
            return int(count[1])
        if mark := UNKNOWN.search(text) or MARK.search(text):
            raise InputError(f"{option} needs {self.variables.marks.explained(mark[0])}")
        raise InputError(f"{option} is {excerpt(text)!r}, which is no count.")
