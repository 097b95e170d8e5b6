"""Switches that add and copy: NVLS inside a domain, and SHARP in the network."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from railsim.collectives.algorithms import levels
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.algorithms.tree import Trees
from railsim.collectives.rank_grid import DoesNotApplyError, RankGrid
from railsim.schedules import Schedule
from railsim.schedules.sends import Effect, Sends, regions, switches
from railsim.schedules.stages import Listed, LockStep, Pipelined
from railsim.schedules.traffic import Flows, Steps, lock_step


def in_switch(operation: Operation, grid: RankGrid) -> Schedule:
    """Each rank hands its data to a switch once, and gets the result from it once."""
    sums_across = operation.op == "all_reduce" and grid.spans_domains
    stages: list[LockStep]
    if sums_across and grid.network_reduces:
        inside = _gather_inside(grid) if grid.switch_reduces else levels.gather_inside(grid)
        stages = operation.from_spread(inside)
        stages.insert(len(inside), SumInNetwork(grid))
    else:
        across = [Trees(grid, 0)] if sums_across else _gather_across(grid)
        stages = operation.from_spread([*across, *_gather_inside(grid)])
    return operation.schedule(
        "in_switch", grid.n_ranks, [Pipelined(tuple(stages))], partial(levels.shards, grid)
    )


def _gather_across(grid: RankGrid) -> list[LockStep]:
    """Rings along the rails. CollNet loads the NICs as they do, in one hop through the switches."""
    rings = levels.gather_across(grid)
    return [replace(ring, steps=Steps(0, 1)) if grid.network_reduces else ring for ring in rings]


def _gather_inside(grid: RankGrid) -> list[LockStep]:
    """Each rank hands its slice to its domain's switch, which copies them all to everyone."""
    if not grid.switch_reduces:
        raise DoesNotApplyError(
            "algorithm='in_switch' needs a switch that reduces, and these domains have none. "
            "Use ring, hierarchical or auto."
        )
    domains = grid.by_domain
    shared = domains.lengths[domains.row_of_value] > 1
    ranks, switch = domains.values[shared], switches(domains.row_of_value[shared])
    up = Sends.of(ranks, switch, grid.slices[shared], effect=Effect.MOVE)
    sends = Sends.in_sequence([up, Sends.of(switch, ranks, regions())])
    return [Listed(sends, Steps(2, 0))] if shared.any() else []


@dataclass(frozen=True, eq=False)
class SumInNetwork(LockStep):
    """Each channel's owners send their data up, and the switches send the sum down.

    Every subtree passes one copy up and takes one down. A ring through the owners loads the same
    links as much, so that is what is routed.
    """

    grid: RankGrid

    @property
    def n_sends(self) -> int:
        return 2 * self.grid.channel_places.size

    def mirrored(self) -> "SumInNetwork":
        return self

    def pattern(self) -> Flows:
        owners = self.grid.channel_owners
        share = np.repeat(np.diff(self.grid.channel_edges), owners.shape[1])
        return lock_step(owners.ravel(), np.roll(owners, -1, axis=1).ravel(), share, Steps(0, 1))

    def to_sends(self) -> Sends:
        owners, edges = self.grid.channel_owners, self.grid.channel_edges[:, None]
        switch = switches(len(self.grid.by_domain) + np.arange(len(owners)))[:, None]
        down = Sends.of(switch, owners, regions(edges[:-1], edges[1:], np.zeros(owners.shape)))
        return Sends.in_sequence([down.mirrored(), down])
