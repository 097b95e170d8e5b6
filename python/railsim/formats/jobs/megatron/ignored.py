"""Sorts the flags that nothing looked up: some affect speed, some are harmless, some unknown."""

import re

from railsim.formats.jobs.megatron.arguments import MegatronArguments, as_flag

# These arguments affect speed. A log prints every argument, so each is compared with its default.
_OFF_BY_DEFAULT = """
    calculate_per_token_loss ddp_average_in_collective ddp_bucket_size ddp_num_buckets
    ddp_pad_buckets_for_high_nccl_busbw ddp_reduce_scatter_with_fp32_accumulation
    defer_embedding_wgrad_compute delay_wgrad_compute deterministic_mode disable_jit_fuser
    distribute_saved_activations enable_mhc_connections fine_grained_activation_offloading
    first_last_layers_bf16 fp32_residual_connection fp4_param_gather fp8_param_gather
    freeze_all_layers fsdp_double_buffer
    hierarchical_context_parallel_sizes hybrid_context_parallel manual_gc
    microbatch_group_size_per_vp_stage moe_expert_capacity_factor moe_expert_rank_capacity_factor
    moe_grouped_gemm moe_mlp_glu_interleave_size moe_paged_stash moe_permute_fusion moe_router_dtype
    moe_router_force_load_balancing moe_router_fusion moe_router_topk_limited_devices
    moe_shared_expert_overlap nccl_communicator_config_path nccl_ub optimizer_cpu_offload
    optimizer_cuda_graph overlap_p2p_comm_warmup_flush overlap_param_gather_with_optimizer_step
    profile qk_layernorm rampup_batch_size reset_attention_mask step_batch_size_schedule
    tp_comm_overlap_cfg tp_comm_overlap_rs_dgrad use_precision_aware_optimizer use_pytorch_profiler
    use_ring_exchange_p2p use_sharp
    cpu_optimizer checkpoint_in_cpu use_tutel ds_sequence_parallel_fpdt
"""
_DEFAULTS = dict.fromkeys(_OFF_BY_DEFAULT.split(), "False") | {
    "cp_comm_type": "p2p",
    "cpu_offloading_num_layers": "0",
    "cross_entropy_fusion_impl": "native",
    "distributed_backend": "nccl",
    "empty_unused_memory_level": "0",
    "fp8_recipe": "delayed",
    "num_workers": "2",
    "optimizer": "adam",
    "outer_dp_sharding_strategy": "no_shard",
    "timing_log_level": "0",
}
# These arguments are on by default. Each maps to the flag that turns it off.
_TURNED_OFF_BY = {
    "bias_dropout_fusion": "no_bias_dropout_fusion",
    "bias_swiglu_fusion": "no_bias_swiglu_fusion",
    "check_for_nan_in_loss_and_grad": "no_check_for_nan_in_loss_and_grad",
    "create_attention_mask_in_dataloader": "no_create_attention_mask_in_dataloader",
    "gradient_accumulation_fusion": "no_gradient_accumulation_fusion",
    "masked_softmax_fusion": "no_masked_softmax_fusion",
    "scatter_gather_tensors_in_pipeline": "no_scatter_gather_tensors_in_pipeline",
}
# The flags that are typed under another name than the log prints.
_TYPED_NAMES = {
    "microbatch_group_size_per_vp_stage": "microbatch_group_size_per_virtual_pipeline_stage",
    "nccl_ub": "use_nccl_ub",
    "overlap_p2p_comm_warmup_flush": "overlap_p2p_communication_warmup_flush",
}
# A command lists only what the user chose, so patterns can recognize whole families of its flags.
_AFFECTS_SPEED = re.compile(
    r"fus(ion|e)|cuda_graph|offload|overlap|fsdp|nccl|^(no_|use_)?(ddp|fp[48]|tp_comm)_|_num_sms|"
    r"dtype$|recompute|^manual_gc|persist_layer|align_|wgrad|deepspeed|weight_shards|_in_bf16|"
    r"async_tensor|partition_activations"
)
_HARMLESS = re.compile(
    r"(^|_)(lr|log|logging|save|load|ckpt|checkpoint|eval|exit|init|seed|data|path|dir|file|files|"
    r"tokenizer|tiktoken|wandb|tensorboard|adam|loss|decay|warmup|rotary|rope|yarn|mscale|train|"
    r"timeout|profile|rank|master|rdzv|nproc|nnodes|eod|mcore|epsilon|normalization|split|vocab)"
    r"(_|$)|^(world_size|linear_conv_kernel_dim|dataloader_type|is_hybrid_model|rerun_mode|"
    r"disable_gloo_process_groups|te_rng_tracker|add_qkv_bias|"
    r"clip_grad|max_position_embeddings|finetune|hysteresis|squared_relu|openai_gelu|spec|"
    r"reset_position_ids|apply_layernorm_1p|enable_experimental|attention_softmax_in_fp32|"
    r"softmax_type|glu_linear_offset|activation_func_clamp_value|override_opt_param_scheduler|"
    r"trust_remote_code|embed_layernorm|(no|apply)_query_key_layer_scaling|use_cpu_initialization)$"
    r"|^moe_router_(pre_softmax|score_function|topk_scaling_factor|enable_expert_bias|bias_update)"
)


def ignored_flags(arguments: MegatronArguments) -> tuple[str, ...]:
    """Lists the flags that affect speed but were not read, spelled as they are typed.

    Call it after the model and the plan are read. It adds a note on any flags that are unknown.
    """
    values = arguments.values
    # `cp_comm_type` is read to decide the overlap, but only its default is really modelled.
    unread = [name for name in values if name not in arguments.looked_up or name == "cp_comm_type"]
    ignored = [name for name in unread if name in _DEFAULTS and _is_changed(arguments, name)]
    if arguments.is_log:
        ignored += [flag for name, flag in _TURNED_OFF_BY.items() if values.get(name) == "False"]
    else:
        speed_flags = {*_TURNED_OFF_BY.values(), *_TYPED_NAMES.values()}
        unlisted = [name for name in unread if name not in _DEFAULTS]
        ignored += [name for name in unlisted if name in speed_flags or _AFFECTS_SPEED.search(name)]
        unknown = [name for name in unlisted if not (name in ignored or _HARMLESS.search(name))]
        if unknown:
            flags = " ".join(map(as_flag, unknown))
            arguments.notes.append(f"These flags are unknown, or have no effect here: {flags}.")
    return tuple(sorted(as_flag(_TYPED_NAMES.get(name, name)) for name in ignored))


def _is_changed(arguments: MegatronArguments, name: str) -> bool:
    """Whether an argument differs from its default. A log may print it as a list, like ['p2p']."""
    return arguments.is_set(name) and arguments.values[name].strip("[']") != _DEFAULTS[name]
