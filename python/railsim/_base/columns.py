"""The numpy columns that cross into Rust."""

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
    """The total weight in each of `count` bins."""
    return floats(np.bincount(bins, weights, minlength=count))


def distinct_edges(edges: Floats, rounding: float) -> Floats:
    """The edges of intervals, in order. Those apart by no more than `rounding` are one."""
    every = np.unique(edges)
    return every[np.diff(every, prepend=-np.inf) > rounding]


def distinct_rows(matrix: Ints) -> tuple[Ints, Ints]:
    """The first of each set of equal rows, and each row's place among those."""
    rows = np.ascontiguousarray(matrix)
    # As bytes, rows sort many times faster than under numpy's own `axis=0`.
    as_bytes = rows.view(np.dtype((np.void, rows.itemsize * rows.shape[1]))).ravel()
    _, first, place = np.unique(as_bytes, return_index=True, return_inverse=True)
    return first, place


def _offsets(lengths: Ints) -> Ints:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=offsets[1:])
    return offsets


@dataclass(frozen=True, eq=False)
class Ragged:
    """Lists of whole numbers. Row i is `values[offsets[i]:offsets[i + 1]]`."""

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
        """Sorts `values` into `count` rows, keeping their order within a row."""
        order = np.argsort(rows, kind="stable")
        return Ragged.from_lengths(values[order], np.bincount(rows, minlength=count))

    @staticmethod
    def stacked(parts: Sequence["Ragged"]) -> "Ragged":
        """Lists of row numbers, one table below another. Each still names rows of its own."""
        first = np.cumsum([0, *map(len, parts)])
        values = [part.values + at for part, at in zip(parts, first, strict=False)]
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
        """Where the next value of each value's row lies in `values`, going round at the end."""
        rows = self.row_of_value
        return self.offsets[rows] + (self.place_in_row + 1) % self.lengths[rows]

    def positions_of(self, rows: Ints) -> "Ragged":
        """For each of `rows`, where its values lie in `values`."""
        lengths = self.lengths[rows]
        offsets = _offsets(lengths)
        shift = (self.offsets[rows] - offsets[:-1]).repeat(lengths)
        return Ragged(np.arange(offsets[-1]) + shift, offsets)

    def take(self, rows: Ints) -> "Ragged":
        spans = self.positions_of(rows)
        return Ragged(self.values[spans.values], spans.offsets)
