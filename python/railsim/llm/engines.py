"""The constants of each serving engine, and the speeds that serving kernels reach on each GPU.

All differences between engines are data. No code tests for an engine by name.
"""

from dataclasses import dataclass
from functools import cache

from railsim._base.choices import EngineName
from railsim._base.resources import data_table
from railsim.hardware import Gpu


@dataclass(frozen=True, eq=False)
class ServingEngine:
    """A row of `data/serving_engines.csv`. The engine's defaults come first, then fitted costs."""

    software: EngineName
    step_tokens: int
    max_batch: int
    mixes_prompts: bool
    """Whether running requests keep decoding in a step that also processes chunks of prompts."""
    reserved_share: float
    """The share of its requests' future KV cache that the engine reserves when it admits more."""
    memory_share: float
    """The share of a GPU's memory that the engine uses."""
    workspace_gib: float
    """The memory kept for activations, CUDA graphs and communication buffers."""
    cache_share: float
    """The KV cache's share of the memory that the weights and the workspace leave."""

    dp_workspace_gib: float
    """The extra workspace under `attention_dp`, where a step has the tokens of every GPU."""
    matmul_speed: float
    """A factor on `ServingGpu.matmul_speed`."""
    expert_speed: float
    """A factor on `ServingGpu.expert_speed`."""
    attention_speed: float
    """A factor on `ServingGpu.attention_speed`, and on the rate at which the KV cache is read."""
    launch: float
    """The seconds that even the smallest kernel takes in a CUDA graph."""
    host_step: float
    """The host's seconds to schedule a step."""
    host_request: float
    """The host's seconds for each request in a step, to process and send the request's token."""
    host_launch: float
    """The host's seconds to launch a kernel. Steps with prompts pay it, as they use no graphs."""
    intake: float
    """The seconds from when a client sends a request until the scheduler has it."""
    intake_token: float
    """The seconds that each token of the prompt adds to `intake`."""
    handover: float
    """The seconds that two pools take to agree on a KV transfer and to notice that it has ended."""

    layer_kernels: float
    """The kernels of a layer other than matrix products: norms, rotary embeddings and attention."""
    cast_kernels: float
    """The kernels that quantize the input of an FP8 or FP4 matrix product."""
    routing_kernels: float
    """The kernels that choose each token's experts, and sort the tokens by expert and back."""
    latent_kernels: float
    """The extra kernels of a layer with latent attention."""
    indexer_kernels: float
    """The extra kernels of a layer with a sparse-attention indexer."""
    state_kernels: float
    """The extra kernels of a layer with a recurrent state."""
    stream_bytes: float
    """The memory traffic of a layer's norms, sums and casts, per element of a hidden state."""
    sort_bytes: float
    """The memory traffic of sorting tokens by expert and back, per element sent to an expert."""
    logit_bytes: float
    """The memory traffic of sampling, per logit."""
    expert_padding: float
    """The empty rows that round an expert's tokens up to whole tiles."""
    popularity_variance: float
    """The variance of the experts' shares of one batch, divided by the square of their mean."""
    load_variance: float
    """The part of `popularity_variance` that placing the experts on GPUs does not even out."""


@dataclass(frozen=True, eq=False)
class ServingGpu:
    """A row of `data/serving_gpus.csv`. Speeds are factors on what training reaches on the GPU."""

    gpus: str
    """The names of the GPUs that the row is for, separated by spaces."""
    matmul_speed: float
    expert_speed: float
    attention_speed: float
    weight_share: float
    """The share of the memory bandwidth at which dense matrix products read their weights."""
    expert_share: float
    """The share of the memory bandwidth at which routed experts read their weights."""
    cache_share: float
    """The share of the memory bandwidth at which attention reads the KV cache."""
    launch_speed: float
    host_speed: float


def engine_names() -> list[str]:
    return data_table("serving_engines.csv")["software"].to_list()


@cache
def engine_of(name: EngineName) -> ServingEngine:
    rows = data_table("serving_engines.csv").drop("source").filter(software=name)
    return ServingEngine(**rows.row(0, named=True))


@cache
def serving_gpu_of(gpu: Gpu) -> ServingGpu:
    """Returns the row that names the GPU, or the first row if there is none."""
    rows = [ServingGpu(**row) for row in data_table("serving_gpus.csv").to_dicts()]
    return next((row for row in rows if gpu.name in row.gpus.split()), rows[0])
