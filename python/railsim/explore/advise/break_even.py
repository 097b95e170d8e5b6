"""Finds the prices at which another design would win."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from railsim.explore.advise.evaluation import DesignEvaluation

# A relative difference below this is only rounding.
_NEGLIGIBLE = 1e-9


class _BreakEven(NamedTuple):
    """The factor on a price at which a rival ties with the first design."""

    factor: float
    rival: DesignEvaluation


def describe_break_even_prices(ranked: list[DesignEvaluation]) -> Iterator[str]:
    """Says how far each of three prices must move before another design wins."""
    gpu = ranked[0].design.domain.gpu.name

    def spent_on_that_gpu(evaluation: DesignEvaluation) -> float:
        return evaluation.gpu_dollars if evaluation.design.domain.gpu.name == gpu else 0.0

    spending_by_item: dict[str, Callable[[DesignEvaluation], float]] = {
        "network parts": lambda evaluation: evaluation.network_dollars,
        f"{gpu} GPUs": spent_on_that_gpu,
        "electricity": lambda evaluation: evaluation.electricity_dollars,
    }
    for item, spending in spending_by_item.items():
        sentences = [
            f"If the price of {item} {'falls below' if factor < 1 else 'rises above'} "
            f"{factor:.3g} times the price used here, {rival} wins."
            for factor, rival in _nearest_break_evens(ranked, spending)
        ]
        yield " ".join(sentences) or f"The winner is the same at any price of {item}."


def _nearest_break_evens(
    ranked: list[DesignEvaluation], spending: Callable[[DesignEvaluation], float]
) -> list[_BreakEven]:
    """Finds the nearest factors on one price, below and above 1, at which a rival takes the lead.

    The cost of a design's work is proportional to its time multiplied by its dollars. If one price
    is multiplied by a factor f, that becomes

        time × dollars + (f − 1) × time × spending.

    This is a straight line in f, so each rival's line crosses the first design's line at most once.
    """

    def level_and_slope(evaluation: DesignEvaluation) -> tuple[float, float]:
        seconds = evaluation.performance.seconds
        return seconds * evaluation.lifetime_dollars, seconds * spending(evaluation)

    first, *rivals = ranked
    level, slope = level_and_slope(first)
    points = []
    for rival in rivals:
        rival_level, rival_slope = level_and_slope(rival)
        if abs(slope - rival_slope) > _NEGLIGIBLE * level:
            points.append(_BreakEven(1 + (rival_level - level) / (slope - rival_slope), rival))
    nearest = []
    if below := [point for point in points if _NEGLIGIBLE < point.factor < 1]:
        nearest.append(max(below, key=lambda point: point.factor))
    if above := [point for point in points if point.factor >= 1]:
        nearest.append(min(above, key=lambda point: point.factor))
    return nearest
