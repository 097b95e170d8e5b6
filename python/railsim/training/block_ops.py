"""Turns each pass through a block into a short list of ops, which every microbatch then repeats."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from railsim._base.columns import Ints, Ragged, floats
from railsim.llm.groups import traffic_kind
from railsim.llm.passes import BlockPasses
from railsim.llm.plan_table import Amount, PerBlock, block_kinds
from railsim.llm.segments import Segment, Segments
from railsim.training.calls import StepCalls
from railsim.training.dag import NONE
from railsim.training.jobs import PlacedJob

TAGS = ("forward", "backward", "tp", "cp", "ep", "pp", "dp", "optimizer")
"""The tags of a step's ops. Compute has its direction, and traffic its kind of parallelism."""

# The types of pass. A paired pass overlaps with another microbatch's pass. The last two are the
# halves of a backward pass whose weight gradients are deferred.
FORWARD_PASS, BACKWARD_PASS, PAIRED_FORWARD, PAIRED_BACKWARD, INPUTS_ONLY, WEIGHTS_ONLY = range(6)

_BLOCK_KINDS = len(PerBlock._fields)
# ZeRO 2 scatters a block's gradients for every microbatch. ZeRO 3 also gathers its weights twice.
_CALLS_PER_BLOCK_BY_ZERO = {0: 0, 1: 0, 2: 1, 3: 3}


class OpFields(NamedTuple):
    """The arguments of `DagBuilder.add`. Each is a number or an array."""

    call: Any
    tag: Any
    amount: Any


class _BlockOp(NamedTuple):
    """An op, with any collective that overlaps with it. Arrays have an entry for each stage."""

    main: OpFields
    partner: OpFields = OpFields(NONE, 0, 0.0)


class BlockOpTable(NamedTuple):
    """The ops of each type of pass through each kind of block."""

    rows: Ragged
    """For each pair of a type of pass and a kind of block, the numbers of its ops in the table."""
    main: OpFields
    """The ops, as matrices that are indexed by [op, stage]."""
    partner: OpFields
    """The collective that overlaps with each op. Its call is `NONE` where there is none."""

    @staticmethod
    def of(replicas: PlacedJob, calls: StepCalls) -> "BlockOpTable":
        work, plan = replicas.healthy_work, replicas.plan
        passes: dict[int, BlockPasses] = {FORWARD_PASS: work.forward, BACKWARD_PASS: work.backward}
        if "ep" in plan.overlap or plan.schedule != "1f1b":
            passes[PAIRED_FORWARD] = work.paired_forward
            passes[PAIRED_BACKWARD] = work.paired_backward
            passes[INPUTS_ONLY] = tuple(map(_without_weight_gradients, work.backward))
            passes[WEIGHTS_ONLY] = tuple(map(_only_weight_gradients, work.backward))
        rows = []
        for pass_type, blocks in passes.items():
            is_forward = pass_type in (FORWARD_PASS, PAIRED_FORWARD)
            tag = TAGS.index("forward" if is_forward else "backward")
            rows += [_ops_of_block(segments, tag, replicas, calls) for segments in blocks]
        ops = [op for row in rows for op in row]
        return BlockOpTable(
            rows=Ragged.from_lengths(np.arange(len(ops)), [len(row) for row in rows]),
            main=_as_matrices([op.main for op in ops], plan.pp),
            partner=_as_matrices([op.partner for op in ops], plan.pp),
        )

    def ops_of(self, pass_type: Ints, block_kind: Ints) -> Ragged:
        """Returns the numbers of the table's ops for each of these passes through a block."""
        return self.rows.take(pass_type * _BLOCK_KINDS + block_kind)

    def ops_per_microbatch(self, replicas: PlacedJob) -> int:
        """Estimates how many ops one microbatch adds to the step."""
        plan = replicas.plan
        blocks = block_kinds(replicas.model)
        has_partner = self.partner.call[:, 0] != NONE
        counts = np.bincount(self.rows.row_of_value, 1 + has_partner).reshape(-1, _BLOCK_KINDS)
        if "ep" in plan.overlap:
            per_block_kind = counts[PAIRED_FORWARD] + counts[PAIRED_BACKWARD]
        else:
            per_block_kind = counts[FORWARD_PASS] + counts[BACKWARD_PASS]
        sharding_groups = 2 if replicas.model.experts else 1
        weight_calls = len(blocks) * _CALLS_PER_BLOCK_BY_ZERO[plan.zero] * sharding_groups
        sends = 2 * plan.pp * plan.interleave
        return int(per_block_kind[blocks].sum()) + weight_calls + sends


def _as_matrices(ops: Sequence[OpFields], pp: int) -> OpFields:
    """Stacks the fields of many ops into matrices that are indexed by [op, stage]."""
    return OpFields(
        *(
            np.array([np.broadcast_to(np.ravel(value), (pp,)) for value in field])
            for field in zip(*ops, strict=True)
        )
    )


def _without_weight_gradients(backward: Segments) -> Segments:
    return [
        segment._replace(seconds=np.maximum(segment.seconds - segment.weight_gradients, 0))
        for segment in backward
    ]


def _only_weight_gradients(backward: Segments) -> Segments:
    return [Segment(segment.weight_gradients) for segment in backward]


def _ops_of_block(
    segments: Segments, tag: int, replicas: PlacedJob, calls: StepCalls
) -> list[_BlockOp]:
    """Lists the ops of one pass through a block. Compute between two collectives is one op."""
    compute_call = calls.compute(replicas)
    ops: list[_BlockOp] = []

    def compute(seconds: Amount) -> OpFields:
        return OpFields(compute_call, tag, seconds)

    pending: Amount = floats(0.0)  # The seconds of compute that no op holds yet.
    for segment in segments:
        if segment.group is None or not np.any(segment.size):
            pending = pending + segment.seconds
            continue
        collective = OpFields(
            call=calls.collective(replicas, segment.group, segment.op),
            tag=TAGS.index(traffic_kind(segment.group)),
            amount=np.max(segment.size),
        )
        overlapped = segment.seconds * segment.overlapped_share
        alone = segment.seconds * (1 - segment.overlapped_share)
        before = pending if segment.brings_input else pending + alone
        if np.any(before):
            ops.append(_BlockOp(compute(before)))
        if np.any(overlapped):
            ops.append(_BlockOp(compute(overlapped), partner=collective))
        else:
            ops.append(_BlockOp(collective))
        pending = floats(alone if segment.brings_input else 0.0)
    # Even an empty block gets an op, since dependencies refer to its first op and its last.
    if np.any(pending) or not ops:
        ops.append(_BlockOp(compute(pending)))
    return ops
