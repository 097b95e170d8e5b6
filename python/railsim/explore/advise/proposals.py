"""One design: its servers, its switches and how they are cabled."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from railsim._base.choices import RelayRule, TechnologyName
from railsim._base.divisors import divisors
from railsim._base.errors import InputError
from railsim._base.units import format_gigabits
from railsim.fabric import Cluster
from railsim.fabric.topologies.builders import MAX_RADIX, build
from railsim.fabric.topologies.clos import DoesNotFitError
from railsim.fabric.topologies.design import Design
from railsim.fabric.topologies.flat import dragonfly, zcube
from railsim.hardware import Domain

FLAT_NETWORKS = ("zcube", "dragonfly")


class Servers(NamedTuple):
    """What designs have in common if they differ only in their network."""

    domain: Domain
    gpus: int
    own: Cluster | None = None
    """A cluster of the user's may be ideal or damaged, so it shares nothing with other designs."""


@dataclass(frozen=True)
class Proposal:
    network: str
    domain: Domain
    gpus: int
    radix: int
    """A switch's ports, at the speed of its links."""
    technology: TechnologyName | None
    """None where the user's cluster keeps its own."""
    oversubscription: float = 1.0
    """Above the pods if it has such, and else above the leaves."""
    planes: int = 1
    pod: int | None = None
    rails: int | None = None
    own: Cluster | None = None
    """The user's cluster, which is tried as it is."""

    @staticmethod
    def of(cluster: Cluster, technology: TechnologyName | None) -> "Proposal":
        if cluster.border:
            raise InputError(
                f"{cluster.name} has several vendors. Set it beside others in compare."
            )
        radix = int(cluster.fabric.radix.max(initial=0))
        proposal = Proposal("graph", cluster.domain, cluster.n_gpus, radix, technology, own=cluster)
        if not (design := cluster.design):
            graph = cluster.partitions[0].graph
            return replace(proposal, network=(graph and graph.network) or "graph")
        return replace(
            proposal,
            network=design.network,
            oversubscription=design.thinnest[1],
            planes=design.planes,
            pod=(*design.pods, None)[1],
            rails=design.rails,
        )

    @property
    def servers(self) -> Servers:
        return Servers(self.domain, self.gpus, self.own)

    @property
    def wiring(self) -> "Proposal":
        """What designs have in common if they differ only in their technology."""
        return replace(self, technology=None)

    @property
    def at_best(self) -> "Proposal":
        """The same servers on one sprayed switch. No network that can be bought is better."""
        if self.own:
            return self
        radix = min(max(self.gpus + self.gpus % 2, 4), MAX_RADIX)
        return Proposal("rail-optimized", self.domain, self.gpus, radix, "infiniband")

    @property
    def is_flat(self) -> bool:
        return self.network in FLAT_NETWORKS

    @property
    def has_full_spine(self) -> bool:
        """Whether any GPU can send to any other at its NIC's full rate."""
        return self.network in ("rail-optimized", "fat-tree") and self.oversubscription == 1

    @property
    def design(self) -> Design | None:
        """Its tiers, without the work of cabling them. None if it is no Clos that can be built."""
        if self.own or self.is_flat:
            return self.own.design if self.own else None
        design = Design(
            *(self.network, self.domain, self.gpus, self.radix, self._thinning, self.planes),
            relay=None,
            sharp=False,
            pod=self.pod,
            rails=self.rails,
        )
        try:
            return design if design.clos.tiers else None
        except DoesNotFitError:
            return None

    @property
    def tiers(self) -> float:
        return len(design.clos.tiers) if (design := self.design) else math.inf

    def cluster(self, relay: RelayRule | None = None, queue_pairs: int | None = None) -> Cluster:
        return self._wired(relay).with_technology(self.technology, queue_pairs=queue_pairs)

    def __str__(self) -> str:
        if self.own:
            return self.own.name + (f" ({self.technology})" if self.technology else "")
        facts = [
            format_gigabits(self.domain.nic_bandwidth),
            f"radix {self.radix}",
            f"{self.planes} planes" if self.planes > 1 else None,
            f"{self.rails} rails" if self.rails else None,
            f"pods of {self.pod}" if self.pod else None,
            f"{self.oversubscription:g}:1" if self.oversubscription != 1 else None,
            self.technology,
        ]
        return f"{self.network} {self.domain.name} ({', '.join(filter(None, facts))})"

    @property
    def _thinning(self) -> float | tuple[float, float]:
        return self.oversubscription if self.pod is None else (1, self.oversubscription)

    def _wired(self, relay: RelayRule | None) -> Cluster:
        if own := self.own:
            return replace(own, fabric=replace(own.fabric, chosen_relay=relay)) if relay else own
        options: dict[str, Any] = {"relay": relay, "name": str(self)}
        if not self.is_flat:
            shape = self.radix, self._thinning, self.planes
            options |= {"pod": self.pod, "rails": self.rails}
            return build(self.network, self.domain, self.gpus, *shape, **options)
        if self.network == "zcube":
            flat = zcube(self._side(), domain=self.domain, **options)
        else:
            flat = dragonfly(*self._groups(), domain=self.domain, **options)
        # A switch is bought whole, however few of its ports are used.
        radix = np.full_like(flat.fabric.radix, self.radix)
        return replace(flat, fabric=replace(flat.fabric, radix=radix))

    def _side(self) -> int:
        side = math.isqrt(self.gpus)
        if side * side != self.gpus:
            raise InputError(f"A ZCube has a square count of GPUs, and {self.gpus:,} is none.")
        if 2 * side > self.radix:
            raise InputError(
                f"A ZCube of {self.gpus:,} GPUs needs switches with {2 * side} ports, at half the "
                f"speed of a NIC. These have {self.radix}."
            )
        return side

    def _groups(self) -> tuple[int, int, int]:
        """A balanced dragonfly: a switch's ports go 1:2:1 to GPUs, its group and other groups."""
        per_switch = max(n for n in divisors(self.gpus) if n <= self.radix // 4)
        switches = self.gpus // per_switch
        fitting = (n for n in divisors(switches) if n <= min(2 * per_switch, switches // 2))
        per_group = max(fitting, default=1)
        return switches // per_group, per_group, per_switch
