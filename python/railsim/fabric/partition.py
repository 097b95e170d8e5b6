"""The GPUs of one vendor in a cluster. Only a mixed cluster has several such partitions."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from railsim.fabric.topologies.design import Design
from railsim.hardware import Domain


@dataclass(frozen=True)
class GraphDescription:
    """The facts about a network of arbitrary links that the links alone do not show."""

    rails_meet: bool
    """Whether the network joins every NIC to every other, whatever their rails."""
    sharp: bool = False
    """Whether the network's switches can reduce."""
    network: str | None = None
    """The builder's name in a TOML file, such as "torus". None if the links came from a file."""
    options: dict[str, Any] = field(default_factory=dict)
    """The builder's arguments, except the domain, the name and any table of links."""


@dataclass(frozen=True)
class Partition:
    """Domains of one kind, with one collective library and one network."""

    name: str
    domain: Domain
    design: Design | None = None
    """The arguments of the Clos builder that made the network. None for any other network."""
    border_nics: int = 0
    """How many NICs of each domain reach the other partitions."""
    border_bandwidth: float | None = None
    """A cap on the bytes per second that all the border NICs carry together."""
    graph: GraphDescription | None = None
    """The description of a network that has domains, but that no Clos builder made."""
    notes: tuple[str, ...] = ()
    """Notes on anything that was odd or assumed in the description of the network."""

    @property
    def sharp(self) -> bool:
        """Whether its network's switches can reduce."""
        network = self.design or self.graph
        return network is not None and network.sharp

    @property
    def rails_meet(self) -> bool:
        """Whether its network joins every NIC to every other."""
        if self.design:
            return self.design.copies_per_plane == 1
        return self.graph is None or self.graph.rails_meet

    @property
    def border_capacity(self) -> float:
        """The bytes per second that it can exchange with the other partitions, each way."""
        domains = self.design.n_domains if self.design else 0
        nics = self.border_nics * domains * self.domain.nic_bandwidth
        return min(nics, self.border_bandwidth or nics)

    @property
    def border_cables(self) -> int:
        """How many cables, at the speed of its NICs, it takes to carry `border_capacity`."""
        return math.ceil(self.border_capacity / self.domain.nic_bandwidth * (1 - 1e-12))

    def with_domain(self, domain: Domain) -> "Partition":
        """Returns the partition with another domain, which must have the same shape."""
        design = replace(self.design, domain=domain) if self.design else None
        return replace(self, domain=domain, design=design)
