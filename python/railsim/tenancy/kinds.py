"""What a job does if its row gives only its kind and its size. Every choice here is assumed."""

import math
from collections.abc import Iterator

import numpy as np

from railsim._base.columns import Ints, Ragged
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.deepep import MODES, algorithm_of
from railsim.collectives.rank_grid import RankGrid
from railsim.collectives.request import Call
from railsim.collectives.tuner import shapes
from railsim.fabric import Cluster
from railsim.llm.model import Model, model
from railsim.llm.plan import Plan
from railsim.llm.volumes import COMBINE, DISPATCH, FP8_WITH_SCALES
from railsim.schedules.goals import SEND
from railsim.training.experts import Dispatch, routing_of
from railsim.workloads.loops import Repeated, in_phases
from railsim.workloads.ops import COMPUTE, Ops

KINDS = ("dense", "moe", "serving")
DEEPEP = {"v2": MODES["throughput"], "v1": MODES["latency"]}
"""How each version exchanges tokens while decoding. V2 keeps to the rails, as in training."""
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
    # Without graphs, small experts wait for the host, and would hardly feel the network.
    graphs = "partial" if shape.experts else "none"
    return Plan(tp=tp, dp=gpus // tp, ep=ep, global_batch=batch, zero=1, cuda_graphs=graphs)


def serving_loop(cluster: Cluster, shape: Model, gpus: Ints, deepep: str) -> Ops:
    """One token for every request, with rank r on `gpus[r]`.

    Half of the GPUs decode, and the rest send them KV caches. Decoding is bound by memory: a GPU
    reads its weights, in FP8, and its requests' caches.
    """
    decoding, rank = (len(gpus) + 1) // 2, np.arange(len(gpus))
    ep = math.gcd(_MOST_EP, decoding, shape.experts or 1)
    cache = 2 * shape.layers * (shape.kv_rank + shape.rope_dim if shape.kv_rank else shape.kv_width)
    experts = shape.moe_layers * shape.experts * shape.expert_parameters
    read = shape.parameters - experts + experts / ep + _REQUESTS * _CONTEXT * cache
    compute = Repeated(Call(COMPUTE, rank[None]), read / cluster.domain.gpu.memory_bandwidth)
    chains = [[compute]]
    if ep > 1:
        exchanges = _exchanges(cluster, shape, gpus[:decoding].reshape(-1, ep), DEEPEP[deepep])
        chains = [[compute, *chain] for chain in exchanges]
    if len(gpus) > 1:
        receivers = _on_own_rails(*np.split(cluster.fabric.wired_rail[gpus], [decoding]))
        caches = Call(Operation(SEND), np.column_stack([rank[decoding:], receivers]))
        chains.append([Repeated(caches, _REQUESTS * _READ_A_WRITTEN * cache)])
    return in_phases(shape.name, [chains])


def _exchanges(
    cluster: Cluster, shape: Model, groups: Ints, algorithm: str
) -> Iterator[list[Repeated]]:
    """The dispatches and the combines of a token, for the groups of each shape."""
    dispatch = Dispatch(routing_of(shape, skew=0.0, limit=None, seed=0), algorithm)
    ranks, numbers = np.arange(groups.size).reshape(groups.shape), _REQUESTS * shape.top_k
    firsts, alike = shapes(cluster.fabric, groups)
    for number, first in enumerate(firsts):
        operations = dispatch.operations(RankGrid.of(cluster, groups[first]), shape.top_k)
        own = ranks[alike == number]
        yield [
            Repeated(
                Call(operations[name], own, algorithm_of(name, algorithm), lockstep=True),
                numbers * shape.hidden * width,
                shape.moe_layers,
            )
            for name, width in ((DISPATCH, FP8_WITH_SCALES), (COMBINE, 2))
        ]


def _on_own_rails(receivers: Ints, senders: Ints) -> Ints:
    """Given their rails, a receiver for each sender: one of its rail in turn, if there is any."""
    rails = max(receivers.max(), senders.max()) + 1
    on_rail, sending = (
        Ragged.grouped(one, np.arange(len(one)), rails) for one in (receivers, senders)
    )
    chosen, count = np.arange(len(senders)), on_rail.lengths[sending.rows]
    place = on_rail.offsets[sending.rows] + sending.places % np.maximum(count, 1)
    chosen[sending.values[count > 0]] = on_rail.values[place[count > 0]]
    return chosen
