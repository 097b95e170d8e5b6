"""Lists the deployments that a search tries. Each fills the cluster with one pool or with two."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Ints
from railsim._base.errors import InputError
from railsim.fabric.reach import rails_meet
from railsim.llm.deployment import Deployment
from railsim.llm.model import Model
from railsim.llm.routing import ExpertRouting
from railsim.serving.capacity import SaturatedPool
from railsim.serving.placement import usable_gpus
from railsim.serving.playback import play_requests
from railsim.serving.pools import PlacedPools, build_pools, pool_inferences
from railsim.serving.steps import ServingPool, StatedRates
from railsim.workloads import Simulator

# The most GPUs in a replica, without and with `attention_dp`.
_MAX_TP = 32
_MAX_ATTENTION_DP = 256
# The share of its capacity at which a prefill pool is planned to run. How busy the pool may be
# depends on how long prompts may queue. So every split that reaches `_NEAR_BEST` of the best rate
# is tried again with the lighter load.
_PREFILL_LOAD = 0.95
_LIGHTER_PREFILL_LOAD = 0.8
_NEAR_BEST = 0.85


@dataclass(frozen=True, eq=False)
class DeploymentQuery:
    """The inputs of a search for deployments."""

    simulator: Simulator
    model: Model
    routing: ExpertRouting
    rates: StatedRates
    common: Deployment
    """Holds the precisions, the software and the dispatch that all candidates share."""
    input_tokens: Ints
    output_tokens: Ints
    ttft: float
    """The limit on the mean time to the first token, or infinity if there is no limit."""
    tpot: float
    """The limit on the mean time per output token, or infinity if there is no limit."""

    def place(self, deployment: Deployment) -> PlacedPools:
        """Puts a deployment on the cluster, and times its traffic."""
        inferences = pool_inferences(self.simulator.cluster, self.model, deployment, self.routing)
        return build_pools(self.simulator, inferences, self.rates)


class _RatedReplica(NamedTuple):
    """A replica, with the requests a second that it can decode or prefill within the limits."""

    replica: Deployment
    decode_rate: float
    prefill_rate: float


class _PoolSplit(NamedTuple):
    """A deployment with two pools, and the requests a second that its slower pool finishes."""

    deployment: Deployment
    rate: float


def candidate_deployments(question: DeploymentQuery) -> list[Deployment]:
    """Lists each shape of replica in a single pool, and again with its best prefill pool."""
    gpus = len(usable_gpus(question.simulator.cluster))
    shapes: list[_RatedReplica] = []
    last_error = None
    for replica in _replica_shapes(question, gpus):
        try:
            shapes.append(_rate_replica(question, replica))
        except InputError as error:
            last_error = error
    if not shapes:
        raise InputError(
            f"No deployment runs on these {gpus:,} GPUs. With the widest replica: {last_error}"
        )
    single_pools = [replace(shape.replica, replicas=gpus // shape.replica.tp) for shape in shapes]
    splits = [_best_split(shape, shapes, gpus, _PREFILL_LOAD) for shape in shapes]
    near_best = _NEAR_BEST * max(split.rate for split in splits)
    promising = [
        shape for shape, split in zip(shapes, splits, strict=True) if split.rate >= near_best
    ]
    splits += [_best_split(shape, shapes, gpus, _LIGHTER_PREFILL_LOAD) for shape in promising]
    two_pools = [split.deployment for split in splits if split.rate]
    return list(dict.fromkeys(single_pools + two_pools))


def _replica_shapes(question: DeploymentQuery, gpus: int) -> Iterator[Deployment]:
    """Yields the replicas to try, from the narrowest to the widest.

    Their widths are the powers of two. If a domain's size is not a power of two, then a half, two
    thirds and the whole of a domain are tried as well.
    """
    model = question.model
    common = question.common
    cluster = question.simulator.cluster
    # DeepEP V1's kernels are faster on small batches, but they need a spine between the rails.
    may_use_v1 = (
        rails_meet(cluster, np.arange(cluster.n_gpus))
        and not common.dispatch
        and cluster.domain.gpu.vendor == "nvidia"
    )
    domain_size = cluster.domain.size
    widths = {2**power for power in range(_MAX_ATTENTION_DP.bit_length())}
    if domain_size.bit_count() > 1:
        widths |= {domain_size // 2, 2 * domain_size // 3, domain_size}
    for tp in sorted(width for width in widths if width <= min(gpus, _MAX_ATTENTION_DP)):
        can_hold_whole_experts = 1 < tp <= model.experts
        if tp <= _MAX_TP and model.heads % tp == 0:
            yield replace(common, tp=tp, ep=1, dispatch=None)
            if can_hold_whole_experts:
                yield replace(common, tp=tp, ep=tp, dispatch=None)
        if can_hold_whole_experts:
            wide = replace(common, tp=tp, ep=tp, attention_dp=True)
            yield wide
            if may_use_v1 and tp > domain_size:
                yield replace(wide, dispatch="deepep_v1")


def _rate_replica(question: DeploymentQuery, replica: Deployment) -> _RatedReplica:
    """Estimates a replica's rates, or raises an `InputError` if it cannot serve the requests."""
    [pool] = question.place(replica).pools
    oversized = pool.oversized_rows(question.input_tokens, question.output_tokens)
    if oversized.size:
        tokens = question.input_tokens[oversized[0]] + question.output_tokens[oversized[0]]
        raise InputError(
            f"A request of {tokens:,} tokens is larger than the KV cache of {replica.label}. Leave "
            "it out, or use a narrower precision."
        )
    return _RatedReplica(replica, _decode_rate(question, pool), _prefill_rate(question, pool))


def _decode_rate(question: DeploymentQuery, pool: ServingPool) -> float:
    """Returns the requests a second at the largest batch that meets `tpot`, or 0 if none does."""
    decode_only = replace(pool, prefills=False)
    saturated = SaturatedPool(decode_only, question.input_tokens, question.output_tokens)
    longest_step = question.tpot * (1 + question.rates.speculation)
    for batch in np.geomspace(saturated.largest_batch, 1, 64):
        if saturated.decode_step_seconds(batch)[0] <= longest_step:
            return saturated.decode_rate(batch)
    return 0.0


def _prefill_rate(question: DeploymentQuery, pool: ServingPool) -> float:
    """Returns the prompts a second, or 0 if a prompt of the mean length would miss `ttft`."""
    mean_prompt = np.array([round(question.input_tokens.mean())])
    idle_ttft = play_requests([pool], mean_prompt, np.ones(1, np.int64), clients=1).ttft[0]
    # Under load a prompt first waits for the step that is running, so it takes twice as long.
    if 2 * idle_ttft > question.ttft:
        return 0.0
    prefill_only = replace(pool, decodes=False)
    return SaturatedPool(prefill_only, question.input_tokens, question.output_tokens).prefill_rate()


def _best_split(
    decode: _RatedReplica, shapes: list[_RatedReplica], gpus: int, prefill_load: float
) -> _PoolSplit:
    """Picks the prefill replica and the division of the GPUs that make the slower pool fastest."""
    best = _PoolSplit(decode.replica, rate=0.0)
    decode_replicas = np.arange(1, gpus // decode.replica.tp + 1)
    for prefill in shapes:
        prefill_replicas = (gpus - decode_replicas * decode.replica.tp) // prefill.replica.tp
        rates = np.minimum(
            decode_replicas * decode.decode_rate,
            prefill_replicas * prefill_load * prefill.prefill_rate,
        )
        fastest = rates.argmax()
        if rates[fastest] > best.rate:
            prefill_pool = replace(prefill.replica, replicas=int(prefill_replicas[fastest]))
            deployment = replace(
                decode.replica, replicas=int(decode_replicas[fastest]), prefill=prefill_pool
            )
            best = _PoolSplit(deployment, rates[fastest])
    return best
