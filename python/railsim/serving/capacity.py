"""The most requests a second that pools can finish: all their workers are full, all the time."""

import numpy as np

from railsim._base.columns import Floats, Ints
from railsim.serving.steps import Batch, Pool

# So many requests stand for a longer table.
_SAMPLE = 10_000


class SteadyState:
    """A pool's workers under a steady flow of requests like these."""

    def __init__(self, pool: Pool, input_tokens: Ints, output_tokens: Ints) -> None:
        every = -(-len(input_tokens) // _SAMPLE)
        self._pool, demands = pool, pool.demands(input_tokens[::every], output_tokens[::every])
        steps = pool.rates.steps(output_tokens[::every]) if pool.decodes else 0 * demands.step_bytes
        # A request is in a batch for as long as it has steps, so long ones are met more often.
        presence = steps + 1
        self._steps, self._prompt_tokens = steps.mean(), demands.prompt_tokens.mean()
        self._prompt_attention = demands.prompt_attention.mean()
        self._step_attention = np.average(demands.step_attention, weights=presence)
        to_come = demands.step_bytes * steps * (1 + pool.policy.reserved_share) / 2
        held = np.average(demands.prompt_bytes + to_come, weights=presence)
        self.largest_batch = max(min(pool.policy.max_batch, pool.policy.cache_bytes // held), 1)

    def rate(self, batch: float | None = None) -> float:
        """Requests a second of the whole pool, if each worker decodes so many at once."""
        seconds = self._seconds_a_request(batch or self.largest_batch)
        with np.errstate(divide="ignore"):
            return float((self._pool.costs.workers / seconds).sum())

    def decoding_step(self, batch: float) -> Floats:
        tokens = batch * self._pool.policy.decode_tokens
        return self._pool.step_seconds(Batch(tokens, batch, batch * self._step_attention, False))

    def _seconds_a_request(self, batch: float) -> Floats:
        """For each replica, the time that one of its workers spends on a request."""
        policy = self._pool.policy
        if not self._pool.prefills:
            return self._steps / batch * self.decoding_step(batch)
        if not (policy.mixes_prompts and self._steps):
            prompts = min(policy.step_tokens / self._prompt_tokens, self.largest_batch)
            decoding = self._steps / batch * self.decoding_step(batch)
            return self._step_with(prompts, decoding=0) / prompts + decoding
        # Prompts come as fast as requests leave, and a step takes as much of them as it can.
        tokens_a_request = self._steps * policy.decode_tokens + self._prompt_tokens
        batch = min(batch, policy.step_tokens * self._steps / tokens_a_request)
        room = (policy.step_tokens - batch * policy.decode_tokens) / self._prompt_tokens
        prompts = min(max(batch / self._steps, 1.0), room)
        other_steps = max(self._steps / batch - 1 / prompts, 0.0)
        return self._step_with(prompts, batch) / prompts + other_steps * self.decoding_step(batch)

    def _step_with(self, prompts: float, decoding: float) -> Floats:
        tokens = prompts * self._prompt_tokens + decoding * self._pool.policy.decode_tokens
        attention = prompts * self._prompt_attention + decoding * self._step_attention
        return self._pool.step_seconds(Batch(tokens, prompts + decoding, attention, True))


def capacity_of(pools: list[Pool], input_tokens: Ints, output_tokens: Ints) -> dict[str, float]:
    """Requests a second for each thing that can limit them: a pool, or the sending of caches."""
    limits = {
        f"the pool for {pool.name}": SteadyState(pool, input_tokens, output_tokens).rate()
        for pool in pools
    }
    for prefill in pools[1:]:
        size = np.mean(pools[0].inference.footprint.cache(input_tokens))
        sends = prefill.costs.workers / (size * prefill.costs.send_per_byte)
        limits["the sending of KV caches"] = float(sends.sum())
    return limits
