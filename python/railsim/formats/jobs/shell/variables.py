"""The variables of one shell, and how they are merged after a test that cannot be decided."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tree_sitter import Node

from railsim.formats.jobs.shell.unknowns import UNKNOWN, VALUE_WITHOUT_FLAGS, MarkTable

ARGUMENTS = "@"
"""The name under which the arguments of the script, or of the running function, are kept."""
VARIABLE_NAME = re.compile(r"(?<![\w#])[A-Za-z_]\w*")
DEFAULT_IFS = " \t\n"
_SET_BY_THE_SYSTEM = re.compile(
    r"[0?$!_-]|(BASH|EPOCH|OPTARG|OPTIND)\w*|S?RANDOM|SECONDS|LINENO|FUNCNAME|PIPESTATUS|SHLVL"
    r"|(OLD)?PWD|HOME|PATH|USER|SHELL|HOSTNAME|(HOST|OS|MACH)TYPE|E?UID|PPID"
)
# `forget_all` keeps these: the arguments, the separators of words, and Slurm's variables.
_NEVER_FORGOTTEN = re.compile(r"(?:\d+:)?(?:@|IFS|SLURM_\w+)")
_WORD_EDGE = re.compile(r"(?<=\s)(?=\S)|(?<=\S)(?=\s)")


class ShellVariable(NamedTuple):
    words: tuple[str, ...] = ()
    """A plain variable has one word, an array any number, and an unset variable none."""
    is_array: bool = False
    is_exported: bool = False


@dataclass
class ShellVariables:
    """The variables and functions of a shell, on one path through a script."""

    marks: MarkTable
    supplied: Mapping[str, str]
    """The user's values, each of which is used wherever its variable is unknown."""
    values: dict[str, ShellVariable] = field(default_factory=dict)
    """The variables by name. The key `2:TP` saves the TP that a local at call depth 2 hides."""
    default_mark: str = ""
    """The value of every variable outside `values`, once something may have set any variable."""
    exports_all: bool = False
    functions: dict[str, Node | None] = field(default_factory=dict)
    """The body of each function, or None if it is unknown which definition holds."""
    # Copies share the fields below, since they hold on whichever path the script takes.
    written: list[str] = field(default_factory=list)
    """The name of the variable in each assignment so far, in order."""
    untracked: dict[str, str] = field(default_factory=dict)
    """The marks of variables that stay unknown, whatever is assigned to them."""
    read_only: set[str] = field(default_factory=set)
    supplied_since: dict[str, int] = field(default_factory=dict)
    """For each supplied value that was used, the line since which its variable is unknown."""

    def words(self, name: str) -> tuple[str, ...]:
        """Returns a variable's words, or the user's value if any of them is unknown."""
        words = self._stored_words(name)
        if not (unknown := UNKNOWN.search("".join(words))):
            return words
        if name in self.supplied:
            self.supplied_since.setdefault(name, self.marks[unknown.group()].line)
            return (self.supplied[name],)
        return tuple(
            self.marks.attribute_to(name if name.isidentifier() else "", word) for word in words
        )

    def text(self, name: str) -> str | None:
        """Returns what `$name` expands to, or None if the variable is not set."""
        return next(iter(self.words(name)), None)

    def variable(self, name: str) -> ShellVariable:
        """Returns a variable as it is stored, without the user's value in place of an unknown."""
        return self.values.get(name) or ShellVariable(self._stored_words(name))

    def assign(self, name: str, text: str) -> None:
        """Sets a variable. As in bash, only the first word of an array is replaced."""
        old = self.values.get(name, ShellVariable())
        rest = old.words[1:] if old.is_array else ()
        # An unknown first word may stand for several words, and then the others remain.
        if old.is_array and (unknown := UNKNOWN.search("".join(old.words[:1]))):
            rest = (unknown.group(), *rest)
        is_exported = old.is_exported or self.exports_all
        self.store(name, ShellVariable((text, *rest), old.is_array, is_exported))

    def assign_array(self, name: str, words: Iterable[str]) -> None:
        self.store(name, ShellVariable(tuple(words), is_array=True))

    def export(self, name: str) -> None:
        self.values[name] = self.variable(name)._replace(is_exported=True)
        self.written.append(name)

    def store(self, name: str, variable: ShellVariable) -> None:
        if name in self.read_only:
            self.untracked[name] = self.marks.unknown("changes a read-only variable")
        self.written.append(name)
        self.values[name] = variable

    def make_local(self, name: str, depth: int) -> None:
        """Makes a variable local to the call at this depth, in which it starts out unset."""
        if (key := f"{depth}:{name}") not in self.values:
            outer = self.values[key] = self.variable(name)
            self.values[name] = ShellVariable(is_exported=outer.is_exported)

    def is_local(self, name: str) -> bool:
        self.marks.spend(len(self.values))
        return any(key.endswith(f":{name}") for key in self.values)

    def end_locals(self, depth: int) -> None:
        """Restores the outer variables when the call at this depth ends."""
        self.marks.spend(len(self.values))
        for key in [key for key in self.values if key.startswith(f"{depth}:")]:
            self.values[key.partition(":")[2]] = self.values.pop(key)

    def forget(self, names: Iterable[str], mark: str) -> None:
        """Makes these variables unknown."""
        for name in names:
            self.written.append(name)
            is_array = self.values.get(name, ShellVariable()).is_array
            self.values[name] = ShellVariable((mark,), is_array, is_exported=True)

    def forget_all(self, mark: str) -> None:
        """Makes nearly all variables unknown, including any that the script has not yet named."""
        self.marks.spend(len(self.values))
        self.forget([name for name in self.values if not _NEVER_FORGOTTEN.fullmatch(name)], mark)
        self.default_mark = mark

    def copy(self) -> "ShellVariables":
        self.marks.spend(len(self.values) + len(self.functions))
        return replace(self, values=dict(self.values), functions=dict(self.functions))

    def for_child_shell(self, arguments: Sequence[str]) -> "ShellVariables":
        """Returns the variables of a new shell that this shell starts with these arguments."""
        self.marks.spend(len(self.values))
        exported = {
            name: variable
            for name, variable in self.values.items()
            if variable.is_exported and not variable.is_array and name.isidentifier()
        }
        fresh = {
            ARGUMENTS: ShellVariable(tuple(arguments), is_array=True),
            "IFS": ShellVariable((DEFAULT_IFS,)),
        }
        # A function may have been exported, so all functions are kept.
        child = replace(self.copy(), exports_all=False, written=[], read_only=set())
        return replace(child, values=exported | fresh)

    def merged_with(self, other: "ShellVariables", cause: str) -> "ShellVariables":
        """Joins two paths, making unknown whatever differs between their variables."""
        merged = replace(self.copy(), default_mark=self.default_mark or other.default_mark)
        for name in self.values | other.values:
            first = self.variable(name)
            second = other.variable(name)
            is_local_on_one_path = ":" in name and (name in self.values) != (name in other.values)
            if is_local_on_one_path or self.exports_all != other.exports_all:
                merged.forget([name], self.marks.unknown(cause))
            elif first != second:
                merged.values[name] = self._merge_values(first, second, cause)
        merged.exports_all |= other.exports_all
        merged.functions = self.merged_functions(other)
        return merged

    def merged_functions(self, other: "ShellVariables") -> dict[str, Node | None]:
        """Joins the functions of two paths. A function whose definitions differ gets None."""
        both = self.functions | other.functions
        return {
            name: body if self.functions.get(name) == other.functions.get(name) else None
            for name, body in both.items()
        }

    def _stored_words(self, name: str) -> tuple[str, ...]:
        if name in self.untracked:
            return (self.untracked[name],)
        if name in self.values:
            return self.values[name].words
        is_set_by_slurm = name.startswith("SLURM") and "SLURM_JOB_ID" in self.values
        if is_set_by_slurm or _SET_BY_THE_SYSTEM.fullmatch(name):
            return (
                self.marks.unknown(
                    "reads what is set only as the script runs", VALUE_WITHOUT_FLAGS
                ),
            )
        return (self.default_mark,) if self.default_mark else ()

    def _merge_values(
        self, first: ShellVariable, second: ShellVariable, cause: str
    ) -> ShellVariable:
        """Keeps the words with which both values begin and end, and makes the middle unknown.

        So `--a 1 --b` and `--a 2 --b` become `--a ? --b`, where the mark stands for 1 or 2.
        """
        is_array = first.is_array or second.is_array
        sides = [
            list(variable.words) if is_array else _WORD_EDGE.split("".join(variable.words))
            for variable in (first, second)
        ]
        self.marks.spend(sum(map(len, sides)))
        prefix = _common_prefix(*sides) if first.is_exported == second.is_exported else []
        tails = [side[len(prefix) :] for side in sides]
        suffix = _common_prefix(*(tail[::-1] for tail in tails))[::-1] if prefix else []
        separator = " " if is_array else ""
        middles = tuple(separator.join(tail[: len(tail) - len(suffix)]) for tail in tails)
        mark = self.marks.unknown(cause, middles)
        if is_array:
            return ShellVariable((*prefix, mark, *suffix), is_array=True)
        # If each middle is empty or starts with a blank, the prefix ends in a whole word.
        if prefix and not any(middle[:1].strip() for middle in middles):
            mark = f" {mark}"
        text = "".join([*prefix, mark, *suffix])
        return ShellVariable((text,), is_exported=first.is_exported or second.is_exported)


def _common_prefix(first: list[str], second: list[str]) -> list[str]:
    prefix = []
    for word, other in zip(first, second, strict=False):
        if word != other:
            break
        prefix.append(word)
    return prefix
