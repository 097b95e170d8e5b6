"""Takes the end of an earlier step out of a rank's timeline.

A host runs ahead of its GPU, so a trace may begin while the GPU still has a backlog of kernels from
the step before. The traced steps begin on the GPU when that backlog ends. The host keeps its lead
only as far as it also ends with one, since then it has that lead in every step of a long run.

    recorded    host  |step 1 |step 2 |
                GPU   |backlog    |step 1 |step 2 |
    read as     GPU   |step 1 |step 2 |
"""

from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints
from railsim.formats.traces.kineto import Activities


class TimedGraph(NamedTuple):
    start: Floats
    end: Floats
    waits: Ints
    """Nodes in one row, and in another the nodes that they wait for."""


def without_backlog(graph: TimedGraph, gpu: Activities, host: Ints) -> TimedGraph:
    """The backlog takes no time, and the nodes of the `host` start ahead by its lead.

    A new last node has all of the host's work, since no network makes the steps shorter than that.
    """
    start, end, waits = graph
    durations = end - start
    work = durations[host].sum()
    lead = np.clip(gpu.end.max() - end[host[-1]], 0.0, gpu.backlog_end)
    early = host[start[host] <= lead]
    cut = np.append(np.flatnonzero(gpu.is_backlog), early)
    # A gap before one of those nodes would lead to nothing.
    gaps = np.arange(host[-1] + 1, len(end))
    cut = np.append(cut, np.setdiff1d(gaps, waits[1, ~np.isin(waits[0], cut)]))
    waits = waits[:, ~np.isin(waits[0], cut)]
    durations[cut] = 0.0
    durations[early] = (end[early] - lead).clip(0)
    end = end - _advances(TimedGraph(start, end, waits), cut, end[cut] - durations[cut])
    return TimedGraph(np.append(end - durations, 0.0), np.append(end, work), waits)


def _advances(graph: TimedGraph, firsts: Ints, sooner: Floats) -> Floats:
    """How much sooner each node ends, if the `firsts`, which wait for nothing, end `sooner`.

    A node advances as far as one that it waits for, plus the slack that it had after that one. The
    least such sum counts, so it is a shortest path from a root before the first nodes.
    """
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import dijkstra

    start, end, waits = graph
    root = len(end)
    later, earlier = np.divmod(np.unique(waits[0] * root + waits[1]), root)
    slack = np.append((start[later] - end[earlier]).clip(0), sooner)
    edges = np.append(earlier, np.full_like(firsts, root)), np.append(later, firsts)
    advances: Floats = dijkstra(csr_array((slack, edges), shape=(root + 1,) * 2), indices=root)
    return advances[:root]
