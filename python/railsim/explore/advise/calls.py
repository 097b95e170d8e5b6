"""`advise`."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import polars as pl

from railsim._base.checks import finite_number, one_of, true_or_false, whole_number
from railsim._base.choices import (
    FlatNetworkName,
    JobPlacement,
    NetworkName,
    RelayRule,
    RoutingName,
    TechnologyName,
    TrainingPrecision,
)
from railsim._base.errors import InputError
from railsim._base.progress import Progress
from railsim.explore.advise.activities.activity import Activity
from railsim.explore.advise.activities.mix import (
    HOUR,
    Mix,
    Models,
    check_models,
    check_shares,
)
from railsim.explore.advise.activities.serving import Serving, ServingLike
from railsim.explore.advise.activities.sharing import Sharing
from railsim.explore.advise.activities.training import MAX_SIMULATED_GPUS, USUAL_BATCH, Training
from railsim.explore.advise.advice import Advice
from railsim.explore.advise.brief import Brief, Conditions, Limits
from railsim.explore.advise.proposals import Proposal
from railsim.explore.advise.pruning import ranked
from railsim.explore.advise.result import Designs
from railsim.explore.advise.scenarios import played_out
from railsim.explore.advise.sizing import MAX_ADVISED_GPUS, sizes_of, within_limits
from railsim.explore.advise.space import Space
from railsim.explore.advise.study import Refusals, Study
from railsim.explore.advise.tiers import tier_advice
from railsim.explore.executors import check_executor
from railsim.fabric import Cluster
from railsim.fabric.graph import check_relay
from railsim.hardware.catalogue import Domain
from railsim.hardware.technology import check_queue_pairs
from railsim.llm.plan import MAX_BATCH, PRECISIONS
from railsim.pricing import PricesLike, load_prices
from railsim.pricing.ownership import Ownership
from railsim.tenancy.jobs import JobsLike
from railsim.tenancy.reference import work_unit_of
from railsim.workloads import Settings


@Progress("Trying designs")
def advise(
    model: Models | None = None,
    *,
    serving: ServingLike | None = None,
    jobs: JobsLike | None = None,
    shares: Mapping[str, float] | None = None,
    gpus: int | None = None,
    budget: float | None = None,
    power_cap: float | None = None,
    global_batch: int | None = None,
    precision: TrainingPrecision | None = None,
    tokens: float = 1e12,
    placement: JobPlacement = "packed",
    draws: int = 3,
    networks: Iterable[NetworkName | FlatNetworkName | Cluster] | None = None,
    domains: Iterable[str | Domain] | None = None,
    radixes: Iterable[int] | None = None,
    nic_bandwidths: Iterable[float | str] | None = None,
    oversubscriptions: Iterable[float] | None = None,
    planes: Iterable[int] | None = None,
    pods: Iterable[int | None] | None = None,
    rails: Iterable[int | None] | None = None,
    technology: TechnologyName | Iterable[TechnologyName] | None = None,
    queue_pairs: int | None = None,
    relay: RelayRule | None = None,
    routing: RoutingName | None = None,
    faults: float = 0.0,
    seed: int = 0,
    prices: PricesLike = None,
    gpu_dollars: float | Mapping[str, float] | None = None,
    dollars_per_kwh: float = 0.10,
    years: float = 4,
    prune: bool = True,
    executor: Any = None,
) -> Designs:
    """Finds the design that does the most of a workload for a dollar, and tests that answer.

    Each choice of design takes one value or a list. Unset, it ranges over what can be bought.

    Args:
        model: To train: one, a list, or a dict of each model's share of the tokens.
        serving: A model to serve, or a dict with its `model` and any of `requests`, `ttft`, `tpot`,
            `software`, `precision` and `kv_precision`, as in `best_deployments`.
        jobs, placement: Jobs that share the cluster, as in `tenants`.
        shares: Of the time, by "training", "serving" and "jobs". By default they are equal.
        gpus, budget: Give either or both. A budget, in dollars, buys the GPUs and the network.
        power_cap: In watts, for both too.
        global_batch: Sequences a step. By default 4,096, or a near count that suits the GPUs.
        precision: By default FP8, but BF16 for training on a GPU with no FP8 units.
        tokens: How many `time_to_train` is for.
        draws: How often the jobs are played, each time in another order.
        networks: "rail-only", "rail-optimized", "fat-tree", "zcube" or "dragonfly", or clusters of
            your own to try as they are.
        domains: By default the DGX H100 and B200, and the GB200 and GB300 NVL72.
        radixes, nic_bandwidths: By default those of the switches on sale, and each server's own.
        oversubscriptions, planes, pods, rails: With a pod, the oversubscription is that above it.
        technology, queue_pairs: As in `rail_only`. Unset, your own clusters keep theirs.
        faults: The share of the network's parts that are dead at any time, as in `Cluster.fail`.
        prices: Of the network, as in `cost`.
        gpu_dollars: For each GPU with its share of the server. A dict sets it by type.
        dollars_per_kwh, years: The electricity, and the life over which the output is counted.
        prune: Whether to leave untimed the designs that could not win.
        executor: Where to price and time the designs, as in `sweep`.

    Returns:
        A table of the designs that were timed, best first. The first row's `why` gives the verdict.
        It also has `chart()`, `to_html(path)`, `cluster()`, `settings()`, `scenarios` and
        `ruled_out`.

    Example:
        >>> designs = rs.advise("llama3-8b", gpus=128, global_batch=128, domains="dgx-h100")
        >>> designs.cluster().n_gpus, designs["idle_gpus"][0]
        (128, 0)
    """
    priced, ownership = load_prices(prices), Ownership.checked(gpu_dollars, dollars_per_kwh, years)
    choices = {"networks": networks, "domains": domains, "technology": technology}
    choices |= {"radixes": radixes, "nic_bandwidths": nic_bandwidths}  # type: ignore[dict-item]
    shapes = {
        "oversubscriptions": oversubscriptions,
        "planes": planes,
        "pods": pods,
        "rails": rails,
    }
    space = Space.checked({**choices, **shapes}, priced)
    if gpus is None and budget is None and space.networks:
        raise InputError("How large a cluster? Give gpus, or a budget in dollars.")
    limits = Limits(
        gpus=None if gpus is None else whole_number("gpus", gpus, most=MAX_ADVISED_GPUS),
        budget=math.inf if budget is None else finite_number("budget", budget, positive=True),
        power_cap=math.inf
        if power_cap is None
        else finite_number("power_cap", power_cap, positive=True),
    )
    if jobs is None and isinstance(model, pl.DataFrame):
        model, jobs = None, model
    narrowed = None if precision is None else one_of("precision", precision, PRECISIONS)
    batch = whole_number(
        "global_batch", USUAL_BATCH if global_batch is None else global_batch, most=MAX_BATCH
    )
    tokens, method = (
        finite_number("tokens", tokens, least=1, most=1e30),
        _method(space, limits, ownership),
    )
    amounts: dict[Activity, float] = {}
    for shape, share in check_models(model).items() if model is not None else ():
        amounts[Training(shape, batch, narrowed, method, global_batch is None)] = share * tokens
    if serving is not None:
        amounts[Serving.checked(serving, narrowed)] = tokens
    if jobs is not None:
        first = space.domains[0] if space.networks else space.own[0].domain
        sharing = Sharing.checked(jobs, placement, draws, first)
        amounts[sharing] = float(sharing.jobs.work.sum())
    brief = Brief(
        _mix_of(amounts, shares), finite_number("faults", faults, most=1), priced, ownership
    )
    settings = Settings.checked(routing, seed)
    conditions = Conditions(check_relay(relay), check_queue_pairs(queue_pairs), settings)
    study = Study(conditions, check_executor(executor))
    return Designs(_advice(space, limits, brief, study, prune=true_or_false("prune", prune)))


def _advice(space: Space, limits: Limits, brief: Brief, study: Study, *, prune: bool) -> Advice:
    proposals, too_dear = within_limits(space, limits, brief, study)
    if not proposals:
        raise _nothing_is_feasible(too_dear)
    if len(brief.mix.shares) > 1:
        brief = replace(brief, mix=_balanced(proposals, brief, study))
    ranking = ranked(proposals, brief, study, prune=prune)
    ranking = ranking._replace(refusals=ranking.refusals | too_dear)
    if not ranking.appraisals:
        raise _nothing_is_feasible(ranking.refusals)
    if lacking := ranking.appraisals[0].performance.never_placed:
        raise InputError(
            f"No design runs the whole workload: the best can never place {lacking:,} of the jobs. "
            "rs.tenants says why. Try other networks, or leave those jobs out."
        )
    finalists, scenarios = played_out(ranking.appraisals, study)
    advice_on_tiers = tier_advice(ranking.appraisals[0], space, study)
    return Advice(ranking, finalists, scenarios, advice_on_tiers, study.conditions, limits)


def _method(space: Space, limits: Limits, ownership: Ownership) -> str:
    """How steps are timed. It is the same for all the designs."""
    sizes = [one.gpus for one in space.own]
    for domain in space.domains if space.networks else ():
        sizes += sizes_of(domain, limits, ownership)
    return "simulate" if max(sizes, default=0) <= MAX_SIMULATED_GPUS else "analytic"


def _mix_of(amounts: dict[Activity, float], shares: Mapping[str, float] | None) -> Mix:
    if not amounts:
        raise InputError(
            "What will it run? Give a model to train, one for serving, or jobs such as rs.job_mix "
            "draws."
        )
    by_kind = check_shares(shares, [*dict.fromkeys(one.kind for one in amounts)])
    kept = {one: amount for one, amount in amounts.items() if one.kind in by_kind}
    if isinstance(first := next(iter(kept)), Sharing):
        unit = work_unit_of(first.reference.cluster.domain)
        return Mix(kept, by_kind, kept[first] / HOUR, unit)
    return Mix(kept, by_kind, sum(kept.values()))


def _balanced(proposals: list[Proposal], brief: Brief, study: Study) -> Mix:
    """The shares hold on the first servers that can run the whole workload, at their best."""
    references = [*dict.fromkeys(one.at_best for one in proposals)]
    performances, refusals = study.performances(references, replace(brief, faults=0.0))
    if not performances:
        raise _nothing_is_feasible(refusals)
    reference, performance = next(iter(performances.items()))
    seconds = {
        activity: float(timing.seconds.mean() / timing.goodput)
        for activity, timing in performance.timings.items()
    }
    return brief.mix.balanced(seconds, reference.gpus, work_unit_of(reference.domain))


def _nothing_is_feasible(refusals: Refusals) -> InputError:
    """A flat network's refusal is seldom the one that the user needs to hear."""
    reasons = [str(refusals[one]) for one in sorted(refusals, key=lambda one: one.is_flat)]
    nothing = "One domain is more than the GPUs or the budget allow. Raise those."
    return InputError(f"No design is feasible. {[*reasons, nothing][0]}")
