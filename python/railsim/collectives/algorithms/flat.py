"""Whole collectives through the hosts, as `torch.distributed` runs them on Gloo.

Gloo knows no domains and no vendors. One ring visits all the ranks in their order, and every hop
passes the hosts' TCP stacks, even between two GPUs of one server.
"""

from dataclasses import replace

import numpy as np

from railsim._base.columns import Ragged
from railsim.collectives.algorithms.all_to_all import pair_by_pair
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.algorithms.ring import Rings
from railsim.collectives.backends import Backend, copies_of
from railsim.collectives.rank_grid import RankGrid
from railsim.schedules import Schedule
from railsim.schedules.goals import PAIRWISE
from railsim.schedules.stages import NO_COPIES, SideBySide, Stage
from railsim.schedules.traffic import Steps


def over_all_ranks(backend: Backend, operation: Operation, grid: RankGrid) -> Schedule:
    """Pairs send directly, and all else goes round one ring."""
    backend, ranks = backend.without(operation.without), grid.n_ranks
    stages: list[Stage] = []
    copies = copies_of(op := backend.runs(operation.op), ranks)
    if operation.op in PAIRWISE:
        direct = pair_by_pair(operation, grid)
        stages.append(replace(direct, parts=[backend.carrying(direct.parts[0].pattern, copies)]))
    else:
        in_order = replace(grid, by_domain=Ragged.from_rows([np.arange(ranks)]), meshed=False)
        spread = Rings(in_order, operation.root if operation.has_root else None)
        rings = operation._replace(op=op).from_spread([spread])
        for ring in rings:
            hops = replace(ring.pattern(), steps=Steps(0, ranks - 1))
            traffic = backend.carrying(hops, copies, ring.reduces)
            stages.append(SideBySide([traffic], ring.to_sends, ring.n_sends))
            copies = NO_COPIES  # The first stage has paid for them all.
    return operation.schedule(backend.name, ranks, stages)
