"""What one rank did, in the form that every reader gives: nodes, and what each waits for."""

from dataclasses import dataclass, field
from typing import NamedTuple

from railsim._base.columns import Floats, Ints

RECV = "recv"
HOST, GAP, WAIT = "host", "gap", "wait"
"""The tags of time in which the GPU computes nothing."""
AS_RECORDED = "as recorded"
"""The tag of communication that keeps its recorded time."""
_UNSIZED = f", {AS_RECORDED}"


def unsized_tag(kind: object) -> str:
    """The tag of communication that keeps its recorded time as its size or its peer is unknown."""
    return f"{kind}{_UNSIZED}"


def unsized_kind(tag: str) -> str | None:
    """The kind that `unsized_tag` was given, or None for any other tag."""
    return tag.removesuffix(_UNSIZED) if tag.endswith(_UNSIZED) else None


class Group(NamedTuple):
    """A process group. Collectives pair up across ranks by their order in it."""

    name: str = ""
    ranks: tuple[int, ...] | None = None
    """None for all ranks."""
    label: str = ""


class TokenExchange(NamedTuple):
    """An all-to-all by DeepEP's normal kernels. Its size counts each token `top_k` times."""

    phase: str
    """The dispatch or the combine."""
    top_k: int


class Message(NamedTuple):
    """A rank's part in a collective, a send or a receive."""

    node: int
    op: str
    size: float
    """Bytes, in railsim's meaning unless `is_shard`."""
    place: str
    """Where it stands in its file."""
    group: Group = Group()
    is_shard: bool = False
    """Whether `size` is one rank's share of the buffer."""
    peer: int = -1
    channel: int | str = 0
    """Sends pair up with receives by their order on it."""
    blocks: bool = False
    """Whether a send cannot end before its receive has begun."""
    splits: Floats | None = None
    """The bytes of an all-to-all for each rank of the group."""
    end: float | None = None
    """When it ended, on its rank's clock."""
    exchange: TokenExchange | None = None


@dataclass(eq=False)
class RankTrace:
    file: str
    rank: int | None
    seconds: Floats
    """How long each node took."""
    tag: Ints
    tags: list[str]
    waits: Ints
    """Nodes in one row, and in another the nodes that they wait for."""
    messages: list[Message]
    """In the order in which the rank issued them."""
    notes: list[str] = field(default_factory=list)
    world: int | None = None
    """How many ranks the job had."""
    data_parallel: Group | None = None
    """Its replicas, where the file says so outright."""
    steps: int = 1
    span: float | None = None
    """The recorded seconds of all its steps."""
    gpu: str | None = None
    """The GPU's name, as its driver gives it."""
