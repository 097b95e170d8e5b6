"""Network technologies: how each routes, what its packets are, and whether it pauses."""

from dataclasses import dataclass, fields
from functools import cache

from railsim._base.checks import one_of, whole_number
from railsim._base.choices import TechnologyName
from railsim._base.resources import data_table

TECHNOLOGIES_FILE = "technologies.csv"
MAX_QUEUE_PAIRS = 256


@dataclass(frozen=True)
class Technology:
    """A row of `data/technologies.csv`. Sizes are in bytes."""

    name: TechnologyName
    routing: str
    """What a call takes unless it names another."""
    adapts_locally: bool
    """Whether its spraying is steered by each switch's own queues, and not by the senders."""
    payload: int
    """Of a full packet."""
    header: int
    pause_buffer: int | None
    """What a switch holds from one link before it pauses that link. None if it drops packets."""
    queue_pairs: int
    """How many NCCL has between two NICs' ports. Each is hashed by itself."""
    unevenness: float
    """If sprayed links get N packets each, the fullest gets this times √N more. It is fitted."""
    switches: str
    """The family of switches that a price list's models must be of."""

    @property
    def packet(self) -> int:
        return self.payload + self.header

    @property
    def efficiency(self) -> float:
        """The share of a link's bandwidth that the headers leave."""
        return self.payload / self.packet


def technology_of(name: object) -> Technology:
    known = technologies()
    return known[one_of("technology", name, known)]


@cache
def technologies() -> dict[str, Technology]:
    rows = data_table(TECHNOLOGIES_FILE).select(one.name for one in fields(Technology))
    return {row["name"]: Technology(**row) for row in rows.to_dicts()}


def check_queue_pairs(count: object) -> int | None:
    """None leaves the count to the software that sends."""
    return None if count is None else whole_number("queue_pairs", count, most=MAX_QUEUE_PAIRS)
