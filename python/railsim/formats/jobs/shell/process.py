"""The state of a shell process, which is forked for subshells and for undecided tests."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from railsim.formats.jobs.shell.conditions import ShellAnswer
from railsim.formats.jobs.shell.variables import ShellVariables


@dataclass
class ShellProcess:
    variables: ShellVariables
    exit_line: int = 0
    """The line of an `exit` or `return` if every path so far has reached one, and otherwise 0."""
    returns: list[list[ShellVariables]] = field(default_factory=list)
    """For each running function, the variables at each `return` that it may have reached."""

    @property
    def call_depth(self) -> int:
        """How many function calls are running."""
        return len(self.returns)

    def branch(
        self,
        condition: ShellAnswer,
        if_true: Callable[[], ShellAnswer],
        if_false: Callable[[], ShellAnswer],
    ) -> ShellAnswer:
        """Follows the path that a condition chooses, or both paths if the condition is unknown.

        After both paths, the variables in which they differ are unknown. A path that exits does
        not count, since nothing runs after it.
        """
        if condition is not None or self.exit_line:
            return if_true() if condition else if_false()
        marks = self.variables.marks
        line = marks.line
        variables_before = self.variables.copy()

        true_answer = if_true()
        true_variables = self.variables
        true_path_exits = bool(self.exit_line)

        self.resume(variables_before)
        false_answer = if_false()
        if true_path_exits:
            return false_answer
        if self.exit_line:
            self.resume(true_variables)
            return true_answer
        marks.line = line
        cause = "has a test that only running the script can decide"
        self.variables = true_variables.merged_with(self.variables, cause)
        return true_answer if true_answer == false_answer else None

    def resume(self, variables: ShellVariables) -> None:
        """Continues on a path that has these variables, and that has not exited."""
        self.variables = variables
        self.exit_line = 0

    @contextmanager
    def subshell(self) -> Iterator[None]:
        """Discards whatever is set inside the block. An `exit` there leaves only the subshell."""
        saved = (self.variables, self.returns, self.exit_line)
        self.variables = self.variables.copy()
        self.variables.written = []
        self.returns = [[] for _ in self.returns]
        yield
        self.variables, self.returns, self.exit_line = saved
