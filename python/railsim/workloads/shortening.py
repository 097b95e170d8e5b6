"""Shortens a long workload to a few repeated ops that a network slows in about the same way.

The method needs only one run of the workload, and knows nothing of what the ops mean. The ops on
the run's critical path follow one another. Every other op is hidden: it may take until the critical
path needs it. Each op on the path is labelled with the families of calls that hide behind it, and
the ops with the same label become one phase.

For example, take three layers whose gradients are reduced while the next layer computes:

    compute  compute  compute  reduce      becomes      compute  compute × 2  reduce
             reduce   reduce                                     reduce × 2
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Bools, Floats, Ints, Ragged, ints, sum_by_bin
from railsim.collectives.request import Call
from railsim.collectives.tuner import call_signature
from railsim.workloads.loops import Phase, RepeatedCall, in_phases
from railsim.workloads.ops import COMPUTE, Ops
from railsim.workloads.run import Run

# Less than this share of a family's total is a rounding error.
_NEGLIGIBLE = 1e-9


class _CallFamily(NamedTuple):
    """Calls that differ only in their GPUs, as the calls of a pipeline's stages do."""

    call: Call
    """One call on the GPUs of all the family's calls."""
    tag: str
    ops: Ints
    total: float
    """The seconds or bytes of all ops on the family's busiest set of GPUs."""
    mean: float
    """The mean seconds or bytes of one op."""

    def amounting_to(self, amount: float) -> RepeatedCall:
        """Repeats the mean op often enough to reach this many seconds or bytes."""
        return RepeatedCall(self.call, self.mean, amount / self.mean)


def shortened(run: Run, time: float) -> Ops:
    """Returns a short form of the run's only workload.

    If `time` is longer than the run, the ops in the run's middle half are scaled up to fill it.
    """
    [ops] = run.workloads
    path = _critical_path(run, ops)
    is_critical = np.isin(np.arange(len(ops)), path)
    duration = run.finish - run.start
    is_in_middle = np.abs(run.start / run.time - 0.5) < 0.25
    scale = np.ones(len(ops))
    if middle_seconds := duration[path[is_in_middle[path]]].sum():
        scale[is_in_middle] += (time - run.time) / middle_seconds
    amount = ops.amount * scale
    seconds_on_path = (duration * scale)[path]

    families = _call_families(ops, amount)
    hidden_amounts = [
        family.total - amount[family.ops[is_critical[family.ops]]].sum() for family in families
    ]
    needed_at = _needed_at(run, ops, is_critical)
    midpoints = (run.start + run.finish)[path] / 2
    # By [family, op on the path]: whether an op of the family may run behind that op.
    hides_behind = np.zeros((len(families), len(path)), np.bool_)
    for number, family in enumerate(families):
        if hidden_amounts[number] > _NEGLIGIBLE * family.total:
            hidden = family.ops[~is_critical[family.ops]]
            hides_behind[number] = _is_within_any(midpoints, run.start[hidden], needed_at[hidden])
    labels = [column.tobytes() for column in np.packbits(hides_behind, axis=0).T]
    phase_of_label = {label: number for number, label in enumerate(dict.fromkeys(labels))}
    phase_of_op = np.full(len(ops), -1)
    phase_of_op[path] = [phase_of_label[label] for label in labels]

    def phase(number: int) -> Phase:
        is_in_phase = phase_of_op[path] == number
        critical_chain: list[RepeatedCall] = []
        # Hidden calls with the same tag take turns, as on one CUDA stream.
        hidden_chains: dict[str, list[RepeatedCall]] = {}
        for family, hidden_amount, is_cover in zip(
            families, hidden_amounts, hides_behind, strict=True
        ):
            if critical_amount := amount[family.ops[phase_of_op[family.ops] == number]].sum():
                critical_chain.append(family.amounting_to(critical_amount))
            # A family's hidden work is shared among the phases by how long each can hide it.
            if cover_seconds := seconds_on_path[is_in_phase & is_cover].sum():
                hidden_here = hidden_amount * cover_seconds / seconds_on_path[is_cover].sum()
                hidden_chains.setdefault(family.tag, []).append(family.amounting_to(hidden_here))
        return [critical_chain, *hidden_chains.values()]

    return in_phases(ops.name, [phase(number) for number in range(len(phase_of_label))])


def _critical_path(run: Run, ops: Ops) -> Ints:
    """Walks back from the op that finishes last, always to the awaited op that finished last.

    Returns:
        The ops of that walk, in order of time.
    """
    by_finish = np.argsort(run.finish[ops.after.values], kind="stable")
    last_awaited = np.full(len(ops), -1)
    # Where numpy assigns to an index several times, the last value stays.
    last_awaited[ops.after.row_of_value[by_finish]] = ops.after.values[by_finish]
    predecessor = last_awaited.tolist()
    path = [int(run.finish.argmax())]
    while predecessor[path[-1]] >= 0:
        path.append(predecessor[path[-1]])
    return ints(path[::-1])


def _needed_at(run: Run, ops: Ops, is_critical: Bools) -> Floats:
    """Returns for each hidden op the start of the first critical op that depends on it."""
    needed_at = np.where(is_critical, run.start, run.time).tolist()
    awaits_hidden = ~is_critical[ops.after.values]
    later = ops.after.row_of_value[awaits_hidden]
    earlier = ops.after.values[awaits_hidden]
    latest_first = np.lexsort((later, run.finish[later], run.start[later]))[::-1]
    for op, awaited in zip(
        later[latest_first].tolist(), earlier[latest_first].tolist(), strict=True
    ):
        needed_at[awaited] = min(needed_at[awaited], needed_at[op])
    return np.array(needed_at)


def _is_within_any(moments: Floats, starts: Floats, ends: Floats) -> Bools:
    """Whether each moment lies in any of the intervals from `starts[i]` to `ends[i]`."""
    return np.searchsorted(np.sort(starts), moments) > np.searchsorted(np.sort(ends), moments)


def _call_families(ops: Ops, amount: Floats) -> list[_CallFamily]:
    """Groups the calls into families. All compute is one family, and empty ops are left out."""
    nonempty = np.flatnonzero(ops.amount > 0)
    ops_by_call = Ragged.grouped(ops.call[nonempty], nonempty, len(ops.calls))
    calls_by_family: dict[tuple[str, Hashable], list[int]] = {}
    for number in np.flatnonzero(ops_by_call.lengths).tolist():
        call = ops.calls[number]
        first_op = ops_by_call[number][0]
        form = call_signature(call), (call.groups - call.groups.min()).tobytes()
        key = (COMPUTE.op, None) if ops.computes[first_op] else (ops.tags[ops.tag[first_op]], form)
        calls_by_family.setdefault(key, []).append(number)
    total_by_call = sum_by_bin(ops.call, amount, len(ops.calls))
    families = []
    for (tag, _), numbers in calls_by_family.items():
        # Calls on exactly the same GPUs take turns, so their amounts add up.
        calls_by_gpus: dict[bytes, list[int]] = {}
        for number in numbers:
            calls_by_gpus.setdefault(ops.calls[number].groups.tobytes(), []).append(number)
        family_ops = ops_by_call.take(ints(numbers)).values
        if ops.computes[family_ops[0]]:
            groups = ops.gpus[None]
        else:
            groups = np.vstack([ops.calls[calls[0]].groups for calls in calls_by_gpus.values()])
        family = _CallFamily(
            call=ops.calls[numbers[0]]._replace(groups=groups),
            tag=tag,
            ops=family_ops,
            total=max(total_by_call[calls].sum() for calls in calls_by_gpus.values()),
            mean=float(ops.amount[family_ops].mean()),
        )
        families.append(family)
    return families
