"""Builds a cluster from a table of the links between its domains."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from railsim import hardware
from railsim._base.checks import (
    string,
    table_with_columns,
    true_or_false,
    whole_number,
)
from railsim._base.choices import RelayRule, TechnologyName
from railsim._base.columns import Ints, ints, sum_by_bin
from railsim._base.errors import InputError
from railsim.fabric.cluster import Cluster
from railsim.fabric.graph import MAX_LINKS, Fabric, Zone, check_relay
from railsim.fabric.partition import GraphDescription, Partition
from railsim.fabric.topologies.builders import MAX_RADIX, Counts, check_rails, per_tier
from railsim.fabric.topologies.design import as_tuple
from railsim.fabric.topologies.domains import (
    count_domain_links,
    domain_cables,
    domain_link_bandwidth,
    gpu_columns,
    nearest_nics,
)
from railsim.fabric.topologies.link_tables import NumberedNodes, clean_links
from railsim.fabric.topologies.tiers import components_by_rail, with_tiers
from railsim.hardware import Domain
from railsim.hardware.technology import check_queue_pairs, technology_of


def from_links(
    table: pl.DataFrame,
    *,
    domain: str | Domain = "dgx-h100",
    both_ways: bool = False,
    radix: Counts | None = None,
    relay: RelayRule | None = None,
    sharp: bool = False,
    pxn: bool = True,
    rails: int | None = None,
    name: str | None = None,
    technology: TechnologyName = "infiniband",
    queue_pairs: int | None = None,
) -> Cluster:
    """Builds a cluster of domains, joined by the links in a table.

    The table lists only the network between the domains. railsim adds the links inside the domains,
    and finds the network's tiers. Every domain must link the same GPUs, every cable must go both
    ways, and each rail must reach all domains. For a graph that breaks these rules, use
    `rs.read_cluster` on an edge list.

    Args:
        table: A Polars table with a row for each direction of each cable. `src` and `dst` are GPUs,
            as numbers or as "gpu0" and so on, and any other name is a switch. `bandwidth` is in
            bytes per second, or text such as "400Gb/s". The optional `latency` is in seconds, and
            defaults to the domain's `nic_latency`. The optional `copper` marks cables that need no
            transceivers.
        domain: The server or rack, as a catalogue name or a `Domain`.
        both_ways: Whether each row stands for both directions of a cable.
        radix: The number of ports on a switch, or a tuple with one for each tier from the leaves
            up. By default it is the most ports that any switch of the same tier or below uses.
        relay: Which GPUs of a domain may forward traffic onto another rail. "nccl" allows a rank on
            the sender's host, or else a framework in a separate phase. "domain" allows any GPU of
            the domain, "job" any GPU of the same job, and "none" no GPU. None means "nccl", except
            that `.ideal()` then uses "domain".
        sharp: Whether the network's switches can sum data, as with NVIDIA's SHARP.
        pxn: Whether ranks relay onto the receiver's rail, as under NCCL's PXN, where the leaves
            follow rails and a spine joins them.
        rails: The number of rails that a domain is wired as, with GPU g on rail `g % rails`. By
            default each NIC of a domain has its own rail.
        name: The name that results show. The default is "graph".
        technology: "infiniband" sprays packets by each switch's queues. "roce" hashes each queue
            pair onto one path, and pauses congested links. "ultra_ethernet" sprays by feedback to
            the senders.
        queue_pairs: The number of queue pairs between two NIC ports, up to 256. By default it is as
            many as the software opens, which is 2 for NCCL and 24 for DeepEP.

    Returns:
        The cluster.

    Raises:
        InputError: If a cell cannot be read, or if the links break one of the rules above.

    Example:
        >>> import polars as pl
        >>> cables = pl.DataFrame({"src": range(16), "dst": "leaf", "bandwidth": "400Gb/s"})
        >>> cluster = rs.from_links(cables, domain="dgx-h100", both_ways=True)
        >>> cluster.n_gpus, cluster.switches.select("name", "ports_used").rows()
        (16, [('leaf', 16)])
    """
    domain = hardware.domain(domain)
    table = table_with_columns("table", table)
    links_per_row = 2 if true_or_false("both_ways", both_ways) else 1
    refuse_too_many_links(len(table) * links_per_row)
    links, notes = clean_links(table, domain.nic_latency)
    if both_ways:
        back = links.with_columns(src="dst", dst="src")
        numbered = pl.concat([links.with_row_index(), back.with_row_index()])
        links = numbered.sort("index", maintain_order=True)
    nodes = NumberedNodes.of(links, domain.size)
    refuse_too_many_links(len(links) + count_domain_links(domain, nodes.n_gpus))
    owners = _nic_owners(nodes, domain)
    if len(owners) != domain.nics:
        notes += (
            f"The table links {len(owners)} GPUs of each domain. Any other GPUs of the domain "
            "share those GPUs' NICs.",
        )
    outward = sum_by_bin(nodes.src, links["bandwidth"].to_numpy(), nodes.n_nodes)[: nodes.n_gpus]
    domain = hardware.domain(domain, nics=len(owners), nic_bandwidth=outward[outward > 0].min())
    if radix is not None:
        radix = per_tier("radix", radix, partial(whole_number, most=MAX_RADIX))
    options: dict[str, Any] = {
        "radix": radix,
        "relay": check_relay(relay),
        "sharp": true_or_false("sharp", sharp),
        "pxn": true_or_false("pxn", pxn),
        "rails": check_rails(rails, domain),
    }
    chosen_technology = technology_of(technology)
    queue_pairs = check_queue_pairs(queue_pairs)
    fabric = with_domains(
        links, nodes, domain, owners, rails=options["rails"], relay=options["relay"]
    )
    _refuse_one_way_links(fabric)
    fabric = with_tiers(fabric, fabric.is_outside)
    rails_meet = not np.ptp(_check_rails_are_joined(fabric, domain.size))
    fabric = replace(
        fabric,
        technology=chosen_technology,
        queue_pairs=queue_pairs,
        radix=_radixes(fabric, options["radix"]),
        pxn=np.full(fabric.n_gpus, pxn and rails_meet and _leaves_are_rails(fabric, domain)),
    )
    label = "graph" if name is None else string("name", name)
    graph = GraphDescription(rails_meet, sharp=options["sharp"], network="links", options=options)
    return Cluster(label, fabric, (Partition(label, domain, graph=graph, notes=notes),))


def refuse_too_many_links(count: int) -> None:
    if count > MAX_LINKS:
        raise InputError(
            f"The network would have {count:,} links, and the limit is {MAX_LINKS:,}. "
            "Use a smaller network."
        )


def _nic_owners(nodes: NumberedNodes, domain: Domain) -> Ints:
    """Returns the places in a domain whose GPUs have links. They must match in every domain."""
    ends = np.append(nodes.src, nodes.dst)
    is_linked = (
        np.bincount(ends, minlength=nodes.n_nodes)[: nodes.n_gpus].reshape(-1, domain.size) > 0
    )
    if (stranded := np.flatnonzero(is_linked.any(axis=0) & ~is_linked)).size:
        gpu = stranded[0]
        raise InputError(
            f"gpu{gpu} has no link, but the GPU at the same place in another {domain.name} "
            f"domain of {domain.size} GPUs has one. "
            f"Link it, and use .fail(nics=[{gpu}]) if its NIC is dead."
        )
    return np.flatnonzero(is_linked[0])


def with_domains(
    links: pl.DataFrame,
    nodes: NumberedNodes,
    domain: Domain,
    owners: Ints,
    *,
    rails: int | None = None,
    relay: RelayRule | None = None,
) -> Fabric:
    """Makes a fabric of the table's links, in their order, and then the links inside domains.

    `owners` lists the places in a domain that have a NIC. The fabric has no tiers until
    `with_tiers` finds them.
    """
    gpus = nodes.n_gpus
    # A domain of one GPU has no switch and no links inside.
    low, high = domain_cables(domain, gpus if domain.size > 1 else 0, nodes.n_nodes)
    names = nodes.names
    if domain.size > 1 and not domain.meshed:
        names += tuple(f"domain{number}" for number in range(gpus // domain.size))

    def then_inside(column: Any, value: object) -> Any:
        """Extends a column of the table with one value for every link inside a domain."""
        return np.append(column, np.full(2 * len(low), value))

    bandwidth = then_inside(links["bandwidth"], domain_link_bandwidth(domain))
    columns = gpu_columns(domain, gpus, rails)
    columns["gateway"] = nearest_nics(owners, domain.size, gpus)
    zone = then_inside(np.full(len(links), Zone.NETWORK), Zone.INSIDE)
    return Fabric(
        **columns,
        pxn=np.zeros(gpus, np.bool_),
        tier=np.zeros(len(names), np.int64),
        switch_of=np.full(len(names), -1),
        radix=ints([]),
        src=np.append(nodes.src, np.column_stack([low, high])),
        dst=np.append(nodes.dst, np.column_stack([high, low])),
        nominal=bandwidth,
        bandwidth=bandwidth,
        latency=then_inside(links["latency"], domain.hb_latency),
        zone=zone,
        kind=zone,
        kind_names=(),
        given_names=names,
        chosen_relay=relay,
        copper=then_inside(links["copper"], False) if links["copper"].any() else None,
    )


def _refuse_one_way_links(fabric: Fabric) -> None:
    if (one_way := np.flatnonzero(fabric.reverse == np.arange(len(fabric.src)))).size:
        src, dst = (fabric.node_names[int(ends[one_way[0]])] for ends in (fabric.src, fabric.dst))
        raise InputError(
            f"Row {one_way[0]}: the link from {src} to {dst} has none back. Add one, or use "
            "both_ways=True if each row is a cable. rs.read_cluster takes graphs of one-way links."
        )


def _check_rails_are_joined(fabric: Fabric, size: int) -> Ints:
    """Refuses a rail that misses a domain, and returns each NIC's connected component.

    A route can change rails only in the sender's domain or the receiver's.
    """
    components = components_by_rail(fabric, size)
    if (cut_off := np.flatnonzero(components != components[0])).size:
        raise InputError(
            f"No links lead from gpu{cut_off[0] % size} to gpu{cut_off[0]}, on the same rail. Add "
            "some. For a graph whose traffic must pass through other domains, use rs.read_cluster."
        )
    return components


def _radixes(fabric: Fabric, radix: int | tuple[int, ...] | None) -> Ints:
    """Returns each switch's radix. A user's radix must cover the ports that the switch uses."""
    used = fabric.ports_used
    level = np.maximum(fabric.tier[fabric.switch_of >= 0] - 1, 0)
    most_used = np.zeros(level.max(initial=0) + 1, np.int64)
    np.maximum.at(most_used, level, used)
    if radix is None:
        return np.maximum.accumulate(most_used)[level]
    if isinstance(radix, tuple) and len(radix) != len(most_used):
        raise InputError(
            f"radix={radix} describes {len(radix)} tiers, but the table has {len(most_used)}. "
            "Give one value for each tier."
        )
    radixes = np.broadcast_to(as_tuple(radix), most_used.shape)
    if (radixes < most_used).any():
        needed = tuple(most_used.tolist()) if isinstance(radix, tuple) else most_used.max()
        raise InputError(f"radix={radix} is too few ports for the table's switches. Use {needed}.")
    return ints(radixes[level])


def _leaves_are_rails(fabric: Fabric, domain: Domain) -> bool:
    """Whether the first domain's NICs climb to different leaves of a Clos."""
    nic_links = np.flatnonzero(fabric.is_outside & (fabric.src < domain.size))
    _, first_of_nic = np.unique(fabric.src[nic_links], return_index=True)
    first_ports = nic_links[first_of_nic]
    rails = min(domain.nics, int(fabric.rails[0]))
    return fabric.is_clos and len(np.unique(fabric.dst[first_ports])) >= rails > 1
