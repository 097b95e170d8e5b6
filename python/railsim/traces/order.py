"""Finds cycles in a graph of waits, and puts its nodes in an order in which they can run."""

import heapq

import numpy as np

from railsim._base.columns import Ints, Ragged, ints
from railsim.formats.traces.rank import NodeWaits


def nodes_in_a_cycle(waits: NodeWaits, n_nodes: int) -> Ints:
    """Returns a set of nodes that all wait for each other, or no nodes if there is no cycle."""
    waiting, awaited = waits
    if (waiting > awaited).all():
        return ints([])
    if (waiting_for_themselves := waiting[waiting == awaited]).size:
        return ints(waiting_for_themselves[:1])
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    edges = np.ones(len(waiting), np.bool_)
    graph = coo_array((edges, (waiting, awaited)), shape=(n_nodes, n_nodes))
    _, component = connected_components(graph, connection="strong")
    cycles = np.flatnonzero(np.bincount(component) > 1)
    return np.flatnonzero(component == cycles[0]) if cycles.size else ints([])


def topological_order(waits: NodeWaits, n_nodes: int) -> Ints:
    """Sorts the nodes of an acyclic graph topologically. The lowest ready node goes first.

    Example:
        Node 0 waits for node 2.

        >>> topological_order(NodeWaits.from_pairs([(0, 2)]), 4).tolist()
        [1, 2, 0, 3]
    """
    waiting, awaited = waits
    if (waiting > awaited).all():
        return np.arange(n_nodes)
    dependents_of = Ragged.grouped(awaited, waiting, n_nodes)
    dependents = dependents_of.values.tolist()
    offsets = dependents_of.offsets.tolist()
    n_waits = np.bincount(waiting, minlength=n_nodes)
    waits_left = n_waits.tolist()
    ready = np.flatnonzero(n_waits == 0).tolist()
    order = []
    while ready:
        node = heapq.heappop(ready)
        order.append(node)
        for dependent in dependents[offsets[node] : offsets[node + 1]]:
            waits_left[dependent] -= 1
            if not waits_left[dependent]:
                heapq.heappush(ready, dependent)
    return ints(order)


def queue_waits(nodes: Ints, queue: Ints) -> NodeWaits:
    """Makes each node wait for the node before it in its queue. `nodes[i]` is in `queue[i]`."""
    by_queue = np.argsort(queue, kind="stable")
    nodes = nodes[by_queue]
    is_same_queue = np.diff(queue[by_queue]) == 0
    return NodeWaits(nodes[1:], nodes[:-1]).select(is_same_queue)
