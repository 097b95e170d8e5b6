"""Plays requests through pools, by calling the event loop in rust/core/src/serving."""

from typing import NamedTuple, TypedDict

import numpy as np

from railsim._base.columns import Floats, Ints, floats
from railsim._base.extension import core
from railsim.serving.steps import BatchingPolicy, RequestDemands, ServingPool, StepCosts


class LoadedPool(NamedTuple):
    """A pool together with what the requests ask of it, as the Rust loop reads it."""

    demands: RequestDemands
    policy: BatchingPolicy
    costs: StepCosts


class _RequestStream(NamedTuple):
    """The requests, as the Rust loop reads them."""

    arrival: Floats
    intake: Floats
    """The seconds from each request's arrival until a replica sees it."""
    steps: Ints
    """The number of decoding steps that follow each request's first token."""
    clients: int | None


class PoolUsage(TypedDict):
    """What a pool did during a run."""

    seconds: dict[str, float]
    """The time spent on each part of a step, summed over the replicas."""
    peak_bytes: int
    """The most that any worker's KV cache held on one GPU."""
    preemptions: int


class Outcome(NamedTuple):
    """When each request arrived, got its first token and finished, and which replica decoded it."""

    arrival: Floats
    first_token: Floats
    finish: Floats
    replica: Ints
    usage: list[PoolUsage]
    """One entry for each pool."""

    @property
    def ttft(self) -> Floats:
        return self.first_token - self.arrival

    def tpot(self, output_tokens: Ints) -> Floats:
        """Returns each request's time per output token, which is NaN if it has only one token."""
        later_tokens = np.where(output_tokens > 1, output_tokens - 1, np.nan)
        return floats((self.finish - self.first_token) / later_tokens)

    @property
    def time(self) -> float:
        return float(self.finish.max() - self.arrival.min())


def play_requests(
    pools: list[ServingPool],
    input_tokens: Ints,
    output_tokens: Ints,
    *,
    arrival: Floats | None = None,
    clients: int | None = None,
    prefilled: int = 0,
) -> Outcome:
    """Serves the requests. Every request must fit in the KV cache of every pool.

    Args:
        pools: The pool that decodes, followed by the prefill pool if there is one.
        input_tokens: The length of each prompt.
        output_tokens: The length of each answer.
        arrival: When each request arrives, in ascending order.
        clients: The number of clients in a closed loop, which then replace `arrival`.
        prefilled: How many requests at the front have had their prompts computed already.
    """
    inference = pools[0].inference
    intake = inference.on_host(
        inference.engine.intake + input_tokens * inference.engine.intake_token
    )
    stream = _RequestStream(
        arrival=floats([]) if arrival is None else arrival,
        intake=floats(intake),
        steps=pools[0].rates.decode_steps(output_tokens),
        clients=clients,
    )
    loaded_pools = []
    for pool in pools:
        demands = pool.demands(input_tokens, output_tokens)
        demands.prompt_tokens[:prefilled] = 1
        demands.prompt_attention[:prefilled] = 0.0
        loaded_pools.append(LoadedPool(demands, pool.policy, pool.costs))
    prefill = loaded_pools[1] if len(loaded_pools) > 1 else None
    return Outcome(**core.serve_requests(stream, loaded_pools[0], prefill))
