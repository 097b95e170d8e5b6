"""Clusters from a table of the network between their domains."""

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
from railsim.fabric.partition import Graph, Partition
from railsim.fabric.topologies.builders import MAX_RADIX, Counts, check_rails, per_tier
from railsim.fabric.topologies.design import by_tier
from railsim.fabric.topologies.domains import (
    count_domain_links,
    domain_cables,
    domain_link_bandwidth,
    gpu_columns,
    nearest_nics,
)
from railsim.fabric.topologies.link_tables import Nodes, clean_links
from railsim.fabric.topologies.tiers import islands_by_rail, with_tiers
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
    """A cluster of domains, joined by the links of a table. Its other options are `rail_only`'s.

    Args:
        table: has a row for each direction of each cable, with `src`, `dst` and `bandwidth`.
            `latency` is by default the domain's `nic_latency`, and `copper` marks cables that need
            no transceivers. GPUs are numbers, or `gpu0` and so on. Any other name is a switch.
        both_ways: each row is a whole cable.
        radix: by default, the most ports that a switch of the same tier or below uses.
    """
    unit, given = hardware.domain(domain), table_with_columns("table", table)
    refuse_too_many_links(len(given) * (1 + true_or_false("both_ways", both_ways)))
    links, notes = clean_links(given, unit.nic_latency)
    if both_ways:
        back = links.with_columns(src="dst", dst="src")
        links = pl.concat(one.with_row_index() for one in (links, back)).sort(
            "index", maintain_order=True
        )
    nodes = Nodes.of(links, unit.size)
    refuse_too_many_links(len(links) + count_domain_links(unit, nodes.n_gpus))
    owners = _nic_owners(nodes, unit)
    if len(owners) != unit.nics:
        notes += (
            f"The table links {len(owners)} GPUs of each domain. The others share their NICs.",
        )
    outward = sum_by_bin(nodes.src, links["bandwidth"].to_numpy(), nodes.n_nodes)[: nodes.n_gpus]
    unit = hardware.domain(unit, nics=len(owners), nic_bandwidth=outward[outward > 0].min())
    if radix is not None:
        radix = per_tier("radix", radix, partial(whole_number, most=MAX_RADIX))
    options: dict[str, Any] = {
        "radix": radix,
        "relay": check_relay(relay),
        "sharp": true_or_false("sharp", sharp),
        "pxn": true_or_false("pxn", pxn),
        "rails": check_rails(rails, unit),
    }
    row, count = technology_of(technology), check_queue_pairs(queue_pairs)
    fabric = with_domains(links, nodes, unit, owners, options)
    _refuse_one_way_links(fabric)
    fabric = with_tiers(fabric, fabric.is_outside)
    islands = _check_rails_are_joined(fabric, unit.size)
    fabric = replace(
        fabric,
        technology=row,
        queue_pairs=count,
        radix=_radixes(fabric, options["radix"]),
        pxn=np.full(fabric.n_gpus, pxn and not np.ptp(islands) and _leaves_are_rails(fabric, unit)),
    )
    label = "graph" if name is None else string("name", name)
    graph = Graph(not np.ptp(islands), options["sharp"], "links", options)
    return Cluster(label, fabric, (Partition(label, unit, graph=graph, notes=notes),))


def refuse_too_many_links(count: int) -> None:
    if count > MAX_LINKS:
        raise InputError(f"That is {count:,} links, and the limit is {MAX_LINKS:,}. Use fewer.")


def _nic_owners(nodes: Nodes, domain: Domain) -> Ints:
    """The places in a domain whose GPUs have links. They must be the same in all."""
    ends = np.append(nodes.src, nodes.dst)
    is_linked = (
        np.bincount(ends, minlength=nodes.n_nodes)[: nodes.n_gpus].reshape(-1, domain.size) > 0
    )
    if (stranded := np.flatnonzero(is_linked.any(axis=0) & ~is_linked)).size:
        gpu = stranded[0]
        raise InputError(
            f"gpu{gpu} has no link, though its like in other {domain.name} domains of "
            f"{domain.size} has. Link it, and use .fail(nics=[{gpu}]) if its NIC is dead."
        )
    return np.flatnonzero(is_linked[0])


def with_domains(
    links: pl.DataFrame, nodes: Nodes, domain: Domain, owners: Ints, options: dict[str, Any]
) -> Fabric:
    """The table's links in its own order, then those of the domains. There are no tiers yet."""
    gpus, has_switch = nodes.n_gpus, not domain.meshed and domain.size > 1
    low, high = domain_cables(domain, gpus * (domain.size > 1), nodes.n_nodes)
    names = nodes.names + tuple(f"domain{n}" for n in range(gpus // domain.size * has_switch))

    def then_inside(column: Any, figure: object) -> Any:
        return np.append(column, np.full(2 * len(low), figure))

    bandwidth = then_inside(links["bandwidth"], domain_link_bandwidth(domain))
    columns = gpu_columns(domain, gpus, options["rails"])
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
        chosen_relay=options["relay"],
        copper=then_inside(links["copper"], False) if links["copper"].any() else None,
    )


def _refuse_one_way_links(fabric: Fabric) -> None:
    if (lone := np.flatnonzero(fabric.reverse == np.arange(len(fabric.src)))).size:
        src, dst = (fabric.node_names[int(ends[lone[0]])] for ends in (fabric.src, fabric.dst))
        raise InputError(
            f"Row {lone[0]}: the link from {src} to {dst} has none back. Add one, or use "
            "both_ways=True if each row is a cable. rs.read_cluster takes graphs of one-way links."
        )


def _check_rails_are_joined(fabric: Fabric, size: int) -> Ints:
    """A route changes rails only in the two ends' domains, so each rail must reach them all."""
    islands = islands_by_rail(fabric, size)
    if (apart := np.flatnonzero(islands != islands[0])).size:
        raise InputError(
            f"No links lead from gpu{apart[0] % size} to gpu{apart[0]}, on the same rail. Add "
            "some. For a graph whose traffic must pass through other domains, use rs.read_cluster."
        )
    return islands


def _radixes(fabric: Fabric, given: int | tuple[int, ...] | None) -> Ints:
    used, level = fabric.ports_used, np.maximum(fabric.tier[fabric.switch_of >= 0] - 1, 0)
    most = np.zeros(level.max(initial=0) + 1, np.int64)
    np.maximum.at(most, level, used)
    if given is None:
        return np.maximum.accumulate(most)[level]
    if isinstance(given, tuple) and len(given) != len(most):
        raise InputError(
            f"radix={given} describes {len(given)} tiers. Give one for each of {len(most)}."
        )
    radixes = np.broadcast_to(by_tier(given), most.shape)
    if (radixes < most).any():
        needed = tuple(most.tolist()) if isinstance(given, tuple) else most.max()
        raise InputError(f"radix={given} is too few ports for the table's switches. Use {needed}.")
    return ints(radixes[level])


def _leaves_are_rails(fabric: Fabric, domain: Domain) -> bool:
    """Whether the first domain's NICs climb to different leaves of a Clos."""
    own = np.flatnonzero(fabric.is_outside & (fabric.src < domain.size))
    first_ports = own[np.unique(fabric.src[own], return_index=True)[1]]
    rails = min(domain.nics, int(fabric.rails[0]))
    return fabric.is_clos and len(np.unique(fabric.dst[first_ports])) >= rails > 1
