"""The iteration time of the Rail-only paper (arXiv 2307.12169), for columns of plans.

The paper adds up the filling and draining of the pipeline, every microbatch on one stage, and the
all-reduce of the gradients. Here the stages may differ, and the slowest is the one that counts. The
sum also includes context and expert parallelism, ZeRO, overlap and the optimizer.
"""

from collections import defaultdict
from typing import Literal, NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, floats, ints
from railsim._base.divisors import ceil_div
from railsim.llm.groups import traffic_kind
from railsim.llm.passes import StepWork
from railsim.llm.plan_table import (
    DENSE,
    EMBEDDING,
    MOE,
    ONE_PER_BLOCK,
    Amount,
    PerBlock,
    PlanTable,
    StageTable,
    layers_in_last_chunk,
)
from railsim.llm.segments import Segments
from railsim.llm.volumes import StepPhase, activation_size, weight_calls
from railsim.training.analytic.costs import TrafficCosts, bucket_size

PARTS = ("compute", "tp", "cp", "ep", "pp", "dp", "bubble", "optimizer")
SecondsByPart = dict[str, Amount]
"""Seconds, under some of the names in `PARTS`."""


class _PassCost(NamedTuple):
    """One microbatch's pass, as its compute and its waits for each kind of traffic."""

    by_block: list[SecondsByPart]
    """The parts for one block of each kind, in the order of the fields of `PerBlock`."""
    by_stage: dict[str, Floats]
    """Each part by [stage, plan]."""

    @property
    def total(self) -> Floats:
        """The seconds of the whole pass, by [stage, plan]."""
        return floats(sum(self.by_stage.values()))


class _SendCost(NamedTuple):
    """The seconds that sends between stages add to a step."""

    on_slowest_stage: Floats
    in_bubble: Floats


class _WeightSync(NamedTuple):
    """A stage's once-a-step gather of weights, or reduction of gradients, by [stage, plan]."""

    exposed: Floats
    """The seconds that compute does not hide."""
    buckets: Floats


def analytic_parts(
    plans: PlanTable, stages: StageTable, work: StepWork, costs: TrafficCosts, pp_inside: Ints
) -> dict[str, Floats]:
    """Returns the seconds of each of `PARTS` for each plan. They add up to the step's time."""
    forward = _pass_cost(plans, stages, work, costs, "forward")
    backward = _pass_cost(plans, stages, work, costs, "backward")
    forward_seconds = forward.total
    backward_seconds = backward.total
    per_microbatch = forward_seconds + backward_seconds

    # Every microbatch runs on the slowest stage.
    slowest_stage = per_microbatch.argmax(axis=0)[None]
    parts = {part: np.zeros(len(plans)) for part in PARTS}
    for part, seconds in (*forward.by_stage.items(), *backward.by_stage.items()):
        by_stage = np.broadcast_to(seconds, per_microbatch.shape)
        on_slowest_stage = np.take_along_axis(by_stage, slowest_stage, 0)[0]
        parts[part] = parts[part] + plans.microbatches * on_slowest_stage
    sends = _send_cost(plans, costs, pp_inside, per_microbatch.max(axis=0))
    parts["pp"] = sends.on_slowest_stage

    # A stage fetches its first weights while it waits for its turn, and it hands a microbatch on
    # before its last gradients have left. So that share of ZeRO's traffic is not in the bubble.
    blocks_ahead = (2 if "dp" in plans.common.overlap else 1) * plans.interleave
    share_off_path = np.minimum(blocks_ahead / stages.total(ONE_PER_BLOCK), 1)
    zero_traffic = forward.by_stage.get("dp", 0.0) + backward.by_stage.get("dp", 0.0)
    on_critical_path = per_microbatch - share_off_path * zero_traffic
    weights_share = _weight_gradient_seconds(stages, work).max(axis=0) / per_microbatch.max(axis=0)
    bubble_ratio = plans.pipeline.bubble_ratio(plans.pp, weights_share)
    bubble = _one_f_one_b_bubble(plans, stages, on_critical_path) * bubble_ratio + sends.in_bubble
    wait_for_head = _wait_for_head(plans, stages, forward, backward, per_microbatch)
    parts["bubble"] = bubble + plans.microbatches * wait_for_head

    hidden_by: dict[StepPhase, Floats] = {"start": forward_seconds, "end": backward_seconds}
    for phase, pass_seconds in hidden_by.items():
        exposed = _weight_sync(plans, stages, costs, phase, pass_seconds).exposed
        # A later stage starts its passes later and ends them sooner, which hides more.
        idle = stages.first_stage * pass_seconds.min(axis=0) / plans.interleave
        parts["dp"] = parts["dp"] + (exposed - idle).max(axis=0)
    parts["optimizer"] = parts["optimizer"] + stages.total(work.optimizer).max(axis=0)
    return parts


def stage_seconds(
    plans: PlanTable, stages: StageTable, work: StepWork, costs: TrafficCosts
) -> Floats:
    """Times one microbatch's two passes on each stage, with the traffic that they wait for."""
    forward = _pass_cost(plans, stages, work, costs, "forward")
    backward = _pass_cost(plans, stages, work, costs, "backward")
    return forward.total + backward.total


def count_buckets(
    plans: PlanTable, stages: StageTable, work: StepWork, costs: TrafficCosts, phase: StepPhase
) -> Floats:
    """Counts the buckets in which each stage gathers at the "start", or reduces at the "end"."""
    one_pass = _pass_cost(plans, stages, work, costs, "forward" if phase == "start" else "backward")
    return _weight_sync(plans, stages, costs, phase, one_pass.total).buckets


def _pass_cost(
    plans: PlanTable,
    stages: StageTable,
    work: StepWork,
    costs: TrafficCosts,
    direction: Literal["forward", "backward"],
) -> _PassCost:
    is_forward = direction == "forward"
    passes = work.forward if is_forward else work.backward
    blocks = [_block_parts(segments, costs) for segments in passes]
    if "ep" in plans.common.overlap:
        # The passes that fill and drain the pipeline have no other pass to overlap with.
        paired_share = 1 - np.minimum((plans.pp - 0.5) / plans.microbatches, 1)
        paired_passes = work.paired_forward if is_forward else work.paired_backward
        for block, segments in zip(blocks, paired_passes, strict=True):
            for part, seconds in _block_parts(segments, costs).items():
                block[part] = block[part] + paired_share * (seconds - block[part])
    _add_zero_traffic(blocks, plans, costs, direction)
    names = dict.fromkeys(part for block in blocks for part in block)
    by_stage = {part: stages.total(PerBlock(*(block[part] for block in blocks))) for part in names}
    return _PassCost(blocks, by_stage)


def _block_parts(segments: Segments, costs: TrafficCosts) -> SecondsByPart:
    """Returns a block's compute, and the time by which each kind of collective outlasts it."""
    parts: SecondsByPart = defaultdict(float)
    for segment in segments:
        parts["compute"] = parts["compute"] + segment.seconds
        if segment.group and (segment.group, segment.op) in costs.collectives:
            moving = costs.of(segment.group, segment.op).seconds(segment.size)
            exposed = np.maximum(moving - segment.seconds * segment.overlapped_share, 0)
            kind = traffic_kind(segment.group)
            parts[kind] = parts[kind] + exposed
    return parts


def _add_zero_traffic(
    blocks: list[SecondsByPart], plans: PlanTable, costs: TrafficCosts, phase: StepPhase
) -> None:
    """Adds the time that each block waits for the gathers and scatters of ZeRO 2 and 3."""
    layer = blocks[MOE if plans.model.experts else DENSE]
    embedding = blocks[EMBEDDING]
    layer_seconds = sum(layer.values())
    for group, op, sizes in weight_calls(plans, phase):
        for block, size in zip(blocks, sizes, strict=True):
            block["dp"] = block["dp"] + costs.of(group, op).seconds(size)
    if "dp" in layer and "dp" in plans.common.overlap:
        # A block's weights and gradients move while a neighbouring layer computes. Nothing hides
        # the embedding's traffic, and the embedding is too short to hide the next layer's.
        exposed_at_embedding = embedding["dp"] + np.minimum(layer["dp"], layer_seconds)
        for block in blocks:
            block["dp"] = np.maximum(block["dp"] - layer_seconds, 0)
        embedding["dp"] = exposed_at_embedding


def _weight_gradient_seconds(stages: StageTable, work: StepWork) -> Floats:
    """Returns the part of each stage's backward pass that a schedule may defer."""
    per_block = (sum(segment.weight_gradients for segment in block) for block in work.backward)
    return stages.total(PerBlock(*per_block))


def _one_f_one_b_bubble(plans: PlanTable, stages: StageTable, per_microbatch: Floats) -> Floats:
    """Returns how long the slowest stage waits for the other stages' first and last chunks.

    For p equal stages that take t for a microbatch, in v chunks, this is (p − 1)·t/v.
    """
    slowest = per_microbatch.max(axis=0)
    all_stages = (per_microbatch * stages.stage_count).sum(axis=0)
    m, v = plans.microbatches, plans.interleave
    # If a stage's layers do not split evenly, its longest chunk sets how fast the pipeline fills.
    layers = stages.layers.max(axis=0)
    filling = (all_stages - slowest) * np.ceil(layers / v) / layers
    # With fewer microbatches than stages, the first microbatch's way through them takes longer.
    with_few_microbatches = all_stages + (m - 1) * slowest / v - m * slowest
    bubble: Floats = np.maximum(filling, with_few_microbatches)
    return bubble


def _wait_for_head(
    plans: PlanTable,
    stages: StageTable,
    forward: _PassCost,
    backward: _PassCost,
    per_microbatch: Floats,
) -> Floats:
    """Returns what each microbatch loses if the chunk with the output head is the longest.

    Interleaved stages advance in lockstep, chunk by chunk. So the other stages wait for that chunk,
    even if the last stage has less to do in total.
    """
    v = plans.interleave
    if len(per_microbatch) == 1 or not (v > 1).any():
        return np.zeros(len(plans))
    both_passes = zip(forward.by_block, backward.by_block, strict=True)
    block_seconds = PerBlock(*(sum(out.values()) + sum(back.values()) for out, back in both_passes))
    layer_seconds = block_seconds.moe if plans.model.experts else block_seconds.dense
    layers = ints(stages.layers)
    fewer_layers = layers.max(axis=0) // v - layers_in_last_chunk(plans.model, plans.pp, v, layers)
    head_chunk_excess = block_seconds.head - fewer_layers * layer_seconds
    on_last_stage = np.broadcast_to(head_chunk_excess, per_microbatch.shape)[-1]
    other_stages_with_wait = per_microbatch[:-1].max(axis=0) + on_last_stage
    lost = np.maximum(other_stages_with_wait - per_microbatch.max(axis=0), 0)
    return floats(lost * (v > 1) * (plans.pp > 1))


def _send_cost(
    plans: PlanTable, costs: TrafficCosts, pp_inside: Ints, slowest: Floats
) -> _SendCost:
    """Times the sends between stages. `slowest` is a microbatch's time on the slowest stage."""
    size = activation_size(plans)
    v = plans.interleave
    domains = ceil_div(plans.pp, pp_inside)
    inside = costs.send_inside.seconds(size)
    across = costs.send_across.seconds(size)
    # A stage at a border between vendors sends over it in only one of its two directions.
    border_extra = np.maximum(costs.send_over_border.seconds(size) - across, 0)
    blocking = v * (2 * np.where(domains > 1, across, inside) + border_extra) * (plans.pp > 1)
    # Without interleaving, 1F1B has only one microbatch of slack. So even under overlap, a stage
    # waits for every second send.
    overlapped = np.maximum(blocking / 2 * (v == 1), blocking / 2 - slowest)
    per_microbatch = np.where(plans.overlaps_sends, overlapped, blocking)
    in_bubble = 2 * (domains - 1) * across + 2 * (plans.pp - domains) * inside + 2 * border_extra
    return _SendCost(floats(plans.microbatches * per_microbatch), in_bubble)


def _weight_sync(
    plans: PlanTable,
    stages: StageTable,
    costs: TrafficCosts,
    phase: StepPhase,
    pass_seconds: Floats,
) -> _WeightSync:
    """Times each stage's wait for its weights at the "start", or for its gradients at the "end".

    Under overlap, buckets move during one microbatch's passes. Only the bucket at the model's input
    cannot be hidden. Each bucket costs a call, so a stage uses a single bucket if the calls would
    cost more than they hide.
    """
    moving, per_call, size, embedding_size = np.zeros((4, *pass_seconds.shape))
    for group, op, sizes in weight_calls(plans, phase):
        held = stages.total_held(sizes)
        cost = costs.of(group, op)
        moving = moving + held * cost.per_byte
        per_call = per_call + (held > 0) * cost.per_call
        size = size + held
        embedding_size = embedding_size + stages.held_blocks.embedding * sizes.embedding
    in_one_bucket = moving + per_call
    if "dp" not in plans.common.overlap:
        return _WeightSync(in_one_bucket, buckets=np.ones_like(moving))
    v = plans.interleave
    buckets = np.maximum(
        np.minimum(size // bucket_size(plans), stages.total_held(ONE_PER_BLOCK)), v
    )
    input_bucket = moving * np.maximum(1 / buckets, embedding_size / np.maximum(size, 1)) + per_call
    overlapping_chunks = (v - 1) * np.minimum(plans.pp, plans.microbatches) + 1
    overlapping_compute = overlapping_chunks * pass_seconds / v - pass_seconds / buckets
    in_buckets = np.maximum(input_bucket, moving + buckets * per_call - overlapping_compute)
    return _WeightSync(
        exposed=np.minimum(in_buckets, in_one_bucket),
        buckets=np.where(in_buckets < in_one_bucket, buckets, 1),
    )
