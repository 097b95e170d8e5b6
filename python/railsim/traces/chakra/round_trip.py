"""Reads back the Chakra traces that railsim wrote.

The writer stores an op as a node of the same id in the file of each of the op's GPUs. This module
joins those nodes into one op again.
"""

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
from railsim.formats.traces.rank import NodeWaits
from railsim.hardware.catalogue import MAX_GPUS
from railsim.schedules.goals import OPERATIONS, SEND
from railsim.traces.order import nodes_in_a_cycle
from railsim.traces.trace import Recording, Trace, make_trace
from railsim.workloads.ops import COMPUTE, MAX_OPS, Ops

_WRITE_AGAIN = "Write the trace again."


class _CallOptions(msgspec.Struct, omit_defaults=True):
    """The JSON in the attribute `railsim_options`: all of a call except its op and its groups."""

    algorithm: str = "auto"
    lockstep: bool = msgspec.field(default=False, name="paced")
    root: int = 0
    shares: list[list[float]] | None = None


def options_as_json(call: Call) -> str:
    """Returns a call's options as JSON, or an empty string if they are all at their defaults."""
    shares = call.operation.shares
    matrix = None if shares is None else shares.tolist()
    options = _CallOptions(str(call.algorithm), call.lockstep, call.operation.root, matrix)
    return "" if options == _CallOptions() else msgspec.json.encode(options).decode()


def standard_amount(op: str, ranks: int, amount: float) -> int:
    """Converts an op's amount to Chakra's units: whole microseconds, or one rank's input bytes."""
    return round(amount * _chakra_units_per_amount(op, ranks))


def _chakra_units_per_amount(op: str, ranks: int) -> float:
    if op == COMPUTE.op:
        return 1e6
    return 1 / ranks if op == "all_gather" else 1.0


@dataclass
class _StoredCall:
    op: str
    options: str
    groups: dict[Any, None] = field(default_factory=dict)
    """An ordered set of GPUs for compute, of GPU pairs for a send, or else of group names."""


@dataclass
class _StoredOp:
    call: int
    tag: str
    standard: int
    """The rounded amount in Chakra's standard field."""
    exact: float
    """The amount in the attribute `railsim_amount`."""
    start: float
    after: set[int]


class RailsimChakraFiles:
    """Collects the files that railsim wrote for one workload."""

    def __init__(self) -> None:
        self.files: dict[int, str] = {}
        self._n_files_written = 0
        self._ops: dict[int, _StoredOp] = {}
        self._calls: dict[int, _StoredCall] = {}

    def add(self, file: str, metadata: dict[str, Any], nodes: Iterator[Any]) -> None:
        if (version := metadata["railsim_version"]) != chakra.RAILSIM_VERSION:
            raise InputError(
                f"a later railsim wrote this file, in format version {version}. Upgrade railsim."
            )
        gpu = whole_number("railsim_gpu", metadata.get("railsim_gpu"), least=0, most=MAX_GPUS - 1)
        if self.files.setdefault(gpu, file) != file:
            raise InputError(f"{self.files[gpu]} is also the file of GPU {gpu}. Keep only one.")
        self._n_files_written = whole_number("railsim_gpus", metadata.get("railsim_gpus"))
        n_nodes = 0
        calls_seen = set[int]()
        for node in nodes:
            n_nodes += 1
            # Most nodes only repeat another GPU's file, and need not be decoded again.
            op = self._ops.get(node.id)
            if op is None or op.call not in calls_seen:
                with errors_located_at(f"node {node.id}"):
                    calls_seen.add(self._add_node(gpu, node, chakra.attributes(node)))
        if n_nodes != metadata.get("railsim_nodes"):
            raise InputError(f"the file is truncated after {n_nodes:,} nodes. Copy it again.")

    def trace(self, name: str, members: Mapping[str, tuple[int, ...] | None]) -> Trace:
        """Rebuilds the workload. `members` has the ranks of each group in comm_groups.json."""
        if len(self.files) != self._n_files_written:
            raise InputError(
                f"{len(self.files):,} of the {self._n_files_written:,} files that railsim wrote "
                "are here. Name the folder that has them all."
            )
        call_index = {number: index for index, number in enumerate(self._calls)}
        calls = [_restore_call(call, members) for call in self._calls.values()]
        n_ops = len(self._ops)
        by_id = [self._ops.get(op) for op in range(n_ops)]
        ops = [op for op in by_id if op and all(0 <= earlier < n_ops for earlier in op.after)]
        after = Ragged.from_rows(sorted(op.after) for op in ops)
        if not ops or len(ops) < n_ops:
            raise InputError(f"Some nodes are missing. {_WRITE_AGAIN}")
        if (cycle := nodes_in_a_cycle(NodeWaits(after.row_of_value, after.values), n_ops)).size:
            raise InputError(f"Node {cycle[0]} waits for itself, in a cycle. {_WRITE_AGAIN}")
        tags, tag = np.unique([op.tag for op in ops], return_inverse=True)
        call_of_op = ints([call_index[op.call] for op in ops])
        scales = [
            _chakra_units_per_amount(call.operation.op, call.groups.shape[1]) for call in calls
        ]
        scale = floats(scales)[call_of_op]
        exact = floats([op.exact for op in ops])
        standard = floats([op.standard for op in ops])
        # If the two amounts disagree, someone has edited the standard field, and the edit wins.
        amount = np.where(np.rint(exact * scale) == standard, exact, standard / scale)
        start = floats([op.start for op in ops])
        columns = Ops(name, calls, tags.tolist(), call_of_op, tag, amount, start, after)
        seconds = np.where(columns.computes, amount, 0.0)
        recording = Recording(columns.gpus, steps=1, total_time=None, seconds=seconds)
        return make_trace(columns, recording)

    def _add_node(self, gpu: int, node: Any, attributes: dict[str, Any]) -> int:
        """Records a node's op and the group that this GPU runs it in. Returns its call's number."""

        def count(name: str, most: int) -> int:
            return whole_number(name, attributes.get(name, 0), least=0, most=most)

        group: Any
        if node.type == chakra.COMP:
            op = COMPUTE.op
            standard = node.duration_micros
            group = gpu
        elif node.type == chakra.COMM_COLL:
            op = chakra.COLLECTIVES[count("comm_type", len(chakra.COLLECTIVES) - 1)]
            standard = count("comm_size", 2**62)
            group = attributes.get("pg_name")
        else:
            op = SEND
            standard = count("comm_size", 2**62)
            group = (count("comm_src", MAX_GPUS - 1), count("comm_dst", MAX_GPUS - 1))
        number = count("railsim_call", MAX_OPS)
        options = str(attributes.get("railsim_options", ""))
        call = self._calls.setdefault(number, _StoredCall(op, options))
        if call.op != op or op not in (COMPUTE.op, SEND, *OPERATIONS):
            raise InputError(f"its {op} does not pair up with what railsim wrote. {_WRITE_AGAIN}")
        call.groups[group] = None
        if node.id not in self._ops:
            on_other_gpus = re.findall(r"\d{1,9}", str(attributes.get("railsim_after", "")))
            exact = finite_number("railsim_amount", attributes.get("railsim_amount", 0))
            start = finite_number("railsim_start", attributes.get("railsim_start", 0))
            after = {*node.data_deps, *map(int, on_other_gpus)}
            self._ops[node.id] = _StoredOp(number, node.name, standard, exact, start, after)
        return number


def _restore_call(call: _StoredCall, members: Mapping[str, tuple[int, ...] | None]) -> Call:
    if call.op == COMPUTE.op:
        return Call(COMPUTE, ints([sorted(call.groups)]))
    rows = [group if call.op == SEND else members.get(group) or () for group in call.groups]
    if len({*map(len, rows)}) > 1 or not rows[0]:
        raise InputError("comm_groups.json is missing, or is not this trace's. Copy it too.")
    groups = ints(sorted(rows))
    check_groups(groups)
    try:
        options = msgspec.json.decode(call.options or "{}", type=_CallOptions)
    except ValueError as error:
        raise InputError(f"railsim_options is damaged ({error}). {_WRITE_AGAIN}") from None
    ranks = groups.shape[1]
    shares = None
    if options.shares is not None:
        check_matrix(options.shares, ranks)
        shares = floats(options.shares)
    root = whole_number("root", options.root, least=0, most=ranks - 1)
    operation = Operation(call.op, root, shares)
    algorithm = check_algorithm(options.algorithm, call.op, ranks)
    return Call(operation, groups, algorithm, options.lockstep)
