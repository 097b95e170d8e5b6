"""The only stage of a synthesized schedule, which sends chunks over the planned links."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from railsim._base.columns import Floats, Ints, Ragged, floats, sum_by_bin
from railsim._base.errors import ScheduleError
from railsim.fabric import Fabric
from railsim.schedules.send_graph import SendGraph, flows_between
from railsim.schedules.sends import Effect, Sends
from railsim.schedules.traffic import Flows, Pins


@dataclass(frozen=True, eq=False)
class PlannedPaths:
    """The links that a schedule's hops were planned on."""

    links: Ragged
    """The links of each hop."""
    gpus: Ints
    """The ranks' GPUs, followed by the GPUs that only relay."""
    link_src: Ints
    """With `link_dst`, the ends of all links of the fabric, by which that fabric is recognized."""
    link_dst: Ints

    def exist_on(self, fabric: Fabric, ranks: Ints) -> bool:
        """Whether the ranks and the wiring are as planned, and every planned link still works."""
        return (
            np.array_equal(ranks, self.gpus[: len(ranks)])
            and np.array_equal(fabric.src, self.link_src)
            and np.array_equal(fabric.dst, self.link_dst)
            and bool(fabric.bandwidth[self.links.values].all())
        )

    def pinned_flows(self) -> Flows:
        """Returns one flow for each hop, pinned to the hop's links."""
        pins = Pins(self.links.row_of_value, self.links.values, np.ones(len(self.links.values)))
        return Flows(np.ones(len(self.links)), pins=pins, separate_patterns=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class SynthesizedStage(SendGraph):
    """The sends that a planner chose. Each takes one chunk over one hop.

    In `src` and `dst`, the numbers from `n_ranks` up are GPUs that only relay.
    """

    n_ranks: int
    per_shard: int
    chunk: Ints
    region: Floats
    """The region of each chunk."""
    effect: Ints
    hop: Ints
    paths: PlannedPaths
    is_pinned: bool = False
    """Whether the sends take the planned paths. On any other fabric the router picks the paths."""

    @property
    def names_links(self) -> bool:
        return True

    @cached_property
    def flows(self) -> tuple[Flows, Ints]:
        if self.is_pinned:
            return self.paths.pinned_flows(), self.hop
        return flows_between(*self._ends_without_relays())

    def on(self, fabric: Fabric, gpus: Ints) -> "SynthesizedStage":
        is_pinned = self.paths.exist_on(fabric, gpus)
        return self if is_pinned == self.is_pinned else replace(self, is_pinned=is_pinned)

    def check(self) -> None:
        """Raises `ScheduleError` unless the stage is right in every order that its waits allow."""
        for waits in (self.after_sent, self.after_arrived):
            forward_waits = np.flatnonzero(waits.values >= waits.row_of_value)
            if forward_waits.size:
                step = waits.row_of_value[forward_waits[0]]
                awaited = waits.values[forward_waits[0]]
                raise ScheduleError(
                    f"The schedule is wrong: step {step} waits for step {awaited}, which does not "
                    "come before it, so it may deadlock."
                )
        self._check_that_sends_wait_for_their_data()

    def to_sends(self) -> Sends:
        step = np.arange(len(self.src))
        return Sends(step, self.src, self.dst, self.effect, self.region[self.chunk])

    def _check_that_sends_wait_for_their_data(self) -> None:
        """Checks that each send waits for the arrival of everything that it passes on.

        Think of each GPU as having two inboxes for each chunk: one for partial sums and one for the
        finished copy. A send that copies passes on the sender's finished copy, if any send brings
        one. Every other send passes on all the partial sums that reach the sender. A finished copy
        includes every contribution, so it cannot overwrite a partial sum that is yet to be sent.
        """
        n_sends = len(self.src)
        is_copy = self.effect == Effect.COPY
        # Each pair of a chunk and a GPU gets an even number for its partial sums, and the next odd
        # number for its finished copy.
        chunk_at_gpu = (self.chunk * len(self.paths.gpus) + np.array([self.src, self.dst])).ravel()
        _, pair_number = np.unique(chunk_at_gpu, return_inverse=True)
        sums_at_src, sums_at_dst = 2 * pair_number.reshape(2, -1)
        inbox_filled = np.where(is_copy, sums_at_dst + 1, sums_at_dst)
        sends_into = np.bincount(inbox_filled, minlength=2 * len(chunk_at_gpu))
        forwards_copy = is_copy & (sends_into[sums_at_src + 1] > 0)
        inbox_read = np.where(forwards_copy, sums_at_src + 1, sums_at_src)

        # A wait that is listed twice must count only once.
        waits = self.after_arrived
        wait_codes = np.sort(waits.row_of_value * n_sends + waits.values)
        step, awaited = np.divmod(wait_codes[np.diff(wait_codes, prepend=-1) > 0], n_sends)
        brings_needed_data = inbox_filled[awaited] == inbox_read[step]
        sends_awaited = sum_by_bin(step, floats(brings_needed_data), n_sends)
        too_early = np.flatnonzero(sends_awaited < sends_into[inbox_read])
        if too_early.size:
            first = too_early[0]
            raise ScheduleError(
                f"The schedule is wrong: step {first}: rank {self.src[first]} sends chunk "
                f"{self.chunk[first]} to rank {self.dst[first]} without waiting for it to arrive."
            )

    def _ends_without_relays(self) -> tuple[Ints, Ints]:
        """Returns each send's source and destination, with every relay replaced by a rank.

        Another fabric may lack the relays. Each is replaced by a rank that it exchanges data with,
        directly or through other relays.
        """
        stand_in = np.arange(len(self.paths.gpus))
        while True:
            src = stand_in[self.src]
            dst = stand_in[self.dst]
            low = np.minimum(src, dst)
            high = np.maximum(src, dst)
            joins_rank_and_relay = (low < self.n_ranks) & (high >= self.n_ranks)
            if not joins_rank_and_relay.any():
                return src, dst
            stand_in[high[joins_rank_and_relay]] = low[joins_rank_and_relay]

    def facts(self) -> dict[str, str]:
        return {"chunks a shard": f"{self.per_shard:,}"} | super().facts()
