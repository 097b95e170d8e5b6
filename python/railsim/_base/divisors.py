"""Helpers for counts that must divide a total, as a degree of parallelism divides the GPUs."""

from collections.abc import Sequence
from math import isqrt
from typing import overload

from railsim._base.columns import Ints
from railsim._base.errors import InputError


def divisors(total: int) -> list[int]:
    small = [n for n in range(1, isqrt(total) + 1) if total % n == 0]
    return sorted({*small, *(total // n for n in small)})


def largest_divisor(total: int, most: int) -> int:
    return max(n for n in divisors(total) if n <= most)


def floor_power_of_two(count: int) -> int:
    """The largest power of two that is no more than a positive count."""
    return 1 << (count.bit_length() - 1)


def nearest_options(options: Sequence[int], value: int) -> list[int]:
    """The nearest option below a value and the nearest above it. `options` must be sorted."""
    below = [option for option in options if option < value]
    above = [option for option in options if option > value]
    return below[-1:] + above[:1]


def advise_nearest(options: Sequence[int], value: int) -> str:
    """The last sentence of an error about a value that is not an option, as in "Use 8 or 16."."""
    return f"Use {' or '.join(map(str, nearest_options(options, value)))}."


def must_divide(name: str, value: int, total: int, what: str) -> None:
    """Refuses a `value` that does not divide `total`, and suggests the nearest divisors."""
    if total % value:
        advice = advise_nearest(divisors(total), value)
        raise InputError(f"{name}={value} does not divide {what}. {advice}")


@overload
def ceil_div(total: int, size: int) -> int: ...
@overload
def ceil_div(total: Ints, size: int | Ints) -> Ints: ...
@overload
def ceil_div(total: int, size: Ints) -> Ints: ...
def ceil_div(total: int | Ints, size: int | Ints) -> int | Ints:
    """Divides and rounds up, exactly. It takes whole numbers, or numpy columns of them."""
    return -(-total // size)
