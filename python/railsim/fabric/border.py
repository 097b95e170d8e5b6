"""The network that joins the partitions of a mixed cluster.

Every top switch of a partition leads to the partition's edge, and every edge to the border. Only
traffic between partitions climbs that high, so each one's own network works as it did alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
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
    """What lies between the partitions of a mixed cluster."""

    latency: float
    """From one partition's network to another's."""
    tcp_bandwidth: float
    """What one Gloo connection carries."""


class _Links(NamedTuple):
    src: Ints
    dst: Ints
    bandwidth: Floats
    latency: Floats
    zone: Ints
    kind: Ints


def join(border: Border, partitions: Sequence[Partition], parts: list[Fabric]) -> Fabric:
    """One fabric from `parts`, those of the partitions alone.

    Its nodes are the GPUs, each partition's other nodes, the edges, the border and the hosts. The
    partitions' own links are where `link_rows` says.
    """
    top = max(int(part.tier.max()) for part in parts)
    nodes = _node_numbers(parts)
    edges = sum(part.n_nodes for part in parts) + np.arange(len(parts))
    summit, radix = int(edges[-1]) + 1, np.concatenate([part.radix for part in parts])
    host_of = _end_to_end([part.host_of for part in parts])
    tier = np.zeros(summit + 2 + host_of[-1], np.int64)
    switch_of = np.full_like(tier, -1)
    tier[edges], tier[summit] = top + 1, top + 2
    switch_of[edges[0] : summit + 1] = len(radix) + np.arange(len(parts) + 1)
    links, extras, first_switch = [], [], 0
    for part, node in zip(parts, nodes, strict=True):
        tier[node] = part.tier
        switch_of[node] = np.where(part.switch_of < 0, -1, part.switch_of + first_switch)
        first_switch += len(part.radix)
        columns = (part.nominal, part.latency, part.zone, part.kind)
        own, usual = (node[part.src], node[part.dst], *columns), len(part.src) - part.n_extra_links
        links.append(_Links._make(column[:usual] for column in own))
        extras.append(_Links._make(column[usual:] for column in own))
    uplinks = [
        _to_the_edge(*each, top + 1) for each in zip(parts, nodes, edges.tolist(), strict=True)
    ]
    capacities = [one.border_capacity for one in partitions]
    links += [
        *uplinks,
        _cables(edges, summit, capacities, border.latency / 2, Zone.BORDER, top + 2),
        *_host_links(border, partitions, parts, summit + 1 + host_of, top + 3),
        *extras,
    ]
    every = _Links(*(np.concatenate(column) for column in zip(*links, strict=True)))
    border_nics = [
        gateways(one.domain, part.n_gpus, one.border_nics)
        for one, part in zip(partitions, parts, strict=True)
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
        nominal=every.bandwidth,
        **every._asdict(),
        kind_names=(*map(link_kind, range(top + 1)), "edge", "border", *host_kinds),
        chosen_relay=next(filter(None, (part.chosen_relay for part in parts)), None),
        technology=parts[0].technology,
        queue_pairs=parts[0].queue_pairs,
        border_nic=np.hstack([node[nics] for nics, node in zip(border_nics, nodes, strict=True)]),
        n_extra_links=sum(part.n_extra_links for part in parts),
    )


def link_rows(parts: list[Fabric], whole: Fabric) -> list[Ints]:
    """The row that each partition's links have in the whole: the usual ones first, extras last."""
    usual = np.cumsum([0, *(len(part.src) - part.n_extra_links for part in parts)])
    extra = np.cumsum([len(whole.src) - whole.n_extra_links, *(one.n_extra_links for one in parts)])
    return [
        np.hstack([np.arange(*usual[n : n + 2]), np.arange(*extra[n : n + 2])])
        for n in range(len(parts))
    ]


def _node_numbers(parts: list[Fabric]) -> list[Ints]:
    """The number that each partition's nodes get in the whole."""
    gpus = np.cumsum([0, *(part.n_gpus for part in parts)])
    others = np.cumsum([gpus[-1], *(part.n_nodes - part.n_gpus for part in parts)])
    return [
        np.hstack([np.arange(*gpus[n : n + 2]), np.arange(*others[n : n + 2])])
        for n in range(len(parts))
    ]


def _end_to_end(numberings: list[Ints]) -> Ints:
    first = np.cumsum([0, *(numbers[-1] + 1 for numbers in numberings)])
    return np.hstack([numbers + at for numbers, at in zip(numberings, first, strict=False)])


def _to_the_edge(part: Fabric, node: Ints, edge: int, kind: int) -> _Links:
    """The links from a partition's top switches to its edge.

    They are as wide as all that reaches each top switch, so that only the border's own link limits.
    """
    tops = np.flatnonzero(part.tier == part.tier.max())
    reaching = sum_by_bin(part.dst, part.nominal, part.n_nodes)[tops]
    return _cables(node[tops], edge, reaching, 0.0, Zone.BORDER, kind)


def _host_links(
    border: Border,
    partitions: Sequence[Partition],
    parts: list[Fabric],
    host: Ints,
    first_kind: int,
) -> list[_Links]:
    """The links between GPUs and hosts. Each GPU has a process, a connection and a core."""
    gpu, counts = np.arange(len(host)), [part.n_gpus for part in parts]
    by_part = [
        hosts.link_rates(one.domain.gpu, border.tcp_bandwidth, border.latency) for one in partitions
    ]
    rates = np.repeat(by_part, counts, axis=0).T
    latencies = [hosts.figure("copy_latency"), 0.0, 0.0, 0.0, 0.0]
    *both_ways, cpu, gloo_sum = (
        _cables(gpu, host, rate, latency, Zone.HOST, first_kind + place)
        for place, (rate, latency) in enumerate(zip(rates, latencies, strict=True))
    )
    return [*both_ways, *(_Links._make(column[1::2] for column in one) for one in (cpu, gloo_sum))]


def _cables(
    low: Ints, high: ArrayLike, bandwidth: ArrayLike, latency: float, zone: Zone, kind: int
) -> _Links:
    """The two links of each cable from `low` to `high`: up, then down."""
    ends, count = np.column_stack([low, np.broadcast_to(ints(high), low.shape)]), 2 * len(low)
    rates = np.repeat(np.broadcast_to(floats(bandwidth), low.shape), 2)
    alike = np.full(count, latency), np.full(count, int(zone)), np.full(count, kind)
    return _Links(ends.ravel(), ends[:, ::-1].ravel(), rates, *alike)
