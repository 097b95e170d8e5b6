"""The trace of one rank, in the form that every trace reader returns.

A trace is a graph. Each node is a piece of work with a duration, such as a kernel or a stretch of
the host's time, and each edge makes one node wait for another.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from railsim._base.choices import ExchangeOperation
from railsim._base.columns import Bools, Floats, Ints, ints

RECV = "recv"

# These three tags mark time in which the GPU computes nothing.
HOST = "host"
GAP = "gap"
WAIT = "wait"

AS_RECORDED = "as recorded"
"""The tag of communication that keeps its recorded time."""
_UNSIZED_SUFFIX = f", {AS_RECORDED}"


def unsized_tag(kind: object) -> str:
    """Returns the tag for communication that cannot be simulated, as it lacks a size or a peer."""
    return f"{kind}{_UNSIZED_SUFFIX}"


def unsized_kind(tag: str) -> str | None:
    """Returns the kind that `unsized_tag` made a tag from, or None for any other tag."""
    return tag.removesuffix(_UNSIZED_SUFFIX) if tag.endswith(_UNSIZED_SUFFIX) else None


class NodeWaits(NamedTuple):
    """The edges of a graph: node `waiting[i]` cannot start until node `awaited[i]` has ended."""

    waiting: Ints
    awaited: Ints

    @staticmethod
    def from_pairs(pairs: Sequence[tuple[int, int]]) -> "NodeWaits":
        """Makes the edges from pairs of a waiting node and the node that it waits for."""
        return NodeWaits(*ints(pairs).reshape(-1, 2).T)

    @staticmethod
    def joined(parts: Iterable["NodeWaits"]) -> "NodeWaits":
        """Concatenates any number of sets of edges."""
        waiting, awaited = zip(NodeWaits.from_pairs([]), *parts, strict=True)
        return NodeWaits(np.concatenate(waiting), np.concatenate(awaited))

    def select(self, edges: Bools | Ints) -> "NodeWaits":
        """Returns the edges that a mask or a list of indices picks."""
        return NodeWaits(self.waiting[edges], self.awaited[edges])

    def shifted(self, offset: int) -> "NodeWaits":
        """Adds an offset to every node number."""
        return NodeWaits(self.waiting + offset, self.awaited + offset)

    def renumbered(self, new_number: Ints) -> "NodeWaits":
        """Replaces each node with its entry in `new_number`."""
        return NodeWaits(new_number[self.waiting], new_number[self.awaited])


class TracedGroup(NamedTuple):
    """A process group. Its ranks' collectives are matched by the order in which they were made."""

    name: str = ""
    ranks: tuple[int, ...] | None = None
    """The members, or None if the group has all the ranks of the job."""
    label: str = ""
    """The description that the framework gave the group, such as "DATA_PARALLEL_GROUP"."""


class TokenExchange(NamedTuple):
    """An all-to-all by DeepEP's normal kernels. Its size counts each token `top_k` times."""

    phase: ExchangeOperation
    top_k: int


class TracedMessage(NamedTuple):
    """One rank's share in a collective, a send or a receive."""

    node: int
    op: str
    size: float
    """The bytes of the whole buffer, or of one rank's shard if `is_shard` is set."""
    location: str
    """Where the message is in its file, for error messages."""
    group: TracedGroup = TracedGroup()
    is_shard: bool = False
    peer: int = -1
    """The rank at the other end of a send or a receive."""
    channel: int | str = 0
    """Between two ranks, the nth send on a channel matches the nth receive on that channel."""
    is_blocking: bool = False
    """Whether a send cannot end before its receive has begun."""
    splits: Floats | None = None
    """The bytes that an all-to-all sends to each rank of the group."""
    end: float | None = None
    """When the message ended, in seconds on its rank's clock."""
    exchange: TokenExchange | None = None


@dataclass(eq=False)
class RankTrace:
    """The nodes, waits and messages that were read from one rank's file."""

    file: str
    rank: int | None
    """The rank, or None if neither the file's content nor its name gives it."""
    seconds: Floats
    """How long each node took."""
    tag: Ints
    """Each node's index into `tags`."""
    tags: list[str]
    waits: NodeWaits
    messages: list[TracedMessage]
    """The messages, in the order in which the rank issued them."""
    notes: list[str] = field(default_factory=list)
    world_size: int | None = None
    """How many ranks the job had, if the file says so."""
    data_parallel: TracedGroup | None = None
    """The rank's data-parallel group, if the file states it."""
    steps: int = 1
    total_time: float | None = None
    """The recorded seconds of all the steps together."""
    gpu: str | None = None
    """The GPU's name, as its driver gives it."""
