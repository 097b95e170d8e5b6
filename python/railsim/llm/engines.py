"""Serving engines, and what their kernels reach on each GPU. No code asks for one by name."""

from dataclasses import dataclass
from functools import cache

from railsim._base.resources import data_table
from railsim.hardware import Gpu


@dataclass(frozen=True, eq=False)
class Engine:
    """A row of `data/serving_engines.csv`: the engine's defaults, and then its fitted costs."""

    software: str
    step_tokens: int
    max_batch: int
    mixes_prompts: bool
    """Whether it goes on decoding in a step that has chunks of prompts."""
    reserved_share: float
    """The share of its requests' future growth that it keeps free when it admits another."""
    memory_share: float
    """Of a GPU's memory, what it uses at all."""
    workspace_gib: float
    """Kept for activations, CUDA graphs and communication buffers."""
    cache_share: float
    """Of what then remains beside the weights, what becomes the KV cache."""

    dp_workspace_gib: float
    """The further workspace under `attention_dp`, where a step has the tokens of every GPU."""
    matmul_speed: float
    """This and the next two multiply those of the GPU's row."""
    expert_speed: float
    attention_speed: float
    launch: float
    """The seconds that even the smallest kernel takes in a CUDA graph."""
    host_step: float
    """The host's seconds to schedule a step."""
    host_request: float
    """The host's seconds for each request in a step, to handle and to send its token."""
    host_launch: float
    """The host's seconds to launch a kernel. Steps with prompts are not in CUDA graphs."""
    intake: float
    """The seconds from a client's sending a request until the scheduler has it."""
    intake_token: float
    """What each token of the prompt adds to that."""
    handover: float
    """The seconds in which two pools agree on a transfer and notice its end."""

    layer_kernels: float
    """The kernels of a layer beside its matrix products: norms, rotations, attention's own."""
    cast_kernels: float
    """Those that narrow the input of a product in FP8 or FP4."""
    routing_kernels: float
    """Those that choose a token's experts, and sort it there and back."""
    latent_kernels: float
    indexer_kernels: float
    state_kernels: float
    """The further ones of a layer with latent attention, with an indexer, or with a state."""
    stream_bytes: float
    """Moved for each number of a token's state, by a layer's norms, sums and casts."""
    sort_bytes: float
    """Moved for each number of a token's copy, to sort it to its expert and back."""
    logit_bytes: float
    """Moved for each logit, to sample from it."""
    expert_padding: float
    """The empty rows that round an expert's tokens up to whole tiles."""
    popularity_variance: float
    """Of the experts' shares of one batch, over the square of their mean."""
    load_variance: float
    """The part of that which the placement of experts on GPUs does not even out."""


@dataclass(frozen=True, eq=False)
class ServingGpu:
    """A row of `data/serving_gpus.csv`. Speeds multiply those that training reaches on the GPU."""

    gpus: str
    matmul_speed: float
    expert_speed: float
    attention_speed: float
    weight_share: float
    """The share of the memory's bandwidth at which products read their weights."""
    expert_share: float
    """The same for the routed experts."""
    cache_share: float
    """The same for attention's reading of the KV cache."""
    launch_speed: float
    host_speed: float


def engine_names() -> list[str]:
    return data_table("serving_engines.csv")["software"].to_list()


@cache
def engine_of(name: str) -> Engine:
    rows = data_table("serving_engines.csv").drop("source").filter(software=name)
    return Engine(**rows.row(0, named=True))


@cache
def serving_gpu_of(gpu: Gpu) -> ServingGpu:
    """A GPU that no row names gets the first."""
    rows = [ServingGpu(**row) for row in data_table("serving_gpus.csv").to_dicts()]
    return next((row for row in rows if gpu.name in row.gpus.split()), rows[0])
