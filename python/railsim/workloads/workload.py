"""The public class with which users build a workload op by op."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from railsim._base.checks import (
    bounded_list,
    indices,
    is_list,
    one_of,
    shown,
    string,
    true_or_false,
    whole_number,
)
from railsim._base.choices import AlgorithmName, HetcclMechanism, OperationName
from railsim._base.columns import Ints, Ragged, floats, ints
from railsim._base.display import Summarized
from railsim._base.errors import InputError
from railsim._base.files import FilePath
from railsim._base.units import parse_size, parse_time
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.backends import check_mechanisms
from railsim.collectives.request import Call, check_algorithm, check_groups, check_matrix
from railsim.collectives.tuner import call_signature
from railsim.hardware.catalogue import MAX_GPUS
from railsim.schedules import Schedule
from railsim.schedules.goals import OPERATIONS, SEND
from railsim.workloads.ops import COMPUTE, MAX_OPS, Ops, refuse_too_many_ops

MAX_REFERENCES = 100_000_000
"""The limit on a workload's GPUs in distinct groups and its entries of `after`, added together."""

After = int | Iterable[int] | None
_SEND = Operation(SEND)


@dataclass
class _PendingOps:
    """The columns of `Ops` as lists, for the ops that were added since the last snapshot."""

    call: list[int] = field(default_factory=list)
    tag: list[int] = field(default_factory=list)
    amount: list[float] = field(default_factory=list)
    start: list[float] = field(default_factory=list)
    after: list[list[int]] = field(default_factory=list)


class Workload(Summarized):
    """A graph of compute, collectives and sends, which `simulate` plays on a cluster.

    A workload names GPUs but no links, so the same workload can be played on any network. Unlike
    most objects in railsim, it changes in place: `compute`, `collective` and `send` each add an op
    and return the op's number. `len(workload)` counts the ops.

    Only `after` orders the ops. Ops that do not wait for each other run at the same time, even on
    the same GPU, and their traffic shares the links.

    Args:
        name: The name that `Run.ops` and charts show for the workload.

    Attributes:
        notes: Sentences on what the ops rest on, if they were read from a trace.

    Example:
        >>> workload = rs.Workload("step")
        >>> backward = workload.compute(range(16), "3ms")
        >>> reduced = workload.collective("all_reduce", "1GiB", ranks=range(16), after=backward)
        >>> sent = workload.send(0, 8, "64MiB", after=reduced)
        >>> workload
        step: 3 ops
          GPUs        16
          compute     1
          all_reduce  1
          send        1
    """

    _internal = ("columns", "of")

    def __init__(self, name: str = "workload") -> None:
        self.name = string("name", name)
        empty = ints([])
        self._ops = Ops(name, [], [], empty, empty, np.zeros(0), np.zeros(0), Ragged.empty(0))
        self._pending = _PendingOps()
        self._calls: list[Call] = []
        self._tags: list[str] = []
        self._call_numbers: dict[Hashable, int] = {}
        self._tag_numbers: dict[str, int] = {}
        self._known_groups: dict[Hashable, Ints] = {}
        self._references = 0

    def compute(
        self,
        gpus: int | Iterable[int],
        time: float | str,
        *,
        after: After = None,
        start: float | str = 0,
        tag: str = "",
    ) -> int:
        """Adds computation on some GPUs. It finishes when the slowest of them does.

        Args:
            gpus: A GPU number, or a list of GPU numbers.
            time: How long the work takes on a healthy GPU, in seconds or as a string such as
                "3ms". A GPU that is degraded to half its speed takes twice as long.
            after: The number of an earlier op that must finish first, or a list of such numbers. By
                default the op waits for nothing.
            start: The earliest moment at which the op may begin, in seconds or as a string such
                as "1ms".
            tag: A label for the op in `Run.ops` and in charts.

        Returns:
            The op's number, for use in `after`.

        Example:
            >>> workload = rs.Workload()
            >>> forward = workload.compute(range(8), "1ms")
            >>> backward = workload.compute(range(8), "2ms", after=forward)
            >>> round(rs.simulate(rs.rail_only("dgx-h100", gpus=8), workload).time, 6)
            0.003
        """
        groups = self._groups("gpus", [gpus] if isinstance(gpus, int | np.integer) else gpus)
        return self._add(Call(COMPUTE, groups), parse_time("time", time), after, start, tag)

    def collective(
        self,
        op: OperationName,
        size: float | str | ArrayLike | pl.DataFrame,
        *,
        ranks: Iterable[int] | Iterable[Iterable[int]],
        root: int = 0,
        algorithm: AlgorithmName | Schedule = "auto",
        lockstep: bool = False,
        without: Iterable[HetcclMechanism] = (),
        after: After = None,
        start: float | str = 0,
        tag: str = "",
    ) -> int:
        """Adds a collective operation. It finishes when all its data has arrived.

        `railsim.collective` explains each operation, algorithm and mechanism.

        Args:
            op: "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce" or
                "send_recv".
            size: The size as nccl-tests defines it, in bytes or as a string such as "1GiB". For an
                all_to_all it may be a matrix of the bytes from each rank to each other rank.
            ranks: The GPU of each rank. In a matrix of GPUs, each row is a group that runs a copy
                of the collective, and the op finishes when all the copies have.
            root: The rank at which a broadcast starts or a reduce ends, as an index into a group.
            algorithm: A `Schedule`, "auto" for the fastest algorithm, or one of "ring", "tree",
                "hierarchical", "in_switch", "pat", "direct", "two_phase" and "spanning_trees". An
                all_to_all may use DeepEP's kernels, as "deepep", "deepep_combine" or
                "deepep_latency". Across the parts of a mixed cluster, use "hetccl", "openmpi",
                "gloo" or "torch_gloo".
            lockstep: Whether all flows of all the groups advance together at the pace of the
                slowest, as those of a training step do. Otherwise each flow has its own rate.
            without: The mechanisms of HetCCL to switch off on a mixed cluster: any of
                "device_to_device", "border_communicator", "spreading" and "pipelining".
            after: The number of an earlier op that must finish first, or a list of such numbers. By
                default the op waits for nothing.
            start: The earliest moment at which the op may begin, in seconds or as a string such
                as "1ms".
            tag: A label for the op in `Run.ops` and in charts.

        Returns:
            The op's number, for use in `after`.

        Example:
            Each of two servers runs an all-reduce among its own GPUs.

            >>> workload = rs.Workload()
            >>> workload.collective("all_reduce", "1GiB", ranks=[range(8), range(8, 16)])
            0
            >>> run = rs.simulate(rs.rail_only("dgx-h100", gpus=16), workload)
            >>> run.links.filter(kind="nic")["bytes"].sum()
            0.0
        """
        op = one_of("op", op, OPERATIONS)
        groups = self._groups("ranks", ranks)
        n_ranks = groups.shape[1]
        if op == "all_to_all" and is_list(size):
            operation, amount = check_matrix(size, n_ranks)
        else:
            operation = Operation(op, whole_number("root", root, least=0, most=n_ranks - 1))
            amount = parse_size("size", size)
        checked_algorithm = check_algorithm(algorithm, op, n_ranks)
        if isinstance(algorithm, Schedule):
            operation = Operation(op, algorithm.root, algorithm.shares)
        # A loop may add millions of ops, so the default values skip their checks.
        if not isinstance(without, tuple) or without:
            operation = operation._replace(without=check_mechanisms(without))
        if lockstep is not False:
            lockstep = true_or_false("lockstep", lockstep)
        call = Call(operation, groups, checked_algorithm, lockstep)
        return self._add(call, amount, after, start, tag)

    def send(
        self,
        src: int | Iterable[int],
        dst: int | Iterable[int],
        size: float | str,
        *,
        algorithm: AlgorithmName = "auto",
        after: After = None,
        start: float | str = 0,
        tag: str = "",
    ) -> int:
        """Adds a message from one GPU to another. It finishes when its last byte has arrived.

        With a list of senders and a list of receivers, each pair sends `size` bytes and all pairs
        advance in lockstep, as between two stages of a pipeline.

        Args:
            src: The sending GPU, or a list of sending GPUs.
            dst: The receiving GPU, or a list with one receiver for each sender.
            size: The bytes that each pair sends, or a string such as "64MiB".
            algorithm: "auto" takes the fastest way, which within one vendor's GPUs is "direct".
                Between the parts of a mixed cluster, "hetccl", "openmpi", "gloo" or "torch_gloo"
                names the transport. The algorithms of collectives ("ring", "tree", "hierarchical",
                "in_switch", "pat", "two_phase", "spanning_trees", "deepep", "deepep_combine" and
                "deepep_latency") cannot carry a send.
            after: The number of an earlier op that must finish first, or a list of such numbers. By
                default the op waits for nothing.
            start: The earliest moment at which the op may begin, in seconds or as a string such
                as "1ms".
            tag: A label for the op in `Run.ops` and in charts.

        Returns:
            The op's number, for use in `after`.

        Example:
            Each GPU of one server sends 1 GB to the next server, through its own NIC of 50 GB/s.

            >>> workload = rs.Workload()
            >>> workload.send(range(8), range(8, 16), "1GB")
            0
            >>> round(rs.simulate(rs.rail_only("dgx-h100", gpus=16).ideal(), workload).time, 3)
            0.02
        """
        # A loop may add millions of sends, and testing the types is much quicker than `is_list`.
        are_numbers = type(src) is type(dst) is int or not (is_list(src) or is_list(dst))
        pairs = self._pair(src, dst) if are_numbers else self._pairs(src, dst)
        checked_algorithm = "auto" if algorithm == "auto" else check_algorithm(algorithm, SEND, 2)
        call = Call(_SEND, pairs, checked_algorithm)
        return self._add(call, parse_size("size", size), after, start, tag)

    def __len__(self) -> int:
        return len(self._ops.call) + len(self._pending.call)

    @property
    def notes(self) -> tuple[str, ...]:
        return self._ops.notes

    def to_chakra(self, folder: FilePath) -> Path:
        """Writes the workload as Chakra execution traces, which `read_trace` can read back.

        Args:
            folder: The folder to write into, which is made if it is missing. It gets one `.et` file
                for each GPU, and `comm_groups.json`.

        Returns:
            The path of the folder.

        Raises:
            InputError: If the workload is empty or too large, or the folder holds another trace.

        Example:
            >>> workload = rs.Workload("pair")
            >>> _ = workload.send(0, 1, "1MB")
            >>> sorted(file.name for file in workload.to_chakra("traces").iterdir())
            ['comm_groups.json', 'pair.0.et', 'pair.1.et']
        """
        from railsim.traces.chakra.writer import write_chakra

        return write_chakra(folder, self.columns())

    @classmethod
    def of(cls, ops: Ops) -> Self:
        """Makes a workload that starts with these ops."""
        workload = cls(ops.name)
        workload._ops = ops
        workload._calls = [*ops.calls]
        workload._tags = [*ops.tags]
        return workload

    def columns(self) -> Ops:
        """Returns a snapshot of the ops as columns. Ops that are added later do not change it."""
        ops = self._ops
        pending = self._pending
        awaited = np.fromiter(chain.from_iterable(pending.after), np.int64)
        self._ops = Ops(
            name=self.name,
            calls=tuple(self._calls),
            tags=tuple(self._tags),
            call=np.append(ops.call, ints(pending.call)),
            tag=np.append(ops.tag, ints(pending.tag)),
            amount=np.append(ops.amount, floats(pending.amount)),
            start=np.append(ops.start, floats(pending.start)),
            after=Ragged.from_lengths(
                np.append(ops.after.values, awaited),
                np.append(ops.after.lengths, ints([*map(len, pending.after)])),
            ),
            notes=ops.notes,
        )
        self._pending = _PendingOps()
        return self._ops

    def _groups(self, name: str, gpus: object) -> Ints:
        """Checks GPU numbers and returns them as a matrix with a row for each group.

        Equal arguments give the same array, so a loop has them checked and stored only once.
        """
        key: Hashable = None
        if isinstance(gpus, range):
            key = gpus
        elif isinstance(gpus, list | tuple) and {*map(type, gpus)} == {int}:
            key = tuple(gpus)
        if key in self._known_groups:
            return self._known_groups[key]
        groups = _as_matrix(name, gpus)
        if key is None:
            key = groups.shape, groups.tobytes()
        return self._known_groups.setdefault(key, groups)

    def _pair(self, src: object, dst: object) -> Ints:
        src = whole_number("src", src, least=0, most=MAX_GPUS - 1)
        dst = whole_number("dst", dst, least=0, most=MAX_GPUS - 1)
        if src == dst:
            raise InputError(f"src and dst are both GPU {src}. Send between two GPUs.")
        if (src, dst) not in self._known_groups:
            self._known_groups[src, dst] = np.array([[src, dst]], np.int64)
        return self._known_groups[src, dst]

    def _pairs(self, src: object, dst: object) -> Ints:
        senders = indices("src", src, MAX_GPUS)
        receivers = indices("dst", dst, MAX_GPUS)
        if len(senders) != len(receivers) or not len(senders):
            raise InputError(
                f"src names {len(senders)} GPUs and dst {len(receivers)}. Name a receiver for each "
                "of one or more senders."
            )
        pairs = self._groups("src", np.column_stack([senders, receivers]))
        check_groups(pairs, "src or dst")
        return pairs

    def _add(self, call: Call, amount: float, after: After, start: float | str, tag: str) -> int:
        """Adds an op. All checks come first, so that an error leaves the workload unchanged."""
        number = len(self)
        refuse_too_many_ops(number + 1, "Merge ops that follow one another.")
        awaited = _earlier_ops(after, number)
        earliest_start = parse_time("start", start)
        tag = string("tag", tag)
        key = (*call_signature(call), id(call.groups))
        is_new = key not in self._call_numbers
        if is_new and call.operation.op in OPERATIONS:
            check_groups(call.groups)
        references = self._references + len(awaited)
        if is_new:
            references += call.groups.size
        if references > MAX_REFERENCES:
            raise InputError(
                f"This workload would name more than the limit of {MAX_REFERENCES:,} GPUs and "
                "awaited ops. Use the same groups again, and wait only for the latest ops."
            )
        if is_new:
            self._call_numbers[key] = len(self._calls)
            self._calls.append(call)
        if tag not in self._tag_numbers:
            self._tag_numbers[tag] = len(self._tags)
            self._tags.append(tag)
        self._references = references
        pending = self._pending
        pending.call.append(self._call_numbers[key])
        pending.tag.append(self._tag_numbers[tag])
        pending.amount.append(amount)
        pending.start.append(earliest_start)
        pending.after.append(awaited)
        return number

    def __getstate__(self) -> dict[str, Any]:
        # The keys of `_call_numbers` hold the addresses of arrays, which a copy does not keep.
        return vars(self) | {"_call_numbers": {}}

    def _title(self) -> str:
        return f"{self.name}: {len(self):,} ops"

    def _facts(self) -> dict[str, str]:
        ops = self.columns()
        counts = pl.DataFrame({"kind": ops.kinds}).group_by("kind", maintain_order=True).len()
        by_kind = {kind: f"{count:,}" for kind, count in counts.iter_rows()}
        return {"GPUs": f"{len(ops.gpus):,}"} | by_kind


def _as_matrix(name: str, value: object) -> Ints:
    """Checks GPU numbers. A flat list becomes one row, and a list of lists keeps its rows."""
    if isinstance(value, pl.DataFrame):
        value = value.to_numpy()
    if is_list(value) and not isinstance(value, range | np.ndarray):
        value = bounded_list(name, value, MAX_GPUS)
    rows = 1
    if isinstance(value, np.ndarray) and value.ndim == 2:
        rows = len(value)
        value = value.ravel()
    elif isinstance(value, list) and value and is_list(value[0]):
        lists = [indices(name, row, MAX_GPUS) for row in value]
        if len({len(row) for row in lists}) > 1:
            raise InputError(f"The rows of {name} differ in length. Add an op for each length.")
        rows = len(lists)
        value = np.concatenate(lists)
    gpus = indices(name, value, MAX_GPUS)
    if not gpus.size:
        raise InputError(f"{name} names no GPU. Name the GPUs that take part.")
    return gpus.reshape(rows, -1)


def _earlier_ops(after: After, count: int) -> list[int]:
    """Checks that `after` names only ops among the first `count`, and returns their numbers."""
    if after is None:
        return []
    if type(after) is int and 0 <= after < count:
        return [after]
    awaited: list[Any] = bounded_list("after", after, MAX_OPS) if is_list(after) else [after]
    for op in awaited:
        if not isinstance(op, int | np.integer) or isinstance(op, bool) or not 0 <= op < count:
            known = f"from 0 to {count - 1}" if count else "but there are none yet"
            raise InputError(
                f"{shown('after', op)} names no earlier op. Use the numbers that compute, "
                f"collective and send returned, {known}."
            )
    return awaited
