"""Reads requests from CSV or JSON lines, as railsim, Azure, Mooncake or BurstGPT write them."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from railsim._base.errors import InputError, TooLargeError
from railsim._base.files import FilePath, errors_located_at, read_text
from railsim._base.sheets import Sheet, left_out_notes
from railsim.formats.cells import TableHeader, parse_count
from railsim.formats.time_columns import TimeColumn

MAX_REQUESTS = 10_000_000
LENGTH_COLUMNS = ("input_tokens", "output_tokens")
# The headers of the lengths are railsim's, Azure's, BurstGPT's and Mooncake's, in that order.
_KEYS_BY_FIELD = {
    "arrival": ("arrival", "arrivaltime", "timestamp"),
    "input_tokens": ("inputtokens", "contexttokens", "requesttokens", "inputlength"),
    "output_tokens": ("outputtokens", "generatedtokens", "responsetokens", "outputlength"),
}
_FIELD_BY_KEY = {header: field for field, headers in _KEYS_BY_FIELD.items() for header in headers}


class RequestTable(NamedTuple):
    table: pl.DataFrame
    lines: list[int]
    """The number of each row's line in the file."""
    notes: tuple[str, ...]


def read_request_table(path: FilePath) -> RequestTable:
    """Reads the requests in a file. Arrivals are in seconds, and dates count from the earliest."""
    text = read_text(path)
    if text.lstrip().startswith("{"):
        _, first_row = next(_json_lines(path, text))
        headers = list(first_row)
        rows = _json_lines(path, text)
        left_out = Counter[str]()
    else:
        sheet = Sheet(path, text, LENGTH_COLUMNS, _field_of)
        headers = sheet.headers
        rows = iter(sheet)
        left_out = sheet.left_out
    header_of = _headers_by_field(path, headers)
    arrival_column = _arrival_column(header_of)
    # The trace of a real service also lists the requests that failed, which have no output.
    is_service_trace = header_of["output_tokens"].key != "outputtokens"
    arrivals: list[float] = []
    prompts: list[int] = []
    outputs: list[int] = []
    lines: list[int] = []
    for line, cells in rows:
        if len(lines) == MAX_REQUESTS:
            raise TooLargeError(f"{path}, line {line} is past the limit of {MAX_REQUESTS:,} rows.")
        with errors_located_at(f"{path}, line {line}"):
            prompt, output = (
                parse_count(name, cells.get(header_of[name].text)) for name in LENGTH_COLUMNS
            )
            if is_service_trace and not output:
                left_out["requests that failed, with no output"] += 1
                continue
            if arrival_column:
                arrivals.append(arrival_column.read(cells.get(arrival_column.header.text, "")))
        prompts.append(prompt)
        outputs.append(output)
        lines.append(line)
    if not lines:
        raise InputError(f"{path} has no request that was answered. Add a row for each request.")
    table = pl.DataFrame({"input_tokens": prompts, "output_tokens": outputs})
    if arrival_column:
        with errors_located_at(path):
            origin = min(arrivals) if arrival_column.holds_dates() else 0.0
        table.insert_column(0, pl.Series("arrival", arrivals) - origin)
    return RequestTable(table, lines, left_out_notes(left_out))


def _field_of(header: str) -> str:
    return _FIELD_BY_KEY.get(TableHeader.parse(header, _FIELD_BY_KEY).key, header)


def _arrival_column(header_of: dict[str, TableHeader]) -> TimeColumn | None:
    if not (header := header_of.get("arrival")):
        return None
    # Mooncake's timestamps are in milliseconds.
    is_mooncake = (header.key, header_of["input_tokens"].key) == ("timestamp", "inputlength")
    return TimeColumn(header._replace(unit=header.unit or "ms") if is_mooncake else header)


def _headers_by_field(path: FilePath, headers: list[str]) -> dict[str, TableHeader]:
    """Finds the header of each field that the file has."""
    header_of: dict[str, TableHeader] = {}
    for header in headers:
        if (field := _field_of(header)) not in _KEYS_BY_FIELD:
            continue
        if field in header_of:
            raise InputError(
                f"{path} has both {header_of[field].text[:40]!r} and {header[:40]!r}. Keep one."
            )
        header_of[field] = TableHeader.parse(header, _FIELD_BY_KEY)
    if missing := [name for name in LENGTH_COLUMNS if name not in header_of]:
        raise InputError(
            f"{path} has no {missing[0]}. Give each request {' and '.join(LENGTH_COLUMNS)}."
        )
    return header_of


def _json_lines(path: FilePath, text: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each line's number and its entries as text. Lists, such as hashes, are dropped."""
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        try:
            entries = json.loads(line).items()
        except (ValueError, RecursionError, AttributeError):
            raise InputError(
                f"{path}, line {number} is not a JSON object. Write one request on each line."
            ) from None
        yield number, {key: str(value) for key, value in entries if not isinstance(value, list)}
