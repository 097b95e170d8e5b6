"""Marks the places in a script's text whose value cannot be found by reading alone.

A mark is one character from Unicode's private planes, so it passes through assignments,
concatenation and `eval` like any other text. A `MarkTable` says what each mark stands for.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from railsim._base.errors import TooLargeError

UNKNOWN = re.compile("[\U000f0000-\U000ffffd]")
"""Matches a mark that stands for text which only running the script would give."""
UNSET = re.compile("[\U00100000-\U0010fffd]")
"""Matches the mark of an unset variable. It stands for no text, but errors can name it."""
ANY_MARK = re.compile("[\U000f0000-\U0010fffd]")
MAX_WORK = 16 * 2**20
"""The limit on the characters of all expansions together. Each statement counts as a few more."""
VALUE_WITHOUT_FLAGS = ("value",)
"""The alternatives of an unknown number, name or path. They tell readers that it holds no flags."""
_FIRST_UNKNOWN_CODE = 0xF0000
_FIRST_UNSET_CODE = 0x100000
_MAX_MARKS = 0xFFFD


@dataclass(frozen=True)
class MarkMeaning:
    line: int
    cause: str
    """What the line does, as the rest of a sentence, such as "runs nproc"."""
    alternatives: tuple[str, ...] | None = None
    """The texts that the mark may stand for. With None, it may stand for any text."""
    variable: str = ""
    """The variable that holds the mark. A user can supply the value under this name."""


class MarkTable:
    """The marks of one script, and a count of the work that reading the script has taken."""

    def __init__(self) -> None:
        self.line = 1
        """The number of the line that is being read. New marks refer to it."""
        self._meanings: dict[str, MarkMeaning] = {}
        self._marks: dict[tuple[int, MarkMeaning], str] = {}
        self._work = 0

    def __getitem__(self, mark: str) -> MarkMeaning:
        return self._meanings[mark]

    def unknown(self, cause: str, alternatives: tuple[str, ...] | None = None) -> str:
        """Returns a mark for a value that the current line makes unknown."""
        return self._mark(_FIRST_UNKNOWN_CODE, MarkMeaning(self.line, cause, alternatives))

    def unset(self, name: str) -> str:
        """Returns a mark for a variable that the current line reads although it is not set."""
        return self._mark(_FIRST_UNSET_CODE, MarkMeaning(self.line, "", variable=name))

    def attribute_to(self, variable: str, text: str) -> str:
        """Returns the text with each unknown attributed to this variable, unless it has one."""

        def attributed(mark: re.Match[str]) -> str:
            meaning = self[mark.group()]
            meaning = replace(meaning, variable=meaning.variable or variable)
            return self._mark(_FIRST_UNKNOWN_CODE, meaning)

        return UNKNOWN.sub(attributed, text)

    def derived_from(self, mark: str, alternatives: tuple[str, ...]) -> str:
        """Returns a mark for a value that is computed from an unknown, and so has its cause."""
        return self._mark(_FIRST_UNKNOWN_CODE, replace(self[mark], alternatives=alternatives))

    def unknowns_in(self, text: str) -> Iterator[str]:
        """Yields the unknowns in a text, and recursively the unknowns in their alternatives."""
        seen: set[str] = set()
        waiting = UNKNOWN.findall(text)
        while waiting:
            if (mark := waiting.pop()) not in seen:
                seen.add(mark)
                yield mark
                alternatives = " ".join(self[mark].alternatives or ())
                self.spend(len(alternatives) + 1)
                waiting += UNKNOWN.findall(alternatives)

    def with_alternatives(self, text: str) -> str:
        """Returns the text, followed by every alternative of its unknowns."""
        parts = [text]
        for mark in self.unknowns_in(text):
            parts += self[mark].alternatives or ()
        return " ".join(parts)

    def explain(self, mark: str) -> str:
        """Says why a mark has no value and how to supply one, in words that follow "it needs"."""
        meaning = self[mark]
        name = meaning.variable
        line = meaning.line
        if name.isdigit() and UNSET.match(mark):
            return f"argument {name} of the script (line {line}). Give args=[...], or --arg."
        advice = f"Give env={{{name!r}: ...}}, or --env {name}=VALUE, or the run's log."
        if UNSET.match(mark):
            if hint := self.missing_argument_hint():
                advice = f"{hint} {advice}"
            return f"{name}, which is not set on line {line}. {advice}"
        if name.isidentifier():
            return f"{name}, which is unknown since line {line} {meaning.cause}. {advice}"
        return (
            f"text that is unknown since line {line} {meaning.cause}. Write the text there, or "
            "give the run's log."
        )

    def missing_argument_hint(self) -> str:
        """Names the first argument that the script read but was not given, or returns ""."""
        for mark, meaning in self._meanings.items():
            if UNSET.match(mark) and meaning.variable.isdigit():
                return (
                    f"Line {meaning.line} reads argument {meaning.variable}, which is not given. "
                    "You can give it with args=[...] or --arg."
                )
        return ""

    def spend(self, work: int) -> None:
        """Counts work, in characters, and refuses a script that has taken more than `MAX_WORK`."""
        self._work += work
        if self._work > MAX_WORK:
            raise TooLargeError(
                "the script's variables and calls expand to more than the limit of "
                f"{MAX_WORK >> 20} MiB. Give the command alone, or the run's log."
            )

    def _mark(self, first_code: int, meaning: MarkMeaning) -> str:
        key = (first_code, meaning)
        if key not in self._marks:
            if len(self._marks) >= _MAX_MARKS:
                raise TooLargeError(
                    f"the script has more than the limit of {_MAX_MARKS:,} unknown values. Give "
                    "the command alone, or the run's log."
                )
            mark = chr(first_code + len(self._marks))
            self._marks[key] = mark
            self._meanings[mark] = meaning
        return self._marks[key]


def drop_unset_marks(text: str) -> str:
    """Returns the text as bash would see it, where an unset variable expands to nothing."""
    return UNSET.sub("", text)


def program_name(word: str) -> str:
    """Returns the name of the program that a word would run, without its folder."""
    return PurePosixPath(drop_unset_marks(word)).name


def excerpt(text: str) -> str:
    """Shortens a piece of a script so that a message can quote it."""
    one_line = " ".join(UNKNOWN.sub("…", drop_unset_marks(text[:400])).split())
    return one_line if len(one_line) <= 60 else f"{one_line[:60]}…"
