"""Reads users' tables of links: the columns' headers, their units, and the nodes' names."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import polars as pl

from railsim._base.checks import true_or_false
from railsim._base.columns import Ints, ints
from railsim._base.divisors import ceil_div
from railsim._base.errors import InputError
from railsim._base.files import errors_located_at
from railsim._base.link_units import LEAST_BANDWIDTH, WrittenColumn, has_unit, unit_notes
from railsim._base.notes import ProblemNote
from railsim._base.sheets import split_unit
from railsim._base.units import parse_bandwidth, parse_time
from railsim.hardware.catalogue import MAX_GPUS

REQUIRED_LINK_COLUMNS = ("src", "dst", "bandwidth")
_SYNONYMS = {"source": "src", "from": "src", "target": "dst", "to": "dst", "destination": "dst"}
_SYNONYMS |= {"bw": "bandwidth", "capacity": "bandwidth", "delay": "latency"}
_PARSERS: dict[str, Callable[[str, object], float]] = {
    "bandwidth": parse_bandwidth,
    "latency": parse_time,
}
# `Cluster.links` has these columns too. They add no information, so they are ignored silently.
_IMPLIED = ("link", "kind")


class LinkHeader(NamedTuple):
    """The meaning of a header: a field of a link, and the unit of the column's plain numbers."""

    field: str
    unit: str = ""

    @staticmethod
    def of(header: str) -> "LinkHeader":
        """Parses a header. `Latency (us)`, `latency_us` and `delay` all mean `latency`.

        A header that is not understood becomes a field of that name.
        """
        word, unit = split_unit(header)
        field = _SYNONYMS.get(word, word)
        if not unit:
            return LinkHeader(field)
        unit = re.sub(r"(?i)[_ ](per[_ ])?s(ec)?$", "/s", unit)
        try:
            _PARSERS[field](header, f"1{unit}")
        except (KeyError, InputError):
            return LinkHeader(header)
        return LinkHeader(field, unit)

    def parse(self, cell: object) -> float:
        """Converts a cell to bytes per second or seconds. A unit in the cell beats the header's."""
        return _PARSERS[self.field](
            self.field, f"{cell}{self.unit}" if self.unit and not has_unit(cell) else cell
        )


def link_columns(
    headers: Iterable[str], known: Iterable[str]
) -> tuple[dict[str, str], tuple[str, ...]]:
    """Returns the header that gives each known field, and a note on any ignored columns."""
    found: dict[str, str] = {}
    fields = [*known]
    ignored = []
    # A header that is exactly a field's name takes precedence over a synonym.
    for header in sorted(filter(None, headers), key=lambda header: header.lower() not in fields):
        field = LinkHeader.of(header).field
        if field in found and (header.lower() == field or found[field].lower() != field):
            raise InputError(f"{found[field]!r} and {header!r} both give the {field}. Keep one.")
        if field in fields and field not in found:
            found[field] = header
        elif field not in _IMPLIED:
            ignored.append(repr(header[:40]))
    if missing := [field for field in REQUIRED_LINK_COLUMNS if field not in found]:
        raise InputError(
            f"There is no column {missing[0]!r}. Give it {', '.join(REQUIRED_LINK_COLUMNS)}."
        )
    note = f"Columns passed over: {', '.join(ignored[:10])}. Only {', '.join(fields)} are read."
    return found, (note,) if ignored else ()


def clean_links(table: pl.DataFrame, latency: float) -> tuple[pl.DataFrame, tuple[str, ...]]:
    """Returns the table with standard column names and plain units, and any notes on it.

    A link whose latency is blank gets `latency`.
    """
    headers, notes = link_columns(table.columns, [*REQUIRED_LINK_COLUMNS, "latency", "copper"])
    if table.is_empty():
        raise InputError("The table has no link. Add rows such as gpu0, leaf0, 400Gb/s.")
    columns = {end: _names(table[headers[end]], end) for end in ("src", "dst")}
    blank = pl.Series([None] * len(table))
    written = []
    for field, default in {"bandwidth": None, "latency": latency}.items():
        cells = table[headers[field]] if field in headers else blank
        column = LinkHeader.of(headers.get(field, field))
        columns[field] = _converted(cells, column.parse, default)
        distinct = [cell for cell in cells.unique(maintain_order=True) if cell not in (None, "")]
        written.append(WrittenColumn(cells.name, column.unit, distinct))
    cells = table[headers["copper"]] if "copper" in headers else blank
    columns["copper"] = _converted(cells, lambda cell: true_or_false("copper", cell), False)
    return pl.DataFrame(columns), notes + unit_notes(*written, is_file=False)


def missing_unit_notes(name: str, bandwidth: float) -> tuple[str, ...]:
    """Returns a note if a bandwidth is so low that its unit was probably left out."""
    if bandwidth >= LEAST_BANDWIDTH:
        return ()
    note = f"{name}={bandwidth:g} is in bytes a second. For gigabits, write '{bandwidth:g}Gb/s'."
    return (ProblemNote(note),)


def _names(cells: pl.Series, end: str) -> pl.Series:
    """Returns the node names in a `src` or `dst` column. A plain number n becomes `gpu<n>`."""
    if not (cells.dtype.is_integer() or cells.dtype in (pl.String, pl.Categorical, pl.Enum)):
        raise InputError(f"{end} holds {cells.dtype}. Use names such as gpu0, or GPUs' numbers.")
    names = cells.cast(pl.String).str.strip_chars().fill_null("")
    if (wrong := names.str.contains(r"^(-\d+)?$")).any():
        raise InputError(f"Row {wrong.arg_max()}: {end} names no node. Use one such as gpu0.")
    return names.str.replace(r"^\d+$", "gpu$0")


def _converted(cells: pl.Series, convert: Callable[[object], object], default: object) -> pl.Series:
    """Converts a column. Each distinct cell is converted once, since a large table has few."""
    if cells.dtype.is_nested() or cells.dtype == pl.Object:
        raise InputError(f"{cells.name} holds {cells.dtype}. Use plain numbers or text.")
    rows = pl.DataFrame({"cell": cells}).with_row_index("row")
    firsts = rows.select(pl.col("row").first().over("cell")).to_series().to_numpy()
    distinct, place = np.unique(firsts, return_inverse=True)
    values = []
    for row in distinct.tolist():
        with errors_located_at(f"Row {row}"):
            is_blank = cells[row] in (None, "") and default is not None
            values.append(default if is_blank else convert(cells[row]))
    return pl.Series(values).gather(place)


class NumberedNodes(NamedTuple):
    """The two ends of each link, as node numbers.

    The GPUs are numbered first, and then the switches in the order in which the table names them.
    """

    src: Ints
    dst: Ints
    n_gpus: int
    switches: tuple[str, ...]

    @staticmethod
    def of(links: pl.DataFrame, domain_size: int = 1) -> "NumberedNodes":
        """Numbers a table's nodes, ignoring letter case. The GPUs are rounded up to domains."""
        ends = links["src"].append(links["dst"]).gather(_interleaving_order(len(links)))
        name = pl.col("name")
        key = name.str.to_lowercase()
        gpu = key.str.extract(r"^gpu[ _-]?(\d{1,9})$").cast(pl.Int64)
        spellings = pl.DataFrame({"name": ends.unique(maintain_order=True)})
        spellings = spellings.with_columns(gpu=gpu, proper=name.first().over(key))
        if (last := spellings.select(pl.col("gpu").max()).item()) is None:
            raise InputError("No node is a GPU. Name the GPUs gpu0, gpu1 and so on.")
        if last >= MAX_GPUS:
            raise InputError(f"There is a gpu{last}, and the limit is {MAX_GPUS:,} GPUs.")
        n_gpus = ceil_div(last + 1, domain_size) * domain_size
        switches = spellings.filter(pl.col("gpu").is_null())["proper"].unique(maintain_order=True)
        numbers = pl.Series(np.arange(len(switches)) + n_gpus)
        node = spellings["gpu"].fill_null(
            spellings["proper"].replace_strict(switches, numbers, default=-1, return_dtype=pl.Int64)
        )
        src, dst = ints(ends.replace_strict(spellings["name"], node)).reshape(-1, 2).T.copy()
        if (loops := np.flatnonzero(src == dst)).size:
            raise InputError(
                f"A link leads from {links['src'][int(loops[0])]} to itself. Remove it."
            )
        return NumberedNodes(src, dst, n_gpus, tuple(switches))

    @property
    def n_nodes(self) -> int:
        return self.n_gpus + len(self.switches)

    @property
    def names(self) -> tuple[str, ...]:
        return (*(f"gpu{gpu}" for gpu in range(self.n_gpus)), *self.switches)


def _interleaving_order(count: int) -> Ints:
    """Returns the indices that interleave two concatenated lists of `count` entries each."""
    return np.arange(2 * count).reshape(2, -1).T.ravel()
