"""How a training step is spread over GPUs."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from railsim._base.checks import finite_number, one_of, shown, true_or_false, whole_number
from railsim._base.choices import (
    AttentionKernel,
    CudaGraphScope,
    GradientPrecision,
    ParallelismKind,
    PipelineScheduleName,
    RecomputePolicy,
    TrainingDispatch,
    TrainingPrecision,
    TrainingSoftware,
)
from railsim._base.columns import Ints, ints
from railsim._base.display import Summarized
from railsim._base.divisors import advise_nearest, divisors, must_divide
from railsim._base.errors import InputError
from railsim.llm.dispatchers import dispatchers
from railsim.llm.model import Model
from railsim.llm.own_schedules import ScheduleFunction, pipeline_of
from railsim.llm.pipeline import SCHEDULES, PipelineSchedule
from railsim.llm.placement import Placement
from railsim.llm.software import software_names

RECOMPUTE: tuple[RecomputePolicy, ...] = get_args(RecomputePolicy)
BYTES = {"fp32": 4.0, "bf16": 2.0, "fp8": 1.0, "fp4": 0.5}
PRECISIONS: tuple[TrainingPrecision, ...] = get_args(TrainingPrecision)
CUDA_GRAPHS: tuple[CudaGraphScope, ...] = get_args(CudaGraphScope)
KINDS: tuple[ParallelismKind, ...] = get_args(ParallelismKind)
_SWITCHES = ("sequence_parallel", "fused_experts", "fused_loss", "fp8_dispatch", "drops_tokens")
MAX_DEGREE = 2**24
MAX_BATCH = 2**26
# The longest sequence that GPT-style models were trained on before flash attention.
_LONGEST_UNFUSED = 2048


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan(Summarized):
    """A step on tp × pp × dp × cp GPUs.

    Attributes:
        global_batch, microbatch: in sequences.
        ep: GPUs that share a layer's experts, carved out of tp first, then cp, then dp.
        interleave: chunks of layers on each pipeline stage.
        recompute: "none", "selective", "mlp" or "full". "selective" redoes the attention scores,
            or under flash attention, which keeps no scores anyway, what the software finds cheap.
            "mlp" redoes the whole MLP too, with its experts and their all-to-alls.
        zero: ZeRO stage. 1 shards the optimizer, 2 the gradients too, 3 the weights too.
        overlap: the kinds of traffic that run beside compute, of tp, cp, ep, pp and dp.
        precision: "bf16", or "fp8" or "fp4" for the layers' matrices.
        placement: an order, nearest first ("tp pp dp"), or the degrees inside a domain and the
            order across domains ("tp8 dp4 | dp pp"). By default "tp cp dp pp".
        layers_per_stage: by default as even as can be, sparing the last stage and the first.
            Stages in different parts of a mixed cluster get what suits their speed and memory.
        batch_per_replica: the sequences of each of the dp replicas. By default they are equal,
            or across the parts of a mixed cluster in proportion to speed.
        attention: "flash" or "unfused". "auto" is unfused only for GPT-style models of up to
            2,048 tokens, as they were trained.
        efficiency: speed of the software's kernels, as a share of the calibrated ones.
        software: "megatron", "fsdp" or "torchtitan".
        gradients: "fp32" or "bf16", in memory and on the wire. By default the software's.
        etp: GPUs that split each expert. By default what ep leaves of tp. If given, etp and then
            ep are carved out of tp, cp and dp, as Megatron folds them.
        dispatch: NCCL's "all_to_all", or "deepep" or "hybridep", in which a token crosses to each
            domain once.
        schedule: "1f1b", "zero_bubble", "dualpipe", or a function of pp, interleave and the count
            of microbatches. It gives a table of `stage`, `chunk`, `microbatch` and `action`
            ("forward", "backward" or "weights"), with each stage's rows in turn.
        dp_shard: hybrid sharding. ZeRO shards over this many replicas, and the rest are copies.
        cuda_graphs: what the host replays, and need not launch kernel by kernel. "partial" has
            attention, dense MLPs and the router, and "full" the experts and their traffic too.
        fused_experts: one kernel runs all of a GPU's experts, with their activation and casts.
        fused_loss: if not, the loss makes more passes over the logits, and holds another copy.
        fp8_dispatch: tokens go to their experts in FP8, as DeepSeek's do. Megatron sends BF16.
        drops_tokens: each expert takes a fixed number of tokens, and the rest are dropped. The
            capacity is taken to be the mean load.
    """

    tp: int = 1
    pp: int = 1
    dp: int = 1
    global_batch: int
    cp: int = 1
    ep: int = 1
    microbatch: int = 1
    interleave: int = 1
    recompute: RecomputePolicy = "selective"
    sequence_parallel: bool = True
    zero: int = 0
    overlap: tuple[ParallelismKind, ...] = ("dp",)
    precision: TrainingPrecision = "bf16"
    placement: str | None = None
    layers_per_stage: tuple[int, ...] | None = None
    batch_per_replica: tuple[int, ...] | None = None
    attention: AttentionKernel = "auto"
    efficiency: float = 1.0
    software: TrainingSoftware = "megatron"
    gradients: GradientPrecision | None = None
    etp: int | None = None
    dispatch: TrainingDispatch = "all_to_all"
    schedule: PipelineScheduleName | ScheduleFunction = "1f1b"
    dp_shard: int | None = None
    cuda_graphs: CudaGraphScope = "none"
    fused_experts: bool = False
    fused_loss: bool = True
    fp8_dispatch: bool = False
    drops_tokens: bool = False

    def __post_init__(self) -> None:
        counts = ("tp", "pp", "dp", "cp", "ep", "microbatch", "interleave")
        clean = {
            name: whole_number(name, getattr(self, name), most=MAX_DEGREE) for name in counts
        } | {
            "global_batch": whole_number("global_batch", self.global_batch, most=MAX_BATCH),
            "recompute": one_of("recompute", self.recompute, RECOMPUTE),
            "zero": whole_number("zero", self.zero, least=0, most=3),
            "overlap": _overlap(self.overlap),
            "precision": one_of("precision", self.precision, PRECISIONS),
            "placement": None if self.placement is None else str(Placement.parse(self.placement)),
            "layers_per_stage": _counts("layers_per_stage", self.layers_per_stage),
            "batch_per_replica": _counts("batch_per_replica", self.batch_per_replica),
            "attention": one_of("attention", self.attention, get_args(AttentionKernel)),
            "efficiency": finite_number("efficiency", self.efficiency, least=0.001, most=1.0),
            "software": one_of("software", self.software, software_names()),
            "dispatch": one_of("dispatch", self.dispatch, dispatchers()),
            "cuda_graphs": one_of("cuda_graphs", self.cuda_graphs, CUDA_GRAPHS),
        }
        for name in _SWITCHES:
            clean[name] = true_or_false(name, getattr(self, name))
        if self.gradients is not None:
            clean["gradients"] = one_of("gradients", self.gradients, get_args(GradientPrecision))
        if not callable(self.schedule):
            clean["schedule"] = one_of("schedule", self.schedule, SCHEDULES)
        for name in (name for name in ("etp", "dp_shard") if getattr(self, name) is not None):
            clean[name] = whole_number(name, getattr(self, name), most=MAX_DEGREE)
        for name, value in clean.items():
            object.__setattr__(self, name, value)
        self._check_batch()
        spread = self.tp * self.cp * self.dp
        whole_number("tp × cp × dp", spread, most=MAX_DEGREE)
        must_divide(
            "ep", self.ep, spread, f"the tp × cp × dp = {spread} GPUs that hold the experts"
        )
        left = spread // self.ep
        must_divide(
            "etp", self.etp or 1, left, f"the {left} GPUs that ep={self.ep} leaves of a stage"
        )
        must_divide("dp_shard", self.dp_shard or 1, self.dp, f"dp={self.dp}")
        if self.dp_shard and not self.zero:
            raise InputError("dp_shard says how far ZeRO shards, and zero=0. Use zero=1, 2 or 3.")
        self._check_schedule()
        if self.layers_per_stage and len(self.layers_per_stage) != self.pp:
            raise InputError(
                f"layers_per_stage has {len(self.layers_per_stage)} entries. "
                f"Give one for each of the pp={self.pp} stages."
            )

    def _check_schedule(self) -> None:
        if self.schedule != "dualpipe":
            return
        if self.pp % 2 or self.interleave > 1:
            raise InputError(
                f"schedule='dualpipe' pairs each stage with its mirror image, and pp={self.pp} "
                f"with interleave={self.interleave} does not. Use an even pp, and interleave=1."
            )
        for batch in self.batch_per_replica or [self.global_batch // self.dp]:
            if (count := batch // self.microbatch) % 2 or count < 2 * self.pp:
                raise InputError(
                    f"schedule='dualpipe' feeds half its microbatches in at each end, and has "
                    f"{count}. Use an even number, of at least 2 × pp = {2 * self.pp}."
                )

    def _check_batch(self) -> None:
        batch, unit = self.global_batch, self.dp * self.microbatch
        if self.batch_per_replica:
            self._check_replicas(self.batch_per_replica)
        if self.batch_per_replica or batch % unit == 0:
            return
        batches = " or ".join(str(n * unit) for n in (batch // unit, batch // unit + 1) if n)
        try:
            must_divide("dp", self.dp, batch, f"global_batch={batch}")
            share = batch // self.dp
            what = f"a replica's batch of {share} (global_batch={batch} over dp={self.dp})"
            must_divide("microbatch", self.microbatch, share, what)
        except InputError as error:
            raise InputError(f"{error} Or use a global_batch of {batches}.") from None

    def _check_replicas(self, batches: tuple[int, ...]) -> None:
        uneven = any(batch % self.microbatch for batch in batches)
        if len(batches) != self.dp or sum(batches) != self.global_batch or uneven:
            raise InputError(
                f"{shown('batch_per_replica', batches)} does not split the batch. Use dp={self.dp} "
                f"multiples of microbatch={self.microbatch} that sum to {self.global_batch}."
            )

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "Plan":
        """The plan in a row of `best_plans`. Other columns are passed over."""
        if not isinstance(row, Mapping) or "global_batch" not in row:
            raise InputError(f"{shown('row', row)} holds no plan. Use table.row(0, named=True).")
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(**{name: row[name] for name in names if row.get(name) is not None})

    @property
    def n_gpus(self) -> int:
        return self.tp * self.pp * self.dp * self.cp

    @property
    def pipeline(self) -> PipelineSchedule:
        return pipeline_of(self.schedule)

    @property
    def degrees(self) -> tuple[int, int, int, int]:
        """tp, cp, dp and pp."""
        return self.tp, self.cp, self.dp, self.pp

    @property
    def microbatches(self) -> int:
        """How many pass through each pipeline in a step; where they differ, the most."""
        if self.batch_per_replica:
            return max(self.batch_per_replica) // self.microbatch
        return self.global_batch // (self.dp * self.microbatch)

    def _title(self) -> str:
        degrees = {"tp": self.tp, "pp": self.pp, "dp": self.dp, "cp": self.cp}
        named = " × ".join(f"{name} {n}" for name, n in degrees.items() if n > 1 or name != "cp")
        return f"{named} on {self.n_gpus:,} GPUs" + f", ep {self.ep}" * (self.ep > 1)

    def _facts(self) -> dict[str, str]:
        schedule = getattr(self.schedule, "__name__", self.schedule)
        return {
            "batch": f"{self.global_batch:,} sequences: {self.microbatches:,} × {self.microbatch} "
            + ("in the fullest replica" if self.batch_per_replica else "in each replica"),
            "software": self.software,
            "pipeline": f"{schedule}, interleave {self.interleave}",
            "memory": f"recompute {self.recompute}, ZeRO {self.zero}"
            + ", sequence parallel" * self.sequence_parallel,
            "overlap": ", ".join(self.overlap) or "none",
            "precision": self.precision,
            **self._kernel_facts(),
            "placement": self.placement or "default",
        }

    def _kernel_facts(self) -> dict[str, str]:
        """Only what differs from the defaults."""
        chosen = {
            f"{self.cuda_graphs} CUDA graphs": self.cuda_graphs != "none",
            f"dispatch by {self.dispatch}": self.dispatch != "all_to_all",
            "FP8 dispatch": self.fp8_dispatch,
            "fused experts": self.fused_experts,
            "dropped tokens": self.drops_tokens,
            "unfused loss": not self.fused_loss,
        }
        words = [name for name, is_chosen in chosen.items() if is_chosen]
        return {"kernels": ", ".join(words)} if words else {}


def uses_flash(model: Model, attention: AttentionKernel) -> bool:
    if attention == "auto":
        return model.gated or model.seq_len > _LONGEST_UNFUSED
    return attention == "flash"


def even_layers(model: Model, pp: Ints | int, stage: Ints) -> Ints:
    """Spare layers go to the middle stages: the ends hold the embedding and the output head."""
    further = displaced_layers(model, pp)
    each, spare = np.divmod(model.layers + further, pp)
    start = spare < pp - 1
    return ints(each + ((stage >= start) & (stage < spare + start)) - further * (stage == pp - 1))


def displaced_layers(model: Model, pp: Ints | int) -> Ints:
    """How many layers the last stage gives up, beyond the one that each end stage may.

    For each further token it holds a layer and a head. If a middle stage still has room, that
    stage takes one more, since the output head often costs as much as two layers.
    """
    further = 2 * model.mtp_layers
    has_room = -(model.layers + further) % pp > 2
    return ints(np.minimum(further + has_room, model.layers // pp - 1).clip(0))


def check_plan(plan: Plan, model: Model, gpus: int) -> None:
    """Refuses a plan that cannot split this model, or that needs more than `gpus`."""
    _check_heads(plan.tp, model)
    must_divide("cp", plan.cp, model.seq_len, f"the seq_len of {model.seq_len}")
    if plan.ep > 1 and not model.experts:
        raise InputError(f"ep={plan.ep} needs experts, and {model.name} has none. Use 1.")
    if (plan.etp or 1) > 1:
        if not model.experts:
            raise InputError(
                f"etp={plan.etp} needs experts, and {model.name} has none. Leave it out."
            )
        must_divide(
            "etp", plan.etp or 1, model.expert_ffn, f"an expert's width of {model.expert_ffn}"
        )
    if model.experts % plan.ep:
        common = math.gcd(model.experts, plan.tp * plan.cp * plan.dp)
        must_divide("ep", plan.ep, common, f"the {model.experts} experts")
    _check_layers(plan, model)
    if plan.n_gpus > gpus:
        raise InputError(
            f"The plan needs tp × pp × dp × cp = {plan.n_gpus} GPUs, and the cluster has {gpus} "
            f"to train on. Use {_smaller(plan, model, gpus)}, or a larger cluster."
        )


def _smaller(plan: Plan, model: Model, gpus: int) -> str:
    """The nearest valid value of the first degree that alone can make the plan fit."""
    valid = {
        "dp": divisors(plan.global_batch // plan.microbatch),
        "pp": list(range(1, plan.pp)),
        "cp": divisors(model.seq_len),
        "tp": tensor_degrees(model),
    }
    for name, values in valid.items():
        others = plan.n_gpus // getattr(plan, name)
        for n in reversed(values):
            on_a_stage = others if name == "pp" else others * n // plan.pp
            if others * n <= gpus and on_a_stage % (plan.ep * (plan.etp or 1)) == 0:
                return f"{name}={n}"
    return f"degrees whose product is {gpus} or less"


def tensor_degrees(model: Model) -> list[int]:
    """Each GPU takes whole heads. Past the key-value heads, several GPUs share one of those."""
    keys = model.kv_heads
    return [n for n in divisors(model.heads) if keys % n == 0 or n % keys == 0]


def _check_heads(tp: int, model: Model) -> None:
    must_divide("tp", tp, model.heads, f"the {model.heads} heads")
    if tp not in (valid := tensor_degrees(model)):
        raise InputError(
            f"tp={tp} neither divides the {model.kv_heads} key-value heads nor is a multiple of "
            f"them. {advise_nearest(valid, tp)}"
        )


def _check_layers(plan: Plan, model: Model) -> None:
    if plan.pp > model.layers:
        raise InputError(
            f"pp={plan.pp} is more than the {model.layers} layers. Use {model.layers} or less."
        )
    if plan.layers_per_stage and sum(plan.layers_per_stage) != model.layers:
        raise InputError(
            f"layers_per_stage sums to {sum(plan.layers_per_stage)}. "
            f"Make it sum to the {model.layers} layers."
        )
    # The embedding and the output head may each be a chunk by themselves.
    layers = plan.layers_per_stage or even_layers(model, plan.pp, np.arange(plan.pp))
    fewest = min(n + (stage in (0, plan.pp - 1)) for stage, n in enumerate(layers))
    if plan.interleave > fewest:
        raise InputError(
            f"interleave={plan.interleave} cuts a stage into more chunks than it has layers. "
            f"Use {fewest} or less."
        )


def _overlap(given: object) -> tuple[str, ...]:
    names = given.replace(",", " ").split() if isinstance(given, str) else given
    if not isinstance(names, Iterable):
        raise InputError(f"{shown('overlap', given)} is not a list. Use ('dp', 'tp') or ().")
    chosen = {one_of("overlap", name, KINDS) for name in names}
    return tuple(kind for kind in KINDS if kind in chosen)


def _counts(name: str, given: object) -> tuple[int, ...] | None:
    if given is None:
        return None
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InputError(f"{shown(name, given)} is not a list. Use (7, 8, 8, 7).")
    # A search makes many plans of thousands of replicas, whose counts are already clean.
    return tuple(n if type(n) is int and n > 0 else whole_number(name, n) for n in given) or None
