"""The search for the fastest plan."""

import dataclasses
import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import polars as pl

from railsim._base.checks import one_of, whole_number
from railsim._base.choices import AllToAllAlgorithm, RoutingName, StepMethod, TransportName
from railsim._base.columns import floats
from railsim._base.errors import InputError, NoRouteError
from railsim._base.notes import notes_in_one_cell
from railsim._base.progress import Progress
from railsim.collectives.backends import BACKENDS
from railsim.fabric import Cluster, check_cluster
from railsim.llm.model import Model, as_model
from railsim.llm.plan import MAX_BATCH, Plan
from railsim.training.analytic.alpha_beta import alpha_beta_of
from railsim.training.analytic.coverage import has_closed_form, refuse_without_closed_form
from railsim.training.experts import ExpertOptions
from railsim.training.jobs import Job
from railsim.training.rank_map import Pool, map_ranks
from railsim.training.search.candidates import Kind, as_one, by_depth, by_shape, by_zero
from railsim.training.search.crossings import divisible, ranked_across, with_batch
from railsim.training.search.estimates import Room, ranked
from railsim.training.search.questions import Question, candidates_for, ranked_by_kind
from railsim.training.search.shortlist import Shortlist
from railsim.training.steps import METHODS, Step, step_of
from railsim.workloads import Settings, Simulator

# Plans timed beyond those asked for, in case the closed form ranks them too low.
_RUNNERS_UP = 3
# The closed form is seldom more than this much too slow, so a plan further behind is not played.
_IN_THE_RUNNING = 1.02
_TYPES: dict[str, Any] = {"overlap": pl.List(pl.String)}
_TYPES |= {"notes": pl.String, "gradients": pl.String, "etp": pl.Int64, "dp_shard": pl.Int64}
_TYPES |= dict.fromkeys(["layers_per_stage", "batch_per_replica"], pl.List(pl.Int64))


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
    """The fastest plans that fit in memory: a row each, for `Plan.from_row`.

    Every valid plan and placement is ranked in closed form, and the best are timed by `method`.
    The options are `train_step`'s. The search assumes a well-tuned stack: it also chooses the
    overlap, the CUDA graphs, the dispatcher and fused experts, where the software has them.

    A field of `Plan` as a keyword holds that choice fixed: `tp=8`, `precision="fp8"`. The
    placement and the uneven splits are always the search's own. Plans use every GPU, unless none
    can or the count suits the batch so badly that fewer are faster.

    On a mixed cluster the pipeline or the replicas cross between vendors, over `transport`. There
    the closed form sees the border only for a shortlist: the best few plans of each depth.
    """
    top, model = whole_number("top", top, most=100_000), as_model(model)
    method = one_of("method", method, METHODS)
    settings = Settings.checked(routing, seed, tolerance=tolerance)
    experts = ExpertOptions.checked(
        model,
        None,
        skew=skew,
        matrix=expert_traffic,
        limit=domains_per_token,
        algorithm=all_to_all,
        seed=settings.seed,
    )
    simulator = Simulator(check_cluster(cluster), settings)
    # A step holds its whole run, so each is let go as soon as its row is made.
    rows = [
        dataclasses.asdict(step.plan)
        | {"gpus": step.plan.n_gpus, "time": step.time, "mfu": step.mfu, "memory": step.memory}
        | {"causal_mfu": step.causal_mfu, "seq_len": model.seq_len}
        | {"notes": notes_in_one_cell(step.notes)}
        for step in _likely_best(
            simulator, model, global_batch, top, method, transport, experts, fixed
        )
    ]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    return pl.DataFrame(columns, schema_overrides=_TYPES).sort("time", maintain_order=True)[:top]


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
    """The step of the first row of `best_plans`."""
    simulator, model = Simulator(check_cluster(cluster), settings), as_model(model)
    steps = _likely_best(
        simulator, model, global_batch, 1, method, transport, ExpertOptions(), fixed
    )
    return min(steps, key=lambda step: step.time)


def first_in_closed_form(
    cluster: Cluster, model: Model, global_batch: int, **fixed: Any
) -> tuple[Plan, float]:
    """The plan that the search's own estimate ranks first on one vendor's GPUs, with that estimate.

    It takes a fraction of the time of a whole search.
    """
    questions = [*Question.each(cluster, model, global_batch, ExpertOptions(), fixed)]
    if not (times := _for_one_vendor(cluster, questions, 1, as_one)):
        raise _no_route(cluster)
    return next(iter(times.items()))


def _no_route(cluster: Cluster) -> NoRouteError:
    return NoRouteError(
        f"No plan that fits can route its traffic on {cluster.name} with relay={cluster.relay!r}. "
        "Use a network whose rails meet, or another number of GPUs."
    )


def _likely_best(
    simulator: Simulator,
    model: Model,
    global_batch: int,
    top: int,
    method: StepMethod,
    transport: TransportName,
    experts: ExpertOptions,
    fixed: dict[str, Any],
) -> Iterator[Step]:
    """The `top` steps that the closed form ranks first, and any close runners-up."""
    cluster = simulator.cluster
    batch = whole_number("global_batch", global_batch, most=MAX_BATCH)
    transport = one_of("transport", transport, BACKENDS)
    if method != "simulate":
        refuse_without_closed_form(cluster)
    if not len(Pool.of(cluster).gpus):
        raise InputError("Every domain has lost a GPU, so none is whole. Fail fewer GPUs.")
    questions = [*Question.each(cluster, model, batch, experts, fixed)]

    def job_of(plan: Plan) -> Job:
        return Job.of(cluster, model, map_ranks(cluster, plan), experts, transport)

    # The search's own estimate rounds off uneven stages, so it keeps a reserve too.
    count, is_played = 3 * top + 3 * _RUNNERS_UP, method == "simulate"
    # The closed form knows nothing of a graph's shape, so there each shape of plan gets a try.
    explores = not has_closed_form(cluster)
    kind: Kind = by_shape if explores else by_zero
    if cluster.border:
        plans = ranked_across(_for_mixed(cluster, questions[0], count), job_of)[:count]
    else:
        plans = [*_for_one_vendor(cluster, questions, count, kind if is_played else as_one)]
    shortlist, to_beat = Shortlist(plans, job_of, kind, explores), math.inf
    times: list[float] = []
    refusal: InputError = _no_route(cluster)
    tries = top + _RUNNERS_UP + explores * shortlist.kinds
    while len(times) < tries and (job := shortlist.pop(to_beat)):
        try:
            step = step_of(job, method, simulator)
        except NoRouteError as error:
            refusal = error
            continue
        shortlist.record(job, step.time)
        if step.fits:
            times.append(step.time)
            yield step
        else:
            refusal = questions[0].nothing_fits(step.memory)
        if len(times) >= top:
            to_beat = _IN_THE_RUNNING * sorted(times)[top - 1]
    if not times:
        raise refusal


def _for_one_vendor(
    cluster: Cluster, questions: list[Question], count: int, kind: Kind
) -> dict[Plan, float]:
    """The best plans of each kind with their times in closed form, the fastest first."""
    pool, times, refusals = Pool.of(cluster), dict[Plan, float](), []
    network = alpha_beta_of(cluster, pool.size, pool.gpus)
    for question in questions:
        try:
            times |= ranked_by_kind(question, kind, network, Room.of(pool), count)
        except InputError as refusal:
            refusals.append(refusal)
    if len(refusals) == len(questions):
        raise refusals[0]
    return dict(sorted(times.items(), key=lambda pair: pair[1]))


def _for_mixed(cluster: Cluster, question: Question, count: int) -> list[Plan]:
    """The best plans, and the best of each depth, as if it had no border.

    Uneven layers can use the larger GPUs' memory, and an uneven batch any number of replicas.
    """
    pool, batch = Pool.of(cluster), question.common.global_batch
    network = alpha_beta_of(cluster, pool.size, pool.gpus)
    memories = floats([one.domain.gpu.memory for one in cluster.partitions])
    rooms = {memories.min(), memories[cluster.fabric.partition_of[pool.gpus]].mean()}
    plans, refusals = list[Plan](), []
    for room, padded in product(sorted(rooms), sorted({batch, divisible(batch, question.gpus)})):
        common = dataclasses.replace(question.common, global_batch=padded)
        try:
            groups = candidates_for(dataclasses.replace(question, common=common, room=room))
        except InputError as refusal:
            refusals.append(refusal)
            continue
        for kind, most in ((as_one, count), (by_depth, _RUNNERS_UP)):
            plans += ranked(groups, kind, question.tuning, network, Room.of(pool), most)
    kept = [plan for plan in (with_batch(plan, batch) for plan in plans) if plan]
    if refusals and not kept:
        raise refusals[-1]
    return kept
