"""Plays one trial of a long run: its failures and repairs, and where the time goes between them."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from railsim._base.choices import SparePolicy
from railsim._base.columns import Floats, floats
from railsim._base.divisors import ceil_div
from railsim._base.resources import data_table
from railsim.reliability.combined_faults import CombinedFaults, FaultCounts
from railsim.reliability.failure_modes import FailureMode

TIME_USES = ("goodput", "slowed", "checkpointing", "redone", "restarting", "waiting")
# We assume that it takes an hour to put a spare switch in.
_SWITCH_SWAP_TIME = 3600.0


@dataclass(frozen=True)
class LongRunSettings:
    """How the job is run, and how large it is. Times are in seconds."""

    duration: float
    checkpoint_interval: float
    checkpoint_time: float
    restart_time: float
    policy: SparePolicy
    spare_domains: float
    """It is infinite if the spares are unlimited."""
    spare_switches: int
    n_domains: int
    domain_size: int
    n_replicas: int
    idle_gpus_per_domain: int


@dataclass
class TimeAccount:
    """Books each second to one of `TIME_USES`. Work counts only once a checkpoint has saved it.

    A cycle is one checkpoint interval of work, followed by one checkpoint.
    """

    settings: LongRunSettings
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(TIME_USES, 0.0))
    stops: int = 0
    _restart_left: float = 0.0
    _position_in_cycle: float = 0.0
    _unsaved_time: float = 0.0
    """The time spent training since the last checkpoint."""
    _unsaved_work: float = 0.0
    """How long that training would have taken at full speed."""

    def stop(self) -> None:
        """Stops the job, which loses its unsaved work and has to restart."""
        self.stops += 1
        self.seconds["redone"] += self._unsaved_time
        self._unsaved_time = self._unsaved_work = self._position_in_cycle = 0.0
        self._restart_left = self.settings.restart_time

    def spend(self, time: float, speed: float) -> None:
        """Books a period in which the job can train at a constant share of its full speed."""
        if speed == 0:
            self.seconds["waiting"] += time
            return
        restarting = min(time, self._restart_left)
        self._restart_left -= restarting
        self.seconds["restarting"] += restarting

        interval = self.settings.checkpoint_interval
        start = self._position_in_cycle
        cycles, end = divmod(start + time - restarting, interval + self.settings.checkpoint_time)
        training = cycles * interval + min(end, interval) - min(start, interval)
        self.seconds["checkpointing"] += max(time - restarting - training, 0.0)
        if cycles:
            after_last_checkpoint = min(end, interval)
            self._train(training - after_last_checkpoint, speed)
            self.save()
            self._train(after_last_checkpoint, speed)
        else:
            self._train(training, speed)
        self._position_in_cycle = end

    def save(self) -> None:
        """Counts the unsaved work as done."""
        self.seconds["goodput"] += self._unsaved_work
        self.seconds["slowed"] += self._unsaved_time - self._unsaved_work
        self._unsaved_time = self._unsaved_work = 0.0

    def _train(self, time: float, speed: float) -> None:
        self._unsaved_time += time
        self._unsaved_work += time * speed


class _FaultEvent(NamedTuple):
    """A failure or its repair. Events sort by time, and a failure sorts before a repair."""

    time: float
    is_repair: bool
    mode_index: int
    gpu: int
    """Where the failure is, as an index into all the GPUs of the job's domains."""


class Damage:
    """The faults that are present at one moment, and the speed at which the job runs with them."""

    def __init__(self, modes: Sequence[FailureMode], settings: LongRunSettings) -> None:
        self._modes = modes
        self._settings = settings
        self._faults_by_mode = [0] * len(modes)
        # Each of these is kept up only under the policy that needs it.
        self._lost_by_rail = np.zeros(settings.domain_size, np.int64)
        self._lost_by_domain = np.zeros(settings.n_domains, np.int64)
        self._faults_by_replica: dict[int, int] = {}

    @property
    def fault_counts(self) -> FaultCounts:
        return tuple(self._faults_by_mode)

    def apply(self, event: _FaultEvent) -> None:
        change = -1 if event.is_repair else 1
        self._faults_by_mode[event.mode_index] += change
        gpus_lost = self._modes[event.mode_index].gpus_lost
        if not gpus_lost:
            return
        settings = self._settings
        if settings.policy == "same_rail":
            first_rail = event.gpu % settings.domain_size // gpus_lost * gpus_lost
            self._lost_by_rail[first_rail : first_rail + gpus_lost] += change
        elif settings.policy == "optical":
            self._lost_by_domain[event.gpu // settings.domain_size] += change * gpus_lost
        elif settings.policy == "drop_replica":
            replica = event.gpu * settings.n_replicas // (settings.n_domains * settings.domain_size)
            self._faults_by_replica[replica] = self._faults_by_replica.get(replica, 0) + change
            if not self._faults_by_replica[replica]:
                del self._faults_by_replica[replica]

    def speed(self, combined: CombinedFaults) -> float:
        """Returns the job's share of its full speed, which is 0 if it has run out of spares.

        The worst fault sets the slowdown, and the other faults multiply it by a measured factor.
        """
        present = [
            (mode, count)
            for mode, count in zip(self._modes, self._faults_by_mode, strict=True)
            if count
        ]
        if self._spare_domains_needed(present) > self._settings.spare_domains:
            return 0.0
        slowdown = max((mode.slowdown for mode, _ in present if mode.accumulates), default=1.0)
        slowdown *= combined.factor(sum(count for mode, count in present if mode.accumulates))
        if self._settings.policy != "drop_replica":
            return 1 / slowdown
        losses = (1 - 1 / mode.slowdown for mode, _ in present if mode.gpus_lost)
        loss_per_replica = max([0.0, *losses])
        return max(1 - loss_per_replica * len(self._faults_by_replica), 0.0) / slowdown

    def _spare_domains_needed(self, present: list[tuple[FailureMode, int]]) -> int:
        cut_off = sum(mode.domains_lost * count for mode, count in present)
        match self._settings.policy:
            case "spare_domain":
                return cut_off + sum(count for mode, count in present if mode.gpus_lost)
            case "same_rail":
                return cut_off + int(self._lost_by_rail.max())
            case "optical":
                has_no_idle_gpu_left = self._lost_by_domain > self._settings.idle_gpus_per_domain
                return cut_off + int(np.count_nonzero(has_no_idle_gpu_left))
            case "any_gpu":
                gpus_lost = sum(mode.gpus_lost * count for mode, count in present)
                return cut_off + ceil_div(gpus_lost, self._settings.domain_size)
            case "drop_replica":
                return cut_off


def play_trial(
    modes: Sequence[FailureMode],
    settings: LongRunSettings,
    combined: CombinedFaults,
    random: np.random.Generator,
) -> TimeAccount:
    account = TimeAccount(settings)
    for seconds, damage, ends_in_stop in periods_between_events(modes, settings, random):
        account.spend(seconds, damage.speed(combined))
        if ends_in_stop:
            account.stop()
    account.save()
    return account


def periods_between_events(
    modes: Sequence[FailureMode], settings: LongRunSettings, random: np.random.Generator
) -> Iterator[tuple[float, Damage, bool]]:
    """Yields each period's length, the damage during it, and whether it ends in a stop.

    The same `Damage` is yielded every time, and changes between periods.
    """
    damage = Damage(modes, settings)
    now = 0.0
    for event in sorted(_draw_events(modes, settings, random)):
        if event.time >= settings.duration:
            break
        yield event.time - now, damage, modes[event.mode_index].stops_job and not event.is_repair
        now = event.time
        damage.apply(event)
    yield settings.duration - now, damage, False


def _draw_events(
    modes: Sequence[FailureMode], settings: LongRunSettings, random: np.random.Generator
) -> Iterator[_FaultEvent]:
    """Draws every failure of a run, and yields each with its repair."""
    counts = random.poisson([mode.rate * settings.duration for mode in modes])
    mode_indices = np.repeat(np.arange(len(modes)), counts)
    n_failures = len(mode_indices)
    times = random.uniform(0, settings.duration, n_failures)
    mean_repair_times = floats([mode.mean_repair_time for mode in modes])[mode_indices]
    repair_times = mean_repair_times * random.choice(_relative_repair_times(), n_failures)
    gpus = random.integers(settings.n_domains * settings.domain_size, size=n_failures)
    # This heap holds the time from which each spare switch is available.
    spare_ready_at = [0.0] * min(settings.spare_switches, n_failures)
    columns = (column.tolist() for column in (times, mode_indices, gpus, repair_times))
    for time, mode_index, gpu, repair_time in sorted(zip(*columns, strict=True)):
        if modes[mode_index].is_switch and spare_ready_at and spare_ready_at[0] <= time:
            # The failed switch becomes a spare once it has been repaired.
            heapq.heapreplace(spare_ready_at, time + repair_time)
            repair_time = min(repair_time, _SWITCH_SWAP_TIME)
        yield _FaultEvent(time, False, mode_index, gpu)
        yield _FaultEvent(time + repair_time, True, mode_index, gpu)


@cache
def _relative_repair_times() -> Floats:
    """Returns equally likely repair times with a mean of 1. Most are short, and a few very long."""
    hours = floats(data_table("repair_times.csv")["hours"])
    return floats(hours / hours.mean())
