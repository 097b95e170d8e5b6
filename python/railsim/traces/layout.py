"""Maps the ranks of a recorded job onto the GPUs of its replay, which may have more replicas."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from railsim._base.checks import whole_number
from railsim._base.columns import Ints, Ragged, ints
from railsim._base.errors import InputError
from railsim.formats.traces.rank import RankTrace, TracedGroup
from railsim.hardware.catalogue import MAX_GPUS

_DATA_PARALLEL_LABEL = re.compile(r"^data_parallel|(^|_)(dp|fsdp)($|_)", re.IGNORECASE)
# Norms and losses are reduced across ranks as gradients are, but make up far less of the bytes.
_MIN_SHARE_OF_BYTES = 0.01


@dataclass(frozen=True, eq=False)
class ReplicaLayout:
    """Where the data-parallel replicas lie among the ranks, in the recording and in the replay.

    The recorded job has `recorded_dp` replicas and the replay has `dp`. Both are 1 if the user
    leaves the job as it is. A recorded rank is `(outer * recorded_dp + replica) * stride + inner`,
    and it runs on the GPU that the same formula gives with `dp`.

    Example:
        A job of two replicas, each with two ranks, grows to three replicas. The new replica on
        GPUs 4 and 5 copies the first replica.

        >>> layout = ReplicaLayout(4, np.arange(4), stride=2, recorded_dp=2, dp=3)
        >>> layout.stand_in.tolist()
        [0, 1, 2, 3, 0, 1]
    """

    recorded_world_size: int
    traced_ranks: Ints
    stride: int = 1
    recorded_dp: int = 1
    dp: int = 1

    @staticmethod
    def of(traces: list[RankTrace], world_size: int, dp: int | None) -> "ReplicaLayout":
        ranks = ints([trace.rank or 0 for trace in traces])
        if dp is None:
            return ReplicaLayout(world_size, ranks)
        stride, recorded_dp = _data_parallel_shape(traces, world_size)
        layout = ReplicaLayout(world_size, ranks, stride, recorded_dp, dp)
        whole_number(f"the GPUs of dp={dp}", layout.world_size, most=MAX_GPUS)
        if recorded_dp == 1 < dp:
            raise InputError(
                f"dp={dp} needs a trace that sums gradients, but this job has a single replica. "
                "Record it on two or more replicas."
            )
        return layout

    @property
    def world_size(self) -> int:
        """How many GPUs the replay has."""
        return self.recorded_world_size // self.recorded_dp * self.dp

    @cached_property
    def traced_gpus(self) -> Ints:
        """The GPU of each traced rank, or −1 if the replay drops the rank's replica."""
        gpus = self.gpus_of(self.traced_ranks)
        if (gpus < 0).all():
            raise InputError(f"dp={self.dp} leaves out every traced rank. Use rank 0's trace.")
        return gpus

    @cached_property
    def stand_in(self) -> Ints:
        """For each GPU, the traced GPU whose work it copies: usually the nearest at or below it."""
        traced = np.sort(self.traced_gpus[self.traced_gpus >= 0])
        gpus = np.arange(self.world_size)
        nearest = traced[np.maximum(np.searchsorted(traced, gpus, side="right") - 1, 0)]
        # A GPU of a new replica copies its counterpart in a recorded replica, if that is traced.
        replica = gpus // self.stride % self.dp
        counterpart = gpus - (replica - replica % self.recorded_dp) * self.stride
        return ints(np.where(np.isin(counterpart, traced), counterpart, nearest))

    @cached_property
    def represented_gpus(self) -> Ragged:
        """For each GPU, the GPUs that it is the stand-in of. A traced GPU stands in for itself."""
        return Ragged.grouped(self.stand_in, np.arange(self.world_size), self.world_size)

    def gpus_of(self, ranks: Ints) -> Ints:
        """Returns the GPU of each recorded rank, or −1 if the replay drops its replica."""
        outer, replica, inner = self._coordinates(ranks)
        gpus = (outer * self.dp + replica) * self.stride + inner
        return ints(np.where(replica < self.dp, gpus, -1))

    def groups(self, group: TracedGroup) -> Ints:
        """Returns the GPUs that run a group's collectives, by [group, rank].

        The first row is the group itself. The other rows are the groups of the same shape that have
        no traced rank, and whose stand-ins are in this group.
        """
        gpus = self._resized_group(self.members(group))
        copies = _parallel_groups(gpus, self.world_size)
        has_traced_rank = (self.stand_in[copies] == copies).any(axis=1)
        copies_this_group = np.isin(self.stand_in[copies[:, 0]], gpus) & (copies[:, 0] != gpus[0])
        return np.vstack([gpus, copies[~has_traced_rank & copies_this_group]])

    def pairs(self, src: int, dst: int) -> Ints:
        """Returns a row of [src, dst] for a send, and for each copy of it among untraced GPUs."""
        traced_end = src if self.stand_in[src] == src else dst
        distance = abs(dst - src)
        gpus = self.represented_gpus[traced_end]
        # In a pipeline, the GPUs of one stage are a block of `distance` consecutive numbers.
        same_stage = gpus[gpus // distance == traced_end // distance]
        pairs = (same_stage - traced_end)[:, None] + [src, dst]
        return ints(pairs[((pairs >= 0) & (pairs < self.world_size)).all(axis=1)])

    def members(self, group: TracedGroup) -> Ints:
        """Returns a group's ranks in the recorded job."""
        return np.arange(self.recorded_world_size) if group.ranks is None else ints(group.ranks)

    def _coordinates(self, ranks: Ints) -> tuple[Ints, Ints, Ints]:
        """Splits recorded ranks into `outer`, `replica` and `inner`."""
        outer, rest = np.divmod(ranks, self.stride * self.recorded_dp)
        return outer, rest // self.stride, rest % self.stride

    def _resized_group(self, ranks: Ints) -> Ints:
        """Returns a group's GPUs in the replay.

        A group that spans every replica, or every nth replica, does so in the replay too.
        """
        if self.dp == self.recorded_dp:
            return ranks
        outer, replica, inner = self._coordinates(ranks)
        spanned = np.unique(replica)
        step = self.recorded_dp // len(spanned)
        if len(spanned) > 1 and np.array_equal(
            spanned, np.arange(spanned[0], self.recorded_dp, step)
        ):
            firsts = np.unique(outer * self.dp * self.stride + inner)
            gpus = np.sort(
                firsts[:, None] + self.stride * np.arange(spanned[0], self.dp, step), None
            )
            if self.dp % step == 0:
                return ints(gpus)
        elif self.dp % len(spanned) == 0 and spanned[-1] < self.dp:
            return self.gpus_of(ranks)
        raise InputError(
            f"dp={self.dp} would cut a group of {len(ranks)} ranks that spans {len(spanned)} of "
            f"the {self.recorded_dp} replicas. Use a multiple of {self.recorded_dp}."
        )


def _group_stride(ranks: Ints, world_size: int) -> int | None:
    """Returns the spacing of a group's ranks, or None unless groups of its shape tile the job."""
    stride = int(ranks[1] - ranks[0]) if len(ranks) > 1 else 1
    block = stride * len(ranks)
    is_even = stride > 0 and (np.diff(ranks) == stride).all()
    return stride if is_even and world_size % block == 0 and ranks[0] % block < stride else None


def _parallel_groups(gpus: Ints, world_size: int) -> Ints:
    """Tiles the job with groups of this group's shape, or returns the group alone if it cannot."""
    if stride := _group_stride(gpus, world_size):
        blocks = np.arange(world_size).reshape(-1, len(gpus), stride)
        return blocks.swapaxes(1, 2).reshape(-1, len(gpus))
    return gpus[None]


class _DataParallelCandidate(NamedTuple):
    """A group that may be the data-parallel group. The greatest candidate is chosen."""

    has_dp_label: bool
    extent: int
    size: int
    stride: int


def _data_parallel_shape(traces: list[RankTrace], world_size: int) -> tuple[int, int]:
    """Returns the stride and the size of the group that sums gradients.

    Unless the file states that group, it is chosen among the groups that reduce at least 1% of the
    bytes. A group that is labelled as data-parallel wins, and otherwise the widest group does.
    """
    reduced_bytes: Counter[TracedGroup] = Counter()
    for message in traces[0].messages:
        if message.op in ("all_reduce", "reduce_scatter"):
            reduced_bytes[message.group] += int(message.size)
    threshold = _MIN_SHARE_OF_BYTES * reduced_bytes.total()
    groups = [group for group, size in reduced_bytes.items() if size >= threshold]
    if traces[0].data_parallel:
        groups = [traces[0].data_parallel]
    candidates = []
    for group in groups:
        ranks = ints(group.ranks or range(world_size))
        if stride := _group_stride(ranks, world_size):
            has_dp_label = bool(_DATA_PARALLEL_LABEL.search(group.label))
            extent = stride * len(ranks)
            candidates.append(_DataParallelCandidate(has_dp_label, extent, len(ranks), stride))
    if not candidates:
        return 1, world_size
    best = max(candidates)
    return best.stride, best.size
