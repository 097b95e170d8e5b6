"""Describes a pool to the Rust loop: what its steps cost, and what each request asks of them."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import NamedTuple

import numpy as np

from railsim._base.checks import finite_number
from railsim._base.columns import Floats, Ints, floats, ints
from railsim._base.extension import core
from railsim._base.notes import EvidenceNote
from railsim.llm.inference import Inference
from railsim.serving.traffic import Curves
from railsim.serving.transfers import CacheTransfers

_POINTS_PER_CURVE = 64
_MAX_SPECULATION = 16


@dataclass(frozen=True)
class StatedRates:
    """Two savings whose rates the user states. No measurement backs how they are modelled."""

    speculation: float = 0.0
    """The drafted tokens that a step accepts for each request, besides the step's regular token."""
    prefix_hits: float = 0.0
    """The share of each prompt that is already in the KV cache."""

    @staticmethod
    def checked(speculation: float, prefix_hits: float) -> "StatedRates":
        return StatedRates(
            finite_number("speculation", speculation, most=_MAX_SPECULATION),
            finite_number("prefix_hits", prefix_hits, most=1),
        )

    @property
    def drafts(self) -> int:
        """The tokens that a step drafts. It is the fewest that could give `speculation`."""
        return ceil(self.speculation)

    def decode_steps(self, output_tokens: Ints) -> Ints:
        """Counts the decoding steps that follow each request's first token."""
        return ints(np.ceil((output_tokens - 1) / (1 + self.speculation)))

    @property
    def notes(self) -> list[str]:
        return [
            EvidenceNote(f"railsim takes {name}={rate:g} as stated, and its effect is unmeasured.")
            for name, rate in vars(self).items()
            if rate
        ]


class PoolTraffic(NamedTuple):
    """The costs that depend on where a pool's replicas stand, but not on the speed of kernels.

    The curves and the columns have one row for each replica.
    """

    decoding: Curves
    """The seconds of traffic in a step that only decodes, by the replica's tokens."""
    prompts: Curves
    """The seconds of traffic in a step that includes a prompt, by the replica's tokens."""
    waits_for_busiest_worker: bool
    """Whether each worker sends only its tokens, so that the busiest worker sets the time."""
    slowdown: Floats
    """The factor by which the compute of the replica's slowest GPU is slowed."""
    transfers: CacheTransfers

    @staticmethod
    def instant() -> "PoolTraffic":
        """Describes one healthy replica whose traffic takes no time."""
        flat = Curves(np.arange(2.0), np.zeros((1, 2)))
        no_time = np.zeros(1)
        return PoolTraffic(
            decoding=flat,
            prompts=flat,
            waits_for_busiest_worker=False,
            slowdown=np.ones(1),
            transfers=CacheTransfers(latency=no_time, per_byte=no_time),
        )

    def sampled(self, replicas: int) -> "PoolTraffic":
        """Keeps this many replicas, evenly spaced from the slowest to the fastest."""
        slowest_first = np.lexsort([-self.decoding.seconds[:, -1], -self.slowdown])
        rows = slowest_first[ints((np.arange(replicas) + 0.5) * len(slowest_first) / replicas)]
        return self._replace(
            decoding=self.decoding._replace(seconds=self.decoding.seconds[rows]),
            prompts=self.prompts._replace(seconds=self.prompts.seconds[rows]),
            slowdown=self.slowdown[rows],
            transfers=CacheTransfers(self.transfers.latency[rows], self.transfers.per_byte[rows]),
        )


class StepCosts(NamedTuple):
    """The times that make up a step.

    `StepCosts` and `ReplicaCosts` in rust/core/src/serving/steps.rs explain the fields.
    """

    workers: int
    dense: Curves
    head: Curves
    experts: Curves
    waits_for_busiest_worker: bool
    host_decoding: float
    host_prompt: float
    host_request: float
    slowdown: Floats
    decoding_traffic: Curves
    prompt_traffic: Curves
    send_latency: Floats
    send_per_byte: Floats


class BatchingPolicy(NamedTuple):
    """How a worker fills its steps.

    `Policy` in rust/core/src/serving/mod.rs explains the fields.
    """

    step_tokens: int
    max_batch: int
    cache_bytes: int
    decode_tokens: int
    mixes_prompts: bool
    reserved_share: float


class RequestDemands(NamedTuple):
    """What each request asks of a worker. Each column is by request, and bytes are for one GPU."""

    prompt_tokens: Ints
    """The tokens of the prompt that must be computed."""
    prompt_attention: Floats
    """The seconds of attention over the whole prompt."""
    step_attention: Floats
    """The seconds of attention in each decoding step."""
    prompt_bytes: Ints
    """The size of the prompt's KV cache."""
    step_bytes: Ints
    """The bytes that each decoding step adds to the KV cache."""


class Batch(NamedTuple):
    """One worker's part of a step."""

    tokens: float
    requests: float
    """The number of requests that get a token at the end of the step."""
    attention: float
    """The seconds of attention."""
    has_prompt: bool


@dataclass(frozen=True, eq=False)
class ServingPool:
    """Replicas of the same shape, which prefill, decode, or do both."""

    inference: Inference
    traffic: PoolTraffic
    rates: StatedRates
    prefills: bool
    decodes: bool

    @property
    def name(self) -> str:
        if self.prefills and self.decodes:
            return "prefill and decode"
        return "prefill" if self.prefills else "decode"

    @property
    def replicas(self) -> int:
        return len(self.traffic.slowdown)

    @cached_property
    def policy(self) -> BatchingPolicy:
        engine = self.inference.engine
        decode_tokens = 1 + self.rates.drafts
        return BatchingPolicy(
            step_tokens=engine.step_tokens,
            max_batch=min(engine.max_batch, engine.step_tokens // decode_tokens),
            cache_bytes=int(self.inference.cache_room),
            decode_tokens=decode_tokens,
            mixes_prompts=engine.mixes_prompts,
            # A decode pool could not recompute a preempted request, so it reserves whole answers.
            reserved_share=engine.reserved_share if self.prefills else 1.0,
        )

    @cached_property
    def costs(self) -> StepCosts:
        inference = self.inference
        engine = inference.engine
        traffic = self.traffic
        worker_tokens = _curve_counts(engine.step_tokens)
        replica_tokens = _curve_counts(engine.step_tokens * inference.pool.workers)
        # Drafting a token takes one more layer and the head. The drafts are then verified together
        # with the regular token.
        drafts = self.rates.drafts if self.decodes else 0
        depth_factor = 1 + drafts / inference.model.layers
        verifying = inference.head_time(worker_tokens * (1 + drafts))
        head = verifying + drafts * inference.head_time(worker_tokens)

        def single_curve(counts: Floats, seconds: Floats) -> Curves:
            return Curves(counts, seconds[None])

        return StepCosts(
            workers=inference.pool.workers,
            dense=single_curve(worker_tokens, inference.dense_time(worker_tokens) * depth_factor),
            head=single_curve(worker_tokens, head),
            experts=single_curve(
                replica_tokens, inference.expert_time(replica_tokens) * depth_factor
            ),
            waits_for_busiest_worker=traffic.waits_for_busiest_worker,
            host_decoding=float(inference.on_host(engine.host_step)),
            host_prompt=float(inference.on_host(engine.host_step)) + inference.eager_launch_time,
            host_request=float(inference.on_host(engine.host_request)),
            slowdown=traffic.slowdown,
            decoding_traffic=traffic.decoding,
            prompt_traffic=traffic.prompts,
            send_latency=traffic.transfers.latency + engine.handover,
            send_per_byte=traffic.transfers.per_byte,
        )

    def step_seconds(self, batch: Batch) -> Floats:
        """Returns each replica's time for a step in which all its workers have this batch."""
        return core.serving_step_seconds(self.costs, batch)

    def demands(self, input_tokens: Ints, output_tokens: Ints) -> RequestDemands:
        """Returns what each request asks of this pool.

        Every decoding step of a request is charged for the request's mean context, so that all its
        steps take the same time.
        """
        inference = self.inference
        # The last token of a prompt is computed even if the whole prompt is in the cache.
        cached = np.minimum(ints(input_tokens * self.rates.prefix_hits), input_tokens - 1)
        first_context = floats(input_tokens)
        last_context = floats(input_tokens + output_tokens - 1)
        tokens_per_step = 1 + self.rates.drafts
        step_attention = inference.step_attention(first_context, last_context, tokens_per_step)
        prompt_bytes, step_bytes = self._cache_bytes(input_tokens, output_tokens)
        return RequestDemands(
            prompt_tokens=input_tokens - cached,
            prompt_attention=floats(inference.prompt_attention(floats(cached), first_context)),
            step_attention=floats(step_attention),
            prompt_bytes=prompt_bytes,
            step_bytes=step_bytes,
        )

    def oversized_rows(self, input_tokens: Ints, output_tokens: Ints) -> Ints:
        """Returns the rows of the requests that do not fit even in a worker's empty KV cache."""
        prompt_bytes, step_bytes = self._cache_bytes(input_tokens, output_tokens)
        final_bytes = prompt_bytes + step_bytes * self.rates.decode_steps(output_tokens)
        return np.flatnonzero(final_bytes > self.policy.cache_bytes)

    def _cache_bytes(self, input_tokens: Ints, output_tokens: Ints) -> tuple[Ints, Ints]:
        """Returns each request's cache after its prompt, and what a step in this pool adds."""
        cache_bytes_of = self.inference.footprint.cache
        prompt_bytes = final_bytes = cache_bytes_of(floats(input_tokens))
        if self.decodes:
            final_bytes = cache_bytes_of(floats(input_tokens + output_tokens - 1))
        steps = self.rates.decode_steps(output_tokens)
        step_bytes = (final_bytes - prompt_bytes) / np.maximum(steps, 1)
        return ints(np.ceil(prompt_bytes)), ints(np.ceil(step_bytes))


def _curve_counts(largest: int) -> Floats:
    """Returns 0 and geometrically spaced whole numbers up to `largest`, as a curve's points."""
    return np.append(0.0, np.unique(np.geomspace(1, largest, _POINTS_PER_CURVE).round()))
