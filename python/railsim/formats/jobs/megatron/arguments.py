"""Holds Megatron's arguments under the names that its log prints, and checks each when read."""

import re
from dataclasses import dataclass, field

from railsim._base.checks import shown, whole_number
from railsim._base.errors import InputError
from railsim.formats.jobs.expressions import evaluate_pattern

_MAX_COUNT = 2**31
_OFF_VALUES = ("None", "False", "[]")


@dataclass
class MegatronArguments:
    """The arguments of one run, from its log or from its command.

    An argument is set if it is present with any value except `None`, `False` or `[]`. A method
    that takes several names reads the first of them that is set, so that older spellings can
    follow the newest. Every method except `is_set` records the names in `looked_up`, and raises
    an error if it comes to an argument whose value is unknown.
    """

    values: dict[str, str]
    """The text of each argument. It is empty for a flag that takes no value."""
    is_log: bool
    """Whether they come from a log, which lists every argument. A command omits the defaults."""
    notes: list[str] = field(default_factory=list)
    """What had to be assumed or approximated while reading them."""
    looked_up: set[str] = field(default_factory=set)
    """The names that were looked up. Any other argument has no effect on the model or the plan."""
    unknown_errors: dict[str, str] = field(default_factory=dict)
    """For each argument whose value the text does not settle, the error to raise if it is read."""
    unset_errors: dict[str, str] = field(default_factory=dict)
    """For each flag whose value uses an unset variable, the error to raise if it has no value."""
    program: str = ""
    """The name of the Python file that the command runs."""
    environment: list[str] = field(default_factory=list)
    """The environment variables of the command, each as `NAME=value`."""

    def text(self, *names: str) -> str | None:
        """Returns an argument's text, or None if it is not set."""
        if (name := self._first_set(names)) is None:
            return None
        if self.values[name] == "" and name in self.unset_errors:
            raise InputError(self.unset_errors[name])
        return self.values[name]

    def has(self, *names: str) -> bool:
        """Whether any of these arguments is set."""
        return self._first_set(names) is not None

    def is_set(self, name: str) -> bool:
        """Whether an argument is set. Unlike `has`, this records nothing and raises no error."""
        return self.values.get(name, "None") not in _OFF_VALUES

    def switch(self, name: str, default: bool) -> bool:
        """Whether an argument is set, or `default` if the argument is not present at all."""
        return self.has(name) or (default and name not in self.values)

    def choice(self, *names: str) -> str:
        """Returns an argument's first word in lower case, or an empty string if it is not set.

        It removes the `torch.` or `AttnBackend.` that a log prints before the word.
        """
        return _first_word(self.text(*names) or "").lower().rpartition(".")[2]

    def count(self, *names: str, default: int | None = None) -> int:
        """Reads a whole number.

        Without a `default`, the argument is required and must be positive. With one, it may be 0.
        """
        name = self._first_set(names)
        text = self.text(*names)
        if name is None or text is None:
            if default is None:
                raise InputError(f"{as_flag(names[0])} is missing. Give the whole command or log.")
            return default
        word = _first_word(text)
        if not re.fullmatch(r"-?\d{1,30}", word):
            raise InputError(
                f"{shown(as_flag(name), word)} is not a whole number. Write it in plain digits."
            )
        value = int(word)
        # In the shell's arithmetic, a variable that is not set counts as 0.
        if value == 0 and default is None and name in self.unset_errors:
            raise InputError(self.unset_errors[name])
        least = 1 if default is None else 0
        return whole_number(as_flag(name), value, least=least, most=_MAX_COUNT)

    def degree(self, *names: str) -> int:
        """Reads a positive count whose default is 1, such as a degree of parallelism."""
        return self.count(*names) if self.has(*names) else 1

    def layer_pattern(self, name: str, layers: int) -> int | list[bool] | None:
        """Reads a period, or a list with a switch for each layer. It is None if it is not set."""
        if (text := self.text(name)) is None:
            return None
        value = evaluate_pattern(text)
        if isinstance(value, list) and len(value) == layers:
            return [bool(entry) for entry in value]
        if isinstance(value, int) and value > 0:
            return value
        raise InputError(
            f"{shown(as_flag(name), text)} is neither a period nor a list for the {layers} layers. "
            f"Write it as 2, or as [0]*1+[1]*{layers - 1}."
        )

    def _first_set(self, names: tuple[str, ...]) -> str | None:
        self.looked_up.update(names)
        for name in names:
            if name in self.unknown_errors:
                raise InputError(self.unknown_errors[name])
            if self.is_set(name):
                return name
        return None


def as_flag(name: str) -> str:
    """Spells an argument's name as it is typed, so that `num_layers` becomes `--num-layers`."""
    return f"--{name.replace('_', '-')}"


def _first_word(text: str) -> str:
    return next(iter(text.split()), "")
