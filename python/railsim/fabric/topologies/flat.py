"""The builders of networks without tiers: the torus, the dragonfly and ZCube."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from railsim import hardware
from railsim._base.checks import whole_number
from railsim._base.choices import RelayRule, TechnologyName
from railsim._base.columns import Ints
from railsim._base.divisors import ceil_div
from railsim._base.errors import InputError
from railsim._base.units import parse_bandwidth, parse_time
from railsim.fabric.cluster import Cluster
from railsim.fabric.partition import GraphDescription
from railsim.fabric.topologies.builders import per_tier
from railsim.fabric.topologies.design import as_tuple
from railsim.fabric.topologies.domains import whole_domains
from railsim.fabric.topologies.tables import from_links, refuse_too_many_links
from railsim.hardware import Domain


def torus(
    shape: int | Sequence[int],
    *,
    bandwidth: float | str | Sequence[float | str],
    latency: float | str | None = None,
    domain: str | Domain | None = None,
    relay: RelayRule | None = None,
    name: str | None = None,
    technology: TechnologyName = "infiniband",
    queue_pairs: int | None = None,
) -> Cluster:
    """Builds a cluster of GPUs on a grid that wraps around, each linked to its neighbours.

    Args:
        shape: The number of GPUs along each side. A single number makes a ring. The last side
            varies fastest in the GPUs' numbers.
        bandwidth: The bandwidth of a link in one direction, in bytes per second or as text such as
            "50GB/s". A tuple gives a bandwidth for each side.
        latency: The latency of a link, in seconds or as text such as "1us". By default it is the
            domain's `nic_latency`.
        domain: A catalogue name or a `Domain`. With one, `shape` counts domains, and each rail is a
            separate torus. By default each point of the grid is a single H100.
        relay: Which GPUs of a domain may forward traffic onto another rail. "nccl" allows a rank on
            the sender's host, or else a framework in a separate phase. "domain" allows any GPU of
            the domain, "job" any GPU of the same job, and "none" no GPU. None means "nccl", except
            that `.ideal()` then uses "domain".
        name: The name that results show. By default it gives the shape, as in "4×4 torus".
        technology: "infiniband" sprays packets by each switch's queues. "roce" hashes each queue
            pair onto one path, and pauses congested links. "ultra_ethernet" sprays by feedback to
            the senders.
        queue_pairs: The number of queue pairs between two NIC ports, up to 256. By default it is as
            many as the software opens, which is 2 for NCCL and 24 for DeepEP.

    Returns:
        The cluster.

    Example:
        >>> grid = rs.torus((4, 4), bandwidth="50GB/s")
        >>> sorted(grid.links.filter(src="gpu0")["dst"])
        ['gpu1', 'gpu12', 'gpu3', 'gpu4']
    """
    domain = hardware.domain("dgx-h100", size=1) if domain is None else hardware.domain(domain)
    sides = as_tuple(per_tier("shape", shape, whole_number))
    rates = per_tier("bandwidth", bandwidth, parse_bandwidth)
    if isinstance(rates, tuple) and len(rates) != len(sides):
        raise InputError(
            f"bandwidth has {len(rates)} values, but the torus has {len(sides)} sides. "
            "Give a single value, or one for each side."
        )
    if math.prod(sides) < 2:
        raise InputError(f"shape={sides} has nothing to link. Use a side of 2 or more.")
    gpus = whole_domains("gpus", math.prod(sides) * domain.size, domain)
    refuse_too_many_links(2 * gpus * len(sides))
    grid = np.arange(gpus).reshape(*sides, domain.size)
    cables = []
    for axis, rate in enumerate(np.broadcast_to(rates, len(sides))):
        # A side of one or two GPUs needs no cable to wrap around.
        length = sides[axis]
        places = np.arange(length if length > 2 else length - 1)
        near, far = (grid.take(indices, axis, mode="wrap") for indices in (places, places + 1))
        cables.append(_cables("gpu", near, "gpu", far, rate))
    options = {"shape": sides, "bandwidth": rates, "latency": latency, "relay": relay}
    label = f"{'×'.join(map(str, sides))} torus" if len(sides) > 1 else f"ring of {sides[0]}"
    cluster = _cluster("torus", cables, domain, label if name is None else name, options)
    return cluster.with_technology(technology, queue_pairs=queue_pairs)


def dragonfly(
    groups: int,
    switches: int,
    gpus: int,
    *,
    global_links: int | None = None,
    global_bandwidth: float | str | None = None,
    domain: str | Domain = "dgx-h100",
    relay: RelayRule | None = None,
    name: str | None = None,
    technology: TechnologyName = "infiniband",
    queue_pairs: int | None = None,
) -> Cluster:
    """Builds a dragonfly: groups of fully meshed switches, with cables between all the groups.

    A dragonfly is built for detours, so try `routing="nonminimal"` in the calls that use it.

    Args:
        groups: The number of groups, at least 2.
        switches: The number of switches in each group.
        gpus: The number of GPUs on each switch. All the GPUs together must fill whole domains.
        global_links: The number of cables from each switch to other groups. By default it equals
            `gpus`.
        global_bandwidth: The bandwidth of a cable between groups, in bytes per second or as text
            such as "400Gb/s". By default it is a NIC's bandwidth, which all other cables have.
        domain: The server or rack, as a catalogue name or a `Domain`. It needs a NIC for each GPU.
        relay: Which GPUs of a domain may forward traffic onto another rail. "nccl" allows a rank on
            the sender's host, or else a framework in a separate phase. "domain" allows any GPU of
            the domain, "job" any GPU of the same job, and "none" no GPU. None means "nccl", except
            that `.ideal()` then uses "domain".
        name: The name that results show. The default is "dragonfly".
        technology: "infiniband" sprays packets by each switch's queues. "roce" hashes each queue
            pair onto one path, and pauses congested links. "ultra_ethernet" sprays by feedback to
            the senders.
        queue_pairs: The number of queue pairs between two NIC ports, up to 256. By default it is as
            many as the software opens, which is 2 for NCCL and 24 for DeepEP.

    Returns:
        The cluster.

    Raises:
        InputError: If a group has too few global links to reach every other group.

    Example:
        >>> cluster = rs.dragonfly(groups=4, switches=2, gpus=8)
        >>> cluster.n_gpus, len(cluster.switches)
        (64, 8)
    """
    domain = hardware.domain(domain)
    groups = whole_number("groups", groups, least=2)
    switches = whole_number("switches", switches)
    gpus = whole_number("gpus", gpus)
    global_per_switch = gpus if global_links is None else whole_number("global_links", global_links)
    rate = domain.nic_bandwidth
    global_rate = (
        rate if global_bandwidth is None else parse_bandwidth("global_bandwidth", global_bandwidth)
    )
    gpu = np.arange(whole_domains("groups × switches × gpus", groups * switches * gpus, domain))
    refuse_too_many_links(groups * switches * (2 * gpus + switches + global_per_switch))
    if (ports := switches * global_per_switch) < groups - 1:
        raise InputError(
            f"A group has {ports} global links, too few to reach {groups - 1} others. Use "
            f"global_links={ceil_div(groups - 1, switches)}, or at most {ports + 1} groups."
        )
    first_of_group = np.arange(groups)[:, None] * switches
    low, high = np.triu_indices(switches, k=1)
    near, far = _global_ports(groups, ports)
    cables = [
        _cables("gpu", gpu, "switch", gpu // gpus, rate),
        _cables("switch", first_of_group + low, "switch", first_of_group + high, rate),
        _cables(
            "switch", near // global_per_switch, "switch", far // global_per_switch, global_rate
        ),
    ]
    options: dict[str, Any] = {"groups": groups, "switches": switches, "gpus": gpus, "relay": relay}
    options |= {"global_links": global_per_switch, "global_bandwidth": global_rate}
    cluster = _cluster("dragonfly", cables, domain, "dragonfly" if name is None else name, options)
    return cluster.with_technology(technology, queue_pairs=queue_pairs)


def zcube(
    n: int,
    *,
    domain: str | Domain = "dgx-h100",
    relay: RelayRule | None = None,
    name: str | None = None,
    technology: TechnologyName = "infiniband",
    queue_pairs: int | None = None,
) -> Cluster:
    """Builds ZCube(n, 2): a grid of n × n GPUs, with a switch for each row and each column.

    Each NIC is split into two ports. One leads to its row's switch in copper, and the other to its
    column's switch. Every row's switch is cabled to every column's switch.

    Args:
        n: The number of GPUs on a side, at least 2. The n × n GPUs must fill whole domains.
        domain: The server or rack, as a catalogue name or a `Domain`. It needs a NIC for each GPU.
        relay: Which GPUs of a domain may forward traffic onto another rail. "nccl" allows a rank on
            the sender's host, or else a framework in a separate phase. "domain" allows any GPU of
            the domain, "job" any GPU of the same job, and "none" no GPU. None means "nccl", except
            that `.ideal()` then uses "domain".
        name: The name that results show. The default is "ZCube".
        technology: "infiniband" sprays packets by each switch's queues. "roce" hashes each queue
            pair onto one path, and pauses congested links. "ultra_ethernet" sprays by feedback to
            the senders.
        queue_pairs: The number of queue pairs between two NIC ports, up to 256. By default it is as
            many as the software opens, which is 2 for NCCL and 24 for DeepEP.

    Returns:
        The cluster.

    Example:
        >>> cluster = rs.zcube(8)
        >>> cluster.links.filter(src="gpu10", kind="nic")["dst"].to_list()
        ['row1', 'column2']
    """
    domain = hardware.domain(domain)
    n = whole_number("n", n, least=2)
    gpu = np.arange(whole_domains("n × n", n * n, domain))
    row, column = np.divmod(gpu, n)
    rate = domain.nic_bandwidth / 2
    cables = [
        _cables("gpu", gpu, "row", row, rate, copper=True),
        _cables("gpu", gpu, "column", column, rate),
        _cables("row", row, "column", column, rate),
    ]
    options = {"n": n, "relay": relay}
    cluster = _cluster("zcube", cables, domain, "ZCube" if name is None else name, options)
    return cluster.with_technology(technology, queue_pairs=queue_pairs)


def _global_ports(groups: int, ports: int) -> tuple[Ints, Ints]:
    """Returns the ports at the two ends of each cable between a dragonfly's groups.

    Each group has `ports` global ports, and all ports are numbered group by group. A group's
    even ports lead in turn to the groups after it, where they arrive at odd ports.
    """
    group = np.arange(groups)[:, None]
    pair = np.arange(ports // 2)
    other_group = (group + 1 + pair % (groups - 1)) % groups
    near = (group * ports + 2 * pair).ravel()
    far = (other_group * ports + 2 * pair + 1).ravel()
    if ports % 2 == 0 or groups % 2:
        return near, far
    # Each group has one port left over, which is cabled to the opposite group.
    first_half, second_half = np.arange(1, groups + 1).reshape(2, -1) * ports - 1
    return np.append(near, first_half), np.append(far, second_half)


def _cables(
    src_prefix: str,
    src_numbers: ArrayLike,
    dst_prefix: str,
    dst_numbers: ArrayLike,
    bandwidth: float,
    copper: bool = False,
) -> pl.DataFrame:
    """Makes a table of cables. A node's name is a prefix and a number, as in `gpu3`."""
    return pl.DataFrame({"src": np.ravel(src_numbers), "dst": np.ravel(dst_numbers)}).select(
        src=src_prefix + pl.col("src").cast(pl.String),
        dst=dst_prefix + pl.col("dst").cast(pl.String),
        bandwidth=pl.lit(float(bandwidth)),
        copper=copper,
    )


def _cluster(
    network: str, cables: list[pl.DataFrame], domain: Domain, name: str, options: dict[str, Any]
) -> Cluster:
    """Makes a cluster from cables. It keeps the builder's options, so its TOML file is short."""
    if domain.nics < domain.size:
        raise InputError(
            f"A {network} needs a NIC for each GPU, but {domain.name} has {domain.nics} NICs for "
            f"{domain.size} GPUs. Use nics={domain.size}."
        )
    table = pl.concat(cables)
    if options.get("latency") is not None:
        options["latency"] = parse_time("latency", options["latency"])
        table = table.with_columns(latency=options["latency"])
    cluster = from_links(table, domain=domain, both_ways=True, relay=options["relay"], name=name)
    [partition] = cluster.partitions
    graph = GraphDescription(partition.rails_meet, network=network, options=options)
    return replace(cluster, partitions=(replace(partition, graph=graph),))
