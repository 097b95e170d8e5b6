"""The flow engine: max-min fair sharing of links among a DAG of transfers and delays."""

from dataclasses import dataclass, field

import numpy as np

from railsim._base.checks import number
from railsim._base.columns import Floats, Ragged, floats, sums
from railsim._base.errors import InputError
from railsim._base.extension import core
from railsim.engine.packets import Lossless, Spraying
from railsim.engine.progress import Progress

MAX_TOLERANCE = 0.5
MAX_SAMPLES = 250_000_000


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
    spraying: Spraying | None = None
    """Without this and `lossless`, the flows are pure fluid."""
    lossless: Lossless | None = None

    def busy(self) -> Floats:
        """The seconds that each link needs for all its bytes, so that no run can be shorter."""
        on_wire = self.size[self.links.rows] * self.coefficient
        return sums(self.links.values, on_wire, len(self.capacity)) / self.capacity


@dataclass(frozen=True, eq=False)
class Timeline:
    """When each transfer began, sent its last byte, and had it arrive."""

    began: Floats
    sent: Floats
    arrived: Floats


def check_tolerance(value: object) -> float:
    """The relative error allowed in the last finish. Zero is exact."""
    return number("tolerance", value, most=MAX_TOLERANCE)


def run(transfers: Transfers, *, tolerance: float = 0.0) -> Timeline:
    """Plays the transfers until the last has arrived."""
    with Progress(len(transfers.size)) as progress:
        return Timeline(*core.engine_run(transfers, check_tolerance(tolerance), progress))


def bytes_left(transfers: Transfers, at: float, *, tolerance: float = 0.0) -> Floats:
    """The bytes that each transfer has yet to send at that moment."""
    at, tolerance = number("at", at), check_tolerance(tolerance)
    with Progress(len(transfers.size)) as progress:
        return core.engine_bytes_left(transfers, at, tolerance, progress)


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
    with Progress(len(transfers.size)) as progress:
        rows = core.engine_link_bytes_until(
            transfers, ascending.tolist(), check_tolerance(tolerance), progress
        )
    return rows.reshape(len(ascending), links)[places]
