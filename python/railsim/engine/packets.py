"""What the engine needs to add the waits that packets cause: uneven spraying, and pauses."""

from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, Ragged, floats
from railsim.hardware.technology import Technology

# The engine reviews all the streams under way whenever some begin. This many visits to a stream
# take about two seconds. Past them, it makes only a few for each stream that begins.
FREE_VISITS = 2_000_000


class Spraying(NamedTuple):
    scatter: Floats
    """By link: the fullest of its parallel links is over the mean by √(scatter × load) bytes."""
    duty: Floats
    """By transfer: the share of its time on a link during which it has packets on the wire."""

    @staticmethod
    def of(technology: Technology, parallel_links: Ints, efficiency: Floats) -> "Spraying":
        """A library that leaves a link idle at times lets the fullest link catch up in those."""
        scatter = technology.unevenness**2 * technology.packet * parallel_links
        return Spraying(floats(scatter), np.minimum(efficiency / technology.efficiency, 1.0))


class Streams(NamedTuple):
    """Each is the packets of one queue pair, on one path."""

    kind: Ints
    """The kind of flow that it belongs to. They come in the order of these."""
    weight: Floats
    """Its bytes for each byte of that flow."""
    part: Floats
    """Its share of the traffic between its two GPUs."""
    paths: Ragged
    """Links, in order from the sender."""

    def of_kinds(self, kind: Ints, weight: Floats) -> "Streams":
        """The same streams with new kinds and weights, and so in a new order."""
        order = np.argsort(kind, kind="stable")
        return Streams(kind[order], weight[order], self.part[order], self.paths.take(order))


class Lossless(NamedTuple):
    """A network that pauses its links, and the streams of some transfers over it."""

    buffer: float
    """The bytes that a switch holds from one link before it pauses that link."""
    capacity: Floats
    """Of the links that the streams' paths name."""
    streams: Streams
    kind: Ints
    """By transfer, as are the other columns. −1 for one that has no streams."""
    efficiency: Floats
    """The share of a link's bandwidth that carries its payload."""
    in_flight: Floats
    """The most bytes that a sender has in flight to one receiver."""

    @property
    def free_visits(self) -> int:
        return FREE_VISITS

    @property
    def first_stream(self) -> Ints:
        return np.searchsorted(self.streams.kind, self.kind, side="left")

    @property
    def end_stream(self) -> Ints:
        return np.searchsorted(self.streams.kind, self.kind, side="right")
