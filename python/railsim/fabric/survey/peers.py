"""Finds the hosts or switches that are cabled alike, and what is usual among them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

Number = TypeVar("Number", int, float)


def peer_groups(switches_above: Mapping[str, Sequence[str]]) -> list[list[str]]:
    """Groups the nodes that hang from mostly the same switches, each group in the given order.

    The commonest sets of switches found the groups. A node then joins the group that has at
    least half of its switches, so a stray cable neither splits a group nor merges two.
    """
    sets = {node: tuple(sorted(switches)) for node, switches in switches_above.items() if switches}
    popularity = Counter(sets.values())
    group_of_switch: dict[str, int] = {}
    group_of_set: dict[tuple[str, ...], int] = {}
    for switches in sorted(popularity, key=lambda one: (-popularity[one], -len(set(one)))):
        known = Counter(group_of_switch[one] for one in switches if one in group_of_switch)
        group, shared = known.most_common(1)[0] if known else (0, 0)
        if 2 * shared < len(switches):
            group = len(group_of_set)
            group_of_switch |= {one: group for one in switches if one not in group_of_switch}
        group_of_set[switches] = group
    groups: dict[int, list[str]] = defaultdict(list)
    for node, switches in sets.items():
        groups[group_of_set[switches]].append(node)
    return list(groups.values())


def usual(figures: Iterable[Number]) -> Number:
    """The highest figure that a third of these reach. Faults only lower a speed or a count."""
    ordered = sorted(figures, reverse=True)
    return ordered[(len(ordered) - 1) // 3]
