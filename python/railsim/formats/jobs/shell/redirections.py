"""Finds a statement's here-document, and the file to which the statement writes."""

import re
from dataclasses import dataclass, field

from tree_sitter import Node

from railsim.formats.jobs.shell.syntax import source_text
from railsim.formats.jobs.shell.unknowns import drop_unset_marks
from railsim.formats.jobs.shell.variables import ShellVariables
from railsim.formats.jobs.shell.words import WordExpander


@dataclass
class Redirections:
    stdin: str | None = None
    """The command's here-document, or the here-document that `cat` pipes to the command."""
    output: str | None = None
    """The file after `>` or `>>`."""
    appends: bool = False
    arguments: list[Node] = field(default_factory=list)
    """The command's arguments after a redirection, which the grammar mistakes for more files."""
    following: list[Node] = field(default_factory=list)
    """The statements on the same line as a here-document's `<<`, after `|`, `&&` or `||`."""


def redirections_of(statement: Node, variables: ShellVariables) -> Redirections:
    redirections = Redirections()
    parts = statement.children
    inside = [child for part in parts if part.type == "heredoc_redirect" for child in part.children]
    for part in [*parts, *inside]:
        if part.type == "file_redirect":
            file, *arguments = part.children_by_field_name("destination") or [part]
            redirections.arguments += arguments
            if (sign := part.children[0].type) in (">", ">>"):
                redirections.output = drop_unset_marks(WordExpander(file, variables).text())
                redirections.appends = sign == ">>"
        elif part.type == "heredoc_redirect":
            redirections.arguments += part.children_by_field_name("argument")
            redirections.stdin = _here_document(part, variables)
            redirections.following += [child for child in part.children if child.type == "pipeline"]
            redirections.following += part.children_by_field_name("right")
    return redirections


def last_command(node: Node) -> Node:
    """Finds the command that bash redirects. The grammar redirects a whole list or pipeline."""
    while node.type in ("list", "pipeline", "negated_command"):
        node = node.named_children[-1]
    return node


def _here_document(redirection: Node, variables: ShellVariables) -> str:
    by_type = {child.type: child for child in redirection.children}
    if not (body := by_type.get("heredoc_body")):
        return ""
    # Nothing in the body is expanded if the delimiter is quoted.
    if re.search(r"""['"\\]""", source_text(by_type["heredoc_start"])):
        return source_text(body)
    n_written = len(variables.written)
    text = WordExpander(body, variables).document()
    # An assignment inside an expansion lasts only if the command is a builtin.
    assigned = variables.written[n_written:]
    variables.forget(assigned, variables.marks.unknown("assigns inside a here-document"))
    return text
