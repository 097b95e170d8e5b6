"""Measures a deployment's steady state under a load, with a short run that starts in that state."""

from dataclasses import replace
from math import ceil
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Ints, ints
from railsim.serving.playback import play_requests
from railsim.serving.requests import poisson_arrivals
from railsim.serving.steps import ServingPool

# The fewest requests to measure. An open loop needs more, because a queue that is near its
# capacity takes a long time to settle.
_MIN_CLOSED_LOOP_REQUESTS = 1500
_MIN_OPEN_LOOP_REQUESTS = 20_000
# A large deployment is sampled down to decode replicas with about this many GPUs in all.
_SAMPLED_GPUS = 16
# Rounding down may leave a sample with no less than this share of the prefill replicas due to it.
_MIN_PREFILL_SHARE = 0.97


class LoadPoint(NamedTuple):
    """The figures of a whole deployment under one load. The latencies are means."""

    concurrency: int
    tokens_per_second: float
    rate: float
    ttft: float
    tpot: float


class _DrawnRequests(NamedTuple):
    input_tokens: Ints
    output_tokens: Ints
    measured: slice
    """The requests that start after the run has settled, and finish before requests run out."""


class SteadyRuns:
    """Plays loads on a sample of a deployment's replicas, and scales the results up.

    An argument `clients` counts the clients of the sample, not of the whole deployment.
    """

    def __init__(
        self, pools: list[ServingPool], input_tokens: Ints, output_tokens: Ints, seed: int
    ) -> None:
        decode = pools[0]
        self.sampled_replicas = _count_replicas_to_sample(pools)
        self.sampled_pools = []
        for pool in pools:
            replicas = pool.replicas * self.sampled_replicas // decode.replicas
            self.sampled_pools.append(replace(pool, traffic=pool.traffic.sampled(replicas)))
        self._scale = decode.replicas / self.sampled_replicas
        self._input_tokens = input_tokens
        self._output_tokens = output_tokens
        self._seed = seed

    def closed_loop(self, clients: int) -> LoadPoint:
        """Returns the steady state when each client sends a request as its last one finishes."""
        count = max(clients // 2, _MIN_CLOSED_LOOP_REQUESTS)
        prompts, answers, measured = self._draw_requests(clients, count)
        outcome = play_requests(
            self.sampled_pools, prompts, answers, clients=clients, prefilled=clients
        )
        # By Little's law, the rate is the number of clients divided by the time of a request.
        request_seconds = (outcome.finish - outcome.arrival)[measured].sum()
        tokens_per_second = self._scale * clients * answers[measured].sum() / request_seconds
        tpots = outcome.tpot(answers)[measured]
        return LoadPoint(
            concurrency=round(clients * self._scale),
            tokens_per_second=tokens_per_second,
            rate=tokens_per_second / self._output_tokens.mean(),
            ttft=outcome.ttft[measured].mean(),
            tpot=np.nansum(tpots) / max(np.isfinite(tpots).sum(), 1),
        )

    def open_loop_ttft(self, clients: int, rate: float) -> float:
        """Returns the mean `ttft` when the whole deployment gets Poisson arrivals at `rate`.

        The run starts with as many requests in progress as there are `clients`.
        """
        count = max(clients, _MIN_OPEN_LOOP_REQUESTS)
        prompts, answers, measured = self._draw_requests(clients, count)
        drawn = poisson_arrivals(len(prompts) - clients, np.random.default_rng(self._seed))
        # A queue is sensitive to its rate, so the arrivals are stretched to exactly that rate.
        stretched = drawn / drawn[-1] * len(drawn) * self._scale / rate
        arrival = np.append(np.zeros(clients), stretched)
        outcome = play_requests(
            self.sampled_pools, prompts, answers, arrival=arrival, prefilled=clients
        )
        return float(outcome.ttft[measured].mean())

    def _draw_requests(self, clients: int, count: int) -> _DrawnRequests:
        """Draws `count` requests to measure, with one more for each client before and after them.

        The first requests are part-way through their answers, as they would be at any moment.
        """
        random = np.random.default_rng(self._seed)
        outputs = self._output_tokens
        rows = random.integers(len(outputs), size=count + 2 * clients)
        # The longer an answer is, the more likely it is to be in progress.
        rows[:clients] = random.choice(len(outputs), clients, p=outputs / outputs.sum())
        answers = outputs[rows]
        share_left = 1 - random.random(clients)
        answers[:clients] = ints(np.ceil(answers[:clients] * share_left))
        return _DrawnRequests(self._input_tokens[rows], answers, slice(clients, clients + count))


def _count_replicas_to_sample(pools: list[ServingPool]) -> int:
    """Returns the fewest decode replicas with which a sample nearly keeps the pools' ratio."""
    decode = pools[0]
    prefill = pools[-1]
    fewest = min(ceil(_SAMPLED_GPUS / decode.inference.pool.tp), decode.replicas)
    for replicas in range(fewest, decode.replicas):
        prefill_replicas = prefill.replicas * replicas / decode.replicas
        if int(prefill_replicas) >= _MIN_PREFILL_SHARE * prefill_replicas:
            return replicas
    return decode.replicas
