"""Training stacks. Each is a row of `data/software.csv`, and no code asks for one by name."""

from dataclasses import dataclass
from functools import cache

from railsim._base.resources import data_table


@dataclass(frozen=True, eq=False)
class Software:
    """What a stack does, and then what its kernels cost. Speeds are shares of Megatron's."""

    software: str
    gradients: str
    """The type in which it keeps and sums gradients."""
    attention: str
    """"tuned" for the vendor's own attention kernels, or "portable" for FlashAttention 2."""
    regathers: bool
    """Whether sequence parallelism keeps only a shard of each input, and gathers it again."""
    redone_products: float
    """The share of a layer's matrix products that selective recomputation runs again."""
    logit_bytes: float
    """Held for each logit while a fused loss and its gradient are formed."""
    schedules: str
    """The pipeline schedules that it has."""
    whole_rounds: bool
    """Whether it interleaves only a multiple of pp microbatches."""
    overlaps: str
    """The kinds of traffic that it can run beside compute."""
    overlaps_plain_sends: bool
    """Whether it overlaps a pipeline's sends under plain 1F1B too, and not only if interleaved."""
    dispatchers: str
    cuda_graphs: str
    """The scopes of CUDA graphs that it has. Both lists begin with the plainest."""
    fuses_experts: bool

    matmul_speed: float
    attention_speed: float
    expert_speed: float
    """Of a grouped product over many experts, against one large product."""
    fused_speed: float
    """The same for fused experts, whose products form the activation and the casts too."""
    expert_bytes: float
    """What an expert's activation moves, with its router's weights, over what a dense one does."""
    bias_bytes: float
    """Moved in a pass for each number of a token's copy, to add the experts' biases unfused."""
    stream_bytes: float
    """What norms, activations and sums move, over what fused kernels would."""
    loss_bytes: float
    """Moved for each logit, forward and backward."""
    cast_bytes: float
    """Moved for each number that is scaled down to FP8 or FP4."""
    overlap_bytes: float
    """What a byte of overlapped traffic takes from compute, as bytes through memory."""
    shard_bytes: float
    """Moved in a pass for each sharded parameter, into and out of the collectives' buffers."""
    host_launch: float
    """The host's seconds to launch a kernel."""
    host_expert: float
    """The host's seconds to launch a kernel for one of several experts."""
    host_overlap: float
    """The host's seconds in a layer's forward pass, to weave it into another microbatch's."""
    ungraphed_share: float
    """What partial CUDA graphs leave of a dispatcher's time on the host."""
    padded_share: float
    """What dropping and padding tokens leaves of that time: the host then waits for no counts."""
    host_step: float
    """Seconds a step for data, logging and the gradients' norm."""


def software_names() -> list[str]:
    return data_table("software.csv")["software"].to_list()


@cache
def software_of(name: str) -> Software:
    return Software(**data_table("software.csv").drop("source").filter(software=name).to_dicts()[0])
