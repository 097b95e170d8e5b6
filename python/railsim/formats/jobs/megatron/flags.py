"""`megatron_flags`: a plan as the flags of Megatron-LM's `pretrain_gpt.py`."""

from collections.abc import Iterator
from itertools import groupby

from railsim._base.checks import instance_of
from railsim._base.errors import InputError
from railsim.formats.jobs.megatron.plan import SHARDING
from railsim.llm.groups import Degrees
from railsim.llm.model import Model, as_model
from railsim.llm.placement import DIMENSIONS, Placement
from railsim.llm.plan import Plan, check_plan, uses_flash
from railsim.llm.plan_table import layers_by_chunk
from railsim.llm.refusals import refusals

# The room for tokens on a GPU under a full CUDA graph, over the mean. It is Megatron-Bridge's.
_RANK_CAPACITY = 1.5


def megatron_flags(model: Model | str, plan: Plan) -> str:
    """The flags that run a plan in Megatron-LM, to add to those of the model and the data.

    Args:
        model: The model that the plan is for.
        plan: A plan for the software "megatron". One that Megatron would refuse is an error.

    Returns:
        One line of flags. Whatever no flag can say follows as shell comments.

    Example:
        >>> plan = rs.Plan(tp=2, dp=4, global_batch=64, recompute="none", overlap=())
        >>> rs.megatron_flags("llama3-8b", plan).split()[:2]
        ['--tensor-model-parallel-size', '2']
    """
    model, plan = as_model(model), instance_of("plan", plan, Plan, "rs.Plan")
    check_plan(plan, model, plan.n_gpus)
    if plan.software != "megatron" or plan.schedule != "1f1b" or plan.batch_per_replica:
        raise InputError(
            "Megatron has flags only for a plan with software='megatron', schedule='1f1b' and "
            "the same batch in every replica."
        )
    if refused := refusals(plan, model):
        raise InputError(" ".join(refused))
    groups = (_degrees, _stages, _sharding, _recompute, _overlap, _kernels, _experts)
    flags = [flag for group in groups for flag in group(model, plan)]
    return "\n".join([" ".join(flags), *(f"# {line}" for line in _remarks(model, plan))])


def _degrees(model: Model, plan: Plan) -> Iterator[str]:
    yield f"--tensor-model-parallel-size {plan.tp}"
    yield f"--pipeline-model-parallel-size {plan.pp}"
    if plan.cp > 1:
        yield f"--context-parallel-size {plan.cp}"
    if model.experts:
        yield f"--expert-model-parallel-size {plan.ep}"
        yield f"--expert-tensor-parallel-size {Degrees.of(plan).etp}"
    if plan.sequence_parallel and plan.tp > 1:
        yield "--sequence-parallel"
    if not _is_in_order(plan, DIMENSIONS) and _has_pp_before_dp(plan):
        yield "--use-tp-pp-dp-mapping"
    yield f"--micro-batch-size {plan.microbatch}"
    yield f"--global-batch-size {plan.global_batch}"


def _stages(model: Model, plan: Plan) -> Iterator[str]:
    layers = layers_by_chunk(model, plan).tolist()
    if len(set(layers)) == 1:
        if plan.interleave > 1:
            yield f"--num-virtual-stages-per-pipeline-rank {plan.interleave}"
        return
    first, *middle, last = (f"t*{count}" if count > 1 else "t" * count for count in layers)
    runs = ((chunk, len([*same])) for chunk, same in groupby(middle))
    between = "".join(f"({chunk}|)*{n}" if n > 1 else f"{chunk}|" for chunk, n in runs)
    yield f'--pipeline-model-parallel-layout "E{first}|{between}{last}{"m" * model.mtp_layers}L"'


def _sharding(model: Model, plan: Plan) -> Iterator[str]:
    if plan.zero:
        yield "--use-distributed-optimizer"
    if plan.zero > 1:
        yield "--use-megatron-fsdp --ckpt-format fsdp_dtensor"
        yield f"--data-parallel-sharding-strategy {SHARDING[plan.zero]}"
    if plan.dp_shard and plan.dp_shard < plan.dp:
        yield f"--num-distributed-optimizer-instances {plan.dp // plan.dp_shard}"
    if plan.gradients == "bf16":
        yield "--grad-reduce-in-bf16"


def _recompute(model: Model, plan: Plan) -> Iterator[str]:
    if plan.recompute == "full":
        yield "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
    elif plan.recompute != "none":
        is_flash, redoes_mlp = uses_flash(model, plan.attention), plan.recompute == "mlp"
        modules = {
            "core_attn": not is_flash,
            "layernorm": is_flash,
            "mla_up_proj": is_flash and model.kv_rank,
            "moe_act": is_flash and model.experts and not redoes_mlp,
            "mlp": redoes_mlp and model.moe_layers < model.layers,
            "moe": redoes_mlp and model.experts,
        }
        chosen = " ".join(module for module, is_redone in modules.items() if is_redone)
        yield f"--recompute-granularity selective --recompute-modules {chosen}"


def _overlap(model: Model, plan: Plan) -> Iterator[str]:
    """Megatron overlaps cp and interleaved sends unless it is told not to."""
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


def _kernels(model: Model, plan: Plan) -> Iterator[str]:
    yield "--bf16"
    if plan.precision == "fp4":
        yield "--fp4-format e2m1"
    elif plan.precision == "fp8" and plan.fused_experts:
        yield "--fp8-format e4m3 --fp8-recipe mxfp8"
    elif plan.precision == "fp8":
        # The default, delayed scaling, cannot recompute norms or activations.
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


def _experts(model: Model, plan: Plan) -> Iterator[str]:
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
        yield f"--moe-expert-rank-capacity-factor {_RANK_CAPACITY} --moe-paged-stash"


def _remarks(model: Model, plan: Plan) -> Iterator[str]:
    if plan.fused_experts and model.experts:
        yield "Set NVTE_CUTEDSL_FUSED_GROUPED_MLP=1 in the environment."
    if plan.fp8_dispatch and model.experts:
        yield "The plan dispatches tokens in FP8, and these flags do so in BF16."
    if not (_is_in_order(plan, DIMENSIONS) or _has_pp_before_dp(plan)):
        yield f"No flag gives the placement {plan.placement!r}: the launcher must order the ranks."


def _has_pp_before_dp(plan: Plan) -> bool:
    """In Megatron's second order of ranks, spread experts would lie otherwise than in a plan."""
    return plan.ep == 1 and _is_in_order(plan, ("tp", "cp", "pp", "dp"))


def _is_in_order(plan: Plan, order: tuple[str, ...]) -> bool:
    """Whether the placement is what numbering the ranks in this order gives."""
    placement = Placement.parse(plan.placement)
    degree = dict(zip(DIMENSIONS, plan.degrees, strict=True))
    inside = dict(zip(DIMENSIONS, placement.inside or (1, 1, 1, 1), strict=True))
    near = [name for name in DIMENSIONS if inside[name] > 1]
    far = [name for name in placement.order if degree[name] > inside[name]]
    # One dimension may straddle the edge of a domain. Within a domain, the order is of no matter.
    nearest_first = sorted(near, key=lambda name: (name in far, order.index(name))) + far
    return nearest_first == sorted(nearest_first, key=order.index)
