"""Decides which causes fit a slow run, from its rate, its log and the other runs in that log."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import polars as pl

from railsim.diagnosis.causes import FEW_NICS, NO_GPUDIRECT, Cause
from railsim.diagnosis.comparison import MATCH_FACTOR, RunComparison
from railsim.diagnosis.evidence import LogEvidence, evidence_in
from railsim.formats.nccl_tests.statements import LogStatements

CAUSES_SCHEMA = pl.Schema(
    {
        "cause": pl.String(),
        "least_busbw": pl.Float64(),
        "most_busbw": pl.Float64(),
        "fits": pl.Boolean(),
        "check": pl.String(),
        "evidence": pl.String(),
    }
)
_LARGE_SIZE = 2.0**33
# A slow PCIe path costs as much as the lack of GPUDirect does, although the log says GDRDMA
# (NVIDIA/nccl issue 2409).
_SLOW_PCIE_PATH = "a slow PCIe path between GPUs and NICs"
_SLOW_PCIE_PATH_CHECK = (
    "Check PCIe ACS, which sends the traffic through the CPU, and the links' widths in lspci."
)


class CauseEstimate(NamedTuple):
    """The rate that a cause would give a run, with the evidence for and against the cause."""

    name: str
    least_busbw: float
    most_busbw: float
    misfit: float
    """The factor by which the measured rate lies outside that range, or 1 if it lies inside."""
    check: str
    quote: str = ""
    """The line of the log that confirms the cause, if there is one."""
    is_miswiring: bool = False
    """Whether the cause is a finding in the operator's fabric, which confirms it too."""
    objection: str = ""
    """A sentence that says what rules the cause out, if anything does."""

    @property
    def is_confirmed(self) -> bool:
        return bool(self.quote) or self.is_miswiring

    @property
    def matches_rate(self) -> bool:
        return self.misfit <= MATCH_FACTOR

    def is_severe_enough_for(self, busbw: float) -> bool:
        """Whether this cause alone could bring a run down to that rate."""
        return self.least_busbw <= busbw * MATCH_FACTOR


@dataclass(eq=False)
class ObservedRun:
    """A measured run with its prediction, and all that its log and its fabric say about it."""

    comparison: RunComparison
    statements: LogStatements
    miswirings: Sequence[Cause] = ()
    """The findings of the operator's fabric that lie on the run's route."""
    route_sentence: str = ""
    """Names the switches on that route."""
    _too_fast_for: dict[str, bool] = field(default_factory=dict)

    def confirmed_causes(self) -> list[CauseEstimate]:
        """Estimates the confirmed causes, if they would change the rate of large messages."""
        confirmed = self._evidence.confirmed
        # Most logs confirm nothing, and listing the causes builds many clusters.
        causes = [cause for cause in self._causes() if cause.name in confirmed] if confirmed else []
        size = _LARGE_SIZE if self.comparison.is_latency_bound else self.comparison.size
        return self._estimate([*self.miswirings, *causes], size)

    def all_causes(self, runs_in_file: Sequence["ObservedRun"]) -> list[CauseEstimate]:
        """Estimates every cause that would change the rate, the likeliest first."""
        estimates = self._estimate([*self.miswirings, *self._causes()], self.comparison.size)
        # Where the log shows GPUDirect, a slow PCIe path could still have the same effect.
        estimates += [
            estimate._replace(
                name=_SLOW_PCIE_PATH,
                check=_SLOW_PCIE_PATH_CHECK,
                objection=self._objection_from(runs_in_file, NO_GPUDIRECT),
            )
            for estimate in estimates
            if estimate.name == NO_GPUDIRECT and estimate.objection
        ]
        for index, estimate in enumerate(estimates):
            if estimate.matches_rate and not (estimate.is_confirmed or estimate.objection):
                objection = self._objection_from(runs_in_file, estimate.name)
                estimates[index] = estimate._replace(objection=objection)
        return sorted(estimates, key=_likeliest_first)

    @cached_property
    def _hosts(self) -> frozenset[str]:
        return frozenset(device.host for device in self.statements.members().values())

    @cached_property
    def _evidence(self) -> LogEvidence:
        return evidence_in(self.statements, self.comparison.prediction.domain, self.comparison.run)

    @cached_property
    def _conditions(self) -> tuple[object, ...]:
        """The settings and the confirmed causes. Runs that differ here may have other faults."""
        settings = sorted(
            (name, setting.value) for name, setting in self.statements.settings.items()
        )
        return tuple(settings), tuple(sorted(self._evidence.confirmed))

    def _causes(self) -> list[Cause]:
        """Lists the possible causes, including too few NICs if the log gives their number."""
        prediction = self.comparison.prediction
        nics_per_host = self._evidence.nics_per_host
        uses_nics = any(cause.name == NO_GPUDIRECT for cause in prediction.causes)
        if uses_nics and nics_per_host and FEW_NICS in self._evidence.confirmed:
            return [*prediction.causes, prediction.cause_with_few_nics(nics_per_host)]
        return prediction.causes

    def _estimate(self, causes: list[Cause], size: float) -> list[CauseEstimate]:
        """Estimates each cause in whichever of its forms comes nearest to the measured rate."""
        busbw = self.comparison.busbw
        forms = [
            CauseEstimate(cause.name, rates.least, rates.most, rates.misfit(busbw), cause.check)
            for cause in causes
            for rates in self.comparison.prediction.ranges_under(cause, size)
        ]
        # The nearest form of each cause comes last, and so replaces the others.
        nearest = {form.name: form for form in sorted(forms, key=_likeliest_first, reverse=True)}
        return sorted(map(self._with_evidence, nearest.values()), key=_likeliest_first)

    def _with_evidence(self, estimate: CauseEstimate) -> CauseEstimate:
        quote_against = self._evidence.ruled_out.get(estimate.name)
        return estimate._replace(
            quote=self._evidence.confirmed.get(estimate.name, ""),
            is_miswiring=any(cause.name == estimate.name for cause in self.miswirings),
            objection=f"The log rules this cause out ({quote_against})." if quote_against else "",
        )

    def _objection_from(self, runs_in_file: Sequence["ObservedRun"], cause_name: str) -> str:
        """Says that other runs on the same hosts are too fast for a cause, or returns ""."""
        this_run = self.comparison.run
        cleared_hosts: set[str] = set()
        for other in runs_in_file:
            other_run = other.comparison.run
            # A fast repeat of the same call proves nothing, since the fault may have been repaired.
            if (other_run.op, other_run.ranks) == (this_run.op, this_run.ranks):
                continue
            if other._conditions != self._conditions or other.comparison.status == "impossible":
                continue
            if not other.comparison.is_latency_bound and other._is_too_fast_for(cause_name):
                cleared_hosts |= other._hosts
                # A run that names no hosts is taken to be on the same hosts.
                if self._hosts <= cleared_hosts or not other._hosts:
                    return f"The {other_run.op} in the same file is too fast for this cause."
        return ""

    def _is_too_fast_for(self, cause_name: str) -> bool:
        """Whether this run is too fast for even the mildest form of a cause."""
        if cause_name not in self._too_fast_for:
            comparison = self.comparison
            ranges_by_form = [
                comparison.prediction.ranges_under(cause, comparison.size)
                for cause in comparison.prediction.causes
                if cause.name == cause_name
            ]
            self._too_fast_for[cause_name] = bool(ranges_by_form) and all(
                ranges and comparison.busbw > max(rates.most for rates in ranges) * MATCH_FACTOR
                for ranges in ranges_by_form
            )
        return self._too_fast_for[cause_name]


def fitting_causes(estimates: Sequence[CauseEstimate], busbw: float) -> list[CauseEstimate]:
    """Picks the causes that explain a rate.

    The confirmed causes always fit. Other causes count only if no confirmed cause is severe enough.
    """
    confirmed = [estimate for estimate in estimates if estimate.is_confirmed]
    if any(estimate.is_severe_enough_for(busbw) for estimate in confirmed):
        return confirmed
    return [
        estimate
        for estimate in estimates
        if estimate.is_confirmed or (estimate.matches_rate and not estimate.objection)
    ]


def causes_table(estimates: Sequence[CauseEstimate], busbw: float) -> pl.DataFrame:
    fitting = fitting_causes(estimates, busbw)
    rows = [
        (
            estimate.name,
            estimate.least_busbw,
            estimate.most_busbw,
            estimate in fitting,
            estimate.check,
            _evidence_sentence(estimate),
        )
        for estimate in estimates
    ]
    return pl.DataFrame(rows, schema=CAUSES_SCHEMA, orient="row")


def _evidence_sentence(estimate: CauseEstimate) -> str | None:
    if estimate.objection:
        return estimate.objection
    if estimate.is_miswiring:
        return "The fabric's file shows this fault."
    return f"The log states this cause ({estimate.quote})." if estimate.quote else None


def _likeliest_first(estimate: CauseEstimate) -> tuple[bool, bool, float, float]:
    """Sorts confirmed causes first and ruled-out causes last, then by fit, then by narrowness."""
    width = estimate.most_busbw / estimate.least_busbw
    return not estimate.is_confirmed, bool(estimate.objection), estimate.misfit, width
