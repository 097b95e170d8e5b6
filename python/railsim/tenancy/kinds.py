"""What a job runs if its row gives only its kind and its size. Every choice here is assumed."""

import math
from typing import NamedTuple, get_args

from railsim._base.choices import CudaGraphScope, DeepEpVersion, JobKind, ServingDispatch
from railsim._base.divisors import ceil_div, floor_power_of_two
from railsim.llm.deployment import Deployment
from railsim.llm.model import Model, as_model
from railsim.llm.plan import Plan

JOB_KINDS: tuple[JobKind, ...] = get_args(JobKind)
DISPATCH_OF_DEEPEP: dict[DeepEpVersion, ServingDispatch] = {"v2": "deepep", "v1": "deepep_v1"}
"""The dispatch of each version. V2 stays on the rails while decoding, as it does in training."""


class _ModelsBySize(NamedTuple):
    small: str
    large: str
    min_gpus_for_large: int


MODELS_OF_KIND = {
    "dense": _ModelsBySize("llama3-8b", "llama3-70b", 64),
    "moe": _ModelsBySize("qwen3-30b-a3b", "qwen3-235b-a22b", 256),
    "serving": _ModelsBySize("qwen3-30b-a3b", "deepseek-v3", 32),
}
# A dense model with more parameters than this trains with tensor parallelism.
_MAX_PARAMETERS_WITHOUT_TP = 2e10
_MAX_TP = 8
_MAX_EP = 64
_SEQUENCES_PER_REPLICA = 16


def default_model(kind: str, gpus: int) -> Model:
    """Returns the model that a job of this kind and size is assumed to run."""
    models = MODELS_OF_KIND[kind]
    return as_model(models.small if gpus < models.min_gpus_for_large else models.large)


def default_plan(model: Model, gpus: int, domain_size: int) -> Plan:
    """Returns the plan that a training job is assumed to use."""
    if not model.experts and model.parameters > _MAX_PARAMETERS_WITHOUT_TP:
        tp = math.gcd(_MAX_TP, gpus, domain_size, model.kv_heads)
        batch = gpus * _SEQUENCES_PER_REPLICA // _MAX_TP
    else:
        tp = 1
        batch = gpus * _SEQUENCES_PER_REPLICA
    ep = math.gcd(_MAX_EP, gpus, model.experts or 1)
    # Without CUDA graphs, small experts wait for the host, and the network would hardly matter.
    graphs: CudaGraphScope = "partial" if model.experts else "none"
    return Plan(tp=tp, dp=gpus // tp, ep=ep, global_batch=batch, zero=1, cuda_graphs=graphs)


def default_decode_pool(
    model: Model, gpus: int, domain_size: int, deepep: DeepEpVersion
) -> Deployment:
    """Returns a serving job's decode pool, on up to half of its GPUs. The other GPUs prefill."""
    half = ceil_div(gpus, 2)
    if model.experts:
        tp = floor_power_of_two(min(_MAX_EP, half, model.experts))
        dispatch = DISPATCH_OF_DEEPEP[deepep]
        return Deployment(tp=tp, attention_dp=True, replicas=half // tp, dispatch=dispatch)
    tp = math.gcd(_MAX_TP, half, domain_size, model.kv_heads)
    return Deployment(tp=tp, replicas=half // tp)
