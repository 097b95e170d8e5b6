"""One trial of a long run: failures and repairs in order, and where the time goes between them."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from railsim._base.choices import SparePolicy
from railsim._base.columns import Floats, floats
from railsim._base.resources import data_table
from railsim.reliability.hazards import Hazard
from railsim.reliability.pileups import Pileups, State

USES = ("goodput", "slowed", "checkpointing", "redone", "restarting", "waiting")
# How long it takes to put a spare switch in. An assumption.
SWITCH_SWAP = 3600.0


@dataclass(frozen=True)
class Regime:
    """How the job is run."""

    duration: float
    interval: float
    checkpoint: float
    restart: float
    policy: SparePolicy
    spare_domains: float
    spare_switches: int
    domains: int
    domain_size: int
    replicas: int
    spares_inside: int = 0
    """The idle GPUs in each of the job's domains."""


@dataclass
class TimeSheet:
    """Books each second to one of `USES`. Work counts only once a checkpoint holds it."""

    regime: Regime
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(USES, 0.0))
    stops: int = 0
    _restart_left: float = 0.0
    _into_cycle: float = 0.0
    _unsaved_time: float = 0.0
    _unsaved_work: float = 0.0

    def stop(self) -> None:
        self.stops += 1
        self.seconds["redone"] += self._unsaved_time
        self._unsaved_time = self._unsaved_work = self._into_cycle = 0.0
        self._restart_left = self.regime.restart

    def spend(self, time: float, speed: float) -> None:
        if speed == 0:
            self.seconds["waiting"] += time
            return
        restarting = min(time, self._restart_left)
        self._restart_left -= restarting
        self.seconds["restarting"] += restarting
        interval, checkpoint = self.regime.interval, self.regime.checkpoint
        cycles, into = divmod(self._into_cycle + time - restarting, interval + checkpoint)
        worked = cycles * interval + min(into, interval) - min(self._into_cycle, interval)
        self.seconds["checkpointing"] += max(time - restarting - worked, 0.0)
        after_last_save = min(into, interval) if cycles else worked
        if cycles:
            self._work(worked - after_last_save, speed)
            self.save()
        self._work(after_last_save, speed)
        self._into_cycle = into

    def save(self) -> None:
        self.seconds["goodput"] += self._unsaved_work
        self.seconds["slowed"] += self._unsaved_time - self._unsaved_work
        self._unsaved_time = self._unsaved_work = 0.0

    def _work(self, time: float, speed: float) -> None:
        self._unsaved_time += time
        self._unsaved_work += time * speed


class Damage:
    """What is broken now, and the speed at which the job can run with it."""

    def __init__(self, hazards: Sequence[Hazard], regime: Regime) -> None:
        self._hazards, self._regime = hazards, regime
        self._broken = [0] * len(hazards)
        self._by_rail = np.zeros(regime.domain_size, np.int64)
        self._by_domain = np.zeros(regime.domains, np.int64)
        self._by_replica: dict[int, int] = {}

    def change(self, kind: int, place: int, by: int) -> None:
        """One failure (`by` = 1) at the job's GPU `place`, or its repair (−1)."""
        self._broken[kind] += by
        regime, lost = self._regime, self._hazards[kind].gpus_lost
        if lost and regime.policy == "same_rail":
            first = place % regime.domain_size // lost * lost
            self._by_rail[first : first + lost] += by
        if lost and regime.policy == "optical":
            self._by_domain[place // regime.domain_size] += by * lost
        if lost and regime.policy == "drop_replica":
            replica = place * regime.replicas // (regime.domains * regime.domain_size)
            self._by_replica[replica] = self._by_replica.get(replica, 0) + by
            if not self._by_replica[replica]:
                del self._by_replica[replica]

    @property
    def state(self) -> State:
        return tuple(self._broken)

    def speed(self, pileups: Pileups) -> float:
        """The job's speed: that under its worst fault, less what the others add to it."""
        broken = [(hazard, n) for hazard, n in zip(self._hazards, self._broken, strict=True) if n]
        if self._spare_domains_needed(broken) > self._regime.spare_domains:
            return 0.0
        slowdown = max((hazard.slowdown for hazard, _ in broken if hazard.piles_up), default=1.0)
        slowdown *= pileups.factor(sum(count for hazard, count in broken if hazard.piles_up))
        if self._regime.policy != "drop_replica":
            return 1 / slowdown
        each = max((1 - 1 / hazard.slowdown for hazard, _ in broken if hazard.gpus_lost), default=0)
        return max(1 - max(each, 0.0) * len(self._by_replica), 0.0) / slowdown

    def _spare_domains_needed(self, broken: list[tuple[Hazard, int]]) -> float:
        whole = sum(hazard.domains_lost * count for hazard, count in broken)
        match self._regime.policy:
            case "spare_domain":
                return whole + sum(count for hazard, count in broken if hazard.gpus_lost)
            case "same_rail":
                return whole + int(self._by_rail.max())
            case "optical":
                return whole + int(np.count_nonzero(self._by_domain > self._regime.spares_inside))
            case "any_gpu":
                gpus = sum(hazard.gpus_lost * count for hazard, count in broken)
                return whole + math.ceil(gpus / self._regime.domain_size)
        return whole


def trial(
    hazards: Sequence[Hazard], regime: Regime, pileups: Pileups, random: np.random.Generator
) -> TimeSheet:
    sheet = TimeSheet(regime)
    for seconds, damage, then_stops in spells(hazards, regime, random):
        sheet.spend(seconds, damage.speed(pileups))
        if then_stops:
            sheet.stop()
    sheet.save()
    return sheet


def spells(
    hazards: Sequence[Hazard], regime: Regime, random: np.random.Generator
) -> Iterator[tuple[float, Damage, bool]]:
    """Each time between two events, the damage during it, and whether it ends in a stop."""
    damage, now = Damage(hazards, regime), 0.0
    for time, is_repair, kind, place in sorted(_events(hazards, regime, random)):
        if time >= regime.duration:
            break
        yield time - now, damage, hazards[kind].stops and not is_repair
        now = time
        damage.change(kind, place, -1 if is_repair else 1)
    yield regime.duration - now, damage, False


def _events(
    hazards: Sequence[Hazard], regime: Regime, random: np.random.Generator
) -> Iterator[tuple[float, bool, int, int]]:
    """The time of each failure and repair, whether it is the repair, its hazard and its place."""
    counts = random.poisson([hazard.rate * regime.duration for hazard in hazards])
    kinds = np.repeat(np.arange(len(hazards)), counts)
    times = random.uniform(0, regime.duration, len(kinds))
    means = floats([hazard.repair for hazard in hazards])[kinds]
    repairs = means * random.choice(_repair_shape(), len(kinds))
    places = random.integers(regime.domains * regime.domain_size, size=len(kinds))
    spare_switch_from = [0.0] * min(regime.spare_switches, len(kinds))
    columns = (column.tolist() for column in (times, kinds, places, repairs))
    for time, kind, place, repair in sorted(zip(*columns, strict=True)):
        if hazards[kind].is_switch and spare_switch_from and spare_switch_from[0] <= time:
            heapq.heapreplace(spare_switch_from, time + repair)
            repair = min(repair, SWITCH_SWAP)
        yield time, False, kind, place
        yield time + repair, True, kind, place


@cache
def _repair_shape() -> Floats:
    """Equally likely repair times, over their mean. Most are short, and a few are very long."""
    hours = floats(data_table("repair_times.csv")["hours"])
    return floats(hours / hours.mean())
