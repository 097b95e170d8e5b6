"""Joins clusters of different vendors into one."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from railsim._base.checks import is_list, shown, string, whole_number
from railsim._base.errors import InputError
from railsim._base.units import parse_bandwidth, parse_time
from railsim.fabric.border import Border, join_at_border, link_rows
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
    """Joins clusters of different vendors into one, through a border network.

    Each part's top switches lead to the border, and only traffic between parts climbs that high.
    Collectives cross it with HetCCL, Open MPI or Gloo. The GPUs are numbered part by part, and each
    part keeps its faults.

    Args:
        parts: From 2 to 16 clusters, each made by `rs.rail_only`, `rs.rail_optimized` or
            `rs.fat_tree`. They must agree in `relay`, `technology`, `queue_pairs` and `recover`,
            and be all ideal or all not.
        border_bandwidth: A cap on what a part can send to the others, and receive from them, over
            all its NICs. It is in bytes per second, or text such as "100GB/s". Give one value for
            all parts, or a list with one for each. By default only the NICs limit it.
        border_nics: How many NICs of each domain reach the other parts. Give one count, or a list
            with one for each part. By default all of them do.
        border_latency: The latency from one part's network to another's, in seconds or as text such
            as "5us". The default is 2 µs.
        tcp_bandwidth: The bytes per second that the I/O thread of a Gloo rank sends and receives
            together. The default is 4.1 GB/s, the middle of the measured range.
        name: The cluster's name. By default it lists the parts' GPUs.

    Returns:
        The mixed cluster.

    Raises:
        InputError: If the parts do not agree, or if one is a graph or is mixed already.

    Example:
        >>> parts = [rs.rail_only("dgx-h100", gpus=32), rs.rail_only("mi300x", gpus=16)]
        >>> both = rs.mixed(parts, border_bandwidth="100GB/s")
        >>> both.name, both.n_gpus
        ('32 h100 + 16 mi300x', 48)
    """
    clusters = _check_parts(parts)
    caps = for_each_part("border_bandwidth", border_bandwidth, len(clusters))
    nics = for_each_part("border_nics", border_nics, len(clusters))
    latency = (
        hosts.transport_constant("border_latency") if border_latency is None else border_latency
    )
    tcp = hosts.default_tcp_bandwidth() if tcp_bandwidth is None else tcp_bandwidth
    partitions = tuple(map(_partition, range(len(clusters)), clusters, nics, caps))
    border = Border(parse_time("border_latency", latency), parse_bandwidth("tcp_bandwidth", tcp))
    fabric = join_at_border(border, partitions, [part.fabric for part in clusters])
    faults = _renumbered_faults(clusters, fabric)
    label = " + ".join(f"{part.n_gpus:,} {part.domain.gpu.name}" for part in clusters)
    cluster = Cluster(
        name=label if name is None else string("name", name),
        fabric=damaged(fabric, faults, all(part.fabric.recover for part in clusters)),
        partitions=partitions,
        faults=tuple(faults),
        border=border,
    )
    return cluster.ideal() if clusters[0].is_ideal else cluster


def _check_parts(parts: object) -> list[Cluster]:
    listed = list(islice(parts, MAX_PARTS + 1)) if is_list(parts) else []
    if not 2 <= len(listed) <= MAX_PARTS:
        raise InputError(
            f"parts is not a list of 2 to {MAX_PARTS} clusters. Use one such as "
            "[rs.rail_only('dgx-h100', gpus=32), rs.rail_only('mi300x', gpus=16)]."
        )
    clusters = [check_cluster(part, f"parts[{number}]") for number, part in enumerate(listed)]
    if len({cluster.is_ideal for cluster in clusters}) > 1:
        raise InputError(
            "Some of the parts are ideal and some are not. Join parts that are not ideal, and "
            "call .ideal() on the mixed cluster."
        )
    if len(relays := {cluster.relay for cluster in clusters}) > 1:
        raise InputError(
            f"The parts have different relay rules ({', '.join(sorted(relays))}), and a cluster "
            "has one. Build them with the same relay."
        )
    if (
        len({(cluster.technology, cluster.queue_pairs) for cluster in clusters if cluster.design})
        > 1
    ):
        raise InputError(
            "The parts differ in technology or in queue pairs, which must be the same across "
            "a cluster. Build them with the same technology and queue_pairs."
        )
    if (
        len(
            {
                cluster.fabric.recover
                for cluster in clusters
                if cluster.faults or not cluster.fabric.recover
            }
        )
        > 1
    ):
        raise InputError(
            "Some of the parts recover from their faults and some do not, and a cluster does one "
            "or the other. Use the same recover for all."
        )
    gpus, links = np.sum(
        [(cluster.n_gpus, len(cluster.fabric.src)) for cluster in clusters], axis=0
    )
    if gpus > MAX_GPUS or links > MAX_LINKS:
        raise InputError(
            f"The parts have {gpus:,} GPUs and {links:,} links, and the limits are {MAX_GPUS:,} "
            f"and {MAX_LINKS:,}. Use smaller parts."
        )
    return clusters


def for_each_part(name: str, value: object, parts: int) -> list[object]:
    """Checks an argument that is one value for all parts, or a list. Returns a value per part."""
    values = list(islice(value, parts + 1)) if is_list(value) else [value] * parts
    if len(values) != parts:
        raise InputError(
            f"{shown(name, value)} has the wrong number of values. Use one for all the parts, or "
            f"a list of {parts}."
        )
    return values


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


def _renumbered_faults(clusters: list[Cluster], joined: Fabric) -> list[Fault]:
    """Returns the parts' faults, with the numbers that their hardware has in the joined fabric."""
    faults = []
    offset = dict.fromkeys(("gpus", "nics", "switches", "domains"), 0)
    fabrics = [cluster.fabric for cluster in clusters]
    for cluster, links in zip(clusters, link_rows(fabrics, joined), strict=True):
        fabric = cluster.fabric
        for fault in cluster.faults:
            part = fault.part
            numbers = np.array(fault.numbers)
            # A rail of the mixed cluster runs through all its partitions. So a fault on one
            # partition's rail becomes a fault on that rail's NICs.
            if part == "rails":
                part = "nics"
                numbers = np.flatnonzero(np.isin(fabric.wired_rail, numbers))
            numbers = links[numbers] if part == "links" else numbers + offset[part]
            faults.append(replace(fault, part=part, numbers=tuple(numbers.tolist())))
        offset["gpus"] += fabric.n_gpus
        offset["nics"] += fabric.n_gpus
        offset["switches"] += len(fabric.radix)
        offset["domains"] += len(fabric.gpus_by_domain)
    return faults
