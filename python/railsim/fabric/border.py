"""The network that joins the partitions of a mixed cluster.

Every top switch of a partition leads to that partition's edge switch, and every edge switch leads
to one border switch. Only traffic between partitions climbs that high, so each partition's network
works as it does alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from railsim._base.columns import Floats, Ints, floats, ints, sum_by_bin
from railsim.fabric.graph import Fabric, HostLink, Zone, link_kind
from railsim.fabric.partition import Partition
from railsim.fabric.topologies.domains import gateways
from railsim.hardware import hosts


@dataclass(frozen=True)
class Border:
    """The figures of the network between the partitions of a mixed cluster."""

    latency: float
    """The seconds from one partition's network to another's."""
    tcp_bandwidth: float
    """The bytes per second that the I/O thread of one Gloo rank carries."""


class _LinkColumns(NamedTuple):
    src: Ints
    dst: Ints
    bandwidth: Floats
    latency: Floats
    zone: Ints
    kind: Ints

    def take(self, rows: slice) -> "_LinkColumns":
        return _LinkColumns._make(column[rows] for column in self)


def join_at_border(border: Border, partitions: Sequence[Partition], parts: list[Fabric]) -> Fabric:
    """Joins the partitions' separate fabrics, `parts`, into one.

    The nodes are in this order: all the GPUs, each partition's other nodes, the edge switches, the
    border switch and the hosts. `link_rows` says where each partition's links end up.
    """
    top_tier = max(int(part.tier.max()) for part in parts)
    nodes = _node_numbers(parts)
    edges = sum(part.n_nodes for part in parts) + np.arange(len(parts))
    border_node = int(edges[-1]) + 1
    radix = np.concatenate([part.radix for part in parts])
    host_of = _end_to_end([part.host_of for part in parts])
    tier = np.zeros(border_node + 2 + host_of[-1], np.int64)
    switch_of = np.full_like(tier, -1)
    tier[edges] = top_tier + 1
    tier[border_node] = top_tier + 2
    switch_of[edges[0] : border_node + 1] = len(radix) + np.arange(len(parts) + 1)
    links = []
    extras = []
    first_switch = 0
    for part, node in zip(parts, nodes, strict=True):
        tier[node] = part.tier
        switch_of[node] = np.where(part.switch_of < 0, -1, part.switch_of + first_switch)
        first_switch += len(part.radix)
        part_links = _LinkColumns(
            node[part.src], node[part.dst], part.nominal, part.latency, part.zone, part.kind
        )
        n_regular = len(part.src) - part.n_extra_links
        links.append(part_links.take(slice(n_regular)))
        extras.append(part_links.take(slice(n_regular, None)))
    uplinks = [
        _links_to_edge(part, node, edge, top_tier + 1)
        for part, node, edge in zip(parts, nodes, edges.tolist(), strict=True)
    ]
    capacities = [partition.border_capacity for partition in partitions]
    links += [
        *uplinks,
        _cables(edges, border_node, capacities, border.latency / 2, Zone.BORDER, top_tier + 2),
        *_host_links(border, partitions, parts, border_node + 1 + host_of, top_tier + 3),
        *extras,
    ]
    all_links = _LinkColumns(*(np.concatenate(column) for column in zip(*links, strict=True)))
    border_nics = [
        gateways(partition.domain, part.n_gpus, partition.border_nics)
        for partition, part in zip(partitions, parts, strict=True)
    ]
    host_kinds = (str(kind.name).lower() for kind in HostLink)
    return Fabric(
        domain_of=_end_to_end([part.domain_of for part in parts]),
        host_of=host_of,
        partition_of=_end_to_end([part.partition_of for part in parts]),
        gateway=np.hstack([node[part.gateway] for part, node in zip(parts, nodes, strict=True)]),
        gpu_speed=np.ones(len(host_of)),
        pxn=np.hstack([part.pxn for part in parts]),
        rails=np.hstack([part.rails for part in parts]),
        tier=tier,
        switch_of=switch_of,
        radix=np.hstack([radix, [len(up.src) // 2 + 1 for up in uplinks], len(parts)]),
        nominal=all_links.bandwidth,
        **all_links._asdict(),
        kind_names=(*map(link_kind, range(top_tier + 1)), "edge", "border", *host_kinds),
        chosen_relay=next(filter(None, (part.chosen_relay for part in parts)), None),
        technology=parts[0].technology,
        queue_pairs=parts[0].queue_pairs,
        border_nic=np.hstack([node[nics] for nics, node in zip(border_nics, nodes, strict=True)]),
        n_extra_links=sum(part.n_extra_links for part in parts),
    )


def link_rows(parts: list[Fabric], joined: Fabric) -> list[Ints]:
    """For each partition, returns the row that each of its links has in the joined fabric.

    The partitions' regular links come first in that fabric, and their extra uplinks come last.
    """
    regular = np.cumsum([0, *(len(part.src) - part.n_extra_links for part in parts)])
    first_extra = len(joined.src) - joined.n_extra_links
    extra = np.cumsum([first_extra, *(part.n_extra_links for part in parts)])
    return _paired_ranges(regular, extra)


def _node_numbers(parts: list[Fabric]) -> list[Ints]:
    """For each partition, returns the number that each of its nodes has in the joined fabric."""
    gpus = np.cumsum([0, *(part.n_gpus for part in parts)])
    others = np.cumsum([gpus[-1], *(part.n_nodes - part.n_gpus for part in parts)])
    return _paired_ranges(gpus, others)


def _paired_ranges(first_bounds: Ints, second_bounds: Ints) -> list[Ints]:
    """Joins the nth range between `first_bounds` to the nth range between `second_bounds`."""
    return [
        np.hstack([np.arange(*first), np.arange(*second)])
        for first, second in zip(pairwise(first_bounds), pairwise(second_bounds), strict=True)
    ]


def _end_to_end(numberings: list[Ints]) -> Ints:
    """Concatenates sorted numberings from 0, shifting each to continue from the one before."""
    offsets = np.cumsum([0, *(numbers[-1] + 1 for numbers in numberings)])
    return np.hstack(
        [numbers + offset for numbers, offset in zip(numberings, offsets, strict=False)]
    )


def _links_to_edge(part: Fabric, node: Ints, edge: int, kind: int) -> _LinkColumns:
    """Returns the links from a partition's top switches to its edge switch.

    Each is as wide as all the links into its top switch together. So the only new bottleneck is the
    link from the edge switch to the border switch.
    """
    tops = np.flatnonzero(part.tier == part.tier.max())
    arriving = sum_by_bin(part.dst, part.nominal, part.n_nodes)[tops]
    return _cables(node[tops], edge, arriving, 0.0, Zone.BORDER, kind)


def _host_links(
    border: Border,
    partitions: Sequence[Partition],
    parts: list[Fabric],
    host: Ints,
    first_kind: int,
) -> list[_LinkColumns]:
    """Returns the links between GPUs and hosts. Each GPU has its own I/O thread and CPU core."""
    gpu = np.arange(len(host))
    counts = [part.n_gpus for part in parts]
    by_part = [
        hosts.link_rates(partition.domain.gpu, border.tcp_bandwidth, border.latency)
        for partition in partitions
    ]
    rates = np.repeat(by_part, counts, axis=0).T
    latencies = [hosts.transport_constant("copy_latency"), 0.0, 0.0, 0.0, 0.0]
    *both_ways, cpu, gloo_sum = (
        _cables(gpu, host, rate, latency, Zone.HOST, first_kind + place)
        for place, (rate, latency) in enumerate(zip(rates, latencies, strict=True))
    )
    toward_gpu = slice(1, None, 2)
    return [*both_ways, cpu.take(toward_gpu), gloo_sum.take(toward_gpu)]


def _cables(
    low: Ints, high: ArrayLike, bandwidth: ArrayLike, latency: float, zone: Zone, kind: int
) -> _LinkColumns:
    """Returns two links for each cable from `low` to `high`: first up, and then down."""
    ends = np.column_stack([low, np.broadcast_to(ints(high), low.shape)])
    return _LinkColumns(
        src=ends.ravel(),
        dst=ends[:, ::-1].ravel(),
        bandwidth=np.repeat(np.broadcast_to(floats(bandwidth), low.shape), 2),
        latency=np.full(ends.size, latency),
        zone=np.full(ends.size, int(zone)),
        kind=np.full(ends.size, kind),
    )
