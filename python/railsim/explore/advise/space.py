"""The designs to try: those that the user names, and otherwise what can be bought."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import Any

from railsim import hardware
from railsim._base.checks import bounded_list, finite_number, is_list, one_of, whole_number
from railsim._base.choices import TechnologyName
from railsim._base.errors import InputError
from railsim._base.units import format_gigabits
from railsim.explore.advise.proposals import FLAT_NETWORKS, Proposal, Servers
from railsim.fabric import Cluster
from railsim.fabric.topologies.builders import MAX_PLANES, check_radix
from railsim.fabric.topologies.design import NETWORKS
from railsim.hardware import Domain
from railsim.hardware.technology import technologies, technology_of
from railsim.pricing import Prices, radixes_on_sale

MAX_DESIGNS = 10_000
ALL_NETWORKS = (*NETWORKS, *FLAT_NETWORKS)
DOMAINS = ("dgx-h100", "dgx-b200", "gb200-nvl72", "gb300-nvl72")
_PLANES, _RAILS, _THIN_LEAVES, _THIN_CORES = (1, 2, 3, 4), (4, 8), (1.0, 3.0), (3.0, 7.0)
_GIGABITS_OF_A_PLANE = (200, 400, 800)
_UNSHAPED = {"oversubscriptions": 1, "planes": 1, "pods": None, "rails": None}


@dataclass(frozen=True)
class Space:
    """`advise`'s choices, checked. None leaves a choice to the advisor."""

    own: list[Proposal]
    networks: list[str]
    domains: list[Domain]
    """With each speed of NIC."""
    technologies: list[TechnologyName]
    radixes: list[int] | None
    oversubscriptions: list[float] | None
    planes: list[int] | None
    pods: list[int | None] | None
    rails: list[int | None] | None
    prices: Prices

    @staticmethod
    def checked(choices: Mapping[str, Any], prices: Prices) -> "Space":
        axes = {name: _listed(name, one) for name, one in choices.items() if one is not None}
        if (count := math.prod(map(len, axes.values()))) > MAX_DESIGNS:
            raise InputError(
                f"That is {count:,} designs, and the limit is {MAX_DESIGNS:,}. Try fewer."
            )

        def each(name: str, check: Any) -> Any:
            return [*dict.fromkeys(map(check, axes[name]))] if name in axes else None

        named = each("technology", lambda one: technology_of(one).name)
        # A flat network has none of a Clos's shapes, so naming such a shape leaves it out.
        is_shaped = any(plain not in axes.get(name, [plain]) for name, plain in _UNSHAPED.items())
        networks = axes.get("networks", NETWORKS if is_shaped else ALL_NETWORKS)
        own = [one for one in networks if isinstance(one, Cluster)]
        built = (one for one in networks if not isinstance(one, Cluster))
        servers = product(axes.get("domains", DOMAINS), axes.get("nic_bandwidths", [None]))
        return Space(
            own=[Proposal.of(*pair) for pair in product(own, named or [None])],
            networks=[*dict.fromkeys(one_of("network", one, ALL_NETWORKS) for one in built)],
            domains=[*dict.fromkeys(hardware.domain(one, nic_bandwidth=n) for one, n in servers)],
            technologies=named or [one.name for one in technologies().values()],
            radixes=each("radixes", lambda one: check_radix("radix", one)),
            oversubscriptions=each(
                "oversubscriptions", lambda one: finite_number("oversubscription", one, least=1)
            ),
            planes=each("planes", lambda one: whole_number("planes", one, most=MAX_PLANES)),
            pods=each("pods", lambda one: None if one is None else whole_number("pods", one)),
            rails=each("rails", lambda one: None if one is None else whole_number("rails", one)),
            prices=prices,
        )

    def proposals(self, domain: Domain, gpus: int) -> list[Proposal]:
        found: list[Proposal] = []
        for network, technology in product(self.networks, self.technologies):
            plain = Proposal(network, domain, gpus, 0, technology)
            if plain.is_flat:
                found += self._flat(plain)
                continue
            for rails in self._rails(plain):
                for unthinned in self._with_switches(replace(plain, rails=rails)):
                    found += self._thinned(unthinned)
        if not found:
            raise InputError(
                f"No switch on sale suits the {format_gigabits(domain.nic_bandwidth)} NICs of "
                f"{domain.name} in these designs. Give radixes, or other planes."
            )
        return [*dict.fromkeys(found)]

    def plain(self, servers: Servers) -> Iterator[Proposal]:
        """Each Clos that does not block, on every switch and with any count of planes."""
        networks = [] if servers.own else [one for one in self.networks if one in NETWORKS]
        for network, technology in product(networks, self.technologies):
            plain = Proposal(network, servers.domain, servers.gpus, 0, technology)
            yield from chain.from_iterable(self._by_planes(plain))

    def _radixes(self, plain: Proposal, ports: int) -> list[int]:
        """Of the switches for a NIC that is split into so many ports."""
        if self.radixes:
            return [radix * ports for radix in self.radixes]
        family = technology_of(plain.technology).switches
        on_sale = radixes_on_sale(self.prices, plain.domain.nic_bandwidth / ports, family)
        return [radix - radix % 2 for radix in on_sale]

    def _flat(self, plain: Proposal) -> list[Proposal]:
        """A ZCube on the smallest switch that holds it, or a dragonfly on the largest."""
        is_zcube = plain.network == "zcube"
        radixes = sorted(self._radixes(plain, 2 if is_zcube else 1))
        holding = [radix for radix in radixes if is_zcube and radix >= 2 * math.isqrt(plain.gpus)]
        return [replace(plain, radix=radix) for radix in holding[:1] or radixes[-1:]]

    def _rails(self, plain: Proposal) -> list[int | None]:
        domain = plain.domain
        if self.rails:
            return [None if count == domain.nics else count for count in self.rails]
        is_a_rack = domain.nics == domain.size > max(_RAILS) and plain.network != "fat-tree"
        return [None, *(count for count in _RAILS if is_a_rack and not domain.size % count)]

    def _by_planes(self, plain: Proposal) -> Iterator[list[Proposal]]:
        """For each count of planes, the design on each switch that suits it."""
        for planes in self.planes or _PLANES:
            gigabits = round(plain.domain.nic_bandwidth * 8 / 1e9 / planes, 6)
            if self.planes or planes == 1 or gigabits in _GIGABITS_OF_A_PLANE:
                radixes = (self.planes and self.radixes) or self._radixes(plain, planes)
                yield [replace(plain, planes=planes, radix=radix) for radix in radixes]

    def _with_switches(self, plain: Proposal) -> list[Proposal]:
        """Unless the user names the planes, there are more of them only where that saves a tier."""
        kept: list[Proposal] = []
        for found in self._by_planes(plain):
            kept += [one for one in found if self.planes or all(one.tiers < k.tiers for k in kept)]
        return kept

    def _thinned(self, unthinned: Proposal) -> Iterator[Proposal]:
        """With each oversubscription: above the leaves, or above the pods of a third tier."""
        ratios = self.oversubscriptions or (_THIN_LEAVES if unthinned.tiers > 1 else [1.0])
        for ratio, pod in product(ratios, self.pods or [None]):
            yield replace(unthinned, oversubscription=ratio, pod=pod)
        design = unthinned.design
        if not self.pods and design and len(design.clos.tiers) == 3:
            # A pod holds whole leaves and whole domains.
            leaves, spines, _ = design.clos.tiers
            step = math.lcm(leaves.reach, design.ports_per_domain(1))
            pod = spines.reach // step * step // design.ports_per_domain(1) * unthinned.domain.size
            for ratio in self.oversubscriptions or _THIN_CORES:
                thin = replace(unthinned, oversubscription=ratio, pod=pod)
                if ratio > 1 and pod and thin.tiers == 3:
                    yield thin


def _listed(name: str, given: Any) -> list[Any]:
    if not (values := bounded_list(name, given, MAX_DESIGNS) if is_list(given) else [given]):
        raise InputError(f"{name} is empty. Give at least one.")
    return values
