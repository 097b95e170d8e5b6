"""Runs a queue of jobs: first come, first served, with EASY backfilling.

A later job may pass the first in the queue if it should end before that one can start, or takes
only GPUs that it will not need.
"""

import heapq
import math
from collections import deque
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from railsim._base.columns import Floats, Ints, floats
from railsim._base.progress import Progress
from railsim.tenancy.jobs import Jobs, Program
from railsim.tenancy.placement import FreeGpus
from railsim.tenancy.sites import Site, Sites
from railsim.workloads.sharing import SharedLinks

# How far down the queue backfilling looks, as in Slurm's default.
_QUEUE_DEPTH = 100
USES = ("working", "slowed", "stranded")


@dataclass
class _Running:
    site: Site
    slowdown: float
    finish: float


@dataclass
class History:
    """What happened. A job that never started has NaN for its times."""

    start: Floats
    finish: Floats
    gpus: dict[int, Ints] = field(default_factory=dict)
    refusals: dict[int, str] = field(default_factory=dict)
    states: list[tuple[float, float, float, float]] = field(default_factory=list)
    """A moment, and the GPUs in each of `USES` from then on."""
    timings: int = 0


class Scheduler:
    def __init__(
        self, jobs: Jobs, sites: Sites, free: FreeGpus, links: SharedLinks, retime: float
    ) -> None:
        self._jobs, self._sites, self._free, self._links = jobs, sites, free, links
        self._durations, self._retime = jobs.duration.tolist(), retime
        self._history = History(*np.full((2, len(jobs.programs)), np.nan))
        self._now = 0.0
        self._queue: deque[int] = deque()
        self._running: dict[int, _Running] = {}
        self._finishes: list[tuple[float, int]] = []
        self._held = 0
        self._working = 0.0
        # The jobs that others slowed at the last timing, and the GPUs that came or went since.
        self._slowed: dict[int, float] = {}
        self._changed = 0
        # What backfilling expects of each program, from its best site so far.
        self._least_slowdown: dict[Program, float] = {}
        # Programs that found no site since a job last ended.
        self._unplaced: set[Program] = set()
        # The first job in the queue, when it should start, and how many GPUs it then leaves over.
        self._reservation = (-1, 0.0, 0)

    def run(self) -> History:
        with Progress("Running jobs", len(self._durations), "jobs") as progress:
            self._run(progress)
        return self._history

    def _run(self, progress: Progress) -> None:
        order = np.argsort(self._jobs.arrival, kind="stable")
        arrivals = deque(zip(self._jobs.arrival[order].tolist(), order.tolist(), strict=True))
        while (
            now := min(arrivals[0][0] if arrivals else math.inf, self._next_finish())
        ) < math.inf:
            self._now = now
            while self._next_finish() <= now:
                self._end(heapq.heappop(self._finishes)[1])
            while arrivals and arrivals[0][0] <= now:
                self._admit(arrivals.popleft()[1])
            stranded = self._start_what_can()
            if self._changed > self._retime * self._held:
                self._time_together()
            self._history.states.append((now, self._working, self._held - self._working, stranded))
            progress.count(len(self._history.gpus))

    def _next_finish(self) -> float:
        """Entries that a later timing has outdated are dropped on the way."""
        while self._finishes:
            finish, job = self._finishes[0]
            if job in self._running and self._running[job].finish == finish:
                return finish
            heapq.heappop(self._finishes)
        return math.inf

    def _admit(self, job: int) -> None:
        if refusal := self._sites.needs(self._jobs.programs[job]).refusal:
            self._history.refusals[job] = refusal
        else:
            self._queue.append(job)

    def _start_what_can(self) -> int:
        """Gives the stranded GPUs: the free ones, if there are enough for the first waiting job."""
        queue, programs, free = self._queue, self._jobs.programs, self._free
        while queue and self._start(queue[0]):
            queue.popleft()
        if not (queue and free.count):
            return 0
        first, start, spare = self._reserved(queue[0])
        wanted = programs[first].gpus
        for job in [*islice(queue, 1, _QUEUE_DEPTH)]:
            program = programs[job]
            if (gpus := program.gpus) > free.count:
                wanted += gpus
                continue
            expected = self._durations[job] * self._least_slowdown.get(program, 1.0)
            ends_in_time = self._now + expected <= start
            if (ends_in_time or gpus <= spare) and self._start(job):
                queue.remove(job)
                spare -= gpus * (not ends_in_time)
            else:
                wanted += gpus
        self._reservation = (first, start, spare)
        return min(free.count, wanted) * (programs[first].gpus <= free.count)

    def _reserved(self, job: int) -> tuple[int, float, int]:
        """When enough GPUs will be free. If enough are, but ill placed: when as many more will."""
        first, start, _ = self._reservation
        if first == job and start > self._now:
            return self._reservation
        gpus, free = self._jobs.programs[job].gpus, self._free.count
        running = self._running.values()
        finish, freed = floats([(one.finish, len(one.site.gpus)) for one in running]).T
        order = np.argsort(finish)
        freed, lacking = np.cumsum(freed[order]), gpus - free if free < gpus else gpus
        place = min(int(np.searchsorted(freed, lacking)), len(order) - 1)
        return job, float(finish[order[place]]), int(freed[place] - lacking) * (free < gpus)

    def _start(self, job: int) -> bool:
        program = self._jobs.programs[job]
        if program.gpus > self._free.count or program in self._unplaced:
            return False
        if not (site := self._sites.find(program, self._free)):
            self._unplaced.add(program)
            return False
        self._free.take(site.gpus)
        self._free.is_shared = True
        self._history.start[job], self._history.gpus[job] = self._now, site.gpus
        self._held += program.gpus
        self._working += program.gpus
        self._running[job] = _Running(site, 1.0, self._now + self._durations[job])
        self._least_slowdown[program] = min(
            site.slowdown, self._least_slowdown.get(program, math.inf)
        )
        if site.round_alone is not None and self._links.add(job, site.round_alone):
            self._changed += program.gpus
            self._slowed[job] = self._usual_slowdown(program)
        self._slow(job, self._slowed.get(job, 1.0))
        return True

    def _usual_slowdown(self, program: Program) -> float:
        """Until it is timed, a job on a crowded link is slowed as those of its kind are."""
        programs = self._jobs.programs
        alike = [by for job, by in self._slowed.items() if programs[job].kind == program.kind]
        return sum(alike) / len(alike) if alike else 1.0

    def _end(self, job: int) -> None:
        running = self._running.pop(job)
        gpus = running.site.gpus
        self._free.release(gpus)
        self._free.is_shared = bool(self._running)
        self._history.finish[job] = self._now
        self._held -= len(gpus)
        self._working -= len(gpus) / max(running.slowdown, 1)
        self._slowed.pop(job, None)
        if self._links.remove(job):
            self._changed += len(gpus)
        self._unplaced.clear()

    def _time_together(self) -> None:
        before, self._slowed = self._slowed, self._links.slowdowns()
        for job in before | self._slowed:
            self._slow(job, self._slowed.get(job, 1.0))
        self._changed = 0
        self._history.timings += 1

    def _slow(self, job: int, by_others: float) -> None:
        running = self._running[job]
        slowdown = running.site.slowdown * by_others
        running.finish = self._now + (running.finish - self._now) * slowdown / running.slowdown
        self._working += len(running.site.gpus) * (
            1 / max(slowdown, 1) - 1 / max(running.slowdown, 1)
        )
        running.slowdown = slowdown
        heapq.heappush(self._finishes, (running.finish, job))
