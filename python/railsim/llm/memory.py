"""What one GPU of each stage holds."""

import numpy as np

from railsim._base.columns import Floats, floats
from railsim.llm.plan import BYTES
from railsim.llm.plan_table import Amount, Blocks, Plans, Stages

# An assumption: the driver, the collective library's buffers and fragmentation take the rest.
USABLE_SHARE = 0.93
# Adam keeps an FP32 weight and two moments.
_OPTIMIZER_BYTES = 12
# A loss that is not fused holds one more copy of the logits, in FP32.
_UNFUSED_LOGIT_BYTES = 4


def memory_items(plans: Plans, stages: Stages) -> dict[str, Floats]:
    """Bytes by item, for each stage and plan."""
    whole = sum(stages.held(each) for each in plans.parameters.values())
    shard = sum(stages.held(each) / plans.ranks(group) for group, each in plans.parameters.items())
    # Stages that hold the same blocks share the optimizer's state for them.
    optimizer = np.where(plans.zero >= 1, shard / plans.pipeline.copies, whole)
    kept, redone = _activations(plans)
    return {
        "weights": 2 * np.where(plans.zero >= 3, shard, whole),
        "gradients": plans.gradient_bytes * np.where(plans.zero >= 2, shard, whole),
        "optimizer": _OPTIMIZER_BYTES * optimizer,
        "activations": stages.total(kept) * stages.in_flight,
        "workspace": redone + _unsharded_layer(plans) + _logits(plans) * (stages.own.head > 0),
    }


def memory_held(plans: Plans, stages: Stages) -> Floats:
    """Bytes in all, for each stage and plan."""
    return floats(sum(memory_items(plans, stages).values()))


def _activations(plans: Plans) -> tuple[Blocks, Floats]:
    """What a layer keeps for its backward pass, and what recomputing one layer brings back.

    For a GPT layer this is the 34 + 5·heads·seq/hidden bytes a number of Korthikanti et al.
    (arXiv 2205.05198), written out by tensor so that it holds for other layers too.
    """
    model, cheap = plans.model, plans.recomputes_cheap
    # Flash attention keeps one sum for each row of scores.
    per_query = 4 if plans.flash else model.seq_len * (5 if model.dropout else 2)
    scores = plans.tokens / plans.tp * model.heads * per_query
    whole, lean = _layer(plans, lean=False), _layer(plans, lean=True)

    def kept(kind: int) -> Floats:
        stored = np.where(cheap, lean[kind], whole[kind]) + np.where(
            plans.recomputes_scores, 0, scores
        )
        return floats(
            np.where(plans.recomputes_layers, 2 * plans.own_tokens * model.hidden, stored)
        )

    dense, moe = kept(0), kept(1) if model.experts else 0.0
    head = model.mtp_layers * (moe if model.has_experts[-1] else dense)
    redone = np.maximum(whole[0] + scores - dense, whole[1] + scores - moe if model.experts else 0)
    return Blocks(dense, moe, head=head), floats(redone)


def _layer(plans: Plans, lean: bool) -> tuple[Amount, Amount]:
    """The bytes of a dense layer and of an MoE layer, without the scores.

    A `lean` one drops what is cheap to form again: the outputs of norms and activations, the heads
    of latent attention, and any products that its software redoes. The rest it keeps narrow.
    """
    model, split_tokens = plans.model, plans.tokens / plans.tp
    # What a matrix product reads is kept as it read it.
    narrow = BYTES[plans.common.precision]
    inputs, products = (0.0, 1 - plans.software.redone_products) if lean else (narrow, 1.0)
    residual = plans.own_tokens * model.hidden * 2 * (2 + inputs + bool(model.dropout))
    heads = 0 if lean and model.kv_rank else model.q_width + plans.own_kv * plans.tp
    heads = heads + model.extra_width
    attention = (
        2 * split_tokens * (products * heads + model.out_width + model.q_rank + model.kv_rank)
    )
    per_width = (1 + model.gated) * products * (max(narrow, 1) if lean else 2) + inputs
    routed = model.top_k * (per_width * model.expert_ffn + narrow * plans.etp * model.hidden)
    dense = split_tokens * per_width * model.ffn
    moe = split_tokens * (per_width * model.shared_ffn + routed * plans.busiest)
    kept = 1 - lean * plans.recomputes_mlp
    return residual + attention + dense * kept, residual + attention + moe * kept


def _unsharded_layer(plans: Plans) -> Floats:
    """The one whole layer that is held at a time: its gradients at ZeRO 2, its weights too at 3."""
    layer = Blocks.total(plans.parameters.values())
    width = plans.gradient_bytes * (plans.zero > 1) + 2 * (plans.zero > 2)
    return floats(width * np.maximum(layer.dense, layer.moe) * (plans.ranks("dp") > 1))


def _logits(plans: Plans) -> Floats:
    model = plans.model
    width = plans.software.logit_bytes + (0 if plans.fuses_loss else _UNFUSED_LOGIT_BYTES)
    return floats(width * plans.tokens * model.vocab / plans.tp * (1 + model.mtp_layers))
