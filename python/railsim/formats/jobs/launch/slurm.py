"""Works out Slurm's allocation and variables from the options of `sbatch` and `srun`."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

COMMANDS = ("srun", "sbatch", "salloc")
_VARIABLE_BY_OPTION = {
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
_ALIASES = {"SLURM_NNODES": "SLURM_JOB_NUM_NODES", "SLURM_NTASKS": "SLURM_NPROCS"}
VARIABLE_NAMES = (*dict.fromkeys(_VARIABLE_BY_OPTION.values()), *_ALIASES.values())
_OPTION = re.compile(r"(?P<name>--[\w-]+|-[A-Za-z])=?(?P<value>.*)", re.DOTALL)
_PROGRAM = re.compile(
    r"(?:ba|z)?sh|python[\d.]*|torchrun|mpirun|singularity|apptainer|numactl|nsys"
)
_HEADER = re.compile(r"(?:[ \t]*+(?:#.*)?\n)*+")
_COUNT = re.compile(r"(?:[A-Za-z][\w.-]*:)*(?P<count>[1-9]\d{0,8})(?:-(?P=count))?")
_GPU_RESOURCE = re.compile(r"(?:^|,)(?:gres[:/])?gpu(?P<type_and_count>:[^,]*|)(?:,|$)")


class SlurmAllocation(NamedTuple):
    """The size of a Slurm job. A count is None if the job's options do not settle it."""

    nodes: int | None
    tasks: int | None
    gpus_per_node: int | None


def directives(script: str) -> list[str]:
    """Returns the options on `#SBATCH` lines. Slurm reads them only above the first command."""
    header = next(_HEADER.finditer(script)).group()
    lines = re.findall(r"^#SBATCH\s([^#\n]*)", header, re.MULTILINE)
    return " ".join(lines).replace('"', "").replace("'", "").split()


def command_options(words: Sequence[str]) -> list[str]:
    """Returns the words after the last Slurm command, up to the program that the command runs."""
    names = [word.rpartition("/")[2] for word in words]
    commands = [index for index, name in enumerate(names) if name in COMMANDS]
    if not commands:
        return []
    start = commands[-1] + 1
    programs = (index for index in range(start, len(names)) if _PROGRAM.fullmatch(names[index]))
    return list(words[start : next(programs, len(names))])


def requested_variables(options: Sequence[str]) -> dict[str, str]:
    """Returns the variables that the options state directly."""
    requested = {}
    for word, next_word in pairwise([*options, ""]):
        if (option := _OPTION.fullmatch(word)) and (
            name := _VARIABLE_BY_OPTION.get(option["name"])
        ):
            value = option["value"] or next_word
            if option["name"] != "--gres":
                requested[name] = value
            elif gpus := _GPU_RESOURCE.search(value):
                last_part = gpus["type_and_count"].rpartition(":")[2]
                # `gpu` and `gpu:h100` have no count, and ask for one GPU.
                requested[name] = "1" if re.fullmatch(r"([A-Za-z]\w*)?", last_part) else last_part
    # Each part of a heterogeneous job has its own counts, so no single count is valid.
    is_heterogeneous = {"hetjob", "packjob", ":"} & set(options)
    return dict.fromkeys(requested, "several") if is_heterogeneous else requested


def with_overrides(job: Mapping[str, str], overrides: Mapping[str, str]) -> dict[str, str]:
    """Returns a job's variables after `srun`'s options or a user's values override some."""
    changes = {name: overrides[alias] for name, alias in _ALIASES.items() if alias in overrides}
    changes |= {
        name: value for name, value in overrides.items() if name in _VARIABLE_BY_OPTION.values()
    }
    variables = {
        name: value for name, value in job.items() if name in _VARIABLE_BY_OPTION.values()
    } | changes
    # The job's total of tasks is out of date if the counts that it came from have changed.
    changed_factors = {"SLURM_NNODES", "SLURM_NTASKS_PER_NODE"} & changes.keys()
    is_resized = any(job.get(name) != changes[name] for name in changed_factors)
    if is_resized and "SLURM_NTASKS" not in changes and "SLURM_NTASKS_PER_NODE" in variables:
        variables.pop("SLURM_NTASKS", None)
    size = allocation(variables)
    derived_counts = {"SLURM_NNODES": size.nodes, "SLURM_GPUS_ON_NODE": size.gpus_per_node}
    if any("NTASKS" in name for name in variables):
        derived_counts["SLURM_NTASKS"] = size.tasks
    variables |= {name: str(count) for name, count in derived_counts.items() if count}
    aliases = {alias: variables[name] for name, alias in _ALIASES.items() if name in variables}
    return variables | aliases


def allocation(variables: Mapping[str, str]) -> SlurmAllocation:
    """Derives the counts that Slurm's variables do not state from the counts that they do."""
    counts = {name.removeprefix("SLURM_"): _parse_count(value) for name, value in variables.items()}
    count = counts.get
    nodes = count("NNODES")
    tasks = count("NTASKS")
    gpus = count("GPUS")
    tasks_per_node = count("NTASKS_PER_NODE")
    gpus_per_node = count("GPUS_ON_NODE") or count("GPUS_PER_NODE")
    if "NNODES" not in counts:
        nodes = _exact_quotient(tasks, tasks_per_node) or _exact_quotient(gpus, gpus_per_node)
    gpus = gpus or _product(nodes, gpus_per_node)
    if "NTASKS_PER_NODE" in counts and "NTASKS" not in counts:
        tasks = _product(nodes, tasks_per_node)
    elif "NTASKS_PER_GPU" in counts and "NTASKS" not in counts:
        tasks = _product(gpus, count("NTASKS_PER_GPU"))
    elif "NTASKS" not in counts:
        tasks = _exact_quotient(gpus, count("GPUS_PER_TASK")) or nodes
    gpus = gpus or _product(tasks, count("GPUS_PER_TASK"))
    return SlurmAllocation(nodes, tasks, gpus_per_node or _exact_quotient(gpus, nodes))


def _parse_count(value: str) -> int | None:
    """Reads a count that is written as `8`, `h100:8` or `8-8`."""
    return int(match["count"]) if (match := _COUNT.fullmatch(value)) else None


def _product(first: int | None, second: int | None) -> int | None:
    return first * second if first and second else None


def _exact_quotient(total: int | None, divisor: int | None) -> int | None:
    return total // divisor if total and divisor and total % divisor == 0 else None
