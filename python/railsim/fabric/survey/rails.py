"""Works out which leaf each NIC belongs on, from how the hosts around it are cabled.

A stripe is a set of hosts that share their leaves. Within a stripe, each slot belongs on the leaf
where most hosts have it. Here the third host has two cables swapped, and the fourth lacks one:

    slot 0:  A  A  B  A      belongs on A
    slot 1:  B  B  A  -      belongs on B

A stripe too small to fill a leaf for each rail may instead be packed: its rails follow one another
through the ports of fewer leaves. Whichever of the two layouts fits more cables is taken.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import multimode
from typing import NamedTuple

from railsim.fabric.survey.peers import peer_groups
from railsim.fabric.survey.records import NicCable, ports_per_nic

# A stripe with more cables than this out of place follows no rule that we know. One swap is allowed
# in a stripe of any size.
_MOST_STRAY_SHARE, _ONE_SWAP = 0.25, 2


class Seat(NamedTuple):
    """One compute port of one host."""

    host: str
    slot: int


class Stripe(NamedTuple):
    hosts: list[str]
    slots: range
    homes: dict[Seat, str]
    """The leaf that each seat belongs on. A slot that no host of the stripe has is left out."""
    has_rails: bool
    """Whether a NIC on another leaf is out of place. In a fat tree, any leaf will do."""


@dataclass(frozen=True)
class RailLayout:
    stripes: list[Stripe]
    leaves: dict[Seat, str]
    """The leaf that each seat is cabled to."""

    @staticmethod
    def of(
        hosts: Iterable[str], nics: Iterable[NicCable], slots: int, host_size: int
    ) -> "RailLayout":
        """Where a NIC has several ports, each is a plane with its own stripes."""
        ports = ports_per_nic(slots, host_size)
        leaves = {Seat(one.host, one.slot): one.switch for one in nics}
        names = list(hosts)
        planes = (range(plane, slots, ports) for plane in range(ports))
        return RailLayout([s for plane in planes for s in _stripes(names, plane, leaves)], leaves)

    @property
    def has_rails(self) -> bool:
        return any(stripe.has_rails for stripe in self.stripes)

    def homes(self) -> dict[Seat, str]:
        return {seat: leaf for stripe in self.stripes for seat, leaf in stripe.homes.items()}

    def slots_served(self) -> dict[str, set[int]]:
        """The slots that belong on each leaf."""
        served = defaultdict(set)
        for seat, leaf in self.homes().items():
            served[leaf].add(seat.slot)
        return dict(served)

    def strays(self) -> dict[Seat, str]:
        """The seats that are cabled to a leaf of other rails, and the leaf that each belongs on."""
        served = self.slots_served()
        return {
            seat: home
            for stripe in self.stripes
            if stripe.has_rails
            for seat, home in stripe.homes.items()
            if seat.slot not in served.get(self.leaves.get(seat, home), {seat.slot})
        }


def _stripes(hosts: list[str], slots: range, leaves: Mapping[Seat, str]) -> list[Stripe]:
    above = {
        host: [leaves[seat] for slot in slots if (seat := Seat(host, slot)) in leaves]
        for host in hosts
    }
    loads = Counter(leaf for own in above.values() for leaf in own)
    on_one_leaf = sum(
        2 * max(Counter(own).values(), default=0) > len(own) for own in above.values()
    )
    is_fat_tree = 2 * on_one_leaf > len(hosts)
    full_leaves = multimode(loads.values())
    stripes = []
    for members in peer_groups(above):
        seats = [Seat(host, slot) for slot in slots for host in members]
        layouts = [_by_majority(_runs(seats, len(members)), leaves, loads)]
        if len({leaves[seat] for seat in seats if seat in leaves}) > 1:
            sizes = (size for size in full_leaves if size > len(members))
            layouts += [_by_majority(_runs(seats, size), leaves, loads) for size in sizes]
        misfits = [sum(leaves.get(s, home) != home for s, home in one.items()) for one in layouts]
        # With a leaf a rail and no two equally full, one moved cable could pass for packing.
        is_doubtful = len(full_leaves) > 1 and len(set(layouts[0].values())) == len(slots)
        scores = [misfits[0], *(count + is_doubtful for count in misfits[1:])]
        homes = layouts[scores.index(min(scores))]
        is_orderly = min(misfits) <= max(_ONE_SWAP, _MOST_STRAY_SHARE * len(seats))
        has_rails = is_orderly and not is_fat_tree and len(set(homes.values())) > 1
        stripes.append(Stripe(members, slots, homes, has_rails))
    return stripes


def _runs(seats: list[Seat], length: int) -> list[list[Seat]]:
    return [seats[first : first + length] for first in range(0, len(seats), length)]


def _by_majority(
    runs: list[list[Seat]], leaves: Mapping[Seat, str], loads: Mapping[str, int]
) -> dict[Seat, str]:
    """Puts each run of seats on the leaf that has most of them.

    A tie goes to the leaf with fewer other cables, and then to the one whose name has the run's
    place, since sites number their leaves by rail.
    """
    votes = [Counter(leaves[seat] for seat in run if seat in leaves) for run in runs]
    by_name = sorted({leaf for own in votes for leaf in own}, key=lambda one: (len(one), one))
    homes: dict[Seat, str] = {}
    for place, (run, own) in enumerate(zip(runs, votes, strict=True)):
        namesake = by_name[place : place + 1]
        if ranked := {leaf: (n, -loads[leaf], leaf in namesake) for leaf, n in own.items()}:
            homes |= dict.fromkeys(run, max(ranked, key=ranked.__getitem__))
    return homes
