"""Loops: ops on ranks that a job repeats, tuned once and played wherever the job lands."""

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

_GPUS_AND_OPS_REMEMBERED = 100_000


class Repeated(NamedTuple):
    """A call, its seconds or its bytes, and how many times in a row it is made."""

    call: Call
    amount: float
    repeats: float = 1.0


Phase = Sequence[Sequence[Repeated]]
"""Chains of calls that run side by side."""


def in_phases(name: str, phases: Sequence[Phase]) -> Ops:
    """The ops of phases that follow one another."""
    ops: list[Repeated] = []
    after: list[list[int]] = []
    ends: list[int] = []
    for chains in phases:
        before, ends = ends, []
        for chain in filter(None, chains):
            after += [before, *([len(ops) + place] for place in range(len(chain) - 1))]
            ops += chain
            ends.append(len(ops) - 1)
        ends = ends or before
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


class _Tuned(NamedTuple):
    gpus: Ints
    run: Run


class LoopPlayer:
    """Plays loops on one set of GPUs after another.

    A loop's schedules are written for the first set of each shape. Later sets of that shape keep
    them, and are only routed.
    """

    def __init__(self, cluster: Cluster, settings: Settings) -> None:
        self._cluster, self._settings = cluster, settings
        # On a graph, or around a fault, the best algorithm depends on where a group lies.
        is_regular = cluster.is_clos and not cluster.fabric.is_damaged
        self._winners: Winners | None = {} if is_regular else None
        self._tuned: LRUCache[Hashable, _Tuned] = LRUCache(_GPUS_AND_OPS_REMEMBERED, _size)

    def play(self, loop: Ops, gpus: Ints) -> Run:
        """One round, with rank r on `gpus[r]`. Raises `NoRouteError` if it cannot run there."""
        simulator, ops = Simulator(self._cluster, self._settings, self._winners), loop.on(gpus)
        key = loop, self._shape(loop, gpus)
        if known := self._tuned.get(key):
            # Around a fault, another schedule may have a route.
            with suppress(NoRouteError):
                return simulator.play_as(known.run, ops, known.gpus, gpus)
        tuned = _Tuned(gpus, simulator.play(ops))
        if _size(tuned) <= _GPUS_AND_OPS_REMEMBERED:
            self._tuned[key] = tuned
        return tuned.run

    def _shape(self, loop: Ops, gpus: Ints) -> Hashable:
        """A schedule of the user's own may name links, and then suits no other GPUs."""
        if not all(isinstance(call.algorithm, str) for call in loop.calls):
            return gpus.tobytes()
        return shape_of(self._cluster, gpus), self._cluster.fabric.gpu_speed[gpus].tobytes()


def shape_of(cluster: Cluster, gpus: Ints) -> Hashable:
    """Equal for sets of GPUs that differ only in which domains of a Clos they are in."""
    if not cluster.is_clos:
        return gpus.tobytes()
    domain, rail = np.divmod(gpus, cluster.domain.size)
    return rail.tobytes(), np.flatnonzero(np.diff(domain)).tobytes()


def _size(tuned: _Tuned) -> int:
    return len(tuned.gpus) + len(tuned.run.assembled.tasks)
