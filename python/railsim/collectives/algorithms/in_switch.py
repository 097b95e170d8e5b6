"""Collectives in which switches reduce and multicast: NVLS in a domain, SHARP in the network."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from railsim.collectives.algorithms import levels
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.algorithms.tree import DoubleBinaryTrees
from railsim.collectives.rank_grid import DoesNotApplyError, RankGrid
from railsim.schedules import Schedule
from railsim.schedules.sends import Effect, Sends, regions, switch_holders
from railsim.schedules.stages import ListedStage, LockstepStage, PipelinedStage
from railsim.schedules.traffic import Flows, Steps, lockstep_flow


def in_switch(operation: Operation, grid: RankGrid) -> Schedule:
    """Has each rank send its data to a switch once, and receive the result from the switch once."""
    sums_across = operation.op == "all_reduce" and grid.spans_domains
    stages: list[LockstepStage]
    if sums_across and grid.network_reduces:
        inside = _gather_inside(grid) if grid.switch_reduces else levels.gather_inside(grid)
        stages = operation.from_spread(inside)
        stages.insert(len(inside), SumInNetwork(grid))
    else:
        across = [DoubleBinaryTrees(grid, 0)] if sums_across else _gather_across(grid)
        stages = operation.from_spread([*across, *_gather_inside(grid)])
    return operation.schedule(
        "in_switch", grid.n_ranks, [PipelinedStage(tuple(stages))], partial(levels.shards, grid)
    )


def _gather_across(grid: RankGrid) -> list[LockstepStage]:
    """Returns rings along the rails. CollNet loads the NICs as rings do, but takes a single hop."""
    rings = levels.gather_across(grid)
    return [replace(ring, steps=Steps(0, 1)) if grid.network_reduces else ring for ring in rings]


def _gather_inside(grid: RankGrid) -> list[LockstepStage]:
    """Has each rank send its slice to the domain's switch, which multicasts all the slices."""
    if not grid.switch_reduces:
        raise DoesNotApplyError(
            "algorithm='in_switch' needs a switch that reduces, and these domains have none. "
            "Use ring, hierarchical or auto."
        )
    domains = grid.by_domain
    has_peers = domains.lengths[domains.row_of_value] > 1
    if not has_peers.any():
        return []
    ranks = domains.values[has_peers]
    switch = switch_holders(domains.row_of_value[has_peers])
    up = Sends.of(ranks, switch, grid.slices[has_peers], effect=Effect.MOVE)
    down = Sends.of(switch, ranks, regions())
    return [ListedStage(Sends.in_sequence([up, down]), Steps(inside=2, across=0))]


@dataclass(frozen=True, eq=False)
class SumInNetwork(LockstepStage):
    """The stage in which each channel's owners send data up, and the switches send the sum down.

    Every subtree passes one copy up and takes one copy down. A ring through the owners puts the
    same load on the same links, so the pattern is such a ring.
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
        return lockstep_flow(
            owners.ravel(), np.roll(owners, -1, axis=1).ravel(), share, Steps(0, 1)
        )

    def to_sends(self) -> Sends:
        owners = self.grid.channel_owners
        edges = self.grid.channel_edges[:, None]
        # Each channel gets one switch for the verifier, numbered after the domains' switches.
        switch = switch_holders(len(self.grid.by_domain) + np.arange(len(owners)))[:, None]
        down = Sends.of(switch, owners, regions(edges[:-1], edges[1:], np.zeros(owners.shape)))
        return Sends.in_sequence([down.mirrored(), down])
