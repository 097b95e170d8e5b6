"""The columns of times in people's tables: numbers, units, clocks and dates."""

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
from railsim.formats.cells import Header

_CLOCK = re.compile(r"(?:(\d{1,6})-)?(\d{1,6}):(\d\d)(?::(\d\d))?(\.\d{1,9})?")
_DATE = re.compile(r"\d{1,4}[-/. ](?:\d\d?|[A-Za-z]{3})[-/. ]\d\d")
_TIME_OF_DAY = re.compile(r"[ T](?=\d\d?:\d\d)")
# Other ways to write a day. 01/05/2026 is not among them, since either number may be the month.
_DAYS = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d %b %Y", "%d-%b-%Y")
# A spreadsheet counts days from 1900. These are the years from 2010 to 2039.
_FIRST_SERIAL, _LAST_SERIAL = 40_179, 51_136
# Seconds since 1970 have had ten digits since 2001.
_LEAST_EPOCH = 1e9
_EPOCH_IN_MS = re.compile(r"1\d{12}")


class TimeColumn:
    """Reads a column's cells as seconds, and then judges what its numbers mean as a whole.

    `clock_unit` is the unit of the 1 in a clock of two parts, such as 1:30, where the table's
    writer is known. Otherwise the header must say.
    """

    def __init__(self, header: Header, clock_unit: str = "") -> None:
        self.header = header
        self._clock_unit = seconds_per(clock_unit or header.unit)
        self._seconds = array("d")
        self._has_dates = False
        self._has_unit = bool(header.unit)

    def read(self, text: str) -> float:
        is_date = bool(_DATE.match(text))
        seconds = self._date(text) if is_date else self._span(text)
        if self._seconds and is_date != self._has_dates:
            raise InputError(
                f"it mixes dates and plain times, at {self._shown(text)}. Use one of them "
                "throughout."
            )
        self._has_dates = is_date
        self._seconds.append(seconds)
        return seconds

    def _date(self, text: str) -> float:
        for spelling in _iso_spellings(text):
            with suppress(ValueError):
                moment = datetime.fromisoformat(spelling)
                return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        raise InputError(f"{self._shown(text)} is no ISO date. Write 2026-01-31T12:00:00.")

    def _span(self, text: str) -> float:
        if clock := _CLOCK.fullmatch(text):
            self._has_unit = True
            return self._on_the_clock(clock)
        if not self.header.unit and _EPOCH_IN_MS.fullmatch(text):
            raise InputError(
                f"{self._shown(text)} is too large for seconds. If it counts milliseconds, name "
                f"the column {self._named('ms')}."
            )
        is_plain = not text[-1:].isalpha()
        self._has_unit |= not is_plain
        return parse_time(self.header.text[:40], text + self.header.unit if is_plain else text)

    def _on_the_clock(self, clock: re.Match[str]) -> float:
        days, first, second, third, fraction = clock.groups()
        if days or third:
            unit = 3600.0
        elif fraction:
            unit = 60.0
        elif self._clock_unit in (60.0, 3600.0):
            unit = self._clock_unit
        else:
            raise InputError(
                f"{self._shown(clock[0])} may be hours and minutes, or minutes and seconds. Write "
                f"all three, or name the column {self._named('h')} or {self._named('min')}."
            )
        seconds = int(third or 0) + float(fraction or 0)
        return int(days or 0) * DAY + (60 * int(first) + int(second)) * (unit / 60) + seconds

    def holds_dates(self) -> bool:
        """Whether the cells read are dates: as text, as seconds since 1970, or as serial days.

        Numbers with no unit are refused if they could as well be seconds as serial days.
        """
        seconds = floats(self._seconds)
        if self._has_dates or not seconds.size:
            return self._has_dates
        if not self._has_unit and could_be_serial_dates(seconds):
            raise InputError(
                f"{self.header.text[:40]} holds numbers such as {seconds[0]:.10g}, which may be a "
                f"spreadsheet's serial dates. If they are, name the column {self._named('days')} "
                f"or save it as 2026-01-31 12:00:00. If they are seconds, name it "
                f"{self._named('s')}."
            )
        # Serial dates under a header in days are past this bound too.
        return bool(seconds.min() >= _LEAST_EPOCH)

    def refuse_shares_of_a_day(self) -> None:
        """Refuses durations that a spreadsheet has turned from 12:00:00 into 0.5."""
        seconds = floats(self._seconds)
        if not self._has_unit and (seconds % 1).any() and seconds.max() < 60:
            raise InputError(
                f"{self.header.text[:40]} is at most {seconds.max():g}, which may be in days, as a "
                f"spreadsheet saves times. Name the column {self._named('days')} or "
                f"{self._named('s')}, or give it another unit."
            )

    def _shown(self, text: str) -> str:
        return shown(self.header.text[:40], text)

    def _named(self, unit: str) -> str:
        return repr(f"{self.header.text[:40]} ({unit})")


def _iso_spellings(text: str) -> Iterator[str]:
    """The text itself, and then what it would be in ISO's form if its day has another."""
    yield text
    day, *times = _TIME_OF_DAY.split(text.removesuffix(" UTC"), maxsplit=1)
    time = re.sub(r"^\d:", r"0\g<0>", times[0]) if times else "00:00"
    for form in _DAYS:
        with suppress(ValueError):
            yield f"{datetime.strptime(day, form).date()}T{time}"


def could_be_serial_dates(numbers: ArrayLike) -> bool:
    """The largest numbers are not asked about, since a row of sums may be among them."""
    least, middle = np.quantile(floats(numbers), [0, 0.5], method="lower")
    return bool(least >= _FIRST_SERIAL and middle < _LAST_SERIAL)


def serial_date_notes(arrivals: ArrayLike) -> tuple[str, ...]:
    """For a table in memory, whose plain numbers are seconds by railsim's own convention."""
    if not could_be_serial_dates(arrivals):
        return ()
    return (
        "The arrivals are read as seconds, though they look like a spreadsheet's serial dates. If "
        "they are dates, multiply them by 86,400.",
    )
