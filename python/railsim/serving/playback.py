"""Plays requests through pools, in the loop that is written in Rust."""

from typing import Any, NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, floats
from railsim._base.extension import core
from railsim.serving.steps import Demands, Policy, Pool, StepCosts


class LoadedPool(NamedTuple):
    demands: Demands
    policy: Policy
    costs: StepCosts


class _Stream(NamedTuple):
    arrival: Floats
    intake: Floats
    steps: Ints
    clients: int | None


class Outcome(NamedTuple):
    """The moments of each request's life, and the replica that decoded it."""

    arrival: Floats
    first_token: Floats
    finish: Floats
    replica: Ints
    usage: list[dict[str, Any]]
    """For each pool: its `seconds` by part, its `peak_bytes` of cache, and its `preemptions`."""

    @property
    def ttft(self) -> Floats:
        return self.first_token - self.arrival

    def tpot(self, output_tokens: Ints) -> Floats:
        """NaN for an answer of one token."""
        later_tokens = np.where(output_tokens > 1, output_tokens - 1, np.nan)
        return floats((self.finish - self.first_token) / later_tokens)

    @property
    def time(self) -> float:
        return float(self.finish.max() - self.arrival.min())


def play(
    pools: list[Pool],
    input_tokens: Ints,
    output_tokens: Ints,
    *,
    arrival: Floats | None = None,
    clients: int | None = None,
    prefilled: int = 0,
) -> Outcome:
    """Requests come at their `arrival`, which must rise, or from so many `clients` in turn.

    Each must fit in each pool's cache. So many of the first are `prefilled` already.
    """
    inference = pools[0].inference
    intake = inference.host(inference.engine.intake + input_tokens * inference.engine.intake_token)
    arrival = floats([]) if arrival is None else arrival
    stream = _Stream(arrival, floats(intake), pools[0].rates.steps(output_tokens), clients)
    decode, *prefill = (
        LoadedPool(pool.demands(input_tokens, output_tokens), pool.policy, pool.costs)
        for pool in pools
    )
    for demands, *_ in (decode, *prefill):
        demands.prompt_tokens[:prefilled], demands.prompt_attention[:prefilled] = 1, 0.0
    return Outcome(**core.serve_requests(stream, decode, prefill[0] if prefill else None))
