"""`best_deployments`."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import polars as pl

from railsim._base.choices import (
    CachePrecision,
    EngineName,
    RoutingName,
    ServingDispatch,
    WeightPrecision,
)
from railsim._base.columns import Ints
from railsim._base.errors import InputError, NoRouteError
from railsim._base.notes import notes_in_one_cell
from railsim._base.progress import Progress
from railsim._base.threads import on_all_cores
from railsim._base.units import format_time, parse_time
from railsim.fabric import Cluster, check_cluster
from railsim.llm.deployment import Deployment
from railsim.llm.model import Model, as_model
from railsim.pricing import PricesLike
from railsim.serving.candidates import Question, candidates
from railsim.serving.loads import lightest_load, rising_loads
from railsim.serving.notes import notes_on
from railsim.serving.prices import GpuHour
from railsim.serving.requests import RequestsLike, check_requests
from railsim.serving.steady import Point
from railsim.serving.steps import StatedRates
from railsim.training.experts import routing_of
from railsim.workloads import Settings, Simulator

if TYPE_CHECKING:
    from altair import TopLevelMixin

# So many requests stand for a longer table, together with its longest.
_MOST_LENGTHS = 20_000


class Deployments(pl.DataFrame):
    """The Polars table that `best_deployments` gives."""

    def chart(self) -> "TopLevelMixin":
        """Tokens a second for each GPU, against tokens a second for each user."""
        from railsim.charts.serving import frontier_chart

        return frontier_chart(self)


@Progress("Searching deployments")
def best_deployments(
    cluster: Cluster,
    model: Model | str,
    requests: RequestsLike,
    *,
    ttft: float | str | None = None,
    tpot: float | str | None = None,
    precision: WeightPrecision = "fp8",
    kv_precision: CachePrecision | None = None,
    software: EngineName = "sglang",
    dispatch: ServingDispatch | None = None,
    skew: float = 0.0,
    speculation: float = 0.0,
    prefix_hits: float = 0.0,
    gpu_hour_dollars: float | None = None,
    prices: PricesLike = None,
    routing: RoutingName | None = None,
    seed: int = 0,
) -> Deployments:
    """Finds the deployments that serve the most tokens on a cluster, within limits on latency.

    Each candidate fills the cluster, and is played under ever more clients until it misses a limit.
    The options that are not listed here are those of `serve` and of `Deployment`.

    Args:
        cluster: The GPUs to fill.
        model: A `Model`, or a name in the catalogue.
        requests: As in `serve`. Only their lengths count, since the search sets the load.
        ttft: The limit on the mean time to the first token, such as "2s".
        tpot: The limit on the mean time per output token, such as "50ms".
        dispatch: For the candidates with `attention_dp`. Unset, DeepEP's old kernels are tried too,
            where the rails meet.

    Returns:
        A table, with the most `tokens_per_second` first. It has each deployment at its highest
        load, and any lighter loads that are on the `pareto` front of `tokens_per_gpu` and
        `tokens_per_user`. A load is a `concurrency`, or a `rate` of requests a second.
        `Deployment.from_row` reads a row, and `chart()` draws the front.

    Example:
        >>> cluster, requests = rs.rail_only("dgx-h100", gpus=8), rs.request_mix()
        >>> best = rs.best_deployments(cluster, "llama3-70b", requests, ttft="2s", tpot="50ms")
        >>> best["tpot"].max() <= 0.05
        True
    """
    cluster, model = check_cluster(cluster), as_model(model)
    settings = Settings.checked(routing, seed)
    gpu_hour = GpuHour.checked(cluster, gpu_hour_dollars, prices)
    inputs, outputs = lengths_of(requests)
    question = Question(
        simulator=Simulator(cluster, settings),
        model=model,
        routing=routing_of(model, skew=skew, limit=None, seed=settings.seed),
        rates=StatedRates.checked(speculation, prefix_hits),
        common=Deployment(
            precision=precision, kv_precision=kv_precision, software=software, dispatch=dispatch
        ),
        input_tokens=inputs,
        output_tokens=outputs,
        ttft=math.inf if ttft is None else parse_time("ttft", ttft),
        tpot=math.inf if tpot is None else parse_time("tpot", tpot),
    )
    return Deployments(_ranked(pl.DataFrame(_rows(question, gpu_hour), infer_schema_length=None)))


def lengths_of(requests: RequestsLike) -> tuple[Ints, Ints]:
    """The input and the output tokens of the requests that stand for a table."""
    given = check_requests(requests, needs_arrival=False)
    rows = np.arange(0, given.table.height, math.ceil(given.table.height / _MOST_LENGTHS))
    rows = np.union1d(rows, [(given.input_tokens + given.output_tokens).argmax()])
    return given.input_tokens[rows], given.output_tokens[rows]


class Loaded(NamedTuple):
    """A deployment under the loads that keep to the limits."""

    deployment: Deployment
    points: list[Point]
    notes: list[str]


def loaded(question: Question, deployments: list[Deployment]) -> list[Loaded]:
    """Those of the deployments that have routes and meet the limits. There is at least one."""
    placed, refusal = {}, None
    for deployment in deployments:
        try:
            placed[deployment] = question.pools_of(deployment)
        except NoRouteError as error:
            refusal = error
    if not placed:
        raise InputError(f"No deployment that fills the cluster has routes. {refusal}")
    loads = on_all_cores(lambda one: rising_loads(question, one[0]), placed.values(), "deployments")
    if not any(loads):
        lightest = [lightest_load(question, pools) for pools, _ in placed.values()]
        raise InputError(
            "No deployment meets the limits, even with one client for each replica. The least ttft "
            f"is then {format_time(min(one.ttft for one in lightest))}, and the least tpot "
            f"{format_time(min(one.tpot for one in lightest))}. Raise the limits."
        )
    return [
        Loaded(deployment, points, notes_on(question.simulator.cluster, pools, gpus))
        for (deployment, (pools, gpus)), points in zip(placed.items(), loads, strict=True)
        if points
    ]


def _rows(question: Question, gpu_hour: GpuHour) -> list[dict[str, Any]]:
    return [
        _row(deployment, point, gpu_hour) | {"notes": notes_in_one_cell((*notes, *gpu_hour.notes))}
        for deployment, points, notes in loaded(question, candidates(question))
        for point in points
    ]


def _row(deployment: Deployment, point: Point, gpu_hour: GpuHour) -> dict[str, Any]:
    gpus, tokens = deployment.n_gpus, point.tokens_per_second
    return {
        "deployment": deployment.label,
        "tokens_per_second": tokens,
        "tokens_per_gpu": tokens / gpus,
        "tokens_per_user": 1 / point.tpot if point.tpot else None,
        "ttft": point.ttft,
        "tpot": point.tpot,
        "dollars_per_million_tokens": gpu_hour.per_million_tokens(gpus, tokens),
        "concurrency": point.concurrency,
        "rate": point.rate,
        "gpus": gpus,
    } | deployment.as_row()


def _ranked(points: pl.DataFrame) -> pl.DataFrame:
    """Each deployment's best point, and those that no other beats both for GPUs and for users."""
    each_gpu, tokens = pl.col("tokens_per_gpu"), pl.col("tokens_per_second")
    fastest_first = points.sort("tpot", -each_gpu)
    marked = fastest_first.with_columns(pareto=each_gpu == each_gpu.cum_max())
    kept = marked.filter(pl.col("pareto") | (tokens == tokens.max().over("deployment")))
    return kept.sort(-tokens, "tpot").select(pl.exclude("notes"), "notes")
