"""What `serve` found."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from railsim._base.columns import Ints
from railsim._base.display import Summarized
from railsim._base.units import format_share, format_time
from railsim.fabric import Cluster
from railsim.llm.deployment import Deployment
from railsim.serving.capacity import capacity_of
from railsim.serving.notes import notes_on
from railsim.serving.playback import Outcome
from railsim.serving.prices import GpuHour
from railsim.serving.requests import Requests
from railsim.serving.steps import Pool

if TYPE_CHECKING:
    from altair import TopLevelMixin


@dataclass(frozen=True, eq=False, repr=False)
class Served(Summarized):
    """Requests that a deployment has served. Times are in seconds."""

    cluster: Cluster
    deployment: Deployment
    concurrency: int | None
    """The clients of a closed loop, or None if requests came at their arrivals."""
    _given: Requests
    _pools: list[Pool]
    _gpus: list[Ints]
    _order: Ints
    """The row of the given table that each request of `_outcome` is."""
    _outcome: Outcome
    _gpu_hour: GpuHour

    @cached_property
    def requests(self) -> pl.DataFrame:
        """The table, with each request's `ttft`, `tpot`, `finish` and decoding `replica`.

        `ttft` is the time to its first token, and `tpot` the mean time for each further one, or
        null if it has none.
        """
        outcome, given, back = self._outcome, self._given, np.argsort(self._order)
        arrival = outcome.arrival if self.concurrency else given.arrival
        return given.table.with_columns(
            arrival=arrival,
            ttft=outcome.ttft[back],
            tpot=pl.Series(outcome.tpot(given.output_tokens[self._order])[back], nan_to_null=True),
            finish=arrival + (outcome.finish - outcome.arrival)[back],
            replica=pl.Series(outcome.replica[back], dtype=pl.Int64),
        )

    @property
    def time(self) -> float:
        """From the first arrival to the last finish."""
        return self._outcome.time

    @property
    def ttft(self) -> float:
        """The mean time to the first token."""
        return float(self._outcome.ttft.mean())

    @property
    def tpot(self) -> float:
        """The mean time per output token after the first, over the requests that have any."""
        return float(self.requests.select(pl.col("tpot").mean().fill_null(0.0)).item())

    @property
    def tokens_per_second(self) -> float:
        """The output tokens of all replicas, over `time`."""
        return float(self._given.output_tokens.sum() / self.time)

    @property
    def dollars_per_million_tokens(self) -> float:
        """For output tokens. The deployment's GPUs are paid for all of `time`, busy or not."""
        return self._gpu_hour.per_million_tokens(self.deployment.n_gpus, self.tokens_per_second)

    @property
    def capacity(self) -> float:
        """An estimate of the most such requests a second that it could finish, at any latency."""
        return float(min(self._limits.values()))

    @property
    def keeps_up(self) -> bool:
        """Whether requests arrive no faster than `capacity`, on average.

        A closed loop waits for the deployment, and requests that all come at once have no rate.
        """
        return not self._arrival_rate or self._arrival_rate <= self.capacity

    @property
    def time_breakdown(self) -> pl.DataFrame:
        """What a replica of each `pool` spends `time` on, as a mean over the replicas.

        The parts are "dense" for all matrices but the routed experts, "attention", "experts",
        "network", "host" for what the GPUs wait for their CPU, and "idle".
        """
        rows = []
        for pool, usage in zip(self._pools, self._outcome.usage, strict=True):
            parts = {part: seconds / pool.replicas for part, seconds in usage["seconds"].items()}
            parts["idle"] = max(self.time - sum(parts.values()), 0.0)
            rows += [
                {"pool": pool.name, "part": part, "time": time} for part, time in parts.items()
            ]
        return pl.DataFrame(rows).with_columns(share=pl.col("time") / self.time)

    @property
    def pools(self) -> pl.DataFrame:
        """For each `pool`: the GPUs of its replicas in `ranks`, and its memory.

        `weights`, `cache` and `peak_cache` are bytes on one GPU. `preemptions` counts the times
        that a request lost its cache to others, and had to compute it again.
        """
        return pl.DataFrame(
            {
                "pool": pool.name,
                "ranks": gpus.tolist(),
                "weights": pool.inference.footprint.weights,
                "cache": float(pool.policy.cache_bytes),
                "peak_cache": float(usage["peak_bytes"]),
                "preemptions": usage["preemptions"],
            }
            for pool, gpus, usage in zip(self._pools, self._gpus, self._outcome.usage, strict=True)
        )

    @property
    def notes(self) -> tuple[str, ...]:
        """What its figures rest on."""
        notes = []
        if not self.keeps_up:
            limit = min(self._limits, key=self._limits.__getitem__)
            notes.append(
                f"The deployment cannot keep up. Requests arrive at {self._arrival_rate:,.4g} a "
                f"second, and {limit} manages about {self.capacity:,.4g}. So latencies grow for "
                "as long as the load lasts."
            )
        if preemptions := sum(usage["preemptions"] for usage in self._outcome.usage):
            notes.append(
                f"The KV cache ran full, and requests were preempted {preemptions:,} times."
            )
        rest = notes_on(self.cluster, self._pools, self._gpus)
        return (*notes, *self._given.notes, *rest, *self._gpu_hour.notes)

    def chart(self) -> "TopLevelMixin":
        """Both latencies of the requests, by the moment of their arrival."""
        from railsim.charts.serving import latencies_chart

        return latencies_chart(self.requests, self._title())

    @cached_property
    def _limits(self) -> dict[str, float]:
        return capacity_of(self._pools, self._given.input_tokens, self._given.output_tokens)

    @property
    def _arrival_rate(self) -> float:
        span = 0.0 if self.concurrency else float(np.ptp(self._outcome.arrival))
        return (len(self._order) - 1) / span if span else 0.0

    def _title(self) -> str:
        model = self._pools[0].inference.model
        return f"{model.name} as {self.deployment.label} on {self.cluster.name}"

    def _facts(self) -> dict[str, str]:
        tails = self.requests.select(pl.col("ttft", "tpot").quantile(0.99).fill_null(0.0))
        slow_ttft, slow_tpot = map(format_time, tails.row(0))
        each = self.tokens_per_second / self.deployment.n_gpus
        decoding = self._outcome.usage[0]["seconds"]
        network = decoding["network"] / (sum(decoding.values()) or 1)
        return {
            "requests": f"{len(self._order):,} in {format_time(self.time)}",
            "first token": f"{format_time(self.ttft)}, and 99% within {slow_ttft}",
            "each further token": f"{format_time(self.tpot)}, and 99% within {slow_tpot}",
            "tokens a second": f"{self.tokens_per_second:,.0f}, or {each:,.0f} a GPU",
            "a million tokens": f"${self.dollars_per_million_tokens:,.3g}",
            "network": f"{format_share(network)} of a step",
        }
