"""Runs a queue of jobs, first come first served, with EASY backfilling.

The job at the head of the queue gets a reservation, which is the time at which it should be able to
start. A later job may pass it if that job is expected to end by then, or if it takes only GPUs that
the head job will not need.
"""

import heapq
import math
from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, floats, ints
from railsim._base.progress import Progress
from railsim.tenancy.jobs import CheckedJobs, JobProgram
from railsim.tenancy.placement import FreeGpus
from railsim.tenancy.sites import Site, SiteFinder
from railsim.workloads.sharing import SharedLinks

# How far down the queue backfilling looks. This is Slurm's default.
_BACKFILL_DEPTH = 100


@dataclass
class _RunningJob:
    site: Site
    slowdown: float
    """The slowdown from its site and from other jobs together."""
    finish: float


class _Reservation(NamedTuple):
    """When the job at the head of the queue should start."""

    job: int
    start: float
    spare_gpus: int
    """The GPUs that will be free at that time, beyond those that the job needs."""


@dataclass
class QueueHistory:
    """What happened to each job, and how the GPUs were used over time."""

    start: Floats
    """By job. It is NaN for a job that never started, as is `finish`."""
    finish: Floats
    gpus: dict[int, Ints] = field(default_factory=dict)
    refusals: dict[int, str] = field(default_factory=dict)
    """For each job that can never be placed, the reason."""
    event_times: list[float] = field(default_factory=list)
    """When jobs arrived or ended. The next three lists count GPUs from each of those times on."""
    working: list[float] = field(default_factory=list)
    slowed: list[float] = field(default_factory=list)
    stranded: list[float] = field(default_factory=list)
    timings: int = 0
    """How often the running jobs were timed together."""


class Scheduler:
    """Simulates the queue from the first arrival to the last finish."""

    def __init__(
        self,
        jobs: CheckedJobs,
        sites: SiteFinder,
        free: FreeGpus,
        links: SharedLinks,
        retime: float,
    ) -> None:
        self._jobs = jobs
        self._sites = sites
        self._free = free
        self._links = links
        self._retime = retime
        self._durations = jobs.duration.tolist()
        n_jobs = len(jobs.programs)
        self._history = QueueHistory(start=np.full(n_jobs, np.nan), finish=np.full(n_jobs, np.nan))
        self._now = 0.0
        self._queue: deque[int] = deque()
        self._running: dict[int, _RunningJob] = {}
        # A heap of (finish, job). Retiming a job leaves its outdated entry in the heap.
        self._finishes: list[tuple[float, int]] = []
        self._busy_gpus = 0
        # The sum over the running jobs of their GPUs divided by their slowdown.
        self._working_gpus = 0.0
        # For each job on a contended link, the factor by which the other jobs slow it.
        self._contention: dict[int, float] = {}
        # The GPUs of the jobs that have started or ended on contended links since the last timing.
        self._gpus_changed = 0
        # Backfilling expects each program to run as fast as it did on its best site so far.
        self._best_slowdown: dict[JobProgram, float] = {}
        # The programs for which no site has been found since a job last ended.
        self._without_site: set[JobProgram] = set()
        self._reservation: _Reservation | None = None

    def run(self) -> QueueHistory:
        with Progress("Running jobs", len(self._durations), "jobs") as progress:
            self._run_events(progress)
        return self._history

    def _run_events(self, progress: Progress) -> None:
        order = np.argsort(self._jobs.arrival, kind="stable")
        future_jobs = deque(order.tolist())
        arrival = self._jobs.arrival.tolist()
        while True:
            next_arrival = arrival[future_jobs[0]] if future_jobs else math.inf
            now = min(next_arrival, self._next_finish())
            if now == math.inf:
                return
            self._now = now
            while self._next_finish() <= now:
                _, job = heapq.heappop(self._finishes)
                self._end(job)
            while future_jobs and arrival[future_jobs[0]] <= now:
                self._admit(future_jobs.popleft())
            stranded_gpus = self._start_waiting_jobs()
            if self._gpus_changed > self._retime * self._busy_gpus:
                self._time_contention()
            self._record_gpu_use(stranded_gpus)
            progress.count(len(self._history.gpus))

    def _record_gpu_use(self, stranded_gpus: int) -> None:
        history = self._history
        history.event_times.append(self._now)
        history.working.append(self._working_gpus)
        history.slowed.append(self._busy_gpus - self._working_gpus)
        history.stranded.append(stranded_gpus)

    def _next_finish(self) -> float:
        """Returns when the next job ends, after dropping outdated entries from the heap."""
        while self._finishes:
            finish, job = self._finishes[0]
            if job in self._running and self._running[job].finish == finish:
                return finish
            heapq.heappop(self._finishes)
        return math.inf

    def _admit(self, job: int) -> None:
        """Queues a job that has arrived, unless it can never be placed."""
        if refusal := self._sites.needs(self._jobs.programs[job]).refusal:
            self._history.refusals[job] = refusal
        else:
            self._queue.append(job)

    def _start_waiting_jobs(self) -> int:
        """Starts jobs in order and then by backfilling, and returns the number of stranded GPUs.

        Free GPUs are stranded if there are enough of them for the head job, and yet it cannot
        start. Only as many count as the waiting jobs want.
        """
        queue = self._queue
        programs = self._jobs.programs
        free = self._free
        while queue and self._try_to_start(queue[0]):
            queue.popleft()
        if not (queue and free.count):
            return 0
        head, head_start, spare_gpus = self._reserve(queue[0])
        wanted_gpus = programs[head].gpus
        for job in list(islice(queue, 1, _BACKFILL_DEPTH)):
            program = programs[job]
            if program.gpus > free.count:
                wanted_gpus += program.gpus
                continue
            expected_seconds = self._durations[job] * self._best_slowdown.get(program, 1.0)
            ends_in_time = self._now + expected_seconds <= head_start
            if (ends_in_time or program.gpus <= spare_gpus) and self._try_to_start(job):
                queue.remove(job)
                if not ends_in_time:
                    spare_gpus -= program.gpus
            else:
                wanted_gpus += program.gpus
        self._reservation = _Reservation(head, head_start, spare_gpus)
        return min(free.count, wanted_gpus) if programs[head].gpus <= free.count else 0

    def _reserve(self, job: int) -> _Reservation:
        """Finds when enough GPUs will be free for the head job, unless it has a reservation.

        If enough GPUs are free already but are badly placed, the job is expected to start once
        as many GPUs as it needs have been freed in addition.
        """
        reservation = self._reservation
        if reservation and reservation.job == job and reservation.start > self._now:
            return reservation
        needed = self._jobs.programs[job].gpus
        has_too_few = self._free.count < needed
        lacking = needed - self._free.count if has_too_few else needed
        finish = floats([running.finish for running in self._running.values()])
        held = ints([len(running.site.gpus) for running in self._running.values()])
        order = np.argsort(finish)
        freed = np.cumsum(held[order])
        last_awaited = min(int(np.searchsorted(freed, lacking)), len(order) - 1)
        spare_gpus = int(freed[last_awaited] - lacking) if has_too_few else 0
        return _Reservation(job, float(finish[order[last_awaited]]), spare_gpus)

    def _try_to_start(self, job: int) -> bool:
        """Starts a job if the free GPUs have a site for it, and returns whether they do."""
        program = self._jobs.programs[job]
        if program.gpus > self._free.count or program in self._without_site:
            return False
        site = self._sites.find(program, self._free)
        if site is None:
            self._without_site.add(program)
            return False
        self._free.take(site.gpus)
        self._free.has_running_jobs = True
        self._history.start[job] = self._now
        self._history.gpus[job] = site.gpus
        self._busy_gpus += program.gpus
        self._working_gpus += program.gpus
        self._running[job] = _RunningJob(site, 1.0, self._now + self._durations[job])
        self._best_slowdown[program] = min(
            site.slowdown, self._best_slowdown.get(program, math.inf)
        )
        if site.round_alone is not None and self._links.add(job, site.round_alone):
            self._gpus_changed += program.gpus
            self._contention[job] = self._mean_contention(program.kind)
        self._update_slowdown(job)
        return True

    def _mean_contention(self, kind: str) -> float:
        """Estimates a new job's contention until it is timed, from the other jobs of its kind."""
        programs = self._jobs.programs
        factors = [factor for job, factor in self._contention.items() if programs[job].kind == kind]
        return sum(factors) / len(factors) if factors else 1.0

    def _end(self, job: int) -> None:
        running = self._running.pop(job)
        gpus = running.site.gpus
        self._free.release(gpus)
        self._free.has_running_jobs = bool(self._running)
        self._history.finish[job] = self._now
        self._busy_gpus -= len(gpus)
        self._working_gpus -= len(gpus) / max(running.slowdown, 1)
        self._contention.pop(job, None)
        if self._links.remove(job):
            self._gpus_changed += len(gpus)
        self._without_site.clear()

    def _time_contention(self) -> None:
        """Times the jobs on contended links together, and updates their finish times."""
        previous = self._contention
        self._contention = self._links.slowdowns()
        for job in previous | self._contention:
            self._update_slowdown(job)
        self._gpus_changed = 0
        self._history.timings += 1

    def _update_slowdown(self, job: int) -> None:
        """Stretches the rest of a job to the slowdown of its site and its current contention."""
        running = self._running[job]
        slowdown = running.site.slowdown * self._contention.get(job, 1.0)
        running.finish = self._now + (running.finish - self._now) * slowdown / running.slowdown
        change_in_working_share = 1 / max(slowdown, 1) - 1 / max(running.slowdown, 1)
        self._working_gpus += len(running.site.gpus) * change_in_working_share
        running.slowdown = slowdown
        heapq.heappush(self._finishes, (running.finish, job))
