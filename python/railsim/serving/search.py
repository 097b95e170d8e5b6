"""The public function `best_deployments`, and the table that it returns."""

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
from railsim.serving.candidates import DeploymentQuery, candidate_deployments
from railsim.serving.loads import lightest_load, loads_within_limits
from railsim.serving.notes import deployment_notes
from railsim.serving.prices import GpuHourPrice
from railsim.serving.requests import RequestsLike, check_requests
from railsim.serving.steady import LoadPoint
from railsim.serving.steps import StatedRates
from railsim.training.experts import expert_routing
from railsim.workloads import Settings, Simulator

if TYPE_CHECKING:
    from altair import TopLevelMixin

# A longer table of requests is sampled down to this many rows, plus its longest request.
_MAX_SAMPLED_REQUESTS = 20_000


class Deployments(pl.DataFrame):
    """A Polars table of deployments and their loads, which `best_deployments` returns.

    Each row is one deployment in the steady state under one load, and the row with the most
    `tokens_per_second` comes first. Every deployment appears at its highest load within the limits,
    and also at any lighter load that is on the Pareto front. The columns are:

    - `deployment`: a short label.
    - `tokens_per_second`, `tokens_per_gpu`: the output tokens a second, in all and for each GPU.
    - `tokens_per_user`: the tokens a second that one request gets, which is 1 / `tpot`.
    - `ttft`, `tpot`: the mean seconds to the first token, and for each further token.
    - `dollars_per_million_tokens`: the cost of a million output tokens.
    - `concurrency`, `rate`: the load, as a number of clients and as requests a second.
    - `gpus`: the number of GPUs that the deployment uses.
    - `tp` to `prefill_max_batch`: the fields of the deployment, which `Deployment.from_row` reads.
    - `pareto`: whether no other row has both more `tokens_per_gpu` and more `tokens_per_user`.
    - `notes`: what the row's figures rest on, as one text.

    Example:
        >>> cluster = rs.rail_only(rs.domain("dgx-h100", size=2), gpus=2)
        >>> best = rs.best_deployments(cluster, "llama3-70b", rs.request_mix(), tpot="30ms")
        >>> rs.Deployment.from_row(best.row(0, named=True)).label
        '1 × tp2'
    """

    def chart(self) -> "TopLevelMixin":
        """Draws the throughput of each GPU against the speed that each user sees.

        Returns:
            An Altair chart with a point for each row, and a line along the Pareto front.

        Example:
            >>> cluster = rs.rail_only(rs.domain("dgx-h100", size=2), gpus=2)
            >>> best = rs.best_deployments(cluster, "llama3-70b", rs.request_mix(), tpot="30ms")
            >>> best.chart().save("front.html")
        """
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

    Every candidate fills the cluster, either with one pool or with a separate prefill pool that
    suits the limits. Its load rises until it misses a limit, or until its KV caches or one of two
    separate pools are 95% full. Because the limits shape the candidates, search again with a
    tighter `tpot` to find the best deployments at a higher speed for each user.

    Args:
        cluster: The cluster whose GPUs are to be filled.
        model: A `Model`, or the name of a model in the catalogue.
        requests: A table or a file of requests, as in `serve`. Only their lengths are used, because
            the search sets the load.
        ttft: The limit on the mean time to the first token, in seconds or as text such as "2s". By
            default there is no limit.
        tpot: The limit on the mean time per output token, in seconds or as text such as "50ms". By
            default there is no limit.
        precision: The format of the weights, which is "bf16", "fp8", "fp4" or "int4".
        kv_precision: The format of the KV cache, which is "bf16" or "fp8". The default is BF16 if
            the weights are in BF16, and FP8 otherwise.
        software: The serving engine, which is "sglang", "vllm" or "trtllm" (TensorRT-LLM).
        dispatch: How tokens reach their experts in the candidates that have `attention_dp`.
            "all_gather" gives every GPU all the tokens, "all_to_all" is NCCL's, "deepep" is DeepEP
            V2, and "deepep_v1" decodes with V1's low-latency kernels. By default each candidate
            takes the default of `Deployment`, and where the rails meet, replicas that are wider
            than a domain also try "deepep_v1".
        skew: How unevenly tokens pick experts, as the standard deviation of the logarithm of the
            experts' popularity. It adds to the unevenness that the published runs already have.
        speculation: The mean number of drafted tokens that a step accepts for each request, as in
            `serve`. No measurement backs this option.
        prefix_hits: The share of each prompt that is already in the KV cache, as in `serve`. No
            measurement backs this option.
        gpu_hour_dollars: What an hour of one GPU costs, including its network and power. The
            default is one GPU's share of the cost of owning the cluster, as in `serve`.
        prices: The price list of the network, for the default of `gpu_hour_dollars`. It is "paper"
            (the default), "shop", or a dict or a TOML file as in `cost`.
        routing: "spray" spreads each flow over all shortest paths, "ecmp" hashes each queue pair
            onto one of them, and "nonminimal" also takes longer paths on a network that is not a
            Clos. By default the cluster's technology decides.
        seed: The seed of the sampled requests, the experts' popularity, and the hash under "ecmp".

    Returns:
        A `Deployments` table with a row for each deployment and load, and the most
        `tokens_per_second` first. That class lists the columns.

    Raises:
        InputError: If no deployment fits in memory, has routes, and meets the limits.

    Example:
        >>> cluster = rs.rail_only(rs.domain("dgx-h100", size=2), gpus=2)
        >>> requests = rs.request_mix()
        >>> best = rs.best_deployments(cluster, "llama3-70b", requests, ttft="2s", tpot="30ms")
        >>> row = best.row(0, named=True)
        >>> row["deployment"], round(row["tokens_per_second"]), round(row["tpot"], 3)
        ('1 × tp2', 1224, 0.03)
    """
    cluster = check_cluster(cluster)
    model = as_model(model)
    settings = Settings.checked(routing, seed)
    gpu_hour = GpuHourPrice.checked(cluster, gpu_hour_dollars, prices)
    input_tokens, output_tokens = sampled_lengths(requests)
    question = DeploymentQuery(
        simulator=Simulator(cluster, settings),
        model=model,
        routing=expert_routing(model, skew=skew, limit=None, seed=settings.seed),
        rates=StatedRates.checked(speculation, prefix_hits),
        common=Deployment(
            precision=precision, kv_precision=kv_precision, software=software, dispatch=dispatch
        ),
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        ttft=math.inf if ttft is None else parse_time("ttft", ttft),
        tpot=math.inf if tpot is None else parse_time("tpot", tpot),
    )
    rows = [
        _table_row(tested, point, gpu_hour)
        for tested in load_test(question, candidate_deployments(question))
        for point in tested.points
    ]
    return Deployments(_ranked(pl.DataFrame(rows, infer_schema_length=None)))


def sampled_lengths(requests: RequestsLike) -> tuple[Ints, Ints]:
    """Returns the input and output tokens of a sample that includes the longest request."""
    checked = check_requests(requests, needs_arrival=False)
    count = checked.table.height
    longest = (checked.input_tokens + checked.output_tokens).argmax()
    rows = np.union1d(np.arange(0, count, math.ceil(count / _MAX_SAMPLED_REQUESTS)), [longest])
    return checked.input_tokens[rows], checked.output_tokens[rows]


class LoadTestedDeployment(NamedTuple):
    """A deployment, with its figures under each load that meets the limits."""

    deployment: Deployment
    points: list[LoadPoint]
    notes: tuple[str, ...]


def load_test(
    question: DeploymentQuery, deployments: list[Deployment]
) -> list[LoadTestedDeployment]:
    """Raises the load on each deployment, and returns those that have routes and meet the limits.

    If there are none, it raises an `InputError` that says why.
    """
    placements = {}
    last_error = None
    for deployment in deployments:
        try:
            placements[deployment] = question.place(deployment)
        except NoRouteError as error:
            last_error = error
    if not placements:
        raise InputError(f"No deployment that fills the cluster has routes. {last_error}")
    loads = on_all_cores(
        lambda placed: loads_within_limits(question, placed.pools),
        placements.values(),
        "deployments",
    )
    if not any(loads):
        lightest = [lightest_load(question, placed.pools) for placed in placements.values()]
        raise InputError(
            "No deployment meets the limits, even with one client for each replica. The least ttft "
            f"is then {format_time(min(point.ttft for point in lightest))}, and the least tpot "
            f"{format_time(min(point.tpot for point in lightest))}. Raise the limits."
        )
    cluster = question.simulator.cluster
    return [
        LoadTestedDeployment(
            deployment, points, deployment_notes(cluster, placed.pools, placed.gpus)
        )
        for (deployment, placed), points in zip(placements.items(), loads, strict=True)
        if points
    ]


def _table_row(
    tested: LoadTestedDeployment, point: LoadPoint, gpu_hour: GpuHourPrice
) -> dict[str, Any]:
    gpus = tested.deployment.n_gpus
    return {
        "deployment": tested.deployment.label,
        "tokens_per_second": point.tokens_per_second,
        "tokens_per_gpu": point.tokens_per_second / gpus,
        "tokens_per_user": 1 / point.tpot if point.tpot else None,
        "ttft": point.ttft,
        "tpot": point.tpot,
        "dollars_per_million_tokens": gpu_hour.per_million_tokens(gpus, point.tokens_per_second),
        "concurrency": point.concurrency,
        "rate": point.rate,
        "gpus": gpus,
        **tested.deployment.as_row(),
        "notes": notes_in_one_cell((*tested.notes, *gpu_hour.notes)),
    }


def _ranked(points: pl.DataFrame) -> pl.DataFrame:
    """Keeps each deployment's best row and the Pareto front, with the highest throughput first."""
    per_gpu = pl.col("tokens_per_gpu")
    throughput = pl.col("tokens_per_second")
    fastest_first = points.sort("tpot", -per_gpu)
    marked = fastest_first.with_columns(pareto=per_gpu == per_gpu.cum_max())
    kept = marked.filter(pl.col("pareto") | (throughput == throughput.max().over("deployment")))
    return kept.sort(-throughput, "tpot").select(pl.exclude("notes"), "notes")
