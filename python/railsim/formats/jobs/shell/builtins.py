"""Follows the builtins that set variables, and what any other command may do to variables."""

import re

from railsim._base.errors import InputError
from railsim.formats.jobs.shell.arithmetic import is_nonzero
from railsim.formats.jobs.shell.unknowns import (
    ANY_MARK,
    UNKNOWN,
    VALUE_WITHOUT_FLAGS,
    drop_unset_marks,
    excerpt,
)
from railsim.formats.jobs.shell.variables import (
    ARGUMENTS,
    VARIABLE_NAME,
    ShellVariable,
    ShellVariables,
)

ENVIRONMENT_SETUP = re.compile(
    r"(?:^|/)(?:activate|conda\.sh|\.bashrc|\.?(?:bash_)?profile)$|^/etc/profile\.d/|conda'? .*hook"
)
"""Matches the files and hooks that only set up programs. They are assumed not to affect the job."""
_KNOWN_ANSWERS = {":": True, "true": True, "echo": True, "false": False}
_INPUT_COMMANDS = ("read", "mapfile", "readarray", "getopts")
# A trap can assign at any moment, unless it runs only on exit.
_ASSIGNING_TRAP = re.compile(r"trap .*=(?!.* (?:EXIT|0)$)")
_SYNTAX_OPTION = re.compile(r"shopt -s .*(?:expand_aliases|lastpipe|nocasematch)")
# After a script has sourced another file, any command except these may be a function of that file.
_KNOWN_PROGRAMS = re.compile(
    r"[:[]|.*[/.].*|python\d*|pip\d?|(?:ba)?sh|echo|printf|true|false|test|cd|pushd|popd|pwd|set"
    r"|ulimit|umask|trap|shopt|wait|kill|pkill|exec|which|env|printenv|clear|sleep|date|hostname"
    r"|mkdir|rm|cp|mv|ln|ls|cat|tee|touch|chmod|sed|awk|grep|find|xargs|sort|head|tail|perl|make|git"
    r"|tar|rsync|wget|curl|ssh|pdsh|conda|module|ml|wandb|nvidia-smi|rocm-smi|ds_report|numactl|nsys"
    r"|nohup|s(?:run|batch|alloc|cancel|control|queue)|mpi(?:run|exec)|torchrun|deepspeed|accelerate"
    r"|docker|singularity|apptainer|uv"
)


def apply_command(words: list[str], variables: ShellVariables) -> bool | None:
    """Applies what a builtin or a program may do to variables, and returns whether it succeeds."""
    marks = variables.marks
    name, *arguments = map(drop_unset_marks, words)
    line = " ".join([name, *arguments])
    runs = f"runs {excerpt(line)}"
    if name == "let":
        answers = [is_nonzero(word, variables) for word in words[1:]]
        return answers[-1] if answers else None
    if name == "shift":
        return _shift(arguments, variables)
    if name == "set":
        _set(words[1:], variables)
    elif name == "unset":
        _unset(arguments, variables)
    elif name in _INPUT_COMMANDS:
        _forget([*arguments, "REPLY", "MAPFILE"], marks.unknown(runs), variables)
    elif line.startswith("printf -v"):
        _forget(line[len("printf -v") :].split()[:1], marks.unknown(runs), variables)
    elif _ASSIGNING_TRAP.match(line):
        variables.untracked |= dict.fromkeys(VARIABLE_NAME.findall(line), marks.unknown(runs))
    elif name in ("source", "."):
        if not ENVIRONMENT_SETUP.search("".join(arguments[:1])):
            cause = f"reads {excerpt(' '.join(arguments))}, which is not opened"
            variables.forget_all(marks.unknown(cause))
    elif _SYNTAX_OPTION.match(line):
        raise InputError(
            f"line {marks.line} {runs}, which changes the shell's rules. Give the run's log."
        )
    elif variables.default_mark and not (_KNOWN_PROGRAMS.fullmatch(name) or ANY_MARK.search(name)):
        variables.forget_all(marks.unknown(f"{runs}, which may be a function of another file"))
    return _KNOWN_ANSWERS.get(name)


def _forget(names: list[str], mark: str, variables: ShellVariables) -> None:
    if any(UNKNOWN.match(name) for name in names):
        variables.forget_all(mark)
    variables.forget(VARIABLE_NAME.findall(" ".join(names)), mark)


def _unset(names: list[str], variables: ShellVariables) -> None:
    variables.functions |= {name: None for name in names if name in variables.functions}
    if "-f" in names:
        return
    for name in names:
        if name.isidentifier() and not variables.is_local(name):
            variables.store(name, ShellVariable())
        elif not name.startswith("-"):
            _forget([name], variables.marks.unknown(f"unsets {excerpt(name)}"), variables)


def _shift(counts: list[str], variables: ShellVariables) -> bool | None:
    words = variables.words(ARGUMENTS)
    count = "".join(counts) or "1"
    if UNKNOWN.search("".join(words)) or not re.fullmatch(r"\d{1,9}", count):
        mark = variables.marks.unknown(
            "shifts arguments that are unknown", words or VALUE_WITHOUT_FLAGS
        )
        variables.assign_array(ARGUMENTS, [mark])
        return None
    if is_possible := int(count) <= len(words):
        variables.assign_array(ARGUMENTS, words[int(count) :])
    return is_possible


def _set(words: list[str], variables: ShellVariables) -> None:
    """Follows `set`. Its options come first, and any words after them become the arguments."""
    while words and words[0][:1] in ("-", "+") and words[0] != "--":
        option, *words = words
        long_option = ""
        if option.endswith("o") and words:
            long_option, *words = words
        if "a" in option or long_option == "allexport":
            variables.exports_all = option.startswith("-")
    if words:
        variables.assign_array(ARGUMENTS, words[1:] if words[0] == "--" else words)
