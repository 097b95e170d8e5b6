"""Puts a deployment on a cluster: checks that it fits, places it, and times its traffic."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from railsim._base.columns import Ints
from railsim._base.errors import InputError
from railsim.fabric import Cluster
from railsim.llm.deployment import MAX_TP, Deployment
from railsim.llm.footprint import STORED_BYTES
from railsim.llm.inference import Inference
from railsim.llm.model import Model
from railsim.llm.routing import ExpertRouting
from railsim.serving.placement import place_pools, usable_gpus
from railsim.serving.steps import PoolTraffic, ServingPool, StatedRates
from railsim.serving.traffic import chosen_dispatch, time_traffic
from railsim.serving.transfers import CacheTransfers, time_cache_transfers
from railsim.workloads import Simulator


class PlacedPools(NamedTuple):
    """A deployment on a cluster."""

    pools: list[ServingPool]
    """The pool that decodes, followed by the prefill pool if there is one."""
    gpus: list[Ints]
    """A matrix for each pool, with a row of GPUs for each replica."""


def pool_inferences(
    cluster: Cluster, model: Model, deployment: Deployment, routing: ExpertRouting
) -> list[Inference]:
    """Returns the compute model of the pool that decodes, and then that of any prefill pool."""
    gpu = cluster.domain.gpu
    return [Inference.of(model, pool, gpu, routing) for pool in deployment.pools(model)]


def build_pools(
    simulator: Simulator, inferences: list[Inference], rates: StatedRates
) -> PlacedPools:
    """Places the pools of `pool_inferences` on the simulator's cluster, and times their traffic."""
    cluster = simulator.cluster
    for inference in inferences:
        _refuse_weights_that_do_not_fit(inference)
    gpus = place_pools(cluster, [inference.pool for inference in inferences], usable_gpus(cluster))
    if len(inferences) == 1:
        pool = _timed_pool(simulator, inferences[0], gpus[0], rates, prefills=True, decodes=True)
        return PlacedPools([pool], gpus)
    decode_gpus, prefill_gpus = gpus
    decode = _timed_pool(simulator, inferences[0], decode_gpus, rates, prefills=False, decodes=True)
    prefill = _timed_pool(
        simulator, inferences[1], prefill_gpus, rates, prefills=True, decodes=False
    )
    transfers = time_cache_transfers(
        simulator, decode.inference.pool, prefill.inference.pool, decode_gpus, prefill_gpus
    )
    prefill = replace(prefill, traffic=prefill.traffic._replace(transfers=transfers))
    return PlacedPools([decode, prefill], gpus)


def _timed_pool(
    simulator: Simulator,
    inference: Inference,
    replicas: Ints,
    rates: StatedRates,
    *,
    prefills: bool,
    decodes: bool,
) -> ServingPool:
    """Makes a pool with the times of its collectives. Its cache transfers take no time yet."""
    cluster = simulator.cluster
    dispatch = chosen_dispatch(inference, cluster)
    decoding = prompts = time_traffic(inference, simulator, replicas, has_prompts=not decodes)
    # Only DeepEP uses different kernels for a step with prompts.
    if prefills and decodes and dispatch.startswith("deepep"):
        prompts = time_traffic(inference, simulator, replicas, has_prompts=True)
    no_time = np.zeros(len(replicas))
    traffic = PoolTraffic(
        decoding=decoding,
        prompts=prompts,
        waits_for_busiest_worker=dispatch != "all_gather",
        slowdown=1 / cluster.fabric.gpu_speed[replicas].min(axis=1),
        transfers=CacheTransfers(latency=no_time, per_byte=no_time),
    )
    return ServingPool(inference, traffic, rates, prefills, decodes)


def _refuse_weights_that_do_not_fit(inference: Inference) -> None:
    if inference.cache_room > 0:
        return
    pool = inference.pool
    weights = inference.footprint.weights
    room = max(weights + inference.cache_room / inference.engine.cache_share, 0)
    raise InputError(
        f"The weights of {inference.model.name} do not fit. With tp={pool.tp} in {pool.precision} "
        f"each GPU holds {weights / 1e9:,.1f} GB, but {pool.software} leaves {room / 1e9:,.1f} GB "
        f"for them on the {inference.kernels.gpu.name}. Use {advise_what_fits(inference)}."
    )


def advise_what_fits(inference: Inference, tokens: float = 1.0) -> str:
    """Lists the smallest changes that would leave room for a request of this many tokens.

    The text completes an error's "Use ...", as in "tp=8, or GPUs with more memory".
    """
    pool = inference.pool
    model = inference.model

    def fits(**changes: Any) -> bool:
        try:
            [changed_pool] = replace(pool, **changes).pools(model)
        except InputError:
            return False
        changed = Inference.of(model, changed_pool, inference.kernels.gpu, inference.routing)
        return bool(changed.cache_room > changed.footprint.cache(tokens))

    wider_tps = (2**power for power in range(pool.tp.bit_length(), MAX_TP.bit_length()))
    has_whole_experts = pool.ep == pool.tp and (pool.tp > 1 or pool.attention_dp) and model.experts
    narrower_precisions = (
        precision for precision, size in STORED_BYTES.items() if size < STORED_BYTES[pool.precision]
    )
    remedies = {
        "tp": next(
            (tp for tp in wider_tps if fits(tp=tp, ep=tp if has_whole_experts else 1)), None
        ),
        "precision": next((name for name in narrower_precisions if fits(precision=name)), None),
        "kv_precision": "fp8" if fits(kv_precision="fp8") else None,
    }
    changes = [f"{name}={value!r}" for name, value in remedies.items() if value]
    return ", or ".join([*changes, "GPUs with more memory"])
