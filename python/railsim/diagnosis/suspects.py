"""Weighs the causes of a slow run: by its rate, its log's statements and the log's other runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import polars as pl

from railsim.diagnosis.causes import FEW_NICS, NO_GPUDIRECT, Cause
from railsim.diagnosis.comparison import NEAR, Comparison
from railsim.diagnosis.evidence import Testimony, testimony_of
from railsim.formats.nccl_tests.statements import Statements

CAUSES = pl.Schema(
    {
        "cause": pl.String(),
        "least_busbw": pl.Float64(),
        "most_busbw": pl.Float64(),
        "fits": pl.Boolean(),
        "check": pl.String(),
        "evidence": pl.String(),
    }
)
_LARGE = 2.0**33
_FABRIC = "The fabric's file"
# It costs what staging does, though the log says GDRDMA (NVIDIA/nccl issue 2409).
_DETOUR = (
    "a slow PCIe path between GPUs and NICs",
    "Check PCIe ACS, which sends the traffic through the CPU, and the links' widths in lspci.",
)


class Suspect(NamedTuple):
    name: str
    least: float
    most: float
    miss: float
    check: str
    stated: str = ""
    """The quote that states it."""
    denied: str = ""
    """What rules it out."""
    is_in_fabric: bool = False
    """Whether the operator's file states it, and not the log."""

    @property
    def statement(self) -> str:
        return self.name if self.is_in_fabric else f"{self.name} ({self.stated})"

    @property
    def source(self) -> str:
        return _FABRIC if self.is_in_fabric else "The log"


@dataclass(eq=False)
class Case:
    """A run, with all that its log says of it."""

    comparison: Comparison
    stated: Statements
    miswirings: Sequence[Cause] = ()
    """What the operator's file shows on the run's route."""
    route: str = ""
    """A sentence that names the switches on that route."""
    _outruns: dict[str, bool] = field(default_factory=dict)

    @cached_property
    def hosts(self) -> frozenset[str]:
        return frozenset(one.host for one in self.stated.members().values())

    @cached_property
    def testimony(self) -> Testimony:
        return testimony_of(self.stated, self.comparison.prediction.domain, self.comparison.run)

    @cached_property
    def conditions(self) -> tuple[object, ...]:
        """Runs under other conditions may have had other faults."""
        settings = sorted((name, one.value) for name, one in self.stated.settings.items())
        return tuple(settings), tuple(sorted(self.testimony.stated))

    def stated_suspects(self) -> list[Suspect]:
        """The causes that the log states, if they would change the rate of large messages."""
        names, seen = self.testimony.stated, self.comparison
        causes = [one for one in self._causes() if one.name in names] if names else []
        size = _LARGE if seen.is_ruled_by_latency else seen.size
        return self._suspects([*self.miswirings, *causes], size)

    def suspects(self, others: Sequence["Case"]) -> list[Suspect]:
        """Every cause that would change the rate: those stated first, and then the nearest."""
        found = self._suspects([*self.miswirings, *self._causes()], self.comparison.size)
        for one in [*found]:
            if one.name == NO_GPUDIRECT and one.denied:
                detour = one._replace(name=_DETOUR[0], check=_DETOUR[1], denied="")
                found.append(detour._replace(denied=self._denial(NO_GPUDIRECT, others)))
        weighed = (
            one._replace(denied=self._denial(one.name, others))
            if one.miss <= NEAR and not (one.stated or one.denied)
            else one
            for one in found
        )
        return sorted(weighed, key=_rank)

    def outruns(self, name: str) -> bool:
        """Whether this run is too fast for even the mildest form of a cause."""
        if name not in self._outruns:
            seen, prediction = self.comparison, self.comparison.prediction
            forms = [one for one in prediction.causes if one.name == name]
            spans = [prediction.spans(one, seen.size) for one in forms]
            self._outruns[name] = bool(spans) and all(
                each and seen.busbw() > max(span.most for span in each) * NEAR for each in spans
            )
        return self._outruns[name]

    def _causes(self) -> list[Cause]:
        prediction, testimony = self.comparison.prediction, self.testimony
        crosses = any(one.name == NO_GPUDIRECT for one in prediction.causes)
        if crosses and testimony.nics_a_host and FEW_NICS in testimony.stated:
            return [*prediction.causes, prediction.with_few_nics(testimony.nics_a_host)]
        return prediction.causes

    def _suspects(self, causes: list[Cause], size: float) -> list[Suspect]:
        """Each cause in the form that comes nearest."""
        seen, (stated, denied, _) = self.comparison, self.testimony
        busbw, nearest = seen.busbw(), {}
        forms = [
            Suspect(cause.name, *span, span.miss(busbw), cause.check)
            for cause in causes
            for span in seen.prediction.spans(cause, size)
        ]
        for one in sorted(forms, key=_rank, reverse=True):
            denial = denied.get(one.name) and f"The log rules it out ({denied[one.name]})."
            nearest[one.name] = one._replace(stated=stated.get(one.name, ""), denied=denial or "")
        for name in nearest.keys() & {one.name for one in self.miswirings}:
            nearest[name] = nearest[name]._replace(stated=name, is_in_fabric=True)
        return sorted(nearest.values(), key=_rank)

    def _denial(self, name: str, others: Sequence["Case"]) -> str:
        """A repeat of the same call proves nothing, since the fault may have been mended."""
        call, cleared = self.comparison.prediction, set[str]()
        for other in others:
            seen = other.comparison
            if (seen.run.op, seen.run.ranks) == (call.run.op, call.run.ranks):
                continue
            if other.conditions != self.conditions or seen.pace == "impossible":
                continue
            if not seen.is_ruled_by_latency and other.outruns(name):
                cleared |= other.hosts
                if self.hosts <= cleared or not other.hosts:
                    return f"The {seen.run.op} in the same file is too fast for it."
        return ""


def fitting(suspects: Sequence[Suspect], busbw: float) -> list[Suspect]:
    """What the log states outranks what is inferred, unless it leaves the run too slow."""
    stated = [one for one in suspects if one.stated]
    if any(one.least <= busbw * NEAR for one in stated):
        return stated
    return [one for one in suspects if one.stated or (one.miss <= NEAR and not one.denied)]


def table_of(suspects: Sequence[Suspect], busbw: float) -> pl.DataFrame:
    fit = fitting(suspects, busbw)
    rows = [
        (*one[:3], one in fit, one.check, one.denied or _statement(one) or None) for one in suspects
    ]
    return pl.DataFrame(rows, schema=CAUSES, orient="row")


def _statement(suspect: Suspect) -> str:
    if suspect.is_in_fabric:
        return f"{_FABRIC} shows it."
    return suspect.stated and f"The log states it ({suspect.stated})."


def _rank(one: Suspect) -> tuple[bool, bool, float, float]:
    return not one.stated, bool(one.denied), one.miss, one.most / one.least
