"""Follows a script's statements, and lists the commands that it may run.

A short list of constructs is followed exactly. A test that cannot be decided is followed both ways,
and what differs afterwards is unknown. A loop, or any other construct, makes unknown whatever it
could set. A statement's answer is whether it succeeds, and None if that cannot be known.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import NamedTuple

from tree_sitter import Node

from railsim._base.errors import InputError
from railsim.formats.jobs.shell import builtins
from railsim.formats.jobs.shell.arithmetic import is_true
from railsim.formats.jobs.shell.assignments import (
    DECLARATIONS,
    assign,
    assignment_in,
    declare,
    declared_in,
)
from railsim.formats.jobs.shell.conditions import any_of, holds, matches, negated, tested
from railsim.formats.jobs.shell.redirections import Redirections, last_command, redirections_of
from railsim.formats.jobs.shell.syntax import parsed, sound_statements, source
from railsim.formats.jobs.shell.unknowns import UNKNOWN, UNSET, as_in_bash, excerpt
from railsim.formats.jobs.shell.variables import ARGUMENTS, Variable, Variables
from railsim.formats.jobs.shell.words import Expansion

Answer = bool | None
_STATEMENT_WORK = 200
_SEQUENCES = ("program", "compound_statement", "do_group", "else_clause", "variable_assignments")
_BRACKETED = ("compound_statement", "test_command", "subshell")
_CLAUSES = ("elif_clause", "else_clause")
_SET_BY_ARITHMETIC = re.compile(
    r"\b(\w++)\s*+(?:(?:[-+*/%&|^]|<<|>>)?=(?!=)|\+\+|--)|(?:\+\+|--)(\w+)"
)
_TRANSPARENT = ("time", "command", "builtin", "exec")
_UNSET_AFTER_A_FLAG = re.compile(rf"(?<!\S)(--[\w-]+)=?[ \t]*({UNSET.pattern})|{UNSET.pattern}")


class Command(NamedTuple):
    """One that is neither a function nor `eval`."""

    words: list[str]
    variables: Variables
    redirections: Redirections


class Shell:
    """One shell process. `on_command` sees each command that it may run, before it runs."""

    def __init__(self, variables: Variables, on_command: Callable[[Command], None]) -> None:
        self.variables, self._marks, self._on_command = variables, variables.marks, on_command
        self.exit_line = 0
        """Where every way through the statements so far has left them, or else 0."""
        self._returns: list[list[Variables]] = []
        """For each running function, the variables at each `return` that it may have reached."""
        self._redirections: dict[int, Redirections] = {}
        self._counts_lines = False

    def run(self, text: str, counts_lines: bool = False) -> Answer:
        """Text that a script makes has no lines of its own, and takes the line that runs it."""
        self._marks.spend(len(text))
        outer, self._counts_lines = self._counts_lines, counts_lines
        # A mark would hide a keyword from the grammar, so it stays only where an error may name it.
        tree = parsed(_UNSET_AFTER_A_FLAG.sub(lambda m: f"{m[1]}{m[2]}" if m[1] else "", text))
        statements, faulty_line = sound_statements(tree)
        answer = self._follow_all(statements)
        if faulty_line and not self.exit_line:
            raise NotUnderstoodError(faulty_line if counts_lines else self._marks.line)
        self._counts_lines = outer
        return answer

    def _follow_all(self, nodes: Sequence[Node]) -> Answer:
        answer: Answer = True
        for node, after in zip_longest(nodes, nodes[1:]):
            if _is_a_statement(node):
                is_in_the_background = after is not None and after.type == "&"
                answer = self._in_a_subshell(node) if is_in_the_background else self._follow(node)
        return answer

    def _follow(self, node: Node) -> Answer:
        if self.exit_line:
            return None
        self._marks.spend(_STATEMENT_WORK)
        if self._counts_lines:
            self._marks.line = node.start_point.row + 1
        # The grammar has three kinds of node for `(( ... ))`.
        if node.type in _BRACKETED and re.fullmatch(r"\(\(.*\)\)", source(node), re.DOTALL):
            inside = Expansion(node, self.variables).text(node.start_byte + 2, node.end_byte - 2)
            return is_true(inside, self.variables)
        match node.type:
            case "variable_assignment":
                assign(assignment_in(node, self.variables), self.variables)
                return None if re.search(r"\$\((?!\()|`", source(node)) else True
            case "declaration_command":
                given = declared_in(node, self.variables)
                declare(node.children[0].type, given, self.variables, len(self._returns))
                return None
            case "command" | "unset_command":
                return self._simple_command(node)
            case "test_command":
                return tested(node, self.variables)
            case "negated_command":
                return negated(self._follow_all(node.children))
            case "list":
                first, *_, second = filter(_is_a_statement, node.children)
                is_or = any(child.type == "||" for child in node.children)
                return self._and_or(self._follow(first), is_or, second)
            case "if_statement":
                return self._if([node, *(one for one in node.children if one.type in _CLAUSES)])
            case "case_statement":
                return self._case(node)
            case "for_statement" | "c_style_for_statement" | "while_statement":
                return self._loop(node)
            case "function_definition":
                name = source(node.named_children[0])
                self.variables.functions[name] = node.child_by_field_name("body")
                return True
            case "subshell":
                with self._subshell():
                    self._follow_all(node.children)
                return None
            case "pipeline":
                return self._pipeline(node)
            case "redirected_statement":
                return self._redirected(node)
            case kind if kind in _SEQUENCES:
                return self._follow_all(node.children)
        raise NotUnderstoodError(self._marks.line)

    def _either(
        self, answer: Answer, if_so: Callable[[], Answer], if_not: Callable[[], Answer]
    ) -> Answer:
        if answer is not None or self.exit_line:
            return if_so() if answer else if_not()
        line, before = self._marks.line, self.variables.copy()
        first_answer, first, first_exit = if_so(), self.variables, self.exit_line
        self.variables, self.exit_line = before, 0
        second_answer = if_not()
        if first_exit:
            return second_answer
        if self.exit_line:
            self.variables, self.exit_line = first, 0
            return first_answer
        self._marks.line = line
        self.variables = first.merged(self.variables, "has a test that only running it decides")
        return first_answer if first_answer == second_answer else None

    def _perhaps(self, statements: Sequence[Node]) -> None:
        self._either(None, lambda: self._follow_all(statements), lambda: None)

    def _pipeline(self, node: Node) -> Answer:
        for part in filter(_is_a_statement, node.children):
            # In `a && b > file | c` only the grammar makes `a` a part of the pipeline.
            if (body := part.child_by_field_name("body")) and body.type == "list":
                self._perhaps([part])
            else:
                self._in_a_subshell(part)
        return None

    def _and_or(self, answer: Answer, is_or: bool, second: Node) -> Answer:
        runs_second = negated(answer) if is_or else answer
        return self._either(runs_second, lambda: self._follow(second), lambda: is_or)

    def _if(self, clauses: Sequence[Node]) -> Answer:
        if not clauses or clauses[0].type == "else_clause":
            return self._follow_all(clauses)
        own = [child for child in clauses[0].children if child.type not in _CLAUSES]
        then = next(at for at, child in enumerate(own) if child.type == "then")
        answer = self._follow_all(own[:then])
        return self._either(
            answer, lambda: self._follow_all(own[then:]), lambda: self._if(clauses[1:])
        )

    def _case(self, node: Node) -> Answer:
        word = Expansion(node.named_children[0], self.variables).text()

        def first_match(items: Sequence[Node]) -> Answer:
            if not items:
                return True
            patterns = items[0].children_by_field_name("value")
            answer = any_of(matches(word, pattern, self.variables) for pattern in patterns)
            body = _body_of(items[0])
            return self._either(
                answer, lambda: self._follow_all(body), lambda: first_match(items[1:])
            )

        items = [child for child in node.children if child.type == "case_item"]
        if not any(child.type in (";&", ";;&") for item in items for child in item.children):
            return first_match(items)
        for item in items:
            self._perhaps(_body_of(item))
        return None

    def _loop(self, node: Node) -> Answer:
        """Unless it has no rounds, forgets what a round sets until a round sets nothing more."""
        mark, line = self._marks.unknown("begins a loop"), self._marks.line
        is_a_while = node.type == "while_statement"
        condition = node.children_by_field_name("condition") if is_a_while else []
        if is_a_while and self._follow_all(condition) == (node.children[0].type == "until"):
            return None
        if node.type == "for_statement" and not self._has_words(node):
            return None
        names = _set_in_the_header(node)
        while True:
            self.variables.forget(names, mark)
            before, start = self.variables.copy(), len(self.variables.written)
            self._follow_all([*node.children_by_field_name("body"), *condition])
            written = {name for name in self.variables.written[start:] if ":" not in name}
            before.unlisted = self.variables.unlisted
            before.functions = before.common_functions(self.variables)
            self.variables, self.exit_line, self._marks.line = before, 0, line
            if written <= names:
                return None
            names |= written

    def _has_words(self, loop: Node) -> bool:
        values = loop.children_by_field_name("value")
        if not values:
            return bool(self.variables.words(ARGUMENTS))
        return any(Expansion(value, self.variables).words() for value in values)

    @contextmanager
    def _subshell(self) -> Iterator[None]:
        """Whatever is set inside it is gone afterwards, and `exit` leaves only the subshell."""
        kept = self.variables, self._returns, self.exit_line
        self.variables = self.variables.copy()
        self.variables.written, self._returns = [], [[] for _ in self._returns]
        yield
        self.variables, self._returns, self.exit_line = kept

    def _in_a_subshell(self, statement: Node) -> Answer:
        with self._subshell():
            self._follow(statement)
        return None

    def _redirected(self, node: Node) -> Answer:
        given = redirections_of(node, self.variables)
        if body := node.child_by_field_name("body"):
            self._redirections[last_command(body).id] = given
        if body and given.rest and given.rest[0].type == "pipeline":
            self._redirections[last_command(given.rest[0]).id] = Redirections(stdin=given.stdin)
            self._in_a_subshell(body)
        elif body:
            self._follow(body)
        for statement in given.rest:
            self._perhaps([statement])
        return None

    def _simple_command(self, node: Node) -> Answer:
        redirections = self._redirections.pop(node.id, Redirections())
        prefixes = [child for child in node.children if child.type == "variable_assignment"]
        start = prefixes[-1].end_byte if prefixes else node.start_byte
        words = Expansion(node, self.variables).words(start)
        for more in redirections.words:
            words += Expansion(more, self.variables).words()
        # Assignments before a command hold for that command alone.
        kept = {}
        for prefix in prefixes:
            assignment = assignment_in(prefix, self.variables)
            if words and assignment.name not in kept:
                kept[assignment.name] = self.variables.variable(assignment.name)
            assign(assignment, self.variables)
        for name in kept:
            self.variables.export(name)
        start = len(self.variables.written)
        answer = self._command(words, redirections) if words else None
        self.variables.values |= kept
        # Whether a function's own change to one of them stays depends on how it was made.
        if words and words[0] in self.variables.functions:
            changed = kept.keys() & self.variables.written[start:]
            self.variables.forget(changed, self._marks.unknown("changes a variable of one call"))
        return answer

    def _command(self, words: list[str], redirections: Redirections) -> Answer:
        name, marks = as_in_bash(words[0]), self._marks
        if name in self.variables.functions:
            return self._call(name, words[1:])
        if UNKNOWN.fullmatch(name) and self.variables.functions:
            is_any_text = any(marks[mark].choices is None for mark in marks.within(name))
            if is_any_text or self.variables.functions.keys() & marks.spelled_out(name).split():
                self.variables.forget_all(marks.unknown("runs a command whose name is unknown"))
        return self._builtin_or_program(words, redirections)

    def _builtin_or_program(self, words: list[str], redirections: Redirections) -> Answer:
        name, rest = as_in_bash(words[0]), words[1:]
        if name in ("time", "!") and rest and (assigns := re.match(r"(\w+)\+?=", rest[0])):
            # The grammar takes the assignment for an argument.
            self.variables.forget([assigns[1]], self._marks.unknown(f"assigns after {name}"))
            return self._command([name, *rest[1:]], redirections)
        if name in _TRANSPARENT and rest and not rest[0].startswith("-"):
            run = self._command if name == "time" else self._builtin_or_program
            answer = run(rest, redirections)
            if name == "exec" and not self.exit_line:
                self.exit_line = self._marks.line
            return answer
        if name == "eval":
            return self._eval(" ".join(rest))
        if name in ("test", "["):
            return holds(rest[: -1 if name == "[" else None])
        if name in DECLARATIONS:
            declare(name, rest, self.variables, len(self._returns))
            return None
        if name == "exit" or (name == "return" and self._returns):
            if name == "return":
                self._returns[-1].append(self.variables.copy())
            self.exit_line = self._marks.line
            return None
        self._on_command(Command(words, self.variables, redirections))
        return builtins.follow(words, self.variables)

    def _eval(self, text: str) -> Answer:
        """An unknown at the start of a statement may be an assignment."""
        marks = self._marks
        for first in re.findall(rf"(?:^|[;&|\n])\s*({UNKNOWN.pattern})(?!\S*\s+\S)", text):
            if not builtins.SETS_UP_PROGRAMS.search(marks[first].cause):
                self.variables.forget_all(marks.unknown("evaluates text that is unknown"))
        return self.run(text)

    def _call(self, name: str, arguments: list[str]) -> Answer:
        marks, line = self._marks, self._marks.line
        if (body := self.variables.functions[name]) is None:
            self.variables.forget_all(
                marks.unknown(f"calls {excerpt(name)}, which may have changed")
            )
            return None
        self._returns.append([])
        depth = len(self._returns)
        self.variables.hide(ARGUMENTS, depth)
        self.variables.values[ARGUMENTS] = Variable(tuple(arguments), is_array=True)
        answer = self._follow(body)
        returns = self._returns.pop()
        ends = returns if self.exit_line else [self.variables, *returns]
        if ends:
            marks.line, self.variables, self.exit_line = line, ends[0], 0
            for other in ends[1:]:
                cause = f"calls {excerpt(name)}, which may return early"
                self.variables = self.variables.merged(other, cause)
            self.variables.reveal(depth)
        return None if returns else answer


class NotUnderstoodError(InputError):
    """The grammar cannot parse a line. Its one argument is the number of the line."""


def _body_of(case_item: Node) -> list[Node]:
    patterns = case_item.children_by_field_name("value")
    return [child for child in case_item.children if child not in patterns]


def _set_in_the_header(loop: Node) -> set[str]:
    if loop.type == "for_statement":
        return {source(loop.named_children[0])}
    header = source(loop).partition("))")[0] if loop.type == "c_style_for_statement" else ""
    return {before or after for before, after in _SET_BY_ARITHMETIC.findall(header)}


def _is_a_statement(node: Node) -> bool:
    return node.is_named and node.type != "comment"
