"""Finds the columns of a table of jobs under the names that schedulers and traces give them."""

from collections.abc import Sequence
from dataclasses import dataclass

from railsim._base.errors import InputError
from railsim.formats.cells import TableHeader

# The tuples below list headers by their keys, as `TableHeader` spells them.
REQUIRED_FIELDS = ("arrival", "gpus", "duration")
SLURM_GPU_KEYS = ("alloctres", "allocgres", "reqtres")
TOTAL_GPU_KEYS = ("gpus", "totalgpus")
# Alibaba's traces give the GPUs of one worker: the spot trace, PAI's tasks and PAI's simulator.
_ALIBABA_WORKERS = {"gpurequest": "workernum", "plangpu": "instnum", "numgpu": "numinst"}
_WORKERS = (*_ALIBABA_WORKERS.values(), "workers", "numworkers", "replicas", "numreplicas")
_WORKERS += ("instances", "numinstances", "pods", "numpod", "numpods")
_NODES = ("nodes", "nodenum", "numnodes", "nnodes")
# A column of GPUs per node or per worker maps to the columns that may count the nodes or workers.
_PER_WORKER_GPUS = {"gpuspernode": _NODES} | dict.fromkeys(
    ["gpusperworker", "gpusperreplica", "gpusperinstance", "gpusperpod"], _WORKERS
)
# These columns may count the GPUs of the whole job, or the GPUs of one worker.
_AMBIGUOUS_GPUS = ("gpunum", "numgpus", "gpucount", "ngpus", "numberofgpus", *_ALIBABA_WORKERS)
_STARTS = ("start", "starttime", "scheduledtime")
_ENDS = ("end", "endtime", "finishtime", "deletiontime")
_SUBMITS = ("submit", "submittime", "submitted", "submittedtime", "submissiontime", "creationtime")
# Each field is read from the first of its headers that the file has.
_KEYS_BY_FIELD = {
    "job": ("job", "jobid", "jobidraw", "id", "name", "jobname"),
    "arrival": ("arrival", "arrivaltime", *_SUBMITS, "eligible", "timestamp", *_STARTS),
    "gpus": (*TOTAL_GPU_KEYS, *SLURM_GPU_KEYS, *_PER_WORKER_GPUS, *_AMBIGUOUS_GPUS),
    "duration": ("duration", "elapsedraw", "elapsed", "elapsedtime", "runtime", *_ENDS),
    "start": _STARTS,
    "end": _ENDS,
    "state": ("state", "status"),
    "task": ("taskname",),
    **{name: (name,) for name in ("kind", "model", "plan")},
}
_REQUIRED_FIELD_BY_KEY = {key: field for field in REQUIRED_FIELDS for key in _KEYS_BY_FIELD[field]}


def field_of(header: str) -> str:
    """Returns the required field that a header can give, or else the header itself."""
    return _REQUIRED_FIELD_BY_KEY.get(TableHeader.parse(header, _REQUIRED_FIELD_BY_KEY).key, header)


@dataclass(frozen=True)
class JobColumns:
    """The columns from which the fields of a job are read."""

    by_field: dict[str, TableHeader]
    workers: TableHeader | None
    """The column that counts the workers or nodes, if the job's GPUs may depend on it."""
    is_per_worker: bool
    """Whether the column of GPUs is known to count the GPUs of a single worker or node."""
    is_slurm: bool
    ignored_headers: list[str]

    @staticmethod
    def find(headers: Sequence[str]) -> "JobColumns":
        parsed = [TableHeader.parse(text, _REQUIRED_FIELD_BY_KEY) for text in headers]
        by_key = {header.key: header for header in reversed(parsed)}

        def first_present(keys: Sequence[str]) -> TableHeader | None:
            return next((by_key[key] for key in keys if key in by_key), None)

        by_field = {
            field: header
            for field, keys in _KEYS_BY_FIELD.items()
            if (header := first_present(keys))
        }
        if by_field["duration"].key in _ENDS:
            del by_field["duration"]
            if "start" not in by_field:
                raise InputError(
                    "the table has an end and no start. Add a column of starts or durations."
                )
        gpus = by_field["gpus"]
        if gpus.key in _AMBIGUOUS_GPUS:
            workers = first_present(_WORKERS)
        else:
            workers = first_present(_PER_WORKER_GPUS.get(gpus.key, ()))
        if gpus.key in _PER_WORKER_GPUS and not workers:
            raise InputError(
                f"{gpus.text!r} is not a job's whole count of GPUs. Add a column of "
                f"{'nodes' if gpus.key == 'gpuspernode' else 'workers'}, or a column of gpus."
            )
        is_alibaba = bool(workers and _ALIBABA_WORKERS.get(gpus.key) == workers.key)
        used = [*by_field.values(), workers]
        return JobColumns(
            by_field,
            workers,
            is_per_worker=is_alibaba or gpus.key in _PER_WORKER_GPUS,
            is_slurm=bool(first_present(SLURM_GPU_KEYS)),
            ignored_headers=[
                header.text for header in parsed if header.text and header not in used
            ],
        )
