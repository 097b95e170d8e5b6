"""Many spanning trees at once, packed so that they load a graph's links evenly.

Rings and binary trees assume that a GPU has one way out, and use a fraction of a torus. Here the
data is shared among trees that were grown on the graph itself, as in Blink and ForestColl.

The packer is greedy. The load that it reaches follows the links' speeds closely, but the depth of
its trees, and so their latency, jumps with any small change. If that counted, a fault could make a
collective faster by luck. So the tuner chooses among schedules whose latency no speed decides:

- Trees packed for the wiring alone, at standard speeds. They pay for the depth that they have.
  On few ranks there is a second, shallower set.
- Trees packed for the real speeds and faults, within a limit on depth that the wiring sets. They
  pay for the whole limit, and each hop counts as the slowest that they could have taken.
- Where that limit was in the way, the same with no limit but the count of ranks.

As any detour does, trees that go around a fault also keep the pace that the undamaged fabric had.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from railsim._base.columns import Ints, Ragged, ints, sum_by_bin
from railsim._base.errors import NoRouteError
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.algorithms.packing import Depth, Forest, Packing, UnjoinedError
from railsim.collectives.hop_table import HopTable, HopTables
from railsim.collectives.rank_grid import DoesNotApplyError, RankGrid
from railsim.schedules import Schedule
from railsim.schedules.sends import Sends, regions
from railsim.schedules.stages import Listed, LockStep, Pipelined, Stage, Traffic
from railsim.schedules.traffic import Flows, Hops, Steps

MAX_RANKS = 32_768
# The least by which a tree may be deeper than shortest paths, both inside domains and across them.
_SPARE_HOPS = 4
# So few are quick to pack, and so also get shallow trees, which suit small sizes.
_FEW_RANKS = 32


def spanning_trees(operation: Operation, grid: RankGrid) -> list[Schedule]:
    """The schedules that this module's docstring lists, less those that cannot win."""
    if grid.n_ranks > MAX_RANKS:
        raise DoesNotApplyError(
            f"algorithm='spanning_trees' takes up to {MAX_RANKS:,} ranks. Use auto or ring."
        )
    try:
        return _schedules(operation, grid.hop_tables)
    except NoRouteError as error:
        raise UnjoinedError(*error.args) from None


def _schedules(operation: Operation, tables: HopTables) -> list[Schedule]:
    hops, is_standard = tables.as_they_are(), tables.are_at_standard_speeds
    standard = hops if is_standard else tables.at_standard_speeds()
    forest = Forest.of(operation, standard)
    real = _Packings(forest, hops)
    before = tables.before_faults()
    undamaged = None if before is None else _Packings(forest, before)

    def within(limit: Depth) -> _Trees:
        twin = None if undamaged is None else undamaged.within(limit)
        return replace(real.within(limit), undamaged=twin)

    deepest = _deepest_possible(hops)
    if not tables.have_latency:
        return [within(deepest).schedule(operation)]
    found = [_Trees(forest, real.unlimited if is_standard else forest.packed(standard))]
    least = forest.least_depth(hops)
    if hops.ranks <= _FEW_RANKS:
        shallow = Depth(least.hops + 3, least.across + 1)
        found.append(_Trees(forest, forest.packed(standard, shallow)))
    limit = _depth_limit(operation, hops, least)
    if not (is_standard and real.fits(limit)):
        found.append(within(limit))
    if not (is_standard or real.fits(limit)):
        found.append(within(deepest))
    return [trees.schedule(operation) for trees in found]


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


class _Packings:
    """A forest on one table of hops, within any limit on its depth."""

    def __init__(self, forest: Forest, hops: HopTable) -> None:
        self._forest, self._hops = forest, hops
        self.unlimited = forest.packed(hops)

    def fits(self, limit: Depth) -> bool:
        return all(depth.is_within(limit) for depth in self.unlimited.depths)

    def within(self, limit: Depth) -> "_Trees":
        """Trees that pay for the whole limit, and for the slowest hops."""
        forest, hops = self._forest, self._hops
        packing = self.unlimited if self.fits(limit) else forest.packed(hops, limit)
        slowest = np.array([hops.src, hops.dst])[:, hops.slowest]
        return _Trees(forest, packing._replace(depths=[limit] * len(packing.depths)), slowest)


@dataclass(frozen=True, eq=False)
class _Trees(Stage):
    """Each round sums or spreads its share of the data along its own trees."""

    forest: Forest
    packing: Packing
    idle: Ints = field(default_factory=lambda: ints([[], []]))
    """Senders above receivers: hops that carry nothing, and whose latency counts all the same."""
    undamaged: "_Trees | None" = None
    """The trees that there would have been with no fault."""

    def schedule(self, operation: Operation) -> Schedule:
        schedule = operation.schedule("spanning_trees", self.forest.ranks, [self])
        # A shard that was handed over comes back down the tree to its own rank.
        return replace(schedule, frugal=not self.forest.has_shared_trees)

    @property
    def n_sends(self) -> int:
        return self._stages.n_sends

    def to_sends(self) -> Sends:
        return self._stages.to_sends()

    def traffic(self) -> list[Traffic]:
        return [Traffic(self._pattern)]

    @cached_property
    def _pattern(self) -> Flows:
        """The trees take the same few hops again and again, so each hop is listed once."""
        flows, ranks = self._stages.pattern(), self.forest.ranks
        _, src, dst, weight = flows.hops
        src, dst = np.append(src, self.idle[0]), np.append(dst, self.idle[1])
        pairs, pair = np.unique(src * ranks + dst, return_inverse=True)
        weights = sum_by_bin(pair[: len(weight)], weight, len(pairs))
        hops = Hops(np.zeros_like(pairs), pairs // ranks, pairs % ranks, weights)
        as_built = None if self.undamaged is None else self.undamaged._pattern.hops
        return replace(flows, hops=hops, hops_as_built=as_built)

    @cached_property
    def _stages(self) -> Pipelined:
        forest, (parents, levels, depths) = self.forest, self.packing
        stages: list[LockStep] = []
        for phase, (is_inward, depth) in enumerate(zip(forest.inward, depths, strict=True)):
            sends = _down(parents[:, :, phase], levels[:, :, phase], forest.run_edges)
            spread = Listed(sends, Steps(depth.hops - depth.across, depth.across))
            stages.append(spread.mirrored() if is_inward else spread)
        if forest.has_shared_trees:
            [is_inward] = forest.inward
            handover = _handover(forest.roots[0], forest.run_edges, to_roots=not is_inward)
            stages = [*stages, handover] if is_inward else [handover, *stages]
        return Pipelined(tuple(stages))


def _down(parents: Ints, levels: Ints, run_edges: Ints) -> Sends:
    """The sends down trees whose parents and levels are given by [round, run, rank]."""
    rank, shares = np.arange(parents.shape[-1]), np.linspace(0, 1, len(parents) + 1)[:, None, None]
    edges = run_edges / len(rank)
    pieces = regions(shares[:-1], shares[1:], edges[:-1, None] + 0 * rank, edges[1:, None])
    return Sends.of(parents, rank, pieces, step=levels - 1)[levels.ravel() > 0]


def _handover(roots: Ints, edges: Ints, *, to_roots: bool) -> Listed:
    """Each rank's shard goes to the root of its run, or its sum comes from there."""
    rank = np.arange(edges[-1])
    root = roots[Ragged(rank, edges).row_of_value]
    src, dst = (rank, root) if to_roots else (root, rank)
    shards = regions(0, 1, rank / len(rank), (rank + 1) / len(rank))
    return Listed(Sends.of(src, dst, shards)[rank != root], Steps(0, 1))
