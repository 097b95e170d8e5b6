"""Chooses an algorithm and a protocol for each operation, shape of group and size.

Like NCCL, the tuner chooses for a group as if it were alone on the cluster, whatever else will run
beside it. Groups of the same shape share a choice, so a training step with thousands of groups is
tuned only a few times.
"""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, ints
from railsim._base.errors import NoRouteError
from railsim._base.threads import count_threads, on_all_cores
from railsim.collectives.candidates import (
    Candidate,
)
from railsim.collectives.offers import by_framework, fallbacks_for, has_fallbacks, schedules_for
from railsim.collectives.rank_grid import DoesNotApplyError
from railsim.collectives.request import Call
from railsim.engine.settings import Settings
from railsim.fabric import Cluster, Fabric
from railsim.fabric.reach import rails_meet
from railsim.schedules import Schedule
from railsim.schedules.protocol import Protocol

MAX_CHUNKS = 64
# From this many ranks, routing is slow enough to route several candidates on separate threads.
_RANKS_WORTH_THREADS = 4096
# From this many kinds of flow, a trial is slow enough to check a lower bound first.
_KINDS_WORTH_A_BOUND = 1000
# An option wins only below this share of the best time, so a tie goes to the earlier option.
_TO_BEAT = 1 - 1e-10


class Choice(NamedTuple):
    """One way to run a call."""

    candidate: Candidate
    protocols: list[Protocol]
    """The protocol for each of the schedule's patterns."""
    chunks: int


class Winner(NamedTuple):
    """A `Choice` in a form that names no GPU, so that other groups can reuse it."""

    algorithm: str
    protocols: int
    """An index into the candidate's `protocol_choices`."""
    chunks: int

    @staticmethod
    def of(choice: Choice) -> "Winner":
        protocols = choice.candidate.protocol_choices.index(choice.protocols)
        return Winner(choice.candidate.schedule.algorithm, protocols, choice.chunks)


Winners = dict[Hashable, list[Winner]]
"""For each call that was tuned before, the winner at each of its sizes."""


class _TimedChoice(NamedTuple):
    choice: Choice
    times: Floats
    """The seconds at each size."""


class Tuner:
    """Finds the fastest way to run each call, and caches the candidates that it has routed.

    With `winners`, a call reuses the choice of an earlier group that spanned as many domains. The
    scattered jobs of a shared cluster need that, because they have too many shapes to tune each.
    """

    def __init__(
        self, cluster: Cluster, settings: Settings, winners: Winners | None = None
    ) -> None:
        self.cluster = cluster
        self.settings = settings
        self._winners = winners
        self._candidates: dict[Hashable, list[Candidate]] = {}

    def choose(self, call: Call, sizes: Floats, job: Ints | None) -> tuple[list[Choice], Ints]:
        """Returns ways to run the call's first group, and which is fastest at each size."""
        if self._winners is None or not isinstance(call.algorithm, str):
            return self._fastest(call, sizes, job)
        n_domains = len(np.unique(self.cluster.fabric.domain_of[call.groups[0]]))
        key = call_signature(call), sizes.tobytes(), n_domains
        if winners := self._winners.get(key):
            distinct = [*dict.fromkeys(winners)]
            with suppress(DoesNotApplyError, NoRouteError):
                reused = [self._reuse(winner, call, job) for winner in distinct]
                return reused, ints([distinct.index(winner) for winner in winners])
        choices, fastest = self._fastest(call, sizes, job)
        # A fallback is not remembered, because the next group may have the route that this lacks.
        if not any(choices[index].candidate.schedule.by_framework for index in fastest):
            self._winners[key] = [Winner.of(choices[index]) for index in fastest]
        return choices, fastest

    def _reuse(self, winner: Winner, call: Call, job: Ints | None) -> Choice:
        """Applies an earlier winner to the call's first group, or raises if it cannot run there."""
        candidate = self.candidates(call._replace(algorithm=winner.algorithm), job)[0]
        is_healthy = not self.cluster.fabric.is_damaged
        surely_has_route = rails_meet(self.cluster, call.groups[0]) and is_healthy
        if not (surely_has_route or candidate.route()):
            raise NoRouteError(f"{winner.algorithm} has no route here.")
        return Choice(candidate, candidate.protocol_choices[winner.protocols], winner.chunks)

    def _fastest(self, call: Call, sizes: Floats, job: Ints | None) -> tuple[list[Choice], Ints]:
        candidates = self.candidates(call, job)
        distinct_sizes, size_index = np.unique(sizes, return_inverse=True)
        options = {
            candidate: candidate.likely_protocols(distinct_sizes) for candidate in candidates
        }
        first = candidates[0]
        if len(options) == 1 and len(options[first]) == 1 and not first.schedule.pipelines:
            [protocols] = options[first]
            return [Choice(first, protocols, chunks=1)], np.zeros(len(sizes), np.int64)
        trials = _time_candidates(options, distinct_sizes)
        if not any(trials.values()):
            raise next(candidate.refusal for candidate in options if candidate.refusal)
        best_time = np.full(len(distinct_sizes), np.inf)
        fastest = np.zeros(len(distinct_sizes), np.int64)
        choices: list[Choice] = []
        for candidate in options:
            for choice, times in trials.get(candidate, ()):
                wins = times < best_time * _TO_BEAT
                best_time[wins] = times[wins]
                fastest[wins] = len(choices)
                choices.append(choice)
        return choices, fastest[size_index]

    def candidates(self, call: Call, job: Ints | None = None) -> list[Candidate]:
        """Returns the schedules to try on the call's first group.

        Where NCCL's algorithms have no route, the list has what a framework would run instead.
        """
        call = call._replace(groups=call.groups[:1])
        key = (*call_signature(call), call.groups.tobytes(), None if job is None else job.tobytes())
        if key not in self._candidates:
            self._candidates[key] = self._candidates_or_fallbacks(call, job)
        return self._candidates[key]

    def _candidates_or_fallbacks(self, call: Call, job: Ints | None) -> list[Candidate]:
        def on_the_group(schedules: list[Schedule]) -> list[Candidate]:
            return [
                Candidate(self.cluster, self.settings, schedule, call, job)
                for schedule in schedules
            ]

        native = on_the_group(schedules_for(self.cluster, call, job))
        if not has_fallbacks(self.cluster, call):
            return native
        by_latency = _lowest_latency_first(native)
        _route_first_few(by_latency)
        if by_latency[0].route():
            return native
        if any(candidate.route() for candidate in native):
            # A ring may be all that has a route, and in a large group a ring is far too slow.
            unroutable = [candidate.schedule for candidate in native if not candidate.route()]
            return native + on_the_group(by_framework(unroutable))
        for fallbacks in map(on_the_group, fallbacks_for(self.cluster, call, job)):
            if any(candidate.route() for candidate in _lowest_latency_first(fallbacks)):
                break
        return fallbacks


def _lowest_latency_first(candidates: Iterable[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: candidate.least_latency)


def call_signature(call: Call) -> tuple[Hashable, ...]:
    """Returns a key that is equal for calls that differ only in their GPUs."""
    op, root, shares, without = call.operation
    return op, root, id(shares), without, call.algorithm, call.lockstep, call.groups.shape[1]


def group_shapes(fabric: Fabric, groups: Ints) -> tuple[Ints, Ints]:
    """Sorts groups by shape: how their ranks share domains, hosts and NICs.

    One schedule suits all groups of a shape.

    Returns:
        The index of the first group of each shape, and the number of each group's shape.
    """
    shape = fabric.router.shapes(groups)
    # Shapes are numbered in the order in which they first appear.
    return np.flatnonzero(np.diff(np.maximum.accumulate(shape), prepend=-1)), shape


def _time_candidates(
    options: dict[Candidate, list[list[Protocol]]], sizes: Floats
) -> dict[Candidate, list[_TimedChoice]]:
    """Times each candidate that has a route, but skips those that cannot win at any size.

    Routing is the slow part, and in a large group a ring loses by its latency alone. So the
    candidates are routed a few at a time, starting from the lowest latency.
    """
    waiting = _lowest_latency_first(options)
    best_time = np.full(len(sizes), np.inf)
    trials: dict[Candidate, list[_TimedChoice]] = {}

    def could_win(candidate: Candidate) -> bool:
        return bool((candidate.least_latency * _TO_BEAT <= best_time).any())

    while waiting := list(filter(could_win, waiting)):
        n_routed = _route_first_few(waiting)
        for candidate in waiting[:n_routed]:
            if candidate.refusal:
                continue
            trials[candidate] = []
            for protocols in options[candidate]:
                if not _is_too_slow(candidate, protocols, sizes, best_time):
                    for trial in _time_in_chunks(candidate, protocols, sizes):
                        trials[candidate].append(trial)
                        best_time = np.minimum(best_time, trial.times)
        del waiting[:n_routed]
    return trials


def _route_first_few(candidates: list[Candidate]) -> int:
    """Routes the first candidate, or in a large group one for each core, and returns how many."""
    first = candidates[0]
    # The Rust router already spreads a large all-to-all over all cores.
    if first.call.groups.size < _RANKS_WORTH_THREADS or first.schedule.op == "all_to_all":
        first.route()
        return 1
    _ = first.cluster.fabric.router  # Builds the router once, before the threads need it.
    return len(on_all_cores(Candidate.route, candidates[: count_threads()], "algorithms"))


def _is_too_slow(
    candidate: Candidate, protocols: list[Protocol], sizes: Floats, best_time: Floats
) -> bool:
    """Whether the busiest link alone loses at every size. A quick trial is not checked."""
    if len(candidate.lowered.size) < _KINDS_WORTH_A_BOUND:
        return False
    return bool((sizes * candidate.least_per_byte(protocols) * _TO_BEAT > best_time).all())


def _time_in_chunks(
    candidate: Candidate, protocols: list[Protocol], sizes: Floats
) -> Iterator[_TimedChoice]:
    """Times the candidate in one chunk and, if it pipelines, in 2, 4, 8 and more chunks.

    Smaller chunks overlap more but add latency, so each size stops once it no longer gains.
    """
    chunks = 1
    times = candidate.times(protocols, sizes)
    yield _TimedChoice(Choice(candidate, protocols, chunks), times)
    is_gaining = np.full(len(sizes), candidate.schedule.pipelines)
    while is_gaining.any() and (chunks := 2 * chunks) <= MAX_CHUNKS:
        previous_times = times
        times = np.full(len(sizes), np.inf)
        times[is_gaining] = candidate.times(protocols, sizes[is_gaining], chunks)
        is_gaining = times < previous_times * _TO_BEAT
        yield _TimedChoice(Choice(candidate, protocols, chunks), times)
