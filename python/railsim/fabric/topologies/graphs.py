"""Plain graphs: clusters of named nodes in which any node forwards."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from railsim import hardware
from railsim._base.columns import ints
from railsim._base.errors import InputError
from railsim.fabric.cluster import Cluster
from railsim.fabric.graph import Fabric, Zone
from railsim.fabric.partition import Partition
from railsim.fabric.topologies.domains import gpu_columns
from railsim.fabric.topologies.link_tables import NumberedNodes

# The kind of a link, indexed by how many of its two ends are switches.
_KINDS = ("gpu-gpu", "gpu-switch", "switch-switch")


class Edge(NamedTuple):
    src: str
    dst: str
    bandwidth: float
    latency: float


def graph_cluster(
    name: str,
    edges: Sequence[Edge] | pl.DataFrame,
    like: str | hardware.Domain,
    notes: tuple[str, ...] = (),
) -> Cluster:
    """Makes a cluster in which the whole graph is one domain, with the GPU model of `like`."""
    table = pl.DataFrame(edges, schema=Edge._fields, orient="row")
    nodes = NumberedNodes.of(table)
    src = nodes.src
    dst = nodes.dst
    n_gpus = nodes.n_gpus
    if (missing := np.setdiff1d(np.arange(n_gpus), np.append(src, dst))).size:
        raise InputError(
            f"There is a gpu{n_gpus - 1}, but no link of gpu{missing[0]}. "
            "Number the GPUs from 0, with no gaps."
        )
    bandwidth = table["bandwidth"].cast(pl.Float64).to_numpy()
    latency = table["latency"].cast(pl.Float64).to_numpy()
    ports = np.maximum(*(np.bincount(ends, minlength=nodes.n_nodes) for ends in (src, dst)))
    domain = hardware.domain(
        like,
        size=n_gpus,
        nics=n_gpus,
        hb_bandwidth=np.bincount(src, bandwidth, n_gpus)[:n_gpus].min() or bandwidth.min(),
        meshed=False,
        switch_reduces=False,
    )
    fabric = Fabric(
        **gpu_columns(hardware.domain(domain, host_size=n_gpus), n_gpus),
        pxn=np.zeros(n_gpus, np.bool_),
        tier=np.zeros(nodes.n_nodes, np.int64),
        switch_of=np.maximum(np.arange(nodes.n_nodes) - n_gpus, -1),
        radix=ports[n_gpus:],
        src=src,
        dst=dst,
        nominal=bandwidth,
        bandwidth=bandwidth,
        latency=latency,
        zone=np.full(len(src), Zone.INSIDE, np.int64),
        kind=ints(src >= n_gpus) + (dst >= n_gpus),
        kind_names=_KINDS,
        given_names=nodes.names,
    )
    partition = Partition(name, domain, notes=notes)
    return Cluster(name=name, fabric=fabric, partitions=(partition,), as_written=True)
