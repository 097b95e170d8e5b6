"""The most requests a second that pools can finish, when there are always more waiting."""

import numpy as np

from railsim._base.columns import Floats, Ints
from railsim.serving.steady import SteadyRuns
from railsim.serving.steps import Batch, Pool

# So many requests stand for a longer table.
_SAMPLE = 10_000
# With so many clients for each place in a batch, no place stays empty.
_OVERFULL, _MOST_CLIENTS = 1.25, 1_000_000


class FullWorkers:
    """A pool's workers, if each step has as many mean requests as it can take."""

    def __init__(self, pool: Pool, input_tokens: Ints, output_tokens: Ints) -> None:
        every = -(-len(input_tokens) // _SAMPLE)
        self._pool, demands = pool, pool.demands(input_tokens[::every], output_tokens[::every])
        steps = pool.rates.steps(output_tokens[::every]) if pool.decodes else 0 * demands.step_bytes
        # A request is in a batch for as long as it has steps, so long ones are met more often.
        presence = steps + 1
        self._steps, self._prompt_tokens = float(steps.mean()), float(demands.prompt_tokens.mean())
        self._prompt_attention = demands.prompt_attention.mean()
        self._step_attention = np.average(demands.step_attention, weights=presence)
        growth = demands.step_bytes * steps * (1 + pool.policy.reserved_share) / 2
        held = np.average(demands.prompt_bytes + growth, weights=presence)
        self.largest_batch = max(min(pool.policy.max_batch, pool.policy.cache_bytes // held), 1)

    def decoding_step(self, batch: float) -> Floats:
        """The seconds on each replica, if every worker decodes so many requests."""
        tokens = batch * self._pool.policy.decode_tokens
        return self._pool.step_seconds(Batch(tokens, batch, batch * self._step_attention, False))

    def decode_rate(self, batch: float) -> float:
        """Requests a second of the whole pool, if it only decodes."""
        return self._in_steps_of(batch / max(self._steps, 1e-9), self.decoding_step(batch))

    def prefill_rate(self) -> float:
        """The same, if it only prefills."""
        prompts = min(self._pool.policy.step_tokens / self._prompt_tokens, self.largest_batch)
        batch = Batch(
            prompts * self._prompt_tokens, prompts, prompts * self._prompt_attention, True
        )
        return self._in_steps_of(prompts, self._pool.step_seconds(batch))

    def _in_steps_of(self, requests: float, seconds: Floats) -> float:
        return float((self._pool.costs.workers * requests / seconds).sum())


def capacity_of(pools: list[Pool], input_tokens: Ints, output_tokens: Ints) -> dict[str, float]:
    """Requests a second, for each thing that can limit them."""
    decoding = FullWorkers(pools[0], input_tokens, output_tokens)
    if len(pools) == 1:
        # Prompts, decoding and preemptions get in each other's way, so only a run can tell.
        runs = SteadyRuns(pools, input_tokens, output_tokens, seed=0)
        places = runs.played[0].replicas * pools[0].costs.workers * decoding.largest_batch
        return {"it": runs.closed_loop(min(int(_OVERFULL * places) + 1, _MOST_CLIENTS)).rate}
    size, costs = np.mean(pools[0].inference.footprint.cache(input_tokens)), pools[1].costs
    return {
        "its decode pool": decoding.decode_rate(decoding.largest_batch),
        "its prefill pool": FullWorkers(pools[1], input_tokens, output_tokens).prefill_rate(),
        "its sending of KV caches": float((costs.workers / (size * costs.send_per_byte)).sum()),
    }
