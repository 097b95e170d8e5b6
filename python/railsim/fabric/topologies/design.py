"""The choices that make a built cluster."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar, get_args

from railsim._base.choices import NetworkName, RelayRule, TechnologyName
from railsim.fabric.topologies.clos import Clos
from railsim.hardware import Domain

T = TypeVar("T")
NETWORKS: tuple[NetworkName, ...] = get_args(NetworkName)


@dataclass(frozen=True)
class Design:
    """A builder's arguments, checked. A tuple has a figure for each tier, from the leaves up."""

    network: str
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
        """Of each of a NIC's links."""
        return self.domain.nic_bandwidth / (self.planes * self.leaves_per_nic)

    @property
    def pods(self) -> tuple[int | None, ...]:
        """The GPUs under one set of switches of each tier, where they were given."""
        return self.pod if isinstance(self.pod, tuple) else (None, self.pod)

    def ports_per_domain(self, level: int) -> int:
        """How many of a domain's ports lie under one group of a tier. A leaf has one of a NIC's."""
        if level == 0:
            return self.domain.nics // (1 if self.network == "fat-tree" else self.n_rails)
        return self.domain.nics // self.copies_per_plane * self.leaves_per_nic

    @cached_property
    def clos(self) -> Clos:
        uplinks = () if self.uplink_bandwidth is None else by_tier(self.uplink_bandwidth)
        options = (
            by_tier(self.radix),
            by_tier(self.oversubscription),
            (self.port_bandwidth, *uplinks),
            tuple(
                gpus and gpus // self.domain.size * self.ports_per_domain(level)
                for level, gpus in enumerate(self.pods)
            ),
        )
        clos = Clos(self.n_domains * self.domain.nics // self.copies_per_plane, *options)
        if self.leaves_per_nic == 1:
            return clos
        # A NIC's leaves are cabled alike, so the last of them get all their uplinks too.
        ports = clos.leaves.groups * clos.leaves.reach * self.leaves_per_nic
        return Clos(ports, *options, needs_spines=True)

    @property
    def headroom(self) -> int:
        """How many more GPUs fit, in whole domains, before the network needs another tier."""
        return self.clos.capacity // self.ports_per_domain(1) * self.domain.size - self.gpus

    @property
    def gpus_in_fewer_tiers(self) -> int:
        """The most GPUs, in whole domains, that the same switches hold with one tier fewer."""
        return self.clos.capacity_below // self.ports_per_domain(1) * self.domain.size

    @property
    def thinnest(self) -> tuple[int, float, float]:
        """The tier whose uplinks are thinnest, their oversubscription, and the domains under it."""
        clos = self.clos
        ratios = [round(clos.thinning(level), 9) for level in range(len(clos.tiers) - 1)] or [1.0]
        level = ratios.index(max(ratios))
        reach = clos.tiers[level].reach if level else clos.leaves.reach
        return level, ratios[level], reach / self.ports_per_domain(level)


def by_tier(figures: T | tuple[T, ...]) -> tuple[T, ...]:
    return figures if isinstance(figures, tuple) else (figures,)
