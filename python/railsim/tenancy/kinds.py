"""What a job does if its row gives only its kind and its size. Every choice here is assumed."""

import math

import numpy as np

from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.deepep import MODES
from railsim.collectives.request import Call
from railsim.fabric import Cluster
from railsim.llm.model import Model, model
from railsim.llm.plan import Plan
from railsim.llm.volumes import FP8_WITH_SCALES
from railsim.schedules.goals import SEND
from railsim.workloads.loops import Repeated, in_phases
from railsim.workloads.ops import COMPUTE, Ops

KINDS = ("dense", "moe", "serving")
# The model of a small job, and that of one with so many GPUs or more.
_MODELS = {
    "dense": ("llama3-8b", 64, "llama3-70b"),
    "moe": ("qwen3-30b-a3b", 256, "qwen3-235b-a22b"),
    "serving": ("qwen3-30b-a3b", 32, "deepseek-v3"),
}
_LARGE_DENSE = 2e10
_MOST_TP, _MOST_EP, _MICROBATCHES = 8, 64, 16
# A GPU decodes this many requests at once, as in DeepEP's benchmark of its latency mode.
_REQUESTS = 128
# From a day of DeepSeek's serving (deepseek-ai/open-infra-index): the tokens in a KV cache,
# and 608 billion tokens read for 168 billion written.
_CONTEXT, _READ_A_WRITTEN = 4989, 608 / 168


def usual_model(kind: str, gpus: int) -> Model:
    small, from_gpus, large = _MODELS[kind]
    return model(small if gpus < from_gpus else large)


def usual_plan(shape: Model, gpus: int, domain_size: int) -> Plan:
    is_split = not shape.experts and shape.parameters > _LARGE_DENSE
    tp = math.gcd(_MOST_TP, gpus, domain_size, shape.kv_heads) if is_split else 1
    ep = math.gcd(_MOST_EP, gpus, shape.experts or 1)
    batch = gpus * _MICROBATCHES // (_MOST_TP if is_split else 1)
    return Plan(tp=tp, dp=gpus // tp, ep=ep, global_batch=batch, zero=1)


def serving_loop(cluster: Cluster, shape: Model, gpus: int) -> Ops:
    """One token for every request. Half of the GPUs decode, and the rest send them KV caches.

    Decoding is bound by memory: a GPU reads its weights, in FP8, and its requests' caches.
    """
    decoding = (gpus + 1) // 2
    ep, rank = math.gcd(_MOST_EP, decoding, shape.experts or 1), np.arange(gpus)
    cache = 2 * shape.layers * (shape.kv_rank + shape.rope_dim if shape.kv_rank else shape.kv_width)
    experts = shape.moe_layers * shape.experts * shape.expert_parameters
    read = shape.parameters - experts + experts / ep + _REQUESTS * _CONTEXT * cache
    decode = [Repeated(Call(COMPUTE, rank[None]), read / cluster.domain.gpu.memory_bandwidth)]
    if ep > 1:
        groups = rank[:decoding].reshape(-1, ep)
        exchange = Call(Operation("all_to_all"), groups, MODES["latency"], lockstep=True)
        numbers = _REQUESTS * shape.top_k * shape.hidden
        decode += [
            Repeated(exchange, numbers * width, shape.moe_layers) for width in (FP8_WITH_SCALES, 2)
        ]
    # A request goes to whichever GPU has room, so a cache seldom stays on its rail.
    pairs = np.column_stack([rank[decoding:], (rank[decoding:] + 1) % decoding])
    caches = Repeated(Call(Operation(SEND), pairs), _REQUESTS * _READ_A_WRITTEN * cache)
    return in_phases(shape.name, [[decode, [caches] * (gpus > 1)]])
