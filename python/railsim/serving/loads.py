"""Raises the load on a deployment until it misses a limit on latency."""

from math import inf, isqrt

from railsim.serving.candidates import DeploymentQuery
from railsim.serving.capacity import SaturatedPool, capacity_limits
from railsim.serving.steady import LoadPoint, SteadyRuns
from railsim.serving.steps import ServingPool

# Requests that arrive at random need headroom, both in the KV caches and in each pool's capacity.
_MAX_LOAD = 0.95
_BISECTIONS = 4


def loads_within_limits(question: DeploymentQuery, pools: list[ServingPool]) -> list[LoadPoint]:
    """Returns the loads that were tried and that meet the limits, from the lightest up.

    The number of clients doubles until it misses a limit, and is then bisected.
    """
    lengths = question.input_tokens, question.output_tokens
    runs = SteadyRuns(pools, *lengths, question.simulator.settings.seed)
    decode = runs.sampled_pools[0]
    fewest_clients = runs.sampled_replicas
    slots = decode.replicas * decode.costs.workers * SaturatedPool(decode, *lengths).largest_batch
    too_many_clients = max(int(_MAX_LOAD * slots), fewest_clients) + 1
    max_rate = inf
    if len(pools) > 1:
        max_rate = _MAX_LOAD * min(capacity_limits(pools, *lengths).values())
    points: list[LoadPoint] = []

    def try_load(clients: int) -> bool:
        """Adds this load to `points` if it meets the limits, and returns whether it does."""
        point = runs.closed_loop(clients)
        # A `ttft` that has risen a third of the way from the lightest load's to the limit shows a
        # queue. Requests that arrive at random may then wait longer than a closed loop's clients.
        if points and (2 * points[0].ttft + question.ttft) / 3 < point.ttft <= question.ttft:
            point = point._replace(ttft=max(point.ttft, runs.open_loop_ttft(clients, point.rate)))
        is_in_time = point.ttft <= question.ttft and point.tpot <= question.tpot
        has_headroom = point.rate <= max_rate or clients == fewest_clients
        if not (is_in_time and has_headroom):
            return False
        points.append(point)
        return True

    low = high = fewest_clients
    while high < too_many_clients and try_load(high):
        low = high
        high = min(2 * high, too_many_clients)
    for _ in range(_BISECTIONS):
        middle = isqrt(low * high)
        if middle == low:
            break
        if try_load(middle):
            low = middle
        else:
            high = middle
    return points


def lightest_load(question: DeploymentQuery, pools: list[ServingPool]) -> LoadPoint:
    """Returns the figures with one client for each replica, whether or not they meet the limits."""
    seed = question.simulator.settings.seed
    runs = SteadyRuns(pools, question.input_tokens, question.output_tokens, seed)
    return runs.closed_loop(runs.sampled_replicas)
