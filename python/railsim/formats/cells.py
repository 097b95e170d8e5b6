"""The headers, counts and times in the cells of people's tables."""

import re
from collections.abc import Container
from datetime import UTC, datetime

from railsim._base.checks import shown
from railsim._base.errors import InputError
from railsim._base.sheets import split_unit
from railsim._base.units import parse_time

_CLOCK = re.compile(r"(?:(\d{1,6})-)?(?:(\d{1,6}):)?(\d{1,6}):(\d\d(?:\.\d{1,9})?)")
_COUNT = re.compile(r"(\d{1,9})(\.0+)?")
_DATE = re.compile(r"\d{1,4}[-/. ](?:\d\d?|[A-Za-z]{3})[-/. ]\d\d")


def header_word(header: str, known: Container[str]) -> str:
    """The header without its unit of time, its letter case and its separators."""
    whole, bare = (re.sub(r"[\W_]", "", one).lower() for one in (header, split_unit(header)[0]))
    return whole if whole in known or not _is_unit(split_unit(header)[1]) else bare


def count_in(name: str, text: str | None) -> int:
    """It refuses 1.000, whose point may mark thousands."""
    if not (match := _COUNT.fullmatch(text or "")) or len(match[2] or "") == 4:
        raise InputError(f"{shown(name, text)} is no count. Use plain digits, such as 1024.")
    return int(match[1])


def is_date(text: str) -> bool:
    return bool(_DATE.match(text))


def seconds_in(name: str, text: str | None, unit: str) -> float:
    """From a number, a time with its unit, Slurm's days-hours:minutes:seconds, or an ISO date."""
    text = text or ""
    if clock := _CLOCK.fullmatch(text):
        scales = (86_400, 3600, 60, 1)
        return sum(float(part or 0) * by for part, by in zip(clock.groups(), scales, strict=True))
    if not is_date(text):
        return parse_time(name, text + unit * (text[-1:].isdigit() and _is_unit(unit)))
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(
            f"{shown(name, text)} is no ISO date. Write 2026-01-31T12:00:00."
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _is_unit(text: str) -> bool:
    try:
        return parse_time("unit", f"1{text}") > 0 and not text[:1].isdigit()
    except InputError:
        return False
