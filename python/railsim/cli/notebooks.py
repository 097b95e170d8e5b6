"""`railsim notebooks`: copies out the notebooks that ship with railsim."""

from pathlib import Path
from typing import Annotated

import polars as pl
import typer

from railsim._base.errors import InputError
from railsim._base.resources import bundled
from railsim.cli import options
from railsim.cli.output import Printer


def notebooks(
    folder: Annotated[Path, typer.Argument(help="The folder to copy them into.")],
    as_json: options.JsonOption = False,
    as_csv: options.CsvOption = False,
) -> None:
    """Copy the notebooks into a folder. A file that is already there is kept as it is."""
    printer = Printer(as_json, as_csv)
    files = {name: text for name, text in bundled("notebooks").items() if name.endswith(".ipynb")}
    rows = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in sorted(files.items()):
            action = "wrote" if _write_if_missing(folder / name, content) else "kept"
            rows.append({"file": str(folder / name), "action": action})
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Name another folder."
        ) from None
    if printer.is_for_programs:
        printer.table(pl.DataFrame(rows))
    else:
        printer.text(*(f"{row['action']:5} {row['file']}" for row in rows))


def _write_if_missing(path: Path, content: bytes) -> bool:
    """Writes a file unless it exists, and returns whether it was written."""
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        return False
    return True
