"""A statement's here-document, and the file that it writes to."""

import re
from dataclasses import dataclass, field

from tree_sitter import Node

from railsim.formats.jobs.shell.syntax import source
from railsim.formats.jobs.shell.unknowns import as_in_bash
from railsim.formats.jobs.shell.variables import Variables
from railsim.formats.jobs.shell.words import Expansion


@dataclass
class Redirections:
    stdin: str | None = None
    """The command's here-document, or the one that `cat` pipes to it."""
    output: str | None = None
    appends: bool = False
    words: list[Node] = field(default_factory=list)
    """The grammar takes the arguments that follow a redirection for more of its files."""
    rest: list[Node] = field(default_factory=list)
    """What follows a here-document's `<<` on its line, after `|`, `&&` or `||`."""


def redirections_of(statement: Node, variables: Variables) -> Redirections:
    given, parts = Redirections(), statement.children
    inside = [one for part in parts if part.type == "heredoc_redirect" for one in part.children]
    for part in [*parts, *inside]:
        if part.type == "file_redirect":
            file, *more = part.children_by_field_name("destination") or [part]
            given.words += more
            if (sign := part.children[0].type) in (">", ">>"):
                given.output = as_in_bash(Expansion(file, variables).text())
                given.appends = sign == ">>"
        elif part.type == "heredoc_redirect":
            given.words += part.children_by_field_name("argument")
            given.stdin = _here_document(part, variables)
            given.rest += [one for one in part.children if one.type == "pipeline"]
            given.rest += part.children_by_field_name("right")
    return given


def last_command(node: Node) -> Node:
    """The grammar gives a redirection to a whole list or pipeline, and bash to its last command."""
    while node.type in ("list", "pipeline", "negated_command"):
        node = node.named_children[-1]
    return node


def _here_document(redirection: Node, variables: Variables) -> str:
    by_type = {child.type: child for child in redirection.children}
    if not (body := by_type.get("heredoc_body")):
        return ""
    if re.search(r"""['"\\]""", source(by_type["heredoc_start"])):
        return source(body)
    start = len(variables.written)
    text = Expansion(body, variables).document()
    # What its expansions assign stays only if the command is one of the shell's own.
    assigned = variables.written[start:]
    variables.forget(assigned, variables.marks.unknown("assigns inside a here-document"))
    return text
