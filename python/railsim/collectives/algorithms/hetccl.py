"""Runs collectives across the partitions of a mixed cluster, as HetCCL does (arXiv 2605.31000).

A collective runs inside each partition, then between the partitions, and then inside again. Open
MPI and Gloo take the same stages, and differ in how data crosses the border.

As with the other algorithms, only the half that spreads data is written out here.
`Operation.from_spread` mirrors it into the half that sums.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from railsim._base.columns import Bools, Floats, Ints, floats
from railsim.collectives.algorithms import levels
from railsim.collectives.algorithms.all_to_all import pair_by_pair
from railsim.collectives.algorithms.border_shares import SharedSegment, balanced_shares
from railsim.collectives.algorithms.hierarchical import broadcast_along_channels
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.backends import Backend, gloo_copies
from railsim.collectives.rank_grid import PartitionRanks, RankGrid
from railsim.schedules import Schedule
from railsim.schedules.goals import PAIRWISE_OPERATIONS, SEND
from railsim.schedules.sends import Effect, Sends, areas
from railsim.schedules.stages import (
    Copies,
    LibraryCall,
    LockstepStage,
    ParallelStage,
    PipelinedStage,
    Stage,
    Traffic,
)
from railsim.schedules.traffic import (
    Exchange,
    Flows,
    Pattern,
    Steps,
    independent_flows,
    lockstep_flow,
)

_Partitions = Sequence[PartitionRanks]
_SegmentRoute = list[SharedSegment]
"""One segment of the data as each partition will hold it, starting with its source."""


def across_vendors(backend: Backend, operation: Operation, grid: RankGrid) -> Schedule:
    """Leaves most work to the vendors' libraries, so that the least data crosses the border."""
    backend = backend.without(operation.without)
    partitions = grid.partitions
    if not backend.has("spreading"):
        partitions = tuple(ranks.weighted_by_ranks() for ranks in partitions)
    stages: list[Stage]
    if operation.op in PAIRWISE_OPERATIONS:
        stages = [_pairwise_stage(operation, grid, backend)]
    else:
        spread = _spreading_phases(operation, partitions)
        phases = operation.from_spread(spread)
        if backend.actual_operation(operation.op) != operation.op:
            # Gloo runs a whole all-reduce at the border, so the scattered sums cross back too.
            phases.append(spread[0])
        stages = [stage for phase in phases for stage in phase.stages(partitions, backend)]
    is_sharded = operation.op in ("all_gather", "reduce_scatter")
    shards = partial(_shards, partitions) if is_sharded else None
    return replace(
        operation.schedule(backend.name, grid.n_ranks, stages, shards),
        partition_of=_partition_of(partitions),
        pipelines=backend.has("pipelining") and len(stages) > 1,
    )


@dataclass(frozen=True, eq=False)
class _LibraryPhase:
    """A phase in which each partition's own library spreads or sums data within the partition."""

    op: str
    work: dict[PartitionRanks, LockstepStage]

    def mirrored(self) -> "_LibraryPhase":
        op = {"all_gather": "reduce_scatter", "broadcast": "reduce"}[self.op]
        return _LibraryPhase(op, {ranks: stage.mirrored() for ranks, stage in self.work.items()})

    def stages(self, partitions: _Partitions, backend: Backend) -> list[Stage]:
        if not self.work:
            return []
        traffic = [
            Traffic(stage.pattern(), _library_call(ranks, self.op, "hierarchical"))
            for ranks, stage in self.work.items()
        ]
        # The partitions share no rank, so the verifier may replay their sends in any order.
        in_turn = PipelinedStage(tuple(self.work.values()))
        return [ParallelStage(traffic, in_turn.to_sends, in_turn.n_sends)]


@dataclass(frozen=True, eq=False)
class _BorderPhase:
    """A phase of sends between partitions."""

    sends: Sends
    hops: int
    """How many times in a row the last byte crosses the border."""
    reduces: bool = False
    is_all_gather: bool = False
    """Whether the phase is a call to all-gather, and not only the second half of an all-reduce."""

    def mirrored(self) -> "_BorderPhase":
        return _BorderPhase(self.sends.mirrored(), self.hops, reduces=True)

    def stages(self, partitions: _Partitions, backend: Backend) -> list[Stage]:
        """Returns the stage that crosses the border, and any stage that then sums on the GPUs.

        No kernel spans vendors, so data that is to be added first lands in a separate buffer. For
        the verifier, the buffer on rank r is the holder `n_ranks + r`.
        """
        sends = self.sends
        sums_on_gpus = self.reduces and backend.has("border_communicator")
        next_in_domain = _next_in_domain(partitions)
        landing = next_in_domain[sends.dst] if sums_on_gpus else sends.dst
        flows = lockstep_flow(sends.src, landing, areas(sends.region), Steps(0, self.hops))
        src, dst, share = flows.pairs()
        most_sent = np.bincount(src, share).max(initial=0.0)
        most_received = np.bincount(dst, share).max(initial=0.0)
        copies = Copies(
            over_pcie=most_sent + most_received,
            on_the_host=most_received if self.is_all_gather else 0.0,
        )
        buffer = len(next_in_domain) + landing if self.reduces else None
        crossing = ParallelStage(
            [backend.carrying(flows, copies, self.reduces)],
            partial(_through_buffers, sends, buffer),
            max_sends=2 * len(sends),
        )
        if not sums_on_gpus:
            return [crossing]
        # A chunk is added before it moves on, so the crossing's sends already include the sums.
        no_sends = partial(_through_buffers, sends[np.arange(0)], None)
        sums = [_border_sum(ranks, sends, landing) for ranks in partitions]
        return [crossing, ParallelStage(sums, no_sends, max_sends=0)]


_Phases = list[_LibraryPhase | _BorderPhase]


def _spreading_phases(operation: Operation, partitions: _Partitions) -> _Phases:
    if operation.has_root:
        return _broadcast(partitions, operation.root)
    if operation.op == "all_reduce":
        return _spread_sums(partitions)
    return _all_gather(partitions, operation.op)


def _spread_sums(partitions: _Partitions) -> _Phases:
    """Has each partition send the segment that it summed straight to all the other partitions.

    A partition with a slower border sums a narrower segment.
    """
    shares = balanced_shares(floats([ranks.capacity for ranks in partitions]))
    edges = np.append(0, np.cumsum(shares))
    routes = [
        [SharedSegment.of(ranks, low, high) for ranks in _starting_from(partitions, owner)]
        for owner, (low, high) in enumerate(pairwise(edges / edges[-1]))
        if high > low
    ]
    sends = [source.sent_to(copy) for source, *copies in routes for copy in copies]
    return [_BorderPhase(Sends.in_sequence(sends), hops=1), _gather_inside(partitions, routes)]


def _all_gather(partitions: _Partitions, op: str) -> _Phases:
    """Passes the shards around a ring of the partitions, so each shard enters a partition once."""
    routes = [
        [source, *map(source.shared_among, _starting_from(partitions, owner)[1:])]
        for owner, source in enumerate(_initial_segments(partitions))
    ]
    crossing = replace(_pass_along(routes), is_all_gather=op == "all_gather")
    return [crossing, _gather_inside(partitions, routes)]


def _broadcast(partitions: _Partitions, root: int) -> _Phases:
    """Broadcasts in the root's partition, then down a chain of the others, which then gather."""
    holds_root = [root in ranks.grid.by_domain.values for ranks in partitions]
    home, *others = _starting_from(partitions, holds_root.index(True))
    at_home: dict[PartitionRanks, LockstepStage] = {}
    if home.grid.n_ranks > 1:
        stages = levels.broadcast(home.grid, root, broadcast_along_channels)
        at_home[home] = PipelinedStage(tuple(stages))
    routes = [[SharedSegment.of(ranks, 0, 1) for ranks in (home, *others)]]
    return [
        _LibraryPhase("broadcast", at_home),
        _pass_along(routes),
        _gather_inside(others, routes),
    ]


def _pass_along(routes: list[_SegmentRoute]) -> _BorderPhase:
    """Has each partition on a segment's route send the segment to the next partition."""
    sends = [here.sent_to(there) for route in routes for here, there in pairwise(route)]
    return _BorderPhase(Sends.in_sequence(sends), hops=len(routes[0]) - 1)


def _gather_inside(partitions: _Partitions, routes: list[_SegmentRoute]) -> _LibraryPhase:
    """Has each partition gather all segments in one call: along its rails, then in its domains."""
    work: dict[PartitionRanks, LockstepStage] = {}
    for ranks in partitions:
        held = [segment for route in routes for segment in route if segment.ranks is ranks]
        rings = [
            ring for segment in held for ring in levels.gather_across(ranks.grid, segment.edges)
        ]
        # The segments travel together, so the ring's latency counts only once.
        rings[1:] = [replace(ring, steps=Steps(0, 0)) for ring in rings[1:]]
        if stages := (*rings, *levels.gather_inside(ranks.grid)):
            work[ranks] = PipelinedStage(stages)
    return _LibraryPhase("all_gather", work)


def _initial_segments(partitions: _Partitions) -> list[SharedSegment]:
    """Returns the segment that each partition starts an all-gather with: a shard for each rank."""
    edges = np.cumsum([0, *(ranks.grid.n_ranks for ranks in partitions)])
    return [
        replace(SharedSegment.of(ranks.weighted_by_ranks(), low, high), ranks=ranks)
        for ranks, (low, high) in zip(partitions, pairwise(edges / edges[-1]), strict=True)
    ]


def _shards(partitions: _Partitions) -> Floats:
    """Returns the region of each rank's shard, in rank order."""
    rank = np.hstack([ranks.grid.by_domain.values for ranks in partitions])
    shards = np.vstack([segment.regions for segment in _initial_segments(partitions)])
    return floats(shards[np.argsort(rank)])


def _partition_of(partitions: _Partitions) -> Ints:
    """Returns the partition of each rank."""
    partition_of = np.empty(sum(ranks.grid.n_ranks for ranks in partitions), np.int64)
    for ranks in partitions:
        partition_of[ranks.grid.by_domain.values] = ranks.partition
    return partition_of


def _next_in_domain(partitions: _Partitions) -> Ints:
    """Returns for each rank the next rank in its domain. The last rank is followed by the first."""
    following = np.empty(sum(ranks.grid.n_ranks for ranks in partitions), np.int64)
    for ranks in partitions:
        domains = ranks.grid.by_domain
        following[domains.values] = domains.values[domains.next_in_row]
    return following


def _through_buffers(sends: Sends, buffer: Ints | None) -> Sends:
    """Splits each send into a copy into its `buffer` and a sum out of it, if buffers are given."""
    if buffer is None:
        return sends
    return Sends.of(
        src=[sends.src, buffer],
        dst=[buffer, sends.dst],
        region=np.tile(sends.region, (2, 1)),
        step=[2 * sends.step, 2 * sends.step + 1],
        effect=[[Effect.COPY], [Effect.ADD]],
    )


def _border_sum(ranks: PartitionRanks, sends: Sends, landing: Ints) -> Traffic:
    """Models the border communicator, in which the vendor's library adds the data that landed."""
    is_received = np.isin(sends.dst, ranks.grid.by_domain.values)
    share = areas(sends.region[is_received])
    flows = lockstep_flow(landing[is_received], sends.dst[is_received], share, Steps(1, 0))
    return Traffic(flows, LibraryCall(ranks.partition, "reduce", "ring", n_ranks=2))


def _pairwise_stage(operation: Operation, grid: RankGrid, backend: Backend) -> Stage:
    """Sends all pairs at once: within a partition by its library, and otherwise by the backend."""
    stage = pair_by_pair(operation, grid)
    partitions = grid.partitions
    all_pairs = stage.parts[0].pattern
    copies = gloo_copies(operation.op, grid.n_ranks)
    if operation.op == SEND:
        return replace(stage, parts=[backend.carrying(all_pairs, copies)])
    inside: list[Pattern]
    across: Pattern
    if isinstance(all_pairs, Exchange):
        inside = [all_pairs.among(ranks.grid.by_domain.values) for ranks in partitions]
        across = replace(all_pairs, border_only=True)
    else:
        partition_of = _partition_of(partitions)
        source = partition_of[all_pairs.hops.src]
        stays = source == partition_of[all_pairs.hops.dst]
        inside = [_selected(all_pairs, stays & (source == ranks.partition)) for ranks in partitions]
        across = _selected(all_pairs, ~stays)
    parts = [
        Traffic(flows, _library_call(ranks, operation.op, "direct"))
        for ranks, flows in zip(partitions, inside, strict=True)
    ]
    parts.append(backend.carrying(across, copies))
    return replace(stage, parts=parts, exact_volume=all_pairs.volume)


def _selected(flows: Flows, is_kept: Bools) -> Pattern:
    return independent_flows(flows.hops.src[is_kept], flows.hops.dst[is_kept], flows.size[is_kept])


def _library_call(ranks: PartitionRanks, op: str, algorithm: str) -> LibraryCall:
    grid = ranks.grid
    return LibraryCall(ranks.partition, op, algorithm, grid.n_ranks, len(grid.by_domain))


def _starting_from(partitions: _Partitions, first: int) -> list[PartitionRanks]:
    """Rotates the partitions so that the one at index `first` comes first."""
    return [*partitions[first:], *partitions[:first]]
