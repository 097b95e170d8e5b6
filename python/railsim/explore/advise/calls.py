"""The advisor's entry point, which checks its arguments and runs the search."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, get_args

import polars as pl

from railsim._base.checks import finite_number, one_of, true_or_false, whole_number
from railsim._base.choices import (
    FlatNetworkName,
    JobPlacement,
    NetworkName,
    RelayRule,
    RoutingName,
    StepMethod,
    TechnologyName,
    TrainingPrecision,
)
from railsim._base.errors import InputError
from railsim._base.progress import Progress
from railsim.explore.advise.advice import Advice
from railsim.explore.advise.candidates import CandidateDesign
from railsim.explore.advise.evaluator import DesignEvaluator, DesignRefusals
from railsim.explore.advise.inputs import NetworkOptions, ScenarioInputs, SizeLimits
from railsim.explore.advise.pruning import rank_designs
from railsim.explore.advise.result import Designs
from railsim.explore.advise.scenarios import run_scenarios
from railsim.explore.advise.sizing import MAX_ADVISED_GPUS, designs_within_limits, sizes_to_try
from railsim.explore.advise.space import DesignSpace
from railsim.explore.advise.tiers import describe_tier_saving
from railsim.explore.advise.workload.jobs import JobsPart
from railsim.explore.advise.workload.mix import (
    HOUR,
    ModelsLike,
    WorkloadMix,
    check_models,
    check_shares,
)
from railsim.explore.advise.workload.part import WorkloadPart
from railsim.explore.advise.workload.serving import ServingLike, ServingPart
from railsim.explore.advise.workload.training import (
    DEFAULT_BATCH,
    MAX_SIMULATED_GPUS,
    TrainingPart,
)
from railsim.explore.executors import check_executor
from railsim.fabric import Cluster
from railsim.fabric.graph import check_relay
from railsim.hardware.catalogue import Domain
from railsim.hardware.technology import check_queue_pairs
from railsim.llm.plan import MAX_BATCH
from railsim.pricing import PricesLike, load_prices
from railsim.pricing.ownership import Ownership
from railsim.tenancy.jobs import JobsLike
from railsim.tenancy.reference import work_unit_of
from railsim.workloads import Settings


@Progress("Trying designs")
def advise(
    model: ModelsLike | None = None,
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
    """Finds the design that does the most of your workload for a dollar, and tests that answer.

    The workload is any mix of models to train, a model to serve, and jobs that share the cluster.
    Each part is timed with the whole cluster to itself. A design that cannot train or serve a model
    is ruled out, and a design that can never place some of the jobs is listed last.

    Each argument from `networks` to `technology` takes one value or a list. If it is left out, it
    ranges over what can be bought. The best designs are then run again with another workload, with
    faults and with other prices, and the verdict says whether the winner changes.

    The GPUs' prices and watts are assumptions, and they largely decide which GPU wins. Set
    `gpu_dollars`, `dollars_per_kwh` and `years` before you trust that part of the answer.

    Args:
        model: What to train. It is a `Model` or its name, a list of models with equal shares of the
            tokens, or a dict that gives each model's share. A Polars table here is taken as `jobs`.
        serving: A model to serve, or a dict with the key "model" and any of "requests", "ttft",
            "tpot", "software", "precision" and "kv_precision", as in `rs.best_deployments`. By
            default the first token must come within 2 s, and each further token within 50 ms.
        jobs: Jobs that share the cluster, as in `rs.tenants`. Their durations hold on the first
            domain with the first speed of NIC.
        shares: The share of the time for "training", "serving" and "jobs". By default the parts of
            the workload have equal shares. The shares hold on the first servers that can run all
            the parts, and every design must then do the same work.
        gpus: The number of GPUs, which is rounded down to whole domains. Give this, `budget` or
            both, unless `networks` holds only clusters of your own.
        budget: The most dollars for the GPUs and the network. Without `gpus`, each design gets the
            largest size within `budget` and `power_cap` that has 1, 3, 5 or 7 times a power of two
            of domains, up to 1,048,576 GPUs.
        power_cap: The most watts for the GPUs and the network. By default there is no cap.
        global_batch: The number of sequences in one training step. A batch that you give is kept,
            even if GPUs then stand idle. The default is 4,096, or a nearby batch that suits the
            number of GPUs, such as 4,032 for 14 racks of 72.
        precision: "bf16", "fp8" or "fp4", for training and for serving. The default is "fp8",
            except for training on a GPU without FP8 units, which uses "bf16".
        tokens: The number of tokens that `time_to_train` is for.
        placement: How jobs get their GPUs, as in `rs.tenants`. "packed" puts a job under the fewest
            switches and on the same rails, "first_fit" takes the first free GPUs, and "random"
            takes random hosts.
        draws: How many times all the jobs are played. Later draws shuffle the times of arrival
            among the jobs, and hash with other seeds.
        networks: Any of "rail-only", "rail-optimized", "fat-tree", "zcube" and "dragonfly", or
            clusters of your own, which are tried as they are. A ZCube needs a square number of
            GPUs, and the dragonfly is a balanced one. The default is all five, but without the last
            two if you ask only for shapes that need a Clos, such as pods.
        domains: The servers, as domains or their names. The default is "dgx-h100", "dgx-b200",
            "gb200-nvl72" and "gb300-nvl72". No measurement backs "vr200-nvl72" or "mi455x-helios",
            so they are tried only if you name them.
        radixes: The numbers of ports of a switch. The default is those of the switch models in your
            price list, or else in the shop's. A switch is paid for whole.
        nic_bandwidths: The speeds of a NIC, in bytes per second or as text such as "400Gb/s". The
            default is the NIC that each server is sold with.
        oversubscriptions: The ratios of a tier's downlink bandwidth to its uplink bandwidth. They
            apply above the pods if a design has pods, and otherwise above the leaves. The default
            is 1 and 3 above the leaves and, with three tiers, also 3 and 7 above the largest pods.
        planes: The numbers of parallel networks among which each NIC is split. The default is 1,
            and also 2, 3 or 4 planes of 200, 400 or 800 Gb/s where that saves a tier of switches.
        pods: The numbers of GPUs in a pod, or None for no pods. By default the largest possible
            pods are also tried in networks of three tiers.
        rails: The numbers of rails, or None for one rail for each NIC. The default is None, and for
            racks also 4 and 8.
        technology: Any of "infiniband", "roce" and "ultra_ethernet". The default is all three, but
            a cluster of your own keeps its technology.
        queue_pairs: The number of queue pairs between two NICs. By default the technology decides.
        relay: Which GPUs may forward traffic from one rail onto another: "nccl", "domain", "job" or
            "none", as in `rs.rail_only`. The default is what NCCL does, but a cluster of your own
            keeps its rule.
        routing: "spray", "ecmp" or "nonminimal", as in `rs.collective`. By default each technology
            has its own routing, and a network that is not a Clos takes detours unless it hashes.
        faults: The share of the network's parts that are dead at any time, as in `Cluster.fail`.
        seed: The seed of the faults, the hashes and the draws of the jobs.
        prices: The network's price list, as in `rs.cost`. "paper" has the Rail-only paper's prices
            and is the default, and "shop" has retail prices. A TOML file or a dict gives your own.
        gpu_dollars: The price of one GPU with its share of the server. A dict sets it by the type
            of GPU, as in `{"h100": 30_000}`. The defaults are round figures that we assume.
        dollars_per_kwh: The price of electricity. The cluster is taken to run at full load, and
            cooling is left out.
        years: The cluster's life, over which its output and its electricity are counted.
        prune: Whether to skip timing the designs that could not win. A search of up to 24 designs
            times them all in any case.
        executor: Where to price and time the designs, as in `rs.sweep`. The table is the same. By
            default the work is spread over threads on this machine.

    Returns:
        A `Designs` table with a row for each design that was timed, the best first. The first row's
        `why` holds the verdict. `Designs` describes the columns, and also has `scenarios`,
        `ruled_out`, `cluster()`, `settings()`, `chart()` and `to_html(path)`.

    Raises:
        InputError: If no workload or no size is given, if the choices make more than 10,000
            designs, or if no design runs the whole workload within the limits.

    Example:
        At this size rail-only is as fast as a fat tree, and costs less.

        >>> designs = rs.advise(
        ...     "llama3-8b",
        ...     gpus=32,
        ...     global_batch=32,
        ...     domains="dgx-h100",
        ...     networks=["rail-only", "fat-tree"],
        ...     technology="infiniband",
        ...     radixes=16,
        ...     oversubscriptions=1,
        ...     planes=1,
        ... )
        >>> [(row["network"], round(row["behind"], 2)) for row in designs.to_dicts()]
        [('rail-only', 0.0), ('fat-tree', 0.04)]
    """
    network_prices = load_prices(prices)
    ownership = Ownership.checked(gpu_dollars, dollars_per_kwh, years)
    choices = {
        "networks": networks,
        "domains": domains,
        "technology": technology,
        "radixes": radixes,
        "nic_bandwidths": nic_bandwidths,
        "oversubscriptions": oversubscriptions,
        "planes": planes,
        "pods": pods,
        "rails": rails,
    }
    space = DesignSpace.checked(choices, network_prices)
    if gpus is None and budget is None and space.networks:
        raise InputError("The cluster has no size. Give gpus, or a budget in dollars.")
    limits = SizeLimits(
        gpus=None if gpus is None else whole_number("gpus", gpus, most=MAX_ADVISED_GPUS),
        budget=_check_limit("budget", budget),
        power_cap=_check_limit("power_cap", power_cap),
    )

    if jobs is None and isinstance(model, pl.DataFrame):
        jobs = model
        model = None
    if precision is not None:
        precision = one_of("precision", precision, get_args(TrainingPrecision))
    may_adjust_batch = global_batch is None
    batch = DEFAULT_BATCH if global_batch is None else global_batch
    batch = whole_number("global_batch", batch, most=MAX_BATCH)
    tokens = finite_number("tokens", tokens, least=1, most=1e30)
    method = _step_method(space, limits, ownership)
    amounts: dict[WorkloadPart, float] = {}
    if model is not None:
        for trained, share in check_models(model).items():
            part = TrainingPart(trained, batch, precision, method, may_adjust_batch)
            amounts[part] = share * tokens
    if serving is not None:
        amounts[ServingPart.checked(serving, precision)] = tokens
    if jobs is not None:
        reference_servers = space.domains[0] if space.networks else space.user_designs[0].domain
        jobs_part = JobsPart.checked(jobs, placement, draws, reference_servers)
        amounts[jobs_part] = float(jobs_part.jobs.work.sum())
    mix = _workload_mix(amounts, shares)

    inputs = ScenarioInputs(mix, finite_number("faults", faults, most=1), network_prices, ownership)
    settings = Settings.checked(routing, seed)
    options = NetworkOptions(check_relay(relay), check_queue_pairs(queue_pairs), settings)
    evaluator = DesignEvaluator(options, check_executor(executor))
    return Designs(_search(space, limits, inputs, evaluator, prune=true_or_false("prune", prune)))


def _search(
    space: DesignSpace,
    limits: SizeLimits,
    inputs: ScenarioInputs,
    evaluator: DesignEvaluator,
    *,
    prune: bool,
) -> Advice:
    """Sizes the designs, ranks them, and tests the winner under other scenarios."""
    designs, over_limits = designs_within_limits(space, limits, inputs, evaluator)
    if not designs:
        raise _nothing_feasible_error(over_limits)
    if len(inputs.mix.shares) > 1:
        inputs = replace(inputs, mix=_mix_scaled_to_shares(designs, inputs, evaluator))
    ranking = rank_designs(designs, inputs, evaluator, prune=prune)
    ranking = ranking._replace(refusals=ranking.refusals | over_limits)
    if not ranking.evaluations:
        raise _nothing_feasible_error(ranking.refusals)
    winner = ranking.evaluations[0]
    if never_placed := winner.performance.never_placed:
        raise InputError(
            f"No design runs the whole workload: the best can never place {never_placed:,} of the "
            "jobs. rs.tenants says why. Try other networks, or leave those jobs out."
        )
    finalists, scenarios = run_scenarios(ranking.evaluations, evaluator)
    tier_saving = describe_tier_saving(winner, space, evaluator)
    return Advice(ranking, finalists, scenarios, tier_saving, evaluator.options, limits)


def _check_limit(name: str, limit: float | None) -> float:
    return math.inf if limit is None else finite_number(name, limit, positive=True)


def _step_method(space: DesignSpace, limits: SizeLimits, ownership: Ownership) -> StepMethod:
    """Chooses how training steps are timed. The largest design decides this for all designs."""
    sizes = [design.gpus for design in space.user_designs]
    for domain in space.domains_to_build:
        sizes += sizes_to_try(domain, limits, ownership)
    return "simulate" if max(sizes, default=0) <= MAX_SIMULATED_GPUS else "analytic"


def _workload_mix(
    amounts: dict[WorkloadPart, float], shares: Mapping[str, float] | None
) -> WorkloadMix:
    """Combines the parts that have a share. Several kinds must still be scaled to their shares."""
    if not amounts:
        raise InputError(
            "The cluster has no workload. Give a model to train, a model for serving, or jobs such "
            "as rs.job_mix draws."
        )
    share_by_kind = check_shares(shares, list(dict.fromkeys(part.kind for part in amounts)))
    amounts = {part: amount for part, amount in amounts.items() if part.kind in share_by_kind}
    first_part = next(iter(amounts))
    if isinstance(first_part, JobsPart):
        # Jobs come last among the parts, so here they are the only part.
        unit = work_unit_of(first_part.reference.cluster.domain)
        return WorkloadMix(amounts, share_by_kind, amounts[first_part] / HOUR, unit)
    return WorkloadMix(amounts, share_by_kind, sum(amounts.values()))


def _mix_scaled_to_shares(
    designs: list[CandidateDesign], inputs: ScenarioInputs, evaluator: DesignEvaluator
) -> WorkloadMix:
    """Makes the shares hold on the first servers that can run the whole workload, on one switch."""
    references = list(dict.fromkeys(design.on_one_switch for design in designs))
    performances, refusals = evaluator.performances(references, replace(inputs, faults=0.0))
    if not performances:
        raise _nothing_feasible_error(refusals)
    reference, performance = next(iter(performances.items()))
    seconds_per_unit = {
        part: float(timing.seconds.mean() / timing.goodput)
        for part, timing in performance.timings.items()
    }
    unit = work_unit_of(reference.domain)
    return inputs.mix.scaled_to_shares(seconds_per_unit, reference.gpus, unit)


def _nothing_feasible_error(refusals: DesignRefusals) -> InputError:
    """Gives one design's reason. A flat network's reason is seldom the one that the user needs."""
    if refusals:
        reason = str(refusals[min(refusals, key=lambda design: design.is_flat)])
    else:
        reason = "Even a single domain exceeds gpus, budget or power_cap. Raise that limit."
    return InputError(f"No design is feasible. {reason}")
