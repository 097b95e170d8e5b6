"""The flow engine: max-min fair sharing of links among a DAG of transfers and delays."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from railsim._base.checks import finite_number
from railsim._base.columns import Floats, Ints, Ragged, floats, ints, sum_by_bin
from railsim._base.errors import InputError
from railsim._base.extension import core
from railsim._base.progress import Progress
from railsim.engine.packets import Lossless, Spraying

MAX_TOLERANCE = 0.5
MAX_SAMPLES = 250_000_000
# Fewer flows of one task are quicker to play exactly than in steps.
LEAST_CROWD = 1000


@dataclass(frozen=True, eq=False)
class Transfers:
    """Links, and transfers over them."""

    capacity: Floats
    """By link. The other columns are by transfer, except `coefficient`."""
    size: Floats
    """A transfer with no bytes or no links is a pure delay: it is sent as it begins."""
    latency: Floats
    """From the last byte sent to the last byte arrived. It occupies no link."""
    start: Floats
    """The earliest moment to begin."""
    links: Ragged
    """A link may repeat: its coefficients add."""
    coefficient: Floats
    """Parallel to `links.values`: at rate r a transfer uses coefficient × r of that link."""
    after_sent: Ragged
    """The transfers whose last byte must have been sent before this one begins."""
    after_arrived: Ragged
    """Those whose last byte must have arrived."""
    least_time: Floats = field(default_factory=lambda: floats([]))
    """The least time from the beginning to the last byte sent. It may be left empty."""
    copies: int = 1
    """How many times the transfers repeat at the same sizes. `links` then lists only one copy's."""
    task: Ints = field(default_factory=lambda: ints([]))
    """Only the last finish of each task is held to a tolerance. Left empty, each is its own."""
    crowds: Mapping[int, core.Crowd] = field(default_factory=dict)
    """The transfers that stand for many flows, each of which goes at its own rate."""
    spraying: Spraying | None = None
    """Without this and `lossless`, the flows are pure fluid."""
    lossless: Lossless | None = None

    def progress(self) -> Progress:
        in_crowds = sum(crowd.flows for crowd in self.crowds.values())
        return Progress("Simulating", len(self.size) + in_crowds, "flows")

    def busy(self) -> Floats:
        """The seconds that each link needs for all its bytes, so that no run can be shorter."""
        on_wire = self.size[self.links.row_of_value] * self.coefficient * self.copies
        return sum_by_bin(self.links.values, on_wire, len(self.capacity)) / self.capacity


@dataclass(frozen=True, eq=False)
class Timeline:
    """When each transfer began, sent its last byte, and had it arrive."""

    began: Floats
    sent: Floats
    arrived: Floats
    doubt: float | None
    """If it was played in steps: how far, relatively, the last halving of them moved any finish."""


class Accuracy(NamedTuple):
    tolerance: float
    least_crowd: int

    @staticmethod
    def of(tolerance: float) -> "Accuracy":
        return Accuracy(check_tolerance(tolerance), LEAST_CROWD)


def check_tolerance(value: object) -> float:
    """The relative error allowed in each task's finish. Zero is exact."""
    return finite_number("tolerance", value, most=MAX_TOLERANCE)


def run(transfers: Transfers, *, tolerance: float = 0.0) -> Timeline:
    """Plays the transfers until the last has arrived."""
    with transfers.progress() as progress:
        progress.count(0)
        return Timeline(*core.engine_run(transfers, Accuracy.of(tolerance), progress.count))


def bytes_left(transfers: Transfers, at: float, *, tolerance: float = 0.0) -> Floats:
    """The bytes that each transfer has yet to send at that moment."""
    at, accuracy = finite_number("at", at), Accuracy.of(tolerance)
    with transfers.progress() as progress:
        return core.engine_bytes_left(transfers, at, accuracy, progress.count)


def link_bytes_until(transfers: Transfers, times: Floats, *, tolerance: float = 0.0) -> Floats:
    """The bytes that each link has carried by each of `times`, as `[time, link]`."""
    times, links = floats(times), len(transfers.capacity)
    if times.ndim != 1 or not np.all(np.isfinite(times) & (times >= 0)):
        raise InputError("times is not a list of moments. Use finite seconds from 0 up.")
    if len(times) * links > MAX_SAMPLES:
        raise InputError(
            f"{len(times):,} times on {links:,} links are over {MAX_SAMPLES:,} samples. "
            f"Use {MAX_SAMPLES // links:,} times or fewer."
        )
    ascending, places = np.unique(times, return_inverse=True)
    with transfers.progress() as progress:
        rows = core.engine_link_bytes_until(
            transfers, ascending.tolist(), Accuracy.of(tolerance), progress.count
        )
    return rows.reshape(len(ascending), links)[places]
