"""Runs the finalists again under plausible changes of the workload, the faults and the prices."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from railsim._base.choices import JobKind, JobPlacement
from railsim._base.threads import on_all_cores
from railsim.explore.advise.candidates import CandidateDesign, ServerChoice
from railsim.explore.advise.evaluation import DesignEvaluation
from railsim.explore.advise.evaluator import DesignEvaluator
from railsim.explore.advise.inputs import ScenarioInputs
from railsim.explore.advise.margins import CANNOT_RUN, Margin, margin_between
from railsim.explore.advise.workload.jobs import JobsPart
from railsim.explore.advise.workload.part import WorkloadPart
from railsim.explore.advise.workload.training import MAX_SIMULATED_GPUS, TrainingPart
from railsim.pricing.prices import price_list
from railsim.tenancy.kinds import default_model

_NO_CHANGE = "the inputs as given"
ADJUSTED_BATCH = "a batch that suits each design's number of GPUs"
# The sizes of these three changes are assumptions.
_DEAD_SHARE = 0.01
_GPU_PRICE_FACTOR = 1.25
_ELECTRICITY_PRICE_FACTOR = 3
# A design with another network or oversubscription is a finalist if it trails by less than this.
_NEAR_RIVAL_MARGIN = 0.05

_PartReplacements = dict[WorkloadPart, WorkloadPart]


class _TimedChange(NamedTuple):
    """A change after which the designs must be timed again."""

    description: str
    replacements: _PartReplacements
    """The new part for each part of the workload that changes."""
    faults: float | None = None
    """The new share of dead parts, if that changes."""


@dataclass(frozen=True, eq=False)
class Scenario:
    """How the designs rank after one change to the inputs."""

    change: str
    """Describes the change, in words that can follow "with"."""
    evaluations: list[DesignEvaluation]
    """The designs that still run the whole workload, the best first. There is at least one."""

    def evaluation_of(self, design: CandidateDesign) -> DesignEvaluation | None:
        return next((entry for entry in self.evaluations if entry.design == design), None)

    def restricted_to(self, servers: ServerChoice) -> "Scenario | None":
        """Keeps only the designs that have these servers, or returns None if there are none."""
        kept = [entry for entry in self.evaluations if entry.design.servers == servers]
        return Scenario(self.change, kept) if kept else None

    def behind(self, design: CandidateDesign) -> Margin:
        """Returns how far a design trails this scenario's winner."""
        evaluation = self.evaluation_of(design)
        return margin_between(self.evaluations[0], evaluation) if evaluation else CANNOT_RUN


def run_scenarios(
    ranked: list[DesignEvaluation], evaluator: DesignEvaluator
) -> tuple[list[CandidateDesign], list[Scenario]]:
    """Returns the finalists and the scenarios. The first scenario changes nothing."""
    ranked = [evaluation for evaluation in ranked if evaluation.runs_everything]
    winner = ranked[0]
    baseline = Scenario(_NO_CHANGE, ranked)
    if len(ranked) == 1:
        return [winner.design], [baseline]

    def rerank(
        change: str, inputs: ScenarioInputs, designs: list[CandidateDesign]
    ) -> Scenario | None:
        evaluations, _ = evaluator.evaluate(designs, inputs)
        feasible = [evaluation for evaluation in evaluations if evaluation.runs_everything]
        return Scenario(change, feasible) if feasible else None

    # Other prices need no new times, so every design that was timed takes part.
    all_timed = [evaluation.design for evaluation in ranked]
    repriced = [rerank(change, inputs, all_timed) for change, inputs in _price_changes(winner)]
    winners_by_price = [scenario.evaluations[0].design for scenario in repriced if scenario]
    finalists = list(dict.fromkeys([*_winner_and_rivals(ranked), *winners_by_price]))

    def retime(change: _TimedChange) -> Scenario | None:
        inputs = _inputs_after(change, winner, evaluator)
        return rerank(change.description, inputs, finalists) if inputs else None

    # No two changes make the same new part, so they can fill the evaluator's cache in parallel.
    changes = [*_workload_changes(ranked, finalists), *_fault_changes(winner)]
    retimed = on_all_cores(retime, changes, "scenarios")
    return finalists, [baseline, *filter(None, [*retimed, *repriced])]


def main_rival(ranked: list[DesignEvaluation]) -> DesignEvaluation:
    """Returns the best design that is more than a variant of the winner, or else the runner-up.

    A variant has the same servers, the same network and the same oversubscription.
    """

    def main_choices(evaluation: DesignEvaluation) -> object:
        design = evaluation.design
        return design.servers, design.network, design.oversubscription

    of_winner = main_choices(ranked[0])
    return next((entry for entry in ranked if main_choices(entry) != of_winner), ranked[1])


def best_with_full_spine(ranked: list[DesignEvaluation]) -> DesignEvaluation | None:
    """Returns the best design that has the winner's GPU on a network that does not block."""
    gpu = ranked[0].design.domain.gpu
    with_same_gpu = (entry for entry in ranked if entry.design.domain.gpu == gpu)
    return next((entry for entry in with_same_gpu if entry.design.has_full_spine), None)


def _winner_and_rivals(ranked: list[DesignEvaluation]) -> Iterator[CandidateDesign]:
    """Yields the winner, and the best design that differs from it in each of the main choices."""
    winner = ranked[0].design
    all_designs = [evaluation.design for evaluation in ranked]
    threshold = (1 - _NEAR_RIVAL_MARGIN) * ranked[0].output_per_dollar
    near_designs = [
        evaluation.design for evaluation in ranked if evaluation.output_per_dollar > threshold
    ]

    def best_with_other(choice: str, designs: list[CandidateDesign]) -> CandidateDesign:
        of_winner = getattr(winner, choice)
        return next((design for design in designs if getattr(design, choice) != of_winner), winner)

    yield winner
    yield best_with_other("cabling", all_designs)
    yield best_with_other("network", near_designs)
    yield best_with_other("oversubscription", near_designs)
    yield best_with_other("servers", all_designs)
    yield main_rival(ranked).design
    if full_spine := best_with_full_spine(ranked):
        yield full_spine.design


def _price_changes(winner: DesignEvaluation) -> Iterator[tuple[str, ScenarioInputs]]:
    """Yields a description of each change of price, and the inputs after that change."""
    inputs = winner.inputs
    paper = price_list("paper")
    shop = price_list("shop")
    if inputs.prices == paper:
        yield "the network at shop prices", replace(inputs, prices=shop)
    elif inputs.prices == shop:
        yield "the network at the Rail-only paper's prices", replace(inputs, prices=paper)

    ownership = inputs.ownership
    gpu = winner.design.domain.gpu.name
    gpu_dollars = {**ownership.gpu_dollars, gpu: ownership.gpu_dollars[gpu] * _GPU_PRICE_FACTOR}
    yield (
        f"{gpu} GPUs that cost {_GPU_PRICE_FACTOR - 1:.0%} more",
        replace(inputs, ownership=replace(ownership, gpu_dollars=gpu_dollars)),
    )
    dollars_per_kwh = ownership.dollars_per_kwh * _ELECTRICITY_PRICE_FACTOR
    yield (
        f"electricity at {_ELECTRICITY_PRICE_FACTOR} times the price",
        replace(inputs, ownership=replace(ownership, dollars_per_kwh=dollars_per_kwh)),
    )


def _fault_changes(winner: DesignEvaluation) -> Iterator[_TimedChange]:
    """Adds faults if the user asked for none, and removes them otherwise."""
    # With faults every collective must be routed, which takes too long on the largest clusters.
    if winner.design.gpus <= MAX_SIMULATED_GPUS:
        faults = 0.0 if winner.inputs.faults else _DEAD_SHARE
        yield _TimedChange(f"{faults:.0%} of the network's parts dead", {}, faults)


def _workload_changes(
    ranked: list[DesignEvaluation], finalists: list[CandidateDesign]
) -> Iterator[_TimedChange]:
    """Yields other batches, another placement of the jobs, and the other kind of model."""
    winner = ranked[0]
    parts = list(winner.inputs.mix.amounts)
    trained = [part for part in parts if isinstance(part, TrainingPart)]
    if trained:
        # All the models that are trained have the same batch.
        batch = max(trained[0].global_batch // 4, 1)
        may_adjust_batch = trained[0].may_adjust_batch
        yield _TimedChange(
            f"a batch of {'about ' if may_adjust_batch else ''}{batch:,}",
            {part: replace(part, global_batch=batch) for part in trained},
        )
        has_idle_gpus = any(
            entry.performance.idle_gpus for entry in ranked if entry.design in finalists
        )
        if has_idle_gpus and not may_adjust_batch:
            yield _TimedChange(
                ADJUSTED_BATCH, {part: replace(part, may_adjust_batch=True) for part in trained}
            )
    for part in parts:
        if isinstance(part, JobsPart):
            placement: JobPlacement = "first_fit" if part.placement == "packed" else "packed"
            yield _TimedChange(
                f"{placement} placement of the jobs", {part: replace(part, placement=placement)}
            )
    if not all(isinstance(part, JobsPart) for part in parts):
        kind: JobKind = "dense" if any(part.model.experts for part in trained) else "moe"
        model = default_model(kind, winner.design.gpus)
        new_part = replace(trained[0], model=model) if trained else TrainingPart(model)
        # The new model replaces all the trained models, or the served model if none is trained.
        replaced = trained or parts[:1]
        yield _TimedChange(f"{model.name} as the model to train", dict.fromkeys(replaced, new_part))


def _inputs_after(
    change: _TimedChange, winner: DesignEvaluation, evaluator: DesignEvaluator
) -> ScenarioInputs | None:
    """Applies a change, or returns None if no network lets the winner's servers run the new parts.

    Each new part gets so much work that it takes the winner's servers, on one switch, as long as
    the old part took the winner. That keeps the parts' shares of the time.
    """
    inputs = winner.inputs
    if change.faults is not None:
        return replace(inputs, faults=change.faults)
    reference = winner.design.on_one_switch
    one_unit_each = replace(inputs.mix, amounts=dict.fromkeys(change.replacements.values(), 1.0))
    performances, _ = evaluator.performances(
        [reference], replace(inputs, mix=one_unit_each, faults=0.0)
    )
    if not performances:
        return None
    amounts: dict[WorkloadPart, float] = {}
    for old_part, amount in inputs.mix.amounts.items():
        new_part = change.replacements.get(old_part, old_part)
        if new_part is not old_part:
            old_seconds = winner.performance.timings[old_part].seconds.mean()
            new_seconds = performances[reference].timings[new_part].seconds.mean()
            amount *= float(old_seconds / new_seconds)
        amounts[new_part] = amounts.get(new_part, 0.0) + amount
    return replace(inputs, mix=replace(inputs.mix, amounts=amounts))
