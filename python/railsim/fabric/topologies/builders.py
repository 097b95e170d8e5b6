"""The three Clos networks."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from typing import Any, TypeVar

from railsim import hardware
from railsim._base.checks import (
    bounded_list,
    finite_number,
    is_list,
    one_of,
    shown,
    string,
    true_or_false,
    whole_number,
)
from railsim._base.choices import RelayRule, TechnologyName
from railsim._base.divisors import divisors
from railsim._base.errors import InputError
from railsim._base.units import parse_bandwidth
from railsim.fabric.cluster import Cluster
from railsim.fabric.graph import check_relay, tier_name
from railsim.fabric.partition import Partition
from railsim.fabric.topologies.clos import DoesNotFitError
from railsim.fabric.topologies.design import NETWORKS, Design, by_tier
from railsim.fabric.topologies.domains import whole_domains
from railsim.fabric.topologies.link_tables import too_slow
from railsim.fabric.topologies.wiring import wire
from railsim.hardware import Domain
from railsim.hardware.technology import check_queue_pairs, technology_of

T = TypeVar("T")
Counts = int | Sequence[int]
Ratios = float | Sequence[float]
Bandwidths = float | str | Sequence[float | str]

MAX_RADIX = 2**16
MAX_PLANES = 64
_MAX_TIERS = 20
_MAX_SPEEDUP = 512


def rail_only(
    domain: str | Domain,
    *,
    gpus: int,
    radix: Counts = 64,
    oversubscription: Ratios = 1,
    planes: int = 1,
    relay: RelayRule | None = None,
    sharp: bool = False,
    pxn: bool = True,
    name: str | None = None,
    pod: Counts | None = None,
    rails: int | None = None,
    uplink_bandwidth: Bandwidths | None = None,
    leaves_per_nic: int = 1,
    technology: TechnologyName = "infiniband",
    queue_pairs: int | None = None,
) -> Cluster:
    """A Clos for each rail, and nothing between rails.

    A tuple has a figure for each tier, from the leaves up. Only `radix` has one for the top tier.

    Args:
        radix: a switch's ports, at the speed of its fastest link. Slower links share ports.
        oversubscription: what a switch's downlinks carry over what its uplinks do. One figure is
            for the leaves.
        planes: splits each NIC into that many ports, on separate networks.
        relay: who may forward between rails. `"nccl"`, the default, is the software that ships: a
            rank of the sender's host, or else a framework, in a phase of its own. The others cost
            no phase: any GPU of the `"domain"`, as in the Rail-only paper; any of those in the
            same `"job"`; or `"none"`. Unless one is given, `.ideal()` takes the paper's.
        sharp: the network's switches can reduce.
        pxn: where a spine joins the rails, ranks still relay onto the receiver's rail, as NCCL's
            do. It changes only a rail-optimized network, and not an ideal one.
        pod: the GPUs under one set of spines. A tuple starts with those under one set of leaves.
        rails: how many a domain is wired as, if not one a NIC. GPU g is on rail g % rails.
        uplink_bandwidth: of the links between switches, if not that of a NIC's port.
        leaves_per_nic: splits each NIC over that many leaves, under the same spines.
        technology: `"infiniband"` sprays by each switch's queues. `"roce"` hashes, and pauses
            links that are congested. `"ultra_ethernet"` sprays by feedback to the senders.
        queue_pairs: how many flows are hashed between two NICs, on each of their ports. By default
            as many as the software opens: NCCL has 2, and DeepEP 24.
    """
    return build("rail-only", **locals())


def rail_optimized(
    domain: str | Domain,
    *,
    gpus: int,
    radix: Counts = 64,
    oversubscription: Ratios = 1,
    planes: int = 1,
    relay: RelayRule | None = None,
    sharp: bool = False,
    pxn: bool = True,
    name: str | None = None,
    pod: Counts | None = None,
    rails: int | None = None,
    uplink_bandwidth: Bandwidths | None = None,
    leaves_per_nic: int = 1,
    technology: TechnologyName = "infiniband",
    queue_pairs: int | None = None,
) -> Cluster:
    """A leaf for each rail, and one Clos above them all. The options are `rail_only`'s."""
    return build("rail-optimized", **locals())


def fat_tree(
    domain: str | Domain,
    *,
    gpus: int,
    radix: Counts = 64,
    oversubscription: Ratios = 1,
    planes: int = 1,
    relay: RelayRule | None = None,
    sharp: bool = False,
    pxn: bool = True,
    name: str | None = None,
    pod: Counts | None = None,
    rails: int | None = None,
    uplink_bandwidth: Bandwidths | None = None,
    leaves_per_nic: int = 1,
    technology: TechnologyName = "infiniband",
    queue_pairs: int | None = None,
) -> Cluster:
    """One Clos, with a domain's NICs side by side on a leaf. The options are `rail_only`'s."""
    return build("fat-tree", **locals())


def build(
    network: str,
    domain: str | Domain,
    gpus: int,
    radix: Counts = 64,
    oversubscription: Ratios = 1,
    planes: int = 1,
    relay: RelayRule | None = None,
    sharp: bool = False,
    name: str | None = None,
    pxn: bool = True,
    pod: Counts | None = None,
    rails: int | None = None,
    uplink_bandwidth: Bandwidths | None = None,
    leaves_per_nic: int = 1,
    technology: TechnologyName = "infiniband",
    queue_pairs: int | None = None,
) -> Cluster:
    """Any of the three networks, by name."""
    unit, radixes = hardware.domain(domain), per_tier("radix", radix, check_radix)
    ratio = partial(finite_number, least=1, most=max(by_tier(radixes)) - 1)
    design = Design(
        network=one_of("network", network, NETWORKS),
        domain=unit,
        gpus=whole_domains("gpus", gpus, unit),
        radix=radixes,
        oversubscription=per_tier("oversubscription", oversubscription, ratio),
        planes=whole_number("planes", planes, most=MAX_PLANES),
        relay=check_relay(relay),
        sharp=true_or_false("sharp", sharp),
        pxn=true_or_false("pxn", pxn),
        pod=None if pod is None else per_tier("pod", pod, partial(whole_domains, domain=unit)),
        rails=check_rails(rails, unit),
        uplink_bandwidth=None
        if uplink_bandwidth is None
        else per_tier("uplink_bandwidth", uplink_bandwidth, parse_bandwidth),
        leaves_per_nic=whole_number("leaves_per_nic", leaves_per_nic, most=MAX_PLANES),
        technology=technology_of(technology).name,
        queue_pairs=check_queue_pairs(queue_pairs),
    )
    label = design.network if name is None else string("name", name)
    rates = {"nic_bandwidth": unit.nic_bandwidth, "hb_bandwidth": unit.hb_bandwidth}
    notes = _check_tiers(design) + sum((too_slow(*rate) for rate in rates.items()), ())
    partition = Partition(label, unit, design, notes=notes)
    return Cluster(name=label, fabric=wire(design), partitions=(partition,))


def rebuilt(design: Design, **changes: Any) -> Cluster:
    """The cluster of a design, with some of a builder's arguments changed."""
    return build(**{field.name: getattr(design, field.name) for field in fields(design)} | changes)


def per_tier(name: str, given: object, check: Callable[[str, object], T]) -> T | tuple[T, ...]:
    """One figure, or a tuple of them."""
    if not is_list(given):
        return check(name, given)
    if not (figures := bounded_list(name, given, _MAX_TIERS)):
        raise InputError(f"{shown(name, given)} is empty. Give a figure for each tier.")
    return tuple(check(name, figure) for figure in figures)


def check_rails(rails: object, domain: Domain) -> int | None:
    """None stands for a rail a NIC."""
    if rails is None or (count := whole_number("rails", rails, most=domain.nics)) == domain.nics:
        return None
    if domain.nics < domain.size:
        raise InputError(
            f"rails={count} needs a NIC for each GPU, and {domain.name} has {domain.nics} for "
            f"{domain.size}. Leave rails out."
        )
    if domain.size % count:
        fits = ", ".join(map(str, divisors(domain.size)))
        raise InputError(
            f"rails={count} does not divide a domain of {domain.size} GPUs. Use {fits}."
        )
    return count


def check_radix(name: str, radix: object) -> int:
    ports = whole_number(name, radix, least=4, most=MAX_RADIX)
    if ports % 2:
        raise InputError(
            f"radix={ports} is odd, and a switch needs as many ports up as down. "
            f"Use an even one: {ports - 1} or {ports + 1}."
        )
    return ports


def _check_tiers(design: Design) -> tuple[str, ...]:
    """Refuses tiers that cannot be built. Gives a note on any that are not needed."""
    speeds = [design.port_bandwidth, *by_tier(design.uplink_bandwidth or design.port_bandwidth)]
    if max(speeds) > _MAX_SPEEDUP * min(speeds):
        raise InputError(
            f"uplink_bandwidth is over {_MAX_SPEEDUP} times more or less than a NIC's port. "
            "A plain number is bytes a second: write '400Gb/s'."
        )
    described = {
        f"{name}={figures}": len(figures) + (name != "radix")
        for name in ("radix", "oversubscription", "pod", "uplink_bandwidth")
        if isinstance(figures := getattr(design, name), tuple)
    }
    if len(set(described.values())) > 1:
        raise InputError(
            f"{' and '.join(f'{one} describes {n} tiers' for one, n in described.items())}. Give "
            "radix a figure for each tier, and the others one for each tier but the top."
        )
    try:
        tiers = len(design.clos.tiers)
    except DoesNotFitError as error:
        raise _no_switch_holds(design, error) from None
    for given, count in described.items():
        if tiers > count:
            raise InputError(
                f"{given} describes {count} tier{'s' * (count > 1)}, and {design.gpus:,} GPUs need "
                f"{tiers}. Add a figure for each further tier, or use a larger radix."
            )
        if tiers < count:
            return (
                f"{given} describes {count} tiers, and {design.gpus:,} GPUs need only {tiers}.",
            )
    return ()


def _no_switch_holds(design: Design, error: DoesNotFitError) -> InputError:
    level, ports = error.level, design.ports_per_domain(error.level)
    switch = f"a {tier_name(level + 1)} of radix {by_tier(design.radix)[: level + 1][-1]}"
    fits = [
        endpoints // ports * design.domain.size
        for endpoints in range(error.step, error.most + 1, error.step)
        if endpoints % ports == 0
    ]
    pod = design.pods[level] if level < len(design.pods) else None
    if pod is None or not fits:
        return InputError(
            f"At this oversubscription and these speeds, {switch} has too few ports. Use a larger "
            "radix, or less oversubscription."
        )
    nearest = " or ".join(map(str, sorted(sorted(fits, key=lambda fit: abs(fit - pod))[:2])))
    problem = f"is more than {switch} can hold" if pod > fits[-1] else "fills no whole switches"
    return InputError(f"pod={pod} {problem}. Use {nearest}, or another radix.")
