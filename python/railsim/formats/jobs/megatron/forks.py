"""Rewrites the arguments of Megatron's forks and first releases as those of today's Megatron-LM.

Each fork keeps its own defaults. They are those of deepspeedai/Megatron-DeepSpeed at 4efb479, of
ROCm/Megatron-LM's DeepSeek-V2 at 18c32cb, and of alibaba/Pai-Megatron-Patch at a098ca5.
"""

import re

from railsim._base.errors import InputError
from railsim.formats.jobs.megatron.arguments import Arguments
from railsim.formats.jobs.megatron.model import dense_width

# Each name on the left gives its value to the one on the right, unless that one is set.
_RENAMED = {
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
_OF_DEEPSPEED = (
    "deepspeed",
    "zero_stage",
    "moe_expert_parallel_size",
    "expert_interval",
    "topk",
    "ds_sequence_parallel_size",
    "num_experts_switch",
    "create_moe_param_group",
)
_OF_MEGATRON_CORE = ("moe_router_topk", "expert_model_parallel_size")


def translate(arguments: Arguments) -> None:
    for old, new in _RENAMED.items():
        # The first releases print 0 for a pipeline that is not used.
        if not arguments.is_set(new) and arguments.has(old) and arguments.values[old] != "0":
            arguments.values[new] = arguments.values[old]
    names = arguments.values.keys()
    if names & {*_OF_DEEPSPEED} and not names & {*_OF_MEGATRON_CORE}:
        _megatron_deepspeed(arguments)
        _deepspeed_experts(arguments)
    if arguments.has("deepspeed"):
        _zero(arguments)
    _deepseek_v2(arguments)


def _megatron_deepspeed(arguments: Arguments) -> None:
    values = arguments.values
    values.setdefault("transformer_impl", "local")
    if (ways := arguments.degree("ds_sequence_parallel_size")) > 1:
        values |= {"context_parallel_size": str(ways), "cp_comm_type": "a2a"}
        arguments.notes.append(
            "DeepSpeed splits the sequence with all-to-alls. They are timed as context parallelism "
            "whose ring does not run beside compute."
        )


def _deepspeed_experts(arguments: Arguments) -> None:
    """By default every second layer has experts, and a token goes to one of them or is dropped."""
    values, listed = arguments.values, arguments.text("num_experts") or "1"
    counts = {*re.findall(r"[^\s,\[\]]+", listed)} or {"1"}
    if len(counts) > 1:
        raise InputError(
            f"--num-experts {listed[:60]} makes a pyramid, whose layers have different counts of "
            "experts. railsim's models have one count. Give that."
        )
    values["num_experts"] = "None" if counts == {"1"} else counts.pop()
    if arguments.has("num_experts_switch"):
        values |= {
            "num_experts": str(arguments.count("num_experts_switch")),
            "moe_router_topk": "1",
        }
        return
    if not arguments.has("num_experts"):
        return
    layers = arguments.count("num_layers", "encoder_num_layers")
    every = arguments.count("expert_interval", default=2) or 1
    splits_experts = arguments.has("enable_expert_tensor_parallelism")
    values |= {
        "moe_layer_freq": f"([0]*{every - 1}+[1])*{layers // every}+[0]*{layers % every}",
        "moe_router_topk": str(arguments.degree("topk")),
        "expert_model_parallel_size": str(arguments.degree("moe_expert_parallel_size")),
        "expert_tensor_parallel_size": "None" if splits_experts else "1",
        "moe_token_dispatcher_type": "alltoall",
    }
    if arguments.switch("moe_token_dropping", not arguments.has("disable_moe_token_dropping")):
        capacity = arguments.text("moe_train_capacity_factor") or "1"
        values |= {"moe_pad_expert_input_to_capacity": "", "moe_expert_capacity_factor": capacity}
    if arguments.word("mlp_type") == "residual":
        # Every token also passes through a dense MLP.
        values["moe_shared_expert_intermediate_size"] = str(dense_width(arguments))


def _zero(arguments: Arguments) -> None:
    """DeepSpeed takes the stage from its own file, and `--zero-stage` is meant to repeat that."""
    stage = arguments.text("zero_optimization_stage", "zero_stage")
    arguments.asked.add("zero_stage")
    if stage is None:
        arguments.notes.append(
            "The ZeRO stage is in DeepSpeed's own file, and is taken to be 1. Add --zero-stage."
        )
    stage = (stage or "1").removesuffix(".0")
    if arguments.has("bf16") and stage == "0":
        arguments.notes.append("DeepSpeed's optimizer for BF16 is sharded, as ZeRO stage 1 is.")
        stage = "1"
    elif stage != "0":
        # ZeRO keeps and sums the gradients in the type of the weights.
        arguments.values["grad_reduce_in_bf16"] = ""
    arguments.values["zero_optimization_stage"] = stage


def _deepseek_v2(arguments: Arguments) -> None:
    """The forks of ROCm and Alibaba had latent attention and shared experts before Megatron-LM."""
    values = arguments.values
    if arguments.has("qk_nope_head_dim"):
        values["multi_latent_attention"] = ""
        values["qk_head_dim"] = str(arguments.count("qk_nope_head_dim"))
        values["qk_pos_emb_head_dim"] = str(arguments.count("qk_rope_head_dim"))
    is_of_the_fork = arguments.has("qk_nope_head_dim") or _is_alibabas_deepseek(arguments)
    # Here a number counts the dense layers at the start, and is no period.
    if is_of_the_fork and (dense := arguments.text("moe_layer_freq") or "1").isdecimal():
        layers = arguments.count("num_layers")
        values["moe_layer_freq"] = f"[0]*{dense}+[1]*({layers}-{dense})"
    has_its_width = arguments.has("moe_shared_expert_intermediate_size")
    if arguments.has("enable_shared_expert") and not has_its_width:
        width = arguments.count("num_shared_experts") * arguments.count("moe_ffn_hidden_size")
        values["moe_shared_expert_intermediate_size"] = str(width)


def _is_alibabas_deepseek(arguments: Arguments) -> bool:
    """Its later scripts have Megatron-LM's names for latent attention, and the fork's layers."""
    tokenizer = arguments.values.get("patch_tokenizer_type")
    return tokenizer == "DeepSeekV2Tokenizer" and arguments.has("multi_latent_attention")
