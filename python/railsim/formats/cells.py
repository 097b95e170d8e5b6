"""Reads the column headers and the counts in a user's table."""

import re
from collections.abc import Container
from typing import NamedTuple

from railsim._base.checks import shown
from railsim._base.errors import InputError
from railsim._base.units import seconds_per

_COUNT = re.compile(r"(?P<digits>\d{1,9})(?:\.(?P<zeros>0+))?")
_WITH_AN_EXPONENT = re.compile(r"\d(\.\d{1,15})?[eE]\+?0?\d")


class TableHeader(NamedTuple):
    """A column's header. `Submit time (min)` has the key "submittime" and the unit "min"."""

    text: str
    key: str
    unit: str = ""

    @staticmethod
    def parse(text: str, known_keys: Container[str]) -> "TableHeader":
        """Splits a unit of time off the end of a header, unless the whole header is a known key."""
        words = re.findall(r"[^\W_]+", text[:200].lower())
        if words[-1:] == ["utc"]:
            words.pop()
        if "".join(words) in known_keys or len(words) < 2 or not seconds_per(words[-1]):
            return TableHeader(text, "".join(words))
        *name, unit = words
        return TableHeader(text, "".join(name[:-1] if name[-1] == "in" else name), unit)


def parse_count(name: str, text: str | None) -> int:
    """Reads a count such as 8, 8.0 or 1e3. It refuses 1.000, where the point may mark thousands."""
    if text and _WITH_AN_EXPONENT.fullmatch(text) and float(text).is_integer():
        return int(float(text))
    match = _COUNT.fullmatch(text or "")
    if not match or match["zeros"] == "000":
        raise InputError(f"{shown(name, text)} is not a count. Use plain digits, such as 1024.")
    return int(match["digits"])
