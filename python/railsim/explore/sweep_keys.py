"""Makes the cache keys of functions and values.

A key is the same in every process, and differs wherever a result could differ. A function's key
covers its code and all that it can read: the variables that it closes over, its defaults, its
object if it is a method, and the globals that it names. These are followed through the user's own
functions, classes and modules, but not into installed packages.

Users' caches depend on the exact text that is hashed here, so that text must not change.
"""

import copyreg
import dataclasses
import dis
import hashlib
import io
import pickle
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import pairwise
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import polars as pl

from railsim._base.errors import InputError

# A longer array, such as a cluster's links, is hashed from its bytes instead of being written out.
_MAX_WRITTEN_OUT = 1000
_SCALARS = (type(None), bool, int, float, str, bytes)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_VARIABLE_LOADS = (
    "LOAD_GLOBAL",
    "LOAD_NAME",
    "LOAD_DEREF",
    "LOAD_CLASSDEREF",
    "LOAD_FROM_DICT_OR_",
)
_ATTRIBUTE_LOADS = ("LOAD_METHOD", "LOAD_ATTR")
_ADDING_METHODS = ("append", "add", "extend")
_ALWAYS_INSTALLED = {"railsim", *sys.stdlib_module_names}


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _data_as_text(value: Any, key_of_item: Callable[[Any], str]) -> str | None:
    """Writes plain data as text, or returns None for any other value.

    Equal data gives equal text, which neither `repr` nor pickle promises.
    """
    if (
        isinstance(value, np.ndarray)
        and value.size > _MAX_WRITTEN_OUT
        and not value.dtype.hasobject
    ):
        return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
    if isinstance(value, np.ndarray | np.generic | pl.Series):
        return key_of_item(value.to_list() if isinstance(value, pl.Series) else value.tolist())
    if isinstance(value, _SCALARS):
        return repr(value)
    if isinstance(value, set | frozenset):
        return f"{{{','.join(sorted(map(key_of_item, value)))}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(key_of_item, value))}]"
    if isinstance(value, pl.DataFrame):
        return key_of_item(value.to_dict())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return type(value).__name__ + key_of_item(fields)
    return None


def key_of(value: object) -> str:
    """Returns a value's key. It raises `InputError` if any part of the value cannot be hashed."""
    try:
        return _KeyMaker().key(value)
    except RecursionError:
        raise InputError("A value is nested too deeply to be hashed") from None


class _KeyMaker:
    """Makes the keys of one value and of all the objects that it holds."""

    def __init__(self) -> None:
        self._keys_by_id: dict[int, str] = {}
        # Every object that has a key is kept alive, so that no other object can get the same id.
        self._kept_alive: list[object] = []
        self._depth = 0

    def key(self, value: Any) -> str:
        if type(value) in _SCALARS:
            return repr(value)
        if id(value) not in self._keys_by_id:
            self._kept_alive.append(value)
            # Anything that refers back to the value, as a recursive function does, gets this
            # placeholder as the value's key.
            self._keys_by_id[id(value)] = f"level {self._depth}"
            self._depth += 1
            self._keys_by_id[id(value)] = digest(self._as_text(value))
            self._depth -= 1
        return self._keys_by_id[id(value)]

    def _as_text(self, value: Any) -> str:
        if (parts := _parts_of_code(value)) is not None:
            return self.key(parts)
        if not _is_users_class(type(value)):
            if isinstance(value, Mapping):
                return "mapping" + self.key(list(value.items()))
            if (text := _data_as_text(value, self.key)) is not None:
                return text
        return self.key(_pickled_state(value))


def _closure_variables(function: FunctionType) -> dict[str, Any]:
    """Returns the variables that a function closes over and reads."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        # A variable that has no value yet has an empty cell.
        with suppress(ValueError):
            values[name] = cell.cell_contents
    return _variables_read_by(function.__code__, values)


def _parts_of_code(value: Any) -> list[Any] | None:
    """Lists what decides how a function, a class or a module behaves. Other values give None."""
    match value:
        case FunctionType():
            return _parts_of_function(value)
        case CodeType():
            # Line numbers are left out, so that a new comment or a moved cell changes nothing.
            names = [value.co_names, value.co_varnames, value.co_freevars]
            return [value.co_code, value.co_exceptiontable, value.co_consts, *names]
        case MethodType():
            return [value.__func__, value.__self__]
        case partial():
            return [value.func, value.args, value.keywords]
        case property():
            return [value.fget]
        case ModuleType():
            return [value.__name__]
        case type() if _is_users_class(value):
            members = [
                (name, member)
                for name, member in vars(value).items()
                if _is_behaviour(name, member)
            ]
            return [value.__qualname__, value.__bases__, members]
        case type():
            return [value.__module__.partition(".")[0], value.__qualname__]
    if callable(value) or isinstance(value, classmethod):
        # Pickle would know a wrapper such as `functools.cache` by its name alone, and would miss an
        # edit to the function inside.
        wrapped = getattr(value, "__wrapped__", None)
        if callable(wrapped) and not _is_users_class(type(value)):
            return [type(value), wrapped]
    return None


def _parts_of_function(function: FunctionType) -> list[Any]:
    code = function.__code__
    scope = function.__globals__
    if scope.get("__name__", "").startswith("railsim.") and "<" not in code.co_qualname:
        # A name is enough for railsim's functions, because the cache's key has railsim's version.
        return [code.co_qualname, _closure_variables(function)]
    values = _closure_variables(function)
    if not _is_installed(scope):
        values |= _variables_read_by(code, scope)
    attributes = sorted({name for block in _nested_code(code) for name in block.co_names})
    members = list(_module_members(list(values.values()), attributes))
    defaults = [function.__defaults__, function.__kwdefaults__]
    return [function.__qualname__, code, values, members, defaults, vars(function)]


def _module_members(values: list[Any], names: list[str]) -> Iterator[tuple[str, Any]]:
    """Yields the members of the user's modules that have these names, as `study.prices.PORT`."""
    seen = set()
    while values:
        module = values.pop()
        if (
            isinstance(module, ModuleType)
            and not _is_installed(vars(module))
            and module not in seen
        ):
            seen.add(module)
            found = {name: vars(module)[name] for name in names if name in vars(module)}
            values += found.values()
            yield from found.items()


def _variables_read_by(code: CodeType, variables: Mapping[str, Any]) -> dict[str, Any]:
    """Picks the variables whose values the code reads.

    A list or a set that the code only adds to is left out, and so is a counter that it only
    increments. Such variables record the calls, and cannot change a result.
    """
    reads: Counter[str] = Counter()
    for block in _nested_code(code):
        instructions = [
            instruction
            for instruction in dis.get_instructions(block)
            if instruction.opname != "EXTENDED_ARG"
        ]
        for current, following in pairwise(instructions):
            if current.opname.startswith(_VARIABLE_LOADS) and current.argval in variables:
                is_collection = type(variables[current.argval]) in (list, set)
                is_added_to = (
                    following.opname in _ATTRIBUTE_LOADS and following.argval in _ADDING_METHODS
                )
                # Even a load that is not a read enters the name, which fixes the names' order.
                reads[current.argval] += 0 if is_collection and is_added_to else 1
            elif current.argrepr == "+=" and following.opname in ("STORE_GLOBAL", "STORE_DEREF"):
                # The load that began this `+=` was counted as a read, so take that back.
                reads[following.argval] -= 1
    return {name: variables[name] for name, count in reads.items() if count > 0}


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


def _is_behaviour(name: str, member: object) -> bool:
    """Whether a member of a class is a method or a constant, and not Python's bookkeeping."""
    if name.startswith(("__", "_abc_")):
        return isinstance(member, FunctionType | staticmethod | classmethod)
    return not isinstance(member, MemberDescriptorType)


def _is_users_class(kind: type) -> bool:
    """Whether the user wrote this class, and so may edit it."""
    module = sys.modules.get(kind.__module__)
    return not _is_installed(vars(module) if module else {"__name__": kind.__module__})


def _is_installed(scope: Mapping[str, Any]) -> bool:
    """Whether these globals belong to the standard library, railsim or an installed package."""
    package, _, _ = str(scope.get("__name__")).partition(".")
    file = scope.get("__file__") or ""
    return package in _ALWAYS_INSTALLED or "-packages" in file


def _pickled_state(value: Any) -> list[Any]:
    """Takes an object apart as pickle does.

    Pickle refuses locks and open files, so those are known by their type and their name.
    """
    if isinstance(value, (*_LOCKS, io.IOBase)) and not isinstance(value, io.StringIO | io.BytesIO):
        return [type(value), getattr(value, "name", None)]
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        parts = reducer(value) if reducer else value.__reduce_ex__(4)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError):
        raise InputError(f"A {type(value).__name__} has no value that can be hashed") from None
    if isinstance(parts, str):
        return [getattr(value, "__module__", None), parts]
    return [type(value), *(list(part) if isinstance(part, Iterator) else part for part in parts)]
