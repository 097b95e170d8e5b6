"""Reads the list of arguments that Megatron prints, even if a launcher has cut its lines in two.

Each line is an entry of the form `  name ...... value`, where the name and the dots together fill
a fixed width. `srun` passes on whatever a task has written so far, and puts a label with the task's
number before each piece. So an entry may arrive in pieces, with other tasks' output between them.
"""

import re
from collections import Counter
from typing import NamedTuple

from railsim.formats.jobs.megatron.arguments import MegatronArguments

_MAX_LINE_LENGTH = 1000
_NAME_AND_DOTS = re.compile(
    r"(?<![\w.])(?P<name>[A-Za-z]\w*+) (?P<dots>\.{2,}+)(?: |$)", re.MULTILINE
)
_TASK_LABEL = re.compile(r" *\d+: |\[\d+,\d+\]<stdout>:")
_BETWEEN_ENTRIES = re.compile(r"(?<=\S)  (?=\w+ \.\.)")
_ENTRY_WITHOUT_VALUE = re.compile(r"(?<![\w.])(?P<name>[A-Za-z]\w*+) \.++ ?$")
_VALUE = re.compile(r" ?(?:\S+|\[.*\])")
_REST_OF_A_VALUE = re.compile(r"(?!--|-$)[\w.+-]{1,40}|[\w.,' -]{0,200}\]")
_ENDS_IN_A_WHOLE_VALUE = re.compile(r"\. (?:\d[\d.e-]*|True|False|None)$")
# Another process's output may follow a value on the same line, with no space between.
_VALUE_AND_OTHER_OUTPUT = re.compile(r"(?P<value>True|False|None|-?\d++(?=\[|\.\.|[A-Za-z]{2})).*")


class _ListingLine(NamedTuple):
    number: int
    """The number of the log's line on which it starts."""
    text: str


def listed_arguments(listing: str, first_line: int) -> MegatronArguments:
    """Reads the arguments in a listing.

    Args:
        listing: The text between the two banners. It may end with the closing banner's dashes.
        first_line: The number of the log's line on which `listing` starts, for errors.
    """
    arguments = MegatronArguments({}, is_log=True)
    for line in _rejoin_lines(listing.rstrip("- "), first_line):
        # Two entries share a line if the line break between them was lost.
        for entry in _BETWEEN_ENTRIES.split(line.text):
            if cut_entry := _ENTRY_WITHOUT_VALUE.search(entry[-300:]):
                name = cut_entry["name"].lower()
                arguments.unknown_errors[name] = (
                    f"line {line.number:,} has no value for {name}. Write the value there."
                )
            elif start := _NAME_AND_DOTS.search(entry):
                value = entry[start.end() :].strip()
                if with_other_output := _VALUE_AND_OTHER_OUTPUT.fullmatch(value):
                    value = with_other_output["value"]
                arguments.values.setdefault(start["name"].lower(), value)
    return arguments


def _rejoin_lines(listing: str, first_line: int) -> list[_ListingLine]:
    """Removes the tasks' labels, and puts each cut piece back on the last line of the same task."""
    widths = Counter(len(name + dots) for name, dots in _NAME_AND_DOTS.findall(listing))
    entry_width = max(widths, key=widths.__getitem__, default=0)
    lines: list[_ListingLine] = []
    last_index_by_label: dict[str, int] = {}
    for number, text in enumerate(listing.split("\n"), start=first_line):
        label = match.group() if (match := _TASK_LABEL.match(text)) else ""
        piece = text.removeprefix(label).rstrip()
        if not piece:
            continue
        last = last_index_by_label.get(label)
        if last is not None and (
            joined := _join_piece(lines[last].text, piece, entry_width, is_labelled=bool(label))
        ):
            lines[last] = lines[last]._replace(text=joined)
        else:
            last_index_by_label[label] = len(lines)
            lines.append(_ListingLine(number, piece))
    return lines


def _join_piece(line: str, piece: str, entry_width: int, *, is_labelled: bool) -> str | None:
    """Appends a piece to a line, or returns None if the piece does not continue that line."""

    def has_entry(text: str) -> bool:
        entries = _NAME_AND_DOTS.findall(text[:_MAX_LINE_LENGTH])
        return any(len(name + dots) == entry_width for name, dots in entries)

    if len(line) > _MAX_LINE_LENGTH or has_entry(piece):
        return None
    if not has_entry(line):
        # The cut is in the name or the dots, and it may have swallowed the space between them.
        return next(filter(has_entry, (line + piece, f"{line} {piece}")), None)
    if _ENTRY_WITHOUT_VALUE.search(line):
        return f"{line} {piece.strip()}" if _VALUE.fullmatch(piece) else None
    # The piece is either the rest of the value or unrelated output. Only a launcher that labels
    # lines also cuts them, so an unlabelled piece must complete a number, True, False or None.
    is_rest_of_value = is_labelled and _REST_OF_A_VALUE.fullmatch(piece)
    if is_rest_of_value or _ENDS_IN_A_WHOLE_VALUE.search(line + piece):
        return line + piece
    return None
