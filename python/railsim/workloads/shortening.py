"""Shortens a long workload to a few repeated ops that a network slows in about the same way.

It knows nothing of what the ops mean, and reads all from one run of them. The ops on the run's
critical path follow one another. Any other op is hidden: it may take until the critical path needs
it. Each stretch of the path is marked with the kinds of call that hide behind it, and stretches
with the same mark become one phase.

For example, take three layers whose gradients are reduced while the next layer computes:

    compute  compute  compute  reduce      becomes      compute  compute × 2  reduce
             reduce   reduce                                     reduce × 2
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Bools, Floats, Ints, Ragged, ints, sum_by_bin
from railsim.collectives.request import Call
from railsim.collectives.tuner import signature
from railsim.workloads.loops import Phase, Repeated, in_phases
from railsim.workloads.ops import COMPUTE, Ops
from railsim.workloads.run import Run

# Less of a kind's total than this is a rounding error.
_NEGLIGIBLE = 1e-9


class _Kind(NamedTuple):
    """Calls that differ only in their GPUs, as those of a pipeline's stages do."""

    call: Call
    """On the GPUs of them all."""
    tag: str
    ops: Ints
    total: float
    """The seconds or bytes of the one with the most to do."""
    mean: float
    """Of one op."""

    def amounting_to(self, amount: float) -> Repeated:
        return Repeated(self.call, self.mean, amount / self.mean)


def shortened(run: Run, time: float) -> Ops:
    """The run's one workload in short. Its middle is lengthened if `time` is above the run's."""
    [ops] = run.workloads
    is_middle = np.abs(run.start / run.time - 0.5) < 0.25
    path, weight = _critical_path(run, ops), np.ones(len(ops))
    if middle := (run.finish - run.start)[path[is_middle[path]]].sum():
        weight += is_middle * (time - run.time) / middle
    amount, seconds = ops.amount * weight, ((run.finish - run.start) * weight)[path]
    kinds, is_critical = _kinds(ops, amount), np.isin(np.arange(len(ops)), path)
    hidden = [kind.total - amount[kind.ops[is_critical[kind.ops]]].sum() for kind in kinds]
    needed_at, middles = _needed_at(run, ops, is_critical), (run.start + run.finish)[path] / 2
    hides = np.zeros((len(kinds), len(path)), np.bool_)
    for number, kind in enumerate(kinds):
        if hidden[number] > _NEGLIGIBLE * kind.total:
            aside = kind.ops[~is_critical[kind.ops]]
            hides[number] = _is_within_any(middles, run.start[aside], needed_at[aside])
    marks = [column.tobytes() for column in np.packbits(hides, axis=0).T]
    number_of = {mark: number for number, mark in enumerate(dict.fromkeys(marks))}
    phase_of = np.full(len(ops), -1)
    phase_of[path] = [number_of[mark] for mark in marks]

    def phase(number: int) -> Phase:
        stretch = phase_of[path] == number
        critical: list[Repeated] = []
        # Calls with one tag take turns, as on one stream.
        beside: dict[str, list[Repeated]] = {}
        for kind, to_hide, behind in zip(kinds, hidden, hides, strict=True):
            if own := amount[kind.ops[phase_of[kind.ops] == number]].sum():
                critical.append(kind.amounting_to(own))
            if share := seconds[stretch & behind].sum():
                own = to_hide * share / seconds[behind].sum()
                beside.setdefault(kind.tag, []).append(kind.amounting_to(own))
        return [critical, *beside.values()]

    return in_phases(ops.name, [phase(number) for number in range(len(number_of))])


def _critical_path(run: Run, ops: Ops) -> Ints:
    """The op that ends last, the last that it waited for, and so on back; in order of time."""
    by_finish = np.argsort(run.finish[ops.after.values], kind="stable")
    awaited_longest = np.full(len(ops), -1)
    # Where a place is assigned several times, the last value stays.
    awaited_longest[ops.after.row_of_value[by_finish]] = ops.after.values[by_finish]
    before, path = awaited_longest.tolist(), [int(run.finish.argmax())]
    while before[path[-1]] >= 0:
        path.append(before[path[-1]])
    return ints(path[::-1])


def _needed_at(run: Run, ops: Ops, is_critical: Bools) -> Floats:
    """For each op off the critical path: when the first op on it that depends on it began."""
    needed_at = np.where(is_critical, run.start, run.time).tolist()
    is_aside = ~is_critical[ops.after.values]
    later, earlier = ops.after.row_of_value[is_aside], ops.after.values[is_aside]
    latest_first = np.lexsort((later, run.finish[later], run.start[later]))[::-1]
    for op, awaited in zip(*(end[latest_first].tolist() for end in (later, earlier)), strict=True):
        needed_at[awaited] = min(needed_at[awaited], needed_at[op])
    return np.array(needed_at)


def _is_within_any(moments: Floats, opens: Floats, closes: Floats) -> Bools:
    opened, closed = (np.searchsorted(np.sort(edges), moments) for edges in (opens, closes))
    return opened > closed


def _kinds(ops: Ops, amount: Floats) -> list[_Kind]:
    """All compute is one kind. Ops with nothing to do are left out."""
    busy = np.flatnonzero(ops.amount > 0)
    by_call = Ragged.grouped(ops.call[busy], busy, len(ops.calls))
    alike: dict[tuple[str, Hashable], list[int]] = {}
    for number in np.flatnonzero(by_call.lengths).tolist():
        call, first = ops.calls[number], by_call[number][0]
        layout = signature(call), (call.groups - call.groups.min()).tobytes()
        key = (COMPUTE.op, None) if ops.computes[first] else (ops.tags[ops.tag[first]], layout)
        alike.setdefault(key, []).append(number)
    totals, kinds = sum_by_bin(ops.call, amount, len(ops.calls)), []
    for (tag, _), numbers in alike.items():
        # Calls on the very same GPUs take turns, so their amounts add up.
        by_gpus: dict[bytes, list[int]] = {}
        for number in numbers:
            by_gpus.setdefault(ops.calls[number].groups.tobytes(), []).append(number)
        own, call = by_call.take(ints(numbers)).values, ops.calls[numbers[0]]
        groups = [ops.calls[same[0]].groups for same in by_gpus.values()]
        call = call._replace(groups=ops.gpus[None] if ops.computes[own[0]] else np.vstack(groups))
        total = max(totals[same].sum() for same in by_gpus.values())
        kinds.append(_Kind(call, tag, own, total, float(ops.amount[own].mean())))
    return kinds
