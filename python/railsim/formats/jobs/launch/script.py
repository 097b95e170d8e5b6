"""Finds the commands with which a script starts a job, through `sh -c`, `srun` and `sbatch`."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from railsim.formats.jobs.launch import slurm
from railsim.formats.jobs.shell.commands import ShellCommand
from railsim.formats.jobs.shell.statements import ShellInterpreter, UnparsedLineError
from railsim.formats.jobs.shell.syntax import repair_pasted_text
from railsim.formats.jobs.shell.unknowns import (
    ANY_MARK,
    UNKNOWN,
    VALUE_WITHOUT_FLAGS,
    MarkTable,
    drop_unset_marks,
    program_name,
)
from railsim.formats.jobs.shell.variables import ShellVariable, ShellVariables

_SHELLS = ("sh", "bash", "zsh")
_RUNS_ITS_INPUT = (*_SHELLS, "sbatch", "ssh")
_CHANGES_FILES = ("sed", "perl", "tee", "cp", "mv")
_RUNS_NOTHING = ("cat", "echo", "printf", ":", "true", "grep", "sed", "pkill", "pgrep")
_CHANGES_THE_ENVIRONMENT = re.compile(
    r"docker|podman|ssh|pdsh|sudo|-[iu]|--(?:env\b|export(?!=ALL$)).*"
)
_ASSIGNMENT = re.compile(r"(?P<name>[A-Za-z_]\w*)=(?P<value>.*)", re.DOTALL)
# The search for a shell's script stops here, since its cost grows with the square of the words.
_MAX_LAUNCHER_WORDS = 200


class LaunchCommand(NamedTuple):
    """A command that may start the job."""

    words: list[str]
    """The command's words, after those of any commands that led to it, such as `srun bash -c`."""
    line: int
    variables: ShellVariables

    def environment(self) -> list[str]:
        """Lists the known environment variables of the command, each as `NAME=value`."""
        settings = [
            f"{name}={''.join(variable.words)}"
            for name, variable in self.variables.values.items()
            if variable.is_exported
        ]
        settings += filter(_ASSIGNMENT.fullmatch, self.words)
        return [drop_unset_marks(setting) for setting in settings if not UNKNOWN.search(setting)]


class StrayFlags(NamedTuple):
    """A line that begins with a flag. Bash takes it for a command, as a backslash is missing."""

    line: int
    words: list[str]


class _ChildScript(NamedTuple):
    """A script that a command hands to a new shell."""

    text: str
    launcher: list[str]
    """The words that start the shell, such as `srun bash -c`."""
    arguments: list[str]


class LaunchScript:
    """The launches that a script would make, given its arguments and environment. Nothing is run.

    Args:
        text: The script, or a pasted command.
        args: The script's arguments.
        env: The script's environment. These values are also used for variables that become unknown.
        is_launch: Says from the text of a command whether it is a launch.
    """

    def __init__(
        self,
        text: str,
        args: Sequence[str],
        env: Mapping[str, str],
        is_launch: Callable[[str], bool],
    ) -> None:
        self.marks = MarkTable()
        self._is_launch = is_launch
        self.launches: list[LaunchCommand] = []
        self.files: dict[str, str] = {}
        """The here-documents that the script writes to files, by file name."""
        self.stray_flags: list[StrayFlags] = []
        self.unparsed_line = 0
        """The line at which reading stopped because it was not understood, or else 0."""
        args = [ANY_MARK.sub("?", word) for word in args]
        env = {name: ANY_MARK.sub("?", value) for name, value in env.items()}
        exported = {name: ShellVariable((value,), is_exported=True) for name, value in env.items()}
        variables = ShellVariables(self.marks, env, exported).for_child_shell(args)
        text = repair_pasted_text(text)
        self._is_only_flags = text.lstrip().startswith("--") and "\n" not in text.strip()
        if options := slurm.directives(text):
            self._set_slurm_variables(variables, options, env)
        shell = ShellInterpreter(variables, lambda command: self._on_command(command, []))
        self.process = shell.process
        """The state in which the script ends."""
        try:
            shell.follow_text(text, is_users_text=True)
        except UnparsedLineError as error:
            self.unparsed_line = error.line

    def _on_command(self, command: ShellCommand, outer_words: list[str]) -> None:
        """Handles a command. `outer_words` started its shell, as `srun bash -c` does."""
        words = command.words
        names = [*map(program_name, words)]
        self._track_files(command, names[0])
        if words[0].startswith("--") and not self._is_only_flags:
            self.stray_flags.append(StrayFlags(self.marks.line, words))
        elif names[0] in _RUNS_NOTHING:
            pass
        elif child := self._child_script(command, names):
            variables = self._child_variables(command.variables, child)
            launcher = outer_words + child.launcher
            shell = ShellInterpreter(
                variables, lambda inner_command: self._on_command(inner_command, launcher)
            )
            shell.follow_text(child.text)
        elif self._is_launch(self.marks.with_alternatives(" ".join(words))):
            self.launches.append(
                LaunchCommand(outer_words + words, self.marks.line, command.variables.copy())
            )

    def _track_files(self, command: ShellCommand, name: str) -> None:
        """Remembers a file that `cat` writes from a here-document, until anything changes it."""
        redirections = command.redirections
        changed_files = [redirections.output or ""]
        if name in _CHANGES_FILES:
            changed_files += command.words
        for file in changed_files:
            self.files.pop(drop_unset_marks(file), None)
        is_overwritten_by_cat = name == "cat" and not redirections.appends
        if is_overwritten_by_cat and redirections.output and redirections.stdin is not None:
            self.files[redirections.output] = redirections.stdin

    def _child_script(self, command: ShellCommand, names: list[str]) -> _ChildScript | None:
        """Finds a script that is passed with `-c` or `--wrap`, in a known file, or on stdin."""
        words = command.words
        for index, word in enumerate(words[1:], start=1):
            earlier_names = set(names[:index]) if index < _MAX_LAUNCHER_WORDS else set()
            follows_runner = not earlier_names.isdisjoint(_RUNS_ITS_INPUT)
            option = words[index - 1]
            if follows_runner and re.fullmatch(r"-[a-z]*c|--wrap", option) and not word.isdigit():
                if option == "--wrap" or not earlier_names.isdisjoint(_SHELLS):
                    # The word after the script becomes `$0`, and the arguments come after that.
                    return _ChildScript(word, words[:index], words[index + 2 :])
            elif follows_runner and word.startswith("--wrap="):
                launcher = words[:index] + words[index + 1 :]
                return _ChildScript(word.removeprefix("--wrap="), launcher, [])
            elif follows_runner and drop_unset_marks(word) in self.files:
                return _ChildScript(
                    self.files[drop_unset_marks(word)], words[:index], words[index + 1 :]
                )
            elif word.endswith(".py"):
                return None
        if command.redirections.stdin is not None and not set(names).isdisjoint(_RUNS_ITS_INPUT):
            return _ChildScript(command.redirections.stdin, words, [])
        return None

    def _child_variables(self, outer: ShellVariables, child: _ChildScript) -> ShellVariables:
        """Returns the variables with which a child script starts."""
        launcher = child.launcher
        variables = outer.for_child_shell(child.arguments)
        if any(map(_CHANGES_THE_ENVIRONMENT.fullmatch, launcher)):
            variables.forget_all(self.marks.unknown("starts a shell with another environment"))
        for assignment in filter(None, map(_ASSIGNMENT.fullmatch, launcher)):
            variables.store(
                assignment["name"], ShellVariable((assignment["value"],), is_exported=True)
            )
        options = slurm.command_options(launcher)
        if "sbatch" in launcher:
            self._set_slurm_variables(
                variables, slurm.directives(child.text) + options, variables.supplied
            )
        elif not set(launcher).isdisjoint(slurm.COMMANDS):
            self._set_slurm_variables(variables, options, {})
        return variables

    def _set_slurm_variables(
        self, variables: ShellVariables, options: list[str], supplied: Mapping[str, str]
    ) -> None:
        """Sets Slurm's variables. The user's values act like options on sbatch's command line."""
        values = slurm.with_overrides(
            slurm_variables(variables), slurm.requested_variables(options)
        )
        values = slurm.with_overrides(values, supplied)
        values["SLURM_JOB_ID"] = self.marks.unknown(
            "reads the number of the job", VALUE_WITHOUT_FLAGS
        )
        for name, value in values.items():
            variables.store(name, ShellVariable((value,), is_exported=True))


def slurm_variables(variables: ShellVariables) -> dict[str, str]:
    """Returns the variables of Slurm that are set and known."""
    texts = {name: drop_unset_marks(variables.text(name) or "") for name in slurm.VARIABLE_NAMES}
    return {name: text for name, text in texts.items() if text and not UNKNOWN.search(text)}
