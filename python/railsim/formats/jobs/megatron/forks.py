"""Translates the arguments of Megatron's forks and early releases into current Megatron-LM's.

Each fork keeps its own defaults. They are taken from deepspeedai/Megatron-DeepSpeed at 4efb479,
from ROCm/Megatron-LM's DeepSeek-V2 at 18c32cb, and from alibaba/Pai-Megatron-Patch at a098ca5.
"""

import re

from railsim._base.errors import InputError
from railsim.formats.jobs.megatron.arguments import MegatronArguments
from railsim.formats.jobs.megatron.model import dense_mlp_width

_CURRENT_NAMES = {
    "batch_size": "micro_batch_size",
    "model_parallel_size": "tensor_model_parallel_size",
    "pipe_parallel_size": "pipeline_model_parallel_size",
    "train_batch_size": "global_batch_size",
    "intermediate_size": "ffn_hidden_size",
    "shared_moe_ffn_hidden_size": "moe_shared_expert_intermediate_size",
} | dict.fromkeys(
    ["use_flash_attn_v1", "use_flash_attn_v2", "use_flash_attn_triton", "use_flash_attn_builder"],
    "use_flash_attn",
)
# A run is Megatron-DeepSpeed's if it has an argument from the first set, and none from the second.
_DEEPSPEED_ARGUMENTS = {
    "deepspeed",
    "zero_stage",
    "moe_expert_parallel_size",
    "expert_interval",
    "topk",
    "ds_sequence_parallel_size",
    "num_experts_switch",
    "create_moe_param_group",
}
_MEGATRON_CORE_ARGUMENTS = {"moe_router_topk", "expert_model_parallel_size"}


def translate_fork_arguments(arguments: MegatronArguments) -> None:
    """Adds the arguments with which current Megatron-LM would run the same job."""
    for old, new in _CURRENT_NAMES.items():
        # Early releases print 0 for a pipeline that is not used.
        if not arguments.is_set(new) and arguments.has(old) and arguments.values[old] != "0":
            arguments.values[new] = arguments.values[old]
    names = arguments.values.keys()
    if names & _DEEPSPEED_ARGUMENTS and not names & _MEGATRON_CORE_ARGUMENTS:
        _translate_deepspeed_attention(arguments)
        _translate_deepspeed_experts(arguments)
    if arguments.has("deepspeed"):
        _translate_zero_stage(arguments)
    _translate_deepseek_v2(arguments)


def _translate_deepspeed_attention(arguments: MegatronArguments) -> None:
    """The fork's attention is unfused by default, and it may split the sequence over GPUs."""
    values = arguments.values
    values.setdefault("transformer_impl", "local")
    if (degree := arguments.degree("ds_sequence_parallel_size")) > 1:
        values |= {"context_parallel_size": str(degree), "cp_comm_type": "a2a"}
        arguments.notes.append(
            "DeepSpeed splits the sequence with all-to-alls. They are timed as context parallelism "
            "whose ring does not overlap with compute."
        )


def _translate_deepspeed_experts(arguments: MegatronArguments) -> None:
    """By default every second layer has experts, and a token goes to one expert or is dropped."""
    values = arguments.values
    # The fork takes a list, with a count of experts for each MoE layer.
    listed_counts = arguments.text("num_experts") or "1"
    counts = set(re.findall(r"[^\s,\[\]]+", listed_counts)) or {"1"}
    if len(counts) > 1:
        raise InputError(
            f"--num-experts {listed_counts[:60]} makes a pyramid, whose layers have different "
            "numbers of experts. railsim needs the same number in every MoE layer. Give one number."
        )
    values["num_experts"] = "None" if counts == {"1"} else counts.pop()
    if arguments.has("num_experts_switch"):
        values["num_experts"] = str(arguments.count("num_experts_switch"))
        values["moe_router_topk"] = "1"
        return
    if not arguments.has("num_experts"):
        return
    layers = arguments.count("num_layers", "encoder_num_layers")
    period = arguments.count("expert_interval", default=2) or 1
    splits_experts = arguments.has("enable_expert_tensor_parallelism")
    values |= {
        "moe_layer_freq": f"([0]*{period - 1}+[1])*{layers // period}+[0]*{layers % period}",
        "moe_router_topk": str(arguments.degree("topk")),
        "expert_model_parallel_size": str(arguments.degree("moe_expert_parallel_size")),
        "expert_tensor_parallel_size": "None" if splits_experts else "1",
        "moe_token_dispatcher_type": "alltoall",
    }
    if arguments.switch("moe_token_dropping", not arguments.has("disable_moe_token_dropping")):
        capacity = arguments.text("moe_train_capacity_factor") or "1"
        values |= {"moe_pad_expert_input_to_capacity": "", "moe_expert_capacity_factor": capacity}
    if arguments.choice("mlp_type") == "residual":
        # Every token also passes through a dense MLP.
        values["moe_shared_expert_intermediate_size"] = str(dense_mlp_width(arguments))


def _translate_zero_stage(arguments: MegatronArguments) -> None:
    """DeepSpeed takes the stage from its JSON config, and `--zero-stage` should only repeat it."""
    stage = arguments.text("zero_optimization_stage", "zero_stage")
    if stage is None:
        arguments.notes.append(
            "The ZeRO stage is in DeepSpeed's config file, which is not opened, so stage 1 is "
            "assumed. Add --zero-stage to state it."
        )
    stage = (stage or "1").removesuffix(".0")
    if arguments.has("bf16") and stage == "0":
        arguments.notes.append(
            "DeepSpeed shards its BF16 optimizer even at ZeRO stage 0, so the plan has stage 1."
        )
        stage = "1"
    elif stage != "0":
        # ZeRO stores and reduces the gradients in the number format of the weights.
        arguments.values["grad_reduce_in_bf16"] = ""
    arguments.values["zero_optimization_stage"] = stage


def _translate_deepseek_v2(arguments: MegatronArguments) -> None:
    """Translates the latent attention and shared experts of ROCm's and Alibaba's forks.

    The forks had both before Megatron-LM did, and so gave them other flags.
    """
    values = arguments.values
    if arguments.has("qk_nope_head_dim"):
        values["multi_latent_attention"] = ""
        values["qk_head_dim"] = str(arguments.count("qk_nope_head_dim"))
        values["qk_pos_emb_head_dim"] = str(arguments.count("qk_rope_head_dim"))
    is_fork = arguments.has("qk_nope_head_dim") or _is_alibabas_deepseek(arguments)
    # In these forks a plain number is not a period. It counts the dense layers at the start.
    if is_fork and (dense_layers := arguments.text("moe_layer_freq") or "1").isdecimal():
        layers = arguments.count("num_layers")
        values["moe_layer_freq"] = f"[0]*{dense_layers}+[1]*({layers}-{dense_layers})"
    has_shared_width = arguments.has("moe_shared_expert_intermediate_size")
    if arguments.has("enable_shared_expert") and not has_shared_width:
        width = arguments.count("num_shared_experts") * arguments.count("moe_ffn_hidden_size")
        values["moe_shared_expert_intermediate_size"] = str(width)


def _is_alibabas_deepseek(arguments: MegatronArguments) -> bool:
    """Recognizes Alibaba's later scripts, which use Megatron-LM's flags for latent attention.

    They still give `--moe-layer-freq` the fork's meaning.
    """
    tokenizer = arguments.values.get("patch_tokenizer_type")
    return tokenizer == "DeepSeekV2Tokenizer" and arguments.has("multi_latent_attention")
