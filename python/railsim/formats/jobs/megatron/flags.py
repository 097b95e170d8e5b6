"""Writes a plan as the flags of Megatron-LM's `pretrain_gpt.py`."""

from collections.abc import Iterator
from itertools import groupby

from railsim._base.checks import instance_of
from railsim._base.errors import InputError
from railsim.formats.jobs.megatron.plan import SHARDING_STRATEGIES
from railsim.llm.groups import Degrees
from railsim.llm.model import Model, as_model
from railsim.llm.placement import DIMENSIONS, PlanPlacement
from railsim.llm.plan import Plan, check_plan, uses_flash
from railsim.llm.plan_table import layers_by_chunk
from railsim.llm.refusals import refusals

# Under a full CUDA graph, each GPU reserves room for this many times the mean number of tokens.
# The value is Megatron-Bridge's.
_RANK_CAPACITY_FACTOR = 1.5


def megatron_flags(model: Model | str, plan: Plan) -> str:
    """Writes the command-line flags that run a plan in Megatron-LM.

    Add them to your flags for the model and the data. They pass Megatron-LM's own checks of its
    arguments at commit d98e8a6, and `read_job` reads them back. They have not been run on GPUs.

    Args:
        model: The model that the plan is for, or its name in the catalogue.
        plan: A plan with the software "megatron", the schedule "1f1b", and the same batch in
            every replica.

    Returns:
        One line of flags. Anything that no flag can express, such as an unusual placement, follows
        on further lines as shell comments.

    Raises:
        InputError: The plan is not of that kind, or Megatron would refuse it.

    Example:
        >>> plan = rs.Plan(tp=2, dp=4, global_batch=64, recompute="none", overlap=())
        >>> print(rs.megatron_flags("llama3-8b", plan).replace(" --", "\\n--"))
        --tensor-model-parallel-size 2
        --pipeline-model-parallel-size 1
        --sequence-parallel
        --micro-batch-size 1
        --global-batch-size 64
        --bf16
        --cross-entropy-loss-fusion
    """
    model = as_model(model)
    plan = instance_of("plan", plan, Plan, "rs.Plan")
    check_plan(plan, model, plan.n_gpus)
    if plan.software != "megatron" or plan.schedule != "1f1b" or plan.batch_per_replica:
        raise InputError(
            "Megatron has flags only for a plan with software='megatron', schedule='1f1b' and "
            "the same batch in every replica."
        )
    if refused := refusals(plan, model):
        raise InputError(" ".join(refused))
    writers = (
        _degree_flags,
        _pipeline_flags,
        _sharding_flags,
        _recompute_flags,
        _overlap_flags,
        _kernel_flags,
        _expert_flags,
    )
    flags = [flag for write in writers for flag in write(model, plan)]
    comments = [f"# {comment}" for comment in _shell_comments(model, plan)]
    return "\n".join([" ".join(flags), *comments])


def _degree_flags(model: Model, plan: Plan) -> Iterator[str]:
    yield f"--tensor-model-parallel-size {plan.tp}"
    yield f"--pipeline-model-parallel-size {plan.pp}"
    if plan.cp > 1:
        yield f"--context-parallel-size {plan.cp}"
    if model.experts:
        yield f"--expert-model-parallel-size {plan.ep}"
        yield f"--expert-tensor-parallel-size {Degrees.of(plan).etp}"
    if plan.sequence_parallel and plan.tp > 1:
        yield "--sequence-parallel"
    if not _follows_rank_order(plan, DIMENSIONS) and _fits_tp_pp_dp_mapping(plan):
        yield "--use-tp-pp-dp-mapping"
    yield f"--micro-batch-size {plan.microbatch}"
    yield f"--global-batch-size {plan.global_batch}"


def _pipeline_flags(model: Model, plan: Plan) -> Iterator[str]:
    layers = layers_by_chunk(model, plan).tolist()
    if len(set(layers)) == 1:
        if plan.interleave > 1:
            yield f"--num-virtual-stages-per-pipeline-rank {plan.interleave}"
        return
    yield f'--pipeline-model-parallel-layout "{_pipeline_layout(layers, model.mtp_layers)}"'


def _pipeline_layout(chunk_layers: list[int], mtp_layers: int) -> str:
    """Writes the number of layers in each chunk in Megatron's notation.

    `E` is the embedding, `t` a layer, `m` a layer of multi-token prediction, and `L` the loss.
    A bar ends a chunk, and `*` repeats what stands before it.

    Example:
        >>> _pipeline_layout([2, 3, 3, 1], mtp_layers=1)
        'Et*2|(t*3|)*2tmL'
    """
    first, *middle, last = (f"t*{count}" if count > 1 else "t" * count for count in chunk_layers)
    layout = f"E{first}|"
    for chunk, equal_chunks in groupby(middle):
        repeats = len(list(equal_chunks))
        layout += f"({chunk}|)*{repeats}" if repeats > 1 else f"{chunk}|"
    return f"{layout}{last}{'m' * mtp_layers}L"


def _sharding_flags(model: Model, plan: Plan) -> Iterator[str]:
    if plan.zero:
        yield "--use-distributed-optimizer"
    if plan.zero > 1:
        yield "--use-megatron-fsdp --ckpt-format fsdp_dtensor"
        yield f"--data-parallel-sharding-strategy {SHARDING_STRATEGIES[plan.zero]}"
    if plan.dp_shard and plan.dp_shard < plan.dp:
        yield f"--num-distributed-optimizer-instances {plan.dp // plan.dp_shard}"
    if plan.gradients == "bf16":
        yield "--grad-reduce-in-bf16"


def _recompute_flags(model: Model, plan: Plan) -> Iterator[str]:
    if plan.recompute == "full":
        yield "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
    elif plan.recompute != "none":
        is_flash = uses_flash(model, plan.attention)
        recomputes_mlp = plan.recompute == "mlp"
        modules = {
            "core_attn": not is_flash,
            "layernorm": is_flash,
            "mla_up_proj": is_flash and model.kv_rank,
            "moe_act": is_flash and model.experts and not recomputes_mlp,
            "mlp": recomputes_mlp and model.moe_layers < model.layers,
            "moe": recomputes_mlp and model.experts,
        }
        chosen = " ".join(module for module, is_recomputed in modules.items() if is_recomputed)
        yield f"--recompute-granularity selective --recompute-modules {chosen}"


def _overlap_flags(model: Model, plan: Plan) -> Iterator[str]:
    """Megatron overlaps context parallelism and interleaved sends by default, and nothing else."""
    if "dp" in plan.overlap:
        yield "--overlap-grad-reduce"
    if "dp" in plan.overlap and plan.zero:
        yield "--overlap-param-gather"
    if "tp" in plan.overlap and plan.tp > 1:
        yield "--tp-comm-overlap"
    if "ep" in plan.overlap and plan.ep > 1:
        yield "--overlap-moe-expert-parallel-comm"
    if "pp" not in plan.overlap and plan.interleave > 1:
        yield "--no-overlap-p2p-communication"
    if "cp" not in plan.overlap and plan.cp > 1:
        yield "--cp-comm-type all_gather"


def _kernel_flags(model: Model, plan: Plan) -> Iterator[str]:
    yield "--bf16"
    if plan.precision == "fp4":
        yield "--fp4-format e2m1"
    elif plan.precision == "fp8" and plan.fused_experts:
        yield "--fp8-format e4m3 --fp8-recipe mxfp8"
    elif plan.precision == "fp8":
        # Megatron's default recipe is delayed scaling, which cannot recompute norms or activations.
        yield "--fp8-format hybrid --fp8-recipe tensorwise"
    if not uses_flash(model, plan.attention):
        yield "--attention-backend unfused"
    elif plan.fused_loss:
        yield "--cross-entropy-loss-fusion"
    if plan.cuda_graphs == "full":
        yield "--cuda-graph-impl full_iteration --no-check-for-nan-in-loss-and-grad"
    elif plan.cuda_graphs == "partial":
        modules = "attn moe_router moe_preprocess" if model.experts else "attn mlp"
        yield f"--cuda-graph-impl transformer_engine --cuda-graph-modules {modules}"


def _expert_flags(model: Model, plan: Plan) -> Iterator[str]:
    if not model.experts:
        return
    yield "--moe-grouped-gemm --moe-permute-fusion --moe-router-fusion"
    if plan.dispatch == "all_to_all":
        yield "--moe-token-dispatcher-type alltoall"
    else:
        yield f"--moe-token-dispatcher-type flex --moe-flex-dispatcher-backend {plan.dispatch}"
    if plan.fused_experts:
        yield "--use-transformer-engine-op-fuser --moe-mlp-glu-interleave-size 32"
    if plan.drops_tokens:
        yield "--moe-expert-capacity-factor 1 --moe-pad-expert-input-to-capacity"
    elif plan.cuda_graphs == "full":
        yield f"--moe-expert-rank-capacity-factor {_RANK_CAPACITY_FACTOR} --moe-paged-stash"


def _shell_comments(model: Model, plan: Plan) -> Iterator[str]:
    if plan.fused_experts and model.experts:
        yield "Set NVTE_CUTEDSL_FUSED_GROUPED_MLP=1 in the environment."
    if plan.fp8_dispatch and model.experts:
        yield "The plan dispatches tokens in FP8, but these flags dispatch them in BF16."
    if not (_follows_rank_order(plan, DIMENSIONS) or _fits_tp_pp_dp_mapping(plan)):
        yield f"No flag gives the placement {plan.placement!r}: the launcher must order the ranks."


def _fits_tp_pp_dp_mapping(plan: Plan) -> bool:
    """Whether `--use-tp-pp-dp-mapping` gives the plan's placement.

    With expert parallelism it never does, since the flag places the experts differently.
    """
    return plan.ep == 1 and _follows_rank_order(plan, ("tp", "cp", "pp", "dp"))


def _follows_rank_order(plan: Plan, order: tuple[str, ...]) -> bool:
    """Whether numbering the ranks in this order of dimensions gives the plan's placement."""
    placement = PlanPlacement.parse(plan.placement)
    degree = dict(zip(DIMENSIONS, plan.degrees, strict=True))
    degree_in_domain = dict(zip(DIMENSIONS, placement.inside or (1, 1, 1, 1), strict=True))
    inside = [name for name in DIMENSIONS if degree_in_domain[name] > 1]
    across = [name for name in placement.order if degree[name] > degree_in_domain[name]]
    # The order inside a domain does not matter, except that a dimension which continues across
    # domains must come last.
    nearest_first = sorted(inside, key=lambda name: (name in across, order.index(name))) + across
    return nearest_first == sorted(nearest_first, key=order.index)
