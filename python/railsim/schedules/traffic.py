"""Patterns of traffic, which say who sends what share of a size to whom.

A pattern is routed and folded once, however many tasks play it. An algorithm writes a pattern
between ranks, and `onto` then places it on GPUs. The Rust router reads the fields by their names.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from railsim._base.columns import Floats, Ints, Ragged, floats, ints
from railsim.fabric.graph import HostLink

SWITCH = -1
"""As one end of a hop, this stands for the switch in the domain of the hop's other end."""


class Steps(NamedTuple):
    """How many consecutive hops the last byte takes inside domains, and how many between them."""

    inside: float = 1
    across: float = 1


class Hops(NamedTuple):
    """A table of hops from one rank to another. The router finds the links of each hop."""

    flow: Ints
    """The flow that the hop belongs to."""
    src: Ints
    dst: Ints
    weight: Floats
    """The bytes that the hop carries for each byte of its flow."""


class Pins(NamedTuple):
    """Links that flows use without being routed. The pins of one flow together count as one hop."""

    flow: Ints
    link: Ints
    weight: Floats


class PairShares(NamedTuple):
    """A table in which `src` sends `share` of the task's size to `dst`."""

    src: Ints
    dst: Ints
    share: Floats


NO_HOPS = Hops(ints([]), ints([]), ints([]), floats([]))
NO_PINS = Pins(ints([]), ints([]), floats([]))
_ONE_HOP = Steps()


@dataclass(frozen=True, eq=False, kw_only=True)
class _RoutedPattern:
    """What a pattern's routes and latency depend on, besides the ends of its flows."""

    steps: Steps = _ONE_HOP
    communicators: Ragged = field(default_factory=lambda: Ragged.empty(0))
    """The groups of ranks that run the pattern. PXN and `relay="nccl"` relay within a group."""
    job: Ints = field(default_factory=lambda: ints([]))
    """The GPUs that may relay under `relay="job"`, or forward for a framework under `"nccl"`."""
    forwards_anywhere: bool = False
    """Whether the framework forwards wherever NCCL has no route, and not only around faults."""
    is_ring_or_tree: bool = False
    """Whether the hops belong to rings or trees, which could equally run between other ranks."""
    host_link_kinds: HostLink = HostLink.NONE
    """The host links that a hop between partitions passes at both of its ends."""
    always_through_host: bool = False
    """Whether the hops within a partition pass those host links too."""
    one_border_nic: bool = False
    """Whether all traffic from a domain to another partition uses the domain's first NIC."""
    by_nccl: bool = True
    """Whether NCCL carries the pattern. If not, the ranks form no communicators."""
    queue_pairs: int | None = None
    """How many queue pairs the library opens between two NICs, if the library is not NCCL."""
    lockstep: bool = False
    """Whether flows that could have independent rates are in lockstep, and so are one transfer."""

    def _renumbered_relays(self, new_gpu: Ints) -> dict[str, Any]:
        """Returns the fields that name relays, with each GPU g replaced by `new_gpu[g]`."""
        communicators = replace(self.communicators, values=new_gpu[self.communicators.values])
        return {"communicators": communicators, "job": new_gpu[self.job]}


@dataclass(frozen=True, eq=False)
class Flows(_RoutedPattern):
    """A list of flows with independent rates. All the hops and pins of one flow are in lockstep."""

    size: Floats
    """The size of each flow, as a share of the task's size."""
    hops: Hops = NO_HOPS
    pins: Pins = NO_PINS
    separate_patterns: bool = False
    """Whether each flow gets a separate pattern number, so that a task can play that flow alone."""
    hops_as_built: Hops | None = None
    """If the hops were planned around faults, the hops that the undamaged fabric would have had."""

    @property
    def volume(self) -> float:
        """The bytes that all hops send, for each byte of the task."""
        return float(self.pairs().share.sum())

    def pairs(self) -> PairShares:
        """Lists the sender, the receiver and the share of each hop."""
        share = self.size[self.hops.flow] * self.hops.weight
        return PairShares(self.hops.src, self.hops.dst, share)

    def onto(self, gpus: Ints) -> "Flows":
        """Places rank r on `gpus[r]`. If `gpus` is a matrix, each row gets a copy of the pattern.

        If the pattern has a single flow, or has `separate_patterns`, the copies of a flow are in
        lockstep. Otherwise each copy is a new flow.
        """
        groups = np.atleast_2d(gpus)
        if len(self.size) > 1 and not self.separate_patterns:
            size = np.tile(self.size, len(groups))
            first_flow = np.arange(len(groups)) * len(self.size)
        else:
            size = self.size
            first_flow = np.zeros(len(groups), np.int64)
        copied = self._with_hops(lambda hops: _copied_onto(hops, groups, first_flow))
        return replace(copied, size=size, communicators=Ragged.from_matrix(groups))

    def onto_each(self, groups: Ints, flow_of_group: Ints) -> "Flows":
        """Copies a pattern of a single flow onto each row of `groups`.

        Row i becomes part of flow `flow_of_group[i]`, and each flow gets a separate pattern
        number. The rows may share GPUs, so they form no communicators.
        """
        size = np.repeat(self.size, flow_of_group.max() + 1)
        hops = _copied_onto(self.hops, groups, flow_of_group)
        return replace(self, size=size, hops=hops, separate_patterns=True)

    def moved(self, new_gpu: Ints) -> "Flows":
        """Replaces each GPU g by `new_gpu[g]`. The last entry of `new_gpu` must be `SWITCH`."""
        moved = self._with_hops(
            lambda hops: hops._replace(src=new_gpu[hops.src], dst=new_gpu[hops.dst])
        )
        return replace(moved, **self._renumbered_relays(new_gpu))

    def as_built(self) -> "Flows":
        """Returns the traffic that the undamaged fabric would have had."""
        return self if self.hops_as_built is None else replace(self, hops=self.hops_as_built)

    def in_lockstep(self) -> "Flows":
        """Merges the flows into one transfer with the same bytes."""
        if self.separate_patterns or len(self.size) <= 1:
            return self
        src, dst, share = self.pairs()
        hops = Hops(np.zeros_like(src), src, dst, share)
        return replace(self, size=np.ones(1), hops=hops, lockstep=True)

    def _with_hops(self, change: Callable[[Hops], Hops]) -> "Flows":
        as_built = None if self.hops_as_built is None else change(self.hops_as_built)
        return replace(self, hops=change(self.hops), hops_as_built=as_built)


def _copied_onto(hops: Hops, groups: Ints, first_flow: Ints) -> Hops:
    """Copies hops between ranks onto each row of GPUs. Row i numbers flows from `first_flow[i]`."""
    is_one_copy = len(groups) == 1 and first_flow[0] == 0
    if is_one_copy and np.array_equal(groups[0], np.arange(groups.size)):
        return hops
    # `SWITCH` is −1, so as an index it picks this extra last column and stays `SWITCH`.
    with_switch = np.column_stack([groups, np.full(len(groups), SWITCH)])
    return Hops(
        flow=(first_flow[:, None] + hops.flow).ravel(),
        src=with_switch[:, hops.src].ravel(),
        dst=with_switch[:, hops.dst].ravel(),
        weight=np.tile(hops.weight, len(groups)),
    )


@dataclass(frozen=True, eq=False)
class Exchange(_RoutedPattern):
    """A flow from each member of a group to each other member, in a form that lists no flows.

    The methods that it shares with `Flows` mean the same as they do there.
    """

    groups: Ragged
    size: float
    """The size of each flow, as a share of the task's size."""
    shares: Floats | None = None
    """If the flows differ, a factor on `size` by the [src, dst] places within a group."""
    border_only: bool = False
    """Whether to leave out the pairs within one partition. `volume` and `pairs` keep them."""

    @staticmethod
    def of_matrix(shares: Floats) -> "Exchange":
        """Makes an exchange among all ranks from [src, dst] shares with a diagonal of zeros."""
        return Exchange(Ragged.from_rows([np.arange(len(shares))]), 1.0, shares)

    @property
    def volume(self) -> float:
        if self.shares is not None:
            return float(self.shares.sum()) * len(self.groups) * self.size
        return float(self.groups.lengths @ (self.groups.lengths - 1)) * self.size

    def pairs(self) -> PairShares:
        if self.shares is not None:
            members = self.groups.values.reshape(len(self.groups), -1)
            sender, receiver = self.shares.nonzero()
            share = np.tile(self.shares[sender, receiver] * self.size, len(members))
            return PairShares(members[:, sender].ravel(), members[:, receiver].ravel(), share)
        sender, receiver = pairs_within(self.groups)
        ranks = self.groups.values
        return PairShares(ranks[sender], ranks[receiver], np.full(len(sender), self.size))

    def among(self, ranks: Ints) -> "Exchange":
        """Restricts an exchange among all ranks to the flows between these ranks."""
        shares = None if self.shares is None else self.shares[np.ix_(ranks, ranks)]
        return replace(self, groups=Ragged.from_rows([ranks]), shares=shares)

    def onto(self, gpus: Ints) -> "Exchange":
        rows = np.atleast_2d(gpus)
        members = rows[:, self.groups.values].ravel()
        groups = Ragged.from_lengths(members, np.tile(self.groups.lengths, len(rows)))
        communicators = Ragged.from_matrix(rows) if self.by_nccl else self.communicators
        return replace(self, groups=groups, communicators=communicators)

    def moved(self, new_gpu: Ints) -> "Exchange":
        groups = replace(self.groups, values=new_gpu[self.groups.values])
        return replace(self, groups=groups, **self._renumbered_relays(new_gpu))

    def as_built(self) -> "Exchange":
        return self

    def in_lockstep(self) -> "Exchange":
        return replace(self, lockstep=True)


Pattern = Flows | Exchange


def pairs_within(groups: Ragged) -> tuple[Ints, Ints]:
    """Lists each ordered pair of different members of a group, as indices into `groups.values`."""
    peers = groups.positions_of(groups.row_of_value)
    sender = peers.row_of_value
    is_other = sender != peers.values
    return sender[is_other], peers.values[is_other]


def lockstep_flow(src: Ints, dst: Ints, weight: ArrayLike, steps: Steps = _ONE_HOP) -> Flows:
    """Makes one flow of hops that advance together, as the hops of a pipelined ring do."""
    weights = np.broadcast_to(floats(weight), src.shape)
    has_traffic = (src != dst) & (weights > 0)
    if not has_traffic.all():
        src, dst, weights = src[has_traffic], dst[has_traffic], weights[has_traffic]
    return Flows(np.ones(1), Hops(np.zeros(len(src), np.int64), src, dst, weights), steps=steps)


def independent_flows(src: Ints, dst: Ints, size: ArrayLike) -> Flows:
    """Makes a separate flow for each pair that has anything to send."""
    sizes = np.broadcast_to(floats(size), src.shape)
    has_traffic = (src != dst) & (sizes > 0)
    count = int(has_traffic.sum())
    hops = Hops(np.arange(count), src[has_traffic], dst[has_traffic], np.ones(count))
    return Flows(sizes[has_traffic], hops)


def count_pattern_numbers(pattern: Pattern) -> int:
    """Returns how many pattern numbers a pattern takes: one, unless it has `separate_patterns`."""
    return len(pattern.size) if isinstance(pattern, Flows) and pattern.separate_patterns else 1
