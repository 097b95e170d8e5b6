"""Builds the `Plan` that Megatron's arguments describe."""

import math
import re
from typing import Any

from railsim._base.checks import one_of, whole_number
from railsim._base.choices import (
    AttentionKernel,
    GradientPrecision,
    ParallelismKind,
    RecomputePolicy,
    TrainingPrecision,
)
from railsim._base.errors import InputError
from railsim.formats.jobs.megatron.arguments import MegatronArguments
from railsim.formats.jobs.megatron.kernels import kernel_fields
from railsim.formats.jobs.megatron.stages import pipeline_fields
from railsim.hardware.catalogue import MAX_GPUS
from railsim.llm.model import Model
from railsim.llm.plan import Plan, check_plan

SHARDING_STRATEGIES = ("no_shard", "optim", "optim_grads", "optim_grads_params")
"""The values of `--data-parallel-sharding-strategy` for ZeRO stages 0 to 3."""
# Megatron has no granularity for the policy "mlp". It selects modules for that.
_RECOMPUTE_GRANULARITIES: tuple[RecomputePolicy, ...] = ("none", "selective", "full")


def plan_from_arguments(arguments: MegatronArguments, model: Model, gpus: int | None) -> Plan:
    """Builds the plan on `gpus` GPUs, or with None on as many as the arguments say."""
    degrees = _degrees(arguments, model, gpus)
    microbatch = arguments.count("micro_batch_size")
    fields: dict[str, Any] = degrees | pipeline_fields(arguments, model, degrees["pp"])
    fields |= _sharding_fields(arguments, degrees["dp"])
    fields["precision"] = _precision(arguments)
    fields |= kernel_fields(arguments, model, fields)
    has_pp_before_dp = arguments.has("use_tp_pp_dp_mapping")
    # `gas` is the number of gradient accumulation steps in early releases.
    default_batch = microbatch * degrees["dp"] * arguments.degree("gas")
    plan = Plan(
        global_batch=arguments.count("global_batch_size", default=default_batch),
        microbatch=microbatch,
        recompute=_recompute(arguments, model, chunks=degrees["pp"] * fields["interleave"]),
        sequence_parallel=arguments.has("sequence_parallel"),
        overlap=_overlap(arguments, fields),
        gradients=_gradient_precision(arguments),
        attention=_attention_kernel(arguments),
        schedule="zero_bubble" if arguments.has("enable_zbh1_pipeline") else "1f1b",
        placement="tp cp pp dp" if has_pp_before_dp else None,
        **fields,
    )
    check_plan(plan, model, plan.n_gpus)
    return plan


def _degrees(arguments: MegatronArguments, model: Model, gpus: int | None) -> dict[str, int]:
    """Reads the degrees of parallelism. Data parallelism takes the GPUs that the others leave."""
    tp = arguments.degree("tensor_model_parallel_size")
    pp = arguments.degree("pipeline_model_parallel_size")
    cp = arguments.degree("context_parallel_size")
    degrees = {"tp": tp, "pp": pp, "cp": cp}
    replica_gpus = tp * cp * pp
    fewest_gpus = replica_gpus
    if model.experts:
        degrees["ep"] = arguments.degree("expert_model_parallel_size")
        degrees["etp"] = arguments.count("expert_tensor_parallel_size", default=tp) or tp
        fewest_gpus = math.lcm(replica_gpus, degrees["ep"] * degrees["etp"] * pp)
    whole_number("the GPUs of one replica", fewest_gpus, most=MAX_GPUS)
    stated_dp = arguments.count("data_parallel_size", default=0)
    gpus = gpus or arguments.count("world_size", default=stated_dp * replica_gpus)
    if not gpus:
        gpus = fewest_gpus
        arguments.notes.append(
            "The command does not say how many GPUs it runs on, so the plan has the fewest that "
            f"it can run on, {gpus:,}. Give the real number as gpus."
        )
    if whole_number("gpus", gpus, most=MAX_GPUS) % fewest_gpus:
        splits = ", ".join(f"{name}={degree}" for name, degree in degrees.items() if degree > 1)
        raise InputError(
            f"{gpus:,} GPUs do not divide among {splits}. Set gpus to a multiple of "
            f"{fewest_gpus:,}."
        )
    return degrees | {"dp": gpus // replica_gpus}


def _sharding_fields(arguments: MegatronArguments, dp: int) -> dict[str, Any]:
    """Returns the fields `zero` and `dp_shard` of `Plan`."""
    shards_optimizer = arguments.has(
        "use_distributed_optimizer", "use_layer_wise_distributed_optimizer"
    )
    if arguments.has("use_megatron_fsdp", "use_custom_fsdp"):
        strategy = arguments.choice("data_parallel_sharding_strategy") or SHARDING_STRATEGIES[-1]
        strategy = one_of("--data-parallel-sharding-strategy", strategy, SHARDING_STRATEGIES)
        zero = SHARDING_STRATEGIES.index(strategy)
    elif arguments.has("use_torch_fsdp2"):
        zero = 3
    elif arguments.has("zero_optimization_stage"):
        stage = arguments.text("zero_optimization_stage")
        zero = int(one_of("--zero-stage", stage, ("0", "1", "2", "3")))
    else:
        zero = 1 if shards_optimizer else 0
    copies = arguments.degree("num_distributed_optimizer_instances")
    return {"zero": zero, "dp_shard": max(dp // copies, 1) if zero and copies > 1 else None}


def _recompute(arguments: MegatronArguments, model: Model, chunks: int) -> RecomputePolicy:
    granularity = arguments.choice("recompute_granularity")
    if arguments.has("recompute_activations"):
        granularity = "selective"
    elif arguments.has("checkpoint_activations", "activations_checkpoint_method"):
        granularity = "full"
    method = arguments.choice("recompute_method")
    recomputed_layers = arguments.degree("recompute_num_layers")
    chunk_layers = model.layers // chunks
    if granularity == "full" and method == "block" and recomputed_layers < chunk_layers:
        granularity = "full" if 2 * recomputed_layers >= chunk_layers else "none"
        arguments.notes.append(
            f"The job recomputes {recomputed_layers} of the {chunk_layers} layers in each pipeline "
            f"chunk. A plan cannot express that, so it has the nearest, recompute={granularity!r}."
        )
    # A log prints the modules as a Python list.
    modules = re.sub(r"[\[\]',]", " ", arguments.text("recompute_modules") or "").split()
    # Megatron's module "mlp" covers only the dense layers.
    mlp_module = "moe" if model.experts else "mlp"
    recomputes_mlp = granularity == "selective" and mlp_module in modules
    if arguments.has("moe_layer_recompute") or recomputes_mlp:
        return "full" if granularity == "full" else "mlp"
    return one_of("--recompute-granularity", granularity or "none", _RECOMPUTE_GRANULARITIES)


def _overlap(arguments: MegatronArguments, fields: dict[str, Any]) -> tuple[ParallelismKind, ...]:
    overlaps_gradients = arguments.has("overlap_grad_reduce")
    overlaps_weights = arguments.has("overlap_param_gather")
    if overlaps_gradients and not overlaps_weights and fields["zero"] == 1:
        arguments.notes.append(
            "--overlap-param-gather is off, but the weights' all-gather is timed as overlapped "
            "with compute, like the gradients' reduce-scatter."
        )
    # Megatron overlaps pipeline sends only in an interleaved pipeline, where that is the default.
    pp_by_default = not (arguments.has("no_overlap_p2p_communication") or arguments.is_log)
    is_overlapped: dict[ParallelismKind, bool] = {
        "dp": overlaps_gradients or fields["zero"] > 1,
        "tp": arguments.has("tp_comm_overlap"),
        "pp": arguments.switch("overlap_p2p_comm", pp_by_default) and fields["interleave"] > 1,
        "ep": arguments.has("overlap_moe_expert_parallel_comm"),
        "cp": "p2p" in (arguments.text("cp_comm_type") or "p2p") and fields["cp"] > 1,
    }
    return tuple(kind for kind in is_overlapped if is_overlapped[kind])


def _precision(arguments: MegatronArguments) -> TrainingPrecision:
    if not arguments.has("bf16", "fp16"):
        arguments.notes.append(
            "The job has neither --bf16 nor --fp16, so it runs in FP32, but it is timed as BF16."
        )
    if arguments.has("fp4", "fp4_format"):
        return "fp4"
    return "fp8" if arguments.has("fp8", "fp8_format", "fp8_hybrid", "fp8_e4m3") else "bf16"


def _gradient_precision(arguments: MegatronArguments) -> GradientPrecision:
    """By default, gradients are FP32 with `--bf16`, and have 16 bits with `--fp16`."""
    dtypes = {
        arguments.choice("main_grads_dtype"),
        arguments.choice("megatron_fsdp_grad_comm_dtype"),
    }
    if dtypes & {"bf16", "bfloat16"} or arguments.has("grad_reduce_in_bf16"):
        return "bf16"
    is_fp32 = arguments.has("accumulate_allreduce_grads_in_fp32") or not arguments.has("fp16")
    return "fp32" if is_fp32 else "bf16"


def _attention_kernel(arguments: MegatronArguments) -> AttentionKernel:
    """Attention is fused by Transformer Engine, which is the default except in old releases."""
    backend = arguments.choice("attention_backend")
    implementation = arguments.choice("transformer_impl")
    if backend in ("unfused", "local"):
        return "unfused"
    if arguments.has("use_flash_attn"):
        return "flash"
    # A log would list `transformer_impl` if its release had that, and only old releases have
    # `--checkpoint-activations`.
    may_be_old = arguments.has("checkpoint_activations") or arguments.is_log
    predates_transformer_engine = may_be_old and not implementation
    return "unfused" if implementation == "local" or predates_transformer_engine else "flash"
