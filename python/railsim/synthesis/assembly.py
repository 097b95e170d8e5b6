"""Turns the planners' plans into a schedule.

The planners only spread chunks from their origins. A reduction is such a spread played backward,
and an all-reduce is a reduction followed by a spread.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Ints, Ragged
from railsim.collectives.request import Request
from railsim.schedules import Schedule
from railsim.schedules.sends import Effect, areas
from railsim.synthesis.demand import Chunks, PhaseKind, phases_of
from railsim.synthesis.graph import SynthesisGraph
from railsim.synthesis.greedy import SendPlan
from railsim.synthesis.synthesized import PlannedPaths, SynthesizedStage


class _SendWaits(NamedTuple):
    """Pairs of sends, in which the send `waiting` must wait for the send `awaited`."""

    waiting: Ints
    awaited: Ints

    def shifted(self, offset: int) -> "_SendWaits":
        return _SendWaits(self.waiting + offset, self.awaited + offset)

    def by_send(self, n_sends: int) -> Ragged:
        """Lists for each send the sends that it waits for."""
        return Ragged.grouped(self.waiting, self.awaited, n_sends)


class _PhaseSends(NamedTuple):
    """The sends of one phase, or of several. The first five columns are by send."""

    chunk: Ints
    src: Ints
    dst: Ints
    effect: Ints
    hop: Ints
    links: Ragged
    """The fabric's links of each hop."""
    after_sent: _SendWaits
    after_arrived: _SendWaits


def assemble_schedule(
    request: Request, graph: SynthesisGraph, chunks: Chunks, plans: Sequence[SendPlan], method: str
) -> Schedule:
    """Makes the schedule from one plan for each phase of the operation."""
    phases = [
        _sends_of_plan(graph, plan, kind)
        for plan, kind in zip(plans, phases_of(request.op), strict=True)
    ]
    sends = phases[0] if len(phases) == 1 else _reduce_then_spread(chunks, *phases)
    fabric = request.cluster.fabric
    n_ranks = len(request.gpus)
    stage = SynthesizedStage(
        n_ranks=n_ranks,
        src=sends.src,
        dst=sends.dst,
        share=areas(chunks.region)[sends.chunk],
        after_sent=sends.after_sent.by_send(len(sends.chunk)),
        after_arrived=sends.after_arrived.by_send(len(sends.chunk)),
        per_shard=chunks.per_shard,
        chunk=sends.chunk,
        region=chunks.region,
        effect=sends.effect,
        hop=sends.hop,
        paths=PlannedPaths(sends.links, graph.gpus, fabric.src, fabric.dst),
    )
    return request.operation.schedule(method, n_ranks, [stage])


def _sends_of_plan(graph: SynthesisGraph, plan: SendPlan, kind: PhaseKind) -> _PhaseSends:
    """Converts a plan into sends.

    A reduction was planned on the reversed network. So its sends, the arcs of each hop, and the
    direction of each wait are all reversed here.
    """
    network = graph.network
    is_reduction = kind is PhaseKind.REDUCE
    send_order = slice(None, None, -1) if is_reduction else slice(None)
    used_hops, hop = np.unique(plan.hop[send_order], return_inverse=True)
    arcs = plan.arcs.take(used_hops)
    if is_reduction:
        mirrored = arcs.offsets[arcs.row_of_value + 1] - 1 - arcs.place_in_row
        arcs = Ragged(arcs.values[mirrored], arcs.offsets)

    def waits(after: Ragged) -> _SendWaits:
        if is_reduction:
            last = len(hop) - 1
            return _SendWaits(waiting=last - after.values, awaited=last - after.row_of_value)
        return _SendWaits(waiting=after.row_of_value, awaited=after.values)

    first_arc = arcs.values[arcs.offsets[:-1]]
    last_arc = arcs.values[arcs.offsets[1:] - 1]
    return _PhaseSends(
        chunk=plan.chunk[send_order],
        src=network.src[first_arc][hop],
        dst=network.dst[last_arc][hop],
        effect=np.full(len(hop), Effect.ADD if is_reduction else Effect.COPY, np.int64),
        hop=hop,
        links=Ragged(graph.links[network.link[arcs.values]], arcs.offsets),
        after_sent=waits(plan.after_sent),
        after_arrived=waits(plan.after_arrived),
    )


def _reduce_then_spread(chunks: Chunks, reduce: _PhaseSends, spread: _PhaseSends) -> _PhaseSends:
    """Joins an all-reduce's phases. Each chunk spreads as soon as it is summed at its origin."""
    offset = len(reduce.chunk)
    last_adds = np.flatnonzero(reduce.dst == chunks.origin[reduce.chunk])
    first_copies = np.flatnonzero(spread.src == chunks.origin[spread.chunk])
    last_adds_by_chunk = Ragged.grouped(reduce.chunk[last_adds], last_adds, len(chunks))
    awaited = last_adds_by_chunk.take(spread.chunk[first_copies])
    between_phases = _SendWaits(offset + first_copies[awaited.row_of_value], awaited.values)
    return _PhaseSends(
        chunk=np.hstack([reduce.chunk, spread.chunk]),
        src=np.hstack([reduce.src, spread.src]),
        dst=np.hstack([reduce.dst, spread.dst]),
        effect=np.hstack([reduce.effect, spread.effect]),
        hop=np.hstack([reduce.hop, len(reduce.links) + spread.hop]),
        links=Ragged.from_lengths(
            np.hstack([reduce.links.values, spread.links.values]),
            np.hstack([reduce.links.lengths, spread.links.lengths]),
        ),
        after_sent=_join_waits(reduce.after_sent, spread.after_sent.shifted(offset)),
        after_arrived=_join_waits(
            reduce.after_arrived, between_phases, spread.after_arrived.shifted(offset)
        ),
    )


def _join_waits(*parts: _SendWaits) -> _SendWaits:
    return _SendWaits(
        waiting=np.hstack([part.waiting for part in parts]),
        awaited=np.hstack([part.awaited for part in parts]),
    )
