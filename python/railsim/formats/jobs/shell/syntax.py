"""Parses a script or a pasted command with tree-sitter, and works around the grammar's errors."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from railsim._base.errors import TooLargeError
from railsim.formats.jobs.shell.unknowns import ANY_MARK

MAX_SCRIPT_LENGTH = 2**20
# A title is prose above the command. An apostrophe in it would open a quote.
_TITLE = re.compile(r"(?:(?![ \t]*(?:source|exit|\.) )(?:[^\n=$#{;<\[\\-]|-(?!-))*+\n)*+")
_LINE_BREAK = re.compile(r"\\[ \t]*+\n|\n(?=[ \t]*+-)")
_COMMENT = re.compile(r"(?<![^ \t\n])#(?!!|SBATCH).*+")
_HASH_IN_QUOTES = re.compile(r"""^[^#\n"']*+["'][^#\n]*+#""", re.MULTILINE)
_EMPTY_LINE = re.compile(r"^[ \t]*+\n", re.MULTILINE)
_UNQUOTED_LAYER_PATTERN = re.compile(
    r"(-(?:freq|layout|pattern)[ =])([\w(\[|*-][\w()\[\]|*+,/-]*)(?=\s|\Z)"
)
# Published scripts leave a value for their reader to fill in, as in `DATA=<path>`.
_PLACEHOLDER = re.compile(
    r"^([ \t]*(?:export )?(\w+))=[\w/${}.-]*+<[^(<\n][^>\n]*+>.*$", re.MULTILINE
)
_GRAMMAR_WORKAROUNDS = {
    # The grammar cannot parse the comments in backticks that people put inside a command.
    re.compile(r"`#[^`\n]*`"): "",
    # The grammar ends some words too early unless their variables are in braces.
    re.compile(r"(?<!\$)\$([A-Za-z_]\w*|\d)", re.ASCII): r"${\1}",
}
_KEYWORDS = (b"then", b"elif", b"else", b"fi", b"do", b"done", b"esac", b"}", b"{", b"coproc")
_COMMANDS = ("command", "declaration_command", "unset_command", "variable_assignments")
_MAX_REPAIRS = 3


def repair_pasted_text(text: str) -> str:
    """Turns a user's text into a script that bash could run, keeping each statement's line number.

    A single command may have lost its backslashes and the quotes around its pattern of layers.
    A longer script is left as it is, since bash would not repair it either.
    """
    if len(text) > MAX_SCRIPT_LENGTH:
        raise TooLargeError(
            f"the script is past the limit of {MAX_SCRIPT_LENGTH >> 20} MiB. Shorten it."
        )
    text = _PLACEHOLDER.sub(r"\1=${\2}", ANY_MARK.sub("?", text))
    title = next(_TITLE.finditer(text)).group()
    if text[len(title) :].lstrip().startswith("-"):
        # Flags follow, so the last line of the title is really the start of the command.
        title = re.sub(r"(?m)^[\w ./]+\n\Z", "", title)
    blank_lines = "\n" * title.count("\n")
    body = text[len(title) :]
    command = _LINE_BREAK.sub(" ", _EMPTY_LINE.sub("", _COMMENT.sub("", body))).strip()
    # A `#` may be inside quotes, where it does not begin a comment.
    is_single_command = not re.search(r"<<|;|\n", command) and not _HASH_IN_QUOTES.search(body)
    if is_single_command and "--" in command:
        return blank_lines + _UNQUOTED_LAYER_PATTERN.sub(r"\1'\2'", command)
    return blank_lines + body if title.strip() and parse_script(text).has_error else text


def parse_script(text: str) -> Node:
    for pattern, replacement in _GRAMMAR_WORKAROUNDS.items():
        text = pattern.sub(replacement, text)
    script = f"{text}\n".encode(errors="replace")
    for _ in range(_MAX_REPAIRS):
        tree = Parser(_bash_grammar()).parse(script).root_node
        # The grammar continues some commands onto the next line, as after `A=1 B=2`. A semicolon
        # at each such place ends the command.
        if not (ends := sorted(end for node in _walk(tree) for end in _missed_command_ends(node))):
            break
        script = b";".join(script[start:end] for start, end in pairwise([0, *ends, len(script)]))
    return tree


def well_parsed_statements(tree: Node) -> tuple[list[Node], int]:
    """Returns the statements before the first line that the grammar does not parse as bash would.

    It also returns the number of that line, or 0 if the whole script is parsed well.
    """
    statements = tree.children
    for index, statement in enumerate(statements):
        is_stray_token = tree.is_error and not statement.is_named and statement.type not in ";&\n"
        line = statement.start_point.row + 1 if is_stray_token else _first_unparsed_line(statement)
        if line:
            return statements[:index], line
    return statements, 0


def _first_unparsed_line(statement: Node) -> int:
    for node in _walk(statement):
        is_keyword_as_command = node.type == "command_name" and node.text in _KEYWORDS
        if node.type in _COMMANDS and _cuts_an_assignment(node):
            return node.start_point.row + 1
        if node.is_error:
            # An error node may start with valid statements. The fault is at its first stray token.
            stray_tokens = (
                child for child in node.children if not child.is_named and child.type != ";"
            )
            return next(stray_tokens, node).start_point.row + 1
        if node.is_missing or is_keyword_as_command or any(_missed_command_ends(node)):
            return node.start_point.row + 1
    return 0


def _walk(root: Node) -> Iterator[Node]:
    """Yields the nodes in the order of the text. It skips the unused insides of `${...}`."""
    waiting = [root]
    while waiting:
        yield (node := waiting.pop())
        is_opaque = node.type == "expansion" and node.start_point.row == node.end_point.row
        if not is_opaque:
            waiting += reversed(node.children)


def _cuts_an_assignment(command: Node) -> bool:
    """Whether the grammar ends an assignment in the middle of a word, where there is no blank."""
    text = command.text or b""
    offset = command.start_byte
    return any(
        text[child.end_byte - offset : following.start_byte - offset] in (b"", b"\\\n")
        for child, following in pairwise(command.children)
        if child.type == "variable_assignment" and following.type != "file_redirect"
    )


def _missed_command_ends(node: Node) -> Iterator[int]:
    """Yields each offset at which a command goes on over a line break that has no backslash."""
    if node.type in _COMMANDS and node.start_point.row < node.end_point.row:
        text = node.text or b""
        offset = node.start_byte
        words = [child for child in node.children if child.type != "comment"]
        for child, following in pairwise(words):
            # The grammar may count the line end as a part of the next word.
            gap = text[child.end_byte - offset : following.start_byte - offset + 1]
            if re.search(rb"(?<!\\)\n|#", gap[:-1]) or (gap[-1:] == b"\n" and gap[-2:] != b"\\\n"):
                yield child.end_byte


def source_text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


@cache
def _bash_grammar() -> Language:
    return Language(tree_sitter_bash.language())
