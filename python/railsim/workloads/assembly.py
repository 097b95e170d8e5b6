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
from railsim.collectives.tuner import Choice, Tuner, call_signature, group_shapes
from railsim.engine.lowering import Lowered, lower
from railsim.engine.playback import refuse_too_many_transfers
from railsim.schedules import Schedule
from railsim.schedules.goals import SEND
from railsim.schedules.protocol import Protocol
from railsim.schedules.tasks import Dependencies, Tasks
from railsim.schedules.traffic import Flows, Pattern, count_pattern_numbers
from railsim.workloads.ops import COMPUTE, Ops


class ScheduleUse(NamedTuple):
    """A schedule, and the ops that run it."""

    schedule: Schedule
    ops: Ints


class Assembled(NamedTuple):
    """Workloads as tasks for the engine. Ops are numbered consecutively across the workloads."""

    patterns: list[Pattern]
    lowered: Lowered
    tasks: Tasks
    protocols: list[Protocol]
    first_task: Ints
    """For each op, the task that precedes all the op's other tasks."""
    last_task: Ints
    """For each op, the task that follows all the op's other tasks."""
    uses: list[ScheduleUse]
    pattern_edges: list[int]
    """Workload i has the pattern numbers from edge i up to edge i + 1. Workloads share none."""


def assemble(tuner: Tuner, workloads: Sequence[Ops], is_tuned_separately: Bools) -> Assembled:
    """Tunes and routes the workloads' ops, and joins their tasks into one DAG.

    Groups of one shape share the tuner's choice, except for a group that includes a GPU for which
    `is_tuned_separately` is set.
    """
    assembler = _TaskAssembler(tuner, is_tuned_separately)
    pattern_edges = [0]
    for ops in workloads:
        assembler.add_workload(ops)
        pattern_edges.append(assembler.n_patterns)
    first_task, last_task, within_ops = assembler.join_spans()
    tasks = Tasks.together(assembler.tasks)
    tasks.start[first_task] = np.hstack([ops.start for ops in workloads])
    after = Ragged.stacked([ops.after for ops in workloads])
    between_ops = Dependencies(first_task[after.row_of_value], last_task[after.values])
    tasks = tasks.with_dependencies(*Dependencies.joined([within_ops, between_ops]))
    if any(ops.repeats is not None for ops in workloads):
        repeats = [np.ones(len(ops)) if ops.repeats is None else ops.repeats for ops in workloads]
        tasks = replace(tasks, repeats=np.hstack(repeats)[assembler.op_of_task()])
    return Assembled(
        patterns=assembler.patterns,
        lowered=assembler.lowered(tasks, follows_pauses(workloads)),
        tasks=tasks,
        protocols=assembler.protocols,
        first_task=first_task,
        last_task=last_task,
        uses=assembler.uses,
        pattern_edges=pattern_edges,
    )


def follows_pauses(workloads: Sequence[Ops]) -> bool:
    """Whether to simulate the pauses that calls cause each other on a lossless network.

    They are left out for a training step that runs alone. They slow a step little, and following
    them takes up to thirty times as long as playing the step. A step is recognized by its calls: it
    has collectives in lockstep, and otherwise only sends between whole pipeline stages.
    """
    if len(workloads) > 1:
        return True
    communicating = [call for call in workloads[0].calls if call.operation.op != COMPUTE.op]
    has_lockstep = any(call.lockstep for call in communicating)
    others_join_stages = all(
        call.operation.op == SEND and len(call.groups) > 1
        for call in communicating
        if not call.lockstep
    )
    return not (has_lockstep and others_join_stages)


class TaskSpans(NamedTuple):
    """Runs of consecutive tasks. An op has one span for each shape among its groups."""

    op: Ints
    first_task: Ints
    last_task: Ints


class _SameShapeGroups(NamedTuple):
    """The groups of one shape, from calls that differ only in their GPUs."""

    example: Call
    """The call on the first of these groups, which the tuner chooses for."""
    calls: Ints
    """The numbers of the calls that have groups of this shape."""
    rows: Ragged
    """For each of `calls`, the rows of `gpus` that hold its groups of this shape."""
    gpus: Ints


@dataclass
class _TaskAssembler:
    """Collects the patterns, protocols and tasks of workloads as they are added."""

    tuner: Tuner
    is_tuned_separately: Bools
    patterns: list[Pattern] = field(default_factory=list)
    protocols: list[Protocol] = field(default_factory=list)
    tasks: list[Tasks] = field(default_factory=list)
    uses: list[ScheduleUse] = field(default_factory=list)
    spans: list[TaskSpans] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)
    first_pattern_of: dict[bytes, dict[bytes, int]] = field(default_factory=dict)
    """The first pattern number, by a digest of the traffic and then by the GPUs that it is on.

    It covers only the workload that is being added.
    """
    n_ops: int = 0
    n_tasks: int = 0
    n_patterns: int = 0

    def add_workload(self, ops: Ops) -> None:
        fabric = self.tuner.cluster.fabric
        computing = np.flatnonzero(ops.computes)
        gpus = ops.gpus_by_call
        slowest_speed = np.minimum.reduceat(fabric.gpu_speed[gpus.values], gpus.offsets[:-1])
        seconds = ops.amount[computing] / slowest_speed[ops.call[computing]]
        tasks = self._append_tasks(Tasks.delays(seconds))
        self.spans.append(TaskSpans(self.n_ops + computing, tasks, tasks))

        communicating = np.flatnonzero(~ops.computes)
        ops_by_call = Ragged.grouped(ops.call[communicating], communicating, len(ops.calls))
        job = ops.gpus if fabric.relay in ("job", "nccl") else None
        for groups in self._groups_by_shape(ops.calls, is_used=ops_by_call.lengths > 0):
            self._add_groups(groups, ops_by_call.take(groups.calls), ops, job)
        self.n_ops += len(ops)
        self.first_pattern_of.clear()

    def join_spans(self) -> tuple[Ints, Ints, Dependencies]:
        """Gives each op that has several spans two empty tasks, before and after all its spans.

        Returns:
            Each op's first task, each op's last task, and the dependencies of the new tasks.
        """
        spans = self._all_spans()
        first_task, last_task = np.empty((2, self.n_ops), np.int64)
        first_task[spans.op] = spans.first_task
        last_task[spans.op] = spans.last_task
        is_split = np.bincount(spans.op) > 1
        first_task[is_split] = self._append_tasks(Tasks.delays(np.zeros(is_split.sum())))
        last_task[is_split] = self._append_tasks(Tasks.delays(np.zeros(is_split.sum())))
        split = TaskSpans(*(column[is_split[spans.op]] for column in spans))
        forks = Dependencies(later=split.first_task, earlier=first_task[split.op])
        joins = Dependencies(later=last_task[split.op], earlier=split.last_task)
        return first_task, last_task, Dependencies.joined([forks, joins])

    def op_of_task(self) -> Ints:
        """Returns each task's op. The empty tasks of `join_spans` get the op of the last span."""
        spans = self._all_spans()
        order = np.argsort(spans.first_task)
        span = np.searchsorted(spans.first_task[order], np.arange(self.n_tasks), side="right") - 1
        return ints(spans.op[order][span])

    def lowered(self, tasks: Tasks, follows_pauses: bool) -> Lowered:
        """Routes all the patterns together. A lone collective keeps the routes from its tuning."""
        if self.candidates and self.patterns == self.candidates[0].patterns:
            return self.candidates[0].lowered
        return lower(self.tuner.cluster, self.patterns, self.tuner.settings, tasks, follows_pauses)

    def _all_spans(self) -> TaskSpans:
        return TaskSpans(*map(np.hstack, zip(*self.spans, strict=True)))

    def _groups_by_shape(self, calls: Sequence[Call], is_used: Bools) -> Iterator[_SameShapeGroups]:
        calls_by_signature: dict[Hashable, list[int]] = defaultdict(list)
        for number in np.flatnonzero(is_used).tolist():
            calls_by_signature[call_signature(calls[number])].append(number)
        for numbers in calls_by_signature.values():
            example = calls[numbers[0]]
            gpus = np.vstack([calls[number].groups for number in numbers])
            call_of_group = np.repeat(numbers, [len(calls[number].groups) for number in numbers])
            first_groups, shape_of_group = self._shapes(example, gpus)
            groups_by_shape = Ragged.grouped(
                shape_of_group, np.arange(len(gpus)), len(first_groups)
            )
            for shape, first_group in enumerate(first_groups):
                shapes_calls, n_groups = np.unique_counts(call_of_group[groups_by_shape[shape]])
                yield _SameShapeGroups(
                    example=example._replace(groups=gpus[first_group, None]),
                    calls=shapes_calls,
                    rows=Ragged.from_lengths(groups_by_shape[shape], n_groups),
                    gpus=gpus,
                )

    def _shapes(self, call: Call, gpus: Ints) -> tuple[Ints, Ints]:
        """Works like `tuner.shapes`, but gives a group that cannot share a choice its own shape."""
        if len(gpus) == 1:
            return ints([0]), ints([0])
        first_groups, shape = group_shapes(self.tuner.cluster.fabric, gpus)
        graph = call.algorithm.send_graph if isinstance(call.algorithm, Schedule) else None
        names_links = graph is not None and graph.names_links
        is_separate = self.is_tuned_separately[gpus].any(axis=1, keepdims=True) | names_links
        if not is_separate.any():
            return first_groups, shape
        return distinct_rows(np.column_stack([shape, np.where(is_separate, gpus, -1)]))

    def _add_groups(
        self, groups: _SameShapeGroups, ops_by_call: Ragged, ops: Ops, job: Ints | None
    ) -> None:
        """Tunes the groups at the size of each op, and adds the winners' patterns and tasks."""
        call_of_op = ops_by_call.row_of_value
        choices, choice_of_op = self.tuner.choose(
            groups.example, ops.amount[ops_by_call.values], job
        )
        winners: dict[Candidate, list[int]] = defaultdict(list)
        for index in np.unique(choice_of_op).tolist():
            winners[choices[index].candidate].append(index)
        for candidate, indices in winners.items():
            calls = np.unique(call_of_op[np.isin(choice_of_op, indices)])
            first_pattern = np.zeros(len(ops_by_call), np.int64)
            first_pattern[calls] = self._add_patterns(candidate, groups, calls, job)
            for index in indices:
                is_chosen = choice_of_op == index
                op_numbers = ops_by_call.values[is_chosen]
                self._add_tasks(
                    choices[index], op_numbers, ops, first_pattern[call_of_op[is_chosen]]
                )

    def _add_patterns(
        self, candidate: Candidate, groups: _SameShapeGroups, calls: Ints, job: Ints | None
    ) -> Ints:
        """Places the schedule on the GPUs of these calls, and returns each call's first pattern."""
        cluster = self.tuner.cluster
        schedule = candidate.schedule
        rows = groups.rows.take(calls)
        self.candidates.append(candidate)
        if schedule.op == SEND:
            # There may be as many sends as ops, so they all go to the router as one pattern.
            one_send = schedule.traffic[0].pattern
            assert isinstance(one_send, Flows)
            pairs = groups.gpus[rows.values]
            sends = one_send.onto_each(pairs, rows.row_of_value)
            first = self._append_patterns(with_relays(cluster, schedule, [sends], pairs, job))
            return first + np.arange(len(calls))
        # A ring's all-gather and its reduce-scatter take the same hops, and are routed only once.
        on_ranks = [traffic.pattern for traffic in schedule.traffic]
        digest = _digest([candidate.call.lockstep, schedule.by_framework, *on_ranks])
        first_pattern_on = self.first_pattern_of.setdefault(digest, {})
        first_patterns = []
        for call in range(len(calls)):
            gpus = groups.gpus[rows[call]]
            key = gpus.tobytes()
            if key not in first_pattern_on:
                if np.array_equal(gpus, candidate.call.groups):
                    placed = candidate.patterns
                else:
                    placed = patterns_of(
                        cluster, schedule, candidate.call._replace(groups=gpus), job
                    )
                first_pattern_on[key] = self._append_patterns(placed)
            first_patterns.append(first_pattern_on[key])
        return ints(first_patterns)

    def _add_tasks(self, choice: Choice, op_numbers: Ints, ops: Ops, first_pattern: Ints) -> None:
        """Adds a copy of the chosen schedule's tasks for each of these ops."""
        schedule = choice.candidate.schedule
        template = schedule.tasks_in(choice.chunks)
        refuse_too_many_transfers(self.n_tasks + len(template) * len(op_numbers))
        copies = template.repeated(ops.amount[op_numbers])
        copies = copies.shifted(np.repeat(first_pattern, len(template)), len(self.protocols))
        tasks_by_op = self._append_tasks(copies).reshape(-1, len(template))
        self.protocols += choice.protocols
        op = self.n_ops + op_numbers
        self.spans.append(TaskSpans(op, first_task=tasks_by_op[:, 0], last_task=tasks_by_op[:, -1]))
        self.uses.append(ScheduleUse(schedule.in_chunks(choice.chunks), op))

    def _append_patterns(self, patterns: list[Pattern]) -> int:
        """Stores patterns, and returns the first of their numbers."""
        first = self.n_patterns
        self.patterns += patterns
        self.n_patterns += sum(map(count_pattern_numbers, patterns))
        return first

    def _append_tasks(self, tasks: Tasks) -> Ints:
        """Stores tasks, and returns their numbers."""
        self.tasks.append(tasks)
        self.n_tasks += len(tasks)
        return np.arange(self.n_tasks - len(tasks), self.n_tasks)


def _digest(value: object) -> bytes:
    """Hashes a value by its contents. Large arrays are hashed in place, without a copy."""
    digest = hashlib.sha256()
    digest.update(pickle.dumps(value, 5, buffer_callback=lambda array: digest.update(array.raw())))
    return digest.digest()
