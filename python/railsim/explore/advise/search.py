"""The search over designs."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from railsim._base.checks import number, one_of, whole
from railsim._base.columns import Bools, Floats
from railsim._base.errors import InputError, TooLargeError
from railsim._base.progress import Progress
from railsim._base.threads import on_all_cores
from railsim.explore.advise.appraisal import appraise
from railsim.explore.advise.designs import Candidate, candidates_of
from railsim.explore.advise.requirements import Models, Requirements, mix_of
from railsim.explore.advise.sensitivity import Row, with_sensitivity
from railsim.explore.advise.shared_use import SharedUse
from railsim.fabric import Cluster
from railsim.fabric.graph import check_relay
from railsim.fabric.topologies.design import NETWORKS
from railsim.hardware.catalogue import Domain
from railsim.hardware.technology import TechnologyName, check_queue_pairs
from railsim.llm.plan import MAX_BATCH
from railsim.pricing import PricesLike, load_prices
from railsim.pricing.ownership import Ownership
from railsim.tenancy.jobs import JobsLike
from railsim.tenancy.placement import PLACEMENTS
from railsim.workloads import RoutingName, Settings

DOMAINS = ("dgx-h100", "dgx-gh200", "dgx-b200")
RADIXES, NIC_BANDWIDTHS, OVERSUBSCRIPTIONS = (64, 128), ("400Gb/s", "800Gb/s"), (1, 3)
_TYPES: dict[str, Any] = dict.fromkeys(["notes", "plan", "technology"], pl.String)
_TYPES |= dict.fromkeys(["pod", "rails"], pl.Int64)
MAX_ADVISED_GPUS = 2**20
# Past this many GPUs the engine takes seconds a design, so the closed form times them all.
_MAX_SIMULATED_GPUS = 100_000


@Progress("Trying designs")
def advise(
    model: Models | None = None,
    *,
    jobs: JobsLike | None = None,
    placement: str = "packed",
    gpus: int | None = None,
    budget: float | None = None,
    power_cap: float | None = None,
    global_batch: int = 4096,
    tokens: float = 1e12,
    networks: Iterable[str | Cluster] = NETWORKS,
    domains: Iterable[str | Domain] = DOMAINS,
    radixes: Iterable[int] = RADIXES,
    nic_bandwidths: Iterable[float | str] = NIC_BANDWIDTHS,
    oversubscriptions: Iterable[float] = OVERSUBSCRIPTIONS,
    planes: Iterable[int] | None = None,
    pods: Iterable[int | None] | None = None,
    rails: Iterable[int | None] | None = None,
    technology: TechnologyName | Iterable[TechnologyName] | None = None,
    queue_pairs: int | None = None,
    relay: str | None = None,
    routing: RoutingName | None = None,
    faults: float = 0.0,
    seed: int = 0,
    prices: PricesLike = None,
    gpu_dollars: float | Mapping[str, float] | None = None,
    dollars_per_kwh: float = 0.10,
    years: float = 4,
) -> pl.DataFrame:
    """Every feasible design with its best plan, the most tokens for a dollar first.

    `pareto` marks the front of `dollars`, `watts`, `time_to_train` and `goodput`. `bill` is each
    design's bill of materials. The first row's `why` defends the choice.

    Args:
        model: one, a list, or a dict of each model's share of the tokens.
        jobs, placement: as in `tenants`, instead of a model. Designs then go by `work_per_dollar`.
        networks: names, or clusters of your own to try as they are.
        planes, pods, rails: by default a few are tried on the best design of each network. With
            a pod, the oversubscription is that above it.
        technology: one to build with, or several to try. By default "infiniband", and clusters of
            your own keep theirs. `queue_pairs` is as in `rail_only`.
        faults: the share of the network's parts that are dead at any time, as in `Cluster.fail`.
        gpus, budget: give either or both. A budget, in dollars, buys the GPUs and the network.
        power_cap: in watts, for both too.
        tokens: how many `time_to_train` is for.
        prices: of the network, as in `cost`.
        gpu_dollars: for each GPU with its share of the server; a dict sets it by type.
        dollars_per_kwh, years: the electricity, and the life over which tokens are counted.
    """
    shapes = {"planes": planes, "pods": pods, "rails": rails}
    choices = {"networks": networks, "domains": domains, "radixes": radixes}
    speeds = {"nic_bandwidths": nic_bandwidths, "oversubscriptions": oversubscriptions}
    candidates = candidates_of(choices | speeds | shapes | {"technology": technology})
    if gpus is None and budget is None and not all(one.given for one in candidates.values()):
        raise InputError("How large a cluster? Give gpus, or a budget in dollars.")
    if jobs is None and isinstance(model, pl.DataFrame):
        model, jobs = None, model
    if (model is None) == (jobs is None):
        raise InputError("What will it run? Give either a model, or jobs such as rs.job_mix draws.")
    placement, first = one_of("placement", placement, PLACEMENTS), next(iter(candidates.values()))
    needs = Requirements(
        mix=() if model is None else mix_of(model),
        jobs=None if jobs is None else SharedUse.of(jobs, placement, first.domain),
        global_batch=whole("global_batch", global_batch, most=MAX_BATCH),
        tokens=number("tokens", tokens, least=1, most=1e30),
        gpus=None if gpus is None else whole("gpus", gpus, most=MAX_ADVISED_GPUS),
        budget=math.inf if budget is None else number("budget", budget, positive=True),
        power_cap=math.inf if power_cap is None else number("power_cap", power_cap, positive=True),
        relay=check_relay(relay),
        queue_pairs=check_queue_pairs(queue_pairs),
        prices=load_prices(prices),
        ownership=Ownership.checked(gpu_dollars, dollars_per_kwh, years),
        settings=Settings.checked(routing, seed),
        faults=number("faults", faults, most=1),
    )
    most = max(one.most_gpus(needs) for one in candidates.values())
    if most > MAX_ADVISED_GPUS:
        enough = 0.9 * needs.budget / most * MAX_ADVISED_GPUS
        raise TooLargeError(
            f"budget={needs.budget:g} buys {most:,.3g} GPUs, and the limit is "
            f"{MAX_ADVISED_GPUS:,}. Use a budget of {enough:.2g} or less, or give gpus."
        )
    needs = replace(needs, method="simulate" if most <= _MAX_SIMULATED_GPUS else "analytic")
    rows, refusals = _appraised(list(candidates.values()), needs)
    if not rows:
        raise InputError(f"No design is feasible. {refusals[0]}")
    others = _around_the_best(rows, candidates, [name for name in shapes if shapes[name] is None])
    candidates |= others
    rows = _best_first(rows + _appraised(list(others.values()), needs)[0], needs)
    table = pl.DataFrame(rows, schema_overrides=_TYPES)
    to_lower = table.select("dollars", "watts", "time_to_train", -pl.col("goodput")).to_numpy()

    def retrial(finalists: Sequence[Row], changed: Requirements) -> list[Row]:
        return _appraised([candidates[row["design"]] for row in finalists], changed)[0]

    return with_sensitivity(table.with_columns(pareto=undominated(to_lower)), needs, retrial)


def undominated(points: Floats) -> Bools:
    """The rows that no other row beats in one column while matching them in the rest."""
    beaten = [((points <= row).all(axis=1) & (points < row).any(axis=1)).any() for row in points]
    return ~np.array(beaten)


def _around_the_best(
    rows: list[Row], tried: dict[str, Candidate], axes: list[str]
) -> dict[str, Candidate]:
    """Variations on the best design of each network."""
    built = [row for row in rows if not tried[row["design"]].given]
    best = {row["network"]: row for row in reversed(built)}.values()
    others = (one for row in best for one in tried[row["design"]].variations(row["gpus"], axes))
    return {str(one): one for one in others if str(one) not in tried}


def _appraised(
    candidates: list[Candidate], needs: Requirements
) -> tuple[list[Row], list[InputError]]:
    """The feasible designs, best first, and the reasons against the others."""

    def attempt(candidate: Candidate) -> Row | InputError:
        try:
            return appraise(candidate, needs)
        except InputError as refusal:
            return refusal

    outcomes = on_all_cores(attempt, candidates, "designs")
    rows = [outcome for outcome in outcomes if isinstance(outcome, dict)]
    refusals = [outcome for outcome in outcomes if isinstance(outcome, InputError)]
    return _best_first(rows, needs), refusals


def _best_first(rows: list[Row], needs: Requirements) -> list[Row]:
    """Of designs that differ only by rounding, the one that was tried first."""
    return sorted(rows, key=lambda row: -float(f"{row[needs.measure]:.12g}"))
