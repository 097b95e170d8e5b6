"""Counts the switches, cables and transceivers of a fabric, and prices each kind."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from railsim._base.columns import Ints
from railsim._base.units import format_gigabits
from railsim.fabric import Fabric
from railsim.fabric.graph import tier_name
from railsim.fabric.partition import Partition
from railsim.pricing.border import BorderNetwork
from railsim.pricing.cabling import Medium, cables_of, switch_family
from railsim.pricing.prices import Prices, price_list

# A transceiver has eight lanes, so at most eight links can share it.
_LANES = 8
_SHORT_SINGLE_MODE = (
    "assumed: on a short link, a single-mode transceiver costs as much as a multi-mode transceiver"
)
CO_PACKAGED = ", with co-packaged optics"
"""The end of the `item` text of a switch that has co-packaged optics."""


class BillLine(NamedTuple):
    """A line of a bill."""

    part: str
    where: str
    """The tier of a switch, or the kind of link that a cable or a transceiver is on."""
    speed: float
    quantity: int
    unit_dollars: float
    unit_watts: float
    source: str
    item: str
    """A description of the part to order."""
    length: float | None = None


def items_of(fabric: Fabric, prices: Prices, optical: bool = False) -> list[BillLine]:
    """Lists a fabric's bill. With `optical`, NICs' cables pass an optical circuit switch."""
    cables = cables_of(fabric, prices, optical)
    items = [
        *_switches(fabric, cables["link"].to_numpy(), prices),
        *_cables(fabric, cables, prices),
    ]
    unit_price = (prices.optical.dollars, prices.optical.watts, prices.optical.source)
    return items + [
        BillLine(
            "optical port",
            "nic",
            speed,
            2 * count,
            *unit_price,
            "port of an optical circuit switch",
        )
        for speed, count in _counted(cables.filter("is_switched").select("speed"))
    ]


def border_items(partitions: Sequence[Partition], prices: Prices) -> Iterator[BillLine]:
    """Lists the border's bill: each partition's ports and cables, and the Clos between them."""
    border = BorderNetwork.of(partitions, prices)
    clos = border.clos

    def cable(speed: float, count: int) -> BillLine:
        if border.medium == Medium.COPPER:
            return _copper("border", speed, None, count, prices)
        ends = 1 if border.is_co_packaged else 2
        return _transceiver(
            "border", speed, border.medium, False, ends * count, prices, says_mode=False
        )

    for partition in partitions:
        port, count = prices.at(partition.domain.nic_bandwidth), partition.border_cables
        unit_price = (port.switch_dollars, port.switch_watts, port.source)
        yield BillLine(
            "port", "edge", port.speed, count, *unit_price, f"{_short(port.speed)} switch port"
        )
        yield cable(port.speed, count)
    count = sum(tier.switches for tier in clos.tiers)
    yield _switch("border", border.speed, clos.radix(0), count, prices, border.family)
    if not border.is_co_packaged:
        for level in range(len(clos.tiers) - 1):
            yield cable(border.speed, len(clos.cables(level)[0]))


def _switches(fabric: Fabric, links: Ints, prices: Prices) -> Iterator[BillLine]:
    """Lists the switches at the ends of the billed `links`, by tier, speed and radix."""
    # Nodes that are not switches have the row −1, so they land in a spare last entry.
    tier, is_billed = np.zeros((2, len(fabric.radix) + 1), np.int64)
    tier[fabric.switch_of] = fabric.tier
    for ends in (fabric.src, fabric.dst):
        is_billed[fabric.switch_of[ends[links]]] = 1
    switches = pl.DataFrame({"tier": tier[:-1], "speed": fabric.port_speed, "radix": fabric.radix})
    for level, speed, radix, count in _counted(switches.filter(is_billed[:-1] > 0)):
        yield _switch(tier_name(level), speed, radix, count, prices, switch_family(fabric))


def _switch(
    where: str, speed: float, radix: int, count: int, prices: Prices, family: str | None
) -> BillLine:
    """Prices switches as a model from the list, or by their ports if no model fits."""
    if model := prices.model_for(radix, speed, family):
        name = f"{model.name} switch, {model.ports} × {_short(model.speed)}"
        if model.co_packaged:
            name += CO_PACKAGED
        return BillLine(
            "switch", where, speed, count, model.dollars, model.watts, model.source, name
        )
    port = prices.at(speed)
    unit_price = (radix * port.switch_dollars, radix * port.switch_watts, port.source)
    name = f"switch, {radix} × {_short(speed)}"
    if example := price_list("shop").model_for(radix, speed, family):
        name += f", such as {example.name}"
    return BillLine("switch", where, speed, count, *unit_price, name)


def _cables(fabric: Fabric, cables: pl.DataFrame, prices: Prices) -> Iterator[BillLine]:
    """Lists the copper cables, the transceivers and the fibres of each kind of link."""
    cable_types = cables.select("kind", "speed", "medium", "length")
    is_copper = pl.col("medium") == Medium.COPPER
    copper = _counted(cable_types.filter(is_copper))
    fibres = _counted(cable_types.filter(~is_copper)) if prices.floor else []
    transceivers = _transceivers(fabric, cables, prices)
    says_mode = prices.floor is not None
    for number, where in enumerate(fabric.kind_names):
        for kind, speed, _, metres, count in copper:
            if kind == number:
                yield _copper(where, speed, metres, count, prices)
        for kind, speed, medium, is_long, count in transceivers:
            if kind == number:
                yield _transceiver(
                    where, speed, Medium(medium), is_long, count, prices, says_mode=says_mode
                )
        for kind, speed, medium, metres, count in fibres:
            if kind == number:
                unit_price = (metres * prices.fibre_dollars, 0.0, prices.fibre_source)
                name = f"{Medium(medium).label} fibre, {metres:g} m"
                yield BillLine("fibre", where, speed, count, *unit_price, name, metres)


def _transceivers(fabric: Fabric, cables: pl.DataFrame, prices: Prices) -> list[tuple[Any, ...]]:
    """Counts the transceivers. Each row is a kind, a speed, a medium, `is_long` and the count.

    With `breakout`, links of the same type at one switch or one host share transceivers.
    """
    type_columns = ["kind", "speed", "medium", "is_long"]
    if prices.breakout is None:
        counts = cables.group_by(type_columns).agg(
            len=pl.sum("src_transceiver") + pl.sum("dst_transceiver")
        )
        return counts.filter(pl.col("len") > 0).sort(type_columns).rows()
    links = cables["link"].to_numpy()
    # A device is a switch, by its row, or a host, by a negative number.
    device = fabric.switch_of.copy()
    device[: fabric.n_gpus] = -1 - fabric.host_of
    ends = pl.concat(
        cables.select(*type_columns, device=device[nodes[links]]).filter(
            cables[f"{end}_transceiver"]
        )
        for end, nodes in (("src", fabric.src), ("dst", fabric.dst))
    )
    links_per_transceiver = (prices.breakout / pl.col("speed") + 1e-9).floor().clip(1, _LANES)
    return (
        ends.group_by(ends.columns)
        .len()
        .with_columns(
            len=(pl.col("len") / links_per_transceiver).ceil().cast(pl.Int64),
            speed=pl.col("speed") * links_per_transceiver,
        )
        .group_by(type_columns)
        .agg(pl.col("len").sum())
        .sort(type_columns)
        .rows()
    )


def _transceiver(
    where: str,
    speed: float,
    medium: Medium,
    is_long: bool,
    count: int,
    prices: Prices,
    *,
    says_mode: bool,
) -> BillLine:
    """Prices transceivers. With `says_mode`, the item's name says multi-mode where it is.

    Only a long link pays `single_mode_factor`, even where a short link is single-mode too.
    """
    port = prices.at(speed)
    is_single_mode = medium == Medium.SINGLE_MODE
    dollars = port.transceiver_dollars * (prices.single_mode_factor if is_long else 1)
    source = _SHORT_SINGLE_MODE if is_single_mode and not is_long else port.source
    mode = f"{medium.label} " if says_mode or is_single_mode else ""
    name = f"{_short(speed)} {mode}transceiver"
    return BillLine(
        "transceiver", where, speed, count, dollars, port.transceiver_watts, source, name
    )


def _copper(where: str, speed: float, metres: float | None, count: int, prices: Prices) -> BillLine:
    port = prices.at(speed)
    name = f"{_short(speed)} copper cable" + (f", {metres:g} m" if metres else "")
    unit_price = (port.copper_dollars, port.copper_watts, port.copper_source)
    return BillLine("copper cable", where, speed, count, *unit_price, name, metres)


def _short(speed: float) -> str:
    """Writes a speed as in a part's name, such as "400G"."""
    return format_gigabits(speed, "G")


def _counted(table: pl.DataFrame) -> list[tuple[Any, ...]]:
    """Returns the distinct rows of a table, sorted, each with its count appended."""
    return table.group_by(table.columns).len().sort(table.columns).rows()
