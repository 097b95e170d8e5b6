"""Finds the hosts or switches that are cabled alike, and what is usual among them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

Number = TypeVar("Number", int, float)


def peer_groups(switches_above: Mapping[str, Sequence[str]]) -> list[list[str]]:
    """Groups the hosts or switches that are cabled to mostly the same switches above them.

    The most common sets of switches start the groups. A node joins an existing group if that group
    has at least half of the node's switches. So one stray cable neither splits a group nor merges
    two. Within a group, the nodes keep their order.

    Example:
        >>> peer_groups({"a": ["L0", "L1"], "b": ["L2", "L3"], "c": ["L0", "L9"]})
        [['a', 'c'], ['b']]
    """
    sets = {node: tuple(sorted(switches)) for node, switches in switches_above.items() if switches}
    popularity = Counter(sets.values())
    group_of_switch: dict[str, int] = {}
    group_of_set: dict[tuple[str, ...], int] = {}
    for switches in sorted(popularity, key=lambda names: (-popularity[names], -len(set(names)))):
        votes = Counter(group_of_switch[switch] for switch in switches if switch in group_of_switch)
        group, shared = votes.most_common(1)[0] if votes else (0, 0)
        if 2 * shared < len(switches):
            group = len(group_of_set)
            group_of_switch |= {
                switch: group for switch in switches if switch not in group_of_switch
            }
        group_of_set[switches] = group
    groups: dict[int, list[str]] = defaultdict(list)
    for node, switches in sets.items():
        groups[group_of_set[switches]].append(node)
    return list(groups.values())


def healthy_value(values: Iterable[Number]) -> Number:
    """Returns the highest value that at least a third of the values reach.

    A fault only ever lowers a speed or a count, so the healthy value is among the highest.
    """
    ordered = sorted(values, reverse=True)
    return ordered[(len(ordered) - 1) // 3]
