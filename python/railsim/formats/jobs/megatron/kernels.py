"""The dispatcher, the CUDA graphs and the fused kernels that Megatron's arguments choose."""

from typing import Any

from railsim.formats.jobs.megatron.arguments import Arguments
from railsim.llm.dispatchers import dispatchers
from railsim.llm.model import Model


def kernel_settings(arguments: Arguments, model: Model, fields: dict[str, Any]) -> dict[str, Any]:
    """Those fields of `Plan`. `fields` has its degrees and its precision."""
    chosen = {
        "cuda_graphs": _cuda_graphs(arguments),
        "fused_loss": arguments.has("cross_entropy_loss_fusion"),
    }
    if not model.experts:
        return chosen
    return chosen | {
        "dispatch": _dispatch(arguments, fields["ep"]),
        "fp8_dispatch": arguments.word("moe_dispatch_fwd_dtype") == "mxfp8",
        "fused_experts": _fuses_experts(arguments, fields),
        "drops_tokens": _drops_tokens(arguments),
    }


def _cuda_graphs(arguments: Arguments) -> str:
    """Older releases have a switch for each implementation, and name the iteration as a scope."""
    is_switched_on = arguments.has("enable_cuda_graph", "external_cuda_graph")
    implementation = arguments.word("cuda_graph_impl") or "none"
    scope = arguments.text("cuda_graph_modules", "cuda_graph_scope") or ""
    if implementation == "none" and not is_switched_on:
        return "none"
    return "full" if "full_iteration" in implementation + scope else "partial"


def _dispatch(arguments: Arguments, ep: int) -> str:
    dispatcher = arguments.word("moe_token_dispatcher_type") or "allgather"
    backend = arguments.word("moe_flex_dispatcher_backend") or "deepep"
    is_flex = arguments.has("moe_enable_deepep") or dispatcher == "flex"
    if ep == 1:
        return "all_to_all"
    if not is_flex:
        if dispatcher == "allgather":
            arguments.notes.append(
                "The allgather dispatcher is timed as an all-to-all, which sends less."
            )
        return "all_to_all"
    if backend not in dispatchers():
        # NCCL's own expert parallelism keeps its counts on the GPU, as HybridEP does.
        arguments.notes.append(f"The {backend[:40]} dispatcher is timed as HybridEP.")
        return "hybridep"
    return backend


def _fuses_experts(arguments: Arguments, fields: dict[str, Any]) -> bool:
    if not arguments.has("use_transformer_engine_op_fuser"):
        return False
    if fields["precision"] == "bf16" or fields["etp"] > 1:
        arguments.notes.append(
            "The experts are timed as unfused, since their fused kernels need FP8 or FP4 and "
            "experts that are not split."
        )
        return False
    return True


def _drops_tokens(arguments: Arguments) -> bool:
    """Without padding, the host still waits for the counts, as if no token were dropped."""
    if not arguments.has("moe_pad_expert_input_to_capacity"):
        return False
    capacity = arguments.text("moe_expert_capacity_factor")
    if capacity and capacity.rstrip("0").rstrip(".") != "1":
        arguments.notes.append(f"The experts' capacity of {capacity[:20]} is timed as 1.")
    return bool(capacity)
