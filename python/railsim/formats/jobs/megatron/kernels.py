"""Reads the token dispatcher, the CUDA graphs and the fused kernels from Megatron's arguments."""

from typing import Any, get_args

from railsim._base.choices import CudaGraphScope, TrainingDispatch
from railsim.formats.jobs.megatron.arguments import MegatronArguments
from railsim.llm.model import Model


def kernel_fields(
    arguments: MegatronArguments, model: Model, plan_fields: dict[str, Any]
) -> dict[str, Any]:
    """Returns the fields of `Plan` that choose kernels.

    `plan_fields` must already have the degrees of parallelism and the precision.
    """
    fields = {
        "cuda_graphs": _cuda_graphs(arguments),
        "fused_loss": arguments.has("cross_entropy_loss_fusion"),
    }
    if not model.experts:
        return fields
    return fields | {
        "dispatch": _dispatch(arguments, plan_fields["ep"]),
        "fp8_dispatch": arguments.choice("moe_dispatch_fwd_dtype") == "mxfp8",
        "fused_experts": _fuses_experts(arguments, plan_fields),
        "drops_tokens": _drops_tokens(arguments),
    }


def _cuda_graphs(arguments: MegatronArguments) -> CudaGraphScope:
    # Older releases have a switch for each implementation, and "full_iteration" is a scope there.
    has_old_switch = arguments.has("enable_cuda_graph", "external_cuda_graph")
    implementation = arguments.choice("cuda_graph_impl") or "none"
    scope = arguments.text("cuda_graph_modules", "cuda_graph_scope") or ""
    if implementation == "none" and not has_old_switch:
        return "none"
    return "full" if "full_iteration" in implementation + scope else "partial"


def _dispatch(arguments: MegatronArguments, ep: int) -> TrainingDispatch:
    dispatcher = arguments.choice("moe_token_dispatcher_type") or "allgather"
    backend = arguments.choice("moe_flex_dispatcher_backend") or "deepep"
    is_flex = arguments.has("moe_enable_deepep") or dispatcher == "flex"
    if ep == 1:
        return "all_to_all"
    if not is_flex:
        if dispatcher == "allgather":
            arguments.notes.append(
                "Megatron's allgather dispatcher is timed as an all-to-all, which sends less."
            )
        return "all_to_all"
    known_dispatchers: tuple[TrainingDispatch, ...] = get_args(TrainingDispatch)
    for dispatch in known_dispatchers:
        if dispatch == backend:
            return dispatch
    # The remaining backend is NCCL's expert parallelism. Like HybridEP, it keeps the token counts
    # on the GPU.
    arguments.notes.append(f"The {backend[:40]} dispatcher is timed as HybridEP.")
    return "hybridep"


def _fuses_experts(arguments: MegatronArguments, plan_fields: dict[str, Any]) -> bool:
    if not arguments.has("use_transformer_engine_op_fuser"):
        return False
    if plan_fields["precision"] == "bf16" or plan_fields["etp"] > 1:
        arguments.notes.append(
            "The experts are timed as unfused, since the fused kernels need FP8 or FP4, and "
            "experts that tensor parallelism does not split."
        )
        return False
    return True


def _drops_tokens(arguments: MegatronArguments) -> bool:
    """Whether each expert's input is both cut and padded to a fixed capacity.

    Without the padding, the host still waits for the token counts, as if no token were dropped.
    """
    if not arguments.has("moe_pad_expert_input_to_capacity"):
        return False
    capacity = arguments.text("moe_expert_capacity_factor")
    if capacity and capacity.rstrip("0").rstrip(".") != "1":
        arguments.notes.append(f"The experts' capacity factor of {capacity[:20]} is timed as 1.")
    return bool(capacity)
