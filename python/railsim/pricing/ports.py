"""Numbers the ports that cables plug into."""

import numpy as np
import polars as pl

from railsim._base.columns import Bools, Floats, Ints

_ROUNDING = 1e-9


def number_ports(device: Ints, peer: Ints, is_uplink: Bools, share: Floats) -> pl.DataFrame:
    """Returns a table with the `port` and the `lane` of each cable end. Both count from 0.

    `share` is the share of a port that an end takes. An end that takes a whole port has no lane. A
    device's ports are filled in this order: full-speed downlinks, slower downlinks, slower uplinks
    and full-speed uplinks, each sorted by `peer`. The slower links are adjacent, so at most one
    port is part-filled, and the device uses as many ports as `Fabric.ports_used` counts.

    Example:
        A switch with ports of 800G has three downlinks of 400G and two uplinks of 800G.

        >>> is_uplink = np.array([False, False, False, True, True])
        >>> share = np.array([0.5, 0.5, 0.5, 1.0, 1.0])
        >>> number_ports(np.zeros(5, int), np.arange(5), is_uplink, share).rows()
        [(0, 0), (0, 1), (1, 0), (2, None), (3, None)]
    """
    is_whole = share > 1 - _ROUNDING
    order = np.lexsort((peer, -share, is_whole == is_uplink, is_uplink, device))
    ends = pl.DataFrame({"device": device, "share": share, "is_whole": is_whole})[order]
    # A link starts where the links before it end. A whole link skips a port that is part-filled.
    start = (pl.col("share").cum_sum() - pl.col("share")).over("device")
    rounded_up = (start - _ROUNDING).ceil()
    rounded_down = (start + _ROUNDING).floor()
    port = pl.when("is_whole").then(rounded_up).otherwise(rounded_down).cast(pl.Int64)
    row = pl.int_range(pl.len())
    device_and_port = pl.col("device", "port")
    first_of_port = pl.when(
        pl.any_horizontal(device_and_port.ne_missing(device_and_port.shift()))
    ).then(row)
    lane = pl.when(~pl.col("is_whole")).then(row - first_of_port.forward_fill())
    return ends.with_columns(port=port).select("port", lane=lane)[np.argsort(order)]
