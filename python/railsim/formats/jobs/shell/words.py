"""Expands the words of a statement: quotes, variables, arithmetic, and the splitting at blanks.

The grammar's own words are unreliable around broken lines. So this scans the text itself, and asks
the grammar only where each bracketed expansion ends.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from tree_sitter import Node

from railsim._base.errors import InputError
from railsim.formats.jobs.shell.arithmetic import DECIMAL, calculated
from railsim.formats.jobs.shell.unknowns import MARK, PLAIN, UNKNOWN, as_in_bash, excerpt
from railsim.formats.jobs.shell.variables import ARGUMENTS, BLANKS, Variables

_BRACKETED = ("expansion", "arithmetic_expansion", "command_substitution", "process_substitution")
_NOT_WORDS = ("comment", "file_redirect", "herestring_redirect")
_TOKEN = re.compile(
    rb"""\\(?P<escaped>[\0-\x7f])|(?P<double>\$?")|(?P<bracketed>\$[{(\[]|`|[<>]\()"""
    rb"""|\$(?P<name>[A-Za-z_]\w*|[\d@*#?$!-])|(?P<plain>[^\\"'$`<>#]+|.)""",
    re.DOTALL,
)
_SINGLE_QUOTED = re.compile(rb"'([^']*)'|\$'((?:[^'\\]|\\.)*)'", re.DOTALL)
_PARAMETER = re.compile(
    rb"\$\{(?P<counts>#?)(?P<name>\w+|[@*#?$!-])(?:\[(?P<index>[^\]]*)\])?(?P<sign>:?[-=+?]|)"
)
_ALL_WORDS = re.compile(rb"\$\{?(?:@|\w+\[@\])")
_NOT_FOLLOWED = "has an expansion that is not followed"
_Context = Literal["bare", "quoted", "document"]
_BRACES = re.compile(r"\{(?=[^{}\s]*(?:,|\.\.))[^{}\s]*+\}")
_GIVES_NO_FLAGS = re.compile(
    r"[$(`\s]*(?:cd|pwd|date|hostname|whoami|dirname|basename|realpath|readlink|which|mktemp|nproc"
    r"|shuf|scontrol|ls|find|nvidia-smi)\b|.*\|\s*(?:wc|bc)\b",
    re.DOTALL,
)


class Piece(NamedTuple):
    text: str
    kind: Literal["bare", "quoted", "break"]
    """Bare text is split at its blanks, and a break parts two words of an array."""


class Expansion:
    """Expands parts of one node. Each `start` and `end` is a place in the script, in bytes."""

    def __init__(self, node: Node, variables: Variables) -> None:
        self._node, self._variables, self._marks = node, variables, variables.marks
        self._bytes = node.text or b""
        self._inner = dict(_outermost(node))
        if node.type in _BRACKETED:
            self._inner[node.end_byte - len(_own_text(node))] = node

    def words(self, start: int | None = None, end: int | None = None) -> list[str]:
        """As the arguments of a command. Patterns of file names are left as they are."""
        words: list[str] = []
        word, is_a_word = "", False
        for text, kind in [*self.pieces(start, end), Piece("", "break")]:
            parts = {"quoted": [text], "break": ["", ""]}.get(kind) or re.split(r"[ \t\n]+", text)
            for place, part in enumerate(parts):
                if place:
                    if is_a_word:
                        words.append(word)
                    elif words:
                        words[-1] += word  # It has only the marks of unset variables.
                    word, is_a_word = "", False
                word += part
                is_a_word = is_a_word or kind == "quoted" or bool(as_in_bash(part))
        return words

    def text(self, start: int | None = None, end: int | None = None) -> str:
        """As the value of an assignment, which is not split."""
        return joined(self.pieces(start, end, splits=False))

    def document(self) -> str:
        """As the body of a here-document, in which quotes are plain text."""
        return joined(self._scan(self._node.start_byte, self._node.end_byte, "document", False))

    def pieces(
        self, start: int | None = None, end: int | None = None, splits: bool = True
    ) -> list[Piece]:
        node = self._node
        span = node.start_byte if start is None else start, node.end_byte if end is None else end
        return [*self._scan(*span, "bare", splits)]

    def _scan(self, at: int, end: int, context: _Context, splits: bool) -> Iterator[Piece]:
        offset, in_quotes = self._node.start_byte, False
        while at < end:
            is_quoted, inner = in_quotes or context != "bare", self._inner.get(at)
            if inner and inner.type in _NOT_WORDS:
                # In arithmetic, what the grammar takes for a redirection is a comparison.
                if splits and not is_quoted:
                    at = inner.end_byte
                    continue
                inner = None
            single = not is_quoted and _SINGLE_QUOTED.match(self._bytes, at - offset, end - offset)
            token = single or next(_TOKEN.finditer(self._bytes, at - offset, end - offset))
            at, text = token.end() + offset, token[0].decode(errors="replace")
            if single:
                pieces = [Piece(self._single_quoted(text), "quoted")]
            elif token["double"] and context != "document":
                in_quotes = not in_quotes
                # Quotes make a word even of nothing, unless they are around an empty array.
                makes_a_word = in_quotes and not _ALL_WORDS.match(self._bytes, token.end())
                pieces = [Piece("", "quoted")] if makes_a_word else []
            elif token["escaped"]:
                pieces = _escaped(text, is_quoted, context)
            elif token["name"]:
                pieces = self._value(text[1:], None, is_quoted, splits)
            elif token["bracketed"] and inner:
                at = inner.end_byte
                pieces = Expansion(inner, self._variables)._bracketed(is_quoted, splits)
            elif token["bracketed"] and not (is_quoted and text[0] in "<>"):
                pieces = [Piece(self._marks.unknown(_NOT_FOLLOWED), "quoted")]
            elif splits and not is_quoted:
                pieces = [Piece(_BRACES.sub(self._listed_in_braces, text), "bare")]
            else:
                pieces = [Piece(text, "quoted" if is_quoted else "bare")]
            self._marks.spend(1 + sum(len(piece.text) + 1 for piece in pieces))
            yield from pieces

    def _single_quoted(self, text: str) -> str:
        if text.startswith("'"):
            return text[1:-1]
        inside = text[2:-1].replace("\\n", "\n").replace("\\t", "\t")
        return self._marks.unknown(_NOT_FOLLOWED, (inside,)) if "\\" in inside else inside

    def _listed_in_braces(self, found: re.Match[str]) -> str:
        return self._marks.unknown(f"expands {excerpt(found[0])}", (found[0],))

    def _bracketed(self, is_quoted: bool, splits: bool) -> list[Piece]:
        """The node is one expansion."""
        node, text = self._node, _own_text(self._node)
        start = node.end_byte - len(text)
        if text.startswith(b"${"):
            return self._parameter(start, is_quoted, splits)
        if text.startswith(b"$[") or (text.startswith(b"$((") and text.endswith(b"))")):
            brackets = 1 if text.startswith(b"$[") else 2
            inside = self._scan(start + 1 + brackets, node.end_byte - brackets, "quoted", False)
            return [Piece(calculated(joined(inside), self._variables), _kind(is_quoted))]
        return [Piece(self._output(text.decode(errors="replace")), _kind(is_quoted))]

    def _output(self, substitution: str) -> str:
        """Of all commands, only `expr` on whole numbers is followed."""
        commands = self._node.named_children
        if len(commands) == 1 and commands[0].type == "command":
            words = [*map(as_in_bash, Expansion(commands[0], self._variables.copy()).words())]
            terms, signs = words[1::2], words[2::2]
            is_a_sum = all(map(DECIMAL.fullmatch, terms)) and {*signs} <= {*"+-*/%"}
            # A bare star would become the names of files.
            is_a_sum = is_a_sum and len(terms) > len(signs) and " * " not in substitution
            if words[:1] == ["expr"] and is_a_sum:
                return calculated(" ".join(words[1:]), self._variables)
        choices = PLAIN if _GIVES_NO_FLAGS.match(substitution) else None
        return self._marks.unknown(f"runs {excerpt(substitution)}", choices)

    def _parameter(self, start: int, is_quoted: bool, splits: bool) -> list[Piece]:
        """`${name}`, a word or the length of an array, or a form with `-`, `=`, `+` or `?`."""
        marks, end = self._marks, self._node.end_byte - 1
        if not (parts := _PARAMETER.match(self._bytes, start - self._node.start_byte)):
            return [Piece(marks.unknown(_NOT_FOLLOWED), "quoted")]
        name, sign = parts["name"].decode(), parts["sign"].decode()
        index = parts["index"].decode(errors="replace") if parts["index"] else None
        rest = parts.end() + self._node.start_byte
        if parts["counts"] and index in ("@", "*") and rest == end:
            return [Piece(self._length(name), _kind(is_quoted))]
        value = self._value(name, index, is_quoted, splits)
        if parts["counts"] or (rest < end and not sign):
            choices = (joined(value), self._bytes[parts.end() : -1].decode(errors="replace"))
            return [Piece(marks.unknown(_NOT_FOLLOWED, choices), "quoted")]
        if not sign:
            return value

        def operand() -> list[Piece]:
            pieces = self._scan(rest, end, "quoted" if is_quoted else "bare", splits)
            return [*pieces, *[Piece("", "quoted")] * is_quoted]

        text = joined(value)
        if (unknown := UNKNOWN.search(text)) and not MARK.sub("", text):
            either = marks.derived(unknown[0], (text, joined(operand())))
            if sign.endswith("="):
                self._variables.forget([name], either)
            return [Piece(either, "quoted")]
        is_given = bool(as_in_bash(text) if ":" in sign else self._words(name, index))
        if sign.endswith("+"):
            return operand() if is_given else [Piece("", _kind(is_quoted))]
        if is_given:
            return value
        if sign.endswith("?"):
            raise InputError(f"the script needs {marks.explained(marks.unset(name))}")
        if sign.endswith("=") and index:
            self._variables.forget([name], marks.unknown(_NOT_FOLLOWED))
        elif sign.endswith("="):
            self._variables.assign(name, joined(operand()))
        return self._value(name, index, is_quoted, splits) if sign.endswith("=") else operand()

    def _value(self, name: str, index: str | None, is_quoted: bool, splits: bool) -> list[Piece]:
        words, marks = self._words(name, index), self._marks
        is_a_list = "@" in (name, index)
        if not words:
            return [Piece(marks.unset(name), "bare" if is_a_list else _kind(is_quoted))]
        separators = self._variables.text("IFS")
        is_split, is_joined = splits and not is_quoted, "*" in (name, index)
        if separators not in (BLANKS, None) and (is_split or is_joined):
            text = " ".join(words)
            if UNKNOWN.search(separators) or {*text} & {*separators, *BLANKS}:
                return [Piece(marks.unknown("splits words with its own IFS", (text,)), "quoted")]
        if is_joined and is_quoted:
            words = (" ".join(words),)
        pieces = [[Piece("", "break"), Piece(word, _kind(is_quoted))] for word in words]
        return [piece for pair in pieces for piece in pair][1:]

    def _words(self, name: str, index: str | None) -> tuple[str, ...]:
        """Those that a parameter stands for. One that is not set has none."""
        if name == "#":
            return (self._length(ARGUMENTS),)
        if name in ("@", "*") or index in ("@", "*"):
            return self._variables.words(ARGUMENTS if name == "*" else name)
        if name.isdigit() and int(name[:9]):
            name, place = ARGUMENTS, str(int(name[:9]) - 1)
        elif index is None:
            return self._variables.words(name)[:1]
        else:
            place = as_in_bash(calculated(re.sub(r"\$(?=[A-Za-z_])", "", index), self._variables))
        words = self._variables.words(name)
        if not place.isdigit() or _may_be_many(words[: int(place)]):
            return (self._marks.unknown("picks a word whose place is unknown", words),)
        return words[int(place) :][:1]

    def _length(self, name: str) -> str:
        if _may_be_many(words := self._variables.words(name)):
            return self._marks.unknown("counts words that are unknown", PLAIN)
        return str(len(words))


def joined(pieces: Iterable[Piece]) -> str:
    return "".join(" " if piece.kind == "break" else piece.text for piece in pieces)


def _kind(is_quoted: bool) -> Literal["bare", "quoted"]:
    return "quoted" if is_quoted else "bare"


def _may_be_many(words: Iterable[str]) -> bool:
    """Whether any word is unknown, or is a pattern of file names."""
    return any(UNKNOWN.search(word) or {*word} & {*"*?["} for word in words)


def _escaped(text: str, is_quoted: bool, context: _Context) -> list[Piece]:
    """In quotes, a backslash stays unless the character after it has a meaning there."""
    if text == "\\\n":
        return []
    special = "$`\\" if context == "document" else '$`\\"'
    return [Piece(text if is_quoted and text[1] not in special else text[1], "quoted")]


def _own_text(expansion: Node) -> bytes:
    """The grammar counts the blanks and broken lines before an expansion as part of it."""
    return (expansion.text or b"").lstrip(b" \t\n\\")


def _outermost(node: Node) -> Iterator[tuple[int, Node]]:
    """The expansions in a node, and what is no word, each with the place where it starts."""
    for child in node.children:
        if child.type in _BRACKETED or child.type in _NOT_WORDS:
            yield child.end_byte - len(_own_text(child)), child
        if child.type not in _BRACKETED:
            yield from _outermost(child)
