"""Chooses an algorithm and a protocol for each operation, shape of group and size.

Like NCCL's, the choice is made for a group alone on the cluster, whatever else will run beside it.
Groups of one shape share it, so a step of thousands of groups is tuned only a few times.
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
    by_framework,
    fallbacks_for,
    has_fallbacks,
    schedules_for,
)
from railsim.collectives.rank_grid import DoesNotApplyError
from railsim.collectives.request import Call
from railsim.engine.settings import Settings
from railsim.fabric import Cluster, Fabric
from railsim.fabric.reach import rails_meet
from railsim.schedules import Schedule
from railsim.schedules.protocol import Protocol

MAX_CHUNKS = 64
_RANKS_WORTH_THREADS = 4096
_KINDS_WORTH_A_BOUND = 1000
# A tie, up to rounding, goes to the option that was tried first.
_TO_BEAT = 1 - 1e-10


class Choice(NamedTuple):
    candidate: Candidate
    protocols: list[Protocol]
    """One for each of the schedule's patterns."""
    chunks: int


class Winner(NamedTuple):
    """A choice in a form that names no GPU."""

    algorithm: str
    protocols: int
    """A place among the algorithm's choices of protocols."""
    chunks: int


Winners = dict[Hashable, list[Winner]]
"""For calls that were tuned before, what won at each of their sizes."""

_Trial = tuple[Choice, Floats]


class Tuner:
    """Remembers the candidates that it has routed and timed, for as long as it is kept.

    With `winners`, a call is not tried again on a group that spans as many domains as an earlier
    one. The scattered jobs of a shared cluster have ever new shapes, and too many to try each.
    """

    def __init__(
        self, cluster: Cluster, settings: Settings, winners: Winners | None = None
    ) -> None:
        self.cluster, self.settings, self._winners = cluster, settings, winners
        self._known: dict[Hashable, list[Candidate]] = {}

    def choose(self, call: Call, sizes: Floats, job: Ints | None) -> tuple[list[Choice], Ints]:
        """The options for the call's first group, and which of them is fastest for each size."""
        if self._winners is None or not isinstance(call.algorithm, str):
            return self._fastest(call, sizes, job)
        domains = len(np.unique(self.cluster.fabric.domain_of[call.groups[0]]))
        key = signature(call), sizes.tobytes(), domains
        if won := self._winners.get(key):
            distinct = [*dict.fromkeys(won)]
            with suppress(DoesNotApplyError, NoRouteError):
                again = [self._again(winner, call, job) for winner in distinct]
                return again, ints([*map(distinct.index, won)])
        choices, which = self._fastest(call, sizes, job)
        # The next group may have the route that this one lacks.
        if not any(choices[number].candidate.schedule.by_framework for number in which):
            self._winners[key] = [
                Winner(one.schedule.algorithm, one.protocol_choices.index(protocols), chunks)
                for one, protocols, chunks in (choices[number] for number in which)
            ]
        return choices, which

    def _again(self, winner: Winner, call: Call, job: Ints | None) -> Choice:
        """Raises if the winner cannot run on the call's first group."""
        candidate = self.candidates(call._replace(algorithm=winner.algorithm), job)[0]
        is_sure = rails_meet(self.cluster, call.groups[0]) and not self.cluster.fabric.is_damaged
        if not (is_sure or candidate.route()):
            raise NoRouteError(f"{winner.algorithm} has no route here.")
        return Choice(candidate, candidate.protocol_choices[winner.protocols], winner.chunks)

    def _fastest(self, call: Call, sizes: Floats, job: Ints | None) -> tuple[list[Choice], Ints]:
        candidates = self.candidates(call, job)
        distinct, place = np.unique(sizes, return_inverse=True)
        options = {candidate: candidate.likely_protocols(distinct) for candidate in candidates}
        first, (protocols, *others) = next(iter(options.items()))
        if len(options) == 1 and not others and not first.schedule.pipelines:
            return [Choice(first, protocols, chunks=1)], np.zeros(len(sizes), np.int64)
        trials = _timed(options, distinct)
        if not any(trials.values()):
            raise next(one.refusal for one in options if one.refusal)
        best, which = np.full(len(distinct), np.inf), np.zeros(len(distinct), np.int64)
        choices: list[Choice] = []
        for choice, times in (trial for one in options for trial in trials.get(one, ())):
            wins = times < best * _TO_BEAT
            best[wins], which[wins] = times[wins], len(choices)
            choices.append(choice)
        return choices, which[place]

    def candidates(self, call: Call, job: Ints | None = None) -> list[Candidate]:
        """The algorithm named for the call's first group, or each that applies there.

        For those that have no route, it adds what a framework would run in their place.
        """
        call = call._replace(groups=call.groups[:1])
        key = (*signature(call), call.groups.tobytes(), job is None or job.tobytes())
        if key not in self._known:
            self._known[key] = self._with_a_route(call, job)
        return self._known[key]

    def _with_a_route(self, call: Call, job: Ints | None) -> list[Candidate]:
        def candidates(schedules: list[Schedule]) -> list[Candidate]:
            return [Candidate(self.cluster, self.settings, one, call, job) for one in schedules]

        own = candidates(schedules_for(self.cluster, call, job))
        if not has_fallbacks(self.cluster, call):
            return own
        _route_some(likeliest := _likeliest_first(own))
        if likeliest[0].route():
            return own
        if any(one.route() for one in own):
            # A ring may be all that has a route, and in a large group it is far too slow.
            return own + candidates(by_framework([one.schedule for one in own if not one.route()]))
        for found in map(candidates, fallbacks_for(self.cluster, call, job)):
            if any(one.route() for one in _likeliest_first(found)):
                break
        return found


def _likeliest_first(candidates: Iterable[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda one: one.least_latency)


def signature(call: Call) -> tuple[Hashable, ...]:
    """A key that is equal for calls that differ only in their GPUs."""
    op, root, shares, without = call.operation
    return op, root, id(shares), without, call.algorithm, call.lockstep, call.groups.shape[1]


def shapes(fabric: Fabric, groups: Ints) -> tuple[Ints, Ints]:
    """The first group of each shape, and each group's shape. One schedule suits all of a shape."""
    shape = fabric.router.shapes(groups)
    return np.flatnonzero(np.diff(np.maximum.accumulate(shape), prepend=-1)), shape


def _timed(
    options: dict[Candidate, list[list[Protocol]]], sizes: Floats
) -> dict[Candidate, list[_Trial]]:
    """The trials of each candidate that has a route, less those that cannot win at any size.

    Routing is what takes long, and in a large group a ring loses by its latency alone. So the
    candidates are routed a few at a time, those with the least latency first.
    """
    waiting, best = _likeliest_first(options), np.full(len(sizes), np.inf)
    trials: dict[Candidate, list[_Trial]] = {}
    while waiting := [one for one in waiting if (one.least_latency * _TO_BEAT <= best).any()]:
        count = _route_some(waiting)
        for candidate in (one for one in waiting[:count] if not one.refusal):
            trials[candidate] = []
            for protocols in options[candidate]:
                if not _is_hopeless(candidate, protocols, sizes, best):
                    for trial in _trials(candidate, protocols, sizes):
                        trials[candidate].append(trial)
                        best = np.minimum(best, trial[1])
        del waiting[:count]
    return trials


def _route_some(candidates: list[Candidate]) -> int:
    """Routes the first candidate, or in a large group one for each core. Gives how many."""
    first = candidates[0]
    # The core routes a large exchange on all cores by itself.
    if first.call.groups.size < _RANKS_WORTH_THREADS or first.schedule.op == "all_to_all":
        first.route()
        return 1
    some = candidates[: count_threads()]
    _ = first.cluster.fabric.router  # It is built once, before the threads need it.
    return len(on_all_cores(Candidate.route, some, "algorithms"))


def _is_hopeless(
    candidate: Candidate, protocols: list[Protocol], sizes: Floats, best: Floats
) -> bool:
    """Whether one link alone makes it too slow. Only a long trial is worth sparing in this way."""
    if len(candidate.lowered.size) < _KINDS_WORTH_A_BOUND:
        return False
    return bool((sizes * candidate.least_per_byte(protocols) * _TO_BEAT > best).all())


def _trials(candidate: Candidate, protocols: list[Protocol], sizes: Floats) -> Iterator[_Trial]:
    """Its times in ever more chunks. Smaller ones overlap more, until latency outweighs that."""
    times, chunks = candidate.times(protocols, sizes), 1
    yield Choice(candidate, protocols, chunks), times
    gaining = np.full(len(sizes), candidate.schedule.pipelines)
    while gaining.any() and (chunks := 2 * chunks) <= MAX_CHUNKS:
        coarser, times = times, np.full(len(sizes), np.inf)
        times[gaining] = candidate.times(protocols, sizes[gaining], chunks)
        gaining = times < coarser * _TO_BEAT
        yield Choice(candidate, protocols, chunks), times
