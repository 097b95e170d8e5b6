"""Slurm's host lists, such as `rack[1-2]-node[01-18],login0`."""

import math
import re
from itertools import product

from railsim._base.checks import bounded_list, is_list, string
from railsim._base.errors import InputError

MAX_NAMES = 65_536
"""In one list. Slurm allows as many in one range."""
_MAX_NAME_LENGTH = 255
_MAX_DIGITS = 18
_PATTERN = re.compile(r"(?:[^\[\],\s]++|\[[^\[\]]*+\])++")
_BRACKETS = re.compile(r"\[([^\[\]]*+)\]")
_RANGE = re.compile(rf"\s*([0-9]{{1,{_MAX_DIGITS}}})(?:-([0-9]{{1,{_MAX_DIGITS}}}))?\s*")


def expand(host_list: str) -> list[str]:
    """The names in a list, each once. They are counted before any is made."""
    if _PATTERN.sub("", host_list).replace(",", "").strip():
        raise InputError(
            f"The brackets of {host_list[:80]!r} do not pair up. If the file was cut short, copy "
            "it again."
        )
    patterns, count = [], 0
    for pattern in _PATTERN.findall(host_list):
        parts = _BRACKETS.split(pattern)
        brackets = [[_range(one) for one in inside.split(",")] for inside in parts[1::2]]
        digits = sum(max(max(width, len(str(n[-1]))) for n, width in one) for one in brackets)
        if sum(map(len, parts[::2])) + digits > _MAX_NAME_LENGTH:
            raise InputError(
                f"The name {pattern[:40]!r}... is longer than the limit of {_MAX_NAME_LENGTH}."
            )
        count += math.prod(sum(len(numbers) for numbers, _ in one) for one in brackets)
        if count > MAX_NAMES:
            raise InputError(
                f"{host_list[:80]!r} expands to more than the limit of {MAX_NAMES:,} names. Check "
                "its ranges."
            )
        patterns.append((parts[::2], brackets))
    names = []
    for texts, brackets in patterns:
        choices = [[f"{n:0{width}}" for numbers, width in one for n in numbers] for one in brackets]
        for chosen in product(*choices):
            names.append("".join(a + b for a, b in zip(texts, (*chosen, ""), strict=True)))
    return list(dict.fromkeys(names))


def names_given(option: str, given: object) -> list[str] | None:
    """The names in an option that takes a host list, or a list of those."""
    if given is None:
        return None
    entries = bounded_list(option, given, MAX_NAMES) if is_list(given) else [given]
    names = expand(",".join(string(option, one) for one in entries))
    if not names:
        raise InputError(f"{option} is empty. Give names, or leave it out.")
    return names


def natural_order(name: str) -> list[tuple[int, str]]:
    """A key that sorts node2 before node10."""
    parts = re.findall(rf"[0-9]{{1,{_MAX_DIGITS}}}|[^0-9]+", name.lower())
    return [(int(part), "") if part[0] in "0123456789" else (-1, part) for part in parts]


def name_pattern(name: str) -> str:
    """What is left of a name without its numbers. Hosts of one kind usually share it."""
    return re.sub(r"[0-9]+", "#", name.lower())


def some_names(names: list[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def _range(text: str) -> tuple[range, int]:
    """Its numbers, and the width that zeros pad them to: that of the first as it is written."""
    found = _RANGE.fullmatch(text)
    if not found or int(found[1]) > int(found[2] or found[1]):
        raise InputError(f"[{text[:40]}] is no range. Use rising numbers, as in node[01-18,20].")
    return range(int(found[1]), int(found[2] or found[1]) + 1), len(found[1])
