"""Keeps the best schedule so far, and tracks the time that is left to beat it."""

import math
import time
from collections.abc import Iterator, Sequence
from functools import cached_property

from railsim.collectives.backends import send_protocols
from railsim.collectives.request import Request
from railsim.fabric.network import Network
from railsim.schedules import Schedule
from railsim.schedules.goals import PAIRWISE_OPERATIONS
from railsim.schedules.protocol import Protocol
from railsim.synthesis.assembly import assemble_schedule
from railsim.synthesis.demand import Chunks, PhaseKind, largest_shard_bytes, phases_of
from railsim.synthesis.graph import SynthesisGraph, synthesis_graph
from railsim.synthesis.greedy import SendPlan
from railsim.workloads import Result, Simulator

NEGLIGIBLE_GAP = 1e-4
"""A gap or a gain this small is not worth more search or more chunks."""
GRACE_SECONDS = 3.0
"""How long a first schedule may take beyond the limit, because a late one is better than none."""
SMALLEST_CHUNK = 16
"""The search cuts no chunk smaller than this many bytes."""
# The search aims to end at this share of the time limit.
_SEARCH_SHARE = 0.8
# The seconds that playing one send is expected to take. Verifying it takes about as long.
_SECONDS_PER_SEND = 1.5e-6
# A schedule needs more sends than this to give a reliable measurement of that time.
_SENDS_TO_MEASURE = 10_000
_MAX_MACHINE_SLOWDOWN = 4.0


class ScheduleSearch:
    """The state of one search. The methods submit plans, and the engine's time picks the winner."""

    def __init__(self, request: Request, time_limit: float, chunks: int | None, seed: int) -> None:
        self.began = time.monotonic()
        self._cpu_time_at_start = time.process_time()
        self.request = request
        self.fixed_chunks = chunks
        self.seed = seed
        self.deadline = self.began + _SEARCH_SHARE * time_limit
        self.is_pairwise = request.op in PAIRWISE_OPERATIONS
        self.best: Result | None = None
        self._sends_of_best = 0
        self._protocols = send_protocols(request.cluster, request.op, request.gpus)
        self._measured_seconds_per_send = 0.0

    @cached_property
    def bound(self) -> float:
        return self.request.lower_bound()

    @cached_property
    def graph(self) -> SynthesisGraph:
        """The planners' graph, under the protocol that is likely to be fastest at this size."""
        has_several_domains = self.request.cluster.fabric.domain_of.any()

        def rough_time(protocol: Protocol) -> float:
            step = protocol.step_across if has_several_domains else protocol.step_inside
            return protocol.launch + 2 * step + self.bound / protocol.efficiency_inside

        return synthesis_graph(self.request, min(self._protocols, key=rough_time))

    @cached_property
    def networks(self) -> list[Network]:
        """The network to plan each phase of the operation on."""
        network = self.graph.network
        return [
            network.reversed() if kind is PhaseKind.REDUCE else network
            for kind in phases_of(self.request.op)
        ]

    @property
    def best_time(self) -> float:
        return self.best.time if self.best else math.inf

    @property
    def has_reached_bound(self) -> bool:
        return self.best_time <= self.bound * (1 + NEGLIGIBLE_GAP)

    def seconds_left(self, sends: int = 0) -> float:
        """Returns the time left for planning, if these sends must then be played and verified."""
        now = time.monotonic()
        n_protocols = len(self._protocols)
        # On a busy machine this process gets only a share of the time that passes.
        cpu_seconds = time.process_time() - self._cpu_time_at_start
        slowdown = (now - self.began + 0.05) / (cpu_seconds + 0.05)
        # A schedule is played once under each protocol, but is verified only once.
        expected = _SECONDS_PER_SEND * n_protocols * min(max(slowdown, 1.0), _MAX_MACHINE_SLOWDOWN)
        seconds_per_send = max(self._measured_seconds_per_send, expected)
        sends_to_verify = max(sends, self._sends_of_best)
        return self.deadline - now - (sends + sends_to_verify / n_protocols) * seconds_per_send

    def chunk_counts(self) -> Iterator[int]:
        """Yields the count that was asked for, or else 1, 2, 4 and so on, while that may help."""
        count = self.fixed_chunks or 1
        yield count
        while not self.fixed_chunks and not self.has_reached_bound:
            count *= 2
            if largest_shard_bytes(self.request) / count < SMALLEST_CHUNK:
                return
            yield count

    def try_plans(self, chunks: Chunks, plans: Sequence[SendPlan], method: str) -> float:
        """Plays one plan for each phase, keeps the schedule if it is best, and returns its time."""
        began = time.monotonic()
        schedule = assemble_schedule(self.request, self.graph, chunks, plans, method)
        result = self.play(schedule)
        sends = schedule.stages[0].n_sends
        if sends > _SENDS_TO_MEASURE:
            self._measured_seconds_per_send = (time.monotonic() - began) / sends
        if self.keep_if_best(result):
            self._sends_of_best = sends
        return result.time

    def play(self, algorithm: str | Schedule) -> Result:
        return Simulator(self.request.cluster).play_alone(self.request, algorithm)

    def keep_if_best(self, result: Result) -> bool:
        """Keeps a result if it beats the best so far, and returns whether it does.

        Later schedules have more chunks and are harder to run, so they must win by a margin.
        """
        wins = result.time < self.best_time * (1 - NEGLIGIBLE_GAP / 10)
        if wins:
            self.best = result
        return wins
