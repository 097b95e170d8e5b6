"""Which cables of a fabric are paid for, how long each is, and what it is made of."""

from enum import IntEnum

import numpy as np
import polars as pl

from railsim._base.columns import Bools
from railsim.fabric import Fabric
from railsim.fabric.topologies.servers import server_size, within_servers
from railsim.pricing.prices import Prices


class Medium(IntEnum):
    COPPER = 0
    MULTI_MODE = 1
    SINGLE_MODE = 2

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", "-")


def cables_of(fabric: Fabric, prices: Prices, optical: bool) -> pl.DataFrame:
    """Lists the cables that are paid for, from which the bill and the cable list are made.

    The columns are `link`, `kind` (an index into `kind_names`), `speed`, `length`, `medium` and:

    - `is_long`: the cable is too long for multi-mode fibre. Without a floor plan, no cable is.
    - `is_switched`: the cable passes an optical circuit switch, as NICs' cables do with `optical`.
    - `src_transceiver` and `dst_transceiver`: that end of the cable needs a transceiver.
    """
    links = np.flatnonzero(_is_billed(fabric))
    src = fabric.src[links]
    dst = fabric.dst[links]
    kind = fabric.kind[links]
    is_switched = (np.minimum(src, dst) < fabric.n_gpus) & optical
    is_copper = np.isin(fabric.kind_names, [*prices.copper])[kind]
    if fabric.copper is not None:
        is_copper |= fabric.copper[links]
    length = None
    is_long = np.zeros(len(links), np.bool_)
    if floor := prices.floor:
        length = floor.lengths(fabric, links)
        is_copper |= length <= floor.copper_reach
        is_long = length > floor.multi_mode_reach
    # Co-packaged optics are single-mode, and leave the switch no cage for a copper cable.
    has_optics = _has_optics(fabric, prices)
    meets_optics = has_optics[src] | has_optics[dst]
    is_copper &= ~(is_switched | meets_optics)
    medium = np.full(len(links), Medium.MULTI_MODE, np.int8)
    medium[is_long | meets_optics] = Medium.SINGLE_MODE
    medium[is_copper] = Medium.COPPER
    return pl.DataFrame({"link": links}).with_columns(
        kind=kind,
        speed=fabric.nominal[links],
        length=pl.lit(length, pl.Float64),
        medium=medium,
        is_long=is_long,
        is_switched=is_switched,
        src_transceiver=~(is_copper | has_optics[src]),
        dst_transceiver=~(is_copper | has_optics[dst]),
    )


def switch_family(fabric: Fabric) -> str | None:
    """Returns the family of switch that the technology needs, or None if any will do."""
    return fabric.technology.switches if fabric.technology else None


def _has_optics(fabric: Fabric, prices: Prices) -> Bools:
    """Marks the nodes that are switches with co-packaged optics."""
    of_switch = np.zeros(len(fabric.radix) + 1, np.bool_)
    if prices.co_packaged:
        for radix, speed in set(
            zip(fabric.radix.tolist(), fabric.port_speed.tolist(), strict=True)
        ):
            alike = np.flatnonzero((fabric.radix == radix) & (fabric.port_speed == speed))
            of_switch[alike] = prices.is_co_packaged(radix, speed, switch_family(fabric))
    return of_switch[fabric.switch_of]


def _is_billed(fabric: Fabric) -> Bools:
    """Marks one link of each cable outside the servers. A one-way link counts as a cable."""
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
