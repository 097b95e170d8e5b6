"""Reads the `--flags` of a command whose words may be partly unknown."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from railsim.formats.jobs.shell.unknowns import ANY_MARK, UNKNOWN, MarkTable, drop_unset_marks

_FLAG = re.compile(r"--(?P<name>[A-Za-z][\w-]*)(?P<equals>=?)(?P<rest>.*)", re.DOTALL)
# An unknown word after one of these flags is taken to be the flag's value, and not further flags.
_TAKES_SEVERAL_WORDS = re.compile(r".*(?:path|paths|split)")
_TAKES_ONE_WORD = re.compile(
    r"(?!no_|use_|async_|log_.*size)(?:.*_)?(?:dir|file|model|save|load|name|project|entity|config"
    r"|rank|addr|port|endpoint|id|host|hostfile|nnodes|nodes|node|gpus|seed|iters|samples|tokens|lr"
    r"|interval|mins|std|steps|workers|decay|style|fraction|coeff|factor|eps|epsilon|beta\d|base"
    r"|grad|size|type|format|impl|layers|heads|length|embeddings|groups|experts|topk|stage|dropout)"
)


@dataclass
class CommandFlags:
    """The flags of a command, under names in lower case with underscores.

    If a flag is repeated, its last value holds.
    """

    marks: MarkTable
    values: dict[str, str] = field(default_factory=dict)
    """The words after each flag. If it is unknown whether a flag is given, its value is a mark."""
    unknown_flags_mark: str = ""
    """The first unknown that could hold any flags at all, or an empty string if there is none."""
    _visited_unknowns: set[tuple[str, bool]] = field(default_factory=set)

    @classmethod
    def parse(cls, words: Iterable[str], marks: MarkTable) -> "CommandFlags":
        flags = cls(marks)
        flags._read(words, name="", enclosing_mark="")
        return flags

    def _read(self, words: Iterable[str], name: str, enclosing_mark: str) -> None:
        """Adds the flags and values among some words.

        Args:
            words: Words of the command.
            name: The flag that comes before the words, if any.
            enclosing_mark: The unknown of which the words are just one alternative, if any. Flags
                among such words get this mark as their value.
        """
        for word in _clean_words(words):
            if (flag := _FLAG.fullmatch(word)) and (
                flag["equals"] or not drop_unset_marks(flag["rest"])
            ):
                name = flag["name"].lower().replace("-", "_")
                word = flag["rest"]
                self.values[name] = enclosing_mark
            elif word.startswith("--") and (unknown := UNKNOWN.search(word)):
                self.unknown_flags_mark = self.unknown_flags_mark or unknown.group()
            is_whole_word = not ANY_MARK.sub("", word)
            for mark in UNKNOWN.findall(word):
                word = word.replace(
                    mark, self._read_unknown(mark, name, is_whole_word, enclosing_mark)
                )
            if name and not enclosing_mark:
                self.values[name] = f"{self.values[name]} {word}".strip()
            elif name and word and not drop_unset_marks(self.values[name]).strip():
                self.values[name] = enclosing_mark

    def _read_unknown(self, mark: str, name: str, is_whole_word: bool, enclosing_mark: str) -> str:
        """Adds any flags that an unknown may hold, and returns its part in flag `name`'s value."""
        alternatives = self.marks[mark].alternatives
        is_first_word = (
            not drop_unset_marks(self.values.get(name, "")).replace(enclosing_mark, "").strip()
        )
        is_a_value = bool(
            _TAKES_SEVERAL_WORDS.fullmatch(name)
            or (is_first_word and _TAKES_ONE_WORD.fullmatch(name))
        )
        if alternatives is None:
            if is_whole_word and not is_a_value:
                self.unknown_flags_mark = self.unknown_flags_mark or mark
            return mark
        if (mark, is_a_value) not in self._visited_unknowns:
            self._visited_unknowns.add((mark, is_a_value))
            for alternative in alternatives:
                self.marks.spend(len(alternative))
                self._read(
                    alternative.split(), name if is_whole_word else "", enclosing_mark or mark
                )
        has_flags = "--" in self.marks.with_alternatives(mark)
        return "" if is_whole_word and has_flags else mark


def _clean_words(words: Iterable[str]) -> Iterable[str]:
    """Removes the quotes that a variable held, and splits a word with a flag and its value."""
    for word in words:
        plain = re.sub(r"""["']|^\\$""", "", word)
        yield from plain.split() if plain.lstrip().startswith("--") else [plain]
