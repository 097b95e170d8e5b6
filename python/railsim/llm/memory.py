"""The memory that one GPU of each pipeline stage needs in training."""

import numpy as np

from railsim._base.columns import Floats, floats
from railsim.llm.plan import BYTES_PER_ELEMENT
from railsim.llm.plan_table import Amount, PerBlock, PlanTable, StageTable

# We assume that the driver, the collective library's buffers and fragmentation take the rest.
USABLE_SHARE = 0.93
# Adam keeps an FP32 weight and two moments.
_OPTIMIZER_BYTES = 12
# A loss that is not fused holds one more copy of the logits, in FP32.
_UNFUSED_LOGIT_BYTES = 4


def memory_by_part(plans: PlanTable, stages: StageTable) -> dict[str, Floats]:
    """Returns the bytes of the weights, the gradients and so on, each by [stage, plan]."""
    unsharded = sum(stages.total_held(counts) for counts in plans.parameters.values())
    sharded = sum(
        stages.total_held(counts) / plans.ranks(group) for group, counts in plans.parameters.items()
    )
    # Stages that hold the same blocks share the optimizer's state for them.
    optimized = np.where(plans.zero >= 1, sharded / plans.pipeline.stages_per_chunk, unsharded)
    stored, recomputed = _activations(plans)
    holds_head = stages.held_blocks.head > 0
    return {
        "weights": 2 * np.where(plans.zero >= 3, sharded, unsharded),
        "gradients": plans.gradient_bytes * np.where(plans.zero >= 2, sharded, unsharded),
        "optimizer": _OPTIMIZER_BYTES * optimized,
        "activations": stages.total(stored) * stages.in_flight,
        "workspace": recomputed + _unsharded_layer(plans) + _logits(plans) * holds_head,
    }


def total_memory(plans: PlanTable, stages: StageTable) -> Floats:
    """Returns the bytes that one GPU needs, by [stage, plan]."""
    return floats(sum(memory_by_part(plans, stages).values()))


def _activations(plans: PlanTable) -> tuple[PerBlock, Floats]:
    """Returns the bytes that each block stores for the backward pass, and the most recomputed.

    The second result is the workspace that recomputing one layer needs. For a GPT layer, the count
    equals the 34 + 5·heads·seq/hidden bytes per element of Korthikanti et al. (arXiv 2205.05198).
    It is written out tensor by tensor, so that it holds for other kinds of layer too.
    """
    model = plans.model
    bytes_per_score = 5 if model.dropout else 2
    # Flash attention keeps only one FP32 sum for each row of scores.
    bytes_per_query = 4 if plans.uses_flash else model.seq_len * bytes_per_score
    scores = plans.tokens / plans.tp * model.heads * bytes_per_query
    everything = _layer_activations(plans, selective=False)
    selected = _layer_activations(plans, selective=True)

    def stored(without_recomputing: Amount, with_recomputing: Amount) -> Floats:
        tensors = np.where(plans.recomputes_cheap_ops, with_recomputing, without_recomputing)
        tensors = tensors + np.where(plans.recomputes_scores, 0, scores)
        only_the_input = 2 * plans.norm_tokens * model.hidden
        return floats(np.where(plans.recomputes_layers, only_the_input, tensors))

    dense = stored(everything.dense, selected.dense)
    moe = stored(everything.moe, selected.moe) if model.experts else 0.0
    head = model.mtp_layers * (moe if model.last_layer_has_experts else dense)
    recomputed_dense = everything.dense + scores - dense
    recomputed_moe = everything.moe + scores - moe if model.experts else 0
    return PerBlock(dense, moe, head=head), floats(np.maximum(recomputed_dense, recomputed_moe))


def _layer_activations(plans: PlanTable, selective: bool) -> PerBlock:
    """Returns the bytes that a dense layer and an MoE layer store, without attention's scores.

    With `selective`, a layer drops what is cheap to compute again: the outputs of norms and
    activation functions, the expanded heads of latent attention, and any matrix products that the
    software recomputes. It stores the MLP's other activations in the plan's precision, but in no
    less than a byte each. Plans that recompute the MLP then store none of its activations.
    """
    model = plans.model
    tokens_per_gpu = plans.tokens / plans.tp
    # The input of a matrix product is stored in the precision in which the product read it.
    element_bytes = BYTES_PER_ELEMENT[plans.common.precision]
    input_bytes = 0.0 if selective else element_bytes
    stored_products = 1 - plans.software.redone_products if selective else 1.0
    dropout_mask_bytes = 1 if model.dropout else 0
    residual = plans.norm_tokens * model.hidden * 2 * (2 + input_bytes + dropout_mask_bytes)

    qkv_width = 0 if selective and model.kv_rank else model.q_width + plans.kv_width * plans.tp
    qkv_width = qkv_width + model.extra_width
    attention_width = stored_products * qkv_width + model.out_width + model.q_rank + model.kv_rank
    attention = 2 * tokens_per_gpu * attention_width

    up_projections = 2 if model.gated else 1
    output_bytes = max(element_bytes, 1) if selective else 2
    per_mlp_unit = up_projections * stored_products * output_bytes + input_bytes
    per_expert = per_mlp_unit * model.expert_ffn + element_bytes * plans.etp * model.hidden
    routed = model.top_k * per_expert
    dense_mlp = tokens_per_gpu * per_mlp_unit * model.ffn
    moe_mlp = tokens_per_gpu * (per_mlp_unit * model.shared_ffn + routed * plans.expert_imbalance)
    stores_mlp = ~(selective & plans.recomputes_mlp)
    return PerBlock(
        dense=residual + attention + dense_mlp * stores_mlp,
        moe=residual + attention + moe_mlp * stores_mlp,
    )


def _unsharded_layer(plans: PlanTable) -> Floats:
    """Returns the bytes of the one layer that ZeRO holds unsharded at a time.

    ZeRO 2 holds the layer's gradients, and ZeRO 3 its weights too.
    """
    parameters = PerBlock.total(plans.parameters.values())
    per_parameter = plans.gradient_bytes * (plans.zero >= 2) + 2 * (plans.zero >= 3)
    is_sharded = plans.ranks("dp") > 1
    return floats(per_parameter * np.maximum(parameters.dense, parameters.moe) * is_sharded)


def _logits(plans: PlanTable) -> Floats:
    model = plans.model
    per_logit = plans.software.logit_bytes + (0 if plans.fuses_loss else _UNFUSED_LOGIT_BYTES)
    return floats(per_logit * plans.tokens * model.vocab / plans.tp * (1 + model.mtp_layers))
