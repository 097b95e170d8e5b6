"""Network technologies: how each one routes, how large its packets are, and whether it pauses."""

from dataclasses import dataclass, fields
from functools import cache

from railsim._base.checks import one_of, whole_number
from railsim._base.choices import RoutingName, TechnologyName
from railsim._base.resources import data_table

TECHNOLOGIES_FILE = "technologies.csv"
MAX_QUEUE_PAIRS = 256


@dataclass(frozen=True)
class Technology:
    """A row of `data/technologies.csv`. Sizes are in bytes."""

    name: TechnologyName
    routing: RoutingName
    """The routing that a call uses by default."""
    adapts_locally: bool
    """Whether each switch steers sprayed packets by its own queues. If not, the senders steer."""
    payload: int
    """The bytes of data in a full packet."""
    header: int
    pause_buffer: int | None
    """The bytes that a switch holds from one link before it pauses that link.

    It is None for a lossy network, whose switches drop packets instead.
    """
    queue_pairs: int
    """How many queue pairs NCCL opens between two NIC ports. Each is hashed separately."""
    unevenness: float
    """A fitted factor c. If sprayed links average N packets, the fullest gets c × √N more."""
    switches: str
    """The family of switch models that a bill may use: "infiniband" or "ethernet"."""

    @property
    def packet(self) -> int:
        """The bytes of a full packet on the wire."""
        return self.payload + self.header

    @property
    def efficiency(self) -> float:
        """The share of a link's bandwidth that is left for data, after the headers."""
        return self.payload / self.packet


def technology_of(name: object) -> Technology:
    """Checks a user's `technology` argument, and returns the technology that it names."""
    known = technologies()
    return known[one_of("technology", name, known)]


@cache
def technologies() -> dict[TechnologyName, Technology]:
    rows = data_table(TECHNOLOGIES_FILE).select(field.name for field in fields(Technology))
    return {row["name"]: Technology(**row) for row in rows.to_dicts()}


def check_queue_pairs(count: object) -> int | None:
    """Checks a user's `queue_pairs`. None leaves the count to the software that sends."""
    return None if count is None else whole_number("queue_pairs", count, most=MAX_QUEUE_PAIRS)
