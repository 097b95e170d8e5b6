"""The result of `serve`."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from railsim._base.columns import Ints
from railsim._base.display import Summarized
from railsim._base.notes import ProblemNote, merge_notes
from railsim._base.units import format_share, format_time
from railsim.fabric import Cluster
from railsim.llm.deployment import Deployment
from railsim.serving.capacity import capacity_limits
from railsim.serving.notes import deployment_notes
from railsim.serving.playback import Outcome
from railsim.serving.prices import GpuHourPrice
from railsim.serving.requests import CheckedRequests
from railsim.serving.steps import ServingPool

if TYPE_CHECKING:
    from altair import TopLevelMixin


@dataclass(frozen=True, eq=False, repr=False)
class Served(Summarized):
    """The latencies, throughput and cost of a deployment that has served some requests.

    `serve` returns this result. All times are in seconds.

    Attributes:
        cluster: The cluster that the deployment ran on.
        deployment: The deployment that served the requests.
        concurrency: The number of clients in the closed loop, or None if each request was sent at
            its `arrival`.
        requests: The table of requests in its original order, with four more columns. `ttft` is
            the time to the first token. `tpot` is the mean time for each further token, or null
            for an answer of one token. `finish` is when the last token came, and `replica` is the
            replica that decoded the request. In a closed loop, `arrival` is when it was sent.
        ttft: The mean time to the first token.
        tpot: The mean time per output token after the first, over the requests that have more than
            one token.
        time: The time from the first arrival to the last finish.
        tokens_per_second: The output tokens of all replicas, divided by `time`.
        dollars_per_million_tokens: The cost of a million output tokens. The deployment's GPUs are
            paid for during all of `time`, whether they are busy or not.
        capacity: The number of such requests a second that the deployment finishes when more are
            always waiting, whatever the latency. It is an estimate, good to about 10%.
        keeps_up: Whether the mean rate of arrivals is at most `capacity`. If it is not, `notes`
            names the bottleneck. It is always True for a closed loop, which waits for the
            deployment, and for requests that all arrive at once, which have no rate.
        time_breakdown: A table of how the mean replica of each `pool` spends `time`. Each `part`
            has a `time` and a `share`. The parts are "dense" for all matrices except the routed
            experts, "attention", "experts", "network", "host" for the time that the GPUs wait for
            their CPU, and "idle".
        pools: A table with a row for each `pool`. `ranks` lists the GPUs of each replica.
            `weights`, `cache` and `peak_cache` are the bytes on one GPU of the weights, of the KV
            cache, and of the most that the cache held. `preemptions` counts how often a request
            lost its cache to other requests and had to compute it again.
        notes: Sentences on what the figures rest on, with the most important first.

    Example:
        >>> cluster = rs.rail_only("dgx-h100", gpus=8)
        >>> requests = rs.request_mix(count=320)
        >>> served = rs.serve(cluster, "llama3-70b", rs.Deployment(tp=8), requests, concurrency=32)
        >>> round(served.tokens_per_second), round(served.requests["ttft"].median(), 2)
        (1880, 0.23)
        >>> round(served.time_breakdown.filter(part="network")["share"].item(), 2)
        0.25
    """

    cluster: Cluster
    deployment: Deployment
    concurrency: int | None
    _requests: CheckedRequests
    _pools: list[ServingPool]
    _gpus: list[Ints]
    _table_rows: Ints
    """The row in the user's table of each request in `_outcome`, which is in order of arrival."""
    _outcome: Outcome
    _gpu_hour: GpuHourPrice

    @cached_property
    def requests(self) -> pl.DataFrame:
        outcome = self._outcome
        table_order = np.argsort(self._table_rows)
        arrival = outcome.arrival if self.concurrency else self._requests.arrival
        tpot = outcome.tpot(self._requests.output_tokens[self._table_rows])
        return self._requests.table.with_columns(
            arrival=arrival,
            ttft=outcome.ttft[table_order],
            tpot=pl.Series(tpot[table_order], nan_to_null=True),
            finish=arrival + (outcome.finish - outcome.arrival)[table_order],
            replica=pl.Series(outcome.replica[table_order], dtype=pl.Int64),
        )

    @property
    def time(self) -> float:
        return self._outcome.time

    @property
    def ttft(self) -> float:
        return float(self._outcome.ttft.mean())

    @property
    def tpot(self) -> float:
        return float(self.requests.select(pl.col("tpot").mean().fill_null(0.0)).item())

    @property
    def tokens_per_second(self) -> float:
        return float(self._requests.output_tokens.sum() / self.time)

    @property
    def dollars_per_million_tokens(self) -> float:
        return self._gpu_hour.per_million_tokens(self.deployment.n_gpus, self.tokens_per_second)

    @property
    def capacity(self) -> float:
        return min(self._capacity_limits.values())

    @property
    def keeps_up(self) -> bool:
        return not self._arrival_rate or self._arrival_rate <= self.capacity

    @property
    def time_breakdown(self) -> pl.DataFrame:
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
        load_notes: list[str] = []
        if not self.keeps_up:
            bottleneck = min(self._capacity_limits, key=self._capacity_limits.__getitem__)
            load_notes.append(
                ProblemNote(
                    f"The deployment cannot keep up. Requests arrive at {self._arrival_rate:,.4g} "
                    f"a second, but {bottleneck} handles only about {self.capacity:,.4g}. "
                    "Latencies keep growing for as long as this load lasts."
                )
            )
        if preemptions := sum(usage["preemptions"] for usage in self._outcome.usage):
            load_notes.append(
                f"The KV cache filled up, and requests were preempted {preemptions:,} times."
            )
        return merge_notes(
            load_notes,
            self._requests.notes,
            deployment_notes(self.cluster, self._pools, self._gpus),
            self._gpu_hour.notes,
        )

    def chart(self) -> "TopLevelMixin":
        """Draws the time to the first token and the time per output token over the run.

        Returns:
            An Altair chart of the median and the 99th percentile of both latencies, against the
            time of arrival. If all requests arrived at once, it uses their finish instead.

        Example:
            >>> cluster = rs.rail_only("dgx-h100", gpus=8)
            >>> requests = rs.request_mix(count=200, rate=10.0)
            >>> served = rs.serve(cluster, "llama3-8b", rs.Deployment(), requests)
            >>> served.chart().save("latencies.html")
        """
        from railsim.charts.serving import latencies_chart

        return latencies_chart(self.requests, self._title())

    @cached_property
    def _capacity_limits(self) -> dict[str, float]:
        requests = self._requests
        return capacity_limits(self._pools, requests.input_tokens, requests.output_tokens)

    @property
    def _arrival_rate(self) -> float:
        """The mean requests a second, or 0 for a closed loop or requests that arrive at once."""
        span = 0.0 if self.concurrency else float(np.ptp(self._outcome.arrival))
        return (len(self._table_rows) - 1) / span if span else 0.0

    def _title(self) -> str:
        model = self._pools[0].inference.model
        return (
            f"{model.name} as {self.deployment.label} on {self.cluster.name}: "
            f"{self.tokens_per_second:,.0f} tokens a second"
        )

    def _facts(self) -> dict[str, str]:
        tails = self.requests.select(pl.col("ttft", "tpot").quantile(0.99).fill_null(0.0))
        p99_ttft, p99_tpot = map(format_time, tails.row(0))
        tokens_per_gpu = self.tokens_per_second / self.deployment.n_gpus
        decode_seconds = self._outcome.usage[0]["seconds"]
        network_share = decode_seconds["network"] / (sum(decode_seconds.values()) or 1)
        return {
            "requests": f"{len(self._table_rows):,} in {format_time(self.time)}",
            "first token": f"mean {format_time(self.ttft)}, 99% within {p99_ttft}",
            "each further token": f"mean {format_time(self.tpot)}, 99% within {p99_tpot}",
            "each GPU": f"{tokens_per_gpu:,.0f} tokens a second",
            "a million tokens": f"${self.dollars_per_million_tokens:,.3g}",
            "network": f"{format_share(network_share)} of a step",
        }
