"""A deployment's steady state under a load, from a short run that starts in such a state."""

from dataclasses import replace
from math import ceil
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Ints, ints
from railsim.serving.playback import play
from railsim.serving.requests import poisson_arrivals
from railsim.serving.steps import Pool

# The fewest requests to measure. An open queue near its limit takes long to settle.
_FEWEST_CLOSED, _FEWEST_OPEN = 1500, 20_000
# Of a larger deployment, replicas with about so many GPUs are played.
_PLAYED_GPUS = 16


class Point(NamedTuple):
    """Figures of the whole deployment. Latencies are means."""

    concurrency: int
    tokens_per_second: float
    rate: float
    ttft: float
    tpot: float


class SteadyRuns:
    """Counts of clients are those of the replicas that are `played`."""

    def __init__(
        self, pools: list[Pool], input_tokens: Ints, output_tokens: Ints, seed: int
    ) -> None:
        self.played, self._scale = _sampled(pools)
        self._inputs, self._outputs, self._seed = input_tokens, output_tokens, seed

    def closed_loop(self, clients: int) -> Point:
        prompts, answers, measured = self._drawn(clients, max(clients // 2, _FEWEST_CLOSED))
        outcome = play(self.played, prompts, answers, clients=clients, prefilled=clients)
        # By Little's law, the rate is the clients over the time that a request takes.
        seconds = (outcome.finish - outcome.arrival)[measured].sum()
        tokens_per_second = self._scale * clients * answers[measured].sum() / seconds
        tpots = outcome.tpot(answers)[measured]
        return Point(
            concurrency=round(clients * self._scale),
            tokens_per_second=tokens_per_second,
            rate=tokens_per_second / self._outputs.mean(),
            ttft=outcome.ttft[measured].mean(),
            tpot=np.nansum(tpots) / max(np.isfinite(tpots).sum(), 1),
        )

    def open_ttft(self, clients: int, rate: float) -> float:
        """The mean, if requests come at random at this rate, and so many are under way at first."""
        prompts, answers, measured = self._drawn(clients, max(clients, _FEWEST_OPEN))
        later = poisson_arrivals(len(prompts) - clients, np.random.default_rng(self._seed))
        # The draw is stretched to the very rate, since a queue is sensitive to that.
        arrival = np.append(np.zeros(clients), later / later[-1] * len(later) * self._scale / rate)
        outcome = play(self.played, prompts, answers, arrival=arrival, prefilled=clients)
        return float(outcome.ttft[measured].mean())

    def _drawn(self, clients: int, count: int) -> tuple[Ints, Ints, slice]:
        """The first requests are part-way through their answers, as they would be at any moment.

        So many to measure come once the start has settled, and finish before the requests run out.
        """
        random, outputs = np.random.default_rng(self._seed), self._outputs
        rows = random.integers(len(outputs), size=count + 2 * clients)
        # A long answer is the likelier to be under way.
        rows[:clients] = random.choice(len(outputs), clients, p=outputs / outputs.sum())
        answers = outputs[rows]
        answers[:clients] = ints(np.ceil(answers[:clients] * (1 - random.random(clients))))
        return self._inputs[rows], answers, slice(clients, clients + count)


def _sampled(pools: list[Pool]) -> tuple[list[Pool], float]:
    """Fewer replicas of each pool, in nearly their ratio, and how many times that the whole is."""
    decode, last = pools[0], pools[-1]
    fewest = min(ceil(_PLAYED_GPUS / decode.inference.pool.tp), decode.replicas)
    for kept in range(fewest, decode.replicas + 1):
        due = last.replicas * kept / decode.replicas
        if int(due) >= 0.97 * due:
            break
    sample = [
        replace(pool, traffic=pool.traffic.sampled(pool.replicas * kept // decode.replicas))
        for pool in pools
    ]
    return sample, decode.replicas / kept
