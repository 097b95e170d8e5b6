"""Assignments, and the commands that declare variables."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tree_sitter import Node

from railsim.formats.jobs.shell.syntax import source
from railsim.formats.jobs.shell.unknowns import UNKNOWN, as_in_bash
from railsim.formats.jobs.shell.variables import NAME, Variables
from railsim.formats.jobs.shell.words import Expansion

DECLARATIONS = ("export", "declare", "typeset", "local", "readonly")
_IN_A_WORD = re.compile(r"([A-Za-z_]\w*)(?:(\+?)=(.*))?", re.DOTALL)
_BY_INDEX = "sets words of an array by their index"


class Assignment(NamedTuple):
    name: str
    """With its index, if it sets one word of an array."""
    words: Sequence[str] | None
    """None if the name is only declared."""
    appends: bool = False
    is_array: bool = False


def assignment_in(node: Node, variables: Variables) -> Assignment:
    name, sign, *value = node.children
    expansion = Expansion(node, variables)
    if is_array := bool(value) and value[0].type == "array":
        words = expansion.words(value[0].start_byte + 1, value[0].end_byte - 1)
    else:
        words = [expansion.text(sign.end_byte, node.end_byte)]
    return Assignment(source(name), words, sign.type == "+=", is_array)


def declared_in(node: Node, variables: Variables) -> list[Assignment | str]:
    """A declaration's arguments, which are all expanded before any is assigned."""
    given: list[Assignment | str] = []
    for child in node.named_children:
        if child.type == "variable_assignment":
            given.append(assignment_in(child, variables))
        elif child.type != "comment":
            given += Expansion(child, variables).words()
    return given


def assign(assignment: Assignment, variables: Variables) -> None:
    name, words, appends, is_array = assignment
    if words is None:
        return
    if "[" in name or (is_array and any(word.startswith("[") and "]=" in word for word in words)):
        array, _, index = name.partition("[")
        choices = (" ".join(variables.words(array)), " ".join(words))
        variables.assign_array(array, [variables.marks.unknown(_BY_INDEX, choices)])
        set_in_the_index = re.findall(r"(\w+)(?:=|\+\+|--)", index)
        variables.forget(set_in_the_index, variables.marks.unknown(_BY_INDEX))
    elif is_array:
        before = variables.words(name) if appends else ()
        variables.assign_array(name, [*before, *words])
    else:
        before = variables.words(name)[:1] if appends else ()
        variables.assign(name, "".join([*before, *words]))


def declare(
    command: str, given: Sequence[Assignment | str], variables: Variables, depth: int
) -> None:
    """One of `DECLARATIONS`, inside `depth` calls of functions."""
    marks = variables.marks
    option_words = [one for one in given if isinstance(one, str) and one.startswith(("-", "+"))]
    options = {*"".join(option_words)}
    if options & {*"fFp"} or (command == "local" and not depth):
        return
    for one in (one for one in given if one not in option_words):
        if (assignment := _in_a_word(one) if isinstance(one, str) else one) is None:
            if UNKNOWN.search(str(one)):
                variables.forget_all(marks.unknown(f"runs {command} on a name that is unknown"))
            continue
        name = assignment.name.partition("[")[0]
        if depth and command in ("local", "declare", "typeset") and "g" not in options:
            variables.hide(name, depth)
        assign(assignment, variables)
        if command == "export" or "x" in options:
            variables.export(name)
        if command == "readonly" or "r" in options:
            variables.read_only.add(name)
            variables.written.append(name)
        if options - {*"-agrx"} or ("g" in options and variables.is_hidden(name)):
            # A reference to another variable lets that one change too.
            targets = NAME.findall(" ".join(assignment.words or ())) if "n" in options else []
            mark = marks.unknown(f"runs {command} with an option that is not followed")
            variables.untracked |= dict.fromkeys([name, *targets], mark)


def _in_a_word(word: str) -> Assignment | None:
    if not (parts := _IN_A_WORD.fullmatch(as_in_bash(word))):
        return None
    return Assignment(parts[1], None if parts[3] is None else [parts[3]], bool(parts[2]))
