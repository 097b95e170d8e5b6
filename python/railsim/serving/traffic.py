"""The collectives of a replica's step, and their times on the cluster's fabric."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, floats
from railsim._base.errors import NoRouteError
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.deepep import MODES, algorithm_of
from railsim.collectives.rank_grid import RankGrid
from railsim.collectives.request import Call
from railsim.collectives.tuner import shapes
from railsim.fabric import Cluster
from railsim.fabric.reach import must_change_rails
from railsim.llm.inference import Inference
from railsim.llm.volumes import COMBINE, DISPATCH, FP8_WITH_SCALES
from railsim.training.experts import dispatch_of
from railsim.workloads import Simulator
from railsim.workloads.loops import Repeated, in_phases
from railsim.workloads.ops import COMPUTE

# Traffic is timed at counts of tokens that are this factor apart.
_TOKENS_APART = 2
# Engines sum small tensors in one domain by writing straight to their peers, and not by NCCL.
_MOST_PEERS = 72


class LayerCall(NamedTuple):
    """A collective that a replica makes in some of its layers."""

    operation: Operation
    algorithms: tuple[str, ...]
    """The engine takes the fastest of these for each size."""
    size: float
    """Bytes, for each token of the replica's step."""
    layers: int

    def on(self, replicas: Ints, algorithm: str) -> Call:
        """Every GPU waits for the slowest."""
        return Call(self.operation, replicas, algorithm, lockstep=True)


class Curves(NamedTuple):
    """Seconds as a function of a count, with straight lines between the points."""

    counts: Floats
    seconds: Floats
    """A row for each curve."""


def dispatch_for(inference: Inference, cluster: Cluster) -> str:
    """Gathering all tokens moves no more bytes than dispatching them, up to `top_k` GPUs."""
    pool, model = inference.pool, inference.model
    if pool.dispatch:
        return pool.dispatch
    is_wide = pool.tp > min(model.top_k, cluster.domain.size)
    if not (model.experts and pool.workers == pool.ep == pool.tp and is_wide):
        return "all_gather"
    return "deepep" if cluster.domain.gpu.vendor == "nvidia" else "all_to_all"


def layer_calls(
    inference: Inference, cluster: Cluster, gpus: Ints, *, has_prompts: bool
) -> Iterator[LayerCall]:
    """Those of the replica on these GPUs, in a step that only decodes or that has prompts."""
    model, pool = inference.model, inference.pool
    if pool.tp == 1:
        return
    grid, dispatch = RankGrid.of(cluster, gpus), dispatch_for(inference, cluster)
    has_peers = not grid.spans_domains and pool.tp <= _MOST_PEERS
    algorithms, state = ("auto", "direct") if has_peers else ("auto",), 2.0 * model.hidden
    dispatching = 0 if dispatch == "all_gather" else model.moe_layers
    if not pool.attention_dp:
        # Around a dispatch there are a reduce-scatter and an all-gather, which make one all-reduce.
        yield LayerCall(Operation("all_reduce"), algorithms, state, 2 * model.layers - dispatching)
    elif model.experts and not dispatching:
        for op in ("all_gather", "reduce_scatter"):
            yield LayerCall(Operation(op), algorithms, state, model.moe_layers)
    if dispatching:
        yield from _exchanges(inference, grid, _exchange_algorithm(dispatch, grid, has_prompts))


def _exchange_algorithm(dispatch: str, grid: RankGrid, has_prompts: bool) -> str:
    """Inside one domain there are no rails to keep to, so V2 too writes straight to experts."""
    if dispatch == "all_to_all":
        return "auto"
    keeps_to_rails = dispatch == "deepep" and grid.spans_domains
    return MODES["throughput" if has_prompts or keeps_to_rails else "latency"]


def _exchanges(inference: Inference, grid: RankGrid, algorithm: str) -> Iterator[LayerCall]:
    model, pool = inference.model, inference.pool
    operations = dispatch_of(inference.routing, pool.tp, algorithm).operations(grid, model.top_k)
    is_narrow = algorithm != "auto" and pool.precision in ("fp8", "fp4")
    for name, width in ((DISPATCH, FP8_WITH_SCALES if is_narrow else 2.0), (COMBINE, 2.0)):
        size = model.top_k * model.hidden * width / pool.tp
        yield LayerCall(operations[name], (algorithm_of(name, algorithm),), size, model.moe_layers)


def _calls_by_replica(
    inference: Inference, cluster: Cluster, replicas: Ints, *, has_prompts: bool
) -> list[list[LayerCall]]:
    """Replicas of one shape share their calls, so that the tuner sees those as alike."""
    firsts, shape = shapes(cluster.fabric, replicas)
    calls = [
        [*layer_calls(inference, cluster, replicas[first], has_prompts=has_prompts)]
        for first in firsts
    ]
    for first, own in zip(firsts, calls, strict=True):
        if any(MODES["latency"] in call.algorithms for call in own):
            _refuse_crossing_rails(cluster, replicas[first])
    return [calls[number] for number in shape]


def _refuse_crossing_rails(cluster: Cluster, gpus: Ints) -> None:
    if cluster.relay == "nccl" and must_change_rails(cluster, gpus):
        raise NoRouteError(
            f"dispatch='deepep_v1' sends across rails, and there is no route for that on "
            f"{cluster.name}. Use dispatch='deepep', or a network whose rails meet."
        )


def time_traffic(
    inference: Inference, simulator: Simulator, replicas: Ints, *, has_prompts: bool
) -> Curves:
    """For each replica, a step's seconds of traffic by its tokens.

    All the replicas make each call at the same moment, which is the most that they can get in each
    other's way.
    """
    tokens = _token_counts(inference)
    played, stand_in = _distinct(simulator.cluster, replicas)
    calls = _calls_by_replica(inference, simulator.cluster, played, has_prompts=has_prompts)
    seconds = np.zeros((len(played), len(tokens)))
    for of_a_kind in zip(*calls, strict=True):
        seconds += of_a_kind[0].layers * _time_call(simulator, played, of_a_kind, tokens)
    return Curves(tokens, seconds[stand_in])


def _token_counts(inference: Inference) -> Floats:
    most = inference.engine.step_tokens * inference.pool.workers
    count = int(np.ceil(np.log(most) / np.log(_TOKENS_APART))) + 1
    return floats(np.geomspace(1, most, count))


def _distinct(cluster: Cluster, replicas: Ints) -> tuple[Ints, Ints]:
    """The replicas to play, and for each of all the place of the one that stands for it.

    Those inside one sound domain share no link with any other, so one stands for all.
    """
    fabric = cluster.fabric
    is_harmed = (fabric.bandwidth != fabric.nominal) & ~fabric.is_outside
    ends = np.append(fabric.src[is_harmed], fabric.dst[is_harmed])
    domains = fabric.domain_of[replicas]
    is_alike = ~np.isin(domains[:, 0], fabric.domain_of[ends[ends < cluster.n_gpus]])
    is_alike &= (np.ptp(domains, axis=1) == 0) & (cluster.design is not None)
    is_alike |= replicas.shape[1] == 1
    kind = np.where(is_alike, -1, np.arange(len(replicas)))
    _, firsts, stand_in = np.unique(kind, return_index=True, return_inverse=True)
    return replicas[firsts], stand_in


def _time_call(
    simulator: Simulator, replicas: Ints, calls: tuple[LayerCall, ...], tokens: Floats
) -> Floats:
    """The seconds of each replica's call, at each count of tokens."""
    fastest = np.full((len(replicas), len(tokens)), np.inf)
    pause = [[Repeated(Call(COMPUTE, replicas[:1]), 0.0)]]
    for choice in range(max(len(call.algorithms) for call in calls)):
        # A replica with no further choice runs its last again, so that its traffic is still there.
        made = [
            call.on(gpus[None], call.algorithms[: choice + 1][-1])
            for call, gpus in zip(calls, replicas, strict=True)
        ]
        phases = []
        for count in tokens:
            phases += [[[Repeated(call, calls[0].size * count)] for call in made], pause]
        run = simulator.play(in_phases("serving", phases))
        took = (run.finish - run.start).reshape(len(tokens), -1)[:, :-1]
        fastest = np.minimum(fastest, took.T)
    return fastest
