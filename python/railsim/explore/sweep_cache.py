"""Keeps each finished point of a sweep as a Parquet file, so that the sweep can resume."""

import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from railsim._base.errors import InputError
from railsim._base.files import FilePath, as_path, write_atomically
from railsim._base.version import VERSION
from railsim.explore.sweep_keys import digest, key_of

FORMAT_VERSION = "1"
_FORMAT_KEY = "railsim_sweep_version"

GridPoints = Sequence[Mapping[str, Any]]


def open_cache(folder: FilePath, function: object, points: GridPoints) -> "SweepCache | None":
    """Opens a sweep's cache. If the function cannot be given a key, it warns and gives None."""
    try:
        key = key_of([VERSION, function])
    except InputError as error:
        warnings.warn(
            f"This sweep is not cached, because of something that fn reads. {error}. "
            "Create that object inside fn, and pass the values that it is made from in the grid.",
            stacklevel=3,
        )
        return None
    return SweepCache(folder, key, points)


class SweepCache:
    """The saved points of one sweep, by their index in the grid.

    A point's file is named after the key of the function and the key of the point's arguments. The
    function's key includes railsim's version, because a later version may correct a result.
    """

    def __init__(self, folder: FilePath, function_key: str, points: GridPoints) -> None:
        self._folder = as_path(folder)
        self._function_key = function_key
        # All keys are made before any point runs, since a point may change its arguments.
        self._point_keys = _keys_of(points)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"cache={str(folder)!r} cannot be a folder: {error.strerror}. Name a folder."
            ) from None

    def read(self, index: int) -> pl.DataFrame | None:
        """Returns a point's saved result, or None if its file is missing or damaged."""
        return _read_result(self._path(index))

    def write(self, index: int, result: pl.DataFrame) -> None:
        content = io.BytesIO()
        result.write_parquet(content, metadata={_FORMAT_KEY: FORMAT_VERSION})
        write_atomically(self._path(index), content.getvalue())

    def _path(self, index: int) -> Path:
        return self._folder / f"{self._function_key[:16]}-{self._point_keys[index]}.parquet"


def _keys_of(points: GridPoints) -> list[str]:
    """Returns the key of each point. A value that many points share is hashed only once."""
    values_by_id = {id(value): value for point in points for value in point.values()}
    try:
        keys = {value_id: key_of(value) for value_id, value in values_by_id.items()}
    except InputError as error:
        raise InputError(
            f"{error}, so it cannot identify a point in the cache. Use numbers and strings in the "
            "grid."
        ) from None
    return [
        digest(repr(sorted((name, keys[id(value)]) for name, value in point.items())))
        for point in points
    ]


def _read_result(path: Path) -> pl.DataFrame | None:
    try:
        raw = path.read_bytes()
        version = pl.read_parquet_metadata(io.BytesIO(raw)).get(_FORMAT_KEY)
        result = pl.read_parquet(raw)
    except (OSError, pl.exceptions.PolarsError):
        return None
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path} has cache version {version}, and this railsim reads {FORMAT_VERSION}. "
            "Upgrade railsim, or name another folder."
        )
    return result
