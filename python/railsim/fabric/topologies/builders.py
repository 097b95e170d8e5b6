"""The builders of the three Clos networks, and the checks on their arguments."""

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
from railsim._base.choices import NetworkName, RelayRule, TechnologyName
from railsim._base.divisors import divisors
from railsim._base.errors import InputError
from railsim._base.units import parse_bandwidth
from railsim.fabric.cluster import Cluster
from railsim.fabric.graph import check_relay, tier_name
from railsim.fabric.partition import Partition
from railsim.fabric.topologies.clos import DoesNotFitError
from railsim.fabric.topologies.design import NETWORKS, Design, as_tuple
from railsim.fabric.topologies.domains import whole_domains
from railsim.fabric.topologies.link_tables import missing_unit_notes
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
    """Builds a cluster with a separate Clos network for each rail, and no spine between rails.

    A rail is GPU i of every domain. Traffic changes rails only inside a domain, over NVLink or its
    equivalent. This is the design of the Rail-only paper (arXiv 2307.12169).

    `radix`, `oversubscription`, `pod` and `uplink_bandwidth` also take a tuple with a value for
    each tier of switches, from the leaves up. Only `radix` has a value for the top tier.

    Args:
        domain: The server or rack. It is a catalogue name such as "dgx-h100", or a `Domain` from
            `rs.domain`, whose help lists the catalogue.
        gpus: The number of GPUs, which must fill whole domains.
        radix: The number of ports on a switch, at the speed of its fastest link. Slower links share
            ports. It must be even.
        oversubscription: The bandwidth of a switch's downlinks divided by that of its uplinks. The
            default of 1 never blocks. A single value applies only to the leaves.
        planes: Splits each NIC into this many ports, each on a separate copy of the network.
        relay: Which GPUs may forward traffic onto another rail, or around a dead link of a mesh.
            None means "nccl", except that `.ideal()` then uses "domain".

            - "nccl": a rank on the sender's host, as under NCCL's PXN. Where that gives no route, a
              framework forwards the data in a separate phase.
            - "domain": any GPU of the domain, with no separate phase, as in the Rail-only paper.
            - "job": like "domain", but only GPUs of the same job.
            - "none": no GPU forwards.

        sharp: Whether the network's switches can sum data, as with NVIDIA's SHARP.
        pxn: Whether NCCL's PXN is on where a spine joins the rails. Ranks then merge their host's
            messages to each receiver, and on a rail-optimized network they also relay onto the
            receiver's rail. It has no effect on an ideal cluster.
        name: The name that results show. The default is "rail-only".
        pod: The number of GPUs under one set of spines. A tuple starts with the GPUs under one set
            of leaves. By default a pod is as large as the switches' ports allow.
        rails: The number of rails that a domain is wired as, with GPU g on rail `g % rails`. By
            default each NIC of a domain has its own rail.
        uplink_bandwidth: The bandwidth of a link between switches, in bytes per second or as text
            such as "800Gb/s". By default it is the bandwidth of a NIC's port.
        leaves_per_nic: Splits each NIC over this many leaves, under the same spines.
        technology: "infiniband" sprays packets by each switch's queues. "roce" hashes each queue
            pair onto one path, and pauses congested links. "ultra_ethernet" sprays by feedback to
            the senders.
        queue_pairs: The number of queue pairs between two NIC ports, up to 256. By default it is as
            many as the software opens, which is 2 for NCCL and 24 for DeepEP.

    Returns:
        The cluster.

    Raises:
        InputError: If the GPUs do not fill whole domains, or if the switches cannot make the tiers
            that were asked for.

    Example:
        >>> cluster = rs.rail_only("dgx-h100", gpus=512)
        >>> cluster.switches["name"].to_list()
        ['leaf0', 'leaf1', 'leaf2', 'leaf3', 'leaf4', 'leaf5', 'leaf6', 'leaf7']
    """
    return build_clos("rail-only", **locals())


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
    """Builds a cluster in which each leaf serves one rail, and spines join all the leaves.

    A rail is GPU i of every domain, so a domain's NICs go to different leaves. Only the last few
    domains of a pod, if they are too few to fill a leaf for each rail, share leaves between rails.

    `radix`, `oversubscription`, `pod` and `uplink_bandwidth` also take a tuple with a value for
    each tier of switches, from the leaves up. Only `radix` has a value for the top tier.

    Args:
        domain: The server or rack. It is a catalogue name such as "dgx-h100", or a `Domain` from
            `rs.domain`, whose help lists the catalogue.
        gpus: The number of GPUs, which must fill whole domains.
        radix: The number of ports on a switch, at the speed of its fastest link. Slower links share
            ports. It must be even.
        oversubscription: The bandwidth of a switch's downlinks divided by that of its uplinks. The
            default of 1 never blocks. A single value applies only to the leaves.
        planes: Splits each NIC into this many ports, each on a separate copy of the network.
        relay: Which GPUs may forward traffic onto another rail, or around a dead link of a mesh.
            None means "nccl", except that `.ideal()` then uses "domain".

            - "nccl": a rank on the sender's host, as under NCCL's PXN. Where that gives no route, a
              framework forwards the data in a separate phase.
            - "domain": any GPU of the domain, with no separate phase, as in the Rail-only paper.
            - "job": like "domain", but only GPUs of the same job.
            - "none": no GPU forwards.

        sharp: Whether the network's switches can sum data, as with NVIDIA's SHARP.
        pxn: Whether NCCL's PXN is on where a spine joins the rails. Ranks then merge their host's
            messages to each receiver, and on a rail-optimized network they also relay onto the
            receiver's rail. It has no effect on an ideal cluster.
        name: The name that results show. The default is "rail-optimized".
        pod: The number of GPUs under one set of spines. A tuple starts with the GPUs under one set
            of leaves. By default a pod is as large as the switches' ports allow.
        rails: The number of rails that a domain is wired as, with GPU g on rail `g % rails`. By
            default each NIC of a domain has its own rail.
        uplink_bandwidth: The bandwidth of a link between switches, in bytes per second or as text
            such as "800Gb/s". By default it is the bandwidth of a NIC's port.
        leaves_per_nic: Splits each NIC over this many leaves, under the same spines.
        technology: "infiniband" sprays packets by each switch's queues. "roce" hashes each queue
            pair onto one path, and pauses congested links. "ultra_ethernet" sprays by feedback to
            the senders.
        queue_pairs: The number of queue pairs between two NIC ports, up to 256. By default it is as
            many as the software opens, which is 2 for NCCL and 24 for DeepEP.

    Returns:
        The cluster.

    Raises:
        InputError: If the GPUs do not fill whole domains, or if the switches cannot make the tiers
            that were asked for.

    Example:
        >>> cluster = rs.rail_optimized("dgx-h100", gpus=512)
        >>> cluster.links.filter(kind="nic", src="gpu1")["dst"].item()
        'leaf1'
        >>> [len(cluster.switches.filter(tier=tier)) for tier in (1, 2)]
        [16, 8]
    """
    return build_clos("rail-optimized", **locals())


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
    """Builds a cluster with one Clos network, in which a domain's NICs share a leaf.

    The NICs fill the leaves in the order of their GPUs, without regard to rails.

    `radix`, `oversubscription`, `pod` and `uplink_bandwidth` also take a tuple with a value for
    each tier of switches, from the leaves up. Only `radix` has a value for the top tier.

    Args:
        domain: The server or rack. It is a catalogue name such as "dgx-h100", or a `Domain` from
            `rs.domain`, whose help lists the catalogue.
        gpus: The number of GPUs, which must fill whole domains.
        radix: The number of ports on a switch, at the speed of its fastest link. Slower links share
            ports. It must be even.
        oversubscription: The bandwidth of a switch's downlinks divided by that of its uplinks. The
            default of 1 never blocks. A single value applies only to the leaves.
        planes: Splits each NIC into this many ports, each on a separate copy of the network.
        relay: Which GPUs may forward traffic onto another rail, or around a dead link of a mesh.
            None means "nccl", except that `.ideal()` then uses "domain".

            - "nccl": a rank on the sender's host, as under NCCL's PXN. Where that gives no route, a
              framework forwards the data in a separate phase.
            - "domain": any GPU of the domain, with no separate phase, as in the Rail-only paper.
            - "job": like "domain", but only GPUs of the same job.
            - "none": no GPU forwards.

        sharp: Whether the network's switches can sum data, as with NVIDIA's SHARP.
        pxn: Whether NCCL's PXN is on where a spine joins the rails. Ranks then merge their host's
            messages to each receiver, and on a rail-optimized network they also relay onto the
            receiver's rail. It has no effect on an ideal cluster.
        name: The name that results show. The default is "fat-tree".
        pod: The number of GPUs under one set of spines. A tuple starts with the GPUs under one set
            of leaves. By default a pod is as large as the switches' ports allow.
        rails: The number of rails that a domain is wired as, with GPU g on rail `g % rails`. By
            default each NIC of a domain has its own rail.
        uplink_bandwidth: The bandwidth of a link between switches, in bytes per second or as text
            such as "800Gb/s". By default it is the bandwidth of a NIC's port.
        leaves_per_nic: Splits each NIC over this many leaves, under the same spines.
        technology: "infiniband" sprays packets by each switch's queues. "roce" hashes each queue
            pair onto one path, and pauses congested links. "ultra_ethernet" sprays by feedback to
            the senders.
        queue_pairs: The number of queue pairs between two NIC ports, up to 256. By default it is as
            many as the software opens, which is 2 for NCCL and 24 for DeepEP.

    Returns:
        The cluster.

    Raises:
        InputError: If the GPUs do not fill whole domains, or if the switches cannot make the tiers
            that were asked for.

    Example:
        >>> cluster = rs.fat_tree("dgx-h100", gpus=384, oversubscription=3)
        >>> [len(cluster.switches.filter(tier=tier)) for tier in (1, 2)]
        [8, 2]
    """
    return build_clos("fat-tree", **locals())


def build_clos(
    network: NetworkName,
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
    """Builds the Clos network that `network` names. `rail_only` describes the other arguments."""
    domain = hardware.domain(domain)
    radixes = per_tier("radix", radix, check_radix)
    check_ratio = partial(finite_number, least=1, most=max(as_tuple(radixes)) - 1)
    design = Design(
        network=one_of("network", network, NETWORKS),
        domain=domain,
        gpus=whole_domains("gpus", gpus, domain),
        radix=radixes,
        oversubscription=per_tier("oversubscription", oversubscription, check_ratio),
        planes=whole_number("planes", planes, most=MAX_PLANES),
        relay=check_relay(relay),
        sharp=true_or_false("sharp", sharp),
        pxn=true_or_false("pxn", pxn),
        pod=None if pod is None else per_tier("pod", pod, partial(whole_domains, domain=domain)),
        rails=check_rails(rails, domain),
        uplink_bandwidth=None
        if uplink_bandwidth is None
        else per_tier("uplink_bandwidth", uplink_bandwidth, parse_bandwidth),
        leaves_per_nic=whole_number("leaves_per_nic", leaves_per_nic, most=MAX_PLANES),
        technology=technology_of(technology).name,
        queue_pairs=check_queue_pairs(queue_pairs),
    )
    label = design.network if name is None else string("name", name)
    notes = (
        *_check_tiers(design),
        *missing_unit_notes("nic_bandwidth", domain.nic_bandwidth),
        *missing_unit_notes("hb_bandwidth", domain.hb_bandwidth),
    )
    partition = Partition(label, domain, design, notes=notes)
    return Cluster(name=label, fabric=wire(design), partitions=(partition,))


def rebuilt(design: Design, **changes: Any) -> Cluster:
    """Builds a design's cluster again, with some of the builder's arguments changed."""
    return build_clos(
        **{field.name: getattr(design, field.name) for field in fields(design)} | changes
    )


def per_tier(name: str, value: object, check: Callable[[str, object], T]) -> T | tuple[T, ...]:
    """Checks an argument that is either a single value or a list with a value for each tier."""
    if not is_list(value):
        return check(name, value)
    if not (values := bounded_list(name, value, _MAX_TIERS)):
        raise InputError(f"{shown(name, value)} is empty. Give a figure for each tier.")
    return tuple(check(name, entry) for entry in values)


def check_rails(rails: object, domain: Domain) -> int | None:
    """Checks a user's `rails`. Returns None if each NIC of a domain has its own rail."""
    if rails is None or (count := whole_number("rails", rails, most=domain.nics)) == domain.nics:
        return None
    if domain.nics < domain.size:
        raise InputError(
            f"rails={count} needs a NIC for each GPU, but {domain.name} has {domain.nics} NICs for "
            f"{domain.size} GPUs. Leave rails out."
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
    """Refuses tiers that cannot be built. Returns a note if fewer are needed than described."""
    speeds = [design.port_bandwidth, *as_tuple(design.uplink_bandwidth or design.port_bandwidth)]
    if max(speeds) > _MAX_SPEEDUP * min(speeds):
        raise InputError(
            f"uplink_bandwidth differs from the speed of a NIC's port by a factor of over "
            f"{_MAX_SPEEDUP}. A plain number is in bytes a second. For gigabits, write '400Gb/s'."
        )
    # The number of tiers that each tuple implies. Only the radix has a value for the top tier.
    described = {
        f"{name}={values}": len(values) if name == "radix" else len(values) + 1
        for name in ("radix", "oversubscription", "pod", "uplink_bandwidth")
        if isinstance(values := getattr(design, name), tuple)
    }
    if len(set(described.values())) > 1:
        claims = (f"{argument} describes {count} tiers" for argument, count in described.items())
        raise InputError(
            f"{' and '.join(claims)}. Give radix a figure for each tier, and give the other "
            "options a figure for each tier except the top."
        )
    try:
        tiers = len(design.clos.tiers)
    except DoesNotFitError as error:
        raise _error_for_tier(design, error) from None
    for argument, count in described.items():
        if tiers > count:
            noun = "tier" if count == 1 else "tiers"
            raise InputError(
                f"{argument} describes {count} {noun}, but {design.gpus:,} GPUs need "
                f"{tiers}. Add a figure for each further tier, or use a larger radix."
            )
        if tiers < count:
            return (
                f"{argument} describes {count} tiers, but {design.gpus:,} GPUs need only {tiers}.",
            )
    return ()


def _error_for_tier(design: Design, error: DoesNotFitError) -> InputError:
    """Explains, in terms of the user's arguments, why a tier's switches have too few ports."""
    level = error.level
    ports = design.ports_per_domain(level)
    # The last radix that was given also applies to the tiers above it.
    radix = as_tuple(design.radix)[: level + 1][-1]
    switch = f"a {tier_name(level + 1)} of radix {radix}"
    valid_pods = [
        endpoints // ports * design.domain.size
        for endpoints in range(error.step, error.most + 1, error.step)
        if endpoints % ports == 0
    ]
    pod = design.pods[level] if level < len(design.pods) else None
    if pod is None or not valid_pods:
        return InputError(
            f"At this oversubscription and these speeds, {switch} has too few ports. Use a larger "
            "radix, or less oversubscription."
        )
    two_nearest = sorted(valid_pods, key=lambda fit: abs(fit - pod))[:2]
    nearest = " or ".join(map(str, sorted(two_nearest)))
    problem = (
        f"is more than {switch} can hold" if pod > valid_pods[-1] else "fills no whole switches"
    )
    return InputError(f"pod={pod} {problem}. Use {nearest}, or another radix.")
