"""The statements of a Slurm configuration file, read by the rules of Slurm's parse_config.c."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from railsim._base.errors import InputError
from railsim._base.files import errors_located_at, read_text

MAX_INCLUDES = 100
_COMMENT = re.compile(r"(?<!\\)#.*")
_INCLUDE = re.compile(r"include\s++(\S++)", re.IGNORECASE)
_PAIR = re.compile(r'\s*+([\w.]++)\s*+=(?:\s*+(?![\w.]++=)(?:"([^"]*+)"|(\S++)))?')


class Statement(NamedTuple):
    place: str
    """Its file and line."""
    values: dict[str, str]
    """By key, as the key is written."""


def statements(path: Path, text: str) -> Iterator[Statement]:
    """Those of a file and of the files that it includes. A title above them is passed over."""
    return _statements(path, text, included=[])


def _statements(path: Path, text: str, included: list[Path]) -> Iterator[Statement]:
    has_begun = False
    for number, line in _whole_lines(path, text):
        place = f"{path}, line {number}"
        if include := _INCLUDE.fullmatch(line):
            other = path.parent / include[1]
            with errors_located_at(place):
                content = _included_text(other, included)
            yield from _statements(other, content, included)
        elif has_begun or _PAIR.match(line):
            has_begun = True
            with errors_located_at(place):
                values = _values(line)
            yield Statement(place, values)


def _whole_lines(path: Path, text: str) -> Iterator[tuple[int, str]]:
    """Lines without their comments, each joined to those that a backslash continues it on."""
    parts: list[str] = []
    lines = text.rstrip().split("\n")
    for number, line in enumerate(lines, start=1):
        content = _COMMENT.sub("", line).rstrip()
        parts.append(content.removesuffix("\\"))
        if not content.endswith("\\"):
            if whole := "".join(parts).strip():
                yield number - len(parts) + 1, whole
            parts = []
    if parts:
        raise InputError(
            f"{path}, line {len(lines)}: The line is continued, but the file ends here. If it was "
            "cut short, copy it again."
        )


def _included_text(path: Path, included: list[Path]) -> str:
    included.append(path)
    if len(included) > MAX_INCLUDES:
        raise InputError(
            f"More than the limit of {MAX_INCLUDES} files are included. Check that {path.name} "
            "does not include itself."
        )
    if not path.is_file():
        raise InputError(
            f"The included file {path} is not there. Copy it too, or give the output of "
            "scontrol show topology."
        )
    return read_text(path)


def _values(line: str) -> dict[str, str]:
    values: dict[str, str] = {}
    end = 0
    while end < len(line):
        if not (pair := _PAIR.match(line, end)):
            raise InputError(
                f"{line[end:].strip()[:40]!r} is not of the form Key=value. A list has no spaces "
                "in it. If the file was cut short, copy it again."
            )
        if pair[1].lower() in map(str.lower, values):
            raise InputError(f"{pair[1][:40]} is given twice. Keep one.")
        values[pair[1]], end = pair[2] or pair[3] or "", pair.end()
    return values
