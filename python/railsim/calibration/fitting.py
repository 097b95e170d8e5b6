"""One step of a robust fit of constants to published runs. The unknowns are their logarithms."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from railsim._base.columns import Floats, floats

# Past this error a run counts in proportion, and not squared: sources differ in ways not stated.
_OUTLIER = 0.05


class Constant(NamedTuple):
    """A column of a table in `data/`, in the rows that share its value."""

    column: str
    rows: tuple[str, ...]
    start: float
    spread: float
    """The factor by which it could well differ from its start."""
    most: float = np.inf


def values_for(row: str, constants: Sequence[Constant], values: Floats) -> dict[str, Any]:
    """By column, the values of those constants that a row has."""
    pairs = zip(constants, values, strict=True)
    return {one.column: value for one, value in pairs if row in one.rows}


def group_weights(groups: Sequence[Hashable]) -> Floats:
    """Weights for runs, under which each group of like runs counts as one."""
    sizes = Counter(groups)
    return floats([sizes[group] ** -0.5 for group in groups])


def best_near(
    constants: Sequence[Constant],
    logs: Floats,
    misses: Floats,
    slopes: Floats,
    weights: Floats,
    pull: float,
) -> Floats:
    """The best constants near `logs`, where the runs have these misses and slopes.

    A constant one `spread` from its start costs as much as missing one group of runs by `pull`.
    """
    from scipy.optimize import least_squares

    start, spread, most = np.log([(one.start, one.spread, one.most) for one in constants]).T

    def residuals(tried: Floats) -> Floats:
        off = misses + slopes @ (tried - logs)
        softened = off * np.sqrt(2 / (1 + np.hypot(1, off / _OUTLIER)))
        return np.append(weights * softened, pull / spread * (tried - start))

    # The slopes hold only nearby.
    limits = logs - 0.5, np.minimum(logs + 0.5, most + 1e-9)
    return floats(least_squares(residuals, logs, bounds=limits).x)
