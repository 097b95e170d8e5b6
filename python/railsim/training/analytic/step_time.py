"""The iteration time of Rail-only (arXiv 2307.12169), over columns of plans.

The paper's step is a pipeline's filling and draining, plus every microbatch on one stage, plus
the gradients' all-reduce. Here that one stage is the slowest, stages may differ, and context and
expert parallelism, ZeRO, overlap and the optimizer join the sum.
"""

from collections import defaultdict

import numpy as np

from railsim._base.columns import Floats, Ints, floats, ints
from railsim.llm.groups import kind_of
from railsim.llm.passes import Work
from railsim.llm.plan_table import Amount, Blocks, Plans, Stages, layers_beside_head
from railsim.llm.segments import Segment
from railsim.llm.volumes import When, boundary_size, weight_calls
from railsim.training.analytic.costs import Costs, bucket_size

PARTS = ("compute", "tp", "cp", "ep", "pp", "dp", "bubble", "optimizer")
Parts = dict[str, Amount]
"""Seconds, by the names of `PARTS`."""


def analytic_parts(
    plans: Plans, stages: Stages, work: Work, costs: Costs, pp_inside: Ints
) -> dict[str, Floats]:
    """The seconds of each of `PARTS`, for each plan. They sum to the step."""
    blocks = [_blocks(plans, work, costs, when) for when in ("forward", "backward")]
    forward, backward = (_on_stages(stages, each) for each in blocks)
    one_forward, one_backward = (floats(sum(parts.values())) for parts in (forward, backward))
    on_stage = one_forward + one_backward
    slowest = on_stage.argmax(axis=0)[None]
    parts = {part: np.zeros(len(plans)) for part in PARTS}
    for part, seconds in (*forward.items(), *backward.items()):
        by_stage = np.broadcast_to(seconds, on_stage.shape)
        parts[part] = parts[part] + plans.microbatches * np.take_along_axis(by_stage, slowest, 0)[0]
    parts["pp"], filling = _sends(plans, costs, pp_inside, on_stage.max(axis=0))
    deferred = stages.total(
        Blocks(*(sum(one.deferred for one in block) for block in work.backward))
    )
    weights = deferred.max(axis=0) / on_stage.max(axis=0)
    # A stage that waits for its turn fetches its first weights meanwhile, and it hands a
    # microbatch on before its last gradients have left.
    blocks_ahead = (1 + ("dp" in plans.common.overlap)) * plans.interleave
    unawaited = np.minimum(blocks_ahead / stages.total(Blocks(1, 1, 1, 1)), 1)
    in_the_way = on_stage - unawaited * (forward.get("dp", 0.0) + backward.get("dp", 0.0))
    parts["bubble"] = (
        _bubble(plans, stages, in_the_way) * plans.pipeline.bubble(plans.pp, weights) + filling
    ) + plans.microbatches * _behind_the_head(plans, stages, blocks, on_stage)
    for when, one_pass in (("start", one_forward), ("end", one_backward)):
        late, _ = _sync(plans, stages, costs, when, one_pass)  # type: ignore[arg-type]
        # A later stage starts later and ends sooner.
        head_start = stages.index * one_pass.min(axis=0) / plans.interleave
        parts["dp"] = parts["dp"] + (late - head_start).max(axis=0)
    parts["optimizer"] = parts["optimizer"] + stages.total(work.optimizer).max(axis=0)
    return parts


def stage_seconds(plans: Plans, stages: Stages, work: Work, costs: Costs) -> Floats:
    """One microbatch's two passes on each stage, with the traffic that they wait for."""
    passes = (_pass(plans, stages, work, costs, when) for when in ("forward", "backward"))
    return floats(sum(sum(parts.values()) for parts in passes))


def count_buckets(plans: Plans, stages: Stages, work: Work, costs: Costs, when: When) -> Floats:
    """In how many calls each stage gathers its weights at the start, or reduces at the end."""
    parts = _pass(plans, stages, work, costs, "forward" if when == "start" else "backward")
    return _sync(plans, stages, costs, when, floats(sum(parts.values())))[1]


def _pass(plans: Plans, stages: Stages, work: Work, costs: Costs, when: When) -> dict[str, Floats]:
    """One microbatch's pass on each stage: its compute, and its waits for each kind of traffic."""
    return _on_stages(stages, _blocks(plans, work, costs, when))


def _on_stages(stages: Stages, blocks: list[Parts]) -> dict[str, Floats]:
    names = dict.fromkeys(part for block in blocks for part in block)
    return {part: stages.total(Blocks(*(block[part] for block in blocks))) for part in names}


def _blocks(plans: Plans, work: Work, costs: Costs, when: When) -> list[Parts]:
    """The same pass through a block of each kind."""
    blocks = [_block(segments, costs) for segments in getattr(work, when)]
    if "ep" in plans.common.overlap:
        # The passes that fill and drain the pipeline have no other beside them.
        paired = 1 - np.minimum((plans.pp - 0.5) / plans.microbatches, 1)
        for block, segments in zip(blocks, getattr(work, f"paired_{when}"), strict=True):
            for part, seconds in _block(segments, costs).items():
                block[part] = block[part] + paired * (seconds - block[part])
    layer, embedding = blocks[1 if plans.model.experts else 0], blocks[2]
    beside = sum(layer.values())
    for group, op, sizes in weight_calls(plans, when):
        for block, size in zip(blocks, sizes, strict=True):
            block["dp"] = block["dp"] + costs.of(group, op).of(size)
    if "dp" in layer and "dp" in plans.common.overlap:
        # Weights and gradients move while a neighbouring block computes. The embedding is too
        # short to hide its own, or those of the layer next to it.
        unhidden = embedding["dp"] + np.minimum(layer["dp"], beside)
        for block in blocks:
            block["dp"] = np.maximum(block["dp"] - beside, 0)
        embedding["dp"] = unhidden
    return blocks


def _block(segments: list[Segment], costs: Costs) -> Parts:
    """A block's compute, and what each kind of collective adds beyond the compute beside it."""
    parts: Parts = defaultdict(float)
    for seconds, _, group, op, size, _, beside in segments:
        parts["compute"] = parts["compute"] + seconds
        if group and (group, op) in costs.collectives:
            exposed = np.maximum(costs.of(group, op).of(size) - seconds * beside, 0)
            parts[kind_of(group)] = parts[kind_of(group)] + exposed
    return parts


def _bubble(plans: Plans, stages: Stages, on_stage: Floats) -> Floats:
    """The other stages' first and last chunk: (p − 1)·t/v where stages are equal."""
    slowest, total = on_stage.max(axis=0), (on_stage * stages.copies).sum(axis=0)
    m, v = plans.microbatches, plans.interleave
    # With fewer microbatches than stages, the first one's own way through takes longer.
    starved = total + (m - 1) * slowest / v - m * slowest
    # Where a stage's layers do not split evenly, the pipeline fills at its longest chunk's pace.
    layers = stages.layers.max(axis=0)
    bubble: Floats = np.maximum((total - slowest) * np.ceil(layers / v) / layers, starved)
    return bubble


def _behind_the_head(
    plans: Plans, stages: Stages, passes: list[list[Parts]], on_stage: Floats
) -> Floats:
    """What each microbatch loses where the chunk with the output head is the longest of its round.

    Interleaved stages keep in step chunk by chunk. So the others wait for that chunk, even if the
    last stage has less to do in all.
    """
    v, layers = plans.interleave, ints(stages.layers)
    if len(on_stage) == 1 or not (v > 1).any():
        return np.zeros(len(plans))
    each = Blocks(*(sum(a.values()) + sum(b.values()) for a, b in zip(*passes, strict=True)))
    fewer = layers.max(axis=0) // v - layers_beside_head(plans.model, plans.pp, v, layers)
    longer = each.head - fewer * (each.moe if plans.model.experts else each.dense)
    others = on_stage[:-1].max(axis=0) + np.broadcast_to(longer, on_stage.shape)[-1]
    return floats(np.maximum(others - on_stage.max(axis=0), 0) * (v > 1) * (plans.pp > 1))


def _sends(plans: Plans, costs: Costs, pp_inside: Ints, slowest: Floats) -> tuple[Floats, Floats]:
    """What sends between stages add to the busy stage, and to filling and draining."""
    size, v, domains = boundary_size(plans), plans.interleave, -(-plans.pp // pp_inside)
    near, far = costs.send_inside.of(size), costs.send_across.of(size)
    slower = np.maximum(costs.send_over_border.of(size) - far, 0)
    # A stage beside a border between vendors sends over it one way, and within its part the other.
    steady = v * (2 * np.where(domains > 1, far, near) + slower) * (plans.pp > 1)
    # Plain 1F1B has one microbatch of slack, so a stage still waits for every other send.
    overlapped = np.maximum(steady / 2 * (v == 1), steady / 2 - slowest)
    steady = np.where(plans.overlaps_sends, overlapped, steady)
    filling = 2 * (domains - 1) * far + 2 * (plans.pp - domains) * near + 2 * slower
    return floats(plans.microbatches * steady), filling


def _sync(
    plans: Plans, stages: Stages, costs: Costs, when: When, one_pass: Floats
) -> tuple[Floats, Floats]:
    """How long each stage waits for its weights or its gradients, and in how many buckets.

    Buckets move beside the passes of one microbatch, all but the one at the model's input. Each
    costs a call, so where that outweighs what they hide, there is just one.
    """
    moving, a_call, size, at_the_input = np.zeros((4, *one_pass.shape))
    for group, op, sizes in weight_calls(plans, when):
        own, cost = stages.held(sizes), costs.of(group, op)
        moving, a_call = moving + own * cost.per_byte, a_call + (own > 0) * cost.per_call
        size, at_the_input = size + own, at_the_input + stages.own.embedding * sizes.embedding
    if "dp" not in plans.common.overlap:
        return moving + a_call, np.ones_like(moving)
    v, blocks = plans.interleave, stages.held(Blocks(1, 1, 1, 1))
    buckets = np.maximum(np.minimum(size // bucket_size(plans), blocks), v)
    last = moving * np.maximum(1 / buckets, at_the_input / np.maximum(size, 1)) + a_call
    chunks_beside = (v - 1) * np.minimum(plans.pp, plans.microbatches) + 1
    window = chunks_beside * one_pass / v - one_pass / buckets
    late = np.maximum(last, moving + buckets * a_call - window)
    return np.minimum(late, moving + a_call), np.where(late < moving + a_call, buckets, 1)
