"""The public function `serve`."""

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
from railsim.serving.playback import play_requests
from railsim.serving.pools import advise_what_fits, build_pools, pool_inferences
from railsim.serving.prices import GpuHourPrice
from railsim.serving.requests import CheckedRequests, RequestsLike, check_requests
from railsim.serving.result import Served
from railsim.serving.steps import ServingPool, StatedRates
from railsim.training.experts import expert_routing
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
    """Follows each request through a deployment, whose traffic crosses the cluster's network.

    Args:
        cluster: The cluster to serve on. The replicas take its first working GPUs, in equal slices
            of the fewest domains. For a mixed cluster, pass one vendor's cluster at a time.
        model: A `Model`, or the name of a model in the catalogue.
        deployment: The replicas, and any separate pool that prefills for them.
        requests: A Polars table with the columns `arrival`, `input_tokens` and `output_tokens`,
            such as `request_mix` draws, or the path of a file that `read_requests` can read. An
            arrival is in seconds, or is a time with a unit, a duration or a date. The table may
            have 10 million rows, and a length may be up to 16 million tokens.
        concurrency: The number of clients in a closed loop, over all replicas. Each client sends
            the next row as soon as its previous request has finished, so `arrival` is not needed.
            All clients start at once, as in the serving engines' benchmarks, and that burst raises
            the mean `ttft`. By default each request is sent at its `arrival`.
        skew: How unevenly tokens pick experts, as the standard deviation of the logarithm of the
            experts' popularity. It adds to the unevenness that the published runs already have.
        speculation: The mean number of drafted tokens that a step accepts for each request under
            speculative decoding, such as 0.8. A step drafts the next whole number of tokens, and
            each draft costs one more layer and the output head. No measurement backs this option.
        prefix_hits: The share of each prompt that is already in the KV cache, from 0 to 1. That
            share is not computed, but it still takes room in the cache, and a prefill pool still
            sends it. No measurement backs this option.
        gpu_hour_dollars: What an hour of one GPU costs, including its network and power. The
            default is the cost of the cluster's servers, network and power at the default prices
            of `advise`, shared evenly among its GPUs.
        prices: The price list of the network, for the default of `gpu_hour_dollars`. It is "paper"
            (the default), "shop", or a dict or a TOML file as in `cost`.
        routing: "spray" spreads each flow over all shortest paths, "ecmp" hashes each queue pair
            onto one of them, and "nonminimal" also takes longer paths on a network that is not a
            Clos. By default the cluster's technology decides.
        seed: The seed of the experts' popularity, and of the hash under "ecmp".

    Returns:
        A `Served`, with each request's latencies in seconds, and the deployment's throughput and
        cost.

    Raises:
        InputError: If the cluster has too few GPUs, the weights or a request's KV cache do not fit
            in memory, or the deployment's traffic has no route.

    Example:
        >>> cluster = rs.rail_only("dgx-h200", gpus=8)
        >>> requests = rs.request_mix(count=200, rate=2.0)
        >>> served = rs.serve(cluster, "deepseek-v3", rs.Deployment(tp=8), requests)
        >>> round(served.ttft, 2), round(served.tpot, 3), served.keeps_up
        (0.36, 0.04, True)
    """
    cluster = check_cluster(cluster)
    model = as_model(model)
    settings = Settings.checked(routing, seed)
    rates = StatedRates.checked(speculation, prefix_hits)
    clients = None if concurrency is None else whole_number("concurrency", concurrency, most=2**31)
    gpu_hour = GpuHourPrice.checked(cluster, gpu_hour_dollars, prices)
    token_routing = expert_routing(model, skew=skew, limit=None, seed=settings.seed)
    inferences = pool_inferences(cluster, model, check_deployment(deployment), token_routing)
    checked = check_requests(requests, needs_arrival=clients is None)
    if clients:
        order = np.arange(checked.table.height)
        arrival = None
    else:
        order = np.argsort(checked.arrival, kind="stable")
        # Counting from the first arrival keeps the precision that large timestamps would lose.
        arrival = checked.arrival[order] - checked.arrival.min()
    pools, gpus = build_pools(Simulator(cluster, settings), inferences, rates)
    for pool in pools:
        _refuse_oversized_requests(pool, checked)
    outcome = play_requests(
        pools,
        checked.input_tokens[order],
        checked.output_tokens[order],
        arrival=arrival,
        clients=clients,
    )
    return Served(cluster, deployment, clients, checked, pools, gpus, order, outcome, gpu_hour)


def _refuse_oversized_requests(pool: ServingPool, requests: CheckedRequests) -> None:
    """Raises an error for the first request that a worker's KV cache cannot hold."""
    rows = pool.oversized_rows(requests.input_tokens, requests.output_tokens)
    if not rows.size:
        return
    row = int(rows[0])
    tokens = requests.input_tokens[row]
    if pool.decodes:
        tokens += requests.output_tokens[row]
    cache_bytes_of = pool.inference.footprint.cache
    room = pool.policy.cache_bytes
    lengths = np.linspace(0, tokens, 1001).round()
    longest_that_fits = lengths[cache_bytes_of(lengths) <= room].max(initial=0)
    raise InputError(
        f"{requests.location_of(row)} is larger than the KV cache. Its {tokens:,} tokens take "
        f"{format_size(float(cache_bytes_of(tokens)))} on each GPU of the {pool.name} pool, but "
        f"the cache there has {format_size(room)}, which holds about {longest_that_fits:,.0f} "
        f"tokens. Leave the request out. Or use {advise_what_fits(pool.inference, tokens)}."
    )
