"""Many plans at once, as columns. The search passes many rows, and one step passes one."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from railsim._base.columns import Bools, Floats, Ints, Ragged, floats, ints
from railsim.llm.groups import Degrees, Group, usual_etp
from railsim.llm.model import Model
from railsim.llm.own_schedules import ScheduleFunction, pipeline_of
from railsim.llm.pipeline import FORWARD, PipelineSchedule
from railsim.llm.plan import BYTES, RECOMPUTE, Plan, displaced_layers, even_layers, uses_flash
from railsim.llm.routing import Routing
from railsim.llm.software import Software, software_of

Amount = float | NDArray[Any]
COLUMNS = ("tp", "cp", "dp", "pp", "ep", "microbatch", "interleave", "zero")


@dataclass(frozen=True, eq=False)
class Plans:
    """Plans for one model. What has no column is the same for all, and is read from `common`."""

    model: Model
    common: Plan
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
    schedule: str | ScheduleFunction
    routing: Routing = field(default_factory=Routing)
    is_ideal: bool = False
    """Whether its traffic is that of Rail-only's formula, with 16-bit gradients and no regather."""

    @staticmethod
    def of(model: Model, plan: Plan, **others: Any) -> "Plans":
        columns = {name: getattr(plan, name) for name in COLUMNS} | Degrees.of(plan)._asdict()
        columns["recompute"] = RECOMPUTE.index(plan.recompute)
        others |= {name: ints([n]) for name, n in columns.items()}
        return Plans(model, plan, schedule=plan.schedule, **others)

    def __len__(self) -> int:
        return len(self.tp)

    def take(self, rows: Ints) -> "Plans":
        names = (*COLUMNS, "etp", "dp_shard", "recompute")
        columns: dict[str, Any] = {name: getattr(self, name)[rows] for name in names}
        return dataclasses.replace(self, **columns)

    def plan(self, row: int, placement: str) -> Plan:
        """A row as a plan. It names etp and dp_shard only where they are not the default."""
        fields = {name: getattr(self, name)[row] for name in COLUMNS}
        usual = {"etp": usual_etp(fields["tp"], fields["ep"]), "dp_shard": fields["dp"]}
        for name, default in usual.items():
            fields[name] = None if getattr(self, name)[row] == default else getattr(self, name)[row]
        recompute = RECOMPUTE[self.recompute[row]]
        return dataclasses.replace(
            self.common, recompute=recompute, placement=placement, schedule=self.schedule, **fields
        )

    @property
    def software(self) -> Software:
        return software_of(self.common.software)

    @property
    def pipeline(self) -> PipelineSchedule:
        return pipeline_of(self.schedule)

    @property
    def gradient_bytes(self) -> float:
        return BYTES[self.common.gradients or self.software.gradients]

    @property
    def summed_bytes(self) -> float:
        """Of a gradient on the wire."""
        return 2.0 if self.is_ideal and not self.common.gradients else self.gradient_bytes

    @property
    def regathers(self) -> bool:
        return self.software.regathers and not self.is_ideal

    @property
    def degrees(self) -> Ints:
        """A row for each of tp, cp, dp and pp."""
        return np.stack([self.tp, self.cp, self.dp, self.pp])

    @property
    def flash(self) -> bool:
        return uses_flash(self.model, self.common.attention)

    @property
    def fuses_loss(self) -> bool:
        """The stacks that came before flash attention had no fused loss."""
        return self.common.fused_loss and self.flash

    @property
    def overlaps_sends(self) -> Bools:
        """Megatron turns that overlap off by itself in a pipeline that is not interleaved."""
        is_plain = self.schedule == "1f1b" and not self.software.overlaps_plain_sends
        return ((self.interleave > 1) | (not is_plain)) & ("pp" in self.common.overlap)

    @property
    def recomputes_scores(self) -> Bools:
        return self.recomputes_layers if self.flash else self.recompute > 0

    @property
    def recomputes_cheap(self) -> Bools:
        """Flash attention keeps no scores, so "selective" drops what else is cheap to redo."""
        return (self.recompute > 0) & ~self.recomputes_layers & self.flash

    @property
    def recomputes_mlp(self) -> Bools:
        return self.recompute >= RECOMPUTE.index("mlp")

    @property
    def redone_products(self) -> Floats:
        """The share of a layer's matrix products that selective recomputation runs again."""
        return floats(self.recomputes_cheap * self.software.redone_products)

    @property
    def recomputes_layers(self) -> Bools:
        return self.recompute >= RECOMPUTE.index("full")

    @cached_property
    def microbatches(self) -> Ints:
        if self.common.batch_per_replica:
            return ints([self.common.microbatches])
        return self.common.global_batch // (self.dp * self.microbatch)

    @cached_property
    def tokens(self) -> Floats:
        """A microbatch's tokens on one tensor-parallel group."""
        return floats(self.microbatch * self.model.seq_len / self.cp)

    @property
    def own_tokens(self) -> Floats:
        """The tokens that one GPU normalizes: all of its group's, unless sequence parallel."""
        return self.tokens / self.tp if self.common.sequence_parallel else self.tokens

    @cached_property
    def own_kv(self) -> Floats:
        """The width of one GPU's keys and values. It holds a whole head at the least."""
        return floats(self.model.kv_width / np.minimum(self.tp, self.model.kv_heads))

    @cached_property
    def busiest(self) -> Floats:
        """The most tokens that a GPU's experts get, over the mean."""
        return self.routing.busiest(self.ep)

    @cached_property
    def groups(self) -> Degrees:
        return Degrees(*(getattr(self, name) for name in Degrees._fields))

    def ranks(self, group: Group) -> Ints:
        """How many GPUs a group has."""
        return ints(self.groups.ranks(group))

    @cached_property
    def parameters(self) -> dict[Group, "Blocks"]:
        """A GPU's parameters before any sharding, by the group that shares them."""
        model = self.model
        # Tied embeddings are held twice when two stages need them.
        head = model.vocab * model.hidden * ((self.pp > 1) | (not model.tied_embeddings))
        layers = (model.dense_layer_parameters, model.moe_layer_parameters)
        shared = Blocks(*layers, model.embedding_parameters, head + model.mtp_parameters)
        if not model.experts:
            return {"dp": shared._replace(moe=0.0).times(1 / self.tp)}
        in_a_layer = model.experts * model.expert_parameters
        routed = Blocks(moe=in_a_layer, head=in_a_layer * model.mtp_layers * model.has_experts[-1])
        return {
            "dp": shared.times(1 / self.tp),
            "expert_dp": routed.times(1 / (self.ep * self.etp)),
        }


class Blocks(NamedTuple):
    """An amount for each kind of block that a model is stacked from."""

    dense: Amount = 0.0
    moe: Amount = 0.0
    embedding: Amount = 0.0
    head: Amount = 0.0

    def times(self, factor: Amount) -> "Blocks":
        return Blocks(*(amount * factor if _is_some(amount) else 0.0 for amount in self))

    def plus(self, other: "Blocks") -> "Blocks":
        return Blocks(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))

    @staticmethod
    def total(parts: Iterable["Blocks"]) -> "Blocks":
        return reduce(Blocks.plus, parts)

    def dot(self, each: "Blocks") -> Amount:
        pairs = zip(self, each, strict=True)
        return sum(
            count * amount for count, amount in pairs if _is_some(count) and _is_some(amount)
        )


def _is_some(amount: Amount) -> bool:
    return isinstance(amount, np.ndarray) or amount != 0


@dataclass(frozen=True, eq=False)
class Stages:
    """Pipeline stages, a row each, of the plans in the columns.

    A row stands for `copies` equal stages, of which the earliest is number `index`.
    """

    blocks: Blocks
    """Those that a microbatch passes there, on average."""
    own: Blocks
    """Those whose weights it holds."""
    in_flight: Floats
    """How many microbatches' activations it holds at its fullest."""
    index: Ints
    copies: Ints

    @cached_property
    def layers(self) -> Floats:
        return floats(self.blocks.dense + self.blocks.moe)

    def total(self, each: Blocks) -> Floats:
        """The sum over the blocks that a microbatch passes on each stage."""
        return floats(self.blocks.dot(each) + np.zeros(self.index.shape))

    def held(self, each: Blocks) -> Floats:
        """The sum over the blocks that each stage holds."""
        return floats(self.own.dot(each) + np.zeros(self.index.shape))


def typical_stages(plans: Plans) -> Stages:
    """Four rows for each plan: the first stage, the longer middle ones, the shorter, the last."""
    model, pp = plans.model, plans.pp
    middle, one = np.maximum(pp - 2, 0), np.ones_like(pp)
    longer = np.minimum((model.layers + displaced_layers(model, pp)) % pp, middle)
    copies = np.stack([one, longer, middle - longer, pp > 1])
    index = np.where(copies > 0, np.stack([0 * one, one, 1 + longer, pp - 1]), 0)

    def blocks_of(stage: Ints) -> Blocks:
        layers, moe = floats(even_layers(model, pp, stage)), floats(0.0)
        if model.experts:
            leading = np.where(stage == 0, np.minimum(model.dense_layers, layers), 0)
            moe = np.ceil((layers - leading) / model.moe_every)
        return Blocks(
            layers - moe, moe if model.experts else 0.0, 1.0 * (stage == 0), 1.0 * (stage == pp - 1)
        )

    own = Blocks.total(map(blocks_of, [index, pp - 1 - index][: plans.pipeline.copies]))
    in_flight = plans.pipeline.in_flight(pp, plans.interleave, plans.microbatches, index)
    return Stages(own.times(1 / plans.pipeline.copies), own, in_flight, index, copies)


def layers_by_chunk(model: Model, plan: Plan) -> Ints:
    """The layers of each chunk. Chunk c is stage c % pp's.

    Interleaved stages go at the pace of the longest chunk. So the chunks with the embedding and the
    head are their stages' shortest, and the head's lacks all the layers that its stage gave up.
    """
    pp, v = plan.pp, plan.interleave
    on_stage = ints(plan.layers_per_stage or even_layers(model, pp, np.arange(pp)))
    layers = np.column_stack([_dealt(count, v) for count in on_stage])
    layers[:, 0] = layers[::-1, 0]
    if pp > 1 and v > 1:
        last = int(layers_beside_head(model, pp, v, on_stage))
        layers[:, -1] = np.append(_dealt(on_stage[-1] - last, v - 1), last)
    return ints(layers.ravel())


def layers_beside_head(model: Model, pp: Ints | int, interleave: Ints | int, layers: Ints) -> Ints:
    """The layers of the model's last chunk, given a row of `layers` for each stage."""
    given_up = np.minimum(layers.max(axis=0) - layers[-1], displaced_layers(model, pp) + 1)
    return ints(np.maximum((layers[-1] + given_up) // interleave - given_up, 0))


def _dealt(layers: int, chunks: int) -> Ints:
    """As evenly as can be, the longer chunks first."""
    return ints(layers // chunks + (np.arange(chunks) < layers % chunks))


def chunks_of(model: Model, plan: Plan) -> Floats:
    """The count of each kind of block in each chunk of layers."""
    layers, chunk = layers_by_chunk(model, plan), np.arange(plan.pp * plan.interleave)
    moe = np.diff(np.append(0, np.cumsum(model.has_experts))[np.append(0, np.cumsum(layers))])
    return floats(np.column_stack([layers - moe, moe, chunk == 0, chunk == chunk[-1]]))


def block_kinds(model: Model) -> Ints:
    """The place in `Blocks` of each block of the model: the embedding, the layers, the head."""
    kinds = Blocks._fields.index
    layers = np.where(model.has_experts, kinds("moe"), kinds("dense"))
    return np.hstack([kinds("embedding"), layers, kinds("head")])


def blocks_by_chunk(model: Model, plan: Plan) -> Ragged:
    """The blocks of each chunk, by their places in `block_kinds`."""
    return Ragged.from_lengths(np.arange(model.layers + 2), chunks_of(model, plan).sum(axis=1))


def stages_of(model: Model, plan: Plan) -> Stages:
    """A row for each stage of one plan."""
    chunks, index, pipeline = chunks_of(model, plan), np.arange(plan.pp)[:, None], plan.pipeline
    shape = (plan.pp, plan.interleave, plan.microbatches)
    # For each stage and chunk, the share of the microbatches that pass there.
    if callable(plan.schedule):
        order, shares = pipeline.order(*shape), np.zeros((plan.pp, len(chunks)))
        np.add.at(shares, (order.stage, order.chunk), (order.action == FORWARD) / shape[2])
        in_flight = order.most_in_flight[:, None] / shares.sum(axis=1, keepdims=True)
    else:
        shares = 1.0 * (np.arange(len(chunks)) % plan.pp == index)
        shares = (shares + shares[::-1]) / 2 if pipeline.copies == 2 else shares
        in_flight = pipeline.in_flight(*shape, index)
    blocks, own = (Blocks(*(weights @ chunks).T[:, :, None]) for weights in (shares, shares > 0))
    return Stages(blocks, own, in_flight, index, np.ones_like(index))
