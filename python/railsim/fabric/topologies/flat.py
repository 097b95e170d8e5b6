"""Networks with no up and down: the torus, the dragonfly and ZCube."""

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
from railsim._base.errors import InputError
from railsim._base.units import parse_bandwidth, parse_time
from railsim.fabric.cluster import Cluster
from railsim.fabric.partition import Graph
from railsim.fabric.topologies.builders import per_tier
from railsim.fabric.topologies.design import by_tier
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
    """GPUs on a grid that wraps around, each linked to its neighbours. One side makes a ring.

    Args:
        shape: the GPUs along each side. The last side varies fastest in a GPU's number.
        bandwidth: of a link in one direction; a tuple has one for each side.
        domain: by default each H100 stands alone. With a domain, `shape` counts domains, and each
            rail is a torus of its own.
    """
    unit = hardware.domain("dgx-h100", size=1) if domain is None else hardware.domain(domain)
    sides = by_tier(per_tier("shape", shape, whole_number))
    rates = per_tier("bandwidth", bandwidth, parse_bandwidth)
    if isinstance(rates, tuple) and len(rates) != len(sides):
        raise InputError(
            f"bandwidth has {len(rates)} figures. Give one, or {len(sides)}: one a side."
        )
    if math.prod(sides) < 2:
        raise InputError(f"shape={sides} has nothing to link. Use a side of 2 or more.")
    gpus = whole_domains("gpus", math.prod(sides) * unit.size, unit)
    refuse_too_many_links(2 * gpus * len(sides))
    grid, cables = np.arange(gpus).reshape(*sides, unit.size), []
    for axis, rate in enumerate(np.broadcast_to(rates, len(sides))):
        # On a side of two, the way around is the same cable.
        places = np.arange(sides[axis] - (sides[axis] <= 2))
        near, far = (grid.take(at, axis, mode="wrap") for at in (places, places + 1))
        cables.append(_cables("gpu", near, "gpu", far, rate))
    options = {"shape": sides, "bandwidth": rates, "latency": latency, "relay": relay}
    label = f"{'×'.join(map(str, sides))} torus" if sides[1:] else f"ring of {sides[0]}"
    cluster = _cluster("torus", cables, unit, label if name is None else name, options)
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
    """Groups of switches, each a full mesh, with cables from every group to every other.

    Args:
        switches, gpus: the switches of a group, and the GPUs on a switch.
        global_links: a switch's cables to other groups; by default as many as it has GPUs.
        global_bandwidth: of those, if not a NIC's like all other links.
    """
    unit, groups = hardware.domain(domain), whole_number("groups", groups, least=2)
    switches, gpus = whole_number("switches", switches), whole_number("gpus", gpus)
    outer = gpus if global_links is None else whole_number("global_links", global_links)
    rate = unit.nic_bandwidth
    far_rate = (
        rate if global_bandwidth is None else parse_bandwidth("global_bandwidth", global_bandwidth)
    )
    gpu = np.arange(whole_domains("groups × switches × gpus", groups * switches * gpus, unit))
    refuse_too_many_links(groups * switches * (2 * gpus + switches + outer))
    if (ports := switches * outer) < groups - 1:
        raise InputError(
            f"A group has {ports} global links, too few to reach {groups - 1} others. Use "
            f"global_links={-(-(groups - 1) // switches)}, or at most {ports + 1} groups."
        )
    first = np.arange(groups)[:, None] * switches
    low, high = np.triu_indices(switches, k=1)
    near, far = _global_ports(groups, ports)
    cables = [
        _cables("gpu", gpu, "switch", gpu // gpus, rate),
        _cables("switch", first + low, "switch", first + high, rate),
        _cables("switch", near // outer, "switch", far // outer, far_rate),
    ]
    options: dict[str, Any] = {"groups": groups, "switches": switches, "gpus": gpus, "relay": relay}
    options |= {"global_links": outer, "global_bandwidth": far_rate}
    cluster = _cluster("dragonfly", cables, unit, "dragonfly" if name is None else name, options)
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
    """ZCube(n, 2): n × n GPUs, with a switch for each row and each column of them.

    Each NIC is split into a port to its row, in copper, and one to its column. Every row's switch
    is cabled to every column's.
    """
    unit, n = hardware.domain(domain), whole_number("n", n, least=2)
    gpu = np.arange(whole_domains("n × n", n * n, unit))
    (row, column), rate = np.divmod(gpu, n), unit.nic_bandwidth / 2
    cables = [
        _cables("gpu", gpu, "row", row, rate, copper=True),
        _cables("gpu", gpu, "column", column, rate),
        _cables("row", row, "column", column, rate),
    ]
    options = {"n": n, "relay": relay}
    cluster = _cluster("zcube", cables, unit, "ZCube" if name is None else name, options)
    return cluster.with_technology(technology, queue_pairs=queue_pairs)


def _global_ports(groups: int, ports: int) -> tuple[Ints, Ints]:
    """The two ends of each cable between groups, where each group has so many ports in a row."""
    group, pair = np.arange(groups)[:, None], np.arange(ports // 2)
    other = (group + 1 + pair % (groups - 1)) % groups
    near, far = (group * ports + 2 * pair).ravel(), (other * ports + 2 * pair + 1).ravel()
    if ports % 2 == 0 or groups % 2:
        return near, far
    # The odd port goes to the group opposite.
    spare = np.arange(1, groups + 1).reshape(2, -1) * ports - 1
    return np.append(near, spare[0]), np.append(far, spare[1])


def _cables(
    low: str, lows: ArrayLike, high: str, highs: ArrayLike, bandwidth: float, copper: bool = False
) -> pl.DataFrame:
    """Cables between numbered nodes of two kinds."""
    return pl.DataFrame({"src": np.ravel(lows), "dst": np.ravel(highs)}).select(
        src=low + pl.col("src").cast(pl.String),
        dst=high + pl.col("dst").cast(pl.String),
        bandwidth=pl.lit(float(bandwidth)),
        copper=copper,
    )


def _cluster(
    network: str, cables: list[pl.DataFrame], domain: Domain, name: str, options: dict[str, Any]
) -> Cluster:
    """The cluster of these cables. It keeps its options, so that it is saved in a few lines."""
    if domain.nics < domain.size:
        raise InputError(
            f"A {network} links every GPU, and {domain.name} has {domain.nics} NICs for "
            f"{domain.size}. Use nics={domain.size}."
        )
    table = pl.concat(cables)
    if options.get("latency") is not None:
        options["latency"] = parse_time("latency", options["latency"])
        table = table.with_columns(latency=options["latency"])
    cluster = from_links(table, domain=domain, both_ways=True, relay=options["relay"], name=name)
    [partition] = cluster.partitions
    graph = Graph(partition.rails_meet, network=network, options=options)
    return replace(cluster, partitions=(replace(partition, graph=graph),))
