"""The builder of workloads."""

from collections.abc import Hashable, Iterable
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
from railsim._base.columns import Ints, Ragged, ints
from railsim._base.display import Summarized
from railsim._base.errors import InputError
from railsim._base.files import FilePath
from railsim._base.units import parse_size, parse_time
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.backends import check_mechanisms
from railsim.collectives.request import Call, check_algorithm, check_groups, check_matrix
from railsim.collectives.tuner import signature
from railsim.hardware.catalogue import MAX_GPUS
from railsim.schedules import Schedule
from railsim.schedules.goals import OPERATIONS, SEND
from railsim.workloads.ops import COMPUTE, MAX_OPS, Ops, refuse_too_many

MAX_REFERENCES = 100_000_000
"""Of the GPUs of all distinct groups, and of the ops that others wait for, together."""

After = int | Iterable[int] | None
_SEND = Operation(SEND)


class Workload(Summarized):
    """Compute, collectives and sends, and what each waits for. Play it with `simulate`.

    It names GPUs, and no link, so one workload can be played on any network. It is the one object
    in railsim that changes in place: each method adds an op and returns that op's number.

    Order comes only from `after`: the number of an earlier op, or a list of them. Ops that do not
    wait for each other run at once, even on the same GPU. `start` is the earliest moment for an op
    to begin, and `tag` is any label, which `Run.ops` repeats.
    """

    def __init__(self, name: str = "workload") -> None:
        self.name = string("name", name)
        none = ints([])
        self._ops = Ops(name, [], [], none, none, np.zeros(0), np.zeros(0), Ragged.empty(0))
        # Ops added one by one wait here until they are needed as columns.
        self._added: list[tuple[int, int, float, float]] = []
        self._after: list[list[int]] = []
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
        """Adds work that takes `time` on healthy GPUs, and ends when the slowest of `gpus` does."""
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
        """Adds a collective, with the arguments of `rs.collective`.

        `ranks` may be a matrix, with a row for each group that runs a copy. The op ends when all
        the copies have. The `size` of an all_to_all may be a matrix too, as in `all_to_all_v`.

        With `lockstep`, all the flows of all the copies advance together, at the pace of the
        slowest, as those of a training step do. Otherwise each flow has its own rate. An all_to_all
        may run DeepEP's kernels, with `algorithm` set to "deepep", "deepep_combine" or
        "deepep_latency".
        """
        op, groups = one_of("op", op, OPERATIONS), self._groups("ranks", ranks)
        count = groups.shape[1]
        if op == "all_to_all" and is_list(size):
            operation, amount = check_matrix(size, count)
        else:
            operation = Operation(op, whole_number("root", root, least=0, most=count - 1))
            amount = parse_size("size", size)
        algorithm = check_algorithm(algorithm, op, count)
        if isinstance(algorithm, Schedule):
            operation = Operation(op, algorithm.root, algorithm.shares)
        if not isinstance(without, tuple) or without:
            operation = operation._replace(without=check_mechanisms(without))
        call = Call(
            operation,
            groups,
            algorithm,
            lockstep is not False and true_or_false("lockstep", lockstep),
        )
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
        """Adds a message from one GPU to another. It ends when the last byte has arrived.

        With a list of senders and a list of receivers, each pair sends `size`, and all advance
        together, as between two stages of a pipeline. Between the parts of a mixed cluster,
        `algorithm` may name the transport.
        """
        # A loop may add millions of sends, and this first test is by far the quicker one.
        are_numbers = type(src) is type(dst) is int or not (is_list(src) or is_list(dst))
        pairs = self._pair(src, dst) if are_numbers else self._pairs(src, dst)
        call = Call(
            _SEND, pairs, "auto" if algorithm == "auto" else check_algorithm(algorithm, SEND, 2)
        )
        return self._add(call, parse_size("size", size), after, start, tag)

    def __len__(self) -> int:
        return len(self._ops.call) + len(self._added)

    @property
    def notes(self) -> tuple[str, ...]:
        """What its ops rest on, if it was read from a trace."""
        return self._ops.notes

    def to_chakra(self, folder: FilePath) -> Path:
        """Writes a Chakra execution trace for each GPU into a folder, which `read_trace` reads."""
        from railsim.traces.chakra.writer import write_chakra

        return write_chakra(folder, self.columns())

    @classmethod
    def of(cls, ops: Ops) -> Self:
        """A workload that starts with these ops."""
        workload = cls(ops.name)
        workload._ops, workload._calls, workload._tags = ops, [*ops.calls], [*ops.tags]
        return workload

    def columns(self) -> Ops:
        """Its ops as they stand now. Later additions leave them as they are."""
        old, added = self._ops, np.array(self._added, np.float64).reshape(-1, 4).T
        self._ops = Ops(
            name=self.name,
            calls=tuple(self._calls),
            tags=tuple(self._tags),
            call=np.append(old.call, ints(added[0])),
            tag=np.append(old.tag, ints(added[1])),
            amount=np.append(old.amount, added[2]),
            start=np.append(old.start, added[3]),
            after=Ragged.from_lengths(
                np.append(
                    old.after.values, np.fromiter(chain.from_iterable(self._after), np.int64)
                ),
                np.append(old.after.lengths, ints([*map(len, self._after)])),
            ),
            notes=old.notes,
        )
        self._added, self._after = [], []
        return self._ops

    def _groups(self, name: str, given: object) -> Ints:
        """The GPUs as a matrix. Equal ones are one object, and a loop has them checked once."""
        plain: Hashable = given if isinstance(given, range) else None
        if isinstance(given, list | tuple) and {*map(type, given)} == {int}:
            plain = tuple(given)
        if plain in self._known_groups:
            return self._known_groups[plain]
        groups = _as_matrix(name, given)
        key = (groups.shape, groups.tobytes()) if plain is None else plain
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
        senders, receivers = indices("src", src, MAX_GPUS), indices("dst", dst, MAX_GPUS)
        if len(senders) != len(receivers) or not len(senders):
            raise InputError(
                f"src names {len(senders)} GPUs and dst {len(receivers)}. Name a receiver for each "
                "of one or more senders."
            )
        pairs = self._groups("src", np.column_stack([senders, receivers]))
        check_groups(pairs, "src or dst")
        return pairs

    def _add(self, call: Call, amount: float, after: After, start: float | str, tag: str) -> int:
        """Checks all that is left to check before it changes anything."""
        number = len(self)
        refuse_too_many(number + 1, "Merge ops that follow one another.")
        awaited, moment = _earlier_ops(after, number), parse_time("start", start)
        tag = string("tag", tag)
        key = (*signature(call), id(call.groups))
        is_new = key not in self._call_numbers
        if is_new and call.operation.op in OPERATIONS:
            check_groups(call.groups)
        references = self._references + len(awaited) + is_new * call.groups.size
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
        self._added.append((self._call_numbers[key], self._tag_numbers[tag], amount, moment))
        self._after.append(awaited)
        return number

    def __getstate__(self) -> dict[str, Any]:
        # Calls are known by their arrays' addresses, which a copy does not keep.
        return vars(self) | {"_call_numbers": {}}

    def _title(self) -> str:
        return f"{self.name}: {len(self):,} ops"

    def _facts(self) -> dict[str, str]:
        ops = self.columns()
        counts = pl.DataFrame({"kind": ops.kinds}).group_by("kind", maintain_order=True).len()
        return {"GPUs": f"{len(ops.gpus):,}"} | {kind: f"{n:,}" for kind, n in counts.iter_rows()}


def _as_matrix(name: str, given: object) -> Ints:
    """GPU numbers as a matrix: one row from a list, or the rows of a list of lists."""
    if isinstance(given, pl.DataFrame):
        given = given.to_numpy()
    if is_list(given) and not isinstance(given, range | np.ndarray):
        given = bounded_list(name, given, MAX_GPUS)
    rows = 1
    if isinstance(given, np.ndarray) and given.ndim == 2:
        given, rows = given.ravel(), len(given)
    elif isinstance(given, list) and given and is_list(given[0]):
        lists = [indices(name, row, MAX_GPUS) for row in given]
        if len({len(row) for row in lists}) > 1:
            raise InputError(f"The rows of {name} differ in length. Add an op for each length.")
        given, rows = np.concatenate(lists), len(lists)
    gpus = indices(name, given, MAX_GPUS)
    if not gpus.size:
        raise InputError(f"{name} names no GPU. Name those that take part.")
    return gpus.reshape(rows, -1)


def _earlier_ops(after: After, count: int) -> list[int]:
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
