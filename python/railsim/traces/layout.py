"""Which GPUs each traced rank stands for, in a job that may be wider than the recorded one."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from railsim._base.checks import whole_number
from railsim._base.columns import Ints, Ragged, ints
from railsim._base.errors import InputError
from railsim.formats.traces.rank import Group, RankTrace
from railsim.hardware.catalogue import MAX_GPUS

_DATA_PARALLEL = re.compile(r"^data_parallel|(^|_)(dp|fsdp)($|_)", re.IGNORECASE)
# Norms and losses are summed over all ranks too, and are far below this share of the bytes.
_LEAST_SHARE = 0.01


@dataclass(frozen=True, eq=False)
class Layout:
    """Replicas lie `stride` ranks apart. The recorded job has `width`, and this one `dp`."""

    recorded_world: int
    recorded_ranks: Ints
    stride: int = 1
    width: int = 1
    dp: int = 1

    @staticmethod
    def of(traces: list[RankTrace], world: int, dp: int | None) -> "Layout":
        ranks = ints([trace.rank or 0 for trace in traces])
        if dp is None:
            return Layout(world, ranks)
        stride, width = _replicas(traces, world)
        layout = Layout(world, ranks, stride, width, dp)
        whole_number(f"the GPUs of dp={dp}", layout.world, most=MAX_GPUS)
        if width == 1 < dp:
            raise InputError(
                f"dp={dp} needs a trace that sums gradients, and this one has a single replica. "
                "Record it on two or more."
            )
        return layout

    @property
    def world(self) -> int:
        return self.recorded_world // self.width * self.dp

    @cached_property
    def traced(self) -> Ints:
        """The GPU of each traced rank, or −1 where a narrower job has no place for it."""
        gpus = self.moved(self.recorded_ranks)
        if (gpus < 0).all():
            raise InputError(f"dp={self.dp} leaves out every traced rank. Use rank 0's trace.")
        return gpus

    @cached_property
    def stand_in(self) -> Ints:
        """For each GPU, the traced one that it acts like: the nearest at or below it."""
        traced = np.sort(self.traced[self.traced >= 0])
        gpus = np.arange(self.world)
        nearest = traced[np.maximum(np.searchsorted(traced, gpus, side="right") - 1, 0)]
        # A new replica acts like a recorded one, rank for rank, where that rank is traced.
        twin = gpus - gpus // self.stride % self.dp // self.width * self.width * self.stride
        return ints(np.where(np.isin(twin, traced), twin, nearest))

    @cached_property
    def stands_for(self) -> Ragged:
        return Ragged.grouped(self.stand_in, np.arange(self.world), self.world)

    def moved(self, ranks: Ints) -> Ints:
        """The GPUs of recorded ranks, or −1."""
        outer, replica, inner = self._place(ranks)
        gpus = (outer * self.dp + replica) * self.stride + inner
        return ints(np.where(replica < self.dp, gpus, -1))

    def groups(self, group: Group) -> Ints:
        """A group's GPUs, and below them the groups like it that have no traced rank."""
        gpus = self._widened(self.members(group))
        copies = _tiles(gpus, self.world)
        is_traced = (self.stand_in[copies] == copies).any(axis=1)
        is_ours = np.isin(self.stand_in[copies[:, 0]], gpus) & (copies[:, 0] != gpus[0])
        return np.vstack([gpus, copies[~is_traced & is_ours]])

    def pairs(self, src: int, dst: int) -> Ints:
        """A send between two GPUs, and the same between the GPUs that they stand for."""
        is_traced = self.stand_in[src] == src
        own, distance = src if is_traced else dst, abs(dst - src)
        gpus = self.stands_for[own]
        pairs = (gpus[gpus // distance == own // distance] - own)[:, None] + [src, dst]
        return ints(pairs[((pairs >= 0) & (pairs < self.world)).all(axis=1)])

    def members(self, group: Group) -> Ints:
        return np.arange(self.recorded_world) if group.ranks is None else ints(group.ranks)

    def _place(self, ranks: Ints) -> tuple[Ints, Ints, Ints]:
        outer, rest = np.divmod(ranks, self.stride * self.width)
        return outer, rest // self.stride, rest % self.stride

    def _widened(self, ranks: Ints) -> Ints:
        """A group that takes every replica, or every nth, does so in the new job too."""
        if self.dp == self.width:
            return ranks
        outer, replica, inner = self._place(ranks)
        taken = np.unique(replica)
        step = self.width // len(taken)
        if len(taken) > 1 and np.array_equal(taken, np.arange(taken[0], self.width, step)):
            firsts = np.unique(outer * self.dp * self.stride + inner)
            gpus = np.sort(firsts[:, None] + self.stride * np.arange(taken[0], self.dp, step), None)
            if self.dp % step == 0:
                return ints(gpus)
        elif self.dp % len(taken) == 0 and taken[-1] < self.dp:
            return self.moved(ranks)
        raise InputError(
            f"dp={self.dp} would cut a group of {len(ranks)} ranks that spans {len(taken)} of the "
            f"{self.width} replicas. Use a multiple of {self.width}."
        )


def _stride(ranks: Ints, world: int) -> int | None:
    """The distance between a group's ranks, if groups like it fill the job."""
    stride = int(ranks[1] - ranks[0]) if len(ranks) > 1 else 1
    block = stride * len(ranks)
    is_even = stride > 0 and (np.diff(ranks) == stride).all()
    return stride if is_even and world % block == 0 and ranks[0] % block < stride else None


def _tiles(gpus: Ints, world: int) -> Ints:
    if stride := _stride(gpus, world):
        return np.arange(world).reshape(-1, len(gpus), stride).swapaxes(1, 2).reshape(-1, len(gpus))
    return gpus[None]


def _replicas(traces: list[RankTrace], world: int) -> tuple[int, int]:
    """The stride and the size of the group that sums gradients.

    It is the one named so, or else the one that reaches farthest among those that sum much.
    """
    summed: Counter[Group] = Counter()
    for message in traces[0].messages:
        if message.op in ("all_reduce", "reduce_scatter"):
            summed[message.group] += int(message.size)
    least = _LEAST_SHARE * summed.total()
    large = [group for group, size in summed.items() if size >= least]
    known = [traces[0].data_parallel] if traces[0].data_parallel else large
    found = [
        (bool(_DATA_PARALLEL.search(group.label)), stride * len(ranks), len(ranks), stride)
        for group in known
        if (stride := _stride(ranks := ints(group.ranks or range(world)), world))
    ]
    *_, width, stride = max(found, default=(False, 0, world, 1))
    return stride, width
