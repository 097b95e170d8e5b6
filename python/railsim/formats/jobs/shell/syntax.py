"""Parses a script, or a command as people paste it."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from railsim._base.errors import TooLargeError
from railsim.formats.jobs.shell.unknowns import MARK

MAX_SCRIPT = 2**20
# A title is prose, whose apostrophes would open quotes.
_TITLE = re.compile(r"(?:(?![ \t]*(?:source|exit|\.) )(?:[^\n=$#{;<\[\\-]|-(?!-))*+\n)*+")
_LINE_BREAK = re.compile(r"\\[ \t]*+\n|\n(?=[ \t]*+-)")
_COMMENT = re.compile(r"(?<![^ \t\n])#(?!!|SBATCH).*+")
_HASH_IN_QUOTES = re.compile(r"""^[^#\n"']*+["'][^#\n]*+#""", re.MULTILINE)
_EMPTY_LINE = re.compile(r"^[ \t]*+\n", re.MULTILINE)
_PATTERN_OF_LAYERS = re.compile(
    r"(-(?:freq|layout|pattern)[ =])([\w(\[|*-][\w()\[\]|*+,/-]*)(?=\s|\Z)"
)
# Published scripts leave a value for their reader to fill in, as in `DATA=<path>`.
_PLACEHOLDER = re.compile(
    r"^([ \t]*(?:export )?(\w+))=[\w/${}.-]*+<[^(<\n][^>\n]*+>.*$", re.MULTILINE
)
_FOR_THE_GRAMMAR = {
    # It cannot parse the comments in backticks that people put between the lines of a command.
    re.compile(r"`#[^`\n]*`"): "",
    # It ends some words too early unless their variables are in braces.
    re.compile(r"(?<!\$)\$([A-Za-z_]\w*|\d)", re.ASCII): r"${\1}",
}
_KEYWORDS = (b"then", b"elif", b"else", b"fi", b"do", b"done", b"esac", b"}", b"{", b"coproc")
_COMMANDS = ("command", "declaration_command", "unset_command", "variable_assignments")
_MOST_REPAIRS = 3


def as_a_script(text: str) -> str:
    """A user's text as bash could run it, with each statement still on its own line number.

    A single command may have lost its backslashes and the quotes around its pattern of layers.
    A longer script is left as it is, since bash would not mend it either.
    """
    if len(text) > MAX_SCRIPT:
        raise TooLargeError(f"a script is past the limit of {MAX_SCRIPT >> 20} MiB. Cut it.")
    text = _PLACEHOLDER.sub(r"\1=${\2}", MARK.sub("?", text))
    title = next(_TITLE.finditer(text))[0]
    if text[len(title) :].lstrip().startswith("-"):
        title = re.sub(r"(?m)^[\w ./]+\n\Z", "", title)  # That line is the command's own name.
    above, body = "\n" * title.count("\n"), text[len(title) :]
    command = _LINE_BREAK.sub(" ", _EMPTY_LINE.sub("", _COMMENT.sub("", body))).strip()
    # A `#` may be inside quotes, where it begins no comment.
    is_plain = not re.search(r"<<|;|\n", command) and not _HASH_IN_QUOTES.search(body)
    if is_plain and "--" in command:
        return above + _PATTERN_OF_LAYERS.sub(r"\1'\2'", command)
    return above + body if title.strip() and parsed(text).has_error else text


def parsed(text: str) -> Node:
    for pattern, replacement in _FOR_THE_GRAMMAR.items():
        text = pattern.sub(replacement, text)
    script = f"{text}\n".encode(errors="replace")
    for _ in range(_MOST_REPAIRS):
        tree = Parser(_bash()).parse(script).root_node
        # The grammar runs some commands on into the next line, as after `A=1 B=2`.
        if not (ends := sorted(end for node in _nodes(tree) for end in _missed_ends(node))):
            break
        script = b";".join(script[start:end] for start, end in pairwise([0, *ends, len(script)]))
    return tree


def sound_statements(tree: Node) -> tuple[list[Node], int]:
    """Those before the first line that the grammar does not parse as bash would, and that line.

    The line is 0 if there is none.
    """
    statements = tree.children
    for at, statement in enumerate(statements):
        is_loose = tree.is_error and not statement.is_named and statement.type not in ";&\n"
        if line := statement.start_point.row + 1 if is_loose else _faulty_line(statement):
            return statements[:at], line
    return statements, 0


def _faulty_line(statement: Node) -> int:
    for node in _nodes(statement):
        is_a_keyword = node.type == "command_name" and node.text in _KEYWORDS
        if node.type in _COMMANDS and _cuts_an_assignment(node):
            return node.start_point.row + 1
        if node.is_error:
            # An error may span sound statements, which stand before its first loose token.
            loose = (one for one in node.children if not one.is_named and one.type != ";")
            return next(loose, node).start_point.row + 1
        if node.is_missing or is_a_keyword or any(_missed_ends(node)):
            return node.start_point.row + 1
    return 0


def _nodes(root: Node) -> Iterator[Node]:
    """In the order of the text, without the insides of `${...}`, whose parse is not used."""
    waiting = [root]
    while waiting:
        yield (node := waiting.pop())
        is_opaque = node.type == "expansion" and node.start_point.row == node.end_point.row
        waiting += [] if is_opaque else reversed(node.children)


def _cuts_an_assignment(command: Node) -> bool:
    """Whether no blank parts an assignment from what the grammar takes for the next word."""
    text, offset = command.text or b"", command.start_byte
    return any(
        text[one.end_byte - offset : after.start_byte - offset] in (b"", b"\\\n")
        for one, after in pairwise(command.children)
        if one.type == "variable_assignment" and after.type != "file_redirect"
    )


def _missed_ends(node: Node) -> Iterator[int]:
    """Where a command has a line end between two words, with no backslash before it."""
    if node.type in _COMMANDS and node.start_point.row < node.end_point.row:
        text, offset = node.text or b"", node.start_byte
        words = [child for child in node.children if child.type != "comment"]
        for one, after in pairwise(words):
            # The grammar may count the line end as a part of the next word.
            gap = text[one.end_byte - offset : after.start_byte - offset + 1]
            if re.search(rb"(?<!\\)\n|#", gap[:-1]) or (gap[-1:] == b"\n" and gap[-2:] != b"\\\n"):
                yield one.end_byte


def source(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


@cache
def _bash() -> Language:
    return Language(tree_sitter_bash.language())
