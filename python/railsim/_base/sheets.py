"""Reads CSV as people and spreadsheets save it, and writes it so that text stays text."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence

import polars as pl

from railsim._base.errors import InputError
from railsim._base.text import printable

_LINES_ABOVE_A_HEADER = 50
# A cell such as #N/A or #DIV/0! is a spreadsheet's error, and its row must not be passed over.
_COMMENT = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$)")
_GROUPED = re.compile(r"[1-9]\d{0,2}\.\d{3}\D*")
_WITH_A_UNIT = re.compile(r"\W*([a-z]+)(?:[\W_]+(?:in[\W_]+)?(.*?))?[\s)\]]*", re.IGNORECASE)


class Sheet:
    """The rows under the first line that has the required columns, with any common separator.

    `field_of` says what a header means. Blank rows, `#` comments and repeats of the header are
    passed over.
    """

    def __init__(
        self, place: object, text: str, required: Sequence[str], field_of: Callable[[str], str]
    ) -> None:
        self._place, self._lines = place, text.split("\n")
        for number, line in enumerate(self._lines[:_LINES_ABOVE_A_HEADER], start=1):
            for separator in ",;\t|":
                cells = next(
                    csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True)
                )
                self.headers = [cell.strip("# \t") for cell in cells]
                if set(required) <= set(map(field_of, self.headers)):
                    self._above, self._separator = number, separator
                    self._has_decimal_commas = separator == ";" and bool(re.search(r"\d,\d", text))
                    return
        raise InputError(f"{place} has no header with the columns {', '.join(required)}. Add one.")

    def __iter__(self) -> Iterator[tuple[int, dict[str, str]]]:
        """The number of each line, and its cells by header."""
        lines = self._lines[self._above :]
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True)
        try:
            for raw in reader:
                line, cells = self._above + reader.line_num, [cell.strip() for cell in raw]
                if any(cells) and not _COMMENT.match(cells[0]) and cells != self.headers:
                    yield line, self._row(line, cells)
        except csv.Error as error:
            line = self._above + reader.line_num
            raise InputError(f"{self._place}, line {line}: {error}.") from None

    def _row(self, line: int, cells: list[str]) -> dict[str, str]:
        if any("\0" in cell or "\x1b" in cell for cell in cells):
            raise InputError(
                f"{self._place}, line {line}: a cell holds a NUL or a terminal's colour code. "
                "Save the file as plain text."
            )
        if any(cells[len(self.headers) :]):
            raise InputError(
                f"{self._place}, line {line}: {len(cells)} cells under {len(self.headers)} "
                f"columns. Quote a cell that holds {self._separator!r}."
            )
        if self._has_decimal_commas and (grouped := [*filter(_GROUPED.fullmatch, cells)]):
            raise InputError(
                f"{self._place}, line {line}: beside decimal commas, {grouped[0][:20]!r} may be in "
                "thousands. Write it without the point."
            )
        if self._separator != ",":
            cells = [*map(_with_decimal_point, cells)]
        return dict.fromkeys(self.headers, "") | dict(zip(self.headers, cells, strict=False))


def split_unit(header: str) -> tuple[str, str]:
    """A header's first word and what follows, as in `Latency (us)` or `delay_in_us`."""
    match = _WITH_A_UNIT.fullmatch(header[:200])
    return (match[1].lower(), match[2] or "") if match else (header, "")


def _with_decimal_point(cell: str) -> str:
    # "1,250" may be a thousand or a decimal, so it stays as it is and its reader refuses it.
    match = re.fullmatch(r"(-?\d+),(\d+)(\D*|[eE][-+]?\d+)", cell)
    if match and (len(match[2]) != 3 or match[1] == "0"):
        return f"{match[1]}.{match[2]}{match[3]}"
    return cell


def csv_text(table: pl.DataFrame) -> str:
    """CSV in which no text can pass for a spreadsheet formula or a terminal's code."""
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    for row in [table.columns, *table.iter_rows()]:
        writer.writerow(_as_text(cell) if isinstance(cell, str) else cell for cell in row)
    return out.getvalue()


def _as_text(cell: str) -> str:
    # Some spreadsheets trim a cell before they look at its first character.
    is_formula = cell.startswith("\t") or cell.lstrip().startswith(tuple("=+-@"))
    return "'" * is_formula + printable(cell)
