"""Writes a workload as Chakra traces. An op becomes a node of the same id on each of its GPUs.

Other tools need only the standard fields. Attributes whose names start with `railsim_` add what the
standard fields cannot express, so that `round_trip.py` can read the same ops back.
"""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import proto

from railsim._base.columns import Bools, Ints, Ragged
from railsim._base.errors import InputError, TooLargeError
from railsim._base.files import FilePath, as_path, write_atomically
from railsim.formats.traces import chakra
from railsim.formats.traces.rank import NodeWaits
from railsim.formats.traces.sources import MAX_FILES
from railsim.schedules.goals import SEND
from railsim.traces.chakra.round_trip import options_as_json, standard_amount
from railsim.traces.order import topological_order
from railsim.workloads.ops import COMPUTE, MAX_OPS, Ops

_SCHEMA = "1.0.2-chakra.0.0.4"


def write_chakra(path: FilePath, ops: Ops) -> Path:
    """Writes a file for each GPU and comm_groups.json into a folder, and returns the folder."""
    folder = as_path(path)
    stem = re.sub(r"[^\w-]+", "_", ops.name)[:80] or "workload"
    _check_writable(ops)
    names = {gpu: f"{stem}.{gpu}.et" for gpu in ops.gpus.tolist()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        others = sorted({file.name for file in folder.glob("*.et")} - {*names.values()})
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Name a folder.") from None
    if others:
        raise InputError(f"{path} holds another trace, with {others[0]}. Use an empty folder.")
    writer = _ChakraWriter(ops)
    for gpu, name in names.items():
        write_atomically(folder / name, writer.file_of(gpu))
    write_atomically(folder / "comm_groups.json", json.dumps(writer.groups))
    return folder


def _check_writable(ops: Ops) -> None:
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
                "collective that switches some off. Leave out without= in that collective."
            )
    if ops.amount.max() >= 2**62 or ops.amount[ops.computes].max(initial=0) >= 2**62 / 1e6:
        raise InputError(f"{ops.name} has an op too large for Chakra's 64 bits. Split it.")


class _ChakraWriter:
    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        # Every rank must issue its collectives in the same order.
        self._order = topological_order(
            NodeWaits(ops.after.row_of_value, ops.after.values), len(ops)
        )
        gpus_by_call = ops.gpus_by_call
        self._calls_of = Ragged.grouped(
            gpus_by_call.values, gpus_by_call.row_of_value, int(ops.gpus.max()) + 1
        )
        self._group_names: dict[tuple[int, ...], str] = {}
        self._shared_nodes: dict[bytes, list[tuple[int, bytes]]] = {}
        """Each op's call and serialized node, cached for all GPUs that have the same calls."""

    @property
    def groups(self) -> dict[str, tuple[int, ...]]:
        return {name: ranks for ranks, name in self._group_names.items()}

    def file_of(self, gpu: int) -> bytes:
        """Returns the content of one GPU's file."""
        calls = np.unique(self._calls_of[gpu])
        out = io.BytesIO()
        specific = {call: self._gpu_specific_fields(call, gpu) for call in calls.tolist()}
        kinds = (calls.tobytes(), *(part.type for part in specific.values()))
        if (key := repr(kinds).encode()) not in self._shared_nodes:
            self._shared_nodes[key] = [*self._shared_fields(specific)]
        metadata = chakra.encode_attributes(
            schema=_SCHEMA,
            railsim_version=chakra.RAILSIM_VERSION,
            railsim_gpu=gpu,
            railsim_gpus=len(self._ops.gpus),
            railsim_nodes=len(self._shared_nodes[key]),
        )
        proto.serialize_length_prefixed(chakra.GlobalMetadata(version=_SCHEMA, attr=metadata), out)
        parts = {call: part.SerializeToString() for call, part in specific.items()}
        for call, shared in self._shared_nodes[key]:
            # Protobuf parses two concatenated messages as one message with the fields of both.
            proto.serialize_length_prefixed(chakra.Node.FromString(shared + parts[call]), out)
        return out.getvalue()

    def _gpu_specific_fields(self, number: int, gpu: int) -> Any:
        """Returns the fields that a call's nodes have on this GPU: the type, and group or peers."""
        operation = self._ops.calls[number].operation
        groups = self._ops.calls[number].groups
        if operation.op == COMPUTE.op:
            return chakra.Node(type=chakra.COMP, attr=chakra.encode_attributes(is_cpu_op=False))
        row, rank_in_group = np.argwhere(groups == gpu)[0]
        ranks = tuple(groups[row].tolist())
        if operation.op == SEND:
            ends = chakra.encode_attributes(is_cpu_op=False, comm_src=ranks[0], comm_dst=ranks[1])
            return chakra.Node(
                type=chakra.COMM_SEND if rank_in_group == 0 else chakra.COMM_RECV, attr=ends
            )
        # Names start at 1, because ASTRA-sim reserves 0 for the group of all ranks.
        name = self._group_names.setdefault(ranks, str(len(self._group_names) + 1))
        kind = chakra.COLLECTIVES.index(operation.op)
        attributes = chakra.encode_attributes(is_cpu_op=False, comm_type=kind, pg_name=name)
        return chakra.Node(type=chakra.COMM_COLL, attr=attributes)

    def _shared_fields(self, specific: dict[int, Any]) -> Iterator[tuple[int, bytes]]:
        """Yields the call of each op on a GPU, with the fields that do not depend on the GPU."""
        ops = self._ops
        calls_described = set[int]()
        is_here = np.isin(ops.call, [*specific])
        for op in self._order[is_here[self._order]].tolist():
            number = int(ops.call[op])
            call = ops.calls[number]
            amount = float(ops.amount[op])
            awaited = ops.after[op]
            awaited_here = awaited[is_here[awaited]]
            awaited_elsewhere = awaited[~is_here[awaited]]
            standard = standard_amount(call.operation.op, call.groups.shape[1], amount)
            node = chakra.Node(id=op, name=ops.tags[ops.tag[op]], data_deps=awaited_here.tolist())
            attributes: dict[str, Any] = {"railsim_amount": amount, "railsim_call": number}
            if call.operation.op == COMPUTE.op:
                node.duration_micros = standard
            else:
                attributes["comm_size"] = standard
            if call.operation.op == SEND:
                attributes["comm_tag"] = op
            if awaited_elsewhere.size:
                attributes["railsim_after"] = " ".join(map(str, awaited_elsewhere))
                if specific[number].type != chakra.COMM_RECV:
                    node.data_deps.extend(
                        self._local_substitutes(awaited_elsewhere, is_here, awaited_here)
                    )
            if ops.start[op]:
                attributes["railsim_start"] = float(ops.start[op])
            if number not in calls_described and (options := options_as_json(call)):
                attributes["railsim_options"] = options
            calls_described.add(number)
            node.attr.extend(chakra.encode_attributes(**attributes))
            yield number, node.SerializeToString()

    def _local_substitutes(
        self, awaited_elsewhere: Ints, is_here: Bools, awaited_here: Ints
    ) -> list[int]:
        """Returns the ops on this GPU that the awaited ops on other GPUs themselves wait for.

        A Chakra node cannot wait for a node of another GPU, so it waits for these ops instead.
        """
        awaited = self._ops.after.take(awaited_elsewhere).values
        substitutes: list[int] = np.setdiff1d(awaited[is_here[awaited]], awaited_here).tolist()
        return substitutes
