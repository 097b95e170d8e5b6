"""Parses and formats quantities with units. Inside railsim they are bytes, seconds and B/s."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from railsim._base.checks import finite_number, shown
from railsim._base.errors import InputError

DAY = 86_400.0

_QUANTITY = re.compile(
    r"\s*(?P<number>[-+]?(?:\d[\d_]*+\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?)"
    r"\s*+(?P<unit>[^\d\s.,]*+)\s*"
)
_UNIT_OF_DATA = re.compile(
    r"(?P<prefix>|[kmgtpe]i?)(?P<base>b|bits?|bytes?|)(?P<per_second>/s|ps|/sec|)", re.IGNORECASE
)
_PREFIXES = {"": 1.0} | {
    prefix + binary: float(base**power)
    for power, prefix in enumerate("kmgtpe", start=1)
    for binary, base in (("", 1000), ("i", 1024))
}
_UNITS_OF_TIME = {
    1e-9: "ns nsec nanosecond",
    1e-6: "us µs μs usec microsecond",
    1e-3: "ms msec millisecond",
    1.0: "s sec second",
    60.0: "min minute",
    3600.0: "h hr hour",
    DAY: "d day",
}
_SECONDS = {
    spelling: seconds
    for seconds, words in _UNITS_OF_TIME.items()
    for word in words.split()
    for spelling in (word, word.removesuffix("s") + "s" if len(word) > 1 else word)
}


@dataclass(frozen=True, eq=False)
class _QuantityKind:
    """A size, a bandwidth or a time, with the range that railsim accepts besides zero."""

    name: str
    examples: str
    smallest: float
    largest: float


class _Unit(NamedTuple):
    kind: _QuantityKind
    scale: float
    """The unit in bytes, bytes per second or seconds."""


_SIZE = _QuantityKind("size", "bytes, '1GiB' or '1 GB'", 1e-9, 1e21)
_BANDWIDTH = _QuantityKind("bandwidth", "bytes per second, '400Gb/s' or '450GB/s'", 1e-9, 1e24)
_TIME = _QuantityKind("time", "seconds, '2us' or '30min'", 0.0, 1e12)


def parse_size(name: str, value: object) -> float:
    """Bytes, zero or more."""
    return _parse(name, value, _SIZE)


def parse_bandwidth(name: str, value: object) -> float:
    """Bytes per second in one direction, above zero."""
    bandwidth = _parse(name, value, _BANDWIDTH)
    if bandwidth == 0:
        raise InputError(f"{shown(name, value)} carries nothing. Use a bandwidth above zero.")
    return bandwidth


def parse_time(name: str, value: object) -> float:
    """Seconds, zero or more."""
    return _parse(name, value, _TIME)


def seconds_per(unit: str) -> float | None:
    """The length of a unit of time such as "ms" or "hours", or None for any other word."""
    return _SECONDS.get(unit.lower())


def _parse(name: str, value: object, wanted: _QuantityKind) -> float:
    amount = _parse_text(name, value, wanted) if isinstance(value, str) else value
    try:
        least = wanted.smallest if finite_number(name, amount) else 0.0
        return finite_number(name, amount, least=least, most=wanted.largest)
    except ValueError:
        raise InputError(
            f"{shown(name, value)} is not a {wanted.name} from 0 to {wanted.largest:g}. "
            f"Use {wanted.examples}."
        ) from None


@lru_cache(maxsize=1024)
def _parse_text(name: str, text: str, wanted: _QuantityKind) -> float:
    """Parses a number with a unit. The result is cached, since a loop often repeats one text."""
    unit = None
    if match := _QUANTITY.fullmatch(text):
        unit = _parse_unit(match["unit"]) if match["unit"] else _Unit(wanted, 1.0)
    if not match or not unit:
        raise InputError(f"{shown(name, text)} is not a {wanted.name}. Use {wanted.examples}.")
    if unit.kind is not wanted:
        raise InputError(
            f"{shown(name, text)} is a {unit.kind.name}, not a {wanted.name}. "
            f"Use {wanted.examples}."
        )
    return float(match["number"].replace("_", "")) * unit.scale


def _parse_unit(text: str) -> _Unit | None:
    if text.lower() in _SECONDS:
        return _Unit(_TIME, _SECONDS[text.lower()])
    if not (match := _UNIT_OF_DATA.fullmatch(text)):
        return None
    prefix, base, per_second = match["prefix"].lower(), match["base"], match["per_second"]
    if not base:
        # nccl-tests reads a bare K, M or G as a power of 1024.
        return None if per_second else _Unit(_SIZE, _PREFIXES[f"{prefix[0]}i"])
    if base == "b":
        # A small b means bits. Only a size with no capital at all, such as "1gb", means bytes.
        in_bits = bool(per_second) or not text.islower()
    elif base == "B":
        # "GBPS" is all in capitals, so its B says nothing, and "bps" usually means bits.
        in_bits = per_second == "PS"
    else:
        in_bits = base.lower().startswith("bit")
    scale = _PREFIXES[prefix] / 8 if in_bits else _PREFIXES[prefix]
    return _Unit(_BANDWIDTH if per_second else _SIZE, scale)


def format_size(size: float) -> str:
    """A size as text: in binary units where it is a whole number of them, else in decimal."""
    for power, prefix in reversed(list(enumerate("KMGTP", start=1))):
        if size >= 1024**power and size % 1024**power == 0 and size < 1024 ** (power + 1):
            return f"{size / 1024**power:g} {prefix}iB"
    return _scaled(size, {"PB": 1e15, "TB": 1e12, "GB": 1e9, "MB": 1e6, "kB": 1e3, "B": 1})


def format_bandwidth(bandwidth: float) -> str:
    return _scaled(bandwidth, {"TB/s": 1e12, "GB/s": 1e9, "MB/s": 1e6, "kB/s": 1e3, "B/s": 1})


def format_gigabits(bandwidth: float, unit: str = " Gb/s") -> str:
    """The speed of a NIC or a port in gigabits. Pass `unit="G"` for a part's name, as in 400G."""
    return f"{bandwidth * 8 / 1e9:g}{unit}"


def format_time(seconds: float) -> str:
    if seconds == 0:
        return "0 s"
    return _scaled(seconds, {"days": 86_400, "h": 3600, "s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9})


def format_share(share: float) -> str:
    return f"{share:.1%}"


def format_watts(watts: float) -> str:
    return _scaled(watts, {"MW": 1e6, "kW": 1e3, "W": 1})


def format_dollars(dollars: float) -> str:
    return f"${dollars / 1e6:,.2f}M" if abs(dollars) >= 1e6 else f"${dollars:,.0f}"


def _scaled(amount: float, units: dict[str, float]) -> str:
    unit = next((unit for unit, size in units.items() if abs(amount) >= size), list(units)[-1])
    return f"{amount / units[unit]:.4g} {unit}"
