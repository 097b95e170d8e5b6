"""Where an MoE layer sends its tokens, among the GPUs of one group."""

from dataclasses import dataclass, field, replace
from typing import Any, get_args

import numpy as np

from railsim._base.checks import finite_number, one_of, whole_number
from railsim._base.choices import AllToAllAlgorithm
from railsim._base.columns import Floats, floats, sum_by_bin
from railsim._base.errors import InputError
from railsim.collectives.algorithms.all_to_all import relays
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.rank_grid import RankGrid
from railsim.llm.dispatchers import dispatchers
from railsim.llm.model import Model
from railsim.llm.plan import Plan
from railsim.llm.routing import Routing
from railsim.llm.volumes import COMBINE, DISPATCH

_MAX_MATRIX = 2048


@dataclass(frozen=True, eq=False)
class Dispatch:
    """The all-to-all of one expert-parallel group."""

    routing: Routing = field(default_factory=Routing)
    algorithm: str = "direct"
    shares: Floats | None = None
    """[src, dst], as shares of a GPU's mean traffic; None where all are equal."""

    def operations(self, grid: RankGrid, top_k: int) -> dict[str, Operation]:
        """The dispatch and the combine of a group."""
        shares, ep = self.shares, grid.n_ranks
        if self.routing.crosses_once(self.algorithm):
            shares = self._crossing_once(
                np.full((ep, ep), 1 / ep) if shares is None else shares, grid, top_k
            )
        if shares is None:
            return dict.fromkeys((DISPATCH, COMBINE), Operation("all_to_all"))
        moved = shares * (1 - np.eye(ep))
        ways = {DISPATCH: moved, COMBINE: moved.T}
        return {name: Operation("all_to_all", shares=way) for name, way in ways.items()}

    def _crossing_once(self, shares: Floats, grid: RankGrid, top_k: int) -> Floats:
        """The hops of tokens that cross to a domain once, on their own rail, and fan out there."""
        ep, domains, rank = grid.n_ranks, grid.by_domain, np.arange(grid.n_ranks)
        sent = shares.sum(axis=1, keepdims=True)
        parts, landing = shares / np.maximum(sent, 1e-300), relays(grid).T
        by_domain = np.add.reduceat(parts[:, domains.values], domains.offsets[:-1], axis=1)
        to_domain, to_gpu = (
            sent / top_k * self.routing.reached(part, top_k, len(domains))
            for part in (by_domain, parts)
        )
        across = rank[:, None] * ep + landing[:, domains.values[domains.offsets[:-1]]]
        hops = sum_by_bin(across.ravel(), to_domain.ravel(), ep**2)
        hops += sum_by_bin((landing * ep + rank).ravel(), to_gpu.ravel(), ep**2)
        return hops.reshape(ep, ep)


@dataclass(frozen=True, eq=False)
class ExpertOptions:
    """The options of `train_step` that say where tokens go, checked."""

    routing: Routing = field(default_factory=Routing)
    two_phase: bool = False
    traffic: Floats | None = None

    @staticmethod
    def checked(
        model: Model,
        ep: int | None,
        *,
        skew: float,
        matrix: Any,
        limit: int | None,
        algorithm: str,
        seed: int,
    ) -> "ExpertOptions":
        """`ep` is None where a search has yet to choose it."""
        two_phase = one_of("all_to_all", algorithm, get_args(AllToAllAlgorithm)) == "two_phase"
        routing = routing_of(model, skew=skew, limit=limit, seed=seed)
        if not model.experts and (routing != Routing() or skew or matrix is not None):
            raise InputError(f"{model.name} has no experts to route to. Leave out the MoE options.")
        if limit and two_phase:
            raise InputError(
                "domains_per_token has its own two hops. Use all_to_all='direct' with it."
            )
        if matrix is None:
            return ExpertOptions(routing, two_phase)
        if skew:
            raise InputError("skew and expert_traffic both say where tokens go. Give one of them.")
        traffic = _shares(matrix, ep)
        received = np.repeat(traffic.sum(axis=0), max(model.experts // len(traffic), 1))
        return ExpertOptions(replace(routing, popularity=tuple(received)), two_phase, traffic)

    def dispatch(self, plan: Plan) -> Dispatch:
        if plan.dispatch != "all_to_all" and self.two_phase:
            raise InputError(
                f"dispatch={plan.dispatch!r} has its own two hops. Use all_to_all='direct' with it."
            )
        algorithm = "two_phase" if self.two_phase else dispatchers()[plan.dispatch].algorithm
        return dispatch_of(self.routing, plan.ep, algorithm, self.traffic)


def routing_of(model: Model, *, skew: float, limit: int | None, seed: int) -> Routing:
    limit = None if limit is None else whole_number("domains_per_token", limit)
    has_groups = model.expert_groups and not limit
    groups = (model.groups_per_token, model.expert_groups) if has_groups else None
    if not (skew := finite_number("skew", skew, most=10)) or not model.experts:
        return Routing(None, limit, groups)
    popularity = np.random.default_rng(seed).lognormal(sigma=skew, size=model.experts)
    return Routing(tuple(popularity / popularity.mean()), limit, groups)


def dispatch_of(
    routing: Routing, ep: int, algorithm: str, traffic: Floats | None = None
) -> Dispatch:
    if ep > _MAX_MATRIX and (
        routing.popularity or routing.domains_per_token or algorithm != "direct"
    ):
        raise InputError(
            f"ep={ep} is too large for uneven or phased routing. Use {_MAX_MATRIX:,} or less."
        )
    if traffic is None and routing.popularity:
        traffic = np.tile(routing.by_gpu(ep) / ep, (ep, 1))
    return Dispatch(routing, algorithm, traffic)


def _shares(matrix: Any, ep: int | None) -> Floats:
    count = ep or "ep"
    advice = (
        f"Give {count} rows of {count} token counts: [src][dst] within a group of {count} GPUs."
    )
    try:
        counts = floats(matrix)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"expert_traffic is not a matrix of numbers. {advice}") from None
    if counts.ndim != 2 or counts.shape != (ep or len(counts),) * 2:
        raise InputError(f"expert_traffic has the shape {counts.shape}. {advice}")
    if not (np.isfinite(counts).all() and (counts >= 0).all() and counts.any()):
        raise InputError(f"expert_traffic must be finite, not negative and not all zero. {advice}")
    counts = counts / counts.max()
    return floats(counts * len(counts) / counts.sum())
