"""Writes one decoding step as a workload, which a serving job repeats on a shared cluster."""

from railsim._base.columns import Ints, ints
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.request import Call
from railsim.collectives.tuner import group_shapes
from railsim.fabric import Cluster
from railsim.llm.deployment import Deployment
from railsim.llm.model import Model
from railsim.schedules.goals import SEND
from railsim.serving.capacity import SaturatedPool
from railsim.serving.pools import pool_inferences
from railsim.serving.steps import PoolTraffic, ServingPool, StatedRates
from railsim.serving.traffic import layer_calls
from railsim.serving.transfers import cache_send_pairs
from railsim.training.experts import expert_routing
from railsim.workloads.loops import RepeatedCall, in_phases
from railsim.workloads.ops import COMPUTE, Ops

# A worker decodes up to this many requests at once, as in DeepEP's benchmark of its latency mode.
_MAX_BATCH = 128
# These two figures come from a day of DeepSeek's serving (deepseek-ai/open-infra-index): the mean
# tokens in a KV cache during decoding, and 608 billion input tokens for 168 billion output tokens.
_MEAN_CONTEXT = 4989
_INPUT_PER_OUTPUT = 608 / 168
# On average, the context during decoding is the prompt and half of the answer.
_ANSWER_TOKENS = round(_MEAN_CONTEXT / (_INPUT_PER_OUTPUT + 0.5))
_PROMPT_TOKENS = round(_ANSWER_TOKENS * _INPUT_PER_OUTPUT)


def decoding_round(cluster: Cluster, model: Model, pool: Deployment, gpus: Ints) -> Ops:
    """Returns the ops that decode one token for each request of a full batch.

    Rank r runs on `gpus[r]`. The first ranks form the decode `pool`. Any further ranks send KV
    caches to that pool, at the rate at which its requests finish.
    """
    routing = expert_routing(model, skew=0.0, limit=None, seed=0)
    inference = pool_inferences(cluster, model, pool, routing)[0]
    pool = inference.pool
    decode_gpus = gpus[: pool.n_gpus]
    prefill_gpus = gpus[pool.n_gpus :]

    compute_only = ServingPool(
        inference, PoolTraffic.instant(), StatedRates(), prefills=False, decodes=True
    )
    saturated = SaturatedPool(compute_only, ints([_PROMPT_TOKENS]), ints([_ANSWER_TOKENS]))
    batch = min(saturated.largest_batch, _MAX_BATCH)
    compute = RepeatedCall(
        Call(COMPUTE, gpus[None]), float(saturated.decode_step_seconds(batch)[0])
    )

    replicas = decode_gpus.reshape(-1, pool.tp)
    first_of_shape, shape_of_replica = group_shapes(cluster.fabric, replicas)
    chains = []
    for shape, first in enumerate(first_of_shape):
        same_shape = replicas[shape_of_replica == shape]
        chain = [compute]
        for layer_call in layer_calls(inference, cluster, replicas[first], has_prompts=False):
            call = layer_call.on(same_shape, layer_call.algorithms[-1])
            chain.append(
                RepeatedCall(call, layer_call.size * batch * pool.workers, layer_call.layers)
            )
        chains.append(chain)
    if len(prefill_gpus):
        pairs = cache_send_pairs(cluster, prefill_gpus, decode_gpus)
        prompt_cache_bytes = float(inference.footprint.cache(_PROMPT_TOKENS))
        bytes_per_step = pool.n_gpus * batch / _ANSWER_TOKENS * prompt_cache_bytes
        chains.append([RepeatedCall(Call(Operation(SEND), pairs), bytes_per_step / len(pairs))])
    return in_phases(model.name, [chains]).on_ranks(gpus)
