"""The plan that Megatron's arguments describe."""

import math
from typing import Any

from railsim._base.checks import one_of, whole_number
from railsim._base.errors import InputError
from railsim.formats.jobs.megatron.arguments import Arguments
from railsim.formats.jobs.megatron.kernels import kernel_settings
from railsim.formats.jobs.megatron.stages import stages_of
from railsim.hardware.catalogue import MAX_GPUS
from railsim.llm.model import Model
from railsim.llm.plan import Plan, check_plan

SHARDING = ("no_shard", "optim", "optim_grads", "optim_grads_params")
"""By ZeRO stage."""


def plan_of(arguments: Arguments, model: Model, gpus: int | None) -> Plan:
    degrees = _degrees(arguments, model, gpus)
    microbatch = arguments.count("micro_batch_size")
    fields: dict[str, Any] = degrees | stages_of(arguments, model, degrees["pp"])
    fields |= _sharding(arguments, degrees["dp"])
    fields["precision"] = _precision(arguments)
    fields |= kernel_settings(arguments, model, fields)
    is_tp_pp_dp = arguments.has("use_tp_pp_dp_mapping")
    usual_batch = microbatch * degrees["dp"] * arguments.degree("gas")
    plan = Plan(
        global_batch=arguments.count("global_batch_size", default=usual_batch),
        microbatch=microbatch,
        recompute=_recompute(arguments, model, degrees["pp"] * fields["interleave"]),
        sequence_parallel=arguments.has("sequence_parallel"),
        overlap=_overlap(arguments, fields),
        gradients=_gradients(arguments),
        attention=_attention(arguments),
        schedule="zero_bubble" if arguments.has("enable_zbh1_pipeline") else "1f1b",
        placement="tp cp pp dp" if is_tp_pp_dp else None,
        **fields,
    )
    check_plan(plan, model, plan.n_gpus)
    return plan


def _degrees(arguments: Arguments, model: Model, gpus: int | None) -> dict[str, int]:
    tp = arguments.degree("tensor_model_parallel_size")
    pp = arguments.degree("pipeline_model_parallel_size")
    cp = arguments.degree("context_parallel_size")
    degrees, least = {"tp": tp, "pp": pp, "cp": cp}, tp * cp * pp
    if model.experts:
        degrees["ep"] = arguments.degree("expert_model_parallel_size")
        degrees["etp"] = arguments.count("expert_tensor_parallel_size", default=tp) or tp
        least = math.lcm(least, degrees["ep"] * degrees["etp"] * pp)
    whole_number("the GPUs of one replica", least, most=MAX_GPUS)
    replicas = arguments.count("data_parallel_size", default=0)
    if not (gpus := gpus or arguments.count("world_size", default=replicas * tp * cp * pp)):
        gpus = least
        arguments.notes.append(
            f"The command does not say how many GPUs it runs on, so it has the fewest, {gpus:,}. "
            "Give their number as gpus."
        )
    if whole_number("gpus", gpus, most=MAX_GPUS) % least:
        named = ", ".join(f"{name}={n}" for name, n in degrees.items() if n > 1)
        raise InputError(
            f"{gpus:,} GPUs do not divide among {named}. Give gpus a multiple of {least:,}."
        )
    return degrees | {"dp": gpus // (tp * cp * pp)}


def _sharding(arguments: Arguments, dp: int) -> dict[str, Any]:
    zero = int(arguments.has("use_distributed_optimizer", "use_layer_wise_distributed_optimizer"))
    if arguments.has("use_megatron_fsdp", "use_custom_fsdp"):
        strategy = arguments.word("data_parallel_sharding_strategy") or SHARDING[-1]
        zero = SHARDING.index(one_of("--data-parallel-sharding-strategy", strategy, SHARDING))
    elif arguments.has("use_torch_fsdp2"):
        zero = 3
    elif arguments.has("zero_optimization_stage"):
        stage = arguments.text("zero_optimization_stage")
        zero = int(one_of("--zero-stage", stage, "0123"))
    copies = arguments.degree("num_distributed_optimizer_instances")
    return {"zero": zero, "dp_shard": max(dp // copies, 1) if zero and copies > 1 else None}


def _recompute(arguments: Arguments, model: Model, chunks: int) -> str:
    layers_a_chunk = model.layers // chunks
    granularity = arguments.word("recompute_granularity")
    if arguments.has("recompute_activations"):
        granularity = "selective"
    elif arguments.has("checkpoint_activations", "activations_checkpoint_method"):
        granularity = "full"
    method, layers = arguments.word("recompute_method"), arguments.degree("recompute_num_layers")
    if granularity == "full" and method == "block" and layers < layers_a_chunk:
        granularity = "full" if 2 * layers >= layers_a_chunk else "none"
        arguments.notes.append(
            f"{layers} of a chunk's {layers_a_chunk} layers are recomputed, and the plan has the "
            f"nearest that it can: recompute={granularity!r}."
        )
    modules = (arguments.text("recompute_modules") or "").translate(str.maketrans("[]',", "    "))
    # The module "mlp" is only that of dense layers.
    mlp = "moe" if model.experts else "mlp"
    redoes_mlp = granularity == "selective" and mlp in modules.split()
    if arguments.has("moe_layer_recompute") or redoes_mlp:
        return "full" if granularity == "full" else "mlp"
    return one_of("--recompute-granularity", granularity or "none", ("none", "selective", "full"))


def _overlap(arguments: Arguments, fields: dict[str, Any]) -> tuple[str, ...]:
    gradients, weights = map(arguments.has, ("overlap_grad_reduce", "overlap_param_gather"))
    if gradients and not weights and fields["zero"] == 1:
        arguments.notes.append(
            "The weights' all-gather is timed as overlapped, as the gradients' sums are, though "
            "--overlap-param-gather is off."
        )
    # Megatron overlaps its sends only in an interleaved pipeline, and there by default.
    is_default = not (arguments.has("no_overlap_p2p_communication") or arguments.is_log)
    overlaps = {
        "dp": gradients or fields["zero"] > 1,
        "tp": arguments.has("tp_comm_overlap"),
        "pp": arguments.switch("overlap_p2p_comm", is_default) and fields["interleave"] > 1,
        "ep": arguments.has("overlap_moe_expert_parallel_comm"),
        "cp": "p2p" in (arguments.text("cp_comm_type") or "p2p") and fields["cp"] > 1,
    }
    return tuple(kind for kind in overlaps if overlaps[kind])


def _precision(arguments: Arguments) -> str:
    if not arguments.has("bf16", "fp16"):
        arguments.notes.append(
            "With neither --bf16 nor --fp16 it runs in FP32, and is timed as BF16."
        )
    if arguments.has("fp4", "fp4_format"):
        return "fp4"
    return "fp8" if arguments.has("fp8", "fp8_format", "fp8_hybrid", "fp8_e4m3") else "bf16"


def _gradients(arguments: Arguments) -> str:
    """Under BF16 they are FP32 unless a flag says otherwise, and under FP16 the reverse."""
    types = map(arguments.word, ("main_grads_dtype", "megatron_fsdp_grad_comm_dtype"))
    if {*types} & {"bf16", "bfloat16"} or arguments.has("grad_reduce_in_bf16"):
        return "bf16"
    is_wide = arguments.has("accumulate_allreduce_grads_in_fp32") or not arguments.has("fp16")
    return "fp32" if is_wide else "bf16"


def _attention(arguments: Arguments) -> str:
    """Transformer Engine, the default, fuses attention. A log without it is from before it."""
    backend, kernels = arguments.word("attention_backend"), arguments.word("transformer_impl")
    if backend in ("unfused", "local"):
        return "unfused"
    if arguments.has("use_flash_attn"):
        return "flash"
    is_old = arguments.has("checkpoint_activations") or arguments.is_log
    return "unfused" if kernels == "local" or (is_old and not kernels) else "flash"
