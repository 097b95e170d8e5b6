"""Many spanning trees at once, packed so that they load a graph's links evenly.

Rings and binary trees assume that a GPU has one way out, and use a fraction of a torus. Here the
data is shared among trees that were grown on the graph itself, as in Blink and ForestColl.

The packer is greedy. The load that it reaches follows the links' speeds closely, but the depth of
its trees, and so their latency, jumps with any small change. If that counted, a fault could make a
collective faster by luck. So the tuner chooses among schedules whose latency no speed decides:

- Trees packed for the wiring alone, at standard speeds. They pay for the depth that they have.
- Trees packed for the real speeds and faults, within a limit on depth that the wiring sets. They
  pay for the whole limit, and each hop counts as the slowest that they could have taken.
- Where that limit was in the way, the same with no limit but the count of ranks.
"""

from dataclasses import dataclass, replace

import numpy as np

from railsim._base.columns import Ints, Ragged, ints, sums
from railsim._base.errors import NoRouteError
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.algorithms.packing import Depth, Forest, Packing, UnjoinedError
from railsim.collectives.hop_table import HopTable
from railsim.collectives.rank_grid import DoesNotApplyError, RankGrid
from railsim.schedules import Schedule
from railsim.schedules.sends import Sends, regions
from railsim.schedules.stages import Listed, LockStep, Pipelined
from railsim.schedules.traffic import Flows, Hops, Steps

MAX_RANKS = 32_768
# The least by which a tree may be deeper than shortest paths, both inside domains and across them.
_SPARE_HOPS = 4


def spanning_trees(operation: Operation, grid: RankGrid) -> list[Schedule]:
    """The schedules that this module's docstring lists, less those that cannot win."""
    if grid.n_ranks > MAX_RANKS:
        raise DoesNotApplyError(
            f"algorithm='spanning_trees' takes up to {MAX_RANKS:,} ranks. Use auto or ring."
        )
    tables = grid.hop_tables
    try:
        hops = tables.as_they_are()
        is_standard = tables.are_at_standard_speeds
        standard = hops if is_standard else tables.at_standard_speeds()
    except NoRouteError as error:
        raise UnjoinedError(*error.args) from None
    forest = Forest.of(operation, standard)
    unlimited = forest.packed(hops)
    if not tables.have_latency:
        return [_schedule(operation, forest, unlimited)]

    def paying_for(limit: Depth, packing: Packing) -> Schedule:
        slowest = np.array([hops.src, hops.dst])[:, hops.slowest]
        packing = packing._replace(depths=[limit] * len(packing.depths))
        return _schedule(operation, forest, packing, idle=slowest)

    schedules = [
        _schedule(operation, forest, unlimited if is_standard else forest.packed(standard))
    ]
    limit = _depth_limit(operation, hops, forest.least_depth(hops))
    fits = all(depth.is_within(limit) for depth in unlimited.depths)
    if not fits:
        schedules.append(paying_for(limit, forest.packed(hops, limit)))
    if not is_standard:
        schedules.append(paying_for(limit if fits else _deepest_possible(hops), unlimited))
    return schedules


def _depth_limit(operation: Operation, hops: HopTable, least: Depth) -> Depth:
    """A depth within which trees can usually fill the links.

    Trees from a single root need twice the room, since only detours use the links toward the root.
    """
    factor = 2 if operation.has_root else 1
    spare = factor * max(_SPARE_HOPS, least.hops // 2)
    has_both_sorts = hops.leaves_a_domain.any() and not hops.leaves_a_domain.all()
    spare_inside = factor * _SPARE_HOPS if has_both_sorts else 0
    limit = Depth(least.hops + spare + spare_inside, least.across + spare)
    return Depth(*map(min, limit, _deepest_possible(hops)))


def _deepest_possible(hops: HopTable) -> Depth:
    return Depth(hops.ranks - 1, hops.ranks - 1 if hops.leaves_a_domain.any() else 0)


@dataclass(frozen=True, eq=False)
class _Trees(Listed):
    """The sends along many trees, which take the same few hops again and again."""

    idle: Ints
    """Senders above receivers: hops that carry nothing, and whose latency counts all the same."""

    def pattern(self) -> Flows:
        _, src, dst, weight = super().pattern().hops
        src, dst = np.append(src, self.idle[0]), np.append(dst, self.idle[1])
        ranks = max(src.max(), dst.max()) + 1
        pairs, pair = np.unique(src * ranks + dst, return_inverse=True)
        weights = sums(pair[: len(weight)], weight, len(pairs))
        hops = Hops(np.zeros_like(pairs), pairs // ranks, pairs % ranks, weights)
        return Flows(np.ones(1), hops, steps=self.steps)


def _schedule(
    operation: Operation, forest: Forest, packing: Packing, idle: Ints | None = None
) -> Schedule:
    """Each round sums or spreads its share of the data along its own trees."""
    edges, ranks = forest.run_edges, int(forest.run_edges[-1])
    idle = ints([[], []]) if idle is None else idle
    stages: list[LockStep] = []
    for phase, (is_inward, depth) in enumerate(zip(forest.inward, packing.depths, strict=True)):
        sends = _down(packing.parents[:, :, phase], packing.levels[:, :, phase], edges)
        spread = _Trees(sends, Steps(depth.hops - depth.across, depth.across), idle)
        stages.append(spread.mirrored() if is_inward else spread)
    shares_trees = 1 < len(edges) - 1 < ranks
    if shares_trees:
        [is_inward] = forest.inward
        handover = _handover(forest.roots[0], edges, to_roots=not is_inward)
        stages = [*stages, handover] if is_inward else [handover, *stages]
    schedule = operation.schedule("spanning_trees", ranks, [Pipelined(tuple(stages))])
    # A shard that was handed over comes back down the tree to its own rank.
    return replace(schedule, frugal=not shares_trees)


def _down(parents: Ints, levels: Ints, run_edges: Ints) -> Sends:
    """The sends down trees whose parents and levels are given by [round, run, rank]."""
    rank, shares = np.arange(parents.shape[-1]), np.linspace(0, 1, len(parents) + 1)[:, None, None]
    edges = run_edges / len(rank)
    pieces = regions(shares[:-1], shares[1:], edges[:-1, None] + 0 * rank, edges[1:, None])
    return Sends.of(parents, rank, pieces, step=levels - 1)[levels.ravel() > 0]


def _handover(roots: Ints, edges: Ints, *, to_roots: bool) -> Listed:
    """Each rank's shard goes to the root of its run, or its sum comes from there."""
    rank = np.arange(edges[-1])
    root = roots[Ragged(rank, edges).rows]
    src, dst = (rank, root) if to_roots else (root, rank)
    shards = regions(0, 1, rank / len(rank), (rank + 1) / len(rank))
    return Listed(Sends.of(src, dst, shards)[rank != root], Steps(0, 1))
