"""The options that say how traffic is routed and played."""

from dataclasses import dataclass, replace
from typing import get_args

from railsim._base.checks import one_of, true_or_false, whole_number
from railsim._base.choices import RoutingName
from railsim.engine.transfers import check_tolerance
from railsim.fabric import Cluster

DEFAULT_TOLERANCE = 0.03
"""The tolerance that applies if the user gives none and an exact run would be slow."""
# Below this tolerance, the steps of time would be so short that playing exactly is quicker.
_LEAST_TOLERANCE = 0.001


@dataclass(frozen=True)
class Settings:
    """The checked `routing`, `seed`, `fold` and `tolerance` of a call. See `rs.collective`."""

    routing: RoutingName | None = None
    """None stands for the routing of the cluster's technology."""
    seed: int = 0
    fold: bool = True
    tolerance: float | None = None

    @staticmethod
    def checked(
        routing: object = None, seed: object = 0, fold: object = True, tolerance: object = None
    ) -> "Settings":
        return Settings(
            routing=None if routing is None else one_of("routing", routing, get_args(RoutingName)),
            seed=whole_number("seed", seed, least=0, most=2**64 - 1),
            fold=true_or_false("fold", fold),
            tolerance=None if tolerance is None else check_tolerance(tolerance),
        )

    @property
    def may_estimate(self) -> bool:
        """Whether an exchange that is slow to play exactly may be summed, or played in steps."""
        return self.fold and (self.tolerance is None or self.tolerance >= _LEAST_TOLERANCE)

    @property
    def takes_detours(self) -> bool:
        return self.routing == "nonminimal"

    def routing_on(self, cluster: Cluster) -> str:
        """Returns the routing that applies on this cluster."""
        packets = cluster.fabric.packets
        return self.routing or (packets.routing if packets else "spray")

    def is_hashed_on(self, cluster: Cluster) -> bool:
        return self.routing_on(cluster) == "ecmp"

    def for_comparing(self, cluster: Cluster) -> "Settings":
        """Returns the settings under which this cluster is fairly compared with others.

        A flat network is designed for nonminimal routing, so it gets that routing unless the user
        chose another or its technology hashes.
        """
        if self.routing or cluster.is_clos or self.is_hashed_on(cluster):
            return self
        return replace(self, routing="nonminimal")
