"""The deployments that a search tries: each fills the cluster, in one pool or in two."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Ints
from railsim._base.errors import InputError
from railsim.fabric.reach import rails_meet
from railsim.llm.deployment import Deployment
from railsim.llm.model import Model
from railsim.llm.routing import Routing
from railsim.serving.capacity import FullWorkers
from railsim.serving.placement import usable_gpus
from railsim.serving.playback import play
from railsim.serving.pools import build_pools, inferences_of
from railsim.serving.steps import Pool, StatedRates
from railsim.workloads import Simulator

_WIDEST_TP, _WIDEST_DP = 32, 256
# How busy a prefill pool may be depends on how long prompts may queue. So the splits that are this
# near the best are tried again with a lighter load on that pool.
_PREFILL_LOAD, _LIGHTER_LOAD, _NEAR_BEST = 0.95, 0.8, 0.85


@dataclass(frozen=True, eq=False)
class Question:
    """What a search is asked. Limits are on mean latencies, and infinite where there is none."""

    simulator: Simulator
    model: Model
    routing: Routing
    rates: StatedRates
    common: Deployment
    """Its precisions, its software and its dispatch hold for every candidate."""
    input_tokens: Ints
    output_tokens: Ints
    ttft: float
    tpot: float

    def pools_of(self, deployment: Deployment) -> tuple[list[Pool], list[Ints]]:
        inferences = inferences_of(self.simulator.cluster, self.model, deployment, self.routing)
        return build_pools(self.simulator, inferences, self.rates)


class _Layout(NamedTuple):
    """One replica, and the requests a second that it manages in each role within the limits."""

    replica: Deployment
    decode_rate: float
    prefill_rate: float


class _Split(NamedTuple):
    deployment: Deployment
    rate: float


def candidates(question: Question) -> list[Deployment]:
    gpus = len(usable_gpus(question.simulator.cluster))
    layouts, refusal = [], None
    for replica in _replicas(question, gpus):
        try:
            layouts.append(_rated(question, replica))
        except InputError as error:
            refusal = error
    if not layouts:
        raise InputError(
            f"No deployment runs on these {gpus:,} GPUs. The widest fails so: {refusal}"
        )
    together = [replace(one.replica, replicas=gpus // one.replica.tp) for one in layouts]
    apart = [_best_split(one, layouts, gpus, _PREFILL_LOAD) for one in layouts]
    near_best = _NEAR_BEST * max(split.rate for split in apart)
    promising = [one for one, split in zip(layouts, apart, strict=True) if split.rate >= near_best]
    apart += [_best_split(one, layouts, gpus, _LIGHTER_LOAD) for one in promising]
    return [*dict.fromkeys([*together, *(split.deployment for split in apart if split.rate)])]


def _replicas(question: Question, gpus: int) -> Iterator[Deployment]:
    """From the narrowest up: powers of two, and a half, two thirds and the whole of a domain."""
    model, common, cluster = question.model, question.common, question.simulator.cluster
    # DeepEP's old kernels are the faster on small batches, and only a spine lets them run.
    may_use_v1 = rails_meet(cluster, np.arange(cluster.n_gpus)) and not common.dispatch
    may_use_v1 &= cluster.domain.gpu.vendor == "nvidia"
    size = cluster.domain.size
    widths = {2**power for power in range(_WIDEST_DP.bit_length())}
    if size.bit_count() > 1:
        widths |= {size // 2, 2 * size // 3, size}
    for tp in sorted(width for width in widths if width <= min(gpus, _WIDEST_DP)):
        has_whole_experts = 1 < tp <= model.experts
        if tp <= _WIDEST_TP and model.heads % tp == 0:
            yield replace(common, tp=tp, ep=1, dispatch=None)
            if has_whole_experts:
                yield replace(common, tp=tp, ep=tp, dispatch=None)
        if has_whole_experts:
            yield (wide := replace(common, tp=tp, ep=tp, attention_dp=True))
            if may_use_v1 and tp > size:
                yield replace(wide, dispatch="deepep_v1")


def _rated(question: Question, replica: Deployment) -> _Layout:
    lengths = question.input_tokens, question.output_tokens
    [pool], _ = question.pools_of(replica)
    if len(rows := pool.oversized(*lengths)):
        tokens = sum(column[rows[0]] for column in lengths)
        raise InputError(
            f"A request of {tokens:,} tokens is larger than the KV cache of {replica.label}. Leave "
            "it out, or use a narrower precision."
        )
    decode, prefill = replace(pool, prefills=False), replace(pool, decodes=False)
    decoding, tokens_a_step = FullWorkers(decode, *lengths), 1 + question.rates.speculation
    batches = np.geomspace(decoding.largest_batch, 1, 64)
    in_time = (n for n in batches if decoding.decoding_step(n)[0] <= question.tpot * tokens_a_step)
    decode_rate = decoding.decode_rate(batch) if (batch := next(in_time, None)) else 0.0
    # Under load a prompt waits for the step before its own, so it takes twice its time alone.
    prompt = np.array([round(question.input_tokens.mean())])
    alone = play([pool], prompt, np.ones(1, np.int64), clients=1).ttft[0]
    prefill_rate = FullWorkers(prefill, *lengths).prefill_rate()
    return _Layout(replica, decode_rate, prefill_rate if 2 * alone <= question.ttft else 0.0)


def _best_split(decode: _Layout, layouts: list[_Layout], gpus: int, load: float) -> _Split:
    """The prefill pool, and the share of the GPUs for it, with which the slower pool is fastest."""
    best = _Split(decode.replica, rate=0.0)
    replicas = np.arange(1, gpus // decode.replica.tp + 1)
    for prefill in layouts:
        others = (gpus - replicas * decode.replica.tp) // prefill.replica.tp
        rates = np.minimum(replicas * decode.decode_rate, others * load * prefill.prefill_rate)
        if rates[place := rates.argmax()] > best.rate:
            pool = replace(prefill.replica, replicas=int(others[place]))
            both = replace(decode.replica, replicas=int(replicas[place]), prefill=pool)
            best = _Split(both, rates[place])
    return best
