"""Works out how fast each cable should be, from the cables beside it."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from railsim.fabric.survey.peers import healthy_value
from railsim.fabric.survey.records import NicCable, Survey, Trunk


class CableSpeed(NamedTuple):
    bandwidth: float
    rate: str

    @property
    def lanes(self) -> int:
        """The link's width, such as 4 for `4xNDR`, or 0 if it is unknown."""
        width = re.match(r"[0-9]{1,2}(?=x)", self.rate)
        return int(width.group()) if width else 0


class ExpectedSpeeds:
    """The speed that each cable of a survey should have.

    All the cables from one host or switch to the same tier should run at the same speed. The
    exception is a trunk at a switch that has no faster cable at all. That switch is taken to be of
    an older generation, so the trunk does not count as slow.
    """

    def __init__(self, survey: Survey, tiers: Mapping[str, int]) -> None:
        self._tiers = tiers
        self._fastest: dict[str, float] = defaultdict(float)
        speeds_at_end: dict[Hashable, list[CableSpeed]] = defaultdict(list)
        cables: list[NicCable | Trunk] = [*survey.nics, *survey.trunks]
        for cable in cables:
            for end in self._ends(cable):
                speeds_at_end[end].append(CableSpeed(cable.bandwidth, cable.rate))
            switches = (cable.switch, cable.peer) if isinstance(cable, Trunk) else (cable.switch,)
            for switch in switches:
                self._fastest[switch] = max(self._fastest[switch], cable.bandwidth)
        self._usual = {end: usual_speed(speeds) for end, speeds in speeds_at_end.items()}

    def of(self, cable: NicCable | Trunk) -> CableSpeed:
        """Returns the speed that a cable should have, which is never below its actual speed."""
        actual = CableSpeed(cable.bandwidth, cable.rate)
        if isinstance(cable, Trunk):
            slower_switch = min(self._fastest[cable.switch], self._fastest[cable.peer])
            if slower_switch <= actual.bandwidth:
                return actual
        expected = max(self._usual[end] for end in self._ends(cable))
        return expected if expected.bandwidth > actual.bandwidth else actual

    def of_host(self, host: str) -> CableSpeed:
        """Returns the usual speed of a host's cables."""
        return self._usual[host]

    def _ends(self, cable: NicCable | Trunk) -> tuple[Hashable, Hashable]:
        """Returns a key for each end of a cable. Cables that share a key should be equally fast.

        The key is a host, or a switch together with the tier that the cable leads to.
        """
        if isinstance(cable, NicCable):
            return cable.host, (cable.switch, 0)
        return (cable.switch, self._tiers[cable.peer]), (cable.peer, self._tiers[cable.switch])


def usual_speed(speeds: Iterable[CableSpeed]) -> CableSpeed:
    listed = list(speeds)
    bandwidth = healthy_value(speed.bandwidth for speed in listed)
    return next(speed for speed in listed if speed.bandwidth == bandwidth)
