"""An MSCCL program: each GPU runs thread blocks, and each block runs its steps in order.

A block sends to at most one peer and receives from at most one, on one channel. The nth send on a
connection meets its nth receive. A step may also wait for one step of another block of its GPU.
"""

from dataclasses import dataclass
from typing import NamedTuple, get_args

from railsim._base.choices import MscclProtocol

COLLECTIVES = {
    "allgather": "all_gather",
    "allreduce": "all_reduce",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "reducescatter": "reduce_scatter",
}
PROTOCOLS: tuple[MscclProtocol, ...] = get_args(MscclProtocol)


class Action(NamedTuple):
    """What a type of step does. All that it receives and reads is added up."""

    receives: bool = False
    reads_src: bool = False
    reads_dst: bool = False
    writes: bool = False
    sends: bool = False


ACTIONS = {
    "s": Action(reads_src=True, sends=True),
    "r": Action(receives=True, writes=True),
    "rcs": Action(receives=True, writes=True, sends=True),
    "rrs": Action(receives=True, reads_src=True, sends=True),
    "rrc": Action(receives=True, reads_src=True, writes=True),
    "rrcs": Action(receives=True, reads_src=True, writes=True, sends=True),
    "cpy": Action(reads_src=True, writes=True),
    "re": Action(reads_src=True, reads_dst=True, writes=True),
    "nop": Action(),
}

Place = tuple[str, int]
"""A buffer (i, o or s, for input, output and scratch) and a chunk's offset in it."""


class Step(NamedTuple):
    type: str
    src: Place
    dst: Place
    chunks: int
    after: tuple[int, int] | None = None
    """A block and a step."""


class Block(NamedTuple):
    send: int
    """A peer, or −1."""
    recv: int
    channel: int
    steps: list[Step]


class Gpu(NamedTuple):
    blocks: dict[int, Block]
    scratch: int
    has_copies: bool = False
    """Whether its XML had <copy> elements, which every runtime passes over."""


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    op: str
    n_chunks: int
    """In the larger of the input and the output, which is the collective's size."""
    in_place: bool
    gpus: list[Gpu]
    root: int = 0
    protocol: str = "Simple"
    min_bytes: int = 0
    max_bytes: int = 0
    """The runtime picks it for the sizes between these two. 0 sets no limit."""
    also_out_of_place: bool = False
    """Whether a program that runs in place is offered for separate buffers too."""
    threads: int = 0
    """In a block, for microsoft/msccl alone. 0 leaves it to the runtime."""

    @property
    def is_rooted(self) -> bool:
        return self.op in ("broadcast", "reduce")

    @property
    def per_rank(self) -> int:
        return self.n_chunks // len(self.gpus)

    def length(self, buffer: str, gpu: int) -> int:
        if buffer == "s":
            return self.gpus[gpu].scratch
        is_shard = (self.op, buffer) in (("all_gather", "i"), ("reduce_scatter", "o"))
        return self.per_rank if is_shard else self.n_chunks

    def resolved(self, place: Place, gpu: int) -> Place:
        """The buffer and offset that a place really names.

        In place, the smaller of the input and the output lies within the other.
        """
        buffer, offset = place
        if not self.in_place or buffer == "s":
            return place
        is_shard = self.length(buffer, gpu) < self.n_chunks
        return "o", offset + gpu * self.per_rank * is_shard
