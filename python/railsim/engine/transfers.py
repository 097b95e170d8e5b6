"""The interface to the Rust engine, which shares links max-min fairly among a DAG of transfers."""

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
# A task with fewer flows than this is quicker to play exactly than in steps of time.
MIN_CROWD = 1000


@dataclass(frozen=True, eq=False)
class Transfers:
    """The engine's input: links, and the transfers that use them.

    The columns have an entry for each transfer, except `capacity` and `coefficient`. The Rust
    engine reads the fields by their names.
    """

    capacity: Floats
    """The bytes per second of each link."""
    size: Floats
    """The bytes to send. A transfer with no bytes or no links is sent the moment that it begins."""
    latency: Floats
    """The seconds from sending the last byte to its arrival. They occupy no link."""
    start: Floats
    """The earliest moment at which the transfer may begin."""
    links: Ragged
    """The links that the transfer uses. If a link appears twice, its coefficients add up."""
    coefficient: Floats
    """For each of `links.values`: at rate r, the transfer uses coefficient × r of that link."""
    after_sent: Ragged
    """The transfers that must have sent their last byte before this transfer begins."""
    after_arrived: Ragged
    """The transfers whose last byte must have arrived before this transfer begins."""
    least_time: Floats = field(default_factory=lambda: floats([]))
    """The least seconds from beginning to sending the last byte. The column may be left empty."""
    copies: int = 1
    """How many equal copies of some transfers the table holds. `links` covers only the first."""
    task: Ints = field(default_factory=lambda: ints([]))
    """The task of each transfer. A tolerance applies only to the last finish of each task.

    If the column is empty, each transfer is a separate task.
    """
    crowds: Mapping[int, core.Crowd] = field(default_factory=dict)
    """The transfers that stand for many flows, each with an independent rate."""
    spraying: Spraying | None = None
    """If this and `lossless` are both None, packets have no effect and flows are fluid."""
    lossless: Lossless | None = None

    def progress(self) -> Progress:
        in_crowds = sum(crowd.flows for crowd in self.crowds.values())
        return Progress("Simulating", len(self.size) + in_crowds, "flows")

    def busy(self) -> Floats:
        """Returns the seconds that each link needs for all its bytes. No run can be shorter."""
        on_wire = self.size[self.links.row_of_value] * self.coefficient * self.copies
        return sum_by_bin(self.links.values, on_wire, len(self.capacity)) / self.capacity


@dataclass(frozen=True, eq=False)
class TransferTimes:
    """When each transfer began, when it sent its last byte, and when that byte arrived."""

    began: Floats
    sent: Floats
    arrived: Floats
    last_change: float | None
    """The largest relative change in any finish when the steps of time were last halved.

    It estimates the error, and is None if the transfers were played exactly.
    """


class Accuracy(NamedTuple):
    """Tells the Rust engine when it may play in steps of time, and how exact it must be."""

    tolerance: float
    min_crowd: int

    @staticmethod
    def of(tolerance: float) -> "Accuracy":
        return Accuracy(check_tolerance(tolerance), MIN_CROWD)


def check_tolerance(value: object) -> float:
    """Checks the relative error that is allowed in each task's finish. Zero means exact."""
    return finite_number("tolerance", value, most=MAX_TOLERANCE)


def play_transfers(transfers: Transfers, *, tolerance: float = 0.0) -> TransferTimes:
    """Plays the transfers until the last has arrived."""
    with transfers.progress() as progress:
        progress.count(0)
        return TransferTimes(*core.engine_run(transfers, Accuracy.of(tolerance), progress.count))


def bytes_left(transfers: Transfers, at: float, *, tolerance: float = 0.0) -> Floats:
    """Returns the bytes that each transfer has yet to send at the moment `at`."""
    at = finite_number("at", at)
    accuracy = Accuracy.of(tolerance)
    with transfers.progress() as progress:
        return core.engine_bytes_left(transfers, at, accuracy, progress.count)


def link_bytes_until(transfers: Transfers, times: Floats, *, tolerance: float = 0.0) -> Floats:
    """Returns the bytes that each link has carried by each of `times`, indexed by [time, link]."""
    times = floats(times)
    links = len(transfers.capacity)
    if times.ndim != 1 or not np.all(np.isfinite(times) & (times >= 0)):
        raise InputError("times is not a list of moments. Use finite seconds from 0 up.")
    if len(times) * links > MAX_SAMPLES:
        raise InputError(
            f"{len(times):,} times on {links:,} links give more than {MAX_SAMPLES:,} samples. "
            f"Use {MAX_SAMPLES // links:,} times or fewer."
        )
    ascending, places = np.unique(times, return_inverse=True)
    with transfers.progress() as progress:
        rows = core.engine_link_bytes_until(
            transfers, ascending.tolist(), Accuracy.of(tolerance), progress.count
        )
    return rows.reshape(len(ascending), links)[places]
