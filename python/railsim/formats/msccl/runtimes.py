"""The limits of the runtimes that load MSCCL's XML, and the changes that make a program fit.

The figures are from each runtime's parser and headers: `src/graph/topo.cc` and
`src/include/msccl.h` in microsoft/msccl, and `src/misc/msccl/` and `src/include/msccl/` in the
other two.
"""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from railsim._base.choices import MscclRuntime
from railsim._base.errors import InputError, TooLargeError
from railsim.formats.msccl.program import (
    BlockStep,
    GpuProgram,
    MscclProgram,
    MscclStep,
    ThreadBlock,
)

MAX_CHANNELS = 32
MAX_PEERS_PER_CHANNEL = 32
MAX_CHUNKS_PER_STEP = 71
MAX_CHUNKS = 32_767
MAX_ELEMENTS = 4095
"""The XML elements that a rank can keep: <algo>, every <gpu>, and that rank's blocks and steps.

The parser has room for one more element, which it needs as a spare.
"""
_MAX_RANKS = 1024
_MAX_AWAITED_BLOCKS = 128
"""A step names the block that it waits for in a signed byte, and no parser checks that it fits."""
_SCRATCH_BYTES = 2**32
"""The most scratch memory that an exported program may make a runtime allocate in advance."""
USE_FEWER_CHUNKS = "Synthesize it with fewer chunks or ranks, as in chunks=1."


class RuntimeLimits(NamedTuple):
    title: str
    max_steps: int
    """The most steps that one thread block may have."""
    max_blocks: int
    reduce_scatter: str = "reducescatter"
    """How the runtime spells a reduce-scatter in the attribute `coll`."""
    needs_max_bytes: bool = False
    """Whether the runtime allocates scratch for `maxBytes` up front, and takes 0 literally."""


RUNTIMES: dict[MscclRuntime, RuntimeLimits] = {
    "azure": RuntimeLimits("Azure's executor", max_steps=64, max_blocks=1024),
    "rccl": RuntimeLimits("RCCL", max_steps=64, max_blocks=64),
    "microsoft": RuntimeLimits(
        "microsoft/msccl",
        max_steps=256,
        max_blocks=216,
        reduce_scatter="reduce_scatter",
        needs_max_bytes=True,
    ),
}


def fit_to_runtime(program: MscclProgram, runtime: RuntimeLimits) -> MscclProgram:
    """Renumbers a program as a runtime requires, and refuses it if it passes a limit."""
    if program.is_rooted and program.root:
        raise InputError(
            f"No runtime reads a root, so calls for rank 0 would get rank {program.root}'s "
            f"{program.op}. Put that GPU first in ranks, and use root=0."
        )
    gpus = [_renumbered(gpu) for gpu in program.gpus]
    for number, gpu in enumerate(gpus):
        for what, (needed, allowed) in _needs_and_limits(program, gpu, runtime).items():
            if needed > allowed:
                raise TooLargeError(
                    f"GPU {number} would need {needed:,} {what}, and {runtime.title} allows "
                    f"{allowed:,}. {USE_FEWER_CHUNKS}"
                )
    if runtime.needs_max_bytes and not program.max_bytes:
        program = replace(program, max_bytes=_largest_size(program))
    return replace(program, gpus=gpus)


def _largest_size(program: MscclProgram) -> int:
    """Returns the largest `maxBytes` for which the scratch buffer stays within its limit."""
    scratch = max(gpu.scratch for gpu in program.gpus)
    largest = _SCRATCH_BYTES * program.n_chunks // scratch if scratch else 2**40
    return max(largest, program.min_bytes)


def _needs_and_limits(
    program: MscclProgram, gpu: GpuProgram, runtime: RuntimeLimits
) -> dict[str, tuple[int, int]]:
    """For each limited resource, returns how much a GPU needs and how much the runtime allows."""
    blocks = gpu.blocks.values()
    ranks = len(program.gpus)
    steps = [step for block in blocks for step in block.steps]
    peers = Counter((block.channel, "send") for block in blocks if block.send >= 0)
    peers.update((block.channel, "recv") for block in blocks if block.recv >= 0)
    longest = max((len(block.steps) for block in blocks), default=0)
    channels = max((block.channel + 1 for block in blocks), default=0)
    return {
        "ranks in its program": (ranks, _MAX_RANKS),
        "XML elements": (1 + ranks + len(blocks) + len(steps), MAX_ELEMENTS),
        "thread blocks": (len(blocks), runtime.max_blocks),
        "thread blocks that others wait for": (len(_awaited_blocks(gpu)), _MAX_AWAITED_BLOCKS),
        "steps in a thread block": (longest, runtime.max_steps),
        "channels": (channels, MAX_CHANNELS),
        "peers on a channel": (max(peers.values(), default=0), MAX_PEERS_PER_CHANNEL),
        "chunks in a step": (max((step.chunks for step in steps), default=0), MAX_CHUNKS_PER_STEP),
        "chunks in a buffer": (max(program.n_chunks, gpu.scratch), MAX_CHUNKS),
    }


def _awaited_blocks(gpu: GpuProgram) -> set[int]:
    return {step.after.block for block in gpu.blocks.values() for step in block.steps if step.after}


def _renumbered(gpu: GpuProgram) -> GpuProgram:
    """Numbers a GPU's blocks and steps without gaps.

    If there are more blocks than a step can name, the blocks that others wait for come first.
    """
    awaited = _awaited_blocks(gpu) if len(gpu.blocks) > _MAX_AWAITED_BLOCKS else set()
    order = sorted(gpu.blocks, key=lambda number: number not in awaited)
    kept_steps = {number: _without_idle_steps(gpu.blocks[number]) for number in order}
    new_address = {
        BlockStep(old_block, old_step): BlockStep(new_block, new_step)
        for new_block, old_block in enumerate(order)
        for new_step, (old_step, step) in enumerate(kept_steps[old_block].items())
        if step.type != "nop"
    }

    def with_new_wait(step: MscclStep) -> MscclStep:
        if not step.after:
            return step
        if step.after not in new_address:
            raise InputError(
                f"A step waits for the nop at step {step.after.step} of thread block "
                f"{step.after.block}, but a runtime never signals a nop. Wait for another step."
            )
        return step._replace(after=new_address[step.after])

    blocks = (
        gpu.blocks[number]._replace(steps=[*map(with_new_wait, kept_steps[number].values())])
        for number in order
    )
    return gpu._replace(blocks=dict(enumerate(blocks)))


def _without_idle_steps(block: ThreadBlock) -> dict[int, MscclStep]:
    """Drops the nops that wait for nothing, and returns the other steps by their old numbers.

    A runtime treats a nop only as an extra wait of the step after it.
    """
    kept: dict[int, MscclStep] = {}
    for number, step in enumerate(block.steps):
        if step.type == "nop" and not step.after:
            continue
        if not step.after and kept and kept[next(reversed(kept))].type == "nop":
            # The runtimes' parsers require the last wait to be on the step itself.
            _, nop = kept.popitem()
            step = step._replace(after=nop.after)
        kept[number] = step
    return kept
