"""The engine's inputs for two effects of packets: uneven spraying, and the pauses of flow control.

The Rust engine reads the fields and properties by their names.
"""

from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, Ragged, floats
from railsim.hardware.technology import Technology

# Whenever streams begin, the engine reviews all the streams under way for pauses. This many visits
# to a stream take about two seconds. After them, it makes only a few visits for each new stream.
FREE_VISITS = 2_000_000


class Spraying(NamedTuple):
    """How unevenly packets are sprayed over parallel links."""

    scatter: Floats
    """For each bundle: its fullest link carries √(scatter × load) bytes more than the mean."""
    duty: Floats
    """For each transfer: the share of its time on a link during which it sends packets."""

    @staticmethod
    def of(technology: Technology, parallel_links: Ints, efficiency: Floats) -> "Spraying":
        scatter = technology.unevenness**2 * technology.packet * parallel_links
        # If a library leaves links idle at times, the fullest link catches up during those times.
        duty = np.minimum(efficiency / technology.efficiency, 1.0)
        return Spraying(floats(scatter), duty)


class Streams(NamedTuple):
    """A table of streams, sorted by `kind`. A stream is the packets of one queue pair."""

    kind: Ints
    """The kind of flow that the stream belongs to."""
    weight: Floats
    """The stream's bytes for each byte of that flow."""
    part: Floats
    """The stream's share of the traffic between its two GPUs."""
    paths: Ragged
    """The stream's links, in order from the sender."""

    def sorted_by_kind(self) -> "Streams":
        order = np.argsort(self.kind, kind="stable")
        paths = self.paths.take(order)
        return Streams(self.kind[order], self.weight[order], self.part[order], paths)


class Lossless(NamedTuple):
    """A network that pauses links instead of dropping packets, and the streams that cross it."""

    buffer: float
    """The bytes that a switch holds from one link before it pauses that link."""
    capacity: Floats
    """The bandwidth of each link that the streams' paths name."""
    streams: Streams
    kind: Ints
    """For each transfer: the kind of its streams, or −1 if it has none."""
    efficiency: Floats
    """For each transfer: the share of a link's bandwidth that carries its payload."""
    in_flight: Floats
    """For each transfer: the most bytes that a sender has in flight to one receiver."""

    @property
    def free_visits(self) -> int:
        return FREE_VISITS

    @property
    def first_stream(self) -> Ints:
        """The index of each transfer's first stream."""
        return np.searchsorted(self.streams.kind, self.kind, side="left")

    @property
    def end_stream(self) -> Ints:
        """The index after each transfer's last stream."""
        return np.searchsorted(self.streams.kind, self.kind, side="right")
