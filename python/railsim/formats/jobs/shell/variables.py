"""The variables of one shell, and what is left of them after a branch that cannot be decided."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import NamedTuple

from tree_sitter import Node

from railsim.formats.jobs.shell.unknowns import PLAIN, UNKNOWN, Marks

ARGUMENTS = "@"
"""The name under which the arguments of the script, or of the running function, are kept."""
NAME = re.compile(r"(?<![\w#])[A-Za-z_]\w*")
BLANKS = " \t\n"
_SET_BY_THE_SYSTEM = re.compile(
    r"[0?$!_-]|(BASH|EPOCH|OPTARG|OPTIND)\w*|S?RANDOM|SECONDS|LINENO|FUNCNAME|PIPESTATUS|SHLVL"
    r"|(OLD)?PWD|HOME|PATH|USER|SHELL|HOSTNAME|(HOST|OS|MACH)TYPE|E?UID|PPID"
)
_STAYS = re.compile(r"(?:\d+:)?(?:@|IFS|SLURM_\w+)")
_WORD_EDGE = re.compile(r"(?<=\s)(?=\S)|(?<=\S)(?=\s)")


class Variable(NamedTuple):
    words: tuple[str, ...] = ()
    """One for a plain variable, and none for one that is not set."""
    is_array: bool = False
    is_exported: bool = False


@dataclass
class Variables:
    marks: Marks
    supplied: Mapping[str, str]
    """The user's values, which stand in for a variable wherever it is unknown."""
    values: dict[str, Variable] = field(default_factory=dict)
    """A key such as `2:TP` holds the TP that a local of the second nested call hides."""
    unlisted: str = ""
    """The mark of all other variables, once something may have set any of them."""
    exports_all: bool = False
    functions: dict[str, Node | None] = field(default_factory=dict)
    """The body of each, or None where it is unknown which one it has."""
    # Copies share the rest, which holds whichever way a branch goes.
    written: list[str] = field(default_factory=list)
    """The name in each assignment so far."""
    untracked: dict[str, str] = field(default_factory=dict)
    """The marks of variables that stay unknown, whatever is assigned to them."""
    read_only: set[str] = field(default_factory=set)
    stood_in: dict[str, int] = field(default_factory=dict)
    """For each supplied value that was used, the line since which its variable is unknown."""

    def words(self, name: str) -> tuple[str, ...]:
        words = self._stored(name)
        if not (unknown := UNKNOWN.search("".join(words))):
            return words
        if name in self.supplied:
            self.stood_in.setdefault(name, self.marks[unknown[0]].line)
            return (self.supplied[name],)
        return tuple(
            self.marks.held_by(name if name.isidentifier() else "", word) for word in words
        )

    def text(self, name: str) -> str | None:
        """What `$name` gives, or None if it is not set."""
        return next(iter(self.words(name)), None)

    def variable(self, name: str) -> Variable:
        """As it is stored, with no supplied value in place of an unknown."""
        return self.values.get(name) or Variable(self._stored(name))

    def assign(self, name: str, text: str) -> None:
        """As in bash, this replaces only the first word of an array."""
        old = self.values.get(name, Variable())
        rest = old.words[1:] if old.is_array else ()
        # An unknown first word may stand for many.
        if old.is_array and (unknown := UNKNOWN.search("".join(old.words[:1]))):
            rest = (unknown[0], *rest)
        is_exported = old.is_exported or self.exports_all
        self.store(name, Variable((text, *rest), old.is_array, is_exported))

    def assign_array(self, name: str, words: Iterable[str]) -> None:
        self.store(name, Variable(tuple(words), is_array=True))

    def export(self, name: str) -> None:
        self.values[name] = self.variable(name)._replace(is_exported=True)
        self.written.append(name)

    def store(self, name: str, variable: Variable) -> None:
        if name in self.read_only:
            self.untracked[name] = self.marks.unknown("changes a read-only variable")
        self.written.append(name)
        self.values[name] = variable

    def hide(self, name: str, depth: int) -> None:
        """Makes a variable local to a call, where it begins unset."""
        if (key := f"{depth}:{name}") not in self.values:
            outer = self.values[key] = self.variable(name)
            self.values[name] = Variable(is_exported=outer.is_exported)

    def is_hidden(self, name: str) -> bool:
        self.marks.spend(len(self.values))
        return any(key.endswith(f":{name}") for key in self.values)

    def reveal(self, depth: int) -> None:
        """Ends the locals of a call."""
        self.marks.spend(len(self.values))
        for key in [key for key in self.values if key.startswith(f"{depth}:")]:
            self.values[key.partition(":")[2]] = self.values.pop(key)

    def forget(self, names: Iterable[str], mark: str) -> None:
        for name in names:
            self.written.append(name)
            is_array = self.values.get(name, Variable()).is_array
            self.values[name] = Variable((mark,), is_array, is_exported=True)

    def forget_all(self, mark: str) -> None:
        """The arguments, the rule for splitting words and Slurm's variables are taken to stay."""
        self.marks.spend(len(self.values))
        self.forget([name for name in self.values if not _STAYS.fullmatch(name)], mark)
        self.unlisted = mark

    def copy(self) -> "Variables":
        self.marks.spend(len(self.values) + len(self.functions))
        return replace(self, values=dict(self.values), functions=dict(self.functions))

    def of_a_new_shell(self, arguments: Sequence[str]) -> "Variables":
        """What a shell that this one starts would have."""
        self.marks.spend(len(self.values))
        exported = {
            name: variable
            for name, variable in self.values.items()
            if variable.is_exported and not variable.is_array and name.isidentifier()
        }
        own = {ARGUMENTS: Variable(tuple(arguments), is_array=True), "IFS": Variable((BLANKS,))}
        # A function may have been exported, so each stays.
        new = replace(self.copy(), exports_all=False, written=[], read_only=set())
        return replace(new, values=exported | own)

    def merged(self, other: "Variables", cause: str) -> "Variables":
        """The variables when it is unknown whether they are these or the other ones."""
        merged = replace(self.copy(), unlisted=self.unlisted or other.unlisted)
        for name in self.values | other.values:
            one, two = self.variable(name), other.variable(name)
            is_hidden_in_one = ":" in name and (name in self.values) != (name in other.values)
            if is_hidden_in_one or self.exports_all != other.exports_all:
                merged.forget([name], self.marks.unknown(cause))
            elif one != two:
                merged.values[name] = self._either(one, two, cause)
        merged.exports_all |= other.exports_all
        merged.functions = self.common_functions(other)
        return merged

    def common_functions(self, other: "Variables") -> dict[str, Node | None]:
        both = self.functions | other.functions
        return {
            name: body if self.functions.get(name) == other.functions.get(name) else None
            for name, body in both.items()
        }

    def _stored(self, name: str) -> tuple[str, ...]:
        if name in self.untracked:
            return (self.untracked[name],)
        if name in self.values:
            return self.values[name].words
        is_of_a_job = name.startswith("SLURM") and "SLURM_JOB_ID" in self.values
        if is_of_a_job or _SET_BY_THE_SYSTEM.fullmatch(name):
            return (self.marks.unknown("reads what is set only as the script runs", PLAIN),)
        return (self.unlisted,) if self.unlisted else ()

    def _either(self, one: Variable, two: Variable, cause: str) -> Variable:
        """Keeps the words with which both begin and end, and makes those between unknown."""
        is_array = one.is_array or two.is_array
        pieces = [
            [*side.words] if is_array else _WORD_EDGE.split("".join(side.words))
            for side in (one, two)
        ]
        self.marks.spend(sum(map(len, pieces)))
        start = _common_start(*pieces) if one.is_exported == two.is_exported else []
        end = _common_start(*(side[len(start) :][::-1] for side in pieces))[::-1] if start else []
        joint = " " if is_array else ""
        choices = tuple(joint.join(side[len(start) : len(side) - len(end)]) for side in pieces)
        unknown = self.marks.unknown(cause, choices)
        if is_array:
            return Variable((*start, unknown, *end), is_array=True)
        if start and not any(choice[:1].strip() for choice in choices):
            unknown = f" {unknown}"
        text = "".join([*start, unknown, *end])
        return Variable((text,), is_exported=one.is_exported or two.is_exported)


def _common_start(one: list[str], other: list[str]) -> list[str]:
    return [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]
