"""What an operator's file says of a fabric, in terms that do not depend on the file's format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


class SurveyedHost(NamedTuple):
    name: str
    domain: str
    """The name of its NVLink domain: its rack, or its own name if it is a domain by itself."""


class NicCable(NamedTuple):
    """A cable from a port of a host's compute NIC to a leaf."""

    host: str
    slot: int
    """Which of the host's compute ports it is, in the order of the GPUs."""
    nic: str
    switch: str
    port: int
    """Of the switch, or 0 if the file does not say."""
    bandwidth: float
    rate: str
    """Its width and speed, such as `4xNDR`. Empty if the bandwidth is assumed."""


class Trunk(NamedTuple):
    """A cable from a switch to a `peer` in its tier or above. The rest is as in `NicCable`."""

    switch: str
    port: int
    peer: str
    peer_port: int
    bandwidth: float
    rate: str

    def reversed(self) -> "Trunk":
        return Trunk(self.peer, self.peer_port, self.switch, self.port, self.bandwidth, self.rate)


@dataclass(frozen=True, eq=False)
class Survey:
    """The GPU hosts of a fabric, its switches, and the cables that are up."""

    hosts: tuple[SurveyedHost, ...]
    """In the order of their GPUs' numbers."""
    slots: int
    """How many compute ports a host has when none is missing."""
    switches: Mapping[str, int]
    """The radix of each, or 0 if the file does not say."""
    nics: tuple[NicCable, ...]
    trunks: tuple[Trunk, ...]
    notes: tuple[str, ...] = ()

    @property
    def has_assumed_cables(self) -> bool:
        """Whether its file only says what hangs from what, so that no cable can be judged."""
        return not self.nics[0].rate


def ports_per_nic(slots: int, host_size: int) -> int:
    """A host with more compute ports than GPUs gives each GPU several."""
    return max(slots // host_size, 1)
