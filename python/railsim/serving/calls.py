"""`serve`."""

import numpy as np

from railsim._base.checks import whole_number
from railsim._base.choices import RoutingName
from railsim._base.errors import InputError
from railsim._base.progress import Progress
from railsim._base.units import format_size
from railsim.fabric import Cluster, check_cluster
from railsim.llm.deployment import Deployment, check_deployment
from railsim.llm.model import Model, as_model
from railsim.pricing import PricesLike
from railsim.serving.playback import play
from railsim.serving.pools import build_pools, inferences_of, what_would_fit
from railsim.serving.prices import GpuHour
from railsim.serving.requests import Requests, RequestsLike, check_requests
from railsim.serving.result import Served
from railsim.serving.steps import Pool, StatedRates
from railsim.training.experts import routing_of
from railsim.workloads import Settings, Simulator


@Progress("Serving")
def serve(
    cluster: Cluster,
    model: Model | str,
    deployment: Deployment,
    requests: RequestsLike,
    *,
    concurrency: int | None = None,
    skew: float = 0.0,
    speculation: float = 0.0,
    prefix_hits: float = 0.0,
    gpu_hour_dollars: float | None = None,
    prices: PricesLike = None,
    routing: RoutingName | None = None,
    seed: int = 0,
) -> Served:
    """Follows each request through a deployment, whose traffic crosses the cluster's fabric.

    Args:
        cluster: The replicas take its first GPUs that work, in the fewest domains.
        model: A `Model`, or a name in the catalogue.
        deployment: The replicas, and any separate pool that prefills.
        requests: A table of `arrival`, `input_tokens` and `output_tokens`, or a file that
            `read_requests` reads.
        concurrency: The clients of a closed loop, over all replicas. Each sends the next row once
            its last has finished, and `arrival` is not needed.
        skew: How unevenly tokens go to experts, as in `train_step`.
        speculation: The drafted tokens that a step accepts for each request, such as 0.8.
        prefix_hits: The share of each prompt that is in the cache already.
        gpu_hour_dollars: What an hour of one GPU costs, with its network and power. Unset, it is
            the cost of owning the cluster, at the defaults of `advise`.
        prices: Of the network, as in `cost`.
        routing: As in `collective`.
        seed: For the experts' popularity and for hashed routes.

    Returns:
        Each request's latencies, and the deployment's throughput and cost.

    Example:
        >>> cluster, requests = rs.rail_only("dgx-h200", gpus=8), rs.request_mix(rate=2.0)
        >>> rs.serve(cluster, "deepseek-v3", rs.Deployment(tp=8), requests).keeps_up
        True
    """
    cluster, model = check_cluster(cluster), as_model(model)
    settings, rates = Settings.checked(routing, seed), StatedRates.checked(speculation, prefix_hits)
    clients = None if concurrency is None else whole_number("concurrency", concurrency, most=2**31)
    gpu_hour = GpuHour.checked(cluster, gpu_hour_dollars, prices)
    tokens_go = routing_of(model, skew=skew, limit=None, seed=settings.seed)
    inferences = inferences_of(cluster, model, check_deployment(deployment), tokens_go)
    given = check_requests(requests, needs_arrival=clients is None)
    order = np.arange(given.table.height) if clients else np.argsort(given.arrival, kind="stable")
    pools, gpus = build_pools(Simulator(cluster, settings), inferences, rates)
    for pool in pools:
        _refuse_oversized(pool, given)
    # Moments near zero keep their precision.
    arrival = None if clients else given.arrival[order] - given.arrival.min()
    lengths = given.input_tokens[order], given.output_tokens[order]
    outcome = play(pools, *lengths, arrival=arrival, clients=clients)
    return Served(cluster, deployment, clients, given, pools, gpus, order, outcome, gpu_hour)


def _refuse_oversized(pool: Pool, requests: Requests) -> None:
    for row in pool.oversized(requests.input_tokens, requests.output_tokens)[:1].tolist():
        tokens = requests.input_tokens[row] + (requests.output_tokens[row] if pool.decodes else 0)
        cache, room = pool.inference.footprint.cache, pool.policy.cache_bytes
        lengths = np.linspace(0, tokens, 1001).round()
        most = lengths[cache(lengths) <= room].max(initial=0)
        raise InputError(
            f"{requests.place(row)} is larger than the KV cache. Its {tokens:,} tokens take "
            f"{format_size(float(cache(tokens)))} on a GPU for {pool.name}, which has "
            f"{format_size(room)}, or room for about {most:,.0f}. Leave the request out. "
            f"Or use {what_would_fit(pool.inference, tokens)}."
        )
