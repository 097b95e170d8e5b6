"""Failed and slowed parts, and what they leave of a fabric."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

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

PARTS = ("gpus", "nics", "switches", "links", "domains", "rails")


@dataclass(frozen=True)
class Fault:
    """Some parts of one kind keep `speed` of what they had. At 0 they have failed."""

    part: str
    numbers: tuple[int, ...]
    speed: float

    def __str__(self) -> str:
        listed = ", ".join(map(str, self.numbers[:8]))
        more = f" and {len(self.numbers) - 8:,} more" if len(self.numbers) > 8 else ""
        state = f"at {self.speed:.3g} of their speed" if self.speed else "failed"
        return f"{self.part} {listed}{more} {state}"


def failures(fabric: Fabric, parts: Mapping[str, object]) -> list[Fault]:
    numbered = {part: _numbers(fabric, part, given) for part, given in parts.items()}
    return [Fault(part, numbers, 0.0) for part, numbers in numbered.items() if numbers]


def drawn(fabric: Fabric, share: float, seed: int) -> list[Fault]:
    """Failures of a share of each sort of part. Leaves are spared: one can cut off domains."""
    share, seed = finite_number("share", share, most=1), whole_number("seed", seed, least=0)
    if not share:
        return []
    to_a_leaf = (np.minimum(fabric.src, fabric.dst) < fabric.n_gpus) & (fabric.link_tier > 0)
    in_the_network = fabric.is_outside if fabric.is_outside.any() else ~to_a_leaf
    sorts = {
        "nics": np.unique(fabric.gateway) if to_a_leaf.any() else ints([]),
        "links": np.flatnonzero(in_the_network & ~to_a_leaf & (fabric.src < fabric.dst)),
        "switches": np.unique(fabric.switch_of[(fabric.tier > 1) & (fabric.switch_of >= 0)]),
    }
    streams = np.random.default_rng(seed).spawn(len(sorts))
    parts = {
        sort: random.permutation(numbers)[: round(share * len(numbers))]
        for (sort, numbers), random in zip(sorts.items(), streams, strict=True)
    }
    return failures(fabric, parts)


def slowdowns(fabric: Fabric, parts: Mapping[str, object]) -> list[Fault]:
    faults = []
    for part, speeds in parts.items():
        if not isinstance(speeds, Mapping | None):
            raise InputError(
                f"{shown(part, speeds)} gives no speeds. Map each number to the share of its "
                "speed that is left, as in {3: 0.5}."
            )
        by_speed: dict[float, list[object]] = {}
        for which, speed in (speeds or {}).items():
            left = finite_number(f"{part}[{which!r}]", speed, least=1e-9, most=1)
            by_speed.setdefault(left, []).append(which)
        faults += [
            Fault(part, _numbers(fabric, part, given), speed) for speed, given in by_speed.items()
        ]
    return faults


def damaged(fabric: Fabric, faults: list[Fault], recover: bool) -> Fabric:
    bandwidth, gpu_speed = fabric.bandwidth.copy(), fabric.gpu_speed.copy()
    for fault in faults:
        gpus, links = _struck(fabric, fault)
        gpu_speed[gpus] *= fault.speed
        bandwidth[links] *= fault.speed
    if not gpu_speed.any():
        raise InputError(f"With {'; '.join(map(str, faults))}, no GPU is left. Fail fewer parts.")
    return replace(fabric, bandwidth=bandwidth, gpu_speed=gpu_speed, recover=recover)


def shares_left(fabric: Fabric, gpus: Ints) -> tuple[float, float, float]:
    """The least that is left to these GPUs: of one's links inside, of a domain's NICs, and of the
    uplinks of the switches above them."""
    is_used = np.isin(np.arange(fabric.n_nodes), gpus)
    inside = np.flatnonzero(is_used[fabric.src] & (fabric.zone == Zone.INSIDE))
    climbs = (fabric.zone == Zone.NETWORK) & fabric.climbs
    is_used[fabric.gateway[gpus]] = True
    nics, uplinks = np.flatnonzero(climbs & is_used[fabric.src]), 1.0
    # Traffic evens out over a domain's NICs and a tier's switches only if it recovers.
    owner = fabric.domain_of[fabric.src[nics]] if fabric.recover else fabric.src[nics]
    for tier in range(1, fabric.tier.max()):
        is_used[fabric.dst[climbs & is_used[fabric.src] & (fabric.bandwidth > 0)]] = True
        up = np.flatnonzero(climbs & is_used[fabric.src] & (fabric.tier[fabric.src] == tier))
        uplinks = min(uplinks, _least_share(fabric, up, fabric.src[up] * (tier == 1)))
    return (
        _least_share(fabric, inside, fabric.src[inside]),
        _least_share(fabric, nics, owner),
        uplinks,
    )


def _least_share(fabric: Fabric, links: Ints, owner: Ints) -> float:
    """Of the owners of these links. One with nothing left doubles a neighbour's load."""
    left, built = (
        np.bincount(owner, column[links]) for column in (fabric.bandwidth, fabric.nominal)
    )
    shares = left[built > 0] / built[built > 0]
    return float(np.where(shares > 0, shares, 0.5).min(initial=1.0))


def _numbers(fabric: Fabric, part: str, given: object) -> tuple[int, ...]:
    if given is None:
        return ()
    if isinstance(given, Mapping):
        raise InputError(f"{shown(part, given)} is not a list. To give speeds, use degrade.")
    if part == "switches" and is_list(given):
        given = _switch_numbers(fabric, bounded_list(part, given, len(fabric.src)))
    count = {
        "gpus": fabric.n_gpus,
        "nics": fabric.n_gpus,
        "switches": len(fabric.radix),
        "links": len(fabric.src),
        "domains": len(fabric.gpus_by_domain),
        "rails": int(fabric.rails.max()),
    }[part]
    numbers = np.unique(indices(part, given, count))
    if numbers.size and part in ("nics", "rails") and not (fabric.zone == Zone.NETWORK).any():
        raise InputError(f"This cluster is a plain graph, with no {part}. Use links or switches.")
    return tuple(numbers.tolist())


def _switch_numbers(fabric: Fabric, given: list[object]) -> list[object]:
    """Names become numbers, and the rest stays as it is."""
    if given and not len(fabric.radix):
        raise InputError("This cluster has no switches. Use links or gpus.")
    if not any(isinstance(one, str) for one in given):
        return given
    nodes = np.flatnonzero(fabric.switch_of >= 0)
    known = dict(zip(fabric.node_names[nodes], fabric.switch_of[nodes].tolist(), strict=True))
    return [
        known[one if one in known else one_of("switches", one, known)]
        if isinstance(one, str)
        else one
        for one in given
    ]


def _struck(fabric: Fabric, fault: Fault) -> tuple[Ints, Ints]:
    """The GPUs whose compute, and the links whose bandwidth, a fault scales."""
    numbers, none = ints(fault.numbers), ints([])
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
