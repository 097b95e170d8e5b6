"""Prices and times designs, on all cores or on an executor, and caches every result."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from railsim._base.errors import InputError
from railsim._base.progress import Progress
from railsim._base.threads import on_all_cores
from railsim.explore.advise.candidates import CandidateDesign
from railsim.explore.advise.evaluation import DesignBill, DesignEvaluation, Performance, best_first
from railsim.explore.advise.inputs import NetworkOptions, ScenarioInputs
from railsim.explore.advise.workload.part import (
    CLOSE_ENOUGH,
    PartTiming,
    ShortlistedConfig,
    WorkloadPart,
)
from railsim.explore.executors import as_finished
from railsim.hardware.technology import technology_of
from railsim.pricing import Prices, cost

T = TypeVar("T")
Key = TypeVar("Key")
DesignRefusals = dict[CandidateDesign, InputError]
"""For each design that cannot be built, bought or run, the error that says why."""
_BILL_COLUMNS = ("part", "where", "count", "unit_dollars", "dollars", "watts", "item", "source")


class _PartOnDesign(NamedTuple):
    """One part of the workload on one design, which is the unit that is timed."""

    part: WorkloadPart
    design: CandidateDesign

    @property
    def on_one_switch(self) -> "_PartOnDesign":
        return _PartOnDesign(self.part, self.design.on_one_switch)


class _DamagedCase(NamedTuple):
    """A part on a design with dead network parts, in the configuration of the healthy design."""

    case: _PartOnDesign
    config: Any
    faults: float


class DesignEvaluator:
    """Prices and times designs so that those with the same servers differ only in their networks.

    The best configurations for each choice of servers are found once, with all GPUs on one switch.
    Every network then tries that shortlist, so luck in the search for plans decides nothing. If a
    design finds a faster configuration for itself, the other designs are timed again with that too.
    """

    def __init__(self, options: NetworkOptions, executor: Any) -> None:
        self.options = options
        self._executor = executor
        self._bills: dict[Prices, dict[Hashable, DesignBill | InputError]] = {}
        self._shortlists: dict[_PartOnDesign, list[ShortlistedConfig] | InputError] = {}
        self._healthy_timings: dict[_PartOnDesign, PartTiming | InputError] = {}
        self._damaged_timings: dict[_DamagedCase, PartTiming | InputError] = {}

    def evaluate(
        self, designs: Sequence[CandidateDesign], inputs: ScenarioInputs
    ) -> tuple[list[DesignEvaluation], DesignRefusals]:
        """Returns the feasible designs, the best first, and why the others are not feasible."""
        bills, cannot_be_built = self.network_bills(designs, inputs.prices)
        performances, cannot_run = self.performances(list(bills), inputs)
        evaluations = [
            DesignEvaluation(
                design, bills[design].with_servers(design, inputs), performance, inputs
            )
            for design, performance in performances.items()
        ]
        return best_first(evaluations), cannot_be_built | cannot_run

    def network_bills(
        self, designs: Sequence[CandidateDesign], prices: Prices
    ) -> tuple[dict[CandidateDesign, DesignBill], DesignRefusals]:
        """Prices the designs' networks, without their servers."""
        keys = {design: _price_key(design) for design in designs}
        bills = self._bills.setdefault(prices, {})
        calls = {key: partial(_network_bill, design, prices) for design, key in keys.items()}
        self._compute_missing(bills, calls)
        return _split_off_errors({design: bills[key] for design, key in keys.items()})

    def performances(
        self, designs: Sequence[CandidateDesign], inputs: ScenarioInputs
    ) -> tuple[dict[CandidateDesign, Performance], DesignRefusals]:
        """Times the whole workload on each design. A design is refused if any part cannot run."""
        amounts = inputs.mix.amounts
        cases = {
            (part, design): _PartOnDesign(part.normalized_for(design.gpus), design)
            for design in designs
            for part in amounts
        }
        timing_of = self._time_cases(list(cases.values()), inputs.faults)

        def performance_of(design: CandidateDesign) -> Performance | InputError:
            timings, errors = _split_off_errors(
                {part: timing_of[cases[part, design]] for part in amounts}
            )
            return next(iter(errors.values())) if errors else Performance(timings, amounts)

        return _split_off_errors({design: performance_of(design) for design in designs})

    def _time_cases(
        self, cases: list[_PartOnDesign], faults: float
    ) -> dict[_PartOnDesign, PartTiming | InputError]:
        """Chooses each configuration on the healthy cluster, and keeps it when parts are dead."""
        self._time_healthy(cases)
        timings = {case: self._healthy_timings[case] for case in cases}
        if not faults:
            return timings
        feasible, _ = _split_off_errors(timings)
        damaged_cases = [
            _DamagedCase(case, timing.config, faults) for case, timing in feasible.items()
        ]
        calls = {
            damaged: partial(_time_damaged, damaged, self.options) for damaged in damaged_cases
        }
        self._compute_missing(self._damaged_timings, calls)
        return timings | {damaged.case: self._damaged_timings[damaged] for damaged in damaged_cases}

    def _time_healthy(self, cases: list[_PartOnDesign]) -> None:
        references = [case.on_one_switch for case in cases]
        searches = {case: partial(_find_shortlist, case, self.options) for case in references}
        self._compute_missing(self._shortlists, searches)
        # Sharing a configuration discards the other designs' timings, so this may take some rounds.
        while untimed := [case for case in cases if case not in self._healthy_timings]:
            calls = {
                case: partial(
                    _time_fastest, case, self.options, self._shortlists[case.on_one_switch]
                )
                for case in untimed
            }
            self._compute_missing(self._healthy_timings, calls)
            for case in untimed:
                self._share_config_if_faster(case)

    def _share_config_if_faster(self, case: _PartOnDesign) -> None:
        """Adds a design's configuration to its servers' shortlist, if it beats the whole list."""
        timing = self._healthy_timings.get(case)
        shortlist = self._shortlists[case.on_one_switch]
        if not isinstance(timing, PartTiming) or isinstance(shortlist, InputError):
            return
        is_new = all(timing.config != entry.config for entry in shortlist)
        seconds = float(timing.seconds.mean())
        if is_new and seconds * CLOSE_ENOUGH < shortlist[0].best_seconds:
            new_entry = ShortlistedConfig(timing.config, seconds)
            self._shortlists[case.on_one_switch] = [new_entry, *shortlist]
            for other in list(self._healthy_timings):
                if other != case and other.on_one_switch == case.on_one_switch:
                    del self._healthy_timings[other]

    def _compute_missing(
        self, cache: dict[Key, T | InputError], calls: Mapping[Key, Callable[[], T]]
    ) -> None:
        """Makes the calls whose keys the cache lacks, and stores their results or their errors."""
        keys = [key for key in calls if key not in cache]
        attempts = [partial(_result_or_error, calls[key]) for key in keys]
        if self._executor is None:
            results: Iterable[Any] = on_all_cores(lambda call: call(), attempts, "designs")
        else:
            results = _call_on_executor(self._executor, attempts)
        cache.update(zip(keys, results, strict=True))


def _call_on_executor(executor: Any, calls: Sequence[Callable[[], T]]) -> list[T]:
    results: dict[int, T] = {}
    with Progress("Simulating", len(calls), "designs") as progress:
        for index, future in as_finished(executor, dict(enumerate(calls))):
            results[index] = future.result()
            progress.count(len(results))
    return [results[index] for index in range(len(calls))]


def _result_or_error(call: Callable[[], T]) -> T | InputError:
    try:
        return call()
    except InputError as error:
        # The error is copied, because its traceback would keep the design's whole cluster alive.
        return type(error)(*error.args)


def _split_off_errors(
    outcomes: dict[Key, T | InputError],
) -> tuple[dict[Key, T], dict[Key, InputError]]:
    results = {key: value for key, value in outcomes.items() if not isinstance(value, InputError)}
    errors = {key: value for key, value in outcomes.items() if isinstance(value, InputError)}
    return results, errors


def _price_key(design: CandidateDesign) -> Hashable:
    """The same cabling costs the same under all technologies that use one family of switches."""
    switch_family = technology_of(design.technology).switches if design.technology else None
    return design.cabling, switch_family


def _network_bill(design: CandidateDesign, prices: Prices) -> DesignBill:
    network = cost(design.cluster(), prices=prices)
    return DesignBill(tuple(network.table.select(_BILL_COLUMNS).to_dicts()), network.notes)


def _find_shortlist(case: _PartOnDesign, options: NetworkOptions) -> list[ShortlistedConfig]:
    cluster = options.cluster_of(case.design)
    return case.part.shortlist(cluster, options.settings.for_comparing(cluster))


def _time_fastest(
    case: _PartOnDesign, options: NetworkOptions, shortlist: list[ShortlistedConfig] | InputError
) -> PartTiming:
    if isinstance(shortlist, InputError):
        raise shortlist
    cluster = options.cluster_of(case.design)
    return case.part.fastest_timing(cluster, options.settings.for_comparing(cluster), shortlist)


def _time_damaged(damaged: _DamagedCase, options: NetworkOptions) -> PartTiming:
    healthy = options.cluster_of(damaged.case.design)
    cluster = healthy.fail(share=damaged.faults, seed=options.settings.seed)
    return damaged.case.part.time_with(
        cluster, options.settings.for_comparing(cluster), damaged.config
    )
