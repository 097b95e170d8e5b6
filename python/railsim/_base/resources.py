"""The files of `data/` and `notebooks/`, from a checkout or from an installed wheel."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any, Literal

import polars as pl

from railsim._base.extension import core

_CHECKOUT = Path(__file__).parents[3]


@cache
def bundled(folder: Literal["data", "notebooks"]) -> dict[str, bytes]:
    """The content of each file in a folder, by name.

    A checkout is read in place, so that an edit to its data needs no build.
    """
    if (_CHECKOUT / "rust" / "py" / "build.rs").exists():
        paths = sorted((_CHECKOUT / folder).iterdir())
        return {path.name: path.read_bytes() for path in paths if path.is_file()}
    return dict(core.embedded_files(folder))


@cache
def data_table(name: str) -> pl.DataFrame:
    return pl.read_csv(bundled("data")[name], infer_schema_length=None)


def data_toml(name: str) -> dict[str, Any]:
    return tomllib.loads(bundled("data")[name].decode())
