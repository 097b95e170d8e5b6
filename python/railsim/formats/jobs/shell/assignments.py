"""Follows assignments, and the commands that declare variables, such as `export` and `local`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tree_sitter import Node

from railsim.formats.jobs.shell.syntax import source_text
from railsim.formats.jobs.shell.unknowns import UNKNOWN, drop_unset_marks
from railsim.formats.jobs.shell.variables import VARIABLE_NAME, ShellVariables
from railsim.formats.jobs.shell.words import WordExpander

DECLARATIONS = ("export", "declare", "typeset", "local", "readonly")
_ASSIGNMENT_WORD = re.compile(r"(?P<name>[A-Za-z_]\w*)(?:(?P<plus>\+?)=(?P<value>.*))?", re.DOTALL)
_INDEX_CAUSE = "sets words of an array by their index"


class ShellAssignment(NamedTuple):
    name: str
    """The variable's name, followed by an index in brackets if one word of an array is set."""
    words: Sequence[str] | None
    """The value, or None if the name is only declared."""
    appends: bool = False
    is_array: bool = False


def parse_assignment(node: Node, variables: ShellVariables) -> ShellAssignment:
    name, sign, *value = node.children
    expander = WordExpander(node, variables)
    if is_array := bool(value) and value[0].type == "array":
        words = expander.words(value[0].start_byte + 1, value[0].end_byte - 1)
    else:
        words = [expander.text(sign.end_byte, node.end_byte)]
    return ShellAssignment(source_text(name), words, sign.type == "+=", is_array)


def declaration_arguments(node: Node, variables: ShellVariables) -> list[ShellAssignment | str]:
    """Expands the arguments of a declaration. Bash does that for all before it assigns any."""
    arguments: list[ShellAssignment | str] = []
    for child in node.named_children:
        if child.type == "variable_assignment":
            arguments.append(parse_assignment(child, variables))
        elif child.type != "comment":
            arguments += WordExpander(child, variables).words()
    return arguments


def assign(assignment: ShellAssignment, variables: ShellVariables) -> None:
    name, words, appends, is_array = assignment
    if words is None:
        return
    lists_indices = is_array and any(word.startswith("[") and "]=" in word for word in words)
    if "[" in name or lists_indices:
        array, _, index = name.partition("[")
        alternatives = (" ".join(variables.words(array)), " ".join(words))
        variables.assign_array(array, [variables.marks.unknown(_INDEX_CAUSE, alternatives)])
        set_in_the_index = re.findall(r"(\w+)(?:=|\+\+|--)", index)
        variables.forget(set_in_the_index, variables.marks.unknown(_INDEX_CAUSE))
    elif is_array:
        before = variables.words(name) if appends else ()
        variables.assign_array(name, [*before, *words])
    else:
        before = variables.words(name)[:1] if appends else ()
        variables.assign(name, "".join([*before, *words]))


def declare(
    command: str, arguments: Sequence[ShellAssignment | str], variables: ShellVariables, depth: int
) -> None:
    """Follows one of the `DECLARATIONS`, while `depth` function calls are running."""
    marks = variables.marks
    option_words = [
        argument
        for argument in arguments
        if isinstance(argument, str) and argument.startswith(("-", "+"))
    ]
    options = set("".join(option_words))
    # `-f` and `-F` are about functions, `-p` only prints, and `local` fails outside a function.
    if options & set("fFp") or (command == "local" and not depth):
        return
    for argument in arguments:
        if argument in option_words:
            continue
        assignment = _assignment_in_word(argument) if isinstance(argument, str) else argument
        if assignment is None:
            if UNKNOWN.search(str(argument)):
                variables.forget_all(marks.unknown(f"runs {command} on a name that is unknown"))
            continue
        name = assignment.name.partition("[")[0]
        if depth and command in ("local", "declare", "typeset") and "g" not in options:
            variables.make_local(name, depth)
        assign(assignment, variables)
        if command == "export" or "x" in options:
            variables.export(name)
        if command == "readonly" or "r" in options:
            variables.read_only.add(name)
            variables.written.append(name)
        if options - set("-agrx") or ("g" in options and variables.is_local(name)):
            # `-n` makes a reference, through which the variable that it names can change too.
            targets = (
                VARIABLE_NAME.findall(" ".join(assignment.words or ())) if "n" in options else []
            )
            mark = marks.unknown(f"runs {command} with an option that is not followed")
            variables.untracked |= dict.fromkeys([name, *targets], mark)


def _assignment_in_word(word: str) -> ShellAssignment | None:
    if not (parts := _ASSIGNMENT_WORD.fullmatch(drop_unset_marks(word))):
        return None
    words = None if parts["value"] is None else [parts["value"]]
    return ShellAssignment(parts["name"], words, appends=bool(parts["plus"]))
