"""Finds the commands with which a script starts a job, through `sh -c`, `srun` and `sbatch`."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from railsim.formats.jobs.launch import slurm
from railsim.formats.jobs.shell.statements import Command, NotUnderstoodError, Shell
from railsim.formats.jobs.shell.syntax import as_a_script
from railsim.formats.jobs.shell.unknowns import (
    MARK,
    PLAIN,
    UNKNOWN,
    Marks,
    as_in_bash,
    program_name,
)
from railsim.formats.jobs.shell.variables import Variable, Variables

_SHELLS = ("sh", "bash", "zsh")
_RUNS_ITS_INPUT = (*_SHELLS, "sbatch", "ssh")
_CHANGES_FILES = ("sed", "perl", "tee", "cp", "mv")
_RUNS_NOTHING = ("cat", "echo", "printf", ":", "true", "grep", "sed", "pkill", "pgrep")
_CHANGES_THE_ENVIRONMENT = re.compile(
    r"docker|podman|ssh|pdsh|sudo|-[iu]|--(?:env\b|export(?!=ALL$)).*"
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


class Launch(NamedTuple):
    words: list[str]
    """With those of the commands that led to it first, such as `srun bash -c`."""
    line: int
    variables: Variables

    def settings(self) -> list[str]:
        """The known variables of its environment, each as `NAME=value`."""
        exported = (name for name, one in self.variables.values.items() if one.is_exported)
        typed = filter(_ASSIGNMENT.fullmatch, self.words)
        given = [
            *(f"{name}={''.join(self.variables.values[name].words)}" for name in exported),
            *typed,
        ]
        return [as_in_bash(one) for one in given if not UNKNOWN.search(one)]


class Script:
    """What a script would run, given its arguments and its environment. Nothing is run.

    Args:
        text: The script, or a pasted command.
        args: Its arguments.
        env: Its environment. These values also stand in for variables that become unknown.
        is_wanted: Whether the text of a command makes it a launch.
    """

    def __init__(
        self,
        text: str,
        args: Sequence[str],
        env: Mapping[str, str],
        is_wanted: Callable[[str], object],
    ) -> None:
        self.marks, self._is_wanted = Marks(), is_wanted
        self.launches: list[Launch] = []
        self.files: dict[str, str] = {}
        """The here-documents that it writes, by the name of the file."""
        self.stray_flags: list[tuple[int, list[str]]] = []
        """The lines that begin with a flag, and their words. Bash takes each for a command."""
        self.faulty_line = 0
        """The first line that is not understood, at which reading stopped, or else 0."""
        args = [MARK.sub("?", word) for word in args]
        env = {name: MARK.sub("?", value) for name, value in env.items()}
        exported = {name: Variable((value,), is_exported=True) for name, value in env.items()}
        variables = Variables(self.marks, env, exported).of_a_new_shell(args)
        text = as_a_script(text)
        self._is_only_flags = text.lstrip().startswith("--") and "\n" not in text.strip()
        if options := slurm.directives(text):
            self._enter_a_job(variables, options, env)
        self.shell = Shell(variables, lambda command: self._see(command, []))
        try:
            self.shell.run(text, counts_lines=True)
        except NotUnderstoodError as error:
            self.faulty_line = error.args[0]

    def _see(self, command: Command, before: list[str]) -> None:
        words = command.words
        names = [*map(program_name, words)]
        self._note_files(command, names[0])
        if words[0].startswith("--") and not self._is_only_flags:
            self.stray_flags.append((self.marks.line, words))
        elif names[0] in _RUNS_NOTHING:
            pass
        elif inner := self._inner_script(command, names):
            text, launcher, arguments = inner
            variables = self._passed_on(command.variables, launcher, arguments, text)
            Shell(variables, lambda one: self._see(one, before + launcher)).run(text)
        elif self._is_wanted(self.marks.spelled_out(" ".join(words))):
            self.launches.append(Launch(before + words, self.marks.line, command.variables.copy()))

    def _note_files(self, command: Command, name: str) -> None:
        """A file is known from the here-document that `cat` writes, until anything changes it."""
        given = command.redirections
        for changed in [given.output, *command.words * (name in _CHANGES_FILES)]:
            self.files.pop(as_in_bash(changed or ""), None)
        if name == "cat" and given.output and given.stdin is not None and not given.appends:
            self.files[given.output] = given.stdin

    def _inner_script(
        self, command: Command, names: list[str]
    ) -> tuple[str, list[str], list[str]] | None:
        """The text that a command hands to a new shell, the words before it, and its arguments."""
        words = command.words
        for at, word in enumerate(words[1:], start=1):
            is_run = {*names[:at]} & {*_RUNS_ITS_INPUT} if at < 200 else None
            if is_run and re.fullmatch(r"-[a-z]*c|--wrap", words[at - 1]) and not word.isdigit():
                if words[at - 1] == "--wrap" or {*names[:at]} & {*_SHELLS}:
                    return word, words[:at], words[at + 2 :]
            elif is_run and word.startswith("--wrap="):
                return word.removeprefix("--wrap="), words[:at] + words[at + 1 :], []
            elif as_in_bash(word) in self.files and is_run:
                return self.files[as_in_bash(word)], words[:at], words[at + 1 :]
            elif word.endswith(".py"):
                return None
        if command.redirections.stdin is not None and {*names} & {*_RUNS_ITS_INPUT}:
            return command.redirections.stdin, words, []
        return None

    def _passed_on(
        self, outer: Variables, launcher: list[str], arguments: list[str], text: str
    ) -> Variables:
        variables = outer.of_a_new_shell(arguments)
        if any(map(_CHANGES_THE_ENVIRONMENT.fullmatch, launcher)):
            variables.forget_all(self.marks.unknown("starts a shell with another environment"))
        for assignment in filter(None, map(_ASSIGNMENT.fullmatch, launcher)):
            variables.store(assignment[1], Variable((assignment[2],), is_exported=True))
        if {*launcher} & {*slurm.COMMANDS}:
            is_a_new_job = "sbatch" in launcher
            options = [
                *(slurm.directives(text) if is_a_new_job else ()),
                *slurm.own_options(launcher),
            ]
            self._enter_a_job(variables, options, variables.supplied if is_a_new_job else {})
        return variables

    def _enter_a_job(
        self, variables: Variables, options: list[str], supplied: Mapping[str, str]
    ) -> None:
        """Sets what Slurm would. A user's values come first, as sbatch's own options do."""
        found = slurm.narrowed(slurm_variables(variables), slurm.asked_for(options))
        found = slurm.narrowed(found, supplied)
        found["SLURM_JOB_ID"] = self.marks.unknown("reads the number of the job", PLAIN)
        for name, value in found.items():
            variables.store(name, Variable((value,), is_exported=True))


def slurm_variables(variables: Variables) -> dict[str, str]:
    """Those of `slurm.NAMES` that are set and known."""
    texts = {name: as_in_bash(variables.text(name) or "") for name in slurm.NAMES}
    return {name: text for name, text in texts.items() if text and not UNKNOWN.search(text)}
