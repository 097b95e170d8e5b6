"""The ops that the stages of one pipeline run in turn, and the sends between the stages."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Ints, Ragged
from railsim.llm.pipeline import FORWARD, WEIGHTS, PipelineOrder
from railsim.llm.plan_table import block_kinds, blocks_by_chunk
from railsim.llm.volumes import activation_size
from railsim.training.block_ops import (
    BACKWARD_PASS,
    FORWARD_PASS,
    INPUTS_ONLY,
    PAIRED_BACKWARD,
    PAIRED_FORWARD,
    TAGS,
    WEIGHTS_ONLY,
    BlockOpTable,
    OpFields,
)
from railsim.training.calls import StepCalls
from railsim.training.dag import NONE, DagBuilder
from railsim.training.jobs import PlacedJob


class TrafficStalls(NamedTuple):
    """Ops of a pipeline that cannot start until some traffic has finished. Either may be `NONE`."""

    stalled_ops: Ints
    traffic_ops: Ints


@dataclass(frozen=True, eq=False)
class PipelineOps:
    """The ops of one pipeline.

    A visit is one microbatch's pass through one block. Visits and ops are sorted by stage, and
    then in running order.
    """

    replicas: PlacedJob
    order: PipelineOrder
    visits: Ragged
    """For each pass in `order`, the blocks that it visits, by their numbers in the model."""
    ops: Ragged
    """For each visit, its ops in running order."""
    partners: Ints
    """For each of `ops.values`, the collective that overlaps with it, or `NONE`."""
    all_to_alls: Ints
    """For each of `ops.values`, that op or its partner if either is an all-to-all, or `NONE`."""

    @staticmethod
    def added_to(
        dag: DagBuilder, replicas: PlacedJob, table: BlockOpTable, microbatches: int
    ) -> "PipelineOps":
        """Adds every stage's ops to `dag`. Each op waits for the previous op on its stage."""
        plan = replicas.plan
        order = plan.pipeline.order(plan.pp, plan.interleave, microbatches)
        visits = _visits(order, blocks_by_chunk(replicas.model, plan))
        pass_types = _pass_types(order, overlaps_ep="ep" in plan.overlap)
        table_ops = table.ops_of(
            pass_types[visits.row_of_value], block_kinds(replicas.model)[visits.values]
        )
        stage = order.stage[visits.row_of_value][table_ops.row_of_value]
        cells = table_ops.values * plan.pp + stage
        main = OpFields(*(matrix.ravel()[cells] for matrix in table.main))
        partner = OpFields(*(matrix.ravel()[cells] for matrix in table.partner))
        ops = dag.add(*main)
        partners = dag.add(*partner)
        dag.overlap(ops, partners)
        dag.wait(ops[1:], np.where(stage[1:] == stage[:-1], ops[:-1], NONE))
        ep_tag = TAGS.index("ep")
        all_to_alls = np.select([main.tag == ep_tag, partner.tag == ep_tag], [ops, partners], NONE)
        ops_by_visit = Ragged(ops, table_ops.offsets)
        return PipelineOps(replicas, order, visits, ops_by_visit, partners, all_to_alls)

    @cached_property
    def stage(self) -> Ints:
        """The stage of each visit."""
        return self.order.stage[self.visits.row_of_value]

    @property
    def first_ops(self) -> Ints:
        """The first op of each visit."""
        return self.ops.values[self.ops.offsets[:-1]]

    @property
    def last_ops(self) -> Ints:
        """The last op of each visit."""
        return self.ops.values[self.ops.offsets[1:] - 1]

    def shifted(self, op_by_visit: Ints, visits_later: int) -> Ints:
        """For each visit, returns the op of a later or earlier visit on its stage, or `NONE`."""
        other = np.arange(len(op_by_visit)) + visits_later
        clipped = other.clip(0, len(op_by_visit) - 1)
        is_on_stage = (other == clipped) & (self.stage[clipped] == self.stage)
        return np.where(is_on_stage, op_by_visit[clipped], NONE)

    def add_sends(self, dag: DagBuilder, calls: StepCalls) -> TrafficStalls:
        """Adds a send for each pass whose input comes from another stage.

        Without overlap, the sender's next op must wait for the send. The result lists those waits,
        which the caller must add to `dag`.
        """
        source, stage = self.order.source, self.order.stage
        receiving = np.flatnonzero((source >= 0) & (stage[source] != stage))
        sending = source[receiving]
        call = calls.sends(self.replicas, stage[sending], stage[receiving])
        sends = dag.add(call, TAGS.index("pp"), activation_size(self.replicas.plans))
        first_ops = self.first_ops
        sending_visits = self.visits.offsets[sending + 1] - 1
        dag.wait(sends, self.last_ops[sending_visits])
        dag.wait(first_ops[self.visits.offsets[receiving]], sends)
        if not self.replicas.plans.overlaps_sends.all():
            return TrafficStalls(self.shifted(first_ops, 1)[sending_visits], sends)
        # The send was posted before the next all-to-all, so it leaves first. If the two shared the
        # links fairly, the all-to-all's many flows would starve the send.
        dag.wait(self._next_all_to_all(sending_visits), sends)
        return TrafficStalls(np.full_like(sends, NONE), sends)

    def _next_all_to_all(self, visits: Ints) -> Ints:
        """Returns the first all-to-all after each of these visits on its stage, or `NONE`."""
        positions = np.flatnonzero(self.all_to_alls != NONE)
        following = np.searchsorted(positions, self.ops.offsets[visits + 1])
        # The appended entries serve the visits that no all-to-all follows.
        stage = np.append(self.stage[self.ops.row_of_value[positions]], -1)[following]
        all_to_all = np.append(self.all_to_alls[positions], NONE)[following]
        return np.where(stage == self.stage[visits], all_to_all, NONE)


def _visits(order: PipelineOrder, chunks: Ragged) -> Ragged:
    """Returns the blocks that each pass visits. A backward pass takes its chunk in reverse."""
    reversed_blocks = chunks.offsets[chunks.row_of_value + 1] - 1 - chunks.place_in_row
    forward_then_reversed = Ragged.from_lengths(
        np.append(chunks.values, reversed_blocks), np.tile(chunks.lengths, 2)
    )
    rows = np.where(order.action == FORWARD, order.chunk, len(chunks) + order.chunk)
    return forward_then_reversed.take(rows)


def _pass_types(order: PipelineOrder, overlaps_ep: bool) -> Ints:
    is_forward = order.action == FORWARD
    types = np.where(is_forward, FORWARD_PASS, BACKWARD_PASS)
    if overlaps_ep:
        paired_types = np.where(is_forward, PAIRED_FORWARD, PAIRED_BACKWARD)
        types = np.where(order.is_paired, paired_types, types)
    types[order.defers_weights] = INPUTS_ONLY
    types[order.action == WEIGHTS] = WEIGHTS_ONLY
    return types
