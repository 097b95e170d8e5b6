"""Judges the units in a table of links, where a slip is a factor of eight or of a million."""

import re
from collections.abc import Collection
from typing import NamedTuple

from railsim._base.errors import InputError

# No real link is beyond these, in bytes a second and in seconds.
LEAST_BANDWIDTH, _MOST_LATENCY = 1e5, 0.1
# A link beyond these is rare in a cluster. The number may be in megabits, or in milliseconds.
_LOW_BANDWIDTH, _HIGH_LATENCY = 1e7, 1e-4
_LONE_B_A_SECOND = re.compile(r"(?<![a-z])([kmgtpe]?i?)(b)([/_ ](?:per[_ ])?)(s|sec)\W*$", re.I)


class WrittenColumn(NamedTuple):
    """A column of bandwidths or latencies as the table has it. All its cells can be parsed."""

    header: str
    unit: str
    """The unit in the header, if any."""
    cells: Collection[object]
    """Each distinct cell, but for the empty ones."""

    @property
    def bare_numbers(self) -> list[float]:
        """The figures for which neither their cell nor the header has a unit."""
        return [] if self.unit else [float(str(one)) for one in self.cells if not has_unit(one)]

    @property
    def states_a_unit(self) -> bool:
        return bool(self.unit) or any(map(has_unit, self.cells))


def has_unit(cell: object) -> bool:
    return isinstance(cell, str) and cell.strip()[-1:].isalpha()


def unit_notes(
    bandwidth: WrittenColumn, latency: WrittenColumn, *, is_file: bool
) -> tuple[str, ...]:
    """Notes on how doubtful units were read. It refuses those that cannot be told.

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
    """Only its case tells Gb/s from GB/s, so the rest of the unit must show that case was kept.

    In GB/S it was not, and a name such as bw_gb_s is in small letters whatever it means.
    """
    texts = [cell for cell in bandwidth.cells if isinstance(cell, str)]
    uses_header = bandwidth.unit and not all(map(has_unit, bandwidth.cells))
    notes = {}
    for text in [bandwidth.header, *texts] if uses_header else texts:
        if not (unit := _LONE_B_A_SECOND.search(text)):
            continue
        prefix, letter, per, second = unit.groups()
        choice = f"Write {prefix.title()}b/s for bits or {prefix.title()}B/s for bytes."
        is_small = bool(prefix) and (prefix + letter).islower()
        if not second.islower() or (is_small and per != "/"):
            raise InputError(f"{text[:40]!r} may be in bits or in bytes. {choice}")
        if is_small:
            notes[prefix] = f"{prefix}b/s is read as bits a second. {choice}"
    return [*notes.values()]
