"""Marks the places in a script's text whose value reading alone cannot give.

Each mark is one character of Unicode's private planes, so it passes through assignments,
concatenation and `eval` like any other text. `Marks` says what each one stands for.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from railsim._base.errors import TooLargeError

UNKNOWN = re.compile("[\U000f0000-\U000ffffd]")
"""Stands for text that only running the script would give."""
UNSET = re.compile("[\U00100000-\U0010fffd]")
"""Stands for no text at all. It is left where a variable was not set, for errors to name."""
MARK = re.compile("[\U000f0000-\U0010fffd]")
MAX_WORK = 16 * 2**20
"""The characters of all expansions together, with a few more for each statement."""
PLAIN = ("value",)
"""The choices of an unknown number, name or path, in which there can be no flags."""
_FIRST_UNKNOWN, _FIRST_UNSET, _MOST_MARKS = 0xF0000, 0x100000, 0xFFFD


@dataclass(frozen=True)
class Unknown:
    line: int
    cause: str
    """What the line does, as the rest of a sentence: "runs nproc"."""
    choices: tuple[str, ...] | None = None
    """The texts that it may be. With None, it may be any text."""
    variable: str = ""
    """The variable that holds it, and so the name under which a user can supply it."""


class Marks:
    """The marks of one script, and the count of the work that reading it has taken."""

    def __init__(self) -> None:
        self.line = 1
        """The line that is being read."""
        self._meanings: dict[str, Unknown] = {}
        self._marks: dict[tuple[int, Unknown], str] = {}
        self._work = 0

    def __getitem__(self, mark: str) -> Unknown:
        return self._meanings[mark]

    def unknown(self, cause: str, choices: tuple[str, ...] | None = None) -> str:
        return self._mark(_FIRST_UNKNOWN, Unknown(self.line, cause, choices))

    def unset(self, name: str) -> str:
        return self._mark(_FIRST_UNSET, Unknown(self.line, "", variable=name))

    def held_by(self, name: str, text: str) -> str:
        """The text, with this variable as the holder of each unknown that has none yet."""

        def named(found: re.Match[str]) -> str:
            unknown = self[found[0]]
            return self._mark(_FIRST_UNKNOWN, replace(unknown, variable=unknown.variable or name))

        return UNKNOWN.sub(named, text)

    def derived(self, mark: str, choices: tuple[str, ...]) -> str:
        """A value that is worked out from an unknown, and so has the same cause."""
        return self._mark(_FIRST_UNKNOWN, replace(self[mark], choices=choices))

    def within(self, text: str) -> Iterator[str]:
        """The unknowns of a text, and those of all their choices."""
        seen: set[str] = set()
        waiting = UNKNOWN.findall(text)
        while waiting:
            if (mark := waiting.pop()) not in seen:
                seen.add(mark)
                yield mark
                choices = " ".join(self[mark].choices or ())
                self.spend(len(choices) + 1)
                waiting += UNKNOWN.findall(choices)

    def spelled_out(self, text: str) -> str:
        """The text, followed by everything that its unknowns may be."""
        choices = (choice for mark in self.within(text) for choice in self[mark].choices or ())
        return " ".join([text, *choices])

    def explained(self, mark: str) -> str:
        """Why a mark has no value and how to supply one, to follow "it needs"."""
        unknown = self[mark]
        name, line = unknown.variable, unknown.line
        if name.isdigit() and UNSET.match(mark):
            return f"argument {name} of the script (line {line}). Give args=[...], or --arg."
        supply = f"Give env={{{name!r}: ...}}, or --env {name}=VALUE, or the run's log."
        if UNSET.match(mark):
            return f"{name}, which is not set on line {line}. {self.missing_argument()}{supply}"
        if name.isidentifier():
            return f"{name}, which is unknown since line {line} {unknown.cause}. {supply}"
        return (
            f"text that is unknown since line {line} {unknown.cause}. Write the text there, or "
            "give the run's log."
        )

    def missing_argument(self) -> str:
        """A sentence and a blank, if the script has read an argument that it was not given."""
        for mark, one in self._meanings.items():
            if UNSET.match(mark) and one.variable.isdigit():
                return (
                    f"Line {one.line} reads argument {one.variable}, which is not given: "
                    "args=[...] or --arg gives it. "
                )
        return ""

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > MAX_WORK:
            raise TooLargeError(
                f"its variables and calls expand to more than the limit of {MAX_WORK >> 20} MiB. "
                "Give the command alone, or the run's log."
            )

    def _mark(self, first: int, meaning: Unknown) -> str:
        if (first, meaning) not in self._marks:
            if len(self._marks) >= _MOST_MARKS:
                raise TooLargeError(
                    f"it has more than the limit of {_MOST_MARKS:,} unknown values. Give the "
                    "command alone, or the run's log."
                )
            mark = self._marks[first, meaning] = chr(first + len(self._marks))
            self._meanings[mark] = meaning
        return self._marks[first, meaning]


def as_in_bash(text: str) -> str:
    """The text without the marks of unset variables."""
    return UNSET.sub("", text)


def program_name(word: str) -> str:
    """The name by which a word runs a program, without its folder."""
    return PurePosixPath(as_in_bash(word)).name


def excerpt(text: str) -> str:
    """The start of a piece of script, as a message quotes it."""
    flat = " ".join(UNKNOWN.sub("…", as_in_bash(text[:400])).split())
    return flat if len(flat) <= 60 else f"{flat[:60]}…"
