"""The stages that several algorithms share: inside each domain, and between domains.

Each spreads data. Its `mirrored()` sums data instead.
"""

from collections.abc import Callable

import numpy as np

from railsim._base.columns import Floats, Ragged
from railsim.collectives.algorithms.ring import Rings
from railsim.collectives.rank_grid import RankGrid
from railsim.schedules.sends import Sends, regions
from railsim.schedules.stages import Listed, LockStep, Ring
from railsim.schedules.traffic import Steps


def domain_bands(grid: RankGrid) -> Floats:
    """The edges of each domain's part of the second axis, by its number of ranks."""
    return grid.by_domain.offsets / grid.n_ranks


def shards(grid: RankGrid) -> Floats:
    """Each rank's own part of the data: its slice of its domain's band."""
    bands, domain = domain_bands(grid), grid.by_domain.row_of_value
    own = regions(grid.slices[:, 0], grid.slices[:, 1], bands[domain], bands[domain + 1])
    return own[np.argsort(grid.by_domain.values)]


def gather_inside(grid: RankGrid) -> list[LockStep]:
    """The stage in which every rank gets the slices of the others in its domain, if it has any."""
    most = grid.by_domain.lengths.max()
    if most == 1:
        return []
    # One ring would use a single link of each GPU in a mesh.
    if grid.meshed:
        return [gather_directly(grid.by_domain, grid.slices)]
    return [Ring(grid.by_domain, grid.slices, Steps(most - 1, 0))]


def gather_across(grid: RankGrid, bands: Floats | None = None) -> list[Ring]:
    """A ring for each channel, in which each domain contributes its band, if there are several."""
    if len(grid.by_domain) == 1:
        return []
    edges, bands = grid.channel_edges[:, None], domain_bands(grid) if bands is None else bands
    pieces = regions(edges[:-1], edges[1:], bands[:-1], bands[1:])
    return [
        Ring(Ragged.from_matrix(grid.channel_owners), pieces, Steps(0, len(grid.by_domain) - 1))
    ]


def gather_directly(groups: Ragged, pieces: Floats) -> Listed:
    """The stage in which every member sends its piece straight to each of the others."""
    peers = groups.positions_of(groups.row_of_value)
    apart = peers.row_of_value != peers.values
    sender, receiver = peers.row_of_value[apart], peers.values[apart]
    return Listed(Sends.of(groups.values[sender], groups.values[receiver], pieces[sender]), Steps())


def broadcast(
    grid: RankGrid, root: int, across: Callable[[RankGrid, int], LockStep]
) -> list[LockStep]:
    """A broadcast's stages: through the root's domain, `across`, then inside the others."""
    if len(grid.by_domain) == 1:
        return [Rings(grid, root)]
    home, domain = grid.domain_of(root), np.arange(len(grid.by_domain))
    at_home = [Rings(grid.only(domain[[home]]), root)] if grid.by_domain.lengths[home] > 1 else []
    return [*at_home, across(grid, home), *gather_inside(grid.only(domain[domain != home]))]
