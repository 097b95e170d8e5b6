"""The checked arguments of a Clos builder, and the sizes that follow from them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar, get_args

from railsim._base.choices import NetworkName, RelayRule, TechnologyName
from railsim.fabric.topologies.clos import Clos
from railsim.hardware import Domain

T = TypeVar("T")
NETWORKS: tuple[NetworkName, ...] = get_args(NetworkName)


class ThinnestTier(NamedTuple):
    """The tier whose uplinks are the most oversubscribed."""

    level: int
    """The tier's index, from 0 for the leaves."""
    oversubscription: float
    """What the NICs under one of its groups can send, divided by what the uplinks carry."""
    domains: float
    """How many domains one of its groups serves."""


@dataclass(frozen=True)
class Design:
    """The checked arguments of a Clos builder, which `rail_only` describes.

    A tuple has a value for each tier, from the leaves up. The fields' names are the keys of a saved
    cluster.
    """

    network: NetworkName
    domain: Domain
    gpus: int
    radix: int | tuple[int, ...]
    oversubscription: float | tuple[float, ...]
    planes: int
    relay: RelayRule | None
    sharp: bool
    pxn: bool = True
    pod: int | tuple[int, ...] | None = None
    rails: int | None = None
    uplink_bandwidth: float | tuple[float, ...] | None = None
    leaves_per_nic: int = 1
    technology: TechnologyName = "infiniband"
    queue_pairs: int | None = None

    @property
    def n_domains(self) -> int:
        return self.gpus // self.domain.size

    @property
    def n_rails(self) -> int:
        return self.rails or self.domain.nics

    @property
    def copies_per_plane(self) -> int:
        """How many separate Clos networks make a plane."""
        return self.n_rails if self.network == "rail-only" else 1

    @property
    def port_bandwidth(self) -> float:
        """The bandwidth of each link that a NIC is split into."""
        return self.domain.nic_bandwidth / (self.planes * self.leaves_per_nic)

    @property
    def pods(self) -> tuple[int | None, ...]:
        """The GPUs under one group of switches in each tier, or None where the user gave none."""
        return self.pod if isinstance(self.pod, tuple) else (None, self.pod)

    def ports_per_domain(self, level: int) -> int:
        """Returns how many of a domain's NIC ports are under one group at this level.

        A leaf has only one port of each NIC, even if the NIC is split over several leaves.
        """
        if level == 0:
            return self.domain.nics // (1 if self.network == "fat-tree" else self.n_rails)
        return self.domain.nics // self.copies_per_plane * self.leaves_per_nic

    @cached_property
    def clos(self) -> Clos:
        """One of the identical Clos networks that make up the cluster."""
        uplink_speeds = () if self.uplink_bandwidth is None else as_tuple(self.uplink_bandwidth)
        clos = Clos(
            endpoints=self.n_domains * self.domain.nics // self.copies_per_plane,
            radixes=as_tuple(self.radix),
            oversubscriptions=as_tuple(self.oversubscription),
            speeds=(self.port_bandwidth, *uplink_speeds),
            reaches=tuple(
                gpus // self.domain.size * self.ports_per_domain(level) if gpus else None
                for level, gpus in enumerate(self.pods)
            ),
        )
        if self.leaves_per_nic == 1:
            return clos
        # All the leaves of a NIC are cabled alike, so even part-filled leaves count as full.
        ports = clos.leaves.groups * clos.leaves.reach * self.leaves_per_nic
        return replace(clos, endpoints=ports, needs_spines=True)

    @property
    def headroom(self) -> int:
        """How many more GPUs fit, in whole domains, before the network needs another tier."""
        return self.clos.capacity // self.ports_per_domain(1) * self.domain.size - self.gpus

    @property
    def gpus_in_fewer_tiers(self) -> int:
        """The most GPUs, in whole domains, that the same switches hold with one tier fewer."""
        return self.clos.capacity_below // self.ports_per_domain(1) * self.domain.size

    @property
    def thinnest_tier(self) -> ThinnestTier:
        """The most oversubscribed tier. Of several that are equal, it is the lowest."""
        clos = self.clos
        ratios = [round(clos.thinning(level), 9) for level in range(len(clos.tiers) - 1)] or [1.0]
        level = ratios.index(max(ratios))
        reach = clos.tiers[level].reach if level else clos.leaf_reach
        return ThinnestTier(level, ratios[level], reach / self.ports_per_domain(level))


def as_tuple(values: T | tuple[T, ...]) -> tuple[T, ...]:
    """Wraps a single value in a tuple, and returns a tuple unchanged."""
    return values if isinstance(values, tuple) else (values,)
