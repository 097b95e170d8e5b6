"""Calls the greedy planners in rust/core/src/synthesis, and lists the settings worth trying.

One planner floods: each idle link takes the rarest chunk that its receiver lacks. The other packs
trees: it reroutes each chunk against prices on the links, for some passes. A hop is a path of arcs
from one GPU through switches to the next GPU.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, Ragged
from railsim._base.extension import core
from railsim.fabric.network import Network
from railsim.synthesis.demand import Chunks

# Packing trees may follow about this many arcs in one attempt.
_MAX_ARC_VISITS = 20_000_000
_MAX_PASSES = 12


class GreedyParams(NamedTuple):
    """The settings of one attempt. No single choice is best for all graphs and sizes."""

    passes: int = 0
    """The passes of packing trees. With 0 the planner floods instead."""
    min_share: float = 0.5
    """A send waits until this share of its hop's rate is free."""
    local_rarity: bool = True
    """For flooding: whether a chunk's rarity is judged first among the receiver's neighbours."""
    latency_weight: float = 1.0
    """For packing trees: how much a quick path counts against an even load."""
    shard_order_weight: float = 0.0
    """At 1 a shard's chunks go in order, and at 0 the chunk with the longest way to go is first."""
    seed: int = 0
    channels: bool = False
    """Whether to split the links around switches into channels of equal bandwidth."""


class SolverRoutes(NamedTuple):
    """The sends that a solver chose. Each comes after the send that brings its chunk."""

    chunk: Ints
    arcs: Ragged
    not_before: Floats
    """The earliest time at which each send may start."""


class Attempt(NamedTuple):
    """The input of a planner."""

    network: Network
    chunks: Chunks
    params: GreedyParams
    seconds: float
    """The wall time that the planner may take."""
    given: SolverRoutes | None = None
    """A solver's routes. If they are present, the planner only orders their sends."""


@dataclass(frozen=True, eq=False)
class SendPlan:
    """Sends that spread chunks. Each send is listed after all the sends that it waits for."""

    chunk: Ints
    hop: Ints
    arcs: Ragged
    """The arcs of each hop."""
    after_sent: Ragged
    after_arrived: Ragged
    time: float
    """The planner's estimate of the seconds. It is used only to compare plans."""


class PlannerRouteError(Exception):
    """A planner found no path from one node of its network to another."""

    def __init__(self, src: int, dst: int) -> None:
        super().__init__(src, dst)
        self.src = src
        self.dst = dst


def run_planner(attempt: Attempt) -> SendPlan | None:
    """Returns the attempt's plan, or None if its seconds ran out."""
    fields = core.greedy_sends(attempt) if attempt.seconds > 0 else {}
    if "no_route" in fields:
        raise PlannerRouteError(*fields["no_route"])
    if not fields:
        return None
    return SendPlan(
        chunk=fields["chunk"],
        hop=fields["hop"],
        arcs=Ragged(*fields["arcs"]),
        after_sent=Ragged(*fields["after_sent"]),
        after_arrived=Ragged(*fields["after_arrived"]),
        time=fields["time"],
    )


def params_to_try(*, is_pairwise: bool) -> list[GreedyParams]:
    """Lists the settings with the likeliest winners first. A pairwise operation cannot flood."""
    trees = GreedyParams(passes=_MAX_PASSES)
    packing = [
        trees,
        trees._replace(latency_weight=0.05, shard_order_weight=1.0),
        trees._replace(min_share=1.0, seed=2, channels=True),
        trees._replace(latency_weight=30.0),
        trees._replace(latency_weight=0.05, min_share=1.0, seed=1),
        trees._replace(latency_weight=5.0, min_share=1.0, seed=3),
    ]
    flooding = [
        GreedyParams(),
        GreedyParams(min_share=1.0, seed=1, channels=True),
        GreedyParams(local_rarity=False, seed=2),
        GreedyParams(local_rarity=False, min_share=1.0, seed=3, channels=True),
        GreedyParams(min_share=1.0, seed=4),
    ]
    return packing if is_pairwise else flooding + packing[:4]


def with_affordable_passes(
    params: GreedyParams, network: Network, chunks: Chunks, is_pairwise: bool
) -> GreedyParams | None:
    """Lowers the passes so that the attempt stays quick.

    If not even two passes are affordable, it returns None, because the operation can flood instead.
    A pairwise operation cannot flood, so it gets up to two passes regardless.
    """
    arc_visits_per_pass = len(chunks.wanted.values) * len(network.src) + 1
    passes = min(params.passes, _MAX_ARC_VISITS // arc_visits_per_pass)
    if params.passes and passes < 2:
        return params._replace(passes=min(2, params.passes)) if is_pairwise else None
    return params._replace(passes=passes)


def all_hops(network: Network, seconds: float) -> Ragged:
    """Returns the arcs of every hop that flooding may use, or no hops if the seconds ran out."""
    # The planner lists its hops even when it floods a chunk that nobody wants.
    unwanted_chunk = Chunks(
        per_shard=1,
        origin=np.zeros(1, np.int64),
        wanted=Ragged.empty(1),
        region=np.zeros((1, 4)),
        size=np.ones(1),
        turn=np.zeros(1),
    )
    plan = run_planner(Attempt(network, unwanted_chunk, GreedyParams(), seconds))
    return plan.arcs if plan else Ragged.empty(0)
