"""What a pool's steps cost, and what each request asks of them, as the loop in Rust reads it."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import NamedTuple

import numpy as np

from railsim._base.checks import finite_number
from railsim._base.columns import Floats, Ints, floats, ints
from railsim._base.extension import core
from railsim.llm.inference import Inference
from railsim.serving.traffic import Curves
from railsim.serving.transfers import Transfers

_POINTS = 64
_MOST_DRAFTS = 16


@dataclass(frozen=True)
class StatedRates:
    """Two savings that the user states, and that no measurement here backs."""

    speculation: float = 0.0
    """The drafted tokens that a step accepts for each request, beside its own."""
    prefix_hits: float = 0.0
    """The share of each prompt that is in the cache already."""

    @staticmethod
    def checked(speculation: float, prefix_hits: float) -> "StatedRates":
        return StatedRates(
            finite_number("speculation", speculation, most=_MOST_DRAFTS),
            finite_number("prefix_hits", prefix_hits, most=1),
        )

    @property
    def drafts(self) -> int:
        """The tokens that a step drafts: the fewest that could give the rate."""
        return ceil(self.speculation)

    def steps(self, output_tokens: Ints) -> Ints:
        """The steps of decoding after the first token."""
        return ints(np.ceil((output_tokens - 1) / (1 + self.speculation)))

    @property
    def notes(self) -> list[str]:
        stated = {name: rate for name, rate in vars(self).items() if rate}
        return [f"{name}={rate:g} is as stated, and unmeasured." for name, rate in stated.items()]


class Traffic(NamedTuple):
    """What the fabric makes of a pool's replicas. It does not depend on any kernel's speed."""

    decoding: Curves
    prompts: Curves
    is_paced_by_busiest: bool
    slowdown: Floats
    transfers: Transfers

    @staticmethod
    def none() -> "Traffic":
        """That of one healthy replica whose traffic takes no time."""
        free, zero = Curves(np.arange(2.0), np.zeros((1, 2))), np.zeros(1)
        return Traffic(free, free, False, np.ones(1), Transfers(zero, zero))

    def sampled(self, replicas: int) -> "Traffic":
        """That of so many replicas, taken evenly from the slowest to the fastest."""
        order = np.lexsort([-self.decoding.seconds[:, -1], -self.slowdown])
        rows = order[ints((np.arange(replicas) + 0.5) * len(order) / replicas)]
        return Traffic(
            self.decoding._replace(seconds=self.decoding.seconds[rows]),
            self.prompts._replace(seconds=self.prompts.seconds[rows]),
            self.is_paced_by_busiest,
            self.slowdown[rows],
            Transfers(self.transfers.latency[rows], self.transfers.per_byte[rows]),
        )


class StepCosts(NamedTuple):
    """`StepCosts` and `ReplicaCosts` in rust/core/src/serving/steps.rs explain the fields."""

    workers: int
    dense: Curves
    head: Curves
    experts: Curves
    is_paced_by_busiest: bool
    host_decoding: float
    host_prompt: float
    host_request: float
    slowdown: Floats
    decoding_traffic: Curves
    prompt_traffic: Curves
    send_latency: Floats
    send_per_byte: Floats


class Policy(NamedTuple):
    """`Policy` in rust/core/src/serving/mod.rs explains the fields, as it does the next class's."""

    step_tokens: int
    max_batch: int
    cache_bytes: int
    decode_tokens: int
    mixes_prompts: bool
    reserved_share: float


class Demands(NamedTuple):
    prompt_tokens: Ints
    prompt_attention: Floats
    step_attention: Floats
    prompt_bytes: Ints
    step_bytes: Ints


class Batch(NamedTuple):
    """One worker's part of a step."""

    tokens: float
    requests: float
    attention: float
    has_prompt: bool


@dataclass(frozen=True, eq=False)
class Pool:
    """Like replicas, which prefill or decode or do both."""

    inference: Inference
    traffic: Traffic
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
    def policy(self) -> Policy:
        engine, tokens = self.inference.engine, 1 + self.rates.drafts
        return Policy(
            step_tokens=engine.step_tokens,
            max_batch=min(engine.max_batch, engine.step_tokens // tokens),
            cache_bytes=int(self.inference.cache_room),
            decode_tokens=tokens,
            mixes_prompts=engine.mixes_prompts,
            # A pool that cannot prefill cannot recompute what it preempts.
            reserved_share=engine.reserved_share if self.prefills else 1.0,
        )

    @cached_property
    def costs(self) -> StepCosts:
        inference, engine, traffic = self.inference, self.inference.engine, self.traffic
        own, shared = (_counts(engine.step_tokens * n) for n in (1, inference.pool.workers))
        # Each drafted token takes one more layer and the head, and is then checked with the rest.
        drafts = self.rates.drafts if self.decodes else 0
        deeper = 1 + drafts / inference.model.layers
        head = inference.head(own * (1 + drafts)) + drafts * inference.head(own)

        def curve(counts: Floats, seconds: Floats) -> Curves:
            return Curves(counts, seconds[None])

        return StepCosts(
            workers=inference.pool.workers,
            dense=curve(own, inference.dense(own) * deeper),
            head=curve(own, head),
            experts=curve(shared, inference.experts(shared) * deeper),
            is_paced_by_busiest=traffic.is_paced_by_busiest,
            host_decoding=float(inference.host(engine.host_step)),
            host_prompt=float(inference.host(engine.host_step)) + inference.eager_launches,
            host_request=float(inference.host(engine.host_request)),
            slowdown=traffic.slowdown,
            decoding_traffic=traffic.decoding,
            prompt_traffic=traffic.prompts,
            send_latency=traffic.transfers.latency + engine.handover,
            send_per_byte=traffic.transfers.per_byte,
        )

    def step_seconds(self, batch: Batch) -> Floats:
        """For each replica, if all its workers have this batch."""
        return core.serving_step_seconds(self.costs, batch)

    def demands(self, input_tokens: Ints, output_tokens: Ints) -> Demands:
        """A request's steps are all charged with its mean context, so that they are alike."""
        inference = self.inference
        # Even a prompt that is wholly in the cache has its last token computed.
        cached = np.minimum(ints(input_tokens * self.rates.prefix_hits), input_tokens - 1)
        first, last = floats(input_tokens), floats(input_tokens + output_tokens - 1)
        prompt_bytes, step_bytes = self._cache_bytes(input_tokens, output_tokens)
        return Demands(
            prompt_tokens=input_tokens - cached,
            prompt_attention=floats(inference.prompt_attention(floats(cached), first)),
            step_attention=floats(inference.step_attention(first, last, 1 + self.rates.drafts)),
            prompt_bytes=prompt_bytes,
            step_bytes=step_bytes,
        )

    def oversized(self, input_tokens: Ints, output_tokens: Ints) -> Ints:
        """The rows of the requests that a worker's cache could not hold, even alone."""
        prompt_bytes, step_bytes = self._cache_bytes(input_tokens, output_tokens)
        held = prompt_bytes + step_bytes * self.rates.steps(output_tokens)
        return np.flatnonzero(held > self.policy.cache_bytes)

    def _cache_bytes(self, input_tokens: Ints, output_tokens: Ints) -> tuple[Ints, Ints]:
        """What each request holds after its prompt, and what each of its steps here adds."""
        cache, steps = self.inference.footprint.cache, self.rates.steps(output_tokens)
        first = cache(floats(input_tokens))
        last = cache(floats(input_tokens + output_tokens - 1)) if self.decodes else first
        return ints(np.ceil(first)), ints(np.ceil((last - first) / np.maximum(steps, 1)))


def _counts(most: int) -> Floats:
    return np.append(0.0, np.unique(np.geomspace(1, most, _POINTS).round()))
