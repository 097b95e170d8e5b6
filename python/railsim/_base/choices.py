"""The names that each string option accepts.

Signatures, argument checks and the commands all take an option's names from its type here.
Where the names are also the keys of a table in the code or in `data/`, a test holds the two equal.
"""

from typing import Literal

# Clusters

NetworkName = Literal["rail-only", "rail-optimized", "fat-tree"]
"""A Clos network that railsim can wire for any number of GPUs."""

FlatNetworkName = Literal["zcube", "dragonfly"]
"""A network without tiers that the advisor can wire."""

RelayRule = Literal["nccl", "domain", "job", "none"]
"""Which GPUs may forward traffic from one rail onto another."""

TechnologyName = Literal["infiniband", "roce", "ultra_ethernet"]
"""A row of `data/technologies.csv`."""

RoutingName = Literal["spray", "ecmp", "nonminimal"]
"""How traffic is spread over the paths between two NICs."""

PriceListName = Literal["paper", "shop"]
"""A price list that ships with railsim."""

# Collectives

OperationName = Literal[
    "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "send_recv"
]
"""A collective operation."""

AlgorithmName = Literal[
    "auto",
    "ring",
    "tree",
    "hierarchical",
    "in_switch",
    "pat",
    "direct",
    "two_phase",
    "spanning_trees",
    "hetccl",
    "openmpi",
    "gloo",
    "torch_gloo",
    "deepep",
    "deepep_latency",
    "deepep_combine",
]
"""An algorithm of the collective library, or "auto" for the fastest that the software has."""

AllToAllAlgorithm = Literal["direct", "two_phase"]
"""How a training step's all-to-all crosses between domains."""

TransportName = Literal["hetccl", "openmpi", "gloo", "torch_gloo"]
"""The library that carries traffic between the GPUs of different vendors."""

HetcclMechanism = Literal["device_to_device", "border_communicator", "spreading", "pipelining"]
"""A mechanism of HetCCL that can be turned off, to see what it gains."""

SynthesisMethod = Literal["auto", "greedy", "milp", "lp", "astar"]
"""How a schedule is searched for."""

MscclRuntime = Literal["azure", "rccl", "microsoft"]
"""A runtime that loads MSCCL programs."""

MscclProtocol = Literal["Simple", "LL128", "LL"]
"""One of NCCL's protocols, as an MSCCL program spells it."""

# Training

StepMethod = Literal["simulate", "analytic"]
"""Whether a training step is played on the engine, or timed by the closed form."""

TrainingPrecision = Literal["bf16", "fp8", "fp4"]
"""The number format of the layers' matrix products."""

GradientPrecision = Literal["fp32", "bf16"]
"""The number format of gradients, in memory and on the wire."""

RecomputePolicy = Literal["none", "selective", "mlp", "full"]
"""Which activations the backward pass computes again."""

AttentionKernel = Literal["auto", "flash", "unfused"]
"""Whether attention stores its scores."""

CudaGraphScope = Literal["none", "partial", "full"]
"""How much of a layer the host replays as a CUDA graph."""

TrainingSoftware = Literal["megatron", "fsdp", "torchtitan"]
"""A row of `data/software.csv`."""

TrainingDispatch = Literal["all_to_all", "deepep", "hybridep"]
"""A row of `data/dispatchers.csv`."""

PipelineScheduleName = Literal["1f1b", "zero_bubble", "dualpipe"]
"""The order in which the stages of a pipeline run their microbatches."""

ParallelismKind = Literal["tp", "cp", "ep", "pp", "dp"]
"""A kind of parallelism, whose traffic may overlap with compute."""

ExchangeOperation = Literal["dispatch", "combine"]
"""Tokens on their way to their experts, or on their way back."""

ExchangeMode = Literal["throughput", "latency"]
"""DeepEP's kernels for large batches, or its kernels for decoding."""

ExchangePrecision = Literal["fp8", "bf16"]
"""The number format of dispatched tokens."""

# Serving

WeightPrecision = Literal["bf16", "fp8", "fp4", "int4"]
"""The number format of a served model's weights."""

CachePrecision = Literal["bf16", "fp8"]
"""The number format of the KV cache."""

EngineName = Literal["sglang", "vllm", "trtllm"]
"""A row of `data/serving_engines.csv`."""

ServingDispatch = Literal["all_gather", "all_to_all", "deepep", "deepep_v1"]
"""How a served model's tokens reach their experts."""

# Shared and failing clusters

JobKind = Literal["dense", "moe", "serving"]
"""What a tenant's job runs."""

JobPlacement = Literal["packed", "first_fit", "random"]
"""How the scheduler of a shared cluster picks GPUs for a job."""

DeepEpVersion = Literal["v2", "v1"]
"""The release of DeepEP that tenants' serving jobs use."""

SparePolicy = Literal["spare_domain", "same_rail", "any_gpu", "optical", "drop_replica"]
"""How a job goes on after it loses a GPU."""

# The papers

PaperName = Literal["Rail-only", "HetCCL", "TE-CCL"]
"""A paper whose claims railsim recomputes."""

PublishedTable = Literal[
    "training_steps",
    "step_differences",
    "serving",
    "expert_exchanges",
    "deepseek_step",
    "failure_study",
    "replayed_traces",
    "nccl_tests",
    "teccl_times",
    "teccl_links",
    "mixed_testbed",
    "rail_only_counts",
]
"""A table of published figures, or of a stored study."""
