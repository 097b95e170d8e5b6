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
from railsim.llm.custom_schedules import ScheduleFunction, pipeline_of
from railsim.llm.model import Model
from railsim.llm.pipeline import PipelineSchedule
from railsim.llm.placement import PlanPlacement

BYTES_PER_ELEMENT = {"fp32": 4.0, "bf16": 2.0, "fp8": 1.0, "fp4": 0.5}
RECOMPUTE_POLICIES: tuple[RecomputePolicy, ...] = get_args(RecomputePolicy)
"""The policies, from the one that recomputes the least to the one that recomputes the most."""
PRECISIONS: tuple[TrainingPrecision, ...] = get_args(TrainingPrecision)
MAX_DEGREE = 2**24
MAX_BATCH = 2**26
_BOOLEAN_FIELDS = (
    "sequence_parallel",
    "fused_experts",
    "fused_loss",
    "fp8_dispatch",
    "drops_tokens",
)
# The longest sequence that GPT-style models were trained on before flash attention.
_LONGEST_UNFUSED = 2048


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan(Summarized):
    """How a training step is split over GPUs, and the software settings that it runs with.

    A plan takes tp × pp × dp × cp GPUs, which may be only part of a cluster. Pass it to
    `train_step`, or let `best_plans` search for one. All arguments are keywords, and only
    `global_batch` is required. A plan that its software would refuse is still timed, and the
    step's `notes` say why it would not run.

    Attributes:
        tp: The degree of tensor parallelism. It must divide the model's heads. If it exceeds the
            key-value heads, several GPUs share each of those heads.
        pp: The number of pipeline stages.
        dp: The number of data-parallel replicas.
        global_batch: The number of sequences in one step. It must be a multiple of
            dp × `microbatch`, unless `batch_per_replica` is given.
        cp: The degree of context parallelism, which splits each sequence. It must divide the
            model's `seq_len`.
        ep: The number of GPUs that divide a layer's experts among them. It must divide the
            experts. It adds no GPUs to the plan, but takes them from tp first, then cp, then dp.
        microbatch: The number of sequences in one microbatch.
        interleave: The number of chunks of layers on each pipeline stage, also known as virtual
            stages.
        recompute: Which activations the backward pass computes again, to save memory.

            - "none" stores everything.
            - "selective" recomputes the attention scores. Flash attention stores no scores, so
              with it this recomputes whatever else the software finds cheap.
            - "mlp" also recomputes each MLP, including any experts and their all-to-alls.
            - "full" recomputes whole layers.

        sequence_parallel: Whether the norms and residual sums are also split over the tp GPUs.
        zero: The ZeRO stage, from 0 to 3. Stage 1 shards the optimizer's state over the dp × cp
            GPUs, stage 2 also shards the gradients, and stage 3 also shards the weights.
        overlap: The kinds of traffic that overlap with compute, as any of "tp", "cp", "ep", "pp"
            and "dp". Use `()` for no overlap.
        precision: The format of the layers' matrix products, which is "bf16", "fp8" or "fp4". It
            does not change the sizes of the collectives.
        placement: Which GPUs share a domain. An order such as "tp pp dp" fills each domain with tp
            first, then pp, then dp. A string such as "tp8 dp4 | pp dp" gives the degrees inside a
            domain, and after the bar the order across domains. A dict such as
            `{"tp": 8, "dp": 4}` also gives the degrees. The default is "tp cp dp pp".
        layers_per_stage: The number of layers on each of the pp stages. By default the split is
            nearly even, with spare layers on the middle stages and room on the last stage for the
            output head. On a mixed cluster, the default follows each stage's speed and memory.
        batch_per_replica: The number of sequences for each of the dp replicas. By default all are
            equal, except that on a mixed cluster the faster replicas get more.
        attention: The attention kernel. "flash" stores no scores, and "unfused" stores them all.
            "auto" picks "unfused" only for GPT-style models of up to 2,048 tokens, since they were
            trained that way.
        efficiency: The speed of your kernels, as a share of the speed in the published runs that
            railsim was fitted to. It is at most 1.
        software: The training stack, which is "megatron" for Megatron-LM, "fsdp" for eager PyTorch
            FSDP, or "torchtitan".
        gradients: The format of gradients in memory and on the wire, which is "fp32" or "bf16".
            The default is the software's.
        etp: The number of GPUs that split each expert's matrices. The default is the factor of tp
            that ep does not take. If it is given, etp and then ep take their GPUs from tp, cp and
            dp, as in Megatron's parallel folding.
        dispatch: How tokens reach their experts. "all_to_all" is NCCL's all-to-all. With "deepep"
            and "hybridep", a token crosses to each domain only once. HybridEP also needs less time
            on the host.
        schedule: The pipeline schedule, which is "1f1b", "zero_bubble" (ZB-H1), "dualpipe" or a
            function. The function takes pp, `interleave` and the number of microbatches. It
            returns a Polars table with the columns `stage`, `chunk`, `microbatch` and `action`, in
            which each stage's rows are in running order. An action is "forward", "backward", or
            "weights" for weight gradients that are computed later. Such a step must be simulated.
        dp_shard: For hybrid sharding, the number of replicas that ZeRO shards over. The other
            replicas hold copies of those shards. The default is dp.
        cuda_graphs: What the host replays as a CUDA graph, and so need not launch kernel by kernel.
            "none" uses no graphs. "partial" captures attention, dense MLPs and the router. "full"
            also captures the experts and their traffic.
        fused_experts: Whether one kernel runs all of a GPU's experts, with their activation
            function and their casts.
        fused_loss: Whether the loss is fused. An unfused loss makes more passes over the logits,
            and holds another copy of them in FP32. With unfused attention it is never fused.
        fp8_dispatch: Whether tokens go to their experts in FP8, as in DeepSeek-V3, or in BF16.
        drops_tokens: Whether each expert's tokens are padded or cut to a fixed capacity, so that
            the host waits for no token counts. The capacity is assumed to be the mean load.
        n_gpus: The number of GPUs that the plan takes.
        microbatches: The number of microbatches that each replica runs in a step. If the replicas'
            batches differ, it is the largest number.

    Example:
        >>> plan = rs.Plan(tp=8, pp=4, dp=16, global_batch=512, interleave=5, zero=1)
        >>> plan.n_gpus, plan.microbatches
        (512, 32)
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

    _internal = ("degrees", "pipeline")

    def __post_init__(self) -> None:
        for name, value in self._checked_fields().items():
            object.__setattr__(self, name, value)
        self._check_batch()
        self._check_groups()
        self._check_dualpipe()
        if self.layers_per_stage and len(self.layers_per_stage) != self.pp:
            raise InputError(
                f"layers_per_stage has {len(self.layers_per_stage)} entries. "
                f"Give one for each of the pp={self.pp} stages."
            )

    def _checked_fields(self) -> dict[str, object]:
        """Checks each field separately, and returns the fields in a clean form."""
        checked: dict[str, object] = {
            name: whole_number(name, getattr(self, name), most=MAX_DEGREE)
            for name in ("tp", "pp", "dp", "cp", "ep", "microbatch", "interleave")
        }
        checked |= {
            "global_batch": whole_number("global_batch", self.global_batch, most=MAX_BATCH),
            "recompute": one_of("recompute", self.recompute, RECOMPUTE_POLICIES),
            "zero": whole_number("zero", self.zero, least=0, most=3),
            "overlap": _checked_overlap(self.overlap),
            "precision": one_of("precision", self.precision, PRECISIONS),
            "placement": None
            if self.placement is None
            else str(PlanPlacement.parse(self.placement)),
            "layers_per_stage": _checked_counts("layers_per_stage", self.layers_per_stage),
            "batch_per_replica": _checked_counts("batch_per_replica", self.batch_per_replica),
            "attention": one_of("attention", self.attention, get_args(AttentionKernel)),
            "efficiency": finite_number("efficiency", self.efficiency, least=0.001, most=1.0),
            "software": one_of("software", self.software, get_args(TrainingSoftware)),
            "dispatch": one_of("dispatch", self.dispatch, get_args(TrainingDispatch)),
            "cuda_graphs": one_of("cuda_graphs", self.cuda_graphs, get_args(CudaGraphScope)),
        }
        for name in _BOOLEAN_FIELDS:
            checked[name] = true_or_false(name, getattr(self, name))
        if self.gradients is not None:
            checked["gradients"] = one_of("gradients", self.gradients, get_args(GradientPrecision))
        if not callable(self.schedule):
            checked["schedule"] = one_of("schedule", self.schedule, get_args(PipelineScheduleName))
        for name in ("etp", "dp_shard"):
            if (degree := getattr(self, name)) is not None:
                checked[name] = whole_number(name, degree, most=MAX_DEGREE)
        return checked

    def _check_batch(self) -> None:
        if self.batch_per_replica:
            self._check_batch_per_replica(self.batch_per_replica)
            return
        batch = self.global_batch
        smallest_batch = self.dp * self.microbatch
        if batch % smallest_batch == 0:
            return
        try:
            must_divide("dp", self.dp, batch, f"global_batch={batch}")
            per_replica = batch // self.dp
            what = f"a replica's batch of {per_replica} (global_batch={batch} over dp={self.dp})"
            must_divide("microbatch", self.microbatch, per_replica, what)
        except InputError as error:
            below = batch - batch % smallest_batch
            above = below + smallest_batch
            nearest = f"{below} or {above}" if below else f"{above}"
            raise InputError(f"{error} Or use a global_batch of {nearest}.") from None

    def _check_batch_per_replica(self, batches: tuple[int, ...]) -> None:
        splits_a_microbatch = any(batch % self.microbatch for batch in batches)
        if len(batches) != self.dp or sum(batches) != self.global_batch or splits_a_microbatch:
            raise InputError(
                f"{shown('batch_per_replica', batches)} does not split the batch. Use dp={self.dp} "
                f"multiples of microbatch={self.microbatch} that sum to {self.global_batch}."
            )

    def _check_groups(self) -> None:
        """Checks that the groups for the experts and for ZeRO fit in a stage."""
        stage_gpus = self.tp * self.cp * self.dp
        whole_number("tp × cp × dp", stage_gpus, most=MAX_DEGREE)
        what = f"the tp × cp × dp = {stage_gpus} GPUs that hold the experts"
        must_divide("ep", self.ep, stage_gpus, what)
        gpus_per_expert = stage_gpus // self.ep
        what = f"the {gpus_per_expert} GPUs that ep={self.ep} leaves for each expert"
        must_divide("etp", self.etp or 1, gpus_per_expert, what)
        must_divide("dp_shard", self.dp_shard or 1, self.dp, f"dp={self.dp}")
        if self.dp_shard and not self.zero:
            raise InputError(
                "dp_shard sets how many replicas ZeRO shards over, but zero=0 shards nothing. "
                "Use zero=1, 2 or 3."
            )

    def _check_dualpipe(self) -> None:
        if self.schedule != "dualpipe":
            return
        if self.pp % 2 or self.interleave > 1:
            raise InputError(
                "schedule='dualpipe' pairs each stage with its mirror image, which is impossible "
                f"with pp={self.pp} and interleave={self.interleave}. Use an even pp, and "
                "interleave=1."
            )
        for batch in self.batch_per_replica or [self.global_batch // self.dp]:
            microbatches = batch // self.microbatch
            if microbatches % 2 or microbatches < 2 * self.pp:
                raise InputError(
                    "schedule='dualpipe' feeds half of the microbatches in at each end, and a "
                    f"replica has {microbatches}. Use an even number, of at least 2 × pp = "
                    f"{2 * self.pp}."
                )

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "Plan":
        """Makes the plan that a row of `best_plans` describes.

        Args:
            row: The row as a dict, from `table.row(0, named=True)`. Columns that name no field of
                a plan are ignored, and a null gives the field's default.

        Returns:
            The plan, which `train_step` takes.

        Example:
            >>> row = {"tp": 8, "dp": 4, "global_batch": 64, "etp": None, "time": 3.2}
            >>> rs.Plan.from_row(row) == rs.Plan(tp=8, dp=4, global_batch=64)
            True
        """
        if not isinstance(row, Mapping) or "global_batch" not in row:
            raise InputError(f"{shown('row', row)} holds no plan. Use table.row(0, named=True).")
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(**{name: row[name] for name in names if row.get(name) is not None})

    @property
    def n_gpus(self) -> int:
        """The number of GPUs that the plan takes."""
        return self.tp * self.pp * self.dp * self.cp

    @property
    def pipeline(self) -> PipelineSchedule:
        return pipeline_of(self.schedule)

    @property
    def degrees(self) -> tuple[int, int, int, int]:
        """The degrees in the order tp, cp, dp, pp."""
        return self.tp, self.cp, self.dp, self.pp

    @property
    def microbatches(self) -> int:
        """The number of microbatches that a replica runs in a step, or the most if they differ."""
        if self.batch_per_replica:
            return max(self.batch_per_replica) // self.microbatch
        return self.global_batch // (self.dp * self.microbatch)

    def _title(self) -> str:
        title = f"tp {self.tp} × pp {self.pp} × dp {self.dp}"
        if self.cp > 1:
            title += f" × cp {self.cp}"
        title += f" on {self.n_gpus:,} GPUs"
        if self.ep > 1:
            title += f", ep {self.ep}"
        return title

    def _facts(self) -> dict[str, str]:
        schedule = getattr(self.schedule, "__name__", self.schedule)
        replica = "the fullest replica" if self.batch_per_replica else "each replica"
        per_replica = f"{self.microbatches:,} × {self.microbatch} in {replica}"
        memory = f"recompute {self.recompute}, ZeRO {self.zero}"
        if self.sequence_parallel:
            memory += ", sequence parallel"
        return {
            "batch": f"{self.global_batch:,} sequences: {per_replica}",
            "software": self.software,
            "pipeline": f"{schedule}, interleave {self.interleave}",
            "memory": memory,
            "overlap": ", ".join(self.overlap) or "none",
            "precision": self.precision,
            **self._kernel_facts(),
            "placement": self.placement or "default",
        }

    def _kernel_facts(self) -> dict[str, str]:
        """Lists the kernel settings that differ from their defaults."""
        settings = {
            f"{self.cuda_graphs} CUDA graphs": self.cuda_graphs != "none",
            f"dispatch by {self.dispatch}": self.dispatch != "all_to_all",
            "FP8 dispatch": self.fp8_dispatch,
            "fused experts": self.fused_experts,
            "dropped tokens": self.drops_tokens,
            "unfused loss": not self.fused_loss,
        }
        changed = [name for name, is_changed in settings.items() if is_changed]
        return {"kernels": ", ".join(changed)} if changed else {}


def uses_flash(model: Model, attention: AttentionKernel) -> bool:
    """Whether a model trains with flash attention under a plan's `attention` setting."""
    if attention == "auto":
        return model.gated or model.seq_len > _LONGEST_UNFUSED
    return attention == "flash"


def even_layers(model: Model, pp: Ints | int, stage: Ints) -> Ints:
    """Returns the number of layers that each stage has by default.

    Spare layers go to the middle stages, since the ends hold the embedding and the output head.

    Example:
        >>> even_layers(rs.model("llama3-8b", layers=30), 4, np.arange(4)).tolist()
        [7, 8, 8, 7]
    """
    displaced = displaced_layers(model, pp)
    base, spare = np.divmod(model.layers + displaced, pp)
    # The first stage gets a spare layer only if every middle stage has one too.
    first_with_spare = np.where(spare < pp - 1, 1, 0)
    gets_spare = (stage >= first_with_spare) & (stage < first_with_spare + spare)
    is_last = stage == pp - 1
    return ints(base + gets_spare - displaced * is_last)


def displaced_layers(model: Model, pp: Ints | int) -> Ints:
    """Counts the layers that the last stage gives up, besides getting no spare layer.

    It gives up two for each layer of multi-token prediction, which adds a layer and a head. It
    gives up one more if a middle stage has room, since the output head often costs as much as two
    layers. It always keeps at least one layer.
    """
    for_mtp = 2 * model.mtp_layers
    stages_without_spare = -(model.layers + for_mtp) % pp
    middle_has_room = stages_without_spare > 2
    return ints(np.minimum(for_mtp + middle_has_room, model.layers // pp - 1).clip(0))


def check_plan(plan: Plan, model: Model, gpus: int) -> None:
    """Refuses a plan that cannot split this model, or that needs more than `gpus` GPUs."""
    _check_heads(plan.tp, model)
    must_divide("cp", plan.cp, model.seq_len, f"the seq_len of {model.seq_len}")
    _check_experts(plan, model)
    _check_layers(plan, model)
    if plan.n_gpus > gpus:
        raise InputError(
            f"The plan needs tp × pp × dp × cp = {plan.n_gpus} GPUs, and the cluster has {gpus} "
            f"to train on. Use {_suggest_smaller_degree(plan, model, gpus)}, or a larger cluster."
        )


def _suggest_smaller_degree(plan: Plan, model: Model, gpus: int) -> str:
    """Finds one degree that can be lowered to make the plan fit, and writes it as in "dp=8"."""
    valid_degrees = {
        "dp": divisors(plan.global_batch // plan.microbatch),
        "pp": list(range(1, plan.pp)),
        "cp": divisors(model.seq_len),
        "tp": valid_tp_degrees(model),
    }
    for name, degrees in valid_degrees.items():
        other_degrees = plan.n_gpus // getattr(plan, name)
        for degree in reversed(degrees):
            needed = other_degrees * degree
            stage_gpus = other_degrees if name == "pp" else needed // plan.pp
            if needed <= gpus and stage_gpus % (plan.ep * (plan.etp or 1)) == 0:
                return f"{name}={degree}"
    return f"degrees whose product is {gpus} or less"


def valid_tp_degrees(model: Model) -> list[int]:
    """Lists the values of tp that give each GPU whole heads. GPUs may share a key-value head."""
    kv_heads = model.kv_heads
    return [tp for tp in divisors(model.heads) if kv_heads % tp == 0 or tp % kv_heads == 0]


def _check_heads(tp: int, model: Model) -> None:
    must_divide("tp", tp, model.heads, f"the {model.heads} heads")
    if tp not in (valid := valid_tp_degrees(model)):
        raise InputError(
            f"tp={tp} neither divides the {model.kv_heads} key-value heads nor is a multiple of "
            f"them. {advise_nearest(valid, tp)}"
        )


def _check_experts(plan: Plan, model: Model) -> None:
    if plan.ep > 1 and not model.experts:
        raise InputError(f"ep={plan.ep} needs experts, and {model.name} has none. Use 1.")
    if plan.etp and plan.etp > 1:
        if not model.experts:
            raise InputError(
                f"etp={plan.etp} needs experts, and {model.name} has none. Leave it out."
            )
        must_divide("etp", plan.etp, model.expert_ffn, f"an expert's width of {model.expert_ffn}")
    if model.experts % plan.ep:
        # The values that the error suggests must also divide the GPUs of a stage.
        largest_ep = math.gcd(model.experts, plan.tp * plan.cp * plan.dp)
        must_divide("ep", plan.ep, largest_ep, f"the {model.experts} experts")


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
    layers_by_stage = plan.layers_per_stage or even_layers(model, plan.pp, np.arange(plan.pp))
    # The embedding and the output head may each form a chunk that has no layer.
    most_chunks = min(
        layers + 1 if stage in (0, plan.pp - 1) else layers
        for stage, layers in enumerate(layers_by_stage)
    )
    if plan.interleave > most_chunks:
        raise InputError(
            f"interleave={plan.interleave} cuts a stage into more chunks than it has layers. "
            f"Use {most_chunks} or less."
        )


def _checked_overlap(value: object) -> tuple[ParallelismKind, ...]:
    """Reads a list of kinds or a string such as "tp, dp", and puts the kinds in a fixed order."""
    names = value.replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(names, Iterable):
        raise InputError(f"{shown('overlap', value)} is not a list. Use ('dp', 'tp') or ().")
    kinds = get_args(ParallelismKind)
    chosen = {one_of("overlap", name, kinds) for name in names}
    return tuple(kind for kind in kinds if kind in chosen)


def _checked_counts(name: str, value: object) -> tuple[int, ...] | None:
    if value is None:
        return None
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise InputError(f"{shown(name, value)} is not a list. Use (7, 8, 8, 7).")
    # A search makes many plans with thousands of replicas, so clean counts skip the full check.
    counts = tuple(
        count if type(count) is int and count > 0 else whole_number(name, count) for count in value
    )
    return counts or None
