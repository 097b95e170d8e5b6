"""The stages that several algorithms share: inside each domain, and between domains.

Each stage spreads data, and its `mirrored()` sums data instead. The data is laid out so that each
domain starts with a segment of the v axis, and each of its ranks with a slice of the u axis.
"""

from collections.abc import Callable

import numpy as np

from railsim._base.columns import Floats, Ragged
from railsim.collectives.algorithms.ring import ChannelRings
from railsim.collectives.rank_grid import RankGrid
from railsim.schedules.sends import Sends, regions
from railsim.schedules.stages import ListedStage, LockstepStage, RingStage
from railsim.schedules.traffic import Steps, pairs_within


def domain_segments(grid: RankGrid) -> Floats:
    """Returns the edges of the domains' segments, whose widths follow their numbers of ranks."""
    return grid.by_domain.offsets / grid.n_ranks


def shards(grid: RankGrid) -> Floats:
    """Returns each rank's shard, which is the rank's slice of its domain's segment."""
    edges = domain_segments(grid)
    domain = grid.by_domain.row_of_value
    return grid.slices_of(edges[domain], edges[domain + 1])[np.argsort(grid.by_domain.values)]


def gather_inside(grid: RankGrid) -> list[LockstepStage]:
    """Returns the stage that gathers the slices within each domain, or none if it has no work."""
    largest_domain = grid.by_domain.lengths.max()
    if largest_domain == 1:
        return []
    # In a mesh, one ring would use only one link of each GPU.
    if grid.meshed:
        return [gather_directly(grid.by_domain, grid.slices)]
    return [RingStage(grid.by_domain, grid.slices, Steps(inside=largest_domain - 1, across=0))]


def gather_across(grid: RankGrid, segments: Floats | None = None) -> list[RingStage]:
    """Returns the stage that gathers the domains' segments, or none if there is only one domain.

    The stage has a ring for each channel. `segments` has the edges of the segments, and defaults
    to `domain_segments`.
    """
    n_domains = len(grid.by_domain)
    if n_domains == 1:
        return []
    u = grid.channel_edges[:, None]
    v = domain_segments(grid) if segments is None else segments
    pieces = regions(u[:-1], u[1:], v[:-1], v[1:])
    rings = Ragged.from_matrix(grid.channel_owners)
    return [RingStage(rings, pieces, Steps(inside=0, across=n_domains - 1))]


def gather_directly(groups: Ragged, pieces: Floats) -> ListedStage:
    """Returns the stage in which each member sends its piece straight to the rest of its group."""
    sender, receiver = pairs_within(groups)
    sends = Sends.of(groups.values[sender], groups.values[receiver], pieces[sender])
    return ListedStage(sends, Steps())


def broadcast(
    grid: RankGrid, root: int, across: Callable[[RankGrid, int], LockstepStage]
) -> list[LockstepStage]:
    """Returns a broadcast's stages: inside the root's domain, between domains, inside the others.

    `across` makes the stage between domains, from the grid and the number of the root's domain.
    """
    if len(grid.by_domain) == 1:
        return [ChannelRings(grid, root)]
    home = grid.domain_of(root)
    others = np.delete(np.arange(len(grid.by_domain)), home)
    stages: list[LockstepStage] = []
    if grid.by_domain.lengths[home] > 1:
        stages.append(ChannelRings(grid.with_domains(np.array([home])), root))
    return [*stages, across(grid, home), *gather_inside(grid.with_domains(others))]
