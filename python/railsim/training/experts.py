"""How much an MoE layer sends between each pair of GPUs in an expert-parallel group."""

from dataclasses import dataclass, field, replace
from typing import Any, get_args

import numpy as np

from railsim._base.checks import finite_number, one_of, whole_number
from railsim._base.choices import AllToAllAlgorithm
from railsim._base.columns import Floats, floats, sum_by_bin
from railsim._base.errors import InputError
from railsim.collectives.algorithms.all_to_all import two_phase_relays
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.rank_grid import RankGrid
from railsim.llm.dispatchers import dispatchers
from railsim.llm.model import Model
from railsim.llm.plan import Plan
from railsim.llm.routing import ExpertGroupLimit, ExpertRouting
from railsim.llm.volumes import COMBINE, DISPATCH

# Traffic that is not uniform needs a matrix with ep × ep entries.
_MAX_EP_WITH_MATRIX = 2048


@dataclass(frozen=True, eq=False)
class ExpertDispatch:
    """The all-to-all of one expert-parallel group."""

    routing: ExpertRouting = field(default_factory=ExpertRouting)
    algorithm: str = "direct"
    shares: Floats | None = None
    """The traffic by [src, dst], as shares of what a mean GPU sends. None means uniform."""

    def operations(self, grid: RankGrid, top_k: int) -> dict[str, Operation]:
        """Returns a group's two all-to-alls, under the keys `DISPATCH` and `COMBINE`."""
        ep = grid.n_ranks
        shares = self.shares
        if self.routing.crosses_once(self.algorithm):
            if shares is None:
                shares = np.full((ep, ep), 1 / ep)
            shares = self._shares_in_two_hops(shares, grid, top_k)
        if shares is None:
            return dict.fromkeys((DISPATCH, COMBINE), Operation("all_to_all"))
        between_gpus = shares * (1 - np.eye(ep))
        return {
            DISPATCH: Operation("all_to_all", shares=between_gpus),
            COMBINE: Operation("all_to_all", shares=between_gpus.T),
        }

    def _shares_in_two_hops(self, shares: Floats, grid: RankGrid, top_k: int) -> Floats:
        """Returns the traffic by [src, dst] if a token crosses to each domain only once.

        The first hop follows the sender's rail to a relay in the receiver's domain. The second
        hop goes from that relay to each GPU that holds any of the token's experts.
        """
        ep = grid.n_ranks
        domains = grid.by_domain
        sent = shares.sum(axis=1, keepdims=True)
        picks_by_gpu = shares / np.maximum(sent, 1e-300)
        picks_by_domain = np.add.reduceat(
            picks_by_gpu[:, domains.values], domains.offsets[:-1], axis=1
        )
        tokens = sent / top_k
        to_domain = tokens * self.routing.chance_to_reach(picks_by_domain, top_k, len(domains))
        to_gpu = tokens * self.routing.chance_to_reach(picks_by_gpu, top_k, len(domains))

        # Hops are numbered src × ep + dst.
        rank = np.arange(ep)
        relay = two_phase_relays(grid).T
        first_rank_of_domain = domains.values[domains.offsets[:-1]]
        first_hop = rank[:, None] * ep + relay[:, first_rank_of_domain]
        second_hop = relay * ep + rank
        traffic = sum_by_bin(first_hop.ravel(), to_domain.ravel(), ep**2)
        traffic += sum_by_bin(second_hop.ravel(), to_gpu.ravel(), ep**2)
        return traffic.reshape(ep, ep)


@dataclass(frozen=True, eq=False)
class ExpertOptions:
    """The checked options of `train_step` that say where tokens go."""

    routing: ExpertRouting = field(default_factory=ExpertRouting)
    two_phase: bool = False
    traffic: Floats | None = None
    """Measured traffic by [src, dst], as shares of what a mean GPU sends."""

    @staticmethod
    def checked(
        model: Model,
        ep: int | None,
        *,
        skew: float,
        expert_traffic: Any,
        domains_per_token: int | None,
        all_to_all: AllToAllAlgorithm,
        seed: int,
    ) -> "ExpertOptions":
        """Checks the user's options. `ep` is None if a search has yet to choose it."""
        two_phase = one_of("all_to_all", all_to_all, get_args(AllToAllAlgorithm)) == "two_phase"
        routing = expert_routing(model, skew=skew, limit=domains_per_token, seed=seed)
        if not model.experts and (routing != ExpertRouting() or skew or expert_traffic is not None):
            raise InputError(
                f"{model.name} has no experts to route to. Leave out skew, domains_per_token and "
                "expert_traffic."
            )
        if domains_per_token and two_phase:
            raise InputError(
                "domains_per_token already sends tokens in two hops. Use all_to_all='direct' "
                "with it."
            )
        if expert_traffic is None:
            return ExpertOptions(routing, two_phase)
        if skew:
            raise InputError("skew and expert_traffic both say where tokens go. Give one of them.")
        traffic = _checked_shares(expert_traffic, ep)
        experts_per_gpu = max(model.experts // len(traffic), 1)
        popularity = np.repeat(traffic.sum(axis=0), experts_per_gpu)
        return ExpertOptions(replace(routing, popularity=tuple(popularity)), two_phase, traffic)

    def dispatch(self, plan: Plan) -> ExpertDispatch:
        if plan.dispatch != "all_to_all" and self.two_phase:
            raise InputError(
                f"dispatch={plan.dispatch!r} already sends tokens in two hops. Use "
                "all_to_all='direct' with it."
            )
        algorithm = "two_phase" if self.two_phase else dispatchers()[plan.dispatch].algorithm
        return expert_dispatch(self.routing, plan.ep, algorithm, self.traffic)


def expert_routing(model: Model, *, skew: float, limit: int | None, seed: int) -> ExpertRouting:
    """Checks `skew` and `domains_per_token` (here `limit`), and draws the experts' popularity."""
    limit = None if limit is None else whole_number("domains_per_token", limit)
    skew = finite_number("skew", skew, most=10)
    group_limit = None
    if model.expert_groups and not limit:
        group_limit = ExpertGroupLimit(model.groups_per_token, model.expert_groups)
    if not skew or not model.experts:
        return ExpertRouting(None, limit, group_limit)
    popularity = np.random.default_rng(seed).lognormal(sigma=skew, size=model.experts)
    return ExpertRouting(tuple(popularity / popularity.mean()), limit, group_limit)


def expert_dispatch(
    routing: ExpertRouting, ep: int, algorithm: str, traffic: Floats | None = None
) -> ExpertDispatch:
    """Describes the all-to-all of `ep` GPUs, from measured `traffic` or else from the routing."""
    needs_matrix = routing.popularity or routing.domains_per_token or algorithm != "direct"
    if needs_matrix and ep > _MAX_EP_WITH_MATRIX:
        raise InputError(
            f"ep={ep} is too large for uneven routing or for sending tokens in two hops. "
            f"Use {_MAX_EP_WITH_MATRIX:,} or less."
        )
    if traffic is None and routing.popularity:
        traffic = np.tile(routing.load_by_gpu(ep) / ep, (ep, 1))
    return ExpertDispatch(routing, algorithm, traffic)


def _checked_shares(expert_traffic: Any, ep: int | None) -> Floats:
    """Checks a square matrix of token counts, and scales it so that a mean row sums to 1."""
    side = ep or "ep"
    advice = f"Give {side} rows of {side} token counts: [src][dst] within a group of {side} GPUs."
    try:
        counts = floats(expert_traffic)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"expert_traffic is not a matrix of numbers. {advice}") from None
    if counts.ndim != 2 or counts.shape != (ep or len(counts),) * 2:
        raise InputError(f"expert_traffic has the shape {counts.shape}. {advice}")
    if not (np.isfinite(counts).all() and (counts >= 0).all() and counts.any()):
        raise InputError(f"expert_traffic must be finite, not negative and not all zero. {advice}")
    counts = counts / counts.max()  # This keeps the sum from overflowing.
    return floats(counts * len(counts) / counts.sum())
