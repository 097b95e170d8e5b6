"""Plans and their pipeline stages as numpy columns, so that the same formulas time many at once.

The search passes thousands of plans, and `train_step` passes a table of one.
"""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from railsim._base.choices import PipelineScheduleName
from railsim._base.columns import Bools, Floats, Ints, Ragged, floats, ints
from railsim.llm.custom_schedules import ScheduleFunction, pipeline_of
from railsim.llm.groups import Degrees, ProcessGroup, default_etp
from railsim.llm.model import Model
from railsim.llm.pipeline import FORWARD, PipelineSchedule
from railsim.llm.plan import (
    BYTES_PER_ELEMENT,
    RECOMPUTE_POLICIES,
    Plan,
    displaced_layers,
    even_layers,
    uses_flash,
)
from railsim.llm.routing import ExpertRouting
from railsim.llm.software import TrainingStack, software_of

Amount = float | NDArray[Any]
"""A number, or an array with an entry for each plan and perhaps for each stage."""
COUNT_FIELDS = ("tp", "cp", "dp", "pp", "ep", "microbatch", "interleave", "zero")
"""The fields of `Plan` whose columns hold exactly the field's value."""


@dataclass(frozen=True, eq=False)
class PlanTable:
    """A table of plans for one model, with a column for each field that the search varies."""

    model: Model
    common: Plan
    """The source of every setting that has no column. All the plans share those settings."""
    tp: Ints
    cp: Ints
    dp: Ints
    pp: Ints
    ep: Ints
    etp: Ints
    dp_shard: Ints
    microbatch: Ints
    interleave: Ints
    zero: Ints
    recompute: Ints
    """Indices into `RECOMPUTE_POLICIES`. A higher index recomputes more."""
    schedule: PipelineScheduleName | ScheduleFunction
    routing: ExpertRouting = field(default_factory=ExpertRouting)
    is_ideal: bool = False
    """Whether traffic follows the Rail-only paper, with 16-bit gradients and no regathering."""

    @staticmethod
    def of(model: Model, plan: Plan, **other_fields: Any) -> "PlanTable":
        """Makes a table with one row."""
        values = {name: getattr(plan, name) for name in COUNT_FIELDS} | Degrees.of(plan)._asdict()
        values["recompute"] = RECOMPUTE_POLICIES.index(plan.recompute)
        columns: dict[str, Any] = {name: ints([value]) for name, value in values.items()}
        return PlanTable(model, plan, schedule=plan.schedule, **columns, **other_fields)

    def __len__(self) -> int:
        return len(self.tp)

    def take(self, rows: Ints) -> "PlanTable":
        names = (*COUNT_FIELDS, "etp", "dp_shard", "recompute")
        columns: dict[str, Any] = {name: getattr(self, name)[rows] for name in names}
        return dataclasses.replace(self, **columns)

    def plan(self, row: int, placement: str) -> Plan:
        """Returns a row as a `Plan`, with `etp` and `dp_shard` unset if they have the default."""
        fields = {name: getattr(self, name)[row] for name in COUNT_FIELDS}
        defaults = {"etp": default_etp(fields["tp"], fields["ep"]), "dp_shard": fields["dp"]}
        for name, default in defaults.items():
            value = getattr(self, name)[row]
            fields[name] = None if value == default else value
        recompute = RECOMPUTE_POLICIES[self.recompute[row]]
        return dataclasses.replace(
            self.common, recompute=recompute, placement=placement, schedule=self.schedule, **fields
        )

    @property
    def software(self) -> TrainingStack:
        return software_of(self.common.software)

    @property
    def pipeline(self) -> PipelineSchedule:
        return pipeline_of(self.schedule)

    @property
    def gradient_bytes(self) -> float:
        """The bytes of one gradient in memory."""
        return BYTES_PER_ELEMENT[self.common.gradients or self.software.gradients]

    @property
    def sent_gradient_bytes(self) -> float:
        """The bytes of one gradient on the wire."""
        return 2.0 if self.is_ideal and not self.common.gradients else self.gradient_bytes

    @property
    def regathers(self) -> bool:
        """Whether the backward pass gathers each sublayer's input again."""
        return self.software.regathers and not self.is_ideal

    @property
    def degrees(self) -> Ints:
        """The degrees by [dimension, plan], with the dimensions in the order tp, cp, dp, pp."""
        return np.stack([self.tp, self.cp, self.dp, self.pp])

    @property
    def uses_flash(self) -> bool:
        return uses_flash(self.model, self.common.attention)

    @property
    def fuses_loss(self) -> bool:
        """Whether the loss is fused. Stacks from before flash attention had no fused loss."""
        return self.common.fused_loss and self.uses_flash

    @property
    def overlaps_sends(self) -> Bools:
        """Whether sends between stages overlap with compute.

        Megatron silently turns this overlap off in a 1F1B pipeline that is not interleaved.
        """
        needs_interleaving = self.schedule == "1f1b" and not self.software.overlaps_plain_sends
        can_overlap = (self.interleave > 1) | (not needs_interleaving)
        return can_overlap & ("pp" in self.common.overlap)

    @property
    def recomputes_scores(self) -> Bools:
        return self.recomputes_layers if self.uses_flash else self.recompute > 0

    @property
    def recomputes_cheap_ops(self) -> Bools:
        """Whether norms, activation functions and the like are recomputed selectively.

        Flash attention stores no scores, so with it selective recomputation drops these instead.
        """
        return (self.recompute > 0) & ~self.recomputes_layers & self.uses_flash

    @property
    def recomputed_products(self) -> Floats:
        """The share of a layer's matrix products that selective recomputation runs again."""
        return floats(self.recomputes_cheap_ops * self.software.redone_products)

    @property
    def recomputes_mlp(self) -> Bools:
        return self.recompute >= RECOMPUTE_POLICIES.index("mlp")

    @property
    def recomputes_layers(self) -> Bools:
        return self.recompute >= RECOMPUTE_POLICIES.index("full")

    @cached_property
    def microbatches(self) -> Ints:
        if self.common.batch_per_replica:
            return ints([self.common.microbatches])
        return self.common.global_batch // (self.dp * self.microbatch)

    @cached_property
    def tokens(self) -> Floats:
        """The tokens of a microbatch that one tensor-parallel group processes."""
        return floats(self.microbatch * self.model.seq_len / self.cp)

    @property
    def norm_tokens(self) -> Floats:
        """The tokens in one GPU's norms and residual sums, which sequence parallelism splits."""
        return self.tokens / self.tp if self.common.sequence_parallel else self.tokens

    @cached_property
    def kv_width(self) -> Floats:
        """The width of the keys and values on one GPU, which holds at least one whole head."""
        return floats(self.model.kv_width / np.minimum(self.tp, self.model.kv_heads))

    @cached_property
    def expert_imbalance(self) -> Floats:
        """The tokens that the busiest GPU's experts receive, divided by the mean."""
        return self.routing.imbalance(self.ep)

    @cached_property
    def stage_degrees(self) -> Degrees:
        return Degrees(*(getattr(self, name) for name in Degrees._fields))

    def ranks(self, group: ProcessGroup) -> Ints:
        """Returns the number of GPUs in one group of this kind."""
        return ints(self.stage_degrees.ranks(group))

    @cached_property
    def parameters(self) -> dict[ProcessGroup, "PerBlock"]:
        """One GPU's parameters in each block before ZeRO, by the group that would shard them."""
        model = self.model
        # With tied embeddings, the head needs a second copy only if it is on another stage.
        head_has_weights = (self.pp > 1) | (not model.tied_embeddings)
        outside_experts = PerBlock(
            dense=model.dense_layer_parameters,
            moe=model.moe_layer_parameters if model.experts else 0.0,
            embedding=model.embedding_parameters,
            head=model.vocab * model.hidden * head_has_weights + model.mtp_parameters,
        )
        by_group: dict[ProcessGroup, PerBlock] = {"dp": outside_experts.times(1 / self.tp)}
        if model.experts:
            per_layer = model.experts * model.expert_parameters
            in_mtp = per_layer * model.mtp_layers if model.last_layer_has_experts else 0
            in_experts = PerBlock(moe=per_layer, head=in_mtp)
            by_group["expert_dp"] = in_experts.times(1 / (self.ep * self.etp))
        return by_group


class PerBlock(NamedTuple):
    """An amount for each kind of block: a dense layer, an MoE layer, the embedding and the head."""

    dense: Amount = 0.0
    moe: Amount = 0.0
    embedding: Amount = 0.0
    head: Amount = 0.0

    def times(self, factor: Amount) -> "PerBlock":
        return PerBlock(*(0.0 if _is_scalar_zero(amount) else amount * factor for amount in self))

    def plus(self, other: "PerBlock") -> "PerBlock":
        return PerBlock(*(left + right for left, right in zip(self, other, strict=True)))

    @staticmethod
    def total(parts: Iterable["PerBlock"]) -> "PerBlock":
        return reduce(PerBlock.plus, parts)

    def dot(self, amounts: "PerBlock") -> Amount:
        """Treats these values as counts of blocks, and adds up `amounts` over those blocks."""
        return sum(
            count * amount
            for count, amount in zip(self, amounts, strict=True)
            if not (_is_scalar_zero(count) or _is_scalar_zero(amount))
        )


DENSE, MOE, EMBEDDING, HEAD = range(len(PerBlock._fields))
"""The kinds of block, as indices into any sequence in the order of the fields of `PerBlock`."""
ONE_PER_BLOCK = PerBlock(1, 1, 1, 1)


def _is_scalar_zero(amount: Amount) -> bool:
    """Whether an amount is a plain zero. Skipping those saves the search many array operations."""
    return not isinstance(amount, np.ndarray) and amount == 0


@dataclass(frozen=True, eq=False)
class StageTable:
    """The pipeline stages of many plans. Arrays are indexed by [stage row, plan].

    One row may stand for several identical stages.
    """

    blocks: PerBlock
    """The number of blocks that a microbatch passes on the stage, averaged over microbatches."""
    held_blocks: PerBlock
    """The number of blocks whose weights the stage holds. Under DualPipe it is twice `blocks`."""
    in_flight: Floats
    """The number of microbatches whose activations the stage holds at its peak."""
    first_stage: Ints
    """The number of the earliest stage that the row stands for."""
    stage_count: Ints
    """How many stages the row stands for."""

    @cached_property
    def layers(self) -> Floats:
        return floats(self.blocks.dense + self.blocks.moe)

    def total(self, amounts: PerBlock) -> Floats:
        """Adds up `amounts` over the blocks that a microbatch passes on each stage."""
        return floats(self.blocks.dot(amounts) + np.zeros(self.first_stage.shape))

    def total_held(self, amounts: PerBlock) -> Floats:
        """Adds up `amounts` over the blocks whose weights each stage holds."""
        return floats(self.held_blocks.dot(amounts) + np.zeros(self.first_stage.shape))


def typical_stages(plans: PlanTable) -> StageTable:
    """Approximates the stages of every plan in four rows, so that all plans fit in one array.

    The rows are the first stage, the middle stages with a spare layer, the other middle stages,
    and the last stage.
    """
    model, pp, pipeline = plans.model, plans.pp, plans.pipeline
    zeros, ones = np.zeros_like(pp), np.ones_like(pp)
    middle_stages = np.maximum(pp - 2, 0)
    with_spare_layer = np.minimum((model.layers + displaced_layers(model, pp)) % pp, middle_stages)
    stage_count = np.stack([ones, with_spare_layer, middle_stages - with_spare_layer, pp > 1])
    first_stage = np.stack([zeros, ones, 1 + with_spare_layer, pp - 1])
    first_stage = np.where(stage_count > 0, first_stage, 0)

    def blocks_of(stage: Ints) -> PerBlock:
        layers = floats(even_layers(model, pp, stage))
        moe: Amount = 0.0
        if model.experts:
            leading_dense = np.where(stage == 0, np.minimum(model.dense_layers, layers), 0)
            moe = np.ceil((layers - leading_dense) / model.moe_every)
        return PerBlock(layers - moe, moe, floats(stage == 0), floats(stage == pp - 1))

    held = blocks_of(first_stage)
    if pipeline.stages_per_chunk == 2:
        held = held.plus(blocks_of(pp - 1 - first_stage))
    passed = held.times(1 / pipeline.stages_per_chunk)
    in_flight = pipeline.in_flight(pp, plans.interleave, plans.microbatches, first_stage)
    return StageTable(passed, held, in_flight, first_stage, stage_count)


def exact_stages(model: Model, plan: Plan) -> StageTable:
    """Returns the exact stages of one plan, with a row for each."""
    chunk_blocks = _block_counts_by_chunk(model, plan)
    stage = np.arange(plan.pp)[:, None]
    pipeline = plan.pipeline
    # `shares` is the share of the microbatches that run each chunk on each stage.
    if callable(plan.schedule):
        order = pipeline.order(plan.pp, plan.interleave, plan.microbatches)
        shares = np.zeros((plan.pp, len(chunk_blocks)))
        np.add.at(shares, (order.stage, order.chunk), (order.action == FORWARD) / plan.microbatches)
        in_flight = order.most_in_flight[:, None] / shares.sum(axis=1, keepdims=True)
    else:
        shares = floats(np.arange(len(chunk_blocks)) % plan.pp == stage)
        if pipeline.stages_per_chunk == 2:
            shares = (shares + shares[::-1]) / 2
        in_flight = pipeline.in_flight(plan.pp, plan.interleave, plan.microbatches, stage)

    def blocks_by_stage(chunk_weights: Floats | Bools) -> PerBlock:
        counts = chunk_weights @ chunk_blocks
        return PerBlock(*(column[:, None] for column in counts.T))

    passed = blocks_by_stage(shares)
    held = blocks_by_stage(shares > 0)
    return StageTable(passed, held, in_flight, stage, np.ones_like(stage))


def layers_by_chunk(model: Model, plan: Plan) -> Ints:
    """Returns the number of layers in each chunk. Chunk c runs on stage c % pp.

    Interleaved stages advance at the speed of the longest chunk. So the chunks with the embedding
    and with the output head are the shortest on their stages. The head's chunk also bears all of
    the last stage's shortfall of layers.

    Example:
        >>> plan = rs.Plan(pp=4, interleave=2, global_batch=4)
        >>> layers_by_chunk(rs.model("llama3-8b", layers=30), plan).tolist()
        [3, 4, 4, 4, 4, 4, 4, 3]
    """
    pp, interleave = plan.pp, plan.interleave
    by_stage = ints(plan.layers_per_stage or even_layers(model, pp, np.arange(pp)))
    # This is indexed by [chunk on the stage, stage].
    layers = np.column_stack([_split_evenly(count, interleave) for count in by_stage])
    layers[:, 0] = layers[::-1, 0]
    if pp > 1 and interleave > 1:
        with_head = int(layers_in_last_chunk(model, pp, interleave, by_stage))
        others = _split_evenly(by_stage[-1] - with_head, interleave - 1)
        layers[:, -1] = np.append(others, with_head)
    return ints(layers.ravel())


def layers_in_last_chunk(
    model: Model, pp: Ints | int, interleave: Ints | int, layers_by_stage: Ints
) -> Ints:
    """Returns the number of layers in the chunk that has the output head."""
    on_last_stage = layers_by_stage[-1]
    shortfall = layers_by_stage.max(axis=0) - on_last_stage
    shortfall = np.minimum(shortfall, displaced_layers(model, pp) + 1)
    return ints(np.maximum((on_last_stage + shortfall) // interleave - shortfall, 0))


def _split_evenly(layers: int, chunks: int) -> Ints:
    """Divides layers among chunks as evenly as possible, with the longer chunks first."""
    gets_spare_layer = np.arange(chunks) < layers % chunks
    return ints(layers // chunks + gets_spare_layer)


def _block_counts_by_chunk(model: Model, plan: Plan) -> Floats:
    """Returns the number of blocks by [chunk, kind of block]."""
    layers = layers_by_chunk(model, plan)
    chunk_edges = np.append(0, np.cumsum(layers))
    moe_layers_before = np.append(0, np.cumsum(model.has_experts))
    moe = np.diff(moe_layers_before[chunk_edges])
    chunk = np.arange(len(layers))
    counts = PerBlock(dense=layers - moe, moe=moe, embedding=chunk == 0, head=chunk == chunk[-1])
    return floats(np.column_stack(counts))


def block_kinds(model: Model) -> Ints:
    """Returns the kind of each block of the model: the embedding, each layer, and the head."""
    return np.hstack([EMBEDDING, np.where(model.has_experts, MOE, DENSE), HEAD])


def blocks_by_chunk(model: Model, plan: Plan) -> Ragged:
    """Returns the blocks of each chunk, as indices into `block_kinds`."""
    lengths = _block_counts_by_chunk(model, plan).sum(axis=1)
    return Ragged.from_lengths(np.arange(model.layers + 2), lengths)
