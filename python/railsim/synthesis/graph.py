"""The part of a cluster that a schedule may use, as a graph for the planners."""

from dataclasses import dataclass

import numpy as np

from railsim._base.columns import Floats, Ints, ints
from railsim.collectives.request import Request
from railsim.fabric import Fabric, Zone
from railsim.fabric.network import Network
from railsim.schedules.protocol import Protocol


@dataclass(frozen=True, eq=False)
class SynthesisGraph:
    """A network for the planners, and what its nodes and links are in the cluster."""

    network: Network
    gpus: Ints
    """The GPU behind each of the network's first nodes: the ranks, then those that only relay."""
    links: Ints
    """The fabric's link behind each of the network's."""


def graph_of(request: Request, protocol: Protocol) -> SynthesisGraph:
    fabric = request.cluster.fabric
    gpus = np.concatenate([request.gpus, _relays(fabric, request.gpus)])
    src, dst, link = np.hstack([_arcs(fabric, gpus, part) for part in _layers(fabric, gpus)])
    place = np.full(fabric.n_gpus, -1)
    place[gpus] = np.arange(len(gpus))
    ends = np.concatenate([src, dst])
    at_switch = ends >= fabric.n_gpus
    switches, numbers = np.unique(ends[at_switch], return_inverse=True)
    ends[~at_switch], ends[at_switch] = place[ends[~at_switch]], len(gpus) + numbers
    links, link = np.unique(link, return_inverse=True)
    inside = fabric.zone[links] == Zone.INSIDE
    efficiency = np.where(inside, protocol.efficiency_inside, protocol.efficiency_across)
    network = Network(
        n_gpus=len(gpus),
        n_nodes=len(gpus) + len(switches),
        src=ends[: len(link)],
        dst=ends[len(link) :],
        link=link,
        bandwidth=fabric.bandwidth[links] * efficiency,
        latency=fabric.latency[links] + _step_latency(fabric, links, protocol),
    )
    return SynthesisGraph(network, gpus, links)


def _step_latency(fabric: Fabric, links: Ints, protocol: Protocol) -> Floats:
    """What the library adds to a hop, charged to the link by which it leaves its GPU."""
    step = np.where(fabric.zone[links] == Zone.INSIDE, protocol.step_inside, protocol.step_across)
    return np.where(fabric.src[links] < fabric.n_gpus, step, 0.0)


def _relays(fabric: Fabric, ranks: Ints) -> Ints:
    """The GPUs that are no ranks, and that the relay rule lets pass data on."""
    helps = np.isin(fabric.domain_of, fabric.domain_of[ranks]) & (fabric.relay == "domain")
    helps[fabric.gateway[ranks]] = True
    if np.ptp(fabric.partition_of[ranks]):
        helps[fabric.border_gateway[ranks]] = True
    helps[ranks] = False
    return np.flatnonzero(helps & (fabric.gpu_speed > 0))


def _layers(fabric: Fabric, gpus: Ints) -> list[int]:
    """−1 for the traffic that stays within a part, and each part for that which leaves it."""
    parts = np.unique(fabric.partition_of[gpus]).tolist()
    return [-1, *parts] if len(parts) > 1 else [-1]


def _arcs(fabric: Fabric, gpus: Ints, leaving: int) -> Ints:
    """Rows of sources, destinations and links.

    Each layer has its own copies of the switches, so only traffic between parts crosses a border.
    Each has them twice, climbing and descending, so a path that has turned down never climbs again.
    """
    sends, receives = (np.arange(fabric.n_nodes) >= fabric.n_gpus for _ in range(2))
    part = fabric.partition_of[gpus]
    at_border = fabric.border_gateway[gpus] == gpus
    sends[gpus] = ((part == leaving) & at_border) | (leaving < 0)
    receives[gpus] = ((part != leaving) & at_border) | (leaving < 0)
    zones = (Zone.INSIDE, Zone.NETWORK) if leaving < 0 else (Zone.NETWORK, Zone.BORDER)
    usable = (fabric.bandwidth > 0) & np.isin(fabric.zone, zones)
    link = np.flatnonzero(usable & sends[fabric.src] & receives[fabric.dst])
    src, dst = fabric.src[link], fabric.dst[link]
    climb = fabric.tier[dst] - fabric.tier[src]

    def copy(nodes: Ints, descending: object) -> Ints:
        shift = fabric.n_nodes * (2 * (leaving + 1) + np.asarray(descending))
        return ints(np.where(nodes < fabric.n_gpus, nodes, nodes + shift))

    first = np.array([copy(src, 0), copy(dst, climb < 0), link])
    later = np.array([copy(src, 1), copy(dst, 1), link])
    is_below_a_switch = (fabric.tier[src] > 0) & (fabric.tier[src] < fabric.tier.max())
    return np.hstack([first, later[:, (climb <= 0) & is_below_a_switch]])
