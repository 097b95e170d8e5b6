"""Describes one design that the advisor may try: its servers, its switches and their cabling."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, get_args

import numpy as np

from railsim._base.choices import FlatNetworkName, NetworkName, RelayRule, TechnologyName
from railsim._base.divisors import divisors, largest_divisor
from railsim._base.errors import InputError
from railsim._base.units import format_gigabits
from railsim.fabric import Cluster
from railsim.fabric.topologies.builders import MAX_RADIX, build_clos
from railsim.fabric.topologies.clos import DoesNotFitError
from railsim.fabric.topologies.design import Design
from railsim.fabric.topologies.flat import dragonfly, zcube
from railsim.hardware import Domain

CLOS_NETWORKS: tuple[NetworkName, ...] = get_args(NetworkName)
FLAT_NETWORKS: tuple[FlatNetworkName, ...] = get_args(FlatNetworkName)


class ServerChoice(NamedTuple):
    """What designs have in common if they differ only in their network."""

    domain: Domain
    gpus: int
    user_cluster: Cluster | None = None
    """A user's cluster may be ideal or damaged, so it has nothing in common with other designs."""


@dataclass(frozen=True)
class CandidateDesign:
    """One design. It holds only the choices, and builds its cluster on request."""

    network: str
    """One of `CLOS_NETWORKS` or `FLAT_NETWORKS`, or else the kind of graph of a user's cluster."""
    domain: Domain
    gpus: int
    radix: int
    """The number of ports of a switch, at the speed of the links that are plugged into it."""
    technology: TechnologyName | None
    """None if a user's cluster keeps its technology."""
    oversubscription: float = 1.0
    """It applies above the pods if the design has pods, and otherwise above the leaves."""
    planes: int = 1
    pod: int | None = None
    rails: int | None = None
    user_cluster: Cluster | None = None
    """A cluster that the user gave, which is tried as it is."""

    @staticmethod
    def from_cluster(cluster: Cluster, technology: TechnologyName | None) -> "CandidateDesign":
        if cluster.border:
            raise InputError(
                f"{cluster.name} mixes several vendors, and advise cannot rank such a cluster. "
                "Use rs.compare."
            )
        radix = int(cluster.fabric.radix.max(initial=0))
        candidate = CandidateDesign(
            "graph", cluster.domain, cluster.n_gpus, radix, technology, user_cluster=cluster
        )
        if clos := cluster.design:
            return replace(
                candidate,
                network=clos.network,
                oversubscription=clos.thinnest_tier.oversubscription,
                planes=clos.planes,
                pod=_pod_under_spines(clos),
                rails=clos.rails,
            )
        graph = cluster.partitions[0].graph
        return replace(candidate, network=graph.network) if graph and graph.network else candidate

    @property
    def servers(self) -> ServerChoice:
        return ServerChoice(self.domain, self.gpus, self.user_cluster)

    @property
    def cabling(self) -> "CandidateDesign":
        """What designs have in common if they differ only in their technology."""
        return replace(self, technology=None)

    @property
    def on_one_switch(self) -> "CandidateDesign":
        """The same servers on a single switch that sprays. No network on sale is better than that.

        A user's cluster stays as it is.
        """
        if self.user_cluster:
            return self
        even_ports = self.gpus + self.gpus % 2
        radix = min(max(even_ports, 4), MAX_RADIX)
        return CandidateDesign("rail-optimized", self.domain, self.gpus, radix, "infiniband")

    @property
    def is_flat(self) -> bool:
        return self.network in FLAT_NETWORKS

    @property
    def has_full_spine(self) -> bool:
        """Whether any GPU can send to any other at its NIC's full rate."""
        return self.network in ("rail-optimized", "fat-tree") and self.oversubscription == 1

    @property
    def clos_design(self) -> Design | None:
        """The sizes of the tiers, found without cabling them. None unless a Clos can be built."""
        if self.user_cluster:
            return self.user_cluster.design
        if not (network := self._clos_network):
            return None
        design = Design(
            network=network,
            domain=self.domain,
            gpus=self.gpus,
            radix=self.radix,
            oversubscription=self._oversubscription_by_tier,
            planes=self.planes,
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
        """The number of tiers of switches. It is infinite where `clos_design` is None."""
        design = self.clos_design
        return len(design.clos.tiers) if design else math.inf

    def cluster(self, relay: RelayRule | None = None, queue_pairs: int | None = None) -> Cluster:
        return self._build(relay).with_technology(self.technology, queue_pairs=queue_pairs)

    def __str__(self) -> str:
        if self.user_cluster:
            return self.user_cluster.name + (f" ({self.technology})" if self.technology else "")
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
    def _clos_network(self) -> NetworkName | None:
        return next((network for network in CLOS_NETWORKS if network == self.network), None)

    @property
    def _oversubscription_by_tier(self) -> float | tuple[float, float]:
        return self.oversubscription if self.pod is None else (1, self.oversubscription)

    def _build(self, relay: RelayRule | None) -> Cluster:
        if cluster := self.user_cluster:
            if relay:
                return replace(cluster, fabric=replace(cluster.fabric, chosen_relay=relay))
            return cluster
        options: dict[str, Any] = {"relay": relay, "name": str(self)}
        if network := self._clos_network:
            return build_clos(
                network,
                self.domain,
                self.gpus,
                radix=self.radix,
                oversubscription=self._oversubscription_by_tier,
                planes=self.planes,
                pod=self.pod,
                rails=self.rails,
                **options,
            )
        if self.network == "zcube":
            flat = zcube(self._zcube_side(), domain=self.domain, **options)
        else:
            flat = dragonfly(*self._dragonfly_shape(), domain=self.domain, **options)
        # A switch is bought whole, however few of its ports are used.
        radix = np.full_like(flat.fabric.radix, self.radix)
        return replace(flat, fabric=replace(flat.fabric, radix=radix))

    def _zcube_side(self) -> int:
        side = math.isqrt(self.gpus)
        if side * side != self.gpus:
            raise InputError(f"A ZCube needs a square number of GPUs, and {self.gpus:,} is not.")
        if 2 * side > self.radix:
            raise InputError(
                f"A ZCube of {self.gpus:,} GPUs needs switches with {2 * side} ports at half the "
                f"speed of a NIC, but these switches have only {self.radix}."
            )
        return side

    def _dragonfly_shape(self) -> tuple[int, int, int]:
        """Returns the groups, the switches in a group and the GPUs on a switch.

        The dragonfly is balanced, so a switch's ports go to GPUs, to its own group and to other
        groups in the ratio 1:2:1.
        """
        gpus_per_switch = largest_divisor(self.gpus, most=self.radix // 4)
        switches = self.gpus // gpus_per_switch
        largest_group = min(2 * gpus_per_switch, switches // 2)
        group_size = max((size for size in divisors(switches) if size <= largest_group), default=1)
        return switches // group_size, group_size, gpus_per_switch


def _pod_under_spines(design: Design) -> int | None:
    """Returns the GPUs of a pod of the second tier, if the design sets that."""
    return design.pods[1] if len(design.pods) > 1 else None
