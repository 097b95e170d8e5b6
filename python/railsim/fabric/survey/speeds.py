"""Works out how fast each cable should be, from the cables beside it."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from railsim.fabric.survey.peers import usual
from railsim.fabric.survey.records import NicCable, Survey, Trunk


class Speed(NamedTuple):
    bandwidth: float
    rate: str

    @property
    def lanes(self) -> int:
        width = re.match(r"[0-9]{1,2}(?=x)", self.rate)
        return int(width[0]) if width else 0


class ExpectedSpeeds:
    """The cables at one end that lead to the same tier should all run at one speed.

    A switch with no faster cable at all is of an older generation, so its trunks are not slow.
    """

    def __init__(self, survey: Survey, tiers: Mapping[str, int]) -> None:
        self._tiers = tiers
        self._fastest: dict[str, float] = defaultdict(float)
        alike: dict[Hashable, list[Speed]] = defaultdict(list)
        cables: list[NicCable | Trunk] = [*survey.nics, *survey.trunks]
        for cable in cables:
            for end in self._ends(cable):
                alike[end].append(Speed(cable.bandwidth, cable.rate))
            for switch in (cable.switch, cable.peer if isinstance(cable, Trunk) else cable.switch):
                self._fastest[switch] = max(self._fastest[switch], cable.bandwidth)
        self._usual = {end: usual_speed(speeds) for end, speeds in alike.items()}

    def of(self, cable: NicCable | Trunk) -> Speed:
        """The speed that a cable should have. It is never below the speed that it has."""
        own = Speed(cable.bandwidth, cable.rate)
        best = max(self._usual[end] for end in self._ends(cable))
        if isinstance(cable, Trunk):
            is_older = min(self._fastest[cable.switch], self._fastest[cable.peer]) <= own.bandwidth
            best = own if is_older else best
        return best if best.bandwidth > own.bandwidth else own

    def of_host(self, host: str) -> Speed:
        return self._usual[host]

    def _ends(self, cable: NicCable | Trunk) -> tuple[Hashable, Hashable]:
        if isinstance(cable, NicCable):
            return cable.host, (cable.switch, 0)
        return (cable.switch, self._tiers[cable.peer]), (cable.peer, self._tiers[cable.switch])


def usual_speed(speeds: Iterable[Speed]) -> Speed:
    rates = list(speeds)
    bandwidth = usual(one.bandwidth for one in rates)
    return next(one for one in rates if one.bandwidth == bandwidth)
