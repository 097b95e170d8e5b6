"""The list that an installer needs: each cable's ends, ports, length and medium."""

from dataclasses import replace

import numpy as np
import polars as pl

from railsim._base.columns import Bools, Floats, Ints
from railsim.fabric import Cluster, Fabric
from railsim.fabric.border import link_rows
from railsim.fabric.graph import tier_name
from railsim.fabric.topologies.wiring import wire
from railsim.pricing.border import BorderNetwork
from railsim.pricing.cabling import Medium, cables_of
from railsim.pricing.ports import number_ports
from railsim.pricing.prices import Prices, price_list

_ENDS = ("src", "src_port", "src_lane", "dst", "dst_port", "dst_lane")
_COLUMNS = (*_ENDS, "kind", "speed", "length", "medium", "link")


def cable_list(cluster: Cluster, prices: Prices, optical: bool) -> pl.DataFrame:
    """Makes the table of `Cost.cables`."""
    prices = _with_a_floor(prices)
    if cluster.border:
        fabrics = [wire(partition.design) for partition in cluster.partitions if partition.design]
    else:
        fabrics = [cluster.fabric]
    tables = []
    for fabric, rows in zip(fabrics, link_rows(fabrics, cluster.fabric), strict=True):
        cables = cables_of(fabric, prices, optical)
        links = cables["link"].to_numpy()
        ports = _ports(fabric, links, shares_ports=not cluster.as_written)
        tables.append(_named(cables.with_columns(*ports, link=rows[links]), cluster))
    if cluster.border:
        tables.append(_border_cables(cluster, prices))
    labels = {medium.value: medium.label for medium in Medium}
    return pl.concat(
        table.with_columns(pl.col("medium").replace_strict(labels, return_dtype=pl.String)).select(
            _COLUMNS
        )
        for table in tables
    ).select(pl.int_range(pl.len()).alias("cable"), *_COLUMNS)


def _with_a_floor(prices: Prices) -> Prices:
    """Gives a price list without a floor plan the shop's plan, so that cables have lengths.

    Short cables do not turn into copper, because the list's bill pays for them as optical.
    """
    floor = price_list("shop").floor
    if prices.floor or not floor:
        return prices
    return replace(prices, floor=replace(floor, copper_reach=0.0))


def _named(cables: pl.DataFrame, cluster: Cluster) -> pl.DataFrame:
    """Adds the names of each cable's two ends and of its kind."""
    fabric = cluster.fabric
    links = cables["link"].to_numpy()
    return cables.with_columns(
        src=fabric.node_names.gather(fabric.src[links]),
        dst=fabric.node_names.gather(fabric.dst[links]),
        kind=pl.Series(fabric.kind_names).gather(fabric.kind[links]),
    )


def _ports(fabric: Fabric, links: Ints, *, shares_ports: bool) -> pl.DataFrame:
    """Numbers the ports at both ends of these links.

    Isolated rails on one switch are separate nodes, but they are one device with one set of ports.
    With `shares_ports`, a slower link takes only part of a port.
    """
    node = np.append(fabric.src[links], fabric.dst[links])
    peer = np.append(fabric.dst[links], fabric.src[links])
    switch = fabric.switch_of[node]
    share = np.ones(len(node))
    if shares_ports:
        sent = fabric.nominal[np.append(links, fabric.reverse[links])]
        at_a_switch = switch >= 0
        share[at_a_switch] = sent[at_a_switch] / fabric.port_speed[switch[at_a_switch]]
    is_uplink = (peer >= fabric.n_gpus) & (fabric.tier[peer] >= fabric.tier[node])
    device = np.where(switch >= 0, fabric.n_nodes + switch, node)
    # Ports are sorted by node before peer, so each rail of a shared switch gets consecutive ports.
    return _ports_at_both_ends(device, node * fabric.n_nodes + peer, is_uplink, share)


def _ports_at_both_ends(device: Ints, peer: Ints, is_uplink: Bools, share: Floats) -> pl.DataFrame:
    """Returns the port and the lane at each end of each cable.

    Each argument lists the source ends of all the cables, and then their destination ends.
    """
    ends = number_ports(device, peer, is_uplink, share)
    n_cables = len(device) // 2
    at_src = ends[:n_cables].rename(lambda name: f"src_{name}")
    at_dst = ends[n_cables:].rename(lambda name: f"dst_{name}")
    return at_src.hstack(at_dst)


def _border_cables(cluster: Cluster, prices: Prices) -> pl.DataFrame:
    """Lists the cables from each partition's edge, and then the cables in the border's Clos."""
    fabric = cluster.fabric
    border = BorderNetwork.of(cluster.partitions, prices)
    clos = border.clos
    uplinks, _ = fabric.border_links.T
    names = fabric.node_names.gather(fabric.src[uplinks]).to_list()
    names += _border_switches(border, fabric.node_names[int(fabric.dst[uplinks[0]])])
    first_of_tier = len(uplinks) + np.cumsum([0, *(tier.switches for tier in clos.tiers)])
    edge = np.repeat(
        np.arange(len(uplinks)), [partition.border_cables for partition in cluster.partitions]
    )
    tiers = [(edge, first_of_tier[0] + clos.leaf_of(np.arange(len(edge))))]
    for level in range(len(clos.tiers) - 1):
        lower, upper = clos.cables(level)
        tiers.append((first_of_tier[level] + lower, first_of_tier[level + 1] + upper))
    src, dst = (np.concatenate(ends) for ends in zip(*tiers, strict=True))
    device = np.append(src, dst)
    peer = np.append(dst, src)
    n_inside_clos = len(src) - len(edge)
    speeds = np.array([partition.domain.nic_bandwidth for partition in cluster.partitions])
    return _ports_at_both_ends(device, peer, peer > device, np.ones(len(device))).with_columns(
        src=pl.Series(names).gather(src),
        dst=pl.Series(names).gather(dst),
        kind=pl.lit("border"),
        speed=np.append(speeds[edge], np.full(n_inside_clos, border.speed)),
        length=pl.lit(None, pl.Float64),
        medium=border.medium.value,
        link=pl.Series(uplinks[edge]).extend_constant(None, n_inside_clos),
    )


def _border_switches(border: BorderNetwork, name: str) -> list[str]:
    """Names the border's switches: `name` if there is one, or such as `border9.leaf0`."""
    tiers = border.clos.tiers
    if len(tiers) == 1:
        return [name]
    levels = [level for level, tier in enumerate(tiers, start=1) for _ in range(tier.switches)]
    return [f"{name}.{tier_name(level)}{number}" for number, level in enumerate(levels)]
