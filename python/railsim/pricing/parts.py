"""Counts the switches, cables and transceivers of a fabric, and prices each kind."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from railsim._base.columns import Bools, Ints
from railsim.fabric import Fabric
from railsim.fabric.graph import tier_name
from railsim.fabric.partition import Partition
from railsim.fabric.topologies.clos import Clos
from railsim.fabric.topologies.design import by_tier
from railsim.fabric.topologies.servers import server_size, within_servers
from railsim.hardware.technology import Technology, technology_of
from railsim.pricing.prices import Prices

# A transceiver has eight lanes, so no more links than that can share it.
_LANES = 8


class Item(NamedTuple):
    """A line of a bill."""

    part: str
    where: str
    speed: float
    quantity: int
    unit_dollars: float
    unit_watts: float
    source: str
    item: str
    """What to order."""
    length: float | None = None


def items_of(fabric: Fabric, prices: Prices, optical: bool = False) -> list[Item]:
    """With `optical`, each cable of a NIC passes an optical circuit switch."""
    links = np.flatnonzero(_is_billed(fabric))
    is_switched = (np.minimum(fabric.src, fabric.dst)[links] < fabric.n_gpus) & optical
    items = [*_switches(fabric, links, prices), *_cables(fabric, links, prices, is_switched)]
    unit = (prices.optical.dollars, prices.optical.watts, prices.optical.source)
    return items + [
        Item("optical port", "nic", speed, 2 * count, *unit, "port of an optical circuit switch")
        for speed, count in _counted(pl.DataFrame({"speed": fabric.nominal[links[is_switched]]}))
    ]


def border_items(partitions: Sequence[Partition], prices: Prices) -> Iterator[Item]:
    """The border's parts: each partition's cables, from ports of its own, and one more Clos."""
    designs = [one.design for one in partitions if one.design]
    radix = max(by_tier(design.radix)[-1] for design in designs)
    clos = Clos(sum(one.border_cables for one in partitions), (radix,))

    def cable(speed: float, count: int) -> Item:
        if "border" in prices.copper:
            return _copper("border", speed, None, count, prices)
        return _transceiver("border", speed, "", 2 * count, prices)

    for partition in partitions:
        port, count = prices.at(partition.domain.nic_bandwidth), partition.border_cables
        unit = (port.switch_dollars, port.switch_watts, port.source)
        yield Item("port", "edge", port.speed, count, *unit, f"{_short(port.speed)} switch port")
        yield cable(port.speed, count)
    speed = max(one.domain.nic_bandwidth for one in partitions)
    count, technology = sum(tier.switches for tier in clos.tiers), designs[0].technology
    yield _switch("border", speed, radix, count, prices, technology_of(technology))
    for level in range(len(clos.tiers) - 1):
        yield cable(speed, len(clos.cables(level)[0]))


def _is_billed(fabric: Fabric) -> Bools:
    """One link of each cable outside the servers, whether it is used both ways or one."""
    if fabric.is_outside.any():
        outside = fabric.is_outside
    elif size := server_size(fabric):
        outside = ~within_servers(fabric, size)
    else:
        # GPUs that are all linked to one another are one server.
        pairs = np.unique(
            fabric.src[fabric.direct_links] * fabric.n_gpus + fabric.dst[fabric.direct_links]
        )
        is_mesh = len(pairs) == fabric.n_gpus * (fabric.n_gpus - 1)
        outside = (np.maximum(fabric.src, fabric.dst) >= fabric.n_gpus) | (not is_mesh)
    if fabric.is_clos:
        return outside & (fabric.src < fabric.dst)
    return outside & (fabric.reverse >= np.arange(len(outside)))


def _switches(fabric: Fabric, links: Ints, prices: Prices) -> Iterator[Item]:
    tier, is_billed = np.zeros((2, len(fabric.radix) + 1), np.int64)
    tier[fabric.switch_of] = fabric.tier
    for ends in (fabric.src, fabric.dst):
        is_billed[fabric.switch_of[ends[links]]] = 1
    switches = pl.DataFrame({"tier": tier[:-1], "speed": fabric.port_speed, "radix": fabric.radix})
    for level, speed, radix, count in _counted(switches.filter(is_billed[:-1] > 0)):
        yield _switch(tier_name(level), speed, radix, count, prices, fabric.technology)


def _switch(
    where: str, speed: float, radix: int, count: int, prices: Prices, technology: Technology | None
) -> Item:
    """A model from the list, or else one that is paid for by its ports."""
    if model := prices.model_for(radix, speed, technology.switches if technology else None):
        name = f"{model.name} switch, {model.ports} × {_short(model.speed)}"
        return Item("switch", where, speed, count, model.dollars, model.watts, model.source, name)
    port = prices.at(speed)
    unit = (radix * port.switch_dollars, radix * port.switch_watts, port.source)
    return Item("switch", where, speed, count, *unit, f"switch, {radix} × {_short(speed)}")


def _cables(fabric: Fabric, links: Ints, prices: Prices, needs_fibre: Bools) -> Iterator[Item]:
    kind, floor = fabric.kind[links], prices.floor
    is_copper = np.isin(fabric.kind_names, [*prices.copper])[kind]
    is_copper |= fabric.copper is not None and fabric.copper[links]
    cables = pl.DataFrame({"kind": kind, "speed": fabric.nominal[links]})
    if floor:
        length = floor.lengths(fabric, links)
        is_copper |= length <= floor.copper_reach
        mode = np.where(length > floor.multi_mode_reach, 2, 1)
        cables = cables.with_columns(mode=mode, length=length)
    else:
        cables = cables.with_columns(mode=0, length=None)
    is_copper &= ~needs_fibre
    modes, lines = ("", "multi-mode ", "single-mode "), list[tuple[int, Item]]()
    for number, speed, _, metres, count in _counted(cables.filter(is_copper)):
        lines.append((number, _copper(fabric.kind_names[number], speed, metres, count, prices)))
    optical = cables.filter(~is_copper)
    for number, speed, mode, count in _transceivers(fabric, links[~is_copper], optical, prices):
        where = fabric.kind_names[number]
        lines.append((number, _transceiver(where, speed, modes[mode], count, prices)))
    for number, speed, mode, metres, count in _counted(optical) if floor else ():
        unit = (metres * prices.fibre_dollars, 0.0, prices.fibre_source)
        name = f"{modes[mode]}fibre, {metres:g} m"
        lines.append(
            (number, Item("fibre", fabric.kind_names[number], speed, count, *unit, name, metres))
        )
    return (item for _, item in sorted(lines, key=lambda line: line[0]))


def _transceivers(
    fabric: Fabric, links: Ints, cables: pl.DataFrame, prices: Prices
) -> list[tuple[Any, ...]]:
    """Their count by kind of link, speed and mode. Like links of a switch or a host share them."""
    cables = cables.drop("length")
    if prices.breakout is None:
        return [(*sort, 2 * count) for *sort, count in _counted(cables)]
    device = fabric.switch_of.copy()
    device[: fabric.n_gpus] = -1 - fabric.host_of
    ends = pl.concat(
        cables.with_columns(device=device[end[links]]) for end in (fabric.src, fabric.dst)
    )
    sharing = (prices.breakout / pl.col("speed") + 1e-9).floor().clip(1, _LANES)
    return (
        ends.group_by(ends.columns)
        .len()
        .with_columns(
            len=(pl.col("len") / sharing).ceil().cast(pl.Int64), speed=pl.col("speed") * sharing
        )
        .group_by(cables.columns)
        .agg(pl.col("len").sum())
        .sort(cables.columns)
        .rows()
    )


def _transceiver(where: str, speed: float, mode: str, count: int, prices: Prices) -> Item:
    port = prices.at(speed)
    dollars = port.transceiver_dollars * (prices.single_mode_factor if "single" in mode else 1)
    name = f"{_short(speed)} {mode}transceiver"
    return Item(
        "transceiver", where, speed, count, dollars, port.transceiver_watts, port.source, name
    )


def _copper(where: str, speed: float, metres: float | None, count: int, prices: Prices) -> Item:
    port = prices.at(speed)
    name = f"{_short(speed)} copper cable" + (f", {metres:g} m" if metres else "")
    unit = (port.copper_dollars, port.copper_watts, port.copper_source)
    return Item("copper cable", where, speed, count, *unit, name, metres)


def _short(speed: float) -> str:
    return f"{speed * 8 / 1e9:g}G"


def _counted(table: pl.DataFrame) -> list[tuple[Any, ...]]:
    return table.group_by(table.columns).len().sort(table.columns).rows()
