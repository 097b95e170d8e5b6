"""The best schedule so far, and the time that is left to beat it."""

import math
import time
from collections.abc import Iterator, Sequence
from functools import cached_property

from railsim.collectives.backends import send_protocols
from railsim.collectives.request import Request
from railsim.fabric.network import Network
from railsim.schedules import Schedule
from railsim.schedules.goals import PAIRWISE
from railsim.schedules.protocol import Protocol
from railsim.synthesis import demand
from railsim.synthesis.assembly import assembled
from railsim.synthesis.demand import Chunks
from railsim.synthesis.graph import SynthesisGraph, graph_of
from railsim.synthesis.greedy import Plan
from railsim.workloads import Result, Simulator

NEGLIGIBLE = 1e-4
"""A gap, or a gain, that is not worth more search or more chunks."""
GRACE = 3.0
"""Seconds past the limit for a first schedule: a late one serves better than none."""
_SEARCH_SHARE = 0.8
SMALLEST_CHUNK = 16
_SECONDS_A_SEND = 1.5e-6
"""To play one, until that has been measured. Verifying takes about as long."""
_MAX_SLOWDOWN = 4.0


class Search:
    """The search for one schedule. Methods enter their plans, and the engine's time decides."""

    def __init__(self, request: Request, time_limit: float, chunks: int | None, seed: int) -> None:
        self.began, self._cpu_before = time.monotonic(), time.process_time()
        self.request, self.fixed_chunks, self.seed = request, chunks, seed
        self.deadline = self.began + _SEARCH_SHARE * time_limit
        self.pairwise = request.op in PAIRWISE
        self.best: Result | None = None
        self._best_sends = 0
        self._protocols = send_protocols(request.cluster, request.op, request.gpus)
        self._seconds_a_send = 0.0

    @cached_property
    def bound(self) -> float:
        return self.request.lower_bound()

    @cached_property
    def graph(self) -> SynthesisGraph:
        def rough_time(protocol: Protocol) -> float:
            across = self.request.cluster.fabric.domain_of.any()
            steps = protocol.launch + 2 * (protocol.step_across if across else protocol.step_inside)
            return steps + self.bound / protocol.efficiency_inside

        return graph_of(self.request, min(self._protocols, key=rough_time))

    @cached_property
    def networks(self) -> list[Network]:
        """The network to plan each phase of the operation on."""
        network = self.graph.network
        return [
            network.reversed() if sums else network for sums in demand.directions(self.request.op)
        ]

    @property
    def time(self) -> float:
        return self.best.time if self.best else math.inf

    @property
    def is_settled(self) -> bool:
        return self.time <= self.bound * (1 + NEGLIGIBLE)

    def seconds_left(self, sends: int = 0) -> float:
        """The time left for planning, if so many sends must then be played and verified."""
        now, protocols = time.monotonic(), len(self._protocols)
        # On a busy machine this process gets only a share of the time that passes.
        slowdown = (now - self.began + 0.05) / (time.process_time() - self._cpu_before + 0.05)
        expected = _SECONDS_A_SEND * protocols * min(max(slowdown, 1.0), _MAX_SLOWDOWN)
        verifying = max(sends, self._best_sends) / protocols
        return self.deadline - now - (sends + verifying) * max(self._seconds_a_send, expected)

    def chunk_counts(self) -> Iterator[int]:
        """The count that was asked for, or else ever finer ones."""
        count = self.fixed_chunks or 1
        yield count
        while not self.fixed_chunks and not self.is_settled:
            count *= 2
            if demand.shard_size(self.request) / count < SMALLEST_CHUNK:
                return
            yield count

    def enter(self, chunks: Chunks, plans: Sequence[Plan], method: str) -> float:
        """Plays the plans of all the phases, and gives their time."""
        began = time.monotonic()
        schedule = assembled(self.request, self.graph, chunks, plans, method)
        result = self.played(schedule)
        if (sends := schedule.stages[0].n_sends) > 10_000:
            self._seconds_a_send = (time.monotonic() - began) / sends
        if self.judge(result):
            self._best_sends = sends
        return result.time

    def played(self, algorithm: str | Schedule) -> Result:
        return Simulator(self.request.cluster).play_alone(self.request, algorithm)

    def judge(self, result: Result) -> bool:
        """Keeps a result if it is the best. A later one is harder to run, so it needs a margin."""
        if wins := result.time < self.time * (1 - NEGLIGIBLE / 10):
            self.best = result
        return wins
