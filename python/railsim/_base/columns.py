"""The types of numpy column that pass between Python and Rust, and lists of lists as columns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]


def ints(values: ArrayLike) -> Ints:
    return np.asarray(values, dtype=np.int64)


def floats(values: ArrayLike) -> Floats:
    return np.asarray(values, dtype=np.float64)


def bools(values: ArrayLike) -> Bools:
    return np.asarray(values, dtype=np.bool_)


def sum_by_bin(bins: Ints, weights: Floats, count: int) -> Floats:
    """Adds up the weights that fall in each of `count` bins. `bins[i]` is the bin of weight i."""
    return floats(np.bincount(bins, weights, minlength=count))


def distinct_edges(edges: Floats, rounding: float) -> Floats:
    """Sorts the edges of intervals, and drops each that is within `rounding` of the one before."""
    every = np.unique(edges)
    return every[np.diff(every, prepend=-np.inf) > rounding]


def distinct_rows(matrix: Ints) -> tuple[Ints, Ints]:
    """Groups the equal rows of a matrix.

    Returns:
        For each group, the number of its first row; and for each row, the number of its group.
    """
    rows = np.ascontiguousarray(matrix)
    # As bytes, rows sort many times faster than under numpy's own `axis=0`.
    as_bytes = rows.view(np.dtype((np.void, rows.itemsize * rows.shape[1]))).ravel()
    _, first_row, group = np.unique(as_bytes, return_index=True, return_inverse=True)
    return first_row, group


def _offsets(lengths: Ints) -> Ints:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=offsets[1:])
    return offsets


@dataclass(frozen=True, eq=False)
class Ragged:
    """Rows of whole numbers that differ in length, stored as compressed sparse rows (CSR).

    Row i is `values[offsets[i]:offsets[i + 1]]`.

    Example:
        >>> groups = Ragged.from_rows([[4, 5, 6], [8, 9]])
        >>> groups.offsets, groups.row_of_value, groups.place_in_row, groups.next_in_row
        (array([0, 3, 5]), array([0, 0, 0, 1, 1]), array([0, 1, 2, 0, 1]), array([1, 2, 0, 4, 3]))
    """

    values: Ints
    offsets: Ints

    @staticmethod
    def from_rows(rows: Iterable[Sequence[int] | Ints]) -> "Ragged":
        arrays = [ints(row) for row in rows]
        return Ragged.from_lengths(
            np.concatenate([ints([]), *arrays]), [len(row) for row in arrays]
        )

    @staticmethod
    def from_lengths(values: ArrayLike, lengths: ArrayLike) -> "Ragged":
        return Ragged(ints(values), _offsets(ints(lengths)))

    @staticmethod
    def empty(rows: int) -> "Ragged":
        return Ragged(ints([]), np.zeros(rows + 1, np.int64))

    @staticmethod
    def from_matrix(matrix: Ints) -> "Ragged":
        return Ragged(ints(matrix).ravel(), np.arange(len(matrix) + 1) * matrix.shape[1])

    @staticmethod
    def grouped(rows: Ints, values: Ints, count: int) -> "Ragged":
        """Makes `count` rows, and puts `values[i]` in row `rows[i]`. Values keep their order."""
        order = np.argsort(rows, kind="stable")
        return Ragged.from_lengths(values[order], np.bincount(rows, minlength=count))

    @staticmethod
    def stacked(parts: Sequence["Ragged"]) -> "Ragged":
        """Joins tables whose values are row numbers, such as the dependencies of tasks.

        Each table's values are shifted, so that they still point at that table's rows.
        """
        first_rows = np.cumsum([0, *map(len, parts)])
        values = [part.values + first for part, first in zip(parts, first_rows, strict=False)]
        return Ragged.from_lengths(np.hstack(values), np.hstack([part.lengths for part in parts]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> Ints:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    @property
    def lengths(self) -> Ints:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def row_of_value(self) -> Ints:
        """The row of each value."""
        return np.arange(len(self)).repeat(self.lengths)

    @property
    def place_in_row(self) -> Ints:
        """The place of each value in its row."""
        return np.arange(len(self.values)) - self.offsets[:-1].repeat(self.lengths)

    @property
    def next_in_row(self) -> Ints:
        """For each value, the index of the next in its row. A row's last leads to its first."""
        rows = self.row_of_value
        return self.offsets[rows] + (self.place_in_row + 1) % self.lengths[rows]

    def positions_of(self, rows: Ints) -> "Ragged":
        """For each of `rows`, the indices that its values have in `values`."""
        lengths = self.lengths[rows]
        offsets = _offsets(lengths)
        shift = (self.offsets[rows] - offsets[:-1]).repeat(lengths)
        return Ragged(np.arange(offsets[-1]) + shift, offsets)

    def take(self, rows: Ints) -> "Ragged":
        """The given rows, in the given order."""
        positions = self.positions_of(rows)
        return Ragged(self.values[positions.values], positions.offsets)
