"""Splits a Slurm configuration file into statements, by the rules of Slurm's parse_config.c."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from railsim._base.errors import InputError
from railsim._base.files import errors_located_at, read_text

MAX_INCLUDES = 100
_COMMENT = re.compile(r"(?<!\\)#.*")
_INCLUDE = re.compile(r"include\s++(?P<file>\S++)", re.IGNORECASE)
_PAIR = re.compile(
    r'\s*+(?P<key>[\w.]++)\s*+=(?:\s*+(?![\w.]++=)(?:"(?P<quoted>[^"]*+)"|(?P<bare>\S++)))?'
)


class SlurmStatement(NamedTuple):
    """A line of `Key=value` pairs."""

    location: str
    """The file and the line number, for error messages."""
    values: dict[str, str]
    """The values by key. A key keeps the letter case that it is written in."""


def statements(path: Path, text: str) -> Iterator[SlurmStatement]:
    """Yields the statements of a file and of its includes. Text above the first is skipped."""
    return _statements(path, text, included=[])


def _statements(path: Path, text: str, included: list[Path]) -> Iterator[SlurmStatement]:
    has_begun = False
    for number, line in _logical_lines(path, text):
        location = f"{path}, line {number}"
        if include := _INCLUDE.fullmatch(line):
            other = path.parent / include["file"]
            with errors_located_at(location):
                content = _included_text(other, included)
            yield from _statements(other, content, included)
        elif has_begun or _PAIR.match(line):
            has_begun = True
            with errors_located_at(location):
                values = _values(line)
            yield SlurmStatement(location, values)


def _logical_lines(path: Path, text: str) -> Iterator[tuple[int, str]]:
    """Yields numbered lines without comments. A line that ends in a backslash is continued."""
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
        key = pair["key"]
        if key.lower() in map(str.lower, values):
            raise InputError(f"{key[:40]} is given twice. Keep one.")
        values[key] = pair["quoted"] or pair["bare"] or ""
        end = pair.end()
    return values
