"""Says what each NCCL kernel did, from its own args or from the host's call that launched it."""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from typing import Any

import msgspec

from railsim._base.checks import shown, whole
from railsim._base.columns import Floats, floats
from railsim._base.errors import InputError
from railsim._base.files import located
from railsim.formats.traces.kineto import MICROSECOND, Event, Events
from railsim.formats.traces.rank import RECV, Group, Message
from railsim.hardware.catalogue import MAX_GPUS
from railsim.schedules.goals import SEND

# Longer names come first, as they hold the shorter ones.
_OPS = {"allreduce": "all_reduce", "reducescatter": "reduce_scatter", "allgather": "all_gather"}
_OPS |= {"alltoall": "all_to_all", "barrier": "all_reduce", "sendrecv": "", "send": SEND}
_OPS |= {op: op for op in (RECV, "broadcast", "reduce", "gather", "scatter")}
_TYPES = {
    1: "byte char signedchar unsignedchar bool int8 uint8",
    2: "half bfloat16 float16 short shortint int16",
    4: "float float32 int int32 unsignedint uint32",
    8: "double float64 long longint longlong int64 uint64 complexfloat",
}
_WIDTHS = {name: width for width, names in _TYPES.items() for name in names.split()}
_PEER = re.compile(r"nccl:(?:send|recv) (\d{1,7}) ?(?:->|<-) ?(\d{1,7})")
# NCCL's buffer for a peer. A larger send cannot end until the receiver takes from it.
_BUFFER = 4 * 2**20
_MAX_NUMBERS = 2**60
_ARGUMENTS = msgspec.json.Decoder(dict[str, Any])
_HOW = "Record with record_shapes=True, or with PyTorch 2.3 or later."

Facts = dict[str, Any]


class Calls:
    def __init__(self, events: Events, rank: int) -> None:
        self._events, self._rank, self._world = events, rank, events.job.world_size
        self.notes: list[str] = []
        self._by_thread: dict[tuple[object, str], list[Event]] = defaultdict(list)
        for event in events.communication:
            self._by_thread[event.tid, event.name[:4]].append(event)
        config = events.job.pg_config
        listed = config if isinstance(config, list) else []
        self._members = {str(group.pg_name): group.ranks for group in listed}
        self._groups: dict[tuple[object, ...], Group] = {}

    def messages(self) -> list[Message]:
        """A kernel of which too little is known has none, and so keeps its recorded time."""
        found, unknown = list[Message](), []
        for node, calls in self._calls_by_kernel().items():
            kernel, launch = self._events.nccl_kernels[node]
            with located(kernel.place):
                own = kernel.arguments(_ARGUMENTS) if len(calls) < 2 else {}
                each = [self._facts_at(call) for call in calls or [launch or kernel]]
                messages = [self._message(node, kernel, facts | own) for facts in each]
            if all(messages):
                found += filter(None, messages)
            else:
                unknown.append(kernel)
        if unknown and not found:
            raise InputError(f"{unknown[0].place} has no size or peer, nor has any other. {_HOW}")
        if unknown:
            self._note(
                f"NCCL kernels with no size or peer, {len(unknown):,} in all, keep their recorded "
                f"time on every network. {_HOW}"
            )
        return found

    def _calls_by_kernel(self) -> dict[int, list[Event]]:
        """The `nccl:` calls of each kernel, in order of issue. A batch of sends has several."""
        kernels, issued = self._events.nccl_kernels, self._events.gpu.issued
        around = {
            node: launch and self._around(launch, "nccl") for node, (_, launch) in kernels.items()
        }
        taken = {id(call) for call in around.values()}
        spare = [
            e for e in self._events.communication if e.name[:5] == "nccl:" and id(e) not in taken
        ]
        found, used = {}, 0
        for node in sorted(kernels, key=issued.__getitem__):
            (kernel, launch), call = kernels[node], around[node]
            until = max(used, bisect_right(spare, (launch or kernel).ts, key=_start))
            if launch is None:
                # Calls and kernels come in the same order.
                until = min(until, used + 1)
            waiting, used = spare[used:until], until
            if call and call.name != "nccl:coalesced":
                found[node] = [call]
            else:
                found[node] = [one for one in waiting if _PEER.match(one.name)] or waiting[-1:]
        return found

    def _around(self, inner: Event, prefix: str) -> Event | None:
        """The latest call of a kind on the same thread, if it has not yet returned."""
        calls = self._by_thread.get((inner.tid, prefix), [])
        place = bisect_right(calls, inner.ts, key=_start)
        return (
            calls[place - 1]
            if place and inner.ts <= calls[place - 1].ts + calls[place - 1].dur
            else None
        )

    def _facts_at(self, call: Event) -> Facts:
        facts: Facts = {}
        if record := self._around(call, "reco"):
            facts |= record.arguments(_ARGUMENTS) | {"Input Dims": None}
        if (outer := self._around(call, "c10d")) and outer.name.endswith("_base_"):
            facts["buffers"] = outer.arguments(_ARGUMENTS).get("Input Dims")
        if call.name.startswith("nccl:"):
            facts |= call.arguments(_ARGUMENTS) | {"call": call.name}
        return facts

    def _message(self, node: int, kernel: Event, facts: Facts) -> Message | None:
        names = (facts.get("Collective name"), facts.get("call"), kernel.name.partition("(")[0])
        op = next(filter(None, map(_operation, names)), None)
        size = _size(facts, "barrier" in str(names[:2]))
        if op is None or size is None:
            return None
        group = self._group(op, facts)
        end = float(self._events.gpu.end[node]) * MICROSECOND
        message = Message(node, op, size, kernel.place, group, op == "all_gather", end=end)
        if op in (SEND, RECV):
            peer = self._peer(op, facts, group)
            return None if peer is None else message._replace(peer=peer, blocks=size > _BUFFER)
        if op == "all_to_all":
            return message._replace(
                splits=_splits(facts, size, len(group.ranks or ()) or self._world)
            )
        return message

    def _group(self, op: str, facts: Facts) -> Group:
        size = _count(facts, "Group size") or _size_from_buffers(op, facts)
        texts = ("Process Group Name", "Process Group Ranks", "Process Group Description")
        name, listed, label = (str(facts.get(key, "")) for key in texts)
        if (key := (name, listed, size)) not in self._groups:
            ranks = self._ranks(name, listed, size)
            if ranks and (
                self._rank not in ranks or len(set(ranks)) < len(ranks) or min(ranks) < 0
            ):
                raise InputError(f"{shown('its group', ranks)} must hold rank {self._rank} once.")
            is_all = ranks is None or ranks == [*range(self._world or 0)]
            label = "" if label == "undefined" else label
            self._groups[key] = Group(name, None if is_all else tuple(ranks or ()), label)
        return self._groups[key]

    def _ranks(self, name: str, listed: str, size: int | None) -> list[int] | None:
        if members := self._members.get(name):
            return members
        ranks = [int(rank) for rank in re.findall(r"\d{1,7}", listed)]
        if ranks and "..." not in listed:
            return ranks
        if size is None:
            self._note(
                "Collectives with no process group are taken to be over all ranks. PyTorch 2.3 "
                "and later record the groups."
            )
        if size is None or size == self._world:
            return None
        whole("Group size", size, most=self._world or MAX_GPUS)
        if len(ranks) > 1:
            # The profiler cuts a long list short.
            return [ranks[0] + (ranks[1] - ranks[0]) * place for place in range(size)]
        self._note(
            f"The members of a group of {size} are not recorded, and are taken to be consecutive "
            "ranks. PyTorch 2.3 and later record them."
        )
        return [self._rank // size * size + place for place in range(size)]

    def _peer(self, op: str, facts: Facts, group: Group) -> int | None:
        """Peers are recorded by their place in the group."""
        place = _count(facts, "Dst Rank" if op == SEND else "Src Rank")
        members = group.ranks or range(self._world or MAX_GPUS)
        if place is None and (named := _PEER.match(facts.get("call", ""))):
            place = int(named[2]) if int(named[1]) == members.index(self._rank) else None
        if place is None or place >= len(members) or members[place] == self._rank:
            return None
        return members[place]

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


def _start(event: Event) -> float:
    return event.ts


def _operation(name: object) -> str | None:
    plain = str(name).lower().replace("_", "")
    return next((op for spelled, op in _OPS.items() if spelled in plain), None)


def _count(facts: Facts, key: str) -> int | None:
    """The profiler writes a negative number where it knows none."""
    if (given := facts.get(key)) is None:
        return None
    count = whole(key, given, least=-_MAX_NUMBERS, most=_MAX_NUMBERS)
    return count if count >= 0 else None


def _numbers(shape: object) -> int:
    """In a tensor of this shape, or in a list of tensors."""
    if not isinstance(shape, list):
        raise InputError(f"{shown('Input Dims', shape)} is not a shape.")
    if shape and isinstance(shape[0], list):
        return sum(map(_numbers, shape))
    count = math.prod(whole("Input Dims", n, least=0, most=_MAX_NUMBERS) for n in shape[:64])
    return whole("the product of Input Dims", count, least=0, most=_MAX_NUMBERS)


def _width(kind: object) -> int | None:
    name = re.sub(r"c10::|torch\.|[ _]", "", str(kind).lower())
    return 1 if name.startswith(("float8", "float4")) else _WIDTHS.get(name)


def _size(facts: Facts, is_barrier: bool) -> float | None:
    """The bytes that this rank puts in."""
    if is_barrier:
        return 1.0
    if (numbers := _count(facts, "In msg nelems")) is not None and (
        width := _width(facts.get("dtype"))
    ):
        return float(numbers * width)
    shapes, kinds = facts.get("Input Dims"), facts.get("Input type")
    if not (shapes and kinds and isinstance(shapes, list) and isinstance(kinds, list)):
        return None
    widths = [_width(kind) for kind in kinds]
    sizes = [_numbers(shape) * width for shape, width in zip(shapes, widths, strict=False) if width]
    return float(sum(sizes)) if sizes else None


def _size_from_buffers(op: str, facts: Facts) -> int | None:
    """The ranks of a gather or a scatter, from how much larger one of its two buffers is."""
    if op not in ("all_gather", "reduce_scatter"):
        return None
    buffers = [_count(facts, key) for key in ("In msg nelems", "Out msg nelems")]
    if None in buffers and isinstance(shapes := facts.get("buffers"), list):
        buffers = [*map(_numbers, shapes[:2])]
    sizes = sorted(filter(None, buffers))
    return sizes[1] // sizes[0] if len(sizes) == 2 and sizes[0] < sizes[1] else None


def _splits(facts: Facts, size: float, ranks: int | None) -> Floats | None:
    listed = str(facts.get("In split size", ""))
    rows = floats(re.findall(r"\d{1,18}", listed))
    if "..." in listed or len(rows) != ranks or not rows.any():
        return None
    return floats(rows * size / rows.sum())
