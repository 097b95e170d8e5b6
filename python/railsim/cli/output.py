"""Prints a command's result, as text and tables for people or as JSON or CSV for programs."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl
import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from railsim._base.display import Summarized
from railsim._base.errors import InputError
from railsim._base.notes import merge_notes
from railsim._base.sheets import csv_text
from railsim._base.text import printable

ColumnFormats = Mapping[str, Callable[[Any], str]]
"""The function that writes each column's cells for people, for the columns that need one."""
_WIDTH_IN_A_FILE = 200


@dataclass(frozen=True)
class Printer:
    """Prints in the format that a command line chose.

    A command prints its answer first, with `text` and `table`, and ends with `notes`. Under
    `--json` or `--csv`, standard output gets only the table, and all text goes to standard error.
    """

    as_json: bool
    as_csv: bool

    def __post_init__(self) -> None:
        if self.as_json and self.as_csv:
            raise InputError("--json and --csv are two formats. Choose one.")

    @property
    def is_for_programs(self) -> bool:
        return self.as_json or self.as_csv

    def text(self, *lines: str) -> None:
        for line in lines:
            typer.echo(printable(line), err=self.is_for_programs)

    def table(
        self,
        table: pl.DataFrame,
        *,
        title: str = "",
        formats: ColumnFormats | None = None,
        sideways: bool = False,
        other_draws: Sequence[pl.DataFrame] = (),
    ) -> None:
        """Prints a table. JSON is a list of its rows, and JSON and CSV keep plain units.

        Args:
            table: The rows to print. The other arguments apply only to a table for people.
            title: A line to print above the table.
            formats: How to write the cells of each column.
            sideways: Whether to print each row as a column, headed by the row's first cell.
            other_draws: The same table from other seeds. Each cell spans its values in them all.
        """
        if self.as_json:
            typer.echo(json.dumps(table.to_dicts(), indent=2))
        elif self.as_csv:
            typer.echo(csv_text(table), nl=False)
        else:
            _print_cells(_cells([table, *other_draws], formats or {}, sideways), title)

    def notes(self, *groups: Iterable[str], written: Iterable[Path] = ()) -> None:
        """Prints each note once, the most important first, and then the files that were written."""
        self.text(*filter(None, merge_notes(*groups)))
        self.text(*(f"Wrote {path}" for path in written))


def summary_lines(result: Summarized) -> list[str]:
    """Returns the lines of a result's `repr` without its notes, which a command prints last."""
    facts = result._facts()
    width = max(map(len, facts), default=0)
    return [result._title(), *(f"  {label:<{width}}  {text}" for label, text in facts.items())]


def span(
    values: Sequence[Any], format_value: Callable[[Any], str] | None, between: str = " to "
) -> str:
    """Writes the range of some numbers. If any value is not a number, it lists them all instead.

    Example:
        >>> span([3, 1, 2], "{} ms".format), span(["ring", "tree", "ring"], None)
        ('1 to 3 ms', 'ring or tree')
    """
    if not all(isinstance(value, int | float) for value in values):
        return " or ".join(dict.fromkeys(_cell(value, format_value) for value in values))
    lowest = _cell(min(values), format_value)
    highest = _cell(max(values), format_value)
    if lowest == highest:
        return highest
    _, _, unit = highest.partition(" ")
    return lowest.removesuffix(f" {unit}") + between + highest


def _cells(draws: list[pl.DataFrame], formats: ColumnFormats, sideways: bool) -> list[list[str]]:
    """Returns the text of each cell, row by row. The first row has the headings."""
    columns = []
    for name in draws[0].columns:
        values_by_row = zip(*(table[name] for table in draws), strict=True)
        texts = [span(values, formats.get(name)) for values in values_by_row]
        columns.append([name.replace("_", " "), *texts])
    return columns if sideways else [list(row) for row in zip(*columns, strict=True)]


def _cell(value: object, format_value: Callable[[Any], str] | None) -> str:
    if value is None:
        return "–"
    if format_value:
        return format_value(value)
    if isinstance(value, float):
        return f"{value:,.4g}"
    return f"{value:,}" if type(value) is int else str(value)


def _print_cells(cells: list[list[str]], title: str) -> None:
    headings, *rows = cells
    # Wrapping each string in `Text` keeps rich from reading users' names as markup.
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for position, heading in enumerate(headings):
        table.add_column(
            Text(printable(heading)), justify="left" if position == 0 else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:
        console = Console(width=_WIDTH_IN_A_FILE)
    if title:
        console.print(Text(printable(title), style="bold"))
    console.print(table)
