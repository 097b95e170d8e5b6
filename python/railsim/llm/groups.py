"""The process groups that run a step's collectives, and which GPUs of a stage each one takes."""

from typing import Any, Literal, NamedTuple

import numpy as np

from railsim._base.choices import ParallelismKind
from railsim._base.divisors import ceil_div
from railsim.llm.placement import CP, DP, TP
from railsim.llm.plan import Plan

ProcessGroup = Literal["tp", "cp", "ep", "etp", "dp", "expert_dp", "dp_copies", "expert_copies"]
"""A kind of group of GPUs that run collectives together.

The "dp" group shards the weights outside the experts, or sums their gradients. The "expert_dp"
group does the same for the experts. Under hybrid sharding, "dp_copies" and "expert_copies" join
the GPUs that hold the same shard.
"""

# A stage's GPUs are divided in three independent ways: for attention, for the weights outside the
# experts, and for the experts. In each, a group takes the nearest GPUs that earlier groups leave.
_CARVING_ORDERS: tuple[tuple[ProcessGroup, ...], ...] = (
    ("tp", "cp"),
    ("tp", "dp", "dp_copies"),
    ("etp", "ep", "expert_dp", "expert_copies"),
)
_TRAFFIC_KINDS: dict[ProcessGroup, ParallelismKind] = {
    "tp": "tp",
    "etp": "tp",
    "cp": "cp",
    "ep": "ep",
}


class GroupFactors(NamedTuple):
    """The factors of a plan's degrees that a group takes. Both lists are indexed by TP, CP, DP."""

    inside: list[Any]
    """The factors within a domain."""
    across: list[Any]
    """The factors across domains."""


class GroupCarving(NamedTuple):
    """How a stage's degrees are divided among one group, the groups before it, and the rest."""

    earlier: list[GroupFactors]
    group: GroupFactors
    remainder: GroupFactors


class Degrees(NamedTuple):
    """The degrees within a stage. Each is a number, or a column with an entry for each plan."""

    tp: Any
    cp: Any
    dp: Any
    ep: Any
    etp: Any
    dp_shard: Any

    @staticmethod
    def of(plan: Plan) -> "Degrees":
        etp = plan.etp or int(default_etp(plan.tp, plan.ep))
        return Degrees(plan.tp, plan.cp, plan.dp, plan.ep, etp, plan.dp_shard or plan.dp)

    def ranks(self, group: ProcessGroup) -> Any:
        """Returns the number of GPUs in one group of this kind."""
        if group in ("tp", "cp", "ep", "etp"):
            return getattr(self, group)
        shards = self.cp * self.dp_shard
        if group == "dp":
            return shards
        if group == "dp_copies":
            return self.dp // self.dp_shard
        expert_replicas = self.tp * self.cp * self.dp // (self.ep * self.etp)
        is_hybrid = self.dp_shard < self.dp
        expert_shards = np.where(is_hybrid, np.gcd(shards, expert_replicas), expert_replicas)
        return expert_shards if group == "expert_dp" else expert_replicas // expert_shards

    def carving(self, group: ProcessGroup, inside: Any) -> GroupCarving:
        """Works out which factors of tp, cp and dp a group takes.

        A group takes as much of tp as it can, then of cp, then of dp. In each dimension it takes
        GPUs within a domain first. `inside` has the degrees within a domain.

        Example:
            With tp=2 and dp=8 in domains of 8, an ep of 16 takes all of tp and four replicas
            within a domain, in each of two domains.

            >>> degrees = Degrees(tp=2, cp=1, dp=8, ep=16, etp=1, dp_shard=8)
            >>> factors = degrees.carving("ep", inside=(2, 1, 4, 1)).group
            >>> np.array(factors.inside).tolist(), np.array(factors.across).tolist()
            ([2, 1, 4], [1, 1, 2])
        """
        order = next(order for order in _CARVING_ORDERS if group in order)
        degrees = {TP: self.tp, CP: self.cp, DP: self.dp}
        free = GroupFactors(
            inside=[inside[dimension] for dimension in degrees],
            across=[ceil_div(degree, inside[dimension]) for dimension, degree in degrees.items()],
        )
        earlier = [_take_factors(self.ranks(other), free) for other in order[: order.index(group)]]
        factors = _take_factors(self.ranks(group), free)
        return GroupCarving(earlier, factors, remainder=free)


def _take_factors(ranks: Any, free: GroupFactors) -> GroupFactors:
    """Returns the factors for a group of this many ranks, and divides them out of `free`."""
    taken = GroupFactors(inside=[], across=[])
    for dimension in (TP, CP, DP):
        for factors, available in ((taken.inside, free.inside), (taken.across, free.across)):
            factor = np.gcd(ranks, available[dimension])
            factors.append(factor)
            available[dimension] = available[dimension] // factor
            ranks = ranks // factor
    return taken


def default_etp(tp: Any, ep: Any) -> Any:
    """Returns the factor of tp that ep does not take. By default it splits each expert."""
    return tp // np.gcd(tp, ep)


def traffic_kind(group: ProcessGroup) -> ParallelismKind:
    """Returns the kind of parallelism under which a group's traffic is reported."""
    return _TRAFFIC_KINDS.get(group, "dp")
