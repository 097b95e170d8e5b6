"""Reads requests from CSV or JSON lines, in our columns or Azure's, Mooncake's or BurstGPT's."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from railsim._base.errors import InputError, TooLargeError
from railsim._base.files import FilePath, errors_located_at, read_text
from railsim._base.sheets import Sheet, left_out_notes
from railsim.formats.cells import Header, count_in
from railsim.formats.time_columns import TimeColumn

MAX_REQUESTS = 10_000_000
LENGTHS = ("input_tokens", "output_tokens")
# The lengths go by the names of railsim, Azure, BurstGPT and Mooncake, in that order.
_HEADERS = {
    "arrival": ("arrival", "arrivaltime", "timestamp"),
    "input_tokens": ("inputtokens", "contexttokens", "requesttokens", "inputlength"),
    "output_tokens": ("outputtokens", "generatedtokens", "responsetokens", "outputlength"),
}
_FIELDS = {header: field for field, headers in _HEADERS.items() for header in headers}

_Rows = Iterator[tuple[int, dict[str, str]]]


class RequestTable(NamedTuple):
    table: pl.DataFrame
    lines: list[int]
    """Of each row, in the file."""
    notes: tuple[str, ...]


def read_request_table(path: FilePath) -> RequestTable:
    text = read_text(path)
    if text.lstrip().startswith("{"):
        headers, rows = [*next(_json_lines(path, text))[1]], _json_lines(path, text)
        left_out = Counter[str]()
    else:
        sheet = Sheet(path, text, LENGTHS, _field_of)
        headers, rows, left_out = sheet.headers, iter(sheet), sheet.left_out
    header_of = _chosen(path, headers)
    timing = _arrival_column(header_of)
    # A service's own log has the requests that failed, with no tokens.
    is_a_log = header_of["output_tokens"].word != "outputtokens"
    arrivals, prompts, outputs, lines = list[float](), list[int](), list[int](), list[int]()
    for line, cells in rows:
        if len(lines) == MAX_REQUESTS:
            raise TooLargeError(f"{path}, line {line} is past the limit of {MAX_REQUESTS:,} rows.")
        with errors_located_at(f"{path}, line {line}"):
            prompt, output = (count_in(name, cells.get(header_of[name].text)) for name in LENGTHS)
            if is_a_log and not output:
                left_out["requests that failed, with no output"] += 1
                continue
            if timing:
                arrivals.append(timing.read(cells.get(timing.header.text, "")))
        prompts.append(prompt)
        outputs.append(output)
        lines.append(line)
    if not lines:
        raise InputError(f"{path} has no request that was answered. Add a row for each.")
    table = pl.DataFrame({"input_tokens": prompts, "output_tokens": outputs})
    if timing:
        with errors_located_at(path):
            first = min(arrivals) if timing.holds_dates() else 0.0
        table.insert_column(0, pl.Series("arrival", arrivals) - first)
    return RequestTable(table, lines, left_out_notes(left_out))


def _field_of(header: str) -> str:
    return _FIELDS.get(Header.of(header, _FIELDS).word, header)


def _arrival_column(header_of: dict[str, Header]) -> TimeColumn | None:
    if not (header := header_of.get("arrival")):
        return None
    is_mooncake = (header.word, header_of["input_tokens"].word) == ("timestamp", "inputlength")
    return TimeColumn(header._replace(unit=header.unit or "ms") if is_mooncake else header)


def _chosen(path: FilePath, headers: list[str]) -> dict[str, Header]:
    """For each field that the file has, its header."""
    chosen: dict[str, Header] = {}
    for header in (one for one in headers if _field_of(one) in _HEADERS):
        if (field := _field_of(header)) in chosen:
            raise InputError(
                f"{path} has both {chosen[field].text[:40]!r} and {header[:40]!r}. Keep one."
            )
        chosen[field] = Header.of(header, _FIELDS)
    if missing := [name for name in LENGTHS if name not in chosen]:
        raise InputError(f"{path} has no {missing[0]}. Give each request {' and '.join(LENGTHS)}.")
    return chosen


def _json_lines(path: FilePath, text: str) -> _Rows:
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        try:
            entries = json.loads(line).items()
        except (ValueError, RecursionError, AttributeError):
            raise InputError(
                f"{path}, line {number} is no JSON object. Write one request on each line."
            ) from None
        yield number, {key: str(value) for key, value in entries if not isinstance(value, list)}
