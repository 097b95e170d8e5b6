"""The planners in Rust, and the settings worth trying."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, Ragged
from railsim._base.extension import core
from railsim.fabric.network import Network
from railsim.synthesis.demand import Chunks

_WORK_ON_TREES = 20_000_000
"""Arcs followed in one attempt, about."""
_MAX_PASSES = 12


class GreedyParams(NamedTuple):
    """A setting of the planner, as in the core crate. With no passes it floods."""

    passes: int = 0
    least_share: float = 0.5
    local_rarity: bool = True
    haste: float = 1.0
    pace: float = 0.0
    seed: int = 0
    channels: bool = False
    """See `Network::in_channels`."""


class Routes(NamedTuple):
    """A solver's sends, each after the one that brings its chunk."""

    chunk: Ints
    arcs: Ragged
    not_before: Floats


class Attempt(NamedTuple):
    network: Network
    chunks: Chunks
    params: GreedyParams
    seconds: float
    given: Routes | None = None


@dataclass(frozen=True, eq=False)
class Plan:
    """Sends that spread chunks, each after all that it waits for."""

    chunk: Ints
    hop: Ints
    arcs: Ragged
    """Of each hop."""
    after_sent: Ragged
    after_arrived: Ragged
    time: float
    """The planner's estimate. It only ranks plans."""


class CutOffError(Exception):
    """A planner found no way from one node to another. They are its two arguments."""


def planned(attempt: Attempt) -> Plan | None:
    """None if the seconds ran out."""
    out = core.greedy_sends(attempt) if attempt.seconds > 0 else {}
    if "no_route" in out:
        raise CutOffError(*out["no_route"])
    if not out:
        return None
    arcs, sent, arrived = (Ragged(*out[name]) for name in ("arcs", "after_sent", "after_arrived"))
    return Plan(out["chunk"], out["hop"], arcs, sent, arrived, out["time"])


def params_for(pairwise: bool) -> list[GreedyParams]:
    """The likeliest winners first."""
    trees = GreedyParams(passes=_MAX_PASSES)
    packed = [
        trees,
        trees._replace(haste=0.05, pace=1.0),
        trees._replace(least_share=1.0, seed=2, channels=True),
        trees._replace(haste=30.0),
        trees._replace(haste=0.05, least_share=1.0, seed=1),
        trees._replace(haste=5.0, least_share=1.0, seed=3),
    ]
    flooded = [
        GreedyParams(),
        GreedyParams(least_share=1.0, seed=1, channels=True),
        GreedyParams(local_rarity=False, seed=2),
        GreedyParams(local_rarity=False, least_share=1.0, seed=3, channels=True),
        GreedyParams(least_share=1.0, seed=4),
    ]
    return packed if pairwise else flooded + packed[:4]


def affordable(
    params: GreedyParams, network: Network, chunks: Chunks, pairwise: bool
) -> GreedyParams | None:
    """The params with as many passes as stay quick. Pairs need one; a spread can flood instead."""
    passes = min(
        params.passes, _WORK_ON_TREES // (len(chunks.wanted.values) * len(network.src) + 1)
    )
    if params.passes and passes < 2:
        return params._replace(passes=min(2, params.passes)) if pairwise else None
    return params._replace(passes=passes)


def all_hops(network: Network, seconds: float) -> Ragged:
    """The arcs of the hops that flooding chooses from; none if the seconds ran out."""
    one = np.zeros(1, np.int64)
    unwanted = Chunks(1, one, Ragged.empty(1), np.zeros((1, 4)), np.ones(1), np.zeros(1))
    plan = planned(Attempt(network, unwanted, GreedyParams(), seconds))
    return plan.arcs if plan else Ragged.empty(0)
