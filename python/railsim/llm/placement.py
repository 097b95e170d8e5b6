"""Which dimensions of a plan lie inside a domain, and in what order the rest cross domains."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from railsim._base.checks import one_of, shown, whole_number
from railsim._base.columns import Ints
from railsim._base.divisors import must_divide
from railsim._base.errors import InputError

DIMENSIONS = ("tp", "cp", "dp", "pp")
TP, CP, DP, PP = range(len(DIMENSIONS))
"""Indices into any sequence that has an entry for each of `DIMENSIONS`."""

_TERM = re.compile(r"(?P<name>[a-z]+)[=:]?(?P<degree>\d{0,9})")
_ONLY_SEPARATORS = re.compile(r"[\s,|-]*")
_ADVICE = (
    "Use an order such as 'tp pp dp', or the degrees inside a domain and then the order across "
    "domains, such as 'tp8 dp4 | dp pp'."
)


@dataclass(frozen=True)
class PlanPlacement:
    """Where a plan's dimensions lie."""

    inside: tuple[int, ...] | None = None
    """The degree of each of `DIMENSIONS` within a domain, or None to fill domains in `order`."""
    order: tuple[str, ...] = DIMENSIONS
    """The dimensions, from the one whose GPUs are nearest each other to the farthest."""

    @staticmethod
    def parse(value: object) -> "PlanPlacement":
        """Reads a plan's `placement`: a string, a dict of degrees, a list of names, or None."""
        if value is None:
            return PlanPlacement()
        if isinstance(value, Mapping):
            return PlanPlacement(_checked_degrees(list(value), list(value.values())))
        if isinstance(value, str):
            if placement := _parse_text(value.lower()):
                return placement
        elif isinstance(value, Sequence):
            return PlanPlacement(order=_completed_order(value))
        raise InputError(f"{shown('placement', value)} is not a placement. {_ADVICE}")

    def __str__(self) -> str:
        order = " ".join(self.order)
        if self.inside is None:
            return order
        degrees = zip(DIMENSIONS, self.inside, strict=True)
        inside = " ".join(f"{name}{degree}" for name, degree in degrees if degree > 1) or "tp1"
        return inside if self.order == DIMENSIONS else f"{inside} | {order}"

    def degrees_inside(
        self, degrees: Sequence[int], domain_size: int, domains: int
    ) -> tuple[int, ...]:
        """Returns each dimension's degree inside a domain, for a plan with these `degrees`."""
        if self.inside is None:
            return self._fill_in_order(degrees, domain_size, domains)
        for name, inside, degree in zip(DIMENSIONS, self.inside, degrees, strict=True):
            must_divide(f"placement: {name}", inside, degree, f"the plan's {name}={degree}")
        tile = math.prod(self.inside)
        if tile > domain_size:
            raise InputError(
                f"placement={str(self)!r} puts {tile} GPUs in a domain of {domain_size}. "
                f"Use degrees whose product is {domain_size} or less."
            )
        if math.prod(degrees) > _usable_gpus(tile, domain_size, domains):
            raise InputError(
                f"placement={str(self)!r} leaves {domain_size % tile} GPUs of each domain idle, so "
                f"the plan does not fit. Use degrees whose product divides {domain_size}."
            )
        return self.inside

    def _fill_in_order(
        self, degrees: Sequence[int], domain_size: int, domains: int
    ) -> tuple[int, ...]:
        """Lets each dimension in turn take as much of a domain as still lets the plan fit."""
        gpus = math.prod(degrees)
        inside = dict.fromkeys(DIMENSIONS, 1)
        for name in self.order:
            degree = degrees[DIMENSIONS.index(name)]
            tile = math.prod(inside.values())
            inside[name] = next(
                factor
                for factor in range(min(degree, domain_size // tile), 0, -1)
                if degree % factor == 0
                and _usable_gpus(tile * factor, domain_size, domains) >= gpus
            )
        return tuple(inside.values())

    def gpu_numbers(self, degrees: Sequence[int], inside: Sequence[int], domain_size: int) -> Ints:
        """Returns the GPU at each position [pp, dp, cp, tp], counting from the first domain.

        The plan is cut into tiles with the degrees `inside`. The tiles are numbered in `order`,
        and each domain takes as many whole tiles as fit.

        Example:
            Four stages with tp=2 go into domains of four GPUs. The second domain takes its
            stages in reverse, so stages 1 and 2 are on the same rails.

            >>> PlanPlacement().gpu_numbers((2, 1, 1, 4), (2, 1, 1, 2), 4).reshape(4, 2).tolist()
            [[0, 1], [2, 3], [6, 7], [4, 5]]
        """
        dimensions = (TP, CP, DP, PP)
        position = np.indices(tuple(reversed(degrees)), sparse=True)[::-1]
        in_tile = [position[dimension] % inside[dimension] for dimension in dimensions]
        of_tile = [position[dimension] // inside[dimension] for dimension in dimensions]
        # A pipeline walks through its domains back and forth, so that it leaves each domain on the
        # rail by which it enters the next.
        is_reversed = of_tile[PP] % 2 == 1
        in_tile[PP] = np.where(is_reversed, inside[PP] - 1 - in_tile[PP], in_tile[PP])
        offset_in_tile = np.zeros((), np.int64)
        for dimension in reversed(dimensions):
            offset_in_tile = offset_in_tile * inside[dimension] + in_tile[dimension]
        tile = np.zeros((), np.int64)
        for dimension in map(DIMENSIONS.index, reversed(self.order)):
            tile = tile * (degrees[dimension] // inside[dimension]) + of_tile[dimension]
        tile_size = math.prod(inside)
        domain, tile_in_domain = np.divmod(tile, domain_size // tile_size)
        gpus: Ints = domain * domain_size + tile_in_domain * tile_size + offset_in_tile
        return gpus


def _usable_gpus(tile: int, domain_size: int, domains: int) -> int:
    """Counts the GPUs that a plan can use if it takes GPUs from a domain `tile` at a time."""
    return domain_size // tile * tile * domains


def _parse_text(text: str) -> PlanPlacement | None:
    """Reads "tp pp dp" or "tp8 dp4 | dp pp". Returns None if the text has neither form."""
    if text.count("|") > 1 or not _ONLY_SEPARATORS.fullmatch(_TERM.sub("", text)):
        return None
    before_bar, bar, after_bar = text.partition("|")
    terms = list(_TERM.finditer(before_bar))
    names = [term["name"] for term in terms]
    degrees = [term["degree"] for term in terms]
    if not bar and not any(degrees):
        return PlanPlacement(order=_completed_order(names))
    if not all(degrees):
        return None
    inside = _checked_degrees(names, [int(degree) for degree in degrees])
    return PlanPlacement(
        inside, _completed_order([term["name"] for term in _TERM.finditer(after_bar)])
    )


def _checked_degrees(names: Sequence[object], degrees: Sequence[object]) -> tuple[int, ...]:
    """Returns a degree for each of `DIMENSIONS`. A dimension that is not named gets 1."""
    by_name = {
        name: whole_number(f"placement: {name}", degree)
        for name, degree in zip(_checked_names(names), degrees, strict=True)
    }
    return tuple(by_name.get(name, 1) for name in DIMENSIONS)


def _completed_order(names: Sequence[object]) -> tuple[str, ...]:
    """Returns the named dimensions, followed by the others in the default order."""
    named = _checked_names(names)
    return (*named, *(name for name in DIMENSIONS if name not in named))


def _checked_names(names: Sequence[object]) -> list[str]:
    checked = [one_of("placement", name, DIMENSIONS) for name in names]
    if len(set(checked)) < len(checked):
        raise InputError(f"{shown('placement', names)} names a dimension twice. {_ADVICE}")
    return checked
