"""The notes of a result, and the order in which a reader should meet them.

A note is a sentence or two on what a result rests on. Its class says how much it matters:

1. A `ProblemNote` says that the answer cannot be had as asked, or would not hold in practice.
2. A plain string says what railsim assumed, chose or left out in place of the user.
3. An `EvidenceNote` says how well measurements back the model here.
4. A `MethodNote` says how the answer was computed, such as a shortcut and its error.

All of them are strings, so users never need to know the classes.
"""

from collections.abc import Iterable
from itertools import chain


class ProblemNote(str):
    """A reason not to take the answer as it stands, such as a plan that does not fit in memory."""


class EvidenceNote(str):
    """How far measurements back the result, such as a GPU that borrows another's constants."""


class MethodNote(str):
    """How the result was computed, such as a shortcut whose error is known."""


_MOST_IMPORTANT_FIRST = (ProblemNote, str, EvidenceNote, MethodNote)


def merge_notes(*groups: Iterable[str]) -> tuple[str, ...]:
    """Lists each note once, the most important first. Notes of one class keep their order.

    Example:
        >>> merge_notes([MethodNote("Within 3%."), "Assumed BF16."], [ProblemNote("Does not fit.")])
        ('Does not fit.', 'Assumed BF16.', 'Within 3%.')
    """
    ordered = sorted(chain(*groups), key=_importance)
    return tuple(dict.fromkeys(ordered))


def notes_in_one_cell(notes: Iterable[str]) -> str | None:
    """Joins notes into one text for a table's `notes` column, or gives None if there are none."""
    return " ".join(merge_notes(notes)) or None


def _importance(note: str) -> int:
    kind = type(note) if type(note) in _MOST_IMPORTANT_FIRST else str
    return _MOST_IMPORTANT_FIRST.index(kind)
