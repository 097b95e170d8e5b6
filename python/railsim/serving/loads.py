"""Raises a deployment's load until it misses a limit on latency."""

from math import inf, isqrt

from railsim.serving.candidates import Question
from railsim.serving.capacity import FullWorkers, capacity_of
from railsim.serving.steady import Point, SteadyRuns
from railsim.serving.steps import Pool

# Arrivals that do not wait for their answers need some room to spare, in caches and in each pool.
_MOST_LOAD = 0.95
_BISECTIONS = 4


def rising_loads(question: Question, pools: list[Pool]) -> list[Point]:
    """The points within the limits, by rising load."""
    lengths = question.input_tokens, question.output_tokens
    runs = SteadyRuns(pools, *lengths, question.simulator.settings.seed)
    decode, fewest = runs.played[0], runs.played[0].replicas
    room = fewest * decode.costs.workers * FullWorkers(decode, *lengths).largest_batch
    most_rate = _MOST_LOAD * min(capacity_of(pools, *lengths).values()) if pools[1:] else inf
    points: list[Point] = []

    def is_within(clients: int) -> bool:
        point = runs.closed_loop(clients)
        # Once a queue has formed, requests that come at random may wait longer than clients do.
        if points and (2 * points[0].ttft + question.ttft) / 3 < point.ttft <= question.ttft:
            point = point._replace(ttft=max(point.ttft, runs.open_ttft(clients, point.rate)))
        in_time = point.ttft <= question.ttft and point.tpot <= question.tpot
        if is_kept := in_time and (point.rate <= most_rate or clients == fewest):
            points.append(point)
        return is_kept

    good, bad, too_many = fewest, fewest, max(int(_MOST_LOAD * room), fewest) + 1
    while bad < too_many and is_within(bad):
        good, bad = bad, min(2 * bad, too_many)
    for _ in range(_BISECTIONS):
        if (clients := isqrt(good * bad)) == good:
            break
        good, bad = (clients, bad) if is_within(clients) else (good, clients)
    return points


def lightest_load(question: Question, pools: list[Pool]) -> Point:
    """With one client for each replica, whatever the limits."""
    lengths = question.input_tokens, question.output_tokens
    runs = SteadyRuns(pools, *lengths, question.simulator.settings.seed)
    return runs.closed_loop(runs.played[0].replicas)
