"""Turns the design of a Clos cluster into nodes and links."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from railsim._base.columns import Ints, floats, ints
from railsim._base.divisors import ceil_div
from railsim._base.errors import InputError
from railsim.fabric.graph import MAX_LINKS, Fabric, Zone, link_kind
from railsim.fabric.topologies.design import Design
from railsim.fabric.topologies.domains import (
    count_domain_links,
    domain_cables,
    domain_link_bandwidth,
    gpu_columns,
    nic_owners,
)
from railsim.hardware.technology import technology_of


def wire(design: Design) -> Fabric:
    """Lists the nodes and links of a design.

    The nodes are in this order: the GPUs, the network's switches from the leaves up, and the
    domains' switches. The links are in this order: the NICs' links, each tier's uplinks from the
    leaves up, the links inside domains, and the extra uplinks of part-filled switches.
    """
    _refuse_too_many_links(design)
    domain = design.domain
    clos = design.clos
    copies = design.copies_per_plane * design.planes
    switches_per_tier = [tier.switches * copies for tier in clos.tiers]
    first_of_tier = design.gpus + np.cumsum([0, *switches_per_tier])
    network = [
        _nic_cables(design, int(first_of_tier[0])),
        *_uplinks(design, first_of_tier, clos.cables),
    ]
    extras = _uplinks(design, first_of_tier, clos.extra_cables)
    cables = [*network, domain_cables(domain, design.gpus, int(first_of_tier[-1])), *extras]
    # The tier at the upper end of each entry of `cables`. It is 0 inside a domain.
    upper_tiers = [*range(1, len(first_of_tier)), 0, *range(2, len(first_of_tier))]
    link_tier = np.repeat(upper_tiers, [2 * len(low) for low, _ in cables])
    low, high = (np.concatenate(ends) for ends in zip(*cables, strict=True))
    inside = link_tier == 0
    levels = range(len(switches_per_tier))
    bandwidth = floats([domain_link_bandwidth(domain), *map(clos.speed, levels)])[link_tier]
    domain_switches = 0 if domain.meshed else design.n_domains
    switch_of = _physical_switches(design, sum(switches_per_tier))
    radix = np.repeat([*map(clos.radix, levels)], switches_per_tier)[: switch_of[-1] + 1]
    return Fabric(
        **gpu_columns(domain, design.gpus, design.rails),
        pxn=np.full(design.gpus, _takes_pxn(design)),
        tier=np.repeat(
            [0, *range(1, len(first_of_tier)), 0],
            [design.gpus, *switches_per_tier, domain_switches],
        ),
        switch_of=np.hstack([np.full(design.gpus, -1), switch_of, np.full(domain_switches, -1)]),
        radix=radix,
        src=np.column_stack([low, high]).ravel(),
        dst=np.column_stack([high, low]).ravel(),
        nominal=bandwidth,
        bandwidth=bandwidth,
        latency=floats(np.where(inside, domain.hb_latency, domain.nic_latency)),
        zone=ints(np.where(inside, Zone.INSIDE, Zone.NETWORK)),
        kind=link_tier,
        kind_names=tuple(link_kind(tier) for tier in range(len(first_of_tier))),
        n_extra_links=sum(2 * len(low) for low, _ in extras),
        chosen_relay=design.relay,
        technology=technology_of(design.technology),
        queue_pairs=design.queue_pairs,
    )


def _takes_pxn(design: Design) -> bool:
    """Whether GPUs relay onto the receiver's rail although a spine joins the rails.

    Only a rail-optimized network has that choice. A rail-only network must always relay, and the
    leaves of a fat tree do not follow rails.
    """
    has_a_relay = design.domain.host_size > 1 or design.relay in ("domain", "job")
    return design.pxn and design.network == "rail-optimized" and has_a_relay


def _nic_cables(design: Design, first_leaf: int) -> tuple[Ints, Ints]:
    """Returns the GPU and the leaf at the ends of each NIC's cables."""
    clos = design.clos
    nics = design.domain.nics
    leaves_per_nic = design.leaves_per_nic
    domain, nic = np.divmod(np.arange(design.n_domains * nics), nics)
    owner = domain * design.domain.size + nic_owners(design.domain)[nic]
    plane, leaf_of_nic = np.divmod(
        np.arange(design.planes * leaves_per_nic)[:, None], leaves_per_nic
    )
    copy = plane * design.copies_per_plane + nic % design.copies_per_plane
    leaf = clos.leaf_of(_endpoints(design, domain, nic)) * leaves_per_nic + leaf_of_nic
    leaf += copy * clos.tiers[0].switches
    return np.tile(owner, len(plane)), first_leaf + leaf.ravel()


def _uplinks(
    design: Design, first_of_tier: Ints, cables_up_from: Callable[[int], tuple[Ints, Ints]]
) -> list[tuple[Ints, Ints]]:
    """For each tier except the top, repeats the given uplinks in every copy of the Clos."""
    copy = np.arange(design.copies_per_plane * design.planes)[:, None]
    cables = []
    for level, (lower, upper) in enumerate(pairwise(design.clos.tiers)):
        low, high = cables_up_from(level)
        low = first_of_tier[level] + copy * lower.switches + low
        high = first_of_tier[level + 1] + copy * upper.switches + high
        cables.append((low.ravel(), high.ravel()))
    return cables


def _endpoints(design: Design, domain: Ints, nic: Ints) -> Ints:
    """Returns each NIC's index among the endpoints of its Clos, which fill the leaves in order."""
    if design.network == "fat-tree":
        return domain * design.domain.nics + nic
    rails = design.n_rails
    per_domain = design.ports_per_domain(0)
    place_on_rail = domain * per_domain + nic // rails
    if design.network == "rail-only":
        return place_on_rail
    # A rail-optimized network is cabled in stripes. A stripe is as many domains as fill one leaf
    # for each rail. The last stripe of a pod may be shorter, and then its rails share leaves.
    # The sizes below all count the NICs of one rail.
    leaf_size = design.clos.leaf_reach
    rail_size = design.n_domains * per_domain
    pod_gpus = design.pods[1] if len(design.pods) > 1 else None
    pod_size = (pod_gpus or design.gpus) // design.domain.size * per_domain
    pod_start = place_on_rail // pod_size * pod_size
    pod_end = np.minimum(pod_start + pod_size, rail_size)
    stripe_start = place_on_rail - (place_on_rail - pod_start) % leaf_size
    stripe_size = np.minimum(leaf_size, pod_end - stripe_start)
    return ints(stripe_start * rails + nic % rails * stripe_size + place_on_rail - stripe_start)


def _physical_switches(design: Design, nodes: int) -> Ints:
    """Returns the physical switch of each switch node. Small rails of a plane share switches."""
    if len(design.clos.tiers) > 1:
        return np.arange(nodes)
    rails_per_switch = design.clos.radix(0) // design.clos.endpoints
    plane, rail = np.divmod(np.arange(nodes), design.copies_per_plane)
    switches_per_plane = ceil_div(design.copies_per_plane, rails_per_switch)
    return ints(plane * switches_per_plane + rail // rails_per_switch)


def _refuse_too_many_links(design: Design) -> None:
    clos = design.clos
    per_clos = clos.endpoints + sum(tier.switches * tier.uplinks for tier in clos.tiers)
    links = 2 * per_clos * design.copies_per_plane * design.planes
    links += count_domain_links(design.domain, design.gpus)
    if links > MAX_LINKS:
        raise InputError(
            f"gpus={design.gpus} with radix={design.radix} and planes={design.planes} needs about "
            f"{links:,} links, and the limit is {MAX_LINKS:,}. Use fewer GPUs or a larger radix."
        )
