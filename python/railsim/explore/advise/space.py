"""Lists the designs to try. Where the user leaves a choice open, it ranges over what is on sale."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import Any, TypeVar

from railsim import hardware
from railsim._base.checks import bounded_list, finite_number, is_list, one_of, whole_number
from railsim._base.choices import TechnologyName
from railsim._base.errors import InputError
from railsim._base.units import format_gigabits
from railsim.explore.advise.candidates import (
    CLOS_NETWORKS,
    FLAT_NETWORKS,
    CandidateDesign,
    ServerChoice,
)
from railsim.fabric import Cluster
from railsim.fabric.topologies.builders import MAX_PLANES, check_radix
from railsim.fabric.topologies.design import Design
from railsim.hardware import Domain
from railsim.hardware.technology import technologies, technology_of
from railsim.pricing import Prices, radixes_on_sale

T = TypeVar("T")
MAX_DESIGNS = 10_000
ALL_NETWORKS = (*CLOS_NETWORKS, *FLAT_NETWORKS)
_DEFAULT_DOMAINS = ("dgx-h100", "dgx-b200", "gb200-nvl72", "gb300-nvl72")
_DEFAULT_PLANES = (1, 2, 3, 4)
_DEFAULT_RAILS_IN_A_RACK = (4, 8)
_DEFAULT_LEAF_OVERSUBSCRIPTIONS = (1.0, 3.0)
_DEFAULT_POD_OVERSUBSCRIPTIONS = (3.0, 7.0)
_PLANE_GIGABITS = (200, 400, 800)
# Only a Clos has these choices. A flat network always has the value that is given here.
_FLAT_NETWORK_VALUES = {"oversubscriptions": 1, "planes": 1, "pods": None, "rails": None}


@dataclass(frozen=True)
class DesignSpace:
    """The checked choices of `advise`. None leaves a choice to the advisor."""

    user_designs: list[CandidateDesign]
    """The user's clusters, under each technology that the user names."""
    networks: list[str]
    """The networks that the advisor builds itself."""
    domains: list[Domain]
    """Each kind of server appears once for each speed of NIC."""
    technologies: list[TechnologyName]
    radixes: list[int] | None
    oversubscriptions: list[float] | None
    planes: list[int] | None
    pods: list[int | None] | None
    rails: list[int | None] | None
    prices: Prices

    @staticmethod
    def checked(choices: Mapping[str, Any], prices: Prices) -> "DesignSpace":
        """Checks `advise`'s arguments, by name. Each is None, a single value or a list."""
        axes = {name: _as_axis(name, value) for name, value in choices.items() if value is not None}
        if (count := math.prod(map(len, axes.values()))) > MAX_DESIGNS:
            raise InputError(
                f"The choices make {count:,} designs, and the limit is {MAX_DESIGNS:,}. Give fewer."
            )

        def check_axis(name: str, check: Callable[[Any], T]) -> list[T] | None:
            return list(dict.fromkeys(map(check, axes[name]))) if name in axes else None

        def optional_count(name: str) -> Callable[[Any], int | None]:
            return lambda count: None if count is None else whole_number(name, count)

        named_technologies = check_axis("technology", lambda name: technology_of(name).name)
        needs_a_clos = any(
            name in axes and value not in axes[name] for name, value in _FLAT_NETWORK_VALUES.items()
        )
        networks = axes.get("networks", CLOS_NETWORKS if needs_a_clos else ALL_NETWORKS)
        user_clusters = [network for network in networks if isinstance(network, Cluster)]
        # Unless the user names technologies, each cluster keeps its own, which None stands for.
        user_technologies: Sequence[TechnologyName | None] = named_technologies or (None,)
        user_designs = [
            CandidateDesign.from_cluster(cluster, technology)
            for cluster, technology in product(user_clusters, user_technologies)
        ]
        network_names = [
            one_of("network", network, ALL_NETWORKS)
            for network in networks
            if not isinstance(network, Cluster)
        ]
        domains = [
            hardware.domain(domain, nic_bandwidth=nic_bandwidth)
            for domain in axes.get("domains", _DEFAULT_DOMAINS)
            for nic_bandwidth in axes.get("nic_bandwidths", [None])
        ]
        return DesignSpace(
            user_designs=user_designs,
            networks=list(dict.fromkeys(network_names)),
            domains=list(dict.fromkeys(domains)),
            technologies=named_technologies or [row.name for row in technologies().values()],
            radixes=check_axis("radixes", lambda radix: check_radix("radix", radix)),
            oversubscriptions=check_axis(
                "oversubscriptions", lambda ratio: finite_number("oversubscription", ratio, least=1)
            ),
            planes=check_axis("planes", lambda n: whole_number("planes", n, most=MAX_PLANES)),
            pods=check_axis("pods", optional_count("pods")),
            rails=check_axis("rails", optional_count("rails")),
            prices=prices,
        )

    @property
    def domains_to_build(self) -> list[Domain]:
        """The servers to build networks for. The list is empty if the user gave only clusters."""
        return self.domains if self.networks else []

    def designs_for(self, domain: Domain, gpus: int) -> list[CandidateDesign]:
        """Lists every design for so many GPUs in these servers."""
        designs: list[CandidateDesign] = []
        for network, technology in product(self.networks, self.technologies):
            # The radix is filled in below.
            base = CandidateDesign(network, domain, gpus, radix=0, technology=technology)
            if base.is_flat:
                designs += self._flat_designs(base)
                continue
            for rails in self._rail_counts(base):
                for non_blocking in self._with_planes_and_switches(replace(base, rails=rails)):
                    designs += self._with_oversubscriptions(non_blocking)
        if not designs:
            raise InputError(
                f"No switch on sale suits the {format_gigabits(domain.nic_bandwidth)} NICs of "
                f"{domain.name} in these designs. Give radixes, or other planes."
            )
        return list(dict.fromkeys(designs))

    def non_blocking_designs(self, servers: ServerChoice) -> Iterator[CandidateDesign]:
        """Yields each Clos without oversubscription, on every switch and every number of planes."""
        if servers.user_cluster:
            return
        clos_networks = [network for network in self.networks if network in CLOS_NETWORKS]
        for network, technology in product(clos_networks, self.technologies):
            base = CandidateDesign(network, servers.domain, servers.gpus, 0, technology)
            yield from chain.from_iterable(self._designs_by_planes(base))

    def _radixes(self, base: CandidateDesign, ports_per_nic: int) -> list[int]:
        """Lists the radixes of the switches, if each NIC is split into so many slower ports."""
        if self.radixes:
            return [radix * ports_per_nic for radix in self.radixes]
        family = technology_of(base.technology).switches
        on_sale = radixes_on_sale(self.prices, base.domain.nic_bandwidth / ports_per_nic, family)
        return [radix - radix % 2 for radix in on_sale]

    def _flat_designs(self, base: CandidateDesign) -> list[CandidateDesign]:
        """Puts a ZCube on the smallest switch that holds it, and a dragonfly on the largest switch.

        A ZCube that no switch holds also gets the largest, and is later refused with the reason.
        """
        is_zcube = base.network == "zcube"
        radixes = sorted(self._radixes(base, ports_per_nic=2 if is_zcube else 1))
        if not radixes:
            return []
        if is_zcube:
            large_enough = (radix for radix in radixes if radix >= 2 * math.isqrt(base.gpus))
            return [replace(base, radix=next(large_enough, radixes[-1]))]
        return [replace(base, radix=radixes[-1])]

    def _rail_counts(self, base: CandidateDesign) -> list[int | None]:
        """Lists the numbers of rails to try. None stands for one rail for each NIC of a domain."""
        domain = base.domain
        if self.rails:
            return [None if count == domain.nics else count for count in self.rails]
        is_a_rack = domain.nics == domain.size and domain.size > max(_DEFAULT_RAILS_IN_A_RACK)
        if not is_a_rack or base.network == "fat-tree":
            return [None]
        return [None, *(count for count in _DEFAULT_RAILS_IN_A_RACK if domain.size % count == 0)]

    def _designs_by_planes(self, base: CandidateDesign) -> Iterator[list[CandidateDesign]]:
        """For each number of planes, yields a list with the design on each suitable switch."""
        for planes in self.planes or _DEFAULT_PLANES:
            gigabits = round(base.domain.nic_bandwidth * 8 / 1e9 / planes, 6)
            if not (self.planes or planes == 1 or gigabits in _PLANE_GIGABITS):
                continue
            if self.planes and self.radixes:
                # A user who gives both counts the ports at the speed of a plane.
                radixes = self.radixes
            else:
                radixes = self._radixes(base, ports_per_nic=planes)
            yield [replace(base, planes=planes, radix=radix) for radix in radixes]

    def _with_planes_and_switches(self, base: CandidateDesign) -> list[CandidateDesign]:
        """Keeps a design with more planes only if it saves a tier, or the user named its planes."""
        kept: list[CandidateDesign] = []
        for designs in self._designs_by_planes(base):
            kept += [
                design
                for design in designs
                if self.planes or all(design.tiers < earlier.tiers for earlier in kept)
            ]
        return kept

    def _with_oversubscriptions(self, non_blocking: CandidateDesign) -> Iterator[CandidateDesign]:
        """Yields the design with each oversubscription, above the leaves or above the pods."""
        default_ratios = _DEFAULT_LEAF_OVERSUBSCRIPTIONS if non_blocking.tiers > 1 else (1.0,)
        for ratio, pod in product(self.oversubscriptions or default_ratios, self.pods or [None]):
            yield replace(non_blocking, oversubscription=ratio, pod=pod)
        clos = non_blocking.clos_design
        if not self.pods and clos and len(clos.clos.tiers) == 3:
            pod = _largest_pod(clos)
            for ratio in self.oversubscriptions or _DEFAULT_POD_OVERSUBSCRIPTIONS:
                with_pods = replace(non_blocking, oversubscription=ratio, pod=pod)
                if ratio > 1 and pod and with_pods.tiers == 3:
                    yield with_pods


def _largest_pod(design: Design) -> int:
    """Returns the most GPUs under one group of spines, in whole leaves and whole domains."""
    leaves, spines, _cores = design.clos.tiers
    ports_per_domain = design.ports_per_domain(1)
    port_multiple = math.lcm(leaves.reach, ports_per_domain)
    ports = spines.reach // port_multiple * port_multiple
    return ports // ports_per_domain * design.domain.size


def _as_axis(name: str, choice: Any) -> list[Any]:
    """Turns a single value or a list of values into a list that is not empty."""
    values = bounded_list(name, choice, MAX_DESIGNS) if is_list(choice) else [choice]
    if not values:
        raise InputError(f"{name} is empty. Give at least one value.")
    return values
