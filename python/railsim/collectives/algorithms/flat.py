"""Runs whole collectives through the hosts, as `torch.distributed` does on Gloo.

Gloo ignores domains and vendors. One ring visits all the ranks in their order, and every hop
passes the hosts' TCP stacks, even between two GPUs of one server.
"""

from dataclasses import replace

import numpy as np

from railsim._base.columns import Ragged
from railsim.collectives.algorithms.all_to_all import pair_by_pair
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.algorithms.ring import ChannelRings
from railsim.collectives.backends import Backend, gloo_copies
from railsim.collectives.rank_grid import RankGrid
from railsim.schedules import Schedule
from railsim.schedules.goals import PAIRWISE_OPERATIONS
from railsim.schedules.stages import NO_COPIES, ParallelStage, Stage
from railsim.schedules.traffic import Steps


def over_all_ranks(backend: Backend, operation: Operation, grid: RankGrid) -> Schedule:
    """Sends pairwise operations directly, and every other operation around one ring."""
    backend = backend.without(operation.without)
    n_ranks = grid.n_ranks
    op = backend.actual_operation(operation.op)
    copies = gloo_copies(op, n_ranks)
    stages: list[Stage] = []
    if operation.op in PAIRWISE_OPERATIONS:
        direct = pair_by_pair(operation, grid)
        [traffic] = direct.parts
        stages.append(replace(direct, parts=[backend.carrying(traffic.pattern, copies)]))
    else:
        in_order = replace(grid, by_domain=Ragged.from_rows([np.arange(n_ranks)]), meshed=False)
        spread = ChannelRings(in_order, operation.root if operation.has_root else None)
        for ring in operation._replace(op=op).from_spread([spread]):
            hops = replace(ring.pattern(), steps=Steps(inside=0, across=n_ranks - 1))
            traffic = backend.carrying(hops, copies, ring.reduces)
            stages.append(ParallelStage([traffic], ring.to_sends, ring.n_sends))
            copies = NO_COPIES  # The first stage accounts for all the copies.
    return operation.schedule(backend.name, n_ranks, stages)
