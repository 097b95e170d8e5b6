"""Failed and slowed parts, and their effect on a fabric."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from railsim._base.checks import (
    bounded_list,
    finite_number,
    indices,
    is_list,
    one_of,
    shown,
    whole_number,
)
from railsim._base.columns import Ints, ints
from railsim._base.errors import InputError
from railsim.fabric.graph import Fabric, Zone

FAULT_PARTS = ("gpus", "nics", "switches", "links", "domains", "rails")


@dataclass(frozen=True)
class Fault:
    """Some parts of one kind, such as "nics", whose speed is multiplied by `speed`. 0 is failed."""

    part: str
    numbers: tuple[int, ...]
    speed: float

    def __str__(self) -> str:
        listed = ", ".join(map(str, self.numbers[:8]))
        more = f" and {len(self.numbers) - 8:,} more" if len(self.numbers) > 8 else ""
        state = f"at {self.speed:.3g} of their speed" if self.speed else "failed"
        return f"{self.part} {listed}{more} {state}"


class SharesLeft(NamedTuple):
    """The smallest share of its bandwidth that faults leave at each level of a fabric."""

    inside: float
    """The share for a GPU's links into its domain."""
    nics: float
    """The share for a domain's NICs."""
    uplinks: float
    """The share for the uplinks of the switches."""


def checked_failures(fabric: Fabric, parts: Mapping[str, object]) -> list[Fault]:
    """Checks the arguments of `Cluster.fail`, and returns a fault for each kind of part named."""
    numbered = {part: _checked_numbers(fabric, part, listed) for part, listed in parts.items()}
    return [Fault(part, numbers, 0.0) for part, numbers in numbered.items() if numbers]


def random_failures(fabric: Fabric, share: float, seed: int) -> list[Fault]:
    """Fails a random share of the NICs, the cables between switches and the upper switches.

    Leaves never fail here, because the loss of one leaf can cut off whole domains.
    """
    share = finite_number("share", share, most=1)
    seed = whole_number("seed", seed, least=0)
    if not share:
        return []
    is_nic_link = (np.minimum(fabric.src, fabric.dst) < fabric.n_gpus) & (fabric.link_tier > 0)
    in_the_network = fabric.is_outside if fabric.is_outside.any() else ~is_nic_link
    candidates = {
        "nics": np.unique(fabric.gateway) if is_nic_link.any() else ints([]),
        "links": np.flatnonzero(in_the_network & ~is_nic_link & (fabric.src < fabric.dst)),
        "switches": np.unique(fabric.switch_of[(fabric.tier > 1) & (fabric.switch_of >= 0)]),
    }
    generators = np.random.default_rng(seed).spawn(len(candidates))
    parts = {
        part: random.permutation(numbers)[: round(share * len(numbers))]
        for (part, numbers), random in zip(candidates.items(), generators, strict=True)
    }
    return checked_failures(fabric, parts)


def checked_slowdowns(fabric: Fabric, parts: Mapping[str, object]) -> list[Fault]:
    """Checks the arguments of `Cluster.degrade`. Returns a fault per kind of part and speed."""
    faults = []
    for part, speeds in parts.items():
        if not isinstance(speeds, Mapping | None):
            raise InputError(
                f"{shown(part, speeds)} gives no speeds. Map each number to the share of its "
                "speed that is left, as in {3: 0.5}."
            )
        by_speed: dict[float, list[object]] = {}
        for number, speed in (speeds or {}).items():
            share_left = finite_number(f"{part}[{number!r}]", speed, least=1e-9, most=1)
            by_speed.setdefault(share_left, []).append(number)
        faults += [
            Fault(part, _checked_numbers(fabric, part, numbers), speed)
            for speed, numbers in by_speed.items()
        ]
    return faults


def damaged(fabric: Fabric, faults: list[Fault], recover: bool) -> Fabric:
    """Returns the fabric with these faults applied, on top of any that it has."""
    bandwidth = fabric.bandwidth.copy()
    gpu_speed = fabric.gpu_speed.copy()
    for fault in faults:
        gpus, links = _affected_gpus_and_links(fabric, fault)
        gpu_speed[gpus] *= fault.speed
        bandwidth[links] *= fault.speed
    if not gpu_speed.any():
        raise InputError(f"With {'; '.join(map(str, faults))}, no GPU is left. Fail fewer parts.")
    return replace(fabric, bandwidth=bandwidth, gpu_speed=gpu_speed, recover=recover)


def shares_left(fabric: Fabric, gpus: Ints) -> SharesLeft:
    """Finds how much bandwidth the faults leave to these GPUs and the switches above them."""
    is_used = np.isin(np.arange(fabric.n_nodes), gpus)
    inside = np.flatnonzero(is_used[fabric.src] & (fabric.zone == Zone.INSIDE))
    climbs = (fabric.zone == Zone.NETWORK) & fabric.climbs
    is_used[fabric.gateway[gpus]] = True
    nics = np.flatnonzero(climbs & is_used[fabric.src])
    # Traffic evens out over a domain's NICs only if the software recovers from faults.
    nic_groups = fabric.domain_of[fabric.src[nics]] if fabric.recover else fabric.src[nics]
    uplink_share = 1.0
    for tier in range(1, fabric.tier.max()):
        is_used[fabric.dst[climbs & is_used[fabric.src] & (fabric.bandwidth > 0)]] = True
        uplinks = np.flatnonzero(climbs & is_used[fabric.src] & (fabric.tier[fabric.src] == tier))
        # Each leaf counts separately, but traffic evens out over all switches of a higher tier.
        groups = fabric.src[uplinks] if tier == 1 else np.zeros_like(uplinks)
        uplink_share = min(uplink_share, _least_share(fabric, uplinks, groups))
    return SharesLeft(
        inside=_least_share(fabric, inside, fabric.src[inside]),
        nics=_least_share(fabric, nics, nic_groups),
        uplinks=uplink_share,
    )


def _least_share(fabric: Fabric, links: Ints, group_of_link: Ints) -> float:
    """Returns the smallest share of its bandwidth that any group of these links has left.

    A group with nothing left counts as half, because its traffic doubles the load of a neighbour.
    """
    left, built = (
        np.bincount(group_of_link, column[links]) for column in (fabric.bandwidth, fabric.nominal)
    )
    shares = left[built > 0] / built[built > 0]
    return float(np.where(shares > 0, shares, 0.5).min(initial=1.0))


def _checked_numbers(fabric: Fabric, part: str, listed: object) -> tuple[int, ...]:
    """Checks a user's list of parts of one kind. Returns their numbers, sorted and distinct."""
    if listed is None:
        return ()
    if isinstance(listed, Mapping):
        raise InputError(f"{shown(part, listed)} is not a list. To give speeds, use degrade.")
    if part == "switches" and is_list(listed):
        listed = _switch_numbers(fabric, bounded_list(part, listed, len(fabric.src)))
    count = {
        "gpus": fabric.n_gpus,
        "nics": fabric.n_gpus,
        "switches": len(fabric.radix),
        "links": len(fabric.src),
        "domains": len(fabric.gpus_by_domain),
        "rails": int(fabric.rails.max()),
    }[part]
    numbers = np.unique(indices(part, listed, count))
    if numbers.size and part in ("nics", "rails") and not (fabric.zone == Zone.NETWORK).any():
        raise InputError(f"This cluster is a plain graph, with no {part}. Use links or switches.")
    return tuple(numbers.tolist())


def _switch_numbers(fabric: Fabric, switches: list[object]) -> list[object]:
    """Replaces each switch's name with its number. Other entries are left for the caller."""
    if switches and not len(fabric.radix):
        raise InputError("This cluster has no switches. Use links or gpus.")
    if not any(isinstance(switch, str) for switch in switches):
        return switches
    nodes = np.flatnonzero(fabric.switch_of >= 0)
    by_name = dict(zip(fabric.node_names[nodes], fabric.switch_of[nodes].tolist(), strict=True))

    def number_of(name: str) -> object:
        return by_name[name if name in by_name else one_of("switches", name, by_name)]

    return [number_of(switch) if isinstance(switch, str) else switch for switch in switches]


def _affected_gpus_and_links(fabric: Fabric, fault: Fault) -> tuple[Ints, Ints]:
    """Returns the GPUs whose compute a fault slows, and the links whose bandwidth it lowers."""
    numbers = ints(fault.numbers)
    none = ints([])
    match fault.part:
        case "gpus" | "domains":
            gpus = numbers if fault.part == "gpus" else fabric.gpus_by_domain.take(numbers).values
            return gpus, _links_at(fabric, gpus) if fault.speed == 0 else none
        case "nics" | "rails":
            if fault.part == "rails":
                numbers = np.flatnonzero(np.isin(fabric.wired_rail, numbers))
            links = _links_at(fabric, fabric.gateway[numbers])
            return none, links[fabric.is_outside[links]]
        case "switches":
            return none, _links_at(fabric, np.flatnonzero(np.isin(fabric.switch_of, numbers)))
        case _:
            return none, np.union1d(numbers, fabric.reverse[numbers])


def _links_at(fabric: Fabric, nodes: Ints) -> Ints:
    return np.unique(fabric.links_by_node.take(nodes).values)
