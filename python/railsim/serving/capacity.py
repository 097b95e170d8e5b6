"""Estimates the most requests a second that pools can finish when more are always waiting."""

import numpy as np

from railsim._base.columns import Floats, Ints
from railsim._base.divisors import ceil_div
from railsim.serving.steady import SteadyRuns
from railsim.serving.steps import Batch, ServingPool

# A longer table of requests is sampled down to this many rows.
_MAX_SAMPLED_REQUESTS = 10_000
# With this many clients for each slot in a batch, no slot stays empty.
_CLIENTS_PER_SLOT = 1.25
_MAX_CLIENTS = 1_000_000


class SaturatedPool:
    """A pool in which every step is filled with requests of the mean length."""

    def __init__(self, pool: ServingPool, input_tokens: Ints, output_tokens: Ints) -> None:
        self._pool = pool
        stride = ceil_div(len(input_tokens), _MAX_SAMPLED_REQUESTS)
        demands = pool.demands(input_tokens[::stride], output_tokens[::stride])
        if pool.decodes:
            steps = pool.rates.decode_steps(output_tokens[::stride])
        else:
            steps = np.zeros_like(demands.step_bytes)
        self._mean_steps = float(steps.mean())
        self._prompt_tokens = float(demands.prompt_tokens.mean())
        self._prompt_attention = demands.prompt_attention.mean()
        # A request stays in the batch for all its steps, so long requests weigh more in a batch.
        steps_in_batch = steps + 1
        self._step_attention = np.average(demands.step_attention, weights=steps_in_batch)
        # On average a request has written half of its answer, and part of the rest is reserved.
        answer_bytes = demands.step_bytes * steps * (1 + pool.policy.reserved_share) / 2
        request_bytes = np.average(demands.prompt_bytes + answer_bytes, weights=steps_in_batch)
        requests_that_fit = pool.policy.cache_bytes // request_bytes
        self.largest_batch = max(min(pool.policy.max_batch, requests_that_fit), 1)

    def decode_step_seconds(self, batch: float) -> Floats:
        """Returns each replica's time for a step in which every worker decodes `batch` requests."""
        work = Batch(
            tokens=batch * self._pool.policy.decode_tokens,
            requests=batch,
            attention=batch * self._step_attention,
            has_prompt=False,
        )
        return self._pool.step_seconds(work)

    def decode_rate(self, batch: float) -> float:
        """Returns the requests a second of the whole pool, if it only decodes."""
        finished_per_step = batch / max(self._mean_steps, 1e-9)
        return self._pool_rate(finished_per_step, self.decode_step_seconds(batch))

    def prefill_rate(self) -> float:
        """Returns the requests a second of the whole pool, if it only prefills."""
        prompts = min(self._pool.policy.step_tokens / self._prompt_tokens, self.largest_batch)
        work = Batch(
            tokens=prompts * self._prompt_tokens,
            requests=prompts,
            attention=prompts * self._prompt_attention,
            has_prompt=True,
        )
        return self._pool_rate(prompts, self._pool.step_seconds(work))

    def _pool_rate(self, finished_per_step: float, step_seconds: Floats) -> float:
        """Adds up the rates of all workers, given the time of a step on each replica."""
        return float((self._pool.costs.workers * finished_per_step / step_seconds).sum())


def capacity_limits(
    pools: list[ServingPool], input_tokens: Ints, output_tokens: Ints
) -> dict[str, float]:
    """Returns the most requests a second that each possible bottleneck allows, by its name."""
    decode = pools[0]
    saturated = SaturatedPool(decode, input_tokens, output_tokens)
    if len(pools) == 1:
        # Prompts, decoding and preemptions interfere with each other, so this needs a simulation.
        runs = SteadyRuns(pools, input_tokens, output_tokens, seed=0)
        slots = runs.sampled_replicas * decode.costs.workers * saturated.largest_batch
        clients = min(int(_CLIENTS_PER_SLOT * slots) + 1, _MAX_CLIENTS)
        return {"the deployment": float(runs.closed_loop(clients).rate)}
    prefill = pools[1]
    mean_cache_bytes = np.mean(decode.inference.footprint.cache(input_tokens))
    send_seconds = mean_cache_bytes * prefill.costs.send_per_byte
    return {
        "the decode pool": saturated.decode_rate(saturated.largest_batch),
        "the prefill pool": SaturatedPool(prefill, input_tokens, output_tokens).prefill_rate(),
        "the transfer of KV caches": float((prefill.costs.workers / send_seconds).sum()),
    }
