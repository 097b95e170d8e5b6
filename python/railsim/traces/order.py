"""Checks and sorts what waits for what. `waits` has a row of nodes, and one of those awaited."""

import heapq

import numpy as np

from railsim._base.columns import Ints, Ragged, ints


def in_a_cycle(waits: Ints, count: int) -> Ints:
    """The nodes of some set in which each waits for all the others, or else none."""
    if (waits[0] > waits[1]).all():
        return ints([])
    if (own := waits[0, waits[0] == waits[1]]).size:
        return ints(own[:1])
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(waits.shape[1], np.bool_), tuple(waits)), shape=(count, count))
    _, component = connected_components(graph, connection="strong")
    cycles = np.flatnonzero(np.bincount(component) > 1)
    return np.flatnonzero(component == cycles[0]) if cycles.size else ints([])


def in_order(waits: Ints, count: int) -> Ints:
    """The nodes of a graph with no cycle, each after all that it waits for, the lowest first."""
    if (waits[0] > waits[1]).all():
        return np.arange(count)
    released = Ragged.grouped(waits[1], waits[0], count)
    values, offsets = released.values.tolist(), released.offsets.tolist()
    awaiting = np.bincount(waits[0], minlength=count)
    ready, left, order = np.flatnonzero(awaiting == 0).tolist(), awaiting.tolist(), []
    while ready:
        order.append(node := heapq.heappop(ready))
        for later in values[offsets[node] : offsets[node + 1]]:
            left[later] -= 1
            if not left[later]:
                heapq.heappush(ready, later)
    return ints(order)


def in_turn(nodes: Ints, queue: Ints) -> Ints:
    """The waits by which each of `nodes` follows the one before it in its queue."""
    by_queue = np.argsort(queue, kind="stable")
    nodes, is_same = nodes[by_queue], np.diff(queue[by_queue]) == 0
    return np.array([nodes[1:][is_same], nodes[:-1][is_same]])
