"""What is particular to the output of Slurm's `sacct`: its unquoted cells, job ids and TRES."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import combinations_with_replacement, islice

from railsim._base.checks import shown
from railsim._base.errors import InputError
from railsim._base.sheets import Sheet

# Left to itself, sacct lists only the caller's jobs since midnight, and a requeued job's last run.
COMMAND = (
    "sacct --allusers --allocations --duplicates --parsable2 --starttime=now-30days --endtime=now "
    "--format=JobID,Submit,Start,End,Elapsed,AllocTRES,State"
)
# The fields that hold whatever a user typed. Constraints has "|" for "or".
_FREE_TEXT = {"jobname", "comment", "admincomment", "systemcomment", "constraints", "extra"}
_FREE_TEXT |= {"submitline", "workdir", "stdin", "stdout", "stderr", "wckey", "container"}
_LISTS = {"alloctres", "reqtres", "allocgres", "nodelist"}
_TIME = r"\d[\d:T .+-]*|Unknown|None|INVALID"
_FORMS = {
    field: re.compile(form, re.IGNORECASE)
    for fields, form in {
        "jobid jobidraw": r"\d.*",
        "submit eligible start end elapsed elapsedraw": _TIME,
        "alloctres reqtres": r"([^\s=,]+=[^\s=,]+(,(?=.)|$))*",
        "state": r"[A-Z_]+( by \d+)?\+?",
    }.items()
    for field in fields.split()
}
_MAX_READINGS = 10_000
_GPU_ENTRY = re.compile(r"(?:gres/)?gpu(?::(?P<type>[^=:]+))?[=:](?P<count>\d{1,9})")
_PART = re.compile(r"(\d+)\+\d+")


class Unquoted:
    """Splits a line of sacct's, in which a job's name may hold quotes and the separator itself."""

    def __init__(self, headers: Sequence[str], separator: str) -> None:
        self._fields, self._separator = [header.lower() for header in headers], separator
        free = _FREE_TEXT | _LISTS if separator == "," else _FREE_TEXT
        self._free = [column for column, field in enumerate(self._fields) if field in free]

    def __call__(self, line: str) -> list[str]:
        pieces = line.split(self._separator)
        surplus = len(pieces) - len(self._fields)
        if not surplus:
            return [piece.strip() for piece in pieces]
        counted = f"there are {len(self._fields)} columns, and this line has {len(pieces)}"
        if surplus < 0:
            raise InputError(
                f"{counted}. The file is cut short, or a name holds a line break. Use {COMMAND}."
            )
        readings = [*islice(self._readings(pieces, surplus), _MAX_READINGS)]
        sound = {known: cells for cells in readings if (known := self._known_cells(cells))}
        if len(sound) != 1 or len(readings) == _MAX_READINGS:
            raise InputError(
                f"{counted}. It is not clear which holds the {self._separator!r}. Leave the "
                f"columns of free text out, as in {COMMAND}."
            )
        return sound.popitem()[1]

    def _readings(self, pieces: list[str], surplus: int) -> Iterator[list[str]]:
        """Each way to give the surplus separators to the columns of free text."""
        for owners in combinations_with_replacement(self._free, surplus):
            remaining = iter(pieces)
            yield [
                self._separator.join(islice(remaining, 1 + owners.count(column))).strip()
                for column in range(len(self._fields))
            ]

    def _known_cells(self, cells: list[str]) -> tuple[str, ...]:
        """The cells whose form is known, or none if any of them has another form."""
        known = [pair for pair in zip(self._fields, cells, strict=True) if pair[0] in _FORMS]
        is_sound = all(_FORMS[field].fullmatch(cell) for field, cell in known)
        return tuple(cell for _, cell in known) if is_sound else ()


def is_as_printed(text: str, sheet: Sheet) -> bool:
    """Whether the text is sacct's own. A spreadsheet quotes the header, or the lists in commas."""
    has_quoted_lists = sheet.separator == "," and bool(re.search(r'(?m)(^|,) ?"[\w/:]+[=:]', text))
    return not (sheet.has_quoted_header or has_quoted_lists)


@lru_cache(maxsize=4096)
def tres_gpus(name: str, text: str) -> int:
    """The GPUs in a list of resources. Slurm gives them once in all, once by type, or both."""
    total, by_type = None, 0
    for entry in re.sub(r"\([^()]*\)", "", text.lower()).replace(" ", "").split(","):
        if gpus := _GPU_ENTRY.fullmatch(entry):
            if gpus["type"]:
                by_type += int(gpus["count"])
            else:
                total = int(gpus["count"])
        elif re.match(r"(gres/)?gpu\b", entry) or (entry and not re.search(r"[=:].", entry)):
            raise InputError(
                f"{shown(name, text)} is no list of resources such as cpu=8,gres/gpu=8. Check "
                "that the file is whole."
            )
    return by_type if total is None else total


def is_step(job_id: str) -> bool:
    """Such as 103.batch or 103_2.0, whose GPUs are among those of its job."""
    return "." in job_id


def heterogeneous_job(job_id: str) -> str | None:
    """The job 103, of which 103+0 and 103+1 are parts."""
    part = _PART.fullmatch(job_id)
    return part[1] if part else None
