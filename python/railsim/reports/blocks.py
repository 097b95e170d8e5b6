"""The pieces of a report. Each takes plain text, and escapes it when it writes its HTML."""

import base64
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any

import polars as pl

from railsim.charts.theme import AnyChart


@dataclass(frozen=True)
class PartHeading:
    """A top-level heading, which starts a new sheet when the report is printed."""

    text: str

    def html(self) -> str:
        return f'<h1 class="part">{escape(self.text)}</h1>'


@dataclass(frozen=True)
class Heading:
    text: str

    def html(self) -> str:
        return f"<h2>{escape(self.text)}</h2>"


@dataclass(frozen=True)
class Callout:
    """Sentences that stand out from the page, such as a report's answer."""

    sentences: Sequence[str]

    def html(self) -> str:
        return f'<div class="verdict">{_elements("p", self.sentences)}</div>'


@dataclass(frozen=True)
class Bullets:
    lines: Sequence[str]

    def html(self) -> str:
        return f"<ul>{_elements('li', self.lines)}</ul>" if self.lines else ""


@dataclass(frozen=True)
class FactList:
    """A table with a label and a value in each row."""

    by_label: Mapping[str, str]

    def html(self) -> str:
        rows = (
            _elements("th", [label]) + _elements("td", [text])
            for label, text in self.by_label.items()
        )
        return f'<table class="facts">{"".join(f"<tr>{row}</tr>" for row in rows)}</table>'


@dataclass(frozen=True)
class Download:
    """A link to a CSV file that the page carries inside it."""

    label: str
    name: str
    text: str

    def html(self) -> str:
        address = f"data:text/csv;base64,{base64.b64encode(self.text.encode()).decode()}"
        link = f'<a download="{escape(self.name)}" href="{address}">{escape(self.label)}</a>'
        return f'<p class="download">{link}</p>'


@dataclass(frozen=True, eq=False)
class ReportTable:
    """A table for people. A column named `step_time` gets the heading "Step time"."""

    rows: pl.DataFrame
    formats: Mapping[str, Callable[[Any], str]] = field(default_factory=dict)
    """The function that writes each column's cells, for the columns that need one."""
    small_print: Mapping[str, str] = field(default_factory=dict)
    """Maps a column to another column, whose text is shown in small print under its cells."""

    def html(self) -> str:
        columns = [name for name in self.rows.columns if name not in self.small_print.values()]
        attributes = {
            column: ' class="number"' if self.rows.schema[column].is_numeric() else ""
            for column in columns
        }
        head = "".join(
            f"<th{attributes[column]}>{escape(_column_heading(column))}</th>" for column in columns
        )
        body = []
        for row in self.rows.iter_rows(named=True):
            cells = (f"<td{attributes[name]}>{self._cell_html(row, name)}</td>" for name in columns)
            body.append(f"<tr>{''.join(cells)}</tr>")
        table = f"<table><thead><tr>{head}</tr></thead>{''.join(body)}</table>"
        return f'<div class="table">{table}</div>'

    def _cell_html(self, row: Mapping[str, Any], column: str) -> str:
        html = escape(self._text(column, row[column]))
        if column in self.small_print and (detail := row[self.small_print[column]]):
            html += f"<small>{escape(detail)}</small>"
        return html

    def _text(self, column: str, cell: object) -> str:
        return "" if cell is None else self.formats.get(column, _cell_text)(cell)


ReportBlock = (
    PartHeading
    | Heading
    | Callout
    | Bullets
    | FactList
    | Download
    | ReportTable
    | str
    | pl.DataFrame
    | AnyChart
)
"""Anything that a page can hold. A string becomes a paragraph."""


def _elements(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def _column_heading(column: str) -> str:
    return column[:1].upper() + column[1:].replace("_", " ")


def _cell_text(cell: object) -> str:
    if isinstance(cell, bool):
        return "yes" if cell else "no"
    if isinstance(cell, int | float):
        return f"{cell:,.0f}" if abs(cell) >= 1000 else f"{cell:.4g}"
    if isinstance(cell, list):
        return ", ".join(map(_cell_text, cell))
    return "" if cell is None else str(cell)
