"""The hierarchical algorithm: a stage along the rails and a stage inside the domains, in turn."""

from functools import partial

import numpy as np

from railsim.collectives.algorithms import levels
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.algorithms.ring import chains
from railsim.collectives.rank_grid import RankGrid
from railsim.schedules import Schedule
from railsim.schedules.stages import ListedStage
from railsim.schedules.traffic import Steps


def hierarchical(operation: Operation, grid: RankGrid) -> Schedule:
    """Gathers along the rails first, so that each shard enters a domain only once."""
    if operation.has_root:
        spread = levels.broadcast(grid, operation.root, broadcast_along_channels)
    else:
        spread = [*levels.gather_across(grid), *levels.gather_inside(grid)]
    stages = operation.from_spread(spread)
    return operation.schedule("hierarchical", grid.n_ranks, stages, partial(levels.shards, grid))


def broadcast_along_channels(grid: RankGrid, root_domain: int) -> ListedStage:
    """Sends each channel down a chain, from the root's domain through all the other domains."""
    owners = np.roll(grid.channel_owners, -root_domain, axis=1)
    return ListedStage(chains(owners, grid.channel_edges), Steps(0, len(grid.by_domain) - 1))
