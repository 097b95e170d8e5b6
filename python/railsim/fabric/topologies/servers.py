"""Recognizes the servers in a plain graph, and makes each server a domain."""

from dataclasses import replace

import numpy as np

from railsim import hardware
from railsim._base.columns import Bools, sum_by_bin
from railsim.fabric.cluster import Cluster
from railsim.fabric.graph import Fabric
from railsim.fabric.partition import GraphDescription
from railsim.fabric.topologies.tiers import components_by_rail, with_tiers

_MAX_SPEEDS = 16


def find_servers(graph: Cluster, *, switch_reduces: bool = False) -> Cluster:
    """Makes domains of the servers that the fastest links form, if the graph has any."""
    size = server_size(graph.fabric)
    return as_servers(graph, size, switch_reduces=switch_reduces) if size else graph


def server_size(fabric: Fabric) -> int | None:
    """Returns the number of GPUs in each of a graph's servers, or None if it has no servers.

    Servers are equally long runs of consecutive GPUs. Fast links join the GPUs of a server, and
    only slower links leave it.
    """
    gpu = np.arange(fabric.n_gpus)
    # The slowest speed is left out, because some links must be slower than a server's.
    fastest_first = np.unique(fabric.nominal)[1:][::-1]
    for speed in fastest_first[:_MAX_SPEEDS]:
        # A component is labelled by its lowest node.
        component = fabric.router.components(fabric.nominal >= speed)[gpu]
        size = int((component == 0).sum())
        divides_gpus = 1 < size < len(gpu) and len(gpu) % size == 0
        if divides_gpus and (component == gpu - gpu % size).all():
            return size if _joins_each(fabric, within_servers(fabric, size), size) else None
    return None


def as_servers(
    graph: Cluster, size: int, *, switch_reduces: bool = False, any_clos: bool = False
) -> Cluster:
    """Splits a plain graph into domains of `size` GPUs, and a network of the remaining links.

    Algorithms and training plans can then tell near GPUs from far GPUs. The graph is returned
    unchanged unless all its links are two-way and the network joins GPU i of every domain, for each
    i. With `any_clos`, any network that is a Clos is accepted too.
    """
    fabric = graph.fabric
    gpus = fabric.n_gpus
    if gpus % size or gpus == size:
        return graph
    inside = within_servers(fabric, size)
    outward, inward = (
        sum_by_bin(fabric.src, fabric.nominal * is_counted, gpus)[:gpus]
        for is_counted in (~inside, inside)
    )
    if not (outward.all() and _joins_each(fabric, inside, size)):
        return graph
    server_of = np.arange(gpus) // size
    servers = replace(fabric, domain_of=server_of, host_of=server_of, rails=np.full(gpus, size))
    servers = with_tiers(servers, ~inside, any_clos=any_clos)
    components = components_by_rail(servers, size)
    is_two_way = (fabric.reverse != np.arange(len(inside))).all()
    rails_are_joined = is_two_way and (components == components[0]).all()
    if not (rails_are_joined or (any_clos and servers.is_clos)):
        return graph
    peers_inside = fabric.dst[inside & (fabric.src < gpus)]
    is_switched = len(peers_inside) == gpus and bool((peers_inside >= gpus).all())
    domain = hardware.domain(
        graph.domain,
        size=size,
        host_size=size,
        nics=size,
        hb_bandwidth=inward.min() or outward.min(),
        nic_bandwidth=outward.min(),
        switch_reduces=switch_reduces and is_switched,
    )
    partition = replace(
        graph.partitions[0],
        domain=domain,
        graph=GraphDescription(rails_meet=not np.ptp(components)),
    )
    return replace(graph, fabric=servers, partitions=(partition,))


def within_servers(fabric: Fabric, size: int) -> Bools:
    """Marks the links inside servers of `size` GPUs.

    A switch is inside a server if all its links lead to GPUs of that server.
    """
    server_at_dst = np.where(fabric.dst < fabric.n_gpus, fabric.dst // size, -1)
    least = np.full(fabric.n_nodes, fabric.n_gpus)
    most = np.full(fabric.n_nodes, -1)
    np.minimum.at(least, fabric.src, server_at_dst)
    np.maximum.at(most, fabric.src, server_at_dst)
    server_of = np.where(least == most, least, -1)
    server_of[: fabric.n_gpus] = np.arange(fabric.n_gpus) // size
    return np.asarray(
        (server_of[fabric.src] == server_of[fabric.dst]) & (server_of[fabric.src] >= 0)
    )


def _joins_each(fabric: Fabric, inside: Bools, size: int) -> bool:
    """Whether these links join the GPUs of each server."""
    gpu = np.arange(fabric.n_gpus)
    return bool((fabric.router.components(inside)[gpu] == gpu - gpu % size).all())
