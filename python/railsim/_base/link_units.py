"""Checks the units in a table of links, where a mistake is a factor of eight or of a million."""

import re
from collections.abc import Collection
from typing import NamedTuple

from railsim._base.errors import InputError

# No real link has less bandwidth, in bytes a second, or more latency, in seconds.
LEAST_BANDWIDTH, _MOST_LATENCY = 1e5, 0.1
# Such slow links are rare in a cluster, so the user may have meant megabits or milliseconds.
_LOW_BANDWIDTH, _HIGH_LATENCY = 1e7, 1e-4
# A unit such as Gb/s or GB/s, in which only the case of the "b" tells bits from bytes.
_UNIT_WITH_A_LONE_B = re.compile(
    r"(?<![a-z])(?P<prefix>[kmgtpe]?i?)(?P<b>b)(?P<per>[/_ ](?:per[_ ])?)(?P<second>s|sec)\W*$",
    re.IGNORECASE,
)


class WrittenColumn(NamedTuple):
    """A column of bandwidths or latencies as the table has it. All its cells can be parsed."""

    header: str
    unit: str
    """The unit in the header, if any."""
    cells: Collection[object]
    """The distinct cells that are not empty."""

    @property
    def bare_numbers(self) -> list[float]:
        """The figures for which neither their cell nor the header has a unit."""
        if self.unit:
            return []
        return [float(str(cell)) for cell in self.cells if not has_unit(cell)]

    @property
    def states_a_unit(self) -> bool:
        return bool(self.unit) or any(map(has_unit, self.cells))


def has_unit(cell: object) -> bool:
    return isinstance(cell, str) and cell.strip()[-1:].isalpha()


def unit_notes(
    bandwidth: WrittenColumn, latency: WrittenColumn, *, is_file: bool
) -> tuple[str, ...]:
    """Gives a note for each doubtful unit, and refuses a unit whose meaning cannot be known.

    A number with no unit is in bytes a second, or in seconds. If no real link has such a figure,
    and the table states units elsewhere, then this unit was forgotten. A table with no unit at all
    may be an abstract graph, and is read as it is.
    """
    notes = _bits_or_bytes(bandwidth)
    has_units = bandwidth.states_a_unit or latency.states_a_unit
    if (slowest := min(bandwidth.bare_numbers, default=None)) is not None:
        advice = f"For gigabits, write '{slowest:g}Gb/s' or name the column 'bandwidth (Gb/s)'."
        if has_units and slowest < LEAST_BANDWIDTH:
            raise InputError(f"bandwidth={slowest:g} has no unit. {advice} For bytes, add B/s.")
        if slowest < _LOW_BANDWIDTH:
            notes.append(f"bandwidth={slowest:g} is in bytes a second. {advice}")
        elif is_file:
            notes.append(
                "Bandwidths with no unit are in bytes a second. For bits, name the column "
                "'bandwidth (bit/s)'."
            )
    if (longest := max(latency.bare_numbers, default=0.0)) >= _HIGH_LATENCY:
        advice = f"For microseconds, write '{longest:g}us' or name the column 'latency (us)'."
        if has_units and longest >= _MOST_LATENCY:
            raise InputError(f"latency={longest:g} has no unit. {advice} For seconds, add s.")
        notes.append(f"latency={longest:g} is in seconds. {advice}")
    return tuple(notes)


def _bits_or_bytes(bandwidth: WrittenColumn) -> list[str]:
    """Refuses a unit that could be bits or bytes, and gives a note for one in small letters.

    Only letter case tells Gb/s from GB/s. So "GB/S" is refused, since its writer used capitals
    throughout. So is a column name such as "bw_gb_s", which is in small letters whatever it means.
    """
    texts = [cell for cell in bandwidth.cells if isinstance(cell, str)]
    uses_header = bandwidth.unit and not all(map(has_unit, bandwidth.cells))
    notes = {}
    for text in [bandwidth.header, *texts] if uses_header else texts:
        if not (unit := _UNIT_WITH_A_LONE_B.search(text)):
            continue
        prefix, letter, per, second = unit.group("prefix", "b", "per", "second")
        choice = f"Write {prefix.title()}b/s for bits or {prefix.title()}B/s for bytes."
        is_small = bool(prefix) and (prefix + letter).islower()
        if not second.islower() or (is_small and per != "/"):
            raise InputError(f"{text[:40]!r} may be in bits or in bytes. {choice}")
        if is_small:
            notes[prefix] = f"{prefix}b/s is read as bits a second. {choice}"
    return [*notes.values()]
