"""The structure of an MSCCL program: each GPU runs thread blocks, and each block runs steps.

A block runs its steps in order. It sends to at most one peer and receives from at most one peer, on
one channel. The nth send on a connection matches its nth receive. A step may also wait for one step
of another block on the same GPU.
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
"""Maps the values of the XML's attribute `coll` to railsim's operations."""
PROTOCOLS: tuple[MscclProtocol, ...] = get_args(MscclProtocol)


class StepAction(NamedTuple):
    """What a type of step does. A step adds up everything that it receives and reads."""

    receives: bool = False
    reads_src: bool = False
    reads_dst: bool = False
    writes: bool = False
    sends: bool = False


ACTIONS = {
    "s": StepAction(reads_src=True, sends=True),
    "r": StepAction(receives=True, writes=True),
    "rcs": StepAction(receives=True, writes=True, sends=True),
    "rrs": StepAction(receives=True, reads_src=True, sends=True),
    "rrc": StepAction(receives=True, reads_src=True, writes=True),
    "rrcs": StepAction(receives=True, reads_src=True, writes=True, sends=True),
    "cpy": StepAction(reads_src=True, writes=True),
    "re": StepAction(reads_src=True, reads_dst=True, writes=True),
    "nop": StepAction(),
}

NO_PEER = -1


class BufferOffset(NamedTuple):
    """The position of a chunk on a GPU."""

    buffer: str
    """The buffer's letter: "i" for the input, "o" for the output, or "s" for scratch."""
    offset: int

    def plus(self, chunks: int) -> "BufferOffset":
        return BufferOffset(self.buffer, self.offset + chunks)

    def __str__(self) -> str:
        return f"chunk {self.offset} of buffer {self.buffer}"


class BlockStep(NamedTuple):
    """Identifies a step within one GPU."""

    block: int
    step: int


class MscclStep(NamedTuple):
    type: str
    src: BufferOffset
    dst: BufferOffset
    chunks: int
    after: BlockStep | None = None
    """A step of the same GPU that must finish first."""


NOP = MscclStep("nop", BufferOffset("i", -1), BufferOffset("o", -1), 0)


class ThreadBlock(NamedTuple):
    send: int
    """The GPU that the block sends to, or `NO_PEER`."""
    recv: int
    """The GPU that the block receives from, or `NO_PEER`."""
    channel: int
    steps: list[MscclStep]


class GpuProgram(NamedTuple):
    blocks: dict[int, ThreadBlock]
    scratch: int
    """The chunks in the GPU's scratch buffer."""
    has_copies: bool = False
    """Whether the GPU's XML had <copy> elements, which every runtime ignores."""


@dataclass(frozen=True, eq=False)
class MscclProgram:
    name: str
    op: str
    n_chunks: int
    """How many chunks make up the collective's size, which is the larger of input and output."""
    in_place: bool
    gpus: list[GpuProgram]
    root: int = 0
    protocol: MscclProtocol = "Simple"
    min_bytes: int = 0
    max_bytes: int = 0
    """The runtime uses the program for sizes from `min_bytes` to this. 0 means no upper limit."""
    also_out_of_place: bool = False
    """Whether a program that runs in place is offered for separate buffers too."""
    threads: int = 0
    """The threads of a block, which only microsoft/msccl reads. With 0, the runtime chooses."""

    @property
    def is_rooted(self) -> bool:
        return self.op in ("broadcast", "reduce")

    @property
    def chunks_per_rank(self) -> int:
        return self.n_chunks // len(self.gpus)

    def length(self, buffer: str, gpu: int) -> int:
        """Returns how many chunks a buffer of a GPU holds."""
        if buffer == "s":
            return self.gpus[gpu].scratch
        is_shard = (self.op, buffer) in (("all_gather", "i"), ("reduce_scatter", "o"))
        return self.chunks_per_rank if is_shard else self.n_chunks

    def resolved(self, position: BufferOffset, gpu: int) -> BufferOffset:
        """Maps positions that share their memory to one position.

        In a program that runs in place, the smaller of the input and the output lies within the
        larger. Both are then named by their offset in the larger buffer, which is called "o".
        """
        if not self.in_place or position.buffer == "s":
            return position
        is_shard = self.length(position.buffer, gpu) < self.n_chunks
        shard_start = gpu * self.chunks_per_rank if is_shard else 0
        return BufferOffset("o", shard_start + position.offset)
