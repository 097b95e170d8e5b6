"""Lists the collectives in a replica's step, and times them on the cluster's network."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from railsim._base.choices import ServingDispatch
from railsim._base.columns import Floats, Ints, floats
from railsim._base.errors import NoRouteError
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.deepep import ALGORITHM_OF_MODE, deepep_algorithm
from railsim.collectives.rank_grid import RankGrid
from railsim.collectives.request import Call
from railsim.collectives.tuner import group_shapes
from railsim.fabric import Cluster
from railsim.fabric.reach import must_change_rails
from railsim.llm.inference import Inference
from railsim.llm.volumes import COMBINE, DISPATCH, FP8_WITH_SCALES
from railsim.training.experts import expert_dispatch
from railsim.workloads import Simulator
from railsim.workloads.loops import RepeatedCall, in_phases
from railsim.workloads.ops import COMPUTE

# Traffic is timed at token counts that grow by at most this factor.
_TOKEN_COUNT_GROWTH = 2
# Inside a domain, serving engines reduce small tensors by writing straight to their peers instead
# of calling NCCL. They do so for up to this many GPUs.
_MAX_DIRECT_PEERS = 72
_BF16_BYTES = 2.0


class LayerCall(NamedTuple):
    """A collective that a replica calls in some of its layers."""

    operation: Operation
    algorithms: tuple[str, ...]
    """For each size, the serving engine uses the fastest of these."""
    size: float
    """The bytes for each token in the replica's step."""
    layers: int
    """How many times a step makes the call."""

    def on(self, replicas: Ints, algorithm: str) -> Call:
        """Makes the call for these replicas. Its flows advance in lockstep, as layers do."""
        return Call(self.operation, replicas, algorithm, lockstep=True)


class Curves(NamedTuple):
    """Seconds as piecewise linear functions of a count."""

    counts: Floats
    seconds: Floats
    """A matrix with one row for each curve, and one column for each count."""


def chosen_dispatch(inference: Inference, cluster: Cluster) -> ServingDispatch:
    """Returns the pool's `dispatch`, or the default for its shape."""
    pool = inference.pool
    model = inference.model
    if pool.dispatch:
        return pool.dispatch
    # On up to `top_k` GPUs, gathering all tokens moves no more bytes than dispatching them.
    is_wide = pool.tp > min(model.top_k, cluster.domain.size)
    if not (model.experts and pool.workers == pool.ep == pool.tp and is_wide):
        return "all_gather"
    return "deepep" if cluster.domain.gpu.vendor == "nvidia" else "all_to_all"


def layer_calls(
    inference: Inference, cluster: Cluster, gpus: Ints, *, has_prompts: bool
) -> Iterator[LayerCall]:
    """Yields the collectives of the replica on these GPUs, for a step with or without prompts."""
    model = inference.model
    pool = inference.pool
    if pool.tp == 1:
        return
    grid = RankGrid.of(cluster, gpus)
    dispatch = chosen_dispatch(inference, cluster)
    can_write_to_peers = not grid.spans_domains and pool.tp <= _MAX_DIRECT_PEERS
    algorithms = ("auto", "direct") if can_write_to_peers else ("auto",)
    token_bytes = _BF16_BYTES * model.hidden
    dispatching_layers = 0 if dispatch == "all_gather" else model.moe_layers
    if not pool.attention_dp:
        # A layer has two all-reduces. A layer that dispatches has only a reduce-scatter before the
        # dispatch and an all-gather after it, which together count as one all-reduce.
        all_reduces = 2 * model.layers - dispatching_layers
        yield LayerCall(Operation("all_reduce"), algorithms, token_bytes, all_reduces)
    elif model.experts and not dispatching_layers:
        for op in ("all_gather", "reduce_scatter"):
            yield LayerCall(Operation(op), algorithms, token_bytes, model.moe_layers)
    if dispatching_layers:
        algorithm = _exchange_algorithm(dispatch, grid, has_prompts)
        yield from _expert_exchanges(inference, grid, algorithm)


def _exchange_algorithm(dispatch: ServingDispatch, grid: RankGrid, has_prompts: bool) -> str:
    """Returns the algorithm that carries tokens to their experts."""
    if dispatch == "all_to_all":
        return "auto"
    # Inside one domain there are no rails, so DeepEP V2 writes straight to the experts as V1 does.
    stays_on_rails = dispatch == "deepep" and grid.spans_domains
    return ALGORITHM_OF_MODE["throughput" if has_prompts or stays_on_rails else "latency"]


def _expert_exchanges(inference: Inference, grid: RankGrid, algorithm: str) -> Iterator[LayerCall]:
    """Yields the dispatch and the combine of the MoE layers."""
    model = inference.model
    pool = inference.pool
    operations = expert_dispatch(inference.routing, pool.tp, algorithm).operations(
        grid, model.top_k
    )
    dispatches_in_fp8 = algorithm != "auto" and pool.precision in ("fp8", "fp4")
    element_bytes = {
        DISPATCH: FP8_WITH_SCALES if dispatches_in_fp8 else _BF16_BYTES,
        COMBINE: _BF16_BYTES,
    }
    for exchange, width in element_bytes.items():
        size = model.top_k * model.hidden * width / pool.tp
        algorithms = (deepep_algorithm(exchange, algorithm),)
        yield LayerCall(operations[exchange], algorithms, size, model.moe_layers)


def _calls_by_replica(
    inference: Inference, cluster: Cluster, replicas: Ints, *, has_prompts: bool
) -> list[list[LayerCall]]:
    """Lists each replica's calls.

    Replicas of the same shape share the same objects, so that the tuner sees that they are alike.
    """
    first_of_shape, shape_of_replica = group_shapes(cluster.fabric, replicas)
    calls_by_shape = [
        list(layer_calls(inference, cluster, replicas[first], has_prompts=has_prompts))
        for first in first_of_shape
    ]
    for first, calls in zip(first_of_shape, calls_by_shape, strict=True):
        if any(ALGORITHM_OF_MODE["latency"] in call.algorithms for call in calls):
            _refuse_crossing_rails(cluster, replicas[first])
    return [calls_by_shape[shape] for shape in shape_of_replica]


def _refuse_crossing_rails(cluster: Cluster, gpus: Ints) -> None:
    if cluster.relay == "nccl" and must_change_rails(cluster, gpus):
        raise NoRouteError(
            f"dispatch='deepep_v1' sends across rails, and there is no route for that on "
            f"{cluster.name}. Use dispatch='deepep', or a network whose rails meet."
        )


def time_traffic(
    inference: Inference, simulator: Simulator, replicas: Ints, *, has_prompts: bool
) -> Curves:
    """Returns a curve for each replica, of a step's seconds of traffic against its tokens.

    All replicas make each call at the same moment, which is the worst case for their contention.
    """
    tokens = _token_counts(inference)
    played, played_row_of_replica = _replicas_to_play(simulator.cluster, replicas)
    calls = _calls_by_replica(inference, simulator.cluster, played, has_prompts=has_prompts)
    seconds = np.zeros((len(played), len(tokens)))
    for simultaneous in zip(*calls, strict=True):
        seconds += simultaneous[0].layers * _time_call(simulator, played, simultaneous, tokens)
    return Curves(tokens, seconds[played_row_of_replica])


def _token_counts(inference: Inference) -> Floats:
    """Returns the token counts at which traffic is timed, from 1 to a replica's largest step."""
    largest = inference.engine.step_tokens * inference.pool.workers
    points = int(np.ceil(np.log(largest) / np.log(_TOKEN_COUNT_GROWTH))) + 1
    return floats(np.geomspace(1, largest, points))


def _replicas_to_play(cluster: Cluster, replicas: Ints) -> tuple[Ints, Ints]:
    """Returns the replicas that must be played, and which of those stands for each replica.

    A replica inside one healthy domain shares no link with any other replica, and a replica of one
    GPU has no traffic. So one such replica stands for all of them.
    """
    fabric = cluster.fabric
    is_damaged_link = (fabric.bandwidth != fabric.nominal) & ~fabric.is_outside
    link_ends = np.append(fabric.src[is_damaged_link], fabric.dst[is_damaged_link])
    damaged_domains = fabric.domain_of[link_ends[link_ends < cluster.n_gpus]]
    domains = fabric.domain_of[replicas]
    is_interchangeable = ~np.isin(domains[:, 0], damaged_domains)
    is_interchangeable &= (np.ptp(domains, axis=1) == 0) & (cluster.design is not None)
    is_interchangeable |= replicas.shape[1] == 1
    label = np.where(is_interchangeable, -1, np.arange(len(replicas)))
    _, first_of_label, played_row = np.unique(label, return_index=True, return_inverse=True)
    return replicas[first_of_label], played_row


def _time_call(
    simulator: Simulator, replicas: Ints, calls: tuple[LayerCall, ...], tokens: Floats
) -> Floats:
    """Returns the seconds of each replica's call, with one column for each count of tokens."""
    fastest = np.full((len(replicas), len(tokens)), np.inf)
    # One workload plays all the counts in turn, with an empty op between them as a barrier.
    barrier = [[RepeatedCall(Call(COMPUTE, replicas[:1]), 0.0)]]
    for choice in range(max(len(call.algorithms) for call in calls)):
        # A replica with fewer algorithms repeats its last, so that its traffic still competes.
        placed_calls = [
            call.on(gpus[None], call.algorithms[min(choice, len(call.algorithms) - 1)])
            for call, gpus in zip(calls, replicas, strict=True)
        ]
        phases = []
        for count in tokens:
            chains = [[RepeatedCall(call, calls[0].size * count)] for call in placed_calls]
            phases += [chains, barrier]
        run = simulator.play(in_phases("serving", phases))
        seconds_by_count = (run.finish - run.start).reshape(len(tokens), -1)
        without_barrier = seconds_by_count[:, :-1]
        fastest = np.minimum(fastest, without_barrier.T)
    return fastest
