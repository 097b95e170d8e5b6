"""The features and costs of each training stack, which is a row of `data/software.csv`.

All differences between stacks are data. No code tests for a stack by name.
"""

from dataclasses import dataclass
from functools import cache
from typing import Literal

from railsim._base.choices import (
    CudaGraphScope,
    GradientPrecision,
    ParallelismKind,
    PipelineScheduleName,
    TrainingDispatch,
    TrainingSoftware,
)
from railsim._base.resources import data_table

# Each of these columns holds several names, separated by spaces.
_LIST_COLUMNS = ("schedules", "overlaps", "dispatchers", "cuda_graphs")


@dataclass(frozen=True, eq=False)
class TrainingStack:
    """A training framework with its kernels. Its features come first, then its fitted costs."""

    software: TrainingSoftware
    gradients: GradientPrecision
    """The format in which the stack stores and sums gradients."""
    attention: Literal["tuned", "portable"]
    """Whether attention uses the GPU vendor's tuned kernels, or the portable FlashAttention 2."""
    regathers: bool
    """Whether sequence parallelism stores only a shard of each input, and gathers it again."""
    redone_products: float
    """The share of a layer's matrix products that selective recomputation runs again."""
    logit_bytes: float
    """The bytes held for each logit while a fused loss and its gradient are computed."""
    schedules: tuple[PipelineScheduleName, ...]
    """The built-in pipeline schedules, with the simplest first."""
    whole_rounds: bool
    """Whether interleaving needs the number of microbatches to be a multiple of pp."""
    overlaps: tuple[ParallelismKind, ...]
    """The kinds of traffic that the stack can overlap with compute."""
    overlaps_plain_sends: bool
    """Whether the stack can overlap a pipeline's sends under 1F1B without interleaving."""
    dispatchers: tuple[TrainingDispatch, ...]
    """The token dispatchers that the stack supports, with the simplest first."""
    cuda_graphs: tuple[CudaGraphScope, ...]
    """The scopes of CUDA graphs that the stack supports, with the simplest first."""
    fuses_experts: bool

    matmul_speed: float
    """The speed of matrix products, relative to Megatron's."""
    attention_speed: float
    """A factor on the speed of the attention kernels that `attention` names."""
    expert_speed: float
    """The speed of a grouped product over many experts, relative to one large product."""
    fused_speed: float
    """The same ratio for fused experts, whose kernels also run the activation and the casts."""
    expert_bytes: float
    """The memory traffic of an expert's activation and router weights, relative to a dense MLP."""
    bias_bytes: float
    """The memory traffic of adding the experts' biases unfused, per pass and per routed element."""
    stream_bytes: float
    """The memory traffic of norms, activations and sums, relative to that of fused kernels."""
    loss_bytes: float
    """The memory traffic of a fused loss per logit, forward and backward together."""
    cast_bytes: float
    """The memory traffic of quantizing one element to FP8 or FP4."""
    overlap_bytes: float
    """How much one byte of overlapped traffic slows compute, as bytes of memory traffic."""
    shard_bytes: float
    """The memory traffic of copying a sharded parameter through the collectives' buffers."""
    host_launch: float
    """The host's seconds to launch a kernel."""
    host_expert: float
    """The host's seconds to launch a kernel for one of several experts."""
    host_overlap: float
    """The host's seconds to interleave a layer's forward pass with another microbatch's pass."""
    ungraphed_share: float
    """The share of a dispatcher's host time that remains under partial CUDA graphs."""
    padded_share: float
    """The share of that time that remains with dropped tokens, when no counts are waited for."""
    host_step: float
    """The seconds in each step for loading data, logging and the gradients' norm."""


@cache
def software_of(name: TrainingSoftware) -> TrainingStack:
    row = data_table("software.csv").drop("source").filter(software=name).row(0, named=True)
    for column in _LIST_COLUMNS:
        row[column] = tuple(row[column].split())
    return TrainingStack(**row)
