"""What Slurm allocates for the options of `sbatch` and `srun`, as the variables that it sets."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

COMMANDS = ("srun", "sbatch", "salloc")
_VARIABLES = {
    "--nodes": "SLURM_NNODES",
    "-N": "SLURM_NNODES",
    "--ntasks": "SLURM_NTASKS",
    "-n": "SLURM_NTASKS",
    "--ntasks-per-node": "SLURM_NTASKS_PER_NODE",
    "--tasks-per-node": "SLURM_NTASKS_PER_NODE",
    "--ntasks-per-gpu": "SLURM_NTASKS_PER_GPU",
    "--gpus": "SLURM_GPUS",
    "-G": "SLURM_GPUS",
    "--gpus-per-node": "SLURM_GPUS_PER_NODE",
    "--gpus-per-task": "SLURM_GPUS_PER_TASK",
    "--gres": "SLURM_GPUS_ON_NODE",
    "--cpus-per-task": "SLURM_CPUS_PER_TASK",
    "-c": "SLURM_CPUS_PER_TASK",
}
_OTHER_NAMES = {"SLURM_NNODES": "SLURM_JOB_NUM_NODES", "SLURM_NTASKS": "SLURM_NPROCS"}
NAMES = (*dict.fromkeys(_VARIABLES.values()), *_OTHER_NAMES.values())
_OPTION = re.compile(r"(--[\w-]+|-[A-Za-z])=?(.*)", re.DOTALL)
_PROGRAM = re.compile(
    r"(?:ba|z)?sh|python[\d.]*|torchrun|mpirun|singularity|apptainer|numactl|nsys"
)
_HEADER = re.compile(r"(?:[ \t]*+(?:#.*)?\n)*+")
_COUNT = re.compile(r"(?:[A-Za-z][\w.-]*:)*([1-9]\d{0,8})(?:-\1)?")


class Allocation(NamedTuple):
    """A count is None where Slurm's options do not settle it."""

    nodes: int | None
    tasks: int | None
    gpus_per_node: int | None


def directives(script: str) -> list[str]:
    """The options on `#SBATCH` lines. Slurm reads those only above the first command."""
    lines = re.findall(r"^#SBATCH\s([^#\n]*)", next(_HEADER.finditer(script))[0], re.MULTILINE)
    return " ".join(lines).replace('"', "").replace("'", "").split()


def own_options(words: Sequence[str]) -> list[str]:
    """Those of the last of Slurm's commands among the words, up to the program that it runs."""
    starts = [at for at, word in enumerate(words) if word.rpartition("/")[2] in COMMANDS]
    options = [*words[starts[-1] + 1 :]] if starts else []
    is_a_program = (_PROGRAM.fullmatch(word.rpartition("/")[2]) for word in options)
    return options[: next((at for at, is_so in enumerate(is_a_program) if is_so), None)]


def asked_for(options: Sequence[str]) -> dict[str, str]:
    """The variables that the options give by themselves."""
    asked = {}
    for word, after in pairwise([*options, ""]):
        if (option := _OPTION.fullmatch(word)) and (name := _VARIABLES.get(option[1])):
            value = option[2] or after
            if option[1] != "--gres":
                asked[name] = value
            elif gpus := re.search(r"(?:^|,)(?:gres[:/])?gpu(:[^,]*|)(?:,|$)", value):
                count = gpus[1].rpartition(":")[2]
                asked[name] = "1" if re.fullmatch(r"([A-Za-z]\w*)?", count) else count
    # The parts of a heterogeneous job each have their own counts.
    return dict.fromkeys(asked, "several") if {"hetjob", "packjob", ":"} & {*options} else asked


def narrowed(job: Mapping[str, str], asked: Mapping[str, str]) -> dict[str, str]:
    """The variables when further options, or a user's values, come before those of a job."""
    own = {name: asked[other] for name, other in _OTHER_NAMES.items() if other in asked}
    own |= {name: value for name, value in asked.items() if name in _VARIABLES.values()}
    found = {name: value for name, value in job.items() if name in _VARIABLES.values()} | own
    # The job's total of tasks no longer holds once the counts that it came from have changed.
    factors = {"SLURM_NNODES", "SLURM_NTASKS_PER_NODE"} & own.keys()
    is_resized = any(job.get(name) != own[name] for name in factors)
    if is_resized and "SLURM_NTASKS" not in own and "SLURM_NTASKS_PER_NODE" in found:
        found.pop("SLURM_NTASKS", None)
    nodes, tasks, gpus = allocation(found)
    counts = {"SLURM_NNODES": nodes, "SLURM_GPUS_ON_NODE": gpus}
    counts["SLURM_NTASKS"] = tasks if any("NTASKS" in name for name in found) else None
    found |= {name: str(count) for name, count in counts.items() if count}
    return found | {other: found[name] for name, other in _OTHER_NAMES.items() if name in found}


def allocation(variables: Mapping[str, str]) -> Allocation:
    counts = {name.removeprefix("SLURM_"): _count(value) for name, value in variables.items()}
    count = counts.get
    nodes, tasks, gpus = count("NNODES"), count("NTASKS"), count("GPUS")
    tasks_per_node = count("NTASKS_PER_NODE")
    per_node = count("GPUS_ON_NODE") or count("GPUS_PER_NODE")
    if "NNODES" not in counts:
        nodes = _ratio(tasks, tasks_per_node) or _ratio(gpus, per_node)
    gpus = gpus or _product(nodes, per_node)
    if "NTASKS_PER_NODE" in counts and "NTASKS" not in counts:
        tasks = _product(nodes, tasks_per_node)
    elif "NTASKS_PER_GPU" in counts and "NTASKS" not in counts:
        tasks = _product(gpus, count("NTASKS_PER_GPU"))
    elif "NTASKS" not in counts:
        tasks = _ratio(gpus, count("GPUS_PER_TASK")) or nodes
    gpus = gpus or _product(tasks, count("GPUS_PER_TASK"))
    return Allocation(nodes, tasks, per_node or _ratio(gpus, nodes))


def _count(value: str) -> int | None:
    """Of `8`, `h100:8` or `8-8`."""
    return int(found[1]) if (found := _COUNT.fullmatch(value)) else None


def _product(one: int | None, other: int | None) -> int | None:
    return one * other if one and other else None


def _ratio(total: int | None, each: int | None) -> int | None:
    return total // each if total and each and total % each == 0 else None
