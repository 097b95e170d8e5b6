"""`best_plans`: ranks all plans in closed form, and then times the steps of a shortlist."""

import dataclasses
import math
from collections.abc import Iterator
from itertools import product
from typing import Any, get_args

import polars as pl

from railsim._base.checks import one_of, whole_number
from railsim._base.choices import AllToAllAlgorithm, RoutingName, StepMethod, TransportName
from railsim._base.columns import floats
from railsim._base.errors import InputError, NoRouteError
from railsim._base.notes import notes_in_one_cell
from railsim._base.progress import Progress
from railsim.fabric import Cluster, check_cluster
from railsim.llm.model import Model, as_model
from railsim.llm.plan import MAX_BATCH, Plan
from railsim.training.analytic.alpha_beta import alpha_beta_of
from railsim.training.analytic.coverage import has_closed_form, require_closed_form
from railsim.training.experts import ExpertOptions
from railsim.training.jobs import PlacedJob
from railsim.training.rank_map import IntactDomains, map_ranks
from railsim.training.search.categories import (
    PlanCategorizer,
    by_parallelism,
    by_pipeline_depth,
    by_zero_stage,
    single_category,
)
from railsim.training.search.crossings import (
    nearby_divisible_batch,
    ranked_across_border,
    with_batch,
)
from railsim.training.search.estimates import fastest_plans
from railsim.training.search.queries import (
    PlanQuery,
    candidates_for,
    fastest_plans_for,
    queries_by_schedule,
)
from railsim.training.search.shortlist import PlanShortlist
from railsim.training.steps import Step, time_job
from railsim.workloads import Settings, Simulator

# This many more plans are timed than were asked for, in case the closed form ranks them too low.
_RUNNERS_UP = 3
# The closed form seldom overestimates a time by more than this factor. So a plan is not timed if
# its estimate is further than this behind the plans that were.
_MAX_OVERESTIMATE = 1.02
# Polars cannot infer these columns' types if all their values are null or empty.
_COLUMN_TYPES: dict[str, Any] = {
    "overlap": pl.List(pl.String),
    "layers_per_stage": pl.List(pl.Int64),
    "batch_per_replica": pl.List(pl.Int64),
    "gradients": pl.String,
    "etp": pl.Int64,
    "dp_shard": pl.Int64,
    "notes": pl.String,
}


@Progress("Trying plans")
def best_plans(
    cluster: Cluster,
    model: Model | str,
    *,
    global_batch: int,
    top: int = 10,
    method: StepMethod = "simulate",
    transport: TransportName = "hetccl",
    routing: RoutingName | None = None,
    seed: int = 0,
    tolerance: float | None = None,
    skew: float = 0.0,
    domains_per_token: int | None = None,
    expert_traffic: Any = None,
    all_to_all: AllToAllAlgorithm = "direct",
    **fixed: Any,
) -> pl.DataFrame:
    """Searches for the fastest training plans that fit in memory.

    Every valid plan and placement is ranked in closed form. The best `top`, and up to three close
    runners-up, are then timed by `method`. The search varies tp, cp, pp, dp, ep, etp, `microbatch`
    (up to 64), `interleave` (up to 16), `recompute`, `zero`, `dp_shard`, the software's schedules,
    and the degrees inside a domain. It proposes no plan that the software would refuse.

    The search assumes a well-tuned stack, so it also chooses the overlap, the CUDA graphs, the
    dispatcher and fused experts. For an untuned stack, pass `overlap="dp"`, `cuda_graphs="none"`
    and `dispatch="all_to_all"`. All other fields of a plan keep their defaults.

    Plans use every GPU. They leave some idle only if no other plan fits, or if the number of GPUs
    has an odd factor that the batch lacks.

    On a mixed cluster, either the pipeline or the replicas cross between vendors. The cost of
    that crossing is estimated only for the best few plans of each pipeline depth.

    Args:
        cluster: The cluster to train on. Domains that have lost a GPU are not used.
        model: A `Model`, or a name that `rs.model` knows.
        global_batch: The number of sequences in one step.
        top: The most plans to return.
        method: How the best plans are timed. "simulate" plays each step. "analytic" uses the closed
            form, which is faster but ignores contention, and is only for clusters from
            `rail_only`, `rail_optimized` and `fat_tree`.
        transport: The library that carries traffic between the parts of a mixed cluster, which is
            "hetccl", "openmpi" or "gloo". "torch_gloo" also carries the traffic within each part.
        routing: How traffic is spread over the paths between two NICs. "spray" uses all shortest
            paths, "ecmp" hashes each queue pair onto one of them, and "nonminimal" also
            uses longer paths on a network that is not a Clos. By default the cluster's technology
            decides.
        seed: The seed for the experts' popularity and for hashing.
        tolerance: The relative error that is accepted in return for a faster simulation of very
            many flows, as in `collective`.
        skew: How unevenly tokens pick experts, as the standard deviation of the logarithm of the
            experts' popularity. The default of 0 is even.
        domains_per_token: The most domains in which a token's experts may lie, as in `train_step`.
        expert_traffic: Measured token counts, as a matrix that is indexed by [src][dst] within an
            expert-parallel group. Its size fixes ep.
        all_to_all: How the experts' all-to-all crosses between domains. "direct" sends straight to
            each receiver, and "two_phase" sends inside the domain and then along the rails.
        **fixed: Fields of `Plan` to hold fixed, such as `tp=8`, `zero=1` or `precision="fp8"`. Any
            field works except `placement`, `layers_per_stage` and `batch_per_replica`, which the
            search always chooses.

    Returns:
        A table with a row for each plan, the fastest first. `Plan.from_row` turns a row into a
        plan. The table has a column for each field of `Plan`, and these columns:

        - `gpus` is the number of GPUs that the plan uses.
        - `time` is the step's seconds.
        - `mfu` and `causal_mfu` are the model FLOPs utilization, as in `Step`.
        - `memory` is the bytes on the fullest GPU.
        - `seq_len` is the model's sequence length.
        - `notes` has the step's notes as one text.

    Raises:
        InputError: No plan fits in memory, or none has the fixed values. In the first case, the
            message says how much memory is missing.

    Example:
        >>> cluster = rs.rail_only("dgx-h100", gpus=8)
        >>> best = rs.best_plans(cluster, "llama3-8b", global_batch=8, top=1, method="analytic")
        >>> plan = rs.Plan.from_row(best.row(0, named=True))
        >>> plan.tp, plan.pp, plan.dp, round(best["time"][0], 2)
        (1, 1, 8, 0.85)
    """
    top = whole_number("top", top, most=100_000)
    model = as_model(model)
    method = one_of("method", method, get_args(StepMethod))
    settings = Settings.checked(routing, seed, tolerance=tolerance)
    experts = ExpertOptions.checked(
        model,
        None,
        skew=skew,
        expert_traffic=expert_traffic,
        domains_per_token=domains_per_token,
        all_to_all=all_to_all,
        seed=settings.seed,
    )
    simulator = Simulator(check_cluster(cluster), settings)
    steps = _time_shortlist(simulator, model, global_batch, top, method, transport, experts, fixed)
    # A step holds its whole run in memory, so only its row is kept.
    rows = [_row_of(step) for step in steps]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    table = pl.DataFrame(columns, schema_overrides=_COLUMN_TYPES)
    return table.sort("time", maintain_order=True).head(top)


def _row_of(step: Step) -> dict[str, Any]:
    return dataclasses.asdict(step.plan) | {
        "gpus": step.plan.n_gpus,
        "time": step.time,
        "mfu": step.mfu,
        "memory": step.memory,
        "causal_mfu": step.causal_mfu,
        "seq_len": step.model.seq_len,
        "notes": notes_in_one_cell(step.notes),
    }


@Progress("Trying plans")
def best_step(
    cluster: Cluster,
    model: Model | str,
    *,
    global_batch: int,
    method: StepMethod = "simulate",
    transport: TransportName = "hetccl",
    settings: Settings | None = None,
    **fixed: Any,
) -> Step:
    """Returns the step of the plan that `best_plans` would put first."""
    simulator = Simulator(check_cluster(cluster), settings)
    steps = _time_shortlist(
        simulator, as_model(model), global_batch, 1, method, transport, ExpertOptions(), fixed
    )
    return min(steps, key=lambda step: step.time)


def first_in_closed_form(
    cluster: Cluster, model: Model, global_batch: int, **fixed: Any
) -> tuple[Plan, float]:
    """Returns the plan with the lowest estimate on one vendor's GPUs, and that estimate.

    It builds no step, so it takes a fraction of the time of a whole search.
    """
    queries = list(queries_by_schedule(cluster, model, global_batch, ExpertOptions(), fixed))
    if not (times := _estimates_for_one_vendor(cluster, queries, 1, single_category)):
        raise _no_route_error(cluster)
    return next(iter(times.items()))


def _no_route_error(cluster: Cluster) -> NoRouteError:
    return NoRouteError(
        f"No plan that fits can route its traffic on {cluster.name} with relay={cluster.relay!r}. "
        "Use a network whose rails meet, or another number of GPUs."
    )


def _time_shortlist(
    simulator: Simulator,
    model: Model,
    global_batch: int,
    top: int,
    method: StepMethod,
    transport: TransportName,
    experts: ExpertOptions,
    fixed: dict[str, Any],
) -> Iterator[Step]:
    """Yields the steps of the `top` plans by the closed form, and of any close runners-up."""
    cluster = simulator.cluster
    batch = whole_number("global_batch", global_batch, most=MAX_BATCH)
    transport = one_of("transport", transport, get_args(TransportName))
    if method != "simulate":
        require_closed_form(cluster)
    if not len(IntactDomains.of(cluster).gpus):
        raise InputError("Every domain has lost a GPU, so none is whole. Fail fewer GPUs.")
    queries = list(queries_by_schedule(cluster, model, batch, experts, fixed))

    def job_of(plan: Plan) -> PlacedJob:
        return PlacedJob.of(cluster, model, map_ranks(cluster, plan), experts, transport)

    # The ranking only approximates uneven stages, so the shortlist is longer than what is timed.
    length = 3 * (top + _RUNNERS_UP)
    # The closed form cannot see the topology of an arbitrary graph. On such a network, the best
    # plan of each mix of parallelism is timed.
    tries_every_category = not has_closed_form(cluster)
    categorize: PlanCategorizer = by_parallelism if tries_every_category else by_zero_stage
    if cluster.border:
        plans = _plans_for_mixed(cluster, queries[0], length)
        plans = ranked_across_border(plans, job_of)[:length]
    else:
        ranked_within = categorize if method == "simulate" else single_category
        plans = list(_estimates_for_one_vendor(cluster, queries, length, ranked_within))
    shortlist = PlanShortlist(plans, job_of, categorize, tries_every_category)
    most_steps = top + _RUNNERS_UP
    if tries_every_category:
        most_steps += shortlist.categories

    times: list[float] = []
    to_beat = math.inf
    last_error: InputError = _no_route_error(cluster)
    while len(times) < most_steps and (job := shortlist.pop(to_beat)):
        try:
            step = time_job(job, method, simulator)
        except NoRouteError as error:
            last_error = error
            continue
        shortlist.record(job, step.time)
        if step.fits:
            times.append(step.time)
            yield step
        else:
            last_error = queries[0].out_of_memory_error(step.memory)
        if len(times) >= top:
            to_beat = _MAX_OVERESTIMATE * sorted(times)[top - 1]
    if not times:
        raise last_error


def _estimates_for_one_vendor(
    cluster: Cluster, queries: list[PlanQuery], count: int, categorize: PlanCategorizer
) -> dict[Plan, float]:
    """Returns the best plans of each category with their closed-form times, the fastest first."""
    intact = IntactDomains.of(cluster)
    network = alpha_beta_of(cluster, intact.size, intact.gpus)
    times: dict[Plan, float] = {}
    errors = []
    for query in queries:
        try:
            times |= fastest_plans_for(query, categorize, network, intact.count, count)
        except InputError as error:
            errors.append(error)
    if len(errors) == len(queries):
        raise errors[0]
    return {plan: times[plan] for plan in sorted(times, key=times.__getitem__)}


def _plans_for_mixed(cluster: Cluster, query: PlanQuery, count: int) -> list[Plan]:
    """Returns the best plans overall and of each pipeline depth, ignoring the border's costs.

    An uneven split of the layers can use the larger GPUs' memory, so plans are also listed for the
    mean memory. An uneven split of the batch allows any number of replicas, so plans are also
    listed for a nearby batch that more values of dp divide.
    """
    intact = IntactDomains.of(cluster)
    network = alpha_beta_of(cluster, intact.size, intact.gpus)
    batch = query.common.global_batch
    by_partition = floats([partition.domain.gpu.memory for partition in cluster.partitions])
    mean_memory = by_partition[cluster.fabric.partition_of[intact.gpus]].mean()
    memories = sorted({by_partition.min(), mean_memory})
    batches = sorted({batch, nearby_divisible_batch(batch, query.gpus)})
    plans: list[Plan] = []
    errors = []
    for memory, assumed_batch in product(memories, batches):
        common = dataclasses.replace(query.common, global_batch=assumed_batch)
        try:
            tables = candidates_for(dataclasses.replace(query, common=common, gpu_memory=memory))
        except InputError as error:
            errors.append(error)
            continue
        for categorize, most in ((single_category, count), (by_pipeline_depth, _RUNNERS_UP)):
            plans += fastest_plans(tables, categorize, query.settings, network, intact.count, most)
    with_real_batch = [changed for plan in plans if (changed := with_batch(plan, batch))]
    if errors and not with_real_batch:
        raise errors[-1]
    return with_real_batch
