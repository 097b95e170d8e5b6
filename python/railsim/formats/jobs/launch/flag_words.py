"""Reads the `--flags` of a command whose words may be partly unknown."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from railsim.formats.jobs.shell.unknowns import MARK, UNKNOWN, Marks, as_in_bash

_FLAG = re.compile(r"--([A-Za-z][\w-]*)(=?)(.*)", re.DOTALL)
_TAKES_WORDS = re.compile(r".*(?:path|paths|split)")
_TAKES_A_WORD = re.compile(
    r"(?!no_|use_|async_|log_.*size)(?:.*_)?(?:dir|file|model|save|load|name|project|entity|config"
    r"|rank|addr|port|endpoint|id|host|hostfile|nnodes|nodes|node|gpus|seed|iters|samples|tokens|lr"
    r"|interval|mins|std|steps|workers|decay|style|fraction|coeff|factor|eps|epsilon|beta\d|base"
    r"|grad|size|type|format|impl|layers|heads|length|embeddings|groups|experts|topk|stage|dropout)"
)


@dataclass
class Flags:
    """Names are in lower case with underscores. Of a flag that is given twice, the last counts."""

    marks: Marks
    values: dict[str, str] = field(default_factory=dict)
    """The words after each flag. A flag that may or may not be given has an unknown's mark."""
    open_mark: str = ""
    """An unknown that stands where any flags could, or else nothing."""
    _seen: set[tuple[str, bool]] = field(default_factory=set)

    @classmethod
    def of(cls, words: Iterable[str], marks: Marks) -> "Flags":
        flags = cls(marks)
        flags._read(words, "", "")
        return flags

    def _read(self, words: Iterable[str], name: str, doubt: str) -> None:
        """`name` is the flag before the words. `doubt` is the unknown that may be them."""
        for word in _apart(words):
            if (flag := _FLAG.fullmatch(word)) and (flag[2] or not as_in_bash(flag[3])):
                name, word = flag[1].lower().replace("-", "_"), flag[3]
                self.values[name] = doubt
            elif word.startswith("--") and (unknown := UNKNOWN.search(word)):
                self.open_mark = self.open_mark or unknown[0]
            is_alone = not MARK.sub("", word)
            for mark in UNKNOWN.findall(word):
                word = word.replace(mark, self._read_unknown(mark, name, is_alone, doubt))
            if name and not doubt:
                self.values[name] = f"{self.values[name]} {word}".strip()
            elif name and word and not as_in_bash(self.values[name]).strip():
                self.values[name] = doubt

    def _read_unknown(self, mark: str, name: str, is_alone: bool, doubt: str) -> str:
        """Takes in the flags that it may hold. Gives what is left of it as part of a value."""
        choices = self.marks[mark].choices
        is_first = not as_in_bash(self.values.get(name, "")).replace(doubt, "").strip()
        is_a_value = bool(
            _TAKES_WORDS.fullmatch(name) or (is_first and _TAKES_A_WORD.fullmatch(name))
        )
        if choices is None:
            if is_alone and not is_a_value:
                self.open_mark = self.open_mark or mark
            return mark
        if (mark, is_a_value) not in self._seen:
            self._seen.add((mark, is_a_value))
            for choice in choices:
                self.marks.spend(len(choice))
                self._read(choice.split(), name if is_alone else "", doubt or mark)
        has_flags = "--" in self.marks.spelled_out(mark)
        return "" if is_alone and has_flags else mark


def _apart(words: Iterable[str]) -> Iterable[str]:
    """An array may hold a flag and its value as one word, and a variable may hold quotes."""
    for word in words:
        plain = re.sub(r"""["']|^\\$""", "", word)
        yield from plain.split() if plain.lstrip().startswith("--") else [plain]
