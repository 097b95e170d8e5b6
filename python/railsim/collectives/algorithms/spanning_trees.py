"""Many spanning trees at once, packed so that they load a graph's links evenly.

Rings and binary trees assume that a GPU has one way out, so they use only a fraction of a torus.
Here the data is shared among trees that are grown on the graph itself, as in Blink and ForestColl.

The packer is greedy. The load that it reaches follows the links' speeds closely, but any small
change makes the depth of its trees jump, and their latency with it. If that latency counted, a
fault could make a collective faster by luck. So the tuner chooses among these schedules, whose
latency does not depend on any link's speed:

- Trees packed for the wiring alone, at standard speeds. They are charged for their real depth. On
  few ranks there is a second, shallower set.
- Trees packed for the real speeds and faults, within a limit on depth that the wiring sets. They
  are charged for the whole limit, and each hop counts as the slowest that they could have taken.
- If that limit constrained the trees, the same again with the number of ranks as the only limit.

Like any detour, trees that go around a fault are never faster than on the undamaged fabric.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from railsim._base.columns import Ints, ints, sum_by_bin
from railsim._base.errors import NoRouteError
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.algorithms.packing import Depth, Forest, NoSpanningTreeError, Packing
from railsim.collectives.hop_table import HopTable, HopTables
from railsim.collectives.rank_grid import DoesNotApplyError, RankGrid
from railsim.schedules import Schedule
from railsim.schedules.sends import Sends, regions
from railsim.schedules.stages import ListedStage, LockstepStage, PipelinedStage, Stage, Traffic
from railsim.schedules.traffic import Flows, Hops, Steps

MAX_RANKS = 32_768
# A tree may be at least this much deeper than shortest paths, both inside domains and across them.
_SPARE_HOPS = 4
# Up to this many ranks, packing is quick enough to add shallow trees, which suit small sizes.
_FEW_RANKS = 32


def spanning_trees(operation: Operation, grid: RankGrid) -> list[Schedule]:
    """Returns the schedules that this module's docstring lists, except those that cannot win."""
    if grid.n_ranks > MAX_RANKS:
        raise DoesNotApplyError(
            f"algorithm='spanning_trees' takes up to {MAX_RANKS:,} ranks. Use auto or ring."
        )
    try:
        return [trees.schedule(operation) for trees in _sets_of_trees(operation, grid.hop_tables)]
    except NoRouteError as error:
        raise NoSpanningTreeError(*error.args) from None


def _sets_of_trees(operation: Operation, tables: HopTables) -> list["_PackedTrees"]:
    hops = tables.on_real_fabric()
    is_standard = tables.are_at_standard_speeds
    standard_hops = hops if is_standard else tables.at_standard_speeds()
    forest = Forest.of(operation, standard_hops)
    real = _TreePacker(forest, hops)
    undamaged_hops = tables.before_faults()
    undamaged = None if undamaged_hops is None else _TreePacker(forest, undamaged_hops)

    def real_trees_within(limit: Depth) -> _PackedTrees:
        twin = None if undamaged is None else undamaged.within(limit)
        return replace(real.within(limit), undamaged=twin)

    deepest = _deepest_possible(hops)
    if not tables.have_latency:
        return [real_trees_within(deepest)]
    sets = [_PackedTrees(forest, real.unlimited if is_standard else forest.packed(standard_hops))]
    least = forest.least_depth(hops)
    if hops.ranks <= _FEW_RANKS:
        shallow = Depth(least.hops + 3, least.across + 1)
        sets.append(_PackedTrees(forest, forest.packed(standard_hops, shallow)))
    limit = _depth_limit(operation, hops, least)
    if not (is_standard and real.fits(limit)):
        sets.append(real_trees_within(limit))
    if not (is_standard or real.fits(limit)):
        sets.append(real_trees_within(deepest))
    return sets


def _depth_limit(operation: Operation, hops: HopTable, least: Depth) -> Depth:
    """Returns a depth within which trees can usually fill the links.

    Trees from a single root need twice the room, since only detours use the links toward the root.
    """
    factor = 2 if operation.has_root else 1
    spare = factor * max(_SPARE_HOPS, least.hops // 2)
    has_hops_inside_and_across = hops.leaves_a_domain.any() and not hops.leaves_a_domain.all()
    spare_inside = factor * _SPARE_HOPS if has_hops_inside_and_across else 0
    deepest = _deepest_possible(hops)
    return Depth(
        hops=min(least.hops + spare + spare_inside, deepest.hops),
        across=min(least.across + spare, deepest.across),
    )


def _deepest_possible(hops: HopTable) -> Depth:
    return Depth(hops.ranks - 1, hops.ranks - 1 if hops.leaves_a_domain.any() else 0)


class _TreePacker:
    """Packs a forest onto one table of hops, within any limit on its depth."""

    def __init__(self, forest: Forest, hops: HopTable) -> None:
        self._forest = forest
        self._hops = hops
        self.unlimited = forest.packed(hops)

    def fits(self, limit: Depth) -> bool:
        """Whether the trees that were packed with no limit are within this limit anyway."""
        return all(depth.is_within(limit) for depth in self.unlimited.depths)

    def within(self, limit: Depth) -> "_PackedTrees":
        """Returns trees within the limit, charged for the whole limit and for the slowest hops."""
        hops = self._hops
        packing = self.unlimited if self.fits(limit) else self._forest.packed(hops, limit)
        return _PackedTrees(
            self._forest,
            packing._replace(depths=[limit] * len(packing.depths)),
            idle_src=hops.src[hops.slowest],
            idle_dst=hops.dst[hops.slowest],
        )


@dataclass(frozen=True, eq=False)
class _PackedTrees(Stage):
    """The stage in which each round sums or spreads its share of the data along its trees."""

    forest: Forest
    packing: Packing
    idle_src: Ints = field(default_factory=lambda: ints([]))
    """The senders of hops that carry nothing, and are listed only so that their latency counts."""
    idle_dst: Ints = field(default_factory=lambda: ints([]))
    undamaged: "_PackedTrees | None" = None
    """The trees that the undamaged fabric would have had."""

    def schedule(self, operation: Operation) -> Schedule:
        schedule = operation.schedule("spanning_trees", self.forest.ranks, [self])
        # A shard that was handed to a root comes back down the tree to the rank that still has it.
        return replace(schedule, forbids_repeats=not self.forest.has_shared_trees)

    @property
    def n_sends(self) -> int:
        return self._stages.n_sends

    def to_sends(self) -> Sends:
        return self._stages.to_sends()

    def traffic(self) -> list[Traffic]:
        return [Traffic(self._pattern)]

    @cached_property
    def _pattern(self) -> Flows:
        """The hops of all trees. Many trees take the same hop, which is listed only once."""
        flows = self._stages.pattern()
        n_ranks = self.forest.ranks
        src = np.append(flows.hops.src, self.idle_src)
        dst = np.append(flows.hops.dst, self.idle_dst)
        pairs, pair_of_hop = np.unique(src * n_ranks + dst, return_inverse=True)
        weights = sum_by_bin(pair_of_hop[: len(flows.hops.src)], flows.hops.weight, len(pairs))
        hops = Hops(np.zeros_like(pairs), pairs // n_ranks, pairs % n_ranks, weights)
        as_built = None if self.undamaged is None else self.undamaged._pattern.hops
        return replace(flows, hops=hops, hops_as_built=as_built)

    @cached_property
    def _stages(self) -> PipelinedStage:
        forest = self.forest
        parents, levels, depths = self.packing
        stages: list[LockstepStage] = []
        for phase, (is_inward, depth) in enumerate(zip(forest.inward, depths, strict=True)):
            sends = _sends_down(parents[:, :, phase], levels[:, :, phase], forest.block_edges)
            spread = ListedStage(sends, Steps(depth.hops - depth.across, depth.across))
            stages.append(spread.mirrored() if is_inward else spread)
        if forest.has_shared_trees:
            [is_inward] = forest.inward
            handover = _handover(forest.roots[0], forest.block_edges, to_roots=not is_inward)
            stages = [*stages, handover] if is_inward else [handover, *stages]
        return PipelinedStage(tuple(stages))


def _sends_down(parents: Ints, levels: Ints, block_edges: Ints) -> Sends:
    """Lists the sends down trees whose parents and levels are indexed by [round, block, rank]."""
    n_rounds, _, n_ranks = parents.shape
    # The rounds share out the u axis, and the blocks share out the v axis.
    u = np.linspace(0, 1, n_rounds + 1)[:, None, None]
    v = np.broadcast_to(block_edges[:, None] / n_ranks, (len(block_edges), n_ranks))
    pieces = regions(u[:-1], u[1:], v[:-1], v[1:])
    has_parent = levels.ravel() > 0
    return Sends.of(parents, np.arange(n_ranks), pieces, step=levels - 1)[has_parent]


def _handover(roots: Ints, block_edges: Ints, *, to_roots: bool) -> ListedStage:
    """Returns the stage that moves each rank's shard to its block's root, or its sum from there."""
    n_ranks = block_edges[-1]
    rank = np.arange(n_ranks)
    root = np.repeat(roots, np.diff(block_edges))
    src, dst = (rank, root) if to_roots else (root, rank)
    shards = regions(0, 1, rank / n_ranks, (rank + 1) / n_ranks)
    return ListedStage(Sends.of(src, dst, shards)[rank != root], Steps(inside=0, across=1))
