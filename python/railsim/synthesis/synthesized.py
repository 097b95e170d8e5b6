"""The stage of a synthesized schedule: sends of chunks over the links that they were planned on."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from railsim._base.columns import Floats, Ints, Ragged, sum_by_bin
from railsim._base.errors import ScheduleError
from railsim.fabric import Fabric
from railsim.schedules.send_graph import SendGraph, flows_between
from railsim.schedules.sends import Effect, Sends
from railsim.schedules.traffic import Flows, Pins


@dataclass(frozen=True, eq=False)
class Paths:
    """The links that a schedule's hops were planned on."""

    links: Ragged
    gpus: Ints
    """The ranks, then the GPUs that only relay."""
    link_src: Ints
    """Of all the fabric's links, as is `link_dst`."""
    link_dst: Ints

    def exist_on(self, fabric: Fabric, ranks: Ints) -> bool:
        return (
            np.array_equal(ranks, self.gpus[: len(ranks)])
            and np.array_equal(fabric.src, self.link_src)
            and np.array_equal(fabric.dst, self.link_dst)
            and bool(fabric.bandwidth[self.links.values].all())
        )

    def pattern(self) -> Flows:
        pins = Pins(self.links.row_of_value, self.links.values, np.ones(len(self.links.values)))
        return Flows(np.ones(len(self.links)), pins=pins, apart=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class Synthesized(SendGraph):
    """Sends that a planner chose.

    Each node sends one chunk over one hop. Numbers from `n_ranks` up are GPUs that relay.
    """

    n_ranks: int
    per_shard: int
    chunk: Ints
    region: Floats
    """Of each chunk."""
    effect: Ints
    hop: Ints
    paths: Paths
    is_pinned: bool = False
    """Whether its sends take those paths. On another fabric they are routed."""

    @property
    def names_links(self) -> bool:
        return True

    @cached_property
    def flows(self) -> tuple[Flows, Ints]:
        if self.is_pinned:
            return self.paths.pattern(), self.hop
        return flows_between(*self._between_ranks())

    def on(self, fabric: Fabric, gpus: Ints) -> "Synthesized":
        is_pinned = self.paths.exist_on(fabric, gpus)
        return self if is_pinned == self.is_pinned else replace(self, is_pinned=is_pinned)

    def check(self) -> None:
        """Raises `ScheduleError` unless it is right in any order that it can be played in."""
        for waits in (self.after_sent, self.after_arrived):
            if (late := np.flatnonzero(waits.values >= waits.row_of_value)).size:
                step, awaited = waits.row_of_value[late[0]], waits.values[late[0]]
                raise ScheduleError(
                    f"The schedule is wrong: step {step} waits for step {awaited}, which does not "
                    "come before it, so it may deadlock."
                )
        self._verify_that_sends_wait_for_their_data()

    def to_sends(self) -> Sends:
        step = np.arange(len(self.src))
        return Sends(step, self.src, self.dst, self.effect, self.region[self.chunk])

    def _verify_that_sends_wait_for_their_data(self) -> None:
        """A send passes on the copy that its sender got, or else all that was added there.

        A finished copy holds every contribution, so it cannot overwrite one that is yet to be sent.
        """
        holders, waits = len(self.paths.gpus), self.after_arrived
        copies = self.effect == Effect.COPY
        ends = (self.chunk * holders + np.array([self.src, self.dst])).ravel()
        source, target = 2 * np.unique(ends, return_inverse=True)[1].reshape(2, -1)
        brings = target + copies
        count = np.bincount(brings, minlength=2 * len(ends))
        needs = source + (copies & (count[source + 1] > 0))
        pairs = np.sort(waits.row_of_value * len(needs) + waits.values)
        step, awaited = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], len(needs))
        covered = sum_by_bin(step, 1.0 * (brings[awaited] == needs[step]), len(needs))
        if (hasty := np.flatnonzero(covered < count[needs])).size:
            first = hasty[0]
            raise ScheduleError(
                f"The schedule is wrong: step {first}: rank {self.src[first]} sends chunk "
                f"{self.chunk[first]} to rank {self.dst[first]} without waiting for it to arrive."
            )

    def _between_ranks(self) -> tuple[Ints, Ints]:
        """The ends of its sends off its own fabric, where a rank stands in for each relay."""
        stand_in = np.arange(len(self.paths.gpus))
        while True:
            src, dst = stand_in[self.src], stand_in[self.dst]
            low, high = np.minimum(src, dst), np.maximum(src, dst)
            adjoining = (low < self.n_ranks) & (high >= self.n_ranks)
            if not adjoining.any():
                return src, dst
            stand_in[high[adjoining]] = low[adjoining]

    def facts(self) -> dict[str, str]:
        return {"chunks a shard": f"{self.per_shard:,}"} | super().facts()
