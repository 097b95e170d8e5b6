"""Checks on users' arguments.

Each check takes the argument's name and its value. It returns the value in a clean form, or raises
an `InputError` that names the argument, what is wrong with it, and what would work.
"""

import difflib
import numbers
import reprlib
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, TypeGuard, TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from railsim._base.errors import InputError

T = TypeVar("T")
Name = TypeVar("Name", bound=str)
_MAX_NAMES_SHOWN = 40
_NO_UPPER_LIMIT = 1e300


def shown(name: str, value: object) -> str:
    """Writes an argument as `name=value` for an error message. A long value is cut short."""
    return f"{name}={_short_repr(value)}"


def whole_number(name: str, value: object, *, least: int = 1, most: int | None = None) -> int:
    """Checks for a whole number from `least` to `most`. `8.0` is accepted, and `True` is not."""
    # Workloads check millions of values, so the usual case returns at once.
    if type(value) is int and least <= value and (most is None or value <= most):
        return value
    value = _python_scalar(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 != 0:
        quotes = ", without quotes" if isinstance(value, str) else ""
        raise InputError(
            f"{shown(name, value)} is not a whole number. Use one from {least} up{quotes}."
        )
    count = int(value)  # type: ignore[call-overload]
    if count < least:
        raise InputError(f"{shown(name, value)} is too small. Use {least:,} or more.")
    if most is not None and count > most:
        raise InputError(f"{shown(name, value)} is too large. Use {most:,} or less.")
    return int(count)


def finite_number(
    name: str,
    value: object,
    *,
    least: float = 0.0,
    most: float = _NO_UPPER_LIMIT,
    positive: bool = False,
) -> float:
    """Checks for a finite number from `least` to `most`. With `positive`, zero is refused too."""
    if (type(value) is float or type(value) is int) and least <= value <= most and not positive:
        return float(value)
    value = _python_scalar(value)
    if (
        isinstance(value, numbers.Real)
        and not isinstance(value, bool)
        and least <= value <= most  # type: ignore[operator]
        and not (positive and value == 0)
    ):
        return float(value)
    lowest = "above 0" if positive and least <= 0 else f"from {least:g}"
    highest = f" up to {most:g}" if most < _NO_UPPER_LIMIT else ""
    raise InputError(f"{shown(name, value)} is not valid. Use a finite number {lowest}{highest}.")


def true_or_false(name: str, value: object) -> bool:
    """Checks for True or False. Other values that Python would take for one are refused."""
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, not {_short_repr(value)}.")
    return bool(value)


def string(name: str, value: object) -> str:
    """Checks for a string."""
    if not isinstance(value, str):
        raise InputError(f"{name} must be a string, not {_short_repr(value)}.")
    return value


def one_of(name: str, value: object, known: Iterable[Name]) -> Name:
    """Finds the known name that `value` spells. Letter case, dashes and spaces are ignored.

    Example:
        >>> one_of("op", "All-Reduce", ["all_reduce", "all_gather"])
        'all_reduce'
    """
    options = list(known)
    if isinstance(value, str) and value in options:
        return options[options.index(value)]
    by_spelling = {_bare_spelling(option): option for option in options}
    spelling = _bare_spelling(str(value))
    if isinstance(value, str) and spelling in by_spelling:
        return by_spelling[spelling]
    nearest = difflib.get_close_matches(spelling, by_spelling, n=1, cutoff=0.5)
    hint = f" Did you mean {by_spelling[nearest[0]]!r}?" if nearest else ""
    listed = ", ".join(islice(by_spelling.values(), _MAX_NAMES_SHOWN))
    if len(by_spelling) > _MAX_NAMES_SHOWN:
        listed += " and so on"
    raise InputError(f"{shown(name, value)} is unknown.{hint} Use {listed}.")


def instance_of(name: str, value: object, kind: type[T], made_by: str) -> T:
    """Checks a value's class. `made_by` names the calls that make such a value, for the error."""
    if not isinstance(value, kind):
        raise InputError(
            f"{name} must be a {kind.__name__}, not {_short_repr(value)}. Make one with {made_by}."
        )
    return value


def table_with_columns(name: str, value: object, *columns: str) -> pl.DataFrame:
    """Checks for a Polars table that has these columns. A lazy table is collected."""
    table = value.collect() if isinstance(value, pl.LazyFrame) else value
    table = instance_of(name, table, pl.DataFrame, "polars.DataFrame")
    if missing := [column for column in columns if column not in table.columns]:
        raise InputError(
            f"{name} has no column {missing[0]!r}, only {table.columns[:20]}. "
            f"Give it {', '.join(columns)}."
        )
    return table


def is_list(value: object) -> TypeGuard[Iterable[Any]]:
    """Whether a value is a list, tuple, range, column or the like. Strings and dicts are not."""
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def bounded_list(name: str, values: Iterable[T], most: int) -> list[T]:
    """Collects up to `most` entries in a list. More are refused before they fill the memory."""
    entries = list(islice(values, most + 1))
    if len(entries) > most:
        raise InputError(f"{name} has more than {most:,} entries. Use fewer.")
    return entries


def indices(name: str, values: object, count: int) -> NDArray[np.int64]:
    """Checks for a list of whole numbers from 0 to `count` − 1, such as GPU numbers."""
    advice = f"Use whole numbers from 0 to {count - 1}."
    if not is_list(values):
        raise InputError(f"{shown(name, values)} is not a list. {advice}")
    if isinstance(values, range):
        # A range with more than `count` entries must have one out of range, so the rest can go.
        values = values[: count + 1]
        if len(values) > 1 and 0 <= values[0] < count and 0 <= values[-1] < count:
            return values[0] + np.arange(len(values)) * values.step
    try:
        array = np.asarray(values if isinstance(values, np.ndarray) else list(values))
    except ValueError:  # The entries are lists of unequal lengths.
        array = None
    if array is None or array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InputError(f"{shown(name, values)} is not a list of whole numbers. {advice}")
    if (outside := array[(array < 0) | (array >= count)]).size:
        raise InputError(f"{name} holds {outside[0]}, which is out of range. {advice}")
    return array.astype(np.int64)


def _short_repr(value: object) -> str:
    value = _python_scalar(value)
    try:
        return repr(value[:80]) if isinstance(value, str) else reprlib.repr(value)
    except ValueError:
        # Python refuses to write out a number of thousands of digits.
        return "<thousands of digits>"


def _python_scalar(value: object) -> object:
    """Turns a numpy scalar into Python's, which can be compared with any limit without overflow."""
    return value.item() if isinstance(value, np.generic) else value


def _bare_spelling(name: str) -> str:
    """The name in small letters, without dashes, underscores or spaces."""
    return "".join(letter for letter in name.lower() if letter not in "-_ ")
