"""The overheads that a collective library adds to a task."""

import math
from typing import NamedTuple


class Protocol(NamedTuple):
    """What a collective library adds to the links' latency and takes from their bandwidth.

    The defaults add no overhead. "Inside" means within a domain, and "across" between domains.
    """

    name: str = "ideal"
    launch: float = 0.0
    """The seconds added once to each task."""
    step_inside: float = 0.0
    """The seconds added for each consecutive hop inside a domain."""
    step_across: float = 0.0
    """The seconds added for each consecutive hop between domains."""
    efficiency_inside: float = 1.0
    """The share of the bandwidth of a domain's links that carries payload."""
    efficiency_across: float = 1.0
    """The share of the bandwidth of the network's links that carries payload."""
    posting: float = 0.0
    """The seconds that the busiest proxy thread spends posting. Its NIC sends at the same time."""
    copying: float = 0.0
    """The seconds for each byte of the size spent on host copies, during which nothing is sent."""
    in_flight: float = math.inf
    """The most bytes that one rank has under way to another. It limits the queues in switches."""
