"""How railsim's public objects show themselves in a terminal, a notebook and `help()`."""

from collections.abc import Iterable
from html import escape
from typing import ClassVar

from railsim._base.text import printable


class _HidesInternalNames(type):
    """Keeps a class's internal names out of `help()`, which lists `dir()` of the class."""

    def __dir__(cls) -> list[str]:
        return _without_internal_names(cls, super().__dir__())


class Summarized(metaclass=_HidesInternalNames):
    """A public object. It shows a title with its answer, then its facts, then any `notes`."""

    _internal: ClassVar[tuple[str, ...]] = ()
    """The attributes that railsim's other packages use, but that are not for users.

    Tab completion and `help()` leave them out. An attribute that only the class's own module
    needs starts with an underscore instead.
    """

    def _title(self) -> str:
        """One line that states the answer."""
        raise NotImplementedError

    def _facts(self) -> dict[str, str]:
        """The figures to show under the title, by label."""
        raise NotImplementedError

    def _rows(self) -> list[tuple[str, str]]:
        notes = getattr(self, "notes", ())
        return [*self._facts().items(), *(("note", note) for note in notes)]

    def __dir__(self) -> list[str]:
        return _without_internal_names(type(self), super().__dir__())

    def __repr__(self) -> str:
        rows = self._rows()
        width = max((len(label) for label, _ in rows), default=0)
        lines = [self._title(), *(f"  {label:<{width}}  {text}" for label, text in rows)]
        return printable("\n".join(lines))

    def _repr_html_(self) -> str:
        left = 'style="text-align:left"'
        rows = "".join(
            f"<tr><td {left}>{escape(label)}</td><td {left}>{escape(text)}</td></tr>"
            for label, text in self._rows()
        )
        title = f'<tr><th colspan="2" {left}>{escape(self._title())}</th></tr>'
        return printable(f"<table>{title}{rows}</table>")


def _without_internal_names(cls: type, names: Iterable[str]) -> list[str]:
    internal = {name for base in cls.__mro__ for name in vars(base).get("_internal", ())}
    return [name for name in names if name not in internal]
