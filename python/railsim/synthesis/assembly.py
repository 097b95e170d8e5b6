"""Turns plans into a schedule. A sum is a spread played backward; an all-reduce is both."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Ints, Ragged
from railsim.collectives.request import Request
from railsim.schedules import Schedule
from railsim.schedules.sends import Effect, areas
from railsim.synthesis.demand import Chunks, directions
from railsim.synthesis.graph import SynthesisGraph
from railsim.synthesis.greedy import Plan
from railsim.synthesis.synthesized import Paths, Synthesized


class _Phase(NamedTuple):
    chunk: Ints
    src: Ints
    dst: Ints
    effect: Ints
    hop: Ints
    links: Ragged
    after_sent: Ints
    """Two rows: the send that waits, and the send that it waits for."""
    after_arrived: Ints


def assembled(
    request: Request, graph: SynthesisGraph, chunks: Chunks, plans: Sequence[Plan], method: str
) -> Schedule:
    """The schedule of these plans, one for each of the operation's `directions`."""
    phases = [
        _phase(graph, plan, sums) for plan, sums in zip(plans, directions(request.op), strict=True)
    ]
    whole = phases[0] if len(phases) == 1 else _in_turn(chunks, *phases)
    fabric, ranks, count = request.cluster.fabric, len(request.gpus), len(whole.chunk)
    stage = Synthesized(
        n_ranks=ranks,
        src=whole.src,
        dst=whole.dst,
        share=areas(chunks.region)[whole.chunk],
        after_sent=Ragged.grouped(whole.after_sent[0], whole.after_sent[1], count),
        after_arrived=Ragged.grouped(whole.after_arrived[0], whole.after_arrived[1], count),
        per_shard=chunks.per_shard,
        chunk=whole.chunk,
        region=chunks.region,
        effect=whole.effect,
        hop=whole.hop,
        paths=Paths(whole.links, graph.gpus, fabric.src, fabric.dst),
    )
    return request.operation.schedule(method, ranks, [stage])


def _phase(graph: SynthesisGraph, plan: Plan, sums: bool) -> _Phase:
    """The sends of one phase.

    A sum was planned on the reversed network, so its paths run from last arc to first.
    """
    network, order = graph.network, slice(None, None, -1 if sums else 1)
    used, hop = np.unique(plan.hop[order], return_inverse=True)
    arcs = plan.arcs.take(used)
    if sums:
        arcs = Ragged(
            arcs.values[arcs.offsets[arcs.row_of_value + 1] - 1 - arcs.place_in_row], arcs.offsets
        )

    def waits(after: Ragged) -> Ints:
        pairs = np.array([after.row_of_value, after.values])
        return len(hop) - 1 - pairs[::-1] if sums else pairs

    return _Phase(
        chunk=plan.chunk[order],
        src=network.src[arcs.values[arcs.offsets[:-1]]][hop],
        dst=network.dst[arcs.values[arcs.offsets[1:] - 1]][hop],
        effect=np.full(len(hop), Effect.ADD if sums else Effect.COPY, np.int64),
        hop=hop,
        links=Ragged(graph.links[network.link[arcs.values]], arcs.offsets),
        after_sent=waits(plan.after_sent),
        after_arrived=waits(plan.after_arrived),
    )


def _in_turn(chunks: Chunks, summing: _Phase, spreading: _Phase) -> _Phase:
    """Joins an all-reduce's phases. Each chunk spreads as soon as it is summed at its origin."""
    first = len(summing.chunk)
    last_adds = np.flatnonzero(summing.dst == chunks.origin[summing.chunk])
    first_copies = np.flatnonzero(spreading.src == chunks.origin[spreading.chunk])
    adds = Ragged.grouped(summing.chunk[last_adds], last_adds, len(chunks))
    awaited = adds.take(spreading.chunk[first_copies])
    handover = np.array([first + first_copies[awaited.row_of_value], awaited.values])
    both = (summing.links, spreading.links)
    return _Phase(
        chunk=np.hstack([summing.chunk, spreading.chunk]),
        src=np.hstack([summing.src, spreading.src]),
        dst=np.hstack([summing.dst, spreading.dst]),
        effect=np.hstack([summing.effect, spreading.effect]),
        hop=np.hstack([summing.hop, len(summing.links) + spreading.hop]),
        links=Ragged.from_lengths(
            np.hstack([h.values for h in both]), np.hstack([h.lengths for h in both])
        ),
        after_sent=np.hstack([summing.after_sent, first + spreading.after_sent]),
        after_arrived=np.hstack([summing.after_arrived, handover, first + spreading.after_arrived]),
    )
