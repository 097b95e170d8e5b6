"""Names for functions and values that are the same in any process, and differ where results may.

A function is known by its code and by all that it can read: what it closes over, its defaults, its
object, and the globals that it names. Those are followed through the user's own functions, classes
and modules, and no further into installed packages.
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

# Longer arrays, such as a cluster's links, are hashed instead.
_MAX_SPELLED = 1000
_SCALARS = (type(None), bool, int, float, str, bytes)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_")
_ATTRIBUTES = ("LOAD_METHOD", "LOAD_ATTR")
_ADDING = ("append", "add", "extend")
_PACKAGES = {"railsim", *sys.stdlib_module_names}


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _spelled_data(value: Any, spell: Callable[[Any], str]) -> str | None:
    """One text for equal data, which neither repr nor pickle promises. None if it is no data."""
    if isinstance(value, np.ndarray) and value.size > _MAX_SPELLED and not value.dtype.hasobject:
        return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
    if isinstance(value, np.ndarray | np.generic | pl.Series):
        return spell(value.to_list() if isinstance(value, pl.Series) else value.tolist())
    if isinstance(value, _SCALARS):
        return repr(value)
    if isinstance(value, set | frozenset):
        return f"{{{','.join(sorted(map(spell, value)))}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(spell, value))}]"
    if isinstance(value, pl.DataFrame):
        return spell(value.to_dict())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        held = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return type(value).__name__ + spell(held)
    return None


def key_of(value: object) -> str:
    """Raises `InputError` if the value holds something that cannot be told from others."""
    try:
        return _Keys().of(value)
    except RecursionError:
        raise InputError("A value that is nested so deeply cannot be told from another") from None


class _Keys:
    """The keys of all that one value holds."""

    def __init__(self) -> None:
        # An object is kept beside its key, so that no other can take its id.
        self._known: dict[int, tuple[object, str]] = {}
        self._depth = 0

    def of(self, value: Any) -> str:
        if type(value) in _SCALARS:
            return repr(value)
        if id(value) not in self._known:
            # What refers back to the value, as a recursive function does, finds this stand-in.
            self._known[id(value)] = value, f"level {self._depth}"
            self._depth += 1
            self._known[id(value)] = value, digest(self._spelled(value))
            self._depth -= 1
        return self._known[id(value)][1]

    def _spelled(self, value: Any) -> str:
        if (parts := _parts_of_code(value)) is not None:
            return self.of(parts)
        if not _is_own(type(value)):
            if isinstance(value, Mapping):
                return "mapping" + self.of(list(value.items()))
            if (text := _spelled_data(value, self.of)) is not None:
                return text
        return self.of(_state(value))


def captured(function: FunctionType) -> dict[str, Any]:
    """The variables that a function closes over and reads."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        # A variable that has no value yet has an empty cell.
        with suppress(ValueError):
            values[name] = cell.cell_contents
    return _read_by(function.__code__, values)


def _parts_of_code(value: Any) -> list[Any] | None:
    """What decides how a function, a class or a module behaves. None for anything else."""
    match value:
        case FunctionType():
            return _parts_of_function(value)
        case CodeType():
            # Without line numbers, so that a new comment or a moved cell changes nothing.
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
        case type() if _is_own(value):
            members = [one for one in vars(value).items() if _is_behaviour(*one)]
            return [value.__qualname__, value.__bases__, members]
        case type():
            return [value.__module__.partition(".")[0], value.__qualname__]
    if callable(value) or isinstance(value, classmethod):
        # As with `functools.cache`, which pickle would know by its name alone.
        wrapped = getattr(value, "__wrapped__", None)
        if callable(wrapped) and not _is_own(type(value)):
            return [type(value), wrapped]
    return None


def _parts_of_function(function: FunctionType) -> list[Any]:
    code, scope = function.__code__, function.__globals__
    if scope.get("__name__", "").startswith("railsim.") and "<" not in code.co_qualname:
        # The cache's key holds railsim's version, and that stands for railsim's code.
        return [code.co_qualname, captured(function)]
    values = captured(function)
    if not _is_installed(scope):
        values |= _read_by(code, scope)
    attributes = sorted({name for one in _nested(code) for name in one.co_names})
    members = list(_members(list(values.values()), attributes))
    defaults = [function.__defaults__, function.__kwdefaults__]
    return [function.__qualname__, code, values, members, defaults, vars(function)]


def _members(values: list[Any], names: list[str]) -> Iterator[tuple[str, Any]]:
    """What code with these names may take from the user's modules, as in `study.prices.PORT`."""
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


def _read_by(code: CodeType, variables: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the code reads. A list that it only adds to is a log, as is a bare counter."""
    reads: Counter[str] = Counter()
    for one in _nested(code):
        steps = [step for step in dis.get_instructions(one) if step.opname != "EXTENDED_ARG"]
        for step, following in pairwise(steps):
            if step.opname.startswith(_LOADS) and step.argval in variables:
                adds = following.opname in _ATTRIBUTES and following.argval in _ADDING
                reads[step.argval] += not (adds and type(variables[step.argval]) in (list, set))
            elif step.argrepr == "+=" and following.opname in ("STORE_GLOBAL", "STORE_DEREF"):
                reads[following.argval] -= 1
    return {name: variables[name] for name, count in reads.items() if count > 0}


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _is_behaviour(name: str, member: object) -> bool:
    """Whether a member of a class is a method or a constant, and not Python's bookkeeping."""
    if name.startswith(("__", "_abc_")):
        return isinstance(member, FunctionType | staticmethod | classmethod)
    return not isinstance(member, MemberDescriptorType)


def _is_own(kind: type) -> bool:
    """Whether a class is the user's, who may edit it."""
    module = sys.modules.get(kind.__module__)
    return not _is_installed(vars(module) if module else {"__name__": kind.__module__})


def _is_installed(scope: Mapping[str, Any]) -> bool:
    """Whether these are the globals of Python's, railsim's or another package's module."""
    package, file = str(scope.get("__name__")).partition(".")[0], scope.get("__file__") or ""
    return package in _PACKAGES or "-packages" in file


def _state(value: Any) -> list[Any]:
    """An object as pickle takes it apart. Locks and open files hold nothing that it could."""
    if isinstance(value, (*_LOCKS, io.IOBase)) and not isinstance(value, io.StringIO | io.BytesIO):
        return [type(value), getattr(value, "name", None)]
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        parts = reducer(value) if reducer else value.__reduce_ex__(4)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError):
        raise InputError(f"A {type(value).__name__} cannot be told from another") from None
    if isinstance(parts, str):
        return [getattr(value, "__module__", None), parts]
    return [type(value), *(list(one) if isinstance(one, Iterator) else one for one in parts)]
