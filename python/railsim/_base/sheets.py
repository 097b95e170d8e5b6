"""Reads CSV as people and spreadsheets save it, and writes it so that text stays text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import polars as pl

from railsim._base.errors import InputError
from railsim._base.files import errors_located_at
from railsim._base.text import printable

_LINES_ABOVE_A_HEADER = 50
# A cell such as #N/A or #DIV/0! is a spreadsheet's error, and its row must not be passed over.
_COMMENT = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$)")
_MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}\D*")
_WITH_A_COMMA = re.compile(r"(-?\d+),(\d+)(\D*|[eE][-+]?\d+)")
_WITH_A_UNIT = re.compile(r"\W*([a-z]+)(?:[\W_]+(?:in[\W_]+)?(.*?))?[\s)\]]*", re.IGNORECASE)
_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum|average|mean)( \(.*\))? ?:?", re.IGNORECASE)
# What a total may hold: a number with any unit, a time such as 1-02:30:00, or a dash. No date.
_FIGURE = re.compile(r"(\d++-)?\d[\d.,: ]*+([eE][-+]?\d++)?[^\d]*+|[-–]")

Splitter = Callable[[str], list[str]]


class _Record(NamedTuple):
    line: int
    cells: list[str]


class _DecimalMarks(NamedTuple):
    """1,250 and 1.250 each have two meanings. The table's other numbers may show which holds."""

    has_commas: bool
    """Whether some number has a comma that can only be a decimal mark, as in 12,5."""
    has_points: bool
    """Whether some number has a point that can only be a decimal mark, as in 12.5."""
    point_may_group: bool
    """Whether a point may mark thousands in this table."""

    @staticmethod
    def of(text: str, separator: str) -> "_DecimalMarks":
        def is_decimal(mark: str) -> bool:
            figure = rf"(0{mark}\d++|\d++{mark}(\d\d?|\d{{4,}}+))(?![\d.,])"
            return bool(re.search(rf'[\n{separator}][ "]*+{figure}', text))

        if separator == ",":
            return _DecimalMarks(has_commas=False, has_points=True, point_may_group=False)
        has_commas, has_points = is_decimal(","), is_decimal(r"\.")
        # Spreadsheets write semicolons in the countries where a point marks thousands.
        may_group = has_commas or (separator == ";" and not has_points)
        return _DecimalMarks(has_commas, has_points, may_group)

    def with_decimal_point(self, cell: str) -> str:
        """Turns a decimal comma into a point. A doubtful number stays, for its reader to refuse."""
        match = _WITH_A_COMMA.fullmatch(cell)
        if not match:
            return cell
        before, after, unit = match.groups()
        may_be_thousands = len(after) == 3 and before != "0"
        table_uses_commas = self.has_commas and not self.has_points
        return f"{before}.{after}{unit}" if table_uses_commas or not may_be_thousands else cell


class Sheet:
    """A table of text, whose header is the first line that has all the required columns.

    Cells may be separated by commas, semicolons, tabs or bars. `field_of` gives the field that a
    column's header stands for. Blank rows, `#` comments, repeats of the header and rows of totals
    are skipped. `place` names the file in errors.
    """

    def __init__(
        self, place: object, text: str, required: Sequence[str], field_of: Callable[[str], str]
    ) -> None:
        self._place, self._lines = place, text.split("\n")
        self.left_out = Counter[str]()
        """Counts, by reason, the rows that were skipped and that a user may have meant as data."""
        nearest_line, lacking = 0, list(required)
        for number, line in enumerate(self._lines[:_LINES_ABOVE_A_HEADER], start=1):
            for separator in ",;\t|":
                cells = next(
                    csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True)
                )
                self.headers = [cell.strip("# \t") for cell in cells]
                fields = [*map(field_of, self.headers)]
                missing = [field for field in required if field not in fields]
                if not missing:
                    self._header_line, self.separator = number, separator
                    self.has_quoted_header = '"' in line
                    self._required = [fields.index(field) for field in required]
                    self._marks = _DecimalMarks.of(text, separator)
                    self._refuse_repeated_columns()
                    return
                if len(missing) < len(lacking):
                    nearest_line, lacking = number, missing
        advice = "Add one."
        if nearest_line:
            advice = f"Line {nearest_line} lacks {' and '.join(lacking)}."
        raise InputError(f"{place} has no header with the columns {', '.join(required)}. {advice}")

    def _refuse_repeated_columns(self) -> None:
        for header in (self.headers[column] for column in self._required):
            if self.headers.count(header) > 1:
                raise InputError(
                    f"{self._place}, line {self._header_line}: two columns are named "
                    f"{header[:40]!r}. Keep one."
                )

    def __iter__(self) -> Iterator[tuple[int, dict[str, str]]]:
        return self.rows()

    def rows(self, split: Splitter | None = None) -> Iterator[tuple[int, dict[str, str]]]:
        """The number of each line, and its cells by header.

        `split` takes the place of CSV's rules, for a writer that does not quote its cells.
        """
        records = self._unquoted(split) if split else self._quoted()
        filled = (row for row in records if any(row.cells) and row.cells != self.headers)
        for line, cells in self._without_totals(filled):
            yield line, self._row(line, cells)

    def _quoted(self) -> Iterator[_Record]:
        lines = self._lines[self._header_line :]
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
        line = self._header_line + 1
        try:
            for raw in reader:
                last, cells = self._header_line + reader.line_num, [cell.strip() for cell in raw]
                if last > line and any(map(self._holds_a_row, cells)):
                    raise csv.Error("a quote is left open, and takes in the next rows. Close it")
                if not _COMMENT.match(cells[0] if cells else ""):
                    yield _Record(line, cells)
                elif len(cells) == len(self.headers):
                    self.left_out["rows that start with #"] += 1
                line = last + 1
        except csv.Error as error:
            raise InputError(f"{self._place}, line {line}: {error}.") from None

    def _holds_a_row(self, cell: str) -> bool:
        return cell.count(self.separator) >= len(self.headers) - 1

    def _unquoted(self, split: Splitter) -> Iterator[_Record]:
        for line, text in enumerate(self._lines[self._header_line :], start=self._header_line + 1):
            is_comment = text.startswith("#") and not self._holds_a_row(text)
            if text.replace(self.separator, "").strip() and not is_comment:
                with errors_located_at(f"{self._place}, line {line}"):
                    cells = split(text)
                yield _Record(line, cells)

    def _without_totals(self, records: Iterator[_Record]) -> Iterator[_Record]:
        """A row labelled as a total is data only if it is complete and other data follows it."""
        held: list[_Record] = []
        for record in records:
            if not _is_labelled_as_a_total(record.cells):
                yield from held
                yield record
                held.clear()
            elif self._is_complete(record.cells):
                held.append(record)
            else:
                self.left_out["rows of totals"] += 1
        self.left_out["rows of totals"] += len(held)

    def _is_complete(self, cells: list[str]) -> bool:
        needed = [cells[column] if column < len(cells) else "" for column in self._required]
        return all(needed) and not any(map(_TOTAL.fullmatch, needed))

    def _row(self, line: int, cells: list[str]) -> dict[str, str]:
        if any("\0" in cell or "\x1b" in cell for cell in cells):
            raise InputError(
                f"{self._place}, line {line}: a cell holds a NUL or a terminal's colour code. "
                "Save the file as plain text."
            )
        if any(cells[len(self.headers) :]):
            raise InputError(
                f"{self._place}, line {line}: {len(cells)} cells under {len(self.headers)} "
                f"columns. Quote a cell that holds {self.separator!r}."
            )
        if self._marks.point_may_group and (
            grouped := [*filter(_MAYBE_THOUSANDS.fullmatch, cells)]
        ):
            where = "beside decimal commas" if self._marks.has_commas else "between semicolons"
            raise InputError(
                f"{self._place}, line {line}: {where}, {grouped[0][:20]!r} may be in thousands. "
                "Write it without the point."
            )
        if self.separator != ",":
            cells = [*map(self._marks.with_decimal_point, cells)]
        return dict.fromkeys(self.headers, "") | dict(zip(self.headers, cells, strict=False))


def _is_labelled_as_a_total(cells: list[str]) -> bool:
    """Whether a row starts with "Total", or has only figures beside a word such as "Sum"."""
    if not (label := next(filter(_TOTAL.fullmatch, cells), None)):
        return False
    filled = [cell for cell in cells if cell]
    if filled[0] == label and "total" in label.lower():
        return True
    return all(_FIGURE.fullmatch(cell) for cell in filled if cell != label)


def left_out_notes(counts: Mapping[str, int]) -> tuple[str, ...]:
    """A note for each reason why rows of a table were left out."""
    return tuple(f"Left out: {reason} ({count:,})." for reason, count in counts.items() if count)


def split_unit(header: str) -> tuple[str, str]:
    """A header's first word and what follows, as in `Latency (us)` or `delay_in_us`."""
    match = _WITH_A_UNIT.fullmatch(header[:200])
    return (match[1].lower(), match[2] or "") if match else (header, "")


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
    return f"'{printable(cell)}" if is_formula else printable(cell)
