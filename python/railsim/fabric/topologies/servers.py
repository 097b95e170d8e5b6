"""Finds the domains of a plain graph that is servers and a network between them."""

from dataclasses import replace

import numpy as np

from railsim import hardware
from railsim._base.columns import Bools, sum_by_bin
from railsim.fabric.cluster import Cluster
from railsim.fabric.graph import Fabric
from railsim.fabric.partition import Graph
from railsim.fabric.topologies.tiers import islands_by_rail, with_tiers

_MAX_SPEEDS = 16


def find_servers(graph: Cluster, *, switch_reduces: bool = False) -> Cluster:
    """The graph with the domains that its fastest links make, if it has such."""
    size = server_size(graph.fabric)
    return as_servers(graph, size, switch_reduces=switch_reduces) if size else graph


def server_size(fabric: Fabric) -> int | None:
    """The size of the equal runs of GPUs that faster links join and only slower ones leave."""
    gpu = np.arange(fabric.n_gpus)
    for speed in np.unique(fabric.nominal)[:0:-1][:_MAX_SPEEDS]:
        first = fabric.router.components(fabric.nominal >= speed)[gpu]
        size = int((first == 0).sum())
        if 1 < size < len(gpu) and not len(gpu) % size and (first == gpu - gpu % size).all():
            return size if _joins_each(fabric, within_servers(fabric, size), size) else None
    return None


def as_servers(
    graph: Cluster, size: int, *, switch_reduces: bool = False, any_clos: bool = False
) -> Cluster:
    """The graph as domains of `size` GPUs, joined by the links that reach beyond one.

    Algorithms and training plans can then tell near GPUs from far ones. A graph stays as it is
    unless every GPU has a link to its like in all other domains, or with `any_clos` is in a Clos.
    """
    fabric = graph.fabric
    gpus, gpu = fabric.n_gpus, np.arange(fabric.n_gpus)
    if gpus % size or gpus == size:
        return graph
    inside = within_servers(fabric, size)
    outward, inward = (
        sum_by_bin(fabric.src, fabric.nominal * on, gpus)[:gpus] for on in (~inside, inside)
    )
    if not (outward.all() and _joins_each(fabric, inside, size)):
        return graph
    places = {"domain_of": gpu // size, "host_of": gpu // size, "rails": np.full(gpus, size)}
    servers = with_tiers(replace(fabric, **places), ~inside, any_clos=any_clos)  # type: ignore[arg-type]
    islands = islands_by_rail(servers, size)
    is_two_way = (fabric.reverse != np.arange(len(inside))).all()
    if not ((any_clos and servers.is_clos) or (is_two_way and (islands == islands[0]).all())):
        return graph
    ports = fabric.dst[inside & (fabric.src < gpus)]
    domain = hardware.domain(
        graph.domain,
        size=size,
        host_size=size,
        nics=size,
        hb_bandwidth=inward.min() or outward.min(),
        nic_bandwidth=outward.min(),
        switch_reduces=switch_reduces and len(ports) == gpus and bool((ports >= gpus).all()),
    )
    partition = replace(graph.partitions[0], domain=domain, graph=Graph(not np.ptp(islands)))
    return replace(graph, fabric=servers, partitions=(partition,))


def within_servers(fabric: Fabric, size: int) -> Bools:
    """The links between a server's GPUs, and those of the switches that see only its GPUs."""
    server = np.where(fabric.dst < fabric.n_gpus, fabric.dst // size, -1)
    least, most = np.full(fabric.n_nodes, fabric.n_gpus), np.full(fabric.n_nodes, -1)
    np.minimum.at(least, fabric.src, server)
    np.maximum.at(most, fabric.src, server)
    home = np.where(least == most, least, -1)
    home[: fabric.n_gpus] = np.arange(fabric.n_gpus) // size
    return np.asarray((home[fabric.src] == home[fabric.dst]) & (home[fabric.src] >= 0))


def _joins_each(fabric: Fabric, inside: Bools, size: int) -> bool:
    """Whether these links join the GPUs of each server."""
    gpu = np.arange(fabric.n_gpus)
    return bool((fabric.router.components(inside)[gpu] == gpu - gpu % size).all())
