"""Holds all that the advisor found, and writes the sentences of its verdict."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from railsim._base.units import format_dollars, format_gigabits
from railsim.explore.advise.break_even import describe_break_even_prices
from railsim.explore.advise.candidates import CandidateDesign
from railsim.explore.advise.evaluation import DesignEvaluation
from railsim.explore.advise.inputs import NetworkOptions, SizeLimits
from railsim.explore.advise.margins import (
    COVERAGE,
    Margin,
    error_of_a_difference,
    error_of_a_time,
    margin_between,
)
from railsim.explore.advise.pruning import Ranking
from railsim.explore.advise.scenarios import (
    ADJUSTED_BATCH,
    Scenario,
    best_with_full_spine,
    main_rival,
)
from railsim.explore.advise.workload.serving import ServingPart
from railsim.explore.advise.workload.training import TrainingPart
from railsim.hardware import domain, domain_names

# A scenario's other winner is reported if its lead is beyond the error, or is larger than this.
_NOTABLE_LEAD = 0.01


@dataclass(frozen=True, eq=False)
class Advice:
    """The ranking and the scenarios. In the verdict's sentences, "it" is the first design."""

    ranking: Ranking
    finalists: list[CandidateDesign]
    scenarios: list[Scenario]
    """The first scenario changes nothing."""
    tier_saving: str | None
    """A sentence on how a few GPUs fewer would save a tier of switches, if they would."""
    options: NetworkOptions
    limits: SizeLimits

    @property
    def first(self) -> DesignEvaluation:
        """The design that does the most for a dollar."""
        return self.ranking.evaluations[0]

    @property
    def recommendation(self) -> str:
        """Names the first design. If another wins in some scenario, it names the safest too."""
        design = self.first.design
        subject = f"{design}, with {design.gpus:,} GPUs,"
        if len(self._feasible) == 1:
            return f"{subject} is the only design that runs the whole workload."
        mix = self.first.inputs.mix
        claim = f"{subject} {mix.winning_claim} for a dollar."
        lost = [scenario for scenario in self.scenarios if _is_notable(scenario.behind(design))]
        if not lost:
            n_changes = len(self.scenarios) - 1
            return f"{claim} That answer holds under all {n_changes} changes that were tried."
        lost.sort(key=lambda scenario: -scenario.behind(design).likely)
        changes = _join_with_or([f"with {scenario.change}" for scenario in lost])
        safest, worst_case = _safest_design(self.finalists, self.scenarios)
        if safest == design:
            safety = f"Even so, the first design is the safest choice, and is {worst_case}."
        else:
            safety = f"The safest choice is {safest}, which is {worst_case}."
        return f"{claim} Another design wins {changes}. {safety}"

    @property
    def margin(self) -> str | None:
        """States the first design's lead over its main rival, and over the best full spine."""
        first, *others = self._feasible
        if not others:
            return None
        rival = main_rival(self._feasible)
        lead = margin_between(first, rival)
        if lead.is_clear:
            sentences = [f"It leads {rival} by {lead}, which is beyond the model's error."]
        else:
            sentences = [
                f"It ties with {rival}, as its lead of {lead} is within the model's error."
            ]
        full_spine = best_with_full_spine(self._feasible)
        if full_spine and full_spine not in (first, rival):
            lead = margin_between(first, full_spine)
            sentences.append(f"It leads the best design with a full spine by {lead}.")
        variants = others[: others.index(rival)]
        if n_ties := sum(not margin_between(first, variant).is_clear for variant in variants):
            sentences.append(
                f"It also ties with {n_ties} {'variant' if n_ties == 1 else 'variants'} of the "
                "same network on the same servers."
            )
        return " ".join(sentences)

    @property
    def cautions(self) -> list[str]:
        """Says what the buyer could do better, and what may not work as it is sold."""
        cautions = [
            self._caution_on_other_servers(),
            self._caution_on_safest_network(),
            self._caution_on_idle_gpus(),
            self.tier_saving,
            *self._cautions_on_availability(),
        ]
        return [caution for caution in cautions if caution]

    @property
    def how_models_run(self) -> list[str]:
        """Says how the first design trains or serves each model."""
        sentences = []
        for part, timing in self.first.performance.timings.items():
            if isinstance(part, TrainingPart | ServingPart):
                how = f"{part.model.name} in {timing.config.precision.upper()} as {timing.label}"
                if isinstance(part, TrainingPart):
                    batch = timing.config.global_batch
                    sentences.append(f"It trains {how}, with a batch of {batch:,}.")
                else:
                    sentences.append(f"It serves {how}.")
        return sentences

    @property
    def scenario_outcomes(self) -> dict[str, str]:
        """Says how the first design fares after each change, in words that can follow "it"."""
        return {scenario.change: self._outcome_in(scenario) for scenario in self.scenarios[1:]}

    @property
    def break_even_prices(self) -> list[str]:
        """Says at which prices another design would win."""
        return list(describe_break_even_prices(self._feasible)) if len(self._feasible) > 1 else []

    @property
    def method(self) -> list[str]:
        """Says what was searched, and what the ranges mean."""
        n_timed = len(self.ranking.evaluations)
        n_pruned = len(self.ranking.ceilings)
        n_refused = len(self.ranking.refusals)
        paragraphs = [
            f"Of {n_timed + n_pruned + n_refused:,} designs, {n_timed:,} were timed, {n_pruned:,} "
            f"would lose even at the best time that they could reach, and {n_refused:,} cannot be "
            "built, exceed a limit or cannot run the workload.",
            f"The ranges allow for an error of {error_of_a_difference():.0%} in the difference "
            f"between two networks' times, and of {error_of_a_time(self.first):.0%} in the whole "
            f"time where the GPUs differ. That covers {COVERAGE:.0%} of the model's errors against "
            "published runs.",
        ]
        mix = self.first.inputs.mix
        if "jobs" not in mix.shares:
            paragraphs.append(
                "This advice is for one job that has the network to itself. For a shared cluster, "
                "give the advisor a table of jobs."
            )
        if any(
            isinstance(part, TrainingPart) and part.method == "analytic" for part in mix.amounts
        ):
            paragraphs.append(
                "At this size, training steps are timed by the closed form, in which collectives "
                "never compete for a link."
            )
        return paragraphs

    def why(self, evaluation: DesignEvaluation) -> str:
        """Writes a design's `why`, which is the verdict or a comparison with the first design."""
        if evaluation is self.first:
            return self._verdict()
        if not evaluation.runs_everything:
            return f"It can never place {evaluation.performance.never_placed:,} of the jobs."
        extra_dollars = evaluation.lifetime_dollars / self.first.lifetime_dollars - 1
        extra_time = evaluation.performance.seconds / self.first.performance.seconds - 1
        return (
            f"Compared with the first design, it costs {_more_or_less(extra_dollars)}, electricity "
            f"included, and takes {_more_or_less(extra_time)} time."
        )

    @property
    def _feasible(self) -> list[DesignEvaluation]:
        """The timed designs that run the whole workload, the best first."""
        return self.scenarios[0].evaluations

    def _verdict(self) -> str:
        outcomes = self.scenario_outcomes
        lines = [
            self.recommendation,
            self.margin,
            *self.cautions,
            *self.how_models_run,
            *(f"With {change}, it {outcome}." for change, outcome in outcomes.items()),
            *self.break_even_prices,
            *self.method,
            " ".join(self.first.notes),
        ]
        return "\n".join(filter(None, lines))

    def _outcome_in(self, scenario: Scenario) -> str:
        best = scenario.evaluations[0]
        first_design = scenario.evaluation_of(self.first.design)
        if first_design is None:
            return f"cannot run the workload, but {best} can"
        if first_design is not best:
            return f"trails {best} by {margin_between(best, first_design)}"
        if len(scenario.evaluations) == 1:
            return "is the only finalist that runs the workload"
        rival = main_rival(scenario.evaluations)
        return f"leads {rival} by {margin_between(first_design, rival)}"

    def _caution_on_idle_gpus(self) -> str | None:
        design = self.first.design
        idle = self.first.performance.idle_gpus
        if not idle:
            return None
        price = format_dollars(self.first.gpu_dollars * idle / design.gpus)
        caution = f"{idle:,} of its {design.gpus:,} GPUs stand idle, and they cost {price}."
        for scenario in self.scenarios:
            adjusted = scenario.evaluation_of(design) if scenario.change == ADJUSTED_BATCH else None
            if adjusted and (still_idle := adjusted.performance.idle_gpus) < idle:
                batch = adjusted.performance.choices["global_batch"]
                caution += f" A batch of {batch:,} would leave {still_idle:,} idle."
        return caution

    def _caution_on_other_servers(self) -> str | None:
        """Reports a tie with other servers, unless `margin` already names that design."""
        first, *others = self._feasible
        other = next(
            (entry for entry in others if entry.design.domain != first.design.domain), None
        )
        if other is None or other is main_rival(self._feasible):
            return None
        lead = margin_between(first, other)
        if lead.is_clear:
            return None
        return f"The choice of servers is too close to call: it leads {other} by {lead}."

    def _caution_on_safest_network(self) -> str | None:
        """Names the safest network for the first design's servers, if the safest design has others.

        The buyer may have settled on the servers already.
        """
        servers = self.first.design.servers
        same_servers = [design for design in self.finalists if design.servers == servers]
        safest_of_all, _ = _safest_design(self.finalists, self.scenarios)
        if len(same_servers) <= 1 or safest_of_all in same_servers:
            return None
        restricted = filter(None, (scenario.restricted_to(servers) for scenario in self.scenarios))
        safest, worst_case = _safest_design(same_servers, list(restricted))
        return f"If you keep these servers, the safest network is {safest}, which is {worst_case}."

    def _cautions_on_availability(self) -> Iterator[str]:
        """Warns where the design needs software or hardware beyond what ships."""
        design = self.first.design
        servers = design.domain
        if design.network == "rail-only" and design.gpus > servers.size:
            yield (
                "Rail-only needs NCCL_CROSS_NIC=0, and NCCL's maintainers do not guarantee that "
                "NCCL keeps to the rails even then."
            )
        if self.options.relay in ("domain", "job"):
            yield (
                f"This answer assumes relay={self.options.relay!r}, under which more GPUs forward "
                "traffic between rails than NCCL would use."
            )
        if design.is_flat:
            yield f"No measurement backs a {design.network}, and it needs custom routing."
        if servers.name in domain_names():
            as_sold = domain(servers.name).nic_bandwidth
            if as_sold != servers.nic_bandwidth:
                yield (
                    f"The {servers.name} is sold with NICs of {format_gigabits(as_sold)}. Check "
                    f"that you can buy it with NICs of {format_gigabits(servers.nic_bandwidth)}."
                )


def _safest_design(
    finalists: list[CandidateDesign], scenarios: list[Scenario]
) -> tuple[CandidateDesign, str]:
    """Returns the design whose worst scenario is the least bad, and words for how bad that is."""
    worst_margin = {
        design: max(scenario.behind(design).likely for scenario in scenarios)
        for design in finalists
    }
    safest = min(worst_margin, key=worst_margin.__getitem__)
    # The margin is rounded up, so that "never more than" is true.
    tenths_of_a_percent = math.ceil(1000 * worst_margin[safest] - 1e-6)
    if not tenths_of_a_percent:
        return safest, "never behind in any scenario"
    return safest, f"never more than {tenths_of_a_percent / 10}% behind the best in any scenario"


def _is_notable(behind: Margin) -> bool:
    """Designs that are nearly equal trade places at any change, which is not worth reporting."""
    return behind.is_clear or behind.likely > _NOTABLE_LEAD


def _join_with_or(phrases: list[str]) -> str:
    *leading, last = phrases
    return f"{', '.join(leading)} or {last}" if leading else last


def _more_or_less(share: float) -> str:
    if abs(share) < 5e-4:
        return "the same"
    return f"{abs(share):.1%} {'more' if share > 0 else 'less'}"
