"""Reads what is special about the output of Slurm's `sacct`: unquoted cells, job ids and TRES."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import combinations_with_replacement, islice

from railsim._base.checks import shown
from railsim._base.errors import InputError
from railsim._base.sheets import Sheet

# By default, sacct lists only the caller's jobs since midnight, and a requeued job's last run.
COMMAND = (
    "sacct --allusers --allocations --duplicates --parsable2 --starttime=now-30days --endtime=now "
    "--format=JobID,Submit,Start,End,Elapsed,AllocTRES,State"
)
# These fields hold whatever a user typed, which may include the separator.
# Constraints uses "|" for "or".
_FREE_TEXT = {"jobname", "comment", "admincomment", "systemcomment", "constraints", "extra"}
_FREE_TEXT |= {"submitline", "workdir", "stdin", "stdout", "stderr", "wckey", "container"}
_COMMA_LISTS = {"alloctres", "reqtres", "allocgres", "nodelist"}
_TIME = r"\d[\d:T .+-]*|Unknown|None|INVALID"
_CELL_FORMATS = {
    field: re.compile(pattern, re.IGNORECASE)
    for fields, pattern in {
        "jobid jobidraw": r"\d.*",
        "submit eligible start end elapsed elapsedraw": _TIME,
        "alloctres reqtres": r"([^\s=,]+=[^\s=,]+(,(?=.)|$))*",
        "state": r"[A-Z_]+( by \d+)?\+?",
    }.items()
    for field in fields.split()
}
_MAX_SPLITS = 10_000
_GPU_ENTRY = re.compile(r"(?:gres/)?gpu(?::(?P<type>[^=:]+))?[=:](?P<count>\d{1,9})")
_HETEROGENEOUS_PART = re.compile(r"(?P<job>\d+)\+\d+")


class SacctLineSplitter:
    """Splits a line of sacct's output, in which a job's name may hold quotes and the separator.

    If a line has too many separators, it tries each way to assign them to the columns of free text.
    It keeps the splits whose ids, times, resources and state look valid, and those must all agree.
    """

    def __init__(self, headers: Sequence[str], separator: str) -> None:
        self._fields = [header.lower() for header in headers]
        self._separator = separator
        free_text = _FREE_TEXT | _COMMA_LISTS if separator == "," else _FREE_TEXT
        self._free_text_columns = [
            column for column, field in enumerate(self._fields) if field in free_text
        ]

    def __call__(self, line: str) -> list[str]:
        pieces = line.split(self._separator)
        surplus = len(pieces) - len(self._fields)
        if not surplus:
            return [piece.strip() for piece in pieces]
        problem = f"there are {len(self._fields)} columns, and this line has {len(pieces)}"
        if surplus < 0:
            raise InputError(
                f"{problem}. The file is cut short, or a name holds a line break. Use {COMMAND}."
            )
        splits = [*islice(self._possible_splits(pieces, surplus), _MAX_SPLITS)]
        valid_splits = {
            fixed_cells: cells
            for cells in splits
            if (fixed_cells := self._fixed_format_cells(cells))
        }
        if len(valid_splits) != 1 or len(splits) == _MAX_SPLITS:
            raise InputError(
                f"{problem}. It is not clear which column holds the {self._separator!r}. Leave the "
                f"columns of free text out, as in {COMMAND}."
            )
        return next(iter(valid_splits.values()))

    def _possible_splits(self, pieces: list[str], surplus: int) -> Iterator[list[str]]:
        """Yields the cells for each way to assign the surplus separators to free-text columns."""
        for owners in combinations_with_replacement(self._free_text_columns, surplus):
            remaining = iter(pieces)
            yield [
                self._separator.join(islice(remaining, 1 + owners.count(column))).strip()
                for column in range(len(self._fields))
            ]

    def _fixed_format_cells(self, cells: list[str]) -> tuple[str, ...]:
        """Returns the cells that have a fixed format, or an empty tuple if any is invalid."""
        fixed_cells = [
            (field, cell)
            for field, cell in zip(self._fields, cells, strict=True)
            if field in _CELL_FORMATS
        ]
        is_valid = all(_CELL_FORMATS[field].fullmatch(cell) for field, cell in fixed_cells)
        return tuple(cell for _, cell in fixed_cells) if is_valid else ()


def is_raw_output(text: str, sheet: Sheet) -> bool:
    """Whether the text is just as sacct printed it.

    A spreadsheet that saves it puts quotes around the header, or around the lists that have commas.
    """
    has_quoted_lists = sheet.separator == "," and bool(re.search(r'(?m)(^|,) ?"[\w/:]+[=:]', text))
    return not (sheet.has_quoted_header or has_quoted_lists)


@lru_cache(maxsize=4096)
def tres_gpus(name: str, text: str) -> int:
    """Counts the GPUs in a list of resources (TRES). Slurm lists a total, each type, or both."""
    total = None
    by_type = 0
    for entry in re.sub(r"\([^()]*\)", "", text.lower()).replace(" ", "").split(","):
        if gpus := _GPU_ENTRY.fullmatch(entry):
            if gpus["type"]:
                by_type += int(gpus["count"])
            else:
                total = int(gpus["count"])
        elif re.match(r"(gres/)?gpu\b", entry) or (entry and not re.search(r"[=:].", entry)):
            raise InputError(
                f"{shown(name, text)} is not a list of resources such as cpu=8,gres/gpu=8. Check "
                "that the file is whole."
            )
    return by_type if total is None else total


def is_step(job_id: str) -> bool:
    """Whether an id is a step's, such as 103.batch or 103_2.0. A step uses its job's GPUs."""
    return "." in job_id


def heterogeneous_job(job_id: str) -> str | None:
    """Returns the job of which an id is a part, such as 103 for 103+0, or None for any other id."""
    part = _HETEROGENEOUS_PART.fullmatch(job_id)
    return part["job"] if part else None
