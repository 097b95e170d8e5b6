"""Follows simple commands: calls of functions, `eval`, `exit`, other builtins, and programs."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tree_sitter import Node

from railsim.formats.jobs.shell.assignments import DECLARATIONS, assign, declare, parse_assignment
from railsim.formats.jobs.shell.builtins import ENVIRONMENT_SETUP, apply_command
from railsim.formats.jobs.shell.conditions import ShellAnswer, evaluate_test_words
from railsim.formats.jobs.shell.process import ShellProcess
from railsim.formats.jobs.shell.redirections import Redirections
from railsim.formats.jobs.shell.unknowns import UNKNOWN, drop_unset_marks, excerpt
from railsim.formats.jobs.shell.variables import ARGUMENTS, ShellVariable, ShellVariables
from railsim.formats.jobs.shell.words import WordExpander

# Each of these runs the rest of its words as a command.
_WRAPPERS = ("time", "command", "builtin", "exec")
# A statement that is a single word and starts with an unknown may be an assignment.
_UNKNOWN_STATEMENT = re.compile(rf"(?:^|[;&|\n])\s*({UNKNOWN.pattern})(?!\S*\s+\S)")


class ShellCommand(NamedTuple):
    """A command that a script may run, with its words expanded. It is not a function or `eval`."""

    words: list[str]
    variables: ShellVariables
    redirections: Redirections


@dataclass
class SimpleCommands:
    """Follows the simple commands of one shell process. Each method returns whether it succeeds."""

    process: ShellProcess
    on_command: Callable[[ShellCommand], None]
    """Receives each command, before the command's effects on variables are applied."""
    follow_statement: Callable[[Node], ShellAnswer]
    """Follows the body of a function."""
    follow_text: Callable[[str], ShellAnswer]
    """Parses and follows the text of an `eval`."""

    def follow(self, node: Node, redirections: Redirections) -> ShellAnswer:
        """Follows a command, with any assignments before it, as in `A=1 command`."""
        variables = self.process.variables
        prefixes = [child for child in node.children if child.type == "variable_assignment"]
        words_start = prefixes[-1].end_byte if prefixes else node.start_byte
        words = WordExpander(node, variables).words(words_start)
        for argument in redirections.arguments:
            words += WordExpander(argument, variables).words()
        # Assignments before a command hold only for that command.
        saved = {}
        for prefix in prefixes:
            assignment = parse_assignment(prefix, variables)
            if words and assignment.name not in saved:
                saved[assignment.name] = variables.variable(assignment.name)
            assign(assignment, variables)
        if not words:
            return None
        for name in saved:
            variables.export(name)
        n_written = len(variables.written)
        answer = self._any_command(words, redirections)

        # A function or `eval` may have replaced the object that holds the variables.
        variables = self.process.variables
        variables.values |= saved
        # If a function changes such a variable, bash keeps the change only in some cases.
        if words[0] in variables.functions:
            changed = saved.keys() & variables.written[n_written:]
            cause = "changes a variable that was set for just one call"
            variables.forget(changed, variables.marks.unknown(cause))
        return answer

    def _any_command(self, words: list[str], redirections: Redirections) -> ShellAnswer:
        variables = self.process.variables
        marks = variables.marks
        name = drop_unset_marks(words[0])
        if name in variables.functions:
            return self._call_function(name, words[1:])
        if UNKNOWN.fullmatch(name) and variables.functions:
            # The unknown name may be a function's, and a function could set anything.
            is_any_text = any(marks[mark].alternatives is None for mark in marks.unknowns_in(name))
            if is_any_text or variables.functions.keys() & marks.with_alternatives(name).split():
                variables.forget_all(marks.unknown("runs a command whose name is unknown"))
        return self._builtin_or_program(words, redirections)

    def _builtin_or_program(self, words: list[str], redirections: Redirections) -> ShellAnswer:
        process = self.process
        marks = process.variables.marks
        name = drop_unset_marks(words[0])
        arguments = words[1:]
        is_keyword = name in ("time", "!")
        if (
            is_keyword
            and arguments
            and (assignment := re.match(r"(?P<name>\w+)\+?=", arguments[0]))
        ):
            # The grammar mistakes this assignment for an argument.
            process.variables.forget([assignment["name"]], marks.unknown(f"assigns after {name}"))
            return self._any_command([name, *arguments[1:]], redirections)
        if name in _WRAPPERS and arguments and not arguments[0].startswith("-"):
            # Among the wrappers, only `time` can call a function.
            follow = self._any_command if name == "time" else self._builtin_or_program
            answer = follow(arguments, redirections)
            if name == "exec" and not process.exit_line:
                process.exit_line = marks.line
            return answer
        if name == "eval":
            return self._eval(" ".join(arguments))
        if name in ("test", "["):
            return evaluate_test_words(arguments[:-1] if name == "[" else arguments)
        if name in DECLARATIONS:
            declare(name, arguments, process.variables, process.call_depth)
            return None
        if name == "exit" or (name == "return" and process.call_depth):
            if name == "return":
                process.returns[-1].append(process.variables.copy())
            process.exit_line = marks.line
            return None
        self.on_command(ShellCommand(words, process.variables, redirections))
        return apply_command(words, process.variables)

    def _eval(self, text: str) -> ShellAnswer:
        variables = self.process.variables
        for mark in _UNKNOWN_STATEMENT.findall(text):
            if not ENVIRONMENT_SETUP.search(variables.marks[mark].cause):
                variables.forget_all(variables.marks.unknown("evaluates text that is unknown"))
        return self.follow_text(text)

    def _call_function(self, name: str, arguments: list[str]) -> ShellAnswer:
        """Follows a function's body, and then merges the variables of all paths that leave it."""
        process = self.process
        marks = process.variables.marks
        line = marks.line
        if (body := process.variables.functions[name]) is None:
            cause = f"calls {excerpt(name)}, whose definition may have changed"
            process.variables.forget_all(marks.unknown(cause))
            return None
        process.returns.append([])
        depth = process.call_depth
        process.variables.make_local(ARGUMENTS, depth)
        process.variables.values[ARGUMENTS] = ShellVariable(tuple(arguments), is_array=True)
        answer = self.follow_statement(body)
        returns = process.returns.pop()
        endings = returns if process.exit_line else [process.variables, *returns]
        if endings:
            marks.line = line
            process.resume(endings[0])
            for other in endings[1:]:
                cause = f"calls {excerpt(name)}, which may return early"
                process.variables = process.variables.merged_with(other, cause)
            process.variables.end_locals(depth)
        return None if returns else answer
