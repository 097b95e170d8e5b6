"""The ops that the stages of one pipeline run in turn, block by block."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from railsim._base.columns import Floats, Ints, Ragged, floats
from railsim.llm.groups import kind_of
from railsim.llm.pipeline import FORWARD, WEIGHTS, PipelineOrder
from railsim.llm.plan_table import Amount, Blocks, block_kinds, blocks_by_chunk
from railsim.llm.segments import Block, Segment
from railsim.llm.volumes import boundary_size
from railsim.training.calls import StepCalls
from railsim.training.dag import NONE, Dag
from railsim.training.jobs import Job

TAGS = ("forward", "backward", "tp", "cp", "ep", "pp", "dp", "optimizer")
# The sorts of pass: forward and backward by themselves, the same beside another microbatch's, and
# the two halves of a backward pass.
_PAIRED, _INPUTS, _WEIGHTS = 2, 4, 5


class _Action(NamedTuple):
    """An op of a block's pass, and any collective that runs beside it. Arrays go by stage."""

    call: Ints
    tag: int
    amount: Amount
    partner_call: Ints | int = NONE
    partner_tag: int = 0
    partner_size: float = 0.0


class PassActions(NamedTuple):
    """The actions of each sort of pass through each kind of block."""

    rows: Ragged
    columns: list[NDArray[Any]]
    """Each field of the actions as a matrix, by [action, stage]."""

    @staticmethod
    def of(replicas: Job, calls: StepCalls) -> "PassActions":
        work = replicas.healthy_work
        sorts = [work.forward, work.backward]
        if "ep" in replicas.plan.overlap or replicas.plan.schedule != "1f1b":
            sorts += [work.paired_forward, work.paired_backward]
            sorts += zip(*map(_halves, work.backward), strict=True)
        passes = [
            _actions(
                block,
                TAGS.index("forward" if sort in (0, _PAIRED) else "backward"),
                replicas,
                calls,
            )
            for sort, blocks in enumerate(sorts)
            for block in blocks
        ]
        lengths, shape = [len(actions) for actions in passes], (replicas.plan.pp,)
        fields = zip(*(action for actions in passes for action in actions), strict=True)
        columns = ([np.broadcast_to(np.ravel(value), shape) for value in field] for field in fields)
        return PassActions(
            Ragged.from_lengths(np.arange(sum(lengths)), lengths), [*map(np.array, columns)]
        )

    def count_ops(self, replicas: Job) -> int:
        """About how many ops one microbatch takes."""
        own = 1 + (self.columns[_Action._fields.index("partner_call")][:, 0] != NONE)
        by_kind = np.bincount(self.rows.row_of_value, own).reshape(-1, len(Blocks._fields))
        plan, kinds = replicas.plan, block_kinds(replicas.model)
        usual = _PAIRED if "ep" in plan.overlap else 0
        by_kind = by_kind[usual : usual + 2].sum(axis=0)
        # ZeRO 2 and 3 move each block's gradients, and 3 its weights, for every microbatch.
        weights = len(kinds) * (0, 0, 1, 3)[plan.zero] * (1 + bool(replicas.model.experts))
        return int(by_kind[kinds].sum()) + weights + 2 * plan.pp * plan.interleave


@dataclass(frozen=True, eq=False)
class Pipeline:
    """A visit is one microbatch's pass through one block. Visits and ops lie stage by stage."""

    replicas: Job
    order: PipelineOrder
    visits: Ragged
    """The blocks that each pass visits, by their numbers in the model."""
    ops: Ragged
    """The ops of each visit, in turn."""
    partners: Ints
    """The collective that runs beside each of `ops.values`, or `NONE`."""
    exchanges: Ints
    """The experts' all-to-all that is, or runs beside, each of `ops.values`, or `NONE`."""

    @staticmethod
    def added_to(
        dag: Dag, replicas: Job, pass_actions: PassActions, microbatches: int
    ) -> "Pipeline":
        plan = replicas.plan
        order = plan.pipeline.order(plan.pp, plan.interleave, microbatches)
        forward = blocks_by_chunk(replicas.model, plan)
        backward = forward.offsets[forward.row_of_value + 1] - 1 - forward.place_in_row
        ways = Ragged.from_lengths(np.append(forward.values, backward), np.tile(forward.lengths, 2))
        visits = ways.take(order.chunk + len(forward) * (order.action != FORWARD))
        paired = _PAIRED * order.is_paired if "ep" in plan.overlap else 0
        sort = np.select(
            [order.action == WEIGHTS, order.defers], [_WEIGHTS, _INPUTS], order.action + paired
        )
        kinds = block_kinds(replicas.model)[visits.values]
        actions = pass_actions.rows.take(sort[visits.row_of_value] * len(Blocks._fields) + kinds)
        stage = order.stage[visits.row_of_value][actions.row_of_value]
        fields = [
            np.ravel(field)[actions.values * plan.pp + stage] for field in pass_actions.columns
        ]
        ops, partners = dag.add(*fields[:3]), dag.add(*fields[3:])
        dag.run_beside(ops, partners)
        dag.wait(ops[1:], np.where(stage[1:] == stage[:-1], ops[:-1], NONE))
        is_exchange = [fields[column] == TAGS.index("ep") for column in (1, 4)]
        exchanges = np.select(is_exchange, [ops, partners], NONE)
        return Pipeline(replicas, order, visits, Ragged(ops, actions.offsets), partners, exchanges)

    @cached_property
    def stage(self) -> Ints:
        """The stage of each visit."""
        return self.order.stage[self.visits.row_of_value]

    @property
    def heads(self) -> Ints:
        """The first op of each visit."""
        return self.ops.values[self.ops.offsets[:-1]]

    @property
    def tails(self) -> Ints:
        """The last op of each visit."""
        return self.ops.values[self.ops.offsets[1:] - 1]

    def of_visit_on_stage(self, per_visit: Ints, later: int) -> Ints:
        """For each visit, the op of the one so many later on its stage, or `NONE`."""
        stage, other = self.stage, np.arange(len(per_visit)) + later
        clipped = other.clip(0, len(per_visit) - 1)
        return np.where((other == clipped) & (stage[clipped] == stage), per_visit[clipped], NONE)

    def add_sends(self, dag: Dag, calls: StepCalls) -> tuple[Ints, Ints]:
        """Each pass hands its output to the one that needs it, if that is on another stage.

        Gives the ops that wait for their own stage's send, and those sends.
        """
        source, stage = self.order.source, self.order.stage
        needs = np.flatnonzero((source >= 0) & (stage[source] != stage))
        call = calls.sends(self.replicas, stage[source[needs]], stage[needs])
        sends = dag.add(call, TAGS.index("pp"), boundary_size(self.replicas.plans))
        heads, last_visit = self.heads, self.visits.offsets[source[needs] + 1] - 1
        dag.wait(sends, self.tails[last_visit])
        dag.wait(heads[self.visits.offsets[needs]], sends)
        if not self.replicas.plans.overlaps_sends.all():
            return self.of_visit_on_stage(heads, 1)[last_visit], sends
        # A send was posted first, so it leaves first. The all-to-all's many flows would starve it.
        dag.wait(self._exchange_after(last_visit), sends)
        return np.full_like(sends, NONE), sends

    def _exchange_after(self, visits: Ints) -> Ints:
        """The next all-to-all on each visit's stage, or `NONE`."""
        places = np.flatnonzero(self.exchanges != NONE)
        following = np.searchsorted(places, self.ops.offsets[visits + 1])
        stage = np.append(self.stage[self.ops.row_of_value[places]], -1)[following]
        found = np.append(self.exchanges[places], NONE)[following]
        return np.where(stage == self.stage[visits], found, NONE)


def _halves(backward: Block) -> tuple[Block, Block]:
    """A backward pass for the inputs alone, and what that leaves for the weights."""
    inputs = [one._replace(seconds=np.maximum(one.seconds - one.deferred, 0)) for one in backward]
    return inputs, [Segment(one.deferred) for one in backward]


def _actions(segments: Block, tag: int, replicas: Job, calls: StepCalls) -> list[_Action]:
    """A block's pass as ops. Compute that no collective interrupts becomes one op."""
    actions: list[_Action] = []
    computing, seconds = calls.compute(replicas), floats(0.0)

    def close(more: Floats | Amount = 0.0) -> None:
        nonlocal seconds
        if np.any(seconds + more):
            actions.append(_Action(computing, tag, seconds + more))
        seconds = floats(0.0)

    for own, _, group, op, size, feeds, beside in segments:
        if group is None or not np.any(size):
            seconds = seconds + own
            continue
        collective = calls.collective(replicas, group, op), TAGS.index(kind_of(group)), np.max(size)
        alone = own * (1 - beside)
        close(0.0 if feeds else alone)
        if np.any(own * beside):
            actions.append(_Action(computing, tag, own * beside, *collective))
        else:
            actions.append(_Action(*collective))
        seconds = floats(alone if feeds else 0.0)
    close()
    return actions or [_Action(computing, tag, 0.0)]
