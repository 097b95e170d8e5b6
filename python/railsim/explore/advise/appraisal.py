"""What one design costs and delivers."""

from typing import Any

import numpy as np

from railsim._base.columns import floats
from railsim._base.display import in_one_cell
from railsim._base.errors import InputError
from railsim._base.units import format_dollars, format_watts
from railsim.explore.advise.designs import Candidate
from railsim.explore.advise.requirements import Requirements
from railsim.explore.compare import plan_label
from railsim.fabric import Cluster
from railsim.pricing import cost
from railsim.reliability.long_runs import expected_goodput
from railsim.training import Model, Step, train_step
from railsim.training.analytic.coverage import has_closed_form
from railsim.training.search.ranking import best_step
from railsim.training.steps import ESTIMATE
from railsim.workloads import Settings

Bill = list[dict[str, Any]]


def appraise(candidate: Candidate, needs: Requirements) -> dict[str, Any]:
    """A row of the advisor's table. An `InputError` says why the design is not feasible."""
    whole, bill, price_notes = _largest_within_limits(candidate, needs)
    cluster = whole.fail(share=needs.faults, seed=needs.settings.seed) if needs.faults else whole
    if needs.jobs:
        figures = needs.jobs.on(cluster, needs.settings.fair_to(cluster))
        amount, unit = needs.jobs.jobs.work.sum(), 3600
    else:
        figures, amount, unit = _training(whole, cluster, needs), needs.tokens, 1
    pace, (dollars, watts) = figures.pop("pace"), _totals(bill)
    notes = dict.fromkeys([*figures.pop("notes"), *price_notes])
    electricity = needs.ownership.electricity(watts)
    return {
        "design": str(candidate),
        "network": candidate.network,
        "domain": candidate.domain.name,
        "gpus": cluster.n_gpus,
        "radix": candidate.radix,
        "nic_bandwidth": candidate.domain.nic_bandwidth,
        "oversubscription": candidate.oversubscription,
        "plan": figures.pop("plan", None),
        "dollars": dollars,
        "watts": watts,
        "time_to_train": float(amount / pace),
        "goodput": figures.pop("goodput"),
        needs.measure: needs.ownership.seconds * pace / unit / (dollars + electricity),
        **figures,
        "network_dollars": dollars - bill[0]["dollars"],
        "electricity_dollars": electricity,
        "bill": bill,
        "notes": in_one_cell(tuple(notes)),
        "planes": candidate.planes,
        "pod": candidate.pod,
        "rails": candidate.rails,
        "technology": cluster.technology,
        "routing": needs.settings.fair_to(cluster).routing_on(cluster),
    }


def _training(whole: Cluster, cluster: Cluster, needs: Requirements) -> dict[str, Any]:
    """The figures of one job that has the cluster to itself. `pace` is in tokens a second."""
    steps = [_best_step(whole, cluster, needs, model) for model, _ in needs.mix]
    seconds = floats(
        [share / step.tokens_per_second for (_, share), step in zip(needs.mix, steps, strict=True)]
    )
    per_token = float(
        (seconds / [expected_goodput(whole, step.plan.n_gpus) for step in steps]).sum()
    )
    return {
        "pace": 1 / per_token,
        "plan": "; ".join(plan_label(step.plan) for step in steps),
        "goodput": float(seconds.sum() / per_token),
        "mfu": float(np.average([step.mfu for step in steps], weights=seconds)),
        "notes": [note for step in steps for note in step.notes],
    }


def _best_step(whole: Cluster, cluster: Cluster, needs: Requirements, model: Model) -> Step:
    """The closed form picks a plan for the healthy cluster, and the engine times it."""
    batch, method = needs.global_batch, needs.method
    if has_closed_form(whole):
        best = best_step(whole, model, global_batch=batch, method=ESTIMATE)
        # The closed form flatters ZeRO 2 and 3, so the engine tries their rivals too.
        if method == "simulate" and best.plan.zero > 1:
            best = best_step(whole, model, global_batch=batch)
    else:
        best, method = best_step(whole, model, global_batch=batch), "simulate"
    settings = needs.settings.fair_to(cluster)
    # The search has timed its pick with the default settings. Only a sprayed time has no seed.
    is_as_searched = settings.routing_on(cluster) == Settings().routing_on(cluster) == "spray"
    if is_as_searched and (best.method, cluster) == (method, whole):
        return best
    options: dict[str, Any] = {"routing": settings.routing, "seed": settings.seed}
    return train_step(cluster, model, best.plan, method=method, **options)


def _largest_within_limits(
    candidate: Candidate, needs: Requirements
) -> tuple[Cluster, Bill, tuple[str, ...]]:
    """The cluster, its bill, and what the network's prices rest on."""
    refusal = f"One {candidate.domain.name} domain is more than the GPUs or the budget allow."
    for gpus in candidate.sizes(needs):
        bill = needs.ownership.servers(candidate.domain, gpus)
        # The servers alone rule out most sizes, before any fabric is built.
        if _is_within(bill, needs):
            cluster = candidate.cluster(gpus, needs)
            network = cost(cluster, prices=needs.prices)
            bill += network.table.select(*bill[0]).to_dicts()
            if _is_within(bill, needs):
                return cluster, bill, network.notes
        dollars, watts = _totals(bill)
        refusal = (
            f"{gpus:,} GPUs need at least {format_dollars(dollars)} and {format_watts(watts)}. "
            f"Raise {'budget' if dollars > needs.budget else 'power_cap'}, or ask for fewer GPUs."
        )
    raise InputError(refusal)


def _totals(bill: Bill) -> tuple[float, float]:
    return sum(line["dollars"] for line in bill), sum(line["watts"] for line in bill)


def _is_within(bill: Bill, needs: Requirements) -> bool:
    dollars, watts = _totals(bill)
    return dollars <= needs.budget and watts <= needs.power_cap
