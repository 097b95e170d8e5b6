"""Where each dimension of a plan lies: inside a domain, or across domains."""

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
_EXAMPLES = "Use an order, 'tp pp dp', or degrees inside a domain and an order, 'tp8 dp4 | dp pp'."


@dataclass(frozen=True)
class Placement:
    """Where a plan's dimensions lie.

    `inside` is each dimension's degree within a domain, or None to fill domains in `order`.

    `order` lists the dimensions from the one whose neighbours are nearest to the farthest.
    """

    inside: tuple[int, ...] | None = None
    order: tuple[str, ...] = DIMENSIONS

    @staticmethod
    def parse(given: object) -> "Placement":
        if given is None:
            return Placement()
        if isinstance(given, Mapping):
            return Placement(_degrees(list(given.items())))
        if isinstance(given, str):
            words = [
                re.findall(r"([a-z]+)[=:]?(\d{0,9})", side) for side in given.lower().split("|")
            ]
            is_clean = not re.sub(r"[a-z]+[=:]?\d{0,9}|[\s,|-]", "", given.lower())
            if is_clean and len(words) == 1 and not any(degree for _, degree in words[0]):
                return Placement(None, _order([name for name, _ in words[0]]))
            if is_clean and len(words) <= 2 and all(degree for _, degree in words[0]):
                inside = _degrees([(name, int(degree)) for name, degree in words[0]])
                return Placement(inside, _order([name for side in words[1:] for name, _ in side]))
        elif isinstance(given, Sequence):
            return Placement(None, _order(given))
        raise InputError(f"{shown('placement', given)} is not a placement. {_EXAMPLES}")

    def __str__(self) -> str:
        order = " ".join(self.order)
        if self.inside is None:
            return order
        inside = [f"{name}{n}" for name, n in zip(DIMENSIONS, self.inside, strict=True) if n > 1]
        return (" ".join(inside) or "tp1") + f" | {order}" * (self.order != DIMENSIONS)

    def settled(self, degrees: Sequence[int], size: int, domains: int) -> tuple[int, ...]:
        """Each dimension's degree inside a domain, given `domains` domains of `size` GPUs."""
        if self.inside is None:
            return self._filled(degrees, size, domains)
        for name, inside, degree in zip(DIMENSIONS, self.inside, degrees, strict=True):
            must_divide(f"placement: {name}", inside, degree, f"the plan's {name}={degree}")
        block = math.prod(self.inside)
        if block > size:
            raise InputError(
                f"placement={str(self)!r} puts {block} GPUs in a domain of {size}. "
                f"Use degrees whose product is {size} or less."
            )
        if math.prod(degrees) > size // block * block * domains:
            raise InputError(
                f"placement={str(self)!r} leaves {size % block} GPUs of each domain idle, so the "
                f"plan does not fit. Use degrees whose product divides {size}."
            )
        return self.inside

    def _filled(self, degrees: Sequence[int], size: int, domains: int) -> tuple[int, ...]:
        """The degrees inside a domain, where only an order is given.

        Each dimension in turn takes as much of a domain as still lets the plan fit.
        """
        inside, block, gpus = dict.fromkeys(DIMENSIONS, 1), 1, math.prod(degrees)
        for name in self.order:
            degree = degrees[DIMENSIONS.index(name)]
            inside[name] = next(
                n
                for n in range(min(degree, size // block), 0, -1)
                if degree % n == 0 and size // (block * n) * (block * n) * domains >= gpus
            )
            block *= inside[name]
        return tuple(inside.values())

    def slots(self, degrees: Sequence[int], inside: Sequence[int], size: int) -> Ints:
        """The GPU at each position [pp, dp, cp, tp], if all domains are whole and in use."""
        position = np.indices(tuple(reversed(degrees)), sparse=True)[::-1]
        near, far = (
            [position[d] % inside[d] for d in range(4)],
            [position[d] // inside[d] for d in range(4)],
        )
        # A pipeline walks its domains back and forth, so that it leaves each on the rail that it
        # enters the next by.
        near[3] = np.where(far[3] % 2, inside[3] - 1 - near[3], near[3])
        offset = block = np.zeros((), np.int64)
        for d in reversed(range(4)):
            offset = offset * inside[d] + near[d]
        for d in map(DIMENSIONS.index, reversed(self.order)):
            block = block * (degrees[d] // inside[d]) + far[d]
        domain, place = np.divmod(block, size // math.prod(inside))
        slots: Ints = domain * size + place * math.prod(inside) + offset
        return slots


def _degrees(pairs: list[tuple[object, object]]) -> tuple[int, ...]:
    names = _named([name for name, _ in pairs])
    given = {
        name: whole_number(f"placement: {name}", n)
        for name, (_, n) in zip(names, pairs, strict=True)
    }
    return tuple(given.get(name, 1) for name in DIMENSIONS)


def _order(given: Sequence[object]) -> tuple[str, ...]:
    names = _named(given)
    return (*names, *(name for name in DIMENSIONS if name not in names))


def _named(given: Sequence[object]) -> list[str]:
    names = [one_of("placement", name, DIMENSIONS) for name in given]
    if len(set(names)) < len(names):
        raise InputError(f"{shown('placement', given)} names a dimension twice. {_EXAMPLES}")
    return names
