"""Reads Chakra traces. A node waits for its `data_deps`, and a stream runs its nodes in order."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from railsim._base.checks import indices, shown, whole_number
from railsim._base.columns import floats, ints
from railsim._base.errors import InputError
from railsim._base.files import errors_located_at
from railsim.formats.traces import chakra
from railsim.formats.traces.kernel_names import NCCL, communication_of
from railsim.formats.traces.rank import (
    HOST,
    RECV,
    NodeWaits,
    RankTrace,
    TracedGroup,
    TracedMessage,
    unsized_tag,
)
from railsim.formats.traces.sources import GROUPS, TraceFile, as_text
from railsim.hardware.catalogue import MAX_GPUS
from railsim.schedules.goals import SEND
from railsim.traces.chakra.round_trip import RailsimChakraFiles
from railsim.traces.order import nodes_in_a_cycle, queue_waits, topological_order
from railsim.traces.trace import Trace
from railsim.workloads.ops import refuse_too_many_ops

MAX_WAITS = 100_000_000
_MEMORY_NODES = (chakra.MEMORY_LOAD, chakra.MEMORY_STORE)
_COMMUNICATION_NODES = (chakra.COMM_SEND, chakra.COMM_RECV, chakra.COMM_COLL)
_NO_PEERS = (
    "Some sends and receives have no comm_dst or comm_src. Chakra's converter drops the peers, so "
    "read the profiler's trace instead."
)


class _ListedGroup(msgspec.Struct):
    pg_name: str | int
    ranks: list[int]


_GROUPS_DECODER = msgspec.json.Decoder(dict[str, list[int]] | list[_ListedGroup], strict=False)


class ChakraFiles:
    """Collects the files of one trace. Groups are resolved last, as any file may define them."""

    def __init__(self) -> None:
        self._traces: list[RankTrace] = []
        self._members: dict[str, tuple[int, ...] | None] = {}
        self._railsim_files = RailsimChakraFiles()
        self._n_nodes = 0

    def add(self, source: TraceFile) -> None:
        if source.kind == GROUPS:
            self._define_groups(as_text(source.content))
            return
        messages = chakra.messages_in(source.content)
        metadata = chakra.attributes(next(messages))
        if "railsim_version" in metadata:
            self._railsim_files.add(source.path.name, metadata, self._scanned(messages))
            return
        file = _ChakraRankFile(_rank_of_file(source), self._scanned(messages))
        self._traces.append(file.trace(source.path.name))

    def written_by_railsim(self, name: str, dp: int | None) -> Trace | None:
        """Returns the workload if railsim wrote the files, or None if another tool did."""
        if not self._railsim_files.files:
            return None
        if dp is not None or self._traces:
            raise InputError(
                "railsim wrote these files, and can only read them back unchanged. Leave out dp "
                "and any other traces. For more replicas, write the step of another plan."
            )
        return self._railsim_files.trace(name, self._members)

    def traces(self) -> list[RankTrace]:
        """Returns the trace of each rank, with the members of every group filled in."""
        ranks_using: dict[str, set[int]] = {}
        for trace in self._traces:
            for message in trace.messages:
                ranks_using.setdefault(message.group.name, set()).add(trace.rank or 0)
        members = {"": None} | self._members
        notes = []
        for name in sorted(ranks_using.keys() - members.keys()):
            members[name] = tuple(sorted(ranks_using[name])) if len(self._traces) > 1 else None
            notes = [
                f"No file lists the ranks of some groups, such as {name!r}. Such a group is taken "
                "to be the ranks that use it, or all ranks if there is only one file. List the "
                "groups in comm_groups.json."
            ]
        for name, ranks in ranks_using.items():
            if (listed := members[name]) and (outsiders := ranks - set(listed)):
                raise InputError(
                    f"Rank {min(outsiders)} uses group {name!r}, but is not a member of it."
                )
        groups = {name: TracedGroup(name, members[name]) for name in ranks_using}

        def with_members(message: TracedMessage) -> TracedMessage:
            name = message.group.name
            return message._replace(group=groups[name]) if name else message

        return [
            replace(trace, messages=[*map(with_members, trace.messages)], notes=trace.notes + notes)
            for trace in self._traces
        ]

    def _scanned(self, nodes: Iterator[Any]) -> Iterator[Any]:
        """Yields the nodes, while counting them and picking up any groups that they define."""
        for node in nodes:
            self._n_nodes += 1
            refuse_too_many_ops(self._n_nodes, "Use fewer ranks or steps.")
            if node.type == chakra.METADATA or "process_group:init" in node.name:
                listing = re.search(r'\[\s*\{.*"pg_name".*\}\s*\]', node.inputs.values, re.DOTALL)
                if listing:
                    with errors_located_at(f"node {node.id}"):
                        self._define_groups(listing[0])
            yield node

    def _define_groups(self, text: str) -> None:
        """Reads groups from JSON: ASTRA-sim's ranks by group name, or PyTorch's list of groups.

        A group that lists no ranks has all ranks.
        """
        try:
            groups = _GROUPS_DECODER.decode(text)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f'not a list of groups ({error}). Write it as {{"1": [0, 1, 2, 3]}}.'
            ) from None
        if isinstance(groups, list):
            groups = {str(group.pg_name): group.ranks for group in groups}
        for name, listed in groups.items():
            ranks = indices(f"group {name}", listed, MAX_GPUS).tolist()
            if len(set(ranks)) < len(ranks):
                raise InputError(f"{shown(f'group {name}', listed)} names a rank twice.")
            self._members[name] = tuple(ranks) or None


def _rank_of_file(source: TraceFile) -> int | None:
    """Finds the rank in a name such as job.3.et or rank3.et, or takes the name's last number."""
    if found := re.search(r"\.(?P<rank>\d{1,7})\.et", source.path.name, re.IGNORECASE):
        return int(found["rank"])
    if source.rank_in_name is not None:
        return source.rank_in_name
    numbers = re.findall(r"\d{1,7}", source.path.name)
    return int(numbers[-1]) if numbers else None


class _NodeQueue(NamedTuple):
    """A host thread or a GPU stream, which runs its nodes one after another."""

    on_host: bool
    stream: object
    """The id of the thread or the stream. Nodes with None here are in no queue."""


class _ChakraRankFile:
    """The nodes of one rank's file, for a trace that another tool wrote."""

    def __init__(self, rank: int | None, nodes: Iterator[Any]) -> None:
        self._rank = rank
        self._ids: list[int] = []
        self._microseconds: list[int] = []
        self._data_deps: list[int] = []
        self._n_data_deps: list[int] = []
        self._queue: list[int] = []
        self._queue_numbers: dict[_NodeQueue, int] = {}
        self._tag: list[int] = []
        self._tag_numbers: dict[str, int] = {}
        self._messages: list[TracedMessage] = []
        self._notes: dict[str, None] = {}
        for node in nodes:
            self._add(node, chakra.attributes(node))
        if not self._ids:
            raise InputError("no nodes. Use a complete Chakra trace.")

    def trace(self, file: str) -> RankTrace:
        n_nodes = len(self._ids)
        waits = self._waits()
        if (cycle := nodes_in_a_cycle(waits, n_nodes)).size:
            ids = ", ".join(str(self._ids[node]) for node in cycle[:8])
            raise InputError(f"the data_deps of node(s) {ids} form a cycle. Remove one of them.")
        order = topological_order(waits, n_nodes)
        queue = ints(self._queue)
        has_stream = np.array([key.stream is not None for key in self._queue_numbers])
        queued = order[has_stream[queue[order]]]
        position = np.argsort(order)
        return RankTrace(
            file=file,
            rank=self._rank,
            seconds=floats(self._microseconds) * 1e-6,
            tag=ints(self._tag),
            tags=[*self._tag_numbers],
            waits=NodeWaits.joined([waits, queue_waits(queued, queue[queued])]),
            messages=sorted(self._messages, key=lambda message: position[message.node]),
            notes=[*self._notes],
        )

    def _add(self, node: Any, attributes: dict[str, Any]) -> None:
        on_host = bool(attributes.get("is_cpu_op"))
        kind = node.type
        microseconds = node.duration_micros
        stream = attributes.get("tid" if on_host or "stream" not in attributes else "stream")
        if on_host:
            tag = HOST
        elif stream is None:
            tag = "compute"
        else:
            tag = f"stream {stream}"
        if kind in _COMMUNICATION_NODES and not on_host:
            with errors_located_at(f"node {node.id}"):
                if message := self._message(node, attributes):
                    self._messages.append(message)
                else:
                    tag = unsized_tag(NCCL)
        elif "stream" in attributes and not on_host and (kernel := communication_of(node.name)):
            # Chakra's converter marks a kernel as compute unless it has one of NCCL's two names.
            tag = unsized_tag(kernel)
        elif not microseconds and (kind in _MEMORY_NODES or "num_ops" in attributes):
            self._notes["Nodes with no duration_micros take no time, whatever their work."] = None
        if kind == chakra.COMP and stream is None and not on_host:
            self._notes["Compute that names no stream or tid is ordered by data_deps alone."] = None
        queue = _NodeQueue(on_host, stream)
        self._queue.append(self._queue_numbers.setdefault(queue, len(self._queue_numbers)))
        self._tag.append(self._tag_numbers.setdefault(tag, len(self._tag_numbers)))
        self._ids.append(node.id)
        self._microseconds.append(microseconds)
        data_deps = node.data_deps
        self._data_deps += data_deps
        self._n_data_deps.append(len(data_deps))
        if len(self._data_deps) > MAX_WAITS:
            raise InputError(f"more than the limit of {MAX_WAITS:,} data_deps. Use fewer steps.")

    def _message(self, node: Any, attributes: dict[str, Any]) -> TracedMessage | None:
        """Reads a communication node. Returns None for sends and receives that lack their peers."""

        def count(name: str, most: int) -> int:
            return whole_number(name, attributes.get(name, 0), least=0, most=most)

        location = f"node {node.id}"
        size = count("comm_size", 2**62)
        if node.type == chakra.COMM_COLL:
            op = chakra.COLLECTIVES[count("comm_type", len(chakra.COLLECTIVES) - 1)]
            if op == "all_to_all" and "SendRecv" in node.name and node.duration_micros and not size:
                # Chakra's converter turns a batch of sends and receives into such a node.
                self._notes[_NO_PEERS] = None
                return None
            if op != "barrier" and "comm_size" not in attributes:
                self._notes["Collectives with no comm_size are timed as empty ones."] = None
            group = TracedGroup(str(attributes.get("pg_name", "")))
            op = "all_reduce" if op == "barrier" else op
            return TracedMessage(
                len(self._ids), op, size, location, group, is_shard=op == "all_gather"
            )
        op = SEND if node.type == chakra.COMM_SEND else RECV
        peer_key = "comm_dst" if op == SEND else "comm_src"
        if peer_key not in attributes:
            if not node.duration_micros:
                raise InputError(f"a {op} has no {peer_key}, and no time. Give it the peer's rank.")
            self._notes[_NO_PEERS] = None
            return None
        if (peer := count(peer_key, MAX_GPUS - 1)) == (self._rank or 0):
            raise InputError(
                f"{peer_key}={peer} is the file's own rank. Put the right rank in the file's name."
            )
        channel = whole_number("comm_tag", attributes.get("comm_tag", 0), least=-(2**63))
        return TracedMessage(len(self._ids), op, size, location, peer=peer, channel=channel)

    def _waits(self) -> NodeWaits:
        """Turns the `data_deps`, which name nodes by their ids, into waits between node indices."""
        ids = np.array(self._ids, np.uint64)
        awaited_ids = np.array(self._data_deps, np.uint64)
        by_id = np.argsort(ids, kind="stable")
        sorted_ids = ids[by_id]
        if (repeated := sorted_ids[1:][np.diff(sorted_ids) == 0]).size:
            raise InputError(f"two nodes have the id {repeated[0]}. Give each node a different id.")
        waiting = np.repeat(np.arange(len(ids)), self._n_data_deps)
        awaited = by_id[np.searchsorted(sorted_ids, awaited_ids).clip(max=len(ids) - 1)]
        if (missing := np.flatnonzero(ids[awaited] != awaited_ids)).size:
            raise InputError(
                f"node {ids[waiting[missing[0]]]} waits for node {awaited_ids[missing[0]]}, which "
                "is not in the file. The file may be truncated, so copy it again."
            )
        return NodeWaits(waiting, awaited)
