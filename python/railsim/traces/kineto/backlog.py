"""Removes the end of an earlier step from a rank's timeline.

A host runs ahead of its GPU, so a trace may begin while the GPU still has a backlog of kernels from
the step before. On the GPU, the traced steps begin when that backlog ends. The host keeps only as
much of its lead as it still has at the end of the trace, since it would have that much in every
step of a long run.

    recorded    host  |step 1 |step 2 |
                GPU   |backlog    |step 1 |step 2 |
    read as     GPU   |step 1 |step 2 |
"""

from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints
from railsim.formats.traces.kineto import GpuActivities
from railsim.formats.traces.rank import NodeWaits


class TimedGraph(NamedTuple):
    """When each node starts and ends, and which nodes wait for which."""

    start: Floats
    end: Floats
    waits: NodeWaits


def without_backlog(graph: TimedGraph, gpu: GpuActivities, host_nodes: Ints) -> TimedGraph:
    """Makes the backlog take no time, and moves the host's nodes earlier by the host's lead.

    The result also has a new last node that lasts as long as all the host's work, because no
    network can make the steps shorter than that.
    """
    start, end, waits = graph
    durations = end - start
    host_work = durations[host_nodes].sum()
    lead = np.clip(gpu.end.max() - end[host_nodes[-1]], 0.0, gpu.backlog_end)
    within_lead = host_nodes[start[host_nodes] <= lead]
    # These nodes move to time 0, and wait for nothing.
    sources = np.append(np.flatnonzero(gpu.is_backlog), within_lead)
    # So do the gaps that led only to such nodes.
    gaps = np.arange(host_nodes[-1] + 1, len(end))
    still_awaited = waits.awaited[~np.isin(waits.waiting, sources)]
    sources = np.append(sources, np.setdiff1d(gaps, still_awaited))
    waits = waits.select(~np.isin(waits.waiting, sources))
    durations[sources] = 0.0
    durations[within_lead] = (end[within_lead] - lead).clip(0)
    end = end - _advances(TimedGraph(start, end, waits), sources, end[sources] - durations[sources])
    return TimedGraph(np.append(end - durations, 0.0), np.append(end, host_work), waits)


def _advances(graph: TimedGraph, sources: Ints, source_advances: Floats) -> Floats:
    """Returns how much sooner each node ends, given how much sooner the `sources` end.

    The sources wait for nothing. Any other node can advance as far as a node that it waits for,
    plus the slack that it had after that node, and the smallest such sum decides. So an advance is
    the length of a shortest path from an extra root node that lies before all the sources.
    """
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import dijkstra

    start, end, waits = graph
    root = len(end)
    # A sparse matrix would add up the slack of repeated edges, so each edge is kept once.
    waiting, awaited = np.divmod(np.unique(waits.waiting * root + waits.awaited), root)
    slack = np.append((start[waiting] - end[awaited]).clip(0), source_advances)
    tails = np.append(awaited, np.full_like(sources, root))
    heads = np.append(waiting, sources)
    edges = csr_array((slack, (tails, heads)), shape=(root + 1, root + 1))
    advances: Floats = dijkstra(edges, indices=root)
    return advances[:root]
