"""Writes a workload as Chakra traces. An op is a node, of the same id, on each of its GPUs.

Other tools need only the standard fields. Attributes named `railsim_` add what those cannot say,
so that `own.py` reads the same ops back.
"""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import proto

from railsim._base.columns import Ints, Ragged
from railsim._base.errors import InputError, TooLargeError
from railsim._base.files import FilePath, as_path, write_atomically
from railsim.formats.traces import chakra
from railsim.formats.traces.sources import MAX_FILES
from railsim.schedules.goals import SEND
from railsim.traces.chakra.own import rounded, unusual
from railsim.traces.order import in_order
from railsim.workloads.ops import COMPUTE, MAX_OPS, Ops

_SCHEMA = "1.0.2-chakra.0.0.4"


def write_chakra(path: FilePath, ops: Ops) -> Path:
    folder, stem = as_path(path), re.sub(r"[^\w-]+", "_", ops.name)[:80] or "workload"
    _check(ops)
    names = {gpu: f"{stem}.{gpu}.et" for gpu in ops.gpus.tolist()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        others = sorted({file.name for file in folder.glob("*.et")} - {*names.values()})
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Name a folder.") from None
    if others:
        raise InputError(f"{path} holds another trace, with {others[0]}. Use an empty folder.")
    writer = _Writer(ops)
    for gpu, name in names.items():
        write_atomically(folder / name, writer.file_of(gpu))
    write_atomically(folder / "comm_groups.json", json.dumps(writer.groups))
    return folder


def _check(ops: Ops) -> None:
    if not len(ops):
        raise InputError(f"{ops.name} has no ops to write. Add some.")
    nodes = int(ops.gpus_by_call.lengths[ops.call].sum())
    if nodes > MAX_OPS or len(ops.gpus) >= MAX_FILES:
        raise TooLargeError(
            f"{ops.name} would be {nodes:,} nodes in {len(ops.gpus):,} files, past the limits of "
            f"{MAX_OPS:,} and {MAX_FILES:,}. Use fewer replicas or microbatches."
        )
    for call in ops.calls:
        if call.operation.op == "send_recv" or not isinstance(call.algorithm, str):
            raise InputError(
                f"Chakra has no node for a send_recv, or for a schedule of your own, and "
                f"{ops.name} has one. Write it as sends."
            )
        if call.operation.without:
            raise InputError(
                f"Chakra cannot say which mechanisms are switched off, and {ops.name} has a "
                "collective with some. Leave out without."
            )
    if ops.amount.max() >= 2**62 or ops.amount[ops.computes].max(initial=0) >= 2**62 / 1e6:
        raise InputError(f"{ops.name} has an op too large for Chakra's 64 bits. Split it.")


class _Writer:
    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        # Every rank must issue its collectives in one order.
        self._order = in_order(np.array([ops.after.row_of_value, ops.after.values]), len(ops))
        named = ops.gpus_by_call
        self._calls_of = Ragged.grouped(named.values, named.row_of_value, int(ops.gpus.max()) + 1)
        self._names: dict[tuple[int, ...], str] = {}
        self._nodes: dict[bytes, list[tuple[int, bytes]]] = {}
        """For the GPUs that have the same calls: each op's call, and what its nodes share."""

    @property
    def groups(self) -> dict[str, tuple[int, ...]]:
        return {name: ranks for ranks, name in self._names.items()}

    def file_of(self, gpu: int) -> bytes:
        calls, out = np.unique(self._calls_of[gpu]), io.BytesIO()
        own = {call: self._own_part(call, gpu) for call in calls.tolist()}
        kinds = (calls.tobytes(), *(part.type for part in own.values()))
        if (key := repr(kinds).encode()) not in self._nodes:
            self._nodes[key] = [*self._shared_parts(own)]
        about = chakra.encoded(
            schema=_SCHEMA,
            railsim_version=chakra.OWN_VERSION,
            railsim_gpu=gpu,
            railsim_gpus=len(self._ops.gpus),
            railsim_nodes=len(self._nodes[key]),
        )
        proto.serialize_length_prefixed(chakra.GlobalMetadata(version=_SCHEMA, attr=about), out)
        parts = {call: part.SerializeToString() for call, part in own.items()}
        for call, shared in self._nodes[key]:
            # Two messages end to end are read as one that has the fields of both.
            proto.serialize_length_prefixed(chakra.Node.FromString(shared + parts[call]), out)
        return out.getvalue()

    def _own_part(self, number: int, gpu: int) -> Any:
        """What all nodes of a call have on this GPU: their type, and their group or peer."""
        operation, groups, _, _ = self._ops.calls[number]
        if operation.op == COMPUTE.op:
            return chakra.Node(type=chakra.COMP, attr=chakra.encoded(is_cpu_op=False))
        row, place = np.argwhere(groups == gpu)[0]
        ranks = tuple(groups[row].tolist())
        if operation.op == SEND:
            ends = chakra.encoded(is_cpu_op=False, comm_src=ranks[0], comm_dst=ranks[1])
            return chakra.Node(type=chakra.COMM_RECV if place else chakra.COMM_SEND, attr=ends)
        # ASTRA-sim keeps the name 0 for all ranks.
        name = self._names.setdefault(ranks, str(len(self._names) + 1))
        kind = chakra.COLLECTIVES.index(operation.op)
        facts = chakra.encoded(is_cpu_op=False, comm_type=kind, pg_name=name)
        return chakra.Node(type=chakra.COMM_COLL, attr=facts)

    def _shared_parts(self, own: dict[int, Any]) -> Iterator[tuple[int, bytes]]:
        ops, described = self._ops, set[int]()
        is_here = np.isin(ops.call, [*own])
        for op in self._order[is_here[self._order]].tolist():
            number, amount = int(ops.call[op]), float(ops.amount[op])
            call, awaited = ops.calls[number], ops.after[op]
            here, elsewhere = awaited[is_here[awaited]], awaited[~is_here[awaited]]
            standard = rounded(call.operation.op, call.groups.shape[1], amount)
            node = chakra.Node(id=op, name=ops.tags[ops.tag[op]], data_deps=here.tolist())
            facts: dict[str, Any] = {"railsim_amount": amount, "railsim_call": number}
            if call.operation.op == COMPUTE.op:
                node.duration_micros = standard
            else:
                facts["comm_size"] = standard
            if call.operation.op == SEND:
                facts["comm_tag"] = op
            if elsewhere.size:
                facts["railsim_after"] = " ".join(map(str, elsewhere))
                if own[number].type != chakra.COMM_RECV:
                    node.data_deps.extend(self._behind(elsewhere, is_here, here))
            if ops.start[op]:
                facts["railsim_start"] = float(ops.start[op])
            if number not in described and (options := unusual(call)):
                facts["railsim_options"] = options
            described.add(number)
            node.attr.extend(chakra.encoded(**facts))
            yield number, node.SerializeToString()

    def _behind(self, elsewhere: Ints, is_here: Any, here: Ints) -> list[int]:
        """A node cannot wait for another GPU's, so it waits for what that one awaits here."""
        awaited = self._ops.after.take(elsewhere).values
        behind: list[int] = np.setdiff1d(awaited[is_here[awaited]], here).tolist()
        return behind
