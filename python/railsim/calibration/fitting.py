"""Takes one Gauss-Newton step in a robust fit of constants to published runs.

The unknowns are the logarithms of the constants, which the code calls `logs`.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from railsim._base.columns import Floats, floats

# Beyond this size a residual counts linearly instead of squared, because sources differ in ways
# that they do not state.
_OUTLIER_RESIDUAL = 0.05
# The Jacobian holds only nearby, so a logarithm may move no further than this in one step.
_MAX_MOVE = 0.5


class FittedConstant(NamedTuple):
    """One unknown of a fit. It is a column of a table in `data/`, in the rows that share it."""

    column: str
    rows: tuple[str, ...]
    start: float
    spread: float
    """The factor by which the constant could plausibly differ from its start."""
    most: float = np.inf


def for_each_group(
    groups: Iterable[tuple[str, ...]],
    column: str,
    *,
    start: float,
    spread: float,
    most: float = np.inf,
) -> list[FittedConstant]:
    """Makes a separate constant of this column for each group of rows."""
    return [FittedConstant(column, rows, start, spread, most) for rows in groups]


def for_each_row(
    rows: Iterable[str], column: str, *, start: float, spread: float, most: float = np.inf
) -> list[FittedConstant]:
    """Makes a separate constant of this column for each row."""
    return [FittedConstant(column, (row,), start, spread, most) for row in rows]


def values_in_row(row: str, constants: Sequence[FittedConstant], values: Floats) -> dict[str, Any]:
    """Returns the values of the constants that apply to a row, by column."""
    return {
        constant.column: value
        for constant, value in zip(constants, values, strict=True)
        if row in constant.rows
    }


def group_weights(groups: Sequence[Hashable]) -> Floats:
    """Weights the runs' residuals so that each group of similar runs counts as much as one run."""
    sizes = Counter(groups)
    return floats([sizes[group] ** -0.5 for group in groups])


def gauss_newton_step(
    constants: Sequence[FittedConstant],
    logs: Floats,
    residuals: Floats,
    jacobian: Floats,
    weights: Floats,
    pull: float,
) -> Floats:
    """Returns the best logarithms near `logs`, given the residuals and the Jacobian at `logs`.

    A constant that is one `spread` from its start costs as much as a group of runs whose residuals
    are `pull`.
    """
    from scipy.optimize import least_squares

    start_logs = np.log([constant.start for constant in constants])
    spread_logs = np.log([constant.spread for constant in constants])
    max_logs = np.log([constant.most for constant in constants])

    def penalized_residuals(tried: Floats) -> Floats:
        linearized = residuals + jacobian @ (tried - logs)
        # Squaring these gives the soft L1 loss.
        softened = linearized * np.sqrt(2 / (1 + np.hypot(1, linearized / _OUTLIER_RESIDUAL)))
        return np.append(weights * softened, pull / spread_logs * (tried - start_logs))

    bounds = logs - _MAX_MOVE, np.minimum(logs + _MAX_MOVE, max_logs + 1e-9)
    return floats(least_squares(penalized_residuals, logs, bounds=bounds).x)
