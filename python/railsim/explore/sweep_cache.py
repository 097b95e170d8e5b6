"""A folder of finished points, one Parquet file each, so that a sweep can resume."""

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

Points = Sequence[Mapping[str, Any]]


def cache_for(folder: FilePath, function: object, points: Points) -> "SweepCache | None":
    """None, with a warning, for a function that cannot be told from others of its name."""
    try:
        key = key_of([VERSION, function])
    except InputError as error:
        warnings.warn(
            f"This sweep is not cached, because of something that fn reads. {error}. "
            "Make it inside fn, and pass what it is made from in the grid.",
            stacklevel=3,
        )
        return None
    return SweepCache(folder, key, points)


class SweepCache:
    """A point's file is named by the keys of the function and of its arguments' values.

    The function's key includes railsim's version, since a later one may correct a result.
    """

    def __init__(self, folder: FilePath, function_key: str, points: Points) -> None:
        self._folder, self._function_key = as_path(folder), function_key
        # All keys are made before any point runs, since a point may change its arguments.
        self._point_keys = _keys_of(points)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"cache={str(folder)!r} cannot be a folder: {error.strerror}. Name a folder."
            ) from None

    def read(self, place: int) -> pl.DataFrame | None:
        return _stored(self._path(place))

    def write(self, place: int, result: pl.DataFrame) -> None:
        content = io.BytesIO()
        result.write_parquet(content, metadata={_FORMAT_KEY: FORMAT_VERSION})
        write_atomically(self._path(place), content.getvalue())

    def _path(self, place: int) -> Path:
        return self._folder / f"{self._function_key[:16]}-{self._point_keys[place]}.parquet"


def _keys_of(points: Points) -> list[str]:
    values = {id(value): value for point in points for value in point.values()}
    try:
        keys = {place: key_of(value) for place, value in values.items()}
    except InputError as error:
        raise InputError(
            f"{error}, so it cannot name a point in the cache. Use numbers and strings."
        ) from None
    return [
        digest(repr(sorted((name, keys[id(value)]) for name, value in point.items())))
        for point in points
    ]


def _stored(path: Path) -> pl.DataFrame | None:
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
