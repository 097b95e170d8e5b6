"""Works out which leaf each NIC belongs on, from how the hosts around it are cabled.

A stripe is a set of hosts that share their leaves. Within a stripe, each slot belongs on the leaf
that most hosts use for that slot, which is its home leaf. In this example each column is a host.
The third host has two cables swapped, and the fourth lacks a cable:

    slot 0:  A  A  B  A      belongs on A
    slot 1:  B  B  A  -      belongs on B

A stripe that is too small to fill a leaf for each rail may instead be packed, so that its rails
follow one another through the ports of fewer leaves. railsim takes whichever of the two layouts
matches more cables.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import multimode
from typing import NamedTuple

from railsim.fabric.survey.peers import peer_groups
from railsim.fabric.survey.records import NicCable, ports_per_nic

# If a larger share of a stripe's cables is out of place, the stripe follows no known layout.
_MOST_STRAY_SHARE = 0.25
# The two cables of a single swap may be out of place in a stripe of any size.
_ONE_SWAP = 2


class HostSlot(NamedTuple):
    """One compute port of one host."""

    host: str
    slot: int


class Stripe(NamedTuple):
    """Hosts that share their leaves, in one plane of the network."""

    hosts: list[str]
    slots: range
    homes: dict[HostSlot, str]
    """The leaf that each port belongs on. A slot that no host of the stripe has is left out."""
    has_rails: bool
    """Whether a NIC on another leaf is out of place. In a fat tree, any leaf will do."""


@dataclass(frozen=True)
class RailLayout:
    """The stripes of a survey, which say where each NIC's cable should lead."""

    stripes: list[Stripe]
    leaves: dict[HostSlot, str]
    """The leaf that each port is really cabled to."""

    @staticmethod
    def of(
        hosts: Iterable[str], nics: Iterable[NicCable], slots: int, host_size: int
    ) -> "RailLayout":
        """Finds the stripes. If a NIC has several ports, each is a plane with its own stripes."""
        ports = ports_per_nic(slots, host_size)
        leaves = {HostSlot(cable.host, cable.slot): cable.switch for cable in nics}
        names = list(hosts)
        planes = (range(plane, slots, ports) for plane in range(ports))
        stripes = [stripe for plane in planes for stripe in _stripes(names, plane, leaves)]
        return RailLayout(stripes, leaves)

    @property
    def has_rails(self) -> bool:
        return any(stripe.has_rails for stripe in self.stripes)

    def homes(self) -> dict[HostSlot, str]:
        """Returns the leaf that each port belongs on, over all stripes."""
        return {
            host_slot: leaf for stripe in self.stripes for host_slot, leaf in stripe.homes.items()
        }

    def slots_served(self) -> dict[str, set[int]]:
        """Returns the slots that belong on each leaf."""
        served = defaultdict(set)
        for host_slot, leaf in self.homes().items():
            served[leaf].add(host_slot.slot)
        return dict(served)

    def strays(self) -> dict[HostSlot, str]:
        """Returns the home leaf of each port that is cabled to a leaf of other rails."""
        served = self.slots_served()
        return {
            host_slot: home
            for stripe in self.stripes
            if stripe.has_rails
            for host_slot, home in stripe.homes.items()
            if host_slot.slot not in served.get(self.leaves.get(host_slot, home), {host_slot.slot})
        }


def _stripes(hosts: list[str], slots: range, leaves: Mapping[HostSlot, str]) -> list[Stripe]:
    """Groups the hosts into stripes, and picks the layout that best explains each stripe."""
    leaves_of_host = {
        host: [leaves[host_slot] for slot in slots if (host_slot := HostSlot(host, slot)) in leaves]
        for host in hosts
    }
    cables_on_leaf = Counter(
        leaf for host_leaves in leaves_of_host.values() for leaf in host_leaves
    )
    hosts_mostly_on_one_leaf = sum(
        2 * max(Counter(host_leaves).values(), default=0) > len(host_leaves)
        for host_leaves in leaves_of_host.values()
    )
    is_fat_tree = 2 * hosts_mostly_on_one_leaf > len(hosts)
    full_leaf_sizes = multimode(cables_on_leaf.values())
    stripes = []
    for members in peer_groups(leaves_of_host):
        host_slots = [HostSlot(host, slot) for slot in slots for host in members]
        leaf_per_rail = _by_majority(_runs(host_slots, len(members)), leaves, cables_on_leaf)
        packed_layouts = []
        if len({leaves[host_slot] for host_slot in host_slots if host_slot in leaves}) > 1:
            packed_layouts = [
                _by_majority(_runs(host_slots, size), leaves, cables_on_leaf)
                for size in full_leaf_sizes
                if size > len(members)
            ]
        layouts = [leaf_per_rail, *packed_layouts]
        misfits = [
            sum(leaves.get(host_slot, home) != home for host_slot, home in layout.items())
            for layout in layouts
        ]
        # If each rail has a leaf and no size of leaf is the most common, then one moved cable
        # could pass for packing. A packed layout must then win by more than one cable.
        is_doubtful = len(full_leaf_sizes) > 1 and len(set(leaf_per_rail.values())) == len(slots)
        penalty = 1 if is_doubtful else 0
        scores = [misfits[0], *(count + penalty for count in misfits[1:])]
        homes = layouts[scores.index(min(scores))]
        is_orderly = min(misfits) <= max(_ONE_SWAP, _MOST_STRAY_SHARE * len(host_slots))
        has_rails = is_orderly and not is_fat_tree and len(set(homes.values())) > 1
        stripes.append(Stripe(members, slots, homes, has_rails))
    return stripes


def _runs(host_slots: list[HostSlot], length: int) -> list[list[HostSlot]]:
    """Cuts a list of ports into consecutive runs of this length."""
    return [host_slots[first : first + length] for first in range(0, len(host_slots), length)]


def _by_majority(
    runs: list[list[HostSlot]], leaves: Mapping[HostSlot, str], cables_on_leaf: Mapping[str, int]
) -> dict[HostSlot, str]:
    """Gives each run of ports a home leaf: the leaf that most of them are cabled to.

    A tie goes to the leaf with fewer other cables. After that, the nth run prefers the nth leaf in
    order of name, because sites number their leaves by rail.
    """
    votes = [Counter(leaves[host_slot] for host_slot in run if host_slot in leaves) for run in runs]
    by_name = sorted(
        {leaf for run_votes in votes for leaf in run_votes}, key=lambda name: (len(name), name)
    )
    homes: dict[HostSlot, str] = {}
    for place, (run, run_votes) in enumerate(zip(runs, votes, strict=True)):
        same_place_by_name = by_name[place : place + 1]
        if ranked := {
            leaf: (count, -cables_on_leaf[leaf], leaf in same_place_by_name)
            for leaf, count in run_votes.items()
        }:
            homes |= dict.fromkeys(run, max(ranked, key=ranked.__getitem__))
    return homes
