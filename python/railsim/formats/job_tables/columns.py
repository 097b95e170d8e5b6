"""Finds the columns of a table of jobs under the names that schedulers and traces give them."""

from collections.abc import Sequence
from dataclasses import dataclass

from railsim._base.errors import InputError
from railsim.formats.cells import Header

REQUIRED = ("arrival", "gpus", "duration")
SLURM_GPUS = ("alloctres", "allocgres", "reqtres")
TOTAL_GPUS = ("gpus", "totalgpus")
# Alibaba's traces give the GPUs of one worker: the spot trace, PAI's tasks and PAI's simulator.
_ALIBABA_WORKERS = {"gpurequest": "workernum", "plangpu": "instnum", "numgpu": "numinst"}
_WORKERS = (*_ALIBABA_WORKERS.values(), "workers", "numworkers", "replicas", "numreplicas")
_WORKERS += ("instances", "numinstances", "pods", "numpod", "numpods")
_NODES = ("nodes", "nodenum", "numnodes", "nnodes")
# The columns that may hold the count by which such GPUs are multiplied.
_GPUS_OF_ONE = {"gpuspernode": _NODES} | dict.fromkeys(
    ["gpusperworker", "gpusperreplica", "gpusperinstance", "gpusperpod"], _WORKERS
)
_OTHER_GPUS = ("gpunum", "numgpus", "gpucount", "ngpus", "numberofgpus", *_ALIBABA_WORKERS)
_STARTS = ("start", "starttime", "scheduledtime")
_ENDS = ("end", "endtime", "finishtime", "deletiontime")
_SUBMITS = ("submit", "submittime", "submitted", "submittedtime", "submissiontime", "creationtime")
# For each field, its headers: the first that a file has is read.
_WORDS = {
    "job": ("job", "jobid", "jobidraw", "id", "name", "jobname"),
    "arrival": ("arrival", "arrivaltime", *_SUBMITS, "eligible", "timestamp", *_STARTS),
    "gpus": (*TOTAL_GPUS, *SLURM_GPUS, *_GPUS_OF_ONE, *_OTHER_GPUS),
    "duration": ("duration", "elapsedraw", "elapsed", "elapsedtime", "runtime", *_ENDS),
    "start": _STARTS,
    "end": _ENDS,
    "state": ("state", "status"),
    "task": ("taskname",),
    **{name: (name,) for name in ("kind", "model", "plan")},
}
_REQUIRED_FIELDS = {word: field for field in REQUIRED for word in _WORDS[field]}


def field_of(header: str) -> str:
    """The required field that a header can give, or else the header itself."""
    return _REQUIRED_FIELDS.get(Header.of(header, _REQUIRED_FIELDS).word, header)


@dataclass(frozen=True)
class JobColumns:
    by_field: dict[str, Header]
    workers: Header | None
    """A count of workers or nodes that bears on the GPUs."""
    is_per_worker: bool
    """Whether the GPUs are known to be those of one worker."""
    is_slurm: bool
    passed_over: list[str]

    @staticmethod
    def of(headers: Sequence[str]) -> "JobColumns":
        parsed = [Header.of(text, _REQUIRED_FIELDS) for text in headers]
        by_word = {header.word: header for header in reversed(parsed)}

        def first(words: Sequence[str]) -> Header | None:
            return next((by_word[word] for word in words if word in by_word), None)

        by_field = {field: found for field, words in _WORDS.items() if (found := first(words))}
        if by_field["duration"].word in _ENDS:
            del by_field["duration"]
            if "start" not in by_field:
                raise InputError("it has an end and no start. Add a start, or a duration.")
        gpus = by_field["gpus"]
        workers = first(_GPUS_OF_ONE.get(gpus.word, _WORKERS if gpus.word in _OTHER_GPUS else ()))
        if gpus.word in _GPUS_OF_ONE and not workers:
            raise InputError(
                f"{gpus.text!r} is not a job's whole count of GPUs. Add a column of "
                f"{'nodes' if gpus.word == 'gpuspernode' else 'workers'}, or one of gpus."
            )
        is_alibaba = bool(workers and _ALIBABA_WORKERS.get(gpus.word) == workers.word)
        read = [*by_field.values(), workers]
        return JobColumns(
            by_field,
            workers,
            is_per_worker=is_alibaba or gpus.word in _GPUS_OF_ONE,
            is_slurm=bool(first(SLURM_GPUS)),
            passed_over=[header.text for header in parsed if header.text and header not in read],
        )
