"""A folded Clos network of any size: its tiers, and the cables between them.

An endpoint is one NIC port. A level is a tier's index, from 0 for the leaves. A group is the set of
switches in a tier that serve the same endpoints: a single leaf, or the spines of one pod.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from railsim._base.columns import Ints, ints
from railsim._base.divisors import ceil_div, divisors

T = TypeVar("T")
_ROUNDING = 1e-9


class DoesNotFitError(Exception):
    """The switches of a tier have too few ports for what was asked of them.

    A group at this `level` can serve any multiple of `step` endpoints, up to `most`.
    """

    def __init__(self, level: int, most: int, step: int) -> None:
        self.level = level
        self.most = most
        self.step = step


@dataclass(frozen=True)
class Tier:
    """A tier of switches. It has `groups` groups, each of `width` switches."""

    groups: int
    width: int
    reach: int
    """The number of endpoints under a full group."""
    uplinks: int
    """The number of uplinks on each switch of a full group."""

    @property
    def switches(self) -> int:
        return self.groups * self.width


@dataclass(frozen=True)
class Clos:
    """A folded Clos network. Each tuple has a value for each tier, from the leaves up.

    A radix counts ports at the speed of a switch's fastest link. A slower link takes part of a
    port.

    Example:
        With 4 ports on a switch, 16 endpoints need 8 leaves, 4 pods of 2 spines, and 4 cores.

        >>> [(tier.groups, tier.width) for tier in Clos(16, radixes=(4,)).tiers]
        [(8, 1), (4, 2), (1, 4)]
    """

    endpoints: int
    radixes: tuple[int, ...]
    """The last radix also applies to any higher tiers, as does the last of `speeds`."""
    oversubscriptions: tuple[float, ...] = ()
    speeds: tuple[float, ...] = (1.0,)
    """The bandwidth of a link that climbs to each tier."""
    reaches: tuple[int | None, ...] = ()
    """The endpoints under one group of each tier. None means as many as the ports allow."""
    needs_spines: bool = False
    """Whether to build a second tier even if one switch could hold all the endpoints."""

    def radix(self, level: int) -> int:
        return self.radixes[min(level, len(self.radixes) - 1)]

    def speed(self, level: int) -> float:
        return self.speeds[min(level, len(self.speeds) - 1)]

    @cached_property
    def leaves(self) -> Tier:
        """The tier of leaves, as it would be with another tier above it."""
        endpoints_as_tier = Tier(groups=self.endpoints, width=1, reach=1, uplinks=1)
        return self._tier_over(endpoints_as_tier, 0)

    @property
    def leaf_reach(self) -> int:
        """The endpoints under a full leaf, leaving ports for uplinks wherever that is possible."""
        try:
            return self.leaves.reach
        except DoesNotFitError:
            # A network of one switch needs no uplinks, so it is valid even without room for any.
            return self.tiers[0].reach

    @cached_property
    def tiers(self) -> list[Tier]:
        """The tiers from the leaves up. Tiers are added until one group joins all below it."""
        if self._one_group_holds(self.endpoints, 0) and not self.needs_spines:
            return [Tier(groups=1, width=1, reach=self._reach_of_top(1, 0), uplinks=0)]
        tiers = [self.leaves]
        while not self._one_group_holds(tiers[-1].groups, len(tiers)):
            tiers.append(self._tier_over(tiers[-1], len(tiers)))
        below = tiers[-1]
        level = len(tiers)
        # Every switch below reaches each of its top switches by the same number of cables.
        parents = next(
            count
            for count in divisors(below.uplinks)
            if self._cables_per_parent(below, count).sum() <= self.radix(level)
        )
        reach = self._reach_of_top(below.reach, level)
        return [*tiers, Tier(groups=1, width=below.width * parents, reach=reach, uplinks=0)]

    @property
    def capacity(self) -> int:
        """The most endpoints that this many tiers hold."""
        return self.tiers[-1].reach

    @property
    def capacity_below(self) -> int:
        """The most endpoints that one tier fewer would hold."""
        top = len(self.tiers) - 2
        lowest_top = 1 if self.needs_spines else 0
        if top < lowest_top:
            return 0
        return self._reach_of_top(self.tiers[top - 1].reach if top else 1, top)

    def thinning(self, level: int) -> float:
        """Returns what a full group's endpoints can send, divided by what its uplinks carry."""
        return self.tiers[level].reach * self.speed(0) / self._up_bandwidth(level)

    def leaf_of(self, endpoints: Ints) -> Ints:
        return endpoints // self.tiers[0].reach

    def cables(self, level: int) -> tuple[Ints, Ints]:
        """Returns the lower and upper switch of each cable that climbs from `tiers[level]`.

        Switches are numbered within their tiers. A part-filled group gets uplinks in proportion to
        its endpoints here, and `extra_cables` lists any more that it needs.
        """
        return self._ends(level, self._cables_per_parent(self.tiers[level], self._parents(level)))

    def extra_cables(self, level: int) -> tuple[Ints, Ints]:
        """Returns the further uplinks that a part-filled group needs in an oversubscribed tier.

        A ring sends as much out of a leaf with one server as out of a full leaf. So the group gets
        enough uplinks for all the traffic that can reach it from below. It gets no more than a full
        group has, and no more than the top switches have ports left for.
        """
        tier = self.tiers[level]
        parents = self._parents(level)
        regular = self._cables_per_parent(tier, parents)
        wanted = math.ceil(self._last_fill(level) * (tier.uplinks // parents) - _ROUNDING)
        if level == len(self.tiers) - 2:
            wanted = min(wanted, self.radix(level + 1) - int(regular[:-1].sum()))
        extra = np.zeros_like(regular)
        extra[-1] = max(wanted - regular[-1], 0)
        return self._ends(level, extra)

    def _last_fill(self, level: int) -> float:
        """Returns the share of a full group's uplinks that the tier's last group can fill."""
        tier = self.tiers[level]
        if level == 0:
            arriving = (self.endpoints - (tier.groups - 1) * tier.reach) * self.speed(0)
        else:
            below = self.tiers[level - 1]
            full_members = (below.groups - 1) % (tier.reach // below.reach)
            arriving = (full_members + self._last_fill(level - 1)) * self._up_bandwidth(level - 1)
        return min(arriving / self._up_bandwidth(level), 1.0)

    def _up_bandwidth(self, level: int) -> float:
        """Returns the bandwidth of all the uplinks of a full group."""
        return self.tiers[level].width * self.tiers[level].uplinks * self.speed(level + 1)

    def _parents(self, level: int) -> int:
        """Returns how many switches of the next tier each switch is cabled to."""
        return self.tiers[level + 1].width // self.tiers[level].width

    def _ends(self, level: int, cables_per_parent: Ints) -> tuple[Ints, Ints]:
        """Lists the ends of cables, given how many a switch of each group has to each parent."""
        lower, upper = self.tiers[level : level + 2]
        parents = self._parents(level)
        switch, branch = np.divmod(np.arange(lower.switches * parents), parents)
        group, place_in_group = np.divmod(switch, lower.width)
        upper_group = group * lower.reach // upper.reach
        parent = upper_group * upper.width + place_in_group * parents + branch
        counts = cables_per_parent[group]
        return np.repeat(switch, counts), np.repeat(parent, counts)

    def _one_group_holds(self, groups_below: int, level: int) -> bool:
        """Whether a single group at this level can join all the groups below it."""
        reach = _at(self.reaches, level, None) or self.endpoints
        return groups_below <= self.radix(level) and self.endpoints <= reach

    def _reach_of_top(self, reach_below: int, level: int) -> int:
        """Returns the most endpoints that the network holds if this level is its top."""
        by_ports = reach_below * self.radix(level)
        return min(by_ports, _at(self.reaches, level, None) or by_ports)

    def _tier_over(self, below: Tier, level: int) -> Tier:
        """Lays out the tier above `below`, leaving ports for a further tier above that."""
        ratio = _at(self.oversubscriptions, level, 1.0)
        speedup = self._speedup(level)
        # A switch's capacity is counted in units of one downlink's bandwidth.
        capacity = self.radix(level) * max(speedup, 1.0)
        uplinks = math.floor(capacity / (1 + ratio) / speedup + _ROUNDING)
        # `members` is the number of groups of the tier below that one new group joins.
        members = math.floor(uplinks * speedup * ratio + _ROUNDING)
        parents = below.uplinks
        reach = _at(self.reaches, level, None)
        does_not_fit = DoesNotFitError(level, members * below.reach, below.reach)
        if reach is not None:
            # The user chose the size of a group, so find the fewest switches that can serve it.
            members, left_over = divmod(reach, below.reach)
            for parents in divisors(below.uplinks):
                downlinks = members * below.uplinks // parents
                uplinks = max(round(downlinks / ratio / speedup), 1)
                if not left_over and downlinks + uplinks * speedup <= capacity + _ROUNDING:
                    break
            else:
                raise does_not_fit
        elif members < 2:
            raise does_not_fit
        return Tier(
            groups=ceil_div(below.groups, members),
            width=below.width * parents,
            reach=below.reach * members,
            uplinks=uplinks,
        )

    def _speedup(self, level: int) -> float:
        """Returns the speed of a switch's uplink divided by the speed of its downlink."""
        return self.speed(level + 1) / self.speed(level)

    def _cables_per_parent(self, tier: Tier, parents: int) -> Ints:
        """For each group, returns how many cables one of its switches has to each parent.

        The count is in proportion to the endpoints that the group serves, rounded up.
        """
        served = np.minimum(tier.reach, self.endpoints - np.arange(tier.groups) * tier.reach)
        return ceil_div(ints(served * (tier.uplinks // parents)), tier.reach)


def _at(values: tuple[T, ...], level: int, default: T) -> T:
    return values[level] if level < len(values) else default
