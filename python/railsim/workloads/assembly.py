"""Turns ops into tasks: each collective becomes the schedule that the tuner chose for it."""

import hashlib
import pickle
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Bools, Ints, Ragged, distinct_rows, ints
from railsim.collectives.candidates import Candidate, patterns_of, with_relays
from railsim.collectives.request import Call
from railsim.collectives.tuner import Choice, Tuner, shapes, signature
from railsim.engine.lowering import Lowered, lower
from railsim.engine.playback import refuse_too_many_transfers
from railsim.schedules import Schedule
from railsim.schedules.goals import SEND
from railsim.schedules.protocol import Protocol
from railsim.schedules.tasks import Tasks
from railsim.schedules.traffic import Flows, Pattern, count_patterns
from railsim.workloads.ops import COMPUTE, Ops


class Use(NamedTuple):
    """A schedule, and the ops that run it."""

    schedule: Schedule
    ops: Ints


class Assembled(NamedTuple):
    """Workloads as the engine's tasks. Their ops are numbered on, one workload after another."""

    patterns: list[Pattern]
    lowered: Lowered
    tasks: Tasks
    protocols: list[Protocol]
    first: Ints
    """Per op: the task that all its others follow."""
    last: Ints
    """Per op: the task that follows all its others."""
    uses: list[Use]
    pattern_ends: list[int]
    """Per workload: the pattern number after its last. Workloads share no pattern."""


def assemble(tuner: Tuner, workloads: Sequence[Ops], by_itself: Bools) -> Assembled:
    """Tunes, routes and links up. A group with a GPU that is `by_itself` shares no choice."""
    assembly, pattern_ends = _Assembly(tuner, by_itself), []
    for ops in workloads:
        assembly.add(ops)
        pattern_ends.append(assembly.n_patterns)
    first, last = assembly.ends()
    tasks, after = Tasks.together(assembly.parts), Ragged.stacked([ops.after for ops in workloads])
    tasks.start[first] = np.hstack([ops.start for ops in workloads])
    later, earlier = np.hstack([*assembly.waits, [first[after.row_of_value], last[after.values]]])
    tasks = tasks.waiting(later, earlier)
    if any(ops.repeats is not None for ops in workloads):
        repeats = [np.ones(len(ops)) if ops.repeats is None else ops.repeats for ops in workloads]
        tasks = replace(tasks, repeats=np.hstack(repeats)[assembly.op_of_task()])
    lowered = assembly.lowered(tasks, may_pause(workloads))
    return Assembled(
        assembly.patterns,
        lowered,
        tasks,
        assembly.protocols,
        first,
        last,
        assembly.uses,
        pattern_ends,
    )


def may_pause(workloads: Sequence[Ops]) -> bool:
    """Whether to follow the pauses between calls. Those of a lone training step are left out.

    They take up to thirty times as long to follow as the step takes to play, and slow it little.
    A step has collectives in lockstep, and otherwise only sends between whole stages.
    """
    sending = [call for call in workloads[0].calls if call.operation.op != COMPUTE.op]
    others = [call for call in sending if not call.lockstep]
    are_between_stages = all(call.operation.op == SEND and len(call.groups) > 1 for call in others)
    is_step = are_between_stages and len(others) < len(sending)
    return len(workloads) > 1 or not is_step


class _Groups(NamedTuple):
    """Groups of one shape, from calls that differ only in their GPUs."""

    example: Call
    calls: Ints
    rows: Ragged
    """For each of `calls`, its groups among `gpus`."""
    gpus: Ints


@dataclass
class _Assembly:
    tuner: Tuner
    by_itself: Bools
    patterns: list[Pattern] = field(default_factory=list)
    protocols: list[Protocol] = field(default_factory=list)
    parts: list[Tasks] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    waits: list[Ints] = field(default_factory=list)
    """Tasks in one row, and in another the tasks that they wait for."""
    pieces: list[Ints] = field(default_factory=list)
    """Ops in one row, and in two more the first and the last task of a piece of each."""
    candidates: list[Candidate] = field(default_factory=list)
    numbered: dict[bytes, dict[bytes, int]] = field(default_factory=dict)
    """The first pattern number that some traffic has on some GPUs, in the workload at hand."""
    n_ops: int = 0
    n_tasks: int = 0
    n_patterns: int = 0

    def add(self, ops: Ops) -> None:
        fabric = self.tuner.cluster.fabric
        computing, gpus = np.flatnonzero(ops.computes), ops.gpus_by_call
        slowest = np.minimum.reduceat(fabric.gpu_speed[gpus.values], gpus.offsets[:-1])
        tasks = self._append(Tasks.delays(ops.amount[computing] / slowest[ops.call[computing]]))
        self.pieces.append(np.array([self.n_ops + computing, tasks, tasks]))
        sending = np.flatnonzero(~ops.computes)
        by_call = Ragged.grouped(ops.call[sending], sending, len(ops.calls))
        job = ops.gpus if fabric.relay in ("job", "nccl") else None
        for groups in self._alike(ops.calls, by_call.lengths > 0):
            self._add_groups(groups, by_call.take(groups.calls), ops, job)
        self.n_ops += len(ops)
        self.numbered.clear()

    def ends(self) -> tuple[Ints, Ints]:
        """Each op's first and last task. One with groups of several shapes gets two more."""
        op, starts, stops = np.hstack(self.pieces)
        first, last = np.empty((2, self.n_ops), np.int64)
        first[op], last[op] = starts, stops
        is_split = np.bincount(op) > 1
        markers = self._append(Tasks.delays(np.zeros(2 * is_split.sum())))
        first[is_split], last[is_split] = markers.reshape(2, -1)
        self.waits.append(np.array([starts, first[op]])[:, is_split[op]])
        self.waits.append(np.array([last[op], stops])[:, is_split[op]])
        return first, last

    def op_of_task(self) -> Ints:
        """A task that only joins the pieces of an op counts for the last op before it."""
        pieces = np.hstack(self.pieces)
        op, first, _ = pieces[:, np.argsort(pieces[1])]
        return ints(op[np.searchsorted(first, np.arange(self.n_tasks), side="right") - 1])

    def lowered(self, tasks: Tasks, pauses: bool) -> Lowered:
        """All the patterns, routed together. A lone collective's were routed when it was tuned."""
        for candidate in self.candidates[:1]:
            if self.patterns == candidate.patterns:
                return candidate.lowered
        return lower(self.tuner.cluster, self.patterns, self.tuner.settings, tasks, pauses)

    def _alike(self, calls: Sequence[Call], is_used: Bools) -> Iterator[_Groups]:
        batches: dict[Hashable, list[int]] = defaultdict(list)
        for number in np.flatnonzero(is_used).tolist():
            batches[signature(calls[number])].append(number)
        for numbers in batches.values():
            example, gpus = calls[numbers[0]], np.vstack([calls[n].groups for n in numbers])
            owner = np.repeat(numbers, [len(calls[n].groups) for n in numbers])
            firsts, shape = self._shapes(example, gpus)
            by_shape = Ragged.grouped(shape, np.arange(len(gpus)), len(firsts))
            for number, first in enumerate(firsts):
                own, counts = np.unique_counts(owner[by_shape[number]])
                rows = Ragged.from_lengths(by_shape[number], counts)
                yield _Groups(example._replace(groups=gpus[first, None]), own, rows, gpus)

    def _shapes(self, call: Call, gpus: Ints) -> tuple[Ints, Ints]:
        """The first group of each shape, and each group's place among those."""
        if len(gpus) == 1:
            return ints([0]), ints([0])
        graph = call.algorithm.send_graph if isinstance(call.algorithm, Schedule) else None
        firsts, shape = shapes(self.tuner.cluster.fabric, gpus)
        is_alone = self.by_itself[gpus].any(axis=1, keepdims=True) | bool(
            graph and graph.names_links
        )
        if not is_alone.any():
            return firsts, shape
        return distinct_rows(np.column_stack([shape, np.where(is_alone, gpus, -1)]))

    def _add_groups(self, groups: _Groups, by_call: Ragged, ops: Ops, job: Ints | None) -> None:
        sizes = ops.amount[by_call.values]
        choices, which = self.tuner.choose(groups.example, sizes, job)
        taken = np.unique(which).tolist()
        for candidate in dict.fromkeys(choices[number].candidate for number in taken):
            own = [number for number in taken if choices[number].candidate is candidate]
            calls = np.unique(by_call.row_of_value[np.isin(which, own)])
            first_pattern = np.zeros(len(by_call), np.int64)
            first_pattern[calls] = self._add_patterns(candidate, groups, calls, job)
            for number in own:
                chosen = np.flatnonzero(which == number)
                numbers = by_call.values[chosen]
                self._add_tasks(
                    choices[number], numbers, ops, first_pattern[by_call.row_of_value[chosen]]
                )

    def _add_patterns(
        self, candidate: Candidate, groups: _Groups, calls: Ints, job: Ints | None
    ) -> Ints:
        """Puts the schedule on the GPUs of these calls, and gives each one's first pattern."""
        cluster, schedule, rows = self.tuner.cluster, candidate.schedule, groups.rows.take(calls)
        self.candidates.append(candidate)
        if schedule.op == SEND:
            # There may be as many sends as ops, so they cross into the router as one pattern.
            hop, pairs = schedule.traffic[0].pattern, groups.gpus[rows.values]
            assert isinstance(hop, Flows)
            sends = with_relays(
                cluster, schedule, [hop.onto_each(pairs, rows.row_of_value)], pairs, job
            )
            return self._number(sends) + np.arange(len(calls))
        # A ring's all-gather and its reduce-scatter take the same hops, and are routed once.
        manner = candidate.call.lockstep, schedule.by_framework
        hops = _digest([*manner, *(one.pattern for one in schedule.traffic)])
        known, firsts = self.numbered.setdefault(hops, {}), []
        for gpus in (groups.gpus[rows[place]] for place in range(len(rows))):
            if (key := gpus.tobytes()) not in known:
                if np.array_equal(gpus, candidate.call.groups):
                    known[key] = self._number(candidate.patterns)
                else:
                    call = candidate.call._replace(groups=gpus)
                    known[key] = self._number(patterns_of(cluster, schedule, call, job))
            firsts.append(known[key])
        return ints(firsts)

    def _number(self, patterns: list[Pattern]) -> int:
        first = self.n_patterns
        self.patterns += patterns
        self.n_patterns += sum(map(count_patterns, patterns))
        return first

    def _add_tasks(self, choice: Choice, numbers: Ints, ops: Ops, first_pattern: Ints) -> None:
        schedule = choice.candidate.schedule
        own = schedule.tasks_in(choice.chunks)
        refuse_too_many_transfers(self.n_tasks + len(own) * len(numbers))
        copies = own.repeated(ops.amount[numbers])
        tasks = self._append(
            copies.shifted(np.repeat(first_pattern, len(own)), len(self.protocols))
        )
        self.protocols += choice.protocols
        self.pieces.append(
            np.array([self.n_ops + numbers, *tasks.reshape(-1, len(own)).T[[0, -1]]])
        )
        self.uses.append(Use(schedule.in_chunks(choice.chunks), self.n_ops + numbers))

    def _append(self, tasks: Tasks) -> Ints:
        self.parts.append(tasks)
        self.n_tasks += len(tasks)
        return np.arange(self.n_tasks - len(tasks), self.n_tasks)


def _digest(value: object) -> bytes:
    """Equal for equal values. Large arrays are read where they lie, and not copied."""
    digest = hashlib.sha256()
    digest.update(pickle.dumps(value, 5, buffer_callback=lambda array: digest.update(array.raw())))
    return digest.digest()
