"""A floor plan of racks and rows, which gives each cable a length."""

import math
from dataclasses import dataclass

import numpy as np

from railsim._base.columns import Floats, Ints, floats, sum_by_bin
from railsim.fabric import Fabric

_STOCK_LENGTHS = floats([1, 2, 3, 5, 10, 20, 30, 50, 100, 200, 500])
_LARGEST_RACK = 72
_NO_RACK = -1


@dataclass(frozen=True)
class Floor:
    """Racks stand in rows, in the order of their GPUs. Lengths are in metres."""

    gpus_per_rack: int
    rack_width: float
    row_pitch: float
    """The distance from one row of racks to the next."""
    in_rack: float
    """The length of a cable within one rack."""
    risers: float
    """The extra length that a cable between racks needs, to go up to the trays and back down."""
    copper_reach: float
    """The longest cable that is made of copper."""
    multi_mode_reach: float
    """The longest cable that is multi-mode fibre. A longer cable is single-mode."""
    racks_per_row: int | None = None
    """The number of racks in a row. None means as many as make the hall square."""

    def lengths(self, fabric: Fabric, links: Ints) -> Floats:
        """Returns the shortest stock length that suits each link.

        Cables run along the rows and across them, never diagonally. Beyond the longest stock
        length, they come in multiples of 500 m.
        """
        rack, x, y = self._places(fabric, links)
        src = fabric.src[links]
        dst = fabric.dst[links]
        apart = np.abs(x[src] - x[dst]) + np.abs(y[src] - y[dst]) + self.risers
        is_in_one_rack = (rack[src] == rack[dst]) & (rack[src] != _NO_RACK)
        needed = np.where(is_in_one_rack, self.in_rack, apart)
        in_stock = np.append(_STOCK_LENGTHS, np.nan)[np.searchsorted(_STOCK_LENGTHS, needed - 1e-9)]
        return floats(np.where(np.isnan(in_stock), np.ceil(needed / 500) * 500, in_stock))

    def _places(self, fabric: Fabric, links: Ints) -> tuple[Ints, Floats, Floats]:
        """Returns each node's rack, and its positions along the rows and across them.

        A switch stands at the mean position of the nodes below it. It is inside a rack of GPUs only
        if it serves no other rack.
        """
        gpus = fabric.n_gpus
        nodes = fabric.n_nodes
        rack = np.full(nodes, _NO_RACK)
        x, y = np.zeros((2, nodes))
        rack[:gpus] = np.arange(gpus) // self._per_rack(int(fabric.gpus_by_domain.lengths[0]))
        racks_if_square = math.ceil(math.sqrt((rack.max() + 1) * self.row_pitch / self.rack_width))
        row, place = np.divmod(rack[:gpus], self.racks_per_row or racks_if_square)
        x[:gpus] = place * self.rack_width
        y[:gpus] = row * self.row_pitch
        near = np.append(fabric.src[links], fabric.dst[links])
        far = np.append(fabric.dst[links], fabric.src[links])
        is_placed = np.arange(nodes) < gpus
        # Each round places the switches that are one cable away from the nodes already placed.
        while (reaching := is_placed[near] & ~is_placed[far]).any():
            below = near[reaching]
            above = far[reaching]
            count = np.bincount(above, minlength=nodes)
            new = np.flatnonzero(count)
            for axis in (x, y):
                axis[new] = sum_by_bin(above, axis[below], nodes)[new] / count[new]
            rack[above] = rack[below]
            rack[above[rack[above] != rack[below]]] = _NO_RACK
            is_placed[new] = True
        return rack, x, y

    def _per_rack(self, domain_size: int) -> int:
        """Returns the GPUs in a rack, which holds whole domains unless they are too large."""
        if domain_size > _LARGEST_RACK:
            return self.gpus_per_rack
        return max(self.gpus_per_rack // domain_size, 1) * domain_size
