"""What an operator's file says of a fabric, in terms that do not depend on the file's format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


class SurveyedHost(NamedTuple):
    name: str
    domain: str
    """The name of the host's NVLink domain: its rack, or the host itself if it is a domain."""


class NicCable(NamedTuple):
    """A cable from a port of a host's compute NIC to a leaf."""

    host: str
    slot: int
    """The index of the port among the host's compute ports, in the order of the GPUs."""
    nic: str
    switch: str
    port: int
    """The number of the switch's port, or 0 if the file does not say."""
    bandwidth: float
    rate: str
    """The link's width and speed, such as `4xNDR`. It is empty if the bandwidth is assumed."""


class Trunk(NamedTuple):
    """A cable from a switch to a `peer` in its tier or above. Other fields are as in `NicCable`."""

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
    """The hosts, in the order of their GPUs' numbers."""
    slots: int
    """How many compute ports a host has when none is missing."""
    switches: Mapping[str, int]
    """The radix of each switch by name, or 0 if the file does not say."""
    nics: tuple[NicCable, ...]
    trunks: tuple[Trunk, ...]
    notes: tuple[str, ...] = ()

    @property
    def has_assumed_cables(self) -> bool:
        """Whether the file gives only a hierarchy and no cables, so there are none to check."""
        return not self.nics[0].rate


def ports_per_nic(slots: int, host_size: int) -> int:
    """Returns the ports of each NIC: more than one if a host has more ports than GPUs."""
    return max(slots // host_size, 1)
