"""Collectives across the partitions of a mixed cluster, after HetCCL (arXiv 2605.31000).

They run inside each partition, then between the partitions, then inside again. Open MPI and Gloo
take the same stages, and differ in how data crosses the border.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from railsim._base.columns import Bools, Floats, Ints, floats
from railsim.collectives.algorithms import levels
from railsim.collectives.algorithms.all_to_all import pair_by_pair
from railsim.collectives.algorithms.border_shares import Holding, balanced_shares
from railsim.collectives.algorithms.hierarchical import broadcast_along_channels
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.backends import Backend, copies_of
from railsim.collectives.rank_grid import PartitionRanks, RankGrid
from railsim.schedules import Schedule
from railsim.schedules.goals import PAIRWISE, SEND
from railsim.schedules.sends import Effect, Sends, areas
from railsim.schedules.stages import (
    Copies,
    LibraryCall,
    LockStep,
    Pipelined,
    SideBySide,
    Stage,
    Traffic,
)
from railsim.schedules.traffic import Exchange, Flows, Pattern, Steps, lock_step, side_by_side

_Partitions = Sequence[PartitionRanks]


def across_vendors(backend: Backend, operation: Operation, grid: RankGrid) -> Schedule:
    """Each partition's own library does all it can, and the backend carries the least between."""
    backend, partitions, shards = backend.without(operation.without), grid.partitions, None
    if not backend.has("spreading"):
        partitions = tuple(one.by_ranks() for one in partitions)
    stages: list[Stage]
    if operation.op in PAIRWISE:
        stages = [_pair_by_pair(operation, grid, backend)]
    else:
        steps = operation.from_spread(spread := _spread(operation, partitions))
        if backend.runs(operation.op) != operation.op:
            # The border's all-reduce also gathers the sums that it has scattered.
            steps.append(spread[0])
        stages = [stage for level in steps for stage in level.stages(partitions, backend)]
    if operation.op in ("all_gather", "reduce_scatter"):
        shards = partial(_shards, partitions)
    return replace(
        operation.schedule(backend.name, grid.n_ranks, stages, shards),
        partition_of=_partition_of(partitions),
        pipelines=backend.has("pipelining") and len(stages) > 1,
    )


@dataclass(frozen=True, eq=False)
class _Inside:
    """Each partition's own library spreads data, or sums it."""

    op: str
    work: dict[PartitionRanks, LockStep]

    def mirrored(self) -> "_Inside":
        op = {"all_gather": "reduce_scatter", "broadcast": "reduce"}[self.op]
        return _Inside(op, {ranks: stage.mirrored() for ranks, stage in self.work.items()})

    def stages(self, partitions: _Partitions, backend: Backend) -> list[Stage]:
        traffic = [
            Traffic(stage.pattern(), _call(ranks, self.op, "hierarchical"))
            for ranks, stage in self.work.items()
        ]
        # The partitions share no rank here, so their sends may be replayed in any order.
        whole = Pipelined(tuple(self.work.values()))
        return [SideBySide(traffic, whole.to_sends, whole.n_sends)] if traffic else []


@dataclass(frozen=True, eq=False)
class _Crossing:
    """Sends between partitions, `hops` of them in a row."""

    sends: Sends
    hops: int
    reduces: bool = False
    is_a_gather: bool = False
    """Whether it is a call to all-gather, and not only a half of an all-reduce."""

    def mirrored(self) -> "_Crossing":
        return _Crossing(self.sends.mirrored(), self.hops, reduces=True)

    def stages(self, partitions: _Partitions, backend: Backend) -> list[Stage]:
        """The crossing, then any sum on the GPUs.

        No kernel spans vendors, so what is to be added first lands in a buffer of its own. For the
        verifier, holder `n_ranks + r` is that buffer of rank r.
        """
        sends, on_gpus = self.sends, self.reduces and backend.has("border_communicator")
        neighbour = _neighbours(partitions)
        landing = neighbour[sends.dst] if on_gpus else sends.dst
        flows = lock_step(sends.src, landing, areas(sends.region), Steps(0, self.hops))
        listed = partial(_listed, sends, len(neighbour) + landing if self.reduces else None)
        src, dst, share = flows.pairs()
        sent, received = (np.bincount(end, share).max(initial=0.0) for end in (src, dst))
        copies = Copies(sent + received, received * self.is_a_gather)
        crossing = SideBySide(
            [backend.carrying(flows, copies, self.reduces)], listed, 2 * len(sends)
        )
        if not on_gpus:
            return [crossing]
        # A chunk is added before it moves on, so the crossing's sends already list the sums.
        sums = [_border_sum(ranks, sends, landing) for ranks in partitions]
        return [crossing, SideBySide(sums, partial(_listed, sends[np.arange(0)], None), 0)]


def _spread(operation: Operation, partitions: _Partitions) -> list[_Inside | _Crossing]:
    if operation.has_root:
        return _broadcast(partitions, operation.root)
    if operation.op == "all_reduce":
        return _from_each_to_all(partitions)
    return _all_gather(partitions, operation.op)


def _from_each_to_all(partitions: _Partitions) -> list[_Inside | _Crossing]:
    """Each partition sends a band straight to the others: a narrower one if its border is slow."""
    edges = np.append(0, np.cumsum(balanced_shares(floats([one.capacity for one in partitions]))))
    bands = [
        [Holding.of(ranks, low, high) for ranks in _turned(partitions, first)]
        for first, (low, high) in enumerate(pairwise(edges / edges[-1]))
        if high > low
    ]
    sends = [band[0].sent_to(other) for band in bands for other in band[1:]]
    return [_Crossing(Sends.in_sequence(sends), 1), _gather_inside(partitions, bands)]


def _all_gather(partitions: _Partitions, op: str) -> list[_Inside | _Crossing]:
    """Shards go round a ring of the partitions, so none sends more than one receives."""
    bands = [
        [own, *(Holding.of(one, *own.edges[[0, -1]]) for one in _turned(partitions, first)[1:])]
        for first, own in enumerate(_own_holdings(partitions))
    ]
    crossing = replace(_down_the_line(bands), is_a_gather=op == "all_gather")
    return [crossing, _gather_inside(partitions, bands)]


def _broadcast(partitions: _Partitions, root: int) -> list[_Inside | _Crossing]:
    first = next(n for n, one in enumerate(partitions) if root in one.grid.by_domain.values)
    home, *others = _turned(partitions, first)
    at_home: dict[PartitionRanks, LockStep] = {}
    if home.grid.n_ranks > 1:
        at_home[home] = Pipelined(
            tuple(levels.broadcast(home.grid, root, broadcast_along_channels))
        )
    line = [Holding.of(ranks, 0, 1) for ranks in (home, *others)]
    return [_Inside("broadcast", at_home), _down_the_line([line]), _gather_inside(others, [line])]


def _down_the_line(bands: list[list[Holding]]) -> _Crossing:
    sends = [here.sent_to(there) for band in bands for here, there in pairwise(band)]
    return _Crossing(Sends.in_sequence(sends), len(bands[0]) - 1)


def _gather_inside(partitions: _Partitions, bands: list[list[Holding]]) -> _Inside:
    """One call for each partition: every band along the rails, and then inside the domains."""
    work: dict[PartitionRanks, LockStep] = {}
    for ranks in partitions:
        held = [one.edges for band in bands for one in band if one.ranks is ranks]
        rings = [ring for edges in held for ring in levels.gather_across(ranks.grid, edges)]
        # The bands travel together, so the ring's latency counts once.
        rings[1:] = [replace(ring, steps=Steps(0, 0)) for ring in rings[1:]]
        if stages := (*rings, *levels.gather_inside(ranks.grid)):
            work[ranks] = Pipelined(stages)
    return _Inside("all_gather", work)


def _own_holdings(partitions: _Partitions) -> list[Holding]:
    """The shards that each partition's ranks start an all-gather with."""
    edges = np.cumsum([0, *(one.grid.n_ranks for one in partitions)])
    bands = zip(partitions, pairwise(edges / edges[-1]), strict=True)
    return [replace(Holding.of(ranks.by_ranks(), *band), ranks=ranks) for ranks, band in bands]


def _shards(partitions: _Partitions) -> Floats:
    ranks = np.hstack([one.grid.by_domain.values for one in partitions])
    return floats(np.vstack([own.regions for own in _own_holdings(partitions)])[np.argsort(ranks)])


def _partition_of(partitions: _Partitions) -> Ints:
    partition_of = np.empty(sum(one.grid.n_ranks for one in partitions), np.int64)
    for ranks in partitions:
        partition_of[ranks.grid.by_domain.values] = ranks.partition
    return partition_of


def _neighbours(partitions: _Partitions) -> Ints:
    """For each rank, the next in its domain."""
    neighbour = np.empty(sum(one.grid.n_ranks for one in partitions), np.int64)
    for domains in (one.grid.by_domain for one in partitions):
        neighbour[domains.values] = domains.values[domains.next_in_row]
    return neighbour


def _listed(sends: Sends, buffer: Ints | None) -> Sends:
    """The sends; with a `buffer` for each, as a copy into that and then a sum out of it."""
    if buffer is None:
        return sends
    ends = np.array([sends.src, buffer, sends.dst])
    step, effect = 2 * sends.step + [[0], [1]], [[Effect.COPY], [Effect.ADD]]
    return Sends.of(ends[:-1], ends[1:], np.tile(sends.region, (2, 1)), step=step, effect=effect)


def _border_sum(ranks: PartitionRanks, sends: Sends, landing: Ints) -> Traffic:
    """The border communicator: the partition's own library adds what has landed on a neighbour."""
    mine = np.isin(sends.dst, ranks.grid.by_domain.values)
    flows = lock_step(landing[mine], sends.dst[mine], areas(sends.region[mine]), Steps(1, 0))
    return Traffic(flows, LibraryCall(ranks.partition, "reduce", "ring", 2))


def _pair_by_pair(operation: Operation, grid: RankGrid, backend: Backend) -> Stage:
    """All at once: pairs within a partition by its library, and the others by the backend."""
    stage, partitions = pair_by_pair(operation, grid), grid.partitions
    whole = stage.parts[0].pattern
    inside: list[Pattern]
    copies = copies_of(operation.op, grid.n_ranks)
    if operation.op == SEND:
        return replace(stage, parts=[backend.carrying(whole, copies)])
    if isinstance(whole, Exchange):
        inside = [whole.among(one.grid.by_domain.values) for one in partitions]
        across: Pattern = replace(whole, border_only=True)
    else:
        here, there = _partition_of(partitions)[np.array([whole.hops.src, whole.hops.dst])]
        inside = [_some_of(whole, (here == there) & (here == one.partition)) for one in partitions]
        across = _some_of(whole, here != there)
    own = [
        Traffic(flows, _call(ranks, operation.op, "direct"))
        for ranks, flows in zip(partitions, inside, strict=True)
    ]
    return replace(stage, parts=[*own, backend.carrying(across, copies)], own_volume=whole.volume)


def _some_of(pairs: Flows, chosen: Bools) -> Pattern:
    return side_by_side(pairs.hops.src[chosen], pairs.hops.dst[chosen], pairs.size[chosen])


def _call(ranks: PartitionRanks, op: str, algorithm: str) -> LibraryCall:
    return LibraryCall(
        ranks.partition, op, algorithm, ranks.grid.n_ranks, len(ranks.grid.by_domain)
    )


def _turned(partitions: _Partitions, first: int) -> list[PartitionRanks]:
    return [*partitions[first:], *partitions[:first]]
