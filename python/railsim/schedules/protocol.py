"""The overheads under which a task is played."""

import math
from typing import NamedTuple


class Protocol(NamedTuple):
    """What a collective library adds to the links' own figures. The default adds nothing."""

    name: str = "ideal"
    launch: float = 0.0
    """Once for each task."""
    step_inside: float = 0.0
    """For each hop in a row inside a domain."""
    step_across: float = 0.0
    efficiency_inside: float = 1.0
    """The share of a link's bandwidth that carries payload."""
    efficiency_across: float = 1.0
    posting: float = 0.0
    """The seconds that the busiest proxy thread posts messages for. Its NIC sends meanwhile."""
    copying: float = 0.0
    """The seconds a byte of the size for copies to and from the host, while nothing is sent."""
    in_flight: float = math.inf
    """The most bytes that one rank has under way to another. No more can queue in the switches."""
