"""Follows the control flow of a script, and reports each command that the script may run.

A short list of constructs is followed exactly. If a test cannot be decided, both paths are
followed, and the variables in which they differ become unknown. A loop, or any other construct,
makes unknown whatever it could set. Following a statement returns whether it succeeds, or None if
that is unknown.
"""

import re
from collections.abc import Callable, Sequence
from itertools import zip_longest

from tree_sitter import Node

from railsim._base.errors import InputError
from railsim.formats.jobs.shell.arithmetic import is_nonzero
from railsim.formats.jobs.shell.assignments import (
    assign,
    declaration_arguments,
    declare,
    parse_assignment,
)
from railsim.formats.jobs.shell.commands import ShellCommand, SimpleCommands
from railsim.formats.jobs.shell.conditions import (
    ShellAnswer,
    any_of,
    evaluate_test,
    matches_pattern,
    negated,
)
from railsim.formats.jobs.shell.process import ShellProcess
from railsim.formats.jobs.shell.redirections import Redirections, last_command, redirections_of
from railsim.formats.jobs.shell.syntax import parse_script, source_text, well_parsed_statements
from railsim.formats.jobs.shell.unknowns import UNSET
from railsim.formats.jobs.shell.variables import ARGUMENTS, ShellVariables
from railsim.formats.jobs.shell.words import WordExpander

_WORK_PER_STATEMENT = 200
_SEQUENCES = ("program", "compound_statement", "do_group", "else_clause", "variable_assignments")
# The grammar may give any of these types to `(( ... ))`.
_MAYBE_ARITHMETIC = ("compound_statement", "test_command", "subshell")
_ELSE_CLAUSES = ("elif_clause", "else_clause")
_COMMAND_SUBSTITUTION = re.compile(r"\$\((?!\()|`")
_SET_BY_ARITHMETIC = re.compile(
    r"\b(\w++)\s*+(?:(?:[-+*/%&|^]|<<|>>)?=(?!=)|\+\+|--)|(?:\+\+|--)(\w+)"
)
_UNSET_MARK_WITH_ANY_FLAG = re.compile(
    rf"(?<!\S)(?P<flag>--[\w-]+)=?[ \t]*(?P<mark>{UNSET.pattern})|{UNSET.pattern}"
)


class UnparsedLineError(InputError):
    """A line of a script cannot be parsed as bash would parse it."""

    def __init__(self, line: int) -> None:
        super().__init__(line)
        self.line = line


class ShellInterpreter:
    """Follows statements in one shell process, and passes each command to `on_command`."""

    def __init__(
        self, variables: ShellVariables, on_command: Callable[[ShellCommand], None]
    ) -> None:
        self.process = ShellProcess(variables)
        self._marks = variables.marks
        self._commands = SimpleCommands(self.process, on_command, self._follow, self.follow_text)
        self._redirections_by_node: dict[int, Redirections] = {}
        self._is_users_text = False

    @property
    def _variables(self) -> ShellVariables:
        return self.process.variables

    def follow_text(self, text: str, *, is_users_text: bool = False) -> ShellAnswer:
        """Parses and follows a script, up to any line that cannot be parsed.

        Line numbers are counted only in the user's text. Text that the script builds, such as for
        `eval`, keeps the number of the line that runs it.
        """
        self._marks.spend(len(text))
        was_users_text = self._is_users_text
        self._is_users_text = is_users_text
        statements, unparsed_line = well_parsed_statements(parse_script(_thin_unset_marks(text)))
        answer = self._follow_all(statements)
        if unparsed_line and not self.process.exit_line:
            raise UnparsedLineError(unparsed_line if is_users_text else self._marks.line)
        self._is_users_text = was_users_text
        return answer

    def _follow_all(self, nodes: Sequence[Node]) -> ShellAnswer:
        answer: ShellAnswer = True
        for node, following in zip_longest(nodes, nodes[1:]):
            if _is_statement(node):
                is_in_background = following is not None and following.type == "&"
                answer = self._follow_in_subshell(node) if is_in_background else self._follow(node)
        return answer

    def _follow(self, node: Node) -> ShellAnswer:
        if self.process.exit_line:
            return None
        self._marks.spend(_WORK_PER_STATEMENT)
        if self._is_users_text:
            self._marks.line = node.start_point.row + 1
        variables = self._variables
        if node.type in _MAYBE_ARITHMETIC and re.fullmatch(r"(?s)\(\(.*\)\)", source_text(node)):
            expression = WordExpander(node, variables).text(node.start_byte + 2, node.end_byte - 2)
            return is_nonzero(expression, variables)
        match node.type:
            case "variable_assignment":
                assign(parse_assignment(node, variables), variables)
                return None if _COMMAND_SUBSTITUTION.search(source_text(node)) else True
            case "declaration_command":
                arguments = declaration_arguments(node, variables)
                declare(node.children[0].type, arguments, variables, self.process.call_depth)
                return None
            case "command" | "unset_command":
                redirections = self._redirections_by_node.pop(node.id, Redirections())
                return self._commands.follow(node, redirections)
            case "test_command":
                return evaluate_test(node, variables)
            case "negated_command":
                return negated(self._follow_all(node.children))
            case "list":
                return self._and_or(node)
            case "if_statement":
                else_clauses = [child for child in node.children if child.type in _ELSE_CLAUSES]
                return self._if([node, *else_clauses])
            case "case_statement":
                return self._case(node)
            case "for_statement" | "c_style_for_statement" | "while_statement":
                return self._loop(node)
            case "function_definition":
                name = source_text(node.named_children[0])
                variables.functions[name] = node.child_by_field_name("body")
                return True
            case "subshell":
                with self.process.subshell():
                    self._follow_all(node.children)
                return None
            case "pipeline":
                return self._pipeline(node)
            case "redirected_statement":
                return self._redirected(node)
            case node_type if node_type in _SEQUENCES:
                return self._follow_all(node.children)
        raise UnparsedLineError(self._marks.line)

    def _follow_perhaps(self, statements: Sequence[Node]) -> None:
        """Follows statements that may or may not run."""
        self.process.branch(None, lambda: self._follow_all(statements), lambda: None)

    def _follow_in_subshell(self, statement: Node) -> ShellAnswer:
        with self.process.subshell():
            self._follow(statement)
        return None

    def _pipeline(self, node: Node) -> ShellAnswer:
        for part in filter(_is_statement, node.children):
            # In `a && b > file | c`, the grammar puts `a` inside the pipeline, but bash does not.
            if (body := part.child_by_field_name("body")) and body.type == "list":
                self._follow_perhaps([part])
            else:
                self._follow_in_subshell(part)
        return None

    def _and_or(self, node: Node) -> ShellAnswer:
        first, *_, second = filter(_is_statement, node.children)
        is_or = any(child.type == "||" for child in node.children)
        answer = self._follow(first)
        runs_second = negated(answer) if is_or else answer
        # If the second statement is skipped, then `||` has succeeded and `&&` has failed.
        return self.process.branch(runs_second, lambda: self._follow(second), lambda: is_or)

    def _if(self, clauses: Sequence[Node]) -> ShellAnswer:
        """Follows an `if` or `elif` clause, and the later clauses if its condition fails."""
        if not clauses or clauses[0].type == "else_clause":
            return self._follow_all(clauses)
        parts = [child for child in clauses[0].children if child.type not in _ELSE_CLAUSES]
        then_index = next(index for index, part in enumerate(parts) if part.type == "then")
        condition = self._follow_all(parts[:then_index])
        return self.process.branch(
            condition, lambda: self._follow_all(parts[then_index:]), lambda: self._if(clauses[1:])
        )

    def _case(self, node: Node) -> ShellAnswer:
        word = WordExpander(node.named_children[0], self._variables).text()

        def follow_first_match(items: Sequence[Node]) -> ShellAnswer:
            if not items:
                return True
            patterns = items[0].children_by_field_name("value")
            is_match = any_of(
                matches_pattern(word, pattern, self._variables) for pattern in patterns
            )
            body = _case_item_body(items[0])
            return self.process.branch(
                is_match, lambda: self._follow_all(body), lambda: follow_first_match(items[1:])
            )

        items = [child for child in node.children if child.type == "case_item"]
        falls_through = any(
            child.type in (";&", ";;&") for item in items for child in item.children
        )
        if not falls_through:
            return follow_first_match(items)
        for item in items:
            self._follow_perhaps(_case_item_body(item))
        return None

    def _loop(self, node: Node) -> ShellAnswer:
        """Makes unknown every variable that a loop may set, unless the loop never runs its body.

        Unknown variables can open further paths through the body. So the body is followed again
        until it sets no variable that is not already unknown.
        """
        mark = self._marks.unknown("begins a loop")
        line = self._marks.line
        condition = []
        if node.type == "while_statement":
            condition = node.children_by_field_name("condition")
            # `until` ends when its condition succeeds, and `while` when its condition fails.
            answer_that_ends = node.children[0].type == "until"
            if self._follow_all(condition) == answer_that_ends:
                return None
        if node.type == "for_statement" and not self._has_loop_values(node):
            return None
        unknown_names = _loop_variables(node)
        while True:
            self._variables.forget(unknown_names, mark)
            before = self._variables.copy()
            n_written = len(self._variables.written)
            self._follow_all([*node.children_by_field_name("body"), *condition])
            # A name with a colon is an outer variable that a local hides.
            written = {name for name in self._variables.written[n_written:] if ":" not in name}
            before.default_mark = self._variables.default_mark
            before.functions = before.merged_functions(self._variables)
            self.process.resume(before)
            self._marks.line = line
            if written <= unknown_names:
                return None
            unknown_names |= written

    def _has_loop_values(self, for_loop: Node) -> bool:
        values = for_loop.children_by_field_name("value")
        if not values:
            return bool(self._variables.words(ARGUMENTS))
        return any(WordExpander(value, self._variables).words() for value in values)

    def _redirected(self, node: Node) -> ShellAnswer:
        redirections = redirections_of(node, self._variables)
        following = redirections.following
        if body := node.child_by_field_name("body"):
            self._redirections_by_node[last_command(body).id] = redirections
            if following and following[0].type == "pipeline":
                # In `cat <<END | sbatch`, the last command receives the here-document.
                piped = Redirections(stdin=redirections.stdin)
                self._redirections_by_node[last_command(following[0]).id] = piped
                self._follow_in_subshell(body)
            else:
                self._follow(body)
        for statement in following:
            self._follow_perhaps([statement])
        return None


def _thin_unset_marks(text: str) -> str:
    """Removes the marks of unset variables, except right after a flag, where errors need them.

    Anywhere else, a mark could hide a keyword from the grammar.
    """
    return _UNSET_MARK_WITH_ANY_FLAG.sub(r"\g<flag>\g<mark>", text)


def _case_item_body(case_item: Node) -> list[Node]:
    patterns = case_item.children_by_field_name("value")
    return [child for child in case_item.children if child not in patterns]


def _loop_variables(loop: Node) -> set[str]:
    """Returns the names that the header of a `for` loop sets."""
    if loop.type == "for_statement":
        return {source_text(loop.named_children[0])}
    header = source_text(loop).partition("))")[0] if loop.type == "c_style_for_statement" else ""
    return {
        before_sign or after_sign for before_sign, after_sign in _SET_BY_ARITHMETIC.findall(header)
    }


def _is_statement(node: Node) -> bool:
    return node.is_named and node.type != "comment"
