"""Expands Slurm's host lists, such as `rack[1-2]-node[01-18],login0`, and sorts host names."""

import math
import re
from itertools import product
from typing import NamedTuple

from railsim._base.checks import bounded_list, is_list, string
from railsim._base.errors import InputError

MAX_NAMES = 65_536
"""The limit on the names in one host list. Slurm has the same limit for one range."""
_MAX_NAME_LENGTH = 255
_MAX_DIGITS = 18
_PATTERN = re.compile(r"(?:[^\[\],\s]++|\[[^\[\]]*+\])++")
_BRACKETS = re.compile(r"\[([^\[\]]*+)\]")
_RANGE = re.compile(
    rf"\s*(?P<first>[0-9]{{1,{_MAX_DIGITS}}})(?:-(?P<last>[0-9]{{1,{_MAX_DIGITS}}}))?\s*"
)


class _PaddedRange(NamedTuple):
    """A range such as `01-18`. Its numbers are padded with zeros to the width of the first."""

    numbers: range
    width: int

    @property
    def most_digits(self) -> int:
        return max(self.width, len(str(self.numbers[-1])))


class _NamePattern(NamedTuple):
    """One entry of a host list, such as `rack[1-2]-node[01-18,20]`."""

    texts: list[str]
    """The text before, between and after the brackets."""
    brackets: list[list[_PaddedRange]]

    @staticmethod
    def parse(pattern: str) -> "_NamePattern":
        parts = _BRACKETS.split(pattern)
        brackets = [[*map(_parse_range, inside.split(","))] for inside in parts[1::2]]
        return _NamePattern(parts[::2], brackets)

    @property
    def longest_name(self) -> int:
        digits = (max(span.most_digits for span in ranges) for ranges in self.brackets)
        return sum(map(len, self.texts)) + sum(digits)

    @property
    def n_names(self) -> int:
        return math.prod(sum(len(span.numbers) for span in ranges) for ranges in self.brackets)

    def names(self) -> list[str]:
        choices = [
            [f"{number:0{span.width}}" for span in ranges for number in span.numbers]
            for ranges in self.brackets
        ]
        return [
            "".join(text + number for text, number in zip(self.texts, (*numbers, ""), strict=True))
            for numbers in product(*choices)
        ]


def expand_host_list(host_list: str) -> list[str]:
    """Lists each name of a host list once. A list past the limit is refused before it is expanded.

    Example:
        >>> expand_host_list("node[08-10],login0")
        ['node08', 'node09', 'node10', 'login0']
    """
    if _PATTERN.sub("", host_list).replace(",", "").strip():
        raise InputError(
            f"The brackets of {host_list[:80]!r} do not pair up. If the file was cut short, copy "
            "it again."
        )
    patterns = []
    count = 0
    for text in _PATTERN.findall(host_list):
        pattern = _NamePattern.parse(text)
        if pattern.longest_name > _MAX_NAME_LENGTH:
            raise InputError(
                f"The name {text[:40]!r}... is longer than the limit of {_MAX_NAME_LENGTH}."
            )
        count += pattern.n_names
        if count > MAX_NAMES:
            raise InputError(
                f"{host_list[:80]!r} expands to more than the limit of {MAX_NAMES:,} names. Check "
                "its ranges."
            )
        patterns.append(pattern)
    return list(dict.fromkeys(name for pattern in patterns for name in pattern.names()))


def names_in_option(option: str, value: object) -> list[str] | None:
    """Expands an option that takes a host list or several host lists. None stays None."""
    if value is None:
        return None
    entries = bounded_list(option, value, MAX_NAMES) if is_list(value) else [value]
    names = expand_host_list(",".join(string(option, entry) for entry in entries))
    if not names:
        raise InputError(f"{option} is empty. Give names, or leave it out.")
    return names


def natural_order(name: str) -> list[tuple[int, str]]:
    """Returns a sort key that puts node2 before node10."""
    parts = re.findall(rf"[0-9]{{1,{_MAX_DIGITS}}}|[^0-9]+", name.lower())
    return [(int(part), "") if part[0] in "0123456789" else (-1, part) for part in parts]


def name_pattern(name: str) -> str:
    """Replaces the numbers in a name with `#`. Hosts of one kind usually share the result."""
    return re.sub(r"[0-9]+", "#", name.lower())


def abbreviated_names(names: list[str], most: int = 4) -> str:
    """Lists the first few names for a message, and counts the rest."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def _parse_range(text: str) -> _PaddedRange:
    if found := _RANGE.fullmatch(text):
        first = int(found["first"])
        last = int(found["last"] or first)
        if first <= last:
            return _PaddedRange(range(first, last + 1), len(found["first"]))
    raise InputError(f"[{text[:40]}] is not a range. Use rising numbers, as in node[01-18,20].")
