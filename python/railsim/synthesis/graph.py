"""Builds the planners' graph from the part of a cluster that a schedule may use.

The planners take any path in their graph, so the rules of routing are built into the graph itself,
by giving each switch several copies:

- Each switch has a climbing copy and a descending copy, so that a path never climbs again once it
  has turned down.
- On a mixed cluster, one layer of switches carries the traffic within partitions. Each partition
  has another layer for the traffic that leaves it, so that no other traffic crosses the border.

Several arcs may therefore stand for the same link, and they share its bandwidth.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Bools, Floats, Ints, ints
from railsim.collectives.request import Request
from railsim.fabric import Fabric, Zone
from railsim.fabric.network import Network
from railsim.schedules.protocol import Protocol


@dataclass(frozen=True, eq=False)
class SynthesisGraph:
    """A network for the planners, and what its nodes and links are in the cluster."""

    network: Network
    gpus: Ints
    """The cluster's GPU for each GPU node. The ranks come first, then the GPUs that only relay."""
    links: Ints
    """The fabric's link for each link of the network."""


class _LayerArcs(NamedTuple):
    """Arcs between GPUs and copies of switches, each with the fabric's link that it uses."""

    src: Ints
    dst: Ints
    link: Ints


def synthesis_graph(request: Request, protocol: Protocol) -> SynthesisGraph:
    """Builds the graph, with the protocol's overheads in its bandwidths and latencies."""
    fabric = request.cluster.fabric
    gpus = np.concatenate([request.gpus, _relay_gpus(fabric, request.gpus)])
    layers = [_arcs_of_layer(fabric, gpus, leaving) for leaving in _layers(fabric, gpus)]
    arcs = _LayerArcs(*np.hstack(layers))

    # The network numbers its nodes densely, with the GPUs first.
    ends = np.concatenate([arcs.src, arcs.dst])
    is_switch = ends >= fabric.n_gpus
    node_of_gpu = np.full(fabric.n_gpus, -1)
    node_of_gpu[gpus] = np.arange(len(gpus))
    switches, switch_number = np.unique(ends[is_switch], return_inverse=True)
    ends[~is_switch] = node_of_gpu[ends[~is_switch]]
    ends[is_switch] = len(gpus) + switch_number
    src, dst = np.split(ends, 2)

    links, link_of_arc = np.unique(arcs.link, return_inverse=True)
    is_inside = fabric.zone[links] == Zone.INSIDE
    efficiency = np.where(is_inside, protocol.efficiency_inside, protocol.efficiency_across)
    network = Network(
        n_gpus=len(gpus),
        n_nodes=len(gpus) + len(switches),
        src=src,
        dst=dst,
        link=link_of_arc,
        bandwidth=fabric.bandwidth[links] * efficiency,
        latency=fabric.latency[links] + _step_latency(fabric, links, protocol),
    )
    return SynthesisGraph(network, gpus, links)


def _step_latency(fabric: Fabric, links: Ints, protocol: Protocol) -> Floats:
    """Returns the library's latency for a hop, charged to the links that leave a GPU."""
    step = np.where(fabric.zone[links] == Zone.INSIDE, protocol.step_inside, protocol.step_across)
    return np.where(fabric.src[links] < fabric.n_gpus, step, 0.0)


def _relay_gpus(fabric: Fabric, ranks: Ints) -> Ints:
    """Returns the live GPUs that are not ranks, but that may forward the ranks' data."""
    may_relay = np.isin(fabric.domain_of, fabric.domain_of[ranks]) & (fabric.relay == "domain")
    may_relay[fabric.gateway[ranks]] = True
    if np.ptp(fabric.partition_of[ranks]):
        may_relay[fabric.border_gateway[ranks]] = True
    may_relay[ranks] = False
    return np.flatnonzero(may_relay & (fabric.gpu_speed > 0))


def _layers(fabric: Fabric, gpus: Ints) -> list[int | None]:
    """Lists the partition that each layer's traffic leaves, or None for traffic that stays."""
    partitions = np.unique(fabric.partition_of[gpus]).tolist()
    return [None, *partitions] if len(partitions) > 1 else [None]


def _arcs_of_layer(fabric: Fabric, gpus: Ints, leaving: int | None) -> _LayerArcs:
    """Returns the arcs for traffic that leaves this partition, or that stays within partitions."""
    is_switch = np.arange(fabric.n_nodes) >= fabric.n_gpus
    may_send = is_switch.copy()
    may_receive = is_switch.copy()
    if leaving is None:
        layer = 0
        zones = (Zone.INSIDE, Zone.NETWORK)
        may_send[gpus] = True
        may_receive[gpus] = True
    else:
        layer = leaving + 1
        zones = (Zone.NETWORK, Zone.BORDER)
        has_border_nic = fabric.border_gateway[gpus] == gpus
        may_send[gpus] = (fabric.partition_of[gpus] == leaving) & has_border_nic
        may_receive[gpus] = (fabric.partition_of[gpus] != leaving) & has_border_nic
    is_usable = (fabric.bandwidth > 0) & np.isin(fabric.zone, zones)
    link = np.flatnonzero(is_usable & may_send[fabric.src] & may_receive[fabric.dst])
    src = fabric.src[link]
    dst = fabric.dst[link]
    climb = fabric.tier[dst] - fabric.tier[src]

    def copy_of(nodes: Ints, *, descending: bool | Bools) -> Ints:
        """Numbers this layer's climbing or descending copy of each switch. GPUs have no copies."""
        copy = np.where(descending, 2 * layer + 1, 2 * layer)
        return ints(np.where(nodes < fabric.n_gpus, nodes, nodes + copy * fabric.n_nodes))

    # Only a switch with a tier above it can be reached by descending.
    is_below_top = (fabric.tier[src] > 0) & (fabric.tier[src] < fabric.tier.max())
    continues_down = (climb <= 0) & is_below_top
    return _LayerArcs(
        src=np.append(
            copy_of(src, descending=False), copy_of(src[continues_down], descending=True)
        ),
        dst=np.append(
            copy_of(dst, descending=climb < 0), copy_of(dst[continues_down], descending=True)
        ),
        link=np.append(link, link[continues_down]),
    )
