"""Puts a deployment on a cluster: checks that it fits, places it, and times its traffic."""

from dataclasses import replace

import numpy as np

from railsim._base.columns import Ints
from railsim._base.errors import InputError
from railsim.fabric import Cluster
from railsim.llm.deployment import MAX_TP, Deployment
from railsim.llm.footprint import STORED_BYTES
from railsim.llm.inference import Inference
from railsim.llm.model import Model
from railsim.llm.routing import Routing
from railsim.serving.placement import place_pools, usable_gpus
from railsim.serving.steps import Pool, StatedRates, Traffic
from railsim.serving.traffic import dispatch_for, time_traffic
from railsim.serving.transfers import Transfers, time_transfers
from railsim.workloads import Simulator


def inferences_of(
    cluster: Cluster, model: Model, deployment: Deployment, routing: Routing
) -> list[Inference]:
    """That of the pool that decodes, and then of any that prefills."""
    gpu = cluster.domain.gpu
    return [Inference.of(model, pool, gpu, routing) for pool in deployment.pools(model)]


def build_pools(
    simulator: Simulator, inferences: list[Inference], rates: StatedRates
) -> tuple[list[Pool], list[Ints]]:
    """The pools in the same order, and the GPUs of their replicas."""
    cluster, layouts = simulator.cluster, [one.pool for one in inferences]
    for inference in inferences:
        _refuse_weights_that_do_not_fit(inference)
    placed = place_pools(cluster, layouts, usable_gpus(cluster))
    is_alone = len(inferences) == 1
    decode = _timed_pool(
        simulator, inferences[0], placed[0], rates, prefills=is_alone, decodes=True
    )
    if is_alone:
        return [decode], placed
    prefill = _timed_pool(simulator, inferences[1], placed[1], rates, prefills=True, decodes=False)
    transfers = time_transfers(simulator, layouts[0], layouts[1], placed[0], placed[1])
    return [decode, replace(prefill, traffic=prefill.traffic._replace(transfers=transfers))], placed


def _timed_pool(
    simulator: Simulator,
    inference: Inference,
    replicas: Ints,
    rates: StatedRates,
    *,
    prefills: bool,
    decodes: bool,
) -> Pool:
    cluster, none = simulator.cluster, np.zeros(len(replicas))
    dispatch = dispatch_for(inference, cluster)
    decoding = prompts = time_traffic(inference, simulator, replicas, has_prompts=not decodes)
    # Only DeepEP has other kernels for prompts.
    if prefills and decodes and dispatch.startswith("deepep"):
        prompts = time_traffic(inference, simulator, replicas, has_prompts=True)
    traffic = Traffic(
        decoding=decoding,
        prompts=prompts,
        is_paced_by_busiest=dispatch != "all_gather",
        slowdown=1 / cluster.fabric.gpu_speed[replicas].min(axis=1),
        transfers=Transfers(none, none),
    )
    return Pool(inference, traffic, rates, prefills, decodes)


def _refuse_weights_that_do_not_fit(inference: Inference) -> None:
    if inference.cache_room > 0:
        return
    pool, gpu, weights = inference.pool, inference.kernels.gpu, inference.footprint.weights
    room = max(weights + inference.cache_room / inference.engine.cache_share, 0)
    raise InputError(
        f"The weights of {inference.model.name} do not fit. With tp={pool.tp} in {pool.precision} "
        f"each GPU holds {weights / 1e9:,.1f} GB, and {pool.software} leaves {room / 1e9:,.1f} GB "
        f"for them on the {gpu.name}. Use {what_would_fit(inference)}."
    )


def what_would_fit(inference: Inference, tokens: float = 1.0) -> str:
    """For an error's advice: the nearest changes that leave room for so long a request."""
    pool, model = inference.pool, inference.model

    def fits(**changes: object) -> bool:
        try:
            [changed] = replace(pool, **changes).pools(model)  # type: ignore[arg-type]
        except InputError:
            return False
        tried = Inference.of(model, changed, inference.kernels.gpu, inference.routing)
        return bool(tried.cache_room > tried.footprint.cache(tokens))

    wider = (2**power for power in range(pool.tp.bit_length(), MAX_TP.bit_length()))
    has_whole_experts = pool.ep == pool.tp and (pool.tp > 1 or pool.attention_dp) and model.experts
    tp = next((tp for tp in wider if fits(tp=tp, ep=tp if has_whole_experts else 1)), None)
    narrower = (one for one, size in STORED_BYTES.items() if size < STORED_BYTES[pool.precision])
    cures = {
        "tp": tp,
        "precision": next((one for one in narrower if fits(precision=one)), None),
        "kv_precision": "fp8" if fits(kv_precision="fp8") else None,
    }
    changes = [f"{name}={value!r}" for name, value in cures.items() if value]
    return ", or ".join([*changes, "GPUs with more memory"])
