"""Builds a sparse linear or mixed-integer model, a whole array of variables or rows at a time."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from railsim._base.columns import Floats, Ints, floats, ints
from railsim.synthesis.teccl.highs import HighsProblem


class ModelBuilder:
    """Collects a model whose objective is maximized. Variables and rows go by their numbers.

    Example:
        Pick items of weights 3, 2 and 2, each worth its weight, to weigh at most 4 together.

        >>> from railsim.synthesis.teccl import highs
        >>> model = ModelBuilder()
        >>> picked = model.add_variables([3, 2, 2], upper=1, integer=True)
        >>> model.add_terms(model.add_rows([4]), picked, [3, 2, 2])
        >>> [round(value) for value in highs.solve(model.problem(), seconds=60).x]
        [0, 1, 1]
    """

    def __init__(self) -> None:
        self.n_variables = 0
        self._n_rows = 0
        self._variables = _BroadcastColumns("gain", "upper", "is_integer")
        self._rows = _BroadcastColumns("lower", "upper")
        self._terms = _BroadcastColumns("row", "variable", "factor")

    def add_variables(
        self, gain: ArrayLike, *, upper: ArrayLike = np.inf, integer: bool = False
    ) -> Ints:
        """Adds variables from 0 to `upper`, and returns their numbers in the shape of `gain`."""
        self._variables.append(gain=gain, upper=upper, is_integer=integer)
        first = self.n_variables
        self.n_variables += np.size(gain)
        return np.arange(first, self.n_variables).reshape(np.shape(gain))

    def add_rows(self, limit: ArrayLike, *, equal: bool = False) -> Ints:
        """Adds rows that sum to at most `limit`, or exactly to it. Returns their numbers."""
        self._rows.append(lower=limit if equal else -np.inf, upper=limit)
        first = self._n_rows
        self._n_rows += np.size(limit)
        return np.arange(first, self._n_rows).reshape(np.shape(limit))

    def add_terms(self, row: ArrayLike, variable: ArrayLike, factor: ArrayLike = 1.0) -> None:
        """Adds factor × variable to each row. No variable may be added to the same row twice."""
        self._terms.append(row=row, variable=variable, factor=factor)

    def require_at_most(self, smaller: Ints, larger: Ints) -> None:
        """Requires each variable in `smaller` to be at most its counterpart in `larger`."""
        rows = self.add_rows(np.zeros(np.broadcast_shapes(smaller.shape, larger.shape)))
        self.add_terms(rows, smaller)
        self.add_terms(rows, larger, -1.0)

    def problem(self, start: Floats | None = None, **options: Any) -> HighsProblem:
        """Returns the finished model, with an optional first solution and options for HiGHS."""
        row = self._terms["row"]
        by_row = np.argsort(row, kind="stable")
        return HighsProblem(
            gain=self._variables["gain"],
            upper=self._variables["upper"],
            is_integer=self._variables["is_integer"] > 0,
            row_lower=self._rows["lower"],
            row_upper=self._rows["upper"],
            offsets=np.searchsorted(row[by_row], np.arange(self._n_rows + 1)),
            column=ints(self._terms["variable"][by_row]),
            value=self._terms["factor"][by_row],
            start=start,
            options=options,
        )


class _BroadcastColumns:
    """Named columns of floats, which grow by arrays that are broadcast against each other."""

    def __init__(self, *names: str) -> None:
        self._pieces: dict[str, list[Floats]] = {name: [] for name in names}

    def append(self, **columns: ArrayLike) -> None:
        broadcast = np.broadcast_arrays(*map(floats, columns.values()))
        for name, values in zip(columns, broadcast, strict=True):
            self._pieces[name].append(values.ravel())

    def __getitem__(self, name: str) -> Floats:
        return np.concatenate(self._pieces[name])
