"""The shell's own commands that set variables, and what other commands can do to them."""

import re

from railsim._base.errors import InputError
from railsim.formats.jobs.shell.arithmetic import is_true
from railsim.formats.jobs.shell.unknowns import MARK, PLAIN, UNKNOWN, as_in_bash, excerpt
from railsim.formats.jobs.shell.variables import ARGUMENTS, NAME, Variable, Variables

SETS_UP_PROGRAMS = re.compile(
    r"(?:^|/)(?:activate|conda\.sh|\.bashrc|\.?(?:bash_)?profile)$|^/etc/profile\.d/|conda'? .*hook"
)
"""Files and hooks that are taken to set none of a job's variables."""
_READERS = ("read", "mapfile", "readarray", "getopts")
_ASSIGNS_LATER = re.compile(r"trap .*=(?!.* (?:EXIT|0)$)")
_CHANGES_THE_RULES = re.compile(r"shopt -s .*(?:expand_aliases|lastpipe|nocasematch)")
# Once another file is sourced, any other command may be a function of that file.
_PROGRAMS = re.compile(
    r"[:[]|.*[/.].*|python\d*|pip\d?|(?:ba)?sh|echo|printf|true|false|test|cd|pushd|popd|pwd|set"
    r"|ulimit|umask|trap|shopt|wait|kill|pkill|exec|which|env|printenv|clear|sleep|date|hostname"
    r"|mkdir|rm|cp|mv|ln|ls|cat|tee|touch|chmod|sed|awk|grep|find|xargs|sort|head|tail|perl|make|git"
    r"|tar|rsync|wget|curl|ssh|pdsh|conda|module|ml|wandb|nvidia-smi|rocm-smi|ds_report|numactl|nsys"
    r"|nohup|s(?:run|batch|alloc|cancel|control|queue)|mpi(?:run|exec)|torchrun|deepspeed|accelerate"
    r"|docker|singularity|apptainer|uv"
)


def follow(words: list[str], variables: Variables) -> bool | None:
    """Does to the variables what a command that is no function may do. Gives if it succeeds."""
    marks, (name, *rest) = variables.marks, map(as_in_bash, words)
    line = " ".join([name, *rest])
    runs = f"runs {excerpt(line)}"
    if name == "let":
        answers = [is_true(word, variables) for word in words[1:]]
        return answers[-1] if answers else None
    if name == "shift":
        return _shift(rest, variables)
    if name == "set":
        _set(words[1:], variables)
    elif name == "unset":
        _unset(rest, variables)
    elif name in _READERS:
        _forget([*rest, "REPLY", "MAPFILE"], marks.unknown(runs), variables)
    elif line.startswith("printf -v"):
        _forget(line[len("printf -v") :].split()[:1], marks.unknown(runs), variables)
    elif _ASSIGNS_LATER.match(line):
        variables.untracked |= dict.fromkeys(NAME.findall(line), marks.unknown(runs))
    elif name in ("source", "."):
        if not SETS_UP_PROGRAMS.search("".join(rest[:1])):
            cause = f"reads {excerpt(' '.join(rest))}, which is not opened"
            variables.forget_all(marks.unknown(cause))
    elif _CHANGES_THE_RULES.match(line):
        raise InputError(
            f"line {marks.line} {runs}, which changes the shell's rules. Give the run's log."
        )
    elif variables.unlisted and not (_PROGRAMS.fullmatch(name) or MARK.search(name)):
        variables.forget_all(marks.unknown(f"{runs}, which may be a function of another file"))
    return True if name in (":", "true", "echo") else False if name == "false" else None


def _forget(names: list[str], mark: str, variables: Variables) -> None:
    if any(UNKNOWN.match(name) for name in names):
        variables.forget_all(mark)
    variables.forget(NAME.findall(" ".join(names)), mark)


def _unset(names: list[str], variables: Variables) -> None:
    variables.functions |= {name: None for name in names if name in variables.functions}
    for name in names if "-f" not in names else []:
        if name.isidentifier() and not variables.is_hidden(name):
            variables.store(name, Variable())
        elif not name.startswith("-"):
            _forget([name], variables.marks.unknown(f"unsets {excerpt(name)}"), variables)


def _shift(counts: list[str], variables: Variables) -> bool | None:
    words, count = variables.words(ARGUMENTS), "".join(counts) or "1"
    if UNKNOWN.search("".join(words)) or not re.fullmatch(r"\d{1,9}", count):
        mark = variables.marks.unknown("shifts arguments that are unknown", words or PLAIN)
        variables.assign_array(ARGUMENTS, [mark])
        return None
    if is_possible := int(count) <= len(words):
        variables.assign_array(ARGUMENTS, words[int(count) :])
    return is_possible


def _set(words: list[str], variables: Variables) -> None:
    """Its options come first, and any words after them become the arguments."""
    while words and words[0][:1] in ("-", "+") and words[0] != "--":
        option, *words = words
        named, words = (words[0], words[1:]) if option.endswith("o") and words else ("", words)
        if "a" in option or named == "allexport":
            variables.exports_all = option.startswith("-")
    if words:
        variables.assign_array(ARGUMENTS, words[words[0] == "--" :])
