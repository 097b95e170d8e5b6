"""Reads the list of arguments that Megatron prints, with the lines that a launcher cut in two.

Each line is `  name ...... value`, where the name and the dots fill a fixed width. `srun` passes on
whatever a task has written so far, and puts the task's number before each piece.
"""

import re
from collections import Counter

from railsim.formats.jobs.megatron.arguments import Arguments

_LONGEST_LINE = 1000
_ENTRY = re.compile(r"(?<![\w.])([A-Za-z]\w*+) (\.{2,}+)(?: |$)", re.MULTILINE)
_LABEL = re.compile(r" *\d+: |\[\d+,\d+\]<stdout>:")
_END_OF_A_VALUE = re.compile(r"(?!--|-$)[\w.+-]{1,40}|[\w.,' -]{0,200}\]")
_VALUE = re.compile(r" ?(?:\S+|\[.*\])")
_WHOLE_VALUE = re.compile(r"\. (?:\d[\d.e-]*|True|False|None)$")
_CUT_IN_THE_DOTS = re.compile(r"(?<![\w.])([A-Za-z]\w*+) \.++ ?$")
# Another process's output may run on from the end of a value.
_RUN_ON = re.compile(r"(True|False|None|-?\d++(?=\[|\.\.|[A-Za-z]{2})).*")


def listed_arguments(listing: str, first_line: int) -> Arguments:
    """`listing` ends with the start of the line that closes it."""
    arguments = Arguments({}, is_log=True)
    for number, line in _rejoined(listing.rstrip("- "), first_line):
        # Two entries share a line if the line end between them was lost.
        for entry in re.split(r"(?<=\S)  (?=\w+ \.\.)", line):
            if cut := _CUT_IN_THE_DOTS.search(entry[-300:]):
                name = cut[1].lower()
                arguments.unknown[name] = (
                    f"line {number:,} has no value for {name}. Write it there."
                )
            elif found := _ENTRY.search(entry):
                value = entry[found.end() :].strip()
                run_on = _RUN_ON.fullmatch(value)
                arguments.values.setdefault(found[1].lower(), run_on[1] if run_on else value)
    return arguments


def _rejoined(listing: str, first_line: int) -> list[tuple[int, str]]:
    """The lines and their numbers, with each piece put back at the end of its task's last line."""
    widths = Counter(len(name + dots) for name, dots in _ENTRY.findall(listing))
    width = max(widths, key=widths.__getitem__, default=0)
    lines: list[tuple[int, str]] = []
    last_of: dict[str, int] = {}
    for number, line in enumerate(listing.split("\n"), start=first_line):
        label = found[0] if (found := _LABEL.match(line)) else ""
        piece = line.removeprefix(label).rstrip()
        start, before = lines[last_of[label]] if label in last_of else (0, "")
        if piece and before and (joined := _joined(before, piece, width, bool(label))):
            lines[last_of[label]] = start, joined
        elif piece:
            last_of[label] = len(lines)
            lines.append((number, piece))
    return lines


def _joined(line: str, piece: str, width: int, is_labelled: bool) -> str | None:
    """The line with the piece at its end, if the piece continues it."""

    def has_an_entry(text: str) -> bool:
        entries = _ENTRY.findall(text[:_LONGEST_LINE])
        return any(len(name + dots) == width for name, dots in entries)

    if len(line) > _LONGEST_LINE or has_an_entry(piece):
        return None
    if not has_an_entry(line):
        return next(filter(has_an_entry, (line + piece, f"{line} {piece}")), None)
    if _CUT_IN_THE_DOTS.search(line):
        return f"{line} {piece.strip()}" if _VALUE.fullmatch(piece) else None
    # Other output may stand between the lines, and only a launcher that labels lines cuts them.
    is_the_rest = is_labelled and _END_OF_A_VALUE.fullmatch(piece)
    return line + piece if is_the_rest or _WHOLE_VALUE.search(line + piece) else None
