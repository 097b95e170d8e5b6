"""Checks on users' arguments. Each returns the clean value or says what would work."""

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
_MAX_NAMES_SHOWN = 40


def shown(name: str, value: object) -> str:
    """`name=value`, cut short where the value is long."""
    value = _native(value)
    try:
        return f"{name}={repr(value[:80]) if isinstance(value, str) else reprlib.repr(value)}"
    except ValueError:
        # Python refuses to write out a number of thousands of digits.
        return f"{name}=<thousands of digits>"


def whole_number(name: str, value: object, *, least: int = 1, most: int | None = None) -> int:
    """A whole number in a range. `8.0` counts as one, `True` does not."""
    if type(value) is int and least <= value and (most is None or value <= most):
        return value
    value = _native(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 != 0:
        advice = f"Use one from {least} up{', without quotes' * isinstance(value, str)}."
        raise InputError(f"{shown(name, value)} is not a whole number. {advice}")
    count = int(value)  # type: ignore[call-overload]
    if count < least:
        raise InputError(f"{shown(name, value)} is too small. Use {least:,} or more.")
    if most is not None and count > most:
        raise InputError(f"{shown(name, value)} is too large. Use {most:,} or less.")
    return int(count)


def finite_number(
    name: str, value: object, *, least: float = 0.0, most: float = 1e300, positive: bool = False
) -> float:
    """A finite number in a range; with `positive`, above zero too."""
    if (type(value) is float or type(value) is int) and least <= value <= most and not positive:
        return float(value)
    value = _native(value)
    if (
        isinstance(value, numbers.Real)
        and not isinstance(value, bool)
        and least <= value <= most  # type: ignore[operator]
        and not (positive and value == 0)
    ):
        return float(value)
    lowest = "above 0" if positive and least <= 0 else f"from {least:g}"
    highest = f" up to {most:g}" if most < 1e300 else ""
    raise InputError(f"{shown(name, value)} will not do. Use a finite number {lowest}{highest}.")


def true_or_false(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{shown(name, value)} is neither True nor False. Use one of them.")
    return bool(value)


def one_of(name: str, value: object, known: Iterable[str]) -> str:
    """The known name that `value` spells, whatever its letter case and its dashes."""
    known = list(known)
    if isinstance(value, str) and value in known:
        return str(value)
    names = {_plain(option): option for option in known}
    spelled = _plain(str(value))
    if isinstance(value, str) and spelled in names:
        return names[spelled]
    nearest = difflib.get_close_matches(spelled, names, n=1, cutoff=0.5)
    hint = f" Did you mean {names[nearest[0]]!r}?" if nearest else ""
    some = ", ".join(islice(names.values(), _MAX_NAMES_SHOWN))
    more = " and so on" * (len(names) > _MAX_NAMES_SHOWN)
    raise InputError(f"{shown(name, value)} is unknown.{hint} Use {some}{more}.")


def instance_of(name: str, value: object, kind: type[T], made_by: str) -> T:
    if not isinstance(value, kind):
        raise InputError(f"{shown(name, value)} is no {kind.__name__}. Make one with {made_by}.")
    return value


def table_with_columns(name: str, value: object, *columns: str) -> pl.DataFrame:
    """A Polars table that has these columns."""
    table = value.collect() if isinstance(value, pl.LazyFrame) else value
    table = instance_of(name, table, pl.DataFrame, "polars.DataFrame")
    if missing := [column for column in columns if column not in table.columns]:
        raise InputError(
            f"{name} has no column {missing[0]!r}, only {table.columns[:20]}. "
            f"Give it {', '.join(columns)}."
        )
    return table


def is_list(value: object) -> TypeGuard[Iterable[Any]]:
    """Whether it holds entries one after another, as a tuple, a range or a column does."""
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def bounded_list(name: str, values: Iterable[T], most: int) -> list[T]:
    """The entries as a list. One that is too long is refused before it fills the memory."""
    entries = list(islice(values, most + 1))
    if len(entries) > most:
        raise InputError(f"{name} has more than {most:,} entries. Use fewer.")
    return entries


def indices(name: str, values: object, count: int) -> NDArray[np.int64]:
    """A list of numbers from 0 to `count` − 1."""
    advice = f"Use whole numbers from 0 to {count - 1}."
    if not is_list(values):
        raise InputError(f"{shown(name, values)} is not a list. {advice}")
    if isinstance(values, range):
        values = values[: count + 1]
        if values and 0 <= min(values[0], values[-1]) <= max(values[0], values[-1]) < count:
            return values[0] + np.arange(len(values)) * (values.step if len(values) > 1 else 0)
    try:
        array = np.asarray(values if isinstance(values, np.ndarray) else list(values))
    except ValueError:
        array = np.array([None])
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InputError(f"{shown(name, values)} is not a list of whole numbers. {advice}")
    if (outside := array[(array < 0) | (array >= count)]).size:
        raise InputError(f"{name} holds {outside[0]}, which is out of range. {advice}")
    return array.astype(np.int64)


def _native(value: object) -> object:
    """numpy's scalars warn, or overflow, where Python's numbers only compare."""
    return value.item() if isinstance(value, np.generic) else value


def _plain(name: str) -> str:
    return "".join(letter for letter in name.lower() if letter not in "-_ ")
