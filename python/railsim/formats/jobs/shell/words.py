"""Expands the words of a statement: quotes, variables, arithmetic, and the splitting at blanks.

The grammar splits words unreliably around continued lines. So this module scans the text itself,
and asks the grammar only where each bracketed expansion ends.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from tree_sitter import Node

from railsim._base.errors import InputError
from railsim.formats.jobs.shell.arithmetic import DECIMAL, calculate
from railsim.formats.jobs.shell.unknowns import (
    ANY_MARK,
    UNKNOWN,
    VALUE_WITHOUT_FLAGS,
    drop_unset_marks,
    excerpt,
)
from railsim.formats.jobs.shell.variables import ARGUMENTS, DEFAULT_IFS, ShellVariables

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
_WHOLE_ARRAY = re.compile(rb"\$\{?(?:@|\w+\[@\])")
_UNSUPPORTED_CAUSE = "has an expansion that is not followed"
_QuotingContext = Literal["bare", "quoted", "document"]
_BRACES = re.compile(r"\{(?=[^{}\s]*(?:,|\.\.))[^{}\s]*+\}")
# These commands print a path, a name or a number, and never a flag.
_PRINTS_NO_FLAGS = re.compile(
    r"[$(`\s]*(?:cd|pwd|date|hostname|whoami|dirname|basename|realpath|readlink|which|mktemp|nproc"
    r"|shuf|scontrol|ls|find|nvidia-smi)\b|.*\|\s*(?:wc|bc)\b",
    re.DOTALL,
)


class WordPiece(NamedTuple):
    text: str
    kind: Literal["bare", "quoted", "break"]
    """Bare text is split at its blanks, and a break separates two words of an array."""


class WordExpander:
    """Expands parts of one node. Each `start` and `end` is an offset in the script, in bytes."""

    def __init__(self, node: Node, variables: ShellVariables) -> None:
        self._node = node
        self._variables = variables
        self._marks = variables.marks
        self._bytes = node.text or b""
        self._special_node_at = dict(_special_nodes(node))
        if node.type in _BRACKETED:
            self._special_node_at[node.end_byte - len(_expansion_text(node))] = node

    def words(self, start: int | None = None, end: int | None = None) -> list[str]:
        """Expands text into the arguments of a command. File name patterns are left as they are."""
        words: list[str] = []
        word = ""
        is_a_word = False
        for text, kind in [*self.pieces(start, end), WordPiece("", "break")]:
            if kind == "quoted":
                parts = [text]
            elif kind == "break":
                parts = ["", ""]
            else:
                parts = re.split(r"[ \t\n]+", text)
            for word_index, part in enumerate(parts):
                # Each part after the first starts a new word.
                if word_index:
                    if is_a_word:
                        words.append(word)
                    elif words:
                        # The word has only marks of unset variables, which errors may need.
                        words[-1] += word
                    word = ""
                    is_a_word = False
                word += part
                is_a_word = is_a_word or kind == "quoted" or bool(drop_unset_marks(part))
        return words

    def text(self, start: int | None = None, end: int | None = None) -> str:
        """Expands text as the value of an assignment, which is not split into words."""
        return join_pieces(self.pieces(start, end, splits=False))

    def document(self) -> str:
        """Expands the body of a here-document, in which quotes are plain text."""
        return join_pieces(
            self._scan(self._node.start_byte, self._node.end_byte, "document", False)
        )

    def pieces(
        self, start: int | None = None, end: int | None = None, splits: bool = True
    ) -> list[WordPiece]:
        """Expands text into pieces that keep their quoting. `splits` is False in assignments."""
        start = self._node.start_byte if start is None else start
        end = self._node.end_byte if end is None else end
        return list(self._scan(start, end, "bare", splits))

    def _scan(
        self, position: int, end: int, context: _QuotingContext, splits: bool
    ) -> Iterator[WordPiece]:
        offset = self._node.start_byte
        in_quotes = False
        while position < end:
            is_quoted = in_quotes or context != "bare"
            special_node = self._special_node_at.get(position)
            if special_node and special_node.type in _NOT_WORDS:
                # In arithmetic, what the grammar takes for a redirection is a comparison.
                if splits and not is_quoted:
                    position = special_node.end_byte
                    continue
                special_node = None
            single_quoted = not is_quoted and _SINGLE_QUOTED.match(
                self._bytes, position - offset, end - offset
            )
            token = single_quoted or next(
                _TOKEN.finditer(self._bytes, position - offset, end - offset)
            )
            position = token.end() + offset
            text = token.group().decode(errors="replace")
            if single_quoted:
                pieces = [WordPiece(self._single_quoted(text), "quoted")]
            elif token["double"] and context != "document":
                in_quotes = not in_quotes
                # Empty quotes make an empty word, but quotes around an empty array make no word.
                makes_a_word = in_quotes and not _WHOLE_ARRAY.match(self._bytes, token.end())
                pieces = [WordPiece("", "quoted")] if makes_a_word else []
            elif token["escaped"]:
                pieces = _expand_escape(text, is_quoted, context)
            elif token["name"]:
                pieces = self._expand_variable(text[1:], None, is_quoted, splits)
            elif token["bracketed"] and special_node:
                position = special_node.end_byte
                pieces = WordExpander(special_node, self._variables)._expand_bracketed(
                    is_quoted, splits
                )
            elif token["bracketed"] and not (is_quoted and text[0] in "<>"):
                pieces = [WordPiece(self._marks.unknown(_UNSUPPORTED_CAUSE), "quoted")]
            elif splits and not is_quoted:
                pieces = [WordPiece(_BRACES.sub(self._expand_braces, text), "bare")]
            else:
                pieces = [WordPiece(text, "quoted" if is_quoted else "bare")]
            self._marks.spend(1 + sum(len(piece.text) + 1 for piece in pieces))
            yield from pieces

    def _single_quoted(self, text: str) -> str:
        if text.startswith("'"):
            return text[1:-1]
        inside = text[2:-1].replace("\\n", "\n").replace("\\t", "\t")
        return self._marks.unknown(_UNSUPPORTED_CAUSE, (inside,)) if "\\" in inside else inside

    def _expand_braces(self, braces: re.Match[str]) -> str:
        """Returns a mark for a brace expansion such as `{1..4}`, which is not followed."""
        return self._marks.unknown(f"expands {excerpt(braces.group())}", (braces.group(),))

    def _expand_bracketed(self, is_quoted: bool, splits: bool) -> list[WordPiece]:
        """Expands a node that is a single `${...}`, `$((...))`, `$(...)` or the like."""
        node = self._node
        text = _expansion_text(node)
        start = node.end_byte - len(text)
        if text.startswith(b"${"):
            return self._expand_parameter(start, is_quoted, splits)
        if text.startswith(b"$[") or (text.startswith(b"$((") and text.endswith(b"))")):
            brackets = 1 if text.startswith(b"$[") else 2
            inside = self._scan(start + 1 + brackets, node.end_byte - brackets, "quoted", False)
            return [
                WordPiece(calculate(join_pieces(inside), self._variables), _piece_kind(is_quoted))
            ]
        return [
            WordPiece(self._command_output(text.decode(errors="replace")), _piece_kind(is_quoted))
        ]

    def _command_output(self, substitution: str) -> str:
        """Returns the output of a command, which is known only for `expr` on whole numbers."""
        commands = self._node.named_children
        if len(commands) == 1 and commands[0].type == "command":
            words = [
                *map(drop_unset_marks, WordExpander(commands[0], self._variables.copy()).words())
            ]
            terms = words[1::2]
            signs = words[2::2]
            is_arithmetic = (
                all(map(DECIMAL.fullmatch, terms))
                and set(signs) <= set("+-*/%")
                and len(terms) > len(signs)
                # Bash would expand an unquoted star into the names of files.
                and " * " not in substitution
            )
            if words[:1] == ["expr"] and is_arithmetic:
                return calculate(" ".join(words[1:]), self._variables)
        alternatives = VALUE_WITHOUT_FLAGS if _PRINTS_NO_FLAGS.match(substitution) else None
        return self._marks.unknown(f"runs {excerpt(substitution)}", alternatives)

    def _expand_parameter(self, start: int, is_quoted: bool, splits: bool) -> list[WordPiece]:
        """Expands `${name}`, `${name[i]}`, `${#name[@]}`, or a form with `-`, `=`, `+` or `?`."""
        marks = self._marks
        end = self._node.end_byte - 1
        if not (parts := _PARAMETER.match(self._bytes, start - self._node.start_byte)):
            return [WordPiece(marks.unknown(_UNSUPPORTED_CAUSE), "quoted")]
        name = parts["name"].decode()
        sign = parts["sign"].decode()
        index = parts["index"].decode(errors="replace") if parts["index"] else None
        operand_start = parts.end() + self._node.start_byte
        if parts["counts"] and index in ("@", "*") and operand_start == end:
            return [WordPiece(self._length(name), _piece_kind(is_quoted))]
        value = self._expand_variable(name, index, is_quoted, splits)
        if parts["counts"] or (operand_start < end and not sign):
            alternatives = (
                join_pieces(value),
                self._bytes[parts.end() : -1].decode(errors="replace"),
            )
            return [WordPiece(marks.unknown(_UNSUPPORTED_CAUSE, alternatives), "quoted")]
        if not sign:
            return value

        def operand() -> list[WordPiece]:
            """Expands the text after the sign. That is done only when needed, as it may assign."""
            pieces = list(self._scan(operand_start, end, _piece_kind(is_quoted), splits))
            if is_quoted:
                pieces.append(WordPiece("", "quoted"))
            return pieces

        text = join_pieces(value)
        if (unknown := UNKNOWN.search(text)) and not ANY_MARK.sub("", text):
            mark = marks.derived_from(unknown.group(), (text, join_pieces(operand())))
            if sign.endswith("="):
                self._variables.forget([name], mark)
            return [WordPiece(mark, "quoted")]
        is_set = bool(drop_unset_marks(text) if ":" in sign else self._parameter_words(name, index))
        if sign.endswith("+"):
            return operand() if is_set else [WordPiece("", _piece_kind(is_quoted))]
        if is_set:
            return value
        if sign.endswith("?"):
            raise InputError(f"the script needs {marks.explain(marks.unset(name))}")
        if sign.endswith("=") and index:
            self._variables.forget([name], marks.unknown(_UNSUPPORTED_CAUSE))
        elif sign.endswith("="):
            self._variables.assign(name, join_pieces(operand()))
        return (
            self._expand_variable(name, index, is_quoted, splits)
            if sign.endswith("=")
            else operand()
        )

    def _expand_variable(
        self, name: str, index: str | None, is_quoted: bool, splits: bool
    ) -> list[WordPiece]:
        """Expands a variable, one word of an array, or a whole array."""
        words = self._parameter_words(name, index)
        marks = self._marks
        is_a_list = "@" in (name, index)
        if not words:
            return [WordPiece(marks.unset(name), "bare" if is_a_list else _piece_kind(is_quoted))]
        separators = self._variables.text("IFS")
        is_split = splits and not is_quoted
        is_joined = "*" in (name, index)
        if separators not in (DEFAULT_IFS, None) and (is_split or is_joined):
            text = " ".join(words)
            if UNKNOWN.search(separators) or {*text} & {*separators, *DEFAULT_IFS}:
                return [
                    WordPiece(marks.unknown("splits words with its own IFS", (text,)), "quoted")
                ]
        if is_joined and is_quoted:
            words = (" ".join(words),)
        pieces = [WordPiece(words[0], _piece_kind(is_quoted))]
        for word in words[1:]:
            pieces += [WordPiece("", "break"), WordPiece(word, _piece_kind(is_quoted))]
        return pieces

    def _parameter_words(self, name: str, index: str | None) -> tuple[str, ...]:
        """Returns the words that a parameter stands for. An unset parameter has none."""
        if name == "#":
            return (self._length(ARGUMENTS),)
        if name in ("@", "*") or index in ("@", "*"):
            return self._variables.words(ARGUMENTS if name == "*" else name)
        if name.isdigit() and int(name[:9]):
            word_index = str(int(name[:9]) - 1)
            name = ARGUMENTS
        elif index is None:
            return self._variables.words(name)[:1]
        else:
            word_index = drop_unset_marks(
                calculate(re.sub(r"\$(?=[A-Za-z_])", "", index), self._variables)
            )
        words = self._variables.words(name)
        if not word_index.isdigit() or _may_be_several_words(words[: int(word_index)]):
            return (self._marks.unknown("picks a word whose index is unknown", words),)
        return words[int(word_index) :][:1]

    def _length(self, name: str) -> str:
        if _may_be_several_words(words := self._variables.words(name)):
            return self._marks.unknown("counts words that are unknown", VALUE_WITHOUT_FLAGS)
        return str(len(words))


def join_pieces(pieces: Iterable[WordPiece]) -> str:
    return "".join(" " if piece.kind == "break" else piece.text for piece in pieces)


def _piece_kind(is_quoted: bool) -> Literal["bare", "quoted"]:
    return "quoted" if is_quoted else "bare"


def _may_be_several_words(words: Iterable[str]) -> bool:
    """Whether any word is unknown, or is a pattern of file names."""
    return any(UNKNOWN.search(word) or set(word) & set("*?[") for word in words)


def _expand_escape(text: str, is_quoted: bool, context: _QuotingContext) -> list[WordPiece]:
    """Expands a backslash and the next character. In quotes, it escapes only special characters."""
    if text == "\\\n":
        return []
    special = "$`\\" if context == "document" else '$`\\"'
    return [WordPiece(text if is_quoted and text[1] not in special else text[1], "quoted")]


def _expansion_text(expansion: Node) -> bytes:
    """Returns an expansion's text, without the leading blanks that the grammar includes."""
    return (expansion.text or b"").lstrip(b" \t\n\\")


def _special_nodes(node: Node) -> Iterator[tuple[int, Node]]:
    """Yields the offset and node of each outermost expansion, comment and redirection in a node."""
    for child in node.children:
        if child.type in _BRACKETED or child.type in _NOT_WORDS:
            yield child.end_byte - len(_expansion_text(child)), child
        if child.type not in _BRACKETED:
            yield from _special_nodes(child)
