"""Patterns of traffic: who sends what share of a size to whom.

A pattern is routed and folded once, however many tasks play it. Its ends are ranks until `onto`
makes them GPUs.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from railsim._base.columns import Floats, Ints, Ragged, floats, ints
from railsim.fabric.graph import HostLink

SWITCH = -1
"""As one end of a hop: the switch of the other end's domain."""


class Steps(NamedTuple):
    """How many hops in a row the last byte takes, inside domains and across them."""

    inside: float = 1
    across: float = 1


class Hops(NamedTuple):
    """The ways from one rank to another that flows take. The router finds their links."""

    flow: Ints
    src: Ints
    dst: Ints
    weight: Floats
    """The bytes of this hop for each byte of its flow."""


class Pins(NamedTuple):
    """Links that flows use whatever the router says. Those of one flow make one hop."""

    flow: Ints
    link: Ints
    weight: Floats


NO_HOPS = Hops(ints([]), ints([]), ints([]), floats([]))
NO_PINS = Pins(ints([]), ints([]), floats([]))
_ONE_HOP = Steps()


@dataclass(frozen=True, eq=False, kw_only=True)
class _Routed:
    """What a pattern's routes and latency depend on, besides the ends of its flows."""

    steps: Steps = _ONE_HOP
    communicators: Ragged = field(default_factory=lambda: Ragged.empty(0))
    """The groups of ranks that it runs among. PXN and `relay="nccl"` relay only within one."""
    job: Ints = field(default_factory=lambda: ints([]))
    """The GPUs that may relay under `relay="job"`, or forward for a framework under `"nccl"`."""
    forwards_anywhere: bool = False
    """Whether that framework forwards wherever NCCL has no route, and not only around faults."""
    in_channels: bool = False
    """Whether its hops are those of rings or trees, which can as well run between other ranks."""
    through_host: HostLink = HostLink.NONE
    """The host links that a hop between partitions passes at both its ends."""
    always_through_host: bool = False
    """Whether the hops within a partition pass them too."""
    one_border_nic: bool = False
    """Whether all that leaves a domain for another partition takes that domain's first NIC."""
    by_nccl: bool = True
    """If not, its ranks form no communicators."""
    queue_pairs: int | None = None
    """How many its library opens between two NICs, if that is not NCCL."""
    paced: bool = False
    """Whether flows that could each go at their own rate advance together, as one transfer."""

    def _groups_moved(self, to: Ints) -> dict[str, Any]:
        communicators = replace(self.communicators, values=to[self.communicators.values])
        return {"communicators": communicators, "job": to[self.job]}


@dataclass(frozen=True, eq=False)
class Flows(_Routed):
    """Flows that each go at their own rate. All the hops and pins of one flow go in lock step."""

    size: Floats
    """Of each flow, as a share of the task's size."""
    hops: Hops = NO_HOPS
    pins: Pins = NO_PINS
    apart: bool = False
    """Whether each flow takes a pattern number of its own, for tasks to play one by one."""
    hops_as_built: Hops | None = None
    """If its hops were planned around faults: those that it would have taken with no fault."""

    @property
    def volume(self) -> float:
        """The bytes that all hops send, for each byte of the task."""
        return float(self.pairs()[2].sum())

    def pairs(self) -> tuple[Ints, Ints, Floats]:
        """The sender and the receiver of each hop, and its share of the task's size."""
        return self.hops.src, self.hops.dst, self.size[self.hops.flow] * self.hops.weight

    def onto(self, gpus: Ints) -> "Flows":
        """Rank r becomes `gpus[r]`. Each row of a matrix of GPUs gets a copy of the pattern.

        The copies of a lone flow, and of flows that are `apart`, go in lock step.
        """
        rows = np.atleast_2d(gpus)
        stride = len(self.size) if len(self.size) > 1 and not self.apart else 0
        size = np.tile(self.size, len(rows)) if stride else self.size
        copied = self._with_hops(lambda hops: _copies(hops, rows, np.arange(len(rows)) * stride))
        return replace(copied, size=size, communicators=Ragged.from_matrix(rows))

    def onto_each(self, rows: Ints, owner: Ints) -> "Flows":
        """Copies of a lone flow, with a pattern number for each `owner` of rows, counted from 0.

        Rows may share GPUs, so they form no communicators.
        """
        size = np.repeat(self.size, owner.max() + 1)
        return replace(self, size=size, hops=_copies(self.hops, rows, owner), apart=True)

    def moved(self, to: Ints) -> "Flows":
        """The same traffic, with GPU g now `to[g]`. The last of `to` is `SWITCH`."""
        moved = self._with_hops(lambda hops: hops._replace(src=to[hops.src], dst=to[hops.dst]))
        return replace(moved, **self._groups_moved(to))

    def as_built(self) -> "Flows":
        """The traffic that there would have been on the fabric with no fault."""
        return self if self.hops_as_built is None else replace(self, hops=self.hops_as_built)

    def in_lock_step(self) -> "Flows":
        """The same bytes as one transfer."""
        if self.apart or len(self.size) <= 1:
            return self
        src, dst, share = self.pairs()
        hops = Hops(np.zeros_like(src), src, dst, share)
        return replace(self, size=np.ones(1), hops=hops, paced=True)

    def _with_hops(self, changed: Callable[[Hops], Hops]) -> "Flows":
        as_built = None if self.hops_as_built is None else changed(self.hops_as_built)
        return replace(self, hops=changed(self.hops), hops_as_built=as_built)


def _copies(hops: Hops, rows: Ints, first_flow: Ints) -> Hops:
    if len(rows) == 1 and not first_flow[0] and np.array_equal(rows[0], np.arange(rows.size)):
        return hops
    with_switches = np.column_stack([rows, np.full(len(rows), SWITCH)])
    return Hops(
        flow=(first_flow[:, None] + hops.flow).ravel(),
        src=with_switches[:, hops.src].ravel(),
        dst=with_switches[:, hops.dst].ravel(),
        weight=np.tile(hops.weight, len(rows)),
    )


@dataclass(frozen=True, eq=False)
class Exchange(_Routed):
    """A flow between each two members of each group. Lowering need not list them."""

    groups: Ragged
    size: float
    """Of each flow, as a share of the task's size."""
    shares: Floats | None = None
    """Each flow's multiple of `size`, by the places of its two ends in a group, if they differ."""
    border_only: bool = False
    """Whether to leave out the pairs within one partition. `volume` and `pairs` keep them."""

    @staticmethod
    def of_matrix(shares: Floats) -> "Exchange":
        """One group of all the ranks, with these [src, dst] shares and none on the diagonal."""
        return Exchange(Ragged.from_rows([np.arange(len(shares))]), 1.0, shares)

    @property
    def volume(self) -> float:
        if self.shares is not None:
            return float(self.shares.sum()) * len(self.groups) * self.size
        return float(self.groups.lengths @ (self.groups.lengths - 1)) * self.size

    def pairs(self) -> tuple[Ints, Ints, Floats]:
        if self.shares is not None:
            members = self.groups.values.reshape(len(self.groups), -1)
            places = self.shares.nonzero()
            src, dst = (members[:, place].ravel() for place in places)
            return src, dst, np.tile(self.shares[places] * self.size, len(members))
        peers = self.groups.positions_of(self.groups.row_of_value)
        src, dst = self.groups.values[[peers.row_of_value, peers.values]][
            :, peers.row_of_value != peers.values
        ]
        return src, dst, np.full(len(src), self.size)

    def among(self, ranks: Ints) -> "Exchange":
        """The part of an exchange of all the ranks that stays among these."""
        shares = None if self.shares is None else self.shares[np.ix_(ranks, ranks)]
        return replace(self, groups=Ragged.from_rows([ranks]), shares=shares)

    def onto(self, gpus: Ints) -> "Exchange":
        rows = np.atleast_2d(gpus)
        members = rows[:, self.groups.values].ravel()
        groups = Ragged.from_lengths(members, np.tile(self.groups.lengths, len(rows)))
        communicators = Ragged.from_matrix(rows) if self.by_nccl else self.communicators
        return replace(self, groups=groups, communicators=communicators)

    def moved(self, to: Ints) -> "Exchange":
        groups = replace(self.groups, values=to[self.groups.values])
        return replace(self, groups=groups, **self._groups_moved(to))

    def as_built(self) -> "Exchange":
        return self

    def in_lock_step(self) -> "Exchange":
        return replace(self, paced=True)


Pattern = Flows | Exchange


def lock_step(src: Ints, dst: Ints, weight: ArrayLike, steps: Steps = _ONE_HOP) -> Flows:
    """Hops that all advance together, as those of a pipelined ring do: one transfer."""
    weights = np.broadcast_to(floats(weight), src.shape)
    moves = (src != dst) & (weights > 0)
    if not moves.all():
        src, dst, weights = src[moves], dst[moves], weights[moves]
    return Flows(np.ones(1), Hops(np.zeros(len(src), np.int64), src, dst, weights), steps=steps)


def side_by_side(src: Ints, dst: Ints, size: ArrayLike) -> Flows:
    """One flow for each pair."""
    sizes = np.broadcast_to(floats(size), src.shape)
    moves = (src != dst) & (sizes > 0)
    count = int(moves.sum())
    return Flows(sizes[moves], Hops(np.arange(count), src[moves], dst[moves], np.ones(count)))


def count_patterns(pattern: Pattern) -> int:
    """How many pattern numbers it takes."""
    return len(pattern.size) if isinstance(pattern, Flows) and pattern.apart else 1
