"""Reads railsim's TOML formats, such as clusters and prices. Each file states its version."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from typing import Any

from railsim._base.checks import one_of, shown
from railsim._base.errors import InputError
from railsim._base.files import FilePath, read_text

VERSION = 1
# tomllib needs memory in the square of a key's parts, and Python cannot print a very long number.
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_PAST_THE_LIMITS = {
    "a key has more than 16 dotted parts": re.compile(rf"(?:\.{_KEY_PART}){{16}}"),
    "a number has more than 200 digits": re.compile(r"\b(?:0[xob]\w{201}|\d[\d_]{200})"),
}


def read_toml(path: FilePath) -> dict[str, Any]:
    if not (text := read_text(path)).strip():
        raise InputError(f"{path} is empty. Check that it was saved whole.")
    return parse_toml(path, text)


def parse_toml(path: FilePath, text: str) -> dict[str, Any]:
    """Parses a file, and checks and removes its version. A file without one is of version 1."""
    for problem, pattern in _PAST_THE_LIMITS.items():
        if found := pattern.search(text):
            line = text.count("\n", 0, found.start()) + 1
            raise InputError(f"{path}, line {line}: {problem}, which is the limit. Shorten it.")
    try:
        content = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    versions = [content.pop(key) for key in list(content) if key.lower() == "version"]
    if any(version not in (VERSION, str(VERSION)) for version in versions):
        raise InputError(
            f"{path} has {shown('version', versions[0])}, and this railsim reads version "
            f"{VERSION}. Upgrade railsim."
        )
    return content


def with_known_keys(name: str, table: object, known: Iterable[str]) -> dict[str, Any]:
    """Gives a TOML table with each key spelled as in `known`. An unknown key is an error."""
    keys = list(known)
    if not isinstance(table, Mapping):
        raise InputError(f"{shown(name, table)} is not a table. Use one of {', '.join(keys)}.")
    return {one_of(f"{name} key", key, keys): value for key, value in table.items()}


def as_list(value: object) -> list[Any]:
    """The value as a list. A lone entry counts as a list of one."""
    return list(value) if isinstance(value, list | tuple) else [value]
