"""Plays loops. A loop is the ops that a job repeats, written on ranks so that it runs anywhere."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from railsim._base.columns import Ints, Ragged, floats, ints
from railsim._base.errors import NoRouteError
from railsim.collectives.request import Call
from railsim.collectives.tuner import Winners
from railsim.engine.settings import Settings
from railsim.fabric import Cluster
from railsim.workloads.ops import Ops
from railsim.workloads.run import Run
from railsim.workloads.simulator import Simulator

# The cache of tuned loops holds up to this many GPUs and tasks together.
_CACHE_SIZE = 100_000


class RepeatedCall(NamedTuple):
    """A call with its seconds or bytes, and how many times in a row it runs."""

    call: Call
    amount: float
    repeats: float = 1.0


Phase = Sequence[Sequence[RepeatedCall]]
"""Chains that run side by side. The calls of one chain run one after another."""


def in_phases(name: str, phases: Sequence[Phase]) -> Ops:
    """Makes a workload in which each phase starts when the phase before it has ended."""
    ops: list[RepeatedCall] = []
    after: list[list[int]] = []
    previous_ends: list[int] = []
    for chains in phases:
        chain_ends = []
        for chain in filter(None, chains):
            after.append(previous_ends)
            after += [[len(ops) + place] for place in range(len(chain) - 1)]
            ops += chain
            chain_ends.append(len(ops) - 1)
        if chain_ends:
            previous_ends = chain_ends
    calls, amounts, repeats = zip(*ops, strict=True)
    distinct = {id(call): call for call in calls}
    number = {key: place for place, key in enumerate(distinct)}
    return Ops(
        name=name,
        calls=tuple(distinct.values()),
        tags=[""],
        call=ints([number[id(call)] for call in calls]),
        tag=np.zeros(len(ops), np.int64),
        amount=floats(amounts),
        start=np.zeros(len(ops)),
        after=Ragged.from_rows(after),
        repeats=floats(repeats),
    )


class _TunedLoop(NamedTuple):
    """A loop's run on the GPUs that it was tuned for."""

    gpus: Ints
    run: Run


class LoopPlayer:
    """Plays loops on one set of GPUs after another.

    A loop is tuned on the first set of GPUs of each shape. On later sets of that shape it keeps
    its schedules, which are only routed again.
    """

    def __init__(self, cluster: Cluster, settings: Settings) -> None:
        self._cluster = cluster
        self._settings = settings
        # Outside a Clos, or around a fault, the best algorithm depends on where a group lies.
        is_regular = cluster.is_clos and not cluster.fabric.is_damaged
        self._winners: Winners | None = {} if is_regular else None
        self._tuned: LRUCache[Hashable, _TunedLoop] = LRUCache(_CACHE_SIZE, _size_in_cache)

    def play(self, loop: Ops, gpus: Ints) -> Run:
        """Plays one round with rank r on `gpus[r]`, or raises `NoRouteError` if it has no route."""
        simulator = Simulator(self._cluster, self._settings, self._winners)
        ops = loop.on(gpus)
        key = loop, self._shape(loop, gpus)
        if cached := self._tuned.get(key):
            # If the cached schedules have no route around a fault, other schedules may have one.
            with suppress(NoRouteError):
                return simulator.replay_on_other_gpus(cached.run, ops, cached.gpus, gpus)
        tuned = _TunedLoop(gpus, simulator.play(ops))
        if _size_in_cache(tuned) <= _CACHE_SIZE:
            self._tuned[key] = tuned
        return tuned.run

    def _shape(self, loop: Ops, gpus: Ints) -> Hashable:
        """Returns a key that is equal for sets of GPUs that can share the loop's schedules."""
        # A user's own schedule may name links, and then it suits no other GPUs.
        if not all(isinstance(call.algorithm, str) for call in loop.calls):
            return gpus.tobytes()
        return placement_key(self._cluster, gpus), self._cluster.fabric.gpu_speed[gpus].tobytes()


def placement_key(cluster: Cluster, gpus: Ints) -> Hashable:
    """Returns a key that is equal for sets of GPUs that differ only in their domains of a Clos."""
    if not cluster.is_clos:
        return gpus.tobytes()
    domain, rail = np.divmod(gpus, cluster.domain.size)
    return rail.tobytes(), np.flatnonzero(np.diff(domain)).tobytes()


def _size_in_cache(tuned: _TunedLoop) -> int:
    return len(tuned.gpus) + len(tuned.run.assembled.tasks)
