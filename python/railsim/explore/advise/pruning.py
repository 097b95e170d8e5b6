"""Finds the best design by branch and bound, and times only the designs that could win.

No network runs a workload faster than a single switch that joins all the GPUs. That time and a
design's price give a ceiling on the design's output per dollar. Designs are timed from the highest
ceiling down, until no ceiling is left above the best output per dollar that has been found.

For example, let the workload take 100 s on one switch, and let three designs cost 10, 11 and 13.
Their ceilings are 1/1000, 1/1100 and 1/1300. If the first takes 115 s, it reaches 1/1150. The
second could still beat that and is timed, but the third cannot and is never timed.
"""

from collections.abc import Iterable
from typing import NamedTuple

from railsim._base.progress import Progress
from railsim.explore.advise.candidates import CandidateDesign, ServerChoice
from railsim.explore.advise.evaluation import (
    DesignBill,
    DesignEvaluation,
    lifetime_dollars,
    work_for_a_dollar,
)
from railsim.explore.advise.evaluator import DesignEvaluator, DesignRefusals
from railsim.explore.advise.inputs import ScenarioInputs
from railsim.hardware.technology import technology_of

# A search of up to this many designs times them all.
_MAX_UNPRUNED_DESIGNS = 24
# Flows that meet in another order can finish a little sooner, so a bound is lowered by this share.
_SLACK = 0.005
# The tuner has more algorithms for a flat network, and one of them has beaten the bound by 0.6%.
_FLAT_SLACK = 0.01
_FIRST_BATCH_SIZE = 4
# A larger flat network takes seconds to route, so it is timed only if it could win.
_MAX_QUICK_FLAT_GPUS = 4096


class Ranking(NamedTuple):
    """The outcome of the search. Every design is in exactly one of the fields."""

    evaluations: list[DesignEvaluation]
    """The designs that were timed, the best first."""
    ceilings: dict[CandidateDesign, float]
    """The designs that could not win, with the most output per dollar that each could have."""
    refusals: DesignRefusals


def rank_designs(
    designs: list[CandidateDesign],
    inputs: ScenarioInputs,
    evaluator: DesignEvaluator,
    *,
    prune: bool,
) -> Ranking:
    if not prune or len(designs) <= _MAX_UNPRUNED_DESIGNS:
        evaluations, refusals = evaluator.evaluate(designs, inputs)
        return Ranking(evaluations, {}, refusals)
    with Progress("Trying designs", len(designs), "designs") as progress:
        return _BranchAndBound(designs, inputs, evaluator).run(progress)


class _BranchAndBound:
    def __init__(
        self, designs: list[CandidateDesign], inputs: ScenarioInputs, evaluator: DesignEvaluator
    ) -> None:
        self._designs = designs
        self._inputs = inputs
        self._evaluator = evaluator
        self._designs_by_servers: dict[ServerChoice, list[CandidateDesign]] = {}
        for design in designs:
            self._designs_by_servers.setdefault(design.servers, []).append(design)

    def run(self, progress: Progress) -> Ranking:
        # Each kind of server is timed on its simplest network, so that the table shows them all.
        tried = {design for design in self._designs if design.user_cluster}
        tried |= {min(group, key=_simplest_first) for group in self._designs_by_servers.values()}
        batch_size = _FIRST_BATCH_SIZE
        while True:
            in_order = [design for design in self._designs if design in tried]
            evaluations, refusals = self._evaluator.evaluate(in_order, self._inputs)
            best = next((entry for entry in evaluations if entry.runs_everything), None)
            to_beat = best.output_per_dollar if best else 0.0
            ceilings, infeasible = self._ceilings(evaluations, tried, to_beat)
            contenders = [design for design, ceiling in ceilings.items() if ceiling > to_beat]
            progress.count(len(self._designs) - len(contenders))
            batch = [design for design in self._designs_to_compare(best) if design in ceilings]
            if not batch:
                batch = _most_promising(contenders, ceilings, batch_size)
                batch_size *= 2
            if not batch:
                return Ranking(evaluations, ceilings, refusals | infeasible)
            tried.update(batch)

    def _ceilings(
        self, timed: list[DesignEvaluation], tried: set[CandidateDesign], to_beat: float
    ) -> tuple[dict[CandidateDesign, float], DesignRefusals]:
        """Returns the ceilings of the untried designs, and those of them that prove infeasible.

        Pricing a network takes time, so it is skipped if the design would lose with a free network.
        """
        inputs = self._inputs
        evaluator = self._evaluator
        on_one_switch = [group[0].on_one_switch for group in self._designs_by_servers.values()]
        performances, cannot_run = evaluator.performances(on_one_switch, inputs)
        bound_by_servers = {
            design.servers: performance.seconds for design, performance in performances.items()
        }
        # The same cables are no faster under any other technology than under one that sprays.
        bound_by_cabling: dict[CandidateDesign, float] = {}
        spraying_is_a_bound = not inputs.faults and not evaluator.options.settings.routing
        for evaluation in timed:
            servers = evaluation.design.servers
            seconds = evaluation.performance.seconds
            bound_by_servers[servers] = min(seconds, bound_by_servers.get(servers, seconds))
            if spraying_is_a_bound and not _is_hashed(evaluation.design):
                bound_by_cabling[evaluation.design.cabling] = seconds

        def ceiling_of(design: CandidateDesign, network_bill: DesignBill) -> float:
            seconds = bound_by_cabling.get(design.cabling, bound_by_servers[design.servers])
            seconds *= 1 - (_FLAT_SLACK if design.is_flat else _SLACK)
            dollars = lifetime_dollars(network_bill.with_servers(design, inputs), inputs)
            return work_for_a_dollar(seconds, dollars, inputs)

        ceilings = {}
        refusals = {}
        free_network = DesignBill()
        for design in self._designs:
            if design in tried:
                continue
            if design.servers in bound_by_servers:
                ceilings[design] = ceiling_of(design, free_network)
            else:
                refusals[design] = cannot_run[design.on_one_switch]
        worth_pricing = [design for design, ceiling in ceilings.items() if ceiling > to_beat]
        bills, cannot_be_built = evaluator.network_bills(worth_pricing, inputs.prices)
        ceilings |= {design: ceiling_of(design, bill) for design, bill in bills.items()}
        for design in cannot_be_built:
            del ceilings[design]
        return ceilings, refusals | cannot_be_built

    def _designs_to_compare(self, best: DesignEvaluation | None) -> list[CandidateDesign]:
        """Lists the simplest design of each network and of each technology, for the best's servers.

        These are timed even if they cannot win, so that the table shows what each choice costs.
        """
        if best is None:
            return []
        quick_to_time = [
            design
            for design in sorted(self._designs_by_servers[best.design.servers], key=_simplest_first)
            if not design.is_flat or design.gpus <= _MAX_QUICK_FLAT_GPUS
        ]
        return [
            *_first_of_each(quick_to_time, "network"),
            *_first_of_each(quick_to_time, "technology"),
        ]


def _most_promising(
    contenders: list[CandidateDesign], ceilings: dict[CandidateDesign, float], count: int
) -> list[CandidateDesign]:
    """Picks the next designs to time, by their ceilings.

    Only one design of each cabling is picked, because its time may rule out the others. Flat
    networks are slow to time, so they wait until no Clos is left.
    """
    eligible = [design for design in contenders if not design.is_flat] or contenders
    highest_first = sorted(eligible, key=lambda design: (-ceilings[design], _is_hashed(design)))
    return _first_of_each(highest_first, "cabling")[:count]


def _first_of_each(designs: Iterable[CandidateDesign], attribute: str) -> list[CandidateDesign]:
    """Keeps the first design that has each value of an attribute."""
    first_by_value: dict[object, CandidateDesign] = {}
    for design in designs:
        first_by_value.setdefault(getattr(design, attribute), design)
    return list(first_by_value.values())


def _simplest_first(design: CandidateDesign) -> tuple[float, ...]:
    """Sorts by oversubscription, then by tiers and planes, and puts spraying before hashing."""
    return design.oversubscription, design.tiers, design.planes, _is_hashed(design)


def _is_hashed(design: CandidateDesign) -> bool:
    return design.technology is not None and technology_of(design.technology).routing == "ecmp"
