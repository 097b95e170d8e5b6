"""Megatron's arguments, by the names that its log prints, and checked as they are read."""

import re
from dataclasses import dataclass, field

from railsim._base.checks import shown, whole_number
from railsim._base.errors import InputError
from railsim.formats.jobs.expressions import evaluated

_MAX_COUNT = 2**31
_OFF = ("None", "False", "[]")


@dataclass
class Arguments:
    """`values` are texts, and a flag that takes no value has an empty one."""

    values: dict[str, str]
    is_log: bool
    """A log lists every argument, and a command only those that were chosen."""
    notes: list[str] = field(default_factory=list)
    """What a reader had to assume or approximate."""
    asked: set[str] = field(default_factory=set)
    """The names that a reader has looked up."""
    unknown: dict[str, str] = field(default_factory=dict)
    """For each argument whose value the text does not settle, the error if a reader needs it."""
    unset: dict[str, str] = field(default_factory=dict)
    """The same, for a flag after which stands a variable that is not set."""
    program: str = ""
    """The name of the Python file that a command runs."""
    settings: list[str] = field(default_factory=list)
    """The environment of a command, each variable as `NAME=value`."""

    def text(self, *names: str) -> str | None:
        """Of the first of `names` that is set."""
        if (name := self._first_set(names)) is None:
            return None
        if self.values[name] == "" and name in self.unset:
            raise InputError(self.unset[name])
        return self.values[name]

    def has(self, *names: str) -> bool:
        return self._first_set(names) is not None

    def is_set(self, name: str) -> bool:
        """Unlike `has`, this does not make the argument one that is needed."""
        return self.values.get(name, "None") not in _OFF

    def switch(self, name: str, default: bool) -> bool:
        return self.has(name) or (default and name not in self.values)

    def word(self, *names: str) -> str:
        """A choice, without the `torch.` or `AttnBackend.` that a log prints before it."""
        return next(iter((self.text(*names) or "").lower().split()), "").rpartition(".")[2]

    def count(self, *names: str, default: int | None = None) -> int:
        """One with a default may be zero."""
        name, text = self._first_set(names), self.text(*names)
        if name is None or text is None:
            if default is None:
                raise InputError(f"{flag_of(names[0])} is missing. Give the whole command or log.")
            return default
        word = next(iter(text.split()), "")
        value = int(word) if re.fullmatch(r"-?\d{1,30}", word) else word
        if isinstance(value, str):
            raise InputError(f"{shown(flag_of(name), word)} is not a whole number. Write one.")
        # In the shell's arithmetic, a variable that is not set is 0.
        if value == 0 and default is None and name in self.unset:
            raise InputError(self.unset[name])
        return whole_number(flag_of(name), value, least=int(default is None), most=_MAX_COUNT)

    def degree(self, *names: str) -> int:
        """A count that is 1 unless it is given."""
        return self.count(*names) if self.has(*names) else 1

    def pattern(self, name: str, layers: int) -> int | list[bool] | None:
        """A period, or a switch for each layer."""
        if (text := self.text(name)) is None:
            return None
        value = evaluated(text)
        if isinstance(value, list) and len(value) == layers:
            return [*map(bool, value)]
        if isinstance(value, int) and value > 0:
            return value
        raise InputError(
            f"{shown(flag_of(name), text)} is neither a period nor a list for the {layers} layers. "
            f"Write it as 2, or as [0]*1+[1]*{layers - 1}."
        )

    def _first_set(self, names: tuple[str, ...]) -> str | None:
        self.asked.update(names)
        for name in names:
            if name in self.unknown:
                raise InputError(self.unknown[name])
            if self.is_set(name):
                return name
        return None


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"
