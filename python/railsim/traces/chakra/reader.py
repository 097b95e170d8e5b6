"""Reads Chakra traces. Nodes wait for their `data_deps`, and those of one stream take turns."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from railsim._base.checks import indices, shown, whole_number
from railsim._base.columns import Ints, floats, ints
from railsim._base.errors import InputError
from railsim._base.files import errors_located_at
from railsim.formats.traces import chakra
from railsim.formats.traces.kernel_names import NCCL, communication_of
from railsim.formats.traces.rank import HOST, RECV, Group, Message, RankTrace, unsized_tag
from railsim.formats.traces.sources import GROUPS, Source, as_text
from railsim.hardware.catalogue import MAX_GPUS
from railsim.schedules.goals import SEND
from railsim.traces.chakra.own import OwnFiles
from railsim.traces.order import in_a_cycle, in_order, in_turn
from railsim.traces.trace import Trace
from railsim.workloads.ops import refuse_too_many

MAX_WAITS = 100_000_000
_OF_MEMORY = (chakra.MEMORY_LOAD, chakra.MEMORY_STORE)
_COMMUNICATION = (chakra.COMM_SEND, chakra.COMM_RECV, chakra.COMM_COLL)
_NO_PEERS = (
    "Some sends and receives have no comm_dst or comm_src. Chakra's converter drops the peers, so "
    "read the profiler's trace instead."
)


class _ListedGroup(msgspec.Struct):
    pg_name: str | int
    ranks: list[int]


_GROUPS = msgspec.json.Decoder(dict[str, list[int]] | list[_ListedGroup], strict=False)


class ChakraFiles:
    """The files of one trace. Groups are looked up last, as any of the files may define them."""

    def __init__(self) -> None:
        self._traces: list[RankTrace] = []
        self._members: dict[str, tuple[int, ...] | None] = {}
        self._own = OwnFiles()
        self._nodes = 0

    def add(self, source: Source) -> None:
        if source.kind == GROUPS:
            self._define(as_text(source.content))
            return
        messages = chakra.messages_in(source.content)
        metadata = chakra.attributes(next(messages))
        if "railsim_version" in metadata:
            self._own.add(source.path.name, metadata, self._counted(messages))
            return
        last = re.search(r"\.(\d{1,7})\.et", source.path.name, re.IGNORECASE)
        rank = int(last[1]) if last else source.named_rank
        if rank is None and (numbers := re.findall(r"\d{1,7}", source.path.name)):
            rank = int(numbers[-1])
        file = _File(rank, self._counted(messages))
        self._traces.append(file.trace(source.path.name))

    def as_written(self, name: str, dp: int | None) -> Trace | None:
        """The workload that railsim wrote, if these are its files."""
        if not self._own.files:
            return None
        if dp is not None or self._traces:
            raise InputError(
                "railsim wrote these files, and reads them back only as they are. Leave out dp and "
                "any other traces, or write the step of another plan."
            )
        return self._own.trace(name, self._members)

    def traces(self) -> list[RankTrace]:
        users: dict[str, dict[int, None]] = {}
        for trace in self._traces:
            for message in trace.messages:
                users.setdefault(message.group.name, {})[trace.rank or 0] = None
        members, notes = {"": None} | self._members, []
        for name in sorted(users.keys() - members.keys()):
            members[name] = tuple(sorted(users[name])) if len(self._traces) > 1 else None
            notes = [
                f"No file lists the ranks of some groups, such as {name!r}. Each is taken to be "
                "the ranks that use it, or all if there is one file. List them in comm_groups.json."
            ]
        groups = {name: Group(name, members[name]) for name in users}
        for name, ranks in users.items():
            if (listed := members[name]) and (outside := ranks.keys() - set(listed)):
                raise InputError(
                    f"Rank {min(outside)} uses group {name!r}, and is no member of it."
                )
        return [
            replace(
                trace,
                messages=[
                    one._replace(group=groups[one.group.name]) if one.group.name else one
                    for one in trace.messages
                ],
                notes=trace.notes + notes,
            )
            for trace in self._traces
        ]

    def _counted(self, nodes: Iterator[Any]) -> Iterator[Any]:
        for node in nodes:
            self._nodes += 1
            refuse_too_many(self._nodes, "Use fewer ranks or steps.")
            if node.type == chakra.METADATA or "process_group:init" in node.name:
                listing = re.search(r'\[\s*\{.*"pg_name".*\}\s*\]', node.inputs.values, re.DOTALL)
                if listing:
                    with errors_located_at(f"node {node.id}"):
                        self._define(listing[0])
            yield node

    def _define(self, text: str) -> None:
        """Takes ASTRA-sim's ranks by name, or PyTorch's list of groups. No ranks means all."""
        try:
            given = _GROUPS.decode(text)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f'not a list of groups ({error}). Write it as {{"1": [0, 1, 2, 3]}}.'
            ) from None
        named = given if isinstance(given, dict) else {str(g.pg_name): g.ranks for g in given}
        for name, listed in named.items():
            ranks = indices(f"group {name}", listed, MAX_GPUS).tolist()
            if len(set(ranks)) < len(ranks):
                raise InputError(f"{shown(f'group {name}', listed)} names a rank twice.")
            self._members[name] = tuple(ranks) or None


class _File:
    def __init__(self, rank: int | None, nodes: Iterator[Any]) -> None:
        self._rank = rank
        self._ids: list[int] = []
        self._micros: list[int] = []
        self._awaited: list[int] = []
        self._counts: list[int] = []
        self._lane: list[int] = []
        self._lanes: dict[tuple[bool, object], int] = {}
        """Whether each is on the host, and the thread or the stream whose nodes take turns."""
        self._tag: list[int] = []
        self._tags: dict[str, int] = {}
        self._messages: list[Message] = []
        self._notes: dict[str, None] = {}
        for node in nodes:
            self._add(node, chakra.attributes(node))
        if not self._ids:
            raise InputError("no nodes. Use a Chakra trace that is whole.")

    def trace(self, file: str) -> RankTrace:
        count, waits, lane = len(self._ids), self._waits(), ints(self._lane)
        if (cycle := in_a_cycle(waits, count)).size:
            some = ", ".join(str(self._ids[node]) for node in cycle[:8])
            raise InputError(f"the data_deps of node(s) {some} form a cycle. Remove one of them.")
        order = in_order(waits, count)
        has_stream = np.array([stream is not None for _, stream in self._lanes])
        queued = order[has_stream[lane[order]]]
        turn = np.argsort(order)
        return RankTrace(
            file,
            self._rank,
            floats(self._micros) * 1e-6,
            ints(self._tag),
            [*self._tags],
            np.hstack([waits, in_turn(queued, lane[queued])]),
            sorted(self._messages, key=lambda message: turn[message.node]),
            [*self._notes],
        )

    def _add(self, node: Any, facts: dict[str, Any]) -> None:
        on_host, kind, micros = facts.get("is_cpu_op"), node.type, node.duration_micros
        stream = facts.get("tid" if on_host or "stream" not in facts else "stream")
        tag = HOST if on_host else "compute" if stream is None else f"stream {stream}"
        if kind in _COMMUNICATION and not on_host:
            with errors_located_at(f"node {node.id}"):
                if message := self._message(node, facts):
                    self._messages.append(message)
                else:
                    tag = unsized_tag(NCCL)
        elif "stream" in facts and not on_host and (named := communication_of(node.name)):
            # The converter takes every kernel for compute, unless it has one of NCCL's two names.
            tag = unsized_tag(named)
        elif not micros and (kind in _OF_MEMORY or "num_ops" in facts):
            self._notes["Nodes with no duration_micros take no time, whatever their work."] = None
        if kind == chakra.COMP and stream is None and not on_host:
            self._notes["Compute that names no stream or tid is ordered by data_deps alone."] = None
        self._lane.append(self._lanes.setdefault((bool(on_host), stream), len(self._lanes)))
        self._tag.append(self._tags.setdefault(tag, len(self._tags)))
        self._ids.append(node.id)
        self._micros.append(micros)
        self._awaited += (awaited := node.data_deps)
        self._counts.append(len(awaited))
        if len(self._awaited) > MAX_WAITS:
            raise InputError(f"more than the limit of {MAX_WAITS:,} data_deps. Use fewer steps.")

    def _message(self, node: Any, facts: dict[str, Any]) -> Message | None:
        def count(name: str, most: int) -> int:
            return whole_number(name, facts.get(name, 0), least=0, most=most)

        place, size = f"node {node.id}", count("comm_size", 2**62)
        if node.type == chakra.COMM_COLL:
            op = chakra.COLLECTIVES[count("comm_type", len(chakra.COLLECTIVES) - 1)]
            if op == "all_to_all" and "SendRecv" in node.name and node.duration_micros and not size:
                # This is what the converter makes of a batch of sends and receives.
                self._notes[_NO_PEERS] = None
                return None
            if op != "barrier" and "comm_size" not in facts:
                self._notes["Collectives with no comm_size are timed as empty ones."] = None
            group = Group(str(facts.get("pg_name", "")))
            op = "all_reduce" if op == "barrier" else op
            return Message(len(self._ids), op, size, place, group, is_shard=op == "all_gather")
        op, key = (SEND, "comm_dst") if node.type == chakra.COMM_SEND else (RECV, "comm_src")
        if key not in facts:
            if not node.duration_micros:
                raise InputError(f"a {op} has no {key}, and no time. Give it the peer's rank.")
            self._notes[_NO_PEERS] = None
            return None
        if (peer := count(key, MAX_GPUS - 1)) == (self._rank or 0):
            raise InputError(f"{key}={peer} is this rank. Name the file after its own rank.")
        channel = whole_number("comm_tag", facts.get("comm_tag", 0), least=-(2**63))
        return Message(len(self._ids), op, size, place, peer=peer, channel=channel)

    def _waits(self) -> Ints:
        ids, awaited = np.array(self._ids, np.uint64), np.array(self._awaited, np.uint64)
        by_id = np.argsort(ids, kind="stable")
        if (twice := ids[by_id][1:][np.diff(ids[by_id]) == 0]).size:
            raise InputError(f"two nodes have the id {twice[0]}. Give each its own.")
        later = np.repeat(np.arange(len(ids)), self._counts)
        earlier = by_id[np.searchsorted(ids[by_id], awaited).clip(max=len(ids) - 1)]
        if (lost := np.flatnonzero(ids[earlier] != awaited)).size:
            raise InputError(
                f"node {ids[later[lost[0]]]} waits for node {awaited[lost[0]]}, which is not in "
                "the file. It may be truncated: copy it again."
            )
        return np.array([later, earlier])
