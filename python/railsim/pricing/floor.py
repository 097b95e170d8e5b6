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
    in_rack: float
    """The length of a cable within one rack."""
    risers: float
    """What a cable between racks needs to reach the trays and come down again."""
    copper_reach: float
    multi_mode_reach: float
    racks_per_row: int | None = None
    """By default, as many as make the hall square."""

    def lengths(self, fabric: Fabric, links: Ints) -> Floats:
        """The shortest cable in stock for each link. Cables run along the rows and across them."""
        rack, x, y = self._places(fabric, links)
        src, dst = fabric.src[links], fabric.dst[links]
        apart = np.abs(x[src] - x[dst]) + np.abs(y[src] - y[dst]) + self.risers
        needed = np.where((rack[src] == rack[dst]) & (rack[src] != _NO_RACK), self.in_rack, apart)
        in_stock = np.append(_STOCK_LENGTHS, np.nan)[np.searchsorted(_STOCK_LENGTHS, needed - 1e-9)]
        return floats(np.where(np.isnan(in_stock), np.ceil(needed / 500) * 500, in_stock))

    def _places(self, fabric: Fabric, links: Ints) -> tuple[Ints, Floats, Floats]:
        """Each node's rack and position. A switch stands amid what hangs from it.

        It is in a rack of GPUs only if it serves no other.
        """
        gpus, nodes = fabric.n_gpus, fabric.n_nodes
        rack, (x, y) = np.full(nodes, _NO_RACK), np.zeros((2, nodes))
        rack[:gpus] = np.arange(gpus) // self._per_rack(int(fabric.gpus_by_domain.lengths[0]))
        square = math.ceil(math.sqrt((rack.max() + 1) * self.row_pitch / self.rack_width))
        row, place = np.divmod(rack[:gpus], self.racks_per_row or square)
        x[:gpus], y[:gpus] = place * self.rack_width, row * self.row_pitch
        ends = np.array([fabric.src[links], fabric.dst[links]])
        ends, is_placed = np.hstack([ends, ends[::-1]]), np.arange(nodes) < gpus
        while (reaching := is_placed[ends[0]] & ~is_placed[ends[1]]).any():
            below, above = ends[:, reaching]
            count = np.bincount(above, minlength=nodes)
            new = np.flatnonzero(count)
            for axis in (x, y):
                axis[new] = sum_by_bin(above, axis[below], nodes)[new] / count[new]
            rack[above] = rack[below]
            rack[above[rack[above] != rack[below]]] = _NO_RACK
            is_placed[new] = True
        return rack, x, y

    def _per_rack(self, domain_size: int) -> int:
        """A rack holds whole domains, unless one is too large for any rack."""
        if domain_size > _LARGEST_RACK:
            return self.gpus_per_rack
        return max(self.gpus_per_rack // domain_size, 1) * domain_size
