"""Reads a column of times in a user's table: numbers, times with units, clock times and dates."""

import re
from array import array
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
from numpy.typing import ArrayLike

from railsim._base.checks import shown
from railsim._base.columns import floats
from railsim._base.errors import InputError
from railsim._base.units import DAY, parse_time, seconds_per
from railsim.formats.cells import TableHeader

_CLOCK = re.compile(
    r"(?:(?P<days>\d{1,6})-)?(?P<first>\d{1,6}):(?P<second>\d\d)(?::(?P<third>\d\d))?"
    r"(?P<fraction>\.\d{1,9})?"
)
_DATE = re.compile(r"\d{1,4}[-/. ](?:\d\d?|[A-Za-z]{3})[-/. ]\d\d")
_TIME_OF_DAY = re.compile(r"[ T](?=\d\d?:\d\d)")
# Other ways to write a day. 01/05/2026 is not among them, since either number may be the month.
_DAY_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d %b %Y", "%d-%b-%Y")
# A spreadsheet's serial date counts the days since 1900. This range spans the years 2010 to 2039.
_FIRST_SERIAL = 40_179
_LAST_SERIAL = 51_136
# Seconds since 1970 have had ten digits since 2001.
_MIN_EPOCH_SECONDS = 1e9
_EPOCH_IN_MS = re.compile(r"1\d{12}")


class TimeColumn:
    """Reads a column's cells as seconds. Afterwards it can check the column's numbers as a whole.

    A time such as 1:30 may start with hours or with minutes. `clock_unit` says which, "h" or "min",
    if the program that wrote the table is known. Otherwise the header's unit must say.
    """

    def __init__(self, header: TableHeader, clock_unit: str = "") -> None:
        self.header = header
        self._clock_unit = seconds_per(clock_unit or header.unit)
        self._seconds = array("d")
        self._has_dates = False
        self._has_unit = bool(header.unit)

    def read(self, text: str) -> float:
        """Reads the next cell. A date becomes the seconds since 1970."""
        is_date = bool(_DATE.match(text))
        seconds = self._read_date(text) if is_date else self._read_duration(text)
        if self._seconds and is_date != self._has_dates:
            raise InputError(
                f"the column mixes dates and plain times, at {self._shown(text)}. Use one of them "
                "throughout."
            )
        self._has_dates = is_date
        self._seconds.append(seconds)
        return seconds

    def _read_date(self, text: str) -> float:
        for spelling in _iso_spellings(text):
            with suppress(ValueError):
                moment = datetime.fromisoformat(spelling)
                return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        raise InputError(f"{self._shown(text)} is not an ISO date. Write 2026-01-31T12:00:00.")

    def _read_duration(self, text: str) -> float:
        if clock := _CLOCK.fullmatch(text):
            self._has_unit = True
            return self._read_clock(clock)
        if not self.header.unit and _EPOCH_IN_MS.fullmatch(text):
            raise InputError(
                f"{self._shown(text)} is too large for seconds. If it counts milliseconds, name "
                f"the column {self._header_with_unit('ms')}."
            )
        is_bare_number = not text[-1:].isalpha()
        self._has_unit |= not is_bare_number
        return parse_time(
            self.header.text[:40], text + self.header.unit if is_bare_number else text
        )

    def _read_clock(self, clock: re.Match[str]) -> float:
        """Reads a time with colons. `first_unit` is the seconds in one unit of its first part."""
        days, first, second, third, fraction = clock.groups()
        if days or third:
            first_unit = 3600.0
        elif fraction:
            first_unit = 60.0
        elif self._clock_unit in (60.0, 3600.0):
            first_unit = self._clock_unit
        else:
            raise InputError(
                f"{self._shown(clock.group())} may be hours and minutes, or minutes and seconds. "
                f"Write all three, or name the column {self._header_with_unit('h')} or "
                f"{self._header_with_unit('min')}."
            )
        seconds = int(third or 0) + float(fraction or 0)
        return int(days or 0) * DAY + (60 * int(first) + int(second)) * (first_unit / 60) + seconds

    def holds_dates(self) -> bool:
        """Whether the cells read so far are dates: text, seconds since 1970, or serial days.

        Numbers with no unit are refused if they could be either seconds or serial days.
        """
        seconds = floats(self._seconds)
        if self._has_dates or not seconds.size:
            return self._has_dates
        if not self._has_unit and could_be_serial_dates(seconds):
            raise InputError(
                f"{self.header.text[:40]} holds numbers such as {seconds[0]:.10g}, which may be a "
                f"spreadsheet's serial dates. If they are, name the column "
                f"{self._header_with_unit('days')} or save it as 2026-01-31 12:00:00. If they are "
                f"seconds, name it {self._header_with_unit('s')}."
            )
        # Serial dates under a header whose unit is days also come to more seconds than this.
        return bool(seconds.min() >= _MIN_EPOCH_SECONDS)

    def refuse_fractions_of_a_day(self) -> None:
        """Refuses durations that a spreadsheet has turned from 12:00:00 into 0.5."""
        seconds = floats(self._seconds)
        if not self._has_unit and (seconds % 1).any() and seconds.max() < 60:
            raise InputError(
                f"{self.header.text[:40]} is at most {seconds.max():g}, which may be in days, as a "
                f"spreadsheet saves times. Name the column {self._header_with_unit('days')} or "
                f"{self._header_with_unit('s')}, or give it another unit."
            )

    def _shown(self, text: str) -> str:
        return shown(self.header.text[:40], text)

    def _header_with_unit(self, unit: str) -> str:
        return repr(f"{self.header.text[:40]} ({unit})")


def _iso_spellings(text: str) -> Iterator[str]:
    """Yields the text itself, and then its ISO spelling if its day has another known format."""
    yield text
    day, *times = _TIME_OF_DAY.split(text.removesuffix(" UTC"), maxsplit=1)
    time = re.sub(r"^\d:", r"0\g<0>", times[0]) if times else "00:00"
    for day_format in _DAY_FORMATS:
        with suppress(ValueError):
            yield f"{datetime.strptime(day, day_format).date()}T{time}"


def could_be_serial_dates(numbers: ArrayLike) -> bool:
    """Whether the numbers look like a spreadsheet's serial dates.

    Only the smaller half is tested, since a row of totals may be among the largest numbers.
    """
    smallest, median = np.quantile(floats(numbers), [0, 0.5], method="lower")
    return bool(smallest >= _FIRST_SERIAL and median < _LAST_SERIAL)


def serial_date_notes(arrivals: ArrayLike) -> tuple[str, ...]:
    """Returns a note if the arrivals in a table in memory look like serial dates.

    They are not refused as they are in a file, since railsim's own tables hold plain seconds.
    """
    if not could_be_serial_dates(arrivals):
        return ()
    return (
        "The arrivals are read as seconds, though they look like a spreadsheet's serial dates. If "
        "they are dates, multiply them by 86,400.",
    )
