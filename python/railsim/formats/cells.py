"""The headers and counts in people's tables."""

import re
from collections.abc import Container
from typing import NamedTuple

from railsim._base.checks import shown
from railsim._base.errors import InputError
from railsim._base.units import seconds_per

_COUNT = re.compile(r"(\d{1,9})(\.0+)?")
_WITH_AN_EXPONENT = re.compile(r"\d(\.\d{1,15})?[eE]\+?0?\d")


class Header(NamedTuple):
    """`Submit time (min)` has the word "submittime" and the unit "min"."""

    text: str
    word: str
    unit: str = ""

    @staticmethod
    def of(text: str, known: Container[str]) -> "Header":
        """A last word is a unit of time only if the whole header is none of the `known` words."""
        words = re.findall(r"[^\W_]+", text[:200].lower())
        if words[-1:] == ["utc"]:
            words.pop()
        if "".join(words) in known or len(words) < 2 or not seconds_per(words[-1]):
            return Header(text, "".join(words))
        *name, unit = words
        return Header(text, "".join(name[:-1] if name[-1] == "in" else name), unit)


def count_in(name: str, text: str | None) -> int:
    """It refuses 1.000, whose point may mark thousands."""
    if text and _WITH_AN_EXPONENT.fullmatch(text) and float(text).is_integer():
        return int(float(text))
    if not (match := _COUNT.fullmatch(text or "")) or len(match[2] or "") == 4:
        raise InputError(f"{shown(name, text)} is no count. Use plain digits, such as 1024.")
    return int(match[1])
