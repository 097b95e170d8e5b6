"""Joins clusters of different vendors into one."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from railsim._base.checks import is_list, shown, string, whole_number
from railsim._base.errors import InputError
from railsim._base.units import parse_bandwidth, parse_time
from railsim.fabric.border import Border, join, link_rows
from railsim.fabric.cluster import Cluster, check_cluster
from railsim.fabric.faults import Fault, damaged
from railsim.fabric.graph import MAX_LINKS, Fabric
from railsim.fabric.partition import Partition
from railsim.hardware import hosts
from railsim.hardware.catalogue import MAX_GPUS

MAX_PARTS = 16


def mixed(
    parts: Iterable[Cluster],
    *,
    border_bandwidth: float | str | Sequence[float | str | None] | None = None,
    border_nics: int | Sequence[int | None] | None = None,
    border_latency: float | str | None = None,
    tcp_bandwidth: float | str | None = None,
    name: str | None = None,
) -> Cluster:
    """Two or more built clusters and a border network. GPUs are numbered part by part.

    Args:
        border_bandwidth: caps what a part can send to, and receive from, the others, over all its
            NICs. One figure for all the parts, or a list of one for each.
        border_nics: how many NICs of each domain reach the other parts; by default all. One count,
            or a list.
        border_latency: from one part's network to another's.
        tcp_bandwidth: what the I/O thread of a Gloo rank sends and receives together; by default
            the middle of what is measured.
    """
    clusters = _check_parts(parts)
    caps = for_each_part("border_bandwidth", border_bandwidth, len(clusters))
    nics = for_each_part("border_nics", border_nics, len(clusters))
    latency = hosts.figure("border_latency") if border_latency is None else border_latency
    tcp = hosts.usual_tcp_bandwidth() if tcp_bandwidth is None else tcp_bandwidth
    partitions = tuple(map(_partition, range(len(clusters)), clusters, nics, caps))
    border = Border(parse_time("border_latency", latency), parse_bandwidth("tcp_bandwidth", tcp))
    fabric = join(border, partitions, [one.fabric for one in clusters])
    faults = _renumbered_faults(clusters, fabric)
    label = " + ".join(f"{one.n_gpus:,} {one.domain.gpu.name}" for one in clusters)
    cluster = Cluster(
        name=label if name is None else string("name", name),
        fabric=damaged(fabric, faults, all(one.fabric.recover for one in clusters)),
        partitions=partitions,
        faults=tuple(faults),
        border=border,
    )
    return cluster.ideal() if clusters[0].is_ideal else cluster


def _check_parts(parts: object) -> list[Cluster]:
    given = list(islice(parts, MAX_PARTS + 1)) if is_list(parts) else []
    if not 2 <= len(given) <= MAX_PARTS:
        raise InputError(
            f"parts is not a list of 2 to {MAX_PARTS} clusters. Use one such as "
            "[rs.rail_only('dgx-h100', gpus=32), rs.rail_only('mi300x', gpus=16)]."
        )
    clusters = [check_cluster(part, f"parts[{number}]") for number, part in enumerate(given)]
    if len({one.is_ideal for one in clusters}) > 1:
        raise InputError(
            "Some of the parts are ideal and some are not. Mix them as built, and call .ideal() "
            "on the mix."
        )
    if len(relays := {one.relay for one in clusters}) > 1:
        raise InputError(
            f"The parts have different relay rules ({', '.join(sorted(relays))}), and a cluster "
            "has one. Build them with the same relay."
        )
    if len({(one.technology, one.queue_pairs) for one in clusters if one.design}) > 1:
        raise InputError(
            "The parts differ in technology or in queue pairs, and a cluster has one of each. "
            "Build them alike."
        )
    if len({one.fabric.recover for one in clusters if one.faults or not one.fabric.recover}) > 1:
        raise InputError(
            "Some of the parts recover from their faults and some do not, and a cluster does one "
            "or the other. Use the same recover for all."
        )
    gpus, links = np.sum([(one.n_gpus, len(one.fabric.src)) for one in clusters], axis=0)
    if gpus > MAX_GPUS or links > MAX_LINKS:
        raise InputError(
            f"The parts have {gpus:,} GPUs and {links:,} links, and the limits are {MAX_GPUS:,} "
            f"and {MAX_LINKS:,}. Use smaller parts."
        )
    return clusters


def for_each_part(name: str, value: object, parts: int) -> list[object]:
    each = list(islice(value, parts + 1)) if is_list(value) else [value] * parts
    if len(each) != parts:
        raise InputError(f"{shown(name, value)} will not do. Use one for all, or {parts}.")
    return each


def _partition(number: int, cluster: Cluster, nics: object, cap: object) -> Partition:
    if cluster.design is None:
        problem = "mixed itself. List its parts instead" if cluster.border else "a graph of links"
        raise InputError(
            f"parts[{number}] is {problem}. A part needs NICs for the border to join: build it "
            "with rs.rail_only, rs.rail_optimized or rs.fat_tree."
        )
    most = cluster.domain.nics
    return Partition(
        name=cluster.name,
        domain=cluster.domain,
        design=cluster.design,
        border_nics=most if nics is None else whole_number("border_nics", nics, most=most),
        border_bandwidth=None if cap is None else parse_bandwidth("border_bandwidth", cap),
        notes=cluster.partitions[0].notes,
    )


def _renumbered_faults(clusters: list[Cluster], whole: Fabric) -> list[Fault]:
    faults, first = [], dict.fromkeys(("gpus", "nics", "switches", "domains"), 0)
    fabrics = [one.fabric for one in clusters]
    for cluster, fabric, links in zip(clusters, fabrics, link_rows(fabrics, whole), strict=True):
        for fault in cluster.faults:
            part, numbers = fault.part, np.array(fault.numbers)
            # On the mix a rail runs through every part, so one part's rail becomes its NICs.
            if part == "rails":
                part, numbers = "nics", np.flatnonzero(np.isin(fabric.wired_rail, numbers))
            numbers = links[numbers] if part == "links" else numbers + first[part]
            faults.append(replace(fault, part=part, numbers=tuple(numbers.tolist())))
        counts = (fabric.gateway, fabric.gateway, fabric.radix, fabric.gpus_by_domain.lengths)
        first = {part: first[part] + len(of) for part, of in zip(first, counts, strict=True)}
    return faults
