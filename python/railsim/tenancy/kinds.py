"""What a job does if its row gives only its kind and its size. Every choice here is assumed."""

import math
from typing import get_args

from railsim._base.choices import JobKind, ServingDispatch
from railsim._base.divisors import floor_power_of_two
from railsim.llm.deployment import Deployment
from railsim.llm.model import Model, model
from railsim.llm.plan import Plan

KINDS: tuple[JobKind, ...] = get_args(JobKind)
DEEPEP: dict[str, ServingDispatch] = {"v2": "deepep", "v1": "deepep_v1"}
"""The dispatch of each version. V2 keeps to the rails while decoding, as in training."""
# The model of a small job, and that of one with so many GPUs or more.
_MODELS = {
    "dense": ("llama3-8b", 64, "llama3-70b"),
    "moe": ("qwen3-30b-a3b", 256, "qwen3-235b-a22b"),
    "serving": ("qwen3-30b-a3b", 32, "deepseek-v3"),
}
_LARGE_DENSE = 2e10
_MOST_TP, _MOST_EP, _MICROBATCHES = 8, 64, 16


def usual_model(kind: str, gpus: int) -> Model:
    small, from_gpus, large = _MODELS[kind]
    return model(small if gpus < from_gpus else large)


def usual_plan(shape: Model, gpus: int, domain_size: int) -> Plan:
    is_split = not shape.experts and shape.parameters > _LARGE_DENSE
    tp = math.gcd(_MOST_TP, gpus, domain_size, shape.kv_heads) if is_split else 1
    ep = math.gcd(_MOST_EP, gpus, shape.experts or 1)
    batch = gpus * _MICROBATCHES // (_MOST_TP if is_split else 1)
    # Without graphs, small experts wait for the host, and would hardly feel the network.
    graphs = "partial" if shape.experts else "none"
    return Plan(tp=tp, dp=gpus // tp, ep=ep, global_batch=batch, zero=1, cuda_graphs=graphs)


def usual_decode_pool(shape: Model, gpus: int, domain_size: int, deepep: str) -> Deployment:
    """It has up to half of a serving job's GPUs. The rest prefill."""
    half = (gpus + 1) // 2
    if shape.experts:
        tp = floor_power_of_two(min(_MOST_EP, half, shape.experts))
        return Deployment(tp=tp, attention_dp=True, replicas=half // tp, dispatch=DEEPEP[deepep])
    tp = math.gcd(_MOST_TP, half, domain_size, shape.kv_heads)
    return Deployment(tp=tp, replicas=half // tp)
