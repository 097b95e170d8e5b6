"""Reads back the Chakra traces that railsim wrote. Nodes of one id become one op again."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from railsim._base.checks import finite_number, whole_number
from railsim._base.columns import Ragged, floats, ints
from railsim._base.errors import InputError
from railsim._base.files import errors_located_at
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.request import Call, check_algorithm, check_groups, check_matrix
from railsim.formats.traces import chakra
from railsim.hardware.catalogue import MAX_GPUS
from railsim.schedules.goals import OPERATIONS, SEND
from railsim.traces.order import in_a_cycle
from railsim.traces.trace import Recording, Trace
from railsim.workloads.ops import COMPUTE, MAX_OPS, Ops

_AGAIN = "Write the trace again."


class _Options(msgspec.Struct, omit_defaults=True):
    """What a call has beyond its operation and its groups."""

    algorithm: str = "auto"
    lockstep: bool = msgspec.field(default=False, name="paced")
    root: int = 0
    shares: list[list[float]] | None = None


def unusual(call: Call) -> str:
    """A call's options as JSON, or nothing if it has the usual ones."""
    _, root, shares, _ = call.operation
    matrix = None if shares is None else shares.tolist()
    options = _Options(str(call.algorithm), call.lockstep, root, matrix)
    return "" if options == _Options() else msgspec.json.encode(options).decode()


def rounded(op: str, ranks: int, amount: float) -> int:
    """An op's amount as Chakra has it: whole microseconds, or the bytes of one rank's input."""
    return round(amount * _scale(op, ranks))


def _scale(op: str, ranks: int) -> float:
    return 1e6 if op == COMPUTE.op else 1 / ranks if op == "all_gather" else 1.0


@dataclass
class _Call:
    op: str
    options: str
    groups: dict[Any, None] = field(default_factory=dict)
    """GPUs, pairs of them, or the names of groups."""


@dataclass
class _Op:
    call: int
    tag: str
    standard: int
    exact: float
    start: float
    after: set[int]


class OwnFiles:
    def __init__(self) -> None:
        self.files: dict[int, str] = {}
        self._expected = 0
        self._ops: dict[int, _Op] = {}
        self._calls: dict[int, _Call] = {}

    def add(self, file: str, about: dict[str, Any], nodes: Iterator[Any]) -> None:
        if (version := about["railsim_version"]) != chakra.OWN_VERSION:
            raise InputError(f"a later railsim wrote it, as version {version}. Upgrade railsim.")
        gpu = whole_number("railsim_gpu", about.get("railsim_gpu"), least=0, most=MAX_GPUS - 1)
        if self.files.setdefault(gpu, file) != file:
            raise InputError(f"{self.files[gpu]} is GPU {gpu} too. Keep one.")
        self._expected = whole_number("railsim_gpus", about.get("railsim_gpus"))
        count, known = 0, set[int]()
        for count, node in enumerate(nodes, start=1):  # noqa: B007
            # Most nodes only repeat what another GPU's file has said.
            op = self._ops.get(node.id)
            if op is None or op.call not in known:
                with errors_located_at(f"node {node.id}"):
                    known.add(self._add(gpu, node, chakra.attributes(node)))
        if count != about.get("railsim_nodes"):
            raise InputError(f"it is truncated after {count:,} nodes. Copy the file again.")

    def trace(self, name: str, members: Mapping[str, tuple[int, ...] | None]) -> Trace:
        if len(self.files) != self._expected:
            raise InputError(
                f"{len(self.files):,} of the {self._expected:,} files that railsim wrote are here. "
                "Name the folder that has them all."
            )
        place = {number: at for at, number in enumerate(self._calls)}
        calls = [_call(call, members) for call in self._calls.values()]
        rows = [self._ops.get(op) for op in range(len(self._ops))]
        ops = [op for op in rows if op and all(0 <= earlier < len(rows) for earlier in op.after)]
        after = Ragged.from_rows(sorted(op.after) for op in ops)
        if not ops or len(ops) < len(rows):
            raise InputError(f"Some nodes are missing. {_AGAIN}")
        if (cycle := in_a_cycle(np.array([after.row_of_value, after.values]), len(ops))).size:
            raise InputError(f"Node {cycle[0]} waits for itself, in a cycle. {_AGAIN}")
        tags, tag = np.unique([op.tag for op in ops], return_inverse=True)
        call = ints([place[op.call] for op in ops])
        scale = floats([_scale(one.operation.op, one.groups.shape[1]) for one in calls])[call]
        exact, standard, start = floats([(op.exact, op.standard, op.start) for op in ops]).T
        # A figure that was edited since counts for more than its unrounded copy.
        amount = np.where(np.rint(exact * scale) == standard, exact, standard / scale)
        columns = Ops(name, calls, tags.tolist(), call, tag, amount, start.copy(), after)
        seconds = np.where(columns.computes, amount, 0.0)
        return Trace.of_recording(columns, Recording(columns.gpus, 1, None, seconds))

    def _add(self, gpu: int, node: Any, facts: dict[str, Any]) -> int:
        def count(name: str, most: int) -> int:
            return whole_number(name, facts.get(name, 0), least=0, most=most)

        group: Any = gpu
        op, standard = COMPUTE.op, node.duration_micros
        if node.type == chakra.COMM_COLL:
            op = chakra.COLLECTIVES[count("comm_type", len(chakra.COLLECTIVES) - 1)]
            group, standard = facts.get("pg_name"), count("comm_size", 2**62)
        elif node.type != chakra.COMP:
            op, standard = SEND, count("comm_size", 2**62)
            group = (count("comm_src", MAX_GPUS - 1), count("comm_dst", MAX_GPUS - 1))
        call = count("railsim_call", MAX_OPS)
        own = self._calls.setdefault(call, _Call(op, str(facts.get("railsim_options", ""))))
        if own.op != op or op not in (COMPUTE.op, SEND, *OPERATIONS):
            raise InputError(f"its {op} does not pair up with what railsim wrote. {_AGAIN}")
        own.groups[group] = None
        if node.id not in self._ops:
            elsewhere = re.findall(r"\d{1,9}", str(facts.get("railsim_after", "")))
            exact, start = (
                finite_number(k, facts.get(k, 0)) for k in ("railsim_amount", "railsim_start")
            )
            after = {*node.data_deps, *map(int, elsewhere)}
            self._ops[node.id] = _Op(call, node.name, standard, exact, start, after)
        return call


def _call(call: _Call, members: Mapping[str, tuple[int, ...] | None]) -> Call:
    if call.op == COMPUTE.op:
        return Call(COMPUTE, ints([sorted(call.groups)]))
    rows = [group if call.op == SEND else members.get(group) or () for group in call.groups]
    if len({*map(len, rows)}) > 1 or not rows[0]:
        raise InputError("comm_groups.json is missing, or is not this trace's. Copy it too.")
    check_groups(groups := ints(sorted(rows)))
    try:
        options = msgspec.json.decode(call.options or "{}", type=_Options)
    except ValueError as error:
        raise InputError(f"railsim_options is damaged ({error}). {_AGAIN}") from None
    ranks, shares = groups.shape[1], None
    if options.shares is not None:
        check_matrix(options.shares, ranks)
        shares = floats(options.shares)
    operation = Operation(
        call.op, whole_number("root", options.root, least=0, most=ranks - 1), shares
    )
    algorithm = check_algorithm(options.algorithm, call.op, ranks)
    return Call(operation, groups, algorithm, options.lockstep)
